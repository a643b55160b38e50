/* Influence scores from compressed per-sample gradients, in memory that does not grow with the
 * rows.
 *
 * G is the training gradients and Q the queries', a row for each sample, with the layers' columns
 * side by side. For each layer, H = G'G / rows and P = inverse(H + lambda I). A score is the sum of
 * g'Pq over the layers, and is positive when the two gradients agree. */
#ifndef KINTSU_ATTRIBUTION_H
#define KINTSU_ATTRIBUTION_H

#include "projection.h"

#ifdef __cplusplus
extern "C" {
#endif

#define KINTSU_MAX_LAYER_WIDTH 32768
#define KINTSU_MAX_DAMPINGS 64

typedef struct kintsu_gradients {
    uint32_t struct_size;
    uint32_t dtype; /* A kintsu_dtype. */
    /* A .npy file, or the folder of a store of kintsu's, GraSS's, dattri's or bergson's. If this is
     * NULL, the other fields describe a row-major array in host memory. */
    const char *path;
    const void *data;
    uint64_t rows, width;
} kintsu_gradients;

/* Processes that share the rows. Each makes the same call, with the whole inputs or copies of them,
 * and all see the same outputs. If one fails, the caller must end the others, which would wait for
 * it. */
typedef struct kintsu_team {
    uint32_t struct_size;
    uint32_t rank, size;
    uint32_t local_rank; /* Among those on this machine. */
    /* Replaces each value with its sum over all ranks, the same on each. False on failure. */
    bool (*sum)(double *values, size_t count, void *user);
    void *user;
} kintsu_team;

typedef enum kintsu_stage {
    KINTSU_STAGE_GRAM = 0,  /* Over the training rows, once for each group of layers. */
    KINTSU_STAGE_SOLVE = 1, /* Over a group's layers. */
    KINTSU_STAGE_IFVP = 2,  /* Over the training rows. It gives the self-influence too. */
    KINTSU_STAGE_SCORE = 3  /* Over the training rows, once for each batch of queries. */
} kintsu_stage;

typedef struct kintsu_progress {
    uint32_t struct_size;
    uint32_t stage;        /* A kintsu_stage. */
    uint64_t pass, passes; /* Of this stage, from 1. */
    uint64_t done, total; /* This rank's rows, or layers. The last call of a pass has them equal. */
    uint64_t bytes;       /* That this call's pass has worked through, and in what time. */
    double seconds;
    int32_t device;
    uint32_t unused;
    const char *note; /* If set, something that the user should know, and the rest is zero. */
} kintsu_progress;

/* Called on the calling thread, at each chunk's peak of memory. Return false to save a checkpoint
 * and stop with KINTSU_ERR_CANCELLED. */
typedef bool (*kintsu_progress_callback)(const kintsu_progress *progress, void *user);

/* Of the matrix products. Sums are in float32 or better, and the solves in float64. */
typedef enum kintsu_precision {
    KINTSU_PRECISION_FP32 = 0,
    KINTSU_PRECISION_TF32 = 1, /* The same as the first on a CPU. */
    KINTSU_PRECISION_BF16 = 2
} kintsu_precision;

enum {
    /* lambda is the damping itself. Otherwise it is that times the mean of H's diagonal. */
    KINTSU_ATTRIBUTE_ABSOLUTE_DAMPING = 1,
    KINTSU_ATTRIBUTE_NO_PRECONDITIONER = 2, /* P is the identity. */
    KINTSU_ATTRIBUTE_COSINE = 4,            /* Divides each score by sqrt(g'Pg * q'Pq). */
    KINTSU_ATTRIBUTE_RESTART = 8,           /* Ignores a checkpoint. */
    /* With neither, only a file too large to stay in the file cache is kept out of it. */
    KINTSU_ATTRIBUTE_KEEP_CACHE = 16,
    KINTSU_ATTRIBUTE_BYPASS_CACHE = 32
};

/* Zero gives each field's default. */
typedef struct kintsu_attribution {
    uint32_t struct_size;
    uint32_t flags;
    const kintsu_gradients *train;
    const kintsu_gradients *queries; /* Only for scores. */
    const uint64_t *layers;          /* Their widths, if neither input says. */
    size_t layer_count;
    const double *dampings; /* Default 0.1. Several give each output a leading axis. */
    size_t damping_count;

    /* The outputs are .npy files of float32, which appear only when they are whole. */
    const char *scores_path;         /* [train, queries] */
    const char *self_influence_path; /* [train]: g'Pg */
    const char *ifvp_path;           /* [train, width]: GP, for one damping */
    /* If set, the scores are [queries, top] records of an int64 `row` and a float32 `score`, the
     * highest first. */
    uint64_t top;

    int32_t device; /* With a team, KINTSU_CURRENT_DEVICE means one by the local rank. */
    uint32_t precision;
    uint64_t memory;            /* The most to take on the device. Default: most of what is free. */
    const uint64_t *chunk_rows; /* Taken in turn, in place of what the plan would choose. */
    size_t chunk_rows_count;
    uint32_t threads; /* That read and write. */
    /* The time between checkpoints. Default 30 s, or longer if they are slow. */
    uint32_t checkpoint_ms;

    const kintsu_team *team;
    kintsu_progress_callback on_progress;
    void *user;
} kintsu_attribution;

typedef struct kintsu_attribution_plan {
    uint32_t struct_size;
    uint32_t dtype; /* Of the training gradients. */
    uint64_t rows, queries, width, layers;
    uint64_t groups; /* Of layers, whose preconditioners fit together. */
    uint64_t query_batches;
    uint64_t chunk_rows; /* The fewest in any pass. */
    uint64_t memory;     /* What it may take on the device, and the most that it will. */
    uint64_t peak_bytes;
    uint64_t read_bytes;    /* Of the training gradients, over all passes and ranks. */
    uint64_t written_bytes; /* The outputs. */
    uint64_t scratch_bytes; /* On disk, for each rank, with the largest checkpoints. */
    uint32_t bypasses_cache;
    uint32_t unused;
} kintsu_attribution_plan;

/* Checks the inputs and plans, but writes nothing. Given `memory`, it needs no GPU. */
KINTSU_API kintsu_status kintsu_attribute_plan(const kintsu_attribution *job,
                                               kintsu_attribution_plan *plan);

/* Runs the job, or goes on with it from a checkpoint beside its first output. The same job, plan,
 * team and machine give the same bits, interrupted or not. */
KINTSU_API kintsu_status kintsu_attribute(const kintsu_attribution *job);

#ifdef __cplusplus
}
#endif

#endif
