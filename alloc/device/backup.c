#include "backup.h"

#include "base/host.h"
#include "base/units.h"

/* Copying a hole of this size takes about as long as starting another copy. */
#define BRIDGED_BYTES (256 * KIB)

static kintsu_status list_at_home(const struct heap *heap, struct stretches *found) {
    LIST_EACH(region, region, &heap->regions, link) {
        struct stretch *last = NULL;
        for (const struct span *span = region->low.next; span->next; span = span->next) {
            if (span_kind(span) == SPAN_GAP) last = NULL;
            if (span_kind(span) == SPAN_GAP || (span_kind(span) != SPAN_BLOCK && !heap->pool))
                continue;
            if (!last || span->addr - (last->addr + last->bytes) > BRIDGED_BYTES) {
                TRY(ARRAY_APPEND(found->list, (struct stretch){.addr = span->addr}));
                last = &found->list.items[found->list.count - 1];
            }
            last->bytes = span_end(span) - last->addr;
        }
    }
    return KINTSU_OK;
}

static int by_address(const void *left, const void *right) {
    const struct stretch *a = left;
    const struct stretch *b = right;
    return (a->addr > b->addr) - (a->addr < b->addr);
}

static kintsu_status list_needed(const struct device *dev, const struct heap *heap,
                                 struct stretches *found) {
    found->list.count = 0;
    TRY(list_at_home(heap, found));
    LIST_EACH(view, view, &dev->views.busy, link) {
        const struct span *block = table_get(&dev->blocks.table, view->addr + view->offset);
        if (block && block_heap(&dev->heaps, block) == heap)
            TRY(ARRAY_APPEND(found->list, (struct stretch){block->addr, block->size, NULL, true}));
    }
    ARRAY_SORT(found->list, by_address);
    return KINTSU_OK;
}

static kintsu_status get_buffer(struct device *dev, struct heap *heap, uint64_t bytes) {
    if (heap->backup && heap->backup->capacity >= bytes) return KINTSU_OK;
    backup_clear(heap, false);
    TRY(backups_collect(dev));
    struct backup *backup = host_alloc(sizeof *backup);
    if (!backup) return KINTSU_ERR_HOST_MEMORY;
    void *buffer = NULL;
    backup->capacity = round_up(bytes, dev->memory.host_page_bytes);
    kintsu_status status = dev->driver->pin(dev->driver->ctx, dev->index, backup->capacity,
                                            PINNED_FOR_KINTSU, &buffer);
    if (status != KINTSU_OK) host_free(backup);
    TRY(status);
    backup->buffer = buffer;
    backup->heap = heap;
    heap->backup = backup;
    list_append(&dev->backups, &backup->link);
    return KINTSU_OK;
}

kintsu_status backup_prepare(struct device *dev, struct heap *heap) {
    struct stretches needed = {0};
    uint64_t bytes = 0;
    kintsu_status status = list_needed(dev, heap, &needed);
    for (size_t i = 0; i < needed.list.count; i++)
        bytes += needed.list.items[i].bytes;
    if (status == KINTSU_OK && bytes) status = get_buffer(dev, heap, bytes);
    if (status != KINTSU_OK || !bytes) {
        host_free(needed.list.items);
        return status;
    }
    char *host = heap->backup->buffer;
    for (size_t i = 0; i < needed.list.count; host += needed.list.items[i++].bytes)
        needed.list.items[i].host = host;
    backup_clear(heap, true);
    heap->backup->saved = needed;
    return KINTSU_OK;
}

/* The index of the first that ends after `addr`. */
static size_t saved_index(const struct backup *backup, uint64_t addr) {
    return ARRAY_COUNT_BEFORE(backup->saved.list, item->addr + item->bytes <= addr);
}

static kintsu_status add_overlaps(const struct backup *backup, const struct stretch *needed,
                                  struct stretches *copies) {
    uint64_t end = needed->addr + needed->bytes;
    for (size_t i = saved_index(backup, needed->addr); i < backup->saved.list.count; i++) {
        struct stretch copy = backup->saved.list.items[i];
        if (copy.addr >= end) break;
        uint64_t lead = excess(needed->addr, copy.addr);
        copy.bytes = min_u64(copy.bytes, end - copy.addr) - lead;
        copy.addr += lead;
        copy.host += lead;
        TRY(ARRAY_APPEND(copies->list, copy));
    }
    return KINTSU_OK;
}

kintsu_status backup_list_copies(const struct device *dev, const struct heap *heap,
                                 struct stretches *copies) {
    copies->list.count = 0;
    if (!heap->backup) return KINTSU_OK;
    struct stretches needed = {0};
    kintsu_status status = list_needed(dev, heap, &needed);
    for (size_t i = 0; status == KINTSU_OK && i < needed.list.count; i++)
        status = add_overlaps(heap->backup, &needed.list.items[i], copies);
    host_free(needed.list.items);
    return status;
}

char *backup_find(const struct heap *heap, uint64_t addr, uint64_t bytes) {
    const struct backup *backup = heap->backup;
    size_t index = backup ? saved_index(backup, addr) : 0;
    if (!backup || index == backup->saved.list.count) return NULL;
    const struct stretch *saved = &backup->saved.list.items[index];
    return saved->addr <= addr && bytes <= saved->addr + saved->bytes - addr
               ? saved->host + (addr - saved->addr)
               : NULL;
}

void backup_clear(struct heap *heap, bool keep_buffer) {
    struct backup *backup = heap->backup;
    if (!backup) return;
    host_free(backup->saved.list.items);
    backup->saved = (struct stretches){0};
    if (keep_buffer) return;
    backup->heap = NULL;
    heap->backup = NULL;
}

kintsu_status backups_collect(struct device *dev) {
    LIST_EACH(backup, backup, &dev->backups, link) {
        if (backup->heap) continue;
        /* After a failure, copies may still be running. */
        TRY(dev->driver->drain(dev->driver->ctx, dev->index));
        TRY(dev->driver->unpin(dev->driver->ctx, dev->index, backup->buffer, backup->capacity));
        list_remove(&backup->link);
        host_free(backup);
    }
    return KINTSU_OK;
}

kintsu_status backups_destroy_all(struct device *dev) {
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        backup_clear(heap, false);
    }
    return backups_collect(dev);
}

uint64_t backups_bytes(const struct device *dev) {
    uint64_t bytes = 0;
    LIST_EACH(backup, backup, &dev->backups, link) {
        bytes += backup->capacity;
    }
    return bytes;
}
