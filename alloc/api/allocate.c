#include "allocate.h"

#include "base/sized.h"
#include "base/units.h"
#include "capacity.h"
#include "device/hits.h"
#include "device/relocate.h"
#include "device/sheet.h"
#include "device/spill.h"
#include "device/tags.h"
#include "device/widen.h"
#include "devices.h"
#include "generation.h"
#include "pools.h"
#include "process/core.h"
#include "process/oom.h"
#include "process/spill_report.h"
#include "record/recorder.h"

#define MAX_ALIGNMENT GIB
#define KNOWN_FLAGS (KINTSU_REQUEST_ASYNC | KINTSU_REQUEST_DEVICE | KINTSU_REQUEST_MANAGED)

static kintsu_status place_block(const struct target *target, struct heap *heap,
                                 struct stream_clock *owner, const kintsu_request *request,
                                 struct span **block) {
    struct device *dev = target->dev;
    struct stream_clock *clock = target->use.clock;
    struct pool *pool = target->pool;
    struct want want = {
        .size = round_up(request->size, BLOCK_UNIT),
        .alignment = max_u64(request->alignment, BLOCK_UNIT),
        .heap = heap,
        .clock = owner,
        .client = target->client,
    };
    bool checked = sanitizer_checks(&dev->sanitizer, want.heap);
    if (checked) want.size += sanitizer_red_zone(request->size);
    struct placed placed;
    if (clock) clock->refs++;
    if (pool) pool->requests++;
    /* Work on such a block is neither in the capture nor before it. */
    if (pool && !target->use.capture) pool->capture.before = (struct mark){0};
    kintsu_status status = relocate_reclaim(dev, !pool);
    if (status == KINTSU_OK)
        status = spill_is_on(dev) && !pool
                     ? spill_place(dev, &want, target->tier, request->site, &placed)
                     : place(dev, &want, &placed);
    if (clock) clock->refs--;
    if (pool) pool->requests--;
    TRY(status);
    *block = placed.span;
    block_begin(&dev->blocks, placed.heap, *block, request->size, clock, request->site);
    if (heap_is_on_host(placed.heap)) spill_count(&dev->spill, *block);
    if (heap_is_on_host(placed.heap) && target->tag)
        block_extra_of(&dev->blocks, *block)->has_tag = true;
    if (placed.view) block_extra_of(&dev->blocks, *block)->view = placed.view;
    if (checked) {
        (void)block_extra_of(&dev->blocks, *block); /* For the quarantine: a free cannot fail. */
        sanitizer_allocated(&dev->sanitizer, placed.heap, *block);
    }
    sheet_note_peak(dev);
    return KINTSU_OK;
}

/* A pool of the C calls has the tag of its first request. */
static kintsu_status choose_heap(const struct target *target, uint64_t size, struct heap **heap) {
    struct pool *pool = target->pool;
    if (pool) {
        *heap = &pool->heap;
        if (!pool->heap.mapped_bytes) pool->heap.tag = target->tag;
        return KINTSU_OK;
    }
    TRY(tags_get_pair(&target->dev->heaps, target->tag, heap));
    *heap += heap_index_for(size);
    return KINTSU_OK;
}

kintsu_status allocate_block(struct target *target, const kintsu_request *request,
                             struct span **block) {
    struct device *dev = target->dev;
    bool in_generation = core_may_have_generation();
    if (in_generation) TRY(slab_reserve(&dev->blocks.extras, 1));
    struct stream_clock *clock = target->use.clock;
    struct stream_clock *owner = NULL;
    if (clock && target->client == CLIENT_C)
        owner = clock->owner;
    else if (clock && !target->pool)
        TRY(affinity_clock(dev, target->client, clock, &owner));
    *block = NULL;
    struct heap *heap;
    TRY(choose_heap(target, request->size, &heap));
    if (!target->pool && request->alignment <= dev->memory.host_page_bytes &&
        !sanitize_is_on(dev) && target->tier != KINTSU_TIER_HOST) {
        TRY(slab_reserve(&dev->heaps.spans, 2));
        struct free_list *list = heap_find_list(heap, owner);
        const struct table_entry *entry =
            hit_allocate(dev, list, request->size, max_u64(request->alignment, BLOCK_UNIT), clock,
                         request->site);
        if (entry) *block = entry_value(entry);
    }
    kintsu_status status = *block ? KINTSU_OK : place_block(target, heap, owner, request, block);
    target->was_overtaken = status == KINTSU_ERR_BUSY && heap->is_asleep &&
                            (!target->pool || pool_is_named(target->pool));
    TRY(status);
    if (in_generation) {
        struct block_extra *extra = block_extra_of(&dev->blocks, *block);
        extra->managed = request->flags & KINTSU_REQUEST_MANAGED;
        generation_join(extra, dev->index);
    }
    return KINTSU_OK;
}

