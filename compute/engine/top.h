/* The highest scores so far for each probe. Of equal scores the lower row wins, so the order in
 * which they are offered does not matter. */
#ifndef KINTSU_COMPUTE_TOP_H
#define KINTSU_COMPUTE_TOP_H

#include <stdint.h>

struct ranked {
    int64_t row;
    double score;
};

/* Each takes one probe's `count` entries: a heap with the worst first. */
void top_clear(struct ranked *heap, uint64_t count);
void top_offer(struct ranked *heap, uint64_t count, struct ranked entry);

/* The best first. It is no heap after this. */
void top_sort(struct ranked *heap, uint64_t count);

#endif
