#include "status.h"

#include "base/host.h"
#include "base/host_room.h"
#include "base/rank.h"
#include "base/site.h"
#include "base/thread.h"
#include "base/timing.h"
#include "device/backup.h"
#include "device/sheet.h"
#include "process/core.h"
#include "process/pinned.h"
#include "status_page.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SECOND_NS UINT64_C(1000000000)

/* Unasked, the pauses double from a second to this. They are longer if writing would otherwise take
 * more than one part of the time in UNASKED_PARTS. */
#define USUAL_PAUSE_NS (8 * SECOND_NS)
#define UNASKED_PARTS 2000
#define ASKED_PARTS 20

#define FORK_PATIENCE_NS (SECOND_NS / 4)

/* Guards what follows, and is held while a status is written, since that takes the loader's lock,
 * which a forked child would never get. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool is_wanted;
static struct status_sources sources;
static struct status_page *page;
static int page_fd;
static struct stat page_identity;
static uint64_t rank_field;
static _Thread_local bool is_locked_for_fork;

/* The older is from between a quarter and a half of the steps so far. */
static struct host_sample { uint64_t steps, bytes; } older, newer;

/* ---- Copying, which alone holds the job up ---- */

struct live_block {
    uint64_t addr, size, step_field;
    const void *site, *source_stack;
    int device;
};

struct copy {
    ARRAY(struct live_block) blocks;
    struct {
        kintsu_sheet sheet;
        uint64_t pinned, room, peak, asleep, backup;
    } devices[MAX_DEVICES];
    uint64_t device_mask, steps;
};

/* A cache that replaces its blocks has survivors from every step too. So blocks tell their steps
 * only if there are more of them than there were. */
static kintsu_status copy_device(struct copy *copy, struct device *dev) {
    bool gains = dev->counters.blocks_at_step.latest > dev->counters.blocks_at_step.older;
    TRY(ARRAY_RESERVE(copy->blocks, copy->blocks.count + dev->blocks.table.count));
    EACH_AWAKE_BLOCK(block, dev) {
        if (block_is_twin(block)) continue;
        const struct origin *origin = block_origin(block);
        uint64_t step_field = origin ? 1 + (gains ? origin->step : 0) : 0;
        struct live_block live = {block->addr,       block_requested(block),        step_field,
                                  block->block.site, origin ? origin->stack : NULL, dev->index};
        TRY(ARRAY_APPEND(copy->blocks, live));
    }
    copy->device_mask |= bit(dev->index);
    copy->devices[dev->index].sheet = sheet_count(dev).sheet;
    copy->devices[dev->index].pinned = spill_pinned(&dev->spill);
    copy->devices[dev->index].room = min_u64(dev->memory.limit, dev->memory.info.total_bytes);
    copy->devices[dev->index].peak = dev->blocks.peak_requested;
    copy->devices[dev->index].asleep = dev->blocks.asleep_requested;
    copy->devices[dev->index].backup = backups_bytes(dev);
    return KINTSU_OK;
}

static bool copy_devices(struct copy *copy) {
    bool is_whole = true;
    core_lock();
    EACH_OPEN_DEVICE(dev) {
        is_whole = is_whole && device_lock_soon(dev);
        if (!is_whole) break;
        is_whole = copy_device(copy, dev) == KINTSU_OK;
        device_unlock(dev);
    }
    core_unlock();
    copy->steps = sources.steps ? sources.steps() : 0;
    return is_whole;
}

void status_note_step(uint64_t steps) {
    if (core_is_interrupted()) return;
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        struct blocks_at_step *counts = &dev->counters.blocks_at_step;
        counts->latest = dev->blocks.table.count;
        if (steps & (steps - 1)) continue;
        counts->older = counts->newer;
        counts->newer = counts->latest;
    }
}

/* ---- Writing ---- */

static uint64_t stack_of(struct record_writer *writer, struct modules *modules,
                         const struct live_block *block) {
    const kintsu_site_source *source = site_source();
    if (source && block->source_stack)
        return record_source_stack(writer, source, block->source_stack);
    if (block->step_field && (block->source_stack || site_describe(block->site))) return 0;
    struct native_stack stack = {1, {block->site}};
    if (sources.find_stack) sources.find_stack(block->addr, &stack);
    if (!modules->list.count) (void)modules_read(modules);
    return record_native_stack(writer, modules, stack.frames, stack.depth);
}

