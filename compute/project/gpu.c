#include "gpu.h"

#include "elements.h"
#include "module.h"

#include <stdlib.h>

/* Clearing a block's sums and adding them to the others' take about as long as this many tiles. */
#define SEGMENT_COST_TILES 3

/* What a block costs beside its share: of a product's tokens, and of the length of LoGra's factors.
 */
#define PART_COST_PACKS 2
#define SLICE_COST_STEPS 4

/* Four packs are what memory gives at a time. Long gradients get fewer, to bound the scratch. */
#define MAX_BUNDLE_PACKS 4
#define BUNDLE_THREADS 8 /* For one column. */
#define BUNDLE_BYTES (UINT64_C(1) << 29)

static kintsu_status from_cuda(const char *trouble) {
    return trouble ? FAIL(KINTSU_ERR_DRIVER, "cannot project on the GPU: %s", trouble) : KINTSU_OK;
}

static kintsu_status allocate(char **memory, uint64_t bytes, int device, uint32_t flags,
                              kintsu_stream stream) {
    kintsu_request request = {.struct_size = sizeof request,
                              .flags = flags | KINTSU_REQUEST_DEVICE | KINTSU_REQUEST_MANAGED,
                              .size = bytes,
                              .stream = stream,
                              .device = device};
    void *block;
    kintsu_status status = from_kintsu(kintsu_allocate(&block, &request));
    *memory = block;
    return status;
}

static kintsu_status upload(const kintsu_projector_config *config, struct gpu_tables *tables) {
    CHECK(from_cuda(tables->kernels->prepare(&tables->traits)));
    struct layout host;
    kintsu_status status = layout_make(config, tables->traits.shared_bytes, &host);
    tables->layout = host;
    tables->layout.memory = NULL;
    if (status == KINTSU_OK)
        status = allocate(&tables->layout.memory, host.bytes, tables->traits.device, 0, NULL);
    if (status == KINTSU_OK)
        status = from_cuda(tables->kernels->upload(tables->layout.memory, host.memory, host.bytes));
    free(host.memory);
    return status;
}

kintsu_status gpu_tables_make(const kintsu_projector_config *config, struct gpu_tables *tables) {
    kintsu_stats named = {.struct_size = sizeof named}; /* For the number of the device. */
    const void *symbol;
    struct visit visit;
    CHECK(from_kintsu(kintsu_get_stats(config->device, &named)));
    CHECK(module_symbol(MODULE_CUDA, PROJECT_KERNELS_SYMBOL, &symbol));
    tables->kernels = symbol;
    CHECK(from_cuda(tables->kernels->enter(named.device, &visit)));
    kintsu_status status = upload(config, tables);
    tables->kernels->leave(&visit);
    return status;
}

void gpu_tables_free(const struct gpu_tables *tables) {
    if (tables->layout.memory) (void)kintsu_free(tables->layout.memory);
}

/* One call of kintsu_project. */
struct call {
    const kintsu_projector_config *config;
    const struct gpu_tables *tables;
    const struct project_kernels *kernels;
    const kintsu_batch *batch;
    kintsu_stream stream;
    struct sink out;
    char *scratch;
};

static kintsu_status take_scratch(struct call *call, uint64_t bytes) {
    return allocate(&call->scratch, bytes, call->tables->traits.device, KINTSU_REQUEST_ASYNC,
                    call->stream);
}

static struct launch in_turn(const struct call *call) {
    return (struct launch){call->stream, call->batch->dtype, false};
}

static struct launch early(const struct call *call, kintsu_dtype dtype) {
    return (struct launch){call->stream, dtype, call->tables->traits.starts_early};
}

static kintsu_status total(const struct call *call, const float *from, uint64_t parts) {
    const struct layout *layout = &call->tables->layout;
    struct total_job job = {from, parts, call->batch->samples, call->config->width,
                            .to = call->out};
    if (layout->planes) job.columns = (const uint32_t *)(layout->memory + layout->columns);
    return from_cuda(call->kernels->total(&job, early(call, KINTSU_FLOAT32)));
}

