/* The host's memory, where a process takes more of it step after step. */
#include "base/bits.h"
#include "findings.h"

enum {
    SLICES = 8,
    LEAST_RISES = 7,
    LEAST_STEPS = 32
};

struct slices {
    int64_t bytes[SLICES];
    uint32_t steps;
};

static bool brings_new_size(const struct snapshot_device *device, struct table *sizes,
                            uint32_t *moment, uint64_t until_us, bool *is_new) {
    for (*is_new = false; *moment < device->events.count; ++*moment) {
        const struct event *event = &device->events.items[*moment];
        uint32_t unused;
        if (event->time_us > until_us) break;
        if (event->kind != EVENT_BORN) continue;
        uint64_t size = device->lives.items[event->index].size;
        if (table_get_index(sizes, size, &unused)) continue;
        *is_new = true;
        if (!table_put_index(sizes, size, 0)) return false;
    }
    return true;
}

static void add_to_slice(struct slices *slices, uint64_t index, int64_t change, uint32_t steps) {
    slices->bytes[index] = (int64_t)((uint64_t)slices->bytes[index] + (uint64_t)change);
    slices->steps += steps;
}

/* Gives the growth of each slice of the samples from `first` on. Libraries keep a plan for each
 * shape that they meet, so `sure` leaves out each stretch that brings a new size of request. */
static bool cut_into_slices(const struct analysis *analysis, uint32_t first, struct slices *all,
                            struct slices *sure) {
    const struct host_sample *samples = analysis->snapshot->host_samples.items;
    uint32_t count = analysis->snapshot->host_samples.count;
    struct table sizes = {0};
    bool done = true;
    bool is_new;
    for (uint32_t i = 0, moment = 0; done && i < count; i++) {
        done = brings_new_size(analysis->device, &sizes, &moment, samples[i].time_us, &is_new);
        if (i <= first) continue;
        int64_t change = (int64_t)samples[i].bytes - (int64_t)samples[i - 1].bytes;
        uint64_t index = (uint64_t)(i - first - 1) * SLICES / (count - first - 1);
        uint32_t steps = samples[i].steps - samples[i - 1].steps;
        add_to_slice(all, index, change, steps);
        /* What is given back always counts, or a buffer that comes and goes would add up. */
        if (!is_new || change <= 0) add_to_slice(sure, index, change, steps);
    }
    table_destroy(&sizes);
    return done;
}

/* The bytes a step, if it rises nearly all along and does not level off. Otherwise zero. */
static uint64_t steady_rise(const struct snapshot *snapshot, const struct slices *slices,
                            uint64_t gain) {
    double halves[2] = {0};
    int rises = 0;
    for (int i = 0; i < SLICES; i++) {
        halves[i >= SLICES / 2] += (double)slices->bytes[i];
        rises += slices->bytes[i] > 0;
    }
    double counted = halves[0] + halves[1];
    bool is_notable = snapshot->graph_bytes ? counted > 0 : counted >= (double)NOTABLE_BYTES;
    if (slices->steps < LEAST_STEPS || rises < LEAST_RISES || !is_notable ||
        halves[1] < halves[0] / 2 || counted > (double)gain)
        return 0;
    return (uint64_t)(counted / slices->steps);
}

/* The first quarter may be warm-up. */
bool find_host_growth(struct analysis *analysis) {
    const struct snapshot *snapshot = analysis->snapshot;
    const struct host_sample *samples = snapshot->host_samples.items;
    uint32_t count = snapshot->host_samples.count;
    uint32_t first = count / 4;
    struct slices all = {0};
    struct slices sure = {0};
    struct finding *finding = &analysis->findings[FINDING_HOST];
    finding->bytes = snapshot->graph_bytes;
    if (count - first <= 2 * SLICES) return true;
    if (!cut_into_slices(analysis, first, &all, &sure)) return false;
    uint64_t gain = excess(samples[count - 1].bytes, samples[first].bytes);
    analysis->host_per_step = steady_rise(snapshot, &sure, gain);
    if (analysis->host_per_step)
        finding->bytes = gain + analysis->host_per_step * samples[first].steps;
    else if (!finding->bytes)
        analysis->unclear_host_per_step = steady_rise(snapshot, &all, gain);
    return true;
}
