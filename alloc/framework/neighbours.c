#include "neighbours.h"

#include "interface/framework.h"
#include "record/status.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((weak)) kintsu_status (*neighbours_open_hooks)(void);

/* NOLINTBEGIN(concurrency-mt-unsafe): these libraries have no other way to be told. */

const char *kintsu_framework_unsafe_variable(void) {
    static const char *const names[] = {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
                                        "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *value = getenv(names[i]);
        if (value && *value && strchr("1tTyY", *value)) return names[i];
    }
    return NULL;
}

static bool open_hooks(void) {
    uint64_t wanted = 1;
    (void)kintsu_get_option("driver_hooks", &wanted);
    kintsu_status status =
        wanted && neighbours_open_hooks ? neighbours_open_hooks() : KINTSU_ERR_OPTION;
    if (status == KINTSU_ERR_UNSUPPORTED)
        (void)fprintf(stderr,
                      "kintsu: cudaIpcGetMemHandle will refuse tensors, since %s. "
                      "Start the program with `kintsu run` if it needs that\n",
                      kintsu_last_error());
    return status == KINTSU_OK;
}

bool kintsu_framework_meet_neighbours(void) {
    kintsu_framework_enter();
    status_want((struct status_sources){.steps = kintsu_framework_steps});
    /* UCX takes an address for the host's unless it saw the call that mapped it. */
    (void)setenv("UCX_MEMTYPE_CACHE", "n", 0);
    for (const char *name; (name = kintsu_framework_unsafe_variable()) && !setenv(name, "0", 1);)
        (void)fprintf(stderr, "kintsu: ignoring %s, as PyTorch does for expandable segments\n",
                      name);
    if (open_hooks()) return true;
    /* To the bare driver a tensor is many pages. NCCL 2.27 and UCX would share only the first. */
    (void)setenv("NCCL_GRAPH_REGISTER", "0", 0);
    (void)setenv("UCX_TLS", "^cuda_ipc", 0);
    return false;
}

/* NOLINTEND(concurrency-mt-unsafe) */
