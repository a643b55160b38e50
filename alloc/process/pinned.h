/* The process's pinned blocks on the host, which serve all devices.
 *
 * The host writes to a new block at once, so a freed one is held until an event has passed on each
 * stream that used it. A stream that can take no event, as in a capture, holds it until pinned_trim
 * has waited for the device. The lock is the last of all, and is never held while anything waits.
 */
#ifndef KINTSU_PROCESS_PINNED_H
#define KINTSU_PROCESS_PINNED_H

#include "interface/framework.h"

/* `device` has been resolved, and gets a context. `size` is from 1 to MAX_BLOCK_BYTES. A caller
 * that `has_fallback` gets no wait when the host is full, and after a refusal only holes for a
 * while. */
kintsu_status pinned_allocate(void **ptr, uint64_t size, int device, bool has_fallback);

/* These two give KINTSU_ERR_POINTER, with no message, for what does not start a live block. The
 * stream's device is set, and its handle is good until the free. */
kintsu_status pinned_add_user(const void *ptr, kintsu_device_stream stream);
kintsu_status pinned_free(const void *ptr);

/* The devices that blocks were pinned for, or that have had a user. */
uint64_t pinned_devices(void);

/* Unpins the buffers that have no block, which waits for the devices. */
kintsu_status pinned_trim(void);

kintsu_host_stats pinned_stats(void);

/* For core_reset. */
kintsu_status pinned_destroy(void);

#endif
