#include "recorder.h"

#include "base/host_room.h"
#include "base/site.h"
#include "base/timing.h"
#include "claim.h"
#include "device/backup.h"
#include "device/pool.h"
#include "device/sheet.h"
#include "process/core.h"
#include "process/pinned.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
    /* The driver is asked after each step too, but for at most one part of the time in this many.
     */
    USAGE_PARTS = 200,
    HOST_PERIOD_NS = 5000000 /* At least, between two looks at the host's memory. */
};

_Static_assert(RECORD_BLOCK_UNIT == BLOCK_UNIT, "the reader rounds as the heap does");
_Static_assert((int)RECORD_HEAP_SMALL == HEAP_SMALL && (int)RECORD_HEAP_LARGE == HEAP_LARGE,
               "a main heap goes by its index");

_Atomic(const struct record_guest *) recorder_guest;
_Atomic uint64_t recorder_count;
static atomic_bool file_is_long;
static atomic_int native_depth;
static _Atomic uint64_t step_count;
static _Atomic uint64_t known_module_changes;

/* Taken last of all locks. It guards what follows. */
static struct lock lock;
static int cancel_state; /* The holder's own. */
static struct record_writer writer;
static struct modules modules;
static char path[PATH_MAX];
static bool may_map;
static uint64_t size_limit; /* For the events of one file, or zero. */
static uint64_t full_size;
static char holders[RECORD_MAX_PAYLOAD + 1]; /* The latest, for the next file. */
static uint64_t holders_graph_bytes;

/* When the driver was last asked. Each is under its device's lock. */
static struct usage_clock {
    uint64_t asked_ns, cost_ns, limit, step_count;
} usage_clocks[MAX_DEVICES];

/* Calls on files are points of cancellation, where a thread would die with its locks held. */
void recorder_lock(void) {
    lock_acquire(&lock);
    (void)pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
}

static void unlock_writer(void) {
    int state = cancel_state;
    lock_release(&lock);
    (void)pthread_setcancelstate(state, &state);
}

static void finish(enum record_ending ending) {
    event_listeners[LISTENER_RECORDER] = NULL;
    record_writer_close(&writer, ending);
    modules_destroy(&modules);
}

static void begin_writing(uint64_t now) {
    recorder_lock();
    record_time(&writer, now);
}

/* The program goes on without its recording, and may never make a call that could tell it so. */
static void give_up(void) {
    ERRNO_KEPT;
    finish(RECORD_BROKEN);
    errno = writer.error;
    (void)dprintf(2, "kintsu: the recording %s ends here: %m\n", path);
}

void recorder_end_writing(void) {
    if (UNLIKELY(writer.error) && recorder_is_on()) give_up();
    if (UNLIKELY(writer.file.size > full_size)) file_is_long = true;
    unlock_writer();
}

struct record_writer *recorder_begin_foreign(void) {
    begin_writing(timing_steady_ns());
    return &writer;
}

uint64_t recorder_native_stack(const void *const *frames, int depth) {
    return record_native_stack(&writer, &modules, frames, depth);
}

/* ---- Records. The writer's lock is held, and the device's. ---- */

static uint64_t heap_number(const struct heap *heap) {
    if (heap_is_on_host(heap)) return RECORD_HEAP_LARGE;
    return heap->pool ? RECORD_FIRST_POOL + heap->pool->id / MAX_DEVICES - 1
                      : (uint64_t)heap->index;
}

/* The per-thread stream's handle means another stream on each thread. */
uint64_t recorder_stream_number(kintsu_stream handle, const struct stream_clock *clock) {
    if (!handle) return 0;
    uint64_t key = mix_in(1, (uintptr_t)handle);
    if (handle == STREAM_PER_THREAD && clock) key = mix_in(key, clock->key);
    return record_stream_of(&writer, (uintptr_t)handle, key);
}

static uint64_t stack_number(const struct requester *requester) {
    const kintsu_site_source *source = site_source();
    if (requester->native.depth)
        return record_native_stack(&writer, &modules, requester->native.frames,
                                   requester->native.depth);
    if (source && requester->source_stack)
        return record_source_stack(&writer, source, requester->source_stack);
    if (requester->source_stack || site_describe(requester->site)) return 0;
    return record_native_stack(&writer, &modules, &requester->site, 1);
}

