/* Every projection against its reference, in the cases "cpu" and "gpu", or "emulated". */
#include "place.h"
#include "reference.h"
#include "support/harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MUST(call) ck_assert_msg((call) == KINTSU_OK, "%s", kintsu_compute_last_error())
#define DTYPES 3
#define FAR ((UINT64_C(1) << 31) + 3)
#define UNTOUCHED 0xff /* A NaN in each type. */

#ifdef EMULATED
#define IS_EMULATED true
#else
#define IS_EMULATED false
#endif

static int device;

struct trial {
    kintsu_projector_config config;
    uint64_t samples, tokens;
    uint64_t gap;      /* Elements before the first row and after each, which misalign them. */
    uint64_t far;      /* Elements more from one sample to the next, in the result too. */
    bool given_tables; /* Unsorted masks, matrices that are not signs, and crowded buckets. */
};

#define FLAT(which, length, columns, ...)                                                          \
    { .kind = (which), .inputs = (length), .width = (columns), __VA_ARGS__ }
#define LAYER(which, in, out, columns, ...) FLAT(which, in, columns, .outputs = (out), __VA_ARGS__)

static const struct trial trials[] = {
    {FLAT(KINTSU_SJLT, 1, 1, ), .samples = 1},
    {FLAT(KINTSU_SJLT, 40001, 4096, ), .samples = 7, .gap = 1},
    {FLAT(KINTSU_SJLT, 6144, 4096, ), .samples = 4},
    {FLAT(KINTSU_SJLT, 30011, 37, .copies = 3), .samples = 2, .gap = 3},
    {FLAT(KINTSU_SJLT, 300007, 1000, ), .samples = 1},
    {FLAT(KINTSU_SJLT, 20011, 8191, .copies = 2), .samples = 3},
    {FLAT(KINTSU_SJLT, 20011, 16384, ), .samples = 3, .gap = 1},
    {FLAT(KINTSU_SJLT, 30011, 16385, .copies = 2), .samples = 5, .gap = 1},
    {FLAT(KINTSU_SJLT, 1001, 16385, ), .samples = 35},
    {FLAT(KINTSU_SJLT, 30011, 65535, ), .samples = 2, .gap = 3},
    {FLAT(KINTSU_SJLT, 9001, 150001, .copies = 3), .samples = 1},
    {FLAT(KINTSU_SJLT, 1001, 262145, ), .samples = 9},
    {FLAT(KINTSU_SJLT, 31, 50, .copies = 1024), .samples = 35},
    {FLAT(KINTSU_SJLT, 999, 2000, .copies = 60), .samples = 1},
    {FLAT(KINTSU_SJLT, 515, 63, ), .samples = 70},
    {FLAT(KINTSU_SJLT, 700, 4096, ), .samples = 3, .given_tables = true},
    {FLAT(KINTSU_SJLT, 500, 64, ), .samples = 3, .given_tables = true},
    {FLAT(KINTSU_SJLT, 20, 2048, ), .samples = 3, .given_tables = true},
    {FLAT(KINTSU_MASK, 9, 9, ), .samples = 1},
    {FLAT(KINTSU_MASK, 10007, 1001, ), .samples = 6, .gap = 1, .given_tables = true},
    {FLAT(KINTSU_GRASS, 10007, 257, ), .samples = 5, .gap = 5},
    {FLAT(KINTSU_GRASS, 9001, 7, .kept_inputs = 3001, .copies = 2), .samples = 9,
     .given_tables = true},
    {LAYER(KINTSU_FACTGRASS, 1, 1, 1, .bias = 1), .samples = 1, .tokens = 1},
    {LAYER(KINTSU_FACTGRASS, 300, 200, 4096, ), .samples = 3, .tokens = 67},
    {LAYER(KINTSU_FACTGRASS, 40, 77, 255, .bias = 1, .kept_inputs = 41, .copies = 2), .samples = 5,
     .tokens = 13, .gap = 1},
    {LAYER(KINTSU_FACTGRASS, 90, 3, 33, .bias = 1), .samples = 2, .tokens = 1543},
    {LAYER(KINTSU_FACTGRASS, 99, 51, 300, .bias = 1), .samples = 2, .tokens = 9, .gap = 3,
     .given_tables = true},
    {LAYER(KINTSU_FACTGRASS, 150, 140, 999, .bias = 1, .kept_inputs = 151, .kept_outputs = 131),
     .samples = 2, .tokens = 19},
    {LAYER(KINTSU_FACTGRASS, 40, 40, 5, .kept_inputs = 33, .kept_outputs = 9), .samples = 1,
     .tokens = 40},
    {LAYER(KINTSU_FACTGRASS, 70, 70, 4500, ), .samples = 1, .tokens = 5},
    {LAYER(KINTSU_FACTGRASS, 20, 20, 16, ), .samples = 2, .tokens = 0},
    {LAYER(KINTSU_LOGRA, 1, 1, 1, .bias = 1), .samples = 1, .tokens = 1},
    {LAYER(KINTSU_LOGRA, 576, 328, 4096, .bias = 1), .samples = 3, .tokens = 21},
    {LAYER(KINTSU_LOGRA, 301, 77, 67 * 5, .kept_inputs = 67), .samples = 4, .tokens = 7, .gap = 1},
    {LAYER(KINTSU_LOGRA, 31, 40, 9, .bias = 1), .samples = 2, .tokens = 801, .given_tables = true},
    {LAYER(KINTSU_LOGRA, 1099, 24, 3 * 130, .kept_inputs = 3), .samples = 1, .tokens = 6},
    {LAYER(KINTSU_LOGRA, 20, 20, 16, ), .samples = 2, .tokens = 0},
};

