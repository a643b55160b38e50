/* What the engine asks of a device. Matrices are row-major, and pitches and strides count elements.
 *
 * Work is queued in order, and its failure may show only at a later call. Each function gives NULL,
 * or why it failed, which lasts until the thread's next call. */
#ifndef KINTSU_COMPUTE_BACKEND_H
#define KINTSU_COMPUTE_BACKEND_H

#include "elements.h"

#include <kintsu/attribution.h>

#define BACKEND_MARKS 4
#define BACKEND_MAX_COPY_EVENTS 513
#define NO_BAD_ELEMENT UINT64_MAX

struct matrix {
    void *data;
    kintsu_dtype dtype;
    uint64_t pitch;
};

/* The matrix from that element on. */
static inline struct matrix matrix_at(struct matrix matrix, uint64_t offset) {
    matrix.data = (char *)matrix.data + offset * dtype_bytes(matrix.dtype);
    return matrix;
}

/* to = scale * from, plus what was there if `adds`. With no `from`, that counts as ones. */
struct conversion {
    struct matrix from, to; /* Without `to`, it only checks. */
    uint64_t rows, width;
    double scale;
    bool adds;
    /* If set, lowered to the index of the first result that is not finite. */
    uint64_t *first_bad;
};

/* For each of `count` batches, c is [rows, width]: of float32, unless all three are of float64. */
struct product {
    enum {
        PRODUCT_OF_ROWS,   /* c = a b', with a [rows, depth] and b [width, depth]. */
        PRODUCT_OF_COLUMNS /* c += a' b, with a [depth, rows] and b [depth, width]. */
    } form;
    struct matrix a, b, c;
    uint64_t rows, width, depth;
    uint64_t count, a_stride, b_stride, c_stride;
};

struct backend_setup {
    int device;           /* Or KINTSU_CURRENT_DEVICE. */
    bool wraps;           /* `device` counts round the devices that there are. */
    uint32_t copy_events; /* One for each copy that may be under way at once. */
    kintsu_precision precision;
};

struct backend_facts {
    int device;
    uint64_t free_bytes;
    bool has_fast_doubles; /* Only then does it multiply in float64. */
    kintsu_stream stream;  /* To allocate on. It gets no work, so it orders nothing. */
};

struct backend {
    /* `close` follows even a failure, and waits for all work. */
    const char *(*open)(const struct backend_setup *setup, void **own, struct backend_facts *facts);
    void (*close)(void *own);

    /* Before any product. Of BACKEND_WORKSPACE_BYTES on a GPU. */
    const char *(*set_workspace)(void *own, void *workspace, size_t bytes);

    /* Host memory that copies are fast from. It goes at `close`, and there is one piece. */
    const char *(*make_staging)(void *own, size_t bytes, void **staging);

    /* Outside the order of the work, and finished on return. */
    const char *(*copy)(void *own, uint32_t event, void *to, const void *from, size_t bytes,
                        bool to_device);

    /* The same to the device, but only begun. The host's bytes may change once that event has been
     * awaited. Work that is queued after a join follows every upload that was begun before it. */
    const char *(*upload)(void *own, uint32_t event, void *to, const void *from, size_t bytes);
    const char *(*await_upload)(void *own, uint32_t event);
    const char *(*join_uploads)(void *own);

    /* `wait` returns once the work before that mark is done. */
    const char *(*mark)(void *own, uint32_t index);
    const char *(*wait)(void *own, uint32_t index);

    const char *(*fill)(void *own, void *to, int byte, size_t bytes);
    const char *(*convert)(void *own, const struct conversion *conversion);
    const char *(*multiply)(void *own, const struct product *product);

    /* Adds `recent` to `total`, and leaves in it what the rounding dropped. */
    const char *(*fold)(void *own, float *total, float *recent, uint64_t count);

    /* to[i] = the sum over s of slices[s * count + i]. */
    const char *(*sum_slices)(void *own, const float *slices, uint64_t slice_count, uint64_t count,
                              float *to);

    /* to[r * to_pitch] = a[r] . b[r] */
    const char *(*dot_rows)(void *own, struct matrix a, struct matrix b, uint64_t rows,
                            uint64_t width, float *to, uint64_t to_pitch);

    /* The Cholesky factor, in place, from the upper triangle. It leaves an int at the start of the
     * workspace: the row from 1 at which the matrix is not positive definite, or 0, or
     * less if the arguments were refused. */
    const char *(*factor_bytes)(void *own, uint64_t width, uint64_t *workspace_bytes);
    const char *(*factor)(void *own, double *matrix, uint64_t width, void *workspace,
                          uint64_t workspace_bytes);

    /* Multiplies each of the rows by the inverse of what was factored. */
    const char *(*solve)(void *own, const double *factor, uint64_t width, double *rows,
                         uint64_t row_count, void *workspace);
};

/* What cuBLAS asks for on Hopper. */
#define BACKEND_WORKSPACE_BYTES ((size_t)32 << 20)

#define BACKEND_CUDA_SYMBOL "kintsu_cuda_backend"

#ifndef __cplusplus
extern const struct backend backend_cpu;
#endif

#endif
