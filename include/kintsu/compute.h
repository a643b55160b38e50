/* What the parts of libkintsu_attribution share. Include <kintsu/attribution.h>, and link with
 * -lkintsu_attribution. Structs that start with `struct_size` follow the rule in kintsu.h. */
#ifndef KINTSU_COMPUTE_H
#define KINTSU_COMPUTE_H

#include "kintsu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Accepted wherever a device ordinal is, in this library. Pointers are then to host memory. */
#define KINTSU_DEVICE_CPU (-2)

typedef enum kintsu_dtype {
    KINTSU_FLOAT32 = 0,
    KINTSU_BFLOAT16 = 1,
    KINTSU_FLOAT16 = 2,
    KINTSU_FLOAT64 = 3
} kintsu_dtype;

/* Why this thread's latest failed call into this library failed. */
KINTSU_API const char *kintsu_compute_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
