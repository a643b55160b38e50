/* The seam between the allocator and CUDA. Every device call goes through this table.
 *
 * All entries are thread-safe, and describe a failure with fail() before returning it. An entry
 * that takes a `device` works in that device's primary context, whichever context is current on the
 * thread, and leaves the thread's context as it was. It touches no other device. Unless its comment
 * says otherwise, an entry neither waits for the device nor disturbs a capture on any thread. */
#ifndef KINTSU_DRIVER_DRIVER_H
#define KINTSU_DRIVER_DRIVER_H

#include <kintsu/kintsu.h>

/* Sets of devices are 64-bit masks. Devices beyond these are not visible. */
#define MAX_DEVICES 64

/* The handles of CUDA's two default streams. NULL never crosses the seam. */
#define STREAM_LEGACY ((kintsu_stream)0x1)
#define STREAM_PER_THREAD ((kintsu_stream)0x2)

/* Set in what stream_id gives for a stream that is in a capture, and in no other id. */
#define STREAM_ID_IN_CAPTURE (UINT64_C(1) << 63)

/* What stream_capture gives when CUDA does not say which capture it is. */
#define CAPTURE_UNNAMED UINT64_MAX

struct driver_event;

enum page_location {
    PAGE_ON_DEVICE,
    PAGE_ON_HOST, /* In pinned memory, which the device reaches over the bus. */
    PAGE_NOWHERE  /* It has addresses, but no memory. Never crosses the seam. */
};

enum pinned_use {
    PINNED_FOR_KINTSU, /* For copy_pinned alone. A forked child does not have it. */
    PINNED_FOR_PROGRAM /* As from cudaHostAlloc: kernels reach it, and a child shares it. */
};

struct driver_device {
    uint64_t granularity; /* A power of two. */
    uint64_t total_bytes;
    bool has_device_events; /* Whether event_record_device works. */
};

/* What the host can pin for PAGE_ON_HOST, with a safe margin left over. */
struct driver_host {
    uint64_t most;  /* In all, if nothing else used its memory. */
    uint64_t share; /* This process's part of that, among the ranks on the machine. */
    uint64_t now;   /* Beyond what is in use. */
};

struct driver {
    void *ctx;
    int device_count;

    /* Creates the primary context if need be. Precedes any other call that names the device, and
     * may be repeated. KINTSU_ERR_UNSUPPORTED without virtual memory management. */
    kintsu_status (*open_device)(void *ctx, int device, struct driver_device *info);
    /* -1 if the thread has no context; KINTSU_ERR_UNSUPPORTED if it is not a primary one. */
    kintsu_status (*current_device)(void *ctx, int *device);
    kintsu_status (*free_bytes)(void *ctx, int device, uint64_t *bytes);
    struct driver_host (*host_room)(void *ctx);
    kintsu_status (*can_access_peer)(void *ctx, int device, int peer, bool *peer_can_access);

    /* KINTSU_ERR_HOST_MEMORY when the address space has no room. */
    kintsu_status (*reserve)(void *ctx, int device, uint64_t bytes, uint64_t alignment,
                             uint64_t *addr);
    kintsu_status (*unreserve)(void *ctx, int device, uint64_t addr, uint64_t bytes);
    /* KINTSU_ERR_NO_MEMORY when the location is full, as the host is at its margin, and
     * KINTSU_ERR_UNSUPPORTED if the driver has no pages on the host. map and set_access may say so
     * too, since page tables take device memory. */
    kintsu_status (*create)(void *ctx, int device, uint64_t bytes, enum page_location location,
                            uint64_t *handle);
    kintsu_status (*release)(void *ctx, int device, uint64_t handle);
    /* One whole handle, inside one reservation: CUDA does not always notice an overrun. */
    kintsu_status (*map)(void *ctx, int device, uint64_t addr, uint64_t bytes, uint64_t handle);
    /* One whole mapping. Does not wait: work that still uses it faults. */
    kintsu_status (*unmap)(void *ctx, int device, uint64_t addr, uint64_t bytes);
    /* Grants the devices in `mask` access to a run of whole mappings. Earlier grants stay. */
    kintsu_status (*set_access)(void *ctx, int device, uint64_t addr, uint64_t bytes,
                                uint64_t mask);
    /* Queues a copy between mapped ranges on the legacy stream, which no capture may be using. */
    kintsu_status (*copy)(void *ctx, int device, uint64_t to, uint64_t from, uint64_t bytes);
    /* A new file descriptor for a handle from `create`, which the caller closes. */
    kintsu_status (*export_page)(void *ctx, int device, uint64_t handle, int *fd);
    /* A handle to release later, for the page of `bytes` behind any process's descriptor. */
    kintsu_status (*import_page)(void *ctx, int device, int fd, uint64_t bytes, uint64_t *handle);

