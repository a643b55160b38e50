/* The captures that a framework announces. Each keeps the device's gate shut. */
#ifndef KINTSU_FRAMEWORK_CAPTURES_H
#define KINTSU_FRAMEWORK_CAPTURES_H

#include "../device.h"

/* If this thread has announced the latest capture, that one is on a lasting stream. */
void captures_expect_on_lasting_stream(struct device *dev);

/* PyTorch never announces the end of a capture that failed. So once one is known to have begun on a
 * lasting stream, and none is to be seen any more, this ends all but the foreign ones. */
kintsu_status captures_end_if_over(struct device *dev);

#endif
