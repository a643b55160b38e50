/* Everything a device takes from the driver, and gives back.
 *
 * Giving back is only queued, into room that was set aside when the thing was taken, so the
 * allocator's books can always change at once. ledger_flush then makes the calls in order. What the
 * driver refuses stays queued, and nothing new is taken until the queue is empty: a failure neither
 * leaks nor lets us map over a leftover. */
#ifndef KINTSU_LEDGER_H
#define KINTSU_LEDGER_H

#include "array.h"
#include "driver.h"

struct ledger_entry {
    enum {
        LEDGER_UNMAP,
        LEDGER_RELEASE,
        LEDGER_UNRESERVE,
        LEDGER_FREE_PLAIN
    } action;
    uint64_t target;
    union {
        uint64_t bytes;
        uint64_t context; /* That the plain memory was allocated in. */
    };
};

struct ledger {
    const struct driver *driver;
    int device;
    ARRAY(struct ledger_entry) queue;
    size_t queue_done;
    size_t held_count; /* Reservations, handles and mappings, queued or not. */
    uint64_t create_calls, release_calls, map_calls, unmap_calls, set_access_calls;
};

kintsu_status ledger_reserve(struct ledger *ledger, uint64_t bytes, uint64_t alignment,
                             uint64_t *addr);
kintsu_status ledger_create(struct ledger *ledger, uint64_t bytes, uint64_t *handle);
kintsu_status ledger_alloc_plain(struct ledger *ledger, uint64_t bytes, uint64_t *addr);
kintsu_status ledger_import(struct ledger *ledger, int fd, uint64_t bytes, uint64_t *handle);
kintsu_status ledger_map(struct ledger *ledger, uint64_t addr, uint64_t bytes, uint64_t handle);
kintsu_status ledger_set_access(struct ledger *ledger, uint64_t addr, uint64_t bytes,
                                uint64_t mask);

/* No queued work may still use what these give back. */
void ledger_unmap(struct ledger *ledger, uint64_t addr, uint64_t bytes);
void ledger_release(struct ledger *ledger, uint64_t handle);
void ledger_unreserve(struct ledger *ledger, uint64_t addr, uint64_t bytes);

/* Does nothing if a device reset has ended that context: the address may be someone else's now. */
void ledger_free_plain(struct ledger *ledger, uint64_t addr, uint64_t context);

kintsu_status ledger_flush(struct ledger *ledger);

/* For when the caller has another outcome to report. */
void ledger_flush_quietly(struct ledger *ledger);

#endif
