/* Threads that allocate side by side on their own attached streams. */
#include "base/timing.h"
#include "device/hits.h"
#include "process/core.h"
#include "support/dice.h"
#include "support/fixture.h"

enum {
    STREAMS = 4,
    SLOTS = 48
};

struct owned {
    uint64_t *base;
    size_t size;
    uint64_t id;
};

static struct worker {
    kintsu_stream stream;
    struct dice dice;
    struct owned blocks[SLOTS];
} workers[STREAMS];

static bool shards_serve(void) {
    return shards_are_open(&core_device(0)->shards);
}

/* As when its thread has had to wait for the lock. */
static bool open_shard(kintsu_stream stream) {
    struct device *dev = core_device(0);
    hit_wait_for_lock(dev);
    shards_resume(&dev->shards);
    bool is_open = hit_open_shard(dev, stream);
    hit_unlock(dev);
    return is_open;
}

static size_t draw_size(struct dice *dice) {
    return dice_between(dice, 8, UINT64_C(4096) << dice_index(dice, 11));
}

/* The streams' blocks alternate, so that each has the others' for neighbours. All are then freed,
 * which leaves room below the peaks. */
static void begin(uint64_t seed) {
    for (int i = 0; i < STREAMS; i++)
        workers[i] = (struct worker){new_stream(ATTACHED), {seed * STREAMS + (uint64_t)i}, {{0}}};
    static char *spare[SLOTS * 2][STREAMS];
    for (int slot = 0; slot < SLOTS * 2; slot++)
        for (int i = 0; i < STREAMS; i++)
            spare[slot][i] = take_on(workers[i].stream, slot % 2 ? 4 * MIB : 256 * KIB);
    for (int slot = 0; slot < SLOTS * 2; slot++)
        for (int i = 0; i < STREAMS; i++)
            OK(kintsu_free_async(spare[slot][i], workers[i].stream));
}

START_TEST(the_rest_of_the_device_sees_what_a_shard_has_done) {
    begin(0);
    kintsu_stream stream = workers[0].stream;
    char *earlier = take_on(stream, 1000);
    uint64_t allocations = stats().allocations;
    ck_assert(open_shard(stream));
    OK(kintsu_free_async(earlier, stream));
    char *later = take_on(stream, 700);
    OK(kintsu_free_async(take_on(stream, 3 * MIB), stream));
    ck_assert(shards_serve());
    ck_assert_ptr_eq(later, earlier);
    ck_assert_uint_eq(lookup(later).size, 700);
    ck_assert(!shards_serve());
    ck_assert_uint_eq(stats().now.requested, 700);
    ck_assert_uint_eq(stats().allocations, allocations + 2);
    ck_assert_uint_eq(stats().frees, allocations + 1);
}
END_TEST

static void try_locking_for_the_exit(void *is_locked) {
    *(bool *)is_locked = device_lock_soon(core_device(0));
    if (*(bool *)is_locked) device_unlock(core_device(0));
}

START_TEST(the_exit_does_not_wait_for_a_thread_that_is_stuck_in_its_shard) {
    begin(0);
    ck_assert(open_shard(workers[0].stream) && open_shard(workers[1].stream));
    struct lock *stuck = &core_device(0)->shards.items[1].lock;
    bool is_locked;
    lock_acquire(stuck);
    on_another_thread(try_locking_for_the_exit, &is_locked);
    lock_release(stuck);
    ck_assert(!is_locked && shards_serve());
    on_another_thread(try_locking_for_the_exit, &is_locked);
    ck_assert(is_locked && !shards_serve());
}
END_TEST

/* The first stream's hole has joined all that was reserved. */
START_TEST(a_shard_takes_safe_memory_without_closing_the_others) {
    kintsu_stream first = new_stream(ATTACHED);
    kintsu_stream second = new_stream(ATTACHED);
    take_on(second, 2 * MIB);
    OK(kintsu_free(take(64 * MIB)));
    char *blocks[] = {take_busy(first, 2 * MIB), take(2 * MIB)};
    OK(kintsu_free(blocks[1]));
    OK(kintsu_free_async(blocks[0], first));
    ck_assert(open_shard(first) && open_shard(second));
    char *block = take_on(second, 32 * MIB);
    ck_assert_uint_eq(core_device(0)->shards.open_count, 2);
    ck_assert_ptr_eq(block, blocks[1]);
    ck_assert_uint_eq(stats().now.reserved, 66 * MIB);
}
END_TEST

START_TEST(a_peak_rises_in_a_shard_but_not_for_a_request_that_fails) {
    OK(kintsu_configure("limit=64MiB"));
    kintsu_stream stream = new_stream(ATTACHED);
    OK(kintsu_reserve(0, 64 * MIB));
    OK(kintsu_free_async(take_on(stream, 2 * MIB), stream));
    ck_assert(open_shard(stream));
    take_on(stream, 40 * MIB);
    ck_assert(shards_serve());
    void *block;
    REFUSED(kintsu_malloc_async(&block, 40 * MIB, stream), KINTSU_ERR_NO_MEMORY, "40.00 MiB");
    ck_assert_uint_eq(core_device(0)->blocks.peak_requested, 40 * MIB);
}
END_TEST

