/* The signal that takes a snapshot, and the program's own handlers. */
#include "recorder.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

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

START_TEST(a_later_handler_of_bus_errors_stays_through_a_stop_and_a_start) {
    start_in_mode(true);
    ck_assert(signal(SIGBUS, exit_with_42) != SIG_ERR);
    OK(kintsu_recording_stop());
    start_in_mode(true);
    ck_assert(signal(SIGBUS, SIG_DFL) == exit_with_42);
}
END_TEST

void add_tests_of_signals(TCase *tests) {
    tcase_add_loop_test(tests, a_signal_takes_a_snapshot_while_the_program_does_nothing, 0, 2);
    tcase_add_loop_test(tests, the_programs_handler_stays_whether_it_came_first_or_last, 0, 2);
    tcase_add_test(tests, a_signal_after_the_recording_has_broken_says_why_there_is_no_snapshot);
    tcase_add_loop_test(tests, other_bus_errors_go_where_they_would_have, 0, 4);
    tcase_add_test(tests, a_later_handler_of_bus_errors_stays_through_a_stop_and_a_start);
}
