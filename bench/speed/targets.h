/* The project's targets, gathered while the sections run and printed last. A figure that is NAN
 * was not measured, and gets no row. */
#ifndef KINTSU_SPEED_TARGETS_H
#define KINTSU_SPEED_TARGETS_H

#include <stdbool.h>

void target_holds(const char *what, bool met);
void target_at_least(const char *what, double figure, double bound);
void target_at_most(const char *what, double figure, double bound);

/* Returns how many were missed. */
unsigned targets_print(void);

#endif
