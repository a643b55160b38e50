#include "harness.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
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