/* Opening the first device may start a recording, and a stack cannot be taken under the lock. */
static kintsu_status lock_as_requester(const struct allocation *call, struct target *target,
                                       struct requester *requester) {
    for (bool may_repeat = !recorder_is_on();; may_repeat = false) {
        requester_init(requester, call->request.site, call->source_stack);
        TRY(call->lock(call, target));
        if (!may_repeat || !recorder_is_on()) return KINTSU_OK;
        device_unlock(target->dev);
    }
}

static kintsu_stream ordering_stream(const kintsu_request *request) {
    if (!(request->flags & KINTSU_REQUEST_ASYNC)) return NULL;
    return request->stream ? request->stream : STREAM_LEGACY;
}

kintsu_status allocate_with_retries(const struct allocation *call, void **ptr) {
    const kintsu_request *request = &call->request;
    bool has_unpinned = false;
    for (uint32_t attempt = 1;;) {
        struct requester requester;
        struct target target = {.tag = core_tag()};
        struct span *block = NULL;
        TRY(lock_as_requester(call, &target, &requester));
        kintsu_status status = call->attempt(call, &target, &block);
        if (status == KINTSU_OK) {
            if (recorder_is_on()) recorder_allocated(target.dev, block, &requester);
            *ptr = as_pointer(block->addr);
        }
        if (target.was_overtaken) {
            device_unlock(target.dev);
            continue;
        }
        if (status != KINTSU_ERR_NO_MEMORY || target.tier != KINTSU_TIER_ANY) {
            spill_report_unlock(target.dev);
            return status;
        }
        /* The other devices share the host's memory with this one. */
        uint64_t others = core_open_mask() & ~bit(target.dev->index);
        if (others && !has_unpinned && spill_is_on(target.dev) && !target.pool) {
            device_unlock(target.dev);
            has_unpinned = true;
            TRY(capacity_unpin(others));
            continue;
        }
        if (recorder_is_on())
            recorder_failed(target.dev, request->size, ordering_stream(request), &requester);
        if (!oom_unlock_and_report(target.dev, request->size, attempt++, target.pool != NULL))
            return status;
    }
}

/* ---- The public calls ---- */

static kintsu_status lock_target(const struct allocation *call, struct target *target) {
    const kintsu_request *request = &call->request;
    bool async = request->flags & KINTSU_REQUEST_ASYNC;
    bool has_device = request->flags & KINTSU_REQUEST_DEVICE;
    if (request->pool)
        TRY(pool_lock(request->pool, &target->dev, &target->pool));
    else if (async && !has_device)
        return devices_lock_for_stream(request->stream, &target->dev, &target->use);
    else
        TRY(devices_lock(has_device ? request->device : KINTSU_CURRENT_DEVICE, &target->dev));

    struct device *dev = target->dev;
    kintsu_status status = KINTSU_OK;
    if (has_device && request->device != KINTSU_CURRENT_DEVICE && request->device != dev->index)
        status = fail(KINTSU_ERR_ARGUMENT, "the pool is on device %d, not on device %d", dev->index,
                      request->device);
    else if (async)
        status = streams_resolve(dev, request->stream, &target->use);
    if (status != KINTSU_OK) device_unlock(dev);
    return status;
}

static kintsu_status attempt(const struct allocation *call, struct target *target,
                             struct span **block) {
    if (target->use.capture) TRY(pool_route_request(target->dev, &target->use, &target->pool));
    return allocate_block(target, &call->request, block);
}

