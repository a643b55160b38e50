#include "binary.h"

#include "vector.h"

#include <dwarf.h>
#include <elfutils/libdw.h>
#include <fcntl.h>
#include <gelf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_BUILD_ID_BYTES = 64,
    MAX_NESTING = 64 /* Of namespaces and scopes. */
};

/* Of a function, by the offset of its name; or of a compilation unit, by its own. */
struct code_range {
    uint64_t start, end, offset;
    Elf *elf;
    size_t strings;
};

struct code_ranges {
    VECTOR(struct code_range) list;
};

struct binary {
    enum binary_state state;
    Elf *elf, *detached;
    Dwarf *dwarf;
    struct code_ranges functions, units;
};

/* ---- Finding the files. Their paths come from the input. ---- */

/* Opening a device or a pipe could have effects, or wait. No descriptor stays open. */
static Elf *open_elf(const char *path, struct stat *status) {
    if (stat(path, status) != 0 || !S_ISREG(status->st_mode) ||
        status->st_size < (off_t)sizeof(Elf32_Ehdr))
        return NULL;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    if (fd < 0) return NULL;
    Elf *elf = elf_begin(fd, ELF_C_READ_MMAP, NULL);
    if (elf && (elf_kind(elf) != ELF_K_ELF || elf_cntl(elf, ELF_C_FDREAD) != 0)) {
        (void)elf_end(elf);
        elf = NULL;
    }
    (void)close(fd);
    return elf;
}

static bool notes_have_build_id(Elf_Data *data, const char *wanted) {
    GElf_Nhdr note;
    size_t name;
    size_t id;
    for (size_t at = 0; data && (at = gelf_getnote(data, at, &note, &name, &id));) {
        const uint8_t *bytes = data->d_buf;
        if (note.n_type != NT_GNU_BUILD_ID || note.n_namesz != 4 ||
            memcmp(bytes + name, "GNU", 4) != 0 || note.n_descsz > MAX_BUILD_ID_BYTES)
            continue;
        char text[2 * MAX_BUILD_ID_BYTES + 1] = "";
        for (size_t i = 0; i < note.n_descsz; i++)
            (void)snprintf(text + 2 * i, 3, "%02x", bytes[id + i]);
        return strcmp(text, wanted) == 0;
    }
    return false;
}

static bool has_build_id(Elf *elf, const char *wanted) {
    GElf_Shdr header;
    for (Elf_Scn *section = NULL; (section = elf_nextscn(elf, section));)
        if (gelf_getshdr(section, &header) && header.sh_type == SHT_NOTE &&
            notes_have_build_id(elf_getdata(section, NULL), wanted))
            return true;
    return false;
}

/* Sets `differs` if the file is another binary. */
static Elf *open_same(const char *path, const struct binary_identity *identity, bool *differs) {
    struct stat status;
    Elf *elf = open_elf(path, &status);
    if (!elf) return NULL;
    if (*identity->build_id ? has_build_id(elf, identity->build_id)
                            : (uint64_t)status.st_size == identity->bytes &&
                                  (uint64_t)status.st_mtime == identity->modified_s)
        return elf;
    (void)elf_end(elf);
    if (differs) *differs = true;
    return NULL;
}

/* Where distributions put it, and where `objcopy --only-keep-debug` usually does. */
static Elf *open_detached(const struct binary_identity *identity) {
    const char *id = identity->build_id;
    if (strlen(id) < 4 || id[strspn(id, "0123456789abcdef")]) return NULL;
    char path[PATH_MAX + 8];
    (void)snprintf(path, sizeof path, "/usr/lib/debug/.build-id/%.2s/%s.debug", id, id + 2);
    Elf *elf = open_same(path, identity, NULL);
    (void)snprintf(path, sizeof path, "%s.debug", identity->path);
    return elf ? elf : open_same(path, identity, NULL);
}

/* ---- Indexes ---- */

static bool index_functions(struct code_ranges *functions, Elf *elf) {
    GElf_Shdr header;
    for (Elf_Scn *section = NULL; elf && (section = elf_nextscn(elf, section));) {
        if (!gelf_getshdr(section, &header) ||
            (header.sh_type != SHT_SYMTAB && header.sh_type != SHT_DYNSYM))
            continue;
        Elf_Data *data = elf_getdata(section, NULL);
        GElf_Sym symbol;
        for (int i = 0; data && i < INT_MAX && gelf_getsym(data, i, &symbol); i++) {
            struct code_range range = {symbol.st_value, symbol.st_value + symbol.st_size,
                                       symbol.st_name, elf, header.sh_link};
            if (GELF_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_size &&
                !VECTOR_PUSH(functions->list, range))
                return false;
        }
    }
    return true;
}

/* libdw's own look-up needs .debug_aranges, which Clang leaves out. Code that the linker dropped is
 * at address zero. */
static bool index_units(struct code_ranges *units, Dwarf *dwarf) {
    Dwarf_Die die;
    for (Dwarf_CU *unit = NULL;
         dwarf && dwarf_get_units(dwarf, unit, &unit, NULL, NULL, &die, NULL) == 0;) {
        Dwarf_Addr base;
        struct code_range range = {.offset = dwarf_dieoffset(&die)};
        for (ptrdiff_t at = 0; (at = dwarf_ranges(&die, at, &base, &range.start, &range.end)) > 0;)
            if (range.start && !VECTOR_PUSH(units->list, range)) return false;
    }
    return true;
}

static int by_start(const void *a, const void *b) {
    const struct code_range *first = a;
    const struct code_range *second = b;
    if (first->start != second->start) return first->start > second->start ? 1 : -1;
    return (first->offset < second->offset) - (first->offset > second->offset);
}

