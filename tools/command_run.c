/* kintsu run: starts a program so that its PyTorch and CuPy allocate from kintsu. */
#include "commands.h"
#include "internal.h"

#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* As from a shell. */
enum {
    STATUS_CANNOT_RUN = 126,
    STATUS_NOT_FOUND = 127
};

static const char usage[] =
    "Usage: kintsu run [FLAG]... [--] PROGRAM [ARGUMENT]...\n\n"
    "Runs the program with kintsu under PyTorch and CuPy, in every Python that it starts:\n"
    "  kintsu run python train.py\n"
    "  kintsu run torchrun --nproc-per-node 8 train.py\n\n"
    "  --limit SIZE          reserve at most this much on each device\n"
    "  --option NAME=VALUE   set an allocator option; `kintsu options` lists them\n";

static bool join_variable(const char *name, const char *before, const char *separator,
                          const char *after, struct problem *problem) {
    char *value;
    if (!before) before = "";
    if (!after) after = "";
    if (asprintf(&value, "%s%s%s", before, *before && *after ? separator : "", after) < 0)
        return no_host_memory(problem);
    int failed = setenv(name, value, 1);
    free(value);
    return !failed || no_host_memory(problem);
}

static bool add_option(const char *prefix, const char *text, struct problem *problem) {
    char *setting;
    if (asprintf(&setting, "%s%s", prefix, text) < 0) return no_host_memory(problem);
    bool added = library_ok(kintsu_configure(setting), problem) &&
                 join_variable("KINTSU_CONF", getenv("KINTSU_CONF"), ",", setting, problem);
    free(setting);
    return added;
}

/* The command is in the package's bin/, or in the bin/ of a build. */
static bool add_boot_folder(struct problem *problem) {
    static const char *const places[] = {"../boot", "../python/kintsu/boot"};
    char own[PATH_MAX];
    if (!realpath("/proc/self/exe", own)) return trouble(problem, "cannot find itself: %m");
    *strrchr(own, '/') = '\0';
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        char guess[PATH_MAX + 64];
        char found[PATH_MAX];
        (void)snprintf(guess, sizeof guess, "%s/%s/sitecustomize.py", own, places[i]);
        if (!realpath(guess, found)) continue;
        *strrchr(found, '/') = '\0';
        if (strchr(found, ':'))
            return trouble(problem, "PYTHONPATH cannot name %s, which has a colon", found);
        return join_variable("PYTHONPATH", found, ":", getenv("PYTHONPATH"), problem);
    }
    return trouble(problem,
                   "the Python package is not beside %s: run the `kintsu` that pip "
                   "installed",
                   own);
}

/* False with no problem after --help. */
static bool prepare(int argc, char **argv, struct problem *problem) {
    static const struct option flags[] = {{"limit", required_argument, NULL, 'l'},
                                          {"option", required_argument, NULL, 'o'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    if (!library_ok(kintsu_configure(""), problem)) return false;
    for (int flag; (flag = getopt_long(argc, argv, "+:h", flags, NULL)) != -1;) {
        if (flag == 'h') {
            (void)fputs(usage, stdout);
            return false;
        }
        if (flag == ':') return bad_input(problem, "%s needs a value", argv[optind - 1]);
        if (flag == '?')
            return bad_input(problem, "unknown flag %s: see `kintsu run --help`", argv[optind - 1]);
        if (!add_option(flag == 'l' ? "limit=" : "", optarg, problem)) return false;
    }
    if (optind == argc) return bad_input(problem, "no program to run: see `kintsu run --help`");
    return add_boot_folder(problem);
}

enum exit_status command_run(int argc, char **argv) {
    struct problem problem = {0};
    if (!prepare(argc, argv, &problem))
        return problem.status ? problem_print(&problem, NULL) : STATUS_OK;
    execvp(argv[optind], argv + optind);
    int status = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN;
    problem_set(&problem, STATUS_BAD_INPUT, "cannot run \"%s\": %m", argv[optind]);
    (void)problem_print(&problem, NULL);
    exit(status);
}