/* A held block's span has lost its exact size, and its clock may be gone. */
static void write_block(const struct device *dev, const struct span *block,
                        const struct requester *requester, bool held) {
    const struct origin *origin = block_origin(block);
    const struct stream_clock *clock = held ? NULL : block->block.clock;
    kintsu_stream handle = clock ? clock->handle : NULL;
    if (origin) handle = origin->stream ? origin->stream : STREAM_LEGACY;
    uint64_t stack = stack_number(requester);
    uint64_t stream = recorder_stream_number(handle, clock);
    const struct view *view = block_view(block);
    for (uint32_t i = 0; view && i < view->lent_count; i++) {
        const struct span *lent = view->ranges[i].lent;
        RECORD_WRITE(&writer, RECORD_LEND, record_address(&writer, lent->addr), lent->size,
                     (uint64_t)dev->index);
    }
    const struct heap *heap = block_heap(&dev->heaps, block);
    RECORD_WRITE(&writer, RECORD_ALLOCATE, record_address(&writer, block->addr),
                 origin ? origin->requested : block_requested(block), stack, stream,
                 heap_number(heap), (uint64_t)dev->index,
                 block_is_mostly_on_host(&dev->heaps, block));
}

/* One record for each run of equal pages. */
static void write_pages(const struct device *dev, const struct heap *heap, const struct page *page,
                        const struct page *end) {
    while (page < end) {
        const struct page *first = page++;
        while (page < end && page->size == first->size && page->addr == page[-1].addr + page->size)
            page++;
        RECORD_WRITE(&writer, RECORD_MAP, record_address(&writer, first->addr), first->size,
                     (uint64_t)(page - first), heap_number(heap), (uint64_t)dev->index);
    }
}

static void write_old_block(const struct device *dev, const struct span *block, bool held) {
    if (block_is_twin(block)) return;
    const struct origin *origin = block_origin(block);
    struct requester requester;
    requester.site = block->block.site;
    requester.source_stack = origin ? origin->stack : NULL;
    requester.native.depth = 0;
    write_block(dev, block, &requester, held);
    if (held)
        RECORD_WRITE(&writer, RECORD_FREE, record_address(&writer, block->addr), true, 0,
                     (uint64_t)dev->index);
}

static void write_present(const struct device *dev) {
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (heap->pages.count && !heap->is_asleep)
            write_pages(dev, heap, heap->pages.items, heap->pages.items + heap->pages.count);
        if (heap->pool && heap->pool->released)
            RECORD_WRITE(&writer, RECORD_RELEASE_POOL, heap_number(heap), (uint64_t)dev->index);
    }
    EACH_AWAKE_BLOCK(block, dev)
    write_old_block(dev, block, false);
    LIST_EACH(block_extra, extra, &dev->holds.list, hold) {
        write_old_block(dev, extra->block, true);
    }
}

/* ---- The driver's figures, and snapshots. The device's lock is held. ---- */

void recorder_usage(const struct device *dev, uint64_t process_bytes) {
    uint64_t before = timing_steady_ns();
    uint64_t free_bytes;
    error_mute();
    kintsu_status status = dev->driver->free_bytes(dev->driver->ctx, dev->index, &free_bytes);
    error_unmute();
    uint64_t after = timing_steady_ns();
    usage_clocks[dev->index] =
        (struct usage_clock){after, after - before, dev->memory.limit, step_count};
    if (status != KINTSU_OK) return;
    uint64_t pinned = spill_pinned(&dev->spill);
    kintsu_host_stats host = pinned_stats();
    begin_writing(after);
    if (host.pins) record_pinned(&writer, &host);
    RECORD_WRITE(&writer, RECORD_USAGE, dev->memory.info.total_bytes, free_bytes,
                 dev->memory.reserved + pinned,
                 dev->memory.limit == UINT64_MAX ? 0 : dev->memory.limit, (uint64_t)dev->index,
                 pinned, process_bytes, dev->blocks.asleep_requested, backups_bytes(dev));
    recorder_end_writing();
}

static bool usage_is_due(const struct device *dev, uint64_t now) {
    const struct usage_clock *clock = &usage_clocks[dev->index];
    uint64_t since = now - clock->asked_ns;
    return clock->limit != dev->memory.limit ||
           (since >= USAGE_PARTS * clock->cost_ns &&
            (since >= USAGE_PERIOD_NS || clock->step_count != step_count));
}

static void note_sheet(const struct device *dev, enum record_occasion occasion) {
    kintsu_sheet sheet = sheet_count(dev).sheet;
    begin_writing(timing_steady_ns());
    record_sheet(&writer, occasion, (uint64_t)dev->index, &sheet, spill_pinned(&dev->spill));
    recorder_end_writing();
}

static void snapshot_all(enum record_occasion occasion) {
    EACH_OPEN_DEVICE(dev) {
        if (!recorder_is_on()) break;
        DEVICE_LOCKED(dev);
        recorder_usage(dev, 0);
        note_sheet(dev, occasion);
    }
    const struct record_guest *guest = recorder_guest;
    if (guest) guest->snapshot(occasion);
}

/* ---- Hooks ---- */

