/* Pinned host memory in a small and a large heap. No copy may span two of the driver's buffers, so
 * each buffer is a region of its own, and nothing is stitched. All holes are safe. The caller pins
 * and unpins the buffers, and has the lock. */
#ifndef KINTSU_HEAP_PINNED_HEAP_H
#define KINTSU_HEAP_PINNED_HEAP_H

#include "pages.h"

/* One lasting block would keep a whole buffer. So an idle buffer of this size or more is *spared*
 * by requests that are smaller than it by this factor. */
#define LARGE_BUFFER_BYTES (UINT64_C(256) << 20)
#define SPARING_FACTOR 16

struct pinned_buffer {
    uint64_t addr, bytes;
    int device; /* That it was pinned for. */
};

struct pinned_buffers {
    ARRAY(struct pinned_buffer) list;
};

struct pinned_heap {
    struct backing backing;
    struct memory memory;
    struct heaps heaps;
    struct pinned_buffer arriving;
};

/* It is zeroed. Whatever this gives, pinned_heap_destroy undoes it, once no block is left and all
 * idle buffers have been taken out. */
kintsu_status pinned_heap_init(struct pinned_heap *pinned);
void pinned_heap_destroy(struct pinned_heap *pinned);

/* Sets `span` to the best fit, or to NULL. `size` is a multiple of BLOCK_UNIT. A block of 4 KiB or
 * more is aligned to that, as direct I/O needs. */
kintsu_status pinned_heap_take(struct pinned_heap *pinned, uint64_t size, struct span **span);
void pinned_heap_give(struct pinned_heap *pinned, struct span *span);

/* Adds a buffer to the heap that serves `size`, and takes that much of it. */
kintsu_status pinned_heap_grow(struct pinned_heap *pinned, struct pinned_buffer buffer,
                               uint64_t size, struct span **span);

/* Of the buffers that have no block, and that a request of `size` does not spare. */
uint64_t pinned_heap_idle_bytes(const struct pinned_heap *pinned, uint64_t size);

/* Moves those buffers to the end of `idle`. */
kintsu_status pinned_heap_take_idle(struct pinned_heap *pinned, uint64_t size,
                                    struct pinned_buffers *idle);

#endif
