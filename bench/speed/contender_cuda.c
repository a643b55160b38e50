#include "contender.h"
#include "gpu.h"

static const char *last_error(void) {
    return cudaGetErrorString(cudaGetLastError());
}

static void *allocate_sync(size_t size, kintsu_stream stream) {
    (void)stream;
    void *ptr;
    return cudaMalloc(&ptr, size) == cudaSuccess ? ptr : NULL;
}

static bool release_sync(void *ptr, kintsu_stream stream) {
    (void)stream;
    return cudaFree(ptr) == cudaSuccess;
}

const struct contender contender_cuda_sync = {
    .allocate = allocate_sync, .release = release_sync, .last_error = last_error};

static cudaMemPool_t default_pool(void) {
    cudaMemPool_t pool;
    CUDA_OR_DIE(cudaDeviceGetDefaultMemPool(&pool, 0));
    return pool;
}

static void *allocate_async(size_t size, kintsu_stream stream) {
    void *ptr;
    return cudaMallocAsync(&ptr, size, stream) == cudaSuccess ? ptr : NULL;
}

static bool release_async(void *ptr, kintsu_stream stream) {
    return cudaFreeAsync(ptr, stream) == cudaSuccess;
}

/* By default the pool gives its free memory back at every synchronisation. */
static kintsu_stream keep_free_memory(kintsu_stream stream) {
    uint64_t threshold = UINT64_MAX;
    CUDA_OR_DIE(
        cudaMemPoolSetAttribute(default_pool(), cudaMemPoolAttrReleaseThreshold, &threshold));
    return stream;
}

static bool reserve(const kintsu_stream *streams, unsigned count, struct headroom each) {
    void *ptr = allocate_async(count * (each.small_bytes + each.large_bytes), streams[0]);
    return ptr && release_async(ptr, streams[0]) && cudaDeviceSynchronize() == cudaSuccess;
}

static bool empty(void) {
    uint64_t zero = 0;
    return cudaDeviceSynchronize() == cudaSuccess &&
           cudaMemPoolTrimTo(default_pool(), 0) == cudaSuccess &&
           cudaMemPoolSetAttribute(default_pool(), cudaMemPoolAttrReservedMemHigh, &zero) ==
               cudaSuccess;
}

static uint64_t peak_reserved_bytes(void) {
    uint64_t bytes;
    CUDA_OR_DIE(cudaMemPoolGetAttribute(default_pool(), cudaMemPoolAttrReservedMemHigh, &bytes));
    return bytes;
}

const struct contender contender_cuda_async = {
    .allocate = allocate_async,
    .release = release_async,
    .last_error = last_error,
    .adopt = keep_free_memory,
    .reserve = reserve,
    .empty = empty,
    .peak_reserved_bytes = peak_reserved_bytes,
    .frees_on_any_stream = true,
};
