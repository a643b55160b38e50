#include "origin.h"

#include "device/pool.h"
#include "labels.h"
#include "process/core.h"
#include "record/recorder.h"
#include "record/status.h"

static _Atomic uint64_t last_serial, steps;

/* Written with every device locked. */
static struct {
    kintsu_piece_visitor visit;
    kintsu_block_counter count;
    void *user;
    uint64_t number;
} observer;

static atomic_bool has_observer;

bool origin_has_observer(void) {
    return has_observer;
}

uint64_t kintsu_framework_last_serial(void) {
    return last_serial;
}

void kintsu_framework_mark_step(uint64_t optimizer) {
    status_note_step(++steps);
    if (recorder_is_on()) recorder_mark_step(0, optimizer);
}

void kintsu_framework_mark_generation(uint32_t depth) {
    if (recorder_is_on()) recorder_mark_step(depth, 0);
}

uint64_t kintsu_framework_recording(void) {
    return recorder_is_on() ? recorder_count : 0;
}

uint64_t kintsu_framework_live_bytes(void) {
    uint64_t bytes = 0;
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        bytes += dev->blocks.requested;
    }
    return bytes;
}

void kintsu_framework_record_holders(const char *text, uint64_t graph_bytes) {
    if (recorder_is_on()) recorder_holders(text, graph_bytes);
}

static kintsu_status record_process_bytes(struct device *dev, void *bytes) {
    if (recorder_is_on()) recorder_usage(dev, *(const uint64_t *)bytes);
    return KINTSU_OK;
}

void kintsu_framework_record_process_bytes(int device, uint64_t bytes) {
    (void)core_if_open(&device, record_process_bytes, &bytes);
}

uint64_t kintsu_framework_steps(void) {
    return steps;
}

kintsu_piece piece_of_range(const struct device *dev, const struct heap *heap,
                            kintsu_piece_kind kind, uint64_t addr, uint64_t bytes) {
    kintsu_piece piece = {.kind = kind,
                          .device = dev->index,
                          .address = addr,
                          .size = bytes,
                          .in_small_heap = heap->index == HEAP_SMALL,
                          .on_host = heap_is_on_host(heap)};
    if (heap->pool) {
        piece.pool = heap->pool->name;
        piece.stream = heap->pool->only_stream;
    }
    return piece;
}

kintsu_piece piece_of_block(const struct device *dev, const struct span *block,
                            kintsu_piece_kind kind) {
    kintsu_piece piece =
        piece_of_range(dev, block_heap(&dev->heaps, block), kind, block->addr, block->size);
    const struct origin *origin = block_origin(block);
    piece.requested = origin ? origin->requested : block_requested(block);
    piece.site = block->block.site;
    piece.on_host = block_is_mostly_on_host(&dev->heaps, block);
    if (kind == KINTSU_PIECE_LIVE) piece.host_bytes = block_host_bytes(&dev->heaps, block);
    piece.stitched = block_view(block) != NULL;
    if (origin) {
        piece.stream = origin->stream;
        piece.serial = origin->serial;
        piece.step = origin->step;
        piece.stack = origin->stack;
    }
    return piece;
}

static void tell_of_range(const struct device *dev, const struct heap *heap, kintsu_piece_kind kind,
                          uint64_t addr, uint64_t bytes) {
    if (!observer.visit) return;
    kintsu_piece piece = piece_of_range(dev, heap, kind, addr, bytes);
    observer.visit(&piece, observer.user);
}

static bool is_observed(const struct device *dev, const struct span *block) {
    return observer.visit && block_origin(block)->observer == observer.number &&
           !block_is_asleep(&dev->heaps, block);
}

static void tell_of_block(const struct device *dev, const struct span *block,
                          kintsu_piece_kind kind) {
    kintsu_piece piece = piece_of_block(dev, block, kind);
    observer.visit(&piece, observer.user);
}

static void tell_of_loans(const struct device *dev, const struct span *block,
                          kintsu_piece_kind kind) {
    const struct view *view = block_view(block);
    for (uint32_t i = 0; view && i < view->lent_count; i++) {
        const struct view_range *range = &view->ranges[i];
        tell_of_range(dev, range->heap, kind, range->lent->addr, range->lent->size);
    }
}

