#include "device_report.h"

#include "common/progress.h"
#include "oom_lead.h"

static int urgency_of(const struct analysis *analysis) {
    int kind = 0;
    while (kind < FINDING_PEAK && !analysis->findings[kind].bytes)
        kind++;
    return FINDING_PEAK - kind + (analysis->when == AT_FAILURE ? FINDING_KINDS : 0);
}

bool device_report_run(struct device_report *report, const struct snapshot *snapshot,
                       const struct oom_log *log) {
    struct analysis *analysis = &report->analysis;
    analysis->snapshot = snapshot;
    analysis->device = &snapshot->devices[report->index];
    if (!analysis->capacity)
        analysis->capacity = oom_log_capacity(log, report->index, analysis->device->capacity);
    progress_stage("following its blocks");
    if (!analysis_run(analysis)) return false;
    report->urgency = urgency_of(analysis);
    if (snapshot->has_only_survivors) return true;
    progress_stage("replaying it");
    struct parts parts = {0};
    bool done = what_if_run(&report->what_if, analysis) && parts_find(&parts, analysis) &&
                split_run(&report->split, &parts) &&
                spill_price_run(&report->spill, &parts, &report->split, &report->what_if);
    parts_destroy(&parts);
    return done;
}

void device_report_check(const struct device_report *report, const struct report_checks *checks,
                         struct problem *problem) {
    const struct analysis *analysis = &report->analysis;
    for (int kind = 0; kind < FINDING_PEAK; kind++)
        if (checks->fail_on[kind] && analysis->findings[kind].bytes)
            problem_set(problem, STATUS_OUT_OF_MEMORY, "GPU %u has the finding \"%s\"",
                        report->index, finding_names[kind]);
    uint64_t peak = max_u64(analysis->most_live, analysis->device->stated_peak);
    if (checks->max_peak && peak > checks->max_peak)
        problem_set(problem, STATUS_OUT_OF_MEMORY, "GPU %u had %s live, over the --max-peak of %s",
                    report->index, units(peak).text, units(checks->max_peak).text);
    for (int kind = 0; analysis->snapshot->has_only_survivors && kind < FINDING_PEAK; kind++)
        if (checks->fail_on[kind] && kind != FINDING_LEAK)
            problem_set(problem, STATUS_BAD_INPUT,
                        "a running job cannot be checked for \"%s\": that takes a recording",
                        finding_names[kind]);
    if (checks->fail_on[FINDING_HOST] && analysis->unclear_host_per_step)
        problem_set(problem, STATUS_BAD_INPUT,
                    "the host's growth cannot be judged, since most steps bring new shapes");
    if (checks->fail_on[FINDING_LEAK] && !analysis->steps.count)
        problem_set(
            problem, STATUS_BAD_INPUT,
            "GPU %u cannot be checked for leaks: that takes a history with stacks or marks, "
            "of four steps or more",
            report->index);
}
