#include "base/bits.h"
#include "common/printable.h"
#include "snapshot_output.h"

#include <inttypes.h>
#include <string.h>

#define MOST_PATH_BYTES 200 /* Of a longer path, the end is shown. */

static bool is_pytorch(const struct snapshot *snapshot) {
    return snapshot->program == PROGRAM_PYTORCH;
}

static const char *remedy(const struct snapshot *snapshot, enum finding_kind kind) {
    static const char *const general[FINDING_KINDS] = {
        [FINDING_FRAGMENTATION] =
            "Allocate those blocks before the rest, or give them a pool of their own.",
        [FINDING_LEAK] = "Look for a path that misses their free, or a container that keeps them.",
        [FINDING_HOST] = "Look for a container that keeps something from each step.",
        [FINDING_SPILL] = "To stay on the GPU, work on less at a time.",
        [FINDING_OUTSIDE] =
            "Look for another library's pool, or plans, handles or graphs made in the loop.",
        [FINDING_STRANDED] = "Use one pool for all graphs, and release pools that are done with.",
        [FINDING_CARRY_OVER] =
            "Free it before the next step begins, or keep only what you need of it.",
        [FINDING_CHURN] =
            "Take kintsu_trim() out of the loop. If there is none, the job is at its limit.",
        [FINDING_PEAK] =
            "To lower it, work on less at a time, or free those at the top of this list sooner."};
    static const char *const in_pytorch[FINDING_KINDS] = {
        [FINDING_LEAK] =
            "Look for what keeps these: a list, a hook, or a sum without .item() or .detach().",
        [FINDING_HOST] =
            "Look for a loss that is kept without .item(), or a list of results on the CPU.",
        [FINDING_SPILL] = "To stay on the GPU, shrink the batch, or checkpoint activations.",
        [FINDING_CARRY_OVER] =
            "Delete the last step's outputs before the next begins, or keep only what you need.",
        [FINDING_CHURN] =
            "Take empty_cache() out of the loop. If there is none, the job is at its limit.",
        [FINDING_PEAK] =
            "To lower it, shrink the batch, or checkpoint the layers at the top of this list."};
    static const char *const on_its_allocator[FINDING_KINDS] = {
        [FINDING_FRAGMENTATION] =
            "Allocate those blocks before the rest, or change the allocator: see below.",
        [FINDING_STRANDED] = "Use fewer streams, or one pool for all graphs."};
    if (!is_pytorch(snapshot)) return general[kind];
    if (!ran_on_kintsu(snapshot) && on_its_allocator[kind]) return on_its_allocator[kind];
    return in_pytorch[kind] ? in_pytorch[kind] : general[kind];
}

/* ---- Sites ---- */

static void print_code_line(FILE *to, const struct stacks *stacks, struct code_line line,
                            bool whole_path) {
    const char *file = stacks_text(stacks, line.file);
    if (!whole_path) file = basename(file);
    if (strlen(file) > MOST_PATH_BYTES) {
        SAY("...");
        file += strlen(file) - MOST_PATH_BYTES;
        while ((*file & 0xc0) == 0x80) /* The rest of a character. */
            file++;
    }
    SAY("%s", printable(file, FOR_TERMINAL).text);
    if (line.line) SAY(":%" PRIu32, line.line);
    if (line.function)
        SAY(" in %.100s", printable(stacks_text(stacks, line.function), FOR_TERMINAL).text);
}

void site_print_text(FILE *to, const struct stacks *stacks, const struct site *site) {
    const char *label = site_label_text(site);
    bool user = is_somewhere(site->user);
    bool library = is_somewhere(site->library);
    if (label) SAY("%s%s", label, user || library ? ", at " : "");
    if (user) print_code_line(to, stacks, site->user, true);
    if (user && library) SAY(", through ");
    if (library) print_code_line(to, stacks, site->library, !user);
    struct package_name package = package_of(stacks, site->library);
    bool names_package = user && *package.text && strcmp(package.text, "torch") != 0;
    if (names_package) SAY(" (%s", printable(package.text, FOR_TERMINAL).text);
    if (site->module_path)
        SAY("%s%s", names_package ? ", " : " (",
            printable(stacks_text(stacks, site->module_path), FOR_TERMINAL).text);
    if (names_package || site->module_path) SAY(")");
}

