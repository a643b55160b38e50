/* The status of a running job: see alloc/record/status_page.h. */
#ifndef KINTSU_TOOLS_INPUT_STATUS_H
#define KINTSU_TOOLS_INPUT_STATUS_H

#include "formats.h"

#include <kintsu/kintsu.h>

#define STATUS_DEVICES 64

struct status_block {
    uint64_t size;
    uint64_t step; /* How many had ended at its birth. Zero if that is unknown. */
    uint32_t stack, device;
};

struct status {
    uint64_t time_ns; /* Since 1970. */
    bool has_rank, is_cut;
    uint64_t rank, steps, host_bytes, pinned_reserved, pinned_requested;
    bool has_host_trend;
    int64_t host_per_step; /* Over the last half of the steps, or more. */
    uint64_t device_mask;
    struct status_device {
        kintsu_sheet sheet;
        uint64_t pinned, room, peak, asleep, backup;
    } devices[STATUS_DEVICES];
    ARRAY32(struct status_block) blocks;
    struct snapshot *snapshot; /* Only for its stacks. */
};

/* Takes a zeroed one, which is destroyed even after a failure. */
bool status_read(struct status *status, struct source *source, struct problem *problem);
void status_destroy(struct status *status);

/* For the report, as a history in which nothing is freed. Nothing recognises it. */
extern const struct format format_status;

#endif
