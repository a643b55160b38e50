#include "devices.h"

#include "generation.h"
#include "process/core.h"
#include "record/control.h"
#include "record/recorder.h"
#include "record/status.h"

kintsu_status devices_lock(int index, struct device **dev) {
    TRY(core_resolve_device(&index));
    if (UNLIKELY(!core_device(index))) {
        TRY(recording_follow_options());
        TRY(core_open_device(index));
        status_follow_devices();
    }
    core_thread.device = index;
    *dev = core_device(index);
    device_lock(*dev);
    return KINTSU_OK;
}

kintsu_status devices_lock_for_stream(kintsu_stream stream, struct device **dev,
                                      struct stream_use *use) {
    int device = KINTSU_CURRENT_DEVICE;
    kintsu_status status;
    if (!stream_is_default(stream)) {
        *dev = core_likely_device();
        if (*dev) {
            device_lock(*dev);
            status = streams_recognise(*dev, stream, use);
            if (status == KINTSU_OK && use->clock) return KINTSU_OK;
            device_unlock(*dev);
            TRY(status);
        }
        const struct driver *driver;
        TRY(core_driver(&driver));
        TRY(driver->stream_device(driver->ctx, stream, &device));
    }
    TRY(devices_lock(device, dev));
    status = streams_resolve(*dev, stream, use);
    if (status != KINTSU_OK) device_unlock(*dev);
    return status;
}

/* ---- A forked child must find the locks free, and no device open. ---- */

static void before_fork(void) {
    status_before_fork();
    recording_before_fork();
    core_lock();
    generations_lock();
    recorder_lock();
}

static void unlock_after_fork(bool in_child) {
    recorder_unlock(in_child);
    generations_unlock();
    core_unlock();
    recording_after_fork(in_child);
    status_after_fork(in_child);
}

static void after_fork(void) {
    unlock_after_fork(false);
}

static void after_fork_in_child(void) {
    unlock_after_fork(true);
    core_enter_forked_child();
}

__attribute__((constructor)) static void watch_for_forks(void) {
    (void)pthread_atfork(before_fork, after_fork, after_fork_in_child);
}
