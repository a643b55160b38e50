/* kintsu stands in for each device's default pool, and for no other. */
#ifndef KINTSU_PRELOAD_POOLS_H
#define KINTSU_PRELOAD_POOLS_H

#include <stdbool.h>

struct CUmemPoolHandle_st;
typedef struct CUmemPoolHandle_st *cuda_pool;

/* NULL if the device has none. */
cuda_pool pools_default(int device);

/* Whether cuMemAllocAsync would take from that one. */
bool pools_use_default(int device);

#endif
