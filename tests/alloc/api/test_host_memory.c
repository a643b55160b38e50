/* Pinned host memory. */
#include "base/bits.h"
#include "support/dice.h"
#include "support/framework.h"

#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char *pin(size_t size) {
    void *block = NULL;
    OK(kintsu_host_malloc(&block, size));
    ck_assert(sim_is_pinned(sim, block) && sim_is_pinned(sim, (char *)block + size - 1));
    return block;
}

static kintsu_host_stats host(void) {
    kintsu_host_stats found = {.struct_size = sizeof found};
    OK(kintsu_host_get_stats(&found));
    ck_assert_uint_eq(found.reserved, sim_counts(sim).pinned_bytes);
    return found;
}

static kintsu_stream busy_stream(int kind) {
    kintsu_stream stream = new_stream(kind);
    take_busy(stream, 512);
    return stream;
}

START_TEST(sizes_are_exact_and_a_freed_buffer_is_cut_up_and_joined_again) {
    char *large = pin(1538 * MIB);
    ck_assert_uint_eq(host().reserved, 1538 * MIB);
    OK(kintsu_host_free(large));
    char *halves[] = {pin(769 * MIB), pin(769 * MIB)};
    OK(kintsu_host_free(halves[0]));
    OK(kintsu_host_trim());
    OK(kintsu_host_free(halves[1]));
    ck_assert_ptr_eq(pin(1538 * MIB), large);
    ck_assert_uint_eq(host().pins, 1);
    ck_assert_uint_eq(stats().now.reserved + stats().live_blocks, 0);
}
END_TEST

START_TEST(small_blocks_share_a_buffer_and_hold_no_large_one) {
    OK(kintsu_host_free(pin(64 * MIB)));
    for (int i = 0; i < 100; i++)
        ck_assert_uint_eq((uintptr_t)pin(1000) % 512, 0);
    OK(kintsu_host_trim());
    ck_assert(host().reserved == 2 * MIB && host().requested == 100000);
}
END_TEST

START_TEST(a_block_is_reused_only_after_its_stream_and_nothing_waits_for_that) {
    kintsu_stream stream = busy_stream(_i);
    char *first = pin(4 * MIB);
    OK(kintsu_host_free_async(first, stream));
    ck_assert_ptr_ne(pin(4 * MIB), first);
    ck_assert_uint_eq(host().pending, 4 * MIB);
    ck_assert_uint_eq(sim_counts(sim).synchronizes + sim_counts(sim).blocking_waits, 0);
    sim_finish_all(sim);
    ck_assert_ptr_eq(pin(4 * MIB), first);
}
END_TEST

START_TEST(a_frameworks_block_waits_for_each_recorded_stream_as_of_the_free) {
    kintsu_device_stream streams[] = {{new_stream(UNATTACHED), 0, true}, {NULL, 0, true}};
    char *block = pin(4 * MIB);
    for (int i = 0; i < 2; i++)
        OK(kintsu_framework_host_record_stream(block, &streams[i]));
    take_busy(streams[_i].handle, 512);
    kintsu_framework_host_free(block);
    ck_assert_ptr_ne(pin(4 * MIB), block);
    sim_finish_all(sim);
    ck_assert_ptr_eq(pin(4 * MIB), block);
}
END_TEST

START_TEST(a_stuck_stream_holds_only_its_own_blocks) {
    char *blocks[] = {pin(4 * MIB), pin(4 * MIB)};
    OK(kintsu_host_free_async(blocks[0], busy_stream(UNATTACHED)));
    OK(kintsu_host_free_async(blocks[1], new_stream(UNATTACHED)));
    ck_assert_ptr_eq(pin(4 * MIB), blocks[1]);
}
END_TEST

