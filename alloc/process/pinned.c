#include "pinned.h"

#include "base/host.h"
#include "base/timing.h"
#include "base/units.h"
#include "core.h"
#include "heap/pinned_heap.h"

#define SMALL_BUFFER_BYTES (2 * MIB)
#define BUFFER_UNIT (64 * KIB) /* The largest of hosts' pages. */

/* Unpinning waits for the device, which PyTorch's requests never do. So a request trades idle
 * buffers for one large one only when they are this much, which ever longer requests soon reach. */
#define TRADED_BYTES LARGE_BUFFER_BYTES

#define REFUSAL_PAUSE_NS UINT64_C(5000000000)

struct user {
    kintsu_device_stream stream;
    struct driver_event *fence; /* After the free. NULL if only a wait for the device will do. */
};

struct pinned_block {
    struct pinned_heap *heap;
    struct span *span;
    uint64_t requested;
    uint64_t freed; /* On `ticks`. */
    ARRAY(struct user) users;
    struct link hold;
};

static struct {
    const struct driver *driver; /* NULL until the first request. */
    /* A reset unpins buffers that may still have blocks. So it starts a new heap, and only the last
     * serves. */
    ARRAY(struct pinned_heap *) heaps;
    struct table blocks;             /* The live ones, by address. */
    struct link held;                /* Oldest first. */
    struct pinned_buffers leftovers; /* Out of the heap, and to be unpinned. */
    uint64_t devices, ticks;
    _Atomic uint64_t refused_until_ns;
    uint64_t contexts[MAX_DEVICES];
    kintsu_host_stats stats;
} all;

/* ---- Holds ---- */

static void end_block(struct pinned_block *block) {
    for (size_t i = 0; i < block->users.count; i++)
        if (block->users.items[i].fence)
            all.driver->event_destroy(all.driver->ctx, block->users.items[i].fence);
    all.stats.pending -= block->span->size;
    pinned_heap_give(block->heap, block->span);
    list_remove(&block->hold);
    host_free(block->users.items);
    host_free(block);
}

static bool is_outside_captures(kintsu_device_stream stream) {
    uint64_t capture;
    return all.driver->stream_capture(all.driver->ctx, stream.device, stream.handle, &capture) ==
               KINTSU_OK &&
           !capture;
}

/* Another thread may begin a capture on the stream meanwhile. Recording into that does no harm, but
 * asking about the event would break it. */
static void fence(struct user *user) {
    const struct driver *driver = all.driver;
    struct driver_event *event;
    if (!is_outside_captures(user->stream) ||
        driver->event_create(driver->ctx, user->stream.device, &event) != KINTSU_OK)
        return;
    if (driver->event_record(driver->ctx, event, user->stream.handle) == KINTSU_OK &&
        is_outside_captures(user->stream))
        user->fence = event;
    else
        driver->event_destroy(driver->ctx, event);
}

static bool is_over(const struct pinned_block *block) {
    bool done = true;
    for (size_t i = 0; done && i < block->users.count; i++) {
        struct driver_event *event = block->users.items[i].fence;
        if (!event || all.driver->event_wait(all.driver->ctx, event, 0, &done) != KINTSU_OK)
            done = false;
    }
    return done;
}

/* Copies mostly end in order, so the first that has not is a good place to stop. */
static void poll(bool every_block) {
    error_mute();
    LIST_EACH(pinned_block, block, &all.held, hold) {
        if (is_over(block))
            end_block(block);
        else if (!every_block)
            break;
    }
    error_unmute();
}

/* ---- Buffers ---- */

static kintsu_status take_leftover(uint64_t size, struct pinned_buffer *buffer) {
    LOCKED(&core_pinned_lock);
    for (size_t i = 0; i < all.heaps.count; i++)
        TRY(pinned_heap_take_idle(all.heaps.items[i], size, &all.leftovers));
    /* Room to put it back. */
    TRY(ARRAY_RESERVE(all.leftovers.list, all.leftovers.list.count + 1));
    *buffer = all.leftovers.list.count ? all.leftovers.list.items[--all.leftovers.list.count]
                                       : (struct pinned_buffer){0};
    return KINTSU_OK;
}

/* Without the lock. A buffer that the driver will not unpin is tried again by the next trim. */
static kintsu_status unpin(struct pinned_buffer buffer) {
    kintsu_status status =
        all.driver->unpin(all.driver->ctx, buffer.device, as_pointer(buffer.addr), buffer.bytes);
    LOCKED(&core_pinned_lock);
    if (status != KINTSU_OK) {
        (void)ARRAY_APPEND(all.leftovers.list, buffer);
        return status;
    }
    all.stats.reserved -= buffer.bytes;
    all.stats.unpins++;
    return KINTSU_OK;
}

