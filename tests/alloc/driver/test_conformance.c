/* One suite for both drivers, which keeps the simulator honest and driver.h's promises true.
 * Its cases are sim, cuda and cuda_process. Each test needs a process of its own. */
#include "base/error.h"
#include "base/units.h"
#include "driver/cuda/api.h"
#include "support/concurrency.h"
#include "support/harness.h"
#include "support/parts.h"
#include "support/program.h"
#include "support/status.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MILLISECOND UINT64_C(1000000)
#define PATIENCE (20000 * MILLISECOND)
#define CALL(entry, ...) driver->entry(driver->ctx, __VA_ARGS__)
#define DRIVER_REFUSES(call) ck_assert_int_eq(call, KINTSU_ERR_DRIVER)

static const struct program *program;
static const struct driver *driver;
static struct driver_device info;
static uint64_t page;
static uint64_t base;        /* Eight pages are reserved, and the first is mapped. */
static uint64_t base_handle; /* Of that page. */
static kintsu_stream stream; /* Non-blocking. */
static struct driver_event *event;
static bool breaks_capture; /* The simulator counts that as a violation. */

static uint64_t new_handle(uint64_t bytes) {
    uint64_t handle = 0;
    OK(CALL(create, 0, bytes, PAGE_ON_DEVICE, &handle));
    return handle;
}

static void map_open(uint64_t addr, uint64_t bytes, uint64_t handle) {
    OK(CALL(map, 0, addr, bytes, handle));
    OK(CALL(set_access, 0, addr, bytes, 1));
}

static struct driver_event *new_event(void) {
    struct driver_event *made = NULL;
    OK(CALL(event_create, 0, &made));
    return made;
}

static void setup(void) {
    driver = program->start();
    OK(CALL(open_device, 0, &info));
    page = info.granularity;
    OK(CALL(reserve, 0, 8 * page, page, &base));
    base_handle = new_handle(page);
    map_open(base, page, base_handle);
    program->write(base, 0);
    stream = program->stream_create(false);
    event = new_event();
    breaks_capture = false;
}

static void setup_sim(void) {
    program = &program_on_sim;
    setup();
}

static void setup_cuda(void) {
    program = &program_on_cuda;
    setup();
}

static void teardown(void) {
    CALL(event_destroy, event);
    const char *fault = program->finish();
    ck_assert_msg(!fault || (breaks_capture && strstr(fault, "breaks")), "%s", fault);
}

static void hold(kintsu_stream on) {
    program->increment(on, base, base, PACE_GATED);
}

static bool passes(struct driver_event *which, uint64_t timeout_ns) {
    bool done = false;
    OK(CALL(event_wait, which, timeout_ns, &done));
    return done;
}

/* Also shows that nothing since hold() has waited for the device. */
static void expect_event_behind_the_gate(void) {
    ck_assert(!passes(event, 20 * MILLISECOND));
    program->open_gate();
    ck_assert(passes(event, PATIENCE));
}

static bool is_idle(kintsu_stream which) {
    bool idle = false;
    OK(CALL(stream_is_idle, 0, which, &idle));
    return idle;
}

static uint64_t id_of(kintsu_stream which) {
    uint64_t id = 0;
    OK(CALL(stream_id, 0, which, &id));
    ck_assert_uint_ne(id, 0);
    return id;
}

static uint64_t capture_of(kintsu_stream which) {
    uint64_t capture = 0;
    OK(CALL(stream_capture, 0, which, &capture));
    return capture;
}

static int current_device(void) {
    int device = -2;
    OK(CALL(current_device, &device));
    return device;
}

static uint64_t free_bytes(void) {
    uint64_t bytes = 0;
    OK(CALL(free_bytes, 0, &bytes));
    return bytes;
}

/* Every entry that promises neither to wait for the device nor to disturb a capture. */
static void use_quiet_entries(void) {
    struct driver_device again;
    uint64_t addr = 0;
    bool reachable = false;
    OK(CALL(open_device, 0, &again));
    OK(CALL(can_access_peer, 0, 0, &reachable));
    ck_assert(reachable);
    ck_assert_uint_gt(free_bytes(), 0);
    OK(CALL(reserve, 0, page, page, &addr));
    uint64_t handle = new_handle(page);
    map_open(addr, page, handle);
    OK(CALL(unmap, 0, addr, page));
    OK(CALL(release, 0, handle));
    OK(CALL(unreserve, 0, addr, page));
    ck_assert_uint_ne(id_of(STREAM_LEGACY), id_of(STREAM_PER_THREAD));
    struct driver_event *fresh = new_event();
    ck_assert(passes(fresh, 0));
    CALL(event_destroy, fresh);
}

/* ---- Devices and contexts ---- */

START_TEST(opening_again_describes_the_same_device) {
    struct driver_device again;
    OK(CALL(open_device, 0, &again));
    ck_assert(page && (page & (page - 1)) == 0);
    ck_assert_uint_eq(again.granularity, page);
    ck_assert_uint_eq(again.total_bytes, info.total_bytes);
    ck_assert_uint_lt(free_bytes(), info.total_bytes);
    ck_assert_int_eq(CALL(open_device, driver->device_count, &again), KINTSU_ERR_ARGUMENT);
}

