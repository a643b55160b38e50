/* A device's live blocks: their table, their totals, and what some have beside their span. */
#ifndef KINTSU_DEVICE_BLOCK_TABLE_H
#define KINTSU_DEVICE_BLOCK_TABLE_H

#include "base/table.h"
#include "heap/view.h"

enum {
    INLINE_MARKS = 2
};

/* What is known of a framework's block. */
struct origin {
    uint64_t serial; /* Zero unless a framework allocated the block. */
    uint64_t step;
    uint64_t requested; /* A held block's span knows neither this nor the stream. */
    kintsu_stream stream;
    const void *stack;
    uint64_t label;
    uint64_t observer; /* The number of the one that heard of it, or zero. */
};

/* What only some blocks need, kept out of the span. Every block of a framework has one, so what its
 * fast path reads and writes lies in the first two cache lines. */
struct block_extra {
    _Alignas(64) struct view *view; /* If it is stitched. */
    struct generation *generation;  /* Changing it takes the generations' lock too. */
    kintsu_generation generation_id;
    uint64_t relocated;    /* The bytes of its pages that are not where its heap's others are. */
    uint64_t share_serial; /* Tells its handles from those of earlier blocks here. Zero for none. */
    uint64_t leases;       /* How often other processes have it open. It is held until none has. */
    uint32_t mark_count;
    uint32_t mark_capacity; /* Zero until it has a mark. */
    bool managed;
    bool has_tag;           /* Set only for a block on the host, whose heap has none. */
    bool is_exported;       /* Another process has been given its pages. */
    bool is_twin;           /* See kintsu_framework_make_twin. It has no origin yet. */
    bool is_in_quarantine;  /* It is then held whatever its marks say. */
    bool has_outlived_trim; /* While held. */

    struct span *block;
    struct origin origin;

    /* The rest has no value until it is needed. First, while it is in a generation. */
    struct link member;
    uint64_t serial;
    int device;

    /* While live, the clocks that use it. While held, what it waits for. */
    struct mark *marks;
    struct mark inline_marks[INLINE_MARKS];
    struct mark freed; /* While held: where and when it was freed. */
    struct link hold, quarantine;
};

/* With fewer live blocks than this, the processor's own caches hold them. */
#define BACKLOG_MIN_BLOCKS 8192

struct late_free {
    struct span *span; /* NULL if there is none. */
    struct free_list *list;
    uint64_t epoch;
};

/* Frees that the fast path has accepted but not finished.
 *
 * Among very many blocks, a free is a chain of cache misses: the table, the block's span, then its
 * neighbours. Only the first is needed to accept the free. So each of the other two is prefetched,
 * and used one free later while that free waits for its own table entry. device_settle finishes the
 * backlog, so nothing but the fast path ever sees one. */
struct backlog {
    bool any;
    struct late_free uncounted; /* Out of the table, but still counted as live. */
    struct late_free unlisted;  /* Not yet a hole. */
};

struct blocks {
    struct table table;            /* Address to span. */
    uint64_t requested, allocated; /* Live bytes that are awake, before and after rounding. */
    uint64_t peak_requested, peak_allocated, peak_blocks;
    uint64_t allocations;
    uint64_t fit_closely_until; /* On `allocations`: see turnover.h. */
    uint64_t low_water; /* The least that `requested` has been since turnover.h last looked. */
    struct backlog backlog;
    struct slab extras;
    uint64_t last_fall;  /* On `allocations`: see turnover.h. */
    uint64_t high_water; /* What peak_requested was before the user reset it. */
    uint64_t asleep_requested, asleep_count;
};

static inline struct heap *block_heap(const struct heaps *heaps, const struct span *block) {
    return heaps_list_of(heaps, block)->heap;
}

static inline bool block_is_asleep(const struct heaps *heaps, const struct span *block) {
    return UNLIKELY(block_heap(heaps, block)->is_asleep);
}

static inline uint64_t block_requested(const struct span *block) {
    return block->size - span_value(block);
}

static inline struct view *block_view(const struct span *block) {
    return block->block.extra ? block->block.extra->view : NULL;
}

/* NULL unless a framework allocated it. */
static inline const struct origin *block_origin(const struct span *block) {
    const struct block_extra *extra = block->block.extra;
    return extra && extra->origin.serial ? &extra->origin : NULL;
}

