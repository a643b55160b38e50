/* A lock that costs one atomic operation when free, where a pthread mutex costs two.
 *
 * Releasing is a plain store, so it can miss a thread that is just going to sleep. Sleeps are
 * therefore timed, and a missed wake-up costs a short delay rather than a hang. */
#ifndef KINTSU_BASE_LOCK_H
#define KINTSU_BASE_LOCK_H

#include "bits.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

struct lock {
    _Atomic uintptr_t holder; /* Zero, or its thread pointer. */
    atomic_uint has_sleepers;
};

void lock_wait(struct lock *lock);
void lock_wake(struct lock *lock);

/* Spins for a moment while the flag is set. A thread that takes a lock again and again does this
 * first, so that another can have a turn. */
void lock_stand_back(const atomic_bool *is_wanted);

/* Gives up after a fifth of a second. For the exit, which may come from a signal handler that
 * interrupted the holder. */
bool lock_acquire_soon(struct lock *lock);

static inline uintptr_t lock_self(void) {
    return (uintptr_t)__builtin_thread_pointer();
}

static inline bool lock_try(struct lock *lock) {
    uintptr_t nobody = 0;
    return atomic_compare_exchange_strong_explicit(&lock->holder, &nobody, lock_self(),
                                                   memory_order_acquire, memory_order_relaxed);
}

/* On entry to the library, this means that a signal handler has interrupted the holder. */
static inline bool lock_is_mine(struct lock *lock) {
    return atomic_load_explicit(&lock->holder, memory_order_relaxed) == lock_self();
}

static inline void lock_acquire(struct lock *lock) {
    if (UNLIKELY(!lock_try(lock))) lock_wait(lock);
}

/* False, rather than a hang, if this thread holds it already. */
static inline bool lock_acquire_unless_mine(struct lock *lock) {
    if (LIKELY(lock_try(lock))) return true;
    if (lock_is_mine(lock)) return false;
    lock_wait(lock);
    return true;
}

static inline void lock_release(struct lock *lock) {
    atomic_store_explicit(&lock->holder, 0, memory_order_release);
    if (UNLIKELY(atomic_load_explicit(&lock->has_sleepers, memory_order_relaxed))) lock_wake(lock);
}

static inline void lock_release_at(struct lock *const *lock) {
    lock_release(*lock);
}

static inline void mutex_unlock_at(pthread_mutex_t *const *mutex) {
    (void)pthread_mutex_unlock(*mutex);
}

/* These hold the lock to the end of the scope. */
#define LOCKED(lock) AT_SCOPE_END(lock_release_at, (lock_acquire(lock), lock))
#define MUTEX_LOCKED(mutex) AT_SCOPE_END(mutex_unlock_at, ((void)pthread_mutex_lock(mutex), mutex))

#endif
