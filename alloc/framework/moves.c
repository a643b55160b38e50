/* The allocator's part in moving a framework's blocks between the device and the host. The
 * framework decides what moves, copies the bytes, and changes its own pointers. */
#include "api/allocate.h"
#include "api/devices.h"
#include "api/generation.h"
#include "base/timing.h"
#include "blocks.h"
#include "device/pending.h"
#include "device/pinning.h"
#include "device/pool.h"
#include "device/release.h"
#include "device/relocate.h"
#include "device/spill.h"
#include "origin.h"
#include "process/core.h"
#include "process/lookup.h"
#include "process/spill_report.h"
#include "record/recorder.h"

static struct device *device_if_open(int device) {
    return device >= 0 && device < MAX_DEVICES ? core_device(device) : NULL;
}

kintsu_room kintsu_framework_room(int device, bool measure) {
    struct device *dev = device_if_open(device);
    if (!dev) return (kintsu_room){0};
    DEVICE_LOCKED(dev);
    if (!spill_is_on(dev)) return (kintsu_room){0};
    if ((measure || !dev->spill.driver_room) && spill_measure_device(dev) != KINTSU_OK)
        return (kintsu_room){0};
    /* Only a pool can use its own pages. */
    uint64_t taken = device_allocated(dev) + dev->spill.in.held - dev->spill.out.held;
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (heap->is_asleep) continue;
        if (heap->pool && !heap->pool->released)
            taken += pool_free_bytes(heap->pool);
        else if (!heap_is_on_host(heap))
            taken += heap->held_bytes;
    }
    return (kintsu_room){min_u64(dev->memory.limit, dev->spill.driver_room), taken,
                         spill_bytes(&dev->spill)};
}

/* ---- Twins ---- */

static bool is_on_host(const struct device *dev, const struct span *block) {
    return heap_is_on_host(block_heap(&dev->heaps, block));
}

/* A move would lose a tag. */
static bool lies_freely(const struct device *dev, const struct span *block) {
    const struct heap *heap = block_heap(&dev->heaps, block);
    return heap_is_on_host(heap) ? !block->block.extra->has_tag
                                 : heap_is_main(heap) && !heap->is_asleep;
}

static kintsu_status check_movable(const struct device *dev, const struct span *block) {
    const struct block_extra *extra = block->block.extra;
    if (!lies_freely(dev, block) || extra->generation || extra->mark_count || extra->share_serial ||
        extra->relocated)
        return fail(KINTSU_ERR_BUSY, "the block at %p may not move", as_pointer(block->addr));
    return KINTSU_OK;
}

static kintsu_status describe(const void *ptr, bool must_be_movable, kintsu_piece *piece) {
    struct device *dev;
    struct span *block;
    TRY(framework_lock_block(ptr, &dev, &block));
    DEVICE_UNLOCKED_AT_END(dev);
    *piece = piece_of_block(dev, block, KINTSU_PIECE_LIVE);
    return must_be_movable ? check_movable(dev, block) : KINTSU_OK;
}

static bool describe_quietly(const void *ptr, bool must_be_movable, kintsu_piece *piece) {
    error_mute();
    kintsu_status status = describe(ptr, must_be_movable, piece);
    error_unmute();
    return status == KINTSU_OK;
}

bool kintsu_framework_describe(const void *ptr, kintsu_piece *block) {
    return describe_quietly(ptr, false, block);
}

bool kintsu_framework_is_movable(const void *ptr, kintsu_piece *block) {
    return describe_quietly(ptr, true, block);
}

struct twin_allocation {
    struct allocation base;
    const void *original;
};

static kintsu_status lock_original(const struct allocation *call, struct target *target) {
    struct span *block;
    TRY(framework_lock_block(((const struct twin_allocation *)call)->original, &target->dev,
                             &block));
    target->use.clock = block->block.clock;
    target->client = CLIENT_FRAMEWORK;
    target->tag = NULL; /* Whatever region the moving thread is in. */
    target->tier = is_on_host(target->dev, block) ? KINTSU_TIER_DEVICE : KINTSU_TIER_HOST;
    return KINTSU_OK;
}

static kintsu_status place_twin(const struct allocation *call, struct target *target,
                                struct span **twin) {
    struct device *dev = target->dev;
    kintsu_request request = call->request;
    if (!spill_is_on(dev)) return KINTSU_ERR_NO_MEMORY;
    request.alignment = dev->memory.host_page_bytes;
    TRY(slab_reserve(&dev->blocks.extras, 1));
    TRY(allocate_block(target, &request, twin));
    struct block_extra *extra = block_extra_of(&dev->blocks, *twin);
    generation_part(extra);
    extra->is_twin = true;
    if (is_on_host(dev, *twin)) dev->spill.twin_bytes += request.size;
    return KINTSU_OK;
}

kintsu_status kintsu_framework_make_twin(const void *ptr, void **twin) {
    kintsu_piece block;
    *twin = NULL;
    TRY(describe(ptr, true, &block));
    struct twin_allocation call = {
        {{.size = block.requested, .site = block.site}, block.stack, lock_original, place_twin},
        ptr};
    return allocate_with_retries(&call.base, twin);
}

static kintsu_status find_twin(const struct device *dev, const void *ptr, struct span **twin) {
    *twin = table_get(&dev->blocks.table, (uintptr_t)ptr);
    if (*twin && block_is_twin(*twin)) return KINTSU_OK;
    return fail(KINTSU_ERR_POINTER, "%p is not a twin", ptr);
}

