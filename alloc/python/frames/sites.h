/* Python call stacks, each stored once and for good. Looking one up takes no lock. */
#ifndef KINTSU_FRAMES_SITES_H
#define KINTSU_FRAMES_SITES_H

#include "framework.h"
#include "line.h"

struct stack {
    uint64_t key;
    const struct site *site;
    /* A library calls a module inside the user's line. Each path then has a stack of its own. */
    bool wants_path;
    const struct line *path;
    int depth;
    const struct line *lines[]; /* Innermost first. */
};

extern const kintsu_site_source python_sites;

/* A file has the rank of the first rule whose text is in its name, or else RANK_USER. Rules are
 * added before the source is first used. False if there is no room. */
bool sites_add_rule(const char *text, enum rank rank);

#endif
