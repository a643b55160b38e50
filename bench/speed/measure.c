#include "measure.h"

#include <err.h>
#include <stdarg.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vwarnx(format, arguments);
    va_end(arguments);
    _exit(EXIT_FAILURE);
}

void *array_of(size_t count, size_t bytes_each) {
    void *array = calloc(count, bytes_each);
    if (!array) die("out of host memory");
    return array;
}

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

double timer_cost_ns(void) {
    const unsigned reads = 100000;
    uint64_t start_ns = now_ns();
    uint64_t end_ns = start_ns;
    for (unsigned i = 0; i < reads; i++)
        end_ns = now_ns();
    return (double)(end_ns - start_ns) / reads;
}

/* SplitMix64. */
double random_fraction(uint64_t *state) {
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
    return (double)((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

static int compare_samples(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double quantile_of(double *samples, size_t count, double fraction) {
    qsort(samples, count, sizeof *samples, compare_samples);
    return samples[(size_t)(fraction * (double)(count - 1))];
}

struct spread spread_of(double *samples, size_t count) {
    double median = quantile_of(samples, count, 0.5);
    return (struct spread){.median = median, .least = samples[0], .most = samples[count - 1]};
}
