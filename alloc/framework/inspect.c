/* What a framework sees of the heap. */
#include "device/backup.h"
#include "device/pending.h"
#include "device/sheet.h"
#include "device/spill.h"
#include "origin.h"
#include "process/core.h"

uint64_t kintsu_framework_devices(void) {
    return core_open_mask();
}

struct walk {
    kintsu_piece_visitor visit;
    void *user;
};

static void show(const struct walk *walk, kintsu_piece piece) {
    walk->visit(&piece, walk->user);
}

static kintsu_status walk_device(struct device *dev, void *data) {
    const struct walk *walk = data;
    if (dev->holds.count) pending_poll_quietly(dev, SCOPE_STREAMS);
    EACH_AWAKE_BLOCK(block, dev)
    show(walk, piece_of_block(dev, block, KINTSU_PIECE_LIVE));
    LIST_EACH(block_extra, extra, &dev->holds.list, hold) {
        show(walk, piece_of_block(dev, extra->block, KINTSU_PIECE_HELD));
    }
    LIST_EACH(heap, heap, &dev->heaps.all, link) {
        if (heap->is_asleep) continue;
        LIST_EACH(region, region, &heap->regions, link) {
            for (const struct span *span = region->low.next; span->next; span = span->next)
                if (span_kind(span) == SPAN_FREE)
                    show(walk,
                         piece_of_range(dev, heap, KINTSU_PIECE_FREE, span->addr, span->size));
        }
    }
    show(walk, (kintsu_piece){.kind = KINTSU_PIECE_END, .device = dev->index});
    return KINTSU_OK;
}

kintsu_status kintsu_framework_walk(int device, kintsu_piece_visitor visit, void *user) {
    return core_if_open(&device, walk_device, &(struct walk){visit, user});
}

kintsu_status kintsu_framework_list(uint64_t after, kintsu_piece *blocks, size_t capacity,
                                    size_t *count) {
    *count = 0;
    TRY(core_usable());
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        EACH_AWAKE_BLOCK(block, dev) {
            const struct origin *origin = block_origin(block);
            if (!origin || origin->serial <= after) continue;
            if (*count < capacity) blocks[*count] = piece_of_block(dev, block, KINTSU_PIECE_LIVE);
            ++*count;
        }
    }
    return KINTSU_OK;
}

kintsu_spare kintsu_framework_spare(int device) {
    struct device *dev = device >= 0 && device < MAX_DEVICES ? core_device(device) : NULL;
    if (!dev) return (kintsu_spare){0};
    DEVICE_LOCKED(dev);
    kintsu_spare spare = sheet_spare(dev);
    spare.headroom = spill_headroom(dev);
    return spare;
}

kintsu_status kintsu_framework_between_events(int device, void (*action)(void *user), void *user) {
    if (core_is_interrupted()) return core_usable();
    core_lock(); /* So that a device that is not open stays so. */
    struct device *dev = device >= 0 && device < MAX_DEVICES ? core_device(device) : NULL;
    if (!dev) action(user);
    core_unlock();
    if (!dev) return KINTSU_OK;
    DEVICE_LOCKED(dev);
    action(user);
    return KINTSU_OK;
}

bool kintsu_framework_is_tagging(void) {
    return core_tag() != NULL;
}

bool kintsu_framework_find_backup(const void *ptr, size_t bytes, void **backup) {
    *backup = NULL;
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        const struct span *block = block_containing(&dev->blocks, (uintptr_t)ptr);
        if (!block) continue;
        const struct heap *heap = block_heap(&dev->heaps, block);
        *backup = backup_find(heap, (uintptr_t)ptr, bytes);
        return true;
    }
    return false;
}
