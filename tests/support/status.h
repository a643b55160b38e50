/* Assertions on a kintsu_status. Unlike Check's own, they cost no system call when they hold. */
#ifndef KINTSU_TESTS_STATUS_H
#define KINTSU_TESTS_STATUS_H

#include <kintsu/kintsu.h>

void expect_status(kintsu_status found, kintsu_status status, const char *cause, const char *file,
                   int line);

#define OK(call) expect_status(call, KINTSU_OK, "", __FILE__, __LINE__)

/* The call fails with `status`, and its message contains `cause`. */
#define REFUSED(call, status, cause) expect_status(call, status, cause, __FILE__, __LINE__)

#endif
