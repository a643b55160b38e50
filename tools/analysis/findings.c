#include "findings.h"

#include "base/bits.h"

#include <stdlib.h>

enum {
    CHURN_RELEASES = 10
};

const char *const finding_names[FINDING_KINDS] = {[FINDING_FRAGMENTATION] = "fragmentation",
                                                  [FINDING_LEAK] = "leak",
                                                  [FINDING_HOST] = "host-growth",
                                                  [FINDING_SPILL] = "spill",
                                                  [FINDING_OUTSIDE] = "outside-growth",
                                                  [FINDING_STRANDED] = "stranded",
                                                  [FINDING_CARRY_OVER] = "carry-over",
                                                  [FINDING_CHURN] = "churn",
                                                  [FINDING_PEAK] = "peak"};

uint64_t most_live_between(const struct analysis *analysis, uint32_t first, uint32_t end) {
    uint64_t most = 0;
    for (uint32_t moment = first; moment < end && moment <= analysis->device->events.count;
         moment++)
        most = max_u64(most, analysis->live_bytes[moment]);
    return most;
}

/* Libraries try for workspaces that they can do without, and programs catch the error. A failure is
 * beside the point if more was live later, or if four steps followed it. */
static bool failure_matters(const struct analysis *analysis) {
    uint32_t moment = analysis->device->failure.moment;
    if (!moment) return false;
    uint64_t asked = analysis->live_bytes[moment] + analysis->device->failure.bytes;
    return most_live_between(analysis, moment, NEVER) <= asked &&
           analysis->steps.count - step_at(analysis, moment) < 4;
}

static void add_life(uint64_t *changes, const struct life *life) {
    changes[life->born] += life->size;
    if (life->died != NEVER) changes[life->died] -= life->size;
}

uint32_t sum_up(uint64_t *bytes, uint32_t last) {
    uint32_t fullest = 0;
    for (uint32_t moment = 1; moment <= last; moment++) {
        bytes[moment] += bytes[moment - 1];
        if (bytes[moment] > bytes[fullest]) fullest = moment;
    }
    return fullest;
}

static bool count_live_bytes(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    uint64_t *live = calloc(device->events.count + (size_t)1, sizeof *live);
    if (!live) return false;
    analysis->live_bytes = live;
    for (uint32_t i = 0; i < device->lives.count; i++)
        add_life(live, &device->lives.items[i]);
    analysis->moment = sum_up(live, device->events.count);
    analysis->most_live = live[analysis->moment];
    return true;
}

static void find_peak(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    bool shows_peak = device->has_history && !analysis->snapshot->has_only_survivors;
    analysis->when = failure_matters(analysis) ? AT_FAILURE : shows_peak ? AT_PEAK : AT_SNAPSHOT;
    if (analysis->when == AT_FAILURE) analysis->moment = device->failure.moment;
    if (analysis->when == AT_SNAPSHOT) analysis->moment = device->events.count;
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        if (is_alive_at(life, analysis->moment))
            finding_add(&analysis->findings[FINDING_PEAK], life->site, life->size);
    }
}

/* The blocks that were on the host when it had the most. */
static bool find_spill(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    if (!device->spilled.count) return true;
    uint64_t *bytes = calloc(device->events.count + (size_t)1, sizeof *bytes);
    if (!bytes) return false;
    for (uint32_t i = 0; i < device->spilled.count; i++)
        add_life(bytes, &device->lives.items[device->spilled.items[i]]);
    uint32_t moment = sum_up(bytes, device->events.count);
    free(bytes);
    for (uint32_t i = 0; i < device->spilled.count; i++) {
        const struct life *life = &device->lives.items[device->spilled.items[i]];
        if (is_alive_at(life, moment))
            finding_add(&analysis->findings[FINDING_SPILL], life->site, life->size);
    }
    return true;
}

/* kintsu shows stitching as unmaps that are followed at once by maps of the same bytes in all.
 * Nothing goes back to the driver then. Gives the end of the run of releases at `first`. */
static uint32_t end_of_releases(const struct snapshot_device *device, uint32_t first,
                                bool *stitching) {
    uint64_t bytes = 0;
    uint32_t end = first;
    const struct event *events = device->events.items;
    for (; end < device->events.count && events[end].kind == EVENT_RELEASED; end++)
        bytes += device->changes.items[events[end].index].size;
    for (uint32_t i = end; bytes && i < device->events.count && events[i].kind == EVENT_FETCHED;
         i++) {
        const struct segment *segment = &device->changes.items[events[i].index];
        if (!segment->expandable || segment->size > bytes) break;
        bytes -= segment->size;
    }
    *stitching = !bytes;
    return end;
}

