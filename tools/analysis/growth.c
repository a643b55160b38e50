/* What outlives its step for good: leaks, and what an earlier run has left. */
#include "base/bits.h"
#include "findings.h"

#include <stdlib.h>

enum {
    SAMPLES = 13, /* Before steps that are spread evenly over the last three quarters. */
    QUARTER = 4,  /* In samples. */
    QUIET_STEPS = 2,
    NOTABLE_PERCENT = 5 /* Of the peak. */
};

/* A site that is quiet for steps on end makes its blocks in sets, as for each run. */
struct sets {
    uint64_t bytes, bytes_before; /* That last, of the latest set and the one before. */
    uint32_t step, step_before;   /* In which those began. */
    uint32_t busy_step;           /* Of its latest block, plus one. */
    uint32_t count;               /* That left anything. */
    uint32_t alike;               /* How many in a row before the latest left the same bytes. */
};

struct course {
    struct sets sets;
    uint64_t bytes[SAMPLES];
    uint32_t blocks[SAMPLES];
    uint64_t largest_late; /* Of the lasting blocks from after the first step. */
    bool survivor_in_quarter[3];
    bool makes_weights, makes_state;
    uint32_t leaks_before; /* Its lasting blocks from before this step have leaked. */
};

struct courses {
    struct course *of_site;
    uint32_t teardown; /* From this moment on, a free is only the program's end. Or NEVER. */
};

/* A block that sleeps has not been freed. */
static uint32_t block_count(const struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    return has_slept(device) ? device->whole_lives.count : device->lives.count;
}

static const struct life *block_at(const struct analysis *analysis, uint32_t index) {
    const struct snapshot_device *device = analysis->device;
    return has_slept(device) ? &device->whole_lives.items[index] : &device->lives.items[index];
}

/* When a main function returns, it frees what it had leaked along with its model. */
static uint32_t find_teardown(const struct analysis *analysis) {
    uint32_t last = analysis->steps.items[analysis->steps.count - 1];
    uint64_t freed = 0;
    uint64_t kept = 0;
    for (uint32_t i = 0; i < block_count(analysis); i++) {
        const struct life *life = block_at(analysis, i);
        bool is_set_up = life->born < analysis->steps.items[0] &&
                         (!life->born || birth_role(analysis->snapshot, life) == ROLE_SETUP);
        if (is_set_up && life->died >= last) *(life->died == NEVER ? &kept : &freed) += life->size;
    }
    return freed > kept ? last : NEVER;
}

static bool lasts(const struct courses *courses, const struct life *life) {
    return life->died == NEVER ||
           (life->born < courses->teardown && life->died >= courses->teardown);
}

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

/* Three runs that each leave the same, the last of which may have failed half-way, and no sign that
 * they have stopped coming. */
static bool gains_sets(const struct analysis *analysis, const struct sets *sets) {
    uint32_t since = analysis->steps.count - sets->step;
    return sets->alike >= 2 && since <= (sets->step - sets->step_before) * 3 / 2 &&
           (sets->bytes == sets->bytes_before ||
            (analysis->when == AT_FAILURE && sets->bytes && !since));
}

/* What is live at a failure counts as lasting, since the error may have freed it. So does what is
 * live at the last step, since the last run may be the only one that is dropped. */
static bool is_in_a_set(const struct analysis *analysis, const struct life *life) {
    if (analysis->when == AT_FAILURE) return is_alive_at(life, analysis->moment);
    return life->died == NEVER ||
           is_alive_at(life, analysis->steps.items[analysis->steps.count - 1] - 1);
}

