/* The options, and their parser. */
#ifndef KINTSU_BASE_OPTIONS_H
#define KINTSU_BASE_OPTIONS_H

#include <kintsu/kintsu.h>
#include <limits.h>

enum option {
    OPT_LIMIT,
    OPT_SPILL,
    OPT_STITCH,
    OPT_MAX_VIEWS,
    OPT_THRASH_PERCENT,
    OPT_MAX_PAGE_SIZE,
    OPT_PENDING_PERCENT,
    OPT_WAIT_TIMEOUT_MS,
    OPT_STREAM_AFFINITY,
    OPT_PINNED_HEAP,
    OPT_DRIVER_HOOKS,
    OPT_SANITIZE,
    OPT_QUARANTINE,
    OPT_SUMMARY,
    OPT_STATUS,
    OPT_RECORD,
    OPT_RECORD_SIGNAL,
    OPT_RECORD_DEPTH,
    OPT_RECORD_LIMIT,
    OPT_RECORD_MMAP,
    OPT_COUNT
};

/* The values of the option `stream_affinity`. */
enum affinity {
    AFFINITY_OFF,
    AFFINITY_ON,
    AFFINITY_AUTO
};

/* The option `spill` is zero for off, this for on, or else the most bytes to pin. */
#define SPILL_ON UINT64_MAX

#define MAX_NATIVE_FRAMES 128

struct options {
    uint64_t value[OPT_COUNT];
    uint64_t given; /* A bit for each option that was set. */
    char record_path[PATH_MAX];
};

void options_init(struct options *options);
kintsu_status options_find(const char *name, enum option *option);
kintsu_status options_set(struct options *options, const char *name, const char *value);

/* "name=value,name=value". An error leaves the earlier ones set. */
kintsu_status options_parse(struct options *options, const char *text);

struct option_row {
    const char *name;
    enum {
        OPTION_BYTES,
        OPTION_COUNT,
        OPTION_SWITCH,
        OPTION_CHOICE, /* A switch that may also be "auto", which is 2 and its default. */
        OPTION_BUDGET, /* A switch whose "on" is SPILL_ON, or a size. */
        OPTION_SIGNAL, /* 0 for none, 1 for SIGUSR1 and 2 for SIGUSR2. */
        OPTION_PATH    /* 1 if there is one. */
    } type;
    bool start_only; /* Cannot change once a device is in use. */
    uint64_t initial, min, max;
    const char *help;
};

/* The options table, for help texts. NULL past the last row. */
const struct option_row *options_row(size_t index);

/* The option `limit`, or UINT64_MAX for none. */
static inline uint64_t options_limit(const struct options *options) {
    return options->value[OPT_LIMIT] ? options->value[OPT_LIMIT] : UINT64_MAX;
}

#endif
