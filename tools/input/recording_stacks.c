#include "recording_stacks.h"

#include "binary.h"
#include "common/match.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum {
    MAX_INLINED = 16,
    MAX_NOTES = 3,
    MAX_TEXT_BYTES = 64 << 20
};

enum module_owner {
    OWNER_USER,
    OWNER_LIBRARY,  /* Installed by the system or by pip. */
    OWNER_RUNTIME,  /* Of the language, or of PyTorch. */
    OWNER_ALLOCATOR /* kintsu, and CUDA between it and the caller. Their frames are left out. */
};

struct recorded_module {
    uint32_t path; /* The number of a text. */
    enum module_owner owner;
    struct binary *binary; /* NULL if it is not looked into. */
    bool borrowed;         /* From an earlier definition of the same file. */
};

struct recorded_frame {
    uint32_t first, count; /* In `lines`. */
};

#define OR_NO_MEMORY(done) ((done) || no_host_memory(all->builder->problem))

static bool undefined(const struct recording_stacks *all, const struct record *record) {
    return record_corrupt(record, all->builder->problem, "it refers to something not yet defined");
}

/* ---- Texts ---- */

static bool define_text(struct recording_stacks *all, const struct record *record) {
    if (all->text.count > MAX_TEXT_BYTES)
        return bad_input(all->builder->problem,
                         "the recording has more than 64 MiB of names, which is the limit");
    if (!OR_NO_MEMORY(ARRAY_PUSH(all->texts, all->text.count) &&
                      ARRAY_MAKE_ROOM(all->text, record->count + 1)))
        return false;
    memcpy(all->text.items + all->text.count, record->text, record->count);
    all->text.count += record->count;
    all->text.items[all->text.count++] = '\0';
    return true;
}

/* The number is not past the last. */
static const char *text_of(const struct recording_stacks *all, uint64_t number) {
    return number ? all->text.items + all->texts.items[number - 1] : "";
}

static bool has_two_texts(const struct recording_stacks *all, const struct record *record) {
    return (record->fields[0] <= all->texts.count && record->fields[1] <= all->texts.count) ||
           undefined(all, record);
}

/* ---- Modules ---- */

static enum module_owner owner_of(const char *path) {
    const char *name = basename(path);
    if (STARTS_WITH(name, "libkintsu", "adapter-torch2.", "libcuda.so", "libcudart"))
        return OWNER_ALLOCATOR;
    if (STARTS_WITH(name, "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver",
                    "libcusparse", "libnccl"))
        return OWNER_LIBRARY;
    if (STARTS_WITH(name, "libc.so", "libc-2.", "libpthread", "ld-linux", "libstdc++", "libgomp",
                    "libasan", "libtsan", "libffi", "python3", "libpython", "libtorch", "libc10") ||
        strstr(path, "/lib-dynload/"))
        return OWNER_RUNTIME;
    return STARTS_WITH(path, "/lib/", "/lib64/", "/usr/lib", "/usr/local/cuda") ||
                   strstr(path, "-packages/")
               ? OWNER_LIBRARY
               : OWNER_USER;
}

static bool note_state(struct recording_stacks *all, const struct recorded_module *module) {
    static const char *const causes[] = {
        [BINARY_MISSING] = "is missing, so its frames have offsets. Copy it to the current folder",
        [BINARY_CHANGED] = "has changed since it ran, so its frames have offsets and no lines",
        [BINARY_BARE] = "has no lines, so its frames have offsets. Build it with -g"};
    enum binary_state state = binary_state(module->binary);
    if (state == BINARY_WITH_LINES || module->owner != OWNER_USER || all->notes == MAX_NOTES)
        return true;
    all->notes++;
    return builder_note(all->builder, "%.800s %s.", text_of(all, module->path), causes[state]);
}

static bool note_too_many(struct recording_stacks *all) {
    return builder_note(all->builder,
                        "It names more than %d binaries or %d places in them, so later C frames "
                        "have offsets and no lines.",
                        RECORDING_MAX_BINARIES, RECORDING_MAX_LOOKUPS);
}