static void sort_ranges(struct code_ranges *ranges) {
    if (ranges->list.count)
        qsort(ranges->list.items, ranges->list.count, sizeof *ranges->list.items, by_start);
}

static const struct code_range *find_range(const struct code_ranges *ranges, uint64_t address) {
    uint32_t low = 0;
    for (uint32_t high = ranges->list.count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (ranges->list.items[middle].start <= address)
            low = middle + 1;
        else
            high = middle;
    }
    const struct code_range *range = low ? &ranges->list.items[low - 1] : NULL;
    return range && address < range->end ? range : NULL;
}

struct binary *binary_open(const struct binary_identity *identity) {
    struct binary *binary = calloc(1, sizeof *binary);
    if (!binary) return NULL;
    (void)elf_version(EV_CURRENT);
    bool differs = false;
    const char *slash = strrchr(identity->path, '/');
    binary->elf = open_same(identity->path, identity, &differs);
    if (!binary->elf && slash) binary->elf = open_same(slash + 1, identity, NULL);
    if (binary->elf) binary->dwarf = dwarf_begin_elf(binary->elf, DWARF_C_READ, NULL);
    if (!binary->dwarf) binary->detached = open_detached(identity);
    if (binary->detached) binary->dwarf = dwarf_begin_elf(binary->detached, DWARF_C_READ, NULL);
    if (!index_functions(&binary->functions, binary->elf) ||
        !index_functions(&binary->functions, binary->detached) ||
        !index_units(&binary->units, binary->dwarf)) {
        binary_close(binary);
        return NULL;
    }
    sort_ranges(&binary->functions);
    sort_ranges(&binary->units);
    if (binary->elf || binary->detached)
        binary->state = binary->units.list.count ? BINARY_WITH_LINES : BINARY_BARE;
    else
        binary->state = differs ? BINARY_CHANGED : BINARY_MISSING;
    return binary;
}

void binary_close(struct binary *binary) {
    if (!binary) return;
    (void)dwarf_end(binary->dwarf);
    (void)elf_end(binary->detached);
    (void)elf_end(binary->elf);
    VECTOR_FREE(binary->functions.list);
    VECTOR_FREE(binary->units.list);
    free(binary);
}

enum binary_state binary_state(const struct binary *binary) {
    return binary->state;
}

/* ---- Lines ---- */

/* The function that holds an address, and the inlined calls inside it, outermost first. */
struct calls {
    Dwarf_Die dies[MAX_NESTING];
    int count;
};

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it. */
static bool find_calls(Dwarf_Die *parent, uint64_t address, int depth, struct calls *calls) {
    Dwarf_Die die;
    if (depth == MAX_NESTING || dwarf_child(parent, &die) != 0) return false;
    do {
        int tag = dwarf_tag(&die);
        bool is_call = tag == DW_TAG_subprogram || tag == DW_TAG_inlined_subroutine;
        if (tag == DW_TAG_namespace && find_calls(&die, address, depth + 1, calls)) return true;
        if ((!is_call && tag != DW_TAG_lexical_block) || dwarf_haspc(&die, address) != 1) continue;
        if (is_call) calls->dies[calls->count++] = die;
        (void)find_calls(&die, address, depth + 1, calls);
        return true;
    } while (dwarf_siblingof(&die, &die) == 0);
    return false;
}

static void set_place(struct source_line *line, Dwarf_Die *unit, const char *file,
                      uint64_t number) {
    Dwarf_Attribute attribute;
    if (!file || !number || number > UINT32_MAX) return;
    const char *folder = dwarf_formstring(dwarf_attr(unit, DW_AT_comp_dir, &attribute));
    bool joined = *file != '/' && folder && *folder == '/';
    (void)snprintf(line->file, sizeof line->file, "%s%s%s", joined ? folder : "", joined ? "/" : "",
                   file);
    line->line = (uint32_t)number;
}

static void set_call_place(struct source_line *line, Dwarf_Die *unit, Dwarf_Die *inlined) {
    Dwarf_Attribute attribute;
    Dwarf_Files *files;
    Dwarf_Word file;
    Dwarf_Word number;
    if (dwarf_getsrcfiles(unit, &files, NULL) == 0 &&
        dwarf_formudata(dwarf_attr(inlined, DW_AT_call_file, &attribute), &file) == 0 &&
        dwarf_formudata(dwarf_attr(inlined, DW_AT_call_line, &attribute), &number) == 0)
        set_place(line, unit, dwarf_filesrc(files, file, NULL, NULL), number);
}

static void start_line(struct source_line *line, const char *function) {
    line->file[0] = '\0';
    line->function = function ? function : "";
    line->line = 0;
}

int binary_lines(struct binary *binary, uint64_t address, struct source_line *lines, int capacity) {
    address--; /* Into the call. */
    const struct code_range *range = find_range(&binary->functions, address);
    start_line(lines, range ? elf_strptr(range->elf, range->strings, range->offset) : NULL);
    Dwarf_Die unit;
    range = find_range(&binary->units, address);
    if (!range || !dwarf_offdie(binary->dwarf, range->offset, &unit)) return 1;

    Dwarf_Line *row = dwarf_getsrc_die(&unit, address);
    int number;
    if (row && dwarf_lineno(row, &number) == 0 && number > 0)
        set_place(lines, &unit, dwarf_linesrc(row, NULL, NULL), (uint64_t)number);
    struct calls calls = {0};
    (void)find_calls(&unit, address, 0, &calls);
    int count = 0;
    for (; count < calls.count && count < capacity; count++) {
        Dwarf_Die *call = &calls.dies[calls.count - 1 - count];
        if (count) {
            start_line(&lines[count], NULL);
            set_call_place(&lines[count], &unit, call + 1);
        }
        const char *name = dwarf_diename(call);
        if (name) lines[count].function = name;
    }
    return count ? count : 1;
}
