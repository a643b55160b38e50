/* Wall time. */
#ifndef KINTSU_TOOLS_STOPWATCH_H
#define KINTSU_TOOLS_STOPWATCH_H

#include <time.h>

static inline double now_seconds(void) {
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