void recorder_allocated(struct device *dev, const struct span *block,
                        const struct requester *requester) {
    if (block_is_twin(block)) return;
    uint64_t now = timing_steady_ns();
    begin_writing(now);
    write_block(dev, block, requester, false);
    recorder_end_writing();
    if (UNLIKELY(usage_is_due(dev, now))) recorder_usage(dev, 0);
}

void recorder_arrived(struct device *dev, const struct span *block, bool in_place) {
    begin_writing(timing_steady_ns());
    if (in_place)
        RECORD_WRITE(&writer, RECORD_FREE, record_address(&writer, block->addr), false, 0,
                     (uint64_t)dev->index);
    write_old_block(dev, block, false);
    recorder_end_writing();
    if (in_place) recorder_usage(dev, 0);
}

void recorder_failed(struct device *dev, uint64_t size, kintsu_stream stream,
                     const struct requester *requester) {
    recorder_usage(dev, 0);
    begin_writing(timing_steady_ns());
    uint64_t stack = stack_number(requester);
    uint64_t number = recorder_stream_number(stream, NULL);
    RECORD_WRITE(&writer, RECORD_FAIL, size, stack, number, (uint64_t)dev->index);
    recorder_end_writing();
    note_sheet(dev, RECORD_ON_FAILURE);
}

static void hear(const struct device *dev, const struct event *event) {
    bool is_of_block = event->kind == EVENT_FREED || event->kind == EVENT_SETTLED;
    if (is_of_block && block_is_twin(event->block)) return;
    uint64_t device = (uint64_t)dev->index;
    const struct heap *heap = event->heap;
    const struct stream_clock *clock = event->clock;
    begin_writing(timing_steady_ns());
    switch (event->kind) {
    case EVENT_MAPPED:
        write_pages(dev, heap, pages_find(heap, event->addr),
                    pages_find(heap, event->addr + event->bytes - 1) + 1);
        break;
    case EVENT_UNMAPPED:
        RECORD_WRITE(&writer, RECORD_UNMAP, record_address(&writer, event->addr), event->bytes,
                     device);
        break;
    case EVENT_AWAKE:
        write_old_block(dev, event->block, false);
        RECORD_WRITE(&writer, RECORD_SLEEP, RECORD_WOKE, event->block->addr, device);
        break;
    case EVENT_ASLEEP:
        RECORD_WRITE(&writer, RECORD_SLEEP, RECORD_SLEEPS, event->block->addr, device);
        RECORD_WRITE(&writer, RECORD_FREE, record_address(&writer, event->block->addr), false, 0,
                     device);
        break;
    case EVENT_FREED: {
        if (block_is_asleep(&dev->heaps, event->block)) {
            RECORD_WRITE(&writer, RECORD_SLEEP, RECORD_FREED_ASLEEP, event->block->addr, device);
            break;
        }
        uint64_t stream = clock && clock != event->block->block.clock
                              ? recorder_stream_number(clock->handle, clock)
                              : 0;
        RECORD_WRITE(&writer, RECORD_FREE, record_address(&writer, event->block->addr), event->held,
                     stream, device);
        break;
    }
    case EVENT_SETTLED:
        RECORD_WRITE(&writer, RECORD_SETTLE, record_address(&writer, event->block->addr), device);
        break;
    case EVENT_POOL_RELEASED:
        RECORD_WRITE(&writer, RECORD_RELEASE_POOL, heap_number(heap), device);
    }
    recorder_end_writing();
}

void recorder_step(unsigned depth, uint64_t optimizer) {
    step_count++;
    begin_writing(timing_steady_ns());
    RECORD_WRITE(&writer, RECORD_STEP, depth, optimizer);
    recorder_end_writing();
}

/* ---- Beginning and ending ---- */

static void write_holders(void) {
    uint64_t text = record_text(&writer, holders);
    RECORD_WRITE(&writer, RECORD_HOLDERS, text, holders_graph_bytes);
}

/* Every lock is held. */
static void begin_file(int fd) {
    if (record_writer_open(&writer, fd, may_map, timing_steady_ns())) return;
    EACH_OPEN_DEVICE(dev) {
        dev->streams.recent = NULL;
        write_present(dev);
    }
    const struct record_guest *guest = recorder_guest;
    if (guest) guest->write_present(&writer);
    RECORD_WRITE(&writer, RECORD_BEGIN, 0);
    if (*holders) write_holders();
    memset(usage_clocks, 0, sizeof usage_clocks);
    full_size = size_limit ? writer.file.size + size_limit : UINT64_MAX;
    file_is_long = false;
}

static void continue_in_new_file(void) {
    ERRNO_KEPT;
    core_lock_all();
    recorder_lock();
    if (file_is_long && writer.open) {
        int fd;
        writer.error = record_claim_again(path, &writer.file, &fd);
        record_writer_close(&writer, RECORD_CONTINUED);
        if (!writer.error) begin_file(fd);
    }
    recorder_end_writing();
    core_unlock_all();
}

