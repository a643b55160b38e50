#include "module_paths.h" /* Python's headers come first. */

#include "sites.h"

#include <pthread.h>
#include <stdatomic.h>

enum {
    MAX_DEPTH = 128,
    MAX_RULES = 16,
    MAX_SITES = 1 << 15,
    SLOTS = 1 << 18, /* Half of them may fill, which bounds the memory at about 140 MB. */
    MAX_NAME_BYTES = 1024
};

/* What blocks are grouped by: the user's innermost line, and the library's line inside that. */
struct site {
    uint64_t key;
    const char *text;
};

static const struct site no_frames = {.text = "no Python frame (the backward pass, or C++)"};
static const struct site no_room = {.text = "an unrecorded line (too many different stacks)"};

/* Lines, stacks and sites by their first field, a hash that stands for all of their content. */
static const uint64_t *_Atomic slots[SLOTS];

/* Guards what follows, and the filling of slots. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic size_t record_count;
static struct site sites[MAX_SITES];
static _Atomic size_t site_count;

static struct {
    char *text;
    enum rank rank;
} rules[MAX_RULES];
static size_t rule_count;

bool sites_add_rule(const char *text, enum rank rank) {
    char *copy = rule_count < MAX_RULES ? strdup(text) : NULL;
    if (!copy) return false;
    rules[rule_count].text = copy;
    rules[rule_count++].rank = rank;
    return true;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

static uint64_t mix_text(uint64_t hash, const char *text) {
    do
        hash = mix(hash, (unsigned char)*text);
    while (*text++);
    return hash;
}

static const uint64_t *_Atomic *slot_for(uint64_t key, const void **record) {
    for (size_t i = key % SLOTS;; i = (i + 1) % SLOTS) {
        const uint64_t *found = atomic_load_explicit(&slots[i], memory_order_acquire);
        *record = found;
        if (!found || *found == key) return &slots[i];
    }
}

static const void *find(uint64_t key) {
    const void *record;
    (void)slot_for(key, &record);
    return record;
}

static void publish(const uint64_t *key) {
    const void *record;
    atomic_store_explicit(slot_for(*key, &record), key, memory_order_release);
    record_count++;
}

/* As UTF-8, cut short if need be. Python's own encoder would allocate, and so need the GIL. */
static void encode(PyObject *name, char text[MAX_NAME_BYTES]) {
    size_t length = 0;
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(name) && length + 5 <= MAX_NAME_BYTES; i++) {
        uint32_t point = PyUnicode_READ_CHAR(name, i);
        if (point < ' ' || point >> 11 == 0xd800 >> 11) point = '?';
        int following = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
        text[length++] = (char)(following ? 0xff80U >> following | point >> 6 * following : point);
        while (following--)
            text[length++] = (char)(0x80 | (point >> 6 * following & 0x3f));
    }
    text[length] = '\0';
}

static enum rank rank_of(const char *file) {
    for (size_t i = 0; i < rule_count; i++)
        if (strstr(file, rules[i].text)) return rules[i].rank;
    return RANK_USER;
}

static const struct line *line_of(struct call call) {
    char file[MAX_NAME_BYTES];
    char function[MAX_NAME_BYTES];
    encode(call.code->co_filename, file);
    encode(call.code->co_name, function);
    int number = call_line(call);
    uint64_t key = mix(mix_text(mix_text(1, file), function), (uint64_t)number);
    const struct line *known = find(key);
    if (known) return known;
    size_t file_bytes = strlen(file) + 1;
    size_t function_bytes = strlen(function) + 1;
    struct line *line = malloc(sizeof *line + file_bytes + function_bytes);
    if (!line) return NULL;
    char *names = (char *)(line + 1);
    *line =
        (struct line){key, memcpy(names, file, file_bytes),
                      memcpy(names + file_bytes, function, function_bytes), number, rank_of(file)};
    publish(&line->key);
    return line;
}

static int innermost(const struct stack *stack, enum rank rank) {
    int index = 0;
    while (index < stack->depth && stack->lines[index]->rank != rank)
        index++;
    return index;
}

static const char *base_name(const char *file) {
    const char *slash = strrchr(file, '/');
    return slash ? slash + 1 : file;
}

/* As " (transformers, layers.*.mlp)", or empty. */
static void describe_within(const char *file, const struct line *path, char *text, size_t size) {
    const char *package = "";
    for (const char *found = file; (found = strstr(found, "-packages/")); package = found)
        found += strlen("-packages/");
    int length = strchr(package, '/') ? (int)strcspn(package, "/") : 0;
    *text = '\0';
    if (length || path)
        (void)snprintf(text, size, " (%.*s%s%s)", length, package, length && path ? ", " : "",
                       path ? path->function : "");
}