START_TEST(the_small_heap_gets_spare_room_only_from_pages_that_are_idle) {
    kintsu_stream stream = new_stream(ATTACHED);
    const struct heap *small = &core_device(0)->heaps.main[HEAP_SMALL];
    for (int i = 0; i < 128; i++)
        take_on(stream, MIB);
    if (_i) OK(kintsu_reserve(0, 512 * MIB));
    uint64_t reserved = stats().now.reserved;
    ck_assert(open_shard(stream));
    take_on(stream, MIB);
    ck_assert_uint_eq(small->mapped_bytes, _i ? 144 * MIB : 130 * MIB);
    ck_assert_uint_eq(stats().now.reserved, _i ? reserved : reserved + 2 * MIB);
}
END_TEST

START_TEST(bursts_of_small_blocks_leave_the_large_heap_what_it_has_needed) {
    static char *burst[1024];
    OK(kintsu_configure("limit=640MiB"));
    OK(kintsu_reserve(0, 640 * MIB));
    OK(kintsu_free(take(512 * MIB)));
    for (int turn = 0; turn < 8; turn++) {
        kintsu_stream stream = new_stream(ATTACHED);
        for (int i = 0; i < 1024; i++) {
            (void)open_shard(stream);
            burst[i] = take_on(stream, 64 * KIB);
        }
        for (int i = 0; i < 1024; i++)
            if (i % 256) OK(kintsu_free_async(burst[i], stream));
    }
    take(512 * MIB);
}
END_TEST

START_TEST(a_second_free_is_refused) {
    begin(0);
    kintsu_stream stream = workers[0].stream;
    if (_i) ck_assert(open_shard(stream));
    char *block = take_on(stream, KIB);
    ck_assert(open_shard(stream));
    OK(kintsu_free_async(block, stream));
    ck_assert(shards_serve());
    REFUSED(kintsu_free_async(block, stream), KINTSU_ERR_POINTER, "freed already");
}
END_TEST

START_TEST(what_a_shard_frees_stays_pending_for_other_streams) {
    kintsu_stream stream = new_stream(ATTACHED);
    char *block = take_busy(stream, 2 * MIB);
    OK(kintsu_free_async(take_on(stream, 2 * MIB), stream));
    OK(kintsu_trim(0, 4 * MIB, NULL));
    sim_stall(sim, stream, true);
    use(stream, block);
    ck_assert(open_shard(stream));
    OK(kintsu_free_async(block, stream));
    ck_assert(shards_serve());
    ck_assert_ptr_ne(take_busy(new_stream(ATTACHED), 2 * MIB), block);
    sim_stall(sim, stream, false);
}
END_TEST

START_TEST(only_an_attached_stream_outside_captures_gets_a_shard) {
    begin(0);
    for (int kind = 0; kind < STREAM_KINDS; kind++)
        ck_assert_int_eq(open_shard(new_stream(kind)), kind == ATTACHED);
    kintsu_stream stream = workers[0].stream;
    kintsu_pool pool;
    OK(kintsu_pool_create(0, &pool));
    ck_assert(open_shard(stream));
    OK(kintsu_capture_begin(pool, stream));
    sim_capture_begin(sim, stream);
    ck_assert(!open_shard(stream));
    ck_assert_uint_eq(lookup(take_on(stream, KIB)).pool, pool);
    sim_graph_destroy(sim_capture_end(sim, stream));
    OK(kintsu_capture_end(pool));
}
END_TEST

START_TEST(shards_that_do_not_pay_are_opened_less_and_less) {
    begin(0);
    struct device *dev = core_device(0);
    kintsu_stream stream = workers[0].stream;
    int openings = 0;
    for (int i = 0; i < 10000; i++) {
        hit_wait_for_lock(dev);
        openings += hit_open_shard(dev, stream);
        hit_unlock(dev);
        OK(kintsu_free(take_on(stream, KIB)));
    }
    ck_assert_int_eq(openings, 6);
}
END_TEST

