#include "commands.h"
#include "common/match.h"
#include "internal.h"

#include <stdio.h>
#include <string.h>

#ifdef COMMAND_ON_JEMALLOC
#include <jemalloc/jemalloc.h>
#endif

/* COMMAND_LACKS names the packages that a build through pip had to do without. */
#ifdef COMMAND_LACKS
#define IF_BUILT(command) left_out
static bool left_out(int argc, char **argv, struct problem *problem) {
    (void)argc;
    if (strcmp(argv[0], "leaks") == 0) { /* The summary at exit then prints addresses. */
        problem->status = STATUS_TROUBLE;
        return true;
    }
    return trouble(problem,
                   "`kintsu %s` was left out of this build, which lacked " COMMAND_LACKS
                   ". Install those and then kintsu again, or use the prebuilt wheel",
                   argv[0]);
}
#else
#define IF_BUILT(command) command
#endif

static const struct command {
    const char *name, *summary; /* No summary for one that is not for users. */
    bool (*run)(int argc, char **argv, struct problem *problem);
} commands[] = {
    {"run", "start a CUDA or PyTorch program with kintsu as its allocator", command_run},
    {"record", "start a program on its own allocator, and record its memory", command_record},
    {"report", "say why GPU memory ran out, from a message, a log or a snapshot",
     IF_BUILT(command_report)},
    {"top", "show the memory of the jobs that are running on kintsu", IF_BUILT(command_top)},
    {"diff", "say what grew between two snapshots", IF_BUILT(command_diff)},
    {"doctor", "say who holds the GPUs' memory now", IF_BUILT(command_doctor)},
    {"replay", "run allocation traces through the allocator, with or without a GPU",
     IF_BUILT(command_replay)},
    {"attribute", "score how much each training sample influenced each query",
     IF_BUILT(command_attribute)},
    {"options", "list the allocator's options", command_options},
    {"leaks", NULL, IF_BUILT(command_leaks)},
    {NULL, NULL, NULL},
};

static void print_usage(FILE *to) {
    (void)fputs("Usage: kintsu COMMAND [ARGUMENT]...\n"
                "       kintsu --help | --version\n\n",
                to);
    for (const struct command *command = commands; command->name; command++)
        if (command->summary) (void)fprintf(to, "  %-9s %s\n", command->name, command->summary);
    (void)fputs("\n`kintsu COMMAND --help` says more.\n", to);
}

static void print_version(void) {
    (void)printf("kintsu %s\nallocator's records: %s\n", kintsu_version(), host_backend());
#ifdef COMMAND_ON_JEMALLOC
    const char *version = "";
    size_t size = sizeof(const char *);
    (void)mallctl("version", (void *)&version, &size, NULL, 0);
    (void)printf("command's malloc: jemalloc %.*s\n", (int)strcspn(version, "-"), version);
#endif
}

static enum exit_status dispatch(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return STATUS_BAD_INPUT;
    }
    const char *name = argv[1];
    if (IS_ANY(name, "--help", "-h", "help")) {
        print_usage(stdout);
        return STATUS_OK;
    }
    if (strcmp(name, "--version") == 0) {
        print_version();
        return STATUS_OK;
    }
    struct problem problem = {0};
    for (const struct command *command = commands; command->name; command++)
        if (strcmp(name, command->name) == 0)
            return command->run(argc - 1, argv + 1, &problem) ? problem.status
                                                              : problem_print(&problem, NULL);
    problem_set(&problem, STATUS_BAD_INPUT, "unknown command \"%s\": see `kintsu --help`", name);
    return problem_print(&problem, NULL);
}

int main(int argc, char **argv) {
    recording_ignore_environment();
    enum exit_status status = dispatch(argc, argv);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        (void)fputs("kintsu: cannot write to standard output\n", stderr);
        if (status < STATUS_BAD_INPUT) status = STATUS_BAD_INPUT;
    }
    return (int)status;
}
