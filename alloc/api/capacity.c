/* How much a device holds, and who may reach it: trim, reserve, the limit and peer access. */
#include "capacity.h"

#include "device/block.h"
#include "device/hits.h"
#include "device/place.h"
#include "device/release.h"
#include "device/relocate.h"
#include "device/sheet.h"
#include "device/sleep.h"
#include "device/spill.h"
#include "device/tags.h"
#include "device/wait.h"
#include "devices.h"
#include "heap/imports.h"
#include "process/core.h"
#include "process/oom.h"

static kintsu_status release_idle(struct device *dev, uint64_t keep_bytes, uint64_t *released) {
    uint64_t wanted = *released + excess(dev->memory.reserved, keep_bytes);
    TRY(release_collect_pools(dev, wanted, released));
    TRY(release_other_pairs(dev, NULL, wanted, released));
    views_evict(&dev->views, keep_bytes ? device_option(dev, OPT_MAX_VIEWS) : 0);
    return hits_admit_while_flushing(dev);
}

static kintsu_status trim(struct device *dev, uint64_t keep_bytes, uint64_t *released) {
    if (dev->memory.reserved > keep_bytes) blocks_end_quarantine(dev, 0);
    blocks_note_trim(&dev->holds);
    struct wait wait = {.scope = SCOPE_ALL, .began_by = dev->clocks.ticks};
    TRY(pending_poll(dev, SCOPE_STREAMS));
    for (bool waited = true; waited;) {
        TRY(release_idle(dev, keep_bytes, released));
        if (dev->memory.reserved <= keep_bytes || !sheet_spare(dev).in_whole_pages) break;
        uint64_t passes = dev->clocks.passes;
        while (waited && dev->clocks.passes == passes)
            TRY(wait_briefly(dev, &wait, &waited));
    }
    return KINTSU_OK;
}

kintsu_status kintsu_trim(int device, size_t keep_bytes, size_t *released_bytes) {
    if (released_bytes) *released_bytes = 0;
    TRY(core_resolve_device(&device));
    struct device *dev = core_device(device);
    if (!dev) return KINTSU_OK;
    uint64_t released = 0;
    DEVICE_LOCKED(dev);
    kintsu_status status = relocate_reclaim(dev, !keep_bytes);
    if (status == KINTSU_OK) status = trim(dev, keep_bytes, &released);
    if (status == KINTSU_OK) status = spill_trim(dev, !keep_bytes);
    if (status == KINTSU_OK && !keep_bytes) status = sleep_collect(dev);
    queue_flush_quietly(&dev->memory.queue);
    if (released_bytes) *released_bytes = released;
    return status;
}

kintsu_status capacity_make_room(struct device *dev, uint64_t bytes, bool thoroughly) {
    uint64_t released = 0;
    if (thoroughly) TRY(trim(dev, 0, &released));
    for (bool has_trimmed = thoroughly;; has_trimmed = true) {
        uint64_t room;
        TRY(pages_device_room(&dev->memory, bytes, &room));
        uint64_t reserved = dev->memory.reserved;
        uint64_t missing = excess(reserved + bytes, min_u64(dev->memory.limit, reserved + room));
        if (!missing) return KINTSU_OK;
        if (has_trimmed) return KINTSU_ERR_NO_MEMORY;
        TRY(trim(dev, excess(reserved, missing), &released));
    }
}

uint64_t capacity_limit(int device) {
    struct device *dev = core_device(device);
    uint64_t limit = 0;
    if (!dev) return kintsu_get_option("limit", &limit) == KINTSU_OK && limit ? limit : UINT64_MAX;
    DEVICE_LOCKED(dev);
    return dev->memory.limit;
}

uint64_t capacity_reserved(int device) {
    struct device *dev = core_device(device);
    if (!dev) return 0;
    DEVICE_LOCKED(dev);
    return dev->memory.reserved;
}

uint64_t capacity_free(int device, uint64_t driver_free_bytes) {
    struct device *dev = core_device(device);
    if (!dev) return min_u64(driver_free_bytes, capacity_limit(device));
    DEVICE_LOCKED(dev);
    uint64_t spare = sheet_spare(dev).in_whole_pages;
    return min_u64(driver_free_bytes + spare,
                   excess(dev->memory.limit, dev->memory.reserved - spare));
}

bool capacity_trim(uint64_t devices) {
    bool any = false;
    if (core_is_interrupted()) return false;
    error_mute();
    for (uint64_t mask = core_open_mask() & devices; mask; mask &= mask - 1) {
        struct device *dev = core_device(lowest_bit(mask));
        DEVICE_LOCKED(dev);
        uint64_t released = 0;
        (void)trim(dev, 0, &released);
        queue_flush_quietly(&dev->memory.queue);
        any |= released != 0;
    }
    error_unmute();
    return any;
}