START_TEST(entries_work_without_a_context_and_leave_none) {
    uint64_t ids[] = {id_of(stream), id_of(STREAM_LEGACY), id_of(STREAM_PER_THREAD)};
    kintsu_stream streams[] = {stream, STREAM_LEGACY, STREAM_PER_THREAD};
    int device = -1;
    ck_assert_int_eq(current_device(), 0);
    program->set_context(CONTEXT_NONE);
    OK(CALL(stream_device, stream, &device));
    ck_assert_int_eq(device, 0);
    for (size_t i = 0; i < 3; i++) {
        ck_assert_uint_eq(id_of(streams[i]), ids[i]);
        ck_assert_uint_eq(capture_of(streams[i]), 0);
        OK(CALL(event_record, event, streams[i]));
        ck_assert(passes(event, PATIENCE));
        ck_assert(is_idle(streams[i]));
    }
    use_quiet_entries();
    OK(CALL(synchronize, 0));
    ck_assert_int_eq(current_device(), -1);
    for (device = 1; device < driver->device_count; device++)
        ck_assert(!program->has_context(device));
}

START_TEST(a_private_context_is_unsupported_and_left_in_place) {
    uint64_t legacy_id = id_of(STREAM_LEGACY);
    int device = 0;
    program->increment(stream, base, base, PACE_SLOW);
    program->set_context(CONTEXT_PRIVATE);
    kintsu_stream foreign = program->stream_create(false);
    ck_assert_int_eq(CALL(stream_device, foreign, &device), KINTSU_ERR_UNSUPPORTED);
    OK(CALL(stream_device, stream, &device));
    ck_assert_uint_eq(id_of(STREAM_LEGACY), legacy_id);
    OK(CALL(synchronize, 0));
    ck_assert(is_idle(stream));
    OK(CALL(event_record, event, STREAM_LEGACY));
    use_quiet_entries();
    ck_assert_int_eq(CALL(current_device, &device), KINTSU_ERR_UNSUPPORTED);
    ck_assert_ptr_nonnull(strstr(kintsu_last_error(), "primary"));
}

START_TEST(memory_and_events_survive_a_reset) {
    struct driver_event *doomed = new_event();
    program->increment(stream, base, base, PACE_QUICK);
    OK(CALL(event_record, event, stream));
    uint64_t old_id = id_of(stream);
    ck_assert_uint_eq(program->read(base), 1);
    program->reset_device();
    ck_assert(passes(event, 0));
    ck_assert_int_eq(current_device(), 0);
    use_quiet_entries();
    ck_assert(passes(event, 0));
    CALL(event_destroy, doomed);

    stream = program->stream_create(false);
    ck_assert_uint_ne(id_of(stream), old_id);
    hold(stream);
    OK(CALL(event_record, event, stream));
    expect_event_behind_the_gate();
    ck_assert_uint_eq(program->read(base), 2);
}

START_TEST(any_entry_may_be_the_first_after_a_reset) {
    uint64_t legacy_id = id_of(STREAM_LEGACY);
    uint64_t own_id = id_of(STREAM_PER_THREAD);
    program->reset_device();
    OK(CALL(synchronize, 0));
    program->reset_device();
    OK(CALL(event_record, event, STREAM_LEGACY));
    ck_assert(passes(event, PATIENCE));
    program->reset_device();
    ck_assert_uint_eq(capture_of(STREAM_LEGACY), 0);
    program->reset_device();
    ck_assert_uint_ne(id_of(STREAM_LEGACY), legacy_id);
    ck_assert_uint_ne(id_of(STREAM_PER_THREAD), own_id);
}

/* ---- Virtual memory ---- */

START_TEST(reservations_are_aligned_and_bounded) {
    uint64_t addr = 0;
    OK(CALL(reserve, 0, 3 * page, GIB, &addr));
    ck_assert_uint_eq(addr % GIB, 0);
    OK(CALL(unreserve, 0, addr, 3 * page));
    ck_assert_int_eq(CALL(reserve, 0, UINT64_C(1) << 58, page, &addr), KINTSU_ERR_HOST_MEMORY);
    DRIVER_REFUSES(CALL(reserve, 0, page + 1, page, &addr));
    DRIVER_REFUSES(CALL(reserve, 0, page, 3 * page, &addr));
}

START_TEST(only_a_whole_and_empty_reservation_can_be_freed) {
    DRIVER_REFUSES(CALL(unreserve, 0, base, 8 * page));
    OK(CALL(unmap, 0, base, page));
    DRIVER_REFUSES(CALL(unreserve, 0, base, page));
    DRIVER_REFUSES(CALL(unreserve, 0, base + page, 7 * page));
    OK(CALL(unreserve, 0, base, 8 * page));
}

START_TEST(a_handle_is_whole_granules_that_fit_the_device) {
    uint64_t handle = 0;
    DRIVER_REFUSES(CALL(create, 0, 0, PAGE_ON_DEVICE, &handle));
    DRIVER_REFUSES(CALL(create, 0, page / 2, PAGE_ON_DEVICE, &handle));
    ck_assert_int_eq(CALL(create, 0, (info.total_bytes / page + 1) * page, PAGE_ON_DEVICE, &handle),
                     KINTSU_ERR_NO_MEMORY);
    OK(CALL(release, 0, new_handle(3 * page)));
}

