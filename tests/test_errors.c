/* Mistakes, forks, and programs that were built against another release. */
#include "core.h"
#include "support/fixture.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- Pointers and arguments ---- */

static void expect_bad_pointer(void *ptr, const char *cause) {
    kintsu_stats before = stats();
    REFUSED(kintsu_free(ptr), KINTSU_ERR_POINTER, cause);
    REFUSED(kintsu_free_async(ptr, NULL), KINTSU_ERR_POINTER, cause);
    REFUSED(kintsu_record_stream(ptr, NULL), KINTSU_ERR_POINTER, cause);
    REFUSED(kintsu_generation_keep(ptr), KINTSU_ERR_POINTER, cause);
    kintsu_stats after = stats();
    ck_assert_mem_eq(&before, &after, sizeof before);
}

START_TEST(a_double_free_is_named) {
    expect_bad_pointer(leave_pending(NULL, 8 * MIB), "it has been freed already");
}
END_TEST

START_TEST(a_double_free_is_named_while_the_block_is_held_for_another_stream) {
    char *block = take(8 * MIB);
    OK(kintsu_record_stream(block, new_stream(PLAIN)));
    OK(kintsu_free_async(block, NULL));
    expect_bad_pointer(block, "it has been freed already");
}
END_TEST

START_TEST(an_interior_pointer_is_named_with_its_block) {
    char *block = take(8 * MIB);
    char cause[128];
    (void)snprintf(cause, sizeof cause, "is 4096 bytes into the block of 8.00 MiB at %p",
                   (void *)block);
    expect_bad_pointer(block + 4096, cause);
}
END_TEST

START_TEST(a_foreign_pointer_is_named_before_and_after_first_use) {
    int on_the_host;
    expect_bad_pointer(&on_the_host, "kintsu did not allocate it");
    take(512);
    expect_bad_pointer(&on_the_host, "kintsu did not allocate it");
    expect_bad_pointer((void *)UINTPTR_MAX, "kintsu did not allocate it");
}
END_TEST

static void free_meanwhile(void *block) {
    sim_on_wait(sim, NULL, NULL);
    OK(kintsu_free_async(block, NULL));
}

START_TEST(of_two_frees_that_race_one_fails) {
    char *block = take(512);
    sim_on_wait(sim, free_meanwhile, block);
    REFUSED(kintsu_free(block), KINTSU_ERR_POINTER, "just been freed by another thread");
    ck_assert_uint_eq(stats().frees, 1);
}
END_TEST

static const size_t overflowed[] = {SIZE_MAX, SIZE_MAX - 511, SIZE_MAX / 2 + 1, (size_t)-8 * MIB};

START_TEST(a_size_that_overflowed_is_named_and_gives_null) {
    leave_pending(NULL, 8 * MIB);
    void *blocks[] = {blocks, blocks};
    REFUSED(kintsu_malloc(&blocks[0], overflowed[_i]), KINTSU_ERR_ARGUMENT, "overflowed");
    REFUSED(kintsu_malloc_async(&blocks[1], overflowed[_i], NULL), KINTSU_ERR_ARGUMENT,
            "overflowed");
    ck_assert(!blocks[0] && !blocks[1]);
}
END_TEST

START_TEST(a_size_that_is_only_too_large_is_out_of_memory) {
    void *block = &block;
    leave_pending(NULL, 8 * MIB);
    REFUSED(kintsu_malloc_async(&block, 64 * KIB * GIB, NULL), KINTSU_ERR_NO_MEMORY,
            "asked for 64.00 TiB");
    ck_assert_ptr_null(block);
}
END_TEST

START_TEST(a_bad_field_of_a_request_is_named) {
    REFUSED(TRY_TAKE(.size = 1, .unused = 1), KINTSU_ERR_ARGUMENT, "`unused` field must be zero");
    REFUSED(TRY_TAKE(.size = 1, .alignment = 768), KINTSU_ERR_ARGUMENT, "alignment of 768");
    REFUSED(TRY_TAKE(.size = 1, .alignment = 2 * GIB), KINTSU_ERR_ARGUMENT, "up to 1.00 GiB");
    REFUSED(TRY_TAKE(.size = 1, .flags = 0x81), KINTSU_ERR_ARGUMENT,
            "unknown to this release: 0x80");
}
END_TEST

