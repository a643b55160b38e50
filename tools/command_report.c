/* kintsu report: says why GPU memory ran out. */
#include "commands.h"
#include "flags.h"
#include "input/torch_snapshot.h"
#include "printable.h"
#include "report/oom_cause.h"
#include "report/oom_output.h"
#include "report/snapshot_output.h"
#include "units.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define JSON_VERSION 1

static const char usage[] =
    "Usage: kintsu report [FLAG]... FILE...\n\n"
    "Says why GPU memory ran out and at which line, from a PyTorch memory snapshot, from "
    "PyTorch's\n"
    "message, or from a log that holds some. Needs no GPU. A file may be compressed with xz, gzip "
    "or\n"
    "zstd. - is standard input.\n\n"
    "  --capacity SIZE   the memory that the job may use; a message that is given too tells this\n"
    "  --fail-on KIND    exit with 1 on such a finding: leak, fragmentation, stranded, carry-over\n"
    "                    or churn. May be repeated\n"
    "  --max-peak SIZE   exit with 1 if more than this was ever live on a device\n"
    "  --json            print one JSON object\n\n"
    "Exit status: 0 reported, 1 one of those checks failed, 2 bad usage or input.\n";

struct settings {
    bool json;
    uint64_t capacity, max_peak; /* Zero if not given. */
    bool fail_on[FINDING_PEAK];
};

struct report {
    struct settings settings;
    enum exit_status status;
    unsigned sections;
    bool json_failed;
    struct writer root, devices, findings;
    struct snapshot snapshot; /* One at a time. */
    struct oom_log log;
};

struct input {
    const char *name;
    struct source *source; /* NULL once it has been read. */
    const char *start;
    size_t start_size;
};

static void begin_section(struct report *report) {
    if (report->sections++ && !report->settings.json) (void)puts("\n----\n");
}

static void raise_status(struct report *report, enum exit_status status) {
    if (status > report->status) report->status = status;
}

/* What PyTorch could have reserved, by the first message about that device. */
static uint64_t capacity_of(const struct report *report, uint32_t device) {
    for (size_t i = 0; !report->settings.capacity && i < oom_log_kept(&report->log); i++) {
        const struct oom_message *message = &report->log.messages[i];
        struct oom_verdict verdict = oom_judge(message);
        if (message->device != device) continue;
        if (verdict.bound == BOUND_CAP) return verdict.room;
        if (oom_known(verdict.foreign))
            return message->reserved + (verdict.bound == BOUND_DEVICE ? message->free : 0);
    }
    return report->settings.capacity;
}

static void run_checks(struct report *report, const struct device_report *own) {
    const struct analysis *analysis = &own->analysis;
    const struct settings *settings = &report->settings;
    struct problem problem = {0};
    for (int kind = 0; kind < FINDING_PEAK; kind++)
        if (settings->fail_on[kind] && analysis->findings[kind].bytes)
            problem_set(&problem, STATUS_OUT_OF_MEMORY, "GPU %u has the finding \"%s\"", own->index,
                        finding_names[kind]);
    if (settings->max_peak && analysis->most_live > settings->max_peak)
        problem_set(&problem, STATUS_OUT_OF_MEMORY, "GPU %u had %s live, over the --max-peak of %s",
                    own->index, units(analysis->most_live).text, units(settings->max_peak).text);
    if (settings->fail_on[FINDING_LEAK] && !analysis->steps.count)
        problem_set(&problem, STATUS_BAD_INPUT,
                    "GPU %u cannot be checked for leaks: that takes a history with Python stacks, "
                    "of four steps or more",
                    own->index);
    if (problem.status) raise_status(report, problem_print(&problem, own->file));
}

static bool report_devices(struct report *report, const char *name, struct problem *problem) {
    unsigned before = report->sections;
    for (uint32_t index = 0; index < SNAPSHOT_MAX_DEVICES; index++) {
        const struct snapshot_device *device = &report->snapshot.devices[index];
        if (!device->sheet.segments && !device->lives.count && !device->failed_at) continue;
        struct device_report own = {.file = name, .index = index};
        own.analysis = (struct analysis){.snapshot = &report->snapshot,
                                         .device = device,
                                         .capacity = capacity_of(report, index)};
        bool analysed = analysis_run(&own.analysis);
        if (analysed) {
            begin_section(report);
            if (report->settings.json)
                device_put_json(report->devices, report->findings, &own);
            else
                device_print_text(&own);
            run_checks(report, &own);
        }
        analysis_destroy(&own.analysis);
        if (!analysed) return no_host_memory(problem);
    }
    if (report->sections > before) return true;
    begin_section(report);
    if (!report->settings.json)
        (void)printf("No GPU memory was in use (%s).\n", printable(name, FOR_TERMINAL).text);
    return true;
}