START_TEST(bad_mappings_are_refused) {
    uint64_t handle = new_handle(2 * page);
    DRIVER_REFUSES(CALL(map, 0, base + page, page, handle));
    DRIVER_REFUSES(CALL(map, 0, base + page, 3 * page, handle));
    DRIVER_REFUSES(CALL(map, 0, base + page + page / 2, 2 * page, handle));
    DRIVER_REFUSES(CALL(map, 0, base, 2 * page, handle));
    DRIVER_REFUSES(CALL(map, 0, 16 * page, 2 * page, handle));
    map_open(base + page, 2 * page, handle);
    DRIVER_REFUSES(CALL(map, 0, base + 2 * page, page, base_handle));
}

START_TEST(part_of_a_mapping_cannot_be_unmapped) {
    map_open(base + page, 2 * page, new_handle(2 * page));
    DRIVER_REFUSES(CALL(unmap, 0, base + page, page));
    DRIVER_REFUSES(CALL(unmap, 0, base + 2 * page, page));
    ck_assert(program->can_access(0, base + 2 * page));
    OK(CALL(unmap, 0, base + page, 2 * page));
    ck_assert(!program->can_access(0, base + 2 * page));
}

START_TEST(malloced_memory_may_be_taken_in_a_capture_and_its_free_waits) {
    uint64_t malloced = 0;
    ck_assert_int_eq(CALL(mem_alloc, 0, 2 * info.total_bytes, &malloced), KINTSU_ERR_NO_MEMORY);
    program->capture_begin(stream);
    OK(CALL(mem_alloc, 0, page + 512, &malloced));
    ck_assert(program->capture_end(stream));
    program->increment(stream, malloced, malloced + page, PACE_SLOW);
    OK(CALL(mem_free, 0, malloced));
    ck_assert(is_idle(stream));
    DRIVER_REFUSES(CALL(mem_free, 0, malloced));
}

START_TEST(malloced_memory_does_not_survive_a_reset) {
    uint64_t malloced = 0;
    uint64_t before = 0;
    uint64_t after = 0;
    OK(CALL(mem_alloc, 0, page, &malloced));
    OK(driver_context_id(driver, 0, &before));
    program->reset_device();
    OK(driver_context_id(driver, 0, &after));
    ck_assert_uint_ne(before, after);
    DRIVER_REFUSES(CALL(mem_free, 0, malloced));
}

START_TEST(one_grant_opens_a_run_of_mappings) {
    OK(CALL(map, 0, base + page, 2 * page, new_handle(2 * page)));
    OK(CALL(map, 0, base + 3 * page, page, base_handle));
    ck_assert(!program->can_access(0, base + 3 * page));
    DRIVER_REFUSES(CALL(set_access, 0, base + page, 4 * page, 1));
    DRIVER_REFUSES(CALL(set_access, 0, base + page, page, 1));
    OK(CALL(set_access, 0, base + page, 3 * page, 1));
    program->increment(stream, base + 3 * page, base + 2 * page, PACE_QUICK);
    ck_assert_uint_eq(program->read(base + 2 * page), 1);

    OK(CALL(unmap, 0, base + 3 * page, page));
    OK(CALL(map, 0, base + 3 * page, page, base_handle));
    ck_assert(!program->can_access(0, base + 3 * page));
}

START_TEST(a_grant_to_a_peer_keeps_earlier_grants) {
    bool reachable = false;
    if (driver->device_count > 1) OK(CALL(can_access_peer, 0, 1, &reachable));
    if (!reachable) SKIP_TEST("needs two GPUs that are peers");
    OK(CALL(set_access, 0, base, page, 2));
    ck_assert(program->can_access(0, base) && program->can_access(1, base));
}

START_TEST(aliases_share_their_bytes_and_cost_none) {
    const uint32_t count = 1024;
    uint64_t aliases = 0;
    uint64_t before = free_bytes();
    OK(CALL(reserve, 0, count * page, page, &aliases));
    for (uint32_t i = 0; i < count; i++)
        OK(CALL(map, 0, aliases + i * page, page, base_handle));
    OK(CALL(set_access, 0, aliases, count * page, 1));
    ck_assert_uint_gt(free_bytes() + count * page / 2, before);
    for (uint32_t i = 0; i < count; i++)
        program->increment(stream, aliases + i * page, aliases + (i * 7 + 3) % count * page,
                           PACE_QUICK);
    ck_assert_uint_eq(program->read(base), count);
}

