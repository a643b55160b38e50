/* What the user is told of spilling: one line when it begins, and its cost at exit. */
#ifndef KINTSU_PROCESS_SPILL_REPORT_H
#define KINTSU_PROCESS_SPILL_REPORT_H

#include <stdbool.h>

struct device;

/* For a caller whose own output says what was spilled. */
void spill_report_mute(void);

/* From now on, `list` prints the rows at exit for all but a framework's blocks. For sites that are
 * all inside CUDA's runtime. */
void spill_report_list_with(void (*list)(void));

/* Whether a block of any device has been on the host. */
bool spill_report_has_begun(void);

/* Drops the device's lock after a request, and says so if the device has begun to spill. */
void spill_report_unlock(struct device *dev);

#endif
