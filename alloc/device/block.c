#include "block.h"

#include "base/host.h"
#include "events.h"
#include "pool.h"

#include <string.h>

/* Past this many, a stream's device stands in for it, so that a long-lived block does not keep a
 * clock for every stream that ever used it. */
#define MANY_MARKS 32

/* Polls walk the held blocks, and 256 MiB could be a quarter of a million. */
#define MAX_QUARANTINED_BLOCKS 16384

kintsu_status block_share_serial(struct device *dev, struct span *block, uint64_t *serial) {
    TRY(slab_reserve(&dev->blocks.extras, 1));
    struct block_extra *extra = block_extra_of(&dev->blocks, block);
    if (!extra->share_serial) extra->share_serial = ++dev->memory.births;
    *serial = extra->share_serial;
    return KINTSU_OK;
}

struct block_extra *blocks_find_shared(const struct device *dev, uint64_t addr, uint64_t serial) {
    const struct span *block = table_get(&dev->blocks.table, addr);
    struct block_extra *live = block ? block->block.extra : NULL;
    if (!serial) return NULL;
    if (live && live->share_serial == serial) return live;
    LIST_EACH(block_extra, extra, &dev->holds.list, hold) {
        if (extra->share_serial == serial && extra->block->addr == addr) return extra;
    }
    return NULL;
}

static bool has_user(const struct block_extra *extra, const struct stream_clock *clock) {
    for (uint32_t i = 0; i < extra->mark_count; i++)
        if (extra->marks[i].clock == clock) return true;
    return false;
}

kintsu_status block_add_user(struct device *dev, struct span *block, struct stream_clock *clock) {
    TRY(slab_reserve(&dev->blocks.extras, 1));
    struct block_extra *extra = block_extra_of(&dev->blocks, block);
    if (has_user(extra, clock)) return KINTSU_OK;
    if (extra->mark_count >= MANY_MARKS && clock->key) {
        TRY(streams_device_clock(&dev->streams, clock->device, &clock));
        if (has_user(extra, clock)) return KINTSU_OK;
    }
    if (!extra->mark_capacity) {
        extra->marks = extra->inline_marks;
        extra->mark_capacity = INLINE_MARKS;
    } else if (extra->mark_count == extra->mark_capacity) {
        struct mark *marks = host_alloc(2 * sizeof *marks * extra->mark_capacity);
        if (!marks) return KINTSU_ERR_HOST_MEMORY;
        memcpy(marks, extra->marks, extra->mark_count * sizeof *marks);
        if (extra->marks != extra->inline_marks) host_free(extra->marks);
        extra->marks = marks;
        extra->mark_capacity *= 2;
    }
    extra->marks[extra->mark_count++] = (struct mark){.clock = clock};
    clock->refs++;
    return KINTSU_OK;
}

uint64_t block_user_devices(const struct device *dev, const struct span *block) {
    uint64_t mask = dev->memory.access_mask;
    if (block->block.clock) mask |= bit(block->block.clock->device);
    const struct block_extra *extra = block->block.extra;
    for (uint32_t i = 0; extra && i < extra->mark_count; i++)
        mask |= bit(extra->marks[i].clock->device);
    return mask;
}

kintsu_status block_wait_for_devices(struct device *dev, struct span *block,
                                     struct stream_clock **clock) {
    uint64_t others = block_user_devices(dev, block) & ~bit(dev->index);
    for (; others; others &= others - 1) {
        TRY(streams_device_clock(&dev->streams, lowest_bit(others), clock));
        TRY(block_add_user(dev, block, *clock));
    }
    return streams_device_clock(&dev->streams, dev->index, clock);
}

kintsu_status block_prepare_free(const struct heaps *heaps, struct span *block,
                                 struct stream_clock *clock) {
    struct free_list *list;
    const struct view *view = block_view(block);
    if (!view) return heap_get_list(block_heap(heaps, block), clock, &list);
    for (uint32_t i = 0; i < view->lent_count; i++)
        TRY(heap_get_list(view->ranges[i].heap, clock, &list));
    return KINTSU_OK;
}

