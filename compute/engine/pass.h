/* One pass over some rows of a store, in chunks. Reading, work and writing overlap, and each
 * chunk's memory is a scope of its own. */
#ifndef KINTSU_COMPUTE_PASS_H
#define KINTSU_COMPUTE_PASS_H

#include "run.h"

#define PASS_OUTLETS 2

struct chunk {
    const struct pass *pass;
    uint64_t first_row, rows; /* In the store. */
    struct matrix values; /* In the pass's type, and all finite unless the pass is about to fail. */
    float *results[PASS_OUTLETS];
};

/* An array of `width` float32 for each row of a chunk. */
struct outlet {
    uint64_t width;
    /* Called from several threads, with pieces of that array. Without it, the array is scratch. */
    kintsu_status (*take)(const struct chunk *chunk, const struct piece *piece);
};

struct pass {
    struct run *run;
    const struct store *store;
    struct window window;
    uint64_t rows;
    uint64_t chunk_rows; /* At most. */
    kintsu_dtype dtype;
    kintsu_status (*work)(const struct chunk *chunk); /* The pass waits for what it queues. */
    /* If set, it queues what the device is to do while the last results are taken. */
    kintsu_status (*queue_more)(const struct pass *pass);
    struct outlet outlets[PASS_OUTLETS];
    void *user;

    /* A pass over the training rows is shown, is collective, and has checkpoints. */
    bool is_training;
    const struct group *group; /* NULL if it takes all the columns. */
    kintsu_progress progress;  /* Its stage, pass and passes. */
    uint64_t phase;
    struct held held;
};

/* The rank's rows of the training gradients, and the columns of a group or else all. */
struct pass training_pass(struct run *run, const struct group *group, uint64_t chunk_rows);

kintsu_status pass_run(const struct pass *pass);

/* Writes a piece of an array whose rows go to a file `pitch` elements apart, from element `first`.
 */
kintsu_status write_rows(struct file *file, uint64_t first, uint64_t pitch, uint64_t width,
                         const struct piece *piece);

/* Refuses a piece of results, `width` for each row, that has overflowed. */
kintsu_status check_finite(const struct chunk *chunk, const struct piece *piece, uint64_t width);

#endif
