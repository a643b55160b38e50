/* Finding out that pending memory has become safe: by polling, or by waiting. */
#ifndef KINTSU_PENDING_H
#define KINTSU_PENDING_H

#include "device.h"

/* How far to go. A lane whose handle we may not touch can be fenced only through its whole device,
 * which is slow to pass and would break a capture that nobody announced. */
enum reach {
    REACH_STREAMS,  /* Never that, except for lanes that stand for a device. */
    REACH_VANISHED, /* Also for plain streams, unless last seen in such a capture. */
    REACH_ALL       /* Whatever it takes, for a trim or at the limit. */
};

/* Fences what it may, passes what is done, and ends the holds that are over. Never waits. */
kintsu_status pending_poll(struct device *dev, enum reach reach);

/* Just the fencing and passing, for one lane. */
kintsu_status pending_poll_lane(struct device *dev, struct lane *lane, enum reach reach);

/* Free bytes of the main heaps, of released pools and of `heap` that `lane` may not use yet and
 * that ordinary waiting could give it. */
uint64_t pending_bytes_for(const struct device *dev, const struct lane *lane,
                           const struct heap *heap);

struct wait {
    enum reach reach;        /* Below REACH_ALL, lanes that have stalled are left alone. */
    const struct lane *own;  /* Its pending pieces are usable as they are. May be NULL. */
    const struct heap *heap; /* The request's. NULL only if `own` is. */
    uint64_t began_by;       /* Later epochs, on the device's `ticks`, are not waited for. */
    bool devices_only;       /* Only the lanes that stand for a device. */
};

/* Waits a short while for the oldest epoch that holds memory back, with the lock dropped, and then
 * polls. `waited` is false if there was nothing to wait for. */
kintsu_status pending_wait(struct device *dev, const struct wait *wait, bool *waited);

/* Notes that waiting has timed out, so that it is not repeated before the lanes move again. */
void pending_give_up(struct device *dev);

#endif
