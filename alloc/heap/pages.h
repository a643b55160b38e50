/* A heap's address space and physical pages: growing, and giving back. */
#ifndef KINTSU_HEAP_PAGES_H
#define KINTSU_HEAP_PAGES_H

#include "base/options.h"
#include "driver/queue.h"
#include "holes.h"

struct extent {
    uint64_t start, end;
};

/* One reservation of addresses. A heap takes another when no gap in those it has is large enough,
 * so nothing depends on how much the system grants at once. */
struct region {
    struct span low, high; /* Its edges. */
    struct link link;

    /* For a backing. */
    uint64_t malloc_addr;
    int device;      /* That pinned it. */
    void *nvtx_heap; /* NULL if the sanitizer does not check inside it. */
};

/* Where to map new pages, and how many bytes at least. */
struct growth {
    struct span *gap; /* NULL asks for a new region. */
    uint64_t addr, bytes;
    uint64_t alignment;
    uint64_t request;    /* The size that it is for. */
    uint64_t block_addr; /* Where the request then fits. */
};

/* Memory that is not mapped page by page. Each of its regions comes with its memory, and counts as
 * a single page. */
struct backing {
    /* Allocates for the growth, and for more if `room` is ample. */
    kintsu_status (*take_region)(struct backing *backing, const struct heap *heap,
                                 const struct growth *growth, uint64_t room, struct region *region,
                                 struct extent *range);
    /* Only queues the driver call. */
    void (*give_back_region)(struct backing *backing, const struct region *region);
};

/* What one device's heaps have from the driver, and may have. */
struct memory {
    struct driver_queue queue;
    struct driver_device info;
    const struct options *options;
    struct backing *backing; /* NULL for mapped pages. */
    uint64_t host_page_bytes;
    uint64_t reserved;    /* The bytes of the pages of all heaps but HEAP_HOST. */
    uint64_t off_device;  /* The bytes of any heap's pages that are not on the device. */
    uint64_t limit;       /* UINT64_MAX for none. */
    uint64_t access_mask; /* This device and its enabled peers. */
    uint64_t births;      /* Orders the making of pages, views and handles for other processes. */
    struct link imports;  /* Other processes' pages. */
    struct holes holes;   /* Scratch. */
};

/* Opens the device. Whatever this gives, memory_destroy undoes it. */
kintsu_status memory_init(struct memory *memory, const struct driver *driver, int device,
                          const struct options *options);
void memory_destroy(struct memory *memory);

/* The least growth after which `size` fits in one hole of a gathered free list. */
struct growth pages_plan_extension(const struct memory *memory, const struct free_list *list,
                                   uint64_t size, uint64_t alignment);

/* How far into the gap new pages may go. */
uint64_t pages_gap_end(const struct memory *memory, const struct heap *heap,
                       const struct span *gap);

/* Growth by `bytes`, wherever there is room. */
struct growth pages_plan_anywhere(const struct memory *memory, const struct heap *heap,
                                  uint64_t bytes, uint64_t request);

/* How much the device has free. Where it shares the host's memory, the driver's figure leaves out
 * what the kernel could reclaim, so `wanted` is tried before a lower figure is believed. */
kintsu_status pages_device_room(struct memory *memory, uint64_t wanted, uint64_t *room);

/* Maps pages for the plan, no more than `room` bytes, and puts them on the free list as safe.
 * Updates the plan to what was done; `gap` is then a span from which heap_carve can reach it. All
 * or nothing: when the device runs out, `room` drops to what it could give. */
kintsu_status pages_grow(struct memory *memory, struct free_list *list, struct growth *growth,
                         uint64_t *room);

struct new_pages {
    kintsu_status status;
    uint64_t bytes;
    size_t first, place; /* In the heap's array: where they are, and where they belong. */
};

/* pages_grow in three steps, for memory with no backing. The second calls the driver, and reads no
 * span but the gap. The third undoes it unless `status` is KINTSU_OK. The first uses a spare span,
 * and the third up to two. */
kintsu_status pages_prepare(struct memory *memory, struct heap *heap, struct growth *growth,
                            uint64_t room);
struct new_pages pages_make(struct memory *memory, struct heap *heap, const struct growth *growth,
                            uint64_t room);
kintsu_status pages_publish(struct memory *memory, struct free_list *list, struct growth *growth,
                            struct new_pages made, uint64_t *room);

/* Gives back whole pages that are safe and lie in one hole of `free list` or the safe free list.
 * `from` is as for heap_carve. Uses up to two spare spans. No view has them. Only queues the driver
 * calls. */
void pages_release(struct memory *memory, struct free_list *list, struct span *from, uint64_t addr,
                   uint64_t bytes);

/* Queues the unmapping and the release of each. No queued work may still use them. */
void pages_give_back(struct memory *memory, const struct page *pages, size_t count);

void pages_destroy_all(struct memory *memory, struct heap *heap);

/* The region with a byte at `addr`, or NULL. */
struct region *pages_region_at(const struct heap *heap, uint64_t addr);

/* The span of the heap's regions that holds `addr`, or NULL. Slow. */
struct span *pages_span_at(const struct heap *heap, uint64_t addr);

/* The page with a byte at `addr`, which is mapped. */
struct page *pages_find(const struct heap *heap, uint64_t addr);

/* The first page that ends after `addr`, or NULL. */
struct page *pages_from(const struct heap *heap, uint64_t addr);

struct page_run {
    struct page *first;
    uint64_t end;
};

/* All the adjacent pages around `addr`, which is mapped. */
struct page_run pages_run_at(const struct heap *heap, uint64_t addr);

/* From the first page boundary in the mapped range to the last; with none, start > end. */
struct extent pages_inside(const struct heap *heap, uint64_t start, uint64_t end);

static inline uint64_t extent_size(struct extent extent) {
    return excess(extent.end, extent.start);
}

/* Grants the devices in `mask` access to each of those pages, at its home. */
kintsu_status pages_set_access(struct memory *memory, const struct page *pages, size_t count,
                               uint64_t mask);

/* Maps a new handle at the page's address. On failure the handle is released. */
kintsu_status pages_map(struct memory *memory, const struct page *page);

/* A new file descriptor for the page, which the caller closes. */
kintsu_status pages_export(struct memory *memory, struct page *page, int *fd);

#endif
