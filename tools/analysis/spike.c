/* One step that needs far more than the rest, as a rare long batch does. A smaller batch would slow
 * all the others for its sake. */
#include "base/bits.h"
#include "findings.h"

#include <stdlib.h>

enum {
    LEAST_OTHER_STEPS = 4,
    FAR_MORE_PERCENT = 150
};

static int smallest_first(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

bool find_spike(struct analysis *analysis) {
    const uint32_t *starts = analysis->steps.items;
    uint32_t step = step_at(analysis, analysis->moment);
    /* The first step tries out workspaces, and what has leaked is no one step's doing. */
    if (analysis->steps.count < LEAST_OTHER_STEPS + 2 || step <= 1 || analysis->steps_are_samples ||
        analysis->when == AT_SNAPSHOT || analysis->findings[FINDING_LEAK].bytes ||
        analysis->second_set.older_bytes)
        return true;
    uint64_t *needs = calloc(analysis->steps.count, sizeof *needs);
    if (!needs) return false;
    size_t count = 0;
    for (uint32_t other = 1; other < analysis->steps.count; other++)
        if (other != step)
            needs[count++] = most_live_between(analysis, starts[other - 1], starts[other]);
    qsort(needs, count, sizeof *needs, smallest_first);
    uint64_t usual = needs[(9 * count + 9) / 10 - 1];
    free(needs);
    uint64_t need = analysis->live_bytes[analysis->moment] +
                    (analysis->when == AT_FAILURE ? analysis->device->failure.bytes : 0);
    if (need < max_u64(percent_of(usual, FAR_MORE_PERCENT), usual + NOTABLE_BYTES)) return true;
    /* Marks stand at the ends of steps, so the first is step 2's beginning. */
    bool counts_from_marks = analysis->device->marks.count == analysis->steps.count &&
                             analysis->device->marks.items[0] == starts[0];
    analysis->spike.step = step + counts_from_marks;
    analysis->spike.need = need;
    analysis->spike.usual = usual;
    return true;
}