static inline uint64_t block_relocated(const struct span *block) {
    return block->block.extra ? block->block.extra->relocated : 0;
}

/* Of those that were requested. */
static inline uint64_t block_host_bytes(const struct heaps *heaps, const struct span *block) {
    return heap_is_on_host(block_heap(heaps, block))
               ? block_requested(block) - block_relocated(block)
               : block_relocated(block);
}

/* For where a block must be in one place or the other. */
static inline bool block_is_mostly_on_host(const struct heaps *heaps, const struct span *block) {
    return heap_is_on_host(block_heap(heaps, block)) == (block_relocated(block) <= block->size / 2);
}

static inline bool block_is_twin(const struct span *block) {
    return block->block.extra && block->block.extra->is_twin;
}

/* The most that has been live, with `size` more on top of what is now. */
static inline uint64_t blocks_demand(const struct blocks *blocks, uint64_t size) {
    return max_u64(max_u64(blocks->high_water, blocks->peak_requested), blocks->requested + size);
}

/* Takes each free one step further, which leaves `uncounted` vacant. */
void backlog_advance(struct blocks *blocks);
void backlog_finish(struct blocks *blocks);

/* Makes a span live. The table of blocks has room. Its entry is flagged while the block is in the
 * main small heap and has no block_extra, so that a free can know that without reading the span. */
ALWAYS_INLINE struct table_entry *block_begin(struct blocks *blocks, struct heap *heap,
                                              struct span *span, uint64_t requested,
                                              struct stream_clock *clock, const void *site) {
    span_set_tag(span, tag_make(SPAN_BLOCK, heap->safe->id, span->size - requested));
    span->block.clock = clock;
    span->block.extra = NULL;
    span->block.site = site;
    if (clock) clock->refs++;
    struct table_entry *entry = table_insert(&blocks->table, span->addr, span);
    entry_set_flag(entry, heap->safe->id == HEAP_SMALL);
    blocks->allocations++;
    blocks->requested += requested;
    blocks->allocated += span->size;
    if (UNLIKELY(blocks->requested > blocks->peak_requested ||
                 blocks->allocated > blocks->peak_allocated)) {
        if (blocks->backlog.uncounted.span) backlog_advance(blocks);
        blocks->peak_requested = max_u64(blocks->peak_requested, blocks->requested);
        blocks->peak_allocated = max_u64(blocks->peak_allocated, blocks->allocated);
    }
    if (UNLIKELY(blocks->table.count > blocks->peak_blocks))
        blocks->peak_blocks = blocks->table.count;
    return entry;
}

/* Undoes block_begin, but for the table. */
ALWAYS_INLINE void block_uncount(struct blocks *blocks, const struct span *block) {
    if (block->block.clock) block->block.clock->refs--;
    blocks->requested -= block_requested(block);
    blocks->low_water = min_u64(blocks->low_water, blocks->requested);
    blocks->allocated -= block->size;
}

/* Moves a live block from the counts of those that are awake, or back. */
void block_count_asleep(struct blocks *blocks, const struct span *block, bool is_asleep);

/* Uses a spare record. The block has none yet, and the caller unflags its entry. */
ALWAYS_INLINE struct block_extra *block_new_extra(struct blocks *blocks, struct span *block) {
    struct block_extra *extra = slab_take(&blocks->extras);
    __builtin_memset(extra, 0, offsetof(struct block_extra, block));
    extra->block = block;
    extra->origin = (struct origin){0};
    return block->block.extra = extra;
}

/* Whether freeing the block takes no more than telling its framework. */
ALWAYS_INLINE bool extra_is_only_origin(const struct block_extra *extra) {
    return extra->origin.serial && !((uintptr_t)extra->view | (uintptr_t)extra->generation |
                                     extra->relocated | extra->share_serial | extra->mark_capacity);
}

/* Uses a spare record if the block has none yet. */
struct block_extra *block_extra_of(struct blocks *blocks, struct span *block);
void block_drop_extra(struct blocks *blocks, struct block_extra *extra);

/* The live block with a byte at `addr`, or NULL. Slow unless that is its first. */
struct span *block_containing(const struct blocks *blocks, uint64_t addr);

#endif
