/* The thread's last error message. This library sees only kintsu's public API, so it has its own.
 */
#ifndef KINTSU_COMPUTE_FAILURE_H
#define KINTSU_COMPUTE_FAILURE_H

#include <kintsu/compute.h>

#define FAILURE_CAPACITY 2048

/* Sets the text of kintsu_compute_last_error(), which the arguments may quote. */
__attribute__((cold, format(printf, 1, 2))) void failure_set(const char *format, ...);

/* `return FAIL(KINTSU_ERR_DATA, "...")`. A macro, so that analysers see the status. */
#define FAIL(status, ...) (failure_set(__VA_ARGS__), (kintsu_status)(status))
#define FAIL_NO_HOST_MEMORY() FAIL(KINTSU_ERR_HOST_MEMORY, "out of host memory")

/* Returns from the calling function unless `call` succeeds. */
#define CHECK(call)                                                                                \
    do {                                                                                           \
        kintsu_status checked = (call);                                                            \
        if (checked != KINTSU_OK) return checked;                                                  \
    } while (0)

/* Passes on the status of a call into the allocator, with its message. */
kintsu_status from_kintsu(kintsu_status status);

/* Copies a caller's struct, of any release's size, over `own`, whose other fields become zero. */
kintsu_status read_sized(void *own, size_t own_size, const void *theirs, const char *type);

/* The other way round. Their struct_size stays. */
kintsu_status write_sized(void *theirs, const void *own, size_t own_size, const char *type);

#endif
