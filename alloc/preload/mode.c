#include "mode.h"

#include "../compat.h"
#include "../core.h"
#include "../framework/origin.h"
#include "../record/control.h"
#include "hook.h"
#include "summary.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

UNHOOKED(cuCtxGetCurrent, cuda_context *context);

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the C++ ABI's. */
int __cxa_atexit(void (*handler)(void *), void *argument, void *library);

/* The constructors of the program's libraries come before ours, and may use CUDA or kintsu. */
bool compat_defers = true;
void *(*driver_cuda_guest_entry)(void) = hook_real_get_proc_address;

_Atomic(enum mode) preload_mode;

static enum mode wanted = MODE_SERVING;
static atomic_bool exiting;
static struct stat first_stderr;

bool mode_is_exiting(void) {
    return exiting;
}

bool mode_may_speak(void) {
    struct stat now;
    return fstat(STDERR_FILENO, &now) == 0 && now.st_dev == first_stderr.st_dev &&
           now.st_ino == first_stderr.st_ino;
}

/* A reader that has gone must not end the program with SIGPIPE. */
static void write_quietly(const char *text, size_t length) {
    sigset_t pipe_signal;
    sigset_t before;
    (void)sigemptyset(&pipe_signal);
    (void)sigaddset(&pipe_signal, SIGPIPE);
    (void)pthread_sigmask(SIG_BLOCK, &pipe_signal, &before);
    if (TEMP_FAILURE_RETRY(write(STDERR_FILENO, text, length)) < 0 && errno == EPIPE)
        (void)sigtimedwait(&pipe_signal, NULL, &(struct timespec){0});
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void say(const char *format, ...) {
    int saved_errno = errno;
    char line[ERROR_CAPACITY] = "kintsu: ";
    size_t length = sizeof "kintsu: " - 1;
    va_list arguments;
    va_start(arguments, format);
    int added = vsnprintf(line + length, sizeof line - length, format, arguments);
    va_end(arguments);
    length = min_u64(length + (size_t)added, sizeof line - 1);
    line[length++] = '\n';
    if (added >= 0 && mode_may_speak()) write_quietly(line, length);
    errno = saved_errno;
}

static void note_exit(void) {
    exiting = true;
}

static void arrive(void);

static void wake(void) {
    const struct driver *driver;
    arrive();
    if (wanted != MODE_OFF && core_driver(&driver) != KINTSU_OK) {
        say("%s keeps CUDA's allocator: %s", program_invocation_name, kintsu_last_error());
        wanted = MODE_OFF;
    }
    /* CUDA's runtime has registered its own by now, so this one comes first. */
    (void)atexit(note_exit);
    preload_mode = wanted;
}

enum mode mode_wake_slowly(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    cuda_context context = NULL;
    if (REAL(cuCtxGetCurrent)(&context) == CUDA_OK && context) (void)pthread_once(&once, wake);
    return preload_mode;
}

bool mode_serves_alone(void) {
    return mode_wake() == MODE_SERVING && !origin_has_observer();
}

static void after_fork_in_child(void) {
    if (preload_mode != MODE_DORMANT || core_open_mask()) preload_mode = MODE_OFF;
}

static void at_very_end(void *unused) {
    (void)unused;
    if (wanted == MODE_SERVING && preload_mode != MODE_OFF) summary_print();
}

/* NOLINTBEGIN(concurrency-mt-unsafe): there is one thread, and the program may clear these later.
 */
static void prepare_to_watch(const char *path) {
    /* `kintsu record` gets into a Python by another way, which knows its lines. */
    bool is_python = hook_next_dlsym(RTLD_DEFAULT, "Py_Initialize") != NULL;
    (void)dlerror();
    wanted = is_python ? MODE_OFF : MODE_WATCHING;
    if (is_python) return;
    const char *signal = getenv(PRELOAD_SIGNAL_VARIABLE);
    if (signal) (void)kintsu_set_option("record_signal", signal);
    recording_await_cuda(path);
}

static void settle_in(void) {
    int saved_errno = errno;
    (void)fstat(STDERR_FILENO, &first_stderr);
    const char *path = getenv(PRELOAD_RECORD_VARIABLE);
    if (path && *path) prepare_to_watch(path);
    (void)pthread_atfork(NULL, NULL, after_fork_in_child);
    /* Registered before main and for no library, so it follows every destructor that may free. */
    (void)__cxa_atexit(at_very_end, NULL, NULL);
    errno = saved_errno;
}
/* NOLINTEND(concurrency-mt-unsafe) */

__attribute__((constructor)) static void arrive(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, settle_in);
}
