/* What outlives its step: for good, as a leak, or until the next one. */
#include "bits.h"
#include "findings.h"

#include <stdlib.h>

enum {
    SAMPLES = 13, /* Before steps that are spread evenly over the last three quarters. */
    QUARTER = 4,  /* In samples. */
    CARRY_OVER_PERCENT = 5
};

struct course {
    uint64_t bytes[SAMPLES];
    uint32_t blocks[SAMPLES];
    bool survivor_in_quarter[3];
    bool leaks;
};

/* The first quarter may be warm-up. In each of the others, more must be left than before, and some
 * of it for good. A cache that is full, or a list that is cleared now and then, fails one of these.
 */
static bool gains_blocks(const struct course *course) {
    for (int quarter = 0; quarter < 3; quarter++)
        if (!course->survivor_in_quarter[quarter] ||
            course->blocks[(quarter + 1) * QUARTER] <= course->blocks[quarter * QUARTER])
            return false;
    return true;
}

/* As under repeated torch.cat. Varying shapes do not rise twelve times in a row. */
static bool gains_bytes(const struct course *course) {
    for (int i = 1; i < SAMPLES; i++)
        if (course->bytes[i] <= course->bytes[i - 1]) return false;
    return true;
}

static void follow(const struct life *life, const uint32_t *moments, struct course *course) {
    for (int i = 0; i < SAMPLES; i++) {
        if (!is_alive_at(life, moments[i])) continue;
        course->bytes[i] += life->size;
        course->blocks[i]++;
        if (i && life->died == NEVER && life->born > moments[i - 1])
            course->survivor_in_quarter[(i - 1) / QUARTER] = true;
    }
}

static void count_leaked(struct analysis *analysis, const struct course *courses) {
    const struct snapshot_device *device = analysis->device;
    uint32_t latest_step = 0;
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        if (life->died != NEVER || !courses[life->site].leaks) continue;
        finding_add(&analysis->findings[FINDING_LEAK], life->site, life->size);
        uint32_t step = step_at(analysis, life->born);
        analysis->leaking_steps += step > latest_step;
        if (step > latest_step) latest_step = step;
    }
}

bool find_leak(struct analysis *analysis) {
    const struct snapshot *snapshot = analysis->snapshot;
    const struct snapshot_device *device = analysis->device;
    if (!analysis->steps.count) return true;
    uint32_t last = analysis->steps.count - 1;
    uint32_t first = last > 3 ? last / 4 : 0;
    uint32_t steps[SAMPLES];
    uint32_t moments[SAMPLES];
    for (uint32_t i = 0; i < SAMPLES; i++) {
        steps[i] = first + (uint32_t)((uint64_t)(last - first) * i / (SAMPLES - 1));
        moments[i] = analysis->steps.items[steps[i]] - 1;
    }
    struct course *courses = calloc(snapshot->sites.count + (size_t)1, sizeof *courses);
    if (!courses) return false;
    struct course *older = &courses[snapshot->sites.count];
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        follow(life, moments, life->born ? &courses[life->site] : older);
    }
    /* A block from before the history has no site, so what only replaces it would seem to be new.
     */
    uint32_t replaced = older->blocks[0] - older->blocks[SAMPLES - 1];
    uint64_t gain = 0;
    uint64_t late_gain = 0;
    for (uint32_t i = 0; i < snapshot->sites.count; i++) {
        struct course *course = &courses[i];
        uint64_t new_blocks = excess(course->blocks[SAMPLES - 1], course->blocks[0]);
        if (new_blocks && new_blocks <= replaced) continue;
        /* Inside a module, one tensor that grows is a KV cache. */
        course->leaks =
            gains_blocks(course) || (!snapshot->sites.items[i].in_module && gains_bytes(course));
        if (!course->leaks) continue;
        gain += excess(course->bytes[SAMPLES - 1], course->bytes[0]);
        late_gain += excess(course->bytes[SAMPLES - 1], course->bytes[SAMPLES - 1 - QUARTER]);
    }
    count_leaked(analysis, courses);
    free(courses);
    analysis->leak_per_step = gain / (last - first);
    uint64_t late_rate = late_gain / (last - steps[SAMPLES - 1 - QUARTER]);
    uint64_t needed = analysis->findings[FINDING_PEAK].bytes + device->failed_bytes;
    analysis->steps_left = excess(analysis->capacity, needed) / max_u64(late_rate, 1);
    return true;
}

/* A block that is still live at the end counts only if others from its site died in the next step.
 */
bool find_carry_over(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    struct finding *carried = &analysis->findings[FINDING_CARRY_OVER];
    uint32_t step = step_at(analysis, analysis->moment);
    if (step < 2) return true;
    uint32_t *precedents = calloc(analysis->snapshot->sites.count + (size_t)1, sizeof *precedents);
    if (!precedents) return false;
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        if (life->born && life->died != NEVER)
            precedents[life->site] +=
                step_at(analysis, life->died) == step_at(analysis, life->born) + 1;
    }
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        if (is_alive_at(life, analysis->moment) && precedents[life->site] >= 2 &&
            step_at(analysis, life->born) == step - 1 &&
            (life->died == NEVER ? step == analysis->steps.count
                                 : step_at(analysis, life->died) == step))
            finding_add(carried, life->site, life->size);
    }
    free(precedents);
    if (carried->bytes < percent_of(analysis->findings[FINDING_PEAK].bytes, CARRY_OVER_PERCENT))
        carried->bytes = 0;
    return true;
}
