/* A framework's pools. Each heap of one serves a single stream, whose order is all that its frees
 * need. So they go straight to the safe free list, in a capture or not. */
#ifndef KINTSU_FRAMEWORK_NAMED_POOLS_H
#define KINTSU_FRAMEWORK_NAMED_POOLS_H

#include "device/place.h"
#include "device/pool.h"

/* Makes it if need be. */
kintsu_status named_pool_get(struct device *dev, kintsu_pool_name name, kintsu_stream stream,
                             const char *tag, struct pool **pool);

/* Takes exactly that range out of the pool's holes. May drop the lock to wait for held blocks. On
 * success, as after place(), block_begin and block_extra_of cannot fail. */
kintsu_status named_pool_carve(struct device *dev, kintsu_pool_name name, kintsu_stream stream,
                               uint64_t addr, uint64_t size, struct placed *placed);

/* One of its blocks is being freed. If it has been released, its pages are kept anew. */
void named_pool_keep(struct device *dev, struct pool *pool);

#endif
