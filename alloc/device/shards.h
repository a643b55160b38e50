/* Shards let threads that use their own attached streams allocate and free side by side.
 *
 * A shard is opened for a stream when its thread has had to wait for `hit_lock`. It has a lock, the
 * stream's free lists, spare spans, and a table and totals of its own for what it has done since.
 * While any is open, the rest of the device stands still, and so all may read it. Whoever needs to
 * change or count anything else first *closes* the shards, which adds what they have done to the
 * device's records. So nothing but this module ever sees one.
 *
 * The exceptions are safe memory and the peaks, which change only with every shard locked.
 *
 * A shard may add only its *allowance* to the live totals. The allowances and what is still
 * `unshared` reach exactly to the peaks, so a peak can rise only with every shard locked, and
 * stays exact. */
#ifndef KINTSU_DEVICE_SHARDS_H
#define KINTSU_DEVICE_SHARDS_H

#include "base/lock.h"
#include "block_table.h"

enum {
    MAX_SHARDS = 64
};

enum live_total {
    LIVE_REQUESTED,
    LIVE_ALLOCATED,
    LIVE_BLOCKS,
    LIVE_TOTALS
};

struct shard {
    /* Taken after `hit_lock`. Processors fetch cache lines in pairs. */
    _Alignas(128) struct lock lock;
    struct stream_clock *clock; /* NULL while it is closed. */
    struct slab spans;
    int64_t allowance[LIVE_TOTALS];
    uint64_t most_room[LIVE_TOTALS]; /* Of its allowance. With more, it gives some back. */
    uint64_t next_parting;           /* On its own allocations: see heap/borders.h. */
    struct blocks blocks;            /* Its totals are changes, and wrap round. */
    ARRAY(uint64_t) freed; /* Addresses whose entries in the device's table it has emptied. */
};

/* All but the shards themselves and `unshared` changes only under `hit_lock`. */
/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): those two have lines of their own. */
struct shards {
    _Alignas(64) atomic_uint open_count;
    atomic_bool were_opened;
    atomic_bool all_are_wanted; /* Their threads stand back, or they would never be had at once. */
    struct blocks *blocks;
    struct heaps *heaps;
    struct clocks *clocks;
    _Atomic(kintsu_stream) streams[MAX_SHARDS];
    uint64_t pause, pause_end; /* In the device's allocations. No shard opens meanwhile. */
    struct span *borders;
    _Alignas(128) _Atomic int64_t unshared[LIVE_TOTALS]; /* Changes under any shard's lock. */
    struct shard items[MAX_SHARDS];
};

extern _Thread_local volatile bool thread_is_in_shard;

static inline bool shards_are_open(const struct shards *shards) {
    return atomic_load_explicit(&shards->open_count, memory_order_relaxed) != 0;
}

static inline bool shard_is_locked_here(const struct shards *shards) {
    return UNLIKELY(atomic_load_explicit(&shards->were_opened, memory_order_relaxed)) &&
           thread_is_in_shard;
}

void shards_init(struct shards *shards, struct blocks *blocks, struct heaps *heaps,
                 struct clocks *clocks);

/* These two need no lock, and no capture is announced. They give zero and false, and change
 * nothing, unless the stream's shard is open and has all that the call needs. */
uint64_t shard_allocate(struct shards *shards, kintsu_stream stream, uint64_t size,
                        const void *site);
bool shard_free(struct shards *shards, kintsu_stream stream, uint64_t addr);

/* The rest is under `hit_lock`. */

/* Opens the shard of an attached clock if need be, and readies it for a free. False if shards have
 * not paid. */
bool shard_open(struct shards *shards, struct stream_clock *clock);

/* As shard_allocate for an open shard, which first gets what it lacks. Zero if neither a hole of
 * its own nor a safe one fits. */
uint64_t shard_allocate_slowly(struct shards *shards, kintsu_stream stream, uint64_t size,
                               const void *site);

/* Forgets that shards have not paid, when the reason is gone. */
static inline void shards_resume(struct shards *shards) {
    shards->pause = shards->pause_end = 0;
}

void shards_close_open_ones(struct shards *shards);

static inline void shards_close(struct shards *shards) {
    if (UNLIKELY(shards_are_open(shards))) shards_close_open_ones(shards);
}

/* Gives up as lock_acquire_soon does. */
bool shards_close_soon(struct shards *shards);

#endif