START_TEST(a_null_argument_is_named) {
    void *block = leave_pending(NULL, 512);
    uint64_t value;
    kintsu_request request = {.struct_size = sizeof request, .size = 1};
    REFUSED(kintsu_malloc(NULL, 1), KINTSU_ERR_ARGUMENT, "no place to store the pointer");
    REFUSED(kintsu_malloc_async(NULL, 1, NULL), KINTSU_ERR_ARGUMENT,
            "no place to store the pointer");
    REFUSED(kintsu_allocate(NULL, &request), KINTSU_ERR_ARGUMENT, "no place to store the pointer");
    REFUSED(kintsu_allocate(&block, NULL), KINTSU_ERR_ARGUMENT, "the kintsu_request is NULL");
    ck_assert_ptr_null(block);
    REFUSED(kintsu_lookup(block, NULL), KINTSU_ERR_ARGUMENT, "the kintsu_range is NULL");
    REFUSED(kintsu_get_stats(0, NULL), KINTSU_ERR_ARGUMENT, "the kintsu_stats is NULL");
    REFUSED(kintsu_walk(0, NULL, NULL), KINTSU_ERR_ARGUMENT, "the visitor is NULL");
    REFUSED(kintsu_generation_begin(NULL), KINTSU_ERR_ARGUMENT, "no place to store the generation");
    REFUSED(kintsu_pool_create(0, NULL), KINTSU_ERR_ARGUMENT, "no place to store the pool");
    REFUSED(kintsu_set_option(NULL, "1"), KINTSU_ERR_ARGUMENT, "needs a name and a value");
    REFUSED(kintsu_set_option("limit", NULL), KINTSU_ERR_ARGUMENT, "needs a name and a value");
    REFUSED(kintsu_get_option(NULL, &value), KINTSU_ERR_ARGUMENT, "needs a name");
    REFUSED(kintsu_get_option("limit", NULL), KINTSU_ERR_ARGUMENT, "a place for its value");
    REFUSED(kintsu_configure(NULL), KINTSU_ERR_ARGUMENT, "is NULL");
}
END_TEST

/* Makes every call that takes an ordinal. */
static void expect_no_device(int device, kintsu_status status, const char *cause) {
    kintsu_stats unread = {.struct_size = sizeof unread};
    kintsu_pool pool = 77;
    size_t released = 77;
    REFUSED(TRY_TAKE(.size = 1, .flags = KINTSU_REQUEST_DEVICE, .device = device), status, cause);
    REFUSED(kintsu_get_stats(device, &unread), status, cause);
    REFUSED(kintsu_reset_peaks(device), status, cause);
    REFUSED(kintsu_walk(device, collect_range, NULL), status, cause);
    REFUSED(kintsu_trim(device, 0, &released), status, cause);
    REFUSED(kintsu_reserve(device, 1), status, cause);
    REFUSED(kintsu_set_limit(device, 1), status, cause);
    REFUSED(kintsu_enable_peer_access(device, 0), status, cause);
    REFUSED(kintsu_enable_peer_access(0, device), status, cause);
    REFUSED(kintsu_pool_create(device, &pool), status, cause);
    ck_assert_uint_eq(pool | released, 0);
}

START_TEST(a_device_that_does_not_exist_is_named_by_every_call) {
    expect_no_device(1, KINTSU_ERR_ARGUMENT, "there is no device 1: this process sees 1");
    expect_no_device(MAX_DEVICES, KINTSU_ERR_ARGUMENT, "there is no device 64");
    expect_no_device(-2, KINTSU_ERR_ARGUMENT, "there is no device -2");
}
END_TEST

/* ---- Failures ---- */

