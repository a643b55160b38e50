#include "named_pools.h"

#include "../core.h"
#include "../lookup.h"
#include "../wait.h"

#include <inttypes.h>

static bool goes_by(const struct pool *pool, kintsu_pool_name name) {
    return pool && pool_is_named(pool) && !pool->released && pool->name.first == name.first &&
           pool->name.second == name.second;
}

static struct pool *find(const struct device *dev, kintsu_pool_name name, kintsu_stream stream) {
    LIST_EACH(heap, heap, &dev->heaps, link) {
        if (goes_by(heap->pool, name) && heap->pool->only_stream == stream) return heap->pool;
    }
    return NULL;
}

kintsu_status named_pool_get(struct device *dev, kintsu_pool_name name, kintsu_stream stream,
                             struct pool **pool) {
    *pool = find(dev, name, stream);
    if (*pool) return KINTSU_OK;
    TRY(pool_create(dev, pool));
    (*pool)->name = name;
    (*pool)->only_stream = stream;
    return KINTSU_OK;
}

kintsu_status named_pool_carve(struct device *dev, kintsu_pool_name name, kintsu_stream stream,
                               uint64_t addr, uint64_t size, struct placed *placed) {
    struct pool *pool = find(dev, name, stream);
    /* A lane with no room for another epoch needs a second wait. */
    for (int round = 0; round < 2 && pool && pool->heap.held_bytes; round++) {
        TRY(wait_for_holds(dev, &pool->heap));
        pool = find(dev, name, stream);
    }
    TRY(table_reserve(&dev->blocks));
    TRY(slab_reserve(&dev->notes, 1));
    TRY(slab_reserve(&dev->spans, 2));
    struct span *hole = pool ? lookup_span_in(&pool->heap, addr) : NULL;
    if (!hole || !span_is_free_on(hole, pool->heap.safe->id) || addr % BLOCK_UNIT ||
        size > span_end(hole) - addr)
        return fail(KINTSU_ERR_POINTER, "the %" PRIu64 " bytes at %p are not free in that pool",
                    size, as_pointer(addr));
    *placed = (struct placed){&pool->heap, heap_carve(pool->heap.safe, hole, addr, size), NULL};
    return KINTSU_OK;
}

static kintsu_status release_all(struct device *dev, void *name) {
    LIST_EACH(heap, heap, &dev->heaps, link) {
        if (goes_by(heap->pool, *(kintsu_pool_name *)name)) TRY(pool_release(dev, heap->pool));
    }
    pending_poll_quietly(dev, REACH_DEVICES);
    return KINTSU_OK;
}

kintsu_status kintsu_framework_release_pool(int device, kintsu_pool_name pool) {
    return core_if_open(&device, release_all, &pool);
}

static bool any_is_draining(const struct device *dev) {
    LIST_EACH(heap, heap, &dev->heaps, link) {
        if (heap->pool && pool_is_draining(heap->pool)) return true;
    }
    return false;
}

static kintsu_status trim_pools(struct device *dev, void *unused) {
    (void)unused;
    struct wait wait = {.reach = REACH_DEVICES, .began_by = dev->ticks};
    TRY(pending_poll(dev, REACH_DEVICES));
    for (bool waited = true; waited && any_is_draining(dev);)
        TRY(wait_briefly(dev, &wait, &waited));
    uint64_t released = 0;
    TRY(pools_collect(dev, UINT64_MAX, &released));
    return ledger_flush(&dev->ledger);
}

kintsu_status kintsu_framework_trim_pools(int device) {
    return core_if_open(&device, trim_pools, NULL);
}
