/* What the ranks of a job do together. Each of these is a collective call. */
#ifndef KINTSU_COMPUTE_TEAM_H
#define KINTSU_COMPUTE_TEAM_H

#include "failure.h"

#include <kintsu/attribution.h>

/* Does nothing in a team of one. */
kintsu_status team_sum(const kintsu_team *team, double *values, size_t count);

/* Returns once every rank has called it. */
kintsu_status team_meet(const kintsu_team *team);

/* Each rank's value is under 2^53. */
kintsu_status team_least(const kintsu_team *team, uint64_t *value);

#define NO_RANK UINT32_MAX

/* These give the lowest rank that is odd, or whose hash is not that of rank 0, or else NO_RANK. */
kintsu_status team_find_odd(const kintsu_team *team, bool is_odd, uint32_t *odd_rank);
kintsu_status team_compare(const kintsu_team *team, uint64_t hash, uint32_t *odd_rank);

/* The same on all ranks, and another at each call. */
kintsu_status team_draw(const kintsu_team *team, uint64_t *number);

#endif
