/* Holes by size: 32 bins for each power of two, and two levels of bitmaps to find the next bin in
 * use. All zeros is an empty set. A hole's size must not change while it is in a bin. */
#ifndef KINTSU_BINS_H
#define KINTSU_BINS_H

#include "bits.h"
#include "span.h"

enum {
    BIN_SHIFT = 5,
    BINS_PER_LEVEL = 1 << BIN_SHIFT,
    BIN_LEVELS = 36,
    BIN_COUNT = BIN_LEVELS * BINS_PER_LEVEL,
    EXACT_BINS = 2 * BINS_PER_LEVEL /* Each of the first bins holds a single size. */
};

struct bins {
    uint64_t levels_used;
    uint32_t bins_used[BIN_LEVELS];
    struct span *heads[BIN_COUNT];
};

static inline unsigned bin_of(uint64_t size) {
    uint64_t count = size / BLOCK_UNIT;
    unsigned shift = (unsigned)highest_bit(count | BINS_PER_LEVEL) - BIN_SHIFT;
    return shift * BINS_PER_LEVEL + (unsigned)(count >> shift);
}

static inline void bins_insert(struct bins *bins, struct span *hole, uint64_t size) {
    unsigned bin = bin_of(size);
    struct span *head = bins->heads[bin];
    (head ? head : hole)->hole.bin_prev =
        hole; /* Without a branch; undone next if it was `hole`. */
    hole->hole.bin_prev = NULL;
    hole->hole.bin_next = head;
    bins->heads[bin] = hole;
    bins->bins_used[bin / BINS_PER_LEVEL] |= 1U << bin % BINS_PER_LEVEL;
    bins->levels_used |= UINT64_C(1) << bin / BINS_PER_LEVEL;
}

static inline void bins_remove(struct bins *bins, struct span *hole) {
    struct span *prev = hole->hole.bin_prev;
    struct span *next = hole->hole.bin_next;
    unsigned bin = bin_of(hole_size(hole));
    unsigned level = bin / BINS_PER_LEVEL;
    /* Which of these cases applies is a coin toss, so none of them is a branch. */
    (next ? next : hole)->hole.bin_prev = prev;
    *(prev ? &prev->hole.bin_next : &bins->heads[bin]) = next;
    bins->bins_used[level] &= ~((uint32_t)(!prev & !next) << bin % BINS_PER_LEVEL);
    bins->levels_used &= ~((uint64_t)!bins->bins_used[level] << level);
}

/* The first bin in use from `bin` on, or BIN_COUNT. */
static inline unsigned bins_first_used(const struct bins *bins, unsigned bin) {
    unsigned level = bin / BINS_PER_LEVEL;
    uint32_t used = bins->bins_used[level] & (~0U << bin % BINS_PER_LEVEL);
    if (!used) {
        uint64_t levels = bins->levels_used & (~UINT64_C(1) << level);
        if (!levels) return BIN_COUNT;
        level = (unsigned)lowest_bit(levels);
        used = bins->bins_used[level];
    }
    return level * BINS_PER_LEVEL + (unsigned)lowest_bit(used);
}

/* The smallest hole of at least `size` among the first `looks` of a bin; the lowest on a tie. */
static inline struct span *bins_scan(struct span *hole, uint64_t size, size_t looks) {
    struct span *best = NULL;
    uint64_t best_size = UINT64_MAX;
    for (; hole && looks; hole = hole->hole.bin_next, looks--) {
        uint64_t found = hole_size(hole);
        if (found < size || found > best_size) continue;
        if (best && found == best_size && hole->addr > best->addr) continue;
        best = hole;
        best_size = found;
    }
    return best;
}

/* The best fit, looking at no more than `looks` holes in a bin. The request's own bin comes first:
 * rounding up to the next one, where every hole fits, would pass over exact fits. */
static inline struct span *bins_fit(const struct bins *bins, uint64_t size, size_t looks) {
    unsigned own = bin_of(size);
    unsigned bin = bins_first_used(bins, own);
    if (bin == BIN_COUNT) return NULL;
    if (bin < EXACT_BINS) return bins->heads[bin];
    struct span *hole = bins_scan(bins->heads[bin], size, looks);
    if (LIKELY(hole)) return hole;
    bin = bins_first_used(bins, own + 1);
    return bin == BIN_COUNT ? NULL : bins_scan(bins->heads[bin], size, looks);
}

/* Each hole in the bins of `min_size` and up, starting from NULL and ending with it. */
static inline struct span *bins_next(const struct bins *bins, const struct span *hole,
                                     uint64_t min_size) {
    if (hole && hole->hole.bin_next) return hole->hole.bin_next;
    unsigned bin = bins_first_used(bins, hole ? bin_of(hole_size(hole)) + 1 : bin_of(min_size));
    return bin == BIN_COUNT ? NULL : bins->heads[bin];
}

#endif
