/* kintsu report: says why GPU memory ran out. */
#include "commands.h"
#include "report/oom_output.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JSON_VERSION 1

static const char usage[] =
    "Usage: kintsu report [--json] FILE...\n\n"
    "Says why GPU memory ran out, from PyTorch's message or a log that holds some. Needs no GPU.\n"
    "A file may be compressed with xz, gzip or zstd. - is standard input.\n\n"
    "  --json   print one JSON object\n\n"
    "Exit status: 0 reported, 2 bad usage or a file with no message.\n";

static enum exit_status read_file(struct oom_log *log, const char *path) {
    const char *name = strcmp(path, "-") == 0 ? "standard input" : path;
    struct problem problem = {0};
    uint64_t before = log->found;
    struct source *source = source_open(path, &problem);
    if (source && oom_log_read(log, source, name, &problem) && log->found == before)
        problem_set(&problem, STATUS_BAD_INPUT,
                    "no message of PyTorch's about GPU memory, such as \"CUDA out of memory. Tried "
                    "to allocate ...\", is in it");
    if (source) source_close(source);
    return problem.status ? problem_print(&problem, name) : STATUS_OK;
}

static bool print_json(const struct oom_log *log, struct problem *problem) {
    bool failed = false;
    struct writer root = {json_object_new_object(), &failed};
    put_count(root, "version", JSON_VERSION);
    oom_put_json(root, log);
    return writer_print(root, problem);
}

static enum exit_status report(char **paths, bool json, struct problem *problem) {
    struct oom_log *log = calloc(1, sizeof *log);
    if (!log) {
        (void)no_host_memory(problem);
        return problem->status;
    }
    enum exit_status status = STATUS_OK;
    for (; *paths; paths++) {
        enum exit_status own = read_file(log, *paths);
        if (own > status) status = own;
    }
    if (log->found && json) (void)print_json(log, problem);
    if (log->found && !json) oom_print_text(log);
    free(log);
    return status;
}

enum exit_status command_report(int argc, char **argv) {
    static const struct option flags[] = {
        {"json", no_argument, NULL, 'j'}, {"help", no_argument, NULL, 'h'}, {0}};
    struct problem problem = {0};
    bool json = false;
    for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        if (flag == 'h') {
            (void)fputs(usage, stdout);
            return STATUS_OK;
        }
        if (flag == 'j')
            json = true;
        else
            (void)bad_input(&problem, "unknown flag %s: see `kintsu report --help`",
                            argv[optind - 1]);
    }
    if (optind == argc) (void)bad_input(&problem, "no file to read: see `kintsu report --help`");
    enum exit_status status =
        problem.status ? problem.status : report(argv + optind, json, &problem);
    return problem.status ? problem_print(&problem, NULL) : status;
}
