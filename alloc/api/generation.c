#include "generation.h"

#include "base/host.h"
#include "device/streams.h"
#include "device/wait.h"
#include "process/core.h"
#include "process/lookup.h"
#include "record/recorder.h"

#include <inttypes.h>
#include <stdlib.h>

struct generation {
    kintsu_generation id;
    struct generation *parent;
    struct link members;           /* Of block_extra records, from any device. */
    struct link children, sibling; /* Open ones. */
};

/* Under the lock. */
static struct lock lock;
static struct table generations;
static kintsu_generation last_id;
static uint64_t last_serial;

/* The thread's current generation and its ancestors, outermost first; core_thread has the depth.
 * Ids rather than pointers, since another thread may end any of them. The innermost one that is
 * still open is current. */
static _Thread_local kintsu_generation chain[KINTSU_MAX_GENERATION_DEPTH];

void generations_lock(void) {
    lock_acquire(&lock);
}

void generations_unlock(void) {
    lock_release(&lock);
}

static struct generation *current(void) {
    for (; core_thread.generation_depth; core_thread.generation_depth--) {
        struct generation *found = table_get(&generations, chain[core_thread.generation_depth - 1]);
        if (found) return found;
    }
    return NULL;
}

static unsigned depth_of(const struct generation *generation) {
    unsigned depth = 0;
    for (; generation; generation = generation->parent)
        depth++;
    return depth;
}

static void make_current(const struct generation *generation) {
    unsigned depth = depth_of(generation);
    core_thread.generation_depth = depth;
    for (; generation; generation = generation->parent)
        chain[--depth] = generation->id;
}

static kintsu_status find(kintsu_generation id, struct generation **generation) {
    *generation = table_get(&generations, id);
    if (*generation) return KINTSU_OK;
    return fail(KINTSU_ERR_STALE, "generation %" PRIu64 " %s", id,
                id && id <= last_id ? "has already ended" : "never existed");
}

/* ---- Members ---- */

static void move_member(struct block_extra *extra, struct generation *to) {
    if (extra->generation) list_remove(&extra->member);
    extra->generation = to;
    extra->generation_id = to ? to->id : 0;
    if (to) list_append(&to->members, &extra->member);
}

void generation_join(struct block_extra *extra, int device) {
    LOCKED(&lock);
    extra->device = device;
    extra->serial = ++last_serial;
    move_member(extra, current());
}

void generation_part(struct block_extra *extra) {
    if (!extra->generation) return;
    LOCKED(&lock);
    move_member(extra, NULL);
}

kintsu_status kintsu_generation_keep(void *ptr) {
    LOCK_BLOCK(dev, block, ptr);
    struct block_extra *extra = block->block.extra;
    if (!extra || !extra->generation)
        return fail(KINTSU_ERR_ARGUMENT, "the block at %p is in no generation", ptr);
    LOCKED(&lock);
    move_member(extra, extra->generation->parent);
    return KINTSU_OK;
}

/* ---- Beginning, entering and leaving ---- */

static void set_parent(struct generation *generation, struct generation *parent) {
    list_remove(&generation->sibling);
    generation->parent = parent;
    if (parent) list_append(&parent->children, &generation->sibling);
}

kintsu_status kintsu_generation_begin(kintsu_generation *id) {
    if (!id) return fail(KINTSU_ERR_ARGUMENT, "there is no place to store the generation");
    *id = 0;
    TRY(core_usable());
    recorder_keep_to_limit(); /* Its end is written under every lock. */
    LOCKED(&lock);
    struct generation *parent = current();
    if (depth_of(parent) == KINTSU_MAX_GENERATION_DEPTH)
        return fail(KINTSU_ERR_ARGUMENT,
                    "generations nest %d deep at most: end or leave one before the next begins",
                    KINTSU_MAX_GENERATION_DEPTH);
    TRY(table_reserve(&generations));
    struct generation *generation = host_alloc(sizeof *generation);
    if (!generation) return KINTSU_ERR_HOST_MEMORY;
    *id = generation->id = ++last_id;
    list_init(&generation->members);
    list_init(&generation->children);
    list_init(&generation->sibling);
    set_parent(generation, parent);
    table_insert(&generations, generation->id, generation);
    core_open_scopes++;
    make_current(generation);
    return KINTSU_OK;
}

kintsu_status kintsu_generation_enter(kintsu_generation id) {
    TRY(core_usable());
    LOCKED(&lock);
    struct generation *generation = NULL;
    if (id) TRY(find(id, &generation));
    make_current(generation);
    return KINTSU_OK;
}

kintsu_status kintsu_generation_leave(kintsu_generation id) {
    TRY(core_usable());
    LOCKED(&lock);
    struct generation *generation;
    TRY(find(id, &generation));
    if (generation != current())
        return fail(KINTSU_ERR_ARGUMENT, "generation %" PRIu64 " is not current on this thread",
                    id);
    make_current(generation->parent);
    return KINTSU_OK;
}

kintsu_generation kintsu_generation_current(void) {
    LOCKED(&lock);
    const struct generation *generation = current();
    kintsu_generation id = generation ? generation->id : 0;
    return id;
}

/* ---- Ending. Every device is locked, so that a generation ends on all of them at once. ---- */

static void destroy(struct generation *generation) {
    if (recorder_is_on()) recorder_step(depth_of(generation), 0);
    LIST_EACH(block_extra, extra, &generation->members, member) {
        move_member(extra, generation->parent);
    }
    LIST_EACH(generation, child, &generation->children, sibling) {
        set_parent(child, generation->parent);
    }
    list_remove(&generation->sibling);
    table_remove(&generations, table_find(&generations, generation->id));
    core_open_scopes--;
    host_free(generation);
}

struct survivor {
    uint64_t serial;
    kintsu_range range;
};

