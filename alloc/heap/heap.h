/* A heap's spans, and the holes among them.
 *
 * A *piece* is a free span whose bytes all become safe at the same moment. A *hole* is a run of
 * pieces on one *free list*, and is what requests are fitted to. The safe free list holds what
 * anyone may use. A clock's free list holds what that clock freed, joined with safe neighbours;
 * pieces keep their own epochs there, so joining neither loses a tag nor postpones one.
 *
 * Adjacent pieces on one free list always form one hole. Pieces stay on a clock's free list after
 * their epoch passes, until heap_gather moves them for someone else, so polling alone does not
 * change where a stream's blocks go. */
#ifndef KINTSU_HEAP_HEAP_H
#define KINTSU_HEAP_HEAP_H

#include "base/array.h"
#include "base/error.h"
#include "base/slab.h"
#include "bins.h"
#include "clock.h"

/* Requests up to this size go to the small heap, so that they do not pin large pages. */
#define SMALL_BLOCK_BYTES (UINT64_C(1) << 20)

struct free_list {
    uint32_t id;
    struct heap *heap;
    struct slab *spans;         /* The heap's, unless the free list is private. */
    struct stream_clock *clock; /* NULL for the safe free list. */
    struct span *top_hole;      /* At the growing end. Kept out of the bins, to be used last. */
    uint64_t free_bytes;
    struct pending_bytes pending;
    uint64_t
        joined_version; /* The heap's safe_version when its holes last had no safe neighbour. */
    struct link heap_link;
    struct bins bins;
};

/* One physical handle, at its home address. */
struct page {
    uint64_t addr, size, handle;
    uint64_t born; /* On the memory's `births`. Tells it from an earlier page at that address. */
    /* Another library has been told that a segment starts here, and counts offsets from it. So no
     * page joins this run from below, and it shrinks only from the top. */
    bool starts_segment;
    bool is_exported;   /* Another process may have its handle. */
    bool is_registered; /* A peer or a network card may use it whatever blocks come and go. */
    enum page_location location; /* With PAGE_NOWHERE it has no handle, and is not mapped. */
};

struct heap {
    struct free_list *safe;
    struct slab *spans;
    struct heaps *owner;
    int index;    /* HEAP_SMALL, HEAP_LARGE, HEAP_POOL or HEAP_HOST. */
    uint64_t top; /* Where it last grew to. */
    uint64_t safe_version;
    struct pool *pool;
    /* The small and the large heap that it takes idle pages from and, if it is one of them,
     * stitches with. Each tag has its own: see device/tags.h. */
    struct heap *pair;
    const char *tag;       /* NULL for none. Tags are compared by address. */
    bool is_asleep;        /* It then has only its safe free list: see device/sleep.h. */
    uint64_t woke;         /* When it last did, on the memory's `births`; or zero. */
    struct backup *backup; /* Or NULL. */
    uint64_t mapped_bytes, held_bytes;
    ARRAY(struct page) pages; /* In address order. */
    struct link lists, regions, gaps;
    struct link link;
};

/* All the heaps of one device. A span names its free list by an id, which is its index here. */
struct heaps {
    struct slab spans;
    ARRAY(struct free_list *) lists;
    size_t first_unused_list;
    struct heap main[MAIN_HEAPS];
    struct link all; /* Those, and then the tags', the pools' and the one on the host. */
};

/* `heaps` is zeroed. Whatever this gives, heaps_destroy undoes it, once no pool is left and
 * no heap has regions. */
kintsu_status heaps_init(struct heaps *heaps);
void heaps_destroy(struct heaps *heaps);

static inline struct free_list *heaps_list_of(const struct heaps *heaps, const struct span *span) {
    return heaps->lists.items[span_list_id(span)];
}

static inline bool heap_is_on_host(const struct heap *heap) {
    return UNLIKELY(heap->index == HEAP_HOST);
}

static inline bool heap_is_main(const struct heap *heap) {
    return heap->index < MAIN_HEAPS && heap->pair == heap->owner->main;
}

/* Whether its pages count as reserved. */
static inline bool heap_is_on_device(const struct heap *heap) {
    return !heap_is_on_host(heap) && LIKELY(!heap->is_asleep);
}

