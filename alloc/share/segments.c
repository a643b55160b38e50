#include "segments.h"

#include "device/block.h"
#include "heap/imports.h"
#include "process/core.h"
#include "process/lookup.h"

static bool aligns_blocks(const struct heap *heap) {
    return heap->index == HEAP_LARGE || heap_is_on_host(heap);
}

/* The next block starts on a host page too, and pages are multiples of those. */
uint64_t segment_size_of(const struct device *dev, const struct span *block) {
    bool is_aligned = block_origin(block) && aligns_blocks(block_heap(&dev->heaps, block));
    return is_aligned ? round_up(block->size, dev->memory.host_page_bytes) : block_requested(block);
}

static bool has_own_segment(const struct device *dev, const struct span *block) {
    return !block_origin(block) || aligns_blocks(block_heap(&dev->heaps, block));
}

static bool of_block(struct device *dev, struct span *block, struct segment *segment) {
    *segment = (struct segment){block->addr, segment_size_of(dev, block), .kind = SEGMENT_BLOCK,
                                .woke = block_heap(&dev->heaps, block)->woke};
    return block_share_serial(dev, block, &segment->serial) == KINTSU_OK;
}

static struct segment of_pages(const struct heap *heap, struct extent range) {
    struct segment segment = {range.start, extent_size(range), .kind = SEGMENT_PAGES};
    const struct page *last = pages_find(heap, range.end - 1);
    for (const struct page *page = pages_find(heap, range.start); page <= last; page++)
        segment.serial = max_u64(segment.serial, page->born);
    return segment;
}

static struct segment of_run(const struct heap *heap, uint64_t addr) {
    struct page_run run = pages_run_at(heap, addr);
    run.first->starts_segment = true;
    return of_pages(heap, (struct extent){run.first->addr, run.end});
}

static bool in_heap(struct device *dev, const struct heap *heap, uint64_t addr,
                    struct segment *segment) {
    struct span *span = pages_span_at(heap, addr);
    if (span_kind(span) == SPAN_BLOCK && !block_origin(span) &&
        addr - span->addr < block_requested(span))
        return of_block(dev, span, segment);
    if (span_kind(span) == SPAN_GAP || !framework_is_present || sanitize_is_on(dev)) return false;
    if (!aligns_blocks(heap)) {
        *segment = of_run(heap, addr);
        return true;
    }
    /* A host page goes with the span that has its first byte. */
    uint64_t unit = dev->memory.host_page_bytes;
    while (span->addr > round_down(addr, unit))
        span = span->prev;
    if (span_kind(span) == SPAN_BLOCK && block_origin(span)) return of_block(dev, span, segment);
    *segment =
        of_pages(heap, (struct extent){round_up(span->addr, unit), round_up(span_end(span), unit)});
    return true;
}

static bool in_view(struct device *dev, const struct view *view, uint64_t addr,
                    struct segment *segment) {
    struct extent rest = {view->addr, view->addr + view->mapped_bytes};
    struct span *block = table_get(&dev->blocks.table, view->addr + view->offset);
    if (block) {
        uint64_t size = segment_size_of(dev, block);
        if (addr - block->addr < size) return of_block(dev, block, segment);
        if (addr < block->addr)
            rest.end = block->addr;
        else
            rest.start = block->addr + size;
    }
    *segment =
        (struct segment){rest.start, extent_size(rest), view->born, .kind = SEGMENT_UNSHARABLE};
    return framework_is_present && addr < rest.end;
}

/* Under `sanitize` a framework's memory is cudaMalloc's, so the driver's own answers agree. */
static bool on_device(struct device *dev, uint64_t addr, struct segment *segment) {
    struct span *block = table_get(&dev->blocks.table, addr);
    if (block && block_origin(block) && sanitize_is_on(dev)) return false;
    if (block && has_own_segment(dev, block)) return of_block(dev, block, segment);
    const struct heap *heap = lookup_heap(&dev->heaps, addr);
    if (heap) return in_heap(dev, heap, addr, segment);
    const struct view *view = views_at(&dev->views, addr);
    if (view) return in_view(dev, view, addr, segment);
    const struct import *import = imports_at(&dev->memory, addr);
    if (!import || !framework_is_present) return false;
    *segment = (struct segment){import->addr, import->reserved_bytes, import->born,
                                .kind = SEGMENT_UNSHARABLE};
    return true;
}

bool segment_find(uint64_t addr, struct segment *segment) {
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        bool found = on_device(dev, addr, segment);
        segment->device = dev->index;
        if (found) return true;
    }
    return false;
}

/* A block of the C calls may lie at the start of a framework's run, whose handle serves both. */
bool segment_find_to_share(uint64_t addr, struct segment *segment) {
    if (!segment_find(addr, segment)) return false;
    struct device *dev = core_device(segment->device);
    DEVICE_LOCKED(dev);
    const struct heap *heap = lookup_heap(&dev->heaps, segment->addr);
    const struct page *page = heap ? pages_from(heap, segment->addr) : NULL;
    if (page && page->starts_segment && page->addr == segment->addr)
        *segment = of_run(heap, page->addr);

    segment->device = dev->index;
    return true;
}

uint64_t segment_id(const struct segment *segment) {
    return bit(63) |
           mix_in(mix_in(segment->addr, segment->size), max_u64(segment->serial, segment->woke));
}

uint64_t segment_woke(int device, uint64_t addr) {
    struct device *dev = core_device(device);
    if (!dev) return 0;
    DEVICE_LOCKED(dev);
    const struct span *block = table_get(&dev->blocks.table, addr);
    return block ? block_heap(&dev->heaps, block)->woke : 0;
}