/* Those that a request of `size` does not spare. */
static kintsu_status unpin_idle(uint64_t size) {
    for (struct pinned_buffer buffer;;) {
        TRY(take_leftover(size, &buffer));
        if (!buffer.bytes) return KINTSU_OK;
        TRY(unpin(buffer));
    }
}

kintsu_status pinned_trim(void) {
    lock_acquire(&core_pinned_lock);
    bool is_open = all.driver != NULL;
    if (is_open) poll(true);
    uint64_t devices = all.stats.pending ? all.devices : 0;
    uint64_t began = all.ticks;
    lock_release(&core_pinned_lock);
    if (!is_open) return KINTSU_OK;
    TRY(driver_wait_for(all.driver, devices, true));
    lock_acquire(&core_pinned_lock);
    LIST_EACH(pinned_block, block, &all.held, hold) {
        if (block->freed <= began) end_block(block);
    }
    lock_release(&core_pinned_lock);
    return unpin_idle(MAX_BLOCK_BYTES);
}

/* ---- Requests ---- */

static kintsu_status start_heap(void) {
    TRY(ARRAY_RESERVE(all.heaps, all.heaps.count + 1));
    struct pinned_heap *heap = host_alloc(sizeof *heap);
    if (!heap) return KINTSU_ERR_HOST_MEMORY;
    kintsu_status status = pinned_heap_init(heap);
    if (status == KINTSU_OK) {
        all.heaps.items[all.heaps.count++] = heap;
    } else {
        pinned_heap_destroy(heap);
        host_free(heap);
    }
    return status;
}

/* Sets `was_reset` if the device had another context when it was last looked at. */
static kintsu_status follow_context(const struct driver *driver, int device, bool *was_reset) {
    uint64_t context;
    TRY(driver_context_id(driver, device, &context));
    LOCKED(&core_pinned_lock);
    bool has_changed = all.contexts[device] && all.contexts[device] != context;
    if (!all.driver || has_changed) TRY(start_heap());
    if (!all.driver) {
        list_init(&all.held);
        all.driver = driver;
    }
    *was_reset |= has_changed;
    all.contexts[device] = context;
    all.devices |= bit(device);
    return KINTSU_OK;
}

static kintsu_status open_for(int device) {
    const struct driver *driver;
    uint64_t devices = pinned_devices();
    bool was_reset = false;
    TRY(core_driver(&driver));
    if (!(devices & bit(device)))
        TRY(driver->open_device(driver->ctx, device, &(struct driver_device){0}));
    for (devices |= bit(device); devices; devices &= devices - 1)
        TRY(follow_context(driver, lowest_bit(devices), &was_reset));
    return was_reset ? unpin_idle(MAX_BLOCK_BYTES) : KINTSU_OK;
}

static void begin_block(struct pinned_block *block) {
    kintsu_host_stats *stats = &all.stats;
    (void)table_insert(&all.blocks, block->span->addr, block);
    stats->allocations++;
    stats->requested += block->requested;
    stats->peak_requested = max_u64(stats->peak_requested, stats->requested);
}

/* Leaves the block without a span if no hole fits, and then says how much is idle. */
static kintsu_status take_hole(struct pinned_block *block, uint64_t size, uint64_t *idle) {
    LOCKED(&core_pinned_lock);
    TRY(table_reserve(&all.blocks));
    block->heap = all.heaps.items[all.heaps.count - 1];
    for (int round = 0; round < 2 && !block->span; round++) {
        poll(round);
        TRY(pinned_heap_take(block->heap, size, &block->span));
    }
    if (block->span)
        begin_block(block);
    else
        *idle = pinned_heap_idle_bytes(block->heap, size);
    return KINTSU_OK;
}

static kintsu_status add_buffer(struct pinned_block *block, uint64_t size,
                                struct pinned_buffer buffer) {
    LOCKED(&core_pinned_lock);
    all.stats.pins++;
    all.stats.reserved += buffer.bytes;
    all.stats.peak_reserved = max_u64(all.stats.peak_reserved, all.stats.reserved);
    TRY(table_reserve(&all.blocks));
    TRY(pinned_heap_grow(block->heap, buffer, size, &block->span));
    begin_block(block);
    return KINTSU_OK;
}

static kintsu_status grow(struct pinned_block *block, uint64_t size, uint64_t bytes, int device) {
    void *start = NULL;
    TRY(all.driver->pin(all.driver->ctx, device, bytes, PINNED_FOR_PROGRAM, &start));
    struct pinned_buffer buffer = {(uintptr_t)start, bytes, device};
    kintsu_status status = add_buffer(block, size, buffer);
    error_mute();
    if (status != KINTSU_OK) (void)unpin(buffer);
    error_unmute();
    return status;
}

