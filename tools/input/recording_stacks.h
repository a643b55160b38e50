/* A recording's definitions, as the report's frames and stacks. */
#ifndef KINTSU_TOOLS_INPUT_RECORDING_STACKS_H
#define KINTSU_TOOLS_INPUT_RECORDING_STACKS_H

#include "history/builder.h"
#include "records.h"

#define RECORDING_MAX_DEFINITIONS 2000000

/* Looking into binaries is slow, so beyond these, C frames keep their offsets. */
#define RECORDING_MAX_BINARIES 256
#define RECORDING_MAX_LOOKUPS 50000

/* Set the builder, and zero the rest. */
struct recording_stacks {
    struct builder *builder;
    ARRAY32(char) text;
    ARRAY32(uint32_t) texts; /* Offsets. This and the next three go by number, less one. */
    ARRAY32(struct recorded_module) modules;
    ARRAY32(struct recorded_frame) frames;
    ARRAY32(uint32_t) stacks;
    ARRAY32(uint32_t) lines; /* The report's frames, of which a C frame may stand for several. */
    struct table modules_by_content;
    struct table modules_by_binary; /* Those whose file was found, whatever its path. */
    uint32_t definitions, binaries, lookups, notes;
    bool saw_python, saw_pytorch, saw_cupy;
};

/* Takes a text, a module, a frame or a stack. */
bool recording_stacks_define(struct recording_stacks *all, const struct record *record);

/* The report's stack for a number in `record`. */
bool recording_stack(const struct recording_stacks *all, const struct record *record,
                     uint64_t number, uint32_t *stack);

/* Likewise its text. NULL on failure. */
const char *recording_text(const struct recording_stacks *all, const struct record *record,
                           uint64_t number);

/* By the frames so far. */
enum program recording_stacks_program(const struct recording_stacks *all);

void recording_stacks_destroy(struct recording_stacks *all);

#endif
