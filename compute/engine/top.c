#include "top.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

static bool beats(struct ranked a, struct ranked b) {
    return a.score != b.score ? a.score > b.score : a.row < b.row;
}

void top_clear(struct ranked *heap, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        heap[i] = (struct ranked){-1, -INFINITY};
}

void top_offer(struct ranked *heap, uint64_t count, struct ranked entry) {
    if (!beats(entry, heap[0])) return;
    uint64_t at = 0;
    for (uint64_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && beats(heap[child], heap[child + 1])) child++;
        if (!beats(entry, heap[child])) break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

static int best_first(const void *left, const void *right) {
    struct ranked a = *(const struct ranked *)left;
    struct ranked b = *(const struct ranked *)right;
    return beats(b, a) - beats(a, b);
}

void top_sort(struct ranked *heap, uint64_t count) {
    qsort(heap, count, sizeof *heap, best_first);
}
