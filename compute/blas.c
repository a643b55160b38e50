#include "blas.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct blas table;
static char trouble[FAILURE_CAPACITY / 2];

/* The build on PyPI puts a prefix on its names. */
static bool find(void *library, const char *name, void *entry) {
    char prefixed[32];
    (void)snprintf(prefixed, sizeof prefixed, "scipy_%s", name);
    void *symbol = dlsym(library, name);
    if (!symbol) symbol = dlsym(library, prefixed);
    memcpy(entry, &symbol, sizeof symbol);
    return symbol != NULL;
}

static void load(void) {
    const char *path = getenv("KINTSU_OPENBLAS");
    void *library = dlopen(path && *path ? path : "libopenblas.so.0", RTLD_NOW | RTLD_LOCAL);
    if (!library || !find(library, "sgemm_", &table.sgemm) ||
        !find(library, "dpotrf_", &table.dpotrf) || !find(library, "dpotrs_", &table.dpotrs))
        (void)snprintf(trouble, sizeof trouble, "%s", dlerror());
}

kintsu_status blas_load(const struct blas **blas) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, load);
    *blas = &table;
    if (!*trouble) return KINTSU_OK;
    return FAIL(KINTSU_ERR_UNSUPPORTED,
                "computing on the CPU takes OpenBLAS (%s). Install libopenblas0, or set "
                "KINTSU_OPENBLAS to a build with 32-bit integers",
                trouble);
}
