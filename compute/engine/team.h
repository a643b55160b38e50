/* What the ranks of a job do together. Each of these is a collective call. */
#ifndef KINTSU_COMPUTE_TEAM_H
#define KINTSU_COMPUTE_TEAM_H

#include "failure.h"

#include <kintsu/attribution.h>

/* Does nothing in a team of one. */
kintsu_status team_sum(const kintsu_team *team, double *values, size_t count);

/* Returns once every rank has called it. */
kintsu_status team_meet(const kintsu_team *team);

/* Values travel as doubles. */
#define TEAM_VALUE_BITS 52

/* Each rank's value fits in TEAM_VALUE_BITS, or is the power of two above. */
kintsu_status team_least(const kintsu_team *team, uint64_t *value);

/* Gives the lowest rank whose hash is not that of rank 0, or 0 if there is none. */
kintsu_status team_compare(const kintsu_team *team, uint64_t hash, uint32_t *odd_rank);

/* The same on all ranks, and another at each call. */
kintsu_status team_draw(const kintsu_team *team, uint64_t *number);

#endif
