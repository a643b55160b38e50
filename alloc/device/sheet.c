#include "sheet.h"

#include "pool.h"

static bool is_unused(const struct span *span) {
    return span_kind(span) == SPAN_FREE || span_kind(span) == SPAN_HELD;
}

/* KINTSU_RANGE_SPLIT stands for all that is safe. */
static kintsu_range_kind classify(const struct heap *heap, const struct span *span) {
    if (!is_unused(span))
        return span_kind(span) == SPAN_LENT ? KINTSU_RANGE_LENT : KINTSU_RANGE_LIVE;
    if (heap->pool && !heap->pool->released) return KINTSU_RANGE_POOLED;
    if (span_kind(span) == SPAN_HELD || (heap->pool && pool_is_draining(heap->pool)) ||
        free_list_is_pending(heaps_list_of(heap->owner, span), span_value(span)))
        return KINTSU_RANGE_PENDING;
    return KINTSU_RANGE_SPLIT;
}

static void visit_range(struct sheet_range range, sheet_visitor visit, void *user) {
    struct extent idle = {0};
    if (range.kind == KINTSU_RANGE_SPLIT) idle = pages_inside(range.heap, range.start, range.end);
    if (!extent_size(idle)) {
        visit(&range, user);
        return;
    }
    uint64_t bounds[] = {range.start, idle.start, idle.end, range.end};
    for (int i = 0; i < 3; i++) {
        range.kind = i == 1 ? KINTSU_RANGE_IDLE : KINTSU_RANGE_SPLIT;
        range.start = bounds[i];
        range.end = bounds[i + 1];
        if (range.start < range.end) visit(&range, user);
    }
}

void sheet_walk(const struct heaps *heaps, sheet_visitor visit, void *user) {
    LIST_EACH(heap, heap, &heaps->all, link) {
        LIST_EACH(region, region, &heap->regions, link) {
            for (const struct span *span = region->low.next; span->next; span = span->next) {
                if (span_kind(span) == SPAN_GAP) continue;
                struct sheet_range range = {heap, span, classify(heap, span), span->addr, 0};
                while (is_unused(span) && is_unused(span->next) &&
                       classify(heap, span->next) == range.kind)
                    span = span->next;
                range.end = span_end(span);
                visit_range(range, visit, user);
            }
        }
    }
}

struct tally {
    struct sheet_count count;
    uint64_t run_end;
    bool run_has_split, run_has_pending;
};

static void tally_range(const struct sheet_range *range, void *user) {
    struct tally *tally = user;
    struct sheet_count *count = &tally->count;
    if (range->kind == KINTSU_RANGE_LIVE || range->kind == KINTSU_RANGE_LENT ||
        !heap_is_on_device(range->heap))
        return;
    uint64_t *lines[] = {[KINTSU_RANGE_POOLED] = &count->sheet.pooled,
                         [KINTSU_RANGE_PENDING] = &count->sheet.pending,
                         [KINTSU_RANGE_IDLE] = &count->sheet.idle,
                         [KINTSU_RANGE_SPLIT] = &count->sheet.split};
    *lines[range->kind] += range->end - range->start;
    bool starts_region =
        span_kind(range->span->prev) == SPAN_EDGE && range->start == range->span->addr;
    if (range->start != tally->run_end || starts_region) {
        count->inactive_blocks++;
        tally->run_has_split = tally->run_has_pending = false;
    }
    tally->run_end = range->end;
    if (range->kind == KINTSU_RANGE_SPLIT) {
        count->split_blocks += !tally->run_has_split;
        tally->run_has_split = true;
    } else if (range->kind == KINTSU_RANGE_PENDING) {
        count->pending_blocks += !tally->run_has_pending;
        tally->run_has_pending = true;
    }
}

struct sheet_count sheet_count(const struct device *dev) {
    struct tally tally = {.count.sheet.reserved = dev->memory.reserved};
    sheet_walk(&dev->heaps, tally_range, &tally);
    tally.count.sheet.pending += dev->spill.in.held - dev->spill.out.held;
    EACH_AWAKE_BLOCK(block, dev) {
        tally.count.sheet.requested +=
            block_requested(block) - block_host_bytes(&dev->heaps, block);
        if (heap_is_on_host(block_heap(&dev->heaps, block))) continue;
        tally.count.sheet.rounding += block->size - block_requested(block);
        tally.count.stitched_blocks += block_view(block) != NULL;
    }
    return tally.count;
}

static uint64_t hole_idle_bytes(const struct free_list *list, const struct span *hole) {
    uint64_t bytes = 0;
    uint64_t start = hole->addr; /* Of the run of safe pieces. */
    for (const struct span *piece = hole;; piece = piece->next) {
        bool over = !span_is_free_on(piece, list->id);
        if (!over && !free_list_is_pending(list, span_value(piece))) continue;
        if (start < piece->addr) bytes += extent_size(pages_inside(list->heap, start, piece->addr));
        if (over) return bytes;
        start = span_end(piece);
    }
}

/* A safe page can be spread over holes on several free lists, until the heap is gathered. Gathering
 * for the free list that holds most leaves things as they are when there is only one stream. */
static void count_heap(struct heap *heap, uint64_t unit, kintsu_sheet *sheet) {
    struct free_list *fullest = heap->safe;
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        if (list->clock && (!fullest->clock || list->free_bytes > fullest->free_bytes))
            fullest = list;
    }
    heap_gather(fullest);

    sheet->pending += heap->held_bytes;
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        sheet->pending += free_list_pending_bytes(list);
        for (const struct span *hole = NULL; (hole = free_list_next_hole(list, hole, unit));)
            sheet->idle += hole_idle_bytes(list, hole);
    }
}

kintsu_sheet sheet_now(struct device *dev) {
    uint64_t requested = dev->blocks.requested - spill_bytes(&dev->spill);
    kintsu_sheet sheet = {.reserved = dev->memory.reserved,
                          .requested = requested,
                          .rounding = device_allocated(dev) - requested,
                          .pending = dev->spill.in.held - dev->spill.out.held};
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (!heap_is_on_device(heap)) continue;
        if (heap->pool && !heap->pool->released)
            sheet.pooled += pool_free_bytes(heap->pool);
        else if (heap->pool && pool_is_draining(heap->pool))
            sheet.pending += pool_free_bytes(heap->pool);
        else
            count_heap(heap, dev->memory.info.granularity, &sheet);
    }
    sheet.split =
        dev->memory.reserved - device_allocated(dev) - sheet.pooled - sheet.pending - sheet.idle;
    return sheet;
}

void sheet_note_peak(struct device *dev) {
    if (dev->memory.reserved > dev->counters.at_peak.reserved)
        dev->counters.at_peak = sheet_now(dev);
}

kintsu_spare sheet_spare(const struct device *dev) {
    kintsu_spare spare = {0};
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (!heap_is_on_device(heap) || (heap->pool && !heap->pool->released)) continue;
        LIST_EACH(region, region, &heap->regions, link) {
            for (const struct span *span = region->low.next; span->next; span = span->next) {
                if (!is_unused(span)) continue;
                uint64_t start = span->addr;
                while (is_unused(span->next))
                    span = span->next;
                uint64_t bytes = span_end(span) - start;
                uint64_t whole = bytes < dev->memory.info.granularity
                                     ? 0
                                     : extent_size(pages_inside(heap, start, span_end(span)));
                spare.in_whole_pages += whole;
                spare.split_bytes += bytes - whole;
                spare.split_runs += bytes > whole;
            }
        }
    }
    return spare;
}
