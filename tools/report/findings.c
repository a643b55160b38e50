#include "findings.h"

#include "bits.h"
#include "id_map.h"
#include "units.h"

#include <stdlib.h>

/* Below these, unused memory is the cache that any healthy job has. */
#define NOTABLE_BYTES (64 * MIB)
enum {
    SPLIT_PERCENT = 10,
    UNUSED_PERCENT = 25,
    CHURN_RELEASES = 10
};

const char *const finding_names[FINDING_KINDS] = {[FINDING_FRAGMENTATION] = "fragmentation",
                                                  [FINDING_LEAK] = "leak",
                                                  [FINDING_STRANDED] = "stranded",
                                                  [FINDING_CARRY_OVER] = "carry-over",
                                                  [FINDING_CHURN] = "churn",
                                                  [FINDING_PEAK] = "peak"};

static bool find_peak(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    uint64_t *live = calloc(device->event_count + (size_t)1, sizeof *live);
    if (!live) return false;
    analysis->live_bytes = live;
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        live[life->born] += life->size;
        if (life->died != NEVER) live[life->died] -= life->size;
    }
    uint32_t fullest = 0;
    for (uint32_t moment = 1; moment <= device->event_count; moment++) {
        live[moment] += live[moment - 1];
        if (live[moment] > live[fullest]) fullest = moment;
    }
    analysis->most_live = live[fullest];
    analysis->when = device->failed_at ? AT_FAILURE : device->has_history ? AT_PEAK : AT_SNAPSHOT;
    analysis->moment = device->failed_at     ? device->failed_at
                       : device->has_history ? fullest
                                             : device->event_count;
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        if (is_alive_at(life, analysis->moment))
            finding_add(&analysis->findings[FINDING_PEAK], life->site, life->size);
    }
    return true;
}

/* Holes between steps are harmless if the next step fills them. So they count only if they would
 * have served a request that failed, or if much was unused even at the peak. */
static void find_fragmentation(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    const struct device_sheet *sheet = &device->sheet;
    uint64_t holes = sheet->split + (device->failed_at ? sheet->expandable : 0);
    uint64_t unused = excess(sheet->reserved, analysis->findings[FINDING_PEAK].bytes);
    bool harmful = device->failed_at ? holes >= device->failed_bytes
                                     : device->has_history &&
                                           unused >= percent_of(sheet->reserved, UNUSED_PERCENT);
    if (!harmful || holes < max_u64(NOTABLE_BYTES, percent_of(sheet->reserved, SPLIT_PERCENT)))
        return;
    for (uint32_t i = 0; i < device->spares.count; i++) {
        const struct spare_segment *spare = &device->spares.items[i];
        if (!spare->pooled && spare->pinner != NEVER)
            finding_add(&analysis->findings[FINDING_FRAGMENTATION], spare->pinner,
                        spare->free_bytes);
    }
}

/* One stream's cache is ordinary. Those of the other streams, and the pools, are stranded. */
static bool find_stranded(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    uint64_t *idle = calloc(device->spares.count + (size_t)1, sizeof *idle);
    struct id_map indices = {0};
    bool counted = idle != NULL;
    uint64_t total = 0;
    uint64_t most = 0;
    uint64_t richest = 0;
    for (uint32_t i = 0; counted && i < device->spares.count; i++) {
        const struct spare_segment *spare = &device->spares.items[i];
        uint32_t index = i;
        total += spare->free_bytes;
        if (spare->pooled) continue;
        if (!id_map_get(&indices, spare->stream, &index))
            counted = id_map_put(&indices, spare->stream, i);
        idle[index] += spare->free_bytes;
        if (idle[index] > most) richest = spare->stream;
        most = max_u64(most, idle[index]);
    }
    analysis->idle_streams = (uint32_t)indices.count;
    id_map_destroy(&indices);
    free(idle);
    if (total - most < max_u64(NOTABLE_BYTES, percent_of(device->sheet.reserved, UNUSED_PERCENT)))
        return counted;
    for (uint32_t i = 0; i < device->spares.count; i++) {
        const struct spare_segment *spare = &device->spares.items[i];
        if (spare->pooled || spare->stream != richest)
            finding_add(&analysis->findings[FINDING_STRANDED], spare->site, spare->free_bytes);
    }
    return counted;
}

/* One empty_cache() hands back many segments too, so it takes more than was ever held at once. */
static void find_churn(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    struct finding *churn = &analysis->findings[FINDING_CHURN];
    for (uint32_t i = 0; i < device->releases.count; i++)
        finding_add(churn, device->releases.items[i].site, device->releases.items[i].bytes);
    uint64_t held = max_u64(device->sheet.reserved, analysis->findings[FINDING_PEAK].bytes);
    if (device->releases_before_fetch < CHURN_RELEASES || churn->bytes <= held) churn->bytes = 0;
}

static int largest_first(const void *left, const void *right) {
    const struct holder *a = left;
    const struct holder *b = right;
    if (a->bytes != b->bytes) return a->bytes > b->bytes ? -1 : 1;
    return (a->site > b->site) - (a->site < b->site);
}

static void rank_holders(const struct snapshot *snapshot, struct finding *finding) {
    for (uint32_t i = 0; i < snapshot->sites.count; i++) {
        finding->holders[i].site = &snapshot->sites.items[i];
        if (finding->holders[i].count)
            finding->holders[finding->holder_count++] = finding->holders[i];
    }
    qsort(finding->holders, finding->holder_count, sizeof *finding->holders, largest_first);
}

bool analysis_run(struct analysis *analysis) {
    for (int kind = 0; kind < FINDING_KINDS; kind++) {
        struct finding *finding = &analysis->findings[kind];
        finding->holders =
            calloc(analysis->snapshot->sites.count + (size_t)1, sizeof *finding->holders);
        if (!finding->holders) return false;
    }
    if (!find_peak(analysis) || !find_steps(analysis) || !find_leak(analysis) ||
        !find_carry_over(analysis) || !find_stranded(analysis))
        return false;
    find_fragmentation(analysis);
    find_churn(analysis);
    for (int kind = 0; kind < FINDING_KINDS; kind++)
        rank_holders(analysis->snapshot, &analysis->findings[kind]);
    return true;
}

void analysis_destroy(struct analysis *analysis) {
    for (int kind = 0; kind < FINDING_KINDS; kind++)
        free(analysis->findings[kind].holders);
    free(analysis->live_bytes);
    VECTOR_FREE(analysis->steps);
}