START_TEST(a_capture_stays_whole_and_holds_what_it_frees_until_a_trim) {
    kintsu_stream stream = new_stream(UNATTACHED);
    sim_capture_begin(sim, stream);
    char *block = pin(4 * MIB);
    OK(kintsu_host_free_async(block, stream));
    struct sim_graph *graph = sim_capture_end(sim, stream);
    ck_assert_ptr_nonnull(graph);
    sim_graph_destroy(graph);
    ck_assert_ptr_ne(pin(4 * MIB), block);
    OK(kintsu_host_trim());
    ck_assert_uint_eq(host().reserved, 4 * MIB);
}
END_TEST

START_TEST(ever_longer_requests_do_not_add_up) {
    for (size_t size = 2 * MIB; size <= 2 * GIB; size += 16 * MIB) {
        OK(kintsu_host_free_async(pin(size), NULL));
        ck_assert_uint_le(host().reserved, size + 512 * MIB);
    }
}
END_TEST

START_TEST(a_full_host_gets_free_buffers_back_first) {
    void *block;
    RESTART(.host_bytes = 64 * MIB);
    OK(kintsu_host_free_async(pin(40 * MIB), busy_stream(UNATTACHED)));
    pin(50 * MIB);
    ck_assert_int_eq(kintsu_host_malloc(&block, 20 * MIB), KINTSU_ERR_NO_MEMORY);
    ck_assert_ptr_null(block);
}
END_TEST

START_TEST(a_full_host_takes_no_graphs_block_and_makes_no_framework_wait) {
    void *block;
    RESTART(.host_bytes = 64 * MIB);
    kintsu_stream stream = new_stream(UNATTACHED);
    char *graphs = pin(40 * MIB);
    sim_capture_begin(sim, stream);
    OK(kintsu_host_free_async(graphs, stream));
    sim_graph_destroy(sim_capture_end(sim, stream));
    ck_assert_int_eq(kintsu_framework_host_allocate(&block, 40 * MIB, 0), KINTSU_ERR_NO_MEMORY);
    ck_assert_uint_eq(sim_counts(sim).synchronizes, 0);
    ck_assert_int_eq(kintsu_host_malloc(&block, 40 * MIB), KINTSU_ERR_NO_MEMORY);
    ck_assert(sim_is_pinned(sim, graphs));
}
END_TEST

START_TEST(a_small_block_spares_a_large_buffer_and_others_start_on_a_page) {
    char *large = pin(GIB);
    OK(kintsu_host_free(large));
    pin(2 * MIB);
    ck_assert_ptr_eq(pin(100 * MIB + 512), large);
    ck_assert_uint_eq((uintptr_t)pin(8 * MIB) % 4096, 0);
    ck_assert(host().reserved == GIB + 2 * MIB && host().unpins == 0);
}
END_TEST

START_TEST(no_buffer_serves_again_after_a_reset_of_any_device) {
    RESTART(.device_count = 2);
    char *survivor = pin(512);
    OK(kintsu_host_free(pin(4 * MIB)));
    sim_device_reset(sim, 0);
    sim_set_device(sim, 1);
    pin(512);
    ck_assert(host().pins == 3 && host().unpins == 1);
    OK(kintsu_host_free(survivor));
    OK(kintsu_host_trim());
    ck_assert_uint_eq(host().reserved, 2 * MIB);
}
END_TEST

START_TEST(a_forked_child_shares_the_bytes_and_its_free_does_nothing) {
    RESTART(.backed = true, .capacity_bytes = GIB);
    char *block = pin(MIB);
    int status;
    block[0] = 1;
    if (!fork()) {
        block[1] = block[0];
        kintsu_framework_host_free(block);
        _exit(kintsu_host_free(block) != KINTSU_ERR_FORKED);
    }
    ck_assert(wait(&status) > 0 && status == 0 && block[1] == 1);
}
END_TEST

