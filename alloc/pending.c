#include "pending.h"

#include "block.h"
#include "gate.h"
#include "pool.h"

/* Waits are cut into slices so that one stuck stream does not hide the progress of others. */
#define WAIT_SLICE_NS UINT64_C(1000000)

static bool within_reach(const struct lane *lane, enum reach reach) {
    switch (lane->kind) {
    case LANE_ATTACHED:
    case LANE_DEVICE:
        return true;
    case LANE_PLAIN:
        return reach == REACH_ALL || (reach == REACH_VANISHED && !lane->may_be_capturing);
    case LANE_KEPT:
        return reach == REACH_ALL;
    default:
        return false;
    }
}

/* Whether a capture that nobody announced shows on the stream, which stands for the whole device if
 * it is the legacy one. */
static kintsu_status find_capture(const struct device *dev, const struct lane *lane, bool *found) {
    uint64_t capture;
    TRY(dev->driver->stream_capture(dev->driver->ctx, lane->device,
                                    lane->kind == LANE_ATTACHED ? lane->handle : STREAM_LEGACY,
                                    &capture));
    *found = capture != 0;
    return KINTSU_OK;
}

/* Inside the lane's gate. */
static kintsu_status fence_from_outside(struct device *dev, struct lane *lane) {
    bool capturing;
    TRY(find_capture(dev, lane, &capturing));
    if (capturing) return KINTSU_OK;
    if (lane->kind != LANE_ATTACHED)
        return dev->info.has_device_events ? lane_fence(dev, lane, true) : KINTSU_OK;
    /* An event on the legacy stream would make the blocking streams wait for each other. Any other
     * stream can claim to be idle while it waits for the legacy one, so only an event is believed.
     */
    bool idle = false;
    if (lane->handle == STREAM_LEGACY)
        TRY(dev->driver->stream_is_idle(dev->driver->ctx, lane->device, lane->handle, &idle));
    if (!idle) return lane_fence(dev, lane, false);
    lane_pass(dev, lane, lane->open);
    return KINTSU_OK;
}

kintsu_status pending_poll_lane(struct device *dev, struct lane *lane, enum reach reach) {
    if (lane_epoch(lane, lane->open)->state == EPOCH_UNFENCED && within_reach(lane, reach) &&
        gates_enter(bit(lane->device))) {
        kintsu_status status = fence_from_outside(dev, lane);
        gates_leave(bit(lane->device));
        TRY(status);
    }
    return lane_poll(dev, lane);
}

kintsu_status pending_poll(struct device *dev, enum reach reach) {
    LIST_EACH(lane, lane, &dev->busy_lanes, busy) {
        TRY(pending_poll_lane(dev, lane, reach));
    }
    if (dev->holds_may_end) blocks_end_holds(dev);
    dev->holds_polled_at = dev->hold_count;
    return KINTSU_OK;
}

/* Whether a request on `lane` for `heap` can use the shelf's pending pieces as they are. */
static bool is_usable_by(const struct shelf *shelf, const struct lane *lane,
                         const struct heap *heap) {
    return shelf->lane == lane && (shelf->heap == heap || (!shelf->heap->pool && !heap->pool));
}

static uint64_t heap_pending_bytes_for(const struct heap *heap, const struct lane *lane,
                                       const struct heap *wanted) {
    if (heap->pool && pool_is_draining(heap->pool)) return pool_free_bytes(heap->pool);
    uint64_t bytes = heap->held_bytes;
    LIST_EACH(shelf, shelf, &heap->shelves, heap_link) {
        const struct lane *other = shelf->lane;
        if (other && !other->stalled && other->kind != LANE_KEPT && other->kind != LANE_CAPTURE &&
            !is_usable_by(shelf, lane, wanted))
            bytes += shelf_pending_bytes(shelf);
    }
    return bytes;
}

uint64_t pending_bytes_for(const struct device *dev, const struct lane *lane,
                           const struct heap *heap) {
    uint64_t bytes = 0;
    LIST_EACH(heap, each, &dev->heaps, link) {
        if (!each->pool || each->pool->released || each == heap)
            bytes += heap_pending_bytes_for(each, lane, heap);
    }
    return bytes;
}

