#include "replay/replay.h"
#include "snapshot_output.h"

#define MAX_SITES 100

static void put_code_line(struct writer to, const struct stacks *stacks, struct code_line line) {
    put_text(to, "file", line.file ? stacks_text(stacks, line.file) : NULL);
    put_count_if(to, "line", line.line != 0, line.line);
    put_text(to, "function", line.function ? stacks_text(stacks, line.function) : NULL);
}

void site_put_json(struct writer to, const struct stacks *stacks, const struct site *site) {
    put_code_line(to, stacks, site->user);
    put_text(to, "label", site_label_text(site));
    if (is_somewhere(site->library))
        put_code_line(put_object(to, "library"), stacks, site->library);
    else
        put_null(to, "library");
    struct package_name package = package_of(stacks, site->library);
    put_text(to, "package", *package.text ? package.text : NULL);
    put_text(to, "module", site->module_path ? stacks_text(stacks, site->module_path) : NULL);
}

void sheet_put_json(struct writer to, const struct device_sheet *sheet, bool has_segments) {
    put_count_if(to, "reserved", has_segments, sheet->reserved);
    put_count(to, "allocated", sheet->requested + sheet->rounding);
    put_count(to, "requested", sheet->requested);
    put_count(to, "pending", sheet->pending);
    put_count_if(to, "pooled", has_segments, sheet->pooled);
    put_count_if(to, "split", has_segments, sheet->split);
    put_count_if(to, "expandable", has_segments, sheet->expandable);
    put_count_if(to, "cached", has_segments, sheet->cached);
    put_count_if(to, "largest_hole", has_segments, sheet->largest_hole);
}

static void put_place(struct writer to, const struct device_report *report) {
    put_text(to, "input", report->file);
    put_count(to, "device", report->index);
}

/* ---- Findings ---- */

static void put_holes(struct writer holes, const struct analysis *analysis) {
    const struct stacks *stacks = &analysis->snapshot->stacks;
    for (uint32_t i = 0; i < analysis->hole_count; i++) {
        const struct pinned_hole *hole = &analysis->holes[i];
        struct writer to = put_object(holes, NULL);
        put_count(to, "address", hole->address);
        put_count(to, "bytes", hole->bytes);
        struct writer pins = put_array(to, "pinned_by");
        for (int side = 0; side < 2 && hole->neighbours[side]; side++) {
            struct writer pin = put_object(pins, NULL);
            site_put_json(pin, stacks, &stacks->sites.items[hole->neighbours[side]->site]);
            put_count(pin, "bytes", hole->neighbours[side]->size);
        }
    }
}

static void put_peak(struct writer to, const struct analysis *analysis) {
    static const char *const moments[] = {
        [AT_SNAPSHOT] = "snapshot", [AT_PEAK] = "peak", [AT_FAILURE] = "failure"};
    const struct stacks *stacks = &analysis->snapshot->stacks;
    put_text(to, "at", moments[analysis->when]);
    put_count_if(to, "failed_request", analysis->when == AT_FAILURE,
                 analysis->device->failure.bytes);
    uint32_t failed_stack = analysis->device->failure.stack;
    if (analysis->when == AT_FAILURE)
        site_put_json(put_object(to, "failed_at"), stacks,
                      &stacks->sites.items[stacks->list.items[failed_stack].site]);
    else
        put_null(to, "failed_at");
    if (analysis->spike.step) {
        struct writer spike = put_object(to, "spike");
        put_count(spike, "step", analysis->spike.step);
        put_count(spike, "bytes", analysis->spike.need);
        put_count(spike, "usual_bytes", analysis->spike.usual);
    } else {
        put_null(to, "spike");
    }
    sheet_put_json(put_object(to, "sheet"), &analysis->sheet_then, analysis->device->has_segments);
    if (!analysis->second_set.older_bytes) {
        put_null(to, "second_set");
        return;
    }
    struct writer set = put_object(to, "second_set");
    site_put_json(set, stacks, &stacks->sites.items[analysis->second_set.site]);
    put_count(set, "older_bytes", analysis->second_set.older_bytes);
    put_count(set, "older_step", analysis->second_set.older_step);
    put_count(set, "newer_step", analysis->second_set.newer_step);
    put_count(set, "newer_bytes", analysis->second_set.newer_bytes);
}

static void put_details(struct writer to, const struct analysis *analysis, enum finding_kind kind) {
    if (kind == FINDING_PEAK) {
        put_peak(to, analysis);
    } else if (kind == FINDING_LEAK) {
        bool has_steps = !analysis->steps_are_samples;
        put_count_if(to, "bytes_per_step", has_steps, analysis->leak_per_step);
        put_count_if(to, "leaking_steps", has_steps, analysis->leaking_steps);
        put_count_if(to, "steps_left", has_steps && analysis->capacity != 0,
                     steps_until(&analysis->forecast, analysis->capacity));
    } else if (kind == FINDING_HOST) {
        put_count_if(to, "bytes_per_step", analysis->host_per_step != 0, analysis->host_per_step);
    } else if (kind == FINDING_FRAGMENTATION) {
        put_holes(put_array(to, "holes"), analysis);
    } else if (kind == FINDING_OUTSIDE) {
        put_count(to, "seconds", analysis->outside.seconds);
        put_flag(to, "own_process", analysis->outside.own_process);
    }
}

