/* kintsu report: says why GPU memory ran out. */
#include "analysis/oom_lead.h"
#include "base/units.h"
#include "commands.h"
#include "common/printable.h"
#include "common/printed.h"
#include "common/progress.h"
#include "doctor/jobs.h"
#include "flags.h"
#include "input/status.h"
#include "output/oom/output.h"
#include "output/page/page.h"
#include "output/snapshot_output.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/resource.h>
#include <unistd.h>

#define JSON_VERSION 1
#define DIVIDER "\n----\n\n"

#define NOTHING_TO_READ                                                                            \
    "it is no memory snapshot, recording, trace or RMM log, and has no message such as \"CUDA "    \
    "out of memory. Tried to allocate ...\". Give the whole error with its traceback. If memory "  \
    "keeps growing, run the job under `kintsu record`. If memory is in use and nobody seems to "   \
    "own it, run `kintsu doctor`"

static const char usage[] =
    "Usage: kintsu report [FLAG]... FILE|PID...\n\n"
    "Says why GPU memory ran out, at which line, and what would fix it. A file is a PyTorch\n"
    "memory snapshot, a recording, a trace, an RMM log, or any text with an out-of-memory error\n"
    "or nvidia-smi's table in it. It may be compressed with xz, gzip or zstd. - is standard\n"
    "input. Needs no GPU. A PID is that of a job that is running on kintsu, or of its launcher.\n\n"
    "  --capacity SIZE   the memory that the job may use, such as 24GiB; a message that is\n"
    "                    given too tells this. If the job needs more, the report prices --spill\n"
    "  --bus SIZE        what the bus carries in a second, for that price, such as 25GB for\n"
    "                    PCIe 4. The default is PCIe 5's\n"
    "  --fail-on KIND    exit with 1 on such a finding: leak, fragmentation, outside-growth,\n"
    "                    host-growth, stranded, carry-over, churn or spill. May be repeated\n"
    "  --max-peak SIZE   exit with 1 if more than this was ever live on a device\n"
    "  --snapshot NUMBER in a recording, report as of that snapshot rather than of the end\n"
    "  --all             print every device of every file in full, not only the worst\n"
    "  --html FILE       also write a page with a timeline, an address map and a flame graph\n"
    "  --json            print one JSON object\n\n"
    "Exit status: 0 reported, 1 one of those checks failed, 2 bad usage or input.\n";

struct settings {
    bool json, all;
    uint64_t capacity, snapshot, bus; /* Zero if not given. */
    const char *html;                 /* NULL if not given. */
    const char *affinity;             /* From KINTSU_CONF. NULL for the default. */
    struct report_checks checks;
};

/* The text on one device, kept until all are known. */
struct section {
    char *text; /* Its first line is the verdict. */
    int urgency;
    uint64_t most_live;
    bool is_failure;
};

struct report {
    struct settings settings;
    enum exit_status status;
    ARRAY32(struct section) sections;
    unsigned snapshots;
    bool json_failed;
    struct writer root, devices, findings;
    struct oom_log log;
    struct page *page; /* NULL without --html. */
};

static void raise_status(struct report *report, enum exit_status status) {
    if (status > report->status) report->status = status;
}

static bool keep_text(struct report *report, const struct device_report *own) {
    struct printed text;
    if (printed_open(&text)) device_print_text(text.to, own);
    struct section section = {.text = printed_close(&text),
                              .urgency = own->urgency,
                              .most_live = own->analysis.most_live,
                              .is_failure = own->analysis.when == AT_FAILURE};
    if (section.text && ARRAY_PUSH(report->sections, section)) return true;
    free(section.text);
    return false;
}

static bool report_device(struct report *report, const struct snapshot *snapshot, const char *name,
                          uint32_t index) {
    const struct settings *settings = &report->settings;
    struct problem failed_check = {0};
    struct device_report own = {.file = name,
                                .index = index,
                                .analysis.capacity = settings->capacity,
                                .spill.bus = settings->bus,
                                .what_if.affinity = settings->affinity};
    bool done = device_report_run(&own, snapshot, &report->log) && keep_text(report, &own);
    if (report->page) progress_stage("drawing it");
    done = done && page_add_device(report->page, &own);
    if (done && settings->json) device_put_json(report->devices, report->findings, &own);
    if (done) device_report_check(&own, &settings->checks, &failed_check);
    if (failed_check.status) raise_status(report, problem_print(&failed_check, name));
    analysis_destroy(&own.analysis);
    return done;
}