static bool holds_memory_back(const struct lane *lane, const struct wait *wait) {
    if (wait->devices_only && lane->kind != LANE_DEVICE) return false;
    if (lane->held_until > lane->passed || wait->devices_only) return true;
    LIST_EACH(shelf, shelf, &lane->shelves, lane_link) {
        const struct pool *pool = shelf->heap->pool;
        if (pool && !pool->released && shelf->heap != wait->heap) continue;
        if (!is_usable_by(shelf, wait->own, wait->heap) && shelf_pending_bytes(shelf)) return true;
    }
    return false;
}

/* The lane's oldest fence, or NULL. */
static struct driver_event *oldest_fence(struct lane *lane) {
    for (uint64_t number = lane->passed + 1; number <= lane->open; number++)
        if (lane_epoch(lane, number)->state == EPOCH_FENCED) return lane_epoch(lane, number)->event;
    return NULL;
}

/* Without device events, synchronising is the only way past a lane that has no good handle. It has
 * no timeout, so it is for the last resort and for what kintsu_free would have waited for. */
static kintsu_status may_synchronize(const struct device *dev, const struct lane *lane,
                                     const struct wait *wait, bool *may) {
    *may = false;
    if (wait->reach != REACH_ALL && !wait->devices_only) return KINTSU_OK;
    if (dev->info.has_device_events || lane->kind == LANE_ATTACHED || lane->kind == LANE_CAPTURE ||
        gate_is_shut(lane->device))
        return KINTSU_OK;
    bool capturing;
    TRY(find_capture(dev, lane, &capturing));
    *may = !capturing;
    return KINTSU_OK;
}

/* The lane with the oldest epoch, counting one that was just waited for as young. */
static kintsu_status choose_lane(struct device *dev, const struct wait *wait,
                                 struct lane **chosen) {
    uint64_t oldest = UINT64_MAX;
    *chosen = NULL;
    LIST_EACH(lane, lane, &dev->busy_lanes, busy) {
        uint64_t began = lane_epoch(lane, lane->passed + 1)->began;
        uint64_t age = max_u64(began, lane->last_waited);
        if (age >= oldest || began > wait->began_by || !holds_memory_back(lane, wait)) continue;
        if (wait->reach != REACH_ALL && !wait->devices_only &&
            (lane->stalled || lane->kind == LANE_KEPT))
            continue;
        bool can_wait = oldest_fence(lane) != NULL;
        if (!can_wait) TRY(may_synchronize(dev, lane, wait, &can_wait));
        if (!can_wait) continue;
        oldest = age;
        *chosen = lane;
    }
    return KINTSU_OK;
}

static kintsu_status wait_for_lane(struct device *dev, struct lane *lane) {
    const struct driver *driver = dev->driver;
    struct driver_event *fence = oldest_fence(lane);
    kintsu_status status;
    if (fence) {
        /* The event may be recorded again meanwhile, so only the poll that follows is believed. */
        bool done;
        device_unlock(dev);
        status = driver->event_wait(driver->ctx, fence, WAIT_SLICE_NS, &done);
        device_lock(dev);
        return status;
    }
    if (!gates_enter(bit(lane->device))) return KINTSU_OK;
    (void)lane_seal(lane);
    uint64_t sealed = lane->open - 1;
    device_unlock(dev);
    status = driver->synchronize(driver->ctx, lane->device);
    gates_leave(bit(lane->device));
    device_lock(dev);
    if (status == KINTSU_OK) lane_pass(dev, lane, sealed);
    return status;
}

kintsu_status pending_wait(struct device *dev, const struct wait *wait, bool *waited) {
    /* The first poll may reach further than the caller's did, and that may be enough. */
    uint64_t passes = dev->passes;
    TRY(pending_poll(dev, wait->reach));
    *waited = dev->passes != passes;
    if (*waited) return KINTSU_OK;

    struct lane *lane;
    TRY(choose_lane(dev, wait, &lane));
    if (!lane) return KINTSU_OK;
    *waited = true;
    lane->last_waited = ++dev->ticks;
    lane->waiters++;
    kintsu_status status = wait_for_lane(dev, lane);
    lane->waiters--;
    TRY(status);
    return pending_poll(dev, wait->reach);
}

void pending_give_up(struct device *dev) {
    LIST_EACH(lane, lane, &dev->busy_lanes, busy) {
        lane->stalled = true;
    }
    dev->wait_timeouts++;
}