/* In bfloat16 alone, in which each of their arrays spans 8 GiB. */
static const struct trial far_trials[] = {
    {FLAT(KINTSU_SJLT, 20011, 100, ), .samples = 3, .far = FAR},
    {FLAT(KINTSU_SJLT, 1001, 16385, ), .samples = 3, .far = FAR},
    {FLAT(KINTSU_SJLT, 1001, 262145, ), .samples = 3, .far = FAR},
    {FLAT(KINTSU_MASK, 2 * FAR, 300, ), .samples = 1},
    {FLAT(KINTSU_GRASS, FAR, 50, ), .samples = 2},
    {LAYER(KINTSU_FACTGRASS, 50, 60, 100, .bias = 1), .samples = 3, .tokens = 11, .far = FAR},
    {LAYER(KINTSU_LOGRA, 50, 60, 100, .bias = 1), .samples = 3, .tokens = 11, .far = FAR},
};

static size_t bytes_of(kintsu_dtype dtype) {
    return dtype == KINTSU_FLOAT32 ? 4 : 2;
}

static uint64_t mask_length(const kintsu_projector_config *config) {
    return config->kind == KINTSU_MASK ? config->width : config->kept_inputs;
}

static void *must_allocate(size_t count, size_t size) {
    void *block = calloc(count + 1, size);
    if (!block) abort();
    return block;
}

static kintsu_projector *create(kintsu_projector_config *config) {
    kintsu_projector *projector;
    MUST(kintsu_projector_create(config, &projector));
    MUST(kintsu_projector_describe(projector, config));
    return projector;
}

static int64_t *reversed(const int64_t *mask, uint64_t length) {
    int64_t *other = mask ? must_allocate(length, sizeof *other) : NULL;
    for (uint64_t i = 0; mask && i < length; i++)
        other[i] = mask[length - 1 - i];
    return other;
}

/* Leaves the description in `config`. */
static kintsu_projector *make_projector(const struct trial *trial,
                                        kintsu_projector_config *config) {
    *config = trial->config;
    config->struct_size = sizeof *config;
    config->device = device;
    config->seed = 11;
    kintsu_projector *seeded = create(config);
    if (!trial->given_tables) return seeded;

    uint64_t values = (config->inputs + 1 + config->outputs) * config->width;
    int64_t *inputs = reversed(config->input_mask, mask_length(config));
    int64_t *outputs = reversed(config->output_mask, config->kept_outputs);
    int32_t *one_bucket = must_allocate(config->inputs, sizeof *one_bucket);
    float *matrix = must_allocate(config->input_matrix ? values : 0, sizeof *matrix);
    for (uint64_t i = 0; config->input_matrix && i < values; i++)
        matrix[i] = (float)reference_operand(KINTSU_BFLOAT16, INPUTS, 99, 0, i);
    config->input_mask = inputs;
    config->output_mask = outputs;
    if (config->kind == KINTSU_SJLT) config->buckets = one_bucket;
    if (config->input_matrix) config->output_matrix = (config->input_matrix = matrix) + 1;
    kintsu_projector *projector = create(config);
    ck_assert(kintsu_projector_fingerprint(projector) != kintsu_projector_fingerprint(seeded));
    kintsu_projector_destroy(seeded);
    free(inputs);
    free(outputs);
    free(one_bucket);
    free(matrix);
    return projector;
}

struct array {
    char *block;
    size_t bytes;
    kintsu_operand operand;
};

