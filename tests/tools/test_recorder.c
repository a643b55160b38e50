/* What the library writes. test_recording_report.c has what the command makes of it. */
#include "command.h"
#include "playback.h"
#include "record/claim.h"
#include "support/fixture.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define FILE_NAME "run.kintsu"

/* Looped tests run with and without the mapping. */
static void start_in_mode(int mapped) {
    OK(kintsu_set_option("record_mmap", mapped ? "on" : "off"));
    OK(kintsu_recording_start(FILE_NAME));
}

static uint64_t size_of(const char *path) {
    struct stat status;
    ck_assert_msg(stat(path, &status) == 0, "there is no %s", path);
    return (uint64_t)status.st_size;
}

static const char *recorded_name(void) {
    static char path[PATH_MAX];
    const char *slash = strrchr(kintsu_recording_path(path, sizeof path), '/');
    return slash ? slash + 1 : path;
}

static int saved_stderr;

static void capture_stderr(void) {
    saved_stderr = dup(2);
    int fd = memfd_create("stderr", 0);
    ck_assert(dup2(fd, 2) == 2 && close(fd) == 0);
}

static const char *captured_stderr(void) {
    static char text[4096];
    ssize_t size = pread(2, text, sizeof text - 1, 0);
    ck_assert(size >= 0 && dup2(saved_stderr, 2) == 2);
    text[size] = '\0';
    return text;
}

static uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state >> 33;
}

/* Mixed sizes on two streams, with holds and trims. Gives a hash of where the blocks went. */
static uint64_t churn(uint64_t seed, int rounds, void **blocks, int count) {
    kintsu_stream streams[] = {new_stream(ATTACHED), new_stream(PLAIN)};
    uint64_t hash = 0;
    for (int i = 0; i < rounds; i++) {
        uint64_t slot = next_random(&seed) % (uint64_t)count;
        kintsu_stream stream = streams[slot % 2];
        if (blocks[slot] && i % 7 == 0) OK(kintsu_record_stream(blocks[slot], streams[~slot % 2]));
        OK(kintsu_free_async(blocks[slot], stream));
        uint64_t size = 1 + next_random(&seed) % (i % 3 ? 300 * KIB : 24 * MIB);
        OK(kintsu_malloc_async(&blocks[slot], size, stream));
        hash = hash * 31 + (uintptr_t)blocks[slot];
        if (i % 500 == 499) OK(kintsu_trim(0, 0, NULL));
    }
    return hash;
}

/* ---- Events ---- */

START_TEST(the_events_rebuild_the_heap) {
    void *blocks[60] = {0};
    start_in_mode(_i);
    for (uint64_t seed = 1; seed <= 3; seed++) {
        sim_finish_all(sim);
        (void)churn(seed, 1900, blocks, COUNT_OF(blocks));
        OK(kintsu_recording_snapshot());
        (void)play_to_the_present(FILE_NAME);
    }
    OK(kintsu_recording_stop());
    const struct playback *played = play_to_the_present(FILE_NAME);
    ck_assert_uint_eq(played->counts[RECORD_ALLOCATE], 5700);
    ck_assert(played->counts[RECORD_LEND] && played->counts[RECORD_UNMAP]);
    ck_assert(played->held_frees && played->counts[RECORD_SETTLE]);
    ck_assert_int_eq(played->end, RECORDS_WHOLE);
    ck_assert_uint_eq(played->counts[RECORD_END], 1);
    ck_assert_uint_le(played->counts[RECORD_STACK], 3);
    ck_assert_uint_lt(size_of(FILE_NAME), 5700 * 32);
}
END_TEST

START_TEST(recording_moves_no_block) {
    uint64_t hashes[2];
    for (int recorded = 0; recorded < 2; recorded++) {
        void *blocks[40] = {0};
        RESTART(0);
        if (recorded) OK(kintsu_recording_start(FILE_NAME));
        hashes[recorded] = churn(9, 2000, blocks, COUNT_OF(blocks));
    }
    ck_assert_uint_eq(hashes[0], hashes[1]);
}
END_TEST

START_TEST(no_kind_of_stream_slips_past_on_the_fast_path) {
    kintsu_stream stream = new_stream(_i);
    for (int i = 0; i < 3; i++)
        OK(kintsu_free_async(take_on(stream, 1000), stream));
    OK(kintsu_recording_start(FILE_NAME));
    for (int i = 0; i < 5; i++)
        OK(kintsu_free_async(take_on(stream, 1000), stream));
    const struct playback *played = play_to_the_present(FILE_NAME);
    ck_assert_uint_eq(played->counts[RECORD_ALLOCATE], 5);
    ck_assert_uint_eq(played->counts[RECORD_FREE], 5);
    ck_assert_uint_eq(played->last[RECORD_STREAM].fields[0], stream ? (uintptr_t)stream : 1);
}
END_TEST

START_TEST(a_late_start_writes_what_is_live_stitched_and_held) {
    kintsu_stream other = new_stream(ATTACHED);
    char *row[6];
    make_holes(row, 6, 8 * MIB);
    char *held = take_on(NULL, 3000);
    OK(kintsu_set_limit(0, stats().now.reserved));
    char *stitched = take(20 * MIB);
    ck_assert(lookup(stitched).stitched);
    use(other, held);
    OK(kintsu_record_stream(held, other));
    OK(kintsu_free_async(held, NULL));

    OK(kintsu_recording_start(FILE_NAME));
    const struct playback *played = play_to_the_present(FILE_NAME);
    ck_assert_uint_eq(played->old_blocks, 5);
    ck_assert_uint_eq(played->held_frees, 1);
    ck_assert_uint_ge(played->counts[RECORD_LEND], 3);
    OK(kintsu_free(stitched));
    (void)trim_to(0);
    ck_assert_uint_eq(play_to_the_present(FILE_NAME)->counts[RECORD_SETTLE], 1);
}
END_TEST