static void put_finding(struct writer to, const struct device_report *report,
                        enum finding_kind kind) {
    const struct finding *finding = &report->analysis.findings[kind];
    put_text(to, "kind", finding_names[kind]);
    put_place(to, report);
    put_count(to, "bytes", finding->bytes);
    put_count(to, "count", finding->count);
    put_details(to, &report->analysis, kind);
    struct writer sites = put_array(to, "sites");
    for (uint32_t i = 0; i < finding->holder_count && i < MAX_SITES; i++) {
        struct writer site = put_object(sites, NULL);
        site_put_json(site, &report->analysis.snapshot->stacks, finding->holders[i].site);
        put_count(site, "bytes", finding->holders[i].bytes);
        put_count(site, "count", finding->holders[i].count);
    }
}

/* ---- Devices ---- */

static void put_trial(struct writer to, const struct trial *trial) {
    put_text(to, "allocator", replay_allocator_names[trial->allocator]);
    put_count_if(to, "max_split_size", trial->max_split_size != 0, trial->max_split_size);
    put_text(to, "setting", trial_setting(trial).text);
    put_text(to, "stream_affinity", trial->affinity);
    put_flag(to, "frees_early", trial->frees_early);
    put_flag(to, "current", trial->is_current);
    put_count(to, "capacity", trial->capacity);
    put_count(to, "smallest", trial->smallest);
    put_count(to, "peak_reserved", trial->peak_reserved);
}

static void put_what_if(struct writer to, const struct device_report *report) {
    static const char *const advice[] = {[ADVICE_STAY] = "stay",
                                         [ADVICE_SHARE] = "share",
                                         [ADVICE_SWITCH] = "switch",
                                         [ADVICE_NO_HELP] = "no-help",
                                         [ADVICE_UNDECIDED] = "undecided"};
    const struct what_if *what_if = &report->what_if;
    const struct analysis *analysis = &report->analysis;
    bool switches = what_if->advice == ADVICE_SWITCH || what_if->advice == ADVICE_SHARE;
    put_text(to, "advice", advice[what_if->advice]);
    put_text(to, "setting", switches ? trial_setting(what_if->best).text : NULL);
    put_count(to, "need", what_if->need);
    put_count_if(to, "steps_gained",
                 switches && analysis->when == AT_FAILURE &&
                     analysis->findings[FINDING_LEAK].bytes && !analysis->steps_are_samples,
                 what_if->gained);
    put_count(to, "events", what_if->events);
    put_flag(to, "partial", what_if->is_partial);
    struct writer trials = put_array(to, "trials");
    for (uint32_t i = 0; i < what_if->count; i++)
        put_trial(put_object(trials, NULL), &what_if->trials[i]);
}

static void put_sharing(struct writer to, const struct sharing *sharing) {
    put_text(to, "option", SHARING_OPTION);
    put_count(to, "bytes", sharing_gain(sharing));
    put_count(to, "peak_reserved", sharing->kept);
    put_count(to, "peak_reserved_with_option", sharing->shared);
}

static void put_timeline(struct writer points, const struct analysis *analysis) {
    bool has_segments = analysis->device->has_segments;
    for (uint32_t i = 0; i < analysis->point_count; i++) {
        const struct timeline_point *point = &analysis->timeline[i];
        struct writer to = put_object(points, NULL);
        put_count(to, "event", point->moment);
        put_count(to, "requested", point->sheet.requested);
        put_count_if(to, "reserved", has_segments, point->sheet.reserved);
        put_count_if(to, "largest_fit", has_segments, largest_fit(analysis, &point->sheet));
    }
}

void device_put_json(struct writer devices, struct writer findings,
                     const struct device_report *report) {
    const struct analysis *analysis = &report->analysis;
    const struct snapshot_device *device = analysis->device;
    struct writer to = put_object(devices, NULL);
    put_place(to, report);
    sheet_put_json(to, &device->sheet, device->has_segments);
    put_count(to, "peak_requested", analysis->most_live);
    put_count_if(to, "peak_reserved", device->has_segments, analysis->most_reserved);
    put_count_if(to, "capacity", analysis->capacity != 0, analysis->capacity);
    put_count(to, "segments", device->sheet.segments);
    put_count(to, "blocks", device->sheet.blocks);
    put_count(to, "events", device->events.count);
    put_count(to, "steps", analysis->steps_are_samples ? 0 : analysis->steps.count);
    put_text(to, "holders",
             analysis->snapshot->holders.count ? analysis->snapshot->holders.items : NULL);
    struct writer notes = put_array(to, "notes");
    for (uint32_t i = 0; i < analysis->snapshot->note_count; i++)
        put_text(notes, NULL,
                 stacks_text(&analysis->snapshot->stacks, analysis->snapshot->notes[i]));
    if (report->what_if.count)
        put_what_if(put_object(to, "what_if"), report);
    else
        put_null(to, "what_if");
    if (report->what_if.sharing.kept)
        put_sharing(put_object(to, "idle_on_streams"), &report->what_if.sharing);
    else
        put_null(to, "idle_on_streams");
    if (report->split.is_known)
        split_put_json(put_object(to, "peak_split"), &report->split);
    else
        put_null(to, "peak_split");
    if (report->spill.moved)
        spill_price_put_json(put_object(to, "spill_price"), &report->spill);
    else
        put_null(to, "spill_price");
    put_timeline(put_array(to, "timeline"), analysis);
    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++)
        if (has_finding(analysis, kind)) put_finding(put_object(findings, NULL), report, kind);
}