START_TEST(a_missing_driver_or_gpu_is_reported_by_every_call) {
    ck_assert_int_eq(setenv("CUDA_VISIBLE_DEVICES", "", 1), 0);
    OK(core_reset(NULL));
    ck_assert_int_eq(kintsu_stream_attach(new_stream(PLAIN)), KINTSU_ERR_NO_DRIVER);
    bool has_driver = strstr(kintsu_last_error(), "GPU");
    expect_no_device(0, KINTSU_ERR_NO_DRIVER, has_driver ? "GPU" : "NVIDIA driver");
}
END_TEST

START_TEST(a_driver_failure_names_the_call_and_leaves_the_block_live) {
    char *block = take(512);
    sim_fail_at(sim, 1, false);
    REFUSED(kintsu_free(block), KINTSU_ERR_DRIVER, "synchronize failed");
    OK(kintsu_free(block));
}
END_TEST

START_TEST(a_lack_of_host_memory_is_told_from_a_lack_of_device_memory) {
    host_fail_at(1, false);
    REFUSED(TRY_TAKE(.size = 512), KINTSU_ERR_HOST_MEMORY, "host memory");
    take(512);
}
END_TEST

static void fail_differently(void *unused) {
    (void)unused;
    ck_assert_str_eq(kintsu_last_error(), "");
    REFUSED(kintsu_configure(NULL), KINTSU_ERR_ARGUMENT, "is NULL");
}

START_TEST(each_thread_has_its_own_last_error) {
    kintsu_status status = kintsu_generation_free(0);
    on_another_thread(fail_differently, NULL);
    REFUSED(status, KINTSU_ERR_STALE, "generation 0 never existed");
}
END_TEST

/* Counts the calls that failed. */
static int make_mistakes(void *output) {
    void *block;
    if (dup2(*(int *)output, STDOUT_FILENO) < 0 || dup2(*(int *)output, STDERR_FILENO) < 0)
        return 0;
    (void)setenv("KINTSU_CONF", "nonsense", 1);
    int failed = kintsu_malloc(&block, 1) != KINTSU_OK;
    (void)unsetenv("KINTSU_CONF");
    failed += kintsu_malloc(&block, 100 * GIB) != KINTSU_OK;
    failed += kintsu_malloc(&block, SIZE_MAX) != KINTSU_OK;
    failed += kintsu_free(&block) != KINTSU_OK;
    failed += kintsu_generation_free(77) != KINTSU_OK;
    failed += kintsu_pool_release(77) != KINTSU_OK;
    sim_fail_at(sim, 3, true);
    failed += kintsu_malloc(&block, 1) != KINTSU_OK;
    host_fail_at(1, true);
    failed += kintsu_generation_begin(&(kintsu_generation){0}) != KINTSU_OK;
    return fflush(NULL) == 0 ? failed : 0;
}

START_TEST(failures_print_nothing) {
    int output = memfd_create("output", 0);
    ck_assert_int_eq(status_of_child(make_mistakes, &output), 8);
    ck_assert_int_eq(lseek(output, 0, SEEK_END), 0);
    ck_assert_int_eq(close(output), 0);
}
END_TEST

/* ---- Forks ---- */

/* What the parent had made. */
struct inheritance {
    void *block;
    kintsu_stream stream;
    kintsu_generation generation;
    kintsu_pool pool;
};

static struct inheritance make_inheritance(void) {
    struct inheritance made = {.stream = new_stream(ATTACHED)};
    leave_pending(made.stream, 8 * KIB);
    made.block = take_on(made.stream, 512);
    OK(kintsu_generation_begin(&made.generation));
    OK(kintsu_generation_leave(made.generation));
    OK(kintsu_pool_create(0, &made.pool));
    return made;
}