static kintsu_status check_request(const kintsu_request *request) {
    if (request->size > MAX_BLOCK_BYTES)
        return fail(KINTSU_ERR_ARGUMENT,
                    "a size of %zu bytes is beyond any device: it has probably overflowed",
                    request->size);
    if (request->alignment > MAX_ALIGNMENT || (request->alignment & (request->alignment - 1)))
        return fail(KINTSU_ERR_ARGUMENT, "an alignment of %zu is not a power of two up to %s",
                    request->alignment, units(MAX_ALIGNMENT).text);
    if (request->flags & ~(uint32_t)KNOWN_FLAGS)
        return fail(KINTSU_ERR_ARGUMENT, "the request has flags unknown to this release: %#x",
                    request->flags & ~(uint32_t)KNOWN_FLAGS);
    if (request->unused)
        return fail(KINTSU_ERR_ARGUMENT, "the request's `unused` field must be zero");
    return core_usable();
}

static kintsu_status allocate(void **ptr, const kintsu_request *request) {
    if (!ptr) return fail(KINTSU_ERR_ARGUMENT, "there is no place to store the pointer");
    *ptr = NULL;
    TRY(check_request(request));
    if (!request->size) return KINTSU_OK;
    return allocate_with_retries(&(struct allocation){*request, NULL, lock_target, attempt}, ptr);
}

static __attribute__((noinline)) kintsu_status
allocate_simply(void **ptr, size_t size, uint32_t flags, kintsu_stream stream, const void *site) {
    kintsu_request request = {.flags = flags, .size = size, .stream = stream, .site = site};
    return allocate(ptr, &request);
}

kintsu_status kintsu_malloc(void **ptr, size_t size) {
    return allocate_simply(ptr, size, 0, NULL, __builtin_return_address(0));
}

/* Under `hit_lock`, which it drops. Gives zero unless it was a hit. */
ALWAYS_INLINE uint64_t allocate_quickly(struct device *dev, uint64_t size, uint64_t alignment,
                                        kintsu_stream stream, const void *site) {
    struct stream_clock *clock = streams_find_quick(dev, stream);
    const struct table_entry *entry =
        LIKELY(clock) ? hit_allocate(dev, clock->owner->main_lists[heap_index_for(size)], size,
                                     alignment, clock, site)
                      : NULL;
    uint64_t addr = entry ? entry->key : 0;
    hit_unlock(dev);
    return addr;
}

static __attribute__((noinline)) uint64_t
allocate_beside_others(struct device *dev, uint64_t size, kintsu_stream stream, const void *site) {
    if (UNLIKELY(device_is_locked_here(dev) || any_capture_is_announced())) return 0;
    uint64_t addr = shard_allocate(&dev->shards, stream, size, site);
    if (LIKELY(addr)) return addr;
    hit_wait_for_lock(dev);
    if (!hit_open_shard(dev, stream)) {
        shards_close(&dev->shards);
        return allocate_quickly(dev, size, BLOCK_UNIT, stream, site);
    }
    addr = shard_allocate_slowly(&dev->shards, stream, size, site);
    hit_unlock(dev);
    if (!addr && heap_index_for(size) == HEAP_SMALL) widen_small_heap(dev, size);
    return addr;
}

kintsu_status kintsu_malloc_async(void **ptr, size_t size, kintsu_stream stream) {
    const void *site = __builtin_return_address(0);
    struct device *dev = core_likely_device();
    if (LIKELY(dev && ptr && size - 1 < MAX_BLOCK_BYTES && !core_is_in_scope())) {
        uint64_t addr = LIKELY(hit_try_lock(dev))
                            ? allocate_quickly(dev, size, BLOCK_UNIT, stream, site)
                            : allocate_beside_others(dev, size, stream, site);
        *ptr = as_pointer(addr);
        if (LIKELY(addr)) return KINTSU_OK;
    }
    return allocate_simply(ptr, size, KINTSU_REQUEST_ASYNC, stream, site);
}

void *allocate_if_hit(struct device *dev, uint64_t size, uint64_t alignment, kintsu_stream stream,
                      const void *site) {
    if (!dev || size - 1 >= MAX_BLOCK_BYTES || core_is_in_scope() || !hit_lock(dev)) return NULL;
    return as_pointer(allocate_quickly(dev, size, alignment, stream, site));
}

kintsu_status kintsu_allocate(void **ptr, const kintsu_request *theirs) {
    if (ptr) *ptr = NULL;
    TRY(SIZED_CHECK(theirs, kintsu_request));
    kintsu_request request = {.struct_size = sizeof request};
    sized_write(&request, theirs);
    if (!request.site) request.site = __builtin_return_address(0);
    return allocate(ptr, &request);
}