static void print_holders(FILE *to, const struct stacks *stacks, const struct finding *finding,
                          uint32_t shown) {
    uint64_t rest = finding->bytes;
    for (uint32_t i = 0; i < finding->holder_count && i < shown; i++) {
        const struct holder *holder = &finding->holders[i];
        SAY("  %11s %6" PRIu32 "x  ", units(holder->bytes).text, holder->count);
        site_print_text(to, stacks, holder->site);
        SAY("\n");
        rest -= holder->bytes;
    }
    if (finding->holder_count > shown)
        SAY("  %11s %7s  %" PRIu32 " more\n", units(rest).text, "", finding->holder_count - shown);
}

/* ---- Findings ---- */

static void print_leak(FILE *to, const struct analysis *analysis, uint64_t bytes) {
    uint32_t times = analysis->leaking_steps;
    if (analysis->steps_are_samples) {
        SAY("Leak: %s so far, in %" PRIu32 " blocks.\n", units(bytes).text,
            analysis->findings[FINDING_LEAK].count);
        return;
    }
    if (analysis->leak_is_earlier_run) {
        SAY("Leak: %s of an earlier run was still live when step %" PRIu32 " began another.\n",
            units(bytes).text, analysis->second_set.newer_step);
        return;
    }
    uint64_t at_that_rate = analysis->leak_per_step * analysis->steps.count;
    bool was_steady = gap_between(at_that_rate, bytes) <= bytes / 10;
    bool in_bursts = analysis->leak_piles_up && times > 1 && times < analysis->steps.count / 2;
    if (in_bursts)
        SAY("Leak: %s at a time, %" PRIu32 " times",
            units(analysis->leak_per_set ? analysis->leak_per_set : bytes / times).text, times);
    else if (was_steady)
        SAY("Leak: %s a step", units(analysis->leak_per_step).text);
    if (in_bursts || was_steady)
        SAY(" in %" PRIu32 " steps, %s so far", analysis->steps.count, units(bytes).text);
    else
        SAY("Leak: %s so far in %" PRIu32 " steps, and lately %s a step", units(bytes).text,
            analysis->steps.count, units(analysis->leak_per_step).text);
    if (analysis->leak_usual_size && analysis->findings[FINDING_LEAK].holders->site->label)
        SAY(", mostly in blocks of %" PRIu64 " bytes", analysis->leak_usual_size);
    uint64_t left = steps_until(&analysis->forecast, analysis->capacity);
    if (analysis->capacity && left > LONGEST_RUN_STEPS)
        SAY(". That will never fill the GPU, but a kept loss keeps its graph in the host's memory");
    else if (analysis->capacity && left > 1)
        SAY(". Even a perfect allocator runs out %" PRIu64 " steps later", left);
    SAY(".\n");
}

static void print_peak(FILE *to, const struct analysis *analysis, uint64_t bytes) {
    SAY("%s was live ", bytes ? units(bytes).text : "Nothing");
    if (analysis->when == AT_FAILURE)
        SAY("when a request for %s failed", units(analysis->device->failure.bytes).text);
    else
        SAY(analysis->when == AT_PEAK ? "at the peak" : "at the snapshot");
    if (analysis->when == AT_FAILURE && analysis->capacity)
        SAY(", with room for %s", units(analysis->capacity).text);
    else if (analysis->when == AT_PEAK && analysis->device->has_segments)
        SAY(", and up to %s reserved", units(analysis->most_reserved).text);
    SAY(bytes ? ":\n" : ".\n");
}

static void print_headline(FILE *to, const struct analysis *analysis, enum finding_kind kind) {
    const struct finding *finding = &analysis->findings[kind];
    struct units_text size = units(finding->bytes);
    if (kind == FINDING_LEAK)
        print_leak(to, analysis, finding->bytes);
    else if (kind == FINDING_PEAK)
        print_peak(to, analysis, finding->bytes);
    else if (kind == FINDING_FRAGMENTATION)
        SAY("Fragmentation: %s is free between blocks, in holes of at most %s. They are pinned "
            "by:\n",
            size.text, units(analysis->holes[0].bytes).text);
    else if (kind == FINDING_HOST && analysis->host_per_step)
        SAY("Host growth: the process takes %s more of the host's memory in each step, and %s so "
            "far.\n",
            units(analysis->host_per_step).text, size.text);
    else if (kind == FINDING_HOST)
        SAY("Host growth: autograd's graphs are piling up, and take at least %s of the host's "
            "memory.\n",
            size.text);
    else if (kind == FINDING_SPILL)
        SAY("Spill: up to %s was in the host's memory, which this report counts as reserved:\n",
            size.text);
    else if (kind == FINDING_OUTSIDE)
        SAY("Growth outside the allocator: %s in %" PRIu64 " s, in this process.\n", size.text,
            analysis->outside.seconds);
    else if (kind == FINDING_STRANDED)
        SAY("Stranded: %s is idle in %s%s. It was fetched by:\n", size.text,
            !analysis->stranded_in_pools ? "other streams' caches"
            : analysis->stranded_in_pools < finding->bytes
                ? "graphs' pools and other streams' caches"
                : "graphs' pools",
            ran_on_kintsu(analysis->snapshot) ? "" : ", which inactive_split may not count");
    else if (kind == FINDING_CARRY_OVER)
        SAY("Carry-over: %s from the step before is still live at the %s.\n", size.text,
            analysis->when == AT_FAILURE ? "failure" : "peak");
    else
        SAY("Churn: %" PRIu32 " %s, %s in all, went back to the driver and were fetched again.\n",
            finding->count, ran_on_kintsu(analysis->snapshot) ? "runs of pages" : "segments",
            size.text);
}

