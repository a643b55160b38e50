#include "pages.h"

#include "base/address_space.h"
#include "base/host.h"
#include "base/units.h"

#include <string.h>
#include <unistd.h>

/* A new page is about this share of its heap: small jobs stay tight, large ones need few handles.
 */
#define PAGES_PER_HEAP 512

/* Nor is it more than this share of the request. A hole wastes up to a page at each end, and the
 * holes that a request leaves are about its own size. */
#define PAGES_PER_REQUEST 8

/* A view costs by the page, so the bulk of a large request gets pages of up to this share of it
 * even in a small heap. What they waste matters only against the capacity, which takes the heap's
 * place as their bound. */
#define BULK_PAGES_PER_REQUEST 16

/* There may be thousands of pools and tags, and address space is finite too. */
#define POOL_REGION_BYTES (8 * GIB)
#define REGIONS_PER_ADDRESS_SPACE 8

kintsu_status memory_init(struct memory *memory, const struct driver *driver, int device,
                          const struct options *options) {
    *memory = (struct memory){.queue = {.driver = driver, .device = device},
                              .options = options,
                              .host_page_bytes = (uint64_t)sysconf(_SC_PAGESIZE),
                              .limit = options_limit(options),
                              .access_mask = bit(device)};
    list_init(&memory->imports);
    return driver->open_device(driver->ctx, device, &memory->info);
}

void memory_destroy(struct memory *memory) {
    host_free(memory->holes.list.items);
    host_free(memory->queue.entries.items);
}

/* The index of the first page that ends after `addr`. */
static size_t page_index(const struct heap *heap, uint64_t addr) {
    return ARRAY_COUNT_BEFORE(heap->pages, item->addr + item->size <= addr);
}

struct page *pages_from(const struct heap *heap, uint64_t addr) {
    size_t index = page_index(heap, addr);
    return index < heap->pages.count ? &heap->pages.items[index] : NULL;
}

struct page *pages_find(const struct heap *heap, uint64_t addr) {
    struct page *page = pages_from(heap, addr);
    KINTSU_ASSERT(page && page->addr <= addr);
    return page;
}

struct extent pages_inside(const struct heap *heap, uint64_t start, uint64_t end) {
    const struct page *first = pages_find(heap, start);
    const struct page *last = pages_find(heap, end - 1);
    return (struct extent){first->addr == start ? start : first->addr + first->size,
                           last->addr + last->size == end ? end : last->addr};
}

struct page_run pages_run_at(const struct heap *heap, uint64_t addr) {
    struct page *first = &heap->pages.items[page_index(heap, addr)];
    struct page *last = first;
    const struct page *end = heap->pages.items + heap->pages.count;
    while (first > heap->pages.items && first[-1].addr + first[-1].size == first->addr)
        first--;
    while (last + 1 < end && last->addr + last->size == last[1].addr)
        last++;
    return (struct page_run){first, last->addr + last->size};
}

/* ---- Regions ---- */

static void make_gap(struct heap *heap, struct span *span) {
    span->tag = tag_make(SPAN_GAP, 0, 0);
    list_append(&heap->gaps, &span->gap_link);
}

static uint64_t region_size(const struct region *region) {
    return region->high.addr - region->low.addr;
}

struct region *pages_region_at(const struct heap *heap, uint64_t addr) {
    LIST_EACH(region, region, &heap->regions, link) {
        if (addr - region->low.addr < region_size(region)) return region;
    }
    return NULL;
}

struct span *pages_span_at(const struct heap *heap, uint64_t addr) {
    struct region *region = pages_region_at(heap, addr);
    struct span *span = region ? &region->low : NULL;
    while (span && span_end(span) <= addr)
        span = span->next;
    return span;
}