/* Gaps hold NaNs. Of a huge gradient, only what the mask keeps is written. */
static struct array make_operand(const struct trial *trial, const kintsu_projector_config *config,
                                 kintsu_dtype dtype, enum side side) {
    size_t size = bytes_of(dtype);
    uint64_t length = side == INPUTS ? config->inputs : config->outputs;
    uint64_t tokens = config->outputs ? trial->tokens : 1;
    if (!length || !tokens) return (struct array){0};
    uint64_t pitch = length + trial->gap;
    uint64_t stride = tokens * pitch + trial->far;
    struct array array = {.bytes = ((trial->samples - 1) * stride + tokens * pitch) * size};
    array.block = place_take(device, array.bytes);
    array.operand = (kintsu_operand){array.block + trial->gap * size,
                                     trial->gap || trial->far ? stride : 0, trial->gap ? pitch : 0};
    bool sparse = length >= FAR;
    char *host = must_allocate(sparse ? 1 : tokens * pitch, size);
    for (uint64_t sample = 0; sample < trial->samples; sample++) {
        char *start = array.block + sample * stride * size;
        for (uint64_t i = 0; sparse && i < mask_length(config); i++) {
            uint64_t at = (uint64_t)config->input_mask[i];
            reference_encode(dtype, reference_operand(dtype, side, sample, 0, at), host);
            place_copy(device, start + at * size, host, size);
        }
        if (sparse) continue;
        memset(host, UNTOUCHED, tokens * pitch * size);
        for (uint64_t token = 0; token < tokens; token++)
            for (uint64_t i = 0; i < length; i++)
                reference_encode(dtype, reference_operand(dtype, side, sample, token, i),
                                 host + (token * pitch + trial->gap + i) * size);
        place_copy(device, start, host, tokens * pitch * size);
    }
    free(host);
    return array;
}

/* A trial that is set up. Each row of the result has MARGIN other columns on either side. */
#define MARGIN 3
struct bench {
    const struct trial *trial;
    kintsu_projector_config config;
    kintsu_projector *projector;
    struct array inputs, gradients, out;
    kintsu_batch batch;
    size_t row_bytes;
    char *rows; /* The latest result, on the host. */
};

static void copy_rows(struct bench *bench, bool back) {
    for (uint64_t sample = 0; sample < bench->trial->samples; sample++) {
        char *here = bench->rows + sample * bench->row_bytes;
        char *there =
            bench->out.block + sample * bench->batch.out_stride * bytes_of(bench->batch.out_dtype);
        place_copy(device, back ? here : there, back ? there : here, bench->row_bytes);
    }
}

static void set_up(struct bench *bench, const struct trial *trial, kintsu_dtype dtype,
                   kintsu_dtype out_dtype) {
    bench->trial = trial;
    bench->projector = make_projector(trial, &bench->config);
    bench->inputs = make_operand(trial, &bench->config, dtype, INPUTS);
    bench->gradients = make_operand(trial, &bench->config, dtype, OUTPUT_GRADIENTS);
    size_t size = bytes_of(out_dtype);
    uint64_t columns = bench->config.width + 2 * MARGIN;
    bench->row_bytes = columns * size;
    bench->rows = must_allocate(trial->samples, bench->row_bytes);
    bench->out.bytes = (trial->samples * (columns + trial->far) - trial->far) * size;
    bench->out.block = place_take(device, bench->out.bytes);
    bench->batch = (kintsu_batch){.struct_size = sizeof bench->batch,
                                  .dtype = dtype,
                                  .out_dtype = out_dtype,
                                  .samples = trial->samples,
                                  .tokens = trial->tokens,
                                  .inputs = bench->inputs.operand,
                                  .output_gradients = bench->gradients.operand,
                                  .out = bench->out.block + MARGIN * size,
                                  .out_stride = columns + trial->far};
}

static void tear_down(struct bench *bench) {
    const struct array arrays[] = {bench->inputs, bench->gradients, bench->out};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        if (arrays[i].block) place_give(device, arrays[i].block, arrays[i].bytes);
    free(bench->rows);
    kintsu_projector_destroy(bench->projector);
}

static void run(struct bench *bench) {
    if (!(bench->batch.flags & KINTSU_BATCH_ADD)) {
        memset(bench->rows, UNTOUCHED, bench->trial->samples * bench->row_bytes);
        copy_rows(bench, false);
    }
    MUST(kintsu_project(bench->projector, &bench->batch, place_stream(device)));
    copy_rows(bench, true);
}

/* No column may be off by more than `tolerance` times the row's largest. */
static void expect_reference(const struct bench *bench, double scale, double tolerance) {
    uint64_t width = bench->config.width;
    size_t size = bytes_of(bench->batch.out_dtype);
    double *wanted = must_allocate(width, sizeof *wanted);
    for (uint64_t sample = 0; sample < bench->trial->samples; sample++) {
        reference_project(&bench->config, bench->batch.dtype, sample, bench->trial->tokens, wanted);
        const char *row = bench->rows + sample * bench->row_bytes;
        double largest = 0;
        for (uint64_t i = 0; i < width; i++)
            largest = fmax(largest, fabs(wanted[i] * scale));
        for (uint64_t i = 0; i < width; i++) {
            double found = reference_decode(bench->batch.out_dtype, row + (MARGIN + i) * size);
            if (!(fabs(found - wanted[i] * scale) <= tolerance * largest))
                ck_abort_msg("[%lu][%lu] is %.9g, not %.9g", sample, i, found, wanted[i] * scale);
        }
        for (size_t i = 0; i < MARGIN * size; i++)
            if ((uint8_t)(row[i] & row[bench->row_bytes - 1 - i]) != UNTOUCHED)
                ck_abort_msg("a column beside row %lu was written", sample);
    }
    free(wanted);
}

