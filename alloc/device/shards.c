#include "shards.h"

#include "base/host.h"
#include "heap/borders.h"

enum {
    SPANS_AT_ONCE = 64,

    /* A shard takes this share, for each open shard, of the safe memory or of the room below a
     * peak. It then seldom comes back for more, and its blocks lie together. */
    SHARE_DIVISOR = 2,

    /* Parting the shards' spans walks all spans, so it waits until one shard has made as many
     * allocations as there are blocks, and then for this many times more each time. */
    PARTING_GROWTH = 4,

    /* Shards that are closed after fewer allocations each have cost more than they saved. The
     * pause after that doubles each time. */
    WORTHWHILE_ALLOCATIONS = 128,
    LEAST_PAUSE = 256,
    MOST_PAUSE = 65536
};

#define EACH_OPEN_SHARD(item, shards)                                                              \
    for (struct shard * (item) = (shards)->items; (item) < (shards)->items + (shards)->open_count; \
         (item)++)

_Thread_local volatile bool thread_is_in_shard;

void shards_init(struct shards *shards, struct blocks *blocks, struct heaps *heaps,
                 struct clocks *clocks) {
    shards->blocks = blocks;
    shards->heaps = heaps;
    shards->clocks = clocks;
}

/* Without `hit_lock` this is a guess, until the shard has been locked. */
ALWAYS_INLINE struct shard *shard_of(struct shards *shards, kintsu_stream stream) {
    unsigned count = atomic_load_explicit(&shards->open_count, memory_order_relaxed);
    for (unsigned i = 0; i < count; i++)
        if (atomic_load_explicit(&shards->streams[i], memory_order_relaxed) == stream)
            return &shards->items[i];
    return NULL;
}

ALWAYS_INLINE int64_t shard_added(const struct shard *shard, enum live_total total) {
    const struct blocks *own = &shard->blocks;
    return (int64_t)(total == LIVE_REQUESTED   ? own->requested
                     : total == LIVE_ALLOCATED ? own->allocated
                                               : own->table.count - shard->freed.count);
}

ALWAYS_INLINE int64_t shard_room(const struct shard *shard, enum live_total total) {
    return shard->allowance[total] - shard_added(shard, total);
}

ALWAYS_INLINE int64_t request_adds(uint64_t size, enum live_total total) {
    return (int64_t)(total == LIVE_REQUESTED   ? size
                     : total == LIVE_ALLOCATED ? round_up(size, BLOCK_UNIT)
                                               : 1);
}

/* Makes the shard's room that of the request plus a share of what is left, if there is enough. */
static __attribute__((noinline)) bool adjust_allowance(struct shards *shards, struct shard *shard,
                                                       enum live_total total, int64_t adds) {
    int64_t room = shard_room(shard, total) - adds;
    int64_t unshared = atomic_load_explicit(&shards->unshared[total], memory_order_relaxed);
    int64_t share;
    do {
        if (unshared + room < 0) return false;
        share = (unshared + room) / (SHARE_DIVISOR * (int64_t)shards->open_count);
    } while (!atomic_compare_exchange_weak(&shards->unshared[total], &unshared,
                                           unshared + room - share));
    shard->allowance[total] += share - room;
    shard->most_room[total] = 2 * (uint64_t)share;
    return true;
}

/* ---- Hits ---- */

ALWAYS_INLINE void leave(struct shard *shard) {
    lock_release(&shard->lock);
    atomic_signal_fence(memory_order_seq_cst);
    thread_is_in_shard = false;
}

ALWAYS_INLINE struct shard *enter(struct shards *shards, kintsu_stream stream) {
    struct shard *shard = shard_of(shards, stream);
    if (!shard) return NULL;
    if (UNLIKELY(atomic_load_explicit(&shards->all_are_wanted, memory_order_relaxed)))
        lock_stand_back(&shards->all_are_wanted);
    thread_is_in_shard = true;
    atomic_signal_fence(memory_order_seq_cst);
    lock_acquire(&shard->lock);
    if (LIKELY(shard->clock && shard->clock->handle == stream)) return shard;
    leave(shard);
    return NULL;
}

