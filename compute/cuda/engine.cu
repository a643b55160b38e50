// The engine's backend on a GPU. It allocates no device memory, though cuBLAS and cuSOLVER keep
// some of their own with each handle.
#include "engine_kernels.cuh"

#include <cublas_v2.h>
#include <cuda.h>
#include <cusolverDn.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <new>

namespace {

constexpr uint64_t MAX_BLOCKS = 1 << 16;
constexpr uint64_t MAX_BATCH = 65535;

// cuSOLVER reports through the first bytes of its workspace.
constexpr uint64_t INFO_BYTES = 512;

struct Gpu {
    int device = -1;
    kintsu_precision precision{};
    CUcontext callers_context{};
    decltype(&cuCtxSetCurrent) set_context{};
    cudaStream_t work{}, memory{}, uploads{}, copies{};
    cudaEvent_t marks[BACKEND_MARKS]{}, copy_events[BACKEND_MAX_COPY_EVENTS]{}, joined{};
    cublasHandle_t blas{};
    cusolverDnHandle_t solver{};
    void *staging{};
};

const char *say(const char *call, const char *what) {
    thread_local char text[256];
    (void)snprintf(text, sizeof text, "%s: %s", call, what);
    return text;
}

const char *failure(const char *call, cudaError_t error) {
    return error == cudaSuccess ? nullptr : say(call, cudaGetErrorString(error));
}

const char *failure(const char *call, cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS ? nullptr : say(call, cublasGetStatusString(status));
}

const char *failure(const char *call, cusolverStatus_t status) {
    char number[32];
    (void)snprintf(number, sizeof number, "status %d", static_cast<int>(status));
    return status == CUSOLVER_STATUS_SUCCESS ? nullptr : say(call, number);
}

#define CALL(function, ...)                                                                        \
    do {                                                                                           \
        if (const char *why = failure(#function, function(__VA_ARGS__))) return why;               \
    } while (0)

// Any thread may call, and a callback may have changed its device.
#define ENTER(own)                                                                                 \
    Gpu &gpu = *static_cast<Gpu *>(own);                                                           \
    CALL(cudaSetDevice, gpu.device)

unsigned blocks_for(uint64_t count, uint64_t per_block) {
    return static_cast<unsigned>(
        std::clamp<uint64_t>((count + per_block - 1) / per_block, 1, MAX_BLOCKS));
}

// The runtime could restore the caller's device only by making a context there.
void remember_context(Gpu &gpu) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver) return;
    auto get_context =
        reinterpret_cast<decltype(&cuCtxGetCurrent)>(dlsym(driver, "cuCtxGetCurrent"));
    if (get_context && get_context(&gpu.callers_context) == CUDA_SUCCESS)
        gpu.set_context =
            reinterpret_cast<decltype(&cuCtxSetCurrent)>(dlsym(driver, "cuCtxSetCurrent"));
    (void)dlclose(driver);
}

const char *open_gpu(const backend_setup *setup, void **own, backend_facts *facts) {
    *own = new (std::nothrow) Gpu;
    if (!*own) return "out of host memory";
    Gpu &gpu = *static_cast<Gpu *>(*own);
    int count = 0;
    int device = setup->device;
    CALL(cudaGetDeviceCount, &count);
    if (device == KINTSU_CURRENT_DEVICE) CALL(cudaGetDevice, &device);
    if (setup->wraps && count) device %= count;
    remember_context(gpu);
    CALL(cudaSetDevice, device);
    gpu.device = device;
    gpu.precision = setup->precision;
    for (cudaStream_t *stream : {&gpu.work, &gpu.memory, &gpu.uploads, &gpu.copies})
        CALL(cudaStreamCreateWithFlags, stream, cudaStreamNonBlocking);
    for (uint32_t i = 0; i < setup->copy_events; i++)
        CALL(cudaEventCreateWithFlags, &gpu.copy_events[i], cudaEventDisableTiming);
    CALL(cudaEventCreateWithFlags, &gpu.joined, cudaEventDisableTiming);
    // The readers need the cores, so the thread that waits for the work sleeps.
    for (cudaEvent_t &mark : gpu.marks)
        CALL(cudaEventCreateWithFlags, &mark, cudaEventDisableTiming | cudaEventBlockingSync);
    CALL(cublasCreate, &gpu.blas);
    CALL(cublasSetStream, gpu.blas, gpu.work);
    CALL(cusolverDnCreate, &gpu.solver);
    CALL(cusolverDnSetStream, gpu.solver, gpu.work);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    CALL(cudaMemGetInfo, &free_bytes, &total_bytes);
    int slowness = 0;
    CALL(cudaDeviceGetAttribute, &slowness, cudaDevAttrSingleToDoublePrecisionPerfRatio, device);
    *facts = {device, free_bytes, slowness <= 2, gpu.memory};
    return nullptr;
}

void close_gpu(void *own) {
    auto *gpu = static_cast<Gpu *>(own);
    if (gpu && gpu->device >= 0 && cudaSetDevice(gpu->device) == cudaSuccess) {
        for (cudaStream_t stream : {gpu->work, gpu->uploads})
            if (stream) (void)cudaStreamSynchronize(stream);
        if (gpu->solver) (void)cusolverDnDestroy(gpu->solver);
        if (gpu->blas) (void)cublasDestroy(gpu->blas);
        if (gpu->staging) (void)cudaFreeHost(gpu->staging);
        for (cudaEvent_t mark : gpu->marks)
            if (mark) (void)cudaEventDestroy(mark);
        for (cudaEvent_t event : gpu->copy_events)
            if (event) (void)cudaEventDestroy(event);
        if (gpu->joined) (void)cudaEventDestroy(gpu->joined);
        for (cudaStream_t stream : {gpu->work, gpu->memory, gpu->uploads, gpu->copies})
            if (stream) (void)cudaStreamDestroy(stream);
    }
    if (gpu && gpu->set_context) (void)gpu->set_context(gpu->callers_context);
    (void)cudaGetLastError();
    delete gpu;
}

const char *set_workspace(void *own, void *workspace, size_t bytes) {
    ENTER(own);
    CALL(cublasSetWorkspace, gpu.blas, workspace, bytes);
    return nullptr;
}

const char *make_staging(void *own, size_t bytes, void **staging) {
    ENTER(own);
    CALL(cudaHostAlloc, &gpu.staging, bytes, cudaHostAllocDefault);
    *staging = gpu.staging;
    return nullptr;
}

const char *copy(void *own, uint32_t event, void *to, const void *from, size_t bytes,
                 bool to_device) {
    ENTER(own);
    CALL(cudaMemcpyAsync, to, from, bytes,
         to_device ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost, gpu.copies);
    CALL(cudaEventRecord, gpu.copy_events[event], gpu.copies);
    CALL(cudaEventSynchronize, gpu.copy_events[event]);
    return nullptr;
}

const char *upload(void *own, uint32_t event, void *to, const void *from, size_t bytes) {
    ENTER(own);
    CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyHostToDevice, gpu.uploads);
    CALL(cudaEventRecord, gpu.copy_events[event], gpu.uploads);
    return nullptr;
}

