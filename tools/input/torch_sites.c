#include "torch_sites.h"

#include <stdlib.h>
#include <string.h>

enum frame_kind {
    FRAME_NATIVE = 1,
    FRAME_AUTOGRAD,
    FRAME_WORKSPACE,
    FRAME_PLUMBING, /* PyTorch's Python, its generated code, and the standard library. */
    FRAME_LIBRARY,
    FRAME_USER,
    FRAME_KINDS,
    FRAME_FORWARD = 8, /* Flags beside the kind. */
    FRAME_SETUP = 16
};

/* Enough of a name to tell, so that huge ones cost no more. */
#define NAME_BYTES 1024

bool site_finder_init(struct site_finder *finder) {
    finder->known = calloc(finder->data->containers.count + (size_t)1, sizeof *finder->known);
    return finder->known != NULL;
}

void site_finder_destroy(struct site_finder *finder) {
    free(finder->known);
    id_map_destroy(&finder->sites_by_content);
}

static void copy_name(const char *name, char copy[NAME_BYTES]) {
    size_t length = name ? strnlen(name, NAME_BYTES - 1) : 0;
    for (size_t i = 0; i < length; i++)
        copy[i] = (char)(name[i] == '\\' ? '/' : name[i]);
    copy[length] = '\0';
}

static bool has_any(const char *text, const char *const *parts) {
    for (; *parts; parts++)
        if (strstr(text, *parts)) return true;
    return false;
}

#define HAS_ANY(text, ...) has_any(text, (const char *const[]){__VA_ARGS__, NULL})

static enum frame_kind kind_by_names(const char *file, const char *function) {
    const char *extension = strrchr(file, '.');
    bool python =
        *file == '<' ||
        (extension && (strcmp(extension, ".py") == 0 || strcmp(extension, ".ipynb") == 0));
    if (!python) {
        if (HAS_ANY(function, "getCurrentCUDABlasHandle", "Workspace")) return FRAME_WORKSPACE;
        return strstr(function, "autograd::Engine") ? FRAME_AUTOGRAD : FRAME_NATIVE;
    }
    if (HAS_ANY(file, "-packages/torch/", "/pytorch/torch/", "/torchinductor_", "<frozen ",
                "<eval_with_key>", "<invalid>"))
        return FRAME_PLUMBING;
    if (HAS_ANY(file, "/site-packages/", "/dist-packages/")) return FRAME_LIBRARY;
    return HAS_ANY(file, "/lib/python3", "/lib64/python3", "/Lib/") ? FRAME_PLUMBING : FRAME_USER;
}

static struct code_line line_of(const struct site_finder *finder, data_value frame) {
    const struct data *data = finder->data;
    data_value file = field_of(data, frame, finder->words->filename);
    data_value function = field_of(data, frame, finder->words->name);
    uint64_t line = 0;
    if (data_kind(file) != DATA_STRING || data_kind(function) != DATA_STRING ||
        !data_number(data, field_of(data, frame, finder->words->line), &line) || line > UINT32_MAX)
        return (struct code_line){0};
    return (struct code_line){data_index(file), data_index(function), (uint32_t)line};
}

static bool is_any(const char *text, const char *const *names) {
    while (*names && strcmp(text, *names) != 0)
        names++;
    return *names != NULL;
}

#define IS_ANY(text, ...) is_any(text, (const char *const[]){__VA_ARGS__, NULL})

static struct known_container learn_frame(struct site_finder *finder, data_value frame) {
    if (data_kind(frame) != DATA_DICT) return (struct known_container){FRAME_NATIVE, 0};
    struct known_container *known = &finder->known[data_index(frame)];
    if (known->what) return *known;
    const struct data *data = finder->data;
    char file[NAME_BYTES];
    char function[NAME_BYTES];
    copy_name(data_string(data, field_of(data, frame, finder->words->filename)), file);
    copy_name(data_string(data, field_of(data, frame, finder->words->name)), function);
    known->what = kind_by_names(file, function);
    if (known->what < FRAME_PLUMBING) return *known;
    struct code_line line = line_of(finder, frame);
    known->hash = (uint32_t)mix_bits((uint64_t)line.file << 32 | line.line);
    if (IS_ANY(function, "forward", "_call_impl", "backward")) known->what |= FRAME_FORWARD;
    if (strstr(file, "/torch/optim/") || IS_ANY(function, "__init__", "_apply", "load",
                                                "load_state_dict", "from_pretrained", "deepcopy"))
        known->what |= FRAME_SETUP;
    return *known;
}

static bool intern(struct site_finder *finder, struct site site, uint32_t *index) {
    struct snapshot *snapshot = finder->snapshot;
    uint64_t hash = site.label;
    for (int i = 0; i < 2; i++) {
        struct code_line line = i ? site.library : site.user;
        hash = mix_bits(mix_bits(hash + ((uint64_t)line.file << 32 | line.function)) + line.line);
    }
    for (; id_map_get(&finder->sites_by_content, hash, index); hash++)
        if (memcmp(&snapshot->sites.items[*index], &site, sizeof site) == 0) return true;
    *index = snapshot->sites.count;
    return VECTOR_PUSH(snapshot->sites, site) &&
           id_map_put(&finder->sites_by_content, hash, *index);
}

bool site_of_label(struct site_finder *finder, enum site_label label, uint32_t *index) {
    return intern(finder, (struct site){.label = label}, index);
}

bool site_of_frames(struct site_finder *finder, data_value frames, uint32_t *index) {
    uint32_t count;
    const data_value *items = data_items(finder->data, frames, DATA_LIST, &count);
    if (!count) return site_of_label(finder, SITE_NO_FRAMES, index);
    struct known_container *known = &finder->known[data_index(frames)];
    *index = known->what - 1;
    if (known->what) return true;

    data_value innermost[FRAME_KINDS] = {0};
    uint32_t flags = 0;
    uint32_t beat = 0;
    for (uint32_t i = 0; i < count; i++) {
        struct known_container frame = learn_frame(finder, items[i]);
        uint32_t kind = frame.what % FRAME_FORWARD;
        if (!innermost[kind] && !innermost[FRAME_USER]) innermost[kind] = items[i];
        if (frame.hash) beat = beat * 0x9e3779b1 + frame.hash;
        flags |= frame.what;
    }
    known->hash = flags & (FRAME_FORWARD | FRAME_SETUP) ? 0 : beat;
    data_value library = innermost[innermost[FRAME_LIBRARY] ? FRAME_LIBRARY : FRAME_PLUMBING];
    struct site site = {SITE_PYTHON, line_of(finder, innermost[FRAME_USER]),
                        line_of(finder, library), (flags & FRAME_FORWARD) != 0};
    if (innermost[FRAME_WORKSPACE])
        site.label = SITE_WORKSPACE;
    else if (innermost[FRAME_AUTOGRAD] && !site.user.line)
        site.label = SITE_BACKWARD;
    else if (!site.user.line && !site.library.line)
        site.label = SITE_NATIVE;
    if (!intern(finder, site, index)) return false;
    known->what = *index + 1;
    return true;
}

uint32_t beat_of_frames(const struct site_finder *finder, data_value frames) {
    return data_kind(frames) == DATA_LIST ? finder->known[data_index(frames)].hash : 0;
}
