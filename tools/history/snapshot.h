/* The model that every input becomes: each device's blocks and segments, from as far back as the
 * input goes up to the moment when it ends. builder.h makes one. */
#ifndef KINTSU_TOOLS_HISTORY_SNAPSHOT_H
#define KINTSU_TOOLS_HISTORY_SNAPSHOT_H

#include "stacks.h"

#define SNAPSHOT_MAX_DEVICES 256
#define SNAPSHOT_MAX_RECORDS 50000000 /* Segments, blocks and events together. */

/* With the limit above, no sum of sizes can overflow. */
#define SNAPSHOT_MAX_SIZE (UINT64_C(1) << 38)
#define SNAPSHOT_MAX_ADDRESS (UINT64_C(1) << 62)

#define NEVER UINT32_MAX

/* Moments count the device's events from 1, so a block from before its history is born at 0. */
struct life {
    uint64_t address;
    uint64_t size; /* As requested. */
    uint64_t held; /* With its rounding, as far as that is known. */
    uint32_t stack, site;
    uint32_t stream;
    uint32_t born, died;
    uint32_t freed; /* From here until it died, it waited for other streams. */
};

/* Part of a stitched block, whose own address is in no segment. */
struct loan {
    uint64_t address, size;
    uint32_t life;
};

/* Memory that the allocator holds. Expandable ones join when they touch, and may lose any part. */
struct segment {
    uint64_t address, size;
    uint32_t stream;
    uint32_t stack; /* That fetched it, or that handed it back. */
    uint32_t pool;  /* Tells the pools apart, where the input does. */
    bool pooled;    /* It belongs to a graph or a MemPool. */
    bool expandable;
};

enum event_kind {
    EVENT_OTHER,
    EVENT_BORN, /* These three index `lives`. */
    EVENT_FREED,
    EVENT_DIED,
    EVENT_FETCHED, /* These two index `changes`. */
    EVENT_RELEASED
};

struct event {
    uint64_t time_us; /* Never less than the one before. Zero if the input has no times. */
    uint32_t index;
    enum event_kind kind;
};

/* What the driver said at some time, on the events' clock. */
struct gauge {
    uint64_t time_us;
    uint64_t device_used;
    uint64_t process_used; /* Zero if it is unknown. */
    uint64_t reserved;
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

struct failure {
    uint32_t moment; /* Zero if no request failed. */
    uint32_t stack, stream;
    uint64_t bytes;
    uint64_t device_free; /* UINT64_MAX if it is unknown. */
};

struct snapshot_device {
    struct device_sheet sheet;        /* At the end. */
    ARRAY32(struct segment) segments; /* At the end. */
    ARRAY32(struct life) lives;       /* Those with a birth are in its order. */
    /* A block has a life for each time that it is awake. If any has slept, this has one for each
     * block, from its allocation to its free. */
    ARRAY32(struct life) whole_lives;
    ARRAY32(struct event) events; /* That of moment m is at m - 1. */
    ARRAY32(struct segment) changes;
    ARRAY32(struct loan) loans; /* In the order of their lives. */
    ARRAY32(uint32_t) spilled;  /* The lives that were on the host. */
    ARRAY32(struct gauge) gauges;
    ARRAY32(uint32_t) marks; /* The moments at which the input says that a step begins. */
    bool marks_are_hints;  /* They follow an optimizer's steps, of which a loop may have several. */
    uint32_t stream_count; /* Streams are numbered from 0, in order of first use. */
    bool has_history;      /* Of allocations. */
    bool has_segments;     /* Without them, only the sheet's live blocks are known. */
    bool starts_late;      /* Some blocks are older than the history. */
    struct failure failure; /* The last. */
    uint64_t capacity;      /* What the allocator was allowed to reserve. Zero if it is unknown. */
    uint64_t stated_peak;   /* Of the live bytes, where the history does not show it. */
};

static inline bool has_slept(const struct snapshot_device *device) {
    return device->whole_lives.count != 0;
}

enum allocator {
    ALLOCATOR_KINTSU,
    ALLOCATOR_PYTORCH,
    ALLOCATOR_PYTORCH_EXPANDABLE,
    ALLOCATOR_COUNT
};

/* Decides the report's terms, and which allocators the user could choose from. */
enum program {
    PROGRAM_UNKNOWN,
    PROGRAM_PYTORCH,
    PROGRAM_OTHER
};

#define SNAPSHOT_MAX_NOTES 8
#define SNAPSHOT_MAX_HOLDERS 4096 /* In bytes. */

/* What the process had of the host's memory when a step ended. */
struct host_sample {
    uint64_t time_us, bytes;
    uint32_t steps; /* Of any kind, so far. */
};

/* A zeroed one is empty. */
struct snapshot {
    struct snapshot_device devices[SNAPSHOT_MAX_DEVICES];
    struct stacks stacks;
    enum program program;
    bool made_c_calls; /* Its frees have cudaFreeAsync's contract, and not a framework's. */
    bool knows_allocator;
    enum allocator allocator;
    uint64_t max_split_size; /* Zero for none. */

    bool has_only_survivors; /* A running job's live blocks, each born in its step. */

    ARRAY32(struct host_sample) host_samples;
    ARRAY32(char) holders; /* Lines on the variables that held the memory, and a zero byte. */
    uint64_t graph_bytes;  /* Of autograd's graphs that were piling up on the host. */

    /* What the reader has to say about the input, as whole sentences in the stacks' text. */
    uint32_t notes[SNAPSHOT_MAX_NOTES];
    uint32_t note_count;
};

static inline bool ran_on_kintsu(const struct snapshot *snapshot) {
    return snapshot->knows_allocator && snapshot->allocator == ALLOCATOR_KINTSU;
}

static inline bool device_was_used(const struct snapshot_device *device) {
    return device->segments.count || device->lives.count || device->failure.moment;
}

static inline bool is_alive_at(const struct life *life, uint32_t moment) {
    return life->born <= moment && moment < life->died;
}

/* The ranges that a block takes in the segments: its loans, or else `whole`, which is set. */
const struct loan *life_ranges(const struct snapshot_device *device, uint32_t life,
                               struct loan *whole, uint32_t *count);

/* How many events came before that time. */
uint32_t moment_at_time(const struct snapshot_device *device, uint64_t time_us);

/* Takes NULL. It frees the snapshot too. */
void snapshot_destroy(struct snapshot *snapshot);

#endif
