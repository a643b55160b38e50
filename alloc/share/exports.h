/* Which pages a handle stands for. The device's lock is held. */
#ifndef KINTSU_SHARE_EXPORTS_H
#define KINTSU_SHARE_EXPORTS_H

#include "ipc_handle.h"
#include "segments.h"

/* These two fill in the handle's fields from `address` on. */
kintsu_status share_describe_block(struct device *dev, struct span *block,
                                   struct ipc_handle *ipc_handle);
kintsu_status share_describe_pages(const struct device *dev, const struct segment *segment,
                                   struct ipc_handle *ipc_handle);

/* Answers for what starts `position` bytes into the handle's pages. Sets `fd` for a page. */
kintsu_status share_export(struct device *dev, const struct ipc_handle *ipc_handle,
                           uint64_t position, struct ipc_reply *reply, int *fd);

/* A library has prepared the memory at `addr` for RDMA. The caller holds no lock. */
void share_note_registration(uint64_t addr);

#endif
