#include "summary.h"

#include "base/array.h"
#include "base/error.h"
#include "base/host.h"
#include "base/rank.h"
#include "base/say.h"
#include "base/units.h"
#include "callers.h"
#include "interface/framework.h"
#include "ipc.h"
#include "mode.h"
#include "process/core.h"
#include "record/stacks.h"
#include "tracked.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- The blocks that were never freed, by the stack that allocated them ----
 * Finding a line takes a DWARF reader, which no program should have to carry. So the stacks go in
 * the form of a recording to `kintsu leaks`, which prints the list. */

struct leak {
    const struct caller *caller;
    uint64_t blocks, bytes;
};

struct leaks {
    uint64_t blocks, bytes;
    ARRAY(struct leak) list; /* Short of some for want of memory. */
};

enum {
    SHOWN_STACKS = 3,
    SHOWN_FRAMES = 8
};

/* Found at the start, since the library's name may be relative to a folder that the program leaves.
 */
static char command[PATH_MAX];

__attribute__((constructor)) static void find_command(void) {
    ERRNO_KEPT;
    Dl_info own;
    char path[PATH_MAX];
    const char *name = dladdr(command, &own) ? own.dli_fname : "";
    if (*name != '/') name = realpath(name, path);
    const char *slash = name ? strrchr(name, '/') : NULL;
    if (slash)
        (void)snprintf(command, sizeof command, "%.*s/../bin/kintsu", (int)(slash - name), name);
}

/* With `spilled`, the most that each stack had on the host takes the place of its leaks. Under the
 * lock of tracked.c. */
static struct leaks leaks_gather(bool spilled) {
    struct leaks leaks = {0};
    for (const struct caller *caller = callers_first(); caller; caller = caller->next) {
        struct amount amount = spilled ? caller->most_spilled : caller->live;
        leaks.blocks += amount.blocks;
        leaks.bytes += amount.bytes;
        if (amount.blocks)
            (void)ARRAY_PUSH(leaks.list, (struct leak){caller, amount.blocks, amount.bytes});
    }
    return leaks;
}

/* Takes over the file. */
static bool write_tallies(const struct leaks *leaks, int fd) {
    struct record_writer writer;
    struct modules modules;
    if (record_writer_open(&writer, fd, false, 0)) return false;
    bool whole = modules_read(&modules);
    for (size_t i = 0; i < leaks->list.count; i++) {
        const struct leak *leak = &leaks->list.items[i];
        uint64_t stack =
            record_native_stack(&writer, &modules, leak->caller->frames, leak->caller->depth);
        RECORD_WRITE(&writer, RECORD_TALLY, stack, leak->blocks, leak->bytes);
    }
    record_writer_close(&writer, RECORD_EXITED);
    modules_destroy(&modules);
    return whole && !writer.error;
}

/* The program may have had its children reaped for it, and then no status comes. Its handler is
 * kept from this child as far as this thread goes. */
static bool run_command(int input) {
    char *const arguments[] = {command, "leaks", NULL};
    char *const environment[] = {NULL};
    posix_spawn_file_actions_t actions;
    if (lseek(input, 0, SEEK_SET) != 0 || posix_spawn_file_actions_init(&actions)) return false;
    sigset_t child_signal;
    sigset_t before;
    (void)sigemptyset(&child_signal);
    (void)sigaddset(&child_signal, SIGCHLD);
    (void)pthread_sigmask(SIG_BLOCK, &child_signal, &before);
    pid_t child;
    int status = 0;
    bool started = posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO) == 0 &&
                   posix_spawn(&child, command, &actions, NULL, arguments, environment) == 0;
    if (started) {
        (void)TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
        (void)sigtimedwait(&child_signal, NULL, &(struct timespec){0});
    }
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
    (void)posix_spawn_file_actions_destroy(&actions);
    return started && status == 0;
}

static bool print_with_lines(const struct leaks *leaks) {
    int fd = memfd_create("kintsu-leaks", MFD_CLOEXEC);
    if (fd < 0) return false;
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    bool printed = copy >= 0 && write_tallies(leaks, copy) && run_command(fd);
    (void)close(fd);
    return printed;
}

