/* What a survey means. */
#ifndef KINTSU_TOOLS_DOCTOR_DIAGNOSIS_H
#define KINTSU_TOOLS_DOCTOR_DIAGNOSIS_H

#include "survey.h"

void diagnosis_print_text(const struct survey *survey);
bool diagnosis_print_json(const struct survey *survey, struct problem *problem);

/* Samples until the process ends, a signal comes, or `samples` (if not zero) have been taken. */
bool watch_process(uint32_t pid, double seconds, uint64_t samples, const char *root,
                   struct problem *problem);

#endif
