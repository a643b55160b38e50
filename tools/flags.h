/* Flag values that several subcommands take. */
#ifndef KINTSU_TOOLS_FLAGS_H
#define KINTSU_TOOLS_FLAGS_H

#include "problem.h"
#include "units.h"

static inline bool parse_size(const char *flag, const char *text, uint64_t *bytes,
                              struct problem *problem) {
    return (units_parse(text, bytes) && *bytes > 0) ||
           bad_input(problem,
                     "%s takes a size above zero, such as 1073741824 or 1.5GiB, not \"%s\"", flag,
                     text);
}

#endif
