/* Keeps the program alive when a mapped page of the recording is gone.
 *
 * Storing there raises SIGBUS: after someone truncates the file, after a disk error, or when a file
 * system has no room for a page that it has since shared with a copy. The handler then puts plain
 * memory in the mapping's place. Any other SIGBUS goes on to whoever had it before. Callers take
 * turns, and there is one guarded mapping at a time. */
#ifndef KINTSU_RECORD_GUARD_H
#define KINTSU_RECORD_GUARD_H

#include <stdbool.h>
#include <stddef.h>

void guard_begin(void);

/* Puts back what there was, unless the program has taken the signal since. */
void guard_end(void);

/* NULL for none. */
void guard_watch(void *mapping, size_t bytes);

/* Whether stores have been lost since guard_begin. */
bool guard_has_tripped(void);

#endif
