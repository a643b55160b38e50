/* A *hit* is a request that fits a hole at once, or a free that only makes one. The fast path
 * serves hits under `hit_lock` alone, or in a shard (shards.h).
 *
 * So a thread that has locked the device can *admit* hits while it calls the driver. It keeps
 * `lock`, and with it the pages, the views, the gaps and the driver's queue, none of which a hit
 * touches. Hits may change any hole, poll their own clock, and use up spare records. */
#ifndef KINTSU_DEVICE_HITS_H
#define KINTSU_DEVICE_HITS_H

#include "device.h"
#include "events.h"

ALWAYS_INLINE bool hits_need_care(const struct device *dev) {
    return atomic_load_explicit(&dev->admits_hits, memory_order_relaxed) ||
           shards_are_open(&dev->shards);
}

ALWAYS_INLINE void hit_unlock(struct device *dev) {
    lock_release(&dev->hit_lock);
}

/* False if any other thread is at work on the device. The first look keeps the threads of shards
 * off the lock's cache line. */
ALWAYS_INLINE bool hit_try_lock(struct device *dev) {
    if (UNLIKELY(hits_need_care(dev) || !lock_try(&dev->hit_lock))) return false;
    if (LIKELY(!hits_need_care(dev))) return true;
    hit_unlock(dev);
    return false;
}

/* Leaves shards open. This thread has no lock of the device's. */
void hit_wait_for_lock(struct device *dev);

/* Closes the shards. False, rather than a hang, in a signal handler that interrupted kintsu. */
bool hit_lock_slowly(struct device *dev);

ALWAYS_INLINE bool hit_lock(struct device *dev) {
    return LIKELY(hit_try_lock(dev)) || hit_lock_slowly(dev);
}

/* After hit_wait_for_lock: as shard_open, if the stream may have a shard. */
bool hit_open_shard(struct device *dev, kintsu_stream stream);

/* A recording and the sanitizer have to hear of every block. */
static inline bool hits_are_allowed(const struct device *dev) {
    return !events_listener(LISTENER_RECORDER) && !sanitize_is_on(dev);
}

/* The entry of a new block from a hole of the free list or the safe one; or NULL, also if a record
 * is not at hand. `alignment` is at least BLOCK_UNIT. */
ALWAYS_INLINE struct table_entry *hit_allocate(struct device *dev, struct free_list *list,
                                               uint64_t size, uint64_t alignment,
                                               struct stream_clock *clock, const void *site) {
    const struct slab_spare *spare = dev->heaps.spans.spares;
    if (UNLIKELY(!list || !spare || dev->blocks.table.count >= dev->blocks.table.max_count))
        return NULL;
    uint64_t rounded = round_up(size, BLOCK_UNIT);
    struct span *span = UNLIKELY(dev->blocks.allocations < dev->blocks.fit_closely_until)
                            ? heap_fit_closely(list, rounded)
                            : heap_fit_quickly(list, rounded);
    if (UNLIKELY(!span)) return NULL;
    uint64_t addr = alignment == BLOCK_UNIT ? span->addr : round_up(span->addr, alignment);
    if (addr == span->addr) {
        heap_take(list, span, rounded);
    } else {
        if (UNLIKELY(addr + rounded > hole_end(span) || !spare->next)) return NULL;
        span = heap_carve(list, span, addr, rounded);
    }
    return block_begin(&dev->blocks, list->heap, span, size, clock, site);
}

/* Around calls of the driver, with the device locked and every span in order. The second gives
 * whether any hit came. */
void hits_admit(struct device *dev);
bool hits_shut_out(struct device *dev);

/* queue_flush between those two. */
kintsu_status hits_admit_while_flushing(struct device *dev);

#endif
