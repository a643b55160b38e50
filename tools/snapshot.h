/* What a memory snapshot says: each device's segments at one moment, and its blocks' lives. */
#ifndef KINTSU_TOOLS_SNAPSHOT_H
#define KINTSU_TOOLS_SNAPSHOT_H

#include "vector.h"

#define SNAPSHOT_MAX_DEVICES 256
#define SNAPSHOT_MAX_RECORDS 50000000 /* Segments, blocks and events together. */

/* With the limit above, no sum of sizes can overflow. */
#define SNAPSHOT_MAX_SIZE (UINT64_C(1) << 38)

/* Offsets into the snapshot's text. A line of zero means none. */
struct code_line {
    uint32_t file, function, line;
};

enum site_label {
    SITE_PYTHON,
    SITE_NO_FRAMES,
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
    uint32_t in_module;       /* 1 under an nn.Module's forward. */
};

#define NEVER UINT32_MAX

/* Moments count the device's events from 1, so a block from before its history is born at 0. */
struct life {
    uint64_t size; /* As requested. */
    uint32_t site;
    uint32_t born, died;
    /* Tells whole Python stacks apart. Zero unless this one could mark the steps of a loop: those
     * under a module repeat with its layers, and those of set-up or an optimizer with the
     * parameters. */
    uint32_t beat;
};

/* A segment with free bytes, when the snapshot was taken. */
struct spare_segment {
    uint64_t free_bytes, stream;
    uint32_t site;   /* That made it. */
    uint32_t pinner; /* The site of its largest block in use, or NEVER. */
    bool pooled;
};

/* Memory that went back to the driver. */
struct release {
    uint64_t bytes;
    uint32_t site;
};

/* reserved is the sum of the next seven. */
struct device_sheet {
    uint64_t reserved;
    uint64_t requested, rounding;
    uint64_t pending;    /* Freed, but another stream may still use it. */
    uint64_t pooled;     /* Free, in a graph's pool or a MemPool. */
    uint64_t split;      /* Free, in a segment that has a block in use. */
    uint64_t expandable; /* The same in an expandable segment. */
    uint64_t cached;     /* In segments that are wholly free. */
    uint64_t largest_hole;
    uint32_t segments, blocks;
};

struct snapshot_device {
    struct device_sheet sheet;
    VECTOR(struct life) lives;
    VECTOR(struct spare_segment) spares;
    VECTOR(struct release) releases;
    uint32_t releases_before_fetch; /* After that many, memory was fetched again. */
    uint32_t event_count;
    bool has_history;   /* Of allocations. */
    bool starts_late;   /* Some blocks are older than the history. */
    uint32_t failed_at; /* The moment of the last request that failed, or zero. */
    uint64_t failed_bytes;
};

/* A zeroed one is empty. */
struct snapshot {
    struct snapshot_device devices[SNAPSHOT_MAX_DEVICES];
    VECTOR(struct site) sites;
    char *text; /* The items of a vector. */
    uint32_t text_capacity;
};

void snapshot_destroy(struct snapshot *snapshot);

#endif