/* Whether the event at `index`, after a release, fetches or fails from that release's stack. */
static bool is_retry(const struct snapshot_device *device, uint32_t index) {
    const struct event *events = device->events.items;
    uint32_t stack = device->changes.items[events[index - 1].index].stack;
    if (index + 1 == device->failure.moment) return true;
    return index < device->events.count && events[index].kind == EVENT_FETCHED &&
           device->changes.items[events[index].index].stack == stack;
}

/* One empty_cache() hands back many segments too, so it takes more than was ever held at once.
 * PyTorch also empties its cache by itself at the limit, from the stack that then fetches. Before a
 * failure that is only a symptom. */
static void find_churn(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    const struct event *events = device->events.items;
    struct finding *churn = &analysis->findings[FINDING_CHURN];
    uint32_t before_fetch = 0;
    uint32_t at_limit = 0;
    for (uint32_t i = 0; i < device->events.count; i++) {
        if (events[i].kind == EVENT_FETCHED) before_fetch = churn->count;
        if (events[i].kind != EVENT_RELEASED) continue;
        bool stitching;
        uint32_t end = end_of_releases(device, i, &stitching);
        if (!stitching && is_retry(device, end)) at_limit += end - i;
        for (; !stitching && i < end; i++) {
            const struct segment *segment = &device->changes.items[events[i].index];
            finding_add(churn, analysis->snapshot->stacks.list.items[segment->stack].site,
                        segment->size);
        }
        i = end - 1;
    }
    analysis->churn_is_at_limit = at_limit > churn->count / 2;
    if (before_fetch < CHURN_RELEASES ||
        (analysis->churn_is_at_limit && analysis->when == AT_FAILURE) ||
        churn->bytes <= max_u64(analysis->most_reserved, analysis->most_live))
        churn->bytes = 0;
}

static int largest_first(const void *left, const void *right) {
    const struct holder *a = left;
    const struct holder *b = right;
    if (a->bytes != b->bytes) return a->bytes > b->bytes ? -1 : 1;
    return (a->site > b->site) - (a->site < b->site);
}

static void rank_holders(const struct stacks *stacks, struct finding *finding) {
    for (uint32_t i = 0; i < stacks->sites.count; i++) {
        finding->holders[i].site = &stacks->sites.items[i];
        if (finding->holders[i].count)
            finding->holders[finding->holder_count++] = finding->holders[i];
    }
    qsort(finding->holders, finding->holder_count, sizeof *finding->holders, largest_first);
}

bool analysis_run(struct analysis *analysis) {
    const struct stacks *stacks = &analysis->snapshot->stacks;
    for (int kind = 0; kind < FINDING_KINDS; kind++) {
        struct finding *finding = &analysis->findings[kind];
        finding->holders = calloc(stacks->sites.count, sizeof *finding->holders);
        if (!finding->holders) return false;
    }
    if (!count_live_bytes(analysis) || !find_steps(analysis) ||
        !find_passes(&analysis->passes, analysis->snapshot, analysis->device, analysis->steps.items,
                     analysis->steps.count))
        return false;
    find_peak(analysis);
    find_outlook(analysis);
    /* Each wake would look like carry-over, and each sleep like churn. */
    bool slept = has_slept(analysis->device);
    if (!find_leak(analysis) || !survey_layout(analysis) || !find_forecast(analysis) ||
        (!slept && !find_carry_over(analysis)) || !find_spill(analysis) ||
        !find_host_growth(analysis) || !find_spike(analysis))
        return false;
    find_outside_growth(analysis);
    if (!slept) find_churn(analysis);
    for (int kind = 0; kind < FINDING_KINDS; kind++)
        rank_holders(stacks, &analysis->findings[kind]);
    return true;
}

void analysis_destroy(struct analysis *analysis) {
    for (int kind = 0; kind < FINDING_KINDS; kind++)
        free(analysis->findings[kind].holders);
    free(analysis->live_bytes);
    ARRAY_FREE(analysis->steps);
    ARRAY_FREE(analysis->passes.list);
    ARRAY_FREE(analysis->carried);
}
