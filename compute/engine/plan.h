/* How a job is cut up to fit its memory. It follows from the shapes and the budget alone. */
#ifndef KINTSU_COMPUTE_PLAN_H
#define KINTSU_COMPUTE_PLAN_H

#include "request.h"

/* One is on its way in, one is being worked on, and one is on its way out. */
#define CHUNKS_IN_FLIGHT 3

/* A Gram matrix is symmetric, so only its upper triangle is kept: as panels of this many rows, each
 * from its first row's diagonal to the last column. */
#define PANEL_ROWS 256

/* Rows of queries, or of the identity, that are solved for at once. */
#define MAX_SOLVED_ROWS 1024

/* Consecutive layers, whose preconditioners are made together. */
struct group {
    size_t first_layer, layer_count;
    uint64_t first_column, width, widest;
    uint64_t gram_elements, inverse_elements;
    uint64_t gram_rows, solve_rows, ifvp_rows; /* In a chunk. */
};

struct plan {
    struct group *groups;
    size_t group_count;
    /* A query under a damping is a probe. Each batch of them takes a pass over the rows. */
    uint64_t batch_probes, batch_count;
    uint64_t score_rows, load_rows; /* In a chunk. */
    uint64_t budget, peak_bytes;
    uint64_t fingerprint; /* Of all that bears on the results' bits. */
};

/* The caller frees the groups, even after a failure. */
kintsu_status plan_make(struct plan *plan, const struct request *request, uint64_t budget);

void plan_describe(const struct plan *plan, const struct request *request,
                   kintsu_attribution_plan *described);

uint64_t gram_elements(uint64_t width);

/* Two sums in float32, or one in float64. */
uint64_t gram_bytes(const struct group *group);

/* For all the dampings. Zero if the job needs none. */
uint64_t inverse_bytes(const struct request *request, const struct group *group);

/* A score is summed in slices of this many columns, for the sake of both speed and accuracy. */
uint64_t slice_width(uint64_t probes);

#endif
