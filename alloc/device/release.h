/* Giving memory back to the driver: idle pages, pools, and what a device reset has taken. */
#ifndef KINTSU_DEVICE_RELEASE_H
#define KINTSU_DEVICE_RELEASE_H

#include "device.h"
#include "pool.h"

/* As pages_release, but first cuts the pages out of the views. */
void release_pages(struct device *dev, struct free_list *list, struct span *from, uint64_t addr,
                   uint64_t bytes);

/* Gives back the heap's idle pages, the highest first, until `released` reaches `wanted`. */
kintsu_status release_idle_pages(struct device *dev, struct heap *heap, uint64_t wanted,
                                 uint64_t *released);

/* The same for all the small and large heaps that are awake, but those of `pair`, which may be
 * NULL.
 */
kintsu_status release_other_pairs(struct device *dev, const struct heap *pair, uint64_t wanted,
                                  uint64_t *released);

/* The pool takes no more requests, and may be destroyed at once. */
kintsu_status release_pool(struct device *dev, struct pool *pool);

/* For the limit. Nothing says when such graphs end, so a trim is not reason enough. */
kintsu_status release_unclaimed_pools(struct device *dev);

/* Gives back the pool's idle pages, until `released` reaches `wanted`, if it is released and its
 * replays are over. Deletes it if it then has none. */
kintsu_status release_collect_pool(struct device *dev, struct pool *pool, uint64_t wanted,
                                   uint64_t *released);

/* The same for all. */
kintsu_status release_collect_pools(struct device *dev, uint64_t wanted, uint64_t *released);

/* Before a request under the option `sanitize`. Shortens the quarantine, and after a device reset
 * forgets the memory that went with it. Fails while some of that is still in use. May drop the
 * lock. */
kintsu_status release_for_sanitizer(struct device *dev);

#endif