START_TEST(a_failed_request_is_recorded_with_a_snapshot_and_keeps_its_message) {
    RESTART(.capacity_bytes = GIB);
    OK(kintsu_recording_start(FILE_NAME));
    ck_assert(sim_set_outside_bytes(sim, 0, 100 * MIB));
    OK(kintsu_set_limit(0, 64 * MIB));
    (void)take(40 * MIB + 1);
    REFUSED(TRY_TAKE(.size = 30 * MIB), KINTSU_ERR_NO_MEMORY, "largest holders");
    const struct playback *played = play_to_the_present(FILE_NAME);
    ck_assert_uint_eq(played->last[RECORD_FAIL].fields[0], 30 * MIB);
    const uint64_t *snapshot = played->last[RECORD_SNAPSHOT].fields;
    ck_assert_uint_eq(snapshot[0], RECORD_ON_FAILURE);
    kintsu_sheet sheet;
    memcpy(&sheet, snapshot + 2, sizeof sheet);
    SHEET_IS(sheet, .requested = 40 * MIB + 1, .rounding = 511, .split = 2 * MIB - 512);
    const uint64_t usage[] = {GIB, GIB - 142 * MIB, 42 * MIB, 64 * MIB};
    ck_assert_mem_eq(played->last[RECORD_USAGE].fields, usage, sizeof usage);
}
END_TEST

START_TEST(growth_outside_shows_without_a_snapshot) {
    OK(kintsu_recording_start(FILE_NAME));
    (void)take(MIB);
    ck_assert(sim_set_outside_bytes(sim, 0, GIB));
    for (int i = 0; i < 1000 && play(FILE_NAME)->counts[RECORD_USAGE] < 2; i++) {
        (void)usleep(20000);
        OK(kintsu_free(take(1)));
    }
    const uint64_t *usage = play(FILE_NAME)->last[RECORD_USAGE].fields;
    ck_assert_uint_eq(usage[0] - usage[1] - usage[2], GIB);
}
END_TEST

START_TEST(marks_and_generations_are_steps) {
    kintsu_generation outer;
    kintsu_generation inner;
    kintsu_recording_mark_step();
    OK(kintsu_recording_start(FILE_NAME));
    OK(kintsu_generation_begin(&outer));
    OK(kintsu_generation_begin(&inner));
    (void)take(MIB);
    OK(kintsu_generation_free(inner));
    ck_assert_uint_eq(play_to_the_present(FILE_NAME)->last[RECORD_STEP].fields[0], 2);
    OK(kintsu_generation_close(outer, NULL, NULL));
    ck_assert_uint_eq(play(FILE_NAME)->last[RECORD_STEP].fields[0], 1);
    kintsu_recording_mark_step();
    kintsu_framework_mark_step(0);
    ck_assert_uint_eq(play(FILE_NAME)->last[RECORD_STEP].fields[0], 0);
    ck_assert_uint_eq(play(FILE_NAME)->counts[RECORD_STEP], 4);
}
END_TEST

START_TEST(a_capture_survives_a_start_a_snapshot_and_a_failure) {
    kintsu_stream stream = new_stream(_i);
    kintsu_pool pool;
    OK(kintsu_set_limit(0, 64 * MIB));
    OK(kintsu_pool_create(0, &pool));
    OK(kintsu_capture_begin(pool, stream));
    sim_capture_begin(sim, stream);
    (void)take_busy(stream, MIB);
    OK(kintsu_recording_start(FILE_NAME));
    OK(kintsu_free_async(take_busy(stream, 4 * MIB), stream));
    void *ptr;
    REFUSED(kintsu_malloc_async(&ptr, GIB, stream), KINTSU_ERR_NO_MEMORY, "");
    OK(kintsu_recording_snapshot());
    struct sim_graph *graph = sim_capture_end(sim, stream);
    ck_assert_ptr_nonnull(graph);
    sim_graph_destroy(graph);
    OK(kintsu_capture_end(pool));
    OK(kintsu_pool_release(pool));
    const struct playback *played = play_to_the_present(FILE_NAME);
    uint64_t heap = played->last[RECORD_ALLOCATE].fields[4];
    ck_assert_uint_ge(heap, RECORD_FIRST_POOL);
    ck_assert_uint_eq(played->last[RECORD_RELEASE_POOL].fields[0], heap);
}
END_TEST

static atomic_bool enough;

static void *work_on_device(void *argument) {
    uint64_t seed = (uintptr_t)argument;
    int device = (int)(seed % 2);
    sim_set_device(sim, device);
    kintsu_stream stream = sim_stream_create(sim, device, false);
    OK(kintsu_stream_attach(stream));
    void *blocks[8] = {0};
    for (int i = 0; i < 3000 || !enough; i++) {
        OK(kintsu_free_async(blocks[i % 8], stream));
        OK(kintsu_malloc_async(&blocks[i % 8], 1 + next_random(&seed) % (2 * MIB), stream));
        if (i % 64 == 0) kintsu_recording_mark_step();
    }
    return NULL;
}

START_TEST(threads_on_two_devices_work_through_starts_stops_and_new_files) {
    RESTART(.device_count = 2);
    OK(kintsu_set_option("record_limit", "8KiB"));
    pthread_t threads[4];
    for (uintptr_t i = 0; i < 4; i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, work_on_device, (void *)i), 0);
    for (int i = 0; i < 20; i++) {
        OK(kintsu_recording_start(FILE_NAME));
        (void)usleep(3000);
        OK(kintsu_recording_snapshot());
        OK(kintsu_recording_stop());
        ck_assert_uint_eq(play(FILE_NAME)->counts[RECORD_END], 1);
    }
    OK(kintsu_recording_start(FILE_NAME));
    enough = true;
    for (int i = 0; i < 4; i++)
        ck_assert_int_eq(pthread_join(threads[i], NULL), 0);
    const struct playback *played = play_to_the_present(FILE_NAME);
    ck_assert(played->devices[0].blocks.count == 16 && played->devices[1].blocks.count == 16);
}
END_TEST

START_TEST(a_long_recording_keeps_two_files_that_each_stand_alone) {
    void *blocks[30] = {0};
    OK(kintsu_set_option("record_limit", "20KiB"));
    start_in_mode(_i);
    (void)churn(4, 5000, blocks, COUNT_OF(blocks));
    OK(kintsu_recording_stop());
    ck_assert_uint_ge(play_to_the_present(FILE_NAME)->old_blocks, 29);
    ck_assert_uint_eq(play("run.earlier.kintsu")->last[RECORD_END].fields[0], RECORD_CONTINUED);
    ck_assert_uint_gt(size_of("run.earlier.kintsu"), 20 * KIB);
    ck_assert_uint_lt(size_of("run.earlier.kintsu") + size_of(FILE_NAME), 48 * KIB);
}
END_TEST

START_TEST(the_depth_of_c_stacks_is_an_option) {
    OK(kintsu_set_option("record_depth", _i ? "3" : "1"));
    OK(kintsu_recording_start(FILE_NAME));
    (void)take(1);
    ck_assert_uint_eq(play(FILE_NAME)->last[RECORD_STACK].count, _i ? 3 : 1);
}
END_TEST