ALWAYS_INLINE struct free_list *list_for(const struct shard *shard, uint64_t size) {
    return shard->clock->owner->main_lists[heap_index_for(size)];
}

ALWAYS_INLINE uint64_t allocate_in(struct shards *shards, struct shard *shard, uint64_t size,
                                   const void *site) {
    struct free_list *list = list_for(shard, size);
    if (UNLIKELY(!list || !shard->spans.spares || shard->blocks.allocations >= shard->next_parting))
        return 0;
#pragma GCC unroll 3
    for (enum live_total total = 0; total < LIVE_TOTALS; total++) {
        int64_t adds = request_adds(size, total);
        if (UNLIKELY((uint64_t)(shard_room(shard, total) - adds) > shard->most_room[total]) &&
            !adjust_allowance(shards, shard, total, adds))
            return 0;
    }
    uint64_t rounded = round_up(size, BLOCK_UNIT);
    struct span *span = free_list_fit_quickly(list, rounded);
    if (UNLIKELY(!span || table_reserve(&shard->blocks.table) != KINTSU_OK)) return 0;
    heap_take(list, span, rounded);
    block_begin(&shard->blocks, list->heap, span, size, shard->clock, site);
    return span->addr;
}

uint64_t shard_allocate(struct shards *shards, kintsu_stream stream, uint64_t size,
                        const void *site) {
    struct shard *shard = enter(shards, stream);
    if (!shard) return 0;
    uint64_t addr = allocate_in(shards, shard, size, site);
    leave(shard);
    return addr;
}

/* Only the stream that allocated a block frees it here, so no two shards write to one entry of the
 * device's table, or count references to one clock. */
ALWAYS_INLINE bool free_in(const struct shards *shards, struct shard *shard, uint64_t addr) {
    struct stream_clock *owner = shard->clock->owner;
    struct table_entry *own = table_find(&shard->blocks.table, addr);
    struct table_entry *entry = LIKELY(own) ? own : table_find(&shards->blocks->table, addr);
    struct span *block = entry ? entry_value(entry) : NULL;
    if (UNLIKELY(!block || block->block.clock != shard->clock || block->block.extra ||
                 span_list_id(block) >= MAIN_HEAPS))
        return false;
    struct free_list *list = owner->main_lists[span_list_id(block)];
    if (UNLIKELY(!list || clock_epoch(owner, owner->open)->state != EPOCH_UNFENCED)) return false;
    if (LIKELY(own))
        table_remove(&shard->blocks.table, own);
    else if (ARRAY_PUSH(shard->freed, addr))
        entry->word = 0;
    else
        return false;
    block_uncount(&shard->blocks, block);
    free_list_put(list, block, owner->open);
    return true;
}

bool shard_free(struct shards *shards, kintsu_stream stream, uint64_t addr) {
    struct shard *shard = enter(shards, stream);
    if (!shard) return false;
    bool is_freed = free_in(shards, shard, addr);
    leave(shard);
    return is_freed;
}

/* ---- Opening and supplying ---- */

static void lock_all(struct shards *shards) {
    shards->all_are_wanted = true;
    EACH_OPEN_SHARD(shard, shards)
    lock_acquire(&shard->lock);
}

static void unlock_all(struct shards *shards) {
    EACH_OPEN_SHARD(shard, shards)
    lock_release(&shard->lock);
    shards->all_are_wanted = false;
}

static void make_lists_private(const struct stream_clock *clock, struct slab *spans) {
    for (int i = 0; i < MAIN_HEAPS; i++)
        if (clock->owner->main_lists[i]) free_list_make_private(clock->owner->main_lists[i], spans);
}

