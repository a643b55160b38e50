#include "pinned_heap.h"

#define IO_ALIGNMENT 4096

static kintsu_status take_region(struct backing *backing, const struct heap *heap,
                                 const struct growth *growth, uint64_t room, struct region *region,
                                 struct extent *range) {
    struct pinned_buffer buffer = ((struct pinned_heap *)backing)->arriving;
    (void)heap, (void)growth, (void)room;
    region->device = buffer.device;
    *range = (struct extent){buffer.addr, buffer.addr + buffer.bytes};
    return KINTSU_OK;
}

static void give_back_region(struct backing *backing, const struct region *region) {
    (void)backing, (void)region;
}

kintsu_status pinned_heap_init(struct pinned_heap *pinned) {
    pinned->backing = (struct backing){take_region, give_back_region};
    pinned->memory.backing = &pinned->backing;
    return heaps_init(&pinned->heaps);
}

void pinned_heap_destroy(struct pinned_heap *pinned) {
    heaps_destroy(&pinned->heaps);
}

static struct span *carve(struct free_list *list, struct span *from, uint64_t addr, uint64_t size) {
    struct span *span = heap_carve(list, from, addr, size);
    span->tag = tag_make(SPAN_BLOCK, list->id, 0);
    return span;
}

static bool is_whole_buffer(const struct span *span) {
    return span_kind(span) == SPAN_FREE && span_kind(span->prev) == SPAN_EDGE &&
           span_kind(span->next) == SPAN_EDGE;
}

static bool is_spared(const struct span *hole, uint64_t size) {
    return is_whole_buffer(hole) && hole->size >= LARGE_BUFFER_BYTES &&
           hole->size / SPARING_FACTOR > size;
}

kintsu_status pinned_heap_take(struct pinned_heap *pinned, uint64_t size, struct span **span) {
    struct free_list *list = pinned->heaps.main[heap_index_for(size)].safe;
    TRY(slab_reserve(&pinned->heaps.spans, 2));
    uint64_t alignment = size >= IO_ALIGNMENT ? IO_ALIGNMENT : BLOCK_UNIT;
    struct span *hole = heap_fit(list, size, alignment);
    bool fits = hole && !is_spared(hole, size);
    *span = fits ? carve(list, hole, round_up(hole->addr, alignment), size) : NULL;
    return KINTSU_OK;
}

void pinned_heap_give(struct pinned_heap *pinned, struct span *span) {
    free_list_put(heaps_list_of(&pinned->heaps, span), span, 0);
}

kintsu_status pinned_heap_grow(struct pinned_heap *pinned, struct pinned_buffer buffer,
                               uint64_t size, struct span **span) {
    struct free_list *list = pinned->heaps.main[heap_index_for(size)].safe;
    struct growth growth = {.bytes = buffer.bytes};
    pinned->arriving = buffer;
    TRY(slab_reserve(&pinned->heaps.spans, 4));
    TRY(pages_grow(&pinned->memory, list, &growth, &buffer.bytes));
    *span = carve(list, growth.gap, buffer.addr, size);
    return KINTSU_OK;
}

static bool is_idle(const struct region *region, uint64_t size) {
    return is_whole_buffer(region->low.next) && !is_spared(region->low.next, size);
}

uint64_t pinned_heap_idle_bytes(const struct pinned_heap *pinned, uint64_t size) {
    uint64_t bytes = 0;
    LIST_EACH(heap, heap, &pinned->heaps.all, link) {
        LIST_EACH(region, region, &heap->regions, link) {
            if (is_idle(region, size)) bytes += region->low.next->size;
        }
    }
    return bytes;
}

kintsu_status pinned_heap_take_idle(struct pinned_heap *pinned, uint64_t size,
                                    struct pinned_buffers *idle) {
    LIST_EACH(heap, heap, &pinned->heaps.all, link) {
        LIST_EACH(region, region, &heap->regions, link) {
            struct span *hole = region->low.next;
            struct pinned_buffer buffer = {hole->addr, hole->size, region->device};
            if (!is_idle(region, size)) continue;
            TRY(ARRAY_APPEND(idle->list, buffer));
            pages_release(&pinned->memory, heap->safe, hole, buffer.addr, buffer.bytes);
        }
    }
    return KINTSU_OK;
}
