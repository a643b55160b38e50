/* A lock that costs one atomic operation when free, where a pthread mutex costs two.
 *
 * Releasing is a plain store, so it can miss a thread that is just going to sleep. Sleeps are
 * therefore timed, and a missed wake-up costs a short delay rather than a hang. */
#ifndef KINTSU_LOCK_H
#define KINTSU_LOCK_H

#include "bits.h"

#include <stdatomic.h>
#include <stdbool.h>

struct lock {
    atomic_uint held;
    atomic_uint has_sleepers;
};

void lock_wait(struct lock *lock);
void lock_wake(struct lock *lock);

/* Gives up after a fifth of a second. For the exit, which may come from a signal handler that
 * interrupted the holder. */
bool lock_acquire_soon(struct lock *lock);

static inline void lock_acquire(struct lock *lock) {
    if (UNLIKELY(atomic_exchange_explicit(&lock->held, 1, memory_order_acquire))) lock_wait(lock);
}

static inline bool lock_try(struct lock *lock) {
    return !atomic_exchange_explicit(&lock->held, 1, memory_order_acquire);
}

static inline void lock_release(struct lock *lock) {
    atomic_store_explicit(&lock->held, 0, memory_order_release);
    if (UNLIKELY(atomic_load_explicit(&lock->has_sleepers, memory_order_relaxed))) lock_wake(lock);
}

#endif
