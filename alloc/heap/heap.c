#include "heap.h"

#include "base/host.h"

/* For heap_fit_closely, on each free list. */
#define MOST_LOOKS 32

static kintsu_status free_list_create(struct heap *heap, struct stream_clock *clock,
                                      struct free_list **out) {
    struct heaps *heaps = heap->owner;
    size_t id = heaps->first_unused_list;
    while (id < heaps->lists.capacity && heaps->lists.items[id])
        id++;
    if (id >= MAX_LISTS)
        return fail(KINTSU_ERR_HOST_MEMORY, "too many pools and busy streams on one device");
    TRY(ARRAY_RESERVE(heaps->lists, id + 1));
    struct free_list *list = host_alloc_hot(sizeof *list);
    if (!list) return KINTSU_ERR_HOST_MEMORY;
    list->id = (uint32_t)id;
    list->heap = heap;
    list->spans = heap->spans;
    list->clock = clock;
    list_append(&heap->lists, &list->heap_link);
    list_init(&list->pending.link);
    if (clock) list_append(&clock->lists, &list->pending.link);
    if (clock && heap_is_main(heap)) clock->main_lists[heap->index] = list;
    heaps->lists.items[id] = list;
    heaps->first_unused_list = id + 1;
    *out = list;
    return KINTSU_OK;
}

kintsu_status heap_init(struct heaps *heaps, struct heap *heap, int index) {
    *heap =
        (struct heap){.spans = &heaps->spans, .owner = heaps, .index = index, .pair = heaps->main};
    list_init(&heap->lists);
    list_init(&heap->regions);
    list_init(&heap->gaps);
    TRY(free_list_create(heap, NULL, &heap->safe));
    list_append(&heaps->all, &heap->link);
    return KINTSU_OK;
}

struct free_list *heap_find_list(const struct heap *heap, const struct stream_clock *clock) {
    if (!clock || UNLIKELY(heap->is_asleep)) return heap->safe;
    if (heap_is_main(heap)) return clock->main_lists[heap->index];
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        if (list->clock == clock) return list;
    }
    return NULL;
}

kintsu_status heap_get_list(struct heap *heap, struct stream_clock *clock,
                            struct free_list **list) {
    *list = heap_find_list(heap, clock);
    return *list ? KINTSU_OK : free_list_create(heap, clock, list);
}

uint64_t free_list_pending_bytes(const struct free_list *list) {
    uint64_t bytes = 0;
    for (int i = 0; i < EPOCH_RING; i++)
        bytes += list->pending.by_epoch[i];
    return bytes;
}

struct span *free_list_next_hole(const struct free_list *list, const struct span *hole,
                                 uint64_t min_size) {
    if (hole && hole == list->top_hole) return NULL;
    struct span *next = bins_next(&list->bins, hole, min_size);
    return next ? next : list->top_hole;
}

/* Whether `piece` is, or has just been moved, on the free list; its hole is then no longer filed.
 */
static bool claim_neighbour(struct free_list *list, struct span *piece, bool piece_is_first) {
    struct free_list *safe = list->heap->safe;
    if (span_is_free_on(piece, list->id)) {
        free_list_unfile(list, piece_is_first ? piece : piece->hole.other_end);
        return true;
    }
    if (!span_is_free_on(piece, safe->id) || list->spans != safe->spans) return false;
    free_list_unfile(safe, piece);
    safe->free_bytes -= piece->size;
    list->free_bytes += piece->size;
    piece->tag = tag_make(SPAN_FREE, list->id, 0);
    return true;
}

/* Makes one piece of `piece` and the next, if nothing is lost by that. */
static void fuse_with_next(struct free_list *list, struct span *piece, struct span **last) {
    uint64_t epoch = span_value(piece);
    uint64_t next_epoch = span_value(piece->next);
    if (epoch != next_epoch && free_list_is_pending(list, max_u64(epoch, next_epoch))) return;
    if (*last == piece->next) *last = piece;
    span_swallow_next(list->spans, piece);
}

void free_list_join(struct free_list *list, struct span *first, struct span *last) {
    while (claim_neighbour(list, span_prev(first), false)) {
        struct span *left = first->prev;
        first = left->hole.other_end;
        fuse_with_next(list, left, &last);
    }
    while (claim_neighbour(list, last->next, true)) {
        struct span *left = last;
        last = left->next->hole.other_end;
        fuse_with_next(list, left, &last);
    }
    free_list_file(list, first, last);
}