static struct shard *find_or_open(struct shards *shards, struct stream_clock *clock) {
    unsigned index = shards->open_count;
    struct shard *shard = shard_of(shards, clock->handle);
    if (shard) return shard;
    if (index == MAX_SHARDS || shards->blocks->allocations < shards->pause_end) return NULL;
    shard = &shards->items[index];
    backlog_finish(shards->blocks);
    /* Its holes may have joined all the spare memory of a heap, which the others need too. */
    lock_all(shards);
    for (int i = 0; i < MAIN_HEAPS; i++)
        if (clock->owner->main_lists[i]) free_list_sweep(clock->owner->main_lists[i]);
    unlock_all(shards);
    LOCKED(&shard->lock);
    shard->clock = clock;
    shard->next_parting = shards->blocks->peak_blocks + WORTHWHILE_ALLOCATIONS;
    make_lists_private(clock, &shard->spans);
    shards->were_opened = true;
    /* Processors fetch cache lines in pairs, so from now on each new span gets a pair to itself. */
    shards->heaps->spans.item_bytes = 2 * sizeof(struct span);
    shards->streams[index] = clock->handle;
    shards->open_count = index + 1;
    return shard;
}

bool shard_open(struct shards *shards, struct stream_clock *clock) {
    if (!find_or_open(shards, clock)) return false;
    if (clock_epoch(clock->owner, clock->owner->open)->state == EPOCH_UNFENCED) return true;
    lock_all(shards);
    (void)clock_now(shards->clocks, clock->owner);
    unlock_all(shards);
    return true;
}

static uint64_t *peak_of(struct blocks *blocks, enum live_total total) {
    return total == LIVE_REQUESTED   ? &blocks->peak_requested
           : total == LIVE_ALLOCATED ? &blocks->peak_allocated
                                     : &blocks->peak_blocks;
}

static uint64_t live_total_of(const struct shards *shards, enum live_total total) {
    const struct blocks *blocks = shards->blocks;
    uint64_t live = total == LIVE_REQUESTED   ? blocks->requested
                    : total == LIVE_ALLOCATED ? blocks->allocated
                                              : blocks->table.count;
    for (unsigned i = 0; i < shards->open_count; i++)
        live += (uint64_t)shard_added(&shards->items[i], total);
    return live;
}

/* Takes back every shard's room, and raises the peak if the request needs more than that. */
static void make_room_for(struct shards *shards, enum live_total total, int64_t adds) {
    uint64_t live = live_total_of(shards, total);
    uint64_t *peak = peak_of(shards->blocks, total);
    *peak = max_u64(*peak, live + (uint64_t)adds);
    shards->unshared[total] = (int64_t)(*peak - live);
    EACH_OPEN_SHARD(shard, shards)
    shard->allowance[total] = shard_added(shard, total);
}

/* The device's table must have room for every block when the shards close. */
static kintsu_status reserve_records(struct shards *shards, struct shard *shard) {
    struct table *table = &shards->blocks->table;
    while (table->max_count <= live_total_of(shards, LIVE_BLOCKS))
        TRY(table_grow(table));
    int spans = shard->spans.spares ? 0 : SPANS_AT_ONCE;
    TRY(slab_reserve(&shards->heaps->spans, (size_t)spans + 1));
    while (spans--)
        slab_give(&shard->spans, slab_take(&shards->heaps->spans));
    return table_reserve(&shard->blocks.table);
}

/* A span that no shard has is not written while they are open, so it needs no border. */
static const void *shard_with(const void *context, const struct span *span) {
    const struct shards *shards = context;
    for (unsigned i = 0; i < shards->open_count; i++) {
        const struct stream_clock *clock = shards->items[i].clock;
        if (span_kind(span) == SPAN_BLOCK
                ? span->block.clock == clock
                : span_kind(span) == SPAN_FREE &&
                      heaps_list_of(shards->heaps, span)->clock == clock->owner)
            return clock;
    }
    return NULL;
}

static void part_spans(struct shards *shards, uint64_t allocations) {
    for (int i = 0; i < MAIN_HEAPS; i++)
        borders_add(&shards->borders, &shards->heaps->main[i], shard_with, shards);
    EACH_OPEN_SHARD(shard, shards)
    shard->next_parting = shard->blocks.allocations + PARTING_GROWTH * allocations;
}

