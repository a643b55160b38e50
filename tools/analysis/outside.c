/* Memory that the driver counts as used, but that the allocator has not reserved. */
#include "base/bits.h"
#include "findings.h"

/* The context and the libraries load in a few jumps, early on. A leak rises all along. */
enum {
    SLICES = 8,
    LEAST_RISES = 5
};

static uint64_t outside_bytes(const struct gauge *gauge, bool own_process) {
    return excess(own_process ? gauge->process_used : gauge->device_used, gauge->reserved);
}

void find_outside_growth(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    const struct gauge *gauges = device->gauges.items;
    if (!device->gauges.count) return;
    /* Warm-up ends with the first step, or else takes a quarter of the time. */
    uint64_t warm_us =
        analysis->steps.count ? device->events.items[analysis->steps.items[1] - 1].time_us : 0;
    if (!warm_us)
        warm_us =
            gauges->time_us + (gauges[device->gauges.count - 1].time_us - gauges->time_us) / 4;
    uint32_t first = ARRAY_COUNT_BEFORE(device->gauges, item->time_us < warm_us);
    if (device->gauges.count - first < SLICES) return;
    uint32_t own_count = 0;
    for (uint32_t i = first; i < device->gauges.count; i++)
        own_count += gauges[i].process_used != 0;
    bool own_process = own_count >= SLICES;

    /* The two figures of a sample are not read at the same instant, so take each slice's least.
     * Slices are equal in time, since older samples get thinned out. */
    const struct gauge *last = &gauges[device->gauges.count - 1];
    while (own_process && !last->process_used)
        last--;
    while (own_process && !gauges[first].process_used)
        first++;
    uint64_t slice_us = (last->time_us - gauges[first].time_us) / SLICES + 1;
    uint64_t least[SLICES];
    int rises = 0;
    for (uint32_t slice = 0, i = first; slice < SLICES; slice++) {
        least[slice] = UINT64_MAX;
        for (; i < device->gauges.count &&
               (gauges[i].time_us - gauges[first].time_us) / slice_us == slice;
             i++)
            if (!own_process || gauges[i].process_used)
                least[slice] = min_u64(least[slice], outside_bytes(&gauges[i], own_process));
        if (slice && least[slice] == UINT64_MAX) least[slice] = least[slice - 1];
        rises += slice && least[slice] > least[slice - 1];
    }
    uint64_t late_gain = excess(least[SLICES - 1], least[SLICES / 2 - 1]);
    uint64_t gain = excess(least[SLICES - 1], least[0]);
    if (rises < LEAST_RISES || gain < NOTABLE_BYTES || late_gain < gain / 4) return;
    analysis->outside.bytes = max_u64(gain, excess(outside_bytes(last, own_process), least[0]));
    if (own_process) analysis->findings[FINDING_OUTSIDE].bytes = analysis->outside.bytes;
    analysis->outside.seconds = (last->time_us - gauges[first].time_us + 500000) / 1000000;
    analysis->outside.own_process = own_process;
}
