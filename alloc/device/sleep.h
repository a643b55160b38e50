/* Sleeping and waking. A sleeping heap keeps its addresses and its blocks, but its pages are
 * nowhere.
 *
 * It serves no request, and counts in neither `reserved` nor the live bytes. Its blocks may be
 * freed, as safe at once. The two heaps of a pair sleep together, since views join their pages.
 *
 * A heap is marked as asleep once all its copies to the host are queued, and as awake once all the
 * copies back have ended. In between the backup is whole, so a failure of the driver at any point
 * leaves either a heap that was never touched or one that can be woken.
 *
 * A NULL tag means all heaps but the one on the host. */
#ifndef KINTSU_DEVICE_SLEEP_H
#define KINTSU_DEVICE_SLEEP_H

#include "device.h"

/* Refuses while a capture is under way. */
kintsu_status sleep_check_captures(struct device *dev);

/* Waits without the lock, so that holds end and the later wait under the lock is short. */
kintsu_status sleep_settle(struct device *dev, const char *tag);

/* Refuses what cannot sleep safely, and changes nothing. */
kintsu_status sleep_check(const struct device *dev, const char *tag);

/* Waits for the devices, and gives back the idle pages. With `keeps` it pins the backups. The lock
 * is then held until sleep_commit or sleep_cancel. */
kintsu_status sleep_prepare(struct device *dev, const char *tag, bool keeps);
kintsu_status sleep_commit(struct device *dev, const char *tag);
void sleep_cancel(struct device *dev, const char *tag);

/* What waking would reserve. */
uint64_t sleep_bytes(const struct device *dev, const char *tag);

/* Lets go of the pages and the backups that freed blocks have left. May wait for the device, and so
 * does nothing during a capture. */
kintsu_status sleep_collect(struct device *dev);

/* The caller has seen to the limit. After a failure all that slept still does. */
kintsu_status sleep_wake(struct device *dev, const char *tag, bool keeps_backups);

/* Appends a line to the message of a request that found no memory, if anything sleeps. */
void sleep_explain(const struct device *dev);

#endif
