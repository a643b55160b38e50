/* Our idle pages must not make CUDA's own allocations fail. */
#ifndef KINTSU_PRELOAD_RETRY_H
#define KINTSU_PRELOAD_RETRY_H

#include "../capacity.h"
#include "../driver_cuda_api.h"

/* Evaluates a call of the driver again if it ran out of memory and trimming made room. */
#define RETRIED(call)                                                                              \
    __extension__({                                                                                \
        cuda_result first_result = (call);                                                         \
        first_result == CUDA_OUT_OF_MEMORY &&capacity_trim_all() ? (call) : first_result;          \
    })

#endif
