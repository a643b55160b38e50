/* The entrance of libkintsu_preload.so, whose definitions the loader finds before the driver's. */
#include "base/error.h"
#include "compat/compat.h"
#include "driver/driver.h"
#include "framework/neighbours.h"
#include "hook.h"
#include "mode.h"
#include "record/control.h"
#include "record/status.h"
#include "summary.h"
#include "tracked.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the C++ ABI's. */
int __cxa_atexit(void (*handler)(void *), void *argument, void *library);

/* The constructors of the program's libraries come before ours, and may use CUDA or kintsu. */
bool compat_defers = true;
_Atomic(driver_cuda_finder) driver_cuda_guest_entry = hook_real_get_proc_address;

static void find_stack(uint64_t addr, struct native_stack *stack) {
    struct block block;
    if (!tracked_find(addr, &block) || !block.caller) return;
    for (stack->depth = 0; stack->depth < block.caller->depth; stack->depth++)
        stack->frames[stack->depth] = block.caller->frames[stack->depth];
}

static void at_very_end(void *unused) {
    (void)unused;
    if (preload_mode != MODE_OFF) summary_print();
}

/* NOLINTBEGIN(concurrency-mt-unsafe): there is one thread, and the program may clear these later.
 */
static enum mode prepare_to_watch(const char *path) {
    /* `kintsu record` gets into a Python by another way, which knows its lines. */
    bool is_python = hook_dlsym(RTLD_DEFAULT, "Py_Initialize") != NULL;
    (void)dlerror();
    if (is_python) return MODE_OFF;
    const char *signal = getenv(PRELOAD_SIGNAL_VARIABLE);
    if (signal) (void)kintsu_set_option("record_signal", signal);
    recording_await_cuda(path);
    return MODE_WATCHING;
}

static void settle_in(void) {
    ERRNO_KEPT;
    const char *path = getenv(PRELOAD_RECORD_VARIABLE);
    bool stands_by = getenv(PRELOAD_STANDBY_VARIABLE) != NULL;
    enum mode mode = path && *path ? prepare_to_watch(path) : MODE_SERVING;
    if (stands_by) compat_defers = false;
    mode_prepare(mode, stands_by);
    if (mode != MODE_SERVING || stands_by) return;
    /* Registered before main and for no library, so it follows every destructor that may free. */
    (void)__cxa_atexit(at_very_end, NULL, NULL);
    status_want((struct status_sources){.find_stack = find_stack});
}
/* NOLINTEND(concurrency-mt-unsafe) */

__attribute__((constructor)) static void arrive(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, settle_in);
}

static kintsu_status stay_open(void) {
    return KINTSU_OK;
}

void (*mode_prepare_early)(void) = arrive;
kintsu_status (*neighbours_open_hooks)(void) = stay_open;