const char *await_upload(void *own, uint32_t event) {
    ENTER(own);
    CALL(cudaEventSynchronize, gpu.copy_events[event]);
    return nullptr;
}

const char *join_uploads(void *own) {
    ENTER(own);
    CALL(cudaEventRecord, gpu.joined, gpu.uploads);
    CALL(cudaStreamWaitEvent, gpu.work, gpu.joined, 0);
    return nullptr;
}

const char *mark(void *own, uint32_t index) {
    ENTER(own);
    CALL(cudaEventRecord, gpu.marks[index], gpu.work);
    return nullptr;
}

const char *wait_for_mark(void *own, uint32_t index) {
    ENTER(own);
    CALL(cudaEventSynchronize, gpu.marks[index]);
    return nullptr;
}

const char *fill(void *own, void *to, int byte, size_t bytes) {
    ENTER(own);
    CALL(cudaMemsetAsync, to, byte, bytes, gpu.work);
    return nullptr;
}

const char *convert(void *own, const conversion *given) {
    ENTER(own);
    conversion what = *given;
    // Rows that follow each other are one long row.
    if ((!what.from.data || what.from.pitch == what.width) &&
        (!what.to.data || what.to.pitch == what.width)) {
        what.width *= what.rows;
        what.rows = 1;
    }
    unsigned blocks = blocks_for(what.rows * ((what.width + engine::TILE - 1) / engine::TILE), 1);
    if (what.from.dtype == KINTSU_FLOAT64 || what.to.dtype == KINTSU_FLOAT64)
        engine::convert<double><<<blocks, engine::THREADS, 0, gpu.work>>>(what);
    else
        engine::convert<float><<<blocks, engine::THREADS, 0, gpu.work>>>(what);
    return failure("convert", cudaGetLastError());
}

cudaDataType type_of(const matrix &of) {
    if (of.dtype == KINTSU_BFLOAT16) return CUDA_R_16BF;
    return of.dtype == KINTSU_FLOAT64 ? CUDA_R_64F : CUDA_R_32F;
}