START_TEST(a_library_that_is_loaded_later_is_named) {
    OK(kintsu_set_option("record_depth", "1"));
    OK(kintsu_recording_start(FILE_NAME));
    (void)take(1);
    void *library = dlopen("libresolv.so.2", RTLD_NOW);
    struct link_map *map = NULL;
    ck_assert(library && dlinfo(library, RTLD_DI_LINKMAP, (void *)&map) == 0);
    (void)TAKE(.size = 1, .site = map->l_ld);
    const struct playback *played = play(FILE_NAME);
    const uint64_t *frame = played->last[RECORD_NATIVE_FRAME].fields;
    ck_assert(frame[0] == 2 && frame[1] == (uintptr_t)map->l_ld - map->l_addr);
}
END_TEST

/* ---- Endings ---- */

static int wait_for(pid_t child) {
    int status;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    return status;
}

static void allocate_until_killed(int mapped, _Atomic uint64_t *finished) {
    OK(kintsu_set_option("record_depth", "1"));
    start_in_mode(mapped);
    void *blocks[16] = {0};
    for (uint64_t i = 0;; *finished = ++i) {
        OK(kintsu_free_async(blocks[i % 16], NULL));
        OK(kintsu_malloc_async(&blocks[i % 16], 1 + i, NULL));
    }
}

/* The nth request is for n bytes, so the last record tells whether any was lost. */
START_TEST(kill_9_at_any_moment_loses_no_finished_call) {
    _Atomic uint64_t *finished =
        mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    uint64_t seed = 7;
    for (int round = 0; round < (SANITIZED ? 6 : 25); round++) {
        *finished = 0;
        (void)unlink(FILE_NAME);
        pid_t child = fork();
        if (!child) allocate_until_killed(_i, finished);
        for (uint64_t goal = 1 + next_random(&seed) % 30000; *finished < goal;)
            (void)usleep(100);
        ck_assert_int_eq(kill(child, SIGKILL), 0);
        ck_assert(WIFSIGNALED(wait_for(child)));
        const struct playback *played = play(FILE_NAME);
        ck_assert_uint_le(played->counts[RECORD_ALLOCATE] - *finished, 1);
        ck_assert_uint_eq(played->last[RECORD_ALLOCATE].fields[1], played->counts[RECORD_ALLOCATE]);
        ck_assert(!played->counts[RECORD_END] && played->end != RECORDS_GAP);
    }
}
END_TEST

static void *freed_at_exit;

static void free_at_exit(void) {
    OK(kintsu_free(freed_at_exit));
}

START_TEST(exit_closes_the_file_after_the_programs_own_handlers) {
    pid_t child = fork();
    if (!child) {
        ck_assert_int_eq(atexit(free_at_exit), 0);
        OK(kintsu_recording_start(FILE_NAME));
        freed_at_exit = take(MIB);
        (void)take(1000);
        exit(0);
    }
    ck_assert_int_eq(wait_for(child), 0);
    const struct playback *played = play(FILE_NAME);
    ck_assert_int_eq(played->end, RECORDS_WHOLE);
    ck_assert_uint_eq(played->last[RECORD_END].fields[0], RECORD_EXITED);
    ck_assert_uint_eq(played->last[RECORD_SNAPSHOT].fields[3], 1000);
}
END_TEST

static kintsu_status exit_instead(void *ctx, int device, uint64_t bytes, uint64_t *handle) {
    (void)ctx, (void)device, (void)bytes;
    *handle = 0;
    exit(0);
}

START_TEST(exit_with_a_device_locked_does_not_hang) {
    pid_t child = fork();
    if (!child) {
        OK(kintsu_recording_start(FILE_NAME));
        (void)take(1000);
        fixture_driver.create = exit_instead;
        (void)take(GIB);
    }
    ck_assert_int_eq(wait_for(child), 0);
    ck_assert_uint_eq(play(FILE_NAME)->devices[0].requested, 1000);
}
END_TEST

START_TEST(a_forked_child_leaves_the_parents_file_alone) {
    OK(kintsu_recording_start(FILE_NAME));
    (void)take(MIB);
    pid_t child = fork();
    if (!child) {
        kintsu_recording_mark_step();
        REFUSED(kintsu_recording_stop(), KINTSU_ERR_FORKED, "");
        ck_assert(signal(SIGUSR1, SIG_DFL) == SIG_DFL && !*recorded_name());
        (SANITIZED ? _exit : exit)(0); /* To a sanitizer, the parent's heap has leaked. */
    }
    ck_assert_int_eq(wait_for(child), 0);
    (void)take(MIB);
    const struct playback *played = play_to_the_present(FILE_NAME);
    ck_assert(!played->counts[RECORD_STEP] && !played->counts[RECORD_END]);
}
END_TEST

START_TEST(a_child_forked_before_cuda_records_to_its_own_file) {
    OK(kintsu_set_option("record_signal", "off"));
    OK(kintsu_recording_start(FILE_NAME));
    pid_t child = fork();
    if (!child) {
        (void)take(777);
        exit(0);
    }
    ck_assert_int_eq(wait_for(child), 0);
    ck_assert_uint_eq(play("run.1.kintsu")->devices[0].requested, 777);
    ck_assert_uint_eq(play(FILE_NAME)->counts[RECORD_ALLOCATE], 0);
}
END_TEST

static void expect_early_end(int error) {
    void *blocks[20] = {0};
    capture_stderr();
    (void)churn(2, 30000, blocks, COUNT_OF(blocks));
    const char *said = captured_stderr();
    ASSERT_HAS(said, FILE_NAME " ends here");
    ASSERT_HAS(said, strerror(error));
    ck_assert_ptr_eq(strchr(said, '\n'), said + strlen(said) - 1);
    REFUSED(kintsu_recording_snapshot(), KINTSU_ERR_FILE, strerror(error));
    REFUSED(kintsu_recording_stop(), KINTSU_ERR_FILE, strerror(error));
    OK(kintsu_recording_stop());
    ck_assert_uint_gt(play(FILE_NAME)->counts[RECORD_ALLOCATE], 1000);
}

START_TEST(a_limit_on_file_sizes_ends_the_recording_and_not_the_program) {
    struct rlimit limit = {300000, 300000};
    ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &limit), 0);
    start_in_mode(_i);
    expect_early_end(EFBIG);
    const uint64_t ending[] = {RECORD_BROKEN, EFBIG};
    ck_assert_mem_eq(play(FILE_NAME)->last[RECORD_END].fields, ending, sizeof ending);
}
END_TEST

