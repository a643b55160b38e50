#include "options.h"

#include "bits.h"
#include "error.h"
#include "units.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const struct option_row rows[OPT_COUNT] = {
    [OPT_LIMIT] = {"limit", OPTION_BYTES, .max = INT64_MAX,
                   .help = "Most memory to reserve on each device; 0 for no limit"},
    [OPT_SPILL] = {"spill", OPTION_BUDGET, .max = INT64_MAX,
                   .help = "Put what a device cannot hold in the host's memory: as much as is "
                           "safe, or at most this size"},
    [OPT_STITCH] = {"stitch", OPTION_SWITCH, .initial = 1, .max = 1,
                    .help = "Join free pages into views rather than grow"},
    [OPT_MAX_VIEWS] = {"max_views", OPTION_COUNT, .initial = 256, .max = 65536,
                       .help = "Idle views kept mapped for reuse on each device"},
    [OPT_THRASH_PERCENT] = {"thrash_percent", OPTION_COUNT, .initial = 25, .max = 1000,
                            .help = "How far above the peak requested to grow while views are "
                                    "built faster than they are reused"},
    [OPT_MAX_PAGE_SIZE] = {"max_page_size", OPTION_BYTES, .initial = 32 * MIB, .min = 64 * KIB,
                           .max = GIB,
                           .help =
                               "Largest page: smaller ones fit tighter, larger ones map faster"},
    [OPT_PENDING_PERCENT] = {"pending_percent", OPTION_COUNT, .initial = 10, .max = 100000,
                             .help = "Share of the peak requested that may be pending on other "
                                     "streams before a request waits rather than grows"},
    [OPT_WAIT_TIMEOUT_MS] = {"wait_timeout_ms", OPTION_COUNT, .initial = 1000, .max = 3600000,
                             .help = "Longest such wait; 0 never waits below the limit"},
    [OPT_STREAM_AFFINITY] = {"stream_affinity", OPTION_CHOICE, .start_only = true,
                             .initial = AFFINITY_AUTO, .max = AFFINITY_AUTO,
                             .help = "Keep freed memory on its stream until a trim or the limit; "
                                     "auto does so for PyTorch and CuPy, but not for the C calls"},
    [OPT_PINNED_HEAP] = {"pinned_heap", OPTION_SWITCH, .initial = 1, .max = 1,
                         .help = "Serve PyTorch's pinned tensors, in their exact sizes"},
    [OPT_DRIVER_HOOKS] = {"driver_hooks", OPTION_SWITCH, .start_only = true, .initial = 1, .max = 1,
                          .help = "Let kintsu.install() answer for tensors when other libraries "
                                  "ask the driver, as `kintsu run` does"},
    [OPT_SANITIZE] = {"sanitize", OPTION_SWITCH, .start_only = true, .max = 1,
                      .help = "Let compute-sanitizer see overruns and uses after free"},
    [OPT_QUARANTINE] = {"quarantine", OPTION_BYTES, .initial = 256 * MIB, .max = INT64_MAX,
                        .help = "Under `sanitize`, how much more must be freed before a freed "
                                "block is reused"},
    [OPT_SUMMARY] = {"summary", OPTION_SWITCH, .initial = 1, .max = 1,
                     .help = "At exit, print what was spilled, and under `kintsu run` the peak and "
                             "the leaks"},
    [OPT_STATUS] = {"status", OPTION_SWITCH, .start_only = true, .initial = 1, .max = 1,
                    .help = "Under `kintsu run` and install(), let `kintsu top` see the job"},
    [OPT_RECORD] = {"record", OPTION_PATH, .max = 1,
                    .help = "Record every event to this file, for `kintsu report`"},
    [OPT_RECORD_SIGNAL] = {"record_signal", OPTION_SIGNAL, .initial = 1, .max = 2,
                           .help = "The signal that puts a snapshot in the recording"},
    [OPT_RECORD_DEPTH] = {"record_depth", OPTION_COUNT, .initial = 32, .min = 1,
                          .max = MAX_NATIVE_FRAMES,
                          .help = "Frames to record of each C stack; 1 is much the fastest"},
    [OPT_RECORD_LIMIT] = {"record_limit", OPTION_BYTES, .initial = 128 * MIB, .max = INT64_MAX,
                          .help = "After this many bytes of events, go on in a new file and keep "
                                  "one earlier file; 0 for no limit"},
    [OPT_RECORD_MMAP] = {"record_mmap", OPTION_SWITCH, .initial = 1, .max = 1,
                         .help = "Where the file system allows, record through a mapping rather "
                                 "than with a system call for each event"},
};

