/* Statistics and walks, for the user. */
#include "base/host.h"
#include "base/sized.h"
#include "device/backup.h"
#include "device/block.h"
#include "device/pending.h"
#include "device/pool.h"
#include "device/sheet.h"
#include "device/sleep.h"
#include "process/core.h"

static kintsu_status read_stats(struct device *dev, void *data) {
    uint64_t free_bytes;
    TRY(pending_poll(dev, SCOPE_STREAMS));
    queue_flush_quietly(&dev->memory.queue);
    TRY(dev->driver->free_bytes(dev->driver->ctx, dev->index, &free_bytes));
    struct sheet_count count = sheet_count(dev);
    kintsu_stats *stats = data;
    *stats = (kintsu_stats){
        .struct_size = sizeof *stats,
        .now = count.sheet,
        .at_peak = dev->counters.at_peak,
        .peak_requested = dev->blocks.peak_requested,
        .peak_allocated = dev->blocks.peak_allocated,
        .limit = dev->memory.limit == UINT64_MAX ? 0 : dev->memory.limit,
        .device_total = dev->memory.info.total_bytes,
        .device_free = free_bytes,
        .outside = excess(dev->memory.info.total_bytes, free_bytes + dev->memory.reserved),
        .live_blocks = dev->blocks.table.count - dev->blocks.asleep_count,
        .peak_live_blocks = dev->blocks.peak_blocks,
        .stitched_blocks = count.stitched_blocks,
        .inactive_blocks = count.inactive_blocks,
        .split_blocks = count.split_blocks,
        .pending_blocks = count.pending_blocks,
        .cached_views = dev->views.idle_count,
        .allocations = dev->blocks.allocations,
        .frees = dev->blocks.allocations - dev->blocks.table.count,
        .out_of_memory_errors = dev->counters.out_of_memory_errors,
        .waits = dev->counters.waits,
        .wait_timeouts = dev->counters.wait_timeouts,
        .views_built = dev->views.built,
        .views_reused = dev->views.reused,
        .create_calls = dev->memory.queue.create_calls,
        .release_calls = dev->memory.queue.release_calls,
        .map_calls = dev->memory.queue.map_calls,
        .unmap_calls = dev->memory.queue.unmap_calls,
        .set_access_calls = dev->memory.queue.set_access_calls,
        .event_records = dev->clocks.event_records,
        .spilled = spill_bytes(&dev->spill),
        .peak_spilled = dev->spill.peak_requested,
        .pinned = spill_pinned(&dev->spill),
        .peak_pinned = dev->spill.peak_pinned,
        .spilled_blocks = dev->spill.blocks,
        .spills = dev->spill.spills,
        .spill_wait_ns = dev->spill.wait_ns,
        .asleep = dev->blocks.asleep_requested,
        .asleep_blocks = dev->blocks.asleep_count,
        .to_wake = sleep_bytes(dev, NULL),
        .backup = backups_bytes(dev),
    };
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (!heap->is_asleep) stats->pages += heap->pages.count;
    }
    return KINTSU_OK;
}

kintsu_status kintsu_get_stats(int device, kintsu_stats *out) {
    TRY(SIZED_CHECK(out, kintsu_stats));
    kintsu_stats stats = {.struct_size = sizeof stats};
    TRY(core_if_open(&device, read_stats, &stats));
    stats.device = device;
    sized_write(out, &stats);
    return KINTSU_OK;
}

static kintsu_status reset_peaks(struct device *dev, void *unused) {
    (void)unused;
    dev->blocks.high_water = blocks_demand(&dev->blocks, 0);
    dev->blocks.peak_requested = dev->blocks.requested;
    dev->blocks.peak_allocated = dev->blocks.allocated;
    dev->blocks.peak_blocks = dev->blocks.table.count;
    dev->spill.peak_requested = spill_bytes(&dev->spill);
    dev->spill.peak_pinned = spill_pinned(&dev->spill);
    dev->counters.at_peak = sheet_now(dev);
    return KINTSU_OK;
}

kintsu_status kintsu_reset_peaks(int device) {
    return core_if_open(&device, reset_peaks, NULL);
}

/* The visitor runs without the lock, so it is shown a copy. */
struct snapshot {
    const struct device *dev;
    ARRAY(kintsu_range) ranges;
    kintsu_status status;
};

static kintsu_range *next_range(struct snapshot *snapshot) {
    if (snapshot->status == KINTSU_OK)
        snapshot->status = ARRAY_RESERVE(snapshot->ranges, snapshot->ranges.count + 1);
    return snapshot->status == KINTSU_OK ? &snapshot->ranges.items[snapshot->ranges.count++] : NULL;
}

static void copy_range(const struct sheet_range *range, void *user) {
    struct snapshot *snapshot = user;
    kintsu_range *copy = next_range(snapshot);
    if (!copy) return;
    if (range->kind == KINTSU_RANGE_LIVE) {
        block_describe(snapshot->dev, range->span, copy);
        return;
    }
    *copy = (kintsu_range){
        .struct_size = sizeof *copy,
        .kind = range->kind,
        .base = as_pointer(range->start),
        .size = range->end - range->start,
        .rounded_size = range->end - range->start,
        .pool = range->heap->pool ? range->heap->pool->id : 0,
        .device = snapshot->dev->index,
        .on_host = heap_is_on_host(range->heap),
        .asleep = range->heap->is_asleep,
    };
}

static kintsu_status take_snapshot(struct device *dev, void *data) {
    struct snapshot *snapshot = data;
    snapshot->dev = dev;
    TRY(pending_poll(dev, SCOPE_STREAMS));
    sheet_walk(&dev->heaps, copy_range, snapshot);
    TABLE_EACH(span, block, &dev->blocks.table) {
        kintsu_range *copy = block_view(block) ? next_range(snapshot) : NULL;
        if (copy) block_describe(dev, block, copy);
    }
    return snapshot->status;
}

kintsu_status kintsu_walk(int device, kintsu_visitor visit, void *user) {
    if (!visit) return fail(KINTSU_ERR_ARGUMENT, "the visitor is NULL");
    struct snapshot snapshot = {0};
    kintsu_status status = core_if_open(&device, take_snapshot, &snapshot);
    for (size_t i = 0; status == KINTSU_OK && i < snapshot.ranges.count; i++)
        if (!visit(&snapshot.ranges.items[i], user)) break;
    host_free(snapshot.ranges.items);
    return status;
}