/* The disk exists only in this process. */
START_TEST(a_full_disk_ends_the_recording_and_not_the_program) {
    ck_assert(mkdir("disk", 0700) == 0);
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("small", "disk", "tmpfs", 0, "size=300k") != 0)
        SKIP_TEST("no right to mount a small disk");
    ck_assert_int_eq(chdir("disk"), 0);
    start_in_mode(_i);
    expect_early_end(ENOSPC);
    REFUSED(kintsu_recording_start("second"), KINTSU_ERR_FILE, "No space left");
}
END_TEST

START_TEST(a_failed_host_allocation_ends_the_recording_cleanly) {
    OK(kintsu_free(take(1000)));
    OK(kintsu_recording_start(FILE_NAME));
    capture_stderr();
    (void)host_fail_at(1, false);
    (void)take(1000);
    ck_assert_uint_eq(host_fail_at(0, false), 1);
    ASSERT_HAS(captured_stderr(), "ends here");
    REFUSED(kintsu_recording_stop(), KINTSU_ERR_HOST_MEMORY, "cannot record");
    ck_assert_uint_eq(play(FILE_NAME)->last[RECORD_END].fields[1], ENOMEM);
}
END_TEST

START_TEST(a_start_that_runs_out_of_host_memory_leaves_nothing_behind) {
    (void)take(1000);
    uint64_t nth = 1;
    for (;; nth++) {
        (void)host_fail_at(nth, false);
        kintsu_status status = kintsu_recording_start(FILE_NAME);
        if (!host_fail_at(0, false)) break;
        REFUSED(status, KINTSU_ERR_HOST_MEMORY, "cannot record");
    }
    ck_assert_uint_gt(nth, 3);
    (void)play_to_the_present(FILE_NAME);
}
END_TEST

START_TEST(a_descriptor_that_the_program_reused_is_not_written_to) {
    int fd = dup(0);
    ck_assert_int_eq(close(fd), 0);
    start_in_mode(_i);
    void *blocks[20] = {0};
    (void)churn(1, 2000, blocks, COUNT_OF(blocks));
    write_file("theirs", "precious");
    ck_assert_int_eq(close(fd), 0);
    ck_assert_int_eq(open("theirs", O_RDWR), fd);
    expect_early_end(EBADF);
    ck_assert_int_eq(lseek(fd, 0, SEEK_END), 8);
}
END_TEST

START_TEST(a_program_without_standard_output_does_not_print_into_the_recording) {
    ck_assert_int_eq(close(1), 0);
    OK(kintsu_recording_start(FILE_NAME));
    (void)take(1000);
    ck_assert_int_eq(write(1, "hello\n", 6), -1);
    (void)play_to_the_present(FILE_NAME);
}
END_TEST

START_TEST(emptying_the_file_ends_the_recording_and_not_the_program) {
    void *blocks[20] = {0};
    struct sigaction before;
    struct sigaction after;
    ck_assert_int_eq(sigaction(SIGBUS, NULL, &before), 0);
    start_in_mode(true);
    (void)take(1000);
    if (size_of(FILE_NAME) < 64 * KIB) SKIP_TEST("this file system gets no mapping");
    ck_assert_int_eq(truncate(FILE_NAME, 0), 0);
    capture_stderr();
    (void)churn(2, 100, blocks, COUNT_OF(blocks));
    ASSERT_HAS(captured_stderr(), FILE_NAME " ends here");
    REFUSED(kintsu_recording_stop(), KINTSU_ERR_FILE, strerror(EIO));
    ck_assert_uint_eq(size_of(FILE_NAME), 0);
    ck_assert(sigaction(SIGBUS, NULL, &after) == 0 && after.sa_handler == before.sa_handler);
    start_in_mode(true);
    (void)play_to_the_present(FILE_NAME);
}
END_TEST

static void exit_with_42(int number) {
    _exit(number == SIGBUS ? 42 : 1);
}

/* By a fault or by a call, and with or without a handler. */
START_TEST(other_bus_errors_go_where_they_would_have) {
    bool handled = _i & 1;
    pid_t child = fork();
    if (!child) {
        ck_assert_int_eq(setrlimit(RLIMIT_CORE, &(struct rlimit){0}), 0);
        ck_assert(signal(SIGBUS, handled ? exit_with_42 : SIG_DFL) != SIG_ERR);
        OK(kintsu_recording_start(FILE_NAME));
        (void)take(1000);
        volatile char *nothing =
            mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, memfd_create("empty", 0), 0);
        if (_i & 2)
            *nothing = 1;
        else
            (void)raise(SIGBUS);
        _exit(0);
    }
    int status = wait_for(child);
    ck_assert_int_eq(handled ? WEXITSTATUS(status) : WTERMSIG(status), handled ? 42 : SIGBUS);
}
END_TEST

/* ---- Other threads ---- */

static void work_while_cancelled(void *finished) {
    sim_set_device(sim, 0);
    void *block;
    (void)pthread_cancel(pthread_self());
    bool good = kintsu_recording_start(FILE_NAME) == KINTSU_OK;
    for (int i = 0; good && i < 500; i++)
        good = kintsu_malloc_async(&block, 1000, NULL) == KINTSU_OK &&
               kintsu_free_async(block, NULL) == KINTSU_OK;
    *(bool *)finished = good && kintsu_recording_stop() == KINTSU_OK;
}

START_TEST(a_cancelled_thread_leaves_no_lock_held) {
    OK(kintsu_configure(_i ? "record_limit=1KiB" : "record_limit=1KiB,record_mmap=off"));
    OK(kintsu_free(take(1000)));
    bool finished = false;
    on_another_thread(work_while_cancelled, &finished);
    ck_assert(finished);
    (void)play_to_the_present(FILE_NAME);
}
END_TEST

static atomic_bool listing;

/* As a callback in Python does, if the collector runs in it. */
static int free_while_listing(struct dl_phdr_info *info, size_t size, void *block) {
    (void)info, (void)size;
    listing = true;
    (void)usleep(200000);
    OK(kintsu_free(block));
    return 1;
}

static void *list_modules(void *block) {
    sim_set_device(sim, 0);
    (void)dl_iterate_phdr(free_while_listing, block);
    return NULL;
}

