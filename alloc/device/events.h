/* How the layers above hear what happens to a device's memory.
 *
 * A listener runs under the device's lock. It touches no stream and changes nothing in the heaps.
 * The fast path tells no one: a framework's keeps its own counts (framework/quick.c), and both are
 * shut while a recording is on (hits_are_allowed). */
#ifndef KINTSU_DEVICE_EVENTS_H
#define KINTSU_DEVICE_EVENTS_H

#include "heap/heap.h"
#include <stdatomic.h>

struct device;

struct event {
    enum {
        EVENT_MAPPED,   /* A range of `heap`. */
        EVENT_UNMAPPED, /* Likewise. */
        EVENT_FREED,    /* `block`, whose span has not changed yet. */
        EVENT_SETTLED,  /* `block` was held, and is about to become a hole. */
        EVENT_ASLEEP,   /* `block` is about to sleep. Its heap's pages are then told as unmapped. */
        EVENT_AWAKE,    /* `block` has woken, after its heap's pages were told as mapped. */
        EVENT_POOL_RELEASED /* The pool of `heap`. */
    } kind;
    const struct heap *heap;
    uint64_t addr, bytes;
    const struct span *block;
    const struct stream_clock *clock; /* As for block_free. */
    bool held;
};

typedef void (*event_listener)(const struct device *dev, const struct event *event);

enum {
    LISTENER_FRAMEWORK,
    LISTENER_RECORDER,
    LISTENER_COUNT
};

/* NULL for one that does not listen now. */
extern _Atomic(event_listener) event_listeners[LISTENER_COUNT];

static inline event_listener events_listener(int which) {
    return atomic_load_explicit(&event_listeners[which], memory_order_relaxed);
}

static inline void events_tell(const struct device *dev, const struct event *event) {
    for (int i = 0; i < LISTENER_COUNT; i++) {
        event_listener listener = events_listener(i);
        if (listener) listener(dev, event);
    }
}

#endif
