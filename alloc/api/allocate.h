/* The part of allocating that does not depend on who asks. */
#ifndef KINTSU_API_ALLOCATE_H
#define KINTSU_API_ALLOCATE_H

#include "device/affinity.h"
#include "device/streams.h"
#include "interface/framework.h"

/* Where a request goes. Its device is locked. */
struct target {
    struct device *dev;
    struct pool *pool;
    struct stream_use use;
    enum client client;
    kintsu_tier tier;
    const char *tag;
    bool was_overtaken; /* By a sleep of its heap, so that another attempt gets another. */
};

/* Reads the request's size, alignment, site and KINTSU_REQUEST_MANAGED. May drop the lock to wait.
 * A spare block_extra that was reserved before is still there for this block. The caller words
 * the message for KINTSU_ERR_NO_MEMORY. */
kintsu_status allocate_block(struct target *target, const kintsu_request *request,
                             struct span **block);

/* The fast path of kintsu_malloc_async alone, or NULL unless the stream is one of `dev`, which may
 * be NULL. `alignment` is from BLOCK_UNIT up to a page of the host's. The caller holds no lock. */
void *allocate_if_hit(struct device *dev, uint64_t size, uint64_t alignment, kintsu_stream stream,
                      const void *site);

/* A request, and the two steps that differ between the C calls and a framework. */
struct allocation {
    kintsu_request request;
    const void *source_stack; /* From the site source, or NULL. */
    /* Takes no lock on failure. */
    kintsu_status (*lock)(const struct allocation *call, struct target *target);
    kintsu_status (*attempt)(const struct allocation *call, struct target *target,
                             struct span **block);
};

/* Makes attempts for as long as memory runs out and the user's callback asks for another. A
 * target with a tier gets no callback. The caller holds no lock. */
kintsu_status allocate_with_retries(const struct allocation *call, void **ptr);

#endif