static int most_bytes_first(const void *left, const void *right) {
    uint64_t a = ((const struct leak *)left)->bytes;
    uint64_t b = ((const struct leak *)right)->bytes;
    return (a < b) - (a > b);
}

static void print_with_offsets(const struct leaks *leaks) {
    qsort(leaks->list.items, leaks->list.count, sizeof(struct leak), most_bytes_first);
    for (size_t i = 0; i < leaks->list.count && i < SHOWN_STACKS; i++) {
        const struct leak *leak = &leaks->list.items[i];
        say("%11s %6" PRIu64 "x", units(leak->bytes).text, leak->blocks);
        char site[320];
        for (int frame = 0; frame < leak->caller->depth && frame < SHOWN_FRAMES; frame++)
            say("%21s%s", "", kintsu_describe_site(leak->caller->frames[frame], site, sizeof site));
    }
    say("for their lines, keep the `kintsu` command in the bin/ beside this library's folder");
}

static void leaks_print(struct leaks *leaks) {
    if (leaks->list.count && !print_with_lines(leaks)) print_with_offsets(leaks);
    host_free(leaks->list.items);
}

void summary_list_spilled(void) {
    struct totals totals;
    if (!say_is_safe() || !tracked_lock_at_exit(&totals)) return;
    struct leaks spilled = leaks_gather(true);
    tracked_unlock();
    leaks_print(&spilled);
}

/* ---- The whole ---- */

static const char *plural(uint64_t count) {
    return count == 1 ? "" : "s";
}

/* The one line of a process that has nothing to act on. */
static void print_peaks(const struct totals *totals) {
    char line[ERROR_CAPACITY / 2] = "";
    size_t length = 0;
    EACH_OPEN_DEVICE(dev) {
        if (!device_lock_soon(dev)) continue;
        uint64_t requested = dev->blocks.peak_requested;
        uint64_t reserved = dev->counters.at_peak.reserved;
        device_unlock(dev);
        if (reserved && length < sizeof line)
            length += (size_t)snprintf(line + length, sizeof line - length,
                                       "peaked at %s requested and %s reserved on device %d, ",
                                       units(requested).text, units(reserved).text, dev->index);
    }
    uint64_t through_package = kintsu_framework_last_serial();
    uint64_t served = totals->allocations + through_package;
    char package[64] = "";
    char left[48] = "";
    if (through_package)
        (void)snprintf(package, sizeof package, " (%" PRIu64 " through the Python package)",
                       through_package);
    if (totals->passed_on)
        (void)snprintf(left, sizeof left, ". It left %" PRIu64 " to CUDA", totals->passed_on);
    if (!length && !served && !totals->passed_on) return;
    say("%s %sand kintsu served %" PRIu64 " allocation%s%s%s", process_name().text,
        length ? line : "ended, ", served, plural(served), package, left);
}

static void print_advice(const struct totals *totals, bool may_spill) {
    if (totals->failures)
        say("%" PRIu64 " request%s of up to %s ran out of memory: add --record FILE, and see "
            "`kintsu report`",
            totals->failures, plural(totals->failures), units(totals->largest_failure).text);
    if (totals->failures && !may_spill)
        say("with --spill, the host's memory takes what does not fit, at a cost in speed");
    if (ipc_went_unopened())
        say("no process opened the memory that this one shared. If one failed to, start it under "
            "`kintsu run` too");
}

void summary_print(void) {
    uint64_t mask = core_open_mask();
    struct totals totals;
    if (!mask || !device_option(core_device(lowest_bit(mask)), OPT_SUMMARY) || !say_is_safe() ||
        !tracked_lock_at_exit(&totals))
        return;
    struct leaks leaks = leaks_gather(false);
    tracked_unlock();
    print_peaks(&totals);
    print_advice(&totals, device_option(core_device(lowest_bit(mask)), OPT_SPILL));
    if (leaks.blocks)
        say("%" PRIu64 " block%s with %s %s never freed:", leaks.blocks, plural(leaks.blocks),
            units(leaks.bytes).text, leaks.blocks == 1 ? "was" : "were");
    leaks_print(&leaks);
}
