/* The shared memory in which a running job keeps its latest status. The job and the command share
 * only this file and format.h.
 *
 * It is a sealed memfd, which the command opens through /proc/PID/fd. So the kernel decides who may
 * look, and the last status can be read while the job is stopped. A status is a recording with
 * RECORD_STATUS first, and with a RECORD_TALLY for each live block in place of a history. */
#ifndef KINTSU_RECORD_STATUS_PAGE_H
#define KINTSU_RECORD_STATUS_PAGE_H

#include <stdatomic.h>
#include <stdint.h>

#define STATUS_PAGE_NAME "kintsu-status-1"

enum {
    STATUS_SLOT_BYTES = 16 << 20 /* Over a million blocks. Only what is written takes memory. */
};

/* Status number n is in slots[n % 2], and stays whole until `count` has passed n. */
struct status_page {
    _Atomic uint32_t asked; /* A futex. A reader adds one for a fresh status. */
    _Atomic uint32_t count;
    struct {
        uint64_t size;
        uint8_t bytes[STATUS_SLOT_BYTES];
    } slots[2];
};

#endif
