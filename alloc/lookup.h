/* From a caller's pointer to its block. */
#ifndef KINTSU_LOOKUP_H
#define KINTSU_LOOKUP_H

#include "device.h"

/* Finds the live block that starts at `ptr`, and locks its device. Otherwise takes no lock, and
 * says what `ptr` is instead. */
kintsu_status lookup_lock_block(const void *ptr, struct device **dev, struct table_entry **entry);

#endif
