/* Getting round the hook of cuMemAlloc. */
#ifndef KINTSU_PRELOAD_ALLOCATE_H
#define KINTSU_PRELOAD_ALLOCATE_H

#include "../driver_cuda_api.h"

/* The driver's own, in the thread's context. */
cuda_result allocate_from_cuda(cuda_u64 *addr, size_t size);

#endif