/* The other thread starts a recording, or allocates in one. */
START_TEST(a_thread_that_lists_the_modules_may_free) {
    OK(kintsu_set_option("record_depth", "1"));
    if (_i) OK(kintsu_recording_start(FILE_NAME));
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, list_modules, take(1000)), 0);
    while (!listing)
        (void)usleep(100);
    if (!_i) OK(kintsu_recording_start(FILE_NAME));
    (void)take(2000);
    ck_assert_int_eq(pthread_join(thread, NULL), 0);
    const struct playback *played = play_to_the_present(FILE_NAME);
    ck_assert(played->devices[0].requested == 2000 && played->last[RECORD_NATIVE_FRAME].fields[0]);
}
END_TEST

/* ---- Going on in a new file ---- */

/* A program that only replays graphs allocates nothing. */
START_TEST(steps_and_snapshots_alone_keep_to_the_limit) {
    OK(kintsu_set_option("record_limit", "1KiB"));
    OK(kintsu_recording_start(FILE_NAME));
    (void)take(1000);
    for (int i = 0; i < 3000; i++) {
        kintsu_generation generation;
        if (_i == 0) kintsu_recording_mark_step();
        if (_i == 1) kintsu_framework_mark_step(1);
        if (_i == 2) kintsu_framework_mark_generation(1);
        if (_i == 3) OK(kintsu_recording_snapshot());
        if (_i == 4) OK(kintsu_generation_begin(&generation));
        if (_i == 4) OK(kintsu_generation_free(generation));
    }
    OK(kintsu_recording_stop());
    ck_assert_uint_lt(size_of(FILE_NAME), 3 * KIB);
    (void)play_to_the_present(FILE_NAME);
}
END_TEST

static void fill_a_few_files(void) {
    for (int i = 0; i < 500; i++)
        OK(kintsu_free(take(1000)));
}

START_TEST(a_new_file_leaves_alone_what_has_taken_the_name) {
    OK(kintsu_set_option("record_limit", "1KiB"));
    OK(kintsu_recording_start(FILE_NAME));
    ck_assert_int_eq(rename(FILE_NAME, "kept"), 0);
    write_file(FILE_NAME, "precious");
    capture_stderr();
    fill_a_few_files();
    ASSERT_HAS(captured_stderr(), "ends here");
    REFUSED(kintsu_recording_stop(), KINTSU_ERR_FILE, strerror(EEXIST));
    ck_assert_uint_eq(size_of(FILE_NAME), 8);
}
END_TEST

START_TEST(a_deleted_recording_goes_on_in_a_new_file) {
    OK(kintsu_set_option("record_limit", "1KiB"));
    OK(kintsu_recording_start(FILE_NAME));
    (void)take(MIB);
    ck_assert_int_eq(unlink(FILE_NAME), 0);
    fill_a_few_files();
    OK(kintsu_recording_stop());
    (void)play_to_the_present(FILE_NAME);
}
END_TEST

START_TEST(a_linked_recording_stays_where_the_link_leads) {
    ck_assert(mkdir("disk", 0700) == 0 && symlink("disk/big.kintsu", FILE_NAME) == 0);
    write_file("disk/big.kintsu", "");
    OK(kintsu_set_option("record_limit", "1KiB"));
    OK(kintsu_recording_start(FILE_NAME));
    fill_a_few_files();
    (void)take(MIB);
    OK(kintsu_recording_stop());
    (void)play_to_the_present("disk/big.kintsu");
    ck_assert_uint_gt(size_of("disk/big.earlier.kintsu"), KIB);
}
END_TEST

/* ---- The signal ---- */

START_TEST(a_signal_takes_a_snapshot_while_the_program_does_nothing) {
    int number = _i ? SIGUSR2 : SIGUSR1;
    if (_i) OK(kintsu_configure("record_signal=SIGUSR2"));
    OK(kintsu_recording_start(FILE_NAME));
    (void)take(5 * MIB);
    capture_stderr();
    ck_assert_int_eq(raise(number), 0);
    for (int i = 0; i < 20000 && lseek(2, 0, SEEK_END) == 0; i++)
        (void)usleep(1000);
    ASSERT_HAS(captured_stderr(), "put a snapshot in");
    const uint64_t *snapshot = play(FILE_NAME)->last[RECORD_SNAPSHOT].fields;
    ck_assert(snapshot[0] == RECORD_ON_SIGNAL && snapshot[3] == 5 * MIB);
    OK(kintsu_recording_stop());
    ck_assert(signal(number, SIG_DFL) == SIG_DFL);
}
END_TEST

static volatile sig_atomic_t own_signals;

static void count_signal(int number) {
    own_signals += number == SIGUSR1;
}

START_TEST(the_programs_handler_stays_whether_it_came_first_or_last) {
    struct sigaction own = {.sa_handler = count_signal};
    if (_i) ck_assert_int_eq(sigaction(SIGUSR1, &own, NULL), 0);
    capture_stderr();
    OK(kintsu_recording_start(FILE_NAME));
    ck_assert_int_eq(strstr(captured_stderr(), "SIGUSR1 will take no snapshot") != NULL, _i);
    if (!_i) ck_assert_int_eq(sigaction(SIGUSR1, &own, NULL), 0);
    ck_assert_int_eq(raise(SIGUSR1), 0);
    OK(kintsu_recording_stop());
    ck_assert_int_eq(raise(SIGUSR1), 0);
    ck_assert_int_eq(own_signals, 2);
}
END_TEST

/* ---- Options and paths ---- */

START_TEST(the_option_waits_for_a_device_and_keeps_the_paths_spelling) {
    ck_assert_int_eq(setenv("KINTSU_CONF", "max_views=3, Record = 'My%2C R:un%' ,stitch=on", 1), 0);
    OK(kintsu_configure(""));
    (void)stats();
    ck_assert_int_ne(access("My, R:un%", F_OK), 0);
    (void)take(MIB);
    ck_assert_uint_eq(play_to_the_present("My, R:un%")->old_blocks, 0);
    OK(kintsu_configure("record="));
    ck_assert_uint_eq(play("My, R:un%")->counts[RECORD_END], 1);
    OK(kintsu_set_option("record", "a,%41"));
    ck_assert_uint_eq(play_to_the_present("a,%41")->old_blocks, 1);
}
END_TEST

