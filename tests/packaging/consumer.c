/* A strict C11 program, on a machine with no visible GPU. */
#include <kintsu/kintsu.h>

#include <stdio.h>
#include <string.h>

/* The library has internal functions of these names, which must not clash with a program's. */
int units, error_set, host_alloc;

int main(void) {
    void *ptr = &ptr;
    kintsu_request request = {.struct_size = sizeof request, .size = 1};
    bool as_expected = kintsu_malloc(&ptr, 1) == KINTSU_ERR_NO_DRIVER && !ptr &&
                       kintsu_malloc_async(&ptr, 1, NULL) == KINTSU_ERR_NO_DRIVER &&
                       kintsu_allocate(&ptr, &request) == KINTSU_ERR_NO_DRIVER &&
                       strcmp(kintsu_version(), KINTSU_VERSION) == 0;
    (void)puts(kintsu_last_error());
    return as_expected ? 0 : 1;
}