void capacity_trim_at_once(int device, uint64_t keep_bytes) {
    struct device *dev = core_device(device);
    uint64_t released = 0;
    if (!dev) return;
    DEVICE_LOCKED(dev);
    pending_poll_quietly(dev, SCOPE_STREAMS);
    (void)release_idle(dev, keep_bytes, &released);
    (void)spill_trim(dev, false);
}

bool capacity_spills(void) {
    struct options options;
    return core_options(&options) == KINTSU_OK && options.value[OPT_SPILL] &&
           !options.value[OPT_SANITIZE];
}

kintsu_status capacity_unpin(uint64_t devices) {
    for (; devices; devices &= devices - 1) {
        struct device *dev = core_device(lowest_bit(devices));
        DEVICE_LOCKED(dev);
        TRY(spill_trim(dev, true));
    }
    return KINTSU_OK;
}

kintsu_status kintsu_set_limit(int device, size_t bytes) {
    LOCK_DEVICE(dev, device);
    uint64_t old_limit = dev->memory.limit;
    uint64_t limit = bytes ? bytes : UINT64_MAX;
    uint64_t released = 0;
    dev->memory.limit = limit;
    kintsu_status status = dev->memory.reserved > limit ? trim(dev, limit, &released) : KINTSU_OK;
    if (status != KINTSU_OK && dev->memory.limit == limit) dev->memory.limit = old_limit;
    queue_flush_quietly(&dev->memory.queue);
    return status;
}

static kintsu_status reserve(struct device *dev, uint64_t bytes) {
    if (sanitize_is_on(dev)) TRY(release_for_sanitizer(dev));
    if (bytes <= dev->memory.reserved) return KINTSU_OK;
    if (bytes > dev->memory.info.total_bytes) return KINTSU_ERR_NO_MEMORY;
    struct heap *pair;
    TRY(tags_get_pair(&dev->heaps, core_tag(), &pair));
    struct heap *heap = &pair[HEAP_LARGE];
    /* It will serve many requests, so it should not get the pages that one of its size would. */
    struct growth growth =
        pages_plan_anywhere(&dev->memory, heap, bytes - dev->memory.reserved, bytes / 32);
    if (growth.bytes > excess(dev->memory.limit, dev->memory.reserved)) return KINTSU_ERR_NO_MEMORY;
    uint64_t room;
    TRY(pages_device_room(&dev->memory, growth.bytes, &room));
    if (growth.bytes > room) return KINTSU_ERR_NO_MEMORY;
    room = growth.bytes;
    TRY(slab_reserve(&dev->heaps.spans, 3));
    TRY(place_grow(dev, heap->safe, &growth, &room));
    sheet_note_peak(dev);
    return KINTSU_OK;
}

kintsu_status kintsu_reserve(int device, size_t bytes) {
    struct device *dev;
    TRY(devices_lock(device, &dev));
    kintsu_status status = reserve(dev, bytes);
    if (status == KINTSU_ERR_NO_MEMORY)
        (void)oom_unlock_and_report(dev, bytes - dev->memory.reserved, 0, false);
    else
        device_unlock(dev);
    return status;
}

/* A failure half-way leaves some pages open to the peer, which does no harm. */
kintsu_status kintsu_enable_peer_access(int device, int peer) {
    TRY(core_resolve_device(&peer));
    LOCK_DEVICE(dev, device);
    const struct driver *driver = dev->driver;
    if (dev->memory.access_mask & bit(peer)) return KINTSU_OK;
    struct driver_device info;
    bool possible;
    TRY(driver->open_device(driver->ctx, peer, &info));
    TRY(driver->can_access_peer(driver->ctx, dev->index, peer, &possible));
    if (!possible)
        return fail(KINTSU_ERR_UNSUPPORTED, "device %d cannot reach the memory of device %d", peer,
                    dev->index);
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (dev->memory.backing) break; /* CUDA's own peer access covers its memory. */
        TRY(pages_set_access(&dev->memory, heap->pages.items, heap->pages.count, bit(peer)));
    }
    TRY(views_set_access(&dev->views, bit(peer)));
    LIST_EACH(import, import, &dev->memory.imports, link) {
        TRY(pages_set_access(&dev->memory, import->pages.items, import->pages.count, bit(peer)));
    }
    dev->memory.access_mask |= bit(peer);
    return KINTSU_OK;
}
