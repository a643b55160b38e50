/* The processes that are running on kintsu, each with a copy of its status. */
#ifndef KINTSU_TOOLS_DOCTOR_JOBS_H
#define KINTSU_TOOLS_DOCTOR_JOBS_H

#include "survey.h"

struct job {
    struct process process;
    char name[32]; /* As "process 4242". */
    int fd;        /* Of the copy. */
    char path[32]; /* Opens the copy. */
};

/* A zeroed one is empty. */
struct jobs {
    ARRAY32(struct job) list; /* By pid. */
};

bool jobs_parse_pid(const char *text, uint32_t *pid);

/* Finds that process and those below it, or with zero all that this user may see. Each is asked for
 * a fresh status, and one that does not answer soon gives its last. If a pid leads to none, that is
 * a problem. */
bool jobs_find(struct jobs *jobs, uint32_t pid, struct problem *problem);

void jobs_destroy(struct jobs *jobs);

#endif
