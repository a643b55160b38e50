#include "gpu.h"

#include "elements.h"
#include "module.h"

#include <stdlib.h>

/* Clearing a block's sums and adding them to the others' take about as long as this many steps. */
#define SEGMENT_COST_STEPS 16
#define SCATTER_BLOCKS_PER_MULTIPROCESSOR 2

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

static kintsu_status upload(struct gpu_tables *tables, const struct layout *host) {
    kintsu_range block = {.struct_size = sizeof block};
    CHECK(from_kintsu(kintsu_lookup(tables->layout.memory, &block)));
    const void *symbol;
    CHECK(module_symbol(MODULE_CUDA, PROJECT_KERNELS_SYMBOL, &symbol));
    const struct project_kernels *kernels = tables->kernels = symbol;
    struct visit visit;
    CHECK(from_cuda(kernels->enter(block.device, &visit)));
    const char *trouble = kernels->prepare(&tables->traits);
    if (!trouble) trouble = kernels->upload(tables->layout.memory, host->memory, host->bytes);
    kernels->leave(&visit);
    return from_cuda(trouble);
}

kintsu_status gpu_tables_make(const kintsu_projector_config *config, struct gpu_tables *tables) {
    struct layout host;
    kintsu_status status = layout_make(config, &host);
    tables->layout = host;
    tables->layout.memory = NULL;
    if (status == KINTSU_OK)
        status = allocate(&tables->layout.memory, host.bytes, config->device, 0, NULL);
    if (status == KINTSU_OK) status = upload(tables, &host);
    free(host.memory);
    if (status != KINTSU_OK) {
        gpu_tables_free(tables);
        tables->layout.memory = NULL;
    }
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

static struct launch first(const struct call *call) {
    return (struct launch){call->stream, call->batch->dtype, false};
}

static struct launch later(const struct call *call, kintsu_dtype dtype) {
    return (struct launch){call->stream, dtype, call->tables->traits.starts_early};
}

static kintsu_status total(const struct call *call, const float *from, uint64_t parts) {
    struct total_job job = {from, parts, call->batch->samples, call->config->width, call->out};
    return from_cuda(call->kernels->total(&job, later(call, KINTSU_FLOAT32)));
}

/* Blocks run in waves, so a count just above a whole wave wastes most of another. */
static uint64_t steps_per_segment(uint64_t steps, uint64_t groups, uint64_t wave) {
    uint64_t best = steps;
    uint64_t lowest = divide_up(groups, wave) * (steps + SEGMENT_COST_STEPS);
    for (uint64_t waves = 1; waves <= 4; waves++) {
        uint64_t segments = waves * wave / groups;
        if (!segments) continue;
        uint64_t each = divide_up(steps, segments);
        if (each < SEGMENT_COST_STEPS) each = SEGMENT_COST_STEPS;
        uint64_t cost = waves * (each + SEGMENT_COST_STEPS);
        if (cost >= lowest) continue;
        lowest = cost;
        best = each;
    }
    return least(best, SCATTER_MAX_STEPS);
}

static kintsu_status scatter(struct call *call) {
    const kintsu_projector_config *config = call->config;
    uint64_t samples = call->batch->samples;
    uint32_t rows = SCATTER_MAX_ROWS;
    while (rows > 1 && (rows * config->width > SCATTER_FLOATS || rows / 2 >= samples))
        rows /= 2;
    uint64_t length =
        SCATTER_STEP *
        steps_per_segment(divide_up(config->inputs, SCATTER_STEP), divide_up(samples, rows),
                          SCATTER_BLOCKS_PER_MULTIPROCESSOR * call->tables->traits.multiprocessors);
    struct scatter_job job = {.from = call->batch->inputs,
                              .codes = (const uint32_t *)call->tables->layout.memory,
                              .samples = samples,
                              .length = config->inputs,
                              .segment_length = length,
                              .segments = (uint32_t)divide_up(config->inputs, length),
                              .copies = (uint32_t)config->copies,
                              .width = (uint32_t)config->width,
                              .replicas = call->tables->layout.replicas,
                              .rows = rows,
                              .to = call->out};
    if (job.segments == 1) return from_cuda(call->kernels->scatter(&job, first(call)));
    CHECK(take_scratch(call, job.segments * samples * config->width * sizeof(float)));
    job.to = (struct sink){call->scratch, config->width, KINTSU_FLOAT32, 1, false};
    CHECK(from_cuda(call->kernels->scatter(&job, first(call))));
    return total(call, (const float *)call->scratch, job.segments);
}

static kintsu_status gather(const struct call *call, const void *from, uint64_t sample_stride,
                            uint64_t parts, struct launch launch) {
    const struct layout *layout = &call->tables->layout;
    struct gather_job job = {.from = from,
                             .samples = call->batch->samples,
                             .sample_stride = sample_stride,
                             .parts = parts,
                             .part_stride = call->batch->samples * sample_stride,
                             .width = call->config->width,
                             .starts = (const uint64_t *)layout->memory,
                             .entries = (const uint64_t *)(layout->memory + layout->entries),
                             .lanes = 1,
                             .to = call->out};
    /* Twice the mean, so that most columns are done in one go. */
    while (call->config->buckets && job.lanes < 32 &&
           job.lanes * job.width < 2 * layout->entry_count)
        job.lanes *= 2;
    return from_cuda(call->kernels->gather(&job, launch));
}

static kintsu_status mask_factors(const struct call *call, struct factor_job *job) {
    const struct layout *layout = &call->tables->layout;
    job->outputs.mask = (const uint64_t *)(layout->memory + layout->output_mask);
    job->inputs.mask = (const uint64_t *)(layout->memory + layout->input_mask);
    return from_cuda(call->kernels->mask_factors(job, first(call)));
}

/* The matrices are kept in float32 alone. Rounding them costs little beside using them. */
static kintsu_status multiply_factors(const struct call *call, struct factor_job *job,
                                      char *narrowed) {
    const struct layout *layout = &call->tables->layout;
    bool wide = call->batch->dtype == KINTSU_FLOAT32;
    if (!wide)
        CHECK(from_cuda(call->kernels->narrow(narrowed, (const float *)layout->memory,
                                              layout->bytes / sizeof(float), first(call))));
    job->outputs.matrix = wide ? layout->memory : narrowed;
    job->inputs.matrix =
        wide ? layout->memory + layout->input_matrix : narrowed + layout->input_matrix / 2;
    return from_cuda(call->kernels->multiply_factors(job, first(call)));
}

/* Tokens are shared out only as far as it takes to occupy the device. */
static uint64_t product_parts(const struct call *call, uint64_t packs) {
    uint64_t blocks = call->batch->samples * divide_up(call->config->kept_outputs, PRODUCT_TILE) *
                      divide_up(call->config->kept_inputs, PRODUCT_TILE);
    uint64_t parts =
        least(call->tables->traits.multiprocessors / blocks, packs / (PRODUCT_WARPS * CHUNK_PACKS));
    return parts ? parts : 1;
}

static kintsu_status project_layer(struct call *call) {
    const kintsu_projector_config *config = call->config;
    const kintsu_batch *batch = call->batch;
    bool dense = config->kind == KINTSU_LOGRA;
    kintsu_dtype packed = dense ? KINTSU_FLOAT32 : batch->dtype;
    uint64_t packs = divide_up(batch->tokens, PACK_BYTES / dtype_bytes(packed));
    uint64_t parts = product_parts(call, packs);
    uint64_t values = config->kept_outputs * config->kept_inputs;
    uint64_t pack_bytes =
        batch->samples * packs * (config->kept_outputs + config->kept_inputs) * PACK_BYTES;
    uint64_t matrix_bytes = dense && batch->dtype != packed ? call->tables->layout.bytes / 2 : 0;
    CHECK(take_scratch(call, pack_bytes + matrix_bytes +
                                 parts * batch->samples * values * sizeof(float)));
    float *products = (float *)(call->scratch + pack_bytes + matrix_bytes);

    struct factor_job factors = {.outputs = {.from = batch->output_gradients,
                                             .length = config->outputs,
                                             .kept = config->kept_outputs},
                                 .inputs = {.from = batch->inputs,
                                            .length = config->inputs,
                                            .kept = config->kept_inputs,
                                            .bias = config->bias},
                                 .samples = batch->samples,
                                 .tokens = batch->tokens,
                                 .packs = packs,
                                 .to = call->scratch};
    if (packs)
        CHECK(dense ? multiply_factors(call, &factors, call->scratch + pack_bytes)
                    : mask_factors(call, &factors));
    struct product_job product = {.from = call->scratch,
                                  .samples = batch->samples,
                                  .packs = packs,
                                  .parts = parts,
                                  .outputs = config->kept_outputs,
                                  .inputs = config->kept_inputs,
                                  .to = products};
    CHECK(from_cuda(call->kernels->product(&product, packs ? later(call, packed) : first(call))));
    if (dense) return total(call, products, parts);
    return gather(call, products, values, parts, later(call, KINTSU_FLOAT32));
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
    kintsu_status status;
    if (shape_is_factored(config))
        status = project_layer(&call);
    else if (tables->layout.replicas)
        status = scatter(&call);
    else
        status = gather(&call, batch->inputs.data, batch->inputs.sample_stride, 1, first(&call));
    kintsu_status freed = call.scratch ? kintsu_free_async(call.scratch, stream) : KINTSU_OK;
    call.kernels->leave(&visit);
    return status == KINTSU_OK ? from_kintsu(freed) : status;
}
