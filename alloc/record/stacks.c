/* The loader's list of modules has a lock of its own, under which no constructor runs. So unlike
 * dladdr, dl_iterate_phdr cannot wait for a thread that waits for one of our locks. */
#include "stacks.h"

#include <errno.h>
#include <execinfo.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    OWN_FRAMES = 16, /* Between the caller and the unwinder, at most. */
    MAX_BUILD_ID_BYTES = 64
};

void native_stack_capture(struct native_stack *stack, const void *site, int max_depth) {
    void *found[OWN_FRAMES + MAX_NATIVE_FRAMES];
    int saved_errno = errno;
    int count = max_depth > 1 ? backtrace(found, OWN_FRAMES + max_depth) : 0;
    errno = saved_errno;
    int next = 0;
    while (next < count && found[next++] != site) {
    }
    stack->frames[0] = site;
    for (stack->depth = 1; next < count && stack->depth < max_depth; next++)
        stack->frames[stack->depth++] = found[next];
}

static int read_unloads(struct dl_phdr_info *info, size_t size, void *unloads) {
    (void)size;
    *(uint64_t *)unloads = info->dlpi_subs;
    return 1;
}

struct module {
    uintptr_t address; /* What to look for. */
    uintptr_t bias;
    char name[PATH_MAX];
    char build_id[2 * MAX_BUILD_ID_BYTES + 1];
};

static void read_build_id(struct module *module, const ElfW(Phdr) * segment) {
    const uint8_t *notes = as_pointer(module->bias + segment->p_vaddr);
    uint64_t unit = segment->p_align == 8 ? 8 : 4;
    for (uint64_t at = 0; at + sizeof(ElfW(Nhdr)) <= segment->p_memsz;) {
        ElfW(Nhdr) note;
        memcpy(&note, notes + at, sizeof note);
        const uint8_t *name = notes + at + sizeof note;
        uint64_t id = round_up(at + sizeof note + note.n_namesz, unit);
        if (id + note.n_descsz > segment->p_memsz) return;
        if (note.n_type == NT_GNU_BUILD_ID && note.n_namesz == 4 && memcmp(name, "GNU", 4) == 0 &&
            note.n_descsz <= MAX_BUILD_ID_BYTES)
            for (size_t i = 0; i < note.n_descsz; i++)
                (void)snprintf(module->build_id + 2 * i, 3, "%02x", notes[id + i]);
        at = round_up(id + note.n_descsz, unit);
    }
}

static int match_module(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct module *module = data;
    const ElfW(Phdr) *end = info->dlpi_phdr + info->dlpi_phnum;
    bool holds = false;
    for (const ElfW(Phdr) *segment = info->dlpi_phdr; segment < end; segment++)
        holds |= segment->p_type == PT_LOAD &&
                 module->address - (info->dlpi_addr + segment->p_vaddr) < segment->p_memsz;
    if (!holds) return 0;
    module->bias = info->dlpi_addr;
    (void)snprintf(module->name, sizeof module->name, "%s",
                   *info->dlpi_name ? info->dlpi_name : "/proc/self/exe");
    for (const ElfW(Phdr) *segment = info->dlpi_phdr; segment < end; segment++)
        if (segment->p_type == PT_NOTE) read_build_id(module, segment);
    return 1;
}

static uint64_t define_module(struct record_writer *writer, const struct module *module,
                              uint64_t unloads) {
    uint64_t key = record_mix(record_mix(1, unloads), module->bias);
    uint64_t number = record_find(writer, SERIES_MODULE, key);
    if (number) return number;
    char path[PATH_MAX];
    struct stat status;
    if (stat(module->name, &status) != 0) status = (struct stat){0};
    uint64_t name = record_text(writer, realpath(module->name, path) ? path : module->name);
    uint64_t build_id = record_text(writer, module->build_id);
    RECORD_WRITE(writer, RECORD_MODULE, name, build_id, (uint64_t)status.st_size,
                 (uint64_t)status.st_mtime);
    return record_number(writer, SERIES_MODULE, key);
}

static uint64_t define_native_frame(struct record_writer *writer, uintptr_t address,
                                    uint64_t unloads) {
    uint64_t key = record_mix(record_mix(1, unloads), address);
    uint64_t number = record_find(writer, SERIES_FRAME, key);
    if (number) return number;
    int saved_errno = errno;
    /* A call may be a module's last instruction. */
    struct module module = {.address = address - 1};
    if (dl_iterate_phdr(match_module, &module)) number = define_module(writer, &module, unloads);
    errno = saved_errno;
    RECORD_WRITE(writer, RECORD_NATIVE_FRAME, number, address - module.bias);
    return record_number(writer, SERIES_FRAME, key);
}

uint64_t record_native_stack(struct record_writer *writer, const void *const *frames, int depth) {
    /* After a dlclose, an address may be another module's. */
    uint64_t unloads = 0;
    (void)dl_iterate_phdr(read_unloads, &unloads);
    uint64_t key = record_mix(1, unloads);
    for (int i = 0; i < depth; i++)
        key = record_mix(key, (uintptr_t)frames[i]);
    uint64_t number = record_find(writer, SERIES_STACK, key);
    if (number) return number;
    uint64_t fields[MAX_NATIVE_FRAMES];
    for (int i = 0; i < depth; i++)
        fields[i] = define_native_frame(writer, (uintptr_t)frames[i], unloads);
    record_write(writer, RECORD_STACK, fields, (size_t)depth);
    return record_number(writer, SERIES_STACK, key);
}

static uint64_t define_source_frame(struct record_writer *writer, const kintsu_frame *frame) {
    uint64_t key = record_mix(2, frame->key);
    uint64_t number = record_find(writer, SERIES_FRAME, key);
    if (number) return number;
    uint64_t file = record_text(writer, frame->file);
    uint64_t function = record_text(writer, frame->function);
    RECORD_WRITE(writer, RECORD_PYTHON_FRAME, file, function, frame->line, frame->is_plumbing);
    return record_number(writer, SERIES_FRAME, key);
}

uint64_t record_source_stack(struct record_writer *writer, const kintsu_site_source *source,
                             const void *stack) {
    uint64_t key = record_mix(2, (uintptr_t)stack);
    uint64_t number = record_find(writer, SERIES_STACK, key);
    if (number) return number;
    uint64_t fields[RECORD_MAX_FRAMES];
    uint32_t depth = 0;
    for (kintsu_frame frame; depth < RECORD_MAX_FRAMES && source->read(stack, depth, &frame);)
        fields[depth++] = define_source_frame(writer, &frame);
    record_write(writer, RECORD_STACK, fields, depth);
    return record_number(writer, SERIES_STACK, key);
}
