/* Where a run has got to, saved so that it can go on with the same bits.
 *
 * A checkpoint is written after all that it vouches for is on disk, and appears by a rename. The
 * ranks save together, and drop the one before only when all have the new one. */
#ifndef KINTSU_COMPUTE_CHECKPOINT_H
#define KINTSU_COMPUTE_CHECKPOINT_H

#include "failure.h"

struct run;

struct cursor {
    uint64_t phase;
    uint64_t row, chunk; /* The next of each, counted within the rank's rows. */
};

/* What a phase has gathered so far. */
struct held {
    void *bytes;
    uint64_t size;
    bool on_device;
};

struct checkpoints {
    uint64_t serial;       /* Of the last one, or zero. */
    struct cursor resumed; /* Zeroed if the run began afresh. */
    bool must_restore;
    double due; /* By clock_seconds. */
};

/* The budget that this job's latest checkpoint was planned for, or zero. */
uint64_t checkpoint_budget(struct run *run);

/* Whether this rank has one, for whatever job. */
bool checkpoint_exists(const struct run *run);

/* A collective call, once the plan is made. Finds the checkpoint to go on from, if there is one. */
kintsu_status checkpoint_find(struct run *run);

/* Sets the cursor for its phase. If the run resumes there, it also fills `held`. */
kintsu_status checkpoint_restore(struct run *run, struct cursor *cursor, struct held held);

/* A collective call. All writes before the cursor are finished. */
kintsu_status checkpoint_save(struct run *run, struct cursor cursor, struct held held);

#endif
