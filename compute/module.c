#include "module.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct {
    const char *file, *needs;
    int scope; /* Open MPI's own plug-ins look for its symbols everywhere. */
} modules[] = {[MODULE_CUDA] = {"kintsu_cuda.so", "the CUDA toolkit", RTLD_LOCAL},
               [MODULE_MPI] = {"kintsu_mpi.so", "MPI", RTLD_GLOBAL}};

/* This code is in the library, or in the command, whose bin/ lies beside lib/. dladdr names a
 * program as it was typed, so that is looked up another way. */
static bool find_file(const char *file, char path[PATH_MAX]) {
    Dl_info own;
    char folder[PATH_MAX];
    bool in_library = dladdr(modules, &own) && strstr(own.dli_fname, "libkintsu_attribution");
    if (!realpath(in_library ? own.dli_fname : "/proc/self/exe", folder)) return false;
    *strrchr(folder, '/') = '\0';
    return snprintf(path, PATH_MAX, "%s/%s%s", folder, in_library ? "" : "../lib/", file) <
               PATH_MAX &&
           access(path, F_OK) == 0;
}

kintsu_status module_symbol(enum module module, const char *name, const void **symbol) {
    char path[PATH_MAX];
    if (!find_file(modules[module].file, path))
        return FAIL(KINTSU_ERR_UNSUPPORTED,
                    "kintsu was built without %s: install that, and build again",
                    modules[module].needs);
    void *handle = dlopen(path, RTLD_NOW | RTLD_NODELETE | modules[module].scope);
    *symbol = handle ? dlsym(handle, name) : NULL;
    if (!*symbol)
        return FAIL(KINTSU_ERR_UNSUPPORTED, "cannot load the part that uses %s: %s",
                    modules[module].needs, dlerror());
    (void)dlclose(handle);
    return KINTSU_OK;
}
