/* Our idle pages must not make CUDA's own allocations fail. */
#ifndef KINTSU_PRELOAD_RETRY_H
#define KINTSU_PRELOAD_RETRY_H

#include "../driver_cuda_api.h"

/* Trims every device. True if that gave anything back. */
bool retry_made_room(void);

/* Evaluates a call of the driver again if it ran out of memory and trimming made room. */
#define RETRIED(call)                                                                              \
    __extension__({                                                                                \
        cuda_result first_result = (call);                                                         \
        first_result == CUDA_OUT_OF_MEMORY &&retry_made_room() ? (call) : first_result;            \
    })

#endif
