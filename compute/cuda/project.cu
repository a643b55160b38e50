// The projectors' table, and its entries that launch nothing.
#include "project.cuh"

#include <cuda.h>

namespace projection {
namespace {

// The runtime can neither tell that a thread has no context nor leave it with none, and going back
// to "device 0" would create one there.
struct Contexts {
    CUresult (*get)(CUcontext *) = nullptr;
    CUresult (*set)(CUcontext) = nullptr;
    cudaError_t error = find("cuCtxGetCurrent", &get);

    Contexts() {
        if (error == cudaSuccess) error = find("cuCtxSetCurrent", &set);
    }

    static cudaError_t find(const char *name, void *entry) {
        return cudaGetDriverEntryPointByVersion(name, static_cast<void **>(entry), 12000,
                                                cudaEnableDefault);
    }
};

const Contexts &contexts() {
    static const Contexts found;
    return found;
}

const char *enter(int device, visit *saved) {
    if (contexts().error != cudaSuccess) return trouble(contexts().error);
    CUcontext context = nullptr;
    int current = -1;
    bool there = contexts().get(&context) == CUDA_SUCCESS && context &&
                 cudaGetDevice(&current) == cudaSuccess && current == device;
    *saved = {context, !there};
    return there ? nullptr : trouble(cudaSetDevice(device));
}

void leave(const visit *saved) {
    if (saved->changed) contexts().set(static_cast<CUcontext>(saved->context));
}

__global__ void probe() {
}

const char *prepare(device_traits *traits) {
    int multiprocessors = 0, shared_bytes = 0;
    cudaFuncAttributes compiled = {};
    cudaError_t error = cudaGetDevice(&traits->device);
    if (error == cudaSuccess)
        error = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                       traits->device);
    if (error == cudaSuccess)
        error = cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                       traits->device);
    if (error == cudaSuccess) error = cudaFuncGetAttributes(&compiled, probe);
    traits->multiprocessors = uint32_t(multiprocessors);
    traits->shared_bytes = uint32_t(shared_bytes);
    // Code that was compiled for an older GPU does not wait, whatever it runs on.
    traits->starts_early = compiled.ptxVersion >= 90;
    return error == cudaSuccess ? prepare_kernels(*traits) : trouble(error);
}

// A copy from pageable memory may return before it has arrived.
const char *upload(void *to, const void *from, size_t bytes) {
    cudaError_t error =
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cudaStreamPerThread);
    return trouble(error == cudaSuccess ? cudaStreamSynchronize(cudaStreamPerThread) : error);
}

} // namespace
} // namespace projection

extern "C" KINTSU_API const project_kernels kintsu_project_kernels = {
    projection::enter,   projection::leave,
    projection::prepare, projection::upload,
    projection::scatter, projection::total,
    projection::bundle,  projection::gather,
    projection::narrow,  projection::multiply_factors,
    projection::product};