kintsu_status heap_init(struct heaps *heaps, struct heap *heap, int index);

/* It has no regions. */
void heap_destroy(struct heap *heap);

/* The clock's free list in this heap, if it has one; the safe free list for a NULL clock, and in
 * a sleeping heap. */
struct free_list *heap_find_list(const struct heap *heap, const struct stream_clock *clock);
kintsu_status heap_get_list(struct heap *heap, struct stream_clock *clock, struct free_list **list);

/* Moves its holes, which have all passed, to the safe free list. */
void free_list_destroy(struct free_list *list);

/* No queued work can use any of the heap's holes, whatever their clocks say. Leaves it with only
 * its safe free list. */
void heap_make_safe(struct heap *heap);

uint64_t free_list_pending_bytes(const struct free_list *list);

/* Each hole of about `min_size` or more, starting from NULL and ending with it. */
struct span *free_list_next_hole(const struct free_list *list, const struct span *hole,
                                 uint64_t min_size);

/* Moves the pieces that have passed to the safe free list. */
void free_list_sweep(struct free_list *list);

/* Moves up to `most` bytes of one safe hole to a clock's free list, if `size` fits one at once. The
 * heap has a spare span. */
bool free_list_claim_safe(struct free_list *list, uint64_t size, uint64_t most);

/* Brings every byte that the free list's clock may use onto that free list or the safe one, in
 * holes as large as they can be. Only pending pieces are left on other free lists. */
void heap_gather(struct free_list *list);

/* The best fit on `free list` or the safe one, the growing end last; NULL only if there is none. */
struct span *heap_fit(const struct free_list *list, uint64_t size, uint64_t alignment);

/* As heap_fit_quickly, but the smallest and then the lowest of a bounded number of holes. */
struct span *heap_fit_closely(const struct free_list *list, uint64_t size);

/* Takes [addr, addr + size) out of a hole on `free list`, or on the safe free list. `from` is any
 * span of the region at or before `addr`, and stays valid. Uses up to two spare spans. The caller
 * tags the result. */
struct span *heap_carve(struct free_list *list, struct span *from, uint64_t addr, uint64_t size);

/* Makes the start of `gap` the growing end. */
void heap_set_top(struct heap *heap, const struct span *gap);

/* While it has a slab of its own, a clock's free list is *private*: putting and taking change no
 * other free list, and so leave safe neighbours alone. NULL ends that. */
void free_list_make_private(struct free_list *list, struct slab *spans);

/* ---- The fast path ---- */

static inline int heap_index_for(uint64_t size) {
    return size > SMALL_BLOCK_BYTES ? HEAP_LARGE : HEAP_SMALL;
}

static inline bool free_list_is_pending(const struct free_list *list, uint64_t epoch) {
    return list->clock && epoch > list->clock->passed;
}

/* Splits off what follows the first `size` bytes, with the same tag. Uses a spare span. */
static inline struct span *span_split(struct slab *spans, struct span *span, uint64_t size) {
    struct span *rest = slab_take(spans);
    rest->addr = span->addr + size;
    rest->size = span->size - size;
    span_set_tag(rest, span->tag);
    rest->prev = span;
    rest->next = span->next;
    span_set_prev(rest->next, rest);
    span->next = rest;
    span->size = size;
    return rest;
}

static inline void span_swallow_next(struct slab *spans, struct span *span) {
    struct span *next = span->next;
    span->size += next->size;
    span->next = next->next;
    span_set_prev(span->next, span);
    slab_give(spans, next);
}

ALWAYS_INLINE void free_list_file(struct free_list *list, struct span *first, struct span *last) {
    first->hole.other_end = last;
    last->hole.other_end = first;
    if (UNLIKELY(span_end(last) == list->heap->top))
        list->top_hole = first;
    else
        bins_insert(&list->bins, first, span_end(last) - first->addr);
}

ALWAYS_INLINE void free_list_unfile(struct free_list *list, struct span *hole) {
    if (UNLIKELY(hole == list->top_hole))
        list->top_hole = NULL;
    else
        bins_remove(&list->bins, hole);
}

