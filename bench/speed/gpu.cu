#include "gpu.h"

namespace {

// Few enough to leave room for the other stream's kernel.
constexpr unsigned BLOCKS = 128, THREADS = 1024;

__device__ unsigned long long wrong_words;

__device__ uint32_t word_at(size_t index, uint32_t seed) {
    return static_cast<uint32_t>(index) * 2654435761U + seed;
}

__global__ void fill(uint32_t *words, size_t count, uint32_t seed) {
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS)
        words[i] = word_at(i, seed);
}

__device__ uint64_t device_ns() {
    uint64_t ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns)::"memory");
    return ns;
}

__global__ void consume(const uint32_t *words, size_t count, uint32_t seed, uint64_t delay_ns) {
    for (uint64_t start_ns = device_ns(); device_ns() - start_ns < delay_ns;)
        __nanosleep(1000);
    unsigned long long wrong = 0;
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS)
        wrong += words[i] != word_at(i, seed);
    if (wrong) atomicAdd(&wrong_words, wrong);
}

} // namespace

void gpu_expect(cudaError_t error, const char *call) {
    if (error != cudaSuccess) die("%s: %s", call, cudaGetErrorString(error));
}

void gpu_enter_thread() {
    CUDA_OR_DIE(cudaSetDevice(0));
}

kintsu_stream gpu_create_stream() {
    cudaStream_t stream;
    CUDA_OR_DIE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

kintsu_stream gpu_stream_for(const contender *contender) {
    return contender->adopt ? contender->adopt(gpu_create_stream()) : gpu_create_stream();
}

void gpu_load_kernels() {
    gpu_fill(nullptr, 0, 0, nullptr);
    gpu_consume(nullptr, 0, 0, 0, nullptr);
    gpu_expect_intact();
}

void gpu_fill(void *block, size_t bytes, uint32_t seed, kintsu_stream stream) {
    fill<<<BLOCKS, THREADS, 0, stream>>>(static_cast<uint32_t *>(block), bytes / 4, seed);
    CUDA_OR_DIE(cudaGetLastError());
}

void gpu_consume(const void *block, size_t bytes, uint32_t seed, uint64_t delay_ns,
                 kintsu_stream stream) {
    consume<<<BLOCKS, THREADS, 0, stream>>>(static_cast<const uint32_t *>(block), bytes / 4, seed,
                                            delay_ns);
    CUDA_OR_DIE(cudaGetLastError());
}

void gpu_expect_intact() {
    unsigned long long wrong;
    CUDA_OR_DIE(cudaDeviceSynchronize());
    CUDA_OR_DIE(cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
    if (wrong) die("%llu words were overwritten while they were in use", wrong);
}
