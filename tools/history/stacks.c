#include "stacks.h"

#include "common/match.h"

#include <stdio.h>
#include <string.h>

bool stacks_init(struct stacks *stacks) {
    return ARRAY_PUSH(stacks->text, '\0') &&
           ARRAY_PUSH(stacks->sites, (struct site){.label = SITE_NO_FRAMES}) &&
           ARRAY_PUSH(stacks->sites, (struct site){.label = SITE_BEFORE_HISTORY}) &&
           ARRAY_PUSH(stacks->list, (struct stack){.site = STACK_NONE}) &&
           ARRAY_PUSH(stacks->list, (struct stack){.site = STACK_BEFORE_HISTORY});
}

void stacks_destroy(struct stacks *stacks) {
    ARRAY_FREE(stacks->text);
    ARRAY_FREE(stacks->frames);
    ARRAY_FREE(stacks->calls);
    ARRAY_FREE(stacks->list);
    ARRAY_FREE(stacks->sites);
    table_destroy(&stacks->text_index);
    table_destroy(&stacks->frame_index);
    table_destroy(&stacks->stack_index);
    table_destroy(&stacks->site_index);
}

bool stacks_add_text(struct stacks *stacks, const char *text, uint32_t *offset) {
    size_t length = text ? strnlen(text, STACKS_MAX_NAME) : 0;
    *offset = 0;
    if (!length) return true;
    uint64_t hash = mix_bytes(text, length);
    for (; table_get_index(&stacks->text_index, hash, offset); hash++) {
        const char *known = stacks_text(stacks, *offset);
        if (strncmp(known, text, length) == 0 && !known[length]) return true;
    }
    *offset = stacks->text.count;
    if (!ARRAY_MAKE_ROOM(stacks->text, length + 1)) return false;
    memcpy(stacks->text.items + *offset, text, length);
    stacks->text.items[*offset + length] = '\0';
    stacks->text.count += (uint32_t)length + 1;
    return table_put_index(&stacks->text_index, hash, *offset);
}

/* ---- Frames ---- */

struct path {
    char text[STACKS_MAX_NAME + 1];
};

static struct path with_slashes(const char *name) {
    struct path path = {""};
    for (size_t i = 0; name[i]; i++)
        path.text[i] = (char)(name[i] == '\\' ? '/' : name[i]);
    return path;
}

static enum frame_kind kind_by_names(const struct stacks *stacks, struct code_line at) {
    struct path path = with_slashes(stacks_text(stacks, at.file));
    const char *file = path.text;
    const char *function = stacks_text(stacks, at.function);
    const char *extension = strrchr(file, '.');
    if (*file != '<' && !(extension && IS_ANY(extension, ".py", ".ipynb"))) {
        if (HAS_ANY(function, "getCurrentCUDABlasHandle", "Workspace")) return FRAME_WORKSPACE;
        return strstr(function, "autograd::Engine") ? FRAME_AUTOGRAD : FRAME_NATIVE;
    }
    if (HAS_ANY(file, "-packages/torch/", "/pytorch/torch/", "/torchinductor_", "<frozen ",
                "<eval_with_key>", "<invalid>"))
        return FRAME_PLUMBING;
    if (HAS_ANY(file, "/site-packages/", "/dist-packages/")) return FRAME_LIBRARY;
    return HAS_ANY(file, "/lib/python3", "/lib64/python3", "/Lib/") ? FRAME_PLUMBING : FRAME_USER;
}

static enum role role_by_names(const struct stacks *stacks, struct code_line at) {
    struct path path = with_slashes(stacks_text(stacks, at.file));
    const char *function = stacks_text(stacks, at.function);
    if (IS_ANY(function, "backward", "unpack_hook")) return ROLE_BACKWARD;
    if (IS_ANY(function, "forward", "_call_impl")) return ROLE_FORWARD;
    if (strstr(path.text, "/torch/optim/")) {
        /* SGD makes its momentum in the middle of its work. */
        bool works = STARTS_WITH(function, "_multi_tensor_", "_single_tensor_") &&
                     !ENDS_WITH(function, "_sgd");
        return works                             ? ROLE_OPTIMIZER_WORK
               : IS_ANY(function, "_init_group") ? ROLE_OPTIMIZER_STATE
                                                 : ROLE_OPTIMIZER;
    }
    if (ENDS_WITH(path.text, "/nn/parallel/distributed.py") &&
        IS_ANY(function, "_ddp_init_helper", "_pre_forward"))
        return ROLE_BUCKETS;
    /* transformers loads weights on threads of its own. */
    bool loads = IS_ANY(function, "__init__", "_apply", "load", "load_state_dict",
                        "from_pretrained", "deepcopy") ||
                 ENDS_WITH(path.text, "/core_model_loading.py");
    return loads ? ROLE_SETUP : ROLE_NONE;
}

