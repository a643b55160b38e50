#include "snapshot.h"

#include <stdlib.h>

uint32_t moment_at_time(const struct snapshot_device *device, uint64_t time_us) {
    uint32_t low = 0;
    for (uint32_t high = device->events.count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (device->events.items[middle].time_us < time_us)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void snapshot_destroy(struct snapshot *snapshot) {
    if (!snapshot) return;
    for (int i = 0; i < SNAPSHOT_MAX_DEVICES; i++) {
        struct snapshot_device *device = &snapshot->devices[i];
        VECTOR_FREE(device->segments);
        VECTOR_FREE(device->lives);
        VECTOR_FREE(device->events);
        VECTOR_FREE(device->changes);
        VECTOR_FREE(device->gauges);
        VECTOR_FREE(device->marks);
    }
    stacks_destroy(&snapshot->stacks);
    free(snapshot);
}
