#include <kintsu/kintsu.h>

#include <stdio.h>

int main(void) {
    void *block;
    kintsu_stats stats = {.struct_size = sizeof stats};
    if (kintsu_malloc(&block, 5 << 20) != KINTSU_OK || kintsu_get_stats(0, &stats) != KINTSU_OK ||
        kintsu_free(block) != KINTSU_OK) {
        (void)puts(kintsu_last_error());
        return 1;
    }
    (void)printf("%d MiB\n", (int)(stats.now.requested >> 20));
    return 0;
}