START_TEST(matches_the_reference_and_repeats_its_bits) {
    struct bench bench;
    set_up(&bench, &trials[_i / DTYPES], (kintsu_dtype)(_i % DTYPES), KINTSU_FLOAT32);
    run(&bench);
    expect_reference(&bench, 1, 1e-5);
    size_t bytes = bench.trial->samples * bench.row_bytes;
    char *before = memcpy(must_allocate(bytes, 1), bench.rows, bytes);
    run(&bench);
    ck_assert(memcmp(before, bench.rows, bytes) == 0);
    free(before);
    tear_down(&bench);
}
END_TEST

START_TEST(scales_adds_and_rounds_into_each_type) {
    static const double tolerances[] = {1e-5, 0x1p-7, 0x1p-10};
    kintsu_dtype out_dtype = (kintsu_dtype)(_i % DTYPES);
    struct bench bench;
    set_up(&bench, &trials[_i], KINTSU_BFLOAT16, out_dtype);
    bench.batch.scale = -0.75;
    run(&bench);
    bench.batch.scale = 3;
    bench.batch.flags = KINTSU_BATCH_ADD;
    run(&bench);
    expect_reference(&bench, 2.25, tolerances[out_dtype]);
    tear_down(&bench);
}
END_TEST

START_TEST(reaches_beyond_32_bit_offsets) {
    struct bench bench;
    set_up(&bench, &far_trials[_i], KINTSU_BFLOAT16, KINTSU_BFLOAT16);
    run(&bench);
    expect_reference(&bench, 1, 0x1p-8);
    tear_down(&bench);
}
END_TEST

START_TEST(scratch_is_reused_and_tables_outlive_a_generation) {
    kintsu_generation generation;
    struct bench bench;
    const struct trial trial = {LAYER(KINTSU_FACTGRASS, 300, 200, 256, ), .samples = 4,
                                .tokens = 50};
    ck_assert_int_eq(kintsu_generation_begin(&generation), KINTSU_OK);
    set_up(&bench, &trial, KINTSU_FLOAT16, KINTSU_FLOAT32);
    run(&bench);
    ck_assert_int_eq(kintsu_generation_free(generation), KINTSU_OK);
    kintsu_stats before = {.struct_size = sizeof before};
    kintsu_stats after = before;
    ck_assert_int_eq(kintsu_get_stats(device, &before), KINTSU_OK);
    for (int i = 0; i < 50; i++)
        MUST(kintsu_project(bench.projector, &bench.batch, place_stream(device)));
    run(&bench);
    expect_reference(&bench, 1, 1e-5);
    tear_down(&bench);
    ck_assert_int_eq(kintsu_get_stats(device, &after), KINTSU_OK);
    ck_assert_uint_eq(after.now.reserved, before.now.reserved);
    ck_assert_uint_eq(after.waits, before.waits);
    ck_assert_uint_eq(after.live_blocks, 0);
}
END_TEST

static void use_cpu(void) {
    device = KINTSU_DEVICE_CPU;
}

static void use_gpu(void) {
    device = 0;
}

static TCase *add_case(Suite *suite, const char *name, void (*choose_device)(void)) {
    TCase *tests = tcase_create(name);
    tcase_add_checked_fixture(tests, choose_device, NULL);
    tcase_add_loop_test(tests, matches_the_reference_and_repeats_its_bits, 0,
                        COUNT_OF(trials) * DTYPES);
    tcase_add_loop_test(tests, scales_adds_and_rounds_into_each_type, 0, COUNT_OF(trials));
    tcase_add_loop_test(tests, reaches_beyond_32_bit_offsets, 0, COUNT_OF(far_trials));
    suite_add_tcase(suite, tests);
    return tests;
}

Suite *test_suite(void) {
    Suite *suite = suite_create("projection");
    if (IS_EMULATED) {
        add_case(suite, "emulated", use_gpu);
        return suite;
    }
    add_case(suite, "cpu", use_cpu);
    if (place_has_gpu())
        tcase_add_test(add_case(suite, "gpu", use_gpu),
                       scratch_is_reused_and_tables_outlive_a_generation);
    else
        harness_skip("the projectors on a GPU", "no GPU, or built without the CUDA toolkit");
    return suite;
}
