#include "sleep.h"

#include "backup.h"
#include "base/host.h"
#include "base/units.h"
#include "events.h"
#include "heap/rebind.h"
#include "pending.h"
#include "release.h"
#include "sheet.h"

/* Pages are mapped and unmapped while the bus is busy with others, in steps of about this size. */
#define STEP_BYTES (128 * MIB)
#define WAIT_NS UINT64_C(1000000000)

static bool is_meant(const struct heap *heap, const char *tag) {
    return !heap_is_on_host(heap) && (!tag || heap->tag == tag);
}

static bool has_pages(const struct heap *heap) {
    return heap->pool ? heap->mapped_bytes
                      : heap->pair[HEAP_SMALL].mapped_bytes || heap->pair[HEAP_LARGE].mapped_bytes;
}

static bool is_to_sleep(const struct heap *heap, const char *tag) {
    return is_meant(heap, tag) && !heap->is_asleep && has_pages(heap);
}

static bool is_to_wake(const struct heap *heap, const char *tag) {
    return is_meant(heap, tag) && heap->is_asleep;
}

/* Declares `struct heap *each`. */
#define EACH_HEAP(each, dev, is_wanted, tag)                                                       \
    LIST_EACH(heap, each, &(dev)->heaps.all, link)                                                 \
    for (bool is_due = is_wanted(each, tag); is_due; is_due = false)

/* ---- What cannot sleep ---- */

/* PyTorch never reports the end of a capture that failed, so on the thread that began one the
 * streams themselves are asked. */
static kintsu_status find_capture(struct device *dev, uint64_t *capture) {
    const struct driver *driver = dev->driver;
    const struct captures *captures = &dev->captures;
    *capture =
        any_capture_is_announced() ||
        (captures->framework.goes_on && !pthread_equal(captures->framework.thread, pthread_self()));
    if (!*capture) TRY(driver->stream_capture(driver->ctx, dev->index, STREAM_LEGACY, capture));
    LIST_EACH(stream_clock, clock, &dev->clocks.all, link) {
        if (!*capture && clock->kind == CLOCK_ATTACHED && clock->is_frameworks)
            TRY(driver->stream_capture(driver->ctx, clock->device, clock->handle, capture));
    }
    return KINTSU_OK;
}

kintsu_status sleep_check_captures(struct device *dev) {
    uint64_t capture;
    TRY(find_capture(dev, &capture));
    return capture ? fail(KINTSU_ERR_BUSY, "a CUDA graph is being captured") : KINTSU_OK;
}

kintsu_status sleep_settle(struct device *dev, const char *tag) {
    /* A clock with no room for another epoch needs a second wait. */
    for (int round = 0; round < 2; round++) {
        bool is_wanted = false;
        bool done;
        EACH_HEAP(heap, dev, is_to_sleep, tag) is_wanted |= !round || heap->held_bytes;
        if (is_wanted) TRY(pending_try_synchronize(dev, device_users(dev), SCOPE_VANISHED, &done));
    }
    return KINTSU_OK;
}

static kintsu_status check_block(const struct span *block) {
    const struct block_extra *extra = block->block.extra;
    if (extra && (extra->is_exported || extra->leases))
        return fail(KINTSU_ERR_BUSY,
                    "the block of %s at %p has been shared with another process: free it first",
                    units(block_requested(block)).text, as_pointer(block->addr));
    return KINTSU_OK;
}

static kintsu_status check_heap(const struct heap *heap) {
    if (heap->held_bytes)
        return fail(KINTSU_ERR_BUSY,
                    "%s has been freed, but another process or thread still uses it",
                    units(heap->held_bytes).text);
    for (size_t i = 0; i < heap->pages.count; i++)
        if (heap->pages.items[i].is_registered)
            return fail(KINTSU_ERR_BUSY,
                        "the memory at %p has been opened to another process or a network card",
                        as_pointer(heap->pages.items[i].addr));
    return KINTSU_OK;
}

