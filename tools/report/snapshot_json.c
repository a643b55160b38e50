#include "snapshot_output.h"

#define MAX_SITES 100

static void put_code_line(struct writer to, const char *text, struct code_line line) {
    put_text(to, "file", line.line ? text + line.file : NULL);
    put_count_if(to, "line", line.line != 0, line.line);
    put_text(to, "function", line.line ? text + line.function : NULL);
}

static void put_holder(struct writer to, const char *text, const struct holder *holder) {
    put_code_line(to, text, holder->site->user);
    put_count(to, "bytes", holder->bytes);
    put_count(to, "count", holder->count);
    put_text(to, "label", site_label_text(holder->site));
    if (holder->site->library.line)
        put_code_line(put_object(to, "library"), text, holder->site->library);
    else
        put_null(to, "library");
}

static void put_place(struct writer to, const struct device_report *report) {
    put_text(to, "input", report->file);
    put_count(to, "device", report->index);
}

static void put_details(struct writer to, const struct analysis *analysis, enum finding_kind kind) {
    static const char *const moments[] = {
        [AT_SNAPSHOT] = "snapshot", [AT_PEAK] = "peak", [AT_FAILURE] = "failure"};
    if (kind == FINDING_PEAK) {
        put_text(to, "at", moments[analysis->when]);
        put_count_if(to, "failed_request", analysis->when == AT_FAILURE,
                     analysis->device->failed_bytes);
    } else if (kind == FINDING_LEAK) {
        put_count(to, "bytes_per_step", analysis->leak_per_step);
        put_count(to, "leaking_steps", analysis->leaking_steps);
        put_count_if(to, "steps_left", analysis->capacity != 0, analysis->steps_left);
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
    for (uint32_t i = 0; i < finding->holder_count && i < MAX_SITES; i++)
        put_holder(put_object(sites, NULL), report->analysis.snapshot->text, &finding->holders[i]);
}

void device_put_json(struct writer devices, struct writer findings,
                     const struct device_report *report) {
    const struct device_sheet *sheet = &report->analysis.device->sheet;
    struct writer to = put_object(devices, NULL);
    put_place(to, report);
    put_count(to, "reserved", sheet->reserved);
    put_count(to, "allocated", sheet->requested + sheet->rounding);
    put_count(to, "requested", sheet->requested);
    put_count(to, "pending", sheet->pending);
    put_count(to, "pooled", sheet->pooled);
    put_count(to, "split", sheet->split);
    put_count(to, "expandable", sheet->expandable);
    put_count(to, "cached", sheet->cached);
    put_count(to, "largest_hole", sheet->largest_hole);
    put_count(to, "segments", sheet->segments);
    put_count(to, "blocks", sheet->blocks);
    put_count(to, "events", report->analysis.device->event_count);
    put_count(to, "steps", report->analysis.steps.count);
    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++)
        if (report->analysis.findings[kind].bytes)
            put_finding(put_object(findings, NULL), report, kind);
}
