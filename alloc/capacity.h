/* What the adapters need of capacity.c beyond the public calls. */
#ifndef KINTSU_CAPACITY_H
#define KINTSU_CAPACITY_H

#include <stdint.h>

/* As kintsu_trim, but only for pages that are safe by now. The caller holds no lock. */
void trim_without_waiting(int device, uint64_t keep_bytes);

#endif
