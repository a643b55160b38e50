/* What would have come next: in the step that failed, and in the steps after a leak's last. */
#include "base/bits.h"
#include "findings.h"

#include <math.h>
#include <stdlib.h>

/* A curve is believed over a line if it misses by this many times less. */
#define CURVE_ADVANTAGE 10

/* ---- After a failure ---- */

static uint32_t start_of_step(const struct analysis *analysis, uint32_t step) {
    return step ? analysis->steps.items[step - 1] : 1;
}

/* The birth from the failing stack that has `skipped` others before it in [first, end), or NULL.
 * Takes those that it passes off `skipped`. */
static const struct life *find_repeat(const struct snapshot_device *device, uint32_t first,
                                      uint32_t end, uint32_t *skipped) {
    for (uint32_t moment = first; moment < end; moment++) {
        const struct event *event = &device->events.items[moment - 1];
        if (event->kind != EVENT_BORN) continue;
        const struct life *life = &device->lives.items[event->index];
        if (life->stack == device->failure.stack && !(*skipped)--) return life;
    }
    return NULL;
}

/* Takes the step that was most like this one at the same point, and scales the rest of its rise. */
static bool follow_earlier_step(struct analysis *analysis, uint32_t step, uint32_t repeats) {
    const struct snapshot_device *device = analysis->device;
    const uint64_t *live = analysis->live_bytes;
    uint64_t asked = analysis->outlook.need;
    uint64_t rise_now = excess(asked, live[start_of_step(analysis, step) - 1]);
    uint64_t nearest = UINT64_MAX;
    for (uint32_t earlier = 1; earlier < step; earlier++) {
        uint32_t first = start_of_step(analysis, earlier);
        uint32_t end = start_of_step(analysis, earlier + 1);
        uint32_t skipped = repeats;
        const struct life *life = find_repeat(device, first, end, &skipped);
        if (!life || !life->size) continue;
        uint64_t rise = excess(live[life->born], live[first - 1]);
        uint64_t distance = gap_between(rise, rise_now);
        if (distance > nearest) continue;
        nearest = distance;
        double scale = rise >= life->size && rise_now >= device->failure.bytes
                           ? (double)rise_now / (double)rise
                           : (double)device->failure.bytes / (double)life->size;
        double rest = (double)(most_live_between(analysis, life->born, end) - live[life->born]);
        analysis->outlook.need = asked + (uint64_t)fmin(scale * rest, (double)SNAPSHOT_MAX_ADDRESS);
    }
    return nearest != UINT64_MAX;
}

/* As from layer to layer of a first forward pass. The need is that of finishing this round. */
static bool follow_climb(struct analysis *analysis, uint32_t first, uint32_t repeats) {
    const struct snapshot_device *device = analysis->device;
    const uint64_t *live = analysis->live_bytes;
    if (repeats < 2 || device->failure.stack == STACK_NONE) return false;
    uint32_t ordinals[] = {0, repeats / 2, repeats - 1};
    uint32_t births[3];
    for (int i = 0; i < 3; i++)
        births[i] = find_repeat(device, first, analysis->moment, &ordinals[i])->born;
    uint64_t now = live[analysis->moment];
    if (live[births[0] - 1] >= live[births[1] - 1] || live[births[1] - 1] >= now) return false;
    analysis->outlook.repeats = repeats;
    analysis->outlook.climb = (now - live[births[0] - 1] + repeats - 1) / repeats;
    analysis->outlook.need +=
        most_live_between(analysis, births[2], analysis->moment) - live[births[2]];
    return true;
}

void find_outlook(struct analysis *analysis) {
    if (analysis->when != AT_FAILURE) return;
    uint32_t step = step_at(analysis, analysis->moment);
    uint32_t first = start_of_step(analysis, step);
    uint32_t left = UINT32_MAX;
    (void)find_repeat(analysis->device, first, analysis->moment, &left);
    uint32_t repeats = UINT32_MAX - left;
    analysis->outlook.need =
        analysis->live_bytes[analysis->moment] + analysis->device->failure.bytes;
    analysis->outlook.kind = follow_earlier_step(analysis, step, repeats) ? OUTLOOK_AS_BEFORE
                             : follow_climb(analysis, first, repeats)     ? OUTLOOK_CLIMBING
                                                                          : OUTLOOK_UNKNOWN;
}

/* ---- After a leak's last step ---- */

/* A line through the ends of `leaked`, or a parabola through its middle too, as when the blocks
 * that leak grow themselves. */
static void fit_growth(const double *leaked, uint32_t last, struct forecast *forecast) {
    uint32_t middle = last / 2;
    double slope = (leaked[last] - leaked[0]) / last;
    double bend = (leaked[0] + slope * middle - leaked[middle]) / middle / (last - middle);
    double line_error = 0;
    double curve_error = 0;
    for (uint32_t i = 0; i < last; i++) {
        double off_line = leaked[0] + slope * i - leaked[i];
        line_error = fmax(line_error, fabs(off_line));
        curve_error = fmax(curve_error, fabs(off_line - bend * i * (last - i)));
    }
    forecast->bend = bend > 0 && curve_error * CURVE_ADVANTAGE < line_error ? bend : 0;
    forecast->rate = fmax(slope + forecast->bend * last, 0);
}

/* A step's peak is what has leaked, and room to work in. That room counts as growing only if it
 * never shrank. */
static void fit_room(const struct analysis *analysis, const double *leaked, uint32_t first,
                     struct forecast *forecast) {
    const uint32_t *steps = analysis->steps.items + first;
    uint32_t last = analysis->steps.count - 1 - first;
    double start = 0;
    double most = 0;
    bool rises = true;
    for (uint32_t i = 0; i < last; i++) {
        double room = (double)most_live_between(analysis, steps[i], steps[i + 1]) - leaked[i];
        if (!i) start = room;
        rises &= !i || room > most;
        most = fmax(most, room);
    }
    forecast->need = fmax(leaked[last] + most, (double)analysis->outlook.need);
    if (rises) forecast->rate += (most - start) / (last - 1);
}

bool find_forecast(struct analysis *analysis) {
    const struct snapshot_device *device = analysis->device;
    const struct finding *leak = &analysis->findings[FINDING_LEAK];
    if (!leak->bytes) return true;
    uint32_t count = analysis->steps.count;
    double *leaked = calloc(count + (size_t)1, sizeof *leaked); /* Before each step. */
    if (!leaked) return false;
    for (uint32_t i = 0; i < device->lives.count; i++) {
        const struct life *life = &device->lives.items[i];
        if (!leak->holders[life->site].count) continue;
        leaked[step_at(analysis, life->born)] += (double)life->size;
        leaked[step_at(analysis, life->died)] -= (double)life->size;
    }
    for (uint32_t i = 1; i < count; i++)
        leaked[i] += leaked[i - 1];
    uint32_t first = (count - 1) / 4;
    fit_growth(leaked + first, count - 1 - first, &analysis->forecast);
    fit_room(analysis, leaked + first, first, &analysis->forecast);
    free(leaked);
    return true;
}

uint64_t steps_until(const struct forecast *forecast, uint64_t room) {
    double left = (double)room - forecast->need;
    if (left < 0) return 0;
    double rate = fmax(forecast->rate, 1);
    double steps = 2 * left / (rate + sqrt(rate * rate + 4 * forecast->bend * left));
    return (uint64_t)fmin(steps, (double)SNAPSHOT_MAX_ADDRESS) + 1;
}