static void print_fits(FILE *to, const struct analysis *analysis) {
    uint32_t count = 0;
    while (count < analysis->point_count &&
           (analysis->when != AT_FAILURE || analysis->timeline[count].moment <= analysis->moment))
        count++;
    if (count < 4) return;
    SAY("The largest %s, over time: ",
        analysis->capacity ? "request that would fit" : "free block");
    for (uint32_t i = 1; i < 4; i++)
        SAY("%s, ", units(largest_fit(analysis, &analysis->timeline[count * i / 4].sheet)).text);
    SAY("%s.\n", units(largest_fit(analysis, &analysis->sheet_judged)).text);
}

static void print_second_set(FILE *to, const struct analysis *analysis) {
    const struct stacks *stacks = &analysis->snapshot->stacks;
    SAY("%s of that dates from ", units(analysis->second_set.older_bytes).text);
    if (analysis->second_set.older_step)
        SAY("step %" PRIu32, analysis->second_set.older_step);
    else
        SAY("before the first step");
    SAY(", and step %" PRIu32 " was making a second set (%s), at\n  ",
        analysis->second_set.newer_step, units(analysis->second_set.newer_bytes).text);
    site_print_text(to, stacks, &stacks->sites.items[analysis->second_set.site]);
    SAY("\nIf the first set is an earlier run's, %s\n",
        is_pytorch(analysis->snapshot)
            ? "delete its optimizer and model. kintsu.why() names what keeps them."
            : "free it before the next.");
}

static void print_failed_line(FILE *to, const struct analysis *analysis) {
    const struct stacks *stacks = &analysis->snapshot->stacks;
    uint32_t stack = analysis->device->failure.stack;
    SAY("That request came from ");
    site_print_text(to, stacks, &stacks->sites.items[stacks->list.items[stack].site]);
    SAY("\n");
}

static void print_spike(FILE *to, const struct analysis *analysis) {
    SAY("Step %" PRIu32 " needed %s%s, and nine in ten of the other steps at most %s.\n"
        "Cap or split the largest inputs, or let `kintsu run --spill` take such a step.\n",
        analysis->spike.step, analysis->when == AT_FAILURE ? "at least " : "",
        units(analysis->spike.need).text, units(analysis->spike.usual).text);
}

/* Only where something has stayed that should not have. */
static void print_variables(FILE *to, const struct analysis *analysis) {
    const struct snapshot *snapshot = analysis->snapshot;
    if (!snapshot->holders.count ||
        !(has_finding(analysis, FINDING_LEAK) || snapshot->graph_bytes ||
          analysis->second_set.older_bytes || analysis->when == AT_FAILURE))
        return;
    SAY("\n");
    for (const char *rest = snapshot->holders.items; *rest;) {
        char line[STACKS_MAX_NAME];
        int length = (int)strcspn(rest, "\n");
        (void)snprintf(line, sizeof line, "%.*s", length, rest);
        SAY("%s\n", printable(line, FOR_TERMINAL).text);
        rest += length + (rest[length] != '\0');
    }
}

