/* A job under way, and its stages. */
#ifndef KINTSU_COMPUTE_RUN_H
#define KINTSU_COMPUTE_RUN_H

#include "checkpoint.h"
#include "files.h"
#include "io_threads.h"

struct run {
    struct request request;
    struct plan plan;
    struct files files;
    struct device device;
    struct io_threads io;
    struct checkpoints checkpoints;
    struct store probes; /* FILE_PROBES, to read from. */
    bool is_cancelled;

    /* The matrices of the group in hand, on the device, layer after layer. */
    struct scope grams;    /* One block: see gram.c. */
    struct scope inverses; /* One block: all the layers' for each damping in turn. */
};

/* Group g has phase 2g for its Gram matrices, and the next for its IFVP. Those of the batches of
 * probes follow. */
static inline uint64_t gram_phase(size_t group) {
    return 2 * (uint64_t)group;
}

static inline uint64_t score_phase(const struct run *run, uint64_t batch) {
    return gram_phase(run->plan.group_count) + batch;
}

/* This and the next two take the index of a group. */
kintsu_status gather_grams(struct run *run, size_t index);

/* Writes the group's columns of the probes, and makes the inverses if the job needs them. */
kintsu_status solve_group(struct run *run, size_t index);

kintsu_status apply_inverses(struct run *run, size_t index);
kintsu_status sum_self_influence(struct run *run);
kintsu_status score_all(struct run *run);

/* How many layers from this one on, in its group, have its width. */
size_t equal_layers(const struct run *run, const struct group *group, size_t layer);

/* Sets `is_cancelled` if the caller asks. */
void report_progress(struct run *run, kintsu_progress progress);

__attribute__((format(printf, 2, 3))) void report_note(struct run *run, const char *format, ...);

double clock_seconds(void);

#endif