/* Zero, or the position of the first call that was not refused. */
static int make_every_call(void *data) {
    const struct inheritance *old = data;
    void *block;
    uint64_t number;
    size_t count;
    char ticket[KINTSU_TICKET_BYTES] = "";
    const kintsu_status statuses[] = {
        kintsu_malloc(&block, 512),
        kintsu_malloc_async(&block, 512, old->stream),
        kintsu_allocate(&block,
                        &(kintsu_request){.struct_size = sizeof(kintsu_request), .size = 1}),
        kintsu_free(old->block),
        kintsu_free_async(old->block, old->stream),
        kintsu_record_stream(old->block, old->stream),
        kintsu_stream_attach(old->stream),
        kintsu_stream_detach(old->stream),
        kintsu_lookup(old->block, &(kintsu_range){.struct_size = sizeof(kintsu_range)}),
        kintsu_walk(0, collect_range, NULL),
        kintsu_get_stats(0, &(kintsu_stats){.struct_size = sizeof(kintsu_stats)}),
        kintsu_reset_peaks(0),
        kintsu_check(),
        kintsu_trim(0, 0, NULL),
        kintsu_reserve(0, 1),
        kintsu_set_limit(0, 1),
        kintsu_set_oom_callback(NULL, NULL),
        kintsu_enable_peer_access(0, 0),
        kintsu_generation_begin(&number),
        kintsu_generation_enter(old->generation),
        kintsu_generation_leave(old->generation),
        kintsu_generation_free(old->generation),
        kintsu_generation_close(old->generation, NULL, NULL),
        kintsu_generation_keep(old->block),
        kintsu_pool_create(0, &number),
        kintsu_capture_begin(old->pool, old->stream),
        kintsu_capture_end(old->pool),
        kintsu_pool_release(old->pool),
        kintsu_set_option("limit", "1"),
        kintsu_get_option("limit", &number),
        kintsu_configure("limit=1"),
        kintsu_recording_start("never"),
        kintsu_recording_snapshot(),
        kintsu_framework_record_stream(old->block, &(kintsu_device_stream){0}),
        kintsu_framework_observe(NULL, NULL),
        kintsu_framework_list(0, NULL, 0, &count),
        kintsu_framework_labels_begin(&(uint32_t){0}, 1),
        kintsu_framework_read_labels(NULL, 0),
        kintsu_framework_share(old->block, ticket, &count),
        kintsu_framework_open_shared(0, ticket, sizeof ticket, &block),
        core_reset(NULL),
    };
    kintsu_framework_labels_end();
    if (kintsu_framework_free(old->block) != KINTSU_OK) return 254;
    for (int i = 0; i < COUNT_OF(statuses); i++)
        if (statuses[i] != KINTSU_ERR_FORKED) return i + 1;
    bool helpful = strstr(kintsu_last_error(), "start it with exec or spawn");
    return helpful && kintsu_generation_current() == 0 ? 0 : 255;
}

START_TEST(a_forked_child_is_refused_every_call_and_the_parent_goes_on) {
    struct inheritance made = make_inheritance();
    ck_assert_int_eq(status_of_child(make_every_call, &made), 0);
    OK(kintsu_free(made.block));
    OK(kintsu_generation_free(made.generation));
}
END_TEST

static sem_t inside, may_go_on;

static kintsu_status free_bytes_on_cue(void *ctx, int device, uint64_t *bytes) {
    (void)sem_post(&inside);
    (void)sem_wait(&may_go_on);
    return sim_driver(sim)->free_bytes(ctx, device, bytes);
}

static void *read_stats(void *unused) {
    stats();
    return unused;
}

START_TEST(a_child_does_not_hang_on_a_lock_that_another_thread_of_the_parent_held) {
    fixture_driver.free_bytes = free_bytes_on_cue;
    struct inheritance made = make_inheritance();
    ck_assert(sem_init(&inside, 0, 0) == 0 && sem_init(&may_go_on, 0, 0) == 0);
    pthread_t holder = thread_start(read_stats, NULL);
    ck_assert_int_eq(sem_wait(&inside), 0);
    ck_assert_int_eq(status_of_child(make_every_call, &made), 0);
    ck_assert_int_eq(sem_post(&may_go_on), 0);
    thread_join(holder);
}
END_TEST

