#include "hook.h"

#include "../bits.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
extern struct driver_function *const __start_preload_hooks[] __attribute__((visibility("hidden")));
extern struct driver_function *const __stop_preload_hooks[] __attribute__((visibility("hidden")));
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

#define EACH_FUNCTION(each)                                                                        \
    for (struct driver_function *const *(each) = __start_preload_hooks;                            \
         (each) < __stop_preload_hooks; (each)++)

typedef void *(*dlsym_function)(void *, const char *);

static atomic_bool missed;

static void *address_of(any_function function) {
    return as_pointer((uintptr_t)function);
}

bool hook_was_missed(void) {
    return missed;
}

/* ---- dlsym ----
 *
 * What dlsym finds depends on who calls it, which it tells by its return address. So ours only
 * chooses a function, and jumps to it with the caller's address in place. */

/* clang-format off */
#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#define CHOOSE_AND_JUMP                                                                            \
    "endbr64\n"                                                                                    \
    "sub $24, %rsp\n.cfi_adjust_cfa_offset 24\n"                                                   \
    "mov %rdi, (%rsp)\nmov %rsi, 8(%rsp)\n"                                                        \
    "call hook_choose_dlsym\n"                                                                     \
    "mov (%rsp), %rdi\nmov 8(%rsp), %rsi\n"                                                        \
    "add $24, %rsp\n.cfi_adjust_cfa_offset -24\n"                                                  \
    "jmp *%rax\n"
#elif defined(__aarch64__)
#define FIRST_GLIBC "GLIBC_2.17"
#define CHOOSE_AND_JUMP                                                                            \
    "hint 34\n" /* bti c */                                                                        \
    "stp x29, x30, [sp, -32]!\n.cfi_adjust_cfa_offset 32\n.cfi_rel_offset x30, 8\n"                \
    "stp x0, x1, [sp, 16]\n"                                                                       \
    "bl hook_choose_dlsym\n"                                                                       \
    "mov x16, x0\n"                                                                                \
    "ldp x0, x1, [sp, 16]\n"                                                                       \
    "ldp x29, x30, [sp], 32\n.cfi_adjust_cfa_offset -32\n.cfi_restore x30\n"                       \
    "br x16\n"
#endif

__asm__(".pushsection .text\n.globl dlsym\n.type dlsym, %function\n.p2align 4\n"
        "dlsym:\n.cfi_startproc\n" CHOOSE_AND_JUMP ".cfi_endproc\n"
        ".size dlsym, . - dlsym\n.popsection\n");
/* clang-format on */

static dlsym_function next_dlsym(void) {
    static _Atomic(dlsym_function) next;
    if (!next) next = (dlsym_function)(uintptr_t)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
    return next;
}

void *hook_next_dlsym(void *library, const char *symbol) {
    void *found = next_dlsym()(library, symbol);
    __asm__ volatile("" ::: "memory"); /* No tail call: RTLD_NEXT is to mean after this library. */
    return found;
}

/* NULL until the program has loaded the driver. Our handle then keeps it loaded.
 *
 * All are looked up together, while the program is finding its own. A later lookup would wait for
 * the loader's lock, whose holder may be a constructor that waits for this thread. */
static any_function find_in_driver(struct driver_function *function) {
    static atomic_bool has_found_all;
    void *driver = has_found_all ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!driver) return function->real;
    EACH_FUNCTION(each) {
        (*each)->real = (any_function)(uintptr_t)hook_next_dlsym(driver, (*each)->symbol);
    }
    (void)dlerror(); /* An older driver lacks some. */
    has_found_all = true;
    return function->real;
}

static cuda_result not_found(void) {
    return CUDA_NOT_FOUND;
}

any_function hook_find_real(struct driver_function *function) {
    any_function real = find_in_driver(function);
    return real ? real : (any_function)not_found;
}

/* A sanitizer calls dlsym before its strcmp works, but for no name that starts like these. */
static struct driver_function *hook_of_symbol(const char *symbol) {
    if (!symbol || symbol[0] != 'c' || symbol[1] != 'u') return NULL;
    EACH_FUNCTION(each) {
        if ((*each)->hook && strcmp((*each)->symbol, symbol) == 0) return *each;
    }
    return NULL;
}

/* Without a driver, the program must not find our own definition. */
static void *dlsym_for_hook(void *library, const char *symbol) {
    struct driver_function *function = hook_of_symbol(symbol);
    void *real = address_of(find_in_driver(function));
    void *found = hook_next_dlsym(library, symbol);
    if (found == address_of(function->hook) && !real) return hook_next_dlsym(RTLD_NEXT, symbol);
    return found && found == real ? address_of(function->hook) : found;
}

__attribute__((used)) dlsym_function hook_choose_dlsym(void *library, const char *symbol) {
    struct driver_function *function = hook_of_symbol(symbol);
    bool depends_on_caller = library == RTLD_NEXT || library == RTLD_DEFAULT;
    return !function || (depends_on_caller && find_in_driver(function)) ? next_dlsym()
                                                                        : dlsym_for_hook;
}

/* ---- cuGetProcAddress ---- */

static void substitute(const char *name, int version, void **found);

HOOK(cuGetProcAddress, cuGetProcAddress, 11030, LEGACY, const char *name, void **found, int version,
     uint64_t flags) {
    cuda_result result = REAL(cuGetProcAddress)(name, found, version, flags);
    if (result == CUDA_OK) substitute(name, version, found);
    return result;
}

HOOK(cuGetProcAddress_v2, cuGetProcAddress, 12000, LEGACY, const char *name, void **found,
     int version, uint64_t flags, unsigned *outcome) {
    cuda_result result = REAL(cuGetProcAddress_v2)(name, found, version, flags, outcome);
    if (result == CUDA_OK) substitute(name, version, found);
    return result;
}

void *hook_real_get_proc_address(void) {
    return address_of(find_in_driver(&cuGetProcAddress_v2_entry));
}

/* Rather than work out which form the version and the flags mean, this asks the driver for each
 * form that has a hook. So a form that is newer than this library never gets a hook that would
 * misread its arguments. */
static void substitute(const char *name, int version, void **found) {
    int newest = 0;
    if (!*found) return;
    EACH_FUNCTION(each) {
        const struct driver_function *function = *each;
        if (!function->hook || strcmp(function->name, name) != 0) continue;
        void *real = NULL;
        if (REAL(cuGetProcAddress)(name, &real, function->version, function->streams) == CUDA_OK &&
            real == *found) {
            *found = address_of(function->hook);
            return;
        }
        if (function->version > newest) newest = function->version;
    }
    if (newest && version > newest) missed = true;
}
