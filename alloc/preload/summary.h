/* What a process says at its exit under `kintsu run`. */
#ifndef KINTSU_PRELOAD_SUMMARY_H
#define KINTSU_PRELOAD_SUMMARY_H

/* Says nothing if kintsu had no part. Calls no driver, and gives up on whatever stays locked. */
void summary_print(void);

#endif
