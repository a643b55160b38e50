/* What other files need of capacity.c. None of these opens a device, and but for the last, the
 * caller holds no lock. */
#ifndef KINTSU_API_CAPACITY_H
#define KINTSU_API_CAPACITY_H

#include <kintsu/kintsu.h>

/* UINT64_MAX for none. */
uint64_t capacity_limit(int device);

uint64_t capacity_reserved(int device);

/* What requests could have, given what the driver says is free. */
uint64_t capacity_free(int device, uint64_t driver_free_bytes);

/* Has a bit for each device. True if that gave anything back. Leaves the last error as it is. */
bool capacity_trim(uint64_t devices);

/* As kintsu_trim, but only for pages that are safe by now. */
void capacity_trim_at_once(int device, uint64_t keep_bytes);

/* Whether the option `spill` is in force. */
bool capacity_spills(void);

/* Gives back the free pages that these open devices have on the host. */
kintsu_status capacity_unpin(uint64_t devices);

struct device;

/* Trims as far as it takes to reserve `bytes` more, or `thoroughly` all there is. That may drop the
 * lock. The caller has locked the device, and words the message for KINTSU_ERR_NO_MEMORY. */
kintsu_status capacity_make_room(struct device *dev, uint64_t bytes, bool thoroughly);

#endif