START_TEST(mistakes_are_named_and_change_nothing) {
    write_file("train.py", "print()\n");
    ck_assert_int_eq(mkfifo("pipe", 0600), 0);
    (void)take(1);
    REFUSED(kintsu_recording_start(""), KINTSU_ERR_ARGUMENT, "needs a path");
    REFUSED(kintsu_recording_start("no/such"), KINTSU_ERR_FILE, "no/such: No such file");
    REFUSED(kintsu_recording_start("."), KINTSU_ERR_FILE, "Is a directory");
    REFUSED(kintsu_recording_start("pipe"), KINTSU_ERR_FILE, "is not a recording");
    REFUSED(kintsu_configure("max_views=1,record=train.py"), KINTSU_ERR_FILE, "is not a recording");
    REFUSED(kintsu_configure("record"), KINTSU_ERR_OPTION, "needs a path");
    REFUSED(kintsu_configure("record_signal=KILL"), KINTSU_ERR_OPTION, "USR1, USR2 or off");
    REFUSED(kintsu_recording_snapshot(), KINTSU_ERR_STALE, "no recording");
    uint64_t views;
    OK(kintsu_get_option("max_views", &views));
    ck_assert(views == 256 && size_of("train.py") == 8);
    OK(kintsu_recording_start(FILE_NAME));
    REFUSED(kintsu_recording_start("other"), KINTSU_ERR_BUSY, FILE_NAME);
}
END_TEST

START_TEST(a_bad_path_in_the_environment_fails_the_first_request) {
    ck_assert_int_eq(setenv("KINTSU_CONF", "record=no/such", 1), 0);
    REFUSED(TRY_TAKE(.size = 1), KINTSU_ERR_FILE, "no/such");
    ck_assert_int_eq(mkdir("no", 0700), 0);
    (void)take(1);
    (void)play_to_the_present("no/such");
}
END_TEST

static void record_in_a_child(uint64_t size) {
    pid_t child = fork();
    if (!child) {
        OK(kintsu_recording_start(FILE_NAME));
        (void)take(size);
        exit(0);
    }
    ck_assert_int_eq(wait_for(child), 0);
}

START_TEST(only_a_later_run_replaces_a_recording) {
    write_file(FILE_NAME, "");
    record_in_a_child(100);
    record_in_a_child(200);
    ck_assert_uint_eq(play(FILE_NAME)->devices[0].requested, 100);
    ck_assert_uint_eq(play("run.1.kintsu")->devices[0].requested, 200);
    char now[24];
    (void)snprintf(now, sizeof now, "%llu", (unsigned long long)record_wall_ns());
    ck_assert_int_eq(setenv(RECORD_RUN_VARIABLE, now, 1), 0);
    record_in_a_child(300);
    ck_assert_uint_eq(play(FILE_NAME)->devices[0].requested, 300);
}
END_TEST

START_TEST(a_rank_has_its_number_in_the_name) {
    ck_assert(setenv("RANK", "3", 1) == 0 && setenv("WORLD_SIZE", _i ? "8" : "1", 1) == 0);
    OK(kintsu_recording_start(FILE_NAME));
    ck_assert_str_eq(recorded_name(), _i ? "run.rank3.kintsu" : FILE_NAME);
}
END_TEST

/* ---- A framework's blocks ---- */

static const char site_of_source[] = "train.py:1";
static const uint32_t *depth_of_stack;

static void locate_in_source(const void **site, const void **stack) {
    *site = site_of_source;
    *stack = depth_of_stack;
}

static const char *describe_source(const void *site) {
    return site == site_of_source ? site_of_source : NULL;
}

static bool read_source(const void *stack, uint32_t index, kintsu_frame *frame) {
    *frame = (kintsu_frame){.key = index, .file = "train.py", .function = "", .line = index + 1};
    return index < *(const uint32_t *)stack;
}

START_TEST(a_frameworks_stacks_and_frames_are_each_written_once) {
    static const kintsu_site_source source = {locate_in_source, describe_source, read_source};
    static const uint32_t depths[] = {2, 1000};
    kintsu_device_stream stream = {new_stream(PLAIN), 0, true};
    char text[16];
    kintsu_framework_set_site_source(&source);
    (void)take_tensor(stream, 50, 0);
    depth_of_stack = &depths[0];
    const void *site = lookup(take_tensor(stream, 100, 0)).site;
    ck_assert_str_eq(kintsu_describe_site(site, text, sizeof text), site_of_source);
    OK(kintsu_recording_start(FILE_NAME));
    char *pooled = take_tensor((kintsu_device_stream){0}, 200, 1);
    const struct playback *played = play_to_the_present(FILE_NAME);
    ck_assert(played->counts[RECORD_STACK] == 1 && played->counts[RECORD_PYTHON_FRAME] == 2);

    depth_of_stack = &depths[1];
    OK(kintsu_framework_free(pooled));
    OK(kintsu_framework_revive(pooled, 300, &(kintsu_device_stream){0}, (kintsu_pool_name){0, 1}));
    played = play_to_the_present(FILE_NAME);
    ck_assert_uint_eq(played->last[RECORD_ALLOCATE].fields[1], 300);
    ck_assert_uint_eq(played->last[RECORD_STACK].count, RECORD_MAX_FRAMES);
    ck_assert_uint_eq(played->counts[RECORD_PYTHON_FRAME], RECORD_MAX_FRAMES);

    void *ptr;
    depth_of_stack = NULL;
    if (_i) stream = (kintsu_device_stream){0};
    REFUSED(kintsu_framework_allocate(&ptr, 100 * GIB, &stream, (kintsu_pool_name){0}),
            KINTSU_ERR_NO_MEMORY, "");
    played = play(FILE_NAME);
    ck_assert(played->last[RECORD_FAIL].fields[0] == 100 * GIB &&
              !played->last[RECORD_FAIL].fields[1]);
    ck_assert_uint_eq(played->counts[RECORD_NATIVE_FRAME], 0);
}
END_TEST

START_TEST(a_site_in_no_module_keeps_its_address) {
    OK(kintsu_set_option("record_depth", "1"));
    OK(kintsu_recording_start(FILE_NAME));
    (void)TAKE(.size = 1, .site = (void *)0x1234);
    const uint64_t *frame = play(FILE_NAME)->last[RECORD_NATIVE_FRAME].fields;
    ck_assert(frame[0] == 0 && frame[1] == 0x1234);
}
END_TEST

/* ---- Systems that refuse ---- */

