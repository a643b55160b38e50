/* leaky STEPS leak|tidy exit|kill: a loop on a simulated device of 256 MiB, as a user would write
 * it. It prints the lines that the report should name, and exits with 1 when memory runs out. */
#include "internal.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int leaking_line, calling_line;

static void must(kintsu_status status) {
    if (status != KINTSU_OK) exit(1);
}

static inline __attribute__((always_inline)) void *remember_result(void) {
    void *result;
    must((leaking_line = __LINE__, kintsu_malloc_async(&result, 3 * MIB, NULL)));
    return result;
}

static __attribute__((noinline)) void run_step(bool leaks) {
    void *scratch;
    must(kintsu_malloc_async(&scratch, 20 * MIB, NULL));
    void *result = (calling_line = __LINE__, remember_result());
    must(kintsu_free_async(scratch, NULL));
    if (!leaks) must(kintsu_free_async(result, NULL));
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    struct sim *sim = sim_create(&(struct sim_config){.capacity_bytes = 256 * MIB});
    sim_set_device(sim, 0);
    must(core_reset(sim_driver(sim)));
    void *weights;
    must(kintsu_malloc(&weights, 50 * MIB));
    for (long step = 0; step < strtol(argv[1], NULL, 10); step++) {
        kintsu_generation generation;
        must(kintsu_generation_begin(&generation));
        run_step(strcmp(argv[2], "leak") == 0);
        must(kintsu_generation_close(generation, NULL, NULL));
        if (!step && (printf("%d %d\n", leaking_line, calling_line) < 0 || fflush(stdout)))
            return 2;
    }
    return strcmp(argv[3], "kill") == 0 ? raise(SIGKILL) : 0;
}