static void follow_sets(const struct analysis *analysis, const struct courses *courses,
                        const struct life *life) {
    struct course *course = &courses->of_site[life->site];
    struct sets *sets = &course->sets;
    uint32_t step = step_at(analysis, life->born);
    if (!sets->busy_step || step >= sets->busy_step + QUIET_STEPS) {
        sets->alike = !sets->bytes ? 0 : sets->bytes == sets->bytes_before ? sets->alike + 1 : 1;
        *sets = (struct sets){.bytes_before = sets->bytes,
                              .step = step,
                              .step_before = sets->step,
                              .count = sets->count,
                              .alike = sets->alike};
    }
    sets->busy_step = step + 1;
    if (!is_in_a_set(analysis, life)) return;
    sets->count += !sets->bytes;
    sets->bytes += life->size;
    enum role role = birth_role(analysis->snapshot, life);
    course->makes_weights |= role == ROLE_SETUP;
    course->makes_state |= is_optimizers(role);
}

static bool has_second_set(const struct analysis *analysis, const struct sets *sets) {
    return sets->bytes_before && sets->bytes && sets->step <= step_at(analysis, analysis->moment);
}

/* Two sets may be meant, as a teacher's and a student's weights are. But an optimizer's state
 * serves only its own run, so one that is made again for a new model has been left behind. Gives
 * whether that is so. */
static bool find_second_set(struct analysis *analysis, const struct course *courses) {
    uint64_t largest = 0;
    bool has_new_state = false;
    bool has_new_model = false;
    for (uint32_t site = 0; site < analysis->snapshot->stacks.sites.count; site++) {
        const struct course *course = &courses[site];
        const struct sets *sets = &course->sets;
        if (!has_second_set(analysis, sets)) continue;
        has_new_state |= course->makes_state;
        has_new_model |= course->makes_weights;
        analysis->second_set.older_bytes += sets->bytes_before;
        analysis->second_set.newer_bytes += sets->bytes;
        if (sets->bytes_before <= largest) continue;
        largest = sets->bytes_before;
        analysis->second_set.site = site;
        analysis->second_set.older_step = sets->step_before;
        analysis->second_set.newer_step = sets->step;
    }
    if (analysis->second_set.older_bytes <
        percent_of(analysis->findings[FINDING_PEAK].bytes, NOTABLE_PERCENT))
        analysis->second_set.older_bytes = 0;
    return analysis->second_set.older_bytes && has_new_state && has_new_model;
}

static void follow(const struct courses *courses, const struct life *life, const uint32_t *moments,
                   struct course *course) {
    for (int i = 0; i < SAMPLES; i++) {
        if (!is_alive_at(life, moments[i])) continue;
        course->bytes[i] += life->size;
        course->blocks[i]++;
        if (i && lasts(courses, life) && life->born > moments[i - 1])
            course->survivor_in_quarter[(i - 1) / QUARTER] = true;
    }
}

/* In its first step a line may also make a library's workspace, and a site with no frames may have
 * made the program's lasting blocks. */
static bool has_leaked(const struct analysis *analysis, const struct courses *courses,
                       const struct life *life) {
    const struct course *course = &courses->of_site[life->site];
    if (!course->leaks_before) return false;
    uint32_t step = step_at(analysis, life->born);
    if (analysis->leak_is_earlier_run)
        return step < course->leaks_before && is_in_a_set(analysis, life);
    return lasts(courses, life) &&
           (step > 1 || (life->stack != STACK_NONE && life->size <= 2 * course->largest_late));
}

/* By majority vote, and then a count. */
static uint64_t usual_size(const struct analysis *analysis, const struct courses *courses) {
    uint64_t size = 0;
    uint32_t lead = 0;
    uint32_t count = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (uint32_t i = 0; i < block_count(analysis); i++) {
            const struct life *life = block_at(analysis, i);
            if (!has_leaked(analysis, courses, life)) continue;
            if (!pass && !lead) size = life->size;
            if (!pass) lead = life->size == size ? lead + 1 : lead - 1;
            count += pass && life->size == size;
        }
    }
    return count > analysis->findings[FINDING_LEAK].count / 2 ? size : 0;
}

