/* Runs the `kintsu` that lies beside the test program, in a scratch folder. */
#ifndef KINTSU_TESTS_COMMAND_H
#define KINTSU_TESTS_COMMAND_H

#include <json-c/json.h>
#include <stdint.h>
#include <string.h>

#define ASSERT_HAS(text, part)                                                                     \
    ck_assert_msg(strstr(text, part), "no \"%s\" in: %.1500s", part, text)

/* An unchecked fixture. */
void scratch_enter(void);
void scratch_leave(void);

/* A checked fixture: a new folder inside that one, and no rank or run in the environment. */
void scratch_enter_own(void);

/* Where the test program, the command and the programs that they run are. */
const char *programs_folder(void);

void write_file(const char *name, const char *text);

/* Valid until the next command. */
struct ended {
    int status;
    const char *out, *err;
};

struct ended run_command(const char *input, const char *const *arguments);

/* `KINTSU("a 0 1 0\n", "replay", "-")`: standard input, then the arguments. */
#define KINTSU(input, ...) run_command(input, (const char *const[]){__VA_ARGS__, NULL})

/* The value at a path such as "/driver_calls/map", in the strict JSON on line `line` (from 0) of
 * the latest command's output. NULL for null. Valid until the next call. */
json_object *field(int line, const char *path);

/* Of the first line. */
uint64_t count_field(const char *path);
const char *text_field(const char *path);

#endif