static kintsu_status place_block(struct pinned_block *block, int device, bool has_fallback) {
    uint64_t size = round_up(block->requested, BLOCK_UNIT);
    uint64_t idle = 0;
    TRY(take_hole(block, size, &idle));
    if (block->span) return KINTSU_OK;
    bool is_small = heap_index_for(size) == HEAP_SMALL;
    uint64_t least = is_small ? SMALL_BUFFER_BYTES : round_up(size, BUFFER_UNIT);
    if (has_fallback && timing_steady_ns() < all.refused_until_ns)
        return fail(KINTSU_ERR_NO_MEMORY, "the host has just refused to pin more");
    bool trades = !is_small && idle >= TRADED_BYTES;
    if (trades) TRY(unpin_idle(size));
    uint64_t merged = round_down(min_u64(idle, SPARING_FACTOR * size), BUFFER_UNIT);
    kintsu_status status = grow(block, size, trades ? max_u64(least, merged) : least, device);
    if (status != KINTSU_OK) all.refused_until_ns = timing_steady_ns() + REFUSAL_PAUSE_NS;
    if (status != KINTSU_ERR_NO_MEMORY || has_fallback) return status;
    /* Unlike a trim, this leaves the blocks that a graph may use. */
    TRY(driver_wait_for(all.driver, pinned_devices(), true));
    TRY(take_hole(block, size, &idle));
    if (block->span) return KINTSU_OK;
    TRY(unpin_idle(MAX_BLOCK_BYTES));
    return grow(block, size, least, device);
}

kintsu_status pinned_allocate(void **ptr, uint64_t size, int device, bool has_fallback) {
    TRY(open_for(device));
    struct pinned_block *block = host_alloc(sizeof *block);
    if (!block) return KINTSU_ERR_HOST_MEMORY;
    block->requested = size;
    list_init(&block->hold);
    kintsu_status status = place_block(block, device, has_fallback);
    if (status == KINTSU_OK)
        *ptr = as_pointer(block->span->addr);
    else
        host_free(block);
    return status;
}

kintsu_status pinned_add_user(const void *ptr, kintsu_device_stream stream) {
    if (!stream.handle) stream.handle = STREAM_LEGACY;
    LOCKED(&core_pinned_lock);
    struct pinned_block *block = ptr ? table_get(&all.blocks, (uintptr_t)ptr) : NULL;
    if (!block) return KINTSU_ERR_POINTER;
    for (size_t i = 0; i < block->users.count; i++) {
        kintsu_device_stream known = block->users.items[i].stream;
        if (known.handle == stream.handle && known.device == stream.device) return KINTSU_OK;
    }
    struct driver_device info;
    if (!(all.devices & bit(stream.device)))
        TRY(all.driver->open_device(all.driver->ctx, stream.device, &info));
    all.devices |= bit(stream.device);
    return ARRAY_APPEND(block->users, (struct user){stream, NULL});
}

kintsu_status pinned_free(const void *ptr) {
    LOCKED(&core_pinned_lock);
    struct table_entry *entry = table_find(&all.blocks, (uintptr_t)ptr);
    if (!entry) return KINTSU_ERR_POINTER;
    struct pinned_block *block = entry_value(entry);
    table_remove(&all.blocks, entry);
    all.stats.requested -= block->requested;
    all.stats.pending += block->span->size;
    block->freed = ++all.ticks;
    list_append(&all.held, &block->hold);
    error_mute();
    for (size_t i = 0; i < block->users.count; i++)
        fence(&block->users.items[i]);
    error_unmute();
    if (!block->users.count) end_block(block);
    return KINTSU_OK;
}

/* ---- Looking, and the end ---- */

uint64_t pinned_devices(void) {
    LOCKED(&core_pinned_lock);
    return all.devices;
}

kintsu_host_stats pinned_stats(void) {
    LOCKED(&core_pinned_lock);
    kintsu_host_stats stats = all.stats;
    stats.struct_size = sizeof stats;
    stats.live_blocks = all.blocks.count;
    return stats;
}

kintsu_status pinned_destroy(void) {
    TABLE_EACH(pinned_block, block, &all.blocks) {
        all.stats.pending += block->span->size;
        list_append(&all.held, &block->hold);
    }
    TRY(pinned_trim());
    for (size_t i = 0; i < all.heaps.count; i++) {
        pinned_heap_destroy(all.heaps.items[i]);
        host_free(all.heaps.items[i]);
    }
    host_free(all.heaps.items);
    table_destroy(&all.blocks);
    host_free(all.leftovers.list.items);
    all = (__typeof__(all)){0};
    return KINTSU_OK;
}