static kintsu_status reserve_addresses(struct memory *memory, const struct heap *heap,
                                       const struct growth *growth, struct extent *range) {
    uint64_t unit = memory->info.granularity;
    bool is_modest = heap->pool || (heap->index == HEAP_SMALL && !heap_is_main(heap));
    uint64_t bytes =
        is_modest ? POOL_REGION_BYTES + heap->mapped_bytes : 2 * memory->info.total_bytes;
    /* A region that only just fitted would leave the program's own malloc nothing. */
    bytes = min_u64(bytes, address_space_left() / REGIONS_PER_ADDRESS_SPACE);
    bytes = max_u64(round_up(bytes, unit), growth->bytes);
    uint64_t addr = 0;
    kintsu_status status;
    bool halved = false;
    while ((status = queue_reserve(&memory->queue, bytes, max_u64(growth->alignment, unit),
                                   &addr)) == KINTSU_ERR_HOST_MEMORY &&
           bytes > growth->bytes) {
        /* Addresses are scarce, so leave some for the other heap and for views. */
        uint64_t half = halved ? bytes / 2 : min_u64(bytes / 2, GIB + heap->mapped_bytes / 4);
        bytes = max_u64(round_down(half, unit), growth->bytes);
        halved = true;
    }
    *range = (struct extent){addr, addr + bytes};
    return status;
}

/* Uses a spare span. */
static kintsu_status region_create(struct memory *memory, struct heap *heap, struct growth *growth,
                                   uint64_t room) {
    struct region *region = host_alloc(sizeof *region);
    if (!region) return KINTSU_ERR_HOST_MEMORY;
    struct extent range;
    kintsu_status status =
        memory->backing
            ? memory->backing->take_region(memory->backing, heap, growth, room, region, &range)
            : reserve_addresses(memory, heap, growth, &range);
    if (status != KINTSU_OK) {
        host_free(region);
        return status;
    }
    uint64_t addr = range.start;
    uint64_t bytes = extent_size(range);
    struct span *gap = slab_take(heap->spans);
    uint64_t edge = tag_make(SPAN_EDGE, 0, 0);
    *gap = (struct span){.addr = addr, .size = bytes, .prev = &region->low, .next = &region->high};
    region->low = (struct span){.addr = addr, .next = gap, .tag = edge};
    region->high = (struct span){.addr = addr + bytes, .prev = gap, .tag = edge};
    make_gap(heap, gap);

    struct link *place = &heap->regions;
    LIST_EACH(region, other, &heap->regions, link) {
        if (place == &heap->regions && other->low.addr > addr) place = &other->link;
    }
    list_append(place, &region->link);
    growth->gap = gap;
    growth->addr = growth->block_addr = addr;
    return KINTSU_OK;
}

static void region_destroy(struct memory *memory, struct region *region) {
    if (memory->backing)
        memory->backing->give_back_region(memory->backing, region);
    else
        queue_unreserve(&memory->queue, region->low.addr, region_size(region));
    list_remove(&region->link);
    host_free(region);
}

static void drop_region_if_empty(struct memory *memory, struct heap *heap, struct span *gap) {
    if (span_kind(gap->prev) != SPAN_EDGE || span_kind(gap->next) != SPAN_EDGE) return;
    _Static_assert(offsetof(struct region, low) == 0, "the low edge stands for its region");
    struct region *region = (struct region *)gap->prev;
    list_remove(&gap->gap_link);
    slab_give(heap->spans, gap);
    region_destroy(memory, region);
}

/* ---- Growing ---- */

static bool is_usable(const struct free_list *list, const struct span *span) {
    return span_is_free_on(span, list->id) || span_is_free_on(span, list->heap->safe->id);
}

uint64_t pages_gap_end(const struct memory *memory, const struct heap *heap,
                       const struct span *gap) {
    const struct page *next = heap->index == HEAP_LARGE ? NULL : pages_from(heap, gap->addr);
    bool keeps_apart = next && next->starts_segment && next->addr == span_end(gap);
    return span_end(gap) - (keeps_apart ? memory->info.granularity : 0);
}