START_TEST(mistakes_are_named) {
    void *block = &block;
    OK(kintsu_host_malloc(&block, 0));
    OK(kintsu_host_free(block));
    OK(kintsu_host_trim());
    ck_assert_int_eq(kintsu_host_malloc(&block, SIZE_MAX), KINTSU_ERR_ARGUMENT);
    ck_assert_int_eq(kintsu_host_free(pin(MIB) + 512), KINTSU_ERR_POINTER);
    ck_assert_int_eq(kintsu_host_free_async(take(MIB), NULL), KINTSU_ERR_POINTER);
    ck_assert_ptr_nonnull(strstr(kintsu_last_error(), "not a live block from kintsu_host_malloc"));
    ck_assert_int_eq(kintsu_free(pin(MIB)), KINTSU_ERR_POINTER);
}
END_TEST

static void pin_and_trim(void) {
    kintsu_stream stream = busy_stream(UNATTACHED);
    void *blocks[2];
    STEP(kintsu_host_malloc(&blocks[0], 300 * MIB));
    STEP(kintsu_host_free(blocks[0]));
    STEP(kintsu_host_malloc(&blocks[1], 400 * MIB));
    STEP(kintsu_host_free_async(blocks[1], stream));
    STEP(kintsu_host_trim());
    ck_assert_uint_eq(host().reserved, 0);
}

START_TEST(each_call_that_fails_can_be_repeated_and_leaks_nothing) {
    with_each_fault((struct sim_config){0}, pin_and_trim);
}
END_TEST

static void *churn(void *mark) {
    struct dice dice = {(uintptr_t)mark};
    for (int i = 0; i < 100; i++) {
        size_t size = dice_between(&dice, 1, 3 * MIB);
        char *block = pin(size);
        block[0] = block[size - 1] = (char)(uintptr_t)mark;
        if (i % 50 == 0) OK(kintsu_host_trim());
        ck_assert(block[0] == (char)(uintptr_t)mark && block[size - 1] == block[0]);
        OK(kintsu_host_free_async(block, NULL));
    }
    return NULL;
}

START_TEST(threads_never_share_a_block) {
    pthread_t threads[3];
    RESTART(.backed = true, .capacity_bytes = GIB);
    for (int i = 0; i < 3; i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, churn, as_pointer((uint64_t)i + 1)), 0);
    for (int i = 0; i < 3; i++)
        ck_assert_int_eq(pthread_join(threads[i], NULL), 0);
    ck_assert_uint_eq(host().requested, 0);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("host_memory");
    TCase *tests = fixture_case("host_memory");
    tcase_add_test(tests, sizes_are_exact_and_a_freed_buffer_is_cut_up_and_joined_again);
    tcase_add_test(tests, small_blocks_share_a_buffer_and_hold_no_large_one);
    tcase_add_loop_test(tests, a_block_is_reused_only_after_its_stream_and_nothing_waits_for_that,
                        0, STREAM_KINDS);
    tcase_add_loop_test(tests, a_frameworks_block_waits_for_each_recorded_stream_as_of_the_free, 0,
                        2);
    tcase_add_test(tests, a_stuck_stream_holds_only_its_own_blocks);
    tcase_add_test(tests, a_capture_stays_whole_and_holds_what_it_frees_until_a_trim);
    tcase_add_test(tests, ever_longer_requests_do_not_add_up);
    tcase_add_test(tests, a_full_host_gets_free_buffers_back_first);
    tcase_add_test(tests, a_full_host_takes_no_graphs_block_and_makes_no_framework_wait);
    tcase_add_test(tests, a_small_block_spares_a_large_buffer_and_others_start_on_a_page);
    tcase_add_test(tests, no_buffer_serves_again_after_a_reset_of_any_device);
    tcase_add_test(tests, a_forked_child_shares_the_bytes_and_its_free_does_nothing);
    tcase_add_test(tests, mistakes_are_named);
    tcase_add_test(tests, each_call_that_fails_can_be_repeated_and_leaks_nothing);
    tcase_add_test(tests, threads_never_share_a_block);
    suite_add_tcase(suite, tests);
    return suite;
}
