/* kintsu doctor: says who holds the GPUs' memory. */
#include "commands.h"
#include "flags.h"
#include "input/text_trace.h"
#include "output/doctor.h"

#include <stdlib.h>

static const char usage[] =
    "Usage: kintsu doctor [FLAG]...\n\n"
    "Shows each GPU's memory by process, the processes that hold a GPU without being listed, "
    "cached\n"
    "files in GPU memory, and what is left. It says what to do, and kills nothing.\n\n"
    "  --json               print one JSON object\n"
    "  --watch PID          follow a job until it ends, or until Ctrl-C, and say where memory "
    "grew\n"
    "  --interval SECONDS   between its samples (default 2)\n"
    "  --samples COUNT      stop after so many\n"
    "  --root FOLDER        where the host's /proc and /sys are, from inside a container\n";

static bool parse_pid(const struct flag *flag, const char *text, struct problem *problem) {
    uint64_t *pid = flag->to;
    return text_trace_number(text, "process id", pid, problem) &&
           ((*pid && *pid <= INT32_MAX) || bad_input(problem, "there is no process %s", text));
}

static bool parse_samples(const struct flag *flag, const char *text, struct problem *problem) {
    return text_trace_number(text, "count of samples", flag->to, problem);
}

static bool diagnose(const char *root, bool json, struct problem *problem) {
    static struct survey survey;
    bool done = survey_gpus(&survey, problem) && survey_host(&survey, root, problem);
    if (done && json) done = diagnosis_print_json(&survey, problem);
    if (done && !json) diagnosis_print_text(&survey);
    survey_destroy(&survey);
    return done;
}

bool command_doctor(int argc, char **argv, struct problem *problem) {
    struct {
        bool help, json, tunes_watch;
        uint64_t pid, samples;
        double seconds;
        const char *root;
    } settings = {.seconds = 2, .root = ""};
    const struct flag flags[] = {
        {"--json", .given = &settings.json},
        {"--watch", parse_pid, .to = &settings.pid},
        {"--interval", parse_interval, &settings.seconds, .given = &settings.tunes_watch},
        {"--samples", parse_samples, &settings.samples, .given = &settings.tunes_watch},
        {"--root", parse_text, .to = &settings.root},
        {"--help", .given = &settings.help, .letter = 'h'},
        {0}};
    while (next_flag(argc, argv, ":h", flags, problem))
        if (problem->status) return false;
    if (optind < argc)
        return bad_input(problem, "\"%s\" follows no flag: see `kintsu doctor --help`",
                         argv[optind]);
    if (settings.pid ? settings.json : settings.tunes_watch)
        return bad_input(problem, "--interval and --samples go with --watch, and --json does not");
    if (settings.help) return show_usage(usage);
    if (!settings.pid) return diagnose(settings.root, settings.json, problem);
    return watch_process((uint32_t)settings.pid, settings.seconds, settings.samples, settings.root,
                         problem);
}
