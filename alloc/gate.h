/* Keeps captures apart from the calls that would break them.
 *
 * Asking whether a stream is capturing and then touching it is a race when another thread owns the
 * stream. So whatever touches a stream other than the caller's, or a whole device, happens inside
 * that device's gate, and an announced capture starts only once the gate is empty and shut. */
#ifndef KINTSU_GATE_H
#define KINTSU_GATE_H

#include "driver.h"

#include <stdatomic.h>

struct gate {
    _Alignas(64) atomic_uint captures;
    atomic_uint visitors;
};

extern struct gate gates[MAX_DEVICES];

static inline bool gate_is_shut(int device) {
    return atomic_load_explicit(&gates[device].captures, memory_order_relaxed) != 0;
}

/* Over all devices, since a stream can join another device's capture. */
extern atomic_uint announced_captures;

static inline bool any_gate_is_shut(void) {
    return atomic_load_explicit(&announced_captures, memory_order_relaxed) != 0;
}

/* Enters the gates of all the devices in the mask, or, if one is shut, none. Never waits. */
bool gates_enter(uint64_t mask);
void gates_leave(uint64_t mask);

/* These nest. */
void gate_shut(int device);
void gate_open(int device);

/* Waits until those who entered before the gate was shut have left. No lock may be held. */
void gate_drain(int device);

#endif