START_TEST(rebound_pages_keep_their_aliases_and_take_the_device_only_while_there) {
    const int page_count = 128;
    const enum page_location locations[] = {PAGE_ON_HOST, PAGE_ON_DEVICE, PAGE_NOWHERE,
                                            PAGE_ON_HOST, PAGE_NOWHERE,   PAGE_ON_DEVICE};
    uint64_t home;
    parts_begin(driver);
    const struct view *view = parts_stitch(&home);
    parts_grow(page_count - 4);
    struct extent all = {home, home + (uint64_t)page_count * page};
    uint64_t before = free_bytes();
    for (int i = 0; i < COUNT_OF(locations); i++) {
        OK(pages_rebind(&parts.views, parts.heap, all, locations[i]));
        ck_assert_int_eq(free_bytes() > before + extent_size(all) / 2,
                         locations[i] != PAGE_ON_DEVICE);
        if (locations[i] == PAGE_NOWHERE) continue;
        program->write(home, 10 * (uint32_t)i);
        program->increment(stream, view->addr, view->addr + page, PACE_QUICK);
        ck_assert_uint_eq(program->read(home + 2 * page), 10 * (uint32_t)i + 1);
    }
    parts_end();
}

START_TEST(moved_pages_keep_their_words_in_a_range_that_is_half_on_each_side) {
    uint64_t home;
    parts_begin(driver);
    const struct view *view = parts_stitch(&home);
    for (uint32_t i = 0; i < 4; i++)
        program->write(home + i * page, 70 + i);
    for (int round = 0; round < 4; round++) {
        uint64_t start = home + (uint64_t)(round % 2) * 2 * page;
        struct extent half = {start, start + 2 * page};
        uint64_t moved = 0;
        OK(pages_move(&parts.views, parts.heap, half, round < 2 ? PAGE_ON_HOST : PAGE_ON_DEVICE,
                      UINT64_MAX, &moved));
        ck_assert_uint_eq(moved, 2 * page);
        for (uint32_t i = 0; i < 4; i++)
            ck_assert_uint_eq(program->read(home + i * page), 70 + i);
        ck_assert_uint_eq(program->read(view->addr + page), 72);
    }
    parts_end();
}
END_TEST

START_TEST(a_pinned_buffer_takes_a_copy_across_pages_and_outlasts_a_reset) {
    void *host = NULL;
    map_open(base + page, page, new_handle(page));
    program->write(base + page, 41);
    OK(CALL(pin, 0, 3 * page, PINNED_FOR_KINTSU, &host));
    OK(CALL(copy_pinned, 0, base, host, 2 * page, true));
    OK(CALL(drain, 0));
    program->write(base + page, 0);
    if (_i) program->reset_device();
    OK(CALL(copy_pinned, 0, base + page, (char *)host + page, 4, false));
    OK(CALL(drain, 0));
    OK(CALL(unpin, 0, host, 3 * page));
    ck_assert_uint_eq(program->read(base + page), 41);
    ck_assert_int_eq(CALL(pin, 0, KIB * KIB * GIB, PINNED_FOR_KINTSU, &host), KINTSU_ERR_NO_MEMORY);
}
END_TEST

START_TEST(an_imported_page_is_the_exported_one_and_outlives_it) {
    uint64_t exported = new_handle(page);
    uint64_t imported = 0;
    int fd = -1;
    map_open(base + page, page, exported);
    program->write(base + page, 41);
    OK(CALL(export_page, 0, exported, &fd));
    OK(CALL(import_page, 0, fd, page, &imported));
    ck_assert_int_eq(close(fd), 0);
    map_open(base + 2 * page, page, imported);
    program->increment(stream, base + 2 * page, base + 2 * page, PACE_QUICK);
    ck_assert_uint_eq(program->read(base + page), 42);
    OK(CALL(unmap, 0, base + page, page));
    OK(CALL(release, 0, exported));
    ck_assert_uint_eq(program->read(base + 2 * page), 42);
}

START_TEST(a_closed_descriptor_cannot_be_imported) {
    uint64_t imported = 0;
    int fd = -1;
    OK(CALL(export_page, 0, base_handle, &fd));
    ck_assert_int_eq(close(fd), 0);
    DRIVER_REFUSES(CALL(import_page, 0, fd, page, &imported));
}

START_TEST(a_handle_holds_its_memory_and_data_until_released) {
    uint64_t before = free_bytes();
    uint64_t handle = new_handle(GIB);
    uint64_t during = free_bytes();
    OK(CALL(release, 0, handle));
    ck_assert_uint_lt(during + GIB / 2, before);
    ck_assert_uint_gt(free_bytes(), during + GIB / 2);

    program->write(base, 42);
    OK(CALL(unmap, 0, base, page));
    map_open(base + page, page, base_handle);
    ck_assert_uint_eq(program->read(base + page), 42);
}

START_TEST(memory_calls_neither_wait_for_a_kernel_nor_disturb_it) {
    uint64_t neighbour = new_handle(page);
    map_open(base + page, page, neighbour);
    map_open(base + 2 * page, page, base_handle);
    hold(stream);
    OK(CALL(event_record, event, stream));
    ck_assert(!passes(event, 20 * MILLISECOND));
    OK(CALL(set_access, 0, base, 3 * page, 1));
    OK(CALL(unmap, 0, base + 2 * page, page));
    OK(CALL(unmap, 0, base + page, page));
    OK(CALL(release, 0, neighbour));
    use_quiet_entries();
    expect_event_behind_the_gate();
    ck_assert_uint_eq(program->read(base), 1);
}

/* ---- Streams and events ---- */

