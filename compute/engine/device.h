/* An open backend, and its memory. */
#ifndef KINTSU_COMPUTE_DEVICE_H
#define KINTSU_COMPUTE_DEVICE_H

#include "backend.h"
#include "failure.h"

#define SCOPE_MAX_BLOCKS 6

/* Blocks that come and go together: on a GPU, one generation. A zeroed one is closed. */
struct scope {
    kintsu_generation generation;
    void *blocks[SCOPE_MAX_BLOCKS];
};

struct device {
    const struct backend *backend;
    void *own;
    struct backend_facts facts;
    struct scope workspace;
    bool is_attached;
};

kintsu_status device_failure(const char *why);

/* `ON(device, fill, to, 0, bytes)` calls the backend, and gives a status. */
#define ON(device, entry, ...) device_failure((device)->backend->entry((device)->own, __VA_ARGS__))

/* Takes a zeroed one. Close it even after a failure. */
kintsu_status device_open(struct device *device, const struct backend_setup *setup);
void device_close(struct device *device);

/* Waits for all the work that is queued. */
kintsu_status device_finish(const struct device *device);

/* The same on the way out of a failure, whose message it leaves. */
void device_settle(const struct device *device);

/* Hands back idle memory, so that what one stage leaves does not count against the next. */
kintsu_status device_trim(const struct device *device);

/* A size of zero gives NULL. On failure the scope stays closed. */
kintsu_status scope_open(const struct device *device, struct scope *scope,
                         const uint64_t sizes[SCOPE_MAX_BLOCKS]);

/* No work and no copy may still be using its blocks. */
void scope_close(const struct device *device, struct scope *scope);

#endif
