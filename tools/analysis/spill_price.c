#include "spill_price.h"

#include "base/bits.h"
#include "device/spill.h"

#include <math.h>
#include <stdlib.h>

/* Bytes a second over PCIe 5: the copy engine each way, and a kernel that updates the host's memory
 * in place. The rate in was 46e9 on an H100's host and 55e9 on an H200's. */
#define RATE_OUT 54e9
#define RATE_IN 50e9
#define RATE_IN_PLACE 38e9

/* The CPU runs ahead of the GPU, so a history times only whole passes. Backward does twice the
 * arithmetic of forward. */
#define FORWARD_SHARE (1.0 / 3)

/* Copies never hide perfectly. bench/jobs/spill.py measures 1.00 to 1.09 over the fastest step. */
#define OVER_FASTEST 1.04

#define SMALLEST_MOVED MIB

enum {
    SLACK_PERCENT = 1, /* What moves aim to leave free. */
    MOST_WEIGHTS_PERCENT = 25,
    ALIKE_PERCENT = 95,
    MOST_TIMED = 64
};

/* ---- What moves ---- */

static bool is_saved_tensor(const struct parts *parts, uint32_t life) {
    return parts->of_life[life] == PART_ACTIVATIONS &&
           parts->analysis->device->lives.items[life].size > SMALLEST_MOVED;
}

/* Under a cap, the device has room of its own for the libraries. */
static uint64_t room_in(const struct analysis *analysis) {
    const struct failure *failure = &analysis->device->failure;
    uint64_t room = analysis->capacity;
    if (analysis->when == AT_FAILURE && failure->device_free < failure->bytes + NOTABLE_BYTES)
        room -= spill_headroom_on(room);
    return room - percent_of(room, SLACK_PERCENT);
}

/* The most that is live without the saved tensors. What a failed forward pass would have gone on to
 * allocate is taken to be more of those. */
static bool find_most_fixed(const struct parts *parts, uint64_t need, uint64_t *most) {
    const struct analysis *analysis = parts->analysis;
    bool failed = analysis->when == AT_FAILURE;
    *most = need;
    if (!parts->of_life || (!analysis->passes.has_backward && !failed)) return true;
    uint64_t *saved = parts_curve(parts, is_saved_tensor);
    if (!saved) return false;
    uint32_t last = failed ? analysis->moment : analysis->device->events.count;
    *most = 0;
    for (uint32_t moment = 0; moment <= last; moment++)
        *most = max_u64(*most, analysis->live_bytes[moment] - saved[moment]);
    if (failed) {
        const struct failure *failure = &analysis->device->failure;
        enum role role = analysis->snapshot->stacks.list.items[failure->stack].role;
        bool in_forward =
            role == ROLE_FORWARD || (role == ROLE_NONE && failure->stack != STACK_NONE);
        uint64_t live = in_forward ? analysis->live_bytes[last] + failure->bytes : need;
        *most = max_u64(*most, live - saved[last]);
    }
    free(saved);
    return true;
}

/* The order is that of the library: saved tensors yield first, unless the state is touched only
 * once in several passes. */
static void share_out(struct spill_price *price, const struct parts *parts,
                      const struct split *split, uint64_t fixed_excess) {
    price->state = min_u64(split->bytes[PART_OPTIMIZER],
                           parts->passes_in_step > 1 ? price->moved : fixed_excess);
    fixed_excess = excess(fixed_excess, price->state);
    /* Weights that find the device full are born on the host, and only the rest must be sent. */
    uint64_t weights = split->bytes[PART_WEIGHTS];
    uint64_t may_go = excess(weights, room_in(parts->analysis)) +
                      percent_of(price->capacity, MOST_WEIGHTS_PERCENT);
    price->weights = min_u64(fixed_excess, min_u64(weights, may_go));
    price->requests = fixed_excess - price->weights;
    price->saved_tensors = price->moved - price->state - fixed_excess;
}

/* ---- What it costs ---- */

