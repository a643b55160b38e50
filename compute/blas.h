/* OpenBLAS, loaded at run time, so that only those who compute on the CPU need it. */
#ifndef KINTSU_COMPUTE_BLAS_H
#define KINTSU_COMPUTE_BLAS_H

#include "failure.h"

/* Fortran's interfaces: column-major, with the length of each letter after the last argument. */
struct blas {
    void (*sgemm)(const char *transpose_a, const char *transpose_b, const int *m, const int *n,
                  const int *k, const float *alpha, const float *a, const int *lda, const float *b,
                  const int *ldb, const float *beta, float *c, const int *ldc, size_t, size_t);
    void (*dpotrf)(const char *triangle, const int *n, double *a, const int *lda, int *info,
                   size_t);
    void (*dpotrs)(const char *triangle, const int *n, const int *count, const double *a,
                   const int *lda, double *b, const int *ldb, int *info, size_t);
};

/* The table lasts as long as the process. */
kintsu_status blas_load(const struct blas **blas);

#endif