START_TEST(a_reused_stream_handle_has_a_new_id) {
    bool reused = false;
    for (int i = 0; i < 100 && !reused; i++) {
        kintsu_stream dead = stream;
        uint64_t dead_id = id_of(dead);
        program->stream_destroy(dead);
        stream = program->stream_create(false);
        ck_assert_uint_ne(id_of(stream), dead_id);
        reused = stream == dead;
    }
    ck_assert(reused);
}

static void read_ids(void *ids) {
    kintsu_stream streams[] = {STREAM_PER_THREAD, STREAM_LEGACY, stream};
    int device = -1;
    for (size_t i = 0; i < 3; i++) {
        ((uint64_t *)ids)[i] = id_of(streams[i]);
        ck_assert_uint_eq(capture_of(streams[i]), 0);
    }
    OK(CALL(stream_device, stream, &device));
    ck_assert_int_eq(device, 0);
}

START_TEST(only_the_per_thread_stream_differs_between_threads) {
    uint64_t ids[3][3];
    read_ids(ids[0]);
    on_another_thread(read_ids, ids[1]);
    on_another_thread(read_ids, ids[2]);
    for (size_t i = 0; i < 9; i++)
        for (size_t j = 0; j < i; j++)
            ck_assert((ids[i / 3][i % 3] == ids[j / 3][j % 3]) == (i % 3 == j % 3 && i % 3 != 0));
}

START_TEST(an_event_covers_only_earlier_work_of_its_stream) {
    struct driver_event *earlier = new_event();
    kintsu_stream other = program->stream_create(false);
    OK(CALL(event_record, earlier, stream));
    hold(stream);
    OK(CALL(event_record, event, stream));
    ck_assert(passes(earlier, PATIENCE));
    OK(CALL(event_record, earlier, other));
    ck_assert(passes(earlier, PATIENCE));
    ck_assert(!passes(event, 0) && !is_idle(stream) && is_idle(other));
    OK(CALL(event_record, earlier, stream));
    CALL(event_destroy, earlier);
    expect_event_behind_the_gate();
}

START_TEST(a_stream_that_waits_for_another_is_not_idle) {
    kintsu_stream waiter = program->stream_create(false);
    hold(stream);
    program->stream_wait(waiter, stream);
    ck_assert(!is_idle(waiter));
    OK(CALL(event_record, event, waiter));
    expect_event_behind_the_gate();
    ck_assert(is_idle(waiter));
}

START_TEST(a_timeout_takes_its_time_on_the_clock) {
    hold(stream);
    OK(CALL(event_record, event, stream));
    uint64_t before = driver->now_ns(driver->ctx);
    ck_assert(!passes(event, 30 * MILLISECOND));
    ck_assert_uint_ge(driver->now_ns(driver->ctx) - before, 30 * MILLISECOND);
}

START_TEST(an_event_outlives_its_stream) {
    hold(stream);
    OK(CALL(event_record, event, stream));
    program->stream_destroy(stream);
    ck_assert(is_idle(program->stream_create(false)));
    expect_event_behind_the_gate();
}

static void *record_often(void *unused) {
    for (int i = 0; i < 200; i++)
        OK(CALL(event_record, event, stream));
    return unused;
}

START_TEST(an_event_may_be_recorded_during_a_wait) {
    hold(stream);
    OK(CALL(event_record, event, stream));
    pthread_t thread = thread_start(record_often, NULL);
    for (int i = 0; i < 200; i++)
        ck_assert(!passes(event, MILLISECOND / 20));
    thread_join(thread);
    expect_event_behind_the_gate();
}

START_TEST(the_legacy_stream_follows_blocking_streams) {
    kintsu_stream blocking = _i == 0 ? STREAM_PER_THREAD : program->stream_create(true);
    hold(blocking);
    if (_i == 2) program->stream_destroy(blocking);
    ck_assert(!is_idle(STREAM_LEGACY));
    OK(CALL(event_record, event, STREAM_LEGACY));
    expect_event_behind_the_gate();
}

START_TEST(only_blocking_streams_follow_the_legacy_stream) {
    kintsu_stream blocking = program->stream_create(true);
    hold(STREAM_LEGACY);
    ck_assert(is_idle(blocking)); /* The trap that driver.h warns of. */
    OK(CALL(event_record, event, stream));
    ck_assert(passes(event, PATIENCE));
    OK(CALL(event_record, event, blocking));
    expect_event_behind_the_gate();
}

static void launch_on_own_stream(void *pace) {
    program->set_context(CONTEXT_PRIMARY);
    program->increment(STREAM_PER_THREAD, base, base, *(enum program_pace *)pace);
}

/* On a live stream, on a destroyed one, or on that of a thread that has exited. */
static void launch_out_of_sight(int way, enum program_pace pace) {
    if (way < 2) program->increment(stream, base, base, pace);
    if (way == 1) program->stream_destroy(stream);
    if (way == 2) on_another_thread(launch_on_own_stream, &pace);
}

START_TEST(a_device_event_covers_every_stream_without_waiting) {
    if (!info.has_device_events) SKIP_TEST("needs a driver for CUDA 12.5");
    launch_out_of_sight(_i, PACE_GATED);
    OK(CALL(event_record_device, event));
    expect_event_behind_the_gate();
}