/* No name or value is nearly this long, but for a path. */
enum {
    MAX_SETTING_LENGTH = 200
};

const struct option_row *options_row(size_t index) {
    return index < OPT_COUNT ? &rows[index] : NULL;
}

void options_init(struct options *options) {
    *options = (struct options){0};
    for (int i = 0; i < OPT_COUNT; i++)
        options->value[i] = rows[i].initial;
}

static const char *strip(const char *text, size_t *length) {
    static const char padding[] = " \t\r\n\"'";
    for (; *length && strchr(padding, text[0]); --*length)
        text++;
    while (*length && strchr(padding, text[*length - 1]))
        --*length;
    return text;
}

/* Copies text without the blanks and quotes around it, in lower case whatever the locale, and with
 * nothing in it that could disturb a terminal. */
static void tidy(char *out, const char *text, size_t length) {
    text = strip(text, &length);
    if (length > MAX_SETTING_LENGTH) length = MAX_SETTING_LENGTH;
    for (size_t i = 0; i < length; i++) {
        int c = (unsigned char)text[i];
        if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
        out[i] = (char)(c < ' ' || c > '~' ? '?' : c);
    }
    out[length] = '\0';
}

kintsu_status options_find(const char *name, enum option *option) {
    char tidied[MAX_SETTING_LENGTH + 1];
    tidy(tidied, name, strlen(name));
    for (char *dash = tidied; (dash = strchr(dash, '-'));)
        *dash = '_';
    for (int i = 0; i < OPT_COUNT; i++) {
        if (strcmp(tidied, rows[i].name) != 0) continue;
        *option = (enum option)i;
        return KINTSU_OK;
    }
    error_set("unknown option '%s'; the options are", tidied);
    for (int i = 0; i < OPT_COUNT; i++)
        error_append("%s %s", i ? "," : "", rows[i].name);
    return KINTSU_ERR_OPTION;
}

static bool parse_switch(const char *text, uint64_t *value) {
    static const char *const words[] = {"off", "on", "false", "true", "no", "yes", "0", "1"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        *value = i % 2;
        if (strcmp(text, words[i]) == 0) return true;
    }
    return false;
}

static bool parse_signal(const char *text, uint64_t *value) {
    static const char *const words[] = {"off", "usr1", "usr2"};
    if (strncmp(text, "sigusr", 6) == 0) text += 3;
    if (strcmp(text, "none") == 0) text = words[0]; /* As `kintsu record --signal` has it. */
    for (*value = 0; *value < sizeof words / sizeof *words; ++*value)
        if (strcmp(text, words[*value]) == 0) return true;
    return false;
}

/* In a list of settings, %2C and the like stand for the characters that would end the path. */
static kintsu_status set_path(struct options *options, const char *text, size_t length,
                              bool escaped) {
    size_t used = 0;
    for (size_t i = 0; i < length; i++) {
        if (used + 1 == sizeof options->record_path)
            return fail(KINTSU_ERR_OPTION, "the path for option 'record' is too long");
        char c = text[i];
        if (escaped && c == '%' && i + 2 < length && isxdigit((unsigned char)text[i + 1]) &&
            isxdigit((unsigned char)text[i + 2])) {
            c = (char)strtoul((const char[]){text[i + 1], text[i + 2], '\0'}, NULL, 16);
            i += 2;
        }
        options->record_path[used++] = c;
    }
    options->record_path[used] = '\0';
    options->value[OPT_RECORD] = *options->record_path != '\0';
    options->given |= bit(OPT_RECORD);
    return KINTSU_OK;
}

