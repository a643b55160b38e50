/* Other processes' pages, mapped side by side in this one. */
#ifndef KINTSU_IMPORTS_H
#define KINTSU_IMPORTS_H

#include "device.h"

struct import {
    uint64_t addr, reserved_bytes, mapped_bytes;
    uint64_t closed_at; /* On the device's `ticks`; zero while it is open. */
    ARRAY(struct page) pages;
    struct link link;
};

kintsu_status import_create(struct device *dev, uint64_t bytes, struct import **out);

/* Maps the next page, for the device and its peers. The caller keeps the descriptor. */
kintsu_status import_add_page(struct device *dev, struct import *import, int fd, uint64_t bytes);

/* No queued work uses it. */
void import_destroy(struct device *dev, struct import *import);

/* Closes the import at `addr`, and collects. */
kintsu_status import_close(struct device *dev, uint64_t addr);

/* Drops the lock to wait for the devices, and destroys the closed ones. Not during a capture. */
kintsu_status imports_collect(struct device *dev);

kintsu_status imports_set_access(struct device *dev, uint64_t mask);
void imports_destroy_all(struct device *dev);

#endif