START_TEST(a_device_event_neither_covers_nor_delays_later_work) {
    if (!info.has_device_events) SKIP_TEST("needs a driver for CUDA 12.5");
    kintsu_stream other = program->stream_create(false);
    struct driver_event *later = new_event();
    OK(CALL(event_record_device, event));
    hold(stream);
    ck_assert(passes(event, PATIENCE));
    OK(CALL(event_record_device, event));
    program->increment(other, base + 4, base + 4, PACE_QUICK);
    OK(CALL(event_record, later, other));
    ck_assert(passes(later, PATIENCE));
    CALL(event_destroy, later);
    expect_event_behind_the_gate();
}

START_TEST(synchronize_waits_for_every_stream) {
    if (!info.has_device_events) SKIP_TEST("needs a driver for CUDA 12.5");
    launch_out_of_sight(_i, PACE_SLOW);
    OK(CALL(event_record_device, event));
    OK(CALL(synchronize, 0));
    ck_assert(passes(event, 0));
}

/* ---- Captures ---- */

struct scene {
    struct driver_event *running, *finished, *on_legacy;
    kintsu_stream bystander;
};

static void act_beside_a_capture(void *argument) {
    const struct scene *scene = argument;
    use_quiet_entries();
    ck_assert(!passes(scene->running, 0) && !passes(scene->running, MILLISECOND));
    ck_assert(passes(scene->finished, 0) && passes(scene->on_legacy, PATIENCE));
    OK(CALL(event_record, event, scene->bystander));
    ck_assert(passes(event, PATIENCE) && is_idle(scene->bystander));
    int device = -1;
    OK(CALL(stream_device, stream, &device));
    ck_assert(id_of(stream) != id_of(scene->bystander) && capture_of(stream) != 0);
    CALL(event_destroy, scene->finished);
}

START_TEST(quiet_entries_leave_a_capture_valid) {
    struct scene scene = {new_event(), new_event(), new_event(), stream};
    stream = program->stream_create(_i / 2);
    OK(CALL(event_record, scene.on_legacy, STREAM_LEGACY));
    OK(CALL(event_record, scene.finished, stream));
    ck_assert(passes(scene.finished, PATIENCE));
    hold(stream);
    OK(CALL(event_record, scene.running, stream));
    program->capture_begin(stream);
    program->increment(stream, base, base, PACE_QUICK);
    if (_i % 2)
        on_another_thread(act_beside_a_capture, &scene);
    else
        act_beside_a_capture(&scene);
    program->open_gate();
    ck_assert(passes(scene.running, PATIENCE));
    ck_assert(program->capture_end(stream));
    CALL(event_destroy, scene.running);
    CALL(event_destroy, scene.on_legacy);
}

START_TEST(joined_streams_share_a_capture_id) {
    kintsu_stream joined = program->stream_create(false);
    program->capture_begin(stream);
    uint64_t first = capture_of(stream);
    ck_assert(first != 0 && capture_of(joined) == 0);
    program->stream_wait(joined, stream);
    ck_assert_uint_eq(capture_of(joined), first);
    program->stream_wait(stream, joined);
    ck_assert_uint_eq(capture_of(joined), first);
    ck_assert(program->capture_end(stream));
    ck_assert(capture_of(stream) == 0 && capture_of(joined) == 0);
    program->capture_begin(stream);
    ck_assert(capture_of(stream) != 0 && capture_of(stream) != first);
    ck_assert(program->capture_end(stream));
}

START_TEST(captured_streams_have_stand_in_ids) {
    kintsu_stream streams[] = {stream, program->stream_create(true), STREAM_PER_THREAD};
    uint64_t legacy_id = id_of(STREAM_LEGACY);
    uint64_t ids[3];
    for (size_t i = 0; i < 3; i++)
        ids[i] = id_of(streams[i]);
    program->capture_begin(stream);
    for (size_t i = 0; i < 3; i++) {
        ck_assert(!(ids[i] & STREAM_ID_IN_CAPTURE));
        if (i) program->stream_wait(streams[i], stream);
        uint64_t stand_in = id_of(streams[i]);
        ck_assert((stand_in & STREAM_ID_IN_CAPTURE) && id_of(streams[i]) == stand_in);
        for (size_t j = 0; j < i; j++)
            ck_assert_uint_ne(id_of(streams[j]), stand_in);
        if (i) program->stream_wait(stream, streams[i]);
    }
    ck_assert_uint_eq(id_of(STREAM_LEGACY), legacy_id);
    uint64_t first = id_of(stream);
    ck_assert(program->capture_end(stream));
    for (size_t i = 0; i < 3; i++)
        ck_assert_uint_eq(id_of(streams[i]), ids[i]);
    program->capture_begin(stream);
    ck_assert_uint_ne(id_of(stream), first);
    ck_assert(program->capture_end(stream));
}

START_TEST(only_a_blocking_capture_makes_the_legacy_stream_unusable) {
    kintsu_stream origins[] = {stream, program->stream_create(true), STREAM_PER_THREAD};
    for (size_t i = 0; i < 3; i++) {
        program->capture_begin(origins[i]);
        ck_assert_uint_eq(capture_of(STREAM_LEGACY), i ? CAPTURE_UNNAMED : 0);
        if (i == 0) {
            OK(CALL(event_record, event, STREAM_LEGACY));
            ck_assert(passes(event, PATIENCE) && is_idle(STREAM_LEGACY));
        }
        ck_assert(program->capture_end(origins[i]));
        ck_assert_uint_eq(capture_of(STREAM_LEGACY), 0);
    }
}

