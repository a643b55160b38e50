#include "pending.h"

#include "block.h"
#include "streams.h"
#include "teardown.h"

/* How long an unannounced capture is taken to go on when its stream is not seen again. */
#define LOOSE_CAPTURE_NS UINT64_C(10000000000)

static bool loose_capture_goes_on(struct device *dev) {
    struct loose_capture *loose = &dev->loose_capture;
    if (loose->stream && dev->driver->now_ns(dev->driver->ctx) > loose->until_ns)
        loose->stream = NULL;
    return loose->stream != NULL;
}

void pending_note_capture(struct device *dev, kintsu_stream stream, bool unannounced) {
    struct loose_capture *loose = &dev->loose_capture;
    if (unannounced)
        *loose = (struct loose_capture){stream, pthread_self(),
                                        dev->driver->now_ns(dev->driver->ctx) + LOOSE_CAPTURE_NS};
    else if (loose_capture_goes_on(dev) && stream_is_same(loose->stream, loose->thread, stream))
        loose->stream = NULL;
}

kintsu_status pending_any_lasting_captured(struct device *dev, bool *any) {
    uint64_t capture = 0;
    LIST_EACH(lane, lane, &dev->lasting_lanes, lasting) {
        TRY(streams_check_attachment(dev, lane));
        if (lane->kind == LANE_ATTACHED)
            TRY(dev->driver->stream_capture(dev->driver->ctx, dev->index, lane->handle, &capture));
        if (capture) break;
    }
    *any = capture != 0;
    return KINTSU_OK;
}

bool pending_is_kept_away(const struct device *dev, int device) {
    return teardown_keeps_away(device) || teardown_keeps_away(dev->index);
}

kintsu_status pending_may_disturb(struct device *dev, int device, enum reach reach, bool *may) {
    *may = false;
    if (pending_is_kept_away(dev, device)) return KINTSU_OK;
    uint64_t capture; /* That of any blocking stream shows on the legacy one. */
    TRY(dev->driver->stream_capture(dev->driver->ctx, device, STREAM_LEGACY, &capture));
    bool lasting_captured = false;
    if (!capture) TRY(pending_any_lasting_captured(dev, &lasting_captured));
    *may = !capture && !lasting_captured && (reach == REACH_ALL || !loose_capture_goes_on(dev));
    return KINTSU_OK;
}

static kintsu_status fence_through_device(struct device *dev, struct lane *lane, enum reach reach) {
    bool may = false;
    if (dev->info.has_device_events && lane_latest_state(lane) == EPOCH_UNFENCED)
        TRY(pending_may_disturb(dev, lane->device, reach, &may));
    return may ? lane_fence_device(dev, lane) : KINTSU_OK;
}

/* An event on the legacy stream makes later work on each blocking stream wait for earlier work on
 * all the others. So it is left to the next call that names that stream, or to one that is about to
 * wait for the event anyway. */
static kintsu_status fence_legacy(struct device *dev, struct lane *lane, enum reach reach) {
    uint64_t capture;
    bool idle;
    TRY(dev->driver->stream_capture(dev->driver->ctx, lane->device, STREAM_LEGACY, &capture));
    if (capture) return KINTSU_OK;
    TRY(dev->driver->stream_is_idle(dev->driver->ctx, lane->device, STREAM_LEGACY, &idle));
    dev->legacy_wants_fence = !idle && reach != REACH_ALL;
    if (idle) lane_pass(dev, lane, lane->open);
    if (idle || reach < REACH_VANISHED) return KINTSU_OK;
    return reach == REACH_ALL ? lane_fence(dev, lane) : fence_through_device(dev, lane, reach);
}

/* Asking whether it is idle would not do: a blocking stream says so while it waits for the legacy
 * one. */
kintsu_status pending_fence_attached(struct device *dev, struct lane *lane) {
    uint64_t capture;
    TRY(streams_check_attachment(dev, lane));
    if (lane->kind != LANE_ATTACHED) return KINTSU_OK;
    TRY(dev->driver->stream_capture(dev->driver->ctx, lane->device, lane->handle, &capture));
    return capture ? KINTSU_OK : lane_fence(dev, lane);
}

static enum reach reach_needed(const struct lane *lane) {
    static const enum reach by_kind[] = {[LANE_ATTACHED] = REACH_STREAMS,
                                         [LANE_PLAIN] = REACH_VANISHED,
                                         [LANE_DEVICE] = REACH_DEVICES,
                                         [LANE_WIDE] = REACH_WIDE,
                                         [LANE_KEPT] = REACH_KEPT};
    return by_kind[lane->kind];
}

kintsu_status pending_poll_lane(struct device *dev, struct lane *lane, enum reach reach) {
    if (lane->kind == LANE_CAPTURE || teardown_keeps_away(lane->device)) return KINTSU_OK;
    if (lane_wants_fence(lane) && reach >= reach_needed(lane) && gates_enter(bit(lane->device))) {
        kintsu_status status = lane == dev->legacy ? fence_legacy(dev, lane, reach)
                               : lane->kind == LANE_ATTACHED
                                   ? pending_fence_attached(dev, lane)
                                   : fence_through_device(dev, lane, reach);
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

void pending_poll_quietly(struct device *dev, enum reach reach) {
    error_mute();
    (void)pending_poll(dev, reach);
    error_unmute();
}

static bool is_covered(const struct lane *lane, uint64_t mask, enum reach reach) {
    return (mask & bit(lane->device)) && lane->kind != LANE_CAPTURE && reach >= reach_needed(lane);
}

kintsu_status pending_synchronize(struct device *dev, uint64_t mask, enum reach reach) {
    LIST_EACH(lane, lane, &dev->busy_lanes, busy) {
        if (is_covered(lane, mask, reach)) (void)lane_seal(dev, lane);
    }
    uint64_t started = dev->ticks;
    kintsu_status status = KINTSU_OK;
    device_unlock(dev);
    for (uint64_t rest = mask; rest && status == KINTSU_OK; rest &= rest - 1)
        status = dev->driver->synchronize(dev->driver->ctx, lowest_bit(rest));
    gates_leave(mask);
    device_lock(dev);
    TRY(status);
    LIST_EACH(lane, lane, &dev->busy_lanes, busy) {
        uint64_t epoch = lane->passed;
        while (epoch + 1 < lane->open && lane_epoch(lane, epoch + 1)->sealed <= started)
            epoch++;
        if (is_covered(lane, mask, reach)) lane_pass(dev, lane, epoch);
    }
    if (dev->holds_may_end) blocks_end_holds(dev);
    return KINTSU_OK;
}

kintsu_status pending_try_synchronize(struct device *dev, uint64_t mask, bool *done) {
    *done = gates_enter(mask);
    if (!*done) return KINTSU_OK;
    kintsu_status status = KINTSU_OK;
    for (uint64_t rest = mask; rest && *done && status == KINTSU_OK; rest &= rest - 1)
        status = pending_may_disturb(dev, lowest_bit(rest), REACH_KEPT, done);
    if (status == KINTSU_OK && *done)
        status = pending_synchronize(dev, mask, REACH_KEPT);
    else
        gates_leave(mask);
    if (status != KINTSU_OK) *done = false;
    return status;
}
