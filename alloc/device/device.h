/* One device's state, in parts. Locking the device takes `lock` and then `hit_lock`, and every
 * internal function that takes a device or a part expects that unless its comment says otherwise.
 * The fast path takes less: see hits.h.
 *
 * Locks are taken in this order: that of record/control.c, the core's, devices' by ordinal, the
 * generations', the recorder's. */
#ifndef KINTSU_DEVICE_DEVICE_H
#define KINTSU_DEVICE_DEVICE_H

#include "base/lock.h"
#include "block_table.h"
#include "capture.h"
#include "sanitizer.h"
#include "shards.h"
#include "spill_tally.h"
#include "stream_table.h"

/* Freed blocks that no one may have yet. The lists are of their block_extra records. */
struct holds {
    struct link list;
    size_t count, polled_at;
    struct link quarantine; /* Some of them, oldest first. */
    uint64_t quarantined_bytes, quarantined_count;
};

/* How many were live when steps ended. The older is from between a quarter and a half of those. */
struct blocks_at_step {
    uint64_t older, newer, latest;
};

struct counters {
    struct blocks_at_step blocks_at_step;
    uint64_t out_of_memory_errors, waits, wait_timeouts;
    kintsu_sheet at_peak;
};

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): see `lock`. */
struct device {
    struct lock lock; /* Each is alone in its cache line, which waiting threads keep taking. */
    _Alignas(64) struct lock hit_lock;
    _Alignas(64) atomic_bool admits_hits; /* The holder of `lock` has let go of `hit_lock`. */
    bool has_had_hits;                    /* Since then. */
    _Alignas(64) int index;
    const struct driver *driver;
    struct blocks blocks;
    struct heaps heaps;
    struct streams streams;
    struct clocks clocks;
    struct captures captures;
    struct holds holds;
    struct memory memory;
    struct views views;
    struct sanitizer sanitizer;
    struct counters counters;
    struct spill spill;
    struct link backups; /* See backup.h. */
    struct options options;
    struct shards shards;
};

/* For the whole process: see kintsu_framework_enter. */
extern atomic_bool framework_is_present;

/* With `hit_lock` just taken: finishes what the fast path has put off, which only it may see. */
static inline void device_settle(struct device *dev) {
    shards_close(&dev->shards);
    if (UNLIKELY(dev->blocks.backlog.any)) backlog_finish(&dev->blocks);
}

static inline void device_lock(struct device *dev) {
    lock_acquire(&dev->lock);
    lock_acquire(&dev->hit_lock);
    device_settle(dev);
}

static inline void device_unlock(struct device *dev) {
    lock_release(&dev->hit_lock);
    lock_release(&dev->lock);
}

/* On entry to the library, this means that a signal handler has interrupted the holder. */
static inline bool device_is_locked_here(struct device *dev) {
    return lock_is_mine(&dev->lock) || lock_is_mine(&dev->hit_lock) ||
           shard_is_locked_here(&dev->shards);
}

/* For the exit, which may come from such a handler. False if the locks do not come soon. */
bool device_lock_soon(struct device *dev);

static inline void device_unlock_at(struct device *const *dev) {
    device_unlock(*dev);
}

/* The first takes the lock, and both drop it at the end of the scope. */
#define DEVICE_LOCKED(dev) AT_SCOPE_END(device_unlock_at, (device_lock(dev), dev))
#define DEVICE_UNLOCKED_AT_END(dev) AT_SCOPE_END(device_unlock_at, dev)

/* The devices whose work may touch this one's memory. */
uint64_t device_users(const struct device *dev);

/* Declares `struct span *block`. */
#define EACH_AWAKE_BLOCK(block, dev)                                                               \
    TABLE_EACH(span, block, &(dev)->blocks.table)                                                  \
        for (bool is_due = !block_is_asleep(&(dev)->heaps, block); is_due; is_due = false)

static inline uint64_t device_option(const struct device *dev, enum option option) {
    return dev->options.value[option];
}

/* The rounded bytes of the live blocks that are awake and not on the host. */
static inline uint64_t device_allocated(const struct device *dev) {
    return dev->blocks.allocated - dev->spill.allocated - dev->spill.out.live + dev->spill.in.live;
}

static inline bool sanitize_is_on(const struct device *dev) {
    return UNLIKELY(device_option(dev, OPT_SANITIZE));
}

#endif
