/* Clocks, random numbers and summaries. A benchmark that cannot go on ends its process. */
#ifndef KINTSU_SPEED_MEASURE_H
#define KINTSU_SPEED_MEASURE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);

/* Zeroed, and never NULL. */
void *array_of(size_t count, size_t bytes_each);

uint64_t now_ns(void);

/* What reading the clock adds to an interval. */
double timer_cost_ns(void);

/* In [0, 1). Any state is a good seed. */
double random_fraction(uint64_t *state);

struct spread {
    double median, least, most;
};

/* Both sort `samples`. */
struct spread spread_of(double *samples, size_t count);
double quantile_of(double *samples, size_t count, double fraction);

#ifdef __cplusplus
}
#endif

#endif
