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

#endif