struct growth pages_plan_extension(const struct memory *memory, const struct free_list *list,
                                   uint64_t size, uint64_t alignment) {
    uint64_t unit = memory->info.granularity;
    struct growth best = {.bytes = round_up(size, unit), .alignment = alignment, .request = size};
    LIST_EACH(span, gap, &list->heap->gaps, gap_link) {
        uint64_t start = is_usable(list, gap->prev) ? gap->prev->hole.other_end->addr : gap->addr;
        uint64_t gap_end = pages_gap_end(memory, list->heap, gap);
        uint64_t end =
            gap_end == span_end(gap) && is_usable(list, gap->next) ? hole_end(gap->next) : gap_end;
        start = round_up(start, alignment);
        if (gap_end == gap->addr || start >= gap_end || start + size > end) continue;
        uint64_t addr = max_u64(start, gap->addr);
        uint64_t bytes = min_u64(round_up(start + size, unit), gap_end) - addr;
        if (!best.gap || bytes < best.bytes || (bytes == best.bytes && addr < best.addr))
            best = (struct growth){gap, addr, bytes, alignment, size, start};
    }
    return best;
}

struct growth pages_plan_anywhere(const struct memory *memory, const struct heap *heap,
                                  uint64_t bytes, uint64_t request) {
    struct growth best = {.bytes = round_up(bytes, memory->info.granularity), .request = request};
    LIST_EACH(span, gap, &heap->gaps, gap_link) {
        if (pages_gap_end(memory, heap, gap) - gap->addr < best.bytes ||
            (best.gap && best.addr < gap->addr))
            continue;
        best.gap = gap;
        best.addr = best.block_addr = gap->addr;
    }
    return best;
}

kintsu_status pages_device_room(struct memory *memory, uint64_t wanted, uint64_t *room) {
    TRY(queue_flush(&memory->queue));
    TRY(queue_free_bytes(&memory->queue, room));
    wanted = round_up(wanted, memory->info.granularity);
    if (*room >= wanted) return KINTSU_OK;
    uint64_t handle;
    kintsu_status status = queue_create(&memory->queue, wanted, PAGE_ON_DEVICE, &handle);
    if (status != KINTSU_OK) return status == KINTSU_ERR_NO_MEMORY ? KINTSU_OK : status;
    *room = wanted;
    queue_release(&memory->queue, handle);
    return queue_flush(&memory->queue);
}

/* For the next page of a growth that has `left` bytes to go. Only a usual one may overshoot. */
static uint64_t page_size_for(const struct memory *memory, const struct heap *heap,
                              const struct growth *growth, uint64_t left) {
    uint64_t usual = min_u64((heap->mapped_bytes + growth->bytes) / PAGES_PER_HEAP,
                             growth->request / PAGES_PER_REQUEST);
    uint64_t bulk = min_u64(min_u64(memory->limit, memory->info.total_bytes) / PAGES_PER_HEAP,
                            min_u64(growth->request / BULK_PAGES_PER_REQUEST, left));
    uint64_t size = min_u64(max_u64(usual, bulk), memory->options->value[OPT_MAX_PAGE_SIZE]);
    return bit(highest_bit(max_u64(size, memory->info.granularity)));
}

void pages_give_back(struct memory *memory, const struct page *pages, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (pages[i].location != PAGE_ON_DEVICE) memory->off_device -= pages[i].size;
        if (pages[i].location == PAGE_NOWHERE) continue;
        queue_unmap(&memory->queue, pages[i].addr, pages[i].size);
        queue_release(&memory->queue, pages[i].handle);
    }
}

kintsu_status pages_map(struct memory *memory, const struct page *page) {
    kintsu_status status = queue_map(&memory->queue, page->addr, page->size, page->handle);
    if (status != KINTSU_OK) queue_release(&memory->queue, page->handle);
    return status;
}