/* For the latest module. An index is large, so a binary gets one however many paths lead to it. */
static bool open_binary(struct recording_stacks *all, const struct binary_identity *identity) {
    struct recorded_module *module = &all->modules.items[all->modules.count - 1];
    const uint64_t stamp[] = {identity->bytes, identity->modified_s};
    const char *name = basename(identity->path);
    uint64_t key = *identity->build_id
                       ? mix_bytes(identity->build_id, strlen(identity->build_id))
                       : mix_bytes(stamp, sizeof stamp) ^ mix_bytes(name, strlen(name));
    uint32_t known;
    module->borrowed = table_get_index(&all->modules_by_binary, key, &known);
    module->binary = module->borrowed ? all->modules.items[known].binary : binary_open(identity);
    return OR_NO_MEMORY(module->binary &&
                        (module->borrowed || binary_state(module->binary) < BINARY_BARE ||
                         table_put_index(&all->modules_by_binary, key, all->modules.count - 1)));
}

/* The writer defines a module again after each dlclose. */
static bool define_module(struct recording_stacks *all, const struct record *record) {
    const uint64_t *fields = record->fields;
    if (!has_two_texts(all, record)) return false;
    uint64_t key = mix_bytes(fields, 4 * sizeof *fields);
    uint32_t known;
    if (table_get_index(&all->modules_by_content, key, &known)) {
        struct recorded_module copy = all->modules.items[known];
        copy.borrowed = true;
        return OR_NO_MEMORY(ARRAY_PUSH(all->modules, copy));
    }
    struct binary_identity identity = {text_of(all, fields[0]), text_of(all, fields[1]), fields[2],
                                       fields[3]};
    struct recorded_module made = {.path = (uint32_t)fields[0], .owner = owner_of(identity.path)};
    if (!OR_NO_MEMORY(table_put_index(&all->modules_by_content, key, all->modules.count) &&
                      ARRAY_PUSH(all->modules, made)))
        return false;
    if (made.owner == OWNER_ALLOCATOR) return true;
    all->saw_pytorch |= STARTS_WITH(basename(identity.path), "libtorch", "libc10");
    if (++all->binaries > RECORDING_MAX_BINARIES) return note_too_many(all);
    return open_binary(all, &identity) &&
           note_state(all, &all->modules.items[all->modules.count - 1]);
}

/* ---- Frames ---- */

static bool add_line(struct recording_stacks *all, const char *file, const char *function,
                     uint32_t line, enum frame_kind kind) {
    struct stacks *stacks = &all->builder->snapshot->stacks;
    struct code_line at = {.line = line};
    uint32_t frame;
    all->frames.items[all->frames.count - 1].count++;
    return OR_NO_MEMORY(stacks_add_text(stacks, file, &at.file) &&
                        stacks_add_text(stacks, function, &at.function) &&
                        stacks_add_frame(stacks, at, kind, &frame) &&
                        ARRAY_PUSH(all->lines, frame));
}

static bool begin_frame(struct recording_stacks *all) {
    return OR_NO_MEMORY(ARRAY_PUSH(all->frames, (struct recorded_frame){all->lines.count, 0}));
}

static bool define_python_frame(struct recording_stacks *all, const struct record *record) {
    const uint64_t *fields = record->fields;
    if (!has_two_texts(all, record) || !begin_frame(all)) return false;
    const char *file = text_of(all, fields[0]);
    all->saw_python = true;
    all->saw_pytorch |= fields[3] && strstr(file, "/torch/");
    all->saw_cupy |= fields[3] && strstr(file, "/cupy/");
    if (fields[3] && (strstr(file, "/kintsu/_") || strstr(file, "/kintsu/boot/"))) return true;
    bool is_installed = strstr(file, "/site-packages/") || strstr(file, "/dist-packages/");
    enum frame_kind kind = fields[3] ? FRAME_PLUMBING : is_installed ? FRAME_LIBRARY : FRAME_USER;
    if (strcmp(file, RECORD_MODULE_PATH_FILE) == 0) kind = FRAME_MODULE_PATH;
    return add_line(all, file, text_of(all, fields[1]),
                    fields[2] > UINT32_MAX ? 0 : (uint32_t)fields[2], kind);
}

