#include "rank.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool launcher_number(const char *name, uint64_t *value) {
    const char *text = getenv(name); /* NOLINT(concurrency-mt-unsafe) */
    if (!text || !*text || text[strspn(text, "0123456789")]) return false;
    *value = strtoull(text, NULL, 10);
    return true;
}

/* The names are those of alloc/python/kintsu/_watch/files.py. SLURM_NTASKS is set for a batch
 * script's one process too. */
bool rank_find(uint64_t *rank) {
    static const char *const names[][2] = {{"RANK", "WORLD_SIZE"},
                                           {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                           {"PMI_RANK", "PMI_SIZE"},
                                           {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
                                           {"LOCAL_RANK", "WORLD_SIZE"}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        uint64_t size;
        if (launcher_number(names[i][0], rank) && launcher_number(names[i][1], &size) && size > 1)
            return true;
    }
    return false;
}

struct process_name process_name(void) {
    struct process_name name;
    char tag[32] = "";
    uint64_t rank;
    if (rank_find(&rank)) (void)snprintf(tag, sizeof tag, ", rank %" PRIu64, rank);
    (void)snprintf(name.text, sizeof name.text, "%.64s (%d%s)", program_invocation_short_name,
                   getpid(), tag);
    return name;
}