START_TEST(a_broken_capture_still_shows) {
    breaks_capture = true;
    stream = program->stream_create(true);
    for (int way = 0; way < (info.has_device_events ? 5 : 4); way++) {
        bool idle = false;
        program->capture_begin(stream);
        int device = -1;
        if (way == 0) DRIVER_REFUSES(CALL(stream_is_idle, 0, stream, &idle));
        if (way == 1) DRIVER_REFUSES(CALL(stream_is_idle, 0, STREAM_LEGACY, &idle));
        if (way == 2) DRIVER_REFUSES(CALL(event_record, event, STREAM_LEGACY));
        if (way == 3) DRIVER_REFUSES(CALL(synchronize, 0));
        if (way == 4) DRIVER_REFUSES(CALL(event_record_device, event));
        ck_assert_uint_eq(capture_of(stream), CAPTURE_UNNAMED);
        ck_assert(id_of(stream) & STREAM_ID_IN_CAPTURE);
        OK(CALL(stream_device, stream, &device));
        ck_assert_int_eq(device, 0);
        ck_assert_uint_ne(capture_of(STREAM_LEGACY), 0);
        ck_assert(!program->capture_end(stream));
    }
}

/* ---- What only the real driver has ---- */

static struct cuda_page_properties properties_of(uint64_t handle) {
    struct cuda_page_properties properties = {0};
    ck_assert_uint_eq(CU(cuMemGetAllocationPropertiesFromHandle,
                         (struct cuda_page_properties *, cuda_u64), &properties, handle),
                      CUDA_OK);
    return properties;
}

START_TEST(pages_have_the_features_of_the_device) {
    int has_fd = 0;
    int has_rdma = 0;
    int fd = -1;
    ck_assert_uint_eq(libcuda.DeviceGetAttribute(&has_fd, CUDA_HAS_FD_EXPORT, 0), CUDA_OK);
    ck_assert_uint_eq(libcuda.DeviceGetAttribute(&has_rdma, CUDA_HAS_RDMA, 0), CUDA_OK);
    ck_assert_int_eq(properties_of(base_handle).rdma_capable, has_rdma);
    cuda_result exported = libcuda.MemExportToShareableHandle(&fd, base_handle, CUDA_EXPORT_FD, 0);
    ck_assert_int_eq(exported == CUDA_OK, has_fd);
    if (has_fd) ck_assert_int_eq(close(fd), 0);
}

START_TEST(mapped_memory_has_pointer_attributes_but_no_legacy_ipc) {
    const unsigned memory_type = 2;
    const unsigned device_memory = 2;
    unsigned type = 0;
    char ipc_handle[64];
    ck_assert_uint_eq(
        CU(cuPointerGetAttribute, (void *, unsigned, cuda_u64), &type, memory_type, base + 512),
        CUDA_OK);
    ck_assert_uint_eq(type, device_memory);
    ck_assert_uint_ne(CU(cuIpcGetMemHandle, (void *, cuda_u64), ipc_handle, base), CUDA_OK);
}

static struct cuda_api genuine;
static int refusals;

static cuda_result create_only_plain(cuda_u64 *handle, size_t bytes,
                                     const struct cuda_page_properties *properties,
                                     cuda_u64 flags) {
    if (!properties->export_types && !properties->rdma_capable)
        return genuine.MemCreate(handle, bytes, properties, flags);
    refusals++;
    return CUDA_NOT_SUPPORTED;
}

START_TEST(refused_features_are_dropped_once) {
    genuine = libcuda;
    libcuda.MemCreate = create_only_plain;
    ck_assert_uint_eq(properties_of(new_handle(page)).export_types, 0);
    refusals = 0;
    OK(CALL(release, 0, new_handle(page)));
    ck_assert_int_eq(refusals, 0);
    libcuda = genuine;
}

START_TEST(errors_name_the_call_and_its_result) {
    DRIVER_REFUSES(CALL(map, 0, base + 1, page, base_handle));
    ck_assert_ptr_nonnull(strstr(kintsu_last_error(), "cuMemMap failed: CUDA_ERROR_INVALID_VALUE"));
}

START_TEST(a_context_that_was_reset_before_any_call_is_recognised) {
    driver = program_on_cuda.start();
    program_on_cuda.reset_device();
    ck_assert_int_eq(current_device(), 0);
}

static void call_after_shutdown(void) {
    uint64_t id = 0;
    bool done = false;
    int device = 0;
    kintsu_status statuses[] = {CALL(current_device, &device),
                                CALL(stream_device, stream, &device),
                                CALL(stream_id, 0, stream, &id),
                                CALL(stream_capture, 0, stream, &id),
                                CALL(event_record, event, stream),
                                CALL(event_wait, event, PATIENCE, &done),
                                CALL(synchronize, 0),
                                CALL(unmap, 0, base, page)};
    CALL(event_destroy, event);
    for (int i = 0; i < COUNT_OF(statuses); i++)
        if (statuses[i] != KINTSU_ERR_DRIVER) return;
    if (strstr(kintsu_last_error(), "CUDA_ERROR_DEINITIALIZED")) _exit(EXIT_SUCCESS);
}