static void write_status(struct record_writer *writer, const struct copy *copy) {
    struct host_sample now = {copy->steps, host_room_own_bytes("")};
    if (now.steps && now.steps >= 2 * newer.steps) {
        older = newer;
        newer = now;
    }
    RECORD_WRITE(writer, RECORD_STATUS, rank_field, now.steps, now.bytes, older.steps, older.bytes);
    kintsu_host_stats host = pinned_stats();
    record_pinned(writer, &host);
    for (uint64_t mask = copy->device_mask; mask; mask &= mask - 1) {
        uint64_t index = (uint64_t)lowest_bit(mask);
        record_sheet(writer, RECORD_ON_DEMAND, index, &copy->devices[index].sheet,
                     copy->devices[index].pinned);
        RECORD_WRITE(writer, RECORD_ROOM, index, copy->devices[index].room,
                     copy->devices[index].peak, copy->devices[index].asleep,
                     copy->devices[index].backup);
    }
    struct modules modules = {0};
    for (size_t i = 0; i < copy->blocks.count; i++) {
        const struct live_block *block = &copy->blocks.items[i];
        uint64_t stack = stack_of(writer, &modules, block);
        RECORD_WRITE(writer, RECORD_TALLY, stack, 1, block->size, block->step_field,
                     (uint64_t)block->device);
    }
    modules_destroy(&modules);
}

static void publish(void) {
    MUTEX_LOCKED(&mutex);
    struct copy copy = {0};
    if (copy_devices(&copy)) {
        uint32_t next = page->count + 1;
        struct record_writer writer;
        record_writer_open_memory(&writer, page->slots[next % 2].bytes, STATUS_SLOT_BYTES);
        write_status(&writer, &copy);
        record_writer_close(&writer, RECORD_STOPPED);
        page->slots[next % 2].size = writer.file.size;
        page->count = next;
    }
    host_free(copy.blocks.items);
}

static void *serve(void *unused) {
    (void)pthread_setname_np(pthread_self(), "kintsu-status");
    uint64_t cost_ns = 0;
    uint32_t seen = 0;
    for (uint64_t pause_ns = SECOND_NS;; pause_ns = min_u64(2 * pause_ns, USUAL_PAUSE_NS)) {
        uint64_t ns = max_u64(pause_ns, UNASKED_PARTS * cost_ns);
        struct timespec timeout = {(time_t)(ns / SECOND_NS), (long)(ns % SECOND_NS)};
        (void)syscall(SYS_futex, &page->asked, FUTEX_WAIT, seen, &timeout, NULL, 0);
        seen = page->asked;
        uint64_t began_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        publish();
        cost_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns;
        timing_sleep_ns(ASKED_PARTS * cost_ns);
    }
    return unused;
}

/* ---- Beginning ---- */

/* Growing a file past the limit would raise SIGXFSZ. The program may have closed a standard stream,
 * and still write to its number. */
static int create_page_file(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < sizeof *page) return -1;
    int first = memfd_create(STATUS_PAGE_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (first < 0) return -1;
    bool is_ready = fchmod(first, S_IRUSR | S_IWUSR) == 0 && ftruncate(first, sizeof *page) == 0 &&
                    fcntl(first, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0 &&
                    fstat(first, &page_identity) == 0;
    int fd = is_ready ? fcntl(first, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : -1;
    (void)close(first);
    return fd;
}

/* The program may have closed our descriptor, and opened another file. */
static void drop_page(void) {
    struct stat now;
    if (page) (void)munmap(page, sizeof *page);
    page = NULL;
    if (fstat(page_fd, &now) == 0 && now.st_dev == page_identity.st_dev &&
        now.st_ino == page_identity.st_ino)
        (void)close(page_fd);
}

void status_follow_devices(void) {
    ERRNO_KEPT;
    MUTEX_LOCKED(&mutex);
    uint64_t is_on = 0;
    if (!is_wanted || page || !core_open_mask() ||
        kintsu_get_option("status", &is_on) != KINTSU_OK || !is_on)
        return;
    if ((page_fd = create_page_file()) < 0) return;
    void *mapped = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, page_fd, 0);
    page = mapped == MAP_FAILED ? NULL : mapped;
    uint64_t rank;
    rank_field = rank_find(&rank) ? rank + 1 : 0;
    pthread_t thread;
    if (page && thread_start_masked(&thread, serve, NULL) == 0)
        (void)pthread_detach(thread);
    else
        drop_page();
}

void status_want(struct status_sources more) {
    (void)pthread_mutex_lock(&mutex);
    is_wanted = true;
    if (more.steps) sources.steps = more.steps;
    if (more.find_stack) sources.find_stack = more.find_stack;
    (void)pthread_mutex_unlock(&mutex);
    status_follow_devices();
}

/* The loader's lock may be held by a thread that waits for this one, as for Python's GIL. */
void status_before_fork(void) {
    uint64_t ns = timing_wall_ns() + FORK_PATIENCE_NS;
    struct timespec deadline = {(time_t)(ns / SECOND_NS), (long)(ns % SECOND_NS)};
    is_locked_for_fork = pthread_mutex_timedlock(&mutex, &deadline) == 0;
}

void status_after_fork(bool in_child) {
    ERRNO_KEPT;
    if (in_child && page) drop_page();
    if (is_locked_for_fork)
        (void)pthread_mutex_unlock(&mutex);
    else if (in_child)
        (void)pthread_mutex_init(&mutex, NULL);
}
