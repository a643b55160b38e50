/* This process's rank in a job of several, by the launcher's variables. */
#ifndef KINTSU_BASE_RANK_H
#define KINTSU_BASE_RANK_H

#include <stdbool.h>
#include <stdint.h>

/* False unless that variable of the environment is a number. */
bool launcher_number(const char *name, uint64_t *value);

/* False for a job of one process. */
bool rank_find(uint64_t *rank);

/* As "python (4242)", or "python (4242, rank 3)". */
struct process_name {
    char text[128];
};
struct process_name process_name(void);

#endif
