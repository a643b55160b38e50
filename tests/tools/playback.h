/* Plays a recording's records, apart from the report, and fails the test if they contradict each
 * other: bytes in use twice or outside the pages, or a snapshot that the events do not add up to.
 */
#ifndef KINTSU_TESTS_PLAYBACK_H
#define KINTSU_TESTS_PLAYBACK_H

#include "input/records.h"

enum {
    PLAYBACK_DEVICES = 2,
    PLAYBACK_RANGES = 4096
};

struct played_range {
    uint64_t address, bytes;
    uint64_t block; /* The address of the block that uses it. */
};

struct played_ranges {
    struct played_range items[PLAYBACK_RANGES];
    int count;
};

struct playback {
    struct record_header header;
    enum records_end end;
    uint64_t counts[RECORD_KINDS];
    struct record last[RECORD_KINDS]; /* Of each kind. */
    uint64_t old_blocks, held_frees;
    struct played_device {
        uint64_t reserved, requested;
        struct played_ranges pages, used;
        struct played_ranges blocks; /* Live, and as requested. */
    } devices[PLAYBACK_DEVICES];
};

/* Valid until the next. */
const struct playback *play(const char *path);

/* The same, and its live blocks and reserved bytes are those that kintsu has now. */
const struct playback *play_to_the_present(const char *path);

#endif
