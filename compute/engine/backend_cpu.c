/* The host as a device. All work is done at once. */
#include "backend.h"
#include "blas.h"
#include "elements.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const char no_memory[] = "out of host memory";

struct cpu {
    const struct blas *blas;
    void *staging;
};

static const char *open_cpu(const struct backend_setup *setup, void **own,
                            struct backend_facts *facts) {
    (void)setup;
    struct cpu *cpu = *own = calloc(1, sizeof *cpu);
    *facts = (struct backend_facts){.device = KINTSU_DEVICE_CPU};
    if (!cpu) return no_memory;
    return blas_load(&cpu->blas) == KINTSU_OK ? NULL : kintsu_compute_last_error();
}

static void close_cpu(void *own) {
    if (own) free(((struct cpu *)own)->staging);
    free(own);
}

static const char *make_staging(void *own, size_t bytes, void **staging) {
    *staging = ((struct cpu *)own)->staging = malloc(bytes);
    return *staging ? NULL : no_memory;
}

static const char *copy(void *own, uint32_t event, void *to, const void *from, size_t bytes,
                        bool to_device) {
    (void)own, (void)event, (void)to_device;
    memcpy(to, from, bytes);
    return NULL;
}

static const char *upload(void *own, uint32_t event, void *to, const void *from, size_t bytes) {
    return copy(own, event, to, from, bytes, true);
}

static const char *join_uploads(void *own) {
    (void)own;
    return NULL;
}

static const char *already_done(void *own, uint32_t index) {
    (void)own, (void)index;
    return NULL;
}

static const char *fill(void *own, void *to, int byte, size_t bytes) {
    (void)own;
    memset(to, byte, bytes);
    return NULL;
}

/* The common case, in a form that vectorises. */
static bool is_finite_float32(const struct conversion *what) {
    if (what->to.data || what->from.dtype != KINTSU_FLOAT32 || what->from.pitch != what->width)
        return false;
    const float *values = what->from.data;
    int bad = 0;
    for (uint64_t i = 0; i < what->rows * what->width; i++)
        bad |= !(fabsf(values[i]) < INFINITY);
    return !bad;
}

static const char *convert(void *own, const struct conversion *what) {
    (void)own;
    const struct matrix *from = &what->from;
    const struct matrix *to = &what->to;
    if (is_finite_float32(what)) return NULL;
    for (uint64_t row = 0; row < what->rows; row++) {
        for (uint64_t column = 0; column < what->width; column++) {
            uint64_t at = row * to->pitch + column;
            double value = what->scale;
            if (from->data)
                value *= element_get(from->data, from->dtype, row * from->pitch + column);
            if (to->data) {
                if (what->adds) value += element_get(to->data, to->dtype, at);
                element_set(to->data, to->dtype, at, value);
                value = element_get(to->data, to->dtype, at);
            }
            if (what->first_bad && !isfinite(value) && *what->first_bad == NO_BAD_ELEMENT)
                *what->first_bad = row * what->width + column;
        }
    }
    return NULL;
}

/* OpenBLAS takes float32, so another type is widened into `copy`, which the caller frees. */
static const float *as_float32(struct matrix matrix, uint64_t rows, uint64_t width, float **copy,
                               int *pitch) {
    *pitch = (int)(matrix.dtype == KINTSU_FLOAT32 ? matrix.pitch : width);
    if (matrix.dtype == KINTSU_FLOAT32) return matrix.data;
    if (!*copy) *copy = malloc(rows * width * sizeof **copy);
    if (*copy)
        (void)convert(NULL, &(struct conversion){
                                matrix, {*copy, KINTSU_FLOAT32, width}, rows, width, .scale = 1});
    return *copy;
}

