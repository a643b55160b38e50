#include "printable.h"
#include "snapshot_output.h"
#include "units.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static const char *const remedies[FINDING_KINDS] = {
    [FINDING_FRAGMENTATION] =
        "Use `kintsu run`, or PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    [FINDING_LEAK] =
        "Look for what keeps these: a list, a hook, or a sum without .item() or .detach().",
    [FINDING_STRANDED] =
        "Use fewer streams, one pool for all graphs, or `kintsu run`, whose streams share.",
    [FINDING_CARRY_OVER] =
        "Delete it before the next step begins, or keep only what you need of it.",
    [FINDING_CHURN] =
        "Take empty_cache() out of the loop. If there is none, the job is at its limit.",
    [FINDING_PEAK] =
        "To lower it, shrink the batch, or checkpoint the layers at the top of this list."};

const char *site_label_text(const struct site *site) {
    static const char *const texts[] = {
        [SITE_NO_FRAMES] = "no frames: the backward pass, or stacks were not recorded",
        [SITE_BACKWARD] = "the backward pass",
        [SITE_WORKSPACE] = "a library's workspace",
        [SITE_NATIVE] = "C++ code with no Python above it",
        [SITE_BEFORE_HISTORY] = "allocated before the history begins"};
    return texts[site->label];
}

static void print_code_line(const char *text, struct code_line line, bool whole_path) {
    const char *file = text + line.file;
    const char *slash = whole_path ? NULL : strrchr(file, '/');
    (void)printf("%.200s:%" PRIu32, printable(slash ? slash + 1 : file, FOR_TERMINAL).text,
                 line.line);
    (void)printf(" in %.100s", printable(text + line.function, FOR_TERMINAL).text);
}

static void print_holder(const char *text, const struct holder *holder) {
    const struct site *site = holder->site;
    const char *label = site_label_text(site);
    (void)printf("  %11s %6" PRIu32 "x  ", units(holder->bytes).text, holder->count);
    if (label) (void)printf("%s%s", label, site->user.line || site->library.line ? ", at " : "");
    if (site->user.line) print_code_line(text, site->user, true);
    if (site->user.line && site->library.line) (void)fputs(", through ", stdout);
    if (site->library.line) print_code_line(text, site->library, !site->user.line);
    (void)puts("");
}

static void print_holders(const char *text, const struct finding *finding, uint32_t shown) {
    uint64_t rest = finding->bytes;
    for (uint32_t i = 0; i < finding->holder_count && i < shown; i++) {
        print_holder(text, &finding->holders[i]);
        rest -= finding->holders[i].bytes;
    }
    if (finding->holder_count > shown)
        (void)printf("  %11s %7s  %" PRIu32 " more\n", units(rest).text, "",
                     finding->holder_count - shown);
}

static void print_leak(const struct analysis *analysis, uint64_t bytes) {
    uint32_t times = analysis->leaking_steps;
    if (times > 1 && times < analysis->steps.count / 2)
        (void)printf("Leak: %s at a time, %" PRIu32 " times", units(bytes / times).text, times);
    else
        (void)printf("Leak: %s a step", units(analysis->leak_per_step).text);
    (void)printf(" in %" PRIu32 " steps, %s so far.", analysis->steps.count, units(bytes).text);
    if (analysis->capacity)
        (void)printf(" Even a perfect allocator has about %" PRIu64 " steps left.",
                     analysis->steps_left);
    (void)puts("");
}

static void print_peak(const struct analysis *analysis, uint64_t bytes) {
    (void)printf("%s was live ", units(bytes).text);
    if (analysis->when == AT_FAILURE)
        (void)printf("when a request for %s failed:\n", units(analysis->device->failed_bytes).text);
    else
        (void)puts(analysis->when == AT_PEAK ? "at the peak:" : "at the snapshot:");
}

