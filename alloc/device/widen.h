/* Spare room in the small heap, for threads in shards.
 *
 * The small heap otherwise grows only when no stream has a hole to give up. Threads would then stop
 * each other for every few hundred requests, even beside a large heap that is mostly idle. */
#ifndef KINTSU_DEVICE_WIDEN_H
#define KINTSU_DEVICE_WIDEN_H

#include "device.h"

/* After a shard has found no hole for `size`, trades idle pages of the large heap, if it has any,
 * for as many in the small one. Takes the lock. A failure is left for the request that follows to
 * meet. */
void widen_small_heap(struct device *dev, uint64_t size);

#endif
