/* From a list of PyTorch's frames to the site that a user would name. */
#ifndef KINTSU_TOOLS_TORCH_SITES_H
#define KINTSU_TOOLS_TORCH_SITES_H

#include "snapshot.h"
#include "torch_fields.h"

struct site_finder {
    const struct data *data;
    const struct torch_words *words;
    struct snapshot *snapshot;
    struct known_container {
        uint32_t what; /* A frame's kind, or a list's site plus one. Zero until it is known. */
        uint32_t hash; /* Of a frame's line, or a list's beat. */
    } * known;
    struct id_map sites_by_content;
};

/* Set the first three fields, and zero the rest. These give false only for want of memory. */
bool site_finder_init(struct site_finder *finder);
void site_finder_destroy(struct site_finder *finder);

/* Anything but a list counts as an empty one. */
bool site_of_frames(struct site_finder *finder, data_value frames, uint32_t *index);

/* See struct life. site_of_frames has seen these frames. */
uint32_t beat_of_frames(const struct site_finder *finder, data_value frames);

bool site_of_label(struct site_finder *finder, enum site_label label, uint32_t *index);

#endif
