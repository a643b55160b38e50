/* The CUDA runtime over the simulated driver, linked with the core into a libkintsu.so.0.
 * Preloaded, it lets an unmodified PyTorch allocate, copy, capture and run autograd with no GPU.
 * Memory is real, so copies work. Kernels do nothing: a test queues work with sim_runtime_use. */
#include "base/array.h"
#include "internal.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-*): the declarations are CUDA's. */

#define DEVICES 2

static uint64_t capacity;
static struct sim *sim;
static const struct driver *driver;
static _Thread_local int current_device;

/* A process that was forked before it used CUDA needs this, or it would share its memory. */
void sim_runtime_restart(uint64_t capacity_bytes) {
    capacity = capacity_bytes;
    sim = sim_create(
        &(struct sim_config){.device_count = DEVICES, .capacity_bytes = capacity, .backed = true});
    driver = sim_driver(sim);
    (void)core_reset(driver);
}

__attribute__((constructor)) static void start(void) {
    sim_runtime_restart(2 * GIB);
}

/* Like the runtime, makes the thread's context on first need. */
static void enter(void) {
    struct driver_device info;
    (void)driver->open_device(sim, current_device, &info);
    sim_set_device(sim, current_device);
}

static int device_of(cudaStream_t stream) {
    int device = current_device;
    enter();
    if ((uintptr_t)stream > (uintptr_t)STREAM_PER_THREAD)
        (void)driver->stream_device(sim, stream, &device);
    return device;
}

static uint64_t capture_of(cudaStream_t stream) {
    uint64_t capture = 0;
    int device = device_of(stream);
    if (stream) (void)driver->stream_capture(sim, device, stream, &capture);
    return capture;
}

static cudaError_t result_of(kintsu_status status) {
    return status == KINTSU_OK ? cudaSuccess : cudaErrorUnknown;
}

/* ---- For the tests ---- */

void sim_runtime_use(cudaStream_t stream, const void *ptr, uint64_t bytes, uint64_t owner) {
    enter();
    sim_launch(sim, stream, ptr, bytes, owner);
}

bool sim_runtime_in_use(const void *ptr, uint64_t bytes, uint64_t other_owner) {
    return sim_in_use(sim, ptr, bytes, other_owner);
}

const char *sim_runtime_violation(void) {
    return sim_violation(sim);
}

uint64_t sim_runtime_access_mask(const void *ptr) {
    struct sim_place place;
    return sim_translate(sim, ptr, &place) ? place.access_mask : 0;
}

bool sim_runtime_is_on_host(const void *ptr) {
    struct sim_place place;
    return sim_translate(sim, ptr, &place) && place.on_host;
}

static _Atomic uint64_t moved_bytes[2];

uint64_t sim_runtime_moved_bytes(bool to_host) {
    return moved_bytes[to_host];
}

void sim_runtime_refuse_host_pages_from(uint64_t nth) {
    sim_refuse_host_pages_from(sim, nth);
}

/* ---- Devices ---- */

#define GIVE(place, value) return *(place) = (value), cudaSuccess
#define NOTHING_TO_DO(name, ...)                                                                   \
    cudaError_t name(__VA_ARGS__) {                                                                \
        return cudaSuccess;                                                                        \
    }

NOTHING_TO_DO(cudaGetLastError, void)
NOTHING_TO_DO(cudaPeekAtLastError, void)
NOTHING_TO_DO(cudaDeviceEnablePeerAccess, int peer, unsigned flags)
NOTHING_TO_DO(cudaThreadExchangeStreamCaptureMode, enum cudaStreamCaptureMode *mode)

cudaError_t cudaGetDeviceCount(int *count) {
    GIVE(count, DEVICES);
}

