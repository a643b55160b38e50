/* What is worth saying about one device of a snapshot. */
#ifndef KINTSU_TOOLS_FINDINGS_H
#define KINTSU_TOOLS_FINDINGS_H

#include "snapshot.h"

/* The most urgent first. */
enum finding_kind {
    FINDING_FRAGMENTATION,
    FINDING_LEAK,
    FINDING_STRANDED,
    FINDING_CARRY_OVER,
    FINDING_CHURN,
    FINDING_PEAK,
    FINDING_KINDS
};

extern const char *const finding_names[FINDING_KINDS];

struct holder {
    const struct site *site;
    uint64_t bytes;
    uint32_t count; /* Of blocks, or of segments. */
};

struct finding {
    uint64_t bytes; /* Zero if there is no such finding. */
    uint32_t count;
    struct holder *holders; /* By site while they are counted, and then the largest first. */
    uint32_t holder_count;
};

struct analysis {
    const struct snapshot *snapshot;
    const struct snapshot_device *device;
    uint64_t capacity; /* Zero if it is unknown. */

    uint64_t *live_bytes;   /* After each moment. */
    VECTOR(uint32_t) steps; /* The moment at which each begins. None if no loop was found. */
    struct finding findings[FINDING_KINDS];

    enum {
        AT_SNAPSHOT, /* There is no history. */
        AT_PEAK,
        AT_FAILURE
    } when;
    uint64_t most_live;
    uint32_t moment; /* Of FINDING_PEAK. */

    uint64_t leak_per_step; /* Over the last three quarters of the steps. */
    uint32_t leaking_steps; /* Those that left something behind. */
    uint64_t steps_left;    /* With perfect packing, if the capacity is known. */
    uint32_t idle_streams;
};

/* Set the first three fields, and zero the rest. False if there is no memory; destroy it anyway. */
bool analysis_run(struct analysis *analysis);
void analysis_destroy(struct analysis *analysis);

/* ---- For the analyses ---- */

static inline void finding_add(struct finding *finding, uint32_t site, uint64_t bytes) {
    finding->holders[site].bytes += bytes;
    finding->holders[site].count++;
    finding->bytes += bytes;
    finding->count++;
}

static inline bool is_alive_at(const struct life *life, uint32_t moment) {
    return life->born <= moment && moment < life->died;
}

/* How many steps have begun by `moment`. */
uint32_t step_at(const struct analysis *analysis, uint32_t moment);

/* In this order, and after the peak. */
bool find_steps(struct analysis *analysis);
bool find_leak(struct analysis *analysis);
bool find_carry_over(struct analysis *analysis);

#endif
