/* The public calls for tags, sleeping and waking. */
#ifndef KINTSU_API_SLEEP_H
#define KINTSU_API_SLEEP_H

/* For core_reset, once no device is open. */
void sleep_forget_tags(void);

#endif
