/* How a reader makes a snapshot. It passes on what its input says, in order, and this checks the
 * limits. Every function that gives false has set the problem. Devices count from 0; addresses and
 * streams are any numbers. Stacks come from stacks_add on the snapshot's own. */
#ifndef KINTSU_TOOLS_HISTORY_BUILDER_H
#define KINTSU_TOOLS_HISTORY_BUILDER_H

#include "common/problem.h"
#include "snapshot.h"

struct builder {
    struct snapshot *snapshot;
    struct problem *problem;
    uint64_t time_us; /* The reader sets it before an event, if it knows. */

    uint64_t records;
    struct builder_device {
        struct table lives; /* The latest at each address. */
        struct table streams;
        bool listed;
    } devices[SNAPSHOT_MAX_DEVICES];
};

struct new_block {
    uint64_t address, size;
    uint64_t held; /* Zero for the size rounded up to 512. */
    uint64_t stream;
    uint32_t stack;
};

struct new_segment {
    uint64_t address, size, stream;
    uint32_t stack;
    bool pooled, expandable;
    uint32_t pool;
};

/* For a reader that knows its count of records ahead. Those that are built are counted anyway. */
bool builder_within_limit(struct builder *builder, uint64_t records);

/* Keeps a sentence for the report, unless it has that one or too many. */
__attribute__((format(printf, 2, 3))) bool builder_note(struct builder *builder, const char *format,
                                                        ...);

/* ---- The history: each of these is one moment ---- */

/* A block that is still live at that address dies first, since frees may have been left out. */
bool builder_allocate(struct builder *builder, uint64_t device, struct new_block block);

/* The program lets go of a block, which stays taken until builder_free. This may be left out. */
bool builder_request_free(struct builder *builder, uint64_t device, struct new_block block);

/* Here and above, only the address counts, unless no block is live there: then that one is from
 * before the history. */
bool builder_free(struct builder *builder, uint64_t device, struct new_block block);

bool builder_fetch(struct builder *builder, uint64_t device, struct new_segment segment);
bool builder_release(struct builder *builder, uint64_t device, struct new_segment segment);

/* A request of block.size found no memory. `device_free` is UINT64_MAX if it is unknown. */
bool builder_fail(struct builder *builder, uint64_t device, struct new_block block,
                  uint64_t device_free);

/* An event of no interest. */
bool builder_skip(struct builder *builder, uint64_t device);

/* ---- Beside the history ---- */

/* A step begins after that many events, or with NEVER after those so far. */
bool builder_mark_step(struct builder *builder, uint64_t device, uint32_t after);

bool builder_gauge(struct builder *builder, uint64_t device, struct gauge gauge);

/* Replaces what an earlier call gave. */
bool builder_holders(struct builder *builder, const char *text, uint64_t graph_bytes);

/* A block that was live before the first event. Unless one is known at its address, it is added. */
bool builder_older_block(struct builder *builder, uint64_t device, struct new_block block);

/* Likewise for a segment, in an input that has no list at its end. */
bool builder_older_segment(struct builder *builder, uint64_t device, struct new_segment segment);

/* The device's next block is stitched, and has these bytes of a segment. */
bool builder_lend(struct builder *builder, uint64_t device, uint64_t address, uint64_t size);

/* The block that has not died at that address, or NULL. The device is within the limit. */
const struct life *builder_life_at(struct builder *builder, uint64_t device, uint64_t address);

/* ---- The end ---- */

/* For an input that lists what there is at its end. For a device with no such list, the segments
 * and the sheet follow from the history. `holes` has the segment's free bytes and largest hole. */
struct segment_holes {
    uint64_t bytes, largest;
    uint32_t count;
};
bool builder_list_segment(struct builder *builder, uint64_t device, struct new_segment segment,
                          struct segment_holes holes);
bool builder_list_block(struct builder *builder, uint64_t device, struct new_block block,
                        bool pending);

/* The input has such a list, even if nothing is in it. */
void builder_list_nothing(struct builder *builder, uint32_t device);

/* Runs `read` on a new builder. NULL on failure. */
struct snapshot *snapshot_build(bool (*read)(struct builder *builder, void *user), void *user,
                                struct problem *problem);

#endif
