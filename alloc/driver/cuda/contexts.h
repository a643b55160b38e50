/* What the files of the real driver share: the devices, and working in their primary contexts. */
#ifndef KINTSU_DRIVER_CUDA_CONTEXTS_H
#define KINTSU_DRIVER_CUDA_CONTEXTS_H

#include "api.h"
#include "base/error.h"
#include "driver/driver.h"

#include <stdatomic.h>

struct cuda_device {
    /* NULL until first needed, then retained for good, except by a guest. A device reset keeps the
     * handle, but ends the context behind it; the next retain starts one with a new id. */
    _Atomic(cuda_context) primary;
    int id; /* The CUdevice. */
};

extern struct cuda_device cuda_devices[MAX_DEVICES];
extern int cuda_device_count;

/* What a thread must put back after working in a primary context. */
struct cuda_visit {
    bool pushed;
    bool relaxed;
    unsigned capture_mode;
};

/* Makes the device's primary context live and current. It also relaxes the thread's capture mode,
 * without which many harmless calls would invalidate a global-mode capture on any thread. */
kintsu_status cuda_visit_begin(int device, struct cuda_visit *visit);
void cuda_visit_end(struct cuda_visit *visit);

/* Visits the device to the end of the scope, or returns the failure. */
#define CUDA_VISIT(device)                                                                         \
    __attribute__((cleanup(cuda_visit_end))) struct cuda_visit visit = {0};                        \
    TRY(cuda_visit_begin(device, &visit))

/* Whether this is a guest, and the program has no primary context there, and so no work in one. */
bool cuda_primary_is_absent(int device);

/* A visit for calls on memory, which all the device's contexts share. For a guest the thread's own
 * serves, or even none if the primary one is absent. */
enum cuda_need {
    CUDA_NO_CONTEXT,
    CUDA_ANY_CONTEXT /* Of that device. */
};
kintsu_status cuda_visit_memory(int device, enum cuda_need need, struct cuda_visit *visit);

#define CUDA_VISIT_MEMORY(device, need)                                                            \
    __attribute__((cleanup(cuda_visit_end))) struct cuda_visit visit = {0};                        \
    TRY(cuda_visit_memory(device, need, &visit))

static inline cuda_context cuda_primary(int device) {
    return atomic_load_explicit(&cuda_devices[device].primary, memory_order_acquire);
}

/* The same, even if kintsu has had no need of it yet. NULL for an absent one. */
cuda_context cuda_live_primary(int device);

/* Whether a call made right now on the stream would reach that of `device`: a created stream brings
 * its own context, and a default one takes the thread's. */
static inline bool cuda_stream_is_at_hand(int device, kintsu_stream stream) {
    if (__builtin_expect((uintptr_t)stream > (uintptr_t)STREAM_PER_THREAD, 1)) return true;
    cuda_context current = NULL;
    return libcuda.CtxGetCurrent(&current) == CUDA_OK && current == cuda_primary(device);
}

/* Whether the result says that the context was reset. */
static inline bool cuda_context_is_gone(cuda_result result) {
    return result == CUDA_CONTEXT_DESTROYED || result == CUDA_INVALID_CONTEXT;
}

/* The device of any context. */
kintsu_status cuda_device_under(cuda_context context, int *device);

/* The device whose primary context this is. Creates none on any other device. */
kintsu_status cuda_device_of_context(cuda_context context, const char *whose, int *device);

/* Sets `device` to the only one with a live primary context, or else to -1. */
kintsu_status cuda_sole_active_device(int *device);

/* Chooses the kind of page that the device will get, during a visit. */
kintsu_status cuda_memory_open(int device, uint64_t *granularity);

void cuda_memory_fill_table(struct driver *driver);
void cuda_pinned_fill_table(struct driver *driver);
void cuda_streams_fill_table(struct driver *driver);

#endif
