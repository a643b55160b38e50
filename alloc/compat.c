#include "compat.h"

#include <stddef.h>

bool compat_defers;

static _Thread_local const void *deferred_site;

const void *compat_take_site(void) {
    const void *site = deferred_site;
    deferred_site = NULL;
    return site;
}