/* Appends the new pages to the heap's array, out of order, and counts their bytes in `made`. */
static kintsu_status make_pages(struct memory *memory, struct heap *heap,
                                const struct growth *growth, uint64_t room, uint64_t *made) {
    uint64_t unit = memory->info.granularity;
    uint64_t largest = UINT64_MAX; /* That the device has not refused. */
    room = min_u64(room, pages_gap_end(memory, heap, growth->gap) - growth->addr);
    while (*made < growth->bytes) {
        uint64_t size =
            min_u64(page_size_for(memory, heap, growth, growth->bytes - *made), largest);
        while (size > unit && *made + size > room)
            size /= 2;
        TRY(ARRAY_RESERVE(heap->pages, heap->pages.count + 1));
        struct page *page = &heap->pages.items[heap->pages.count];
        *page = (struct page){.addr = growth->addr + *made,
                              .size = size,
                              .born = ++memory->births,
                              .location = heap_is_on_host(heap) ? PAGE_ON_HOST : PAGE_ON_DEVICE};
        kintsu_status status = queue_create(&memory->queue, size, page->location, &page->handle);
        if (status == KINTSU_OK) status = pages_map(memory, page);
        if (status == KINTSU_ERR_NO_MEMORY && size > unit) {
            largest = size / 2;
            continue;
        }
        TRY(status);
        heap->pages.count++;
        *made += size;
        if (page->location != PAGE_ON_DEVICE) memory->off_device += size;
    }
    return queue_set_access(&memory->queue, growth->addr, *made, memory->access_mask);
}

static void reverse_pages(struct page *pages, size_t count) {
    for (size_t i = 0; i < count / 2; i++) {
        struct page swapped = pages[i];
        pages[i] = pages[count - 1 - i];
        pages[count - 1 - i] = swapped;
    }
}

/* Rotates the pages from `old_count` on into their place, which is `index`. */
static void sort_in_new_pages(struct heap *heap, size_t index, size_t old_count) {
    if (index == old_count) return;
    reverse_pages(heap->pages.items + index, old_count - index);
    reverse_pages(heap->pages.items + old_count, heap->pages.count - old_count);
    reverse_pages(heap->pages.items + index, heap->pages.count - index);
}

/* Turns the planned part of the gap into free memory. Uses up to two spare spans. */
static void open_gap(struct memory *memory, struct free_list *list, struct growth *growth) {
    struct heap *heap = list->heap;
    struct span *span = growth->gap;
    if (span->addr < growth->addr)
        span = span_split(heap->spans, span, growth->addr - span->addr);
    else
        list_remove(&span->gap_link);
    if (span->size > growth->bytes) {
        struct span *rest = span_split(heap->spans, span, growth->bytes);
        make_gap(heap, rest);
        heap_set_top(heap, rest);
    }
    growth->gap = span->prev;
    while (span_kind(growth->gap) == SPAN_FREE)
        growth->gap = growth->gap->prev;
    free_list_put(list, span, 0);
    heap->mapped_bytes += growth->bytes;
    if (heap_is_on_device(heap)) memory->reserved += growth->bytes;
}

/* The region comes with its memory, so a heap of such regions has no gaps. */
static kintsu_status grow_by_region(struct memory *memory, struct free_list *list,
                                    struct growth *growth, uint64_t *room) {
    struct heap *heap = list->heap;
    KINTSU_ASSERT(!growth->gap);
    TRY(ARRAY_RESERVE(heap->pages, heap->pages.count + 1));
    kintsu_status status = region_create(memory, heap, growth, *room);
    if (status == KINTSU_ERR_NO_MEMORY) *room = growth->bytes - memory->info.granularity;
    TRY(status);
    growth->bytes = growth->gap->size;
    size_t index = page_index(heap, growth->addr);
    heap->pages.items[heap->pages.count++] =
        (struct page){.addr = growth->addr, .size = growth->bytes};
    sort_in_new_pages(heap, index, heap->pages.count - 1);
    open_gap(memory, list, growth);
    return KINTSU_OK;
}

kintsu_status pages_prepare(struct memory *memory, struct heap *heap, struct growth *growth,
                            uint64_t room) {
    KINTSU_ASSERT(growth->bytes && growth->bytes <= room);
    return growth->gap ? KINTSU_OK : region_create(memory, heap, growth, room);
}

