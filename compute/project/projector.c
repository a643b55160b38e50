/* The public calls of projection.h. */
#include "cpu.h"
#include "elements.h"
#include "gpu.h"
#include "tables.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

_Static_assert(offsetof(kintsu_projector_config, output_matrix) == 112, "fields are only appended");
_Static_assert(offsetof(kintsu_batch, scale) == 96, "fields are only appended");

struct kintsu_projector {
    kintsu_projector_config config; /* Settled, and pointing into `tables`. */
    void *tables;
    uint64_t fingerprint;
    struct gpu_tables gpu;
};

static kintsu_status build(kintsu_projector *projector, const kintsu_projector_config *given) {
    kintsu_projector_config *config = &projector->config;
    CHECK(read_sized(config, sizeof *config, given, "kintsu_projector_config"));
    CHECK(shape_settle(config));
    if (config->device < KINTSU_DEVICE_CPU)
        return FAIL(KINTSU_ERR_ARGUMENT, "there is no device %d", config->device);
    CHECK(tables_make(config, &projector->tables));
    projector->fingerprint = tables_fingerprint(config);
    if (config->device == KINTSU_DEVICE_CPU) return KINTSU_OK;
    CHECK(gpu_tables_make(config, &projector->gpu));
    config->device = projector->gpu.traits.device;
    return KINTSU_OK;
}

kintsu_status kintsu_projector_create(const kintsu_projector_config *config,
                                      kintsu_projector **projector) {
    if (!projector) return FAIL(KINTSU_ERR_ARGUMENT, "the place for the projector is NULL");
    *projector = calloc(1, sizeof **projector);
    if (!*projector) return FAIL_NO_HOST_MEMORY();
    kintsu_status status = build(*projector, config);
    if (status != KINTSU_OK) {
        kintsu_projector_destroy(*projector);
        *projector = NULL;
    }
    return status;
}

void kintsu_projector_destroy(kintsu_projector *projector) {
    if (!projector) return;
    gpu_tables_free(&projector->gpu);
    free(projector->tables);
    free(projector);
}

kintsu_status kintsu_projector_describe(const kintsu_projector *projector,
                                        kintsu_projector_config *config) {
    if (!projector) return FAIL(KINTSU_ERR_ARGUMENT, "the projector is NULL");
    return write_sized(config, &projector->config, sizeof *config, "kintsu_projector_config");
}

uint64_t kintsu_projector_fingerprint(const kintsu_projector *projector) {
    return projector ? projector->fingerprint : 0;
}

static kintsu_status check_array(const void *data, uint32_t dtype, bool empty, const char *name) {
    if (dtype > KINTSU_FLOAT16)
        return FAIL(KINTSU_ERR_ARGUMENT, "%s must be float32, bfloat16 or float16", name);
    if (!data && !empty) return FAIL(KINTSU_ERR_ARGUMENT, "%s is NULL", name);
    if ((uintptr_t)data % dtype_bytes(dtype) != 0)
        return FAIL(KINTSU_ERR_ARGUMENT, "%s is not aligned for %s", name, dtype_name(dtype));
    return KINTSU_OK;
}

static kintsu_status settle_operand(kintsu_operand *operand, const kintsu_batch *batch,
                                    uint64_t length, const char *name) {
    CHECK(check_array(operand->data, batch->dtype, !batch->samples || !batch->tokens, name));
    if (!operand->token_stride) operand->token_stride = length;
    if (!operand->sample_stride) operand->sample_stride = batch->tokens * operand->token_stride;
    if (product_fits(batch->tokens, operand->token_stride, MAX_ELEMENTS) &&
        product_fits(batch->samples, operand->sample_stride, MAX_ELEMENTS))
        return KINTSU_OK;
    return FAIL(KINTSU_ERR_ARGUMENT, "the sizes and strides of %s span more than any memory", name);
}

static kintsu_status settle_batch(const kintsu_projector_config *config, kintsu_batch *batch) {
    if (batch->flags & ~(uint32_t)KINTSU_BATCH_ADD)
        return FAIL(KINTSU_ERR_ARGUMENT, "flags is %#x, which has unknown bits", batch->flags);
    if (shape_is_factored(config))
        CHECK(settle_operand(&batch->output_gradients, batch, config->outputs, "output_gradients"));
    else if (batch->tokens > 1 || batch->output_gradients.data)
        return FAIL(KINTSU_ERR_ARGUMENT,
                    "only LoGra and FactGraSS take tokens and output_gradients");
    else
        batch->tokens = 1;
    CHECK(settle_operand(&batch->inputs, batch, config->inputs, "inputs"));

    CHECK(check_array(batch->out, batch->out_dtype, !batch->samples, "out"));
    if (!batch->out_stride) batch->out_stride = config->width;
    if (batch->out_stride < config->width)
        return FAIL(KINTSU_ERR_ARGUMENT, "out_stride is %" PRIu64 ", less than the width, %" PRIu64,
                    batch->out_stride, config->width);
    uint64_t kept = config->kept_inputs + config->kept_outputs;
    if (!product_fits(batch->samples, batch->out_stride, MAX_ELEMENTS) ||
        !product_fits(batch->samples, config->kept_inputs * config->kept_outputs, MAX_ELEMENTS) ||
        !product_fits(batch->samples, batch->tokens + 1, MAX_ELEMENTS / (kept + 1)))
        return FAIL(KINTSU_ERR_ARGUMENT, "the batch needs more than any memory");
    if (!isfinite((float)batch->scale))
        return FAIL(KINTSU_ERR_ARGUMENT, "scale is not finite in float32");
    batch->scale = (batch->scale != 0 ? batch->scale : 1) * shape_scale(config);
    return KINTSU_OK;
}

kintsu_status kintsu_project(const kintsu_projector *projector, const kintsu_batch *batch,
                             kintsu_stream stream) {
    if (!projector) return FAIL(KINTSU_ERR_ARGUMENT, "the projector is NULL");
    const kintsu_projector_config *config = &projector->config;
    kintsu_batch own;
    CHECK(read_sized(&own, sizeof own, batch, "kintsu_batch"));
    CHECK(settle_batch(config, &own));
    if (!own.samples) return KINTSU_OK;
    if (config->device == KINTSU_DEVICE_CPU) return project_on_cpu(config, &own);
    return project_on_gpu(config, &projector->gpu, &own, stream);
}
