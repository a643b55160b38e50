#include "launch.h"

#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* As from a shell. */
enum {
    STATUS_CANNOT_RUN = 126,
    STATUS_NOT_FOUND = 127
};

bool launch_set(struct problem *problem, const char *name, const char *format, ...) {
    char *value;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&value, format, arguments);
    va_end(arguments);
    if (length < 0) return no_host_memory(problem);
    int failed = setenv(name, value, 1);
    free(value);
    return !failed || no_host_memory(problem);
}

bool launch_join(const char *name, const char *before, const char *separator, const char *after,
                 struct problem *problem) {
    if (!before) before = "";
    if (!after) after = "";
    return launch_set(problem, name, "%s%s%s", before, *before && *after ? separator : "", after);
}

/* The command is in the package's bin/, or in the bin/ of a build. */
bool launch_add_boot_folder(struct problem *problem) {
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
        return launch_join("PYTHONPATH", found, ":", getenv("PYTHONPATH"), problem);
    }
    return trouble(problem,
                   "the Python package is not beside %s: run the `kintsu` that pip "
                   "installed",
                   own);
}

bool launch_bad_flag(int flag, char **argv, struct problem *problem) {
    if (flag == ':') return bad_input(problem, "%s needs a value", argv[optind - 1]);
    return bad_input(problem, "unknown flag %s: see `kintsu %s --help`", argv[optind - 1], argv[0]);
}

void launch(char **program) {
    struct problem problem = {0};
    execvp(program[0], program);
    int status = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN;
    problem_set(&problem, STATUS_BAD_INPUT, "cannot run \"%s\": %m", program[0]);
    (void)problem_print(&problem, NULL);
    exit(status);
}