void recorder_keep_to_limit(void) {
    if (UNLIKELY(file_is_long) && recorder_is_on()) continue_in_new_file();
}

void recorder_mark_step(unsigned depth, uint64_t optimizer) {
    recorder_keep_to_limit();
    recorder_step(depth, optimizer);
    static _Atomic uint64_t looked_ns;
    uint64_t now = timing_steady_ns();
    if (now - looked_ns < HOST_PERIOD_NS) return;
    looked_ns = now;
    uint64_t host_bytes = host_room_own_bytes("");
    begin_writing(now);
    RECORD_WRITE(&writer, RECORD_HOST, host_bytes);
    recorder_end_writing();
}

void recorder_holders(const char *text, uint64_t graph_bytes) {
    begin_writing(timing_steady_ns());
    (void)snprintf(holders, sizeof holders, "%s", text);
    holders_graph_bytes = graph_bytes;
    write_holders();
    recorder_end_writing();
}

/* The writer's lock is held. Leaves the older of the two lists in `fresh`. */
static void adopt_modules(struct modules *fresh) {
    if (fresh->changes < modules.changes) return;
    struct modules older = modules;
    modules = *fresh;
    *fresh = older;
    known_module_changes = modules.changes;
}

static void refresh_modules(void) {
    struct modules fresh;
    bool whole = modules_read(&fresh);
    recorder_lock();
    if (writer.open && whole) adopt_modules(&fresh);
    if (writer.open && !whole) writer.error = ENOMEM;
    recorder_end_writing();
    modules_destroy(&fresh);
}

void recorder_follow_modules(void) {
    if (UNLIKELY(modules_changes() != known_module_changes)) refresh_modules();
}

void recorder_prepare(struct requester *requester) {
    recorder_keep_to_limit();
    /* Unwinding through an interpreter would cost far more than the request, and say little. */
    if (requester->source_stack || site_describe(requester->site)) return;
    native_stack_capture(&requester->native, requester->site, native_depth);
    recorder_follow_modules();
}

/* The writer's lock is held. */
static kintsu_status describe_failure(void) {
    if (!writer.error) return KINTSU_OK;
    errno = writer.error;
    return fail(writer.error == ENOMEM ? KINTSU_ERR_HOST_MEMORY : KINTSU_ERR_FILE,
                "cannot record to %s: %m", path);
}

kintsu_status recorder_begin(const char *wanted, const struct options *options,
                             struct modules *present) {
    char claimed[PATH_MAX];
    int fd;
    TRY(record_claim(wanted, claimed, &fd));
    core_lock_all();
    recorder_lock();
    adopt_modules(present);
    memcpy(path, claimed, strlen(claimed) + 1);
    native_depth = (int)options->value[OPT_RECORD_DEPTH];
    may_map = options->value[OPT_RECORD_MMAP];
    size_limit = options->value[OPT_RECORD_LIMIT];
    *holders = '\0';
    recorder_count++;
    begin_file(fd);
    kintsu_status status = describe_failure();
    if (status != KINTSU_OK) {
        finish(RECORD_BROKEN);
        writer.error = 0;
    }
    if (status == KINTSU_OK) event_listeners[LISTENER_RECORDER] = hear;
    unlock_writer();
    core_unlock_all();
    return status;
}

kintsu_status recorder_snapshot(enum record_occasion occasion) {
    recorder_keep_to_limit();
    snapshot_all(occasion);
    recorder_lock();
    kintsu_status status = describe_failure();
    if (status == KINTSU_OK && !writer.open)
        status = fail(KINTSU_ERR_STALE, "there is no recording to put a snapshot in");
    unlock_writer();
    return status;
}

kintsu_status recorder_end(void) {
    snapshot_all(RECORD_ON_END);
    recorder_lock();
    finish(RECORD_STOPPED);
    kintsu_status status = describe_failure();
    writer.error = 0;
    unlock_writer();
    return status;
}

void recorder_end_at_exit(void) {
    if (!recorder_is_on() || !lock_acquire_soon(&lock)) return;
    lock_release(&lock);
    EACH_OPEN_DEVICE(dev) {
        if (!device_lock_soon(dev)) continue;
        note_sheet(dev, RECORD_ON_END);
        device_unlock(dev);
    }
    recorder_lock();
    finish(RECORD_EXITED);
    unlock_writer();
}

void recorder_copy_path(char out[PATH_MAX]) {
    recorder_lock();
    memcpy(out, path, strlen(path) + 1);
    unlock_writer();
}

void recorder_unlock(bool in_child) {
    if (in_child) {
        event_listeners[LISTENER_RECORDER] = NULL;
        record_writer_disown(&writer);
        modules_destroy(&modules);
        path[0] = '\0';
    }
    unlock_writer();
}