kintsu_status sleep_check(const struct device *dev, const char *tag) {
    if (sanitize_is_on(dev))
        return fail(KINTSU_ERR_UNSUPPORTED, "nothing sleeps under the option 'sanitize'");
    const struct spill *spill = &dev->spill;
    if (!tag && (spill->out.live || spill->out.held || spill->in.live || spill->twin_bytes))
        return fail(KINTSU_ERR_BUSY, "the option 'spill' has moved untagged blocks");
    EACH_HEAP(heap, dev, is_to_sleep, tag) TRY(check_heap(heap));
    TABLE_EACH(span, block, &dev->blocks.table) {
        if (!is_to_sleep(block_heap(&dev->heaps, block), tag)) continue;
        if (block_is_twin(block))
            return fail(KINTSU_ERR_BUSY, "the option 'spill' is moving blocks between the tiers");
        TRY(check_block(block));
    }
    return KINTSU_OK;
}

/* ---- Pages and copies ---- */

struct fence {
    struct heap *heap;
    uint64_t end; /* It covers the copies of the heap's pages below this. */
    struct driver_event *event;
};

struct transfer {
    struct device *dev;
    bool to_host;
    struct stretches copies;
    ARRAY(struct fence) fences;
};

static void transfer_end(struct transfer *transfer) {
    const struct driver *driver = transfer->dev->driver;
    for (size_t i = 0; i < transfer->fences.count; i++)
        driver->event_destroy(driver->ctx, transfer->fences.items[i].event);
    host_free(transfer->fences.items);
    host_free(transfer->copies.list.items);
}

/* Rebinds the pages from `start` that begin below `end`, or for PAGE_NOWHERE those that end there.
 */
static kintsu_status rebind(struct device *dev, struct heap *heap, uint64_t start, uint64_t end,
                            enum page_location location) {
    const struct page *first = pages_from(heap, start);
    const struct page *after = pages_from(heap, end);
    if (!after)
        after = heap->pages.items + heap->pages.count;
    else if (location != PAGE_NOWHERE && after->addr < end)
        after++;
    if (!first || first >= after) return KINTSU_OK;
    return pages_rebind(&dev->views, heap,
                        (struct extent){first->addr, after[-1].addr + after[-1].size}, location);
}

static kintsu_status add_fence(struct transfer *transfer, struct heap *heap, uint64_t end) {
    const struct driver *driver = transfer->dev->driver;
    struct fence fence = {heap, end, NULL};
    TRY(ARRAY_RESERVE(transfer->fences, transfer->fences.count + 1));
    TRY(driver->event_create(driver->ctx, transfer->dev->index, &fence.event));
    transfer->fences.items[transfer->fences.count++] = fence;
    return driver->event_record(driver->ctx, fence.event, STREAM_LEGACY);
}

static kintsu_status copy(const struct transfer *transfer, const struct stretch *stretch,
                          uint64_t offset, uint64_t bytes) {
    const struct device *dev = transfer->dev;
    return dev->driver->copy_pinned(dev->driver->ctx, dev->index, stretch->addr + offset,
                                    stretch->host + offset, bytes, transfer->to_host);
}

/* They need pages of both heaps, so they go out first and come back last. */
static kintsu_status copy_stitched(struct transfer *transfer, const struct heap *heap) {
    if (heap->index != HEAP_LARGE) return KINTSU_OK;
    TRY(backup_list_copies(transfer->dev, heap, &transfer->copies));
    for (size_t i = 0; i < transfer->copies.list.count; i++) {
        const struct stretch *stretch = &transfer->copies.list.items[i];
        if (stretch->is_stitched) TRY(copy(transfer, stretch, 0, stretch->bytes));
    }
    return KINTSU_OK;
}

/* On the way out, fences follow the copies. On the way back, each copy follows its pages, and the
 * heap has all of those at the end. */
static kintsu_status copy_at_home(struct transfer *transfer, struct heap *heap) {
    struct device *dev = transfer->dev;
    uint64_t unfenced = 0;
    uint64_t bound = 0;
    TRY(backup_list_copies(dev, heap, &transfer->copies));
    for (size_t i = 0; i < transfer->copies.list.count; i++) {
        const struct stretch *stretch = &transfer->copies.list.items[i];
        for (uint64_t done = 0; !stretch->is_stitched && done < stretch->bytes;) {
            uint64_t bytes = min_u64(stretch->bytes - done, STEP_BYTES);
            uint64_t end = stretch->addr + done + bytes;
            if (!transfer->to_host) TRY(rebind(dev, heap, bound, end, PAGE_ON_DEVICE));
            TRY(copy(transfer, stretch, done, bytes));
            bound = end;
            done += bytes;
            if (!transfer->to_host || (unfenced += bytes) < STEP_BYTES) continue;
            TRY(add_fence(transfer, heap, end));
            unfenced = 0;
        }
    }
    return transfer->to_host ? add_fence(transfer, heap, UINT64_MAX)
                             : rebind(dev, heap, bound, UINT64_MAX, PAGE_ON_DEVICE);
}

