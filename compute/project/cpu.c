#include "cpu.h"

#include "elements.h"

#include <stdlib.h>
#include <string.h>

/* One side of a layer: its inputs, or its output gradients. */
struct side {
    kintsu_operand operand;
    uint64_t length; /* Position `length` itself is the bias's one. */
    uint64_t rows, kept;
    const int64_t *mask;
    const float *matrix; /* [rows][kept] */
    float *values;       /* [kept], for the token in hand. */
};

static float value_at(const void *data, kintsu_dtype dtype, uint64_t index) {
    if (dtype == KINTSU_FLOAT32) return ((const float *)data)[index];
    return (float)element_get(data, dtype, index);
}

static void add_scaled(float *restrict sums, const float *restrict values, float factor,
                       uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        sums[i] += factor * values[i];
}

static void spread(const kintsu_projector_config *config, uint64_t index, float value, float *row) {
    for (uint64_t entry = index * config->copies; entry < (index + 1) * config->copies; entry++)
        row[config->buckets[entry]] += (float)config->signs[entry] * value;
}

static void project_vector(const kintsu_projector_config *config, const kintsu_batch *batch,
                           uint64_t sample, float *row) {
    const int64_t *mask = config->input_mask;
    uint64_t count = mask ? shape_table_lengths(config).input_mask : config->inputs;
    uint64_t start = sample * batch->inputs.sample_stride;
    for (uint64_t i = 0; i < count; i++) {
        float value =
            value_at(batch->inputs.data, batch->dtype, start + (mask ? (uint64_t)mask[i] : i));
        if (config->buckets)
            spread(config, i, value, row);
        else
            row[i] = value;
    }
}

static void compress(const struct side *side, kintsu_dtype dtype, uint64_t sample, uint64_t token) {
    uint64_t start = sample * side->operand.sample_stride + token * side->operand.token_stride;
    memset(side->values, 0, side->kept * sizeof *side->values);
    for (uint64_t i = 0; i < (side->mask ? side->kept : side->rows); i++) {
        uint64_t at = side->mask ? (uint64_t)side->mask[i] : i;
        float value = at == side->length ? 1 : value_at(side->operand.data, dtype, start + at);
        if (side->mask)
            side->values[i] = value;
        else
            add_scaled(side->values, side->matrix + i * side->kept, value, side->kept);
    }
}

/* `product` has room for the values of SJLT, if that follows. */
static void project_layer(const kintsu_projector_config *config, const kintsu_batch *batch,
                          const struct side *in, const struct side *out, uint64_t sample,
                          float *product, float *row) {
    uint64_t values = out->kept * in->kept;
    if (!config->buckets) product = row;
    memset(product, 0, values * sizeof *product);
    for (uint64_t token = 0; token < batch->tokens; token++) {
        compress(in, batch->dtype, sample, token);
        compress(out, batch->dtype, sample, token);
        for (uint64_t i = 0; i < out->kept; i++)
            add_scaled(product + i * in->kept, in->values, out->values[i], in->kept);
    }
    for (uint64_t i = 0; config->buckets && i < values; i++)
        spread(config, i, product[i], row);
}

/* As on a GPU, whose tensor cores multiply like with like. */
static const float *round_matrix(const float *matrix, uint64_t length, kintsu_dtype dtype,
                                 float *rounded) {
    for (uint64_t i = 0; i < length; i++) {
        uint16_t narrow;
        element_set(&narrow, dtype, 0, matrix[i]);
        rounded[i] = (float)element_get(&narrow, dtype, 0);
    }
    return rounded;
}

static void deliver(const kintsu_batch *batch, uint64_t sample, const float *row, uint64_t width) {
    for (uint64_t i = 0; i < width; i++) {
        uint64_t at = sample * batch->out_stride + i;
        float value = row[i] * (float)batch->scale;
        if (batch->flags & KINTSU_BATCH_ADD) value += value_at(batch->out, batch->out_dtype, at);
        element_set(batch->out, batch->out_dtype, at, value);
    }
}

kintsu_status project_on_cpu(const kintsu_projector_config *config, const kintsu_batch *batch) {
    struct table_lengths lengths = shape_table_lengths(config);
    bool factored = shape_is_factored(config);
    bool rounds = config->kind == KINTSU_LOGRA && batch->dtype != KINTSU_FLOAT32;
    uint64_t kept = factored ? config->kept_inputs + config->kept_outputs : 0;
    uint64_t more = rounds ? lengths.input_matrix + lengths.output_matrix
                           : config->kept_inputs * config->kept_outputs;
    float *row = malloc((config->width + kept + more) * sizeof *row);
    if (!row) return FAIL_NO_HOST_MEMORY();
    float *rest = row + config->width + kept;

    struct side in = {.operand = batch->inputs,
                      .length = config->inputs,
                      .rows = config->inputs + config->bias,
                      .kept = config->kept_inputs,
                      .mask = config->input_mask,
                      .matrix = config->input_matrix,
                      .values = row + config->width};
    struct side out = {.operand = batch->output_gradients,
                       .length = config->outputs,
                       .rows = config->outputs,
                       .kept = config->kept_outputs,
                       .mask = config->output_mask,
                       .matrix = config->output_matrix,
                       .values = rest - config->kept_outputs};
    if (rounds) {
        in.matrix = round_matrix(in.matrix, lengths.input_matrix, batch->dtype, rest);
        out.matrix = round_matrix(out.matrix, lengths.output_matrix, batch->dtype,
                                  rest + lengths.input_matrix);
    }
    for (uint64_t sample = 0; sample < batch->samples; sample++) {
        memset(row, 0, config->width * sizeof *row);
        if (factored)
            project_layer(config, batch, &in, &out, sample, rest, row);
        else
            project_vector(config, batch, sample, row);
        deliver(batch, sample, row, config->width);
    }
    free(row);
    return KINTSU_OK;
}
