/* A heap's *backup* is the pinned buffer that has its contents while it sleeps.
 *
 * Each block lies in it in one piece, and a stitched one is copied through its view. Holes are left
 * out, except in a pool, whose graphs use what is free. Unpinning waits for the device, so no
 * request and no free does that: a backup outlives its heap until backups_collect. */
#ifndef KINTSU_DEVICE_BACKUP_H
#define KINTSU_DEVICE_BACKUP_H

#include "device.h"

/* Device addresses that are copied together. */
struct stretch {
    uint64_t addr, bytes;
    char *host;
    bool is_stitched;
};

struct stretches {
    ARRAY(struct stretch) list;
};

struct backup {
    struct heap *heap; /* NULL once it is no longer wanted. */
    char *buffer;
    uint64_t capacity;
    struct stretches saved; /* In address order. Empty unless the heap sleeps with its contents. */
    struct link link;
};

/* Sees to a buffer, and lays out where the heap's contents are to go. */
kintsu_status backup_prepare(struct device *dev, struct heap *heap);

/* What to copy: the parts of `saved` that are still needed, in address order. */
kintsu_status backup_list_copies(const struct device *dev, const struct heap *heap,
                                 struct stretches *copies);

/* Where a sleeping heap has the bytes of that range, or NULL. */
char *backup_find(const struct heap *heap, uint64_t addr, uint64_t bytes);

/* Forgets the contents, and unless `keep_buffer` leaves the buffer to backups_collect. */
void backup_clear(struct heap *heap, bool keep_buffer);

/* Unpins the buffers that no heap wants. */
kintsu_status backups_collect(struct device *dev);
kintsu_status backups_destroy_all(struct device *dev);

uint64_t backups_bytes(const struct device *dev);

#endif
