/* kintsu_check: recounts every running total from the raw state. */
#include "device/sheet.h"
#include "process/core.h"

#include <inttypes.h>

#define EXPECT(condition, addr)                                                                    \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return fail(KINTSU_ERR_CORRUPT, "at %#" PRIx64 ", expected %s", (uint64_t)(addr),      \
                        #condition);                                                               \
    } while (0)

static kintsu_status same(const char *what, uint64_t kept, uint64_t counted) {
    if (kept == counted) return KINTSU_OK;
    return fail(KINTSU_ERR_CORRUPT, "%s is %" PRIu64 ", but a recount gives %" PRIu64, what, kept,
                counted);
}

/* Bytes by kind of span. */
struct recount {
    uint64_t bytes[SPAN_EDGE + 1];
    uint64_t gaps;
};

static kintsu_status check_region(const struct device *dev, const struct heap *heap,
                                  const struct region *region, struct recount *recount) {
    for (const struct span *span = region->low.next; span != &region->high; span = span->next) {
        enum span_kind kind = span_kind(span);
        EXPECT(kind < SPAN_EDGE && span->size && span->size % BLOCK_UNIT == 0, span->addr);
        EXPECT(span->prev->next == span && span->next->prev == span, span->addr);
        EXPECT(span_end(span->prev) == span->addr && span_end(span) == span->next->addr,
               span->addr);
        if (kind == SPAN_BLOCK)
            EXPECT(table_get(&dev->blocks.table, span->addr) == span, span->addr);
        if (kind == SPAN_GAP) EXPECT(span_kind(span->next) != SPAN_GAP, span->addr);
        if (kind != SPAN_GAP && kind != SPAN_LENT)
            EXPECT(heaps_list_of(&dev->heaps, span) &&
                       heaps_list_of(&dev->heaps, span)->heap == heap,
                   span->addr);
        recount->bytes[kind] += span->size;
        recount->gaps += kind == SPAN_GAP;
    }
    return KINTSU_OK;
}

/* The pages tile exactly what the spans say is mapped. */
static kintsu_status check_pages(const struct heap *heap) {
    size_t next = 0;
    LIST_EACH(region, region, &heap->regions, link) {
        uint64_t mapped_end = region->low.addr;
        for (const struct span *span = region->low.next; span; span = span->next) {
            if (span_kind(span) == SPAN_GAP || span_kind(span) == SPAN_EDGE) {
                EXPECT(mapped_end == span->addr, span->addr);
                mapped_end = span_end(span);
            }
            for (; mapped_end < span_end(span); mapped_end += heap->pages.items[next++].size)
                EXPECT(next < heap->pages.count && heap->pages.items[next].addr == mapped_end,
                       mapped_end);
        }
    }
    return same("the number of pages", heap->pages.count, next);
}

static kintsu_status check_hole(const struct free_list *list, const struct span *hole,
                                uint64_t *pending_bytes) {
    const struct span *last = hole->hole.other_end;
    EXPECT(last->hole.other_end == hole && (list->clock || last == hole), hole->addr);
    EXPECT(!span_is_free_on(hole->prev, list->id) && !span_is_free_on(last->next, list->id),
           hole->addr);
    for (const struct span *piece = hole; piece != last->next; piece = piece->next) {
        uint64_t epoch = span_value(piece);
        EXPECT(span_is_free_on(piece, list->id), piece->addr);
        EXPECT(epoch <= (list->clock ? list->clock->open : 0), piece->addr);
        if (!free_list_is_pending(list, epoch)) continue;
        EXPECT(clock_is_busy(list->clock), piece->addr);
        pending_bytes[epoch % EPOCH_RING] += piece->size;
    }
    return KINTSU_OK;
}

static kintsu_status check_list(const struct free_list *list) {
    uint64_t free_bytes = 0;
    uint64_t pending_bytes[EPOCH_RING] = {0};
    for (const struct span *hole = NULL; (hole = free_list_next_hole(list, hole, 0));) {
        TRY(check_hole(list, hole, pending_bytes));
        free_bytes += hole_size(hole);
        if (hole == list->top_hole) continue;
        const struct span *next = hole->hole.bin_next;
        size_t bin = bin_of(hole_size(hole));
        EXPECT(*hole->hole.bin_link == hole && list->bins.heads[bin], hole->addr);
        EXPECT(!next || bin_of(hole_size(next)) == bin, hole->addr);
    }
    for (int i = 0; i < EPOCH_RING; i++)
        TRY(same("an epoch's pending bytes", list->pending.by_epoch[i], pending_bytes[i]));
    return same("a free list's free bytes", list->free_bytes, free_bytes);
}

static kintsu_status check_heap(const struct device *dev, const struct heap *heap,
                                struct recount *total) {
    struct recount recount = {0};
    LIST_EACH(region, region, &heap->regions, link) {
        TRY(check_region(dev, heap, region, &recount));
    }
    TRY(check_pages(heap));
    uint64_t free_bytes = 0;
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        TRY(check_list(list));
        free_bytes += list->free_bytes;
    }
    uint64_t gaps = 0;
    LIST_EACH(span, gap, &heap->gaps, gap_link) {
        gaps++;
    }
    uint64_t mapped = 0;
    for (int kind = 0; kind < SPAN_GAP; kind++) {
        mapped += recount.bytes[kind];
        total->bytes[kind] += recount.bytes[kind];
    }
    TRY(same("the number of gaps", gaps, recount.gaps));
    TRY(same("the free lists' free bytes", free_bytes, recount.bytes[SPAN_FREE]));
    TRY(same("a heap's held bytes", heap->held_bytes, recount.bytes[SPAN_HELD]));
    return same("a heap's mapped bytes", heap->mapped_bytes, mapped);
}

