/* Choosing the holes for a new view.
 *
 * A view is made of whole pages, but a block need not fill the first or the last. So one hole can
 * also give the part-page at its start, and another the part-page at its end. */
#ifndef KINTSU_HEAP_STITCH_H
#define KINTSU_HEAP_STITCH_H

#include "view.h"

/* Fills memory->holes, by address, with the larger holes of both main heaps that `clock` may use.
 */
kintsu_status stitch_survey(struct memory *memory, struct heap *pair, struct stream_clock *clock);

/* The same with only some holes of the large heap, of all the sizes that matter to a view of `size`
 * bytes. It takes no longer when there are more. */
kintsu_status stitch_sample(struct memory *memory, struct heap *pair, struct stream_clock *clock,
                            uint64_t size);

/* The largest block that one view of those holes could hold, with or without the part-pages at its
 * ends. */
uint64_t stitch_capacity(struct memory *memory, uint64_t alignment, bool with_ends);

/* Once the capacity has been measured: leaves only the two holes that hold `size` most tightly, if
 * any two do. */
bool stitch_narrow_to_pair(struct memory *memory, uint64_t size, uint64_t alignment);

/* How far above the demand it is better to grow than to build a view for `size` bytes. */
uint64_t stitch_slack(struct views *views, uint64_t size, uint64_t demand, uint64_t allocations);

/* A view for view_map, of `size` bytes, which is within the capacity just measured and fits no
 * single hole. NULL if the host has no memory. */
struct view *stitch_plan(struct memory *memory, uint64_t size, uint64_t alignment);

#endif
