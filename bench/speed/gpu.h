/* What the benchmarks do on the GPU, apart from allocating. They use device 0. */
#ifndef KINTSU_SPEED_GPU_H
#define KINTSU_SPEED_GPU_H

#include "contender.h"
#include "measure.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CUDA_OR_DIE(call) gpu_expect(call, #call)
void gpu_expect(cudaError_t error, const char *call);

void gpu_enter_thread(void);
kintsu_stream gpu_create_stream(void);
kintsu_stream gpu_stream_for(const struct contender *contender);

/* Loads the kernels now, so that a benchmark neither times that nor needs memory for it. */
void gpu_load_kernels(void);

void gpu_fill(void *block, size_t bytes, uint32_t seed, kintsu_stream stream);

/* Spins for `delay_ns`, and only then compares the block with what gpu_fill wrote, so that a block
 * that was reused too early shows. */
void gpu_consume(const void *block, size_t bytes, uint32_t seed, uint64_t delay_ns,
                 kintsu_stream stream);

/* Waits for the device, and ends the process if gpu_consume has met a wrong word. */
void gpu_expect_intact(void);

#ifdef __cplusplus
}
#endif

#endif