static int allocate_under_the_limit(void *unused) {
    (void)unused;
    void *block;
    return kintsu_malloc(&block, GIB) != KINTSU_OK ||
           kintsu_malloc(&block, 1) != KINTSU_ERR_NO_MEMORY;
}

START_TEST(a_child_of_a_parent_that_only_set_options_can_allocate) {
    OK(kintsu_configure("limit=1GiB"));
    ck_assert_int_eq(status_of_child(allocate_under_the_limit, NULL), 0);
}
END_TEST

/* ---- Faults that property/test_faults.c has no words for, or no shortage of records ---- */

static void stitch_reuse_and_trim(void) {
    char *blocks[10];
    OK(kintsu_set_option("thrash_percent", "0"));
    make_holes(blocks, COUNT_OF(blocks), 2 * MIB);
    kintsu_stream stream = new_stream(ATTACHED);
    for (int round = 0; round < 2; round++)
        OK(kintsu_free_async(step_take_on(stream, 10 * MIB), stream));
    OK(kintsu_free_async(step_take_on(stream, 12 * MIB), stream));
    STEP(kintsu_trim(0, 0, NULL));
    SHEET(.requested = 10 * MIB);
    STEP(kintsu_reserve(0, 12 * MIB));
    SHEET(.requested = 10 * MIB, .idle = 2 * MIB);
}

static void borrow_from_the_other_heap(void) {
    kintsu_stream stream = new_stream(ATTACHED);
    take(3 * MIB);
    OK(kintsu_set_limit(0, 4 * MIB));
    step_take_on(stream, 1000);
    ck_assert_uint_eq(stats().now.reserved, 4 * MIB);
}

static void free_during_a_capture(void) {
    kintsu_stream captured = new_stream(PLAIN);
    kintsu_stream remote = sim_stream_create(sim, 1, false);
    kintsu_pool pool;
    OK(kintsu_enable_peer_access(0, 1));
    OK(kintsu_pool_create(0, &pool));
    char *pooled[3];
    for (int i = 0; i < COUNT_OF(pooled); i++)
        pooled[i] = TAKE(.size = MIB, .pool = pool);
    char *ordinary = take(MIB);
    use(remote, ordinary);
    OK(kintsu_capture_begin(pool, captured));
    sim_capture_begin(sim, captured);
    STEP(kintsu_free_async(pooled[0], captured));
    STEP(kintsu_free_async(pooled[1], new_stream(PLAIN)));
    STEP(kintsu_free(pooled[2]));
    STEP(kintsu_free(ordinary));
    step_take_on(captured, MIB);
    struct sim_graph *graph = sim_capture_end(sim, captured);
    ck_assert_ptr_nonnull(graph);
    sim_graph_destroy(graph);
    OK(kintsu_capture_end(pool));
    STEP(kintsu_pool_release(pool));
    step_take_on(NULL, MIB);
    ck_assert_uint_eq(stats().live_blocks, 2);
}

static void record_on_many_streams(void) {
    OK(kintsu_set_option("stream_affinity", "on"));
    char *block = step_take_on(new_stream(PLAIN), MIB);
    for (int i = 0; i < 34; i++) {
        kintsu_stream stream = new_stream(PLAIN);
        use(stream, block);
        if (i > 0 && i < 31)
            OK(kintsu_record_stream(block, stream));
        else
            STEP(kintsu_record_stream(block, stream));
    }
    STEP(kintsu_free(block));
    ck_assert_uint_eq(trim_to(0), 2 * MIB);
}

static void use_the_streams_of_an_unopened_device(void) {
    char *block = take(512);
    sim_set_device(sim, 1);
    STEP(kintsu_record_stream(block, STREAM_PER_THREAD));
    STEP(kintsu_free_async(block, sim_stream_create(sim, 2, false)));
    ck_assert_uint_eq(trim_to(0), 2 * MIB);
}