/* A symbol from its outermost name on, which in C++ has its length in front. */
static const char *outermost_name(const char *symbol) {
    return STARTS_WITH(symbol, "_Z") ? symbol + 2 + strspn(symbol + 2, "ZLNVKRO") : symbol;
}

/* Of the system or of CUDA, wherever the toolkit is. Without lines, only the symbol tells. */
static bool is_in_library_header(const struct source_line *line) {
    const char *file = line->file;
    if (!line->line)
        return STARTS_WITH(line->function, "_Z") &&
               STARTS_WITH(outermost_name(line->function), "6thrust", "3cub", "4cuda3std", "St",
                           "Sa", "9__gnu_cxx");
    return HAS_ANY(file, "/include/c++/", "-packages/", "/cccl/", "/include/thrust/",
                   "/include/cub/", "/include/cuda/std/", "/thrust/thrust/", "/cub/cub/") ||
           STARTS_WITH(file, "/usr/include/", "/usr/lib/", "/usr/local/include/", "/usr/local/cuda",
                       "/opt/cuda/");
}

/* Templates from the system's and CUDA's headers end up in the user's binary. */
static enum frame_kind kind_of(enum module_owner owner, const struct source_line *line) {
    if (strcmp(line->function, "_start") == 0) return FRAME_NATIVE;
    if (owner == OWNER_RUNTIME) return FRAME_BY_NAMES;
    return owner == OWNER_LIBRARY || is_in_library_header(line) ? FRAME_LIBRARY : FRAME_USER;
}

static bool is_in_allocators_header(const struct source_line *line) {
    return ENDS_WITH(line->file, "kintsu/kintsu.h", "kintsu/cuda_compat.h", "kintsu/thrust.hpp",
                     "/cuda_runtime.h");
}

/* The same code without lines, and the CUDA runtime, which nvcc links into the user's binary. */
static bool has_allocators_symbol(const struct source_line *line) {
    const char *name = outermost_name(line->function);
    if (STARTS_WITH(name, "libcudart_static_", "__cudart", "6cudart", "6kintsu", "10cudaMalloc",
                    "15cudaMallocPitch", "15cudaMallocAsync", "20cudaMallocAsync_ptsz",
                    "17kintsu_per_thread") ||
        STARTS_WITH(name + strspn(name, "0123456789"), "kintsu_cuda"))
        return true;
    return STARTS_WITH(name, "cudaMalloc") &&
           ENDS_WITH(name, "Malloc", "MallocPitch", "Malloc3D", "MallocAsync", "MallocAsync_ptsz");
}

static bool define_native_frame(struct recording_stacks *all, const struct record *record) {
    static struct source_line lines[MAX_INLINED];
    static const struct recorded_module unknown = {.owner = OWNER_RUNTIME};
    uint64_t number = record->fields[0];
    uint64_t address = record->fields[1];
    uint64_t named_file = record->fields[2];
    uint32_t named_line = record->fields[3] > UINT32_MAX ? 0 : (uint32_t)record->fields[3];
    if (number > all->modules.count || named_file > all->texts.count) return undefined(all, record);
    const struct recorded_module *module = number ? &all->modules.items[number - 1] : &unknown;
    if (!begin_frame(all)) return false;
    if (module->owner == OWNER_ALLOCATOR) return true;
    int count = 1;
    lines->file[0] = '\0';
    lines->function = "";
    lines->line = 0;
    if (module->binary && ++all->lookups <= RECORDING_MAX_LOOKUPS)
        count = binary_lines(module->binary, address, lines, MAX_INLINED);
    else if (module->binary && all->lookups == RECORDING_MAX_LOOKUPS + 1 && !note_too_many(all))
        return false;
    for (struct source_line *line = lines; line < lines + count; line++) {
        if (is_in_allocators_header(line)) continue;
        /* Debug information comes first, since it has the whole path. */
        if (named_file && named_line && !line->line) {
            (void)snprintf(line->file, sizeof line->file, "%s", text_of(all, named_file));
            line->line = named_line;
        }
        named_file = 0;
        if (!line->line && has_allocators_symbol(line)) continue;
        enum frame_kind kind = kind_of(module->owner, line);
        /* As addr2line takes it: the byte before a return address is in the call. */
        if (!line->line)
            (void)snprintf(line->file, sizeof line->file, "%.255s+%#" PRIx64,
                           basename(text_of(all, module->path)), address - 1);
        if (!add_line(all, line->file, line->function, line->line, kind)) return false;
    }
    return true;
}