/* To BLAS each matrix is its transpose, so a and b change places. */
static const char *multiply(void *own, const struct product *what) {
    bool of_rows = what->form == PRODUCT_OF_ROWS;
    int sizes[] = {(int)what->width, (int)what->rows, (int)what->depth, (int)what->c.pitch};
    float scales[] = {1, of_rows ? 0 : 1};
    float *copies[2] = {NULL, NULL};
    uint64_t done = 0;
    for (; done < what->count; done++) {
        int pitches[2];
        const float *a = as_float32(matrix_at(what->a, done * what->a_stride),
                                    of_rows ? what->rows : what->depth,
                                    of_rows ? what->depth : what->rows, &copies[0], &pitches[0]);
        const float *b = as_float32(matrix_at(what->b, done * what->b_stride),
                                    of_rows ? what->width : what->depth,
                                    of_rows ? what->depth : what->width, &copies[1], &pitches[1]);
        if (!a || !b) break;
        ((struct cpu *)own)
            ->blas->sgemm(of_rows ? "T" : "N", of_rows ? "N" : "T", &sizes[0], &sizes[1], &sizes[2],
                          &scales[0], b, &pitches[1], a, &pitches[0], &scales[1],
                          (float *)what->c.data + done * what->c_stride, &sizes[3], 1, 1);
    }
    free(copies[0]);
    free(copies[1]);
    return done == what->count ? NULL : no_memory;
}

static const char *fold(void *own, float *total, float *recent, uint64_t count) {
    (void)own;
    for (uint64_t i = 0; i < count; i++) {
        double sum = (double)total[i] + recent[i];
        total[i] = (float)sum;
        recent[i] = (float)(sum - total[i]);
    }
    return NULL;
}

static const char *sum_slices(void *own, const float *slices, uint64_t slice_count, uint64_t count,
                              float *to) {
    (void)own;
    for (uint64_t i = 0; i < count; i++) {
        double sum = 0;
        for (uint64_t slice = 0; slice < slice_count; slice++)
            sum += slices[slice * count + i];
        to[i] = (float)sum;
    }
    return NULL;
}

static const char *dot_rows(void *own, struct matrix a, struct matrix b, uint64_t rows,
                            uint64_t width, float *to, uint64_t to_pitch) {
    (void)own;
    for (uint64_t row = 0; row < rows; row++) {
        double sum = 0;
        for (uint64_t i = 0; i < width; i++)
            sum += element_get(a.data, a.dtype, row * a.pitch + i) *
                   element_get(b.data, b.dtype, row * b.pitch + i);
        to[row * to_pitch] = (float)sum;
    }
    return NULL;
}

static const char *factor_bytes(void *own, uint64_t width, uint64_t *workspace_bytes) {
    (void)own, (void)width;
    *workspace_bytes = sizeof(int);
    return NULL;
}

static const char *factor(void *own, double *matrix, uint64_t width, void *workspace,
                          uint64_t workspace_bytes) {
    (void)workspace_bytes;
    int size = (int)width;
    ((struct cpu *)own)->blas->dpotrf("L", &size, matrix, &size, workspace, 1);
    return NULL;
}

static const char *solve(void *own, const double *factored, uint64_t width, double *rows,
                         uint64_t row_count, void *workspace) {
    (void)workspace;
    int size = (int)width;
    int count = (int)row_count;
    int info;
    ((struct cpu *)own)->blas->dpotrs("L", &size, &count, factored, &size, rows, &size, &info, 1);
    return info ? "dpotrs refused its arguments" : NULL;
}

const struct backend backend_cpu = {.open = open_cpu,
                                    .close = close_cpu,
                                    .make_staging = make_staging,
                                    .copy = copy,
                                    .upload = upload,
                                    .await_upload = already_done,
                                    .join_uploads = join_uploads,
                                    .mark = already_done,
                                    .wait = already_done,
                                    .fill = fill,
                                    .convert = convert,
                                    .multiply = multiply,
                                    .fold = fold,
                                    .sum_slices = sum_slices,
                                    .dot_rows = dot_rows,
                                    .factor_bytes = factor_bytes,
                                    .factor = factor,
                                    .solve = solve};
