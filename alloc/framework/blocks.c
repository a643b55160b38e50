#include "blocks.h"

#include "api/allocate.h"
#include "api/devices.h"
#include "api/free.h"
#include "base/site.h"
#include "device/block.h"
#include "device/pending.h"
#include "named_pools.h"
#include "origin.h"
#include "process/core.h"
#include "process/lookup.h"
#include "quick.h"
#include "record/recorder.h"

static kintsu_stream handle_of(const kintsu_device_stream *stream) {
    return stream->handle == STREAM_LEGACY ? NULL : stream->handle;
}

kintsu_status framework_resolve(struct device *dev, const kintsu_device_stream *stream,
                                struct stream_use *use) {
    kintsu_stream handle = stream->handle;
    if (stream->lasting && !stream_is_default(handle) && stream->device == dev->index) {
        struct stream_clock *clock = table_get(&dev->streams.attached, (uintptr_t)handle);
        if (!clock || !clock->is_frameworks) TRY(streams_attach(dev, handle, true));
    }
    return streams_resolve_on(dev, handle, stream->device, use);
}

/* ---- Captures ---- */

kintsu_status kintsu_framework_capture_begin(int device) {
    struct device *dev;
    kintsu_framework_enter();
    TRY(devices_lock(device, &dev));
    captures_begin_framework(&dev->captures);
    device_unlock(dev);
    return KINTSU_OK;
}

kintsu_status kintsu_framework_capture_end(int device) {
    LOCK_DEVICE(dev, device);
    if (captures_end_framework(&dev->captures, false)) blocks_end_holds(dev);
    return KINTSU_OK;
}

/* This thread is using a pool outside any capture. PyTorch never reports the end of a capture
 * that failed, so if this thread began one, it is over. */
static void end_own_capture(struct device *dev) {
    if (captures_end_framework(&dev->captures, true)) blocks_end_holds(dev);
}

/* ---- Blocks ---- */

struct framework_allocation {
    struct allocation base;
    const kintsu_device_stream *stream;
    kintsu_pool_name pool;
    kintsu_tier tier;
};

static kintsu_status lock(const struct allocation *call, struct target *target) {
    return devices_lock(call->request.device, &target->dev);
}

static kintsu_status attempt(const struct allocation *call, struct target *target,
                             struct span **block) {
    const struct framework_allocation *own = (const struct framework_allocation *)call;
    struct device *dev = target->dev;
    kintsu_request request = call->request;
    kintsu_pool_name name = own->pool;
    target->client = CLIENT_FRAMEWORK;
    target->tier = own->tier;
    if (request.size > MAX_BLOCK_BYTES) return KINTSU_ERR_NO_MEMORY;
    TRY(framework_resolve(dev, own->stream, &target->use));
    if (target->use.capture && !pool_name_is_set(name)) name = UNCLAIMED_POOL;
    if (pool_name_is_set(name)) {
        if (!target->use.capture) end_own_capture(dev);
        TRY(named_pool_get(dev, name, handle_of(own->stream), target->tag, &target->pool));
    } else if (request.size > SMALL_BLOCK_BYTES) {
        request.alignment = dev->memory.host_page_bytes;
    }
    /* As in PyTorch, the very next request can have a block whose recorded streams have passed. */
    if (dev->holds.count) pending_poll_quietly(dev, SCOPE_STREAMS);
    TRY(slab_reserve(&dev->blocks.extras, 1));
    TRY(allocate_block(target, &request, block));
    origin_begin(dev, *block, handle_of(own->stream), call->source_stack);
    return KINTSU_OK;
}

static __attribute__((noinline)) kintsu_status
allocate_slowly(void **ptr, size_t size, const kintsu_device_stream *stream, kintsu_pool_name pool,
                kintsu_tier tier, const void *site, const void *stack) {
    struct framework_allocation call = {{{.flags = KINTSU_REQUEST_MANAGED | KINTSU_REQUEST_ASYNC,
                                          .size = size,
                                          .stream = stream->handle,
                                          .site = site,
                                          .device = stream->device},
                                         stack,
                                         lock,
                                         attempt},
                                        stream,
                                        pool,
                                        tier};
    return allocate_with_retries(&call.base, ptr);
}