/* How many of its steps each group gives to a block, which costs `overhead` steps more. Blocks run
 * in waves, so a count just above a whole wave wastes most of another. */
static uint64_t steps_per_block(uint64_t steps, uint64_t overhead, uint64_t groups, uint64_t wave) {
    uint64_t best = steps;
    uint64_t lowest = divide_up(groups, wave) * (steps + overhead);
    for (uint64_t waves = 1; waves <= 4; waves++) {
        uint64_t shares = waves * wave / groups;
        if (!shares) continue;
        uint64_t each = max_u64(divide_up(steps, shares), overhead);
        uint64_t cost = waves * (each + overhead);
        if (cost >= lowest) continue;
        lowest = cost;
        best = each;
    }
    return best;
}

static kintsu_status scatter(struct call *call) {
    const kintsu_projector_config *config = call->config;
    const struct layout *layout = &call->tables->layout;
    const struct schedule *schedule = &layout->schedule;
    const struct device_traits *traits = &call->tables->traits;
    uint64_t samples = call->batch->samples;
    uint64_t size = dtype_bytes(call->batch->dtype);
    uint32_t rows = SCATTER_MAX_ROWS;
    uint32_t stages = SCATTER_MAX_STAGES;
    while (rows / 2 >= samples ||
           scatter_shared_bytes(schedule, rows, 2, size) > traits->shared_bytes)
        rows /= 2;
    while (scatter_shared_bytes(schedule, rows, stages, size) > traits->shared_bytes)
        stages--;
    uint64_t tiles =
        steps_per_block(schedule->tiles, SEGMENT_COST_TILES,
                        divide_up(samples, rows) * schedule->parts, traits->multiprocessors);
    struct scatter_job job = {.from = call->batch->inputs,
                              .schedule = *schedule,
                              .starts = (const uint64_t *)layout->memory,
                              .codes = layout->memory + layout->codes,
                              .samples = samples,
                              .length = config->inputs,
                              .segments = (uint32_t)divide_up(schedule->tiles, tiles),
                              .segment_tiles = (uint32_t)tiles,
                              .width = (uint32_t)config->width,
                              .rows = rows,
                              .stages = stages,
                              .to = call->out};
    if (job.segments == 1) return from_cuda(call->kernels->scatter(&job, in_turn(call)));
    CHECK(take_scratch(call, job.segments * samples * config->width * sizeof(float)));
    job.to = (struct sink){call->scratch, config->width, KINTSU_FLOAT32, 1, false};
    CHECK(from_cuda(call->kernels->scatter(&job, in_turn(call))));
    return total(call, (const float *)call->scratch, job.segments);
}

/* The caller gives the job its source and its sink. */
static kintsu_status gather(const struct call *call, struct gather_job job, struct launch launch) {
    const struct layout *layout = &call->tables->layout;
    job.width = call->config->width;
    job.starts = (const uint64_t *)layout->memory;
    job.entries = (const uint64_t *)(layout->memory + layout->entries);
    job.lanes = 1;
    /* Twice the mean, so that most columns are done in one go. A bundle has more sums to share. */
    uint32_t most_lanes = job.packs ? BUNDLE_THREADS / job.packs : 32;
    while (call->config->buckets && job.lanes < most_lanes &&
           job.lanes * job.width < 2 * layout->entry_count)
        job.lanes *= 2;
    return from_cuda(call->kernels->gather(&job, launch));
}

static kintsu_status gather_rows(const struct call *call) {
    const kintsu_batch *batch = call->batch;
    struct gather_job job = {batch->inputs.data, batch->samples, batch->inputs.sample_stride,
                             .parts = 1, .to = call->out};
    return gather(call, job, in_turn(call));
}

