/* The part of a stream-ordered free that does not depend on who asks. */
#ifndef KINTSU_API_FREE_H
#define KINTSU_API_FREE_H

#include "device/device.h"

/* As block_free, for a block in any generation. Fences the streams that were recorded for it. */
void free_block_at(struct device *dev, struct span *block, struct stream_clock *clock,
                   uint64_t epoch);

/* As kintsu_free_async, if that is a hit on the device that was used last. Otherwise it does
 * nothing, whatever `ptr` is. The caller holds no lock. */
bool free_if_hit(void *ptr, kintsu_stream stream);

/* Frees a block whose own work has all ended, and waits for nothing. The caller holds no lock. */
kintsu_status free_finished(void *ptr);

#endif