/* A clock that has gone quiet since the free may have lost its free lists, but then it has passed.
 */
static void put_span(struct heap *heap, struct span *span, struct mark freed) {
    struct free_list *list = heap_find_list(heap, freed.clock);
    KINTSU_ASSERT(list || (freed.clock && mark_has_passed(freed)));
    free_list_put(list ? list : heap->safe, span, list ? freed.epoch : 0);
}

static void put_block(struct device *dev, struct span *block, struct mark freed) {
    struct view *view = block_view(block);

    if (block->block.extra) block_drop_extra(&dev->blocks, block->block.extra);
    if (!view) {
        put_span(block_heap(&dev->heaps, block), block, freed);
        return;
    }
    for (uint32_t i = 0; i < view->lent_count; i++)
        put_span(view->ranges[i].heap, view->ranges[i].lent, freed);
    view_set_idle(&dev->views, view, freed);
    slab_give(&dev->heaps.spans, block);
}

static void count_held(struct heap *heap, struct span *span, bool held) {
    span->tag = tag_make(SPAN_HELD, heap->safe->id, 0);
    heap->held_bytes = held ? heap->held_bytes + span->size : heap->held_bytes - span->size;
}

static void set_held(const struct heaps *heaps, struct span *block, bool held) {
    const struct view *view = block_view(block);
    if (!view) count_held(block_heap(heaps, block), block, held);
    for (uint32_t i = 0; view && i < view->lent_count; i++)
        count_held(view->ranges[i].heap, view->ranges[i].lent, held);
}

/* Sets the marks to now. The order of `freeing`, which may be NULL, covers its own uses. */
static bool mark_users(struct clocks *clocks, struct block_extra *extra,
                       const struct stream_clock *freeing) {
    bool any = false;
    for (uint32_t i = 0; i < extra->mark_count; i++) {
        struct mark *mark = &extra->marks[i];
        if (mark->clock == freeing) continue;
        mark->epoch = mark->clock->held_until = clock_now(clocks, mark->clock);
        any = true;
    }
    return any;
}

void block_free(struct device *dev, struct span *block, struct stream_clock *clock,
                uint64_t epoch) {
    struct block_extra *extra = block->block.extra;
    if (block_is_asleep(&dev->heaps, block)) {
        block_count_asleep(&dev->blocks, block, false);
        clock = NULL; /* No work can be using it. */
        epoch = 0;
    }
    struct mark freed = {clock, epoch};

    table_remove(&dev->blocks.table, table_find(&dev->blocks.table, block->addr));
    block_uncount(&dev->blocks, block);
    spill_uncount(&dev->spill, &dev->heaps, block);
    bool held = clock && extra && mark_users(&dev->clocks, extra, epoch ? clock : NULL);
    if (extra && (extra->leases || extra->relocated)) held = true;
    if (sanitizer_checks(&dev->sanitizer, block_heap(&dev->heaps, block))) {
        KINTSU_ASSERT(extra);
        sanitizer_freed(&dev->sanitizer, block_heap(&dev->heaps, block), block);
        list_append(&dev->holds.quarantine, &extra->quarantine);
        extra->is_in_quarantine = true;
        dev->holds.quarantined_bytes += block->size;
        dev->holds.quarantined_count++;
        held = true;
    }
    events_tell(dev, &(struct event){EVENT_FREED, .block = block, .clock = clock, .held = held});
    if (!held) {
        put_block(dev, block, freed);
        return;
    }
    extra->freed = freed;
    if (clock) clock->refs++;
    set_held(&dev->heaps, block, true);
    list_append(&dev->holds.list, &extra->hold);
    dev->holds.count++;
}

static bool marks_have_passed(const struct block_extra *extra) {
    for (uint32_t i = 0; i < extra->mark_count; i++)
        if (!mark_has_passed(extra->marks[i])) return false;
    return true;
}

/* A wait for the device passes a capturing stream too, but says nothing of the order in its graph.
 */
static bool awaits_end_of_capture(const struct device *dev, const struct span *block) {
    const struct pool *pool = block_heap(&dev->heaps, block)->pool;
    return dev->captures.framework.goes_on && pool && pool_is_named(pool) && !pool->released;
}