/* ---- Stacks ---- */

static bool define_stack(struct recording_stacks *all, const struct record *record) {
    struct stacks *stacks = &all->builder->snapshot->stacks;
    uint32_t frames[STACKS_MAX_DEPTH];
    uint32_t depth = 0;
    for (uint32_t i = 0; i < record->count; i++) {
        uint64_t number = record->fields[i];
        if (number > all->frames.count) return undefined(all, record);
        struct recorded_frame frame = {0};
        if (number) frame = all->frames.items[number - 1];
        for (uint32_t j = 0; j < frame.count && depth < STACKS_MAX_DEPTH; j++)
            frames[depth++] = all->lines.items[frame.first + j];
    }
    uint32_t stack;
    all->builder->records += depth;
    return builder_within_limit(all->builder, all->builder->records) &&
           OR_NO_MEMORY(stacks_add(stacks, frames, depth, &stack) &&
                        ARRAY_PUSH(all->stacks, stack));
}

bool recording_stacks_define(struct recording_stacks *all, const struct record *record) {
    if (++all->definitions > RECORDING_MAX_DEFINITIONS)
        return bad_input(all->builder->problem,
                         "the recording has more than the limit of %d names, frames and stacks",
                         RECORDING_MAX_DEFINITIONS);
    switch (record->kind) {
    case RECORD_TEXT:
        return define_text(all, record);
    case RECORD_MODULE:
        return define_module(all, record);
    case RECORD_NATIVE_FRAME:
        return define_native_frame(all, record);
    case RECORD_PYTHON_FRAME:
        return define_python_frame(all, record);
    default:
        return define_stack(all, record);
    }
}

bool recording_stack(const struct recording_stacks *all, const struct record *record,
                     uint64_t number, uint32_t *stack) {
    if (number > all->stacks.count) return undefined(all, record);
    *stack = number ? all->stacks.items[number - 1] : STACK_NONE;
    return true;
}

const char *recording_text(const struct recording_stacks *all, const struct record *record,
                           uint64_t number) {
    if (number <= all->texts.count) return text_of(all, number);
    (void)undefined(all, record);
    return NULL;
}

/* A script that calls PyTorch's compiled functions shows no frame of PyTorch's. */
enum program recording_stacks_program(const struct recording_stacks *all) {
    return all->saw_pytorch || (all->saw_python && !all->saw_cupy) ? PROGRAM_PYTORCH
                                                                   : PROGRAM_OTHER;
}

void recording_stacks_destroy(struct recording_stacks *all) {
    for (uint32_t i = 0; i < all->modules.count; i++)
        if (!all->modules.items[i].borrowed) binary_close(all->modules.items[i].binary);
    ARRAY_FREE(all->text);
    ARRAY_FREE(all->texts);
    ARRAY_FREE(all->modules);
    ARRAY_FREE(all->frames);
    ARRAY_FREE(all->stacks);
    ARRAY_FREE(all->lines);
    table_destroy(&all->modules_by_content);
    table_destroy(&all->modules_by_binary);
}
