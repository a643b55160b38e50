/* Finding out, without waiting, that pending memory has become safe. */
#ifndef KINTSU_PENDING_H
#define KINTSU_PENDING_H

#include "device.h"

/* How far to go; each includes those before it. A lane whose handle we may not touch can be fenced
 * only through its whole device, which is slow to pass and breaks a capture that nobody announced.
 */
enum reach {
    REACH_STREAMS,  /* No such fence. */
    REACH_WIDE,     /* For what a framework has freed. */
    REACH_DEVICES,  /* For the lanes that stand for a device. */
    REACH_VANISHED, /* For streams that may be gone, and for the legacy stream. */
    REACH_KEPT,     /* For what stream_affinity keeps. */
    REACH_ALL       /* Even if such a capture was seen lately. For a trim, and at the limit. */
};

/* Fences what it may, passes what is done, and ends the holds that are over. */
kintsu_status pending_poll(struct device *dev, enum reach reach);

/* Just the fencing and passing, for one lane. */
kintsu_status pending_poll_lane(struct device *dev, struct lane *lane, enum reach reach);

/* Fences an attached lane, unless it is in a capture or a reset has ended it. Inside its gate, or
 * for the stream's own user. */
kintsu_status pending_fence_attached(struct device *dev, struct lane *lane);

/* For a caller that has done its job, and leaves any failure for the next poll to report. */
void pending_poll_quietly(struct device *dev, enum reach reach);

/* The caller's stream is, or is not, in a capture that nobody announced. */
void pending_note_capture(struct device *dev, kintsu_stream stream, bool unannounced);

/* Whether one of a framework's own streams is being captured, announced or not. */
kintsu_status pending_any_lasting_captured(struct device *dev, bool *any);

/* Whether all that is known allows a call that breaks captures on `device`. Inside its gate. */
kintsu_status pending_may_disturb(struct device *dev, int device, enum reach reach, bool *may);

/* Whether the answer is no for as long as a teardown lasts. The question asks the lasting streams
 * of `dev` too. */
bool pending_is_kept_away(const struct device *dev, int device);

/* Drops the lock, waits for the devices in `mask`, and passes what that proves. The caller has
 * entered their gates, which this leaves. */
kintsu_status pending_synchronize(struct device *dev, uint64_t mask, enum reach reach);

/* The same as far as REACH_KEPT, but only if no capture is known to be in the way. */
kintsu_status pending_try_synchronize(struct device *dev, uint64_t mask, bool *done);

#endif