static bool find_hole(struct shards *shards, struct free_list *list, uint64_t size) {
    uint64_t share = list->heap->safe->free_bytes / (SHARE_DIVISOR * (shards->open_count + 1ULL));
    return free_list_fit_quickly(list, size) ||
           free_list_claim_safe(list, size, round_up(max_u64(size, share), BLOCK_UNIT));
}

uint64_t shard_allocate_slowly(struct shards *shards, kintsu_stream stream, uint64_t size,
                               const void *site) {
    struct shard *shard = shard_of(shards, stream);
    struct free_list *list = list_for(shard, size);
    uint64_t addr = 0;
    lock_all(shards);
    if (shard->blocks.allocations >= shard->next_parting)
        part_spans(shards, shard->blocks.allocations);
    /* A peak rises only for a request that can no longer fail. */
    if (list && reserve_records(shards, shard) == KINTSU_OK &&
        find_hole(shards, list, round_up(size, BLOCK_UNIT))) {
        for (enum live_total total = 0; total < LIVE_TOTALS; total++)
            if (shard_room(shard, total) + shards->unshared[total] < request_adds(size, total))
                make_room_for(shards, total, request_adds(size, total));
        addr = allocate_in(shards, shard, size, site);
        KINTSU_ASSERT(addr);
    }
    unlock_all(shards);
    return addr;
}

/* ---- Closing ---- */

static void close_shard(const struct shards *shards, struct shard *shard) {
    struct blocks *blocks = shards->blocks;
    struct table *own = &shard->blocks.table;
    for (size_t i = 0; own->count && i <= own->mask; i++)
        if (own->slots[i].key)
            *table_insert(&blocks->table, own->slots[i].key, NULL) = own->slots[i];
    blocks->allocations += shard->blocks.allocations;
    blocks->requested += shard->blocks.requested;
    blocks->allocated += shard->blocks.allocated;
    make_lists_private(shard->clock, NULL);
    while (shard->spans.spares)
        slab_give(&shards->heaps->spans, slab_take(&shard->spans));

    table_destroy(own);
    host_free(shard->freed.items);
    shard->freed = (__typeof__(shard->freed)){0};
    shard->blocks = (struct blocks){0};
    for (enum live_total total = 0; total < LIVE_TOTALS; total++)
        shard->allowance[total] = 0;
    shard->clock = NULL;
}

/* The emptied entries go first, so that the table never has more blocks than at its peak. */
static void close_and_unlock_all(struct shards *shards) {
    struct blocks *blocks = shards->blocks;
    uint64_t before = blocks->allocations;
    borders_remove(&shards->borders, &shards->heaps->spans);
    for (enum live_total total = 0; total < LIVE_TOTALS; total++)
        shards->unshared[total] = 0;
    EACH_OPEN_SHARD(shard, shards)
    for (size_t i = 0; i < shard->freed.count; i++)
        table_remove(&blocks->table, table_find(&blocks->table, shard->freed.items[i]));
    EACH_OPEN_SHARD(shard, shards)
    close_shard(shards, shard);
    unlock_all(shards);
    blocks->low_water = min_u64(blocks->low_water, blocks->requested);

    bool has_paid = (blocks->allocations - before) / shards->open_count >= WORTHWHILE_ALLOCATIONS;
    shards->pause = has_paid ? 0 : min_u64(max_u64(2 * shards->pause, LEAST_PAUSE), MOST_PAUSE);
    shards->pause_end = blocks->allocations + shards->pause;
    shards->open_count = 0;
}

void shards_close_open_ones(struct shards *shards) {
    lock_all(shards);
    close_and_unlock_all(shards);
}

bool shards_close_soon(struct shards *shards) {
    if (!shards_are_open(shards)) return true;
    EACH_OPEN_SHARD(shard, shards) {
        if (lock_acquire_soon(&shard->lock)) continue;
        while (shard != shards->items)
            lock_release(&(--shard)->lock);
        return false;
    }
    close_and_unlock_all(shards);
    return true;
}
