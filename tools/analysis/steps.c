/* Finding the steps of a program's main loop, which nothing need mark.
 *
 * The stacks that allocate once a step all recur equally often, at even distances. Among those, the
 * one that finds the least memory live is nearest to where a step begins. */
#include "base/error.h"
#include "findings.h"

#include <stdlib.h>
#include <string.h>

enum {
    MIN_STEPS = 4,
    MAX_GAP_FACTOR = 4, /* Times the mean distance. */
    MAX_HINTS_PER_STEP = 4
};

/* Of the distances, over their mean squared. A few clumps have more. */
#define MAX_VARIANCE 1.5

struct beat {
    uint64_t id;
    uint32_t count, first, last, longest_gap;
    double squared_gaps;
    double live_bytes; /* Summed over its allocations. */
};

struct beats {
    ARRAY32(struct beat) list;
    struct table by_id;
};

/* A trace or an RMM log has no stacks, so sizes stand in for them. In a snapshot they must not: the
 * layers of one forward pass would be taken for steps. */
static uint32_t beat_of(const struct analysis *analysis, const struct life *life) {
    if (!life->born) return 0;
    if (!analysis->device->has_segments && life->stack == STACK_NONE)
        return (uint32_t)mix_bits(life->size) | 1;
    return analysis->snapshot->stacks.list.items[life->stack].beat;
}

/* One line may allocate several times a step, so what was allocated just before tells those apart.
 * Lives that have a beat are in the order of their births. */
static uint64_t beat_id(const struct analysis *analysis, uint32_t index) {
    const struct life *lives = analysis->device->lives.items;
    uint32_t beat = beat_of(analysis, &lives[index]);
    if (!beat) return 0;
    while (index && !lives[--index].born)
        continue;
    return (uint64_t)beat << 32 | lives[index].site;
}

static bool count_beats(const struct analysis *analysis, struct beats *beats) {
    const struct snapshot_device *device = analysis->device;
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        uint64_t id = beat_id(analysis, i);
        uint32_t index = beats->list.count;
        if (!id) continue;
        if (!table_get_index(&beats->by_id, id, &index) &&
            !(table_put_index(&beats->by_id, id, index) &&
              ARRAY_PUSH(beats->list, (struct beat){id, 0, life->born, life->born, 0, 0, 0})))
            return false;
        KINTSU_ASSERT(beats->list.items && index < beats->list.count);
        struct beat *beat = &beats->list.items[index];
        if (life->born - beat->last > beat->longest_gap)
            beat->longest_gap = life->born - beat->last;
        beat->squared_gaps += (double)(life->born - beat->last) * (life->born - beat->last);
        beat->last = life->born;
        beat->count++;
        beat->live_bytes += (double)analysis->live_bytes[life->born - 1];
    }
    return true;
}

/* A loop that ended long before the history did was set-up. */
static bool is_steady(const struct beat *beat, uint32_t end) {
    if (beat->count < MIN_STEPS) return false;
    uint64_t longest = (uint64_t)MAX_GAP_FACTOR * (beat->last - beat->first) / (beat->count - 1);
    double span = beat->last - beat->first;
    if (beat->squared_gaps * (beat->count - 1) > (1 + MAX_VARIANCE) * span * span) return false;
    return beat->longest_gap <= longest && end - beat->last <= longest &&
           beat->last - beat->first >= end / 4;
}

static int by_count(const void *left, const void *right) {
    const struct beat *a = left;
    const struct beat *b = right;
    if (a->count != b->count) return a->count < b->count ? -1 : 1;
    return (a->first > b->first) - (a->first < b->first);
}

/* A history may begin or end inside a step, so counts that differ by one are alike. Of two groups
 * that are as large, the rarer is the outer loop. Gives zero if there is no loop. */