/* Empties the free list's bins, and returns its holes chained through bin_next. */
static struct span *unfile_all(struct free_list *list) {
    struct span *chain = NULL;
    for (struct span *hole; (hole = free_list_next_hole(list, NULL, 0));) {
        free_list_unfile(list, hole);
        hole->hole.bin_next = chain;
        chain = hole;
    }
    return chain;
}

static void sweep(struct free_list *list, bool pending_too) {
    for (struct span *hole = unfile_all(list), *next_hole; hole; hole = next_hole) {
        next_hole = hole->hole.bin_next;
        const struct span *last = hole->hole.other_end;
        struct span *kept = NULL; /* The start of a run of pending pieces. */
        for (struct span *piece = hole, *next; piece; piece = next) {
            next = piece == last ? NULL : piece->next;
            if (!pending_too && free_list_is_pending(list, span_value(piece))) {
                if (!kept) kept = piece;
                if (!next) free_list_file(list, kept, piece);
                continue;
            }
            if (kept) free_list_file(list, kept, piece->prev);
            kept = NULL;
            list->free_bytes -= piece->size;
            free_list_put(list->heap->safe, piece, 0);
        }
    }
}

void free_list_sweep(struct free_list *list) {
    sweep(list, false);
}

/* Joins each safe hole that touches one of the free list's to it. */
static void absorb_safe_neighbours(struct free_list *list) {
    struct free_list *safe = list->heap->safe;
    /* Joining takes the safe holes beyond a neighbour too, so the place in the bins is kept by a
     * hole that touches none of ours and therefore stays. */
    const struct span *staying = NULL;
    for (struct span *hole; (hole = free_list_next_hole(safe, staying, 0));) {
        if (span_is_free_on(hole->prev, list->id) || span_is_free_on(hole->next, list->id)) {
            (void)claim_neighbour(list, hole, true);
            free_list_join(list, hole, hole);
        } else {
            staying = hole;
        }
    }
}

void heap_gather(struct free_list *list) {
    struct heap *heap = list->heap;
    LIST_EACH(free_list, other, &heap->lists, heap_link) {
        if (other != list && other->clock && other->free_bytes > free_list_pending_bytes(other))
            free_list_sweep(other);
    }
    if (list->clock && list->free_bytes && list->joined_version != heap->safe_version)
        absorb_safe_neighbours(list);
    list->joined_version = heap->safe_version;
}

void free_list_make_private(struct free_list *list, struct slab *spans) {
    list->spans = spans ? spans : list->heap->spans;
    list->joined_version = list->heap->safe_version - 1;
}

bool free_list_claim_safe(struct free_list *list, uint64_t size, uint64_t most) {
    struct free_list *safe = list->heap->safe;
    struct span *hole = free_list_fit_quickly(safe, size);
    if (!hole) return false;
    heap_take(safe, hole, min_u64(hole_size(hole), most));
    free_list_put(list, hole, 0);
    return true;
}

void free_list_take_front(struct free_list *list, struct span *first, struct span *last,
                          uint64_t size) {
    struct slab *spans = list->spans;
    for (struct span *piece = first;; piece = first->next) {
        uint64_t wanted = first->addr + size - piece->addr;
        if (piece->size > wanted) {
            struct span *rest = span_split(spans, piece, wanted);
            if (piece == last) last = rest;
        }
        free_list_count_taken(list, piece, piece->size);
        bool exhausted = piece == last;
        if (piece != first) span_swallow_next(spans, first);
        if (exhausted) return;
        if (first->size == size) break;
    }
    free_list_file(list, first->next, last);
}

static bool fits(const struct span *hole, uint64_t size, uint64_t alignment) {
    return hole && round_up(hole->addr, alignment) + size <= hole_end(hole);
}

struct span *heap_fit(const struct free_list *list, uint64_t size, uint64_t alignment) {
    const struct free_list *lists[] = {list, list->heap->safe};
    struct span *best = NULL;
    for (int i = 0; i < (list->clock ? 2 : 1); i++) {
        for (struct span *hole = NULL; (hole = bins_next(&lists[i]->bins, hole, size));) {
            if (best &&
                (hole_size(best) == size || bin_of(hole_size(hole)) > bin_of(hole_size(best))))
                break;
            if (fits(hole, size, alignment) && (!best || hole_size(hole) < hole_size(best)))
                best = hole;
        }
    }
    if (best) return best;
    best = list->top_hole ? list->top_hole : lists[1]->top_hole;
    return fits(best, size, alignment) ? best : NULL;
}