static void finish_input(struct report *report, struct input *input,
                         const struct problem *problem) {
    input_close(input);
    progress_end();
    if (!problem->status) return;
    raise_status(report, problem_print(problem, input->name));
    page_add_problem(report->page, input->name, problem);
}

/* Leaves a snapshot open, since a later file's message may give its capacity. */
static void read_unless_snapshot(struct report *report, struct input *input, const char *path) {
    struct problem problem = {0};
    uint64_t before = report->log.found;
    bool opened = input_open(input, path, &problem);
    if (opened && input->format) return;
    if (opened && !input->start_size) opened = bad_input(&problem, "it is empty");
    if (opened && oom_log_read(&report->log, input->source, input->name, &problem) &&
        report->log.found == before)
        (void)bad_input(&problem, NOTHING_TO_READ);
    finish_input(report, input, &problem);
}

static void read_snapshot(struct report *report, struct input *input) {
    struct problem problem = {0};
    input->until_snapshot = report->settings.snapshot;
    struct snapshot *snapshot = input_read(input, &problem);
    uint32_t before = report->sections.count;
    for (uint32_t i = 0; snapshot && !problem.status && i < SNAPSHOT_MAX_DEVICES; i++)
        if (device_was_used(&snapshot->devices[i]) &&
            !report_device(report, snapshot, input->name, i))
            (void)no_host_memory(&problem);
    report->snapshots += snapshot != NULL;
    snapshot_destroy(snapshot);
    finish_input(report, input, &problem);
    if (!problem.status && report->sections.count == before && !report->settings.json)
        (void)printf("No GPU memory was in use (%s).\n", printable(input->name, FOR_TERMINAL).text);
}

static void read_running_job(struct report *report, const char *text, uint32_t pid) {
    struct problem problem = {0};
    struct jobs jobs = {0};
    if (!jobs_find(&jobs, pid, &problem)) raise_status(report, problem_print(&problem, text));
    for (uint32_t i = 0; i < jobs.list.count; i++) {
        const struct job *job = &jobs.list.items[i];
        struct input input = {.name = job->name,
                              .source = source_open(job->path, &problem),
                              .format = &format_status};
        if (input.source)
            read_snapshot(report, &input);
        else
            finish_input(report, &input, &problem);
    }
    jobs_destroy(&jobs);
}

/* A file of that name comes first. */
static bool is_pid(const char *text, uint32_t *pid) {
    return jobs_parse_pid(text, pid) && access(text, F_OK) != 0;
}

/* Of several ranks, all verdicts come first, and then the worst in full. */
static void print_sections(const struct report *report) {
    const struct section *sections = report->sections.items;
    const struct section *worst = sections;
    uint32_t count = report->sections.count;
    for (uint32_t i = 0; count > 1 && i < count; i++) {
        (void)printf("%11s live  %.*s\n", units(sections[i].most_live).text,
                     (int)strcspn(sections[i].text, "\n"), sections[i].text);
        if (sections[i].urgency > worst->urgency ||
            (sections[i].urgency == worst->urgency && sections[i].most_live > worst->most_live))
            worst = &sections[i];
    }
    if (count > 1 && !report->settings.all) (void)puts("The worst follows. --all prints each.");
    for (uint32_t i = 0; i < count; i++)
        if (report->settings.all || &sections[i] == worst)
            (void)printf("%s%s", count > 1 ? DIVIDER : "", sections[i].text);
    if (!report->log.found || (count && worst->is_failure && oom_log_blames_pytorch(&report->log)))
        return;
    if (count) (void)fputs(DIVIDER, stdout);
    oom_print_text(stdout, &report->log);
}

