#include "named_pools.h"

#include "device/block.h"
#include "device/release.h"
#include "device/wait.h"
#include "process/core.h"
#include "process/lookup.h"

#include <inttypes.h>

static bool has_name(const struct pool *pool, kintsu_pool_name name) {
    return pool && pool_is_named(pool) && pool->name.first == name.first &&
           pool->name.second == name.second;
}

static bool goes_by(const struct pool *pool, kintsu_pool_name name) {
    return has_name(pool, name) && !pool->released;
}

static bool serves(const struct pool *pool, kintsu_pool_name name, kintsu_stream stream) {
    return goes_by(pool, name) && pool->only_stream == stream;
}

/* NULL if there is none, or it sleeps. */
static struct pool *find_at(const struct device *dev, kintsu_pool_name name, kintsu_stream stream,
                            uint64_t addr) {
    const struct heap *heap = lookup_heap(&dev->heaps, addr);
    return heap && serves(heap->pool, name, stream) && !heap->is_asleep ? heap->pool : NULL;
}

kintsu_status named_pool_get(struct device *dev, kintsu_pool_name name, kintsu_stream stream,
                             const char *tag, struct pool **pool) {
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        *pool = heap->pool;
        if (serves(*pool, name, stream) && heap->tag == tag && !heap->is_asleep) return KINTSU_OK;
    }
    TRY(pool_create(&dev->heaps, dev->index, pool));
    (*pool)->heap.tag = tag;
    (*pool)->name = name;
    (*pool)->only_stream = stream;
    return KINTSU_OK;
}

kintsu_status named_pool_carve(struct device *dev, kintsu_pool_name name, kintsu_stream stream,
                               uint64_t addr, uint64_t size, struct placed *placed) {
    struct pool *pool = find_at(dev, name, stream, addr);
    /* A clock with no room for another epoch needs a second wait. */
    for (int round = 0; round < 2 && pool && pool->heap.held_bytes; round++) {
        TRY(wait_for_holds(dev, &pool->heap));
        pool = find_at(dev, name, stream, addr);
    }
    TRY(table_reserve(&dev->blocks.table));
    TRY(slab_reserve(&dev->blocks.extras, 1));
    TRY(slab_reserve(&dev->heaps.spans, 2));
    struct span *hole = pool ? pages_span_at(&pool->heap, addr) : NULL;
    if (!hole || !span_is_free_on(hole, pool->heap.safe->id) || addr % BLOCK_UNIT ||
        size > span_end(hole) - addr)
        return fail(KINTSU_ERR_POINTER, "the %" PRIu64 " bytes at %p are not free in that pool",
                    size, as_pointer(addr));
    *placed = (struct placed){&pool->heap, heap_carve(pool->heap.safe, hole, addr, size), NULL};
    return KINTSU_OK;
}

void named_pool_keep(struct device *dev, struct pool *pool) {
    if (!pool->replays.count) return;
    struct mark *mark = &pool->replays.items[0];
    mark->epoch = mark->clock->held_until = clock_now(&dev->clocks, mark->clock);
    mark->clock->is_trimmed = false;
}

/* Blocks that were held for a capture of it have no need to be any more. */
static kintsu_status release_all(struct device *dev, void *name) {
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (goes_by(heap->pool, *(kintsu_pool_name *)name)) TRY(release_pool(dev, heap->pool));
    }
    blocks_end_holds(dev);
    return KINTSU_OK;
}

kintsu_status kintsu_framework_release_pool(int device, kintsu_pool_name pool) {
    return core_if_open(&device, release_all, &pool);
}

static kintsu_status trim_pool(struct device *dev, void *data) {
    kintsu_pool_name name = *(kintsu_pool_name *)data;
    bool must_wait = false;
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        struct pool *pool = heap->pool;
        if (!has_name(pool, name) || !pool_is_draining(pool) || !pool_free_bytes(pool)) continue;
        pool->replays.items[0].clock->is_trimmed = must_wait = true;
    }
    bool done;
    if (must_wait)
        TRY(pending_try_synchronize(dev, dev->memory.access_mask, SCOPE_VANISHED, &done));
    uint64_t released = 0;
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (has_name(heap->pool, name))
            TRY(release_collect_pool(dev, heap->pool, UINT64_MAX, &released));
    }
    return queue_flush(&dev->memory.queue);
}

kintsu_status kintsu_framework_trim_pool(int device, kintsu_pool_name pool) {
    return core_if_open(&device, trim_pool, &pool);
}
