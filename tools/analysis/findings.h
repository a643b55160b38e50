/* What is worth saying about one device of a snapshot. */
#ifndef KINTSU_TOOLS_ANALYSIS_FINDINGS_H
#define KINTSU_TOOLS_ANALYSIS_FINDINGS_H

#include "base/units.h"
#include "history/snapshot.h"
#include "passes.h"

/* Below this, unused memory is the cache that any healthy job has. */
#define NOTABLE_BYTES (64 * MIB)

/* PyTorch fetches up to this much more than a request. */
#define LARGE_SEGMENT (20 * MIB)

#define MAX_PINNED_HOLES 10
#define TIMELINE_POINTS 100

/* The most urgent first. */
enum finding_kind {
    FINDING_FRAGMENTATION,
    FINDING_LEAK,
    FINDING_HOST,
    FINDING_SPILL,
    FINDING_OUTSIDE,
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

struct pinned_hole {
    uint64_t address, bytes;
    const struct life *neighbours[2]; /* The older first. The other may be NULL. */
};

struct timeline_point {
    uint32_t moment;
    struct device_sheet sheet;
};

/* k steps after the last, the peak is need + rate * k + bend * k * k. */
struct forecast {
    double need, rate, bend;
};

/* What the program would have gone on to need, had the failed request passed. */
struct outlook {
    enum {
        OUTLOOK_UNKNOWN,
        OUTLOOK_AS_BEFORE, /* An earlier step shows how this one ends. */
        OUTLOOK_CLIMBING   /* The failing stack keeps coming back, to more live memory. */
    } kind;
    uint64_t need; /* Live bytes. At least those at the failure, with the request. */
    uint64_t climb;
    uint32_t repeats;
};

/* Nothing says where a climb ends. An allocator helps only if it allows a quarter more rounds. */
static inline uint32_t rounds_to_allow(const struct outlook *outlook) {
    return (outlook->repeats + 3) / 4;
}

struct analysis {
    const struct snapshot *snapshot;
    const struct snapshot_device *device;
    uint64_t capacity; /* Zero if it is unknown. A failure on a full device tells it. */

    uint64_t *live_bytes;    /* After each moment. */
    ARRAY32(uint32_t) steps; /* The moment at which each begins. None if no loop was found. */
    struct passes passes;
    struct finding findings[FINDING_KINDS];
    ARRAY32(uint32_t) carried; /* The lives of FINDING_CARRY_OVER. */
    bool carried_by_steps;     /* Otherwise, they were found by the passes. */

    enum {
        AT_SNAPSHOT, /* There is no history. */
        AT_PEAK,
        AT_FAILURE
    } when;
    uint64_t most_live, most_reserved;
    uint32_t moment;                                 /* Of FINDING_PEAK. */
    struct device_sheet sheet_then;                  /* At that moment. */
    struct device_sheet sheet_judged;                /* At the failure, or else at the end. */
    struct timeline_point timeline[TIMELINE_POINTS]; /* The fullest of each stretch. */
    uint32_t point_count;
    struct pinned_hole holes[MAX_PINNED_HOLES]; /* The largest first. */
    uint32_t hole_count;
    uint64_t stranded_in_pools;
    bool churn_is_at_limit;
    bool steps_are_samples; /* They can show a leak, but the user would not call them steps. */

    uint64_t leak_per_step;   /* Over the last three quarters of the steps. */
    uint64_t leak_usual_size; /* Of more than half of the blocks. Zero if there is none. */
    uint32_t leaking_steps;   /* Those that left something behind. */
    uint64_t leak_per_set;    /* What each of those left, if they came one set at a time. */
    bool leak_is_earlier_run; /* There were only two, so it is only what the first left. */
    bool leak_piles_up;       /* Otherwise its blocks are only replaced by larger ones. */
    struct forecast forecast; /* Of a leak. */
    struct outlook outlook;   /* After a failure. */

    /* Sites that made lasting blocks once, long ago, and made more by the peak. */
    struct {
        uint64_t older_bytes, newer_bytes;
        uint32_t site, older_step, newer_step; /* Of the largest. */
    } second_set;

    struct {
        uint64_t bytes, seconds;
        bool own_process; /* Otherwise only the whole device was seen, and it is no finding. */
    } outside;

    uint64_t host_per_step;         /* Of FINDING_HOST. Zero if only autograd's graphs show it. */
    uint64_t unclear_host_per_step; /* No finding, since new shapes may explain it. */

    /* The step of the peak or the failure, if it needed far more than the others. */
    struct {
        uint32_t step; /* Or zero. */
        uint64_t need, usual;
    } spike;
};

/* Set the first three fields, and zero the rest. False if there is no memory; destroy it anyway. */
bool analysis_run(struct analysis *analysis);
void analysis_destroy(struct analysis *analysis);

/* A failure has its peak even if nothing was live. */
static inline bool has_finding(const struct analysis *analysis, enum finding_kind kind) {
    return analysis->findings[kind].bytes || (kind == FINDING_PEAK && analysis->when == AT_FAILURE);
}

/* How many steps have begun by `moment`. */
uint32_t step_at(const struct analysis *analysis, uint32_t moment);

/* A year at three steps a second. A forecast beyond that is not worded as a number. */
#define LONGEST_RUN_STEPS UINT64_C(100000000)

/* How many steps after the last a leak takes the live bytes past `room`. */
uint64_t steps_until(const struct forecast *forecast, uint64_t room);

/* What PyTorch could serve, with unused segments handed back. If the capacity is unknown, what it
 * could serve without growing. */
uint64_t largest_fit(const struct analysis *analysis, const struct device_sheet *sheet);

/* ---- For the analyses ---- */

static inline void finding_add(struct finding *finding, uint32_t site, uint64_t bytes) {
    finding->holders[site].bytes += bytes;
    finding->holders[site].count++;
    finding->bytes += bytes;
    finding->count++;
}

/* Turns the change at each moment up to `last` into the total after it. Gives the first moment of
 * the most. */
uint32_t sum_up(uint64_t *bytes, uint32_t last);

/* The most that was live from `first` until before `end`. */
uint64_t most_live_between(const struct analysis *analysis, uint32_t first, uint32_t end);

bool find_steps(struct analysis *analysis);

/* In this order, after the steps and the peak. */
void find_outlook(struct analysis *analysis);
bool find_leak(struct analysis *analysis);
bool survey_layout(struct analysis *analysis);
bool find_forecast(struct analysis *analysis);
bool find_carry_over(struct analysis *analysis);
void find_outside_growth(struct analysis *analysis);
bool find_host_growth(struct analysis *analysis);
bool find_spike(struct analysis *analysis);

#endif