static int shortest_first(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

/* The median of the latest whole passes that reached `least` bytes. Zero if there is none. A job's
 * first pass includes its warm-up. */
static double seconds_of_pass(const struct analysis *analysis, uint64_t least) {
    const struct pass *passes = analysis->passes.list.items;
    const struct event *events = analysis->device->events.items;
    double seconds[MOST_TIMED];
    size_t count = 0;
    uint32_t first = analysis->device->starts_late && passes->forward.first ? 0 : 1;
    for (uint32_t i = analysis->passes.list.count - 1; i-- > first && count < MOST_TIMED;) {
        if (most_live_between(analysis, passes[i].start, passes[i].end) < least) continue;
        uint64_t start_us = events[passes[i].start - 1].time_us;
        if (start_us)
            seconds[count++] = (double)(events[passes[i].end - 1].time_us - start_us) / 1e6;
    }
    qsort(seconds, count, sizeof *seconds, shortest_first);
    return count ? seconds[(count - 1) / 2] : 0;
}

/* Saved tensors come in beside the backward pass. They go out beside the forward one if most passes
 * spill, and otherwise only once it has found the device full. A weight is fetched while its
 * product waits, and the optimizer works across the bus. */
static void find_seconds(struct spill_price *price, const struct parts *parts) {
    const struct analysis *analysis = parts->analysis;
    double rate_out = price->bus ? (double)price->bus : RATE_OUT;
    double rate_in = price->bus ? (double)price->bus : RATE_IN;
    double out = (double)price->saved_tensors / rate_out;
    double in = (double)price->saved_tensors / rate_in;
    double fetching = (double)price->weights / rate_in * (analysis->passes.has_backward ? 2 : 1);
    double updating = (double)price->state / (RATE_IN_PLACE * rate_in / RATE_IN);
    double passes = parts->passes_in_step;
    price->on_the_bus = passes * (out + in + fetching) + updating;

    double pass = seconds_of_pass(analysis, percent_of(analysis->most_live, ALIKE_PERCENT));
    if (pass == 0 && analysis->when == AT_FAILURE) pass = seconds_of_pass(analysis, 0);
    if (pass == 0) return;
    double forward = pass * FORWARD_SHARE;
    double backward = fmax(pass - forward, in);
    bool is_foreseen = 2 * price->passes_over >= price->passes;
    double likely = (is_foreseen ? fmax(forward, out) : forward + out) + backward;
    price->step = passes * pass;
    price->fastest = passes * (fmax(forward, out) + backward + fetching) + updating;
    price->expected = passes * (fmin(likely * OVER_FASTEST, pass + out + in) + fetching) + updating;
}

/* ---- The whole ---- */

/* A leak fills any memory, an earlier run's state is better deleted, and a job that spilled has its
 * own figures and times. */
static bool is_worth_pricing(const struct analysis *analysis, const struct what_if *what_if) {
    bool allocator_would_do =
        analysis->when == AT_FAILURE && what_if->count && what_if->advice != ADVICE_NO_HELP;
    return analysis->capacity && analysis->device->has_history && !allocator_would_do &&
           !analysis->second_set.older_bytes && !analysis->findings[FINDING_LEAK].bytes &&
           !analysis->findings[FINDING_SPILL].bytes;
}

bool spill_price_run(struct spill_price *price, const struct parts *parts,
                     const struct split *split, const struct what_if *what_if) {
    const struct analysis *analysis = parts->analysis;
    uint64_t need = max_u64(analysis->most_live, analysis->outlook.need + analysis->outlook.climb);
    if (!is_worth_pricing(analysis, what_if) || need <= analysis->capacity) return true;
    uint64_t room = room_in(analysis);
    uint64_t most_fixed;
    if (!find_most_fixed(parts, need, &most_fixed)) return false;
    price->capacity = analysis->capacity;
    price->moved = need - room;
    price->is_least = analysis->when == AT_FAILURE && analysis->outlook.kind != OUTLOOK_AS_BEFORE;
    share_out(price, parts, split, min_u64(excess(most_fixed, room), price->moved));
    if (analysis->when != AT_FAILURE) price->passes = analysis->passes.list.count;
    for (uint32_t i = 0; i < price->passes; i++) {
        const struct pass *pass = &analysis->passes.list.items[i];
        price->passes_over += most_live_between(analysis, pass->start, pass->end) > room;
    }
    if (!price->requests) find_seconds(price, parts);
    return true;
}
