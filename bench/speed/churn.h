/* The cost of a pair: freeing a random live block, and allocating one of a log-uniform size in its
 * place. The sequence depends on the shape alone, is generated before the clock starts, and never
 * repeats: each pass goes on from where the last one stopped. */
#ifndef KINTSU_SPEED_CHURN_H
#define KINTSU_SPEED_CHURN_H

#include "contender.h"
#include "measure.h"

#define CHURN_MAX_THREADS 8

struct churn_shape {
    const char *name, *title;
    unsigned threads;     /* Each has its own stream and its own blocks. */
    uint32_t live_blocks; /* For each thread. */
    uint32_t max_bytes;
    uint32_t pairs; /* For each thread and pass. A slow contender's pass is cut short by time. */
};

extern const struct churn_shape churn_base, churn_threads, churn_many;

struct churn_result {
    struct spread pair_ns; /* Wall time over the pairs of all threads. */
    double pairs;          /* Of all threads, in the median pass. */
    double p50_ns, p99_ns; /* From a pass of their own. They include one reading of the clock. */
    uint64_t grown_bytes;  /* After the warm-up. */
};

struct churn_setup {
    const struct contender *contender;
    unsigned repeats;
    kintsu_stream (*create_stream)(void);
    void (*enter_thread)(void);
};

struct churn_result churn_run(const struct churn_shape *shape, const struct churn_setup *setup);

/* A Markdown table. */
void churn_print_head(const struct churn_shape *shape);
void churn_print_row(const char *contender, const struct churn_result *result);

#endif
