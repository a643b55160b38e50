/* The host's record of one range of device addresses. The spans of a region tile it in address
 * order. A span is one cache line, since with many blocks the fast path's time is its misses. */
#ifndef KINTSU_HEAP_SPAN_H
#define KINTSU_HEAP_SPAN_H

#include "base/bits.h"
#include "base/list.h"

#include <stdint.h>

/* Every size and address is a multiple of this. */
#define BLOCK_UNIT UINT64_C(512)
#define MAX_BLOCK_BYTES (UINT64_C(1) << 46)

enum span_kind {
    SPAN_FREE,  /* A piece of a hole. */
    SPAN_BLOCK, /* Live. A stitched block's span has the view's address, and is in no region. */
    SPAN_LENT,  /* Part of a live stitched block. */
    SPAN_HELD,  /* Freed, but closed to everyone until several clocks have passed the free. */
    SPAN_GAP,   /* No page is mapped here. */
    SPAN_EDGE   /* Empty. Ends a region on each side, so that every other span has neighbours. */
};

struct span {
    uint64_t addr, size;
    struct span *prev, *next;
    uint64_t tag;
    union {
        struct {
            struct span *bin_next;  /* In a hole's first piece. */
            struct span **bin_link; /* Likewise: what points to it. */
            struct span *other_end; /* In its first and its last. */
        } hole;
        struct {
            struct stream_clock *clock; /* That allocated it; NULL for kintsu_malloc. */
            struct block_extra *extra;  /* NULL for most blocks. */
            const void *site;
        } block;
        struct link gap_link;
        struct span *next_border;
    };
};

_Static_assert(sizeof(struct span) == 64, "a span is one cache line");

/* A tag packs a kind, a free list id and a value, so that one comparison tells whether two pieces
 * are alike. A free piece names its hole's free list, and its value is its epoch: 45 bits last a
 * year at a million epochs a second. A block names its heap's safe free list, and its value is its
 * rounding. */
enum {
    TAG_LIST_SHIFT = 3,
    TAG_VALUE_SHIFT = 19,
    MAX_LISTS = 1 << (TAG_VALUE_SHIFT - TAG_LIST_SHIFT)
};

static inline uint64_t tag_make(enum span_kind kind, uint32_t list_id, uint64_t value) {
    return (uint64_t)kind | (uint64_t)list_id << TAG_LIST_SHIFT | value << TAG_VALUE_SHIFT;
}

/* Where the spans of two shards meet (device/shards.h), the left one's thread sets the right one's
 * `prev`, and each thread reads the other's tag to learn that it is not its own. A span that was
 * found through `prev` may have been recycled since, but only within the other shard. The fast path
 * makes those accesses through these four. */
ALWAYS_INLINE struct span *span_prev(const struct span *span) {
    return __atomic_load_n(&span->prev, __ATOMIC_ACQUIRE);
}

ALWAYS_INLINE void span_set_prev(struct span *span, struct span *prev) {
    __atomic_store_n(&span->prev, prev, __ATOMIC_RELEASE);
}

ALWAYS_INLINE uint64_t span_tag(const struct span *span) {
    return __atomic_load_n(&span->tag, __ATOMIC_RELAXED);
}

ALWAYS_INLINE void span_set_tag(struct span *span, uint64_t tag) {
    __atomic_store_n(&span->tag, tag, __ATOMIC_RELAXED);
}

static inline enum span_kind tag_kind(uint64_t tag) {
    return (enum span_kind)(tag & ((1U << TAG_LIST_SHIFT) - 1));
}

static inline enum span_kind span_kind(const struct span *span) {
    return tag_kind(span->tag);
}

static inline uint32_t span_list_id(const struct span *span) {
    return (uint32_t)(span->tag >> TAG_LIST_SHIFT) & (MAX_LISTS - 1);
}

static inline uint64_t span_value(const struct span *span) {
    return span->tag >> TAG_VALUE_SHIFT;
}

static inline bool span_is_free_on(const struct span *span, uint32_t list_id) {
    return (span_tag(span) & ((1U << TAG_VALUE_SHIFT) - 1)) == tag_make(SPAN_FREE, list_id, 0);
}

static inline uint64_t span_end(const struct span *span) {
    return span->addr + span->size;
}

/* A hole goes by its first piece. */
static inline uint64_t hole_end(const struct span *hole) {
    return span_end(hole->hole.other_end);
}

static inline uint64_t hole_size(const struct span *hole) {
    return hole_end(hole) - hole->addr;
}

#endif