ALWAYS_INLINE kintsu_status allocate(void **ptr, size_t size, const kintsu_device_stream *stream,
                                     kintsu_pool_name pool, kintsu_tier tier, const void *site) {
    *ptr = NULL;
    if (!size) return KINTSU_OK;
    const void *stack;
    site_locate(&site, &stack);
    kintsu_framework_enter();
    if (LIKELY(!pool_name_is_set(pool) && tier != KINTSU_TIER_HOST))
        *ptr = quick_allocate(size, stream, site, stack);
    return LIKELY(*ptr) ? KINTSU_OK : allocate_slowly(ptr, size, stream, pool, tier, site, stack);
}

kintsu_status kintsu_framework_allocate(void **ptr, size_t size, const kintsu_device_stream *stream,
                                        kintsu_pool_name pool) {
    return allocate(ptr, size, stream, pool, KINTSU_TIER_ANY, __builtin_return_address(0));
}

kintsu_status kintsu_framework_allocate_in(void **ptr, size_t size,
                                           const kintsu_device_stream *stream, kintsu_tier tier) {
    return allocate(ptr, size, stream, (kintsu_pool_name){0}, tier, __builtin_return_address(0));
}

kintsu_status kintsu_framework_revive(void *ptr, size_t size, const kintsu_device_stream *stream,
                                      kintsu_pool_name pool) {
    if (size - 1 >= MAX_BLOCK_BYTES)
        return fail(KINTSU_ERR_ARGUMENT, "there was no block of %zu bytes", size);
    const void *site = __builtin_return_address(0);
    const void *stack;
    site_locate(&site, &stack);
    struct requester requester;
    requester_init(&requester, site, stack);
    LOCK_DEVICE(dev, stream->device);
    struct stream_clock *clock;
    struct placed placed;
    /* The stream that the block had may be gone, so its handle serves only as the heap's key. */
    TRY(streams_device_clock(&dev->streams, dev->index, &clock));
    end_own_capture(dev);
    TRY(named_pool_carve(dev, pool, handle_of(stream), (uintptr_t)ptr, round_up(size, BLOCK_UNIT),
                         &placed));
    block_begin(&dev->blocks, placed.heap, placed.span, size, clock, site);
    origin_begin(dev, placed.span, handle_of(stream), stack);
    if (recorder_is_on()) recorder_allocated(dev, placed.span, &requester);
    return KINTSU_OK;
}

kintsu_status framework_lock_block(const void *ptr, struct device **dev, struct span **block) {
    if (lookup_try_lock_block(ptr, dev, block)) {
        if (block_origin(*block)) return KINTSU_OK;
        device_unlock(*dev);
    }
    TRY(core_usable());
    return fail(KINTSU_ERR_POINTER, "%p is not a live block of a framework", ptr);
}

kintsu_status framework_free(struct device *dev, struct span *block) {
    struct pool *pool = block_heap(&dev->heaps, block)->pool;
    struct stream_clock *clock = block->block.clock;
    if (pool) {
        named_pool_keep(dev, pool);
        free_block_at(dev, block, clock, 0);
        return KINTSU_OK;
    }
    TRY(affinity_clock(dev, CLIENT_FRAMEWORK, clock, &clock));
    TRY(block_prepare_free(&dev->heaps, block, clock));
    free_block_at(dev, block, clock, clock_now(&dev->clocks, clock));
    return KINTSU_OK;
}

kintsu_status kintsu_framework_free(void *ptr) {
    if (!ptr || LIKELY(quick_free(ptr))) return KINTSU_OK;
    struct device *dev;
    struct span *block;
    kintsu_status status = framework_lock_block(ptr, &dev, &block);
    if (status != KINTSU_OK) return status == KINTSU_ERR_POINTER ? status : KINTSU_OK;
    DEVICE_UNLOCKED_AT_END(dev);
    return framework_free(dev, block);
}

kintsu_status kintsu_framework_record_stream(void *ptr, const kintsu_device_stream *stream) {
    if (!ptr) return KINTSU_OK;
    struct device *dev;
    struct span *block;
    TRY(framework_lock_block(ptr, &dev, &block));
    DEVICE_UNLOCKED_AT_END(dev);
    struct stream_use use;
    TRY(framework_resolve(dev, stream, &use));
    struct stream_clock *clock = use.clock;
    bool is_own =
        block_heap(&dev->heaps, block)->pool
            ? clock->device == dev->index && block_origin(block)->stream == handle_of(stream)
            : clock == block->block.clock;
    return is_own ? KINTSU_OK : block_add_user(dev, block, clock);
}
