/* A projector's sizes: their defaults, their limits, and what follows from them. */
#ifndef KINTSU_PROJECT_SHAPE_H
#define KINTSU_PROJECT_SHAPE_H

#include "failure.h"
#include "numbers.h"

#include <kintsu/projection.h>

/* No count of elements passes this, so that sums of a few, in bytes, cannot overflow. */
#define MAX_ELEMENTS (UINT64_C(1) << 48)

/* Checks everything but the tables' contents, and fills in the defaults. */
kintsu_status shape_settle(kintsu_projector_config *config);

/* The rest take a settled configuration. */

static inline bool shape_is_factored(const kintsu_projector_config *config) {
    return config->kind == KINTSU_LOGRA || config->kind == KINTSU_FACTGRASS;
}

/* The length of each table, which is zero if the kind has none. */
struct table_lengths {
    uint64_t input_mask, output_mask, buckets, input_matrix, output_matrix;
};

struct table_lengths shape_table_lengths(const kintsu_projector_config *config);

/* What the map itself multiplies by. */
double shape_scale(const kintsu_projector_config *config);

static inline bool product_fits(uint64_t a, uint64_t b, uint64_t limit) {
    return (__uint128_t)a * b <= limit;
}

#endif