static bool is_closer(const struct span *hole, const struct span *best) {
    return !best || hole_size(hole) < hole_size(best) ||
           (hole_size(hole) == hole_size(best) && hole->addr < best->addr);
}

struct span *heap_fit_closely(const struct free_list *list, uint64_t size) {
    struct span *best = NULL;
    const struct free_list *lists[] = {list, list->heap->safe};
    for (int i = 0; i < (list->clock ? 2 : 1); i++) {
        struct span *hole = NULL;
        for (int looks = 0; looks < MOST_LOOKS && (hole = bins_next(&lists[i]->bins, hole, size));
             looks++) {
            if (best && bin_of(hole_size(hole)) > bin_of(hole_size(best))) break;
            if (hole_size(hole) >= size && is_closer(hole, best)) best = hole;
        }
    }
    return best ? best : heap_fit_quickly(list, size);
}

struct span *heap_carve(struct free_list *list, struct span *from, uint64_t addr, uint64_t size) {
    struct span *piece = from;
    while (span_end(piece) <= addr)
        piece = piece->next;
    if (!span_is_free_on(piece, list->id)) list = list->heap->safe;
    KINTSU_ASSERT(span_is_free_on(piece, list->id) && piece->addr <= addr);
    struct span *first = piece;
    while (span_is_free_on(first->prev, list->id))
        first = first->prev;
    struct span *last = first->hole.other_end;
    KINTSU_ASSERT(addr + size <= span_end(last));

    free_list_unfile(list, first);
    if (piece->addr < addr) {
        struct span *rest = span_split(list->heap->spans, piece, addr - piece->addr);
        if (piece == last) last = rest;
        piece = rest;
    }
    if (piece != first) free_list_file(list, first, piece->prev);
    free_list_take_front(list, piece, last, size);
    return piece;
}

static void refile(struct free_list *list, struct span *hole) {
    free_list_unfile(list, hole);
    free_list_file(list, hole, hole->hole.other_end);
}

void heap_set_top(struct heap *heap, const struct span *gap) {
    heap->top = gap->addr;
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        if (list->top_hole) refile(list, list->top_hole);
    }
    if (span_kind(gap->prev) == SPAN_FREE)
        refile(heaps_list_of(heap->owner, gap->prev), gap->prev->hole.other_end);
}

void free_list_destroy(struct free_list *list) {
    if (list->clock) {
        free_list_sweep(list);
        if (heap_is_main(list->heap)) list->clock->main_lists[list->heap->index] = NULL;
    }
    KINTSU_ASSERT(list->free_bytes == 0);
    list_remove(&list->heap_link);
    list_remove(&list->pending.link);
    struct heaps *heaps = list->heap->owner;
    heaps->lists.items[list->id] = NULL;
    heaps->first_unused_list = min_u64(heaps->first_unused_list, list->id);
    host_free(list);
}

void heap_make_safe(struct heap *heap) {
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        if (!list->clock) continue;
        sweep(list, true);
        free_list_destroy(list);
    }
}

void heap_destroy(struct heap *heap) {
    KINTSU_ASSERT(list_empty(&heap->regions));
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        free_list_destroy(list);
    }
    list_remove(&heap->link);
    host_free(heap->pages.items);
}

kintsu_status heaps_init(struct heaps *heaps) {
    heaps->spans.item_bytes = sizeof(struct span);
    list_init(&heaps->all);
    for (int i = 0; i < MAIN_HEAPS; i++)
        TRY(heap_init(heaps, &heaps->main[i], i));
    /* The fast path takes a block's heap from its free list's id. */
    KINTSU_ASSERT(heaps->main[HEAP_LARGE].safe->id == HEAP_LARGE);
    return KINTSU_OK;
}

void heaps_destroy(struct heaps *heaps) {
    LIST_EACH(heap, heap, &heaps->all, link) {
        heap_destroy(heap);
    }
    slab_destroy(&heaps->spans);
    host_free(heaps->lists.items);
}