kintsu_status pages_publish(struct memory *memory, struct free_list *list, struct growth *growth,
                            struct new_pages made, uint64_t *room) {
    struct heap *heap = list->heap;
    if (made.status != KINTSU_OK) {
        if (made.bytes)
            pages_give_back(memory, heap->pages.items + made.first, heap->pages.count - made.first);
        heap->pages.count = made.first;
        drop_region_if_empty(memory, heap, growth->gap);
        queue_flush_quietly(&memory->queue);
        if (made.status == KINTSU_ERR_NO_MEMORY)
            *room = min_u64(made.bytes, growth->bytes - memory->info.granularity);
        return made.status;
    }
    sort_in_new_pages(heap, made.place, made.first);
    growth->bytes = made.bytes;
    open_gap(memory, list, growth);
    return KINTSU_OK;
}

struct new_pages pages_make(struct memory *memory, struct heap *heap, const struct growth *growth,
                            uint64_t room) {
    struct new_pages made = {.first = heap->pages.count, .place = page_index(heap, growth->addr)};
    made.status = make_pages(memory, heap, growth, room, &made.bytes);
    return made;
}

kintsu_status pages_grow(struct memory *memory, struct free_list *list, struct growth *growth,
                         uint64_t *room) {
    if (memory->backing) return grow_by_region(memory, list, growth, room);
    TRY(pages_prepare(memory, list->heap, growth, *room));
    return pages_publish(memory, list, growth, pages_make(memory, list->heap, growth, *room), room);
}

/* ---- Giving back ---- */

void pages_release(struct memory *memory, struct free_list *list, struct span *from, uint64_t addr,
                   uint64_t bytes) {
    struct heap *heap = list->heap;
    struct span *gap = heap_carve(list, from, addr, bytes);

    size_t first = page_index(heap, addr);
    size_t end = page_index(heap, addr + bytes);
    if (!memory->backing) pages_give_back(memory, heap->pages.items + first, end - first);
    memmove(heap->pages.items + first, heap->pages.items + end,
            (heap->pages.count - end) * sizeof(struct page));
    heap->pages.count -= end - first;
    heap->mapped_bytes -= bytes;
    if (heap_is_on_device(heap)) memory->reserved -= bytes;

    if (span_kind(gap->next) == SPAN_GAP) {
        list_remove(&gap->next->gap_link);
        span_swallow_next(heap->spans, gap);
    }
    if (span_kind(gap->prev) == SPAN_GAP) {
        gap = gap->prev;
        span_swallow_next(heap->spans, gap);
    } else {
        make_gap(heap, gap);
    }
    if (heap->top == addr + bytes) heap_set_top(heap, gap);
    drop_region_if_empty(memory, heap, gap);
}

void pages_destroy_all(struct memory *memory, struct heap *heap) {
    if (!memory->backing) pages_give_back(memory, heap->pages.items, heap->pages.count);
    LIST_EACH(free_list, list, &heap->lists, heap_link) {
        list->bins = (struct bins){0};
        list->top_hole = NULL;
        list->free_bytes = 0;
    }
    LIST_EACH(region, region, &heap->regions, link) {
        region_destroy(memory, region);
    }
}

kintsu_status pages_set_access(struct memory *memory, const struct page *pages, size_t count,
                               uint64_t mask) {
    for (const struct page *page = pages; count--; page++)
        if (page->location != PAGE_NOWHERE)
            TRY(queue_set_access(&memory->queue, page->addr, page->size, mask));
    return KINTSU_OK;
}

kintsu_status pages_export(struct memory *memory, struct page *page, int *fd) {
    const struct driver *driver = memory->queue.driver;
    if (page->location == PAGE_NOWHERE)
        return fail(KINTSU_ERR_UNSUPPORTED, "addresses without memory cannot be shared");
    TRY(driver->export_page(driver->ctx, memory->queue.device, page->handle, fd));
    page->is_exported = true;
    return KINTSU_OK;
}
