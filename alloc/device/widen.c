#include "widen.h"

#include "place.h"
#include "release.h"

#define GROWTH_DIVISOR 8 /* Of the small heap. */

/* Small blocks that outlive a burst pin their pages. So the small heap gets no more spare room than
 * it has in use, and the large heap alone must still hold the most that was ever live. */
static bool may_widen(const struct device *dev, uint64_t bytes) {
    const struct heap *small = &dev->heaps.main[HEAP_SMALL];
    uint64_t spare = 0;
    LIST_EACH(free_list, list, &small->lists, heap_link) {
        spare += list->free_bytes;
    }
    return !small->is_asleep && spare <= small->mapped_bytes / 2 &&
           dev->memory.reserved <= dev->memory.limit &&
           dev->heaps.main[HEAP_LARGE].mapped_bytes >= blocks_demand(&dev->blocks, 0) + 2 * bytes;
}

static kintsu_status widen(struct device *dev, uint64_t size) {
    struct memory *memory = &dev->memory;
    struct heap *small = &dev->heaps.main[HEAP_SMALL];
    uint64_t wanted = max_u64(small->mapped_bytes / GROWTH_DIVISOR, memory->info.granularity);
    bool is_done_already = free_list_fit_quickly(small->safe, round_up(size, BLOCK_UNIT));
    if (is_done_already || !may_widen(dev, wanted)) return KINTSU_OK;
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