/* One thread plays all, so the totals and their peaks have one right value. */
START_TEST(totals_and_peaks_stay_exact_and_no_byte_is_shared) {
    begin((uint64_t)_i);
    OK(kintsu_reset_peaks(0));
    struct dice dice = {(uint64_t)_i};
    uint64_t live[3] = {0};
    uint64_t peak[3] = {0};
    int in_shards = 0;
    bool had_borders = false;
    for (uint64_t step = 1; step <= 20000; step++) {
        struct worker *worker = &workers[dice_index(&dice, STREAMS)];
        struct owned *block = &worker->blocks[dice_index(&dice, SLOTS)];
        bool is_born = !block->base;
        if (!shards_serve()) ck_assert(open_shard(worker->stream));
        if (is_born) {
            block->size = draw_size(&dice);
            block->base = (void *)take_on(worker->stream, block->size);
            sim_launch(sim, worker->stream, block->base, block->size, step);
        } else {
            bool is_own = step > 10000 || dice_index(&dice, 300);
            kintsu_stream freeing = is_own ? worker->stream : workers->stream;
            if (freeing != worker->stream) sim_stream_wait(sim, freeing, worker->stream);
            OK(kintsu_free_async(block->base, freeing));
            block->base = NULL;
        }
        in_shards += shards_serve();
        uint64_t change[] = {block->size, round_up(block->size, 512), 1};
        for (int i = 0; i < 3; i++) {
            live[i] += is_born ? change[i] : -change[i];
            peak[i] = max_u64(peak[i], live[i]);
        }
        had_borders |= core_device(0)->shards.borders != NULL;
        if (step % (step > 10000 ? 5000 : 500)) continue;
        OK(kintsu_check());
        const struct blocks *kept = &core_device(0)->blocks;
        uint64_t found[] = {kept->requested,      kept->allocated,      kept->table.count,
                            kept->peak_requested, kept->peak_allocated, kept->peak_blocks};
        for (int i = 0; i < 3; i++) {
            ck_assert_uint_eq(found[i], live[i]);
            ck_assert_uint_eq(found[3 + i], peak[i]);
        }
        sim_finish_all(sim);
        if (step % 2000 == 0) trim_to(stats().now.reserved - 1);
    }
    ck_assert_int_gt(in_shards, 15000);
    ck_assert(had_borders);
}
END_TEST

/* ---- On threads that really run at once. They call no driver, whose lock would order them. ----
 */

static atomic_int running, in_shards, wrong_words;

static void *work(void *argument) {
    struct worker *worker = argument;
    for (uint64_t step = 1; step <= 30000; step++) {
        struct owned *block = &worker->blocks[dice_index(&worker->dice, SLOTS)];
        size_t last = block->size / 8 - 1;
        if (block->base && (block->base[0] != block->id || block->base[last] != block->id))
            wrong_words++;
        if (step % 1000 == 1) (void)open_shard(worker->stream);
        block->size = draw_size(&worker->dice);
        block->id = dice_next(&worker->dice);
        if (kintsu_free_async(block->base, worker->stream) != KINTSU_OK ||
            kintsu_malloc_async((void **)&block->base, block->size, worker->stream) != KINTSU_OK)
            ck_abort_msg("%s", kintsu_last_error());
        block->base[0] = block->base[block->size / 8 - 1] = block->id;
        if (step % 1000 == 2) in_shards += shards_serve();
    }
    running--;
    return NULL;
}

START_TEST(threads_in_shards_share_no_byte_while_the_heap_grows_and_is_checked) {
    RESTART(.backed = true, .capacity_bytes = 4 * GIB);
    OK(kintsu_configure(_i ? "stream_affinity=on" : ""));
    begin(0);
    pthread_t threads[STREAMS];
    running = STREAMS;
    for (int i = 0; i < STREAMS; i++)
        threads[i] = thread_start(work, &workers[i]);
    for (int round = 0; running; round++) {
        if (round < 20) take(32 * MIB);
        OK(kintsu_check());
        timing_sleep_ns(2000000);
    }
    for (int i = 0; i < STREAMS; i++)
        thread_join(threads[i]);
    ck_assert_int_eq(wrong_words, 0);
    ck_assert_int_gt(in_shards, 0);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("shards");
    TCase *tests = fixture_case("shards");
    tcase_add_test(tests, the_rest_of_the_device_sees_what_a_shard_has_done);
    tcase_add_test(tests, the_exit_does_not_wait_for_a_thread_that_is_stuck_in_its_shard);
    tcase_add_test(tests, a_shard_takes_safe_memory_without_closing_the_others);
    tcase_add_test(tests, a_peak_rises_in_a_shard_but_not_for_a_request_that_fails);
    tcase_add_loop_test(tests, the_small_heap_gets_spare_room_only_from_pages_that_are_idle, 0, 2);
    tcase_add_test(tests, bursts_of_small_blocks_leave_the_large_heap_what_it_has_needed);
    tcase_add_loop_test(tests, a_second_free_is_refused, 0, 2);
    tcase_add_test(tests, what_a_shard_frees_stays_pending_for_other_streams);
    tcase_add_test(tests, only_an_attached_stream_outside_captures_gets_a_shard);
    tcase_add_test(tests, shards_that_do_not_pay_are_opened_less_and_less);
    tcase_add_loop_test(tests, totals_and_peaks_stay_exact_and_no_byte_is_shared, 0, 3);
    tcase_add_loop_test(tests, threads_in_shards_share_no_byte_while_the_heap_grows_and_is_checked,
                        0, 2);
    suite_add_tcase(suite, tests);
    return suite;
}
