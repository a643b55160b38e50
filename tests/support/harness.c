#include "harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define EXIT_ALL_SKIPPED 77

/* In shared memory, because tests run in forked children. */
static atomic_int *skip_count;

bool harness_has_gpu(void) {
    return access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
}

void harness_skip(const char *what, const char *why) {
    (void)printf("SKIPPED %s: %s\n", what, why);
    (void)fflush(stdout);
    atomic_fetch_add(skip_count, 1);
}

bool refuse_system_call(long number, int error) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (unsigned)number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (unsigned)error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
                 &(struct sock_fprog){COUNT_OF(steps), steps}) == 0;
}

struct rlimit limit_to(int resource, rlim_t most) {
    struct rlimit before;
    if (getrlimit((__rlimit_resource_t)resource, &before) != 0 ||
        setrlimit((__rlimit_resource_t)resource, &(struct rlimit){most, before.rlim_max}) != 0)
        ck_abort_msg("cannot lower a limit");
    return before;
}

int main(void) {
    skip_count =
        mmap(NULL, sizeof *skip_count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    /* The timeout is there to end a hang, not to judge speed. */
    if (skip_count == MAP_FAILED || setenv("CK_DEFAULT_TIMEOUT", "300", 0) != 0 ||
        unsetenv("KINTSU_CONF") != 0) {
        perror("cannot set the tests up");
        return EXIT_FAILURE;
    }

    SRunner *runner = srunner_create(test_suite());
    int left_out = atomic_load(skip_count);
    srunner_run_all(runner, CK_ENV);
    int skipped = atomic_load(skip_count);
    int failed = srunner_ntests_failed(runner);
    /* To Check, a test that skipped itself has passed. */
    int passed = srunner_ntests_run(runner) - failed - (skipped - left_out);
    srunner_free(runner);

    (void)printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    if (failed > 0) return EXIT_FAILURE;
    if (passed > 0) return EXIT_SUCCESS;
    return skipped > 0 ? EXIT_ALL_SKIPPED : EXIT_FAILURE;
}
