#include "failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[FAILURE_CAPACITY];

const char *kintsu_compute_last_error(void) {
    return message;
}

void failure_set(const char *format, ...) {
    char text[sizeof message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, sizeof message);
}

kintsu_status from_kintsu(kintsu_status status) {
    return status == KINTSU_OK ? status : FAIL(status, "%s", kintsu_last_error());
}

static kintsu_status size_of(const void *theirs, const char *type, uint32_t *size) {
    if (!theirs) return FAIL(KINTSU_ERR_ARGUMENT, "the %s is NULL", type);
    memcpy(size, theirs, sizeof *size);
    if (*size >= 8 && *size <= 4096) return KINTSU_OK;
    return FAIL(KINTSU_ERR_ARGUMENT, "struct_size is %u: set it to sizeof(%s)", *size, type);
}

kintsu_status read_sized(void *own, size_t own_size, const void *theirs, const char *type) {
    uint32_t size;
    CHECK(size_of(theirs, type, &size));
    memset(own, 0, own_size);
    memcpy(own, theirs, size < own_size ? size : own_size);
    return KINTSU_OK;
}

kintsu_status write_sized(void *theirs, const void *own, size_t own_size, const char *type) {
    uint32_t size;
    CHECK(size_of(theirs, type, &size));
    memset(theirs, 0, size);
    memcpy(theirs, own, size < own_size ? size : own_size);
    memcpy(theirs, &size, sizeof size);
    return KINTSU_OK;
}
