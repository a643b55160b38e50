/* Following one device's blocks through their sleeps, in which the history has them as freed. */
#ifndef KINTSU_TOOLS_INPUT_RECORDING_SLEEP_H
#define KINTSU_TOOLS_INPUT_RECORDING_SLEEP_H

#include "history/snapshot.h"
#include "record/format.h"

struct sleep_turn {
    enum record_sleep what;
    uint32_t first; /* The block's first life. */
    uint32_t value; /* The life that it woke into, or the moment of its free. */
};

/* A zeroed one is empty. */
struct recording_sleep {
    struct table sleepers, woken; /* To first lives: from addresses, and from later lives. */
    ARRAY32(struct sleep_turn) turns;
    uint64_t asleep, most_asleep, most_backup; /* As the job has counted them. */
};

/* `life` is the one at the address, which only RECORD_FREED_ASLEEP does without. This and the next
 * are false if there is no memory. */
bool recording_sleep_note(struct recording_sleep *sleep, const struct snapshot_device *device,
                          enum record_sleep what, uint64_t address, const struct life *life);

/* Fills `whole_lives`, if anything has slept. */
bool recording_sleep_finish(const struct recording_sleep *sleep, struct snapshot_device *device);

void recording_sleep_destroy(struct recording_sleep *sleep);

#endif
