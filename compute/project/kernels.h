/* What the CUDA module does for the projectors. The host plans and allocates; the module launches.
 * No kernel uses an atomic, so each sum has an order that only the tables and the plan decide. */
#ifndef KINTSU_PROJECT_KERNELS_H
#define KINTSU_PROJECT_KERNELS_H

#include <kintsu/projection.h>

/* SJLT keeps its sums in the slots of shared memory, and takes the values in tiles. For a tile,
 * each thread has a few codes, which name a slot, a value's place in the tile, and a sign. All the
 * codes of one slot follow each other in one thread. Those that a thread has left over name its
 * own spare slot. The spare slots come after the others, and nothing is taken from them. */
#define SCATTER_THREADS 512
#define SCATTER_CODES 8
#define SCATTER_TILE_CODE_BYTES (sizeof(uint32_t) * SCATTER_THREADS * SCATTER_CODES)
#define SCATTER_TILE_UNIT 8 /* A tile starts at a multiple, which is whole packs in any type. */
#define SCATTER_MAX_ROWS 4
#define SCATTER_MAX_STAGES 3
#define SCATTER_MAX_TILE 16384
#define CODE_NEGATIVE 1U
#define CODE_PLACE(code) ((code) % 0x10000 / 4)
#define CODE_SLOT_SHIFT 16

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

/* A block has one part of the columns. Its slot r * part_width + i belongs to the part's column i.
 */
struct schedule {
    uint32_t parts, part_width, replicas;
    uint32_t tile_length; /* At most. */
    uint64_t tiles;
};

/* Of a block that has `rows` samples, whose values take `size` bytes each. */
static inline uint64_t scatter_shared_bytes(const struct schedule *schedule, uint64_t rows,
                                            uint64_t stages, uint64_t size) {
    return rows * (stages * (schedule->tile_length * size + PACK_BYTES) +
                   sizeof(float) * (schedule->replicas * schedule->part_width + SCATTER_THREADS));
}

/* Segment g of sample s goes to row g * samples + s of the sink. */
struct scatter_job {
    kintsu_operand from;
    struct schedule schedule;
    const uint64_t *starts; /* Of each tile, and then the end of the last. */
    const void *codes;      /* [tiles][parts][SCATTER_CODES / 4][SCATTER_THREADS][4] */
    uint64_t samples, length;
    uint32_t segments, segment_tiles, width;
    uint32_t rows;   /* The samples of one block: 1, 2 or 4. */
    uint32_t stages; /* The tiles that a block has room for: 2 or 3. */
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
    uint32_t shared_bytes; /* The most that a block may have. */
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
