#include "quick.h"

#include "device/affinity.h"
#include "device/hits.h"
#include "origin.h"
#include "process/core.h"

/* NULL unless the stream is in no capture, and resolving it would change nothing. */
ALWAYS_INLINE struct stream_clock *quiet_clock(struct device *dev,
                                               const kintsu_device_stream *stream) {
    if (!stream->handle || stream->handle == STREAM_LEGACY)
        return dev->streams.legacy_wants_fence ? NULL : dev->streams.legacy;
    struct stream_clock *clock = table_get(&dev->streams.attached, (uintptr_t)stream->handle);
    uint64_t capture;
    if (!clock || !clock->is_frameworks || dev->captures.unannounced.stream ||
        dev->driver->stream_capture(dev->driver->ctx, dev->index, stream->handle, &capture) !=
            KINTSU_OK)
        return NULL;
    return capture ? NULL : clock;
}

/* As affinity_clock, but NULL where that would have to make one. */
ALWAYS_INLINE struct stream_clock *owner_of(const struct device *dev, struct stream_clock *clock) {
    return affinity_keeps(dev, CLIENT_FRAMEWORK) ? clock->kept : clock;
}

/* While any block is held, each request has to poll first. */
ALWAYS_INLINE uint64_t allocate_on(struct device *dev, uint64_t size,
                                   const kintsu_device_stream *stream, const void *site,
                                   const void *stack) {
    if (UNLIKELY(dev->holds.count || !dev->blocks.extras.spares || !hits_are_allowed(dev)))
        return 0;
    struct stream_clock *clock = quiet_clock(dev, stream);
    const struct stream_clock *owner = LIKELY(clock) ? owner_of(dev, clock) : NULL;
    if (UNLIKELY(!owner)) return 0;
    int index = heap_index_for(size);
    struct table_entry *entry =
        hit_allocate(dev, owner->main_lists[index], size,
                     index == HEAP_LARGE ? dev->memory.host_page_bytes : BLOCK_UNIT, clock, site);
    if (UNLIKELY(!entry)) return 0;
    entry_set_flag(entry, false);
    struct span *block = entry_value(entry);
    (void)block_new_extra(&dev->blocks, block);
    origin_begin(dev, block, clock == dev->streams.legacy ? NULL : stream->handle, stack);
    return entry->key;
}

void *quick_allocate(uint64_t size, const kintsu_device_stream *stream, const void *site,
                     const void *stack) {
    struct device *dev =
        (uint32_t)stream->device < MAX_DEVICES ? core_device(stream->device) : NULL;
    if (UNLIKELY(!dev || size > MAX_BLOCK_BYTES || core_is_in_scope() || !hit_lock(dev)))
        return NULL;
    uint64_t addr = allocate_on(dev, size, stream, site, stack);
    hit_unlock(dev);
    core_note_device(dev);
    return as_pointer(addr);
}

ALWAYS_INLINE bool free_on(struct device *dev, uint64_t addr) {
    struct table_entry *entry = table_find(&dev->blocks.table, addr);
    if (UNLIKELY(!entry || !hits_are_allowed(dev))) return false;
    struct span *block = entry_value(entry);
    struct block_extra *extra = block->block.extra;
    if (UNLIKELY(!extra || !extra_is_only_origin(extra) || span_list_id(block) >= MAIN_HEAPS))
        return false;
    struct stream_clock *owner = owner_of(dev, block->block.clock);
    struct free_list *list = LIKELY(owner) ? owner->main_lists[span_list_id(block)] : NULL;
    if (UNLIKELY(!list)) return false;
    table_remove(&dev->blocks.table, entry);
    block_uncount(&dev->blocks, block);
    origin_end(dev, block);
    slab_give(&dev->blocks.extras, extra);
    free_list_put(list, block, clock_now(&dev->clocks, owner));
    return true;
}

bool quick_free(void *ptr) {
    struct device *dev = core_likely_device();
    if (UNLIKELY(!dev || !hit_lock(dev))) return false;
    bool is_freed = free_on(dev, (uintptr_t)ptr);
    hit_unlock(dev);
    return is_freed;
}