static const struct site *site_of(const struct stack *stack) {
    int user = innermost(stack, RANK_USER);
    int library = innermost(stack, RANK_LIBRARY);
    const struct line *first = stack->lines[user < stack->depth      ? user
                                            : library < stack->depth ? library
                                                                     : 0];
    const struct line *second =
        library < user && user < stack->depth ? stack->lines[library] : NULL;
    uint64_t key = mix(mix(2, first->key), second ? second->key : 0);
    if (stack->path) key = mix(key, stack->path->key);
    const struct site *known = find(key);
    if (known) return known;
    char *text;
    char within[2 * MAX_NAME_BYTES];
    describe_within(second ? second->file : "", stack->path, within, sizeof within);
    if (site_count == MAX_SITES ||
        (second ? asprintf(&text, "%s:%d in %s, through %s:%d in %s%s", first->file, first->number,
                           first->function, base_name(second->file), second->number,
                           second->function, within)
                : asprintf(&text, "%s:%d in %s%s", first->file, first->number, first->function,
                           within)) < 0)
        return &no_room;
    struct site *site = &sites[site_count++];
    *site = (struct site){key, text};
    publish(&site->key);
    return site;
}

static bool has_room(void) {
    return record_count + MAX_DEPTH + 2 < SLOTS / 2;
}

/* The program's own lines always have the other half. */
static bool has_room_for_paths(void) {
    return record_count < SLOTS / 4 && site_count < MAX_SITES / 2;
}

static bool wants_path(const struct stack *stack, const struct call *calls) {
    int user = innermost(stack, RANK_USER);
    int call = 0;
    while (call < user && !is_module_call(calls[call]))
        call++;
    return call < user && innermost(stack, RANK_LIBRARY) < user;
}

static const struct stack *add_stack(uint64_t key, const struct line *path,
                                     const struct call *calls, int depth) {
    const struct stack *known = find(key);
    if (known || !has_room()) return known;
    struct stack *stack = malloc(sizeof *stack + (size_t)depth * sizeof(struct line *));
    if (!stack) return NULL;
    *stack = (struct stack){.key = key, .path = path, .depth = depth};
    for (int i = 0; i < depth; i++) {
        stack->lines[i] = line_of(calls[i]);
        if (stack->lines[i]) continue;
        free(stack);
        return NULL;
    }
    stack->wants_path = wants_path(stack, calls);
    stack->site = site_of(stack);
    publish(&stack->key);
    return stack;
}

static __attribute__((noinline)) const struct stack *
locate_anew(python_frame *frame, uint64_t key, const struct line *path, const void **site) {
    struct call calls[MAX_DEPTH];
    int depth = walk_frames(frame, calls, MAX_DEPTH);
    const struct stack *stack = NULL;
    if (depth && has_room()) {
        (void)pthread_mutex_lock(&mutex);
        stack = add_stack(key, path, calls, depth);
        (void)pthread_mutex_unlock(&mutex);
    }
    *site = depth ? &no_room : &no_frames;
    return stack;
}

static __attribute__((noinline)) const struct stack *with_path(python_frame *frame,
                                                               const struct stack *plain) {
    const struct line *path = module_path_at(frame);
    if (!path) return plain;
    uint64_t key = mix(plain->key, path->key);
    const void *unused;
    const struct stack *stack = find(key);
    if (!stack && has_room_for_paths()) stack = locate_anew(frame, key, path, &unused);
    return stack ? stack : plain;
}

static void locate(const void **site, const void **stack_out) {
    python_frame *frame = innermost_frame();
    *site = &no_frames;
    if (!frame) return;
    uint64_t key = hash_frames(frame, MAX_DEPTH);
    const struct stack *stack = find(key);
    if (!stack && !(stack = locate_anew(frame, key, NULL, site))) return;
    if (stack->wants_path) stack = with_path(frame, stack);
    *site = stack->site;
    *stack_out = stack;
}

static const char *describe(const void *site) {
    bool is_ours =
        site == &no_frames || site == &no_room || (uintptr_t)site - (uintptr_t)sites < sizeof sites;
    return is_ours ? ((const struct site *)site)->text : NULL;
}

static bool read_frame(const void *whole, uint32_t index, kintsu_frame *frame) {
    const struct stack *stack = whole;
    uint32_t paths = stack->path != NULL;
    if (index >= (uint32_t)stack->depth + paths) return false;
    const struct line *line = index < paths ? stack->path : stack->lines[index - paths];
    *frame =
        (kintsu_frame){line->key, line->file, line->function,
                       line->number < 0 ? 0 : (uint32_t)line->number, line->rank == RANK_PLUMBING};
    return true;
}

const kintsu_site_source python_sites = {locate, describe, read_frame};
