#include "exports.h"

#include "device/block.h"
#include "process/core.h"
#include "process/lookup.h"

/* These give the page that holds the byte at `addr`, and where in the page that is. */
static struct page *page_in_heap(const struct heap *heap, uint64_t addr, uint64_t *offset) {
    struct page *page = pages_find(heap, addr);
    *offset = addr - page->addr;
    return page;
}

static struct page *page_in_view(const struct view *view, uint64_t addr, uint64_t *offset) {
    const struct view_range *range = view->ranges;
    for (addr -= view->addr; addr >= range->bytes; range++)
        addr -= range->bytes;
    return page_in_heap(range->heap, range->home + addr, offset);
}

static struct page *page_at(const struct device *dev, const struct span *block, uint64_t addr,
                            uint64_t *offset) {
    const struct view *view = block_view(block);
    return view ? page_in_view(view, addr, offset)
                : page_in_heap(block_heap(&dev->heaps, block), addr, offset);
}

kintsu_status share_describe_block(struct device *dev, struct span *block,
                                   struct ipc_handle *ipc_handle) {
    if (sanitize_is_on(dev))
        return fail(KINTSU_ERR_UNSUPPORTED,
                    "the option 'sanitize' rules out sharing with another process");
    TRY(block_share_serial(dev, block, &ipc_handle->serial));
    uint64_t lead;
    uint64_t into_last;
    (void)page_at(dev, block, block->addr, &lead);
    const struct page *last = page_at(dev, block, span_end(block) - 1, &into_last);
    ipc_handle->address = block->addr;
    ipc_handle->bytes = lead + block->size - 1 - into_last + last->size;
    ipc_handle->lead = (uint32_t)lead;
    ipc_handle->device = (uint16_t)dev->index;
    ipc_handle->is_for_block = true;
    return KINTSU_OK;
}

kintsu_status share_describe_pages(const struct device *dev, const struct segment *segment,
                                   struct ipc_handle *ipc_handle) {
    uint64_t addr = segment->addr;
    uint64_t end = addr + segment->size;
    const struct heap *heap = lookup_heap(&dev->heaps, addr);
    const struct page *first = heap ? pages_from(heap, addr) : NULL;
    if (!first || first->addr > addr)
        return fail(KINTSU_ERR_POINTER, "the memory has just been given back to the driver");
    ipc_handle->address = addr;
    ipc_handle->serial = segment->serial;
    ipc_handle->lead = (uint32_t)(addr - first->addr);
    const struct page *last = pages_from(heap, end - 1);
    if (last && last->addr < end) end = last->addr + last->size;
    ipc_handle->bytes = round_up(end, dev->memory.info.granularity) - first->addr;
    ipc_handle->device = (uint16_t)dev->index;
    ipc_handle->outlives_block = true;
    return KINTSU_OK;
}

static const struct span *block_of(const struct device *dev, const struct ipc_handle *ipc_handle) {
    const struct span *block = table_get(&dev->blocks.table, ipc_handle->address);
    const struct block_extra *extra = ipc_handle->is_for_block && block ? block->block.extra : NULL;
    return extra && extra->share_serial && extra->share_serial == ipc_handle->serial ? block : NULL;
}

/* The page that starts at `addr`, if it was mapped there by the handle's time. A trim may have
 * taken idle pages since, and growth put others there. The receiver gets a gap for those. */
static struct page *old_page_at(const struct device *dev, const struct ipc_handle *ipc_handle,
                                uint64_t addr) {
    const struct heap *heap = lookup_heap(&dev->heaps, addr);
    struct page *page = heap ? pages_from(heap, addr) : NULL;
    if (page) return page->addr == addr && page->born <= ipc_handle->serial ? page : NULL;
    const struct view *view = views_at(&dev->views, addr);
    if (!view || view->born > ipc_handle->serial || addr - view->addr >= view->mapped_bytes)
        return NULL;
    return page_in_view(view, addr, &addr);
}

kintsu_status share_export(struct device *dev, const struct ipc_handle *ipc_handle,
                           uint64_t position, struct ipc_reply *reply, int *fd) {
    const struct span *block = block_of(dev, ipc_handle);
    uint64_t addr = ipc_handle->address - ipc_handle->lead + position;
    if (!block && !ipc_handle->outlives_block)
        return fail(KINTSU_ERR_POINTER, "the block has been freed");
    uint64_t lead = ipc_handle->lead;
    if (block) (void)page_at(dev, block, block->addr, &lead);
    if (block && (lead != ipc_handle->lead || position >= lead + block->size))
        return fail(KINTSU_ERR_ARGUMENT, "the handle asks for more than its block");
    struct page *page =
        block ? page_at(dev, block, addr, &lead) : old_page_at(dev, ipc_handle, addr);
    reply->page_bytes = page ? page->size : dev->memory.info.granularity;
    reply->segment_bytes =
        block ? segment_size_of(dev, block) : ipc_handle->bytes - ipc_handle->lead;
    if (!page) return KINTSU_OK;
    const struct heap *heap = lookup_heap(&dev->heaps, page->addr);
    if (heap->is_asleep) return fail(KINTSU_ERR_BUSY, "the memory is asleep");
    TRY(pages_export(&dev->memory, page, fd));
    if (block) block->block.extra->is_exported = true;
    if (!ipc_handle->is_for_block) page->is_registered = true;
    return KINTSU_OK;
}

void share_note_registration(uint64_t addr) {
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        const struct span *block = block_containing(&dev->blocks, addr);
        if (block) page_at(dev, block, addr, &(uint64_t){0})->is_registered = true;
    }
}