cudaError_t cudaGetDevice(int *device) {
    GIVE(device, current_device);
}

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    enter();
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    GIVE(version, CUDART_VERSION);
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    GIVE(can, 1);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    GIVE(properties, ((struct cudaDeviceProp){.name = "Simulated",
                                              .totalGlobalMem = capacity,
                                              .major = 9,
                                              .warpSize = 32,
                                              .multiProcessorCount = 1,
                                              .sharedMemPerBlock = 48 << 10,
                                              .maxThreadsPerBlock = 1024,
                                              .maxThreadsPerMultiProcessor = 2048,
                                              .maxGridSize = {INT32_MAX, 65535, 65535}}));
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    enter();
    *total = capacity;
    return result_of(driver->free_bytes(sim, current_device, available));
}

cudaError_t cudaDeviceSynchronize(void) {
    enter();
    return result_of(driver->synchronize(sim, current_device));
}

/* ---- Memory that is not kintsu's, and copies ---- */

cudaError_t cudaMalloc(void **ptr, size_t bytes) {
    *ptr = bytes <= capacity ? aligned_alloc(512, (bytes + 511) & ~(size_t)511) : NULL;
    return *ptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void *ptr) {
    free(ptr);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **ptr, size_t bytes, unsigned flags) {
    enter();
    return result_of(driver->pin(sim, current_device, bytes, PINNED_FOR_PROGRAM, ptr));
}

NOTHING_TO_DO(cudaFreeHost, void *ptr)

/* PyTorch asks this to learn whether a tensor is pinned. */
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    GIVE(attributes,
         ((struct cudaPointerAttributes){
             .type = sim_is_pinned(sim, ptr) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered}));
}

/* Only kintsu's moves leave the direction to CUDA. Each must be ordered with all other work on both
 * blocks, so it counts as an owner of its own. */
static void note_move(const void *to, const void *from, size_t bytes, cudaStream_t stream) {
    static _Atomic uint64_t owner = UINT64_C(1) << 48;
    sim_runtime_use(stream, from, bytes, ++owner);
    sim_runtime_use(stream, to, bytes, ++owner);
    moved_bytes[sim_runtime_is_on_host(to)] += bytes;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (kind == cudaMemcpyDefault) note_move(to, from, bytes, stream);
    memmove(to, from, bytes);
    return cudaSuccess;
}

/* A captured memset happens at each replay, which shows whose memory the graph names by then. */
struct captured_memset {
    uint64_t capture;
    cudaGraph_t graph; /* Once the capture has ended. */
    void *ptr;
    int value;
    size_t bytes;
};

/* No test captures or replays on two threads at once. */
static ARRAY(struct captured_memset) memsets;

cudaError_t cudaMemsetAsync(void *ptr, int value, size_t bytes, cudaStream_t stream) {
    uint64_t capture = capture_of(stream);
    if (!capture) {
        memset(ptr, value, bytes);
        return cudaSuccess;
    }
    if (ARRAY_RESERVE(memsets, memsets.count + 1) != KINTSU_OK) return cudaErrorMemoryAllocation;
    memsets.items[memsets.count++] = (struct captured_memset){capture, NULL, ptr, value, bytes};
    return cudaSuccess;
}

/* ---- Kernels ---- */

NOTHING_TO_DO(cudaLaunchKernel, const void *kernel, dim3 grid, dim3 block, void **arguments,
              size_t shared, cudaStream_t stream)
NOTHING_TO_DO(__cudaLaunchKernel, void)
NOTHING_TO_DO(__cudaGetKernel, void)
NOTHING_TO_DO(__cudaPushCallConfiguration, void)
NOTHING_TO_DO(__cudaPopCallConfiguration, void)

/* cuBLAS, as far as float32 layers need it. Zero is its success too. */
NOTHING_TO_DO(cublasCreate_v2, void)
NOTHING_TO_DO(cublasSetStream_v2, void)
NOTHING_TO_DO(cublasSetWorkspace_v2, void)
NOTHING_TO_DO(cublasSetMathMode, void)
NOTHING_TO_DO(cublasSgemmStridedBatched, void)

