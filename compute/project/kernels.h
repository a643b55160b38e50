/* What the CUDA module does for the projectors. The host plans and allocates; the module launches.
 * No kernel uses an atomic, so each sum has an order that only the tables and the plan decide. */
#ifndef KINTSU_PROJECT_KERNELS_H
#define KINTSU_PROJECT_KERNELS_H

#include <kintsu/projection.h>

/* SJLT keeps its sums in shared memory, and takes SCATTER_STEP coordinates at a time. Those that
 * meet in one slot take turns. A coordinate's code is its slot, its turn from one, and its sign. */
#define SCATTER_STEP 512
#define SCATTER_MAX_STEPS (1U << 21) /* In a segment, whose offsets have 32 bits. */
#define SCATTER_FLOATS 16384
#define SCATTER_MAX_ROWS 4
#define CODE_SLOT_MASK 0xffffU
#define CODE_TURN_SHIFT 16
#define CODE_TURN_MASK 0x3ffU
#define CODE_NEGATIVE 0x80000000U

/* A pack is 16 bytes of one column, at neighbouring positions of the axis that a product sums over:
 * what one thread gives a tensor core. A warp takes CHUNK_PACKS of each column at a time. */
#define PACK_BYTES 16
#define CHUNK_PACKS 4
#define PRODUCT_TILE 32
#define PRODUCT_WARPS 16
/* LoGra's matrices are [rows / MATRIX_RUN][kept][MATRIX_RUN], with zeros up to whole chunks. */
#define MATRIX_RUN 8
#define MATRIX_ROW_MULTIPLE (MATRIX_RUN * CHUNK_PACKS)

struct launch {
    kintsu_stream stream;
    uint32_t dtype;    /* Of what the kernel reads. */
    bool starts_early; /* It may be set up while the kernel before it, which is ours, runs. */
};

/* Where rows of results go. */
struct sink {
    void *data;
    uint64_t stride;
    uint32_t dtype;
    float scale;
    bool add;
};

/* Segment g of sample s goes to row g * samples + s of the sink. */
struct scatter_job {
    kintsu_operand from;
    const uint32_t *codes; /* [copies][length] */
    uint64_t samples, length;
    uint64_t segment_length; /* A multiple of SCATTER_STEP. */
    uint32_t segments, copies, width;
    uint32_t replicas; /* Slot r * width + i belongs to column i. */
    uint32_t rows;     /* The samples of one block: 1, 2 or 4. */
    struct sink to;
};

/* Sums float32 [parts][samples][width] over its parts. */
struct total_job {
    const float *from;
    uint64_t parts, samples, width;
    struct sink to;
};

/* Column i sums entries[starts[i]] up to entries[starts[i + 1]], over all parts. An entry is twice
 * a position, plus one if its sign is negative. */
struct gather_job {
    const void *from;
    uint64_t samples, sample_stride, parts, part_stride, width;
    const uint64_t *starts, *entries;
    uint32_t lanes; /* The threads of one column: a power of two up to 32. */
    struct sink to;
};

struct factor {
    kintsu_operand from;
    uint64_t length, kept;
    bool bias;
    const uint64_t *mask; /* For FactGraSS. Position `length` is the bias's one. */
    const void *matrix;   /* For LoGra, in the operand's type. */
};

/* Compresses both factors into [samples][packs][outputs.kept + inputs.kept] packs of tokens, with
 * zeros after the last token. Masks keep the operands' type, and matrices give float32. */
struct factor_job {
    struct factor outputs, inputs;
    uint64_t samples, tokens, packs;
    void *to;
};

/* From those packs to float32 [parts][samples][outputs][inputs]. Parts share the tokens out. */
struct product_job {
    const void *from;
    uint64_t samples, packs, parts, outputs, inputs;
    float *to;
};

struct device_traits {
    int32_t device;
    uint32_t multiprocessors;
    bool starts_early;
};

/* The thread's context before `enter`, if that had to change it. */
struct visit {
    void *context;
    bool changed;
};

/* Each gives NULL, or CUDA's words for what went wrong. */
struct project_kernels {
    const char *(*enter)(int device, struct visit *visit);
    void (*leave)(const struct visit *visit);
    /* The rest are for the device that has been entered. */
    const char *(*prepare)(struct device_traits *traits);
    const char *(*upload)(void *to, const void *from, size_t bytes);
    const char *(*scatter)(const struct scatter_job *job, struct launch launch);
    const char *(*total)(const struct total_job *job, struct launch launch);
    const char *(*gather)(const struct gather_job *job, struct launch launch);
    /* From float32 to the launch's type. */
    const char *(*narrow)(void *to, const float *from, uint64_t count, struct launch launch);
    const char *(*mask_factors)(const struct factor_job *job, struct launch launch);
    const char *(*multiply_factors)(const struct factor_job *job, struct launch launch);
    const char *(*product)(const struct product_job *job, struct launch launch);
};

#define PROJECT_KERNELS_SYMBOL "kintsu_project_kernels"

#endif
