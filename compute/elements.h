/* The number types, on the host. */
#ifndef KINTSU_COMPUTE_ELEMENTS_H
#define KINTSU_COMPUTE_ELEMENTS_H

#include <kintsu/compute.h>

static inline size_t dtype_bytes(kintsu_dtype dtype) {
    return dtype == KINTSU_FLOAT32 ? 4 : dtype == KINTSU_FLOAT64 ? 8 : 2;
}

const char *dtype_name(kintsu_dtype dtype);

/* Exact. */
double element_get(const void *elements, kintsu_dtype dtype, size_t index);

/* Rounds to the nearest, ties to even, by way of float32 for the two short types. */
void element_set(void *elements, kintsu_dtype dtype, size_t index, double value);

#endif
