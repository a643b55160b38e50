/* The captures that a framework announces. Each keeps the device's gate shut. */
#ifndef KINTSU_FRAMEWORK_CAPTURES_H
#define KINTSU_FRAMEWORK_CAPTURES_H

#include "../device.h"

/* PyTorch never announces the end of a capture that failed. So once a capture has been seen, and
 * none is to be seen any more, this ends all but the foreign ones. */
kintsu_status captures_end_if_over(struct device *dev);

#endif
