#include "borders.h"

#include "pages.h"

static void insert_edge_before(struct span **chain, struct slab *spans, struct span *right) {
    struct span *edge = slab_take(spans);
    *edge = (struct span){.addr = right->addr,
                          .prev = right->prev,
                          .next = right,
                          .tag = tag_make(SPAN_EDGE, 0, 0),
                          .next_border = *chain};
    *chain = edge->prev->next = right->prev = edge;
}

void borders_add(struct span **chain, struct heap *heap, span_owner owner_of, const void *context) {
    LIST_EACH(region, region, &heap->regions, link) {
        const void *left_owner = NULL;
        for (struct span *span = region->low.next; span != &region->high; span = span->next) {
            const void *owner = owner_of(context, span);
            if (owner && left_owner && owner != left_owner) {
                if (slab_reserve(heap->spans, 2) != KINTSU_OK) return;
                insert_edge_before(chain, heap->spans, span);
                insert_edge_before(chain, heap->spans, span);
            }
            left_owner = owner;
        }
    }
}

void borders_remove(struct span **chain, struct slab *spans) {
    while (*chain) {
        struct span *edge = *chain;
        *chain = edge->next_border;
        span_swallow_next(spans, edge->prev);
    }
}