static kintsu_status unbind_behind_fences(const struct transfer *transfer) {
    struct device *dev = transfer->dev;
    for (size_t i = 0; i < transfer->fences.count; i++) {
        const struct fence *fence = &transfer->fences.items[i];
        uint64_t start = i && fence[-1].heap == fence->heap ? fence[-1].end : 0;
        for (bool done = false; !done;)
            TRY(dev->driver->event_wait(dev->driver->ctx, fence->event, WAIT_NS, &done));
        TRY(rebind(dev, fence->heap, start, fence->end, PAGE_NOWHERE));
    }
    return KINTSU_OK;
}

/* For what a failure has left with memory. */
static kintsu_status unbind_sleepers(struct device *dev, const char *tag) {
    TRY(driver_wait_for(dev->driver, bit(dev->index), true));
    EACH_HEAP(heap, dev, is_to_wake, tag) TRY(rebind(dev, heap, 0, UINT64_MAX, PAGE_NOWHERE));
    return queue_flush(&dev->memory.queue);
}

/* ---- The records ---- */

static void tell_of_pages(const struct device *dev, const struct heap *heap, bool are_mapped) {
    for (const struct page *page = pages_from(heap, 0); page;) {
        uint64_t end = pages_run_at(heap, page->addr).end;
        events_tell(dev, &(struct event){are_mapped ? EVENT_MAPPED : EVENT_UNMAPPED, heap,
                                         page->addr, .bytes = end - page->addr});
        page = pages_from(heap, end);
    }
}

static void mark_asleep(struct device *dev, const char *tag) {
    TABLE_EACH(span, block, &dev->blocks.table) {
        if (!is_to_sleep(block_heap(&dev->heaps, block), tag)) continue;
        events_tell(dev, &(struct event){EVENT_ASLEEP, .block = block});
        block_count_asleep(&dev->blocks, block, true);
    }
    EACH_HEAP(heap, dev, is_to_sleep, tag) {
        tell_of_pages(dev, heap, false);
        dev->memory.reserved -= heap->mapped_bytes;
        heap->is_asleep = true;
        /* Only blocks that have been freed were shared, and a trim would have cut those loose too.
         */
        for (size_t i = 0; i < heap->pages.count; i++)
            heap->pages.items[i].is_exported = false;
    }
}

static void mark_awake(struct device *dev, const char *tag) {
    struct blocks *blocks = &dev->blocks;
    EACH_HEAP(heap, dev, is_to_wake, tag) {
        dev->memory.reserved += heap->mapped_bytes;
        heap->woke = ++dev->memory.births;
        tell_of_pages(dev, heap, true);
    }
    TABLE_EACH(span, block, &blocks->table) {
        if (!is_to_wake(block_heap(&dev->heaps, block), tag)) continue;
        block_count_asleep(blocks, block, false);
        events_tell(dev, &(struct event){EVENT_AWAKE, .block = block});
    }
    EACH_HEAP(heap, dev, is_to_wake, tag) heap->is_asleep = false;
    blocks->peak_requested = max_u64(blocks->peak_requested, blocks->requested);
    blocks->peak_allocated = max_u64(blocks->peak_allocated, blocks->allocated);
    sheet_note_peak(dev);
}

/* ---- Sleeping and waking ---- */

static kintsu_status drop_idle_pages(struct device *dev, struct heap *heap) {
    bool has_graphs = heap->pool && !heap->pool->released;
    return has_graphs ? KINTSU_OK : release_idle_pages(dev, heap, UINT64_MAX, &(uint64_t){0});
}

