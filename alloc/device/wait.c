#include "wait.h"

#include "base/timing.h"
#include "driver/teardown.h"
#include "pool.h"

/* Waits are cut into slices so that one stuck stream does not hide the progress of others. */
#define WAIT_SLICE_NS UINT64_C(1000000)

/* Whether free memory in `heap` can make room for a request in `wanted`, which is NULL for a trim
 * of the device. */
static bool can_help(const struct heap *heap, const struct heap *wanted) {
    if (heap == wanted) return true;
    if (!heap_is_on_device(heap) || (wanted && heap_is_on_host(wanted))) return false;
    return !heap->pool || heap->pool->released;
}

/* Whether a request on `clock` for `heap` can use the free list's pending pieces as they are. */
static bool is_usable_by(const struct free_list *list, const struct stream_clock *clock,
                         const struct heap *heap) {
    return list->clock == clock && (list->heap == heap || (!list->heap->pool && !heap->pool &&
                                                           list->heap->pair == heap->pair));
}

static uint64_t heap_bytes_to_gain(const struct heap *heap, const struct stream_clock *clock,
                                   const struct heap *wanted) {
    if (heap->pool && pool_is_draining(heap->pool))
        return pool_is_named(heap->pool) ? 0 : pool_free_bytes(heap->pool);
    uint64_t bytes = heap->held_bytes;
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        const struct stream_clock *other = list->clock;
        if (other && !other->stalled && other->kind != CLOCK_KEPT && other->kind != CLOCK_CAPTURE &&
            !is_usable_by(list, clock, wanted))
            bytes += free_list_pending_bytes(list);
    }
    return bytes;
}

uint64_t wait_bytes_to_gain(const struct device *dev, const struct stream_clock *clock,
                            const struct heap *heap) {
    uint64_t bytes = 0;
    LIST_EACH(heap, each, &dev->heaps.all, link) {
        /* Another tag's pages change hands only at the limit. */
        if (can_help(each, heap) && each->pair == heap->pair)
            bytes += heap_bytes_to_gain(each, clock, heap);
    }
    return excess(bytes, dev->holds.quarantined_bytes);
}

bool wait_is_thriftier(const struct device *dev, const struct stream_clock *clock,
                       const struct heap *heap, uint64_t size) {
    uint64_t allowed =
        percent_of(blocks_demand(&dev->blocks, size), device_option(dev, OPT_PENDING_PERCENT));
    return wait_bytes_to_gain(dev, clock, heap) > max_u64(allowed, dev->memory.info.granularity);
}

static bool is_worth_waiting_for(const struct device *dev, struct stream_clock *clock,
                                 const struct wait *wait) {
    if (captures_keep(&dev->captures, clock, clock->passed + 1)) return false;
    if (clock->kind == CLOCK_CAPTURE ||
        clock_epoch(clock, clock->passed + 1)->began > wait->began_by)
        return false;
    if (wait->scope == SCOPE_DEVICES) return clock->kind == CLOCK_DEVICE;
    if (wait->scope == SCOPE_VANISHED && (clock->stalled || clock->kind == CLOCK_KEPT))
        return false;
    if (clock->held_until > clock->passed) return true;
    LIST_EACH(free_list, list, &clock->lists, pending.link) {
        if (!can_help(list->heap, wait->heap)) continue;
        if (!is_usable_by(list, wait->own, wait->heap) && free_list_pending_bytes(list))
            return true;
    }
    return false;
}

/* Synchronising is the only way past a kept clock, and past any other that cannot get a fence.
 * Beside a framework, that includes one whose stream is in a capture. */
static kintsu_status may_synchronize(struct device *dev, const struct stream_clock *clock,
                                     enum fence_scope scope, bool *may) {
    bool gets_fence = clock->kind == CLOCK_ATTACHED
                          ? !framework_is_present
                          : clock->kind != CLOCK_KEPT && pending_may_fence_devices(dev);
    *may = false;
    if (scope == SCOPE_VANISHED || gets_fence) return KINTSU_OK;
    return pending_may_synchronize(dev, pending_devices_of(dev, clock), scope, may);
}

static bool is_kept_away(const struct device *dev, const struct stream_clock *clock) {
    for (uint64_t mask = pending_devices_of(dev, clock); mask; mask &= mask - 1)
        if (teardown_keeps_away(lowest_bit(mask))) return true;
    return false;
}

