/* What the heaps tell a recording.
 *
 * It listens to the devices' events, and is told of requests by the calls that make them. Each is
 * written under its device's lock, so the file has a device's events in their true order. Recording
 * is legal in a capture, and leaves placement as it was. */
#ifndef KINTSU_RECORD_RECORDER_H
#define KINTSU_RECORD_RECORDER_H

#include "device/device.h"
#include "device/events.h"
#include "stacks.h"

#include <limits.h>

/* It begins only while every device is locked, but may end at any time. */
static inline bool recorder_is_on(void) {
    return UNLIKELY(events_listener(LISTENER_RECORDER));
}

/* How many have begun. */
extern _Atomic uint64_t recorder_count;

/* Who asks for a block. */
struct requester {
    const void *site;
    const void *source_stack;   /* From the site source, or NULL. */
    struct native_stack native; /* Empty if recording was off, or the site is the source's. */
};

void recorder_prepare(struct requester *requester);

/* With no lock held, before each request. */
static inline void requester_init(struct requester *requester, const void *site,
                                  const void *source_stack) {
    requester->site = site;
    requester->source_stack = source_stack;
    requester->native.depth = 0;
    if (recorder_is_on()) recorder_prepare(requester);
}

/* With no lock held. Goes on in a new file if this one is full. */
void recorder_keep_to_limit(void);

/* ---- Hooks, for when recorder_is_on ---- */

void recorder_allocated(struct device *dev, const struct span *block,
                        const struct requester *requester);

/* A framework's block has come to another tier. With `in_place` it has the address that it had, and
 * the file says that it was freed and allocated again. */
void recorder_arrived(struct device *dev, const struct span *block, bool in_place);

/* `stream` is NULL if no stream orders the request. Adds a snapshot. */
void recorder_failed(struct device *dev, uint64_t size, kintsu_stream stream,
                     const struct requester *requester);

/* A generation of that depth has ended, or that optimizer has stepped, or with zeros the program
 * says so itself. The first may run under any lock, and the second under none. */
void recorder_step(unsigned depth, uint64_t optimizer);
void recorder_mark_step(unsigned depth, uint64_t optimizer);

/* Asks the driver for the device's usage. `process_bytes` is this process's share, or zero. */
void recorder_usage(const struct device *dev, uint64_t process_bytes);

/* With no lock held. See kintsu_framework_record_holders. */
void recorder_holders(const char *text, uint64_t graph_bytes);

/* ---- For foreign.c ---- */

/* How often the driver is asked for the device's usage, in either kind of file. */
#define USAGE_PERIOD_NS UINT64_C(100000000)

/* Blocks that are not in the heaps. NULL unless the file has them, or the next one will. */
struct record_guest {
    void (*write_present)(
        struct record_writer *writer); /* At the start of a file, with the writer locked. */
    void (*snapshot)(enum record_occasion occasion);
};

extern _Atomic(const struct record_guest *) recorder_guest;

/* With no lock held, before a stack is written. */
void recorder_follow_modules(void);

/* The writer is locked in between, and takes nothing unless a recording is on. */
struct record_writer *recorder_begin_foreign(void);
uint64_t recorder_native_stack(const void *const *frames, int depth);
uint64_t recorder_stream_number(kintsu_stream handle, const struct stream_clock *clock);
void recorder_end_writing(void);

/* ---- For control.c, which makes these calls one at a time and with no lock of the core's ---- */

/* Claims a file for `wanted`, and writes what is live. May take over what `present` holds. */
kintsu_status recorder_begin(const char *wanted, const struct options *options,
                             struct modules *present);

/* Gives the failure that ended the recording early, if any. */
kintsu_status recorder_end(void);

/* Gives up on whatever stays locked, and calls no driver. */
void recorder_end_at_exit(void);

/* These two may run beside the others. The path is empty if there has been no recording. */
kintsu_status recorder_snapshot(enum record_occasion occasion);
void recorder_copy_path(char out[PATH_MAX]);

/* Around a fork. In the child, this process has never recorded. */
void recorder_lock(void);
void recorder_unlock(bool in_child);

#endif
