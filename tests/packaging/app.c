/* A CUDA program that knows nothing of kintsu, and needs no toolkit. It leaks 5 blocks of 3 MiB. */
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

int main(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return 2;
    int (*start)(unsigned) = dlsym(driver, "cuInit");
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    int (*use)(void *) = dlsym(driver, "cuCtxSetCurrent");
    int (*allocate)(uint64_t *, size_t) = dlsym(driver, "cuMemAlloc_v2");
    int (*release)(uint64_t) = dlsym(driver, "cuMemFree_v2");
    void *context;
    if (start(0) || retain(&context, 0) || use(context)) return 2;
    for (int step = 0; step < 5; step++) {
        uint64_t scratch;
        uint64_t leaked;
        if (allocate(&scratch, 8 << 20)) return 1;
        if (allocate(&leaked, 3 << 20)) return 1; /* @leak */
        if (release(scratch)) return 1;
    }
    return 0;
}