/* A wide SJLT reads every value, out of order. With samples side by side, a read serves many. */
static kintsu_status gather_bundles(struct call *call) {
    const kintsu_batch *batch = call->batch;
    uint64_t size = dtype_bytes(batch->dtype);
    struct bundle_job job = {batch->inputs, .length = call->config->inputs,
                             .packs = MAX_BUNDLE_PACKS};
    while (job.packs > 1 && (job.packs / 2 * PACK_BYTES >= batch->samples * size ||
                             job.packs * PACK_BYTES * job.length > BUNDLE_BYTES))
        job.packs /= 2;
    CHECK(take_scratch(call, job.packs * PACK_BYTES * job.length));
    job.to = call->scratch;
    struct gather_job sums = {call->scratch, .packs = job.packs, .to = call->out};
    for (uint64_t done = 0; done < batch->samples; done += job.samples) {
        sums.samples = job.samples = min_u64(batch->samples - done, job.packs * PACK_BYTES / size);
        job.from.data = (const char *)batch->inputs.data + done * job.from.sample_stride * size;
        sums.to.data =
            (char *)batch->out + done * batch->out_stride * dtype_bytes(batch->out_dtype);
        CHECK(from_cuda(call->kernels->bundle(&job, in_turn(call))));
        CHECK(gather(call, sums, in_turn(call)));
    }
    return KINTSU_OK;
}

/* Packs of `dtype`, and as many parts as it takes to occupy the device. */
static struct layer_job plan_layer(const struct call *call, kintsu_dtype dtype) {
    const kintsu_projector_config *config = call->config;
    const kintsu_batch *batch = call->batch;
    uint64_t packs = divide_up(batch->tokens, PACK_BYTES / dtype_bytes(dtype));
    uint64_t tiles = divide_up(config->kept_outputs, PRODUCT_TILE) *
                     divide_up(config->kept_inputs, PRODUCT_TILE);
    uint64_t each = min_u64(steps_per_block(packs, PART_COST_PACKS, batch->samples * tiles,
                                            call->tables->traits.multiprocessors),
                            PRODUCT_MAX_PACKS);
    return (struct layer_job){
        .outputs = {batch->output_gradients, config->outputs, .kept = config->kept_outputs},
        .inputs = {batch->inputs, config->inputs, config->kept_inputs, .bias = config->bias},
        .samples = batch->samples,
        .tokens = batch->tokens,
        .packs = packs,
        .parts = packs ? divide_up(packs, each) : 1,
        .part_packs = (uint32_t)each};
}

static kintsu_status factgrass(struct call *call) {
    const struct layout *layout = &call->tables->layout;
    struct layer_job job = plan_layer(call, call->batch->dtype);
    job.outputs.mask = (const uint64_t *)(layout->memory + layout->output_mask);
    job.inputs.mask = (const uint64_t *)(layout->memory + layout->input_mask);
    job.lists = layout->planes ? layout->memory : NULL;
    job.planes = layout->planes;
    job.width = (uint32_t)call->config->width;
    uint64_t values = job.lists ? job.width : job.outputs.kept * job.inputs.kept;
    CHECK(take_scratch(call, job.parts * job.samples * values * sizeof(float)));
    job.to = (float *)call->scratch;
    CHECK(from_cuda(call->kernels->product(&job, early(call, call->batch->dtype))));
    if (job.lists) return total(call, job.to, job.parts);
    struct gather_job sums = {job.to,    job.samples,          values,
                              job.parts, job.samples * values, .to = call->out};
    return gather(call, sums, early(call, KINTSU_FLOAT32));
}