static bool parse_value(const struct option_row *row, const char *text, uint64_t *value) {
    if (row->type == OPTION_SIGNAL) return parse_signal(text, value);
    if (row->type == OPTION_CHOICE && strcmp(text, "auto") == 0) {
        *value = row->max;
        return true;
    }
    if (row->type == OPTION_SWITCH || row->type == OPTION_CHOICE) return parse_switch(text, value);
    if (row->type == OPTION_BUDGET && parse_switch(text, value)) {
        if (*value) *value = SPILL_ON;
        return true;
    }
    if (row->type == OPTION_COUNT && text[strspn(text, "0123456789")]) return false;
    return units_parse(text, value) && *value >= row->min && *value <= row->max;
}

kintsu_status options_set(struct options *options, const char *name, const char *value) {
    enum option option;
    TRY(options_find(name, &option));
    const struct option_row *row = &rows[option];
    if (row->type == OPTION_PATH) return set_path(options, value, strlen(value), false);
    char text[MAX_SETTING_LENGTH + 1];
    tidy(text, value, strlen(value));
    uint64_t parsed;
    bool is_large = option == OPT_LIMIT || (option == OPT_SPILL && !parse_switch(text, &parsed));
    if (is_large && units_lacks_unit(text))
        return fail(KINTSU_ERR_OPTION, "option '%s' needs a unit, as in %sGiB, %sMiB or %sB",
                    row->name, text, text, text);
    if (strlen(text) < MAX_SETTING_LENGTH && parse_value(row, text, &parsed)) {
        options->value[option] = parsed;
        options->given |= bit((int)option);
        return KINTSU_OK;
    }
    error_set("bad value '%s' for option '%s': expected ", text, row->name);
    if (row->type == OPTION_SWITCH)
        error_append("on or off");
    else if (row->type == OPTION_CHOICE)
        error_append("on, off or auto");
    else if (row->type == OPTION_BUDGET)
        error_append("on, off or a size such as 64GiB");
    else if (row->type == OPTION_SIGNAL)
        error_append("USR1, USR2 or off");
    else if (row->type == OPTION_COUNT)
        error_append("a whole number from %" PRIu64 " to %" PRIu64, row->min, row->max);
    else if (row->min)
        error_append("a size from %s to %s", units(row->min).text, units(row->max).text);
    else
        error_append("a size such as 512MiB or 20GiB");
    return KINTSU_ERR_OPTION;
}

static kintsu_status parse_setting(struct options *options, const char *text, size_t length) {
    char setting[MAX_SETTING_LENGTH + 1];
    tidy(setting, text, length);
    if (!setting[0]) return KINTSU_OK;
    size_t name_length = strcspn(text, "=:");
    char name[MAX_SETTING_LENGTH + 1];
    tidy(name, text, min_u64(name_length, length));
    if (strcmp(name, rows[OPT_RECORD].name) == 0) {
        if (name_length >= length)
            return fail(KINTSU_ERR_OPTION, "option 'record' needs a path: record=run.kintsu");
        length -= name_length + 1;
        text = strip(text + name_length + 1, &length);
        return set_path(options, text, length, true);
    }
    if (strlen(setting) == MAX_SETTING_LENGTH)
        return fail(KINTSU_ERR_OPTION, "the setting '%.40s...' is too long", setting);
    /* PYTORCH_CUDA_ALLOC_CONF uses colons, so people type those too. */
    char *value = setting + strcspn(setting, "=:");
    if (*value) *value++ = '\0';
    return options_set(options, setting, value);
}

kintsu_status options_parse(struct options *options, const char *text) {
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0) text += 3;
    while (*text) {
        size_t length = strcspn(text, ",;\r\n");
        TRY(parse_setting(options, text, length));
        text += length + (text[length] != '\0');
    }
    return KINTSU_OK;
}
