#include "widen.h"

#include "place.h"
#include "release.h"

#define GROWTH_DIVISOR 8 /* Of the small heap. */

static kintsu_status widen(struct device *dev, uint64_t size) {
    struct memory *memory = &dev->memory;
    struct heap *small = &dev->heaps.main[HEAP_SMALL];
    uint64_t wanted = max_u64(small->mapped_bytes / GROWTH_DIVISOR, memory->info.granularity);
    /* Another thread may have done it already. And pages that large blocks have needed before are
     * better left where they are. */
    if (free_list_fit_quickly(small->safe, round_up(size, BLOCK_UNIT)) ||
        memory->reserved > memory->limit ||
        memory->reserved < blocks_demand(&dev->blocks, 0) + 2 * wanted)
        return KINTSU_OK;
    uint64_t released = 0;
    TRY(release_idle_pages(dev, &dev->heaps.main[HEAP_LARGE], wanted, &released));
    if (!released) return KINTSU_OK;
    TRY(place_reserve_records(dev));
    struct growth growth = pages_plan_anywhere(memory, small, released, SMALL_BLOCK_BYTES);
    TRY(place_grow(dev, small->safe, &growth, &released));
    shards_resume(&dev->shards);
    return KINTSU_OK;
}

void widen_small_heap(struct device *dev, uint64_t size) {
    DEVICE_LOCKED(dev);
    error_mute();
    (void)widen(dev, size);
    error_unmute();
    queue_flush_quietly(&dev->memory.queue);
}