static void collect_a_released_pool(void) {
    kintsu_pool pool;
    OK(kintsu_pool_create(0, &pool));
    OK(kintsu_free(TAKE(.size = 4 * MIB, .pool = pool)));
    OK(kintsu_pool_release(pool));
    sim_finish_all(sim);
    OK(kintsu_free(step_take_on(NULL, 512)));
    STEP(kintsu_trim(0, 0, NULL));
    SHEET(0);
}

static void (*const scenarios[])(void) = {stitch_reuse_and_trim,
                                          borrow_from_the_other_heap,
                                          free_during_a_capture,
                                          record_on_many_streams,
                                          use_the_streams_of_an_unopened_device,
                                          collect_a_released_pool};

START_TEST(a_call_that_meets_a_fault_works_next_time) {
    with_each_fault((struct sim_config){.device_count = 3}, scenarios[_i]);
}
END_TEST

START_TEST(a_reset_that_cannot_wait_for_a_device_unmaps_none_of_it) {
    RESTART(.device_count = 2);
    OK(kintsu_enable_peer_access(0, 1));
    OK(kintsu_reserve(1, 2 * MIB));
    char *busy = take_busy(NULL, 2 * MIB);
    struct sim *left = sim;
    (void)sim_fail_at(left, 1, false);
    sim = sim_create(NULL);
    REFUSED(core_reset(sim_driver(sim)), KINTSU_ERR_DRIVER, "synchronize failed");
    ck_assert(sim_translate(left, busy, &(struct sim_place){0}));
    ck_assert(sim_counts(left).handles == 1 && !sim_violation(left));
    sim_destroy(left);
}
END_TEST

START_TEST(too_many_pools_are_refused_by_name) {
    kintsu_pool pool;
    OK(kintsu_pool_create(0, &pool));
    core_device(0)->first_unused_shelf = MAX_SHELVES;
    REFUSED(kintsu_pool_create(0, &pool), KINTSU_ERR_HOST_MEMORY, "too many pools");
}
END_TEST

/* ---- Other releases ---- */

START_TEST(a_shorter_struct_is_written_no_further_than_its_size) {
    char *block = take(1000);
    kintsu_stats old_stats = {.struct_size = offsetof(kintsu_stats, at_peak),
                              .at_peak.reserved = 77};
    OK(kintsu_get_stats(0, &old_stats));
    ck_assert_uint_eq(old_stats.struct_size, offsetof(kintsu_stats, at_peak));
    ck_assert_uint_eq(old_stats.now.split, 2 * MIB - 1024);
    ck_assert_uint_eq(old_stats.at_peak.reserved, 77);

    kintsu_range old_range = {.struct_size = offsetof(kintsu_range, rounded_size),
                              .rounded_size = 77};
    OK(kintsu_lookup(block, &old_range));
    ck_assert_uint_eq(old_range.size, 1000);
    ck_assert_uint_eq(old_range.rounded_size, 77);
}
END_TEST

START_TEST(a_shorter_request_is_read_no_further_than_its_size) {
    void *block;
    kintsu_request old = {.struct_size = offsetof(kintsu_request, alignment),
                          .size = 1000,
                          .alignment = 3,
                          .pool = 77};
    OK(kintsu_allocate(&block, &old));
    ck_assert_uint_eq(lookup(block).size, 1000);
}
END_TEST

START_TEST(a_longer_struct_works_and_gets_zeros_in_the_fields_of_later_releases) {
    struct {
        kintsu_request known;
        uint64_t later;
    } request = {.known = {.struct_size = sizeof request, .size = 1000}};
    struct {
        kintsu_stats known;
        uint64_t later;
    } found = {.known.struct_size = sizeof found, .later = 77};
    void *block;
    OK(kintsu_allocate(&block, &request.known));
    OK(kintsu_get_stats(0, &found.known));
    ck_assert_uint_eq(found.known.now.requested, 1000);
    ck_assert_uint_eq(found.later, 0);
}
END_TEST