static void report_on(struct report *report, char **paths, struct input *inputs, int count,
                      struct problem *problem) {
    const struct settings *settings = &report->settings;
    report->root = (struct writer){json_object_new_object(), &report->json_failed};
    put_count(report->root, "version", JSON_VERSION);
    report->devices = put_array(report->root, "devices");
    report->findings = put_array(report->root, "findings");
    for (int i = 0; i < count; i++) {
        uint32_t pid;
        if (is_pid(paths[i], &pid))
            read_running_job(report, paths[i], pid);
        else
            read_unless_snapshot(report, &inputs[i], paths[i]);
    }
    for (int i = 0; i < count; i++)
        if (inputs[i].source) read_snapshot(report, &inputs[i]);
    bool checks = settings->checks.max_peak ||
                  memchr(settings->checks.fail_on, true, sizeof settings->checks.fail_on);
    if (checks && !report->sections.count && !report->status)
        (void)bad_input(problem, "--fail-on and --max-peak need a snapshot of a GPU in use");
    if (!settings->json) print_sections(report);
    if (settings->json && (report->snapshots || report->log.found)) {
        oom_put_json(report->root, &report->log);
        (void)writer_print(report->root, problem);
    } else {
        json_object_put(report->root.object);
    }
    if (report->snapshots || report->log.found)
        (void)page_write(report->page, &report->log, problem);
    for (uint32_t i = 0; i < report->sections.count; i++)
        free(report->sections.items[i].text);
    ARRAY_FREE(report->sections);
}

static bool parse_snapshot(const struct flag *flag, const char *text, struct problem *problem) {
    uint64_t *number = flag->to;
    *number = strtoull(text, NULL, 10);
    return (*number && !text[strspn(text, "0123456789")]) ||
           bad_input(problem, "--snapshot needs a number from 1 up, not \"%s\"", text);
}

static bool parse_finding(const struct flag *flag, const char *text, struct problem *problem) {
    bool *fail_on = flag->to;
    for (int kind = 0; kind < FINDING_PEAK; kind++)
        if (strcasecmp(text, finding_names[kind]) == 0) return fail_on[kind] = true;
    if (strcasecmp(text, finding_names[FINDING_PEAK]) == 0)
        return bad_input(problem, "every report has a peak: use --max-peak SIZE");
    return bad_input(problem, "there is no finding \"%s\": see `kintsu report --help`", text);
}

/* Every rank's snapshot is open at once, and the usual soft limit is 1024. */
static void allow_many_files(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    (void)setrlimit(RLIMIT_NOFILE, &limit);
}

bool command_report(int argc, char **argv, struct problem *problem) {
    static struct report report;
    struct settings *settings = &report.settings;
    bool help = false;
    const struct flag flags[] = {{"--capacity", parse_gpu_size, .to = &settings->capacity},
                                 {"--bus", parse_gpu_size, .to = &settings->bus},
                                 {"--fail-on", parse_finding, .to = settings->checks.fail_on},
                                 {"--max-peak", parse_gpu_size, .to = &settings->checks.max_peak},
                                 {"--snapshot", parse_snapshot, .to = &settings->snapshot},
                                 {"--html", parse_text, .to = &settings->html},
                                 {"--json", .given = &settings->json},
                                 {"--all", .given = &settings->all},
                                 {"--help", .given = &help, .letter = 'h'},
                                 {0}};
    while (next_flag(argc, argv, ":h", flags, problem)) {
        if (problem->status) return false;
        if (help) return show_usage(usage);
    }
    if (optind == argc && settings->html)
        return bad_input(problem, "no file to read: \"%s\" names the page for --html",
                         settings->html);
    if (optind == argc) return bad_input(problem, "no file to read: see `kintsu report --help`");
    if (settings->html)
        report.page = page_open(settings->html, argv + optind, argc - optind, problem);
    if (problem->status) return false;

    /* But for the rule for streams, the replays are of kintsu as it comes. Above all, they must not
     * record themselves. */
    settings->affinity = what_if_configured_affinity();
    (void)unsetenv("KINTSU_CONF");
    allow_many_files();
    struct input *inputs = calloc((size_t)argc, sizeof *inputs);
    if (inputs || no_host_memory(problem))
        report_on(&report, argv + optind, inputs, argc - optind, problem);
    page_destroy(report.page);
    free(inputs);
    if (problem->status) return false;
    problem->status = report.status;
    return true;
}
