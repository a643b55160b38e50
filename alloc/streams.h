/* From a caller's stream handle to its lane. */
#ifndef KINTSU_STREAMS_H
#define KINTSU_STREAMS_H

#include "device.h"
#include "gate.h"

/* A stream as it is during one call. */
struct stream_use {
    struct lane *lane;
    uint64_t capture; /* The capture that it is in, or zero. */
};

static inline bool stream_is_default(kintsu_stream stream) {
    return (uintptr_t)stream <= (uintptr_t)STREAM_PER_THREAD;
}

/* The lane of a stream of this device that needs no event and cannot be in a capture, or NULL. The
 * only driver call asks whose legacy stream is meant. */
ALWAYS_INLINE struct lane *streams_find_quick(struct device *dev, kintsu_stream stream) {
    if ((uintptr_t)stream <= (uintptr_t)STREAM_LEGACY) {
        int device;
        bool ours = dev->driver->current_device(dev->driver->ctx, &device) == KINTSU_OK &&
                    device == dev->index;
        return ours ? dev->legacy : NULL;
    }
    if (UNLIKELY(gate_is_shut(dev->index))) return NULL;
    if (LIKELY(dev->recent->handle == stream)) return dev->recent;
    struct lane *lane = table_get(&dev->attached, (uintptr_t)stream);
    if (lane) dev->recent = lane;
    return lane;
}

kintsu_status streams_init(struct device *dev);

/* The lane for a stream of any device, in the books of `dev`. A default stream is that of
 * `default_device`, which may be KINTSU_CURRENT_DEVICE. May delete lanes that have no reference. */
kintsu_status streams_resolve(struct device *dev, kintsu_stream stream, int default_device,
                              struct stream_use *use);

/* Locks the stream's own device, and resolves the stream there. Takes no lock on failure. */
kintsu_status streams_lock_device(kintsu_stream stream, struct device **dev,
                                  struct stream_use *use);

/* The lane for all the work of `device`. It lasts as long as `dev`. */
kintsu_status streams_device_lane(struct device *dev, int device, struct lane **lane);

/* A new lane for one stream's frees inside one capture. May delete unreferenced lanes. */
kintsu_status streams_capture_lane(struct device *dev, kintsu_stream handle, struct lane **lane);

#endif