bool stacks_add_frame(struct stacks *stacks, struct code_line at, enum frame_kind kind,
                      uint32_t *frame) {
    uint64_t hash = mix_bytes(&at, sizeof at);
    for (; table_get_index(&stacks->frame_index, hash, frame); hash++)
        if (memcmp(&stacks->frames.items[*frame].at, &at, sizeof at) == 0) return true;
    struct frame made = {.at = at,
                         .kind = kind == FRAME_BY_NAMES ? kind_by_names(stacks, at) : kind};
    if (made.kind >= FRAME_PLUMBING) made.role = role_by_names(stacks, at);
    *frame = stacks->frames.count;
    return ARRAY_PUSH(stacks->frames, made) && table_put_index(&stacks->frame_index, hash, *frame);
}

/* ---- Stacks ---- */

static bool add_site(struct stacks *stacks, struct site site, uint32_t *index) {
    uint64_t hash = mix_bytes(&site, sizeof site);
    for (; table_get_index(&stacks->site_index, hash, index); hash++)
        if (memcmp(&stacks->sites.items[*index], &site, sizeof site) == 0) return true;
    *index = stacks->sites.count;
    return ARRAY_PUSH(stacks->sites, site) && table_put_index(&stacks->site_index, hash, *index);
}

static bool describe(struct stacks *stacks, struct stack *stack) {
    struct code_line innermost[FRAME_KINDS] = {0};
    bool has_python = false;
    for (uint32_t i = 0; i < stack->depth; i++) {
        uint32_t index = stacks->calls.items[stack->first + i];
        const struct frame *frame = &stacks->frames.items[index];
        if (!is_somewhere(innermost[frame->kind]) && !is_somewhere(innermost[FRAME_USER]))
            innermost[frame->kind] = frame->at;
        if (frame->kind < FRAME_PLUMBING) continue;
        if (frame->role > stack->role && !(frame->role == ROLE_BUCKETS && has_python))
            stack->role = frame->role;
        if (frame->role == ROLE_FORWARD &&
            IS_ANY(stacks_text(stacks, frame->at.function), "forward"))
            stack->entry = 0;
        stack->entry = (uint32_t)mix_bits((uint64_t)stack->entry << 32 | (index + 1));
        has_python = true;
    }
    if (!stack->role) stack->beat = stack->entry;
    bool forward = stack->role >= ROLE_FORWARD;
    if (is_somewhere(innermost[FRAME_AUTOGRAD])) stack->role = ROLE_BACKWARD;
    bool in_library = is_somewhere(innermost[FRAME_LIBRARY]);
    struct site site = {SITE_CODE, innermost[FRAME_USER],
                        innermost[in_library ? FRAME_LIBRARY : FRAME_PLUMBING],
                        innermost[FRAME_MODULE_PATH].function, forward};
    if (is_somewhere(innermost[FRAME_WORKSPACE]))
        site.label = SITE_WORKSPACE;
    else if (is_somewhere(innermost[FRAME_AUTOGRAD]) && !is_somewhere(site.user))
        site.label = SITE_BACKWARD;
    else if (!is_somewhere(site.user) && !is_somewhere(site.library))
        site.label = SITE_NATIVE;
    return add_site(stacks, site, &stack->site);
}

bool stacks_add(struct stacks *stacks, const uint32_t *frames, uint32_t depth, uint32_t *stack) {
    *stack = STACK_NONE;
    if (!depth) return true;
    if (depth > STACKS_MAX_DEPTH) depth = STACKS_MAX_DEPTH;
    size_t bytes = depth * sizeof *frames;
    uint64_t hash = mix_bytes(frames, bytes);
    for (; table_get_index(&stacks->stack_index, hash, stack); hash++) {
        const struct stack *known = &stacks->list.items[*stack];
        if (known->depth == depth && memcmp(stacks->calls.items + known->first, frames, bytes) == 0)
            return true;
    }
    struct stack made = {.first = stacks->calls.count, .depth = depth};
    if (!ARRAY_MAKE_ROOM(stacks->calls, depth)) return false;
    memcpy(stacks->calls.items + made.first, frames, bytes);
    stacks->calls.count += depth;
    *stack = stacks->list.count;
    return describe(stacks, &made) && ARRAY_PUSH(stacks->list, made) &&
           table_put_index(&stacks->stack_index, hash, *stack);
}

struct package_name package_of(const struct stacks *stacks, struct code_line line) {
    struct path path = with_slashes(stacks_text(stacks, line.file));
    const char *package = "";
    for (const char *found = path.text; (found = strstr(found, "-packages/")); package = found)
        found += strlen("-packages/");
    struct package_name name;
    int length = strchr(package, '/') ? (int)strcspn(package, "/") : 0;
    (void)snprintf(name.text, sizeof name.text, "%.*s", length, package);
    return name;
}

const char *site_label_text(const struct site *site) {
    static const char *const texts[] = {
        [SITE_NO_FRAMES] = "no frames, so probably the backward pass",
        [SITE_UNRECORDED] = "no stacks were recorded",
        [SITE_BACKWARD] = "the backward pass",
        [SITE_WORKSPACE] = "a library's workspace",
        [SITE_NATIVE] = "compiled code with no line of yours above it",
        [SITE_BEFORE_HISTORY] = "allocated before the history begins"};
    return texts[site->label];
}