// To cuBLAS each matrix is its transpose, so a and b change places.
const char *multiply(void *own, const product *what) {
    ENTER(own);
    static constexpr float floats[] = {0, 1};
    static constexpr double doubles[] = {0, 1};
    bool of_rows = what->form == product::PRODUCT_OF_ROWS;
    bool in_doubles = what->c.dtype == KINTSU_FLOAT64;
    auto number = [&](int value) -> const void * {
        return in_doubles ? static_cast<const void *>(&doubles[value]) : &floats[value];
    };
    cublasComputeType_t arithmetic = in_doubles ? CUBLAS_COMPUTE_64F
                                     : gpu.precision == KINTSU_PRECISION_TF32
                                         ? CUBLAS_COMPUTE_32F_FAST_TF32
                                         : CUBLAS_COMPUTE_32F;
    for (uint64_t done = 0; done < what->count; done += MAX_BATCH)
        CALL(cublasGemmStridedBatchedEx, gpu.blas, of_rows ? CUBLAS_OP_T : CUBLAS_OP_N,
             of_rows ? CUBLAS_OP_N : CUBLAS_OP_T, static_cast<int>(what->width),
             static_cast<int>(what->rows), static_cast<int>(what->depth), number(1),
             matrix_at(what->b, done * what->b_stride).data, type_of(what->b),
             static_cast<int>(what->b.pitch), static_cast<long long>(what->b_stride),
             matrix_at(what->a, done * what->a_stride).data, type_of(what->a),
             static_cast<int>(what->a.pitch), static_cast<long long>(what->a_stride),
             number(of_rows ? 0 : 1), matrix_at(what->c, done * what->c_stride).data,
             type_of(what->c), static_cast<int>(what->c.pitch),
             static_cast<long long>(what->c_stride),
             static_cast<int>(std::min(MAX_BATCH, what->count - done)), arithmetic,
             CUBLAS_GEMM_DEFAULT);
    return nullptr;
}

const char *fold(void *own, float *total, float *recent, uint64_t count) {
    ENTER(own);
    engine::fold<<<blocks_for(count, engine::TILE), engine::THREADS, 0, gpu.work>>>(total, recent,
                                                                                    count);
    return failure("fold", cudaGetLastError());
}

const char *sum_slices(void *own, const float *slices, uint64_t slice_count, uint64_t count,
                       float *to) {
    ENTER(own);
    engine::sum_slices<<<blocks_for(count, engine::THREADS), engine::THREADS, 0, gpu.work>>>(
        slices, slice_count, count, to);
    return failure("sum_slices", cudaGetLastError());
}

const char *dot_rows(void *own, matrix a, matrix b, uint64_t rows, uint64_t width, float *to,
                     uint64_t to_pitch) {
    ENTER(own);
    engine::dot_rows<<<blocks_for(rows, 1), engine::DOT_THREADS, 0, gpu.work>>>(a, b, rows, width,
                                                                                to, to_pitch);
    return failure("dot_rows", cudaGetLastError());
}

const char *factor_bytes(void *own, uint64_t width, uint64_t *workspace_bytes) {
    ENTER(own);
    int size = static_cast<int>(width);
    int elements = 0;
    CALL(cusolverDnDpotrf_bufferSize, gpu.solver, CUBLAS_FILL_MODE_LOWER, size, nullptr, size,
         &elements);
    *workspace_bytes = INFO_BYTES + static_cast<uint64_t>(elements) * sizeof(double);
    return nullptr;
}

const char *factor(void *own, double *square, uint64_t width, void *workspace,
                   uint64_t workspace_bytes) {
    ENTER(own);
    int size = static_cast<int>(width);
    CALL(cusolverDnDpotrf, gpu.solver, CUBLAS_FILL_MODE_LOWER, size, square, size,
         static_cast<double *>(workspace) + INFO_BYTES / sizeof(double),
         static_cast<int>((workspace_bytes - INFO_BYTES) / sizeof(double)),
         static_cast<int *>(workspace));
    return nullptr;
}

const char *solve(void *own, const double *factored, uint64_t width, double *rows,
                  uint64_t row_count, void *workspace) {
    ENTER(own);
    int size = static_cast<int>(width);
    CALL(cusolverDnDpotrs, gpu.solver, CUBLAS_FILL_MODE_LOWER, size, static_cast<int>(row_count),
         factored, size, rows, size, static_cast<int *>(workspace));
    return nullptr;
}

} // namespace

extern "C" KINTSU_API const backend kintsu_cuda_backend = {
    open_gpu,     close_gpu, set_workspace, make_staging, copy,    upload,   await_upload,
    join_uploads, mark,      wait_for_mark, fill,         convert, multiply, fold,
    sum_slices,   dot_rows,  factor_bytes,  factor,       solve};
