#include "gate.h"

#include "bits.h"
#include "clock.h"

struct gate gates[MAX_DEVICES];
atomic_uint announced_captures;

/* Each side counts itself in before it looks at the other, so at least one sees the other. */
bool gates_enter(uint64_t mask) {
    /* Those who would be turned away anyway stay out, or gate_drain might never see it empty. */
    for (uint64_t rest = mask; rest; rest &= rest - 1)
        if (gate_is_shut(lowest_bit(rest))) return false;
    bool open = true;
    for (uint64_t rest = mask; rest; rest &= rest - 1) {
        struct gate *gate = &gates[lowest_bit(rest)];
        atomic_fetch_add(&gate->visitors, 1);
        if (atomic_load(&gate->captures)) open = false;
    }
    if (!open) gates_leave(mask);
    return open;
}

void gates_leave(uint64_t mask) {
    for (; mask; mask &= mask - 1)
        atomic_fetch_sub(&gates[lowest_bit(mask)].visitors, 1);
}

void gate_shut(int device) {
    atomic_fetch_add(&announced_captures, 1);
    atomic_fetch_add(&gates[device].captures, 1);
}

void gate_drain(int device) {
    while (atomic_load(&gates[device].visitors) && gate_is_shut(device))
        clock_sleep_ns(20000);
}

void gate_open(int device) {
    atomic_fetch_sub(&gates[device].captures, 1);
    atomic_fetch_sub(&announced_captures, 1);
}