kintsu_status kintsu_framework_move(void *ptr, void *twin_ptr) {
    struct device *dev;
    struct span *block;
    struct span *twin;
    TRY(framework_lock_block(ptr, &dev, &block));
    DEVICE_UNLOCKED_AT_END(dev);
    TRY(check_movable(dev, block));
    TRY(find_twin(dev, twin_ptr, &twin));
    struct origin origin = *block_origin(block);
    TRY(framework_free(dev, block));
    twin->block.extra->is_twin = false;
    origin_continue(dev, twin, origin);
    if (recorder_is_on()) recorder_arrived(dev, twin, false);
    if (!is_on_host(dev, twin)) return KINTSU_OK;
    struct spill *spill = &dev->spill;
    spill->twin_bytes -= origin.requested;
    spill->most_moved = max_u64(spill->most_moved, spill_bytes(spill) - spill->twin_bytes);
    return KINTSU_OK;
}

kintsu_status kintsu_framework_drop_twin(void *ptr, const kintsu_device_stream *user) {
    LOCK_BLOCK(dev, twin, ptr);
    TRY(find_twin(dev, ptr, &twin));
    if (user) {
        struct stream_use use;
        TRY(framework_resolve(dev, user, &use));
        TRY(block_add_user(dev, twin, use.clock));
    }
    uint64_t host_bytes = is_on_host(dev, twin) ? block_requested(twin) : 0;
    TRY(framework_free(dev, twin));
    dev->spill.twin_bytes -= host_bytes;
    return KINTSU_OK;
}

/* ---- At the same address ---- */

/* NULL unless it is still there and may be relocated. */
static struct span *find_relocatable(const struct device *dev, const void *ptr, uint64_t serial) {
    struct span *block = table_get(&dev->blocks.table, (uintptr_t)ptr);
    const struct origin *origin = block ? block_origin(block) : NULL;
    bool may = origin && origin->serial == serial && lies_freely(dev, block) &&
               !block->block.extra->share_serial && spill_is_on(dev) && !relocate_is_forbidden;
    return may ? block : NULL;
}

/* Waits for the devices, and turns idle pages of the other tier into room. */
static kintsu_status prepare_to_relocate(struct device *dev, bool to_host, uint64_t bytes) {
    if (to_host && pinning_room(dev, device_option(dev, OPT_SPILL)) < bytes)
        TRY(spill_trim(dev, true));
    TRY(spill_measure_device(dev));
    uint64_t missing = to_host ? 0 : excess(dev->memory.reserved + bytes, dev->spill.device_room);
    uint64_t released = 0;
    bool done;
    TRY(pending_synchronize(dev, dev->memory.access_mask, missing ? SCOPE_ALL : SCOPE_VANISHED,
                            &done));
    return release_idle_pages(dev, &dev->heaps.main[HEAP_LARGE], missing, &released);
}

static kintsu_status relocate(struct device *dev, const void *ptr, uint64_t serial, bool to_host,
                              uint64_t *moved) {
    struct span *block = find_relocatable(dev, ptr, serial);
    uint64_t bytes = block ? relocate_wanted(dev, block, to_host) : 0;
    if (!bytes) return KINTSU_OK;
    TRY(prepare_to_relocate(dev, to_host, bytes));
    block = find_relocatable(dev, ptr, serial);
    if (!block) return KINTSU_OK;
    bool was_on_host = block_is_mostly_on_host(&dev->heaps, block);
    kintsu_status status = relocate_block(dev, block, to_host, moved);
    if (recorder_is_on() && was_on_host != block_is_mostly_on_host(&dev->heaps, block))
        recorder_arrived(dev, block, true);
    return status == KINTSU_ERR_NO_MEMORY || status == KINTSU_ERR_BUSY ? KINTSU_OK : status;
}

kintsu_status kintsu_framework_relocate(const void *ptr, uint64_t serial, kintsu_tier tier,
                                        uint64_t *moved) {
    struct device *dev;
    struct span *block;
    *moved = 0;
    kintsu_status status = framework_lock_block(ptr, &dev, &block);
    if (status != KINTSU_OK) return status == KINTSU_ERR_POINTER ? KINTSU_OK : status;
    uint64_t began_ns = timing_steady_ns();
    status = relocate(dev, ptr, serial, tier == KINTSU_TIER_HOST, moved);
    if (*moved) dev->spill.wait_ns += timing_steady_ns() - began_ns;
    spill_report_unlock(dev);
    return status;
}

/* ---- What the copies need ---- */

bool kintsu_framework_exclude_captures(int device) {
    struct device *dev = device_if_open(device);
    if (!dev || !capture_guards_enter(bit(device))) return false;
    DEVICE_LOCKED(dev);
    if (!dev->captures.framework.goes_on && !any_capture_is_announced()) return true;
    capture_guards_leave(bit(device));
    return false;
}

void kintsu_framework_admit_captures(int device) {
    capture_guards_leave(bit(device));
}

kintsu_status kintsu_framework_drain(int device) {
    bool done;
    kintsu_framework_enter();
    LOCK_DEVICE(dev, device);
    return pending_synchronize(dev, dev->memory.access_mask, SCOPE_VANISHED, &done);
}

void kintsu_framework_add_spill_wait(int device, uint64_t ns) {
    struct device *dev = device_if_open(device);
    if (!dev) return;
    DEVICE_LOCKED(dev);
    dev->spill.wait_ns += ns;
}
