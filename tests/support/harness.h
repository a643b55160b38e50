/* The `main` of every Check program. It ends with "N passed, N failed, N skipped", and exits with
 * 0, with 1 after a failure, or with 77 if everything was skipped.
 *
 * Each test runs in a process of its own, with KINTSU_CONF unset and 300 s to finish. Check's own
 * variables apply: CK_RUN_CASE=name, CK_FORK=no, CK_VERBOSITY=verbose, CK_DEFAULT_TIMEOUT. */
#ifndef KINTSU_TESTS_HARNESS_H
#define KINTSU_TESTS_HARNESS_H

#include <check.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each test program defines this. */
Suite *test_suite(void);

/* Prints "SKIPPED what: why", and counts it. Call it from test_suite() for tests that are left
 * out, or once from a test, which must then return. */
void harness_skip(const char *what, const char *why);

/* Asks nothing of CUDA, which the tests' processes could not use after their parent had. */
bool harness_has_gpu(void);

/* From now on, the system call fails with `error` on this thread and those that it starts. False
 * where that cannot be arranged. */
bool refuse_system_call(long number, int error);

/* Lowers a soft limit of the process, and gives what to put back. */
struct rlimit limit_to(int resource, rlim_t most);

#ifdef __cplusplus
}
#endif

/* For tcase_add_loop_test over a table. */
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

/* Ends the running test as skipped. */
#define SKIP_TEST(why)                                                                             \
    do {                                                                                           \
        harness_skip(tcase_name(), why);                                                           \
        return;                                                                                    \
    } while (0)

#define REFUSE_OR_SKIP(call, error)                                                                \
    do {                                                                                           \
        if (!refuse_system_call(SYS_##call, error))                                                \
            SKIP_TEST("system calls cannot be filtered here");                                     \
    } while (0)

#endif
