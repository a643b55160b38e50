#include "tags.h"

#include "base/host.h"

static void destroy_pair(struct heap *pair, int count) {
    while (count)
        heap_destroy(&pair[--count]);
    host_free(pair);
}

kintsu_status tags_get_pair(struct heaps *heaps, const char *tag, struct heap **pair) {
    LIST_EACH(heap, heap, &heaps->all, link) {
        *pair = heap;
        if (LIKELY(heap == heap->pair && heap->tag == tag && !heap->is_asleep)) return KINTSU_OK;
    }
    struct heap *made = host_alloc(MAIN_HEAPS * sizeof *made);
    if (!made) return KINTSU_ERR_HOST_MEMORY;
    for (int i = 0; i < MAIN_HEAPS; i++) {
        kintsu_status status = heap_init(heaps, &made[i], i);
        if (status != KINTSU_OK) destroy_pair(made, i);
        TRY(status);
        made[i].pair = made;
        made[i].tag = tag;
    }
    *pair = made;
    return KINTSU_OK;
}

void tags_destroy(struct heaps *heaps) {
    /* A pair's large heap comes after its small one. */
    LIST_EACH(heap, heap, &heaps->all, link) {
        if (heap->index == HEAP_LARGE && !heap_is_main(heap)) destroy_pair(heap->pair, MAIN_HEAPS);
    }
}
