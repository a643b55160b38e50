/* Runs an action when a signal comes. The handler only wakes a thread of ours, so the action may
 * take locks, and runs even while the program is stuck. Callers take turns. */
#ifndef KINTSU_RECORD_TRIGGER_H
#define KINTSU_RECORD_TRIGGER_H

#include <stdbool.h>

/* Gives 0, EBUSY if the program handles or ignores the signal itself, or another errno. */
int trigger_arm(int signal_number, void (*action)(void));

/* Puts the default back, unless the program has taken the signal since. Waits for the action. */
void trigger_disarm(bool in_forked_child);

#endif