START_TEST(a_struct_size_that_was_never_set_is_named) {
    void *block = take(512);
    REFUSED(kintsu_lookup(block, &(kintsu_range){0}), KINTSU_ERR_ARGUMENT,
            "struct_size is 0: set it to sizeof(kintsu_range)");
    REFUSED(kintsu_get_stats(0, &(kintsu_stats){.struct_size = 0xdeadbeef}), KINTSU_ERR_ARGUMENT,
            "set it to sizeof(kintsu_stats)");
    REFUSED(kintsu_allocate(&block, &(kintsu_request){.size = 1}), KINTSU_ERR_ARGUMENT,
            "set it to sizeof(kintsu_request)");
}
END_TEST

START_TEST(statuses_keep_their_numbers_and_names) {
    static const char *const names[] = {"KINTSU_OK",
                                        "KINTSU_ERR_ARGUMENT",
                                        "KINTSU_ERR_NO_MEMORY",
                                        "KINTSU_ERR_HOST_MEMORY",
                                        "KINTSU_ERR_NO_DRIVER",
                                        "KINTSU_ERR_DRIVER",
                                        "KINTSU_ERR_POINTER",
                                        "KINTSU_ERR_STALE",
                                        "KINTSU_ERR_BUSY",
                                        "KINTSU_ERR_CAPTURE",
                                        "KINTSU_ERR_OPTION",
                                        "KINTSU_ERR_FORKED",
                                        "KINTSU_ERR_UNSUPPORTED",
                                        "KINTSU_ERR_CORRUPT",
                                        "KINTSU_ERR_FILE",
                                        "KINTSU_ERR_DATA",
                                        "KINTSU_ERR_CANCELLED",
                                        "unknown status"};
    for (int i = 0; i < COUNT_OF(names); i++)
        ck_assert_str_eq(kintsu_status_name((kintsu_status)i), names[i]);
    ck_assert_str_eq(kintsu_status_name((kintsu_status)-1), "unknown status");
}
END_TEST

START_TEST(the_librarys_version_is_the_headers) {
    ck_assert_str_eq(kintsu_version(), KINTSU_VERSION);
}
END_TEST

/* Programs that are already built depend on these numbers. A struct may only gain fields at its
 * end. */
#define PINNED(constant, value) _Static_assert((constant) == (value), #constant " has changed")
#define AT(type, field, offset) PINNED(offsetof(kintsu_##type, field), offset)

PINNED(sizeof(kintsu_status), 4);
PINNED(sizeof(kintsu_sheet), 56);
PINNED(KINTSU_CURRENT_DEVICE + 1, 0);
PINNED(KINTSU_REQUEST_ASYNC, 1);
PINNED(KINTSU_REQUEST_DEVICE, 2);
PINNED(KINTSU_REQUEST_MANAGED, 4);
PINNED(KINTSU_RANGE_LIVE, 0);
PINNED(KINTSU_RANGE_POOLED, 1);
PINNED(KINTSU_RANGE_PENDING, 2);
PINNED(KINTSU_RANGE_IDLE, 3);
PINNED(KINTSU_RANGE_SPLIT, 4);
PINNED(KINTSU_RANGE_LENT, 5);

AT(request, struct_size, 0);
AT(request, flags, 4);
AT(request, size, 8);
AT(request, alignment, 16);
AT(request, stream, 24);
AT(request, pool, 32);
AT(request, site, 40);
AT(request, device, 48);

AT(range, struct_size, 0);
AT(range, kind, 4);
AT(range, base, 8);
AT(range, size, 16);
AT(range, rounded_size, 24);
AT(range, generation, 32);
AT(range, pool, 40);
AT(range, stream, 48);
AT(range, site, 56);
AT(range, device, 64);
AT(range, stitched, 68);

AT(sheet, reserved, 0);
AT(sheet, requested, 8);
AT(sheet, rounding, 16);
AT(sheet, pooled, 24);
AT(sheet, pending, 32);
AT(sheet, idle, 40);
AT(sheet, split, 48);

