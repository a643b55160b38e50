#include "status.h"

#include <check.h>
#include <string.h>

void expect_status(kintsu_status found, kintsu_status status, const char *cause, const char *file,
                   int line) {
    const char *message = found == KINTSU_OK ? "" : kintsu_last_error();
    if (found == status && strstr(message, cause)) return;
    ck_abort_msg("%s:%d: expected %s \"%s\", but got %s \"%s\"", file, line,
                 kintsu_status_name(status), cause, kintsu_status_name(found), message);
}
