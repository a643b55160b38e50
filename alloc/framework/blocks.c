/* Allocating and freeing for a framework. */
#include "../allocate.h"
#include "../block.h"
#include "../core.h"
#include "../free.h"
#include "../lookup.h"
#include "../oom.h"
#include "../record/recorder.h"
#include "captures.h"
#include "named_pools.h"

static kintsu_stream handle_of(const kintsu_device_stream *stream) {
    return stream->handle == STREAM_LEGACY ? NULL : stream->handle;
}

static kintsu_status resolve(struct device *dev, const kintsu_device_stream *stream,
                             struct stream_use *use) {
    kintsu_stream handle = stream->handle;
    bool lasting = stream->lasting && !stream_is_default(handle) && stream->device == dev->index;
    if (lasting && !table_find(&dev->attached, (uintptr_t)handle)) TRY(streams_attach(dev, handle));
    TRY(streams_resolve_on(dev, handle, stream->device, use));
    struct lane *lane = use->lane;
    if (lasting && lane->kind == LANE_ATTACHED && list_empty(&lane->lasting))
        list_append(&dev->lasting_lanes, &lane->lasting);
    if (!list_empty(&lane->lasting)) {
        /* A library may capture the framework's stream without a word. */
        TRY(dev->driver->stream_capture(dev->driver->ctx, dev->index, handle, &use->capture));
        if (use->capture) dev->framework_capture_seen = true;
    }
    return streams_widen(dev, use->lane);
}

static kintsu_status allocate_on(struct device *dev, const kintsu_request *request,
                                 const kintsu_device_stream *stream, kintsu_pool_name name,
                                 struct span **block) {
    if (request->size > MAX_BLOCK_BYTES) return KINTSU_ERR_NO_MEMORY;
    struct target target = {.dev = dev};
    TRY(resolve(dev, stream, &target.use));
    if (!target.use.capture) TRY(captures_end_if_over(dev));
    if (target.use.capture && !pool_name_is_set(name)) name = UNCLAIMED_POOL;
    if (pool_name_is_set(name)) TRY(named_pool_get(dev, name, handle_of(stream), &target.pool));
    TRY(slab_reserve(&dev->notes, 1));
    return allocate_block(&target, request, block);
}

kintsu_status kintsu_framework_allocate(void **ptr, size_t size, const kintsu_device_stream *stream,
                                        kintsu_pool_name pool) {
    *ptr = NULL;
    if (!size) return KINTSU_OK;
    kintsu_request request = {
        .flags = KINTSU_REQUEST_MANAGED, .size = size, .site = __builtin_return_address(0)};
    const void *stack;
    origin_locate(&request.site, &stack);
    for (uint32_t attempt = 1;; attempt++) {
        struct device *dev;
        struct span *block = NULL;
        struct requester requester;
        requester_init(&requester, request.site, stack);
        TRY(core_lock_device(stream->device, &dev));
        kintsu_status status = allocate_on(dev, &request, stream, pool, &block);
        if (status == KINTSU_OK) {
            origin_begin(dev, block, handle_of(stream), stack);
            if (recorder_is_on()) recorder_allocated(dev, block, &requester);
            *ptr = as_pointer(block->addr);
        }
        if (status != KINTSU_ERR_NO_MEMORY) {
            device_unlock(dev);
            return status;
        }
        if (recorder_is_on())
            recorder_failed(dev, size, stream->handle ? stream->handle : STREAM_LEGACY, &requester);
        if (!oom_unlock_and_report(dev, size, attempt)) return status;
    }
}

