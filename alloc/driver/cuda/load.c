/* Loading the real driver, and assembling its table. */
#include "contexts.h"

#include <pthread.h>
#include <stdio.h>

static struct driver table;
static char load_problem[512]; /* Empty after a good load. */

static kintsu_status current_device(void *ctx, int *device) {
    (void)ctx;
    cuda_context current = NULL;
    TRY(CUDA_CALL(CtxGetCurrent, &current));
    if (current) return cuda_device_of_context(current, "thread's", device);
    *device = -1;
    return KINTSU_OK;
}

static kintsu_status require_device(int device) {
    if (device >= 0 && device < cuda_device_count) return KINTSU_OK;
    return fail(KINTSU_ERR_ARGUMENT, "there is no device %d", device);
}

static kintsu_status open_device(void *ctx, int device, struct driver_device *info) {
    (void)ctx;
    TRY(require_device(device));
    int supported = 0;
    TRY(CUDA_CALL(DeviceGetAttribute, &supported, CUDA_HAS_VIRTUAL_MEMORY,
                  cuda_devices[device].id));
    if (!supported)
        return fail(KINTSU_ERR_UNSUPPORTED, "device %d has no virtual memory management", device);
    CUDA_VISIT_MEMORY(device, CUDA_ANY_CONTEXT);
    size_t available = 0;
    size_t total = 0;
    TRY(CUDA_CALL(MemGetInfo, &available, &total));
    info->total_bytes = total;
    info->has_device_events = libcuda.CtxRecordEvent != NULL;
    return cuda_memory_open(device, &info->granularity);
}

static kintsu_status can_access_peer(void *ctx, int device, int peer, bool *peer_can_access) {
    (void)ctx;
    TRY(require_device(peer));
    int can = 1;
    if (peer != device)
        TRY(CUDA_CALL(DeviceCanAccessPeer, &can, cuda_devices[peer].id, cuda_devices[device].id));
    *peer_can_access = can != 0;
    return KINTSU_OK;
}

static bool load_step(const char *call, cuda_result result) {
    if (result != CUDA_OK)
        (void)snprintf(load_problem, sizeof load_problem, "no usable GPU: %s",
                       cuda_describe(call, result).text);
    return result == CUDA_OK;
}

static void load(void) {
    int count = 0;
    if (!cuda_api_load(driver_cuda_guest_entry, load_problem, sizeof load_problem) ||
        !load_step("cuInit", libcuda.Init(0)) ||
        !load_step("cuDeviceGetCount", libcuda.DeviceGetCount(&count)))
        return;
    if (count == 0) (void)snprintf(load_problem, sizeof load_problem, "the driver sees no GPU");
    cuda_device_count = count < MAX_DEVICES ? count : MAX_DEVICES;
    table = (struct driver){.device_count = cuda_device_count,
                            .open_device = open_device,
                            .current_device = current_device,
                            .can_access_peer = can_access_peer};
    cuda_memory_fill_table(&table);
    cuda_pinned_fill_table(&table);
    cuda_streams_fill_table(&table);
    for (int i = 0; i < cuda_device_count; i++)
        if (!load_step("cuDeviceGet", libcuda.DeviceGet(&cuda_devices[i].id, i))) return;
}

kintsu_status driver_cuda_load(const struct driver **driver) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (load_problem[0]) return fail(KINTSU_ERR_NO_DRIVER, "%s", load_problem);
    *driver = &table;
    return KINTSU_OK;
}
