#include "command.h"

#include "record/claim.h"

#include <check.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_ARGUMENTS 16

static char scratch[] = P_tmpdir "/kintsu-test-XXXXXX";
static char out[1 << 20], err[1 << 18];

void scratch_enter(void) {
    ck_assert_ptr_nonnull(mkdtemp(scratch));
    ck_assert_int_eq(chdir(scratch), 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

void scratch_leave(void) {
    (void)nftw(scratch, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

void scratch_enter_own(void) {
    char folder[] = "test-XXXXXX";
    ck_assert(mkdtemp(folder) && chdir(folder) == 0);
    ck_assert(!unsetenv("WORLD_SIZE") && !unsetenv("SLURM_STEP_NUM_TASKS") &&
              !unsetenv(RECORD_RUN_VARIABLE));
}

void write_file(const char *name, const char *text) {
    FILE *file = fopen(name, "w");
    ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void read_file(const char *name, char *text, size_t capacity) {
    FILE *file = fopen(name, "r");
    ck_assert_ptr_nonnull(file);
    text[fread(text, 1, capacity - 1, file)] = '\0';
    ck_assert_int_eq(fclose(file), 0);
}

const char *programs_folder(void) {
    static char path[PATH_MAX];
    ck_assert_ptr_nonnull(realpath("/proc/self/exe", path));
    *strrchr(path, '/') = '\0';
    return path;
}

struct ended run_command(const char *input, const char *const *arguments) {
    char path[PATH_MAX + sizeof "/kintsu"];
    (void)snprintf(path, sizeof path, "%s/kintsu", programs_folder());
    char *argv[MAX_ARGUMENTS + 2] = {path};
    for (int i = 0; arguments[i]; i++) {
        ck_assert_int_lt(i, MAX_ARGUMENTS);
        argv[i + 1] = (char *)arguments[i];
    }
    write_file("stdin", input);
    const int fresh = O_WRONLY | O_CREAT | O_TRUNC;
    posix_spawn_file_actions_t actions;
    pid_t child = 0;
    int status = 0;
    ck_assert(posix_spawn_file_actions_init(&actions) == 0 &&
              posix_spawn_file_actions_addopen(&actions, 0, "stdin", O_RDONLY, 0) == 0 &&
              posix_spawn_file_actions_addopen(&actions, 1, "stdout", fresh, 0600) == 0 &&
              posix_spawn_file_actions_addopen(&actions, 2, "stderr", fresh, 0600) == 0 &&
              posix_spawn(&child, argv[0], &actions, NULL, argv, environ) == 0 &&
              posix_spawn_file_actions_destroy(&actions) == 0);
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    read_file("stdout", out, sizeof out);
    read_file("stderr", err, sizeof err);
    /* A sanitizer's exit status could pass for one of ours. */
    ck_assert_msg(WIFEXITED(status) && !strstr(err, "Sanitizer") && !strstr(err, "runtime error"),
                  "kintsu crashed: %.2000s", err);
    return (struct ended){WEXITSTATUS(status), out, err};
}

static json_object *parse(const char *text, size_t length, int flags) {
    json_tokener *parser = json_tokener_new();
    json_tokener_set_flags(parser, flags);
    json_object *object = json_tokener_parse_ex(parser, text, (int)length);
    json_tokener_free(parser);
    return object;
}

/* The strict mode of json-c 0.18 takes each byte beyond ASCII for a control character. */
static bool is_strict_json(const char *text, size_t length) {
    char *ascii = strndup(text, length);
    ck_assert_ptr_nonnull(ascii);
    for (char *c = ascii; *c; c++)
        if (*c & 0x80) *c = '?';
    json_object *object = parse(ascii, length, JSON_TOKENER_STRICT);
    free(ascii);
    return json_object_put(object) == 1;
}

json_object *field(int line, const char *path) {
    static json_object *object;
    const char *start = out;
    for (; line > 0 && *start; start++)
        if (*start == '\n') line--;
    size_t length = strcspn(start, "\n");
    json_object_put(object);
    object = parse(start, length, JSON_TOKENER_VALIDATE_UTF8);
    ck_assert_msg(object && is_strict_json(start, length),
                  "no JSON in \"%.500s\", after \"%.500s\"", start, err);
    json_object *value = NULL;
    ck_assert_msg(json_pointer_get(object, path, &value) == 0, "no %s in %.1000s", path, start);
    return value;
}

uint64_t count_field(const char *path) {
    json_object *value = field(0, path);
    ck_assert_msg(json_object_is_type(value, json_type_int), "%s is not an integer", path);
    return json_object_get_uint64(value);
}

const char *text_field(const char *path) {
    return json_object_get_string(field(0, path));
}
