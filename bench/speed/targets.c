#include "targets.h"
#include "measure.h"

#include <math.h>
#include <stdio.h>

#define MAX_TARGETS 32

static struct target {
    const char *what;
    const char *relation; /* NULL for a target that has no figure. */
    double figure, bound;
    bool met;
} targets[MAX_TARGETS];
static unsigned target_count;

static void add(struct target target) {
    if (target.relation && isnan(target.figure)) return;
    if (target_count == MAX_TARGETS) die("too many targets");
    targets[target_count++] = target;
}

void target_holds(const char *what, bool met) {
    add((struct target){.what = what, .met = met});
}

void target_at_least(const char *what, double figure, double bound) {
    add((struct target){what, "at least", figure, bound, figure >= bound});
}

void target_at_most(const char *what, double figure, double bound) {
    add((struct target){what, "at most", figure, bound, figure <= bound});
}

unsigned targets_print(void) {
    unsigned missed = 0;
    if (target_count) puts("\n## Targets\n\n| What | Measured | Target | |\n|---|--:|--:|---|");
    for (const struct target *target = targets; target < targets + target_count; target++) {
        const char *verdict = target->met ? "pass" : "**miss**";
        if (target->relation)
            printf("| %s | %.3f | %s %g | %s |\n", target->what, target->figure, target->relation,
                   target->bound, verdict);
        else
            printf("| %s | | | %s |\n", target->what, verdict);
        missed += !target->met;
    }
    return missed;
}