AT(oom, struct_size, 0);
AT(oom, device, 4);
AT(oom, size, 8);
AT(oom, attempt, 16);
AT(oom, sheet, 24);
AT(oom, message, 80);

AT(stats, struct_size, 0);
AT(stats, device, 4);
AT(stats, now, 8);
AT(stats, at_peak, 64);
AT(stats, peak_requested, 120);
AT(stats, peak_allocated, 128);
AT(stats, limit, 136);
AT(stats, device_total, 144);
AT(stats, device_free, 152);
AT(stats, outside, 160);
AT(stats, live_blocks, 168);
AT(stats, peak_live_blocks, 176);
AT(stats, stitched_blocks, 184);
AT(stats, inactive_blocks, 192);
AT(stats, split_blocks, 200);
AT(stats, pending_blocks, 208);
AT(stats, pages, 216);
AT(stats, cached_views, 224);
AT(stats, allocations, 232);
AT(stats, frees, 240);
AT(stats, out_of_memory_errors, 248);
AT(stats, waits, 256);
AT(stats, wait_timeouts, 264);
AT(stats, views_built, 272);
AT(stats, views_reused, 280);
AT(stats, create_calls, 288);
AT(stats, release_calls, 296);
AT(stats, map_calls, 304);
AT(stats, unmap_calls, 312);
AT(stats, set_access_calls, 320);
AT(stats, event_records, 328);

Suite *test_suite(void) {
    Suite *suite = suite_create("errors");
    TCase *tests = fixture_case("errors");
    tcase_add_test(tests, a_double_free_is_named);
    tcase_add_test(tests, a_double_free_is_named_while_the_block_is_held_for_another_stream);
    tcase_add_test(tests, an_interior_pointer_is_named_with_its_block);
    tcase_add_test(tests, a_foreign_pointer_is_named_before_and_after_first_use);
    tcase_add_test(tests, of_two_frees_that_race_one_fails);
    tcase_add_loop_test(tests, a_size_that_overflowed_is_named_and_gives_null, 0,
                        COUNT_OF(overflowed));
    tcase_add_test(tests, a_size_that_is_only_too_large_is_out_of_memory);
    tcase_add_test(tests, a_bad_field_of_a_request_is_named);
    tcase_add_test(tests, a_null_argument_is_named);
    tcase_add_test(tests, a_device_that_does_not_exist_is_named_by_every_call);
    tcase_add_test(tests, a_missing_driver_or_gpu_is_reported_by_every_call);
    tcase_add_test(tests, a_driver_failure_names_the_call_and_leaves_the_block_live);
    tcase_add_test(tests, a_lack_of_host_memory_is_told_from_a_lack_of_device_memory);
    tcase_add_test(tests, each_thread_has_its_own_last_error);
    tcase_add_test(tests, failures_print_nothing);
    tcase_add_test(tests, a_forked_child_is_refused_every_call_and_the_parent_goes_on);
    tcase_add_test(tests, a_child_does_not_hang_on_a_lock_that_another_thread_of_the_parent_held);
    tcase_add_test(tests, a_child_of_a_parent_that_only_set_options_can_allocate);
    tcase_add_test(tests, a_shorter_struct_is_written_no_further_than_its_size);
    tcase_add_test(tests, a_shorter_request_is_read_no_further_than_its_size);
    tcase_add_test(tests, a_longer_struct_works_and_gets_zeros_in_the_fields_of_later_releases);
    tcase_add_test(tests, a_struct_size_that_was_never_set_is_named);
    tcase_add_test(tests, statuses_keep_their_numbers_and_names);
    tcase_add_test(tests, the_librarys_version_is_the_headers);
    tcase_add_loop_test(tests, a_call_that_meets_a_fault_works_next_time, 0, COUNT_OF(scenarios));
    tcase_add_test(tests, a_reset_that_cannot_wait_for_a_device_unmaps_none_of_it);
    tcase_add_test(tests, too_many_pools_are_refused_by_name);
    suite_add_tcase(suite, tests);
    return suite;
}
