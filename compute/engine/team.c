#include "team.h"

#include "numbers.h"

#include <stdlib.h>

kintsu_status team_sum(const kintsu_team *team, double *values, size_t count) {
    if (team->size == 1 || team->sum(values, count, team->user)) return KINTSU_OK;
    return FAIL(KINTSU_ERR_DRIVER, "the ranks could not exchange their sums");
}

kintsu_status team_meet(const kintsu_team *team) {
    double nothing = 0;
    return team_sum(team, &nothing, 1);
}

kintsu_status team_least(const kintsu_team *team, uint64_t *value) {
    double *values = calloc(team->size, sizeof *values);
    if (!values) return FAIL_NO_HOST_MEMORY();
    values[team->rank] = (double)*value;
    kintsu_status status = team_sum(team, values, team->size);
    for (uint32_t i = 0; i < team->size; i++)
        *value = least(*value, (uint64_t)values[i]);
    free(values);
    return status;
}
