#include "heap.h"

#include "device.h"
#include "host.h"

static kintsu_status shelf_create(struct device *dev, struct heap *heap, struct lane *lane,
                                  struct shelf **out) {
    size_t id = dev->first_unused_shelf;
    while (id < dev->shelves.capacity && dev->shelves.items[id])
        id++;
    if (id >= MAX_SHELVES)
        return fail(KINTSU_ERR_HOST_MEMORY, "too many pools and busy streams on device %d",
                    dev->index);
    TRY(ARRAY_RESERVE(dev->shelves, id + 1));
    struct shelf *shelf = host_alloc(sizeof *shelf);
    if (!shelf) return KINTSU_ERR_HOST_MEMORY;
    shelf->id = (uint32_t)id;
    shelf->heap = heap;
    shelf->lane = lane;
    list_append(&heap->shelves, &shelf->heap_link);
    list_init(&shelf->lane_link);
    if (lane) list_append(&lane->shelves, &shelf->lane_link);
    if (lane && heap->index < MAIN_HEAPS) lane->main_shelves[heap->index] = shelf;
    dev->shelves.items[id] = shelf;
    dev->first_unused_shelf = id + 1;
    *out = shelf;
    return KINTSU_OK;
}

kintsu_status heap_init(struct device *dev, struct heap *heap, int index) {
    *heap = (struct heap){.spans = &dev->spans, .index = index};
    list_init(&heap->shelves);
    list_init(&heap->regions);
    list_init(&heap->gaps);
    TRY(shelf_create(dev, heap, NULL, &heap->safe));
    list_append(&dev->heaps, &heap->link);
    return KINTSU_OK;
}

struct shelf *heap_find_shelf(const struct heap *heap, const struct lane *lane) {
    if (!lane) return heap->safe;
    if (heap->index < MAIN_HEAPS) return lane->main_shelves[heap->index];
    LIST_EACH(shelf, shelf, &heap->shelves, heap_link) {
        if (shelf->lane == lane) return shelf;
    }
    return NULL;
}

kintsu_status heap_get_shelf(struct device *dev, struct heap *heap, struct lane *lane,
                             struct shelf **shelf) {
    *shelf = heap_find_shelf(heap, lane);
    return *shelf ? KINTSU_OK : shelf_create(dev, heap, lane, shelf);
}

uint64_t shelf_pending_bytes(const struct shelf *shelf) {
    uint64_t bytes = 0;
    for (int i = 0; i < EPOCH_RING; i++)
        bytes += shelf->pending_bytes[i];
    return bytes;
}

struct span *shelf_next_hole(const struct shelf *shelf, const struct span *hole,
                             uint64_t min_size) {
    if (hole && hole == shelf->top_hole) return NULL;
    struct span *next = bins_next(&shelf->bins, hole, min_size);
    return next ? next : shelf->top_hole;
}

/* Whether `piece` is, or has just been moved, on the shelf; its hole is then no longer filed. */
static bool claim_neighbour(struct shelf *shelf, struct span *piece, bool piece_is_first) {
    struct shelf *safe = shelf->heap->safe;
    if (span_is_free_on(piece, shelf->id)) {
        shelf_unfile(shelf, piece_is_first ? piece : piece->hole.other_end);
        return true;
    }
    if (!span_is_free_on(piece, safe->id)) return false;
    shelf_unfile(safe, piece);
    safe->free_bytes -= piece->size;
    shelf->free_bytes += piece->size;
    piece->tag = tag_make(SPAN_FREE, shelf->id, 0);
    return true;
}

/* Makes one piece of `piece` and the next, if nothing is lost by that. */
static void fuse_with_next(struct shelf *shelf, struct span *piece, struct span **last) {
    uint64_t epoch = span_value(piece);
    uint64_t next_epoch = span_value(piece->next);
    if (epoch != next_epoch && shelf_is_pending(shelf, max_u64(epoch, next_epoch))) return;
    if (*last == piece->next) *last = piece;
    span_swallow_next(shelf->heap->spans, piece);
}

void shelf_join(struct shelf *shelf, struct span *first, struct span *last) {
    while (claim_neighbour(shelf, first->prev, false)) {
        struct span *left = first->prev;
        first = left->hole.other_end;
        fuse_with_next(shelf, left, &last);
    }
    while (claim_neighbour(shelf, last->next, true)) {
        struct span *left = last;
        last = left->next->hole.other_end;
        fuse_with_next(shelf, left, &last);
    }
    shelf_file(shelf, first, last);
}

/* Empties the shelf's bins, and returns its holes chained through bin_next. */
static struct span *unfile_all(struct shelf *shelf) {
    struct span *chain = NULL;
    for (struct span *hole; (hole = shelf_next_hole(shelf, NULL, 0));) {
        shelf_unfile(shelf, hole);
        hole->hole.bin_next = chain;
        chain = hole;
    }
    return chain;
}

/* Moves the pieces that have passed to the safe shelf. */
static void sweep(struct shelf *shelf) {
    for (struct span *hole = unfile_all(shelf), *next_hole; hole; hole = next_hole) {
        next_hole = hole->hole.bin_next;
        const struct span *last = hole->hole.other_end;
        struct span *kept = NULL; /* The start of a run of pending pieces. */
        for (struct span *piece = hole, *next; piece; piece = next) {
            next = piece == last ? NULL : piece->next;
            if (shelf_is_pending(shelf, span_value(piece))) {
                if (!kept) kept = piece;
                if (!next) shelf_file(shelf, kept, piece);
                continue;
            }
            if (kept) shelf_file(shelf, kept, piece->prev);
            kept = NULL;
            shelf->free_bytes -= piece->size;
            shelf_put(shelf->heap->safe, piece, 0);
        }
    }
}

