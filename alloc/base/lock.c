#include "lock.h"

#include "error.h"
#include "timing.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the futex is the holder's low half");

enum {
    MAX_PAUSES = 512, /* Between two looks. Backing off lets the holder keep its cache lines. */
    LOOKS = 16,       /* About 100 microseconds: any longer, and the holder is in the driver. */
    SLEEP_NS = 500 * 1000,
    PATIENCE_MS = 200
};

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool spin(struct lock *lock) {
    for (unsigned look = 0, pauses = 4; look < LOOKS; look++) {
        if (!atomic_load_explicit(&lock->holder, memory_order_relaxed) && lock_try(lock))
            return true;
        for (unsigned i = 0; i < pauses; i++)
            pause_briefly();
        if (pauses < MAX_PAUSES) pauses *= 2;
    }
    return false;
}

void lock_wait(struct lock *lock) {
    ERRNO_KEPT;
    while (!spin(lock)) {
        atomic_store(&lock->has_sleepers, 1);
        struct timespec timeout = {.tv_nsec = SLEEP_NS};
        uintptr_t holder = atomic_load(&lock->holder);
        if (holder)
            (void)syscall(SYS_futex, &lock->holder, FUTEX_WAIT_PRIVATE, (uint32_t)holder, &timeout,
                          NULL, 0);
    }
}

void lock_stand_back(const atomic_bool *is_wanted) {
    for (int i = 0; i < MAX_PAUSES && atomic_load_explicit(is_wanted, memory_order_relaxed); i++)
        pause_briefly();
}

bool lock_acquire_soon(struct lock *lock) {
    for (int i = 0; i < PATIENCE_MS; i++) {
        if (lock_try(lock)) return true;
        timing_sleep_ns(1000000);
    }
    return false;
}

void lock_wake(struct lock *lock) {
    if (atomic_exchange(&lock->has_sleepers, 0))
        (void)syscall(SYS_futex, &lock->holder, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}
