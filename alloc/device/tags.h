/* What is allocated under a *tag* lies in a small and a large heap of that tag's own, so that its
 * pages can sleep alone. Such a pair stitches as the main one does, but has no fast path. Idle
 * pages pass from one pair to another through the driver, when the device is full. */
#ifndef KINTSU_DEVICE_TAGS_H
#define KINTSU_DEVICE_TAGS_H

#include "heap/heap.h"

/* The first pair of the tag that is awake, or else a new one. So requests go on while older memory
 * of their tag sleeps. NULL is the main pair's tag. A pair lasts as long as the device. */
kintsu_status tags_get_pair(struct heaps *heaps, const char *tag, struct heap **pair);

/* None of their heaps has regions. */
void tags_destroy(struct heaps *heaps);

#endif
