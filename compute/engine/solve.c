/* Damps and factors each layer's Gram matrix, in float64, and solves for the queries.
 *
 * While the device factors one matrix, the host writes the results of the one before it and reads
 * the queries for this one.
 */
#include "numbers.h"
#include "pass.h"

#include <math.h>
#include <stdlib.h>

/* Below this share of its diagonal entry, a pivot is no more than the rounding of a float32 sum. */
#define LEAST_PIVOT 0x1p-22

/* Of a diagonal. Below it, float32 has lost digits of the terms. */
#define LEAST_MEAN 0x1p-120

/* Ranks add their matrices in pieces of this many. */
#define SHARED_ELEMENTS (UINT64_C(1) << 20)

enum block {
    BLOCK_GRAM,
    BLOCK_FACTOR,
    BLOCK_DIAGONAL,
    BLOCK_WORKSPACE
};

struct solver {
    struct run *run;
    const struct group *group;
    struct scope scope;
    uint64_t workspace_bytes;
    double *diagonal, *pivots; /* On the host. */

    /* Of the matrix in hand. After the last one, `layer` is the group's end. */
    size_t layer, damping;
    uint64_t width, gram_offset, inverse_offset;
    double mean; /* Of its diagonal. */
    bool is_checked;
};

static struct matrix doubles(void *data, uint64_t pitch) {
    return (struct matrix){data, KINTSU_FLOAT64, pitch};
}

static kintsu_status share(struct solver *solver) {
    struct run *run = solver->run;
    double *gram = solver->scope.blocks[BLOCK_GRAM];
    double *piece = malloc(SHARED_ELEMENTS * sizeof *piece);
    uint64_t elements = solver->width * solver->width;
    kintsu_status status = piece ? device_finish(&run->device) : FAIL_NO_HOST_MEMORY();
    for (uint64_t done = 0; status == KINTSU_OK && done < elements; done += SHARED_ELEMENTS) {
        size_t count = min_u64(SHARED_ELEMENTS, elements - done);
        status =
            ON(&run->device, copy, OWN_EVENT, piece, gram + done, count * sizeof *piece, false);
        if (status == KINTSU_OK) status = team_sum(&run->request.team, piece, count);
        if (status == KINTSU_OK)
            status =
                ON(&run->device, copy, OWN_EVENT, gram + done, piece, count * sizeof *piece, true);
    }
    free(piece);
    return status;
}

/* H, from the panels: of both sums, if they are in float32. */
static kintsu_status assemble(struct solver *solver) {
    const struct run *run = solver->run;
    double *gram = solver->scope.blocks[BLOCK_GRAM];
    bool in_doubles = run->request.gram_dtype == KINTSU_FLOAT64;
    struct matrix panel = {run->grams.blocks[0], in_doubles ? KINTSU_FLOAT64 : KINTSU_FLOAT32, 0};
    uint64_t width = solver->width;
    panel = matrix_at(panel, solver->gram_offset);
    CHECK(ON(&run->device, fill, gram, 0, width * width * sizeof *gram));
    for (uint64_t first = 0; first < width; first += PANEL_ROWS) {
        panel.pitch = width - first;
        struct conversion conversion = {.from = panel,
                                        .to = doubles(gram + first * (width + 1), width),
                                        .rows = min_u64(PANEL_ROWS, width - first),
                                        .width = width - first,
                                        .scale = 1 / (double)run->request.train.rows,
                                        .adds = true};
        CHECK(ON(&run->device, convert, &conversion));
        if (!in_doubles) {
            conversion.from = matrix_at(panel, solver->group->gram_elements);
            CHECK(ON(&run->device, convert, &conversion));
        }
        panel = matrix_at(panel, conversion.rows * conversion.width);
    }
    return run->request.team.size > 1 ? share(solver) : KINTSU_OK;
}

static kintsu_status read_diagonal(struct solver *solver, enum block square, double *to) {
    struct run *run = solver->run;
    void *gathered = solver->scope.blocks[BLOCK_DIAGONAL];
    struct conversion conversion = {doubles(solver->scope.blocks[square], solver->width + 1),
                                    doubles(gathered, 1), solver->width, 1, .scale = 1};
    CHECK(ON(&run->device, convert, &conversion));
    CHECK(device_finish(&run->device));
    return ON(&run->device, copy, OWN_EVENT, to, gathered, solver->width * sizeof *to, false);
}