/* Polls the clocks that matter, as far as the wait reaches. Chooses the one with the oldest epoch,
 * counting one that was just waited for as young. Under our lock a teardown may end, or begin
 * and go on, so it is looked for before and after. */
static kintsu_status choose_clock(struct device *dev, const struct wait *wait,
                                  struct stream_clock **chosen, bool *kept_away) {
    uint64_t oldest = UINT64_MAX;
    *chosen = NULL;
    LIST_EACH(stream_clock, clock, &dev->clocks.busy, busy) {
        if (!is_worth_waiting_for(dev, clock, wait)) continue;
        *kept_away |= is_kept_away(dev, clock);
        TRY(pending_poll_clock(dev, clock, wait->scope));
        uint64_t age = max_u64(clock_epoch(clock, clock->passed + 1)->began, clock->last_waited);
        if (age >= oldest || !clock_is_busy(clock)) continue;
        bool can_wait = clock_next_fence(clock) != NULL;
        if (!can_wait) TRY(may_synchronize(dev, clock, wait->scope, &can_wait));
        *kept_away |= is_kept_away(dev, clock);
        if (!can_wait) continue;
        oldest = age;
        *chosen = clock;
    }
    return KINTSU_OK;
}

static kintsu_status wait_for_clock(struct device *dev, struct stream_clock *clock,
                                    enum fence_scope scope) {
    struct driver_event *fence = clock_next_fence(clock);
    clock->last_waited = ++dev->clocks.ticks;
    bool done;
    if (!fence) return pending_synchronize(dev, pending_devices_of(dev, clock), scope, &done);
    /* The event may be recorded again meanwhile, so only the poll that follows is believed. */
    clock->waiters++;
    device_unlock(dev);
    kintsu_status status = dev->driver->event_wait(dev->driver->ctx, fence, WAIT_SLICE_NS, &done);
    device_lock(dev);
    clock->waiters--;
    return status;
}

static void sleep_for_a_slice(struct device *dev) {
    device_unlock(dev);
    timing_sleep_ns(WAIT_SLICE_NS);
    device_lock(dev);
}

kintsu_status wait_briefly(struct device *dev, const struct wait *wait, bool *waited) {
    uint64_t passes = dev->clocks.passes;
    struct stream_clock *clock;
    bool kept_away = false;
    TRY(choose_clock(dev, wait, &clock, &kept_away));
    bool polling_helped = dev->clocks.passes != passes || dev->clocks.holds_may_end;
    *waited = polling_helped || clock || kept_away;
    if (!*waited) return KINTSU_OK;
    if (!polling_helped && clock)
        TRY(wait_for_clock(dev, clock, wait->scope));
    else if (!polling_helped)
        sleep_for_a_slice(dev);
    return pending_poll(dev, SCOPE_STREAMS);
}

kintsu_status wait_for_holds(struct device *dev, const struct heap *heap) {
    TRY(pending_poll(dev, SCOPE_STREAMS));
    uint64_t mask = 0;
    LIST_EACH(block_extra, extra, &dev->holds.list, hold) {
        for (uint32_t i = 0; block_heap(&dev->heaps, extra->block) == heap && i < extra->mark_count;
             i++)
            mask |= bit(extra->marks[i].clock->device);
    }
    bool done;
    return mask ? pending_try_synchronize(dev, mask, SCOPE_VANISHED, &done) : KINTSU_OK;
}

/* A stalled clock is not waited for, so one without a fence might never get one. */
static void give_up(struct device *dev) {
    LIST_EACH(stream_clock, clock, &dev->clocks.busy, busy) {
        clock->stalled = clock_next_fence(clock) != NULL;
    }
    dev->counters.wait_timeouts++;
}

/* A stream can be stuck until this thread goes on, as in a collective, so this wait has an end. */
kintsu_status wait_patiently(struct device *dev, const struct stream_clock *clock,
                             const struct heap *heap, uint64_t *deadline_ns, bool *waited) {
    uint64_t now_ns = dev->driver->now_ns(dev->driver->ctx);
    if (!*deadline_ns) *deadline_ns = now_ns + device_option(dev, OPT_WAIT_TIMEOUT_MS) * 1000000;
    if (now_ns >= *deadline_ns) {
        give_up(dev);
        *waited = false;
        return KINTSU_OK;
    }
    struct wait wait = {
        .scope = SCOPE_VANISHED, .own = clock, .heap = heap, .began_by = UINT64_MAX};
    return wait_briefly(dev, &wait, waited);
}