/* The factors' slices are about equally long, and their blocks nearly fill one wave. */
static void plan_slices(const struct call *call, struct layer_job *job) {
    const struct device_traits *traits = &call->tables->traits;
    uint64_t size = dtype_bytes(call->batch->dtype);
    uint64_t down =
        divide_up(job->samples * job->packs * PACK_BYTES / sizeof(float), MATRIX_TOKENS);
    struct factor *sides[] = {&job->outputs, &job->inputs};
    job->outputs.slices = job->inputs.slices = 1;
    uint64_t blocks = down * (divide_up(job->outputs.kept, MATRIX_COLUMNS) +
                              divide_up(job->inputs.kept, MATRIX_COLUMNS));
    for (;;) {
        struct factor *longer = sides[job->inputs.length / job->inputs.slices >
                                      job->outputs.length / job->outputs.slices];
        blocks += down * divide_up(longer->kept, MATRIX_COLUMNS);
        if (blocks > MATRIX_BLOCKS_PER_MULTIPROCESSOR * traits->multiprocessors ||
            longer->length * size / (longer->slices + 1) < SLICE_COST_STEPS * MATRIX_STEP_BYTES)
            return;
        longer->slices++;
    }
}

/* The matrices are kept in float32 alone. Rounding them costs little beside using them. */
static kintsu_status logra(struct call *call) {
    const struct layout *layout = &call->tables->layout;
    kintsu_dtype dtype = call->batch->dtype;
    bool wide = dtype == KINTSU_FLOAT32;
    struct layer_job job = plan_layer(call, KINTSU_FLOAT32);
    if (job.packs) plan_slices(call, &job);
    uint64_t column_bytes = job.samples * job.packs * PACK_BYTES;
    uint64_t outputs = wide ? 0 : layout->bytes / 2;
    uint64_t inputs = outputs + job.outputs.slices * job.outputs.kept * column_bytes;
    uint64_t products = inputs + job.inputs.slices * job.inputs.kept * column_bytes;
    CHECK(take_scratch(call,
                       products + job.parts * job.samples * call->config->width * sizeof(float)));
    job.outputs.matrix = wide ? layout->memory : call->scratch;
    job.inputs.matrix =
        wide ? layout->memory + layout->input_matrix : call->scratch + layout->input_matrix / 2;
    job.outputs.sliced = call->scratch + outputs;
    job.inputs.sliced = call->scratch + inputs;
    job.to = (float *)(call->scratch + products);
    if (job.packs && !wide)
        CHECK(from_cuda(call->kernels->narrow(call->scratch, (const float *)layout->memory,
                                              layout->bytes / sizeof(float), early(call, dtype))));
    if (job.packs) CHECK(from_cuda(call->kernels->multiply_factors(&job, early(call, dtype))));
    CHECK(from_cuda(call->kernels->product(&job, early(call, KINTSU_FLOAT32))));
    return total(call, job.to, job.parts);
}

static kintsu_status project(struct call *call) {
    if (call->config->kind == KINTSU_LOGRA) return logra(call);
    if (call->config->kind == KINTSU_FACTGRASS) return factgrass(call);
    if (call->tables->layout.schedule.tiles) return scatter(call);
    if (call->config->kind == KINTSU_SJLT && call->batch->samples > 1) return gather_bundles(call);
    return gather_rows(call);
}

kintsu_status project_on_gpu(const kintsu_projector_config *config, const struct gpu_tables *tables,
                             const kintsu_batch *batch, kintsu_stream stream) {
    struct call call = {.config = config,
                        .tables = tables,
                        .kernels = tables->kernels,
                        .batch = batch,
                        .stream = stream,
                        .out = {batch->out, batch->out_stride, batch->out_dtype,
                                (float)batch->scale, batch->flags & KINTSU_BATCH_ADD}};
    struct visit visit;
    CHECK(from_cuda(call.kernels->enter(tables->traits.device, &visit)));
    kintsu_status status = project(&call);
    kintsu_status freed = call.scratch ? kintsu_free_async(call.scratch, stream) : KINTSU_OK;
    call.kernels->leave(&visit);
    return status == KINTSU_OK ? from_kintsu(freed) : status;
}