struct survivors {
    ARRAY(struct survivor) list;
};

static kintsu_status close_generation(kintsu_generation id, struct survivors *survivors) {
    struct generation *generation;
    TRY(find(id, &generation));
    LIST_EACH(block_extra, extra, &generation->members, member) {
        if (!survivors) break;
        TRY(ARRAY_RESERVE(survivors->list, survivors->list.count + 1));
        struct survivor *survivor = &survivors->list.items[survivors->list.count++];
        survivor->serial = extra->serial;
        block_describe(core_device(extra->device), extra->block, &survivor->range);
    }
    destroy(generation);
    return KINTSU_OK;
}

static int by_age(const void *a, const void *b) {
    uint64_t first = ((const struct survivor *)a)->serial;
    uint64_t second = ((const struct survivor *)b)->serial;
    return (first > second) - (first < second);
}

kintsu_status kintsu_generation_close(kintsu_generation id, kintsu_visitor visit, void *user) {
    TRY(core_usable());
    struct survivors survivors = {0};
    core_lock_all();
    generations_lock();
    kintsu_status status = close_generation(id, visit ? &survivors : NULL);
    generations_unlock();
    core_unlock_all();
    if (status == KINTSU_OK && visit && survivors.list.count) {
        qsort(survivors.list.items, survivors.list.count, sizeof(struct survivor), by_age);
        for (size_t i = 0; i < survivors.list.count; i++)
            if (!visit(&survivors.list.items[i].range, user)) break;
    }
    host_free(survivors.list.items);
    return status;
}

static bool is_ours_to_free(const struct block_extra *extra) {
    return !extra->managed && !block_heap(&core_device(extra->device)->heaps, extra->block)->pool;
}

/* Masks of the devices whose legacy stream needed one, and of those where it could not be queued.
 */
struct barriers {
    uint64_t tried, refused;
};

/* The caller names no stream, so another thread may bring a blocking one into its capture at any
 * moment. Hence the capture guard. */
static kintsu_status queue_barrier_once(struct device *dev, struct stream_clock *clock,
                                        struct barriers *barriers) {
    if (!streams_free_needs_barrier(&dev->streams, clock) || barriers->tried & bit(clock->device))
        return KINTSU_OK;
    bool queued = false;
    if (capture_guards_enter(bit(clock->device))) {
        kintsu_status status = streams_queue_barrier(dev, clock, 0, &queued);
        capture_guards_leave(bit(clock->device));
        TRY(status);
    }
    barriers->tried |= bit(clock->device);
    if (!queued) barriers->refused |= bit(clock->device);
    return KINTSU_OK;
}

/* NULL if the block has to wait for the devices. Any stream but the legacy one may be gone by now,
 * so the free is left unfenced, which is all that the stream itself needs to use the memory again.
 */
static struct stream_clock *freeing_clock(const struct device *dev, const struct span *block,
                                          const struct barriers *barriers) {
    const struct stream_clock *clock = block->block.clock;
    if (!clock || (barriers->refused & bit(clock->device) &&
                   streams_free_needs_barrier(&dev->streams, clock)))
        return NULL;
    return clock->owner;
}

/* Sets a bit in `unordered` for each device with a block that no stream allocated. */
static kintsu_status free_generation(kintsu_generation id, uint64_t *unordered) {
    struct generation *generation;
    TRY(find(id, &generation));
    LIST_EACH(generation, child, &generation->children, sibling) {
        return fail(KINTSU_ERR_BUSY, "generation %" PRIu64 " has an open child, %" PRIu64, id,
                    child->id);
    }
    struct barriers barriers = {0};
    LIST_EACH(block_extra, extra, &generation->members, member) {
        struct device *dev = core_device(extra->device);
        if (!is_ours_to_free(extra)) continue;
        if (extra->block->block.clock)
            TRY(queue_barrier_once(dev, extra->block->block.clock, &barriers));
        else
            *unordered |= bit(dev->index);
        struct stream_clock *clock = freeing_clock(dev, extra->block, &barriers);
        if (!clock) TRY(block_wait_for_devices(dev, extra->block, &clock));
        TRY(block_prepare_free(&dev->heaps, extra->block, clock));
    }
    LIST_EACH(block_extra, extra, &generation->members, member) {
        struct device *dev = core_device(extra->device);
        if (!is_ours_to_free(extra)) continue;
        struct stream_clock *clock = freeing_clock(dev, extra->block, &barriers);
        if (!clock) clock = dev->streams.device_clocks[dev->index];
        move_member(extra, NULL);
        block_free(dev, extra->block, clock, clock_now(&dev->clocks, clock));
    }
    destroy(generation);
    return KINTSU_OK;
}

/* The memory is safely pending either way, so a failure here only delays its reuse. */
static void wait_like_kintsu_free(struct device *dev) {
    error_mute();
    device_lock(dev);
    struct wait wait = {.scope = SCOPE_DEVICES, .began_by = dev->clocks.ticks};
    for (bool waited = true; waited && wait_briefly(dev, &wait, &waited) == KINTSU_OK;) {
    }
    device_unlock(dev);
    error_unmute();
}

kintsu_status kintsu_generation_free(kintsu_generation id) {
    TRY(core_usable());
    uint64_t unordered = 0;
    core_lock_all();
    generations_lock();
    kintsu_status status = free_generation(id, &unordered);
    generations_unlock();
    core_unlock_all();
    for (; status == KINTSU_OK && unordered; unordered &= unordered - 1)
        wait_like_kintsu_free(core_device(lowest_bit(unordered)));
    return status;
}

void generations_destroy_all(void) {
    TABLE_EACH(generation, generation, &generations)
        host_free(generation);
    table_destroy(&generations);
    core_open_scopes = 0;
}