/* A handler that is older than the driver's own runs after it. Ours alone makes the exit good. */
START_TEST(calls_after_the_driver_has_shut_down_fail_cleanly) {
    ck_assert_int_eq(atexit(call_after_shutdown), 0);
    setup_cuda();
    exit(EXIT_FAILURE);
}

static void add_shared_tests(TCase *tests) {
    tcase_add_test(tests, opening_again_describes_the_same_device);
    tcase_add_test(tests, entries_work_without_a_context_and_leave_none);
    tcase_add_test(tests, a_private_context_is_unsupported_and_left_in_place);
    tcase_add_test(tests, memory_and_events_survive_a_reset);
    tcase_add_test(tests, any_entry_may_be_the_first_after_a_reset);
    tcase_add_test(tests, reservations_are_aligned_and_bounded);
    tcase_add_test(tests, only_a_whole_and_empty_reservation_can_be_freed);
    tcase_add_test(tests, a_handle_is_whole_granules_that_fit_the_device);
    tcase_add_test(tests, bad_mappings_are_refused);
    tcase_add_test(tests, part_of_a_mapping_cannot_be_unmapped);
    tcase_add_test(tests, malloced_memory_may_be_taken_in_a_capture_and_its_free_waits);
    tcase_add_test(tests, malloced_memory_does_not_survive_a_reset);
    tcase_add_test(tests, one_grant_opens_a_run_of_mappings);
    tcase_add_test(tests, a_grant_to_a_peer_keeps_earlier_grants);
    tcase_add_test(tests, aliases_share_their_bytes_and_cost_none);
    tcase_add_test(tests, rebound_pages_keep_their_aliases_and_take_the_device_only_while_there);
    tcase_add_test(tests, moved_pages_keep_their_words_in_a_range_that_is_half_on_each_side);
    tcase_add_loop_test(tests, a_pinned_buffer_takes_a_copy_across_pages_and_outlasts_a_reset, 0,
                        2);
    tcase_add_test(tests, an_imported_page_is_the_exported_one_and_outlives_it);
    tcase_add_test(tests, a_closed_descriptor_cannot_be_imported);
    tcase_add_test(tests, a_handle_holds_its_memory_and_data_until_released);
    tcase_add_test(tests, memory_calls_neither_wait_for_a_kernel_nor_disturb_it);
    tcase_add_test(tests, a_reused_stream_handle_has_a_new_id);
    tcase_add_test(tests, only_the_per_thread_stream_differs_between_threads);
    tcase_add_test(tests, an_event_covers_only_earlier_work_of_its_stream);
    tcase_add_test(tests, a_stream_that_waits_for_another_is_not_idle);
    tcase_add_test(tests, a_timeout_takes_its_time_on_the_clock);
    tcase_add_test(tests, an_event_outlives_its_stream);
    tcase_add_test(tests, an_event_may_be_recorded_during_a_wait);
    tcase_add_loop_test(tests, the_legacy_stream_follows_blocking_streams, 0, 3);
    tcase_add_test(tests, only_blocking_streams_follow_the_legacy_stream);
    tcase_add_loop_test(tests, a_device_event_covers_every_stream_without_waiting, 0, 3);
    tcase_add_test(tests, a_device_event_neither_covers_nor_delays_later_work);
    tcase_add_loop_test(tests, synchronize_waits_for_every_stream, 0, 3);
    tcase_add_loop_test(tests, quiet_entries_leave_a_capture_valid, 0, 4);
    tcase_add_test(tests, joined_streams_share_a_capture_id);
    tcase_add_test(tests, only_a_blocking_capture_makes_the_legacy_stream_unusable);
    tcase_add_test(tests, a_broken_capture_still_shows);
    tcase_add_test(tests, captured_streams_have_stand_in_ids);
}

static TCase *add_half(Suite *suite, const char *name, void (*set_up)(void)) {
    TCase *tests = tcase_create(name);
    tcase_add_checked_fixture(tests, set_up, teardown);
    add_shared_tests(tests);
    suite_add_tcase(suite, tests);
    return tests;
}

Suite *test_suite(void) {
    Suite *suite = suite_create("conformance");
    add_half(suite, "sim", setup_sim);
    if (!program_find_gpu("conformance of the real driver")) return suite;
    TCase *tests = add_half(suite, "cuda", setup_cuda);
    tcase_add_test(tests, pages_have_the_features_of_the_device);
    tcase_add_test(tests, mapped_memory_has_pointer_attributes_but_no_legacy_ipc);
    tcase_add_test(tests, refused_features_are_dropped_once);
    tcase_add_test(tests, errors_name_the_call_and_its_result);
    tests = tcase_create("cuda_process");
    tcase_add_test(tests, a_context_that_was_reset_before_any_call_is_recognised);
    tcase_add_test(tests, calls_after_the_driver_has_shut_down_fail_cleanly);
    suite_add_tcase(suite, tests);
    return suite;
}
