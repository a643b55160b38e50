/* What samples/c.kintsu recorded, on a simulated device of 256 MiB. A change here makes that file
 * and a new recording differ. */
#include "internal.h"

#include <stdlib.h>

static void must(kintsu_status status) {
    if (status != KINTSU_OK) exit(1);
}

/* Leaves 110 MiB live, stitched from three holes. */
static void stitch(void) {
    void *row[6];
    void *stitched;
    for (int i = 0; i < 6; i++)
        must(kintsu_malloc(&row[i], 40 * MIB));
    for (int i = 0; i < 6; i += 2)
        must(kintsu_free(row[i]));
    must(kintsu_malloc(&stitched, 110 * MIB));
    for (int i = 1; i < 6; i += 2)
        must(kintsu_free(row[i]));
}

static void hold_for_another_stream(struct sim *sim) {
    kintsu_stream own = sim_stream_create(sim, 0, false);
    kintsu_stream other = sim_stream_create(sim, 0, false);
    void *block;
    must(kintsu_malloc_async(&block, 1000, own));
    must(kintsu_record_stream(block, other));
    must(kintsu_free_async(block, own));
    sim_finish_all(sim);
}

static void use_a_pool(void) {
    kintsu_request request = {.struct_size = sizeof request, .size = 4 * MIB};
    void *block;
    must(kintsu_pool_create(0, &request.pool));
    must(kintsu_allocate(&block, &request));
    must(kintsu_free(block));
    must(kintsu_pool_release(request.pool));
}

int main(void) {
    struct sim *sim = sim_create(&(struct sim_config){.capacity_bytes = 256 * MIB});
    sim_set_device(sim, 0);
    must(core_reset(sim_driver(sim)));
    must(kintsu_set_option("record_depth", "1"));
    must(kintsu_recording_start("c.kintsu"));
    stitch();
    hold_for_another_stream(sim);
    use_a_pool();
    must(kintsu_trim(0, 0, NULL));
    void *leaked;
    for (int step = 0; step < 6; step++) {
        must(kintsu_malloc(&leaked, 3 * MIB));
        kintsu_recording_mark_step();
    }
    must(kintsu_recording_snapshot());
    return kintsu_malloc(&leaked, 200 * MIB) != KINTSU_ERR_NO_MEMORY;
}
