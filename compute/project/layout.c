#include "layout.h"

#include "schedule.h"

#include <stdlib.h>
#include <string.h>

/* Longer columns are better shared among a warp's lanes, and would leave most lists empty. */
#define MAX_PLANES 4

static kintsu_status take(struct layout *layout, uint64_t bytes) {
    layout->bytes = bytes;
    layout->memory = calloc(bytes, 1);
    return layout->memory ? KINTSU_OK : FAIL_NO_HOST_MEMORY();
}

struct placed {
    uint64_t index, place;
};

/* In rising order, a warp's reads share as many cache lines as they can. */
static void sort_mask(const int64_t *mask, uint64_t length, struct placed *order, void *sorted) {
    for (uint64_t i = 0; i < length; i++)
        order[i] = (struct placed){(uint64_t)mask[i], i};
    qsort(order, length, sizeof *order, compare_first_u64);
    for (uint64_t i = 0; i < length; i++)
        ((uint64_t *)sorted)[i] = order[i].index;
}

/* Appends SJLT's value number `value`, which the kernel finds at `position`, to its columns. */
static void append(const kintsu_projector_config *config, const struct layout *layout,
                   uint64_t value, uint64_t position) {
    uint64_t *ends = (uint64_t *)layout->memory + 1;
    uint64_t *entries = (uint64_t *)(layout->memory + layout->entries);
    for (uint64_t entry = value * config->copies; entry < (value + 1) * config->copies; entry++)
        entries[ends[config->buckets[entry]]++] = 2 * position + (config->signs[entry] < 0);
}

static kintsu_status append_product(const kintsu_projector_config *config,
                                    const struct layout *layout) {
    uint64_t inputs = config->kept_inputs;
    uint64_t outputs = config->kept_outputs;
    struct placed *order = malloc((inputs + outputs) * sizeof *order);
    if (!order) return FAIL_NO_HOST_MEMORY();
    sort_mask(config->input_mask, inputs, order, layout->memory + layout->input_mask);
    sort_mask(config->output_mask, outputs, order + inputs, layout->memory + layout->output_mask);
    for (uint64_t i = 0; i < outputs; i++)
        for (uint64_t j = 0; j < inputs; j++)
            append(config, layout, order[inputs + i].place * inputs + order[j].place,
                   i * inputs + j);
    free(order);
    return KINTSU_OK;
}

static kintsu_status make_lists(const kintsu_projector_config *config, struct layout *layout) {
    struct table_lengths lengths = shape_table_lengths(config);
    bool factored = shape_is_factored(config);
    layout->entry_count = config->buckets ? lengths.buckets : config->width;
    layout->entries = (config->width + 1) * sizeof(uint64_t);
    layout->output_mask = layout->entries + layout->entry_count * sizeof(uint64_t);
    layout->input_mask = layout->output_mask + lengths.output_mask * sizeof(uint64_t);
    CHECK(
        take(layout, layout->input_mask + (factored ? lengths.input_mask * sizeof(uint64_t) : 0)));
    uint64_t *starts = (uint64_t *)layout->memory;
    if (!config->buckets) {
        for (uint64_t i = 0; i < config->width; i++) {
            starts[i + 1] = i + 1;
            starts[config->width + 1 + i] = 2 * (uint64_t)config->input_mask[i];
        }
        return KINTSU_OK;
    }

    /* starts[i + 1] begins at column i's start, and appending moves it on to that column's end. */
    for (uint64_t entry = 0; entry < lengths.buckets; entry++)
        starts[config->buckets[entry] + 1]++;
    for (uint64_t i = 0, start = 0; i < config->width; i++) {
        uint64_t count = starts[i + 1];
        starts[i + 1] = start;
        start += count;
    }
    if (factored) return append_product(config, layout);
    for (uint64_t i = 0; i < lengths.buckets / config->copies; i++)
        append(config, layout, i, config->input_mask ? (uint64_t)config->input_mask[i] : i);
    return KINTSU_OK;
}

