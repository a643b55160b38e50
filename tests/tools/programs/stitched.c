/* Leaves three holes of 40 MiB on a simulated device, and then asks for 110 MiB, which it keeps. */
#include "internal.h"

int main(void) {
    struct sim *sim = sim_create(&(struct sim_config){.capacity_bytes = 256 * MIB});
    sim_set_device(sim, 0);
    void *blocks[6];
    bool failed = core_reset(sim_driver(sim)) != KINTSU_OK;
    for (int i = 0; i < 6 && !failed; i++)
        failed = kintsu_malloc(&blocks[i], 40 * MIB) != KINTSU_OK;
    for (int i = 0; i < 6 && !failed; i += 2)
        failed = kintsu_free(blocks[i]) != KINTSU_OK;
    return failed || kintsu_malloc(&blocks[0], 110 * MIB) != KINTSU_OK;
}
