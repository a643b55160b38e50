/* What a process has once: the driver, the options and the open devices. */
#ifndef KINTSU_CORE_H
#define KINTSU_CORE_H

#include "device.h"

struct core_thread {
    int device; /* The last one used, and so the first guess. */
    unsigned generation_depth;
};

extern _Thread_local struct core_thread core_thread;

/* A device stays here once open. A forked child has none, so the fast path needs no check. */
extern struct device *_Atomic core_devices[MAX_DEVICES];

/* NULL if the device is not open. */
static inline struct device *core_device(int index) {
    return atomic_load_explicit(&core_devices[index], memory_order_acquire);
}

/* A bit for each open device. */
uint64_t core_open_mask(void);

/* Fails in a forked child, where any lock may be held by a thread that does not exist. */
kintsu_status core_usable(void);

/* Loads the driver on first use. */
kintsu_status core_driver(const struct driver **driver);

/* Checks an ordinal, or replaces KINTSU_CURRENT_DEVICE with one. */
kintsu_status core_resolve_device(int *index);

/* Resolves the ordinal, opens the device on first use, and locks it. */
kintsu_status core_lock_device(int index, struct device **dev);

/* Locks every open device, and keeps others from opening. */
void core_lock_all(void);
void core_unlock_all(void);

struct oom_handler {
    kintsu_oom_callback callback;
    void *user;
};

struct oom_handler core_oom_handler(void);

#endif