static void print_headline(const struct analysis *analysis, enum finding_kind kind) {
    const struct finding *finding = &analysis->findings[kind];
    struct units_text size = units(finding->bytes);
    if (kind == FINDING_LEAK)
        print_leak(analysis, finding->bytes);
    else if (kind == FINDING_PEAK)
        print_peak(analysis, finding->bytes);
    else if (kind == FINDING_FRAGMENTATION)
        (void)printf("Fragmentation: %s is free, but no piece is over %s. It is pinned by:\n",
                     size.text, units(analysis->device->sheet.largest_hole).text);
    else if (kind == FINDING_STRANDED)
        (void)printf("Stranded: %s is idle in graphs' pools, or in all but one of %" PRIu32
                     " streams' caches. It was fetched by:\n",
                     size.text, analysis->idle_streams);
    else if (kind == FINDING_CARRY_OVER)
        (void)printf("Carry-over: %s from the step before is still live at the peak.\n", size.text);
    else
        (void)printf("Churn: %" PRIu32 " segments, %s in all, went back to the driver and were "
                     "fetched again.\n",
                     finding->count, size.text);
}

static void print_verdict(const struct device_report *report) {
    const struct analysis *analysis = &report->analysis;
    int found = 0;
    (void)printf("GPU %" PRIu32 " in %s: ", report->index,
                 printable(report->file, FOR_TERMINAL).text);
    for (int kind = 0; kind < FINDING_PEAK; kind++)
        if (analysis->findings[kind].bytes)
            (void)printf("%s%s", found++ ? ", " : "", finding_names[kind]);
    if (found)
        (void)puts(".");
    else if (analysis->when == AT_FAILURE)
        (void)puts("live memory is what fills it.");
    else if (analysis->steps.count)
        (void)printf("no leak and no fragmentation in %" PRIu32 " steps.\n", analysis->steps.count);
    else
        (void)puts("no loop was found in it, so it cannot show a leak.");
}

static void print_sheet(const struct device_sheet *sheet) {
    const struct {
        uint64_t bytes;
        const char *meaning;
    } lines[] = {
        {sheet->requested, "live blocks, as asked for"},
        {sheet->rounding, "their rounding"},
        {sheet->pending, "freed, but waiting for another stream"},
        {sheet->pooled, "free, but kept for CUDA graphs and MemPools"},
        {sheet->split, "free, between blocks in use (inactive_split)"},
        {sheet->expandable, "free, in expandable segments, which inactive_split leaves out"},
        {sheet->cached, "free, in unused segments, which inactive_split leaves out"},
    };
    (void)printf("\nWhen the snapshot was taken, %s was reserved:\n", units(sheet->reserved).text);
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        if (lines[i].bytes)
            (void)printf("  %11s  %s\n", units(lines[i].bytes).text, lines[i].meaning);
    if (sheet->largest_hole)
        (void)printf("The largest free block was %s.\n", units(sheet->largest_hole).text);
}

void device_print_text(const struct device_report *report) {
    const struct analysis *analysis = &report->analysis;
    const struct snapshot_device *device = analysis->device;
    print_verdict(report);
    bool alone = true;
    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++) {
        if (!analysis->findings[kind].bytes) continue;
        (void)puts("");
        print_headline(analysis, kind);
        uint32_t shown = kind != FINDING_PEAK ? 3 : alone ? 8 : 4;
        print_holders(analysis->snapshot->text, &analysis->findings[kind], shown);
        if (kind != FINDING_PEAK || analysis->when == AT_FAILURE) (void)puts(remedies[kind]);
        alone = false;
    }
    print_sheet(&device->sheet);
    if (!device->has_history)
        (void)puts("\nIt has no history. To see the peak and the lines behind it, call\n"
                   "torch.cuda.memory._record_memory_history() at the start of the program.");
    else if (device->starts_late)
        (void)puts(
            "\nThe history starts after the first allocation, so it may miss a higher peak.");
}
