/* What a process has once: the driver, the options and the open devices. */
#ifndef KINTSU_PROCESS_CORE_H
#define KINTSU_PROCESS_CORE_H

#include "device/device.h"

struct core_thread {
    int device; /* The last one used, and so the first guess. */
    unsigned generation_depth;
    const char *tag; /* Of its requests, or NULL. */
};

extern _Thread_local struct core_thread core_thread;

/* A device stays here once open. A forked child has none, so the fast path needs no check. */
extern struct device *_Atomic core_devices[MAX_DEVICES];

/* Most processes use one device and no generation or tag. The fast path can then do without
 * core_thread, which costs a call in a shared library. */
extern struct device *_Atomic core_only_device;
extern atomic_uint core_open_scopes; /* Generations, and threads with a tag. */

/* NULL if the device is not open. */
static inline struct device *core_device(int index) {
    return atomic_load_explicit(&core_devices[index], memory_order_acquire);
}

/* The device that this thread probably means, or NULL. */
static inline struct device *core_likely_device(void) {
    struct device *dev = atomic_load_explicit(&core_only_device, memory_order_acquire);
    return LIKELY(dev) ? dev : core_device(core_thread.device);
}

/* Makes it the thread's first guess. */
static inline void core_note_device(const struct device *dev) {
    if (UNLIKELY(!atomic_load_explicit(&core_only_device, memory_order_relaxed)))
        core_thread.device = dev->index;
}

static inline bool core_has_scopes(void) {
    return UNLIKELY(atomic_load_explicit(&core_open_scopes, memory_order_relaxed));
}

/* False only if the thread has no current generation. */
static inline bool core_may_have_generation(void) {
    return core_has_scopes() && core_thread.generation_depth;
}

static inline const char *core_tag(void) {
    return core_has_scopes() ? core_thread.tag : NULL;
}

/* Whether this thread's requests must keep off the fast path. */
static inline bool core_is_in_scope(void) {
    return core_has_scopes() && (core_thread.generation_depth || core_thread.tag);
}

/* That of pinned.h. */
extern struct lock core_pinned_lock;

/* A bit for each open device. */
uint64_t core_open_mask(void);

/* Takes the lowest device out of the mask. NULL once there is none. */
static inline struct device *core_take_device(uint64_t *mask) {
    struct device *dev = *mask ? core_device(lowest_bit(*mask)) : NULL;
    *mask &= *mask - 1;
    return dev;
}

/* Declares `struct device *dev`, and takes no lock. */
#define EACH_OPEN_DEVICE(dev)                                                                      \
    for (uint64_t rest = core_open_mask(); rest; rest = 0)                                         \
        for (struct device * (dev); ((dev) = core_take_device(&rest));)

/* For an entry point: whether a signal handler has interrupted this thread under a lock of the
 * core's. Such a handler mostly calls exit, whose handlers then free. */
bool core_is_interrupted(void);

/* Fails then, and in a forked child, where any lock may be held by a thread that does not exist. */
kintsu_status core_usable(void);

/* Reads KINTSU_CONF on first use. */
kintsu_status core_options(struct options *copy);

/* Takes over into `next` the options that `changes` gives, if they may still change. */
kintsu_status core_merge_options(struct options *next, const struct options *changes);

/* The same for the process's own. All devices are locked. */
kintsu_status core_apply_options(const struct options *changes);

/* Loads the driver on first use. */
kintsu_status core_driver(const struct driver **driver);

/* Checks an ordinal, or replaces KINTSU_CURRENT_DEVICE with one. */
kintsu_status core_resolve_device(int *index);

/* Does nothing if it is open. The ordinal has been resolved. */
kintsu_status core_open_device(int index);

/* Resolves the ordinal, and runs `action` under the lock if the device is open. Makes no context.
 */
kintsu_status core_if_open(int *index, kintsu_status (*action)(struct device *, void *),
                           void *data);

/* Keeps devices from opening, and options from changing. */
void core_lock(void);
void core_unlock(void);

/* Locks every open device, and keeps others from opening. */
void core_lock_all(void);
void core_unlock_all(void);

struct oom_handler {
    kintsu_oom_callback callback;
    void *user;
};

struct oom_handler core_oom_handler(void);

/* As teardown_begin, and also waits for all who have a device's lock now. */
void core_begin_teardown(int device, bool is_reset);

void core_enter_forked_child(void);

/* The core's own part of core_reset. */
kintsu_status core_start_afresh(const struct driver *driver);

#endif
