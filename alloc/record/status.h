/* Keeps a job's status where `kintsu top` and `kintsu report PID` can read it: see status_page.h.
 *
 * A thread of its own writes one when asked, and otherwise seldom. It never calls the driver, and
 * it gives up on a device that stays locked. If anything fails, the job merely cannot be watched.
 */
#ifndef KINTSU_RECORD_STATUS_H
#define KINTSU_RECORD_STATUS_H

#include "stacks.h"

/* What the layers above know. Each may be NULL. They are called with no lock of the core's. */
struct status_sources {
    uint64_t (*steps)(void);
    /* For a block whose site is inside CUDA's runtime. Leaves `stack` alone for any other. */
    void (*find_stack)(uint64_t addr, struct native_stack *stack);
};

/* From now on, the process has a status whenever it has a device. The sources add up. */
void status_want(struct status_sources more);

/* After a device has been opened, with no lock held. */
void status_follow_devices(void);

/* A framework has marked its nth step. No lock is held. */
void status_note_step(uint64_t steps);

/* Before any other lock of kintsu's. */
void status_before_fork(void);
void status_after_fork(bool in_child);

#endif