static kintsu_status queue_factor(struct solver *solver) {
    const struct run *run = solver->run;
    const kintsu_attribution *job = &run->request.job;
    void **blocks = solver->scope.blocks;
    uint64_t width = solver->width;
    double damping = job->dampings[solver->damping];
    double lambda =
        job->flags & KINTSU_ATTRIBUTE_ABSOLUTE_DAMPING ? damping : damping * solver->mean;
    struct conversion copy = {doubles(blocks[BLOCK_GRAM], width),
                              doubles(blocks[BLOCK_FACTOR], width), width, width, .scale = 1};
    struct conversion shift = {.to = doubles(blocks[BLOCK_FACTOR], width + 1),
                               .rows = width,
                               .width = 1,
                               .scale = lambda,
                               .adds = true};
    solver->is_checked = false;
    CHECK(ON(&run->device, convert, &copy));
    CHECK(ON(&run->device, convert, &shift));
    return ON(&run->device, factor, blocks[BLOCK_FACTOR], width, blocks[BLOCK_WORKSPACE],
              solver->workspace_bytes);
}

/* It comes before the factor's first use, which overwrites the workspace. */
static kintsu_status check_factor(struct solver *solver) {
    if (solver->is_checked) return KINTSU_OK;
    const struct run *run = solver->run;
    int bad_row;
    solver->is_checked = true;
    CHECK(read_diagonal(solver, BLOCK_FACTOR, solver->pivots));
    CHECK(ON(&run->device, copy, OWN_EVENT, &bad_row, solver->scope.blocks[BLOCK_WORKSPACE],
             sizeof bad_row, false));
    if (bad_row < 0) return device_failure("potrf refused its arguments");
    for (uint64_t i = 0; !bad_row && i < solver->width; i++)
        if (!(solver->pivots[i] * solver->pivots[i] > LEAST_PIVOT * solver->diagonal[i]))
            bad_row = (int)i + 1;
    if (!bad_row) return KINTSU_OK;
    return FAIL(KINTSU_ERR_DATA, "%s is singular at row %d of its matrix, with a damping of %g: %s",
                layer_text(&run->request.train, solver->layer).text, bad_row - 1,
                run->request.job.dampings[solver->damping],
                solver->mean > 0 ? "raise the damping"
                                 : "its gradients are all zero, so it takes an absolute damping");
}

static kintsu_status solve_rows(const struct solver *solver, void *rows, uint64_t count,
                                struct matrix to) {
    const struct device *device = &solver->run->device;
    void *const *blocks = solver->scope.blocks;
    struct conversion narrow = {doubles(rows, solver->width), to, count, solver->width, .scale = 1};
    CHECK(ON(device, solve, blocks[BLOCK_FACTOR], solver->width, rows, count,
             blocks[BLOCK_WORKSPACE]));
    return ON(device, convert, &narrow);
}

/* ---- From one matrix to the next ---- */

static size_t group_end(const struct solver *solver) {
    return solver->group->first_layer + solver->group->layer_count;
}

static kintsu_status begin_layer(struct solver *solver) {
    const struct request *request = &solver->run->request;
    while (solver->layer < group_end(solver) && !request->train.layers[solver->layer].width)
        solver->layer++;
    if (solver->layer == group_end(solver)) return KINTSU_OK;
    solver->width = request->train.layers[solver->layer].width;
    solver->damping = 0;
    CHECK(assemble(solver));
    CHECK(read_diagonal(solver, BLOCK_GRAM, solver->diagonal));
    double trace = 0;
    for (uint64_t i = 0; i < solver->width; i++)
        trace += solver->diagonal[i];
    solver->mean = trace / (double)solver->width;
    if (!isfinite(trace))
        return FAIL(KINTSU_ERR_DATA, "the gradients of %s are so large that their squares overflow",
                    layer_text(&request->train, solver->layer).text);
    if (request->gram_dtype != KINTSU_FLOAT64 && trace > 0 && solver->mean < LEAST_MEAN)
        return FAIL(KINTSU_ERR_DATA,
                    "the gradients of %s are so small that their squares underflow",
                    layer_text(&request->train, solver->layer).text);
    return queue_factor(solver);
}

static kintsu_status advance(struct solver *solver) {
    if (++solver->damping < solver->run->request.job.damping_count) return queue_factor(solver);
    solver->gram_offset += gram_elements(solver->width);
    solver->inverse_offset += solver->width * solver->width;
    solver->layer++;
    return begin_layer(solver);
}

/* ---- The queries ---- */

/* The solver has moved on by the time that the last results are written. */
struct turn {
    struct solver *solver;
    uint64_t first_probe;
};

static kintsu_status solve_chunk(const struct chunk *chunk) {
    struct solver *solver = ((const struct turn *)chunk->pass->user)->solver;
    CHECK(check_factor(solver));
    return solve_rows(solver, chunk->values.data, chunk->rows,
                      (struct matrix){chunk->results[0], KINTSU_FLOAT32, solver->width});
}