START_TEST(a_file_system_that_lacks_a_call_still_gets_a_whole_recording) {
    static const int refusals[][2] = {{SYS_fallocate, EOPNOTSUPP},
                                      {SYS_fallocate, ENODEV},
                                      {SYS_fstatfs, ENOSYS},
                                      {SYS_flock, ENOLCK},
                                      {SYS_madvise, EINVAL}};
    void *blocks[20] = {0};
    if (!refuse_system_call(refusals[_i][0], refusals[_i][1]))
        SKIP_TEST("system calls cannot be filtered here");
    OK(kintsu_set_option("record_limit", "0"));
    OK(kintsu_recording_start(FILE_NAME));
    (void)churn(1, 100, blocks, COUNT_OF(blocks));
    OK(kintsu_recording_stop());
    ck_assert_int_eq(play_to_the_present(FILE_NAME)->end, RECORDS_WHOLE);
}
END_TEST

START_TEST(without_locks_a_file_that_exists_is_left_alone) {
    write_file(FILE_NAME, "");
    REFUSE_OR_SKIP(flock, ENOLCK);
    OK(kintsu_recording_start(FILE_NAME));
    ck_assert_str_eq(recorded_name(), "run.1.kintsu");
    ck_assert_uint_eq(size_of(FILE_NAME), 0);
}
END_TEST

START_TEST(a_start_that_cannot_write_says_why_and_requests_go_on) {
    /* A write that "fails" with no error has written nothing. */
    static const int refusals[][3] = {
        {SYS_pwrite64, EDQUOT, EDQUOT}, {SYS_pwrite64, 0, ENOSPC}, {SYS_ftruncate, EROFS, EROFS}};
    OK(kintsu_recording_start(FILE_NAME));
    OK(kintsu_recording_stop());
    if (!refuse_system_call(refusals[_i][0], refusals[_i][1]))
        SKIP_TEST("system calls cannot be filtered here");
    REFUSED(kintsu_recording_start(FILE_NAME), KINTSU_ERR_FILE, strerror(refusals[_i][2]));
    (void)take(1000);
    REFUSED(kintsu_recording_snapshot(), KINTSU_ERR_STALE, "no recording");
}
END_TEST

START_TEST(a_limit_below_the_header_refuses_the_start_and_raises_no_signal) {
    struct rlimit before = limit_to(RLIMIT_FSIZE, 4);
    kintsu_status status = kintsu_recording_start(FILE_NAME);
    ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &before), 0);
    REFUSED(status, KINTSU_ERR_FILE, strerror(EFBIG));
}
END_TEST

START_TEST(a_driver_that_fails_costs_a_snapshot_only_the_drivers_figures) {
    (void)take(1000);
    OK(kintsu_recording_start(FILE_NAME));
    uint64_t usages = play(FILE_NAME)->counts[RECORD_USAGE];
    (void)sim_fail_at(sim, 1, true);
    OK(kintsu_recording_snapshot());
    ck_assert_uint_gt(sim_fail_at(sim, 0, false), 0);
    const struct playback *played = play(FILE_NAME);
    ck_assert(played->last[RECORD_SNAPSHOT].fields[3] == 1000 &&
              played->counts[RECORD_USAGE] == usages);
}
END_TEST

START_TEST(a_later_handler_of_bus_errors_stays_through_a_stop_and_a_start) {
    start_in_mode(true);
    ck_assert(signal(SIGBUS, exit_with_42) != SIG_ERR);
    OK(kintsu_recording_stop());
    start_in_mode(true);
    ck_assert(signal(SIGBUS, SIG_DFL) == exit_with_42);
}
END_TEST

/* ---- Awkward paths ---- */

START_TEST(a_path_that_cannot_be_used_is_named_in_advance) {
    static char long_path[PATH_MAX - 1];
    char path[PATH_MAX];
    memset(long_path, 'a', sizeof long_path - 1);
    write_file("notes", "a text that is longer than the header of a recording");
    ck_assert_int_eq(mkfifo("pipe", 0600), 0);
    REFUSED(kintsu_recording_start(NULL), KINTSU_ERR_ARGUMENT, "needs a path");
    REFUSED(record_check_path("notes", path), KINTSU_ERR_FILE, "is not a recording");
    REFUSED(record_check_path("pipe", path), KINTSU_ERR_FILE, "is not a recording");
    REFUSED(record_check_path("no/such", path), KINTSU_ERR_FILE, "No such file");
    REFUSED(record_check_path(long_path, path), KINTSU_ERR_FILE, "cannot record to aaa");
    REFUSED(kintsu_recording_start(long_path), KINTSU_ERR_FILE, "cannot record to aaa");
    write_file("empty", "");
    OK(record_check_path("empty", path));
    OK(record_check_path("new", path));
    ck_assert(*path == '/' && access(path, F_OK) != 0);
    OK(kintsu_configure("record=%x1%1x"));
    (void)take(1);
    ck_assert_str_eq(recorded_name(), "%x1%1x");
    ck_assert_str_eq(kintsu_recording_path(NULL, 8), "");
    ck_assert_str_eq(kintsu_recording_path(long_path, 0), "");
}
END_TEST

START_TEST(a_folder_that_has_been_removed_is_named) {
    ck_assert(mkdir("gone", 0700) == 0 && chdir("gone") == 0 && rmdir("../gone") == 0);
    REFUSED(kintsu_recording_start(FILE_NAME), KINTSU_ERR_FILE, "No such file");
}
END_TEST

START_TEST(a_numbered_name_that_is_no_recording_is_passed_over) {
    int held = open(FILE_NAME, O_RDWR | O_CREAT, 0600);
    ck_assert_int_eq(flock(held, LOCK_EX), 0);
    write_file("run.1.kintsu", "precious");
    OK(kintsu_recording_start(FILE_NAME));
    ck_assert_str_eq(recorded_name(), "run.2.kintsu");
    ck_assert_uint_eq(size_of("run.1.kintsu"), 8);
}
END_TEST

START_TEST(a_rank_that_is_no_number_or_has_no_size_is_ignored) {
    const char *const ranks[] = {"", "first", "3"};
    ck_assert(setenv("RANK", ranks[_i], 1) == 0 && (_i == 2 || setenv("WORLD_SIZE", "8", 1) == 0));
    OK(kintsu_recording_start(FILE_NAME));
    ck_assert_str_eq(recorded_name(), FILE_NAME);
}
END_TEST

START_TEST(a_new_file_leaves_alone_what_has_the_name_of_the_earlier_part) {
    write_file("run.earlier.kintsu", "precious");
    OK(kintsu_set_option("record_limit", "1KiB"));
    OK(kintsu_recording_start(FILE_NAME));
    capture_stderr();
    fill_a_few_files();
    ASSERT_HAS(captured_stderr(), "ends here");
    REFUSED(kintsu_recording_stop(), KINTSU_ERR_FILE, strerror(EEXIST));
    ck_assert_uint_eq(size_of("run.earlier.kintsu"), 8);
}
END_TEST

