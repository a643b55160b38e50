#ifndef KINTSU_COMPUTE_HOST_MEMORY_H
#define KINTSU_COMPUTE_HOST_MEMORY_H

#include <stdint.h>

/* What the host could give without swapping, within this process's control group. */
uint64_t host_available_bytes(void);

#endif