    /* Whole pages of the host's, pinned for all devices and near this one. The bytes outlast a
     * device reset, but are then no longer pinned. KINTSU_ERR_NO_MEMORY at the host's margin. */
    kintsu_status (*pin)(void *ctx, int device, uint64_t bytes, enum pinned_use use, void **host);
    /* All that one call of `pin` gave, which no queued work may still use. It may wait for all work
     * on the device. */
    kintsu_status (*unpin)(void *ctx, int device, void *host, uint64_t bytes);
    /* As `copy`, between a mapped range and part of what one call of `pin` gave. */
    kintsu_status (*copy_pinned)(void *ctx, int device, uint64_t addr, void *host, uint64_t bytes,
                                 bool to_host);

    /* Memory as from cudaMalloc: only CUDA's own peer access opens it to other devices, and
     * a device reset frees it. KINTSU_ERR_NO_MEMORY when the device is full. */
    kintsu_status (*mem_alloc)(void *ctx, int device, uint64_t bytes, uint64_t *addr);
    /* Waits as `drain` does. */
    kintsu_status (*mem_free)(void *ctx, int device, uint64_t addr);

    /* A dead stream handle crashes all of these. The two default streams mean those of `device`;
     * for any other stream, `device` must be its own. */

    /* Not for the default streams. Creates no context. KINTSU_ERR_UNSUPPORTED if the stream's
     * context is neither a primary nor a green one. KINTSU_ERR_CAPTURE if it is in an invalidated
     * capture, which hides its device, and several devices have a context. */
    kintsu_status (*stream_device)(void *ctx, kintsu_stream stream, int *device);
    /* Nonzero, and unique for the life of the process. For a created stream, `device` may be any
     * open one. CUDA hides the id of a stream in a capture, so such a stream gets a stand-in, with
     * STREAM_ID_IN_CAPTURE set, that tells it from all other live streams while that capture is
     * valid. The legacy stream's id is never hidden. */
    kintsu_status (*stream_id)(void *ctx, int device, kintsu_stream stream, uint64_t *id);
    /* The id of the capture that the stream is in, or zero. CAPTURE_UNNAMED once that capture has
     * been invalidated, and for the legacy stream while a capture makes it unusable. */
    kintsu_status (*stream_capture)(void *ctx, int device, kintsu_stream stream, uint64_t *capture);
    /* Breaks the capture if the stream is in one. A blocking stream may be idle while earlier work
     * on the legacy stream, which an event recorded on it would cover, is still running. */
    kintsu_status (*stream_is_idle)(void *ctx, int device, kintsu_stream stream, bool *idle);

    /* Events outlive a device reset: one that was recorded before it has completed. */
    kintsu_status (*event_create)(void *ctx, int device, struct driver_event **event);
    void (*event_destroy)(void *ctx, struct driver_event *event);
    /* The stream belongs to the event's device, and is not in a capture. */
    kintsu_status (*event_record)(void *ctx, struct driver_event *event, kintsu_stream stream);
    /* Covers all work queued on the event's device so far, that of destroyed streams too. Breaks
     * every capture on that device. */
    kintsu_status (*event_record_device)(void *ctx, struct driver_event *event);
    /* Waits up to `timeout_ns`; zero only polls. May run while another thread records the event. */
    kintsu_status (*event_wait)(void *ctx, struct driver_event *event, uint64_t timeout_ns,
                                bool *done);

    /* Waits for all work on the device. Breaks every capture on it. */
    kintsu_status (*synchronize)(void *ctx, int device);
    /* Waits as cudaFree does: for all work on the device, but leaving every capture whole. It takes
     * about 100 microseconds longer, and holds up other threads' launches meanwhile. */
    kintsu_status (*drain)(void *ctx, int device);
    /* A monotonic clock that event_wait's timeouts advance. */
    uint64_t (*now_ns)(void *ctx);
};

/* Waits for each device in `mask`: with `drain` if `gently`, and otherwise with `synchronize`. */
static inline kintsu_status driver_wait_for(const struct driver *driver, uint64_t mask,
                                            bool gently) {
    kintsu_status status = KINTSU_OK;
    for (; mask && status == KINTSU_OK; mask &= mask - 1)
        status = (gently ? driver->drain : driver->synchronize)(driver->ctx, __builtin_ctzll(mask));
    return status;
}

/* A number that changes when the device is reset, since that gives it a new legacy stream. */
static inline kintsu_status driver_context_id(const struct driver *driver, int device,
                                              uint64_t *id) {
    return driver->stream_id(driver->ctx, device, STREAM_LEGACY, id);
}

/* Loads libcuda.so.1 and initialises it, without creating a context. The table lasts as long as the
 * process, and repeated calls give the same one. KINTSU_ERR_NO_DRIVER says what is missing. */
kintsu_status driver_cuda_load(const struct driver **driver);

/* NULL, unless the driver's functions are hooked. The driver is then the guest of a program that
 * does not know of kintsu: it keeps no primary context alive, and creates one only for a call that
 * cannot do without. This gives cuGetProcAddress_v2, or NULL until libcuda.so.1 is loaded, and
 * spares taking the loader's lock. */
typedef void *(*driver_cuda_finder)(void);
#ifndef __cplusplus
extern _Atomic(driver_cuda_finder) driver_cuda_guest_entry;
#endif

static inline bool stream_is_default(kintsu_stream stream) {
    return (uintptr_t)stream <= (uintptr_t)STREAM_PER_THREAD;
}

#endif
