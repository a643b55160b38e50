/* The calls for pinned host memory, public and a framework's. */
#include "base/sized.h"
#include "process/core.h"
#include "process/pinned.h"

static kintsu_status allocate(void **ptr, size_t size, int device, bool has_fallback) {
    if (!ptr) return fail(KINTSU_ERR_ARGUMENT, "there is no place to store the pointer");
    *ptr = NULL;
    if (size > MAX_BLOCK_BYTES)
        return fail(KINTSU_ERR_ARGUMENT,
                    "a size of %zu bytes is beyond any host: it has probably overflowed", size);
    TRY(core_usable());
    if (!size) return KINTSU_OK;
    TRY(core_resolve_device(&device));
    return pinned_allocate(ptr, size, device, has_fallback);
}

static kintsu_status explained(kintsu_status status, const void *ptr) {
    if (status != KINTSU_ERR_POINTER) return status;
    return fail(status, "%p is not a live block from kintsu_host_malloc", ptr);
}

kintsu_status kintsu_host_malloc(void **ptr, size_t size) {
    return allocate(ptr, size, KINTSU_CURRENT_DEVICE, false);
}

kintsu_status kintsu_host_free(void *ptr) {
    const struct driver *driver;
    int device = -1;
    TRY(core_usable());
    if (!ptr) return KINTSU_OK;
    TRY(core_driver(&driver));
    TRY(driver->current_device(driver->ctx, &device));
    uint64_t devices = pinned_devices() | core_open_mask();
    if (device >= 0 && !(devices & bit(device))) {
        TRY(driver->open_device(driver->ctx, device, &(struct driver_device){0}));
        devices |= bit(device);
    }
    TRY(driver_wait_for(driver, devices, true));
    return explained(pinned_free(ptr), ptr);
}

kintsu_status kintsu_host_free_async(void *ptr, kintsu_stream stream) {
    const struct driver *driver;
    kintsu_device_stream user = {stream, KINTSU_CURRENT_DEVICE, false};
    TRY(core_usable());
    if (!ptr) return KINTSU_OK;
    TRY(core_driver(&driver));
    int device = KINTSU_CURRENT_DEVICE;
    if (!stream_is_default(stream)) TRY(driver->stream_device(driver->ctx, stream, &device));
    TRY(core_resolve_device(&device));
    user.device = device;
    TRY(explained(pinned_add_user(ptr, user), ptr));
    return explained(pinned_free(ptr), ptr);
}

kintsu_status kintsu_host_trim(void) {
    TRY(core_usable());
    return pinned_trim();
}

kintsu_status kintsu_host_get_stats(kintsu_host_stats *out) {
    TRY(SIZED_CHECK(out, kintsu_host_stats));
    TRY(core_usable());
    kintsu_host_stats stats = pinned_stats();
    sized_write(out, &stats);
    return KINTSU_OK;
}

kintsu_status kintsu_framework_host_allocate(void **ptr, size_t size, int device) {
    return allocate(ptr, size, device, true);
}

kintsu_status kintsu_framework_host_record_stream(const void *ptr,
                                                  const kintsu_device_stream *stream) {
    TRY(core_usable());
    return pinned_add_user(ptr, *stream);
}

void kintsu_framework_host_free(void *ptr) {
    if (core_usable() == KINTSU_OK) (void)pinned_free(ptr);
}
