/* Wall time, and the time that this thread has run. */
#ifndef KINTSU_TOOLS_STOPWATCH_H
#define KINTSU_TOOLS_STOPWATCH_H

#include <time.h>

static inline double seconds_on(clockid_t clock) {
    struct timespec now;
    (void)clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static inline double now_seconds(void) {
    return seconds_on(CLOCK_MONOTONIC);
}

/* A busy machine does not advance it. */
static inline double thread_seconds(void) {
    return seconds_on(CLOCK_THREAD_CPUTIME_ID);
}

#endif