static const void *last_operand;
static int products_on_host;

int cublasSgemm_v2(void *handle, int turn_a, int turn_b, int m, int n, int k, const float *alpha,
                   const float *a, int stride_a, const float *b, int stride_b, const float *beta,
                   float *c) {
    last_operand = a;
    products_on_host += sim_runtime_is_on_host(a + (size_t)m * (size_t)k / 2) ||
                        sim_runtime_is_on_host(b) || sim_runtime_is_on_host(c);
    return 0;
}

const void *sim_runtime_last_operand(void) {
    return last_operand;
}

int sim_runtime_products_on_host(void) {
    return products_on_host;
}

/* ---- Streams and events ---- */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    GIVE(greatest, -1);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    enter();
    GIVE(stream, sim_stream_create(sim, current_device, !(flags & cudaStreamNonBlocking)));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    enter();
    sim_advance(sim, stream, UINT64_MAX);
    return cudaSuccess;
}

/* In a capture, an event is the stream that it was recorded on. Waiting for it then waits for what
 * that stream has been given since too, which is the same where the wait follows at once. */
struct CUevent_st {
    cudaStream_t stream;
    struct driver_event *point;
    bool is_recorded, is_captured;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    GIVE(event, calloc(1, sizeof **event));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    if (event->point) driver->event_destroy(sim, event->point);
    return cudaFree(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->stream = stream;
    event->is_recorded = true;
    event->is_captured = capture_of(stream);
    if (event->is_captured) return cudaSuccess;
    if (!event->point) (void)driver->event_create(sim, device_of(stream), &event->point);
    return result_of(driver->event_record(sim, event->point, stream ? stream : STREAM_LEGACY));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (!event->is_recorded) return cudaSuccess;
    if (capture_of(stream) || event->is_captured)
        sim_stream_wait(sim, stream, event->stream);
    else
        sim_stream_wait_event(sim, stream, event->point);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    bool done;
    return event->point ? result_of(driver->event_wait(sim, event->point, 1, &done)) : cudaSuccess;
}

/* Time does not pass here, but a test can see that it was asked for. */
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    GIVE(ms, 1000);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return cudaEventSynchronize(event);
}

NOTHING_TO_DO(cudaIpcGetEventHandle, cudaIpcEventHandle_t *handle, cudaEvent_t event)

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) {
    return cudaEventCreateWithFlags(event, 0);
}

/* ---- Graphs. An executable graph is the graph itself. ---- */

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    uint64_t capture = capture_of(stream);
    GIVE(status, !capture                     ? cudaStreamCaptureStatusNone
                 : capture == CAPTURE_UNNAMED ? cudaStreamCaptureStatusInvalidated
                                              : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *count) {
    if (id) *id = capture_of(stream);
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    sim_capture_begin(sim, stream);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    uint64_t capture = capture_of(stream);
    *graph = (cudaGraph_t)sim_capture_end(sim, stream);
    for (size_t i = 0; i < memsets.count; i++)
        if (memsets.items[i].capture == capture) memsets.items[i].graph = *graph;
    return *graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    GIVE(count, 1);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
    GIVE(executable, (cudaGraphExec_t)graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    enter();
    sim_graph_launch(sim, (struct sim_graph *)executable, stream);
    for (size_t i = 0; i < memsets.count; i++) {
        const struct captured_memset *each = &memsets.items[i];
        if (each->graph == (cudaGraph_t)executable) memset(each->ptr, each->value, each->bytes);
    }
    return cudaSuccess;
}

NOTHING_TO_DO(cudaGraphDestroy, cudaGraph_t graph)

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    for (size_t i = 0; i < memsets.count; i++)
        if (memsets.items[i].graph == (cudaGraph_t)executable) memsets.items[i].graph = NULL;
    sim_graph_destroy((struct sim_graph *)executable);
    return cudaSuccess;
}

/* NOLINTEND(misc-unused-parameters,readability-*) */