static void fill_planes(const kintsu_projector_config *config, const struct layout *from,
                        const struct placed *order, struct layout *layout) {
    const uint64_t *starts = (const uint64_t *)from->memory;
    const uint64_t *entries = (const uint64_t *)(from->memory + from->entries);
    for (uint64_t rank = 0; rank < config->width; rank++) {
        uint64_t column = order[rank].place;
        ((uint32_t *)(layout->memory + layout->columns))[rank] = (uint32_t)column;
        for (uint64_t i = 0; i < order[rank].index; i++) {
            uint64_t entry = entries[starts[column] + i];
            uint64_t place =
                LIST_PLACE(entry / 2 / config->kept_inputs, entry / 2 % config->kept_inputs);
            uint64_t list = i / LIST_CODES * config->width + rank;
            ((uint16_t *)layout->memory)[list * LIST_CODES + i % LIST_CODES] =
                (uint16_t)(place << LIST_PLACE_SHIFT | (entry & 1 ? LIST_NEGATIVE : 0) | LIST_USED);
        }
    }
    memcpy(layout->memory + layout->output_mask, from->memory + from->output_mask,
           from->bytes - from->output_mask);
}

/* Turns the entries into planes, unless a column is too long. In order of their length, the lists
 * of a warp end together. */
static kintsu_status make_planes(const kintsu_projector_config *config, struct layout *layout) {
    const uint64_t *starts = (const uint64_t *)layout->memory;
    struct placed *order = malloc(config->width * sizeof *order);
    if (!order) return FAIL_NO_HOST_MEMORY();
    for (uint64_t i = 0; i < config->width; i++)
        order[i] = (struct placed){starts[i + 1] - starts[i], i};
    qsort(order, config->width, sizeof *order, compare_first_u64);
    uint64_t planes = divide_up(order[config->width - 1].index, LIST_CODES);
    kintsu_status status = KINTSU_OK;
    if (planes <= MAX_PLANES) {
        struct layout entries = *layout;
        *layout = (struct layout){.planes = (uint32_t)planes,
                                  .output_mask = planes * config->width * PACK_BYTES};
        layout->input_mask = layout->output_mask + config->kept_outputs * sizeof(uint64_t);
        layout->columns = layout->input_mask + config->kept_inputs * sizeof(uint64_t);
        status = take(layout, layout->columns + config->width * sizeof(uint32_t));
        if (status == KINTSU_OK) fill_planes(config, &entries, order, layout);
        free(entries.memory);
    }
    free(order);
    return status;
}

static uint64_t matrix_bytes(uint64_t rows, uint64_t kept) {
    return MATRIX_PITCH(rows) * kept * sizeof(float);
}

static void transpose(const float *matrix, uint64_t rows, uint64_t kept, void *to) {
    for (uint64_t i = 0; i < kept; i++)
        for (uint64_t row = 0; row < rows; row++)
            ((float *)to)[i * MATRIX_PITCH(rows) + row] = matrix[row * kept + i];
}

static kintsu_status make_matrices(const kintsu_projector_config *config, struct layout *layout) {
    uint64_t inputs = config->inputs + config->bias;
    layout->input_matrix = matrix_bytes(config->outputs, config->kept_outputs);
    CHECK(take(layout, layout->input_matrix + matrix_bytes(inputs, config->kept_inputs)));
    transpose(config->output_matrix, config->outputs, config->kept_outputs, layout->memory);
    transpose(config->input_matrix, inputs, config->kept_inputs,
              layout->memory + layout->input_matrix);
    return KINTSU_OK;
}

kintsu_status layout_make(const kintsu_projector_config *config, uint32_t shared_bytes,
                          struct layout *layout) {
    *layout = (struct layout){0};
    if (config->kind == KINTSU_LOGRA) return make_matrices(config, layout);
    if (config->kind == KINTSU_SJLT) CHECK(schedule_make(config, shared_bytes, layout));
    if (layout->schedule.tiles) return KINTSU_OK;
    CHECK(make_lists(config, layout));
    bool one_tile = config->kind == KINTSU_FACTGRASS &&
                    max_u64(config->kept_outputs, config->kept_inputs) <= PRODUCT_TILE &&
                    config->width <= PRODUCT_TILE * PRODUCT_TILE;
    return one_tile ? make_planes(config, layout) : KINTSU_OK;
}