static void print_finding(FILE *to, const struct device_report *report, enum finding_kind kind,
                          bool alone) {
    const struct analysis *analysis = &report->analysis;
    alone &= !report->split.is_known;
    SAY("\n");
    print_headline(to, analysis, kind);
    bool names_request = kind == FINDING_PEAK && analysis->when == AT_FAILURE &&
                         analysis->device->failure.stack != STACK_NONE;
    uint32_t lines = kind != FINDING_PEAK ? 3 : alone ? 6 : 4;
    print_holders(to, &analysis->snapshot->stacks, &analysis->findings[kind],
                  lines - names_request);
    if (kind == FINDING_FRAGMENTATION) print_fits(to, analysis);
    if (names_request) print_failed_line(to, analysis);
    if (kind == FINDING_LEAK && analysis->leak_is_earlier_run)
        SAY("Delete that run's optimizer and model, and whatever refers to them.\n");
    else if (kind == FINDING_PEAK && analysis->second_set.older_bytes &&
             !analysis->leak_is_earlier_run)
        print_second_set(to, analysis);
    else if (kind == FINDING_PEAK && analysis->spike.step)
        print_spike(to, analysis);
    else if (kind == FINDING_CHURN && analysis->churn_is_at_limit && analysis->capacity)
        SAY("The job is at its limit, where that is the price of going on. See the replays "
            "below.\n");
    else if (kind != FINDING_PEAK ||
             (analysis->when == AT_FAILURE && alone && analysis->findings[kind].bytes))
        SAY("%s\n", remedy(analysis->snapshot, kind));
}

/* ---- The whole ---- */

static uint32_t device_allocations(const struct snapshot_device *device) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < device->lives.count; i++)
        count += device->lives.items[i].born != 0;
    return count;
}

/* The verdict on a file that is too short to show a leak. */
static void print_what_is_live(FILE *to, const struct device_report *report) {
    const struct analysis *analysis = &report->analysis;
    uint64_t live = analysis->findings[FINDING_PEAK].bytes;
    SAY("%s was live at the %s", live ? units(live).text : "nothing",
        analysis->when == AT_PEAK ? "peak" : "snapshot");
    for (enum part part = 0; report->split.is_known && part < PART_OTHER; part++)
        if (report->split.bytes[part] > live / 2) SAY(", mostly %s", part_name(part));
    if (!analysis->device->has_history) SAY("; it has no history");
}

static void print_verdict(FILE *to, const struct device_report *report) {
    const struct analysis *analysis = &report->analysis;
    int found = 0;
    SAY("GPU %" PRIu32 " in %s: ", report->index, printable(report->file, FOR_TERMINAL).text);
    if (analysis->when == AT_FAILURE) SAY("out of memory; ");
    for (int kind = 0; kind < FINDING_PEAK; kind++)
        if (analysis->findings[kind].bytes) SAY("%s%s", found++ ? ", " : "", finding_names[kind]);
    bool is_tight = analysis->device->has_segments && report->what_if.advice == ADVICE_STAY;
    bool too_large = analysis->capacity && analysis->device->failure.bytes > analysis->capacity;
    bool any_live = analysis->findings[FINDING_PEAK].bytes != 0;
    if (!found && analysis->when == AT_FAILURE)
        SAY(too_large  ? "the request alone is too large"
            : any_live ? "live memory is what fills it"
                       : "nothing was live, so the request is too large for what was free");
    else if (!found && analysis->second_set.older_bytes)
        SAY("%s may be left from an earlier run", units(analysis->second_set.older_bytes).text);
    else if (!found && analysis->steps_are_samples)
        SAY("no leak%s in %" PRIu32 " allocations, which form no steps",
            is_tight ? " and no fragmentation" : "", device_allocations(analysis->device));
    else if (!found && analysis->steps.count)
        SAY("no leak%s in %" PRIu32 " steps", is_tight ? " and no fragmentation" : "",
            analysis->steps.count);
    else if (!found)
        print_what_is_live(to, report);
    if (report->what_if.advice == ADVICE_SWITCH && report->what_if.saving)
        SAY(". It could do with %s less", units(report->what_if.saving).text);
    if (report->what_if.sharing.kept)
        SAY(". %s is idle on other streams", units(sharing_gain(&report->what_if.sharing)).text);
    if (report->what_if.advice == ADVICE_NO_HELP) SAY(". No allocator would help");
    SAY(".\n");
    if (analysis->unclear_host_per_step)
        SAY("The process takes %s more of the host's memory in each step. That is a leak, unless "
            "libraries are keeping a plan for each new shape.\n",
            units(analysis->unclear_host_per_step).text);
}

struct sheet_line sheet_line(const struct snapshot *snapshot, const struct device_sheet *sheet,
                             int index) {
    bool own = !ran_on_kintsu(snapshot);
    const struct sheet_line lines[SHEET_LINES] = {
        {sheet->requested, "live blocks, as asked for"},
        {sheet->rounding, "their rounding"},
        {sheet->pending, "freed, but waiting for another stream"},
        {sheet->pooled, is_pytorch(snapshot) ? "free, but kept for CUDA graphs and MemPools"
                                             : "free, but kept for pools"},
        {sheet->split,
         own ? "free, between blocks in use (inactive_split)" : "free, in PyTorch's own segments"},
        {sheet->expandable, own ? "free, in expandable segments, which inactive_split leaves out"
                                : "free, beside blocks in use"},
        {sheet->cached, own ? "free, in unused segments, which inactive_split leaves out"
                            : "free, in whole pages, which serve any request at the limit"},
    };
    return lines[index];
}