START_TEST(a_signal_after_the_recording_has_broken_says_why_there_is_no_snapshot) {
    OK(kintsu_free(take(1000)));
    OK(kintsu_recording_start(FILE_NAME));
    capture_stderr();
    (void)host_fail_at(1, false);
    (void)take(1000);
    off_t said = lseek(2, 0, SEEK_END);
    ck_assert_int_eq(raise(SIGUSR1), 0);
    for (int i = 0; i < 20000 && lseek(2, 0, SEEK_END) == said; i++)
        (void)usleep(1000);
    const char *text = captured_stderr();
    ASSERT_HAS(text, "no snapshot: cannot record");
    REFUSED(kintsu_recording_stop(), KINTSU_ERR_HOST_MEMORY, "cannot record");
}
END_TEST

Suite *test_suite(void) {
    TCase *tests = fixture_case("recorder");
    tcase_add_unchecked_fixture(tests, scratch_enter, scratch_leave);
    tcase_add_checked_fixture(tests, scratch_enter_own, NULL);
    tcase_add_loop_test(tests, the_events_rebuild_the_heap, 0, 2);
    tcase_add_test(tests, recording_moves_no_block);
    tcase_add_loop_test(tests, no_kind_of_stream_slips_past_on_the_fast_path, 0, STREAM_KINDS);
    tcase_add_test(tests, a_late_start_writes_what_is_live_stitched_and_held);
    tcase_add_test(tests, a_failed_request_is_recorded_with_a_snapshot_and_keeps_its_message);
    tcase_add_test(tests, growth_outside_shows_without_a_snapshot);
    tcase_add_test(tests, marks_and_generations_are_steps);
    tcase_add_loop_test(tests, a_capture_survives_a_start_a_snapshot_and_a_failure, PLAIN, LEGACY);
    tcase_add_test(tests, threads_on_two_devices_work_through_starts_stops_and_new_files);
    tcase_add_loop_test(tests, a_long_recording_keeps_two_files_that_each_stand_alone, 0, 2);
    tcase_add_loop_test(tests, the_depth_of_c_stacks_is_an_option, 0, 2);
    tcase_add_loop_test(tests, kill_9_at_any_moment_loses_no_finished_call, 0, 2);
    tcase_add_test(tests, exit_closes_the_file_after_the_programs_own_handlers);
    tcase_add_test(tests, exit_with_a_device_locked_does_not_hang);
    tcase_add_test(tests, a_forked_child_leaves_the_parents_file_alone);
    tcase_add_test(tests, a_child_forked_before_cuda_records_to_its_own_file);
    tcase_add_loop_test(tests, a_limit_on_file_sizes_ends_the_recording_and_not_the_program, 0, 2);
    tcase_add_loop_test(tests, a_full_disk_ends_the_recording_and_not_the_program, 0, 2);
    tcase_add_test(tests, a_failed_host_allocation_ends_the_recording_cleanly);
    tcase_add_test(tests, a_start_that_runs_out_of_host_memory_leaves_nothing_behind);
    tcase_add_loop_test(tests, a_descriptor_that_the_program_reused_is_not_written_to, 0, 2);
    tcase_add_test(tests, a_program_without_standard_output_does_not_print_into_the_recording);
    tcase_add_test(tests, emptying_the_file_ends_the_recording_and_not_the_program);
    tcase_add_test(tests, a_library_that_is_loaded_later_is_named);
    tcase_add_loop_test(tests, other_bus_errors_go_where_they_would_have, 0, 4);
    tcase_add_loop_test(tests, a_cancelled_thread_leaves_no_lock_held, 0, 2);
    tcase_add_loop_test(tests, a_thread_that_lists_the_modules_may_free, 0, 2);
    tcase_add_loop_test(tests, steps_and_snapshots_alone_keep_to_the_limit, 0, 5);
    tcase_add_test(tests, a_new_file_leaves_alone_what_has_taken_the_name);
    tcase_add_test(tests, a_deleted_recording_goes_on_in_a_new_file);
    tcase_add_test(tests, a_linked_recording_stays_where_the_link_leads);
    tcase_add_loop_test(tests, a_signal_takes_a_snapshot_while_the_program_does_nothing, 0, 2);
    tcase_add_loop_test(tests, the_programs_handler_stays_whether_it_came_first_or_last, 0, 2);
    tcase_add_test(tests, the_option_waits_for_a_device_and_keeps_the_paths_spelling);
    tcase_add_test(tests, mistakes_are_named_and_change_nothing);
    tcase_add_test(tests, a_bad_path_in_the_environment_fails_the_first_request);
    tcase_add_test(tests, only_a_later_run_replaces_a_recording);
    tcase_add_loop_test(tests, a_rank_has_its_number_in_the_name, 0, 2);
    tcase_add_loop_test(tests, a_frameworks_stacks_and_frames_are_each_written_once, 0, 2);
    tcase_add_test(tests, a_site_in_no_module_keeps_its_address);
    tcase_add_loop_test(tests, a_file_system_that_lacks_a_call_still_gets_a_whole_recording, 0, 5);
    tcase_add_test(tests, without_locks_a_file_that_exists_is_left_alone);
    tcase_add_loop_test(tests, a_start_that_cannot_write_says_why_and_requests_go_on, 0, 3);
    tcase_add_test(tests, a_limit_below_the_header_refuses_the_start_and_raises_no_signal);
    tcase_add_test(tests, a_driver_that_fails_costs_a_snapshot_only_the_drivers_figures);
    tcase_add_test(tests, a_later_handler_of_bus_errors_stays_through_a_stop_and_a_start);
    tcase_add_test(tests, a_path_that_cannot_be_used_is_named_in_advance);
    tcase_add_test(tests, a_folder_that_has_been_removed_is_named);
    tcase_add_test(tests, a_numbered_name_that_is_no_recording_is_passed_over);
    tcase_add_loop_test(tests, a_rank_that_is_no_number_or_has_no_size_is_ignored, 0, 3);
    tcase_add_test(tests, a_new_file_leaves_alone_what_has_the_name_of_the_earlier_part);
    tcase_add_test(tests, a_signal_after_the_recording_has_broken_says_why_there_is_no_snapshot);
    Suite *suite = suite_create("recorder");
    suite_add_tcase(suite, tests);
    return suite;
}
