#include "snapshot.h"

#include <stdlib.h>

uint32_t moment_at_time(const struct snapshot_device *device, uint64_t time_us) {
    return ARRAY_COUNT_BEFORE(device->events, item->time_us < time_us);
}

const struct loan *life_ranges(const struct snapshot_device *device, uint32_t life,
                               struct loan *whole, uint32_t *count) {
    const struct loan *loans = device->loans.items;
    uint32_t before = ARRAY_COUNT_BEFORE(device->loans, item->life < life);
    for (*count = 0; before + *count < device->loans.count && loans[before + *count].life == life;)
        ++*count;
    *whole = (struct loan){device->lives.items[life].address, device->lives.items[life].held, life};
    if (*count) return loans + before;
    *count = 1;
    return whole;
}

void snapshot_destroy(struct snapshot *snapshot) {
    if (!snapshot) return;
    for (int i = 0; i < SNAPSHOT_MAX_DEVICES; i++) {
        struct snapshot_device *device = &snapshot->devices[i];
        ARRAY_FREE(device->segments);
        ARRAY_FREE(device->lives);
        ARRAY_FREE(device->whole_lives);
        ARRAY_FREE(device->events);
        ARRAY_FREE(device->changes);
        ARRAY_FREE(device->loans);
        ARRAY_FREE(device->spilled);
        ARRAY_FREE(device->gauges);
        ARRAY_FREE(device->marks);
    }
    ARRAY_FREE(snapshot->host_samples);
    ARRAY_FREE(snapshot->holders);
    stacks_destroy(&snapshot->stacks);
    free(snapshot);
}