static void count_leaked(struct analysis *analysis, const struct courses *courses) {
    uint32_t latest_step = 0;
    for (uint32_t i = 0; i < block_count(analysis); i++) {
        const struct life *life = block_at(analysis, i);
        if (!has_leaked(analysis, courses, life)) continue;
        finding_add(&analysis->findings[FINDING_LEAK], life->site, life->size);
        uint32_t step = step_at(analysis, life->born);
        analysis->leaking_steps += step > latest_step;
        if (step > latest_step) latest_step = step;
    }
}

/* A run makes its weights and its optimizer's state in different steps, and counts once. */
static void count_sets(struct analysis *analysis, const struct course *courses) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < analysis->snapshot->stacks.sites.count; i++) {
        const struct sets *sets = &courses[i].sets;
        if (!courses[i].leaks_before) continue;
        if (sets->count < 2 || sets->alike + 1 < sets->count) return;
        bytes += sets->bytes_before;
    }
    analysis->leak_per_set = bytes;
    if (bytes)
        analysis->leaking_steps =
            (uint32_t)((analysis->findings[FINDING_LEAK].bytes + bytes / 2) / bytes);
}

bool find_leak(struct analysis *analysis) {
    const struct snapshot *snapshot = analysis->snapshot;
    if (!analysis->steps.count) return true;
    uint32_t last = analysis->steps.count - 1;
    uint32_t first = last > 3 ? last / 4 : 0;
    uint32_t moments[SAMPLES];
    for (uint32_t i = 0; i < SAMPLES; i++)
        moments[i] =
            analysis->steps.items[first + (uint64_t)(last - first) * i / (SAMPLES - 1)] - 1;
    struct course *of_site = calloc(snapshot->stacks.sites.count + (size_t)1, sizeof *of_site);
    if (!of_site) return false;
    const struct courses courses = {of_site, find_teardown(analysis)};
    struct course *older = &of_site[snapshot->stacks.sites.count];
    for (uint32_t i = 0; i < block_count(analysis); i++) {
        const struct life *life = block_at(analysis, i);
        struct course *course = life->born ? &of_site[life->site] : older;
        follow(&courses, life, moments, course);
        if (life->born) follow_sets(analysis, &courses, life);
        if (lasts(&courses, life) && step_at(analysis, life->born) > 1)
            course->largest_late = max_u64(course->largest_late, life->size);
    }
    /* A block from before the history has no site, so what only replaces it would seem to be new.
     */
    uint32_t replaced = older->blocks[0] - older->blocks[SAMPLES - 1];
    uint64_t gain = 0;
    for (uint32_t i = 0; i < snapshot->stacks.sites.count; i++) {
        struct course *course = &of_site[i];
        uint64_t new_blocks = excess(course->blocks[SAMPLES - 1], course->blocks[0]);
        if (new_blocks && new_blocks <= replaced) continue;
        bool piles_up = gains_blocks(course) || gains_sets(analysis, &course->sets);
        analysis->leak_piles_up |= piles_up;
        /* Inside a module, one tensor that grows is a KV cache. */
        if (!piles_up && (snapshot->stacks.sites.items[i].in_module || !gains_bytes(course)))
            continue;
        course->leaks_before = NEVER;
        gain += excess(course->bytes[SAMPLES - 1], course->bytes[0]);
    }
    count_leaked(analysis, &courses);
    if (!analysis->findings[FINDING_LEAK].bytes && !analysis->steps_are_samples &&
        find_second_set(analysis, of_site)) {
        analysis->leak_is_earlier_run = true;
        for (uint32_t i = 0; i < snapshot->stacks.sites.count; i++)
            of_site[i].leaks_before =
                has_second_set(analysis, &of_site[i].sets) ? of_site[i].sets.step : 0;
        count_leaked(analysis, &courses);
    }
    count_sets(analysis, of_site);
    analysis->leak_usual_size = usual_size(analysis, &courses);
    free(of_site);
    analysis->leak_per_step = gain / (last - first);
    return true;
}