kintsu_status sleep_prepare(struct device *dev, const char *tag, bool keeps) {
    TRY(driver_wait_for(dev->driver, device_users(dev), true));
    EACH_HEAP(heap, dev, is_to_sleep, tag) heap_make_safe(heap);
    EACH_HEAP(heap, dev, is_to_sleep, tag) {
        TRY(drop_idle_pages(dev, heap));
    }
    TRY(queue_flush(&dev->memory.queue));
    TRY(sleep_collect(dev));
    EACH_HEAP(heap, dev, is_to_sleep, tag) {
        if (keeps) TRY(backup_prepare(dev, heap));
    }
    return KINTSU_OK;
}

void sleep_cancel(struct device *dev, const char *tag) {
    EACH_HEAP(heap, dev, is_to_sleep, tag) backup_clear(heap, false);
    error_mute();
    (void)backups_collect(dev);
    error_unmute();
}

static kintsu_status send_out(struct transfer *transfer, const char *tag) {
    struct device *dev = transfer->dev;
    EACH_HEAP(heap, dev, is_to_sleep, tag) TRY(copy_stitched(transfer, heap));
    EACH_HEAP(heap, dev, is_to_sleep, tag) TRY(copy_at_home(transfer, heap));
    mark_asleep(dev, tag);
    TRY(unbind_behind_fences(transfer));
    return queue_flush(&dev->memory.queue);
}

kintsu_status sleep_commit(struct device *dev, const char *tag) {
    struct transfer transfer = {.dev = dev, .to_host = true};
    kintsu_status status = send_out(&transfer, tag);
    transfer_end(&transfer);
    return status;
}

uint64_t sleep_bytes(const struct device *dev, const char *tag) {
    uint64_t bytes = 0;
    EACH_HEAP(heap, dev, is_to_wake, tag) bytes += heap->mapped_bytes;
    return bytes;
}

/* After a failure, copies may still be running on pages of a sleeping heap. */
static bool has_memory(const struct heap *heap) {
    for (size_t i = 0; i < heap->pages.count; i++)
        if (heap->pages.items[i].location != PAGE_NOWHERE) return true;
    return false;
}

kintsu_status sleep_collect(struct device *dev) {
    uint64_t capture;
    if (list_empty(&dev->backups) && !sleep_bytes(dev, NULL)) return KINTSU_OK;
    TRY(find_capture(dev, &capture));
    if (capture) return KINTSU_OK;
    EACH_HEAP(heap, dev, is_to_wake, NULL) {
        if (has_memory(heap)) TRY(unbind_sleepers(dev, NULL));
        TRY(drop_idle_pages(dev, heap));
    }
    EACH_HEAP(heap, dev, is_meant, NULL) {
        if (has_pages(heap)) continue;
        heap->is_asleep = false;
        backup_clear(heap, false);
    }
    TRY(queue_flush(&dev->memory.queue));
    return backups_collect(dev);
}

static kintsu_status bring_back(struct transfer *transfer, const char *tag) {
    struct device *dev = transfer->dev;
    EACH_HEAP(heap, dev, is_to_wake, tag) TRY(copy_at_home(transfer, heap));
    EACH_HEAP(heap, dev, is_to_wake, tag) TRY(copy_stitched(transfer, heap));
    return driver_wait_for(dev->driver, bit(dev->index), true);
}

kintsu_status sleep_wake(struct device *dev, const char *tag, bool keeps_backups) {
    struct transfer transfer = {.dev = dev};
    kintsu_status status = sleep_bytes(dev, tag) ? bring_back(&transfer, tag) : KINTSU_OK;
    transfer_end(&transfer);
    error_mute();
    if (status == KINTSU_OK) {
        mark_awake(dev, tag);
        EACH_HEAP(heap, dev, is_meant, tag) backup_clear(heap, keeps_backups);
        (void)backups_collect(dev);
    } else {
        (void)unbind_sleepers(dev, tag);
    }
    error_unmute();
    return status;
}

void sleep_explain(const struct device *dev) {
    uint64_t bytes = sleep_bytes(dev, NULL);
    if (bytes)
        error_append("\nasleep, and not on the device: %s of blocks, which take %s to wake",
                     units(dev->blocks.asleep_requested).text, units(bytes).text);
}
