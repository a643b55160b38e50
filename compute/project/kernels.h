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
#define PRODUCT_TILE 128
#define PRODUCT_MAX_PACKS (1U << 24) /* In a part, whose tokens are counted in 32 bits. */

/* A product of one tile goes through SJLT where it is, in shared memory. A list is a pack of 16-bit
 * codes, of which the unused ones are zero and come last. Places are shuffled to spread the banks.
 */
#define LIST_CODES 8
#define LIST_USED 1U
#define LIST_NEGATIVE 2U
#define LIST_PLACE_SHIFT 2
#define LIST_PLACE(row, column) ((row)*PRODUCT_TILE + ((column) ^ (row) % 4 * 8))

/* LoGra's matrices are transposed, with zeros after each column up to whole steps in any type. */
#define MATRIX_TOKENS 128
#define MATRIX_COLUMNS 64
#define MATRIX_STEP_BYTES 128
#define MATRIX_BLOCKS_PER_MULTIPROCESSOR 3
#define MATRIX_PITCH(rows) (divide_up(rows, MATRIX_STEP_BYTES / 2) * (MATRIX_STEP_BYTES / 2))

struct launch {
    kintsu_stream stream;
    uint32_t dtype;    /* Of what the kernel reads. */
    bool starts_early; /* It may be set up while the kernel before it runs. */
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
    const uint32_t *columns; /* If set, the column of the sink that each sum goes to. */
    struct sink to;
};

/* Transposes a few samples into [length][packs] packs, with zeros after the last sample. */
struct bundle_job {
    kintsu_operand from;
    uint64_t samples, length;
    uint32_t packs; /* 1, 2 or 4. */
    void *to;
};

/* Column i sums entries[starts[i]] up to entries[starts[i + 1]], over all parts. An entry is twice
 * a position, plus one if its sign is negative. */
struct gather_job {
    const void *from;
    uint64_t samples, sample_stride, parts, part_stride, width;
    const uint64_t *starts, *entries;
    uint32_t packs; /* If not zero, `from` is what a bundle_job made. */
    uint32_t lanes; /* Share a column's entries. A power of two, and at most 32 for all packs. */
    struct sink to;
};

struct factor {
    kintsu_operand from;
    uint64_t length, kept;
    bool bias;
    const uint64_t *mask; /* For FactGraSS. Position `length` is the bias's one. */
    const void *matrix;   /* For LoGra, in the operand's type. */
    /* LoGra's compressed factor is the sum of these slices, each over a share of the length. They
     * are float32 packs of tokens, [slices][samples][packs][kept], whose padding is not zero. */
    void *sliced;
    uint32_t slices;
};

/* `multiply_factors` fills the slices. `product` takes those, or the masked operands, to float32
 * [parts][samples][outputs.kept][inputs.kept], or with lists to [parts][samples][width]. */
struct layer_job {
    struct factor outputs, inputs;
    uint64_t samples, tokens;
    uint64_t packs; /* Of one sample's tokens. */
    uint64_t parts; /* Each has part_packs of them. */
    uint32_t part_packs;
    const void *lists; /* [planes][width]. A full list goes on in the next plane. */
    uint32_t planes, width;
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
    const char *(*bundle)(const struct bundle_job *job, struct launch launch);
    const char *(*gather)(const struct gather_job *job, struct launch launch);
    /* From float32 to the launch's type. */
    const char *(*narrow)(void *to, const float *from, uint64_t count, struct launch launch);
    const char *(*multiply_factors)(const struct layer_job *job, struct launch launch);
    const char *(*product)(const struct layer_job *job, struct launch launch);
};

#define PROJECT_KERNELS_SYMBOL "kintsu_project_kernels"

#endif