/* Whether the observer is content with counting the block. */
ALWAYS_INLINE bool is_only_counted(const struct device *dev, const struct span *block,
                                   bool is_born) {
    return observer.count && !block_view(block) &&
           observer.count(dev->index, block->size, block_origin(block)->requested, is_born,
                          observer.user);
}

ALWAYS_INLINE void set_origin(struct device *dev, struct span *block, struct origin origin) {
    origin.label = labels_add(origin.label, origin.requested);
    origin.observer = observer.number;
    block_extra_of(&dev->blocks, block)->origin = origin;
    if (!observer.visit || LIKELY(is_only_counted(dev, block, true))) return;
    tell_of_loans(dev, block, KINTSU_PIECE_LENT);
    tell_of_block(dev, block, KINTSU_PIECE_LIVE);
}

void origin_continue(struct device *dev, struct span *block, struct origin origin) {
    set_origin(dev, block, origin);
}

void origin_begin(struct device *dev, struct span *block, kintsu_stream stream, const void *stack) {
    struct origin origin = {
        .serial = atomic_fetch_add_explicit(&last_serial, 1, memory_order_relaxed) + 1,
        .step = atomic_load_explicit(&steps, memory_order_relaxed),
        .requested = block_requested(block),
        .stream = stream,
        .stack = stack,
        .label = labels_of_thread(),
    };
    set_origin(dev, block, origin);
}

static void tell_of_end(const struct device *dev, const struct span *block) {
    tell_of_block(dev, block, KINTSU_PIECE_FREE);
    tell_of_loans(dev, block, KINTSU_PIECE_RETURNED);
}

ALWAYS_INLINE void note_free(const struct device *dev, const struct span *block, bool is_held) {
    const struct origin *origin = &block->block.extra->origin;
    labels_remove(origin->label, origin->requested);
    if (!is_observed(dev, block) || LIKELY(!is_held && is_only_counted(dev, block, false))) return;
    tell_of_block(dev, block, KINTSU_PIECE_HELD);
    if (!is_held) tell_of_end(dev, block);
}

void origin_end(const struct device *dev, const struct span *block) {
    note_free(dev, block, false);
}

static void tell_of_waking(const struct device *dev, const struct span *block) {
    block->block.extra->origin.observer = observer.number;
    if (!observer.visit) return;
    tell_of_loans(dev, block, KINTSU_PIECE_LENT);
    tell_of_block(dev, block, KINTSU_PIECE_LIVE);
}

/* To the observer, a block is freed when it sleeps and allocated when it wakes. */
static void hear_of_block(const struct device *dev, const struct event *event) {
    if (!block_origin(event->block)) return;
    if (event->kind == EVENT_FREED) {
        note_free(dev, event->block, event->held);
    } else if (event->kind == EVENT_AWAKE) {
        tell_of_waking(dev, event->block);
    } else if (is_observed(dev, event->block)) {
        if (event->kind == EVENT_ASLEEP) tell_of_block(dev, event->block, KINTSU_PIECE_HELD);
        tell_of_end(dev, event->block);
    }
}

static void hear(const struct device *dev, const struct event *event) {
    if (event->block)
        hear_of_block(dev, event);
    else if (event->kind != EVENT_POOL_RELEASED)
        tell_of_range(dev, event->heap,
                      event->kind == EVENT_MAPPED ? KINTSU_PIECE_MAPPED : KINTSU_PIECE_UNMAPPED,
                      event->addr, event->bytes);
}

void kintsu_framework_enter(void) {
    if (LIKELY(framework_is_present)) return;
    event_listeners[LISTENER_FRAMEWORK] = hear;
    framework_is_present = true;
}

kintsu_status kintsu_framework_observe(kintsu_piece_visitor visit, kintsu_block_counter count,
                                       void *user) {
    TRY(core_usable());
    core_lock_all();
    event_listeners[LISTENER_FRAMEWORK] = hear;
    observer.visit = visit;
    observer.count = count;
    observer.user = user;
    has_observer = visit != NULL;
    observer.number++;
    EACH_OPEN_DEVICE(dev) {
        LIST_EACH(heap, heap, &dev->heaps.all, link) {
            for (size_t i = 0; !heap->is_asleep && i < heap->pages.count; i++)
                tell_of_range(dev, heap, KINTSU_PIECE_MAPPED, heap->pages.items[i].addr,
                              heap->pages.items[i].size);
        }
    }
    core_unlock_all();
    return KINTSU_OK;
}