bool block_hold_is_over(const struct device *dev, const struct block_extra *extra) {
    return !extra->leases && !extra->is_in_quarantine && marks_have_passed(extra) &&
           !awaits_end_of_capture(dev, extra->block);
}

void block_end_hold(struct device *dev, struct block_extra *extra, struct mark freed) {
    list_remove(&extra->hold);
    dev->holds.count--;
    if (extra->freed.clock) extra->freed.clock->refs--;
    events_tell(dev, &(struct event){EVENT_SETTLED, .block = extra->block});
    set_held(&dev->heaps, extra->block, false);
    put_block(dev, extra->block, freed);
}

static void end_hold_if_over(struct device *dev, struct block_extra *extra) {
    if (!extra->relocated && block_hold_is_over(dev, extra))
        block_end_hold(dev, extra, extra->freed);
}

void blocks_end_holds(struct device *dev) {
    dev->clocks.holds_may_end = false;
    LIST_EACH(block_extra, extra, &dev->holds.list, hold) {
        end_hold_if_over(dev, extra);
    }
}

static bool lease_yields(const struct block_extra *extra, bool at_limit) {
    return extra->leases && extra->origin.serial && (at_limit || !extra->has_outlived_trim);
}

bool blocks_revoke_leases(struct device *dev, bool at_limit) {
    uint64_t bytes = 0;
    uint64_t newest = 0;
    LIST_EACH(block_extra, extra, &dev->holds.list, hold) {
        if (lease_yields(extra, at_limit)) bytes += newest = extra->block->size;
    }
    uint64_t share =
        percent_of(blocks_demand(&dev->blocks, 0), device_option(dev, OPT_PENDING_PERCENT));
    uint64_t allowed = at_limit ? 0 : newest + share;
    if (bytes <= allowed) return false;
    LIST_EACH(block_extra, extra, &dev->holds.list, hold) {
        if (bytes <= allowed || !lease_yields(extra, at_limit)) continue;
        bytes -= extra->block->size;
        extra->leases = 0;
        end_hold_if_over(dev, extra);
    }
    return true;
}

void blocks_note_trim(struct holds *holds) {
    LIST_EACH(block_extra, extra, &holds->list, hold) {
        extra->has_outlived_trim = true;
    }
}

void blocks_end_quarantine(struct device *dev, uint64_t keep_bytes) {
    LIST_EACH(block_extra, extra, &dev->holds.quarantine, quarantine) {
        uint64_t later_bytes = dev->holds.quarantined_bytes - extra->block->size;
        if (later_bytes < keep_bytes && dev->holds.quarantined_count <= MAX_QUARANTINED_BLOCKS)
            break;
        list_remove(&extra->quarantine);
        extra->is_in_quarantine = false;
        dev->holds.quarantined_bytes = later_bytes;
        dev->holds.quarantined_count--;
        end_hold_if_over(dev, extra);
    }
}

void block_describe(const struct device *dev, const struct span *block, kintsu_range *range) {
    const struct pool *pool = block_heap(&dev->heaps, block)->pool;
    const struct block_extra *extra = block->block.extra;
    *range = (kintsu_range){
        .struct_size = sizeof *range,
        .kind = KINTSU_RANGE_LIVE,
        .base = as_pointer(block->addr),
        .size = block_requested(block),
        .rounded_size = block->size,
        .generation = extra ? extra->generation_id : 0,
        .pool = pool ? pool->id : 0,
        .stream = block->block.clock ? block->block.clock->handle : NULL,
        .site = block->block.site,
        .device = dev->index,
        .stitched = block_view(block) != NULL,
        .on_host = block_is_mostly_on_host(&dev->heaps, block),
        .asleep = block_is_asleep(&dev->heaps, block),
    };
}

void blocks_abandon(struct device *dev) {
    TABLE_EACH(span, block, &dev->blocks.table)
        if (block->block.extra) block_drop_extra(&dev->blocks, block->block.extra);
    LIST_EACH(block_extra, extra, &dev->holds.list, hold) {
        block_drop_extra(&dev->blocks, extra);
    }
}