/* Files the pieces from `first` to `last`, which are counted and tagged for the free list, as one
 * hole with whatever they may join. */
void free_list_join(struct free_list *list, struct span *first, struct span *last);

/* 1 or 0, without a branch on whether it is free. */
ALWAYS_INLINE int tag_is_free_but_unlike(uint64_t other, uint64_t tag) {
    return (tag_kind(other) == SPAN_FREE) & (other != tag);
}

/* Frees a span. On the safe free list the epoch is 0. */
ALWAYS_INLINE void free_list_put(struct free_list *list, struct span *span, uint64_t epoch) {
    uint64_t tag = tag_make(SPAN_FREE, list->id, epoch);
    span_set_tag(span, tag);
    list->free_bytes += span->size;
    if (free_list_is_pending(list, epoch))
        list->pending.by_epoch[epoch % EPOCH_RING] += span->size;
    else if (!list->clock)
        list->heap->safe_version++;

    struct span *left = span_prev(span);
    struct span *right = span->next;
    uint64_t left_tag = span_tag(left);
    uint64_t right_tag = span_tag(right);
    if (UNLIKELY(tag_is_free_but_unlike(left_tag, tag) | tag_is_free_but_unlike(right_tag, tag))) {
        free_list_join(list, span, span);
        return;
    }
    struct span *first = span;
    if (left_tag == tag) {
        first = left->hole.other_end;
        free_list_unfile(list, first);
        span_swallow_next(list->spans, left);
        span = left;
    }
    struct span *last = span;
    if (right_tag == tag) {
        free_list_unfile(list, right);
        if (UNLIKELY(right->hole.other_end != right)) last = right->hole.other_end;
        span_swallow_next(list->spans, span);
    }
    free_list_file(list, first, last);
}

ALWAYS_INLINE void free_list_count_taken(struct free_list *list, const struct span *piece,
                                         uint64_t bytes) {
    uint64_t epoch = span_value(piece);
    list->free_bytes -= bytes;
    if (free_list_is_pending(list, epoch)) list->pending.by_epoch[epoch % EPOCH_RING] -= bytes;
}

/* Takes the first `size` bytes of the unfiled pieces from `first` to `last`, and files the rest. */
void free_list_take_front(struct free_list *list, struct span *first, struct span *last,
                          uint64_t size);

/* As heap_fit_quickly, on that free list alone. */
ALWAYS_INLINE struct span *free_list_fit_quickly(const struct free_list *list, uint64_t size) {
    struct span *hole = bins_fit_quickly(&list->bins, size);
    if (LIKELY(hole)) return hole;
    return list->top_hole && hole_size(list->top_hole) >= size ? list->top_hole : NULL;
}

/* A good fit on `free list` or the safe one, the growing end last. May miss a hole that fits. */
ALWAYS_INLINE struct span *heap_fit_quickly(const struct free_list *list, uint64_t size) {
    const struct free_list *safe = list->heap->safe;
    struct span *hole = bins_fit_quickly(&list->bins, size);
    if (UNLIKELY(safe->free_bytes && safe != list)) {
        struct span *other = bins_fit_quickly(&safe->bins, size);
        if (other && (!hole || hole_size(other) < hole_size(hole))) hole = other;
    }
    if (LIKELY(hole)) return hole;
    hole = list->top_hole ? list->top_hole : safe->top_hole;
    return hole && hole_size(hole) >= size ? hole : NULL;
}

/* Turns the front of a hole from heap_fit_quickly into a span of `size`. Uses up to one spare. */
ALWAYS_INLINE void heap_take(struct free_list *list, struct span *hole, uint64_t size) {
    if (UNLIKELY(span_list_id(hole) != list->id)) list = list->heap->safe;
    free_list_unfile(list, hole);
    if (UNLIKELY(hole->hole.other_end != hole)) {
        free_list_take_front(list, hole, hole->hole.other_end, size);
        return;
    }
    free_list_count_taken(list, hole, size);
    if (hole->size == size) return;
    struct span *rest = span_split(list->spans, hole, size);
    free_list_file(list, rest, rest);
}

#endif
