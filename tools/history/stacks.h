/* Call stacks, each stored once, and the sites that a user would name for them. */
#ifndef KINTSU_TOOLS_HISTORY_STACKS_H
#define KINTSU_TOOLS_HISTORY_STACKS_H

#include "base/array.h"
#include "base/table.h"

/* Longer names and deeper stacks are cut. */
#define STACKS_MAX_NAME 1024
#define STACKS_MAX_DEPTH 1024

/* Offsets into the text. All zeros means none; a line of zero alone, that it is unknown. */
struct code_line {
    uint32_t file, function, line;
};

enum frame_kind {
    FRAME_NATIVE, /* Compiled code that no user would look at. */
    FRAME_AUTOGRAD,
    FRAME_WORKSPACE,
    FRAME_MODULE_PATH, /* No call: its function is the path of the innermost nn.Module. */
    FRAME_PLUMBING,    /* PyTorch's Python, its generated code, and the standard library. */
    FRAME_LIBRARY,
    FRAME_USER,
    FRAME_KINDS,
    /* Asks for the kind in a PyTorch program, where all compiled code is PyTorch's own. */
    FRAME_BY_NAMES
};

/* What a PyTorch program was doing. Of a stack's frames, the one with the latest of these counts:
 * an optimizer may call the model, and the backward pass may run a forward pass again. */
enum role {
    ROLE_NONE,
    ROLE_SETUP,
    ROLE_OPTIMIZER,
    ROLE_OPTIMIZER_STATE, /* These two are where PyTorch's own optimizers leave no doubt. */
    ROLE_OPTIMIZER_WORK,
    ROLE_FORWARD,
    ROLE_BUCKETS, /* DDP's, for gradients. Only the innermost Python frame can tell. */
    ROLE_BACKWARD
};

static inline bool is_optimizers(enum role role) {
    return role >= ROLE_OPTIMIZER && role <= ROLE_OPTIMIZER_WORK;
}

struct frame {
    struct code_line at;
    enum frame_kind kind;
    enum role role;
};

enum site_label {
    SITE_CODE,
    SITE_NO_FRAMES,
    SITE_UNRECORDED, /* The same, where no block has any or the program is not PyTorch's. */
    SITE_BACKWARD,
    SITE_WORKSPACE,
    SITE_NATIVE,
    SITE_BEFORE_HISTORY
};

/* What blocks are grouped by. */
struct site {
    enum site_label label;
    struct code_line user;    /* The innermost line of the user's own code. */
    struct code_line library; /* The innermost inside that, outside PyTorch if there is one. */
    uint32_t module_path;     /* In the text, such as "layers.*.mlp". Zero if it is unknown. */
    uint32_t in_module;       /* 1 under an nn.Module's forward. */
};

struct stack {
    uint32_t first, depth; /* In `calls`, innermost first. */
    uint32_t site;
    /* Tells stacks apart, whatever their native frames. Zero unless this one could mark the steps
     * of a loop: those under a module repeat with its layers, and those of set-up or an optimizer
     * with the parameters. */
    uint32_t beat;
    enum role role;
    /* Tells apart the lines of the outermost `forward`, with their callers. Outside a module, it
     * tells stacks apart as `beat` does. */
    uint32_t entry;
};

/* Stacks with no frames, which are always there. Their sites have the same indices. */
enum {
    STACK_NONE,
    STACK_BEFORE_HISTORY
};

struct stacks {
    ARRAY32(char) text;
    ARRAY32(struct frame) frames;
    ARRAY32(uint32_t) calls; /* Indices of frames. */
    ARRAY32(struct stack) list;
    ARRAY32(struct site) sites;
    struct table text_index, frame_index, stack_index, site_index;
};

/* Takes a zeroed one. This and the next three give false only for want of memory. */
bool stacks_init(struct stacks *stacks);

/* NULL counts as empty, which is at offset zero. */
bool stacks_add_text(struct stacks *stacks, const char *text, uint32_t *offset);

bool stacks_add_frame(struct stacks *stacks, struct code_line at, enum frame_kind kind,
                      uint32_t *frame);

/* Innermost first. */
bool stacks_add(struct stacks *stacks, const uint32_t *frames, uint32_t depth, uint32_t *stack);

void stacks_destroy(struct stacks *stacks);

static inline const char *stacks_text(const struct stacks *stacks, uint32_t offset) {
    return stacks->text.items + offset;
}

static inline bool is_somewhere(struct code_line line) {
    return line.file || line.function;
}

/* The installed package that a line is in, or an empty text. */
struct package_name {
    char text[64];
};
struct package_name package_of(const struct stacks *stacks, struct code_line line);

/* For a site that is not simply a line of code. NULL for one that is. */
const char *site_label_text(const struct site *site);

#endif