static kintsu_status revive(struct device *dev, uint64_t addr, uint64_t size,
                            const kintsu_device_stream *stream, kintsu_pool_name name,
                            const struct requester *requester) {
    struct lane *lane;
    struct placed placed;
    /* The stream that the block had may be gone, so its handle serves only as the heap's key. */
    TRY(streams_device_lane(dev, dev->index, &lane));
    TRY(named_pool_carve(dev, name, handle_of(stream), addr, round_up(size, BLOCK_UNIT), &placed));
    block_begin(dev, placed.heap, placed.span, size, lane, requester->site);
    origin_begin(dev, placed.span, handle_of(stream), requester->source_stack);
    if (recorder_is_on()) recorder_allocated(dev, placed.span, requester);
    return KINTSU_OK;
}

kintsu_status kintsu_framework_revive(void *ptr, size_t size, const kintsu_device_stream *stream,
                                      kintsu_pool_name pool) {
    if (size - 1 >= MAX_BLOCK_BYTES)
        return fail(KINTSU_ERR_ARGUMENT, "there was no block of %zu bytes", size);
    const void *site = __builtin_return_address(0);
    const void *stack;
    origin_locate(&site, &stack);
    struct requester requester;
    requester_init(&requester, site, stack);
    struct device *dev;
    TRY(core_lock_device(stream->device, &dev));
    kintsu_status status = revive(dev, (uintptr_t)ptr, size, stream, pool, &requester);
    device_unlock(dev);
    return status;
}

static kintsu_status lock_block(const void *ptr, struct device **dev, struct span **block) {
    struct table_entry *entry;
    if (lookup_try_lock_block(ptr, dev, &entry)) {
        *block = entry_value(entry);
        if (block_origin(*block)) return KINTSU_OK;
        device_unlock(*dev);
    }
    TRY(core_usable());
    return fail(KINTSU_ERR_POINTER, "%p is not a live block of a framework", ptr);
}

kintsu_status kintsu_framework_meet_stream(const kintsu_device_stream *stream) {
    struct device *dev;
    struct stream_use use;
    TRY(core_lock_device(stream->device, &dev));
    kintsu_status status = resolve(dev, stream, &use);
    if (status == KINTSU_OK && !list_empty(&use.lane->lasting))
        captures_expect_on_lasting_stream(dev);
    device_unlock(dev);
    return status;
}

static bool is_in_live_pool(const struct device *dev, const struct span *block) {
    const struct pool *pool = block_heap(dev, block)->pool;
    return pool && !pool->released;
}

kintsu_status kintsu_framework_free(void *ptr) {
    if (!ptr) return KINTSU_OK;
    struct device *dev;
    struct span *block;
    kintsu_status status = lock_block(ptr, &dev, &block);
    if (status != KINTSU_OK) return status == KINTSU_ERR_FORKED ? KINTSU_OK : status;
    struct lane *lane = block->block.lane->owner;
    if (is_in_live_pool(dev, block))
        free_block_at(dev, block, lane, 0);
    else if ((status = block_prepare_free(dev, block, lane)) == KINTSU_OK)
        free_block_at(dev, block, lane, lane_now(dev, lane));
    device_unlock(dev);
    return status;
}

static kintsu_status record(struct device *dev, struct span *block,
                            const kintsu_device_stream *stream) {
    struct stream_use use;
    TRY(resolve(dev, stream, &use));
    struct lane *lane = use.lane;
    bool is_own =
        block_heap(dev, block)->pool
            ? lane->device == dev->index && block_origin(block)->stream == handle_of(stream)
            : lane == block->block.lane;
    if (is_own) return KINTSU_OK;
    /* A handle that may die cannot be fenced at the free, but its device can. */
    if (lane->kind != LANE_ATTACHED && lane->owner->kind == LANE_WIDE) lane = lane->owner;
    return block_add_user(dev, block, lane);
}

kintsu_status kintsu_framework_record_stream(void *ptr, const kintsu_device_stream *stream) {
    if (!ptr) return KINTSU_OK;
    struct device *dev;
    struct span *block;
    TRY(lock_block(ptr, &dev, &block));
    kintsu_status status = record(dev, block, stream);
    device_unlock(dev);
    return status;
}