static void print_sheet(FILE *to, const struct snapshot *snapshot, const struct device_sheet *sheet,
                        const char *when) {
    SAY("\n%s, %s was reserved:\n", when, units(sheet->reserved).text);
    for (int i = 0; i < SHEET_LINES; i++) {
        struct sheet_line line = sheet_line(snapshot, sheet, i);
        if (line.bytes) SAY("  %11s  %s\n", units(line.bytes).text, line.meaning);
    }
    if (sheet->largest_hole)
        SAY("The largest free block was %s.\n", units(sheet->largest_hole).text);
}

static void print_caveats(FILE *to, const struct analysis *analysis) {
    const struct snapshot *snapshot = analysis->snapshot;
    const struct snapshot_device *device = analysis->device;
    bool survived = device->failure.moment && analysis->when != AT_FAILURE;
    bool had_room = analysis->when == AT_FAILURE && device->has_segments &&
                    analysis->capacity >
                        analysis->sheet_judged.reserved + device->failure.bytes + NOTABLE_BYTES;
    bool is_short = device->has_history && !analysis->steps.count && analysis->when != AT_FAILURE;
    bool device_filled = analysis->outside.bytes && !analysis->outside.own_process;
    if (!device->has_history || device->starts_late || survived || had_room || is_short ||
        device_filled || snapshot->note_count)
        SAY("\n");
    if (had_room)
        SAY("With %s to use, that request would have passed. The job had a lower cap, or "
            "something else held the rest.\n",
            units(analysis->capacity).text);
    if (device_filled)
        SAY("The rest of the GPU grew by %s in %" PRIu64 " s, perhaps in another process. "
            "`kintsu doctor --watch PID` tells which.\n",
            units(analysis->outside.bytes).text, analysis->outside.seconds);
    if (snapshot->has_only_survivors)
        SAY("A running job shows only its live blocks. For its peak and the variables that hold "
            "them,\nadd --record FILE to `kintsu run`.\n");
    else if (!device->has_history && !is_pytorch(snapshot))
        SAY("It has no history: nothing was allocated or freed while it was being recorded.\n");
    else if (!device->has_history && ran_on_kintsu(snapshot))
        SAY("It has no history. To see the peak and the lines behind it, call kintsu.record(FILE) "
            "at\n"
            "the program's start, or run it under `kintsu run --record FILE`.\n");
    else if (!device->has_history)
        SAY("It has no history. To see the peak and the lines behind it, run the program under\n"
            "`kintsu record`, or call torch.cuda.memory._record_memory_history() at its start.\n");
    else if (device->starts_late)
        SAY("The history starts after the first allocation, so it may miss a higher peak.\n");
    if (is_short) SAY("It has no loop of four steps or more, so it cannot show a leak.\n");
    if (survived)
        SAY("A request for %s failed on the way, and the program went on.\n",
            units(device->failure.bytes).text);
    for (uint32_t i = 0; i < snapshot->note_count; i++)
        SAY("%s\n",
            printable(stacks_text(&snapshot->stacks, snapshot->notes[i]), FOR_TERMINAL).text);
}

void device_print_text(FILE *to, const struct device_report *report) {
    const struct analysis *analysis = &report->analysis;
    const struct snapshot_device *device = analysis->device;
    print_verdict(to, report);
    bool alone = true;
    for (enum finding_kind kind = 0; kind < FINDING_KINDS; kind++) {
        if (kind == FINDING_SPILL) print_variables(to, analysis);
        if (!has_finding(analysis, kind)) continue;
        print_finding(to, report, kind, alone);
        alone = false;
    }
    if (report->split.is_known) split_print_text(to, report);
    if (report->what_if.count) what_if_print_text(to, report);
    if (report->spill.moved) spill_price_print_text(to, &report->spill);
    if (report->what_if.sharing.kept) sharing_print_text(to, report);
    if (device->has_segments && analysis->when == AT_FAILURE &&
        analysis->sheet_judged.requested != device->sheet.requested)
        print_sheet(to, analysis->snapshot, &analysis->sheet_judged, "At the failure");
    else if (device->has_segments)
        print_sheet(to, analysis->snapshot, &device->sheet,
                    analysis->when == AT_FAILURE ? "At the failure" : "At the end");
    print_caveats(to, analysis);
}
