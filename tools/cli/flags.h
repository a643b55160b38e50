/* What the subcommands' command lines have in common. */
#ifndef KINTSU_TOOLS_CLI_FLAGS_H
#define KINTSU_TOOLS_CLI_FLAGS_H

#include "common/problem.h"

#include <getopt.h>

struct flag {
    const char *name; /* With its two dashes. NULL ends a table. */
    /* Reads the value into `to`. NULL for a flag that takes none. */
    bool (*parse)(const struct flag *flag, const char *text, struct problem *problem);
    void *to;
    bool *given;            /* Becomes true, unless it is NULL. */
    uint64_t most;          /* For a count. */
    const char *choices[3]; /* For parse_choice. The last may be NULL. */
    const char *alone;      /* If set, the value may be left out, and is then this. */
    bool any_case;
    char letter; /* Of its short form, if it has one. */
};

/* Takes one flag and gives its name, or NULL after the last. A wrong one sets the problem.
 * `argv[0]` is the subcommand. `letters` is getopt's, and opens with ":" or "+:", which keeps
 * getopt from printing an argument as it came. */
const char *next_flag(int argc, char **argv, const char *letters, const struct flag *flags,
                      struct problem *problem);

/* To a const char *. */
bool parse_text(const struct flag *flag, const char *text, struct problem *problem);

/* To a uint32_t, the index of the choice. */
bool parse_choice(const struct flag *flag, const char *text, struct problem *problem);

/* To a uint64_t. The second is for a size that is compared with a job's, where 24 meant as GiB
 * would pass unnoticed. */
bool parse_size(const struct flag *flag, const char *text, struct problem *problem);
bool parse_gpu_size(const struct flag *flag, const char *text, struct problem *problem);

/* To a double, in seconds. */
bool parse_interval(const struct flag *flag, const char *text, struct problem *problem);

/* Prints a command's --help, and gives true. */
bool show_usage(const char *usage);

#endif
