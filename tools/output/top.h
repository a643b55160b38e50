/* One running job, as `kintsu top` shows it. */
#ifndef KINTSU_TOOLS_OUTPUT_TOP_H
#define KINTSU_TOOLS_OUTPUT_TOP_H

#include "doctor/jobs.h"
#include "input/status.h"

#include <stdio.h>

/* What each line had when it was first shown, for a job that marks no steps. Zeroed, it is empty.
 */
struct top_memory {
    struct table lines;
    ARRAY32(uint64_t) bytes;
    struct table processes; /* That have been shown. */
};

/* The lines that a job takes beside its rows, for each of its devices. */
#define TOP_FIXED_LINES 6

/* With up to `rows` lines of code for each device. False if there is no memory. */
bool top_print(FILE *to, const struct job *job, const struct status *status, uint32_t rows,
               struct top_memory *memory);

void top_memory_destroy(struct top_memory *memory);

#endif
