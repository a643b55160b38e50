#include "release.h"

#include "block.h"
#include "events.h"
#include "pending.h"
#include "streams.h"

#include <inttypes.h>

void release_pages(struct device *dev, struct free_list *list, struct span *from, uint64_t addr,
                   uint64_t bytes) {
    views_drop_pages(&dev->views, addr, addr + bytes);
    pages_release(&dev->memory, list, from, addr, bytes);
    if (!list->heap->is_asleep)
        events_tell(dev, &(struct event){EVENT_UNMAPPED, list->heap, addr, .bytes = bytes});
}

/* Views can still use such pages. They cannot use a released pool's, so those go regardless. */
static bool splits_a_segment(const struct heap *heap, struct extent idle) {
    if (heap->index != HEAP_SMALL) return false;
    struct page_run run = pages_run_at(heap, idle.start);
    return run.first->starts_segment && idle.end != run.end;
}

static kintsu_status release_idle(struct device *dev, struct heap *heap, uint64_t wanted,
                                  uint64_t *released) {
    heap_gather(heap->safe);
    struct holes *holes = &dev->memory.holes;
    holes->list.count = 0;
    TRY(holes_add(holes, heap->safe, dev->memory.info.granularity));
    holes_sort_by_address(holes);
    for (size_t i = holes->list.count; i-- && *released < wanted;) {
        const struct hole *hole = &holes->list.items[i];
        struct extent idle = pages_inside(heap, hole->start, hole->end);
        if (!extent_size(idle) || splits_a_segment(heap, idle)) continue;
        if (extent_size(idle) > wanted - *released)
            idle.start = pages_find(heap, idle.end - (wanted - *released))->addr;
        TRY(slab_reserve(heap->spans, 2));
        release_pages(dev, heap->safe, hole->first, idle.start, extent_size(idle));
        if (!heap->is_asleep) *released += extent_size(idle);
    }
    return KINTSU_OK;
}

kintsu_status release_idle_pages(struct device *dev, struct heap *heap, uint64_t wanted,
                                 uint64_t *released) {
    if (*released >= wanted) return KINTSU_OK;
    if (!sanitize_is_on(dev)) return release_idle(dev, heap, wanted, released);
    if (!capture_guards_enter(bit(dev->index))) return KINTSU_OK;
    bool may = false;
    kintsu_status status = pending_may_disturb(dev, dev->index, SCOPE_VANISHED, &may);
    if (status == KINTSU_OK && may) status = release_idle(dev, heap, wanted, released);
    if (status == KINTSU_OK && may) status = queue_flush(&dev->memory.queue);
    capture_guards_leave(bit(dev->index));
    return status;
}

kintsu_status release_other_pairs(struct device *dev, const struct heap *pair, uint64_t wanted,
                                  uint64_t *released) {
    for (int index = HEAP_LARGE; index >= HEAP_SMALL; index--) {
        LIST_EACH(heap, heap, &dev->heaps.all, link) {
            if (heap->index == index && heap->pair != pair && !heap->is_asleep)
                TRY(release_idle_pages(dev, heap, wanted, released));
        }
    }
    return KINTSU_OK;
}

/* ---- Pools ---- */

static void await_replays(struct device *dev, struct pool *pool, struct stream_clock *clock) {
    clock->held_until = clock_now(&dev->clocks, clock);
    clock->refs++;
    pool->replays.items[pool->replays.count++] = (struct mark){clock, clock->held_until};
}

/* Replays run on streams that we never see, on any device that can reach the pool. A framework's
 * other graphs may be launched on its pages even later, so those are kept. */
kintsu_status release_pool(struct device *dev, struct pool *pool) {
    if (pool->capture.end)
        return fail(KINTSU_ERR_BUSY, "pool %" PRIu64 " is in a capture: call kintsu_capture_end",
                    pool->id);
    struct stream_clock *clock = NULL;
    uint64_t devices = pool_is_named(pool) ? 0 : dev->memory.access_mask;
    TRY(ARRAY_RESERVE(pool->replays, (size_t)__builtin_popcountll(dev->memory.access_mask)));
    for (uint64_t mask = devices; mask; mask &= mask - 1)
        TRY(streams_device_clock(&dev->streams, lowest_bit(mask), &clock));
    if (!devices) TRY(streams_kept_clock(dev, &clock));
    pool->released = true;
    events_tell(dev, &(struct event){EVENT_POOL_RELEASED, .heap = &pool->heap});
    if (!devices && pool->heap.mapped_bytes) await_replays(dev, pool, clock);
    for (uint64_t mask = devices; mask && pool->heap.mapped_bytes; mask &= mask - 1)
        await_replays(dev, pool, dev->streams.device_clocks[lowest_bit(mask)]);
    if (!pool->heap.mapped_bytes && !pool->requests) pool_destroy(&dev->captures, pool);
    return KINTSU_OK;
}

kintsu_status release_unclaimed_pools(struct device *dev) {
    if (capture_is_announced(dev->index)) return KINTSU_OK;
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        struct pool *pool = heap->pool;
        if (pool && pool->name.first == UNCLAIMED_POOL.first && !pool->released && !pool->requests)
            TRY(release_pool(dev, pool));
    }
    return KINTSU_OK;
}

kintsu_status release_collect_pool(struct device *dev, struct pool *pool, uint64_t wanted,
                                   uint64_t *released) {
    if (!pool->released || pool->requests || pool_is_draining(pool)) return KINTSU_OK;
    TRY(release_idle_pages(dev, &pool->heap, wanted, released));
    if (!pool->heap.mapped_bytes) pool_destroy(&dev->captures, pool);
    return KINTSU_OK;
}

kintsu_status release_collect_pools(struct device *dev, uint64_t wanted, uint64_t *released) {
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (heap->pool) TRY(release_collect_pool(dev, heap->pool, wanted, released));
    }
    return KINTSU_OK;
}

/* ---- Under the option `sanitize` ---- */

static kintsu_status forget_regions(struct device *dev) {
    /* A clock with no room for another epoch needs a second wait. */
    for (int round = 0; round < 2; round++) {
        bool done;
        TRY(pending_try_synchronize(dev, dev->memory.access_mask, SCOPE_ALL, &done));
    }
    blocks_end_quarantine(dev, 0);
    uint64_t released = 0;
    TRY(release_collect_pools(dev, UINT64_MAX, &released));
    return release_other_pairs(dev, NULL, UINT64_MAX, &released);
}

kintsu_status release_for_sanitizer(struct device *dev) {
    blocks_end_quarantine(dev, device_option(dev, OPT_QUARANTINE));
    uint64_t context;
    TRY(driver_context_id(dev->driver, dev->index, &context));
    if (context == dev->sanitizer.context) return KINTSU_OK;
    TRY(forget_regions(dev));
    if (!dev->memory.reserved) dev->sanitizer.context = context;
    /* Another thread may have got here first, and allocated since. */
    if (context == dev->sanitizer.context) return KINTSU_OK;
    return fail(KINTSU_ERR_UNSUPPORTED,
                "device %d has been reset, and with the option 'sanitize' memory does not survive "
                "that: free its blocks and release its pools first",
                dev->index);
}