static uint64_t choose_beat(struct beat *beats, uint32_t count) {
    uint32_t best_start = 0;
    uint32_t best_size = 0;
    if (count) qsort(beats, count, sizeof *beats, by_count);
    for (uint32_t start = 0, end = 0; start < count; start++) {
        while (end < count && beats[end].count <= beats[start].count + 1)
            end++;
        if (end - start <= best_size) continue;
        best_start = start;
        best_size = end - start;
    }
    const struct beat *best = NULL;
    for (uint32_t i = best_start; i < best_start + best_size; i++)
        if (!best || beats[i].live_bytes / beats[i].count < best->live_bytes / best->count)
            best = &beats[i];
    return best ? best->id : 0;
}

/* The first step follows set-up, not another step, so its beat may differ. It lies as many
 * allocations from that stack before the second as the second does before the third. */
static bool add_first_step(struct analysis *analysis, uint32_t stack) {
    const struct snapshot_device *device = analysis->device;
    uint32_t *steps = analysis->steps.items;
    uint32_t to_go = 0;
    for (uint32_t i = device->lives.count; i--;) {
        const struct life *life = &device->lives.items[i];
        if (beat_of(analysis, life) != stack || life->born >= steps[1]) continue;
        if (life->born >= steps[0]) {
            to_go++;
        } else if (!--to_go) {
            if (!ARRAY_MAKE_ROOM(analysis->steps, 1U)) return false;
            steps = analysis->steps.items;
            memmove(steps + 1, steps, analysis->steps.count++ * sizeof *steps);
            steps[0] = life->born;
            break;
        }
    }
    return true;
}

static bool find_beats(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    struct beats beats = {0};
    bool done = count_beats(analysis, &beats);
    /* The frees after the last allocation are the program's end, however many it had piled up. */
    uint32_t end = 0;
    for (uint32_t i = 0; i < device->lives.count; i++)
        if (device->lives.items[i].born > end) end = device->lives.items[i].born;
    uint32_t steady = 0;
    for (uint32_t i = 0; i < beats.list.count; i++)
        if (is_steady(&beats.list.items[i], end)) beats.list.items[steady++] = beats.list.items[i];
    uint64_t chosen = choose_beat(beats.list.items, steady);
    ARRAY_FREE(beats.list);
    table_destroy(&beats.by_id);
    for (uint32_t i = 0; done && chosen && i < device->lives.count; i++)
        if (beat_id(analysis, i) == chosen)
            done = ARRAY_PUSH(analysis->steps, device->lives.items[i].born);
    return done && (!chosen || add_first_step(analysis, (uint32_t)(chosen >> 32)));
}

/* In a step, temporaries come and go. Where most blocks outlive the next step too, as in a server
 * that frees in any order, what recurs is only a line that allocates. */
static bool lacks_temporaries(const struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    uint64_t freed = 0;
    uint64_t late = 0;
    for (uint32_t i = 0, step = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        if (!life->born || life->died == NEVER) continue;
        while (step < analysis->steps.count && analysis->steps.items[step] <= life->born)
            step++;
        freed++;
        late += step + 1 < analysis->steps.count && life->died >= analysis->steps.items[step + 1];
    }
    return late > freed - late;
}

bool find_steps(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    bool marked = device->marks.count >= MIN_STEPS;
    if ((!marked || device->marks_are_hints) && !find_beats(analysis)) return false;
    analysis->steps_are_samples =
        !marked && analysis->snapshot->program != PROGRAM_PYTORCH && lacks_temporaries(analysis);
    /* A long evaluation between epochs makes the steps uneven, and leaves the epochs to be found.
     */
    if (!marked || (uint64_t)analysis->steps.count * MAX_HINTS_PER_STEP >= device->marks.count)
        return true;
    analysis->steps.count = 0;
    for (uint32_t i = 0; i < device->marks.count; i++)
        if (!ARRAY_PUSH(analysis->steps, device->marks.items[i])) return false;
    return true;
}

uint32_t step_at(const struct analysis *analysis, uint32_t moment) {
    return ARRAY_COUNT_BEFORE(analysis->steps, *item <= moment);
}