static void finish_input(struct report *report, struct input *input,
                         const struct problem *problem) {
    source_close(input->source);
    input->source = NULL;
    if (problem->status) raise_status(report, problem_print(problem, input->name));
}

/* Leaves a snapshot open, since a later file's message may give its capacity. */
static void read_unless_snapshot(struct report *report, struct input *input, const char *path) {
    struct problem problem = {0};
    input->name = strcmp(path, "-") == 0 ? "standard input" : path;
    input->source = source_open(path, &problem);
    input->start = input->source ? source_peek(input->source, &input->start_size, &problem) : NULL;
    if (input->start && torch_snapshot_recognise(input->start, input->start_size)) return;
    uint64_t before = report->log.found;
    if (input->start && strncmp(input->start, "PK\3\4", 4) == 0)
        (void)bad_input(&problem,
                        "it is a zip archive, as torch.save writes: unpack it, or save the "
                        "snapshot with torch.cuda.memory._dump_snapshot");
    else if (input->start && oom_log_read(&report->log, input->source, input->name, &problem) &&
             report->log.found == before)
        (void)bad_input(&problem, "it is no memory snapshot, and has no message such as \"CUDA out "
                                  "of memory. Tried to allocate ...\"");
    finish_input(report, input, &problem);
}

static void read_snapshot(struct report *report, struct input *input) {
    struct problem problem = {0};
    if (torch_snapshot_read(input->source, input->start, input->start_size, &report->snapshot,
                            &problem))
        (void)report_devices(report, input->name, &problem);
    snapshot_destroy(&report->snapshot);
    finish_input(report, input, &problem);
}

static void report_on(struct report *report, char **paths, struct input *inputs, int count,
                      struct problem *problem) {
    const struct settings *settings = &report->settings;
    report->root = (struct writer){json_object_new_object(), &report->json_failed};
    put_count(report->root, "version", JSON_VERSION);
    report->devices = put_array(report->root, "devices");
    report->findings = put_array(report->root, "findings");
    for (int i = 0; i < count; i++)
        read_unless_snapshot(report, &inputs[i], paths[i]);
    for (int i = 0; i < count; i++)
        if (inputs[i].source) read_snapshot(report, &inputs[i]);
    bool checks = settings->max_peak || memchr(settings->fail_on, true, sizeof settings->fail_on);
    if (checks && !report->sections && !report->status)
        (void)bad_input(problem, "--fail-on and --max-peak need a snapshot");
    if (report->log.found) begin_section(report);
    if (report->log.found && !settings->json) oom_print_text(&report->log);
    if (report->sections && settings->json) {
        oom_put_json(report->root, &report->log);
        (void)writer_print(report->root, problem);
    } else {
        json_object_put(report->root.object);
    }
}

static bool parse_flag(int flag, const char *text, struct settings *settings,
                       struct problem *problem) {
    switch (flag) {
    case 'j':
        settings->json = true;
        return true;
    case 'c':
        return parse_size("--capacity", optarg, &settings->capacity, problem);
    case 'p':
        return parse_size("--max-peak", optarg, &settings->max_peak, problem);
    case 'f':
        for (int kind = 0; kind < FINDING_PEAK; kind++) {
            if (strcasecmp(optarg, finding_names[kind]) != 0) continue;
            settings->fail_on[kind] = true;
            return true;
        }
        return bad_input(problem, "there is no finding \"%s\": see `kintsu report --help`", optarg);
    case ':':
        return bad_input(problem, "%s needs a value", text);
    default:
        return bad_input(problem, "unknown flag %s: see `kintsu report --help`", text);
    }
}

enum exit_status command_report(int argc, char **argv) {
    static const struct option flags[] = {
        {"capacity", required_argument, NULL, 'c'}, {"fail-on", required_argument, NULL, 'f'},
        {"max-peak", required_argument, NULL, 'p'}, {"json", no_argument, NULL, 'j'},
        {"help", no_argument, NULL, 'h'},           {0}};
    struct problem problem = {0};
    struct settings settings = {0};
    for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        if (flag == 'h') {
            (void)fputs(usage, stdout);
            return STATUS_OK;
        }
        if (!parse_flag(flag, argv[optind - 1], &settings, &problem)) break;
    }
    if (optind == argc) (void)bad_input(&problem, "no file to read: see `kintsu report --help`");
    if (problem.status) return problem_print(&problem, NULL);

    struct report *report = calloc(1, sizeof *report);
    struct input *inputs = calloc((size_t)argc, sizeof *inputs);
    if (report && inputs) {
        report->settings = settings;
        report_on(report, argv + optind, inputs, argc - optind, &problem);
    } else {
        (void)no_host_memory(&problem);
    }
    enum exit_status status = report ? report->status : STATUS_OK;
    free(report);
    free(inputs);
    return problem.status ? problem_print(&problem, NULL) : status;
}
