/* What other libraries are told of an address: the *segment* that it lies in, which stands for one
 * allocation of cudaMalloc's, as PyTorch's own segments do.
 *
 * Libraries cache a segment's registration or its mapping in a peer, and then reach buffers by
 * their offsets in it. So segments do not overlap, are wholly mapped, and get another id when they
 * cover other memory. A framework's also begin and end on pages of the host's, which a dma-buf
 * needs:
 *
 * - A large block is a segment of its own, and so is each stretch between such blocks.
 * - Small blocks share host pages, and a graph goes on using the addresses that it has freed into
 *   its pool. There a segment is a whole run of mapped pages. Its start never moves, but its end
 * does.
 *
 * A block of the C calls is exactly its own segment, as with cudaMalloc. */
#ifndef KINTSU_SHARE_SEGMENTS_H
#define KINTSU_SHARE_SEGMENTS_H

#include "device/device.h"

enum segment_kind {
    SEGMENT_BLOCK,     /* One live block. */
    SEGMENT_PAGES,     /* Part of a heap, whatever is live in it. */
    SEGMENT_UNSHARABLE /* Another process's pages, or a view's with no live block. */
};

struct segment {
    uint64_t addr, size;
    /* Of a block, its share_serial. Otherwise, when the youngest mapping was made. */
    uint64_t serial;
    int device;
    enum segment_kind kind;
    uint64_t woke; /* A block keeps its serial through a sleep, but gets other memory. */
};

/* False if the address is not mapped by kintsu, or is dead: outside any block, in a process with no
 * framework. The caller holds no lock. Slow unless the address is a block's first. */
bool segment_find(uint64_t addr, struct segment *segment);

/* The same, for what a handle of the address is to cover. */
bool segment_find_to_share(uint64_t addr, struct segment *segment);

/* The bytes of the block's own segment. */
uint64_t segment_size_of(const struct device *dev, const struct span *block);

/* Differs between segments, and has its top bit set. CUDA's own ids count up from zero. */
uint64_t segment_id(const struct segment *segment);

/* `woke` alone, of the block that starts at `addr`; or zero. The caller holds no lock. */
uint64_t segment_woke(int device, uint64_t addr);

#endif
