/* Standing in for functions of libcuda.so.1.
 *
 * A program reaches the driver by linking to it, through dlsym, or through cuGetProcAddress, and
 * all three lead to the hooks. A hook that cannot do exactly what CUDA would hands the call to
 * CUDA, so that the error is CUDA's own. */
#ifndef KINTSU_PRELOAD_HOOK_H
#define KINTSU_PRELOAD_HOOK_H

#include "../driver_cuda_api.h"

typedef void (*any_function)(void);

enum default_stream {
    LEGACY = CUDA_LEGACY_STREAM_SYMBOLS, /* Also for a function that takes no stream. */
    PER_THREAD = CUDA_PER_THREAD_SYMBOLS
};

struct driver_function {
    const char *symbol;
    /* For a hook: what cuGetProcAddress gives this symbol for, and our own. */
    const char *name;
    int version;
    enum default_stream streams;
    any_function hook;
    _Atomic(any_function) real;
};

/* Never NULL: if the driver is not loaded or lacks it, the function fails. */
any_function hook_find_real(struct driver_function *function);

static inline any_function hook_real(struct driver_function *function) {
    any_function real = function->real;
    return real ? real : hook_find_real(function);
}

/* The dlsym that a program would get without this library. */
void *hook_next_dlsym(void *library, const char *symbol);

/* The driver's own cuGetProcAddress_v2. NULL if it is not loaded, or lacks that. */
void *hook_real_get_proc_address(void);

/* Whether the program was given a newer form of a hooked function, whose calls we do not see. */
bool hook_was_missed(void);

#define REAL(symbol) ((__typeof__(&(symbol)))hook_real(&symbol##_entry))

/* The linker gathers them in one section. */
#define LIST_FUNCTION(symbol)                                                                      \
    __attribute__((                                                                                \
        used, section("preload_hooks"))) static struct driver_function *const symbol##_listed =    \
        &symbol##_entry

/* Begins the definition of a hook. The first four arguments are the entry's first four fields. */
#define HOOK(own, bare, since, meaning, ...)                                                       \
    KINTSU_API cuda_result own(__VA_ARGS__);                                                       \
    static struct driver_function own##_entry = {.symbol = #own,                                   \
                                                 .name = #bare,                                    \
                                                 .version = (since),                               \
                                                 .streams = (meaning),                             \
                                                 .hook = (any_function)(own)};                     \
    LIST_FUNCTION(own);                                                                            \
    cuda_result own(__VA_ARGS__)

/* Declares a function for REAL alone. */
#define UNHOOKED(name, ...)                                                                        \
    cuda_result name(__VA_ARGS__);                                                                 \
    static struct driver_function name##_entry = {.symbol = #name};                                \
    LIST_FUNCTION(name)

#endif
