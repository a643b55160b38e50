#include "heap/stitch.h"
#include "support/parts.h"

static struct views *const views = &parts.views;

static struct view *find(uint64_t size) {
    OK(stitch_survey(&parts.memory, parts.heaps.main, NULL));
    return views_find(views, size, BLOCK_UNIT);
}

static void flush(void) {
    OK(queue_flush(&parts.memory.queue));
}

START_TEST(a_view_shows_separate_pages_side_by_side_and_takes_no_memory) {
    uint64_t home;
    const struct view *view = parts_stitch(&home);
    ck_assert_uint_eq(parts_place(view->addr).handle, parts_place(home).handle);
    ck_assert_uint_eq(parts_place(view->addr + PAGE).handle, parts_place(home + 2 * PAGE).handle);
    ck_assert_uint_eq(sim_counts(parts.sim).handle_bytes, 4 * PAGE);
    ck_assert_ptr_eq(views_at(views, view->addr + 2 * PAGE - 1), view);
    ck_assert_ptr_null(views_at(views, home));
}
END_TEST

START_TEST(an_idle_view_serves_as_far_as_its_leading_bytes_are_free) {
    uint64_t home;
    struct view *view = parts_stitch(&home);
    ck_assert_ptr_eq(find(2 * PAGE), view);
    ck_assert_ptr_null(find(2 * PAGE + BLOCK_UNIT));
    parts_carve(parts.heap->safe, home + 2 * PAGE + PAGE / 2, PAGE / 2);
    ck_assert_ptr_null(find(2 * PAGE));
    ck_assert_ptr_eq(find(PAGE + PAGE / 2), view);
}
END_TEST

START_TEST(lending_takes_the_bytes_in_use_out_of_the_holes) {
    uint64_t home;
    struct view *view = parts_stitch(&home);
    view_lend(views, view, PAGE + BLOCK_UNIT);
    ck_assert_int_eq(span_kind(pages_span_at(parts.heap, home + 2 * PAGE)), SPAN_LENT);
    ck_assert_uint_eq(parts.heap->safe->free_bytes, PAGE - BLOCK_UNIT);
    ck_assert_uint_eq(views->idle_count, 0);
}
END_TEST

START_TEST(a_view_is_evicted_only_once_its_last_use_is_over) {
    uint64_t home;
    struct stream_clock *clock;
    struct view *view = parts_stitch(&home);
    uint64_t addr = view->addr;
    OK(clock_create(&parts.clocks, CLOCK_ATTACHED, 0, &clock));
    view_lend(views, view, 2 * PAGE);
    view_set_idle(views, view, (struct mark){clock, clock_now(&parts.clocks, clock)});
    views_evict(views, 0);
    flush();
    ck_assert_uint_ne(parts_place(addr).handle, 0);
    clock_pass(&parts.clocks, clock, clock->open);
    views_evict(views, 0);
    flush();
    ck_assert_uint_eq(parts_place(addr).handle, 0);
    ck_assert_uint_eq(clock->refs, 0);
}
END_TEST

START_TEST(dropping_a_page_cuts_it_from_a_busy_view_and_leaves_those_before_it) {
    uint64_t home;
    struct view *view = parts_stitch(&home);
    view_lend(views, view, PAGE);
    views_drop_pages(views, home + 2 * PAGE, home + 3 * PAGE);
    flush();
    ck_assert_uint_eq(parts_place(view->addr).handle, parts_place(home).handle);
    ck_assert_uint_eq(parts_place(view->addr + PAGE).handle, 0);
}
END_TEST

START_TEST(a_peer_is_granted_a_whole_view_in_one_call) {
    uint64_t home;
    const struct view *view = parts_stitch(&home);
    uint64_t calls = parts.memory.queue.set_access_calls;
    OK(views_set_access(views, bit(1)));
    ck_assert_uint_eq(parts.memory.queue.set_access_calls, calls + 1);
    ck_assert_uint_eq(parts_place(view->addr + PAGE).access_mask, bit(0) | bit(1));
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("view");
    TCase *tests = parts_case("view");
    tcase_add_test(tests, a_view_shows_separate_pages_side_by_side_and_takes_no_memory);
    tcase_add_test(tests, an_idle_view_serves_as_far_as_its_leading_bytes_are_free);
    tcase_add_test(tests, lending_takes_the_bytes_in_use_out_of_the_holes);
    tcase_add_test(tests, a_view_is_evicted_only_once_its_last_use_is_over);
    tcase_add_test(tests, dropping_a_page_cuts_it_from_a_busy_view_and_leaves_those_before_it);
    tcase_add_test(tests, a_peer_is_granted_a_whole_view_in_one_call);
    suite_add_tcase(suite, tests);
    return suite;
}
