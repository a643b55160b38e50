#include "open.h"

#include "backup.h"
#include "base/host.h"
#include "block.h"
#include "heap/imports.h"
#include "pool.h"
#include "spill.h"
#include "streams.h"
#include "tags.h"

static kintsu_status device_init(struct device *dev) {
    dev->blocks.extras.item_bytes = sizeof(struct block_extra);
    list_init(&dev->holds.list);
    list_init(&dev->holds.quarantine);
    list_init(&dev->backups);
    clocks_init(&dev->clocks, dev->driver);
    captures_init(&dev->captures, dev->index, &dev->clocks);
    views_init(&dev->views, &dev->memory);
    shards_init(&dev->shards, &dev->blocks, &dev->heaps, &dev->clocks);
    TRY(heaps_init(&dev->heaps));
    TRY(streams_init(dev));
    TRY(memory_init(&dev->memory, dev->driver, dev->index, &dev->options));
    return sanitize_is_on(dev) ? sanitizer_init(&dev->sanitizer, &dev->memory) : KINTSU_OK;
}

static void free_records(struct device *dev) {
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (heap->pool) pool_destroy(&dev->captures, heap->pool);
    }
    tags_destroy(&dev->heaps);
    heaps_destroy(&dev->heaps);
    LIST_EACH(stream_clock, clock, &dev->clocks.all, link) {
        clock_destroy(&dev->clocks, clock);
    }
    table_destroy(&dev->blocks.table);
    table_destroy(&dev->streams.attached);
    table_destroy(&dev->streams.by_id);
    slab_destroy(&dev->blocks.extras);
    memory_destroy(&dev->memory);
    host_free(dev);
}

kintsu_status device_create(const struct driver *driver, int index, const struct options *options,
                            struct device **out) {
    struct device *dev = host_alloc_hot(sizeof *dev);
    if (!dev) return KINTSU_ERR_HOST_MEMORY;
    dev->index = index;
    dev->driver = driver;
    dev->options = *options;
    kintsu_status status = device_init(dev);
    if (status == KINTSU_OK)
        *out = dev;
    else
        free_records(dev);
    return status;
}

kintsu_status device_destroy(struct device *dev) {
    kintsu_status status = driver_wait_for(dev->driver, device_users(dev), false);
    device_settle(dev);
    blocks_abandon(dev);
    spill_close(&dev->spill);
    views_destroy_all(&dev->views);
    LIST_EACH(import, import, &dev->memory.imports, link) {
        import_destroy(&dev->memory, import);
    }
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        pages_destroy_all(&dev->memory, heap);
    }
    if (status == KINTSU_OK) status = backups_destroy_all(dev);
    /* If the device may still be running, leaking is the lesser harm. */
    if (status == KINTSU_OK) status = queue_flush(&dev->memory.queue);
    free_records(dev);
    return status;
}
