#include "flags.h"

#include "base/units.h"
#include "common/match.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_FLAGS 32
#define PAST_LETTERS 256

/* getopt takes such a value only after "=". A size, "on" or "off" is surely meant for the flag. */
static const char *optional_value(const struct flag *flag, int argc, char **argv) {
    uint64_t bytes;
    const char *next = optind < argc ? argv[optind] : "";
    bool is_value = units_parse(next, &bytes) || IS_ANY(next, "on", "off");
    return is_value ? argv[optind++] : flag->alone;
}

const char *next_flag(int argc, char **argv, const char *letters, const struct flag *flags,
                      struct problem *problem) {
    struct option options[MAX_FLAGS + 1] = {{0}};
    for (int i = 0; flags[i].name; i++) {
        KINTSU_ASSERT(i < MAX_FLAGS);
        int takes = flags[i].alone ? optional_argument : required_argument;
        options[i] = (struct option){flags[i].name + 2, flags[i].parse ? takes : no_argument, NULL,
                                     flags[i].letter ? flags[i].letter : PAST_LETTERS + i};
    }
    int before = optind;
    int found = getopt_long(argc, argv, letters, options, NULL);
    if (found == -1) return NULL;
    for (int i = 0; flags[i].name; i++) {
        if (options[i].val != found) continue;
        if (flags[i].given) *flags[i].given = true;
        const char *value =
            !optarg && flags[i].alone ? optional_value(&flags[i], argc, argv) : optarg;
        if (flags[i].parse) (void)flags[i].parse(&flags[i], value, problem);
        return flags[i].name;
    }
    /* In the middle of a word such as -json, getopt has not moved past it yet. */
    const char *passed = optind > before ? argv[optind - 1] : "";
    if (found == ':')
        (void)bad_input(problem, "%s needs a value", passed);
    else if (strncmp(passed, "--", 2) == 0)
        (void)bad_input(problem, "unknown flag %s: see `kintsu %s --help`", passed, argv[0]);
    else
        (void)bad_input(problem, "unknown flag -%c: see `kintsu %s --help`", optopt, argv[0]);
    return passed;
}

bool parse_text(const struct flag *flag, const char *text, struct problem *problem) {
    (void)problem;
    *(const char **)flag->to = text;
    return true;
}

bool parse_choice(const struct flag *flag, const char *text, struct problem *problem) {
    const char *const *names = flag->choices;
    uint32_t *choice = flag->to;
    for (*choice = 0; *choice < 3 && names[*choice]; ++*choice)
        if ((flag->any_case ? strcasecmp : strcmp)(text, names[*choice]) == 0) return true;
    if (!names[2])
        return bad_input(problem, "%s takes %s or %s, not \"%s\"", flag->name, names[0], names[1],
                         text);
    return bad_input(problem, "%s takes %s, %s or %s, not \"%s\"", flag->name, names[0], names[1],
                     names[2], text);
}

bool parse_size(const struct flag *flag, const char *text, struct problem *problem) {
    uint64_t *bytes = flag->to;
    return (units_parse(text, bytes) && *bytes > 0) ||
           bad_input(problem,
                     "%s takes a size above zero, such as 1073741824 or 1.5GiB, not \"%s\"",
                     flag->name, text);
}

bool parse_gpu_size(const struct flag *flag, const char *text, struct problem *problem) {
    if (!units_lacks_unit(text)) return parse_size(flag, text, problem);
    return bad_input(problem, "%s needs a unit, as in %sGiB, %sMiB or %sB", flag->name, text, text,
                     text);
}

bool show_usage(const char *usage) {
    (void)fputs(usage, stdout);
    return true;
}

bool parse_interval(const struct flag *flag, const char *text, struct problem *problem) {
    char *end;
    double *seconds = flag->to;
    *seconds = strtod(text, &end);
    return (!*end && *seconds >= 0.001 && *seconds <= 86400) ||
           bad_input(problem, "--interval takes seconds from 0.001 to 86400, not \"%s\"", text);
}