/* A stitched block's addresses lead to exactly the spans that were lent to it. */
static kintsu_status check_stitched(const struct span *block, const struct view *view) {
    EXPECT(block->addr == view->addr + view->offset && view->lent_count <= view->range_count,
           block->addr);
    uint64_t position = 0;
    uint64_t covered = view->offset;
    for (uint32_t i = 0; i < view->lent_count; i++) {
        const struct view_range *range = &view->ranges[i];
        EXPECT(span_kind(range->lent) == SPAN_LENT, range->lent->addr);
        EXPECT(position + (range->lent->addr - range->home) == covered, range->lent->addr);
        covered += range->lent->size;
        position += range->bytes;
    }
    EXPECT(covered == view->offset + block->size && covered <= view->mapped_bytes, block->addr);
    return KINTSU_OK;
}

static kintsu_status check_blocks(const struct device *dev, const struct recount *total) {
    uint64_t bytes[2] = {0};
    TABLE_EACH(span, block, &dev->blocks.table) {
        const struct view *view = block_view(block);
        EXPECT(span_kind(block) == SPAN_BLOCK, block->addr);
        uint64_t padding = span_value(block);
        if (sanitizer_checks(&dev->sanitizer, block_heap(&dev->heaps, block)))
            padding -= sanitizer_red_zone(block_requested(block));
        EXPECT(padding < BLOCK_UNIT, block->addr);
        bool is_simple = !block->block.extra && span_list_id(block) == HEAP_SMALL;
        const struct table_entry *entry = table_find(&dev->blocks.table, block->addr);
        EXPECT(entry && entry_is_flagged(entry) == is_simple, block->addr);
        if (view) TRY(check_stitched(block, view));
        bytes[view != NULL] += block->size;
    }
    uint64_t idle_views = 0;
    LIST_EACH(view, view, &dev->views.idle, link) {
        idle_views++;
    }
    TRY(same("the number of idle views", dev->views.idle_count, idle_views));
    TRY(same("the bytes of unstitched blocks", bytes[0], total->bytes[SPAN_BLOCK]));
    return same("the bytes of stitched blocks", bytes[1], total->bytes[SPAN_LENT]);
}

static kintsu_status check_quarantine(const struct device *dev) {
    uint64_t bytes = 0;
    uint64_t count = 0;
    LIST_EACH(block_extra, extra, &dev->holds.quarantine, quarantine) {
        EXPECT(span_kind(extra->block) == SPAN_HELD, extra->block->addr);
        bytes += extra->block->size;
        count++;
    }
    TRY(same("the number of blocks in quarantine", dev->holds.quarantined_count, count));
    return same("the bytes in quarantine", dev->holds.quarantined_bytes, bytes);
}

static kintsu_status check_spill(const struct device *dev) {
    const struct spill *spill = &dev->spill;
    uint64_t requested = 0;
    uint64_t blocks = 0;
    TABLE_EACH(span, block, &dev->blocks.table) {
        requested += block_host_bytes(&dev->heaps, block);
        blocks += block_host_bytes(&dev->heaps, block) != 0;
    }
    uint64_t pinned = 0;
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        for (size_t i = 0; i < heap->pages.count; i++)
            if (heap->pages.items[i].location == PAGE_ON_HOST) pinned += heap->pages.items[i].size;
    }
    TRY(same("pinned", spill_pinned(spill), pinned));
    TRY(same("the number of spilled blocks", spill->blocks, blocks));
    return same("spilled", spill_bytes(spill), requested);
}

static kintsu_status check_sleep(const struct device *dev) {
    uint64_t requested = 0;
    uint64_t count = 0;
    TABLE_EACH(span, block, &dev->blocks.table) {
        if (!block_is_asleep(&dev->heaps, block)) continue;
        requested += block_requested(block);
        count++;
    }
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        EXPECT(!heap->is_asleep || heap->lists.next == heap->lists.prev, heap->top);
        for (size_t i = 0; !heap->is_asleep && i < heap->pages.count; i++)
            EXPECT(heap->pages.items[i].location != PAGE_NOWHERE, heap->pages.items[i].addr);
    }
    TRY(same("the number of sleeping blocks", dev->blocks.asleep_count, count));
    return same("asleep", dev->blocks.asleep_requested, requested);
}

static kintsu_status check_device(struct device *dev) {
    struct recount total = {0};
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        TRY(check_heap(dev, heap, &total));
    }
    TRY(check_blocks(dev, &total));
    TRY(check_quarantine(dev));
    TRY(check_spill(dev));
    TRY(check_sleep(dev));
    kintsu_sheet counted = sheet_count(dev).sheet;
    TRY(same("reserved", dev->memory.reserved,
             counted.requested + counted.rounding + counted.pooled + counted.pending +
                 counted.idle + counted.split));
    kintsu_sheet kept = sheet_now(dev);
    TRY(same("requested", kept.requested, counted.requested));
    TRY(same("rounding", kept.rounding, counted.rounding));
    TRY(same("pooled", kept.pooled, counted.pooled));
    TRY(same("pending", kept.pending, counted.pending));
    return same("idle", kept.idle, counted.idle);
}

kintsu_status kintsu_check(void) {
    TRY(core_usable());
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        kintsu_status status = check_device(dev);
        if (status != KINTSU_OK)
            return fail(status, "device %d: %s", dev->index, kintsu_last_error());
    }
    return KINTSU_OK;
}