static kintsu_status queue_next(const struct pass *pass) {
    return advance(((const struct turn *)pass->user)->solver);
}

static kintsu_status write_probes(const struct chunk *chunk, const struct piece *piece) {
    const struct pass *pass = chunk->pass;
    uint64_t pitch = pass->run->request.train.width;
    uint64_t probe = ((const struct turn *)pass->user)->first_probe + chunk->first_row;
    return write_rows(&pass->run->files.all[FILE_PROBES], probe * pitch + pass->window.first_column,
                      pitch, pass->window.width, piece);
}

static kintsu_status solve_queries_and_advance(struct solver *solver) {
    const struct request *request = &solver->run->request;
    struct turn turn = {solver, solver->damping * request->queries.rows};
    struct pass pass = {.run = solver->run,
                        .store = &request->queries,
                        .window = {0, request->train.layers[solver->layer].start, solver->width},
                        .rows = request->queries.rows,
                        .chunk_rows = solver->group->solve_rows,
                        .dtype = KINTSU_FLOAT64,
                        .work = solve_chunk,
                        .queue_more = queue_next,
                        .outlets = {{solver->width, write_probes}},
                        .user = &turn};
    return pass_run(&pass);
}

/* ---- The inverse ---- */

static kintsu_status invert_with(const struct solver *solver, double *rows) {
    const struct device *device = &solver->run->device;
    uint64_t width = solver->width;
    struct matrix inverse = {solver->run->inverses.blocks[0], solver->run->request.work_dtype,
                             width};
    inverse = matrix_at(inverse,
                        solver->damping * solver->group->inverse_elements + solver->inverse_offset);
    for (uint64_t first = 0; first < width; first += solver->group->solve_rows) {
        uint64_t count = min_u64(solver->group->solve_rows, width - first);
        struct conversion ones = {
            .to = doubles(rows + first, width + 1), .rows = count, .width = 1, .scale = 1};
        CHECK(ON(device, fill, rows, 0, count * width * sizeof *rows));
        CHECK(ON(device, convert, &ones));
        CHECK(solve_rows(solver, rows, count, matrix_at(inverse, first * width)));
    }
    return device_finish(device);
}

static kintsu_status invert(struct solver *solver) {
    const struct device *device = &solver->run->device;
    struct scope scope;
    CHECK(check_factor(solver));
    CHECK(scope_open(
        device, &scope,
        (uint64_t[SCOPE_MAX_BLOCKS]){solver->group->solve_rows * solver->width * sizeof(double)}));
    kintsu_status status = invert_with(solver, scope.blocks[0]);
    device_settle(device);
    scope_close(device, &scope);
    return status;
}

/* ---- The group ---- */

static kintsu_status solve_layers(struct solver *solver, size_t index) {
    struct run *run = solver->run;
    const struct group *group = solver->group;
    uint64_t square = group->widest * group->widest * sizeof(double);
    double began = clock_seconds();
    for (size_t i = 0; i < group->layer_count; i++) {
        uint64_t width = run->request.train.layers[group->first_layer + i].width;
        uint64_t bytes = 0;
        if (width) CHECK(ON(&run->device, factor_bytes, width, &bytes));
        solver->workspace_bytes = max_u64(solver->workspace_bytes, bytes);
    }
    CHECK(scope_open(&run->device, &solver->scope,
                     (uint64_t[SCOPE_MAX_BLOCKS]){square, square, group->widest * sizeof(double),
                                                  solver->workspace_bytes}));
    solver->layer = group->first_layer;
    CHECK(begin_layer(solver));
    for (size_t i = 0; i < group->layer_count; i++) {
        while (solver->layer == group->first_layer + i) {
            if (run->request.has_ifvp_pass) CHECK(invert(solver));
            CHECK(run->request.probes ? solve_queries_and_advance(solver) : advance(solver));
        }
        report_progress(run, (kintsu_progress){.stage = KINTSU_STAGE_SOLVE,
                                               .pass = index + 1,
                                               .passes = run->plan.group_count,
                                               .done = i + 1,
                                               .total = group->layer_count,
                                               .seconds = clock_seconds() - began});
    }
    return KINTSU_OK;
}

kintsu_status solve_group(struct run *run, size_t index) {
    struct solver solver = {.run = run, .group = &run->plan.groups[index]};
    solver.diagonal = calloc(2 * solver.group->widest, sizeof *solver.diagonal);
    if (!solver.diagonal) return FAIL_NO_HOST_MEMORY();
    solver.pivots = solver.diagonal + solver.group->widest;
    kintsu_status status = solve_layers(&solver, index);
    device_settle(&run->device);
    scope_close(&run->device, &solver.scope);
    free(solver.diagonal);
    return status;
}