/* Joins each safe hole that touches one of the shelf's to it. */
static void absorb_safe_neighbours(struct shelf *shelf) {
    struct shelf *safe = shelf->heap->safe;
    /* Joining takes the safe holes beyond a neighbour too, so the place in the bins is kept by a
     * hole that touches none of ours and therefore stays. */
    const struct span *staying = NULL;
    for (struct span *hole; (hole = shelf_next_hole(safe, staying, 0));) {
        if (span_is_free_on(hole->prev, shelf->id) || span_is_free_on(hole->next, shelf->id)) {
            (void)claim_neighbour(shelf, hole, true);
            shelf_join(shelf, hole, hole);
        } else {
            staying = hole;
        }
    }
}

void heap_gather(struct shelf *shelf) {
    struct heap *heap = shelf->heap;
    LIST_EACH(shelf, other, &heap->shelves, heap_link) {
        if (other != shelf && other->lane && other->free_bytes > shelf_pending_bytes(other))
            sweep(other);
    }
    if (shelf->lane && shelf->free_bytes && shelf->joined_version != heap->safe_version)
        absorb_safe_neighbours(shelf);
    shelf->joined_version = heap->safe_version;
}

void shelf_take_front(struct shelf *shelf, struct span *first, struct span *last, uint64_t size) {
    struct slab *spans = shelf->heap->spans;
    for (struct span *piece = first;; piece = first->next) {
        uint64_t wanted = first->addr + size - piece->addr;
        if (piece->size > wanted) {
            struct span *rest = span_split(spans, piece, wanted);
            if (piece == last) last = rest;
        }
        shelf_count_taken(shelf, piece, piece->size);
        bool exhausted = piece == last;
        if (piece != first) span_swallow_next(spans, first);
        if (exhausted) return;
        if (first->size == size) break;
    }
    shelf_file(shelf, first->next, last);
}

static bool fits(const struct span *hole, uint64_t size, uint64_t alignment) {
    return hole && round_up(hole->addr, alignment) + size <= hole_end(hole);
}

struct span *heap_fit(const struct shelf *shelf, uint64_t size, uint64_t alignment) {
    const struct shelf *shelves[] = {shelf, shelf->heap->safe};
    struct span *best = NULL;
    for (int i = 0; i < (shelf->lane ? 2 : 1); i++) {
        for (struct span *hole = NULL; (hole = bins_next(&shelves[i]->bins, hole, size));) {
            if (best &&
                (hole_size(best) == size || bin_of(hole_size(hole)) > bin_of(hole_size(best))))
                break;
            if (fits(hole, size, alignment) && (!best || hole_size(hole) < hole_size(best)))
                best = hole;
        }
    }
    if (best) return best;
    best = shelf->top_hole ? shelf->top_hole : shelves[1]->top_hole;
    return fits(best, size, alignment) ? best : NULL;
}

struct span *heap_carve(struct shelf *shelf, struct span *from, uint64_t addr, uint64_t size) {
    struct span *piece = from;
    while (span_end(piece) <= addr)
        piece = piece->next;
    if (!span_is_free_on(piece, shelf->id)) shelf = shelf->heap->safe;
    KINTSU_ASSERT(span_is_free_on(piece, shelf->id) && piece->addr <= addr);
    struct span *first = piece;
    while (span_is_free_on(first->prev, shelf->id))
        first = first->prev;
    struct span *last = first->hole.other_end;
    KINTSU_ASSERT(addr + size <= span_end(last));

    shelf_unfile(shelf, first);
    if (piece->addr < addr) {
        struct span *rest = span_split(shelf->heap->spans, piece, addr - piece->addr);
        if (piece == last) last = rest;
        piece = rest;
    }
    if (piece != first) shelf_file(shelf, first, piece->prev);
    shelf_take_front(shelf, piece, last, size);
    return piece;
}

static void refile(struct shelf *shelf, struct span *hole) {
    shelf_unfile(shelf, hole);
    shelf_file(shelf, hole, hole->hole.other_end);
}

void heap_set_top(struct device *dev, struct heap *heap, const struct span *gap) {
    heap->top = gap->addr;
    LIST_EACH(shelf, shelf, &heap->shelves, heap_link) {
        if (shelf->top_hole) refile(shelf, shelf->top_hole);
    }
    if (span_kind(gap->prev) == SPAN_FREE)
        refile(device_shelf(dev, gap->prev), gap->prev->hole.other_end);
}

void shelf_destroy(struct device *dev, struct shelf *shelf) {
    if (shelf->lane) {
        sweep(shelf);
        if (shelf->heap->index < MAIN_HEAPS) shelf->lane->main_shelves[shelf->heap->index] = NULL;
    }
    KINTSU_ASSERT(shelf->free_bytes == 0);
    list_remove(&shelf->heap_link);
    list_remove(&shelf->lane_link);
    dev->shelves.items[shelf->id] = NULL;
    dev->first_unused_shelf = min_u64(dev->first_unused_shelf, shelf->id);
    host_free(shelf);
}

void heap_destroy(struct device *dev, struct heap *heap) {
    KINTSU_ASSERT(list_empty(&heap->regions));
    LIST_EACH(shelf, shelf, &heap->shelves, heap_link) {
        shelf_destroy(dev, shelf);
    }
    list_remove(&heap->link);
    host_free(heap->pages.items);
}
