#include "place.h"

#include "base/units.h"
#include "block.h"
#include "heap/stitch.h"
#include "hits.h"
#include "release.h"
#include "sheet.h"
#include "turnover.h"
#include "wait.h"

/* Spans for growing and then carving one block, or for undoing the growth. */
#define SPARE_SPANS 8

/* From this size up, growth asks the driver how much is free, rather than find out by filling the
 * device and undoing that. */
#define CAUTIOUS_GROWTH_BYTES (256 * MIB)

/* Surplus views are worth fencing a whole device for once there are this many. */
#define VIEW_BACKLOG 64

/* A view that a kept clock freed stays mapped until a trim or the limit. With this many beyond
 * `max_views`, the heap grows rather than build more. */
#define MAX_KEPT_VIEWS 4096

/* Hits may take the very holes that a plan needs. After so many such rounds they have to wait. */
#define MAX_DISTURBANCES 3

/* What stands between a request and its memory. */
enum obstacle {
    OBSTACLE_NONE,    /* It was placed, or something changed and it should be tried again. */
    OBSTACLE_PENDING, /* Growing is possible, but waiting would be thriftier. */
    OBSTACLE_FULL
};

struct search {
    struct device *dev;
    const struct want *want;
    struct placed *placed;
    struct free_list *list;
    enum obstacle obstacle;
    bool may_stitch;
    bool tight;                 /* The device has had no room for some growth. */
    kintsu_status view_failure; /* What ended the stitching, if anything did. */
    bool count_ends;            /* See build_view. */
    bool patient;               /* Still willing to wait rather than grow. */
    bool gave_up_views;         /* Once is all that can help. */
    bool waited;                /* The lock has been dropped. */
    bool is_disturbed;          /* Hits have come since this attempt looked at the holes. */
    unsigned disturbances;
    uint64_t ceiling;     /* The most that the device let us reserve, once it has refused. */
    uint64_t headroom;    /* The want's, until only a wait could keep to that. */
    uint64_t room;        /* For growth, as last computed. */
    uint64_t deadline_ns; /* Of patience. */
    uint64_t began_by;    /* The epochs to wait for when full. */
};

/* ---- Around calls of the driver ---- */

static void admit_hits(const struct search *search) {
    if (search->disturbances < MAX_DISTURBANCES) hits_admit(search->dev);
}

static void shut_out_hits(struct search *search) {
    if (search->disturbances == MAX_DISTURBANCES || !hits_shut_out(search->dev)) return;
    search->disturbances++;
    search->is_disturbed = true;
}

/* ---- Using what there is ---- */

static void use_hole(const struct search *search, struct free_list *list) {
    const struct want *want = search->want;
    heap_gather(list);
    uint64_t alignment = want->alignment;
    /* A small block that ends up among the large ones keeps to their rule. */
    if (want->client == CLIENT_FRAMEWORK && list->heap->index == HEAP_LARGE)
        alignment = search->dev->memory.host_page_bytes;
    struct span *hole = heap_fit(list, want->size, alignment);
    if (!hole) return;
    search->placed->heap = list->heap;
    search->placed->span = heap_carve(list, hole, round_up(hole->addr, alignment), want->size);
}

static kintsu_status use_view(const struct search *search, struct view *view) {
    struct device *dev = search->dev;
    TRY(slab_reserve(&dev->heaps.spans, 2 * (size_t)view->range_count + 1));
    view_lend(&dev->views, view, search->want->size);
    struct span *span = slab_take(&dev->heaps.spans);
    *span = (struct span){.addr = view->addr + view->offset, .size = search->want->size};
    *search->placed = (struct placed){search->want->heap, span, view};
    return KINTSU_OK;
}

/* ---- Making room ---- */

static kintsu_status map_pages(struct search *search, struct growth *growth) {
    struct device *dev = search->dev;
    struct memory *memory = &dev->memory;
    struct heap *heap = search->list->heap;
    if (memory->backing) {
        TRY(pages_grow(memory, search->list, growth, &search->room));
    } else {
        TRY(pages_prepare(memory, heap, growth, search->room));
        admit_hits(search);
        struct new_pages made = pages_make(memory, heap, growth, search->room);
        shut_out_hits(search);
        if (made.status == KINTSU_OK && search->is_disturbed)
            made.status = place_reserve_records(dev);
        TRY(pages_publish(memory, search->list, growth, made, &search->room));
    }
    events_tell(dev, &(struct event){EVENT_MAPPED, heap, growth->addr, .bytes = growth->bytes});
    return KINTSU_OK;
}

kintsu_status place_grow(struct device *dev, struct free_list *list, struct growth *growth,
                         uint64_t *room) {
    struct search search = {.dev = dev, .list = list, .room = *room};
    kintsu_status status = map_pages(&search, growth);
    *room = search.room;
    return status;
}

static kintsu_status measure_room(struct search *search, uint64_t wanted) {
    struct device *dev = search->dev;
    search->room = excess(min_u64(dev->memory.limit, search->ceiling), dev->memory.reserved);
    uint64_t headroom = search->headroom;
    if (wanted >= CAUTIOUS_GROWTH_BYTES || search->ceiling != UINT64_MAX || headroom) {
        uint64_t free_bytes;
        /* A job that spills would try in vain for every request. */
        uint64_t to_try = search->want->may_spill ? 0 : min_u64(wanted, search->room);
        TRY(pages_device_room(&dev->memory, to_try, &free_bytes));
        search->room = min_u64(search->room, excess(free_bytes, headroom));
    }
    search->room = round_down(search->room, dev->memory.info.granularity);
    return KINTSU_OK;
}

/* Before a heap grows, gives back what others hold idle and it cannot reach through a view. May
 * enlarge the growth, so that memory that was reserved ahead stays reserved. */
static kintsu_status trade_idle_pages(const struct search *search, struct growth *growth) {
    struct device *dev = search->dev;
    struct heap *heap = search->want->heap;
    uint64_t released = 0;
    TRY(release_collect_pools(dev, UINT64_MAX, &released));
    if (heap->index == HEAP_LARGE || released >= growth->bytes) return KINTSU_OK;
    if (sanitize_is_on(dev)) return KINTSU_OK; /* Giving back would wait for the device. */
    if (dev->memory.reserved + growth->bytes <= blocks_demand(&dev->blocks, search->want->size))
        return KINTSU_OK;
    uint64_t from_pools = released;
    TRY(release_idle_pages(dev, &heap->pair[HEAP_LARGE], growth->bytes, &released));
    if (heap->index == HEAP_SMALL && released - from_pools > growth->bytes)
        growth->bytes =
            min_u64(released - from_pools,
                    growth->gap ? pages_gap_end(&dev->memory, heap, growth->gap) - growth->addr
                                : UINT64_MAX);
    return KINTSU_OK;
}

/* Turns idle pages of any size and place into room, those of the `other` heap first. */
static kintsu_status release_for_room(const struct search *search, struct heap *other,
                                      uint64_t *released) {
    struct device *dev = search->dev;
    uint64_t wanted =
        excess(round_up(search->want->size, dev->memory.info.granularity), search->room) +
        excess(dev->memory.reserved, dev->memory.limit);
    TRY(release_idle_pages(dev, other, wanted, released));
    return release_idle_pages(dev, &other->pair[MAIN_HEAPS - 1 - other->index], wanted, released);
}

/* For a request that cannot be stitched. Pinning a page of the wrong heap beats failing, and above
 * the limit, where what is released may not be had again, it comes first. */
static kintsu_status make_room(struct search *search) {
    struct device *dev = search->dev;
    const struct want *want = search->want;
    struct heap *other =
        &want->heap->pair[want->heap->index == HEAP_LARGE ? HEAP_SMALL : HEAP_LARGE];
    bool above_limit = dev->memory.reserved > dev->memory.limit;
    uint64_t released = 0;
    if (!above_limit) TRY(release_for_room(search, other, &released));
    if (!released && !want->heap->pool) {
        struct free_list *list;
        TRY(heap_get_list(other, want->clock, &list));
        TRY(slab_reserve(&dev->heaps.spans, SPARE_SPANS));
        use_hole(search, list);
        if (search->placed->span) return KINTSU_OK;
    }
    if (above_limit) TRY(release_for_room(search, other, &released));
    if (!released) search->obstacle = OBSTACLE_FULL;
    return KINTSU_OK;
}

/* Sets `grown` if the plan still holds afterwards, or else says why not. */
static kintsu_status grow(struct search *search, struct growth *growth, bool *grown) {
    struct device *dev = search->dev;
    *grown = false;
    if (search->patient &&
        wait_is_thriftier(dev, search->want->clock, search->want->heap, search->want->size)) {
        search->obstacle = OBSTACLE_PENDING;
        return KINTSU_OK;
    }
    uint64_t needed = growth->bytes;
    TRY(trade_idle_pages(search, growth));
    TRY(measure_room(search, needed));
    if (needed > search->room && dev->holds.quarantined_count) {
        blocks_end_quarantine(dev, 0);
        return KINTSU_OK;
    }
    if (needed > search->room) {
        uint64_t released = 0;
        TRY(release_other_pairs(
            dev, search->want->heap->pair,
            needed - search->room + excess(dev->memory.reserved, dev->memory.limit), &released));
        if (released) return KINTSU_OK;
        if (!search->may_stitch) return make_room(search);
        if (search->tight) search->obstacle = OBSTACLE_FULL;
        search->tight = true;
        return KINTSU_OK;
    }
    growth->bytes = min_u64(growth->bytes, search->room);
    TRY(slab_reserve(&dev->heaps.spans, SPARE_SPANS));
    kintsu_status status = map_pages(search, growth);
    *grown = status == KINTSU_OK && !search->is_disturbed;
    if (status != KINTSU_ERR_NO_MEMORY) return status;
    search->ceiling = dev->memory.reserved + search->room;
    search->tight = true;
    return KINTSU_OK;
}

static kintsu_status extend(struct search *search, struct growth *growth) {
    bool grown;
    TRY(grow(search, growth, &grown));
    if (!grown) return KINTSU_OK;
    search->placed->heap = search->list->heap;
    search->placed->span =
        heap_carve(search->list, growth->gap, growth->block_addr, search->want->size);
    return KINTSU_OK;
}

/* ---- Stitching ---- */

/* Of the holes whose capacity has just been measured. */
static kintsu_status join_holes(struct search *search) {
    struct device *dev = search->dev;
    const struct want *want = search->want;
    TRY(slab_reserve(&dev->heaps.spans, 2 * dev->memory.holes.list.count + SPARE_SPANS));
    struct view *view = stitch_plan(&dev->memory, want->size, want->alignment);
    if (!view) return KINTSU_ERR_HOST_MEMORY;
    uint64_t allocations = dev->blocks.allocations;
    admit_hits(search);
    kintsu_status status = view_map(&dev->views, view, want->alignment, allocations);
    shut_out_hits(search);
    TRY(status);
    if (search->is_disturbed) {
        TRY(place_reserve_records(dev));
        TRY(stitch_survey(&dev->memory, want->heap->pair, want->clock));
        view = views_find(&dev->views, want->size, want->alignment);
    }
    return view ? use_view(search, view) : KINTSU_OK;
}

static kintsu_status build_view(struct search *search) {
    struct device *dev = search->dev;
    const struct want *want = search->want;
    TRY(stitch_survey(&dev->memory, want->heap->pair, want->clock));
    if (stitch_capacity(&dev->memory, want->alignment, true) < want->size) {
        /* Growth has joined the two holes that were to give the view its ends. */
        search->count_ends = false;
        return KINTSU_OK;
    }
    return join_holes(search);
}

static kintsu_status stitch(struct search *search, uint64_t missing) {
    struct device *dev = search->dev;
    struct growth growth =
        pages_plan_anywhere(&dev->memory, search->want->heap, missing, search->want->size);
    bool grown = false;
    if (missing) {
        TRY(grow(search, &growth, &grown));
        if (!grown) return KINTSU_OK;
        use_hole(search, search->list);
        if (search->placed->span) return KINTSU_OK;
    }
    kintsu_status status = build_view(search);
    if (search->placed->span) return KINTSU_OK;
    if (grown && !search->is_disturbed)
        release_pages(dev, search->list, growth.gap, growth.addr, growth.bytes);
    if (status != KINTSU_ERR_HOST_MEMORY && status != KINTSU_ERR_NO_MEMORY) return status;
    /* No addresses or page tables for a view. Idle views hold both, and growing needs fewer. */
    size_t idle_count = dev->views.idle_count;
    TRY(pending_poll(dev, SCOPE_STREAMS));
    views_evict(&dev->views, 0);
    search->may_stitch = dev->views.idle_count < idle_count;
    if (!search->may_stitch) search->view_failure = status;
    return KINTSU_OK;
}

static bool has_too_many_views(const struct device *dev) {
    return dev->views.idle_count >= device_option(dev, OPT_MAX_VIEWS) + MAX_KEPT_VIEWS;
}

static bool should_stitch(const struct search *search, uint64_t missing,
                          const struct growth *extension) {
    struct device *dev = search->dev;
    if (round_up(missing, dev->memory.info.granularity) >= extension->bytes) return false;
    if (search->tight || extension->bytes > excess(dev->memory.limit, dev->memory.reserved))
        return true;
    if (has_too_many_views(dev) && affinity_keeps(dev, search->want->client)) return false;
    uint64_t demand = blocks_demand(&dev->blocks, search->want->size);
    return dev->memory.reserved + extension->bytes >
           demand + stitch_slack(&dev->views, search->want->size, demand, dev->blocks.allocations);
}

/* At the limit there is no growing instead, but a wait is allowed. */
static kintsu_status give_up_kept_views(struct search *search) {
    struct device *dev = search->dev;
    bool done;
    search->gave_up_views = true;
    TRY(pending_try_synchronize(dev, dev->memory.access_mask, SCOPE_ALL, &done));
    views_evict(&dev->views, device_option(dev, OPT_MAX_VIEWS));
    return KINTSU_OK;
}

/* Sets `is_tried` unless the request is left to the general rule, which looks at every hole. */
static kintsu_status attempt_in_turnover(struct search *search, bool *is_tried) {
    struct device *dev = search->dev;
    struct memory *memory = &dev->memory;
    const struct want *want = search->want;
    TRY(stitch_sample(memory, want->heap->pair, want->clock, want->size));
    if (memory->holes.list.count < TURNOVER_LEAST_HOLES) return KINTSU_OK;
    bool may_join = stitch_capacity(memory, want->alignment, true) >= want->size &&
                    !(has_too_many_views(dev) && affinity_keeps(dev, want->client));
    bool has_pair = may_join && stitch_narrow_to_pair(memory, want->size, want->alignment);
    uint64_t demand = blocks_demand(&dev->blocks, want->size);
    uint64_t slack =
        turnover_slack(demand, has_pair, views_churn(&dev->views, dev->blocks.allocations),
                       device_option(dev, OPT_THRASH_PERCENT));
    struct growth extension =
        pages_plan_extension(memory, search->list, want->size, want->alignment);
    *is_tried = !search->tight &&
                memory->reserved + extension.bytes <= min_u64(memory->limit, demand + slack);
    if (*is_tried) return extend(search, &extension);
    kintsu_status status = may_join ? join_holes(search) : KINTSU_OK;
    *is_tried = search->placed->span || search->is_disturbed;
    return status == KINTSU_ERR_HOST_MEMORY || status == KINTSU_ERR_NO_MEMORY ? KINTSU_OK : status;
}

/* ---- The search ---- */

kintsu_status place_reserve_records(struct device *dev) {
    TRY(table_reserve(&dev->blocks.table));
    TRY(slab_reserve(&dev->blocks.extras, 1));
    return slab_reserve(&dev->heaps.spans, SPARE_SPANS);
}

static kintsu_status attempt(struct search *search) {
    struct device *dev = search->dev;
    const struct want *want = search->want;
    search->obstacle = OBSTACLE_NONE;
    search->is_disturbed = false;
    TRY(place_reserve_records(dev));
    TRY(heap_get_list(want->heap, want->clock, &search->list));
    use_hole(search, search->list);
    if (search->placed->span) return KINTSU_OK;

    bool is_tried = false;
    if (turnover_note_miss(&dev->blocks, want->size) && search->may_stitch)
        TRY(attempt_in_turnover(search, &is_tried));
    if (is_tried) return KINTSU_OK;

    uint64_t missing = want->size;
    if (search->may_stitch) {
        TRY(stitch_survey(&dev->memory, want->heap->pair, want->clock));
        use_hole(search, heap_find_list(&want->heap->pair[HEAP_SMALL], want->clock));
        if (search->placed->span) return KINTSU_OK;
        struct view *view = views_find(&dev->views, want->size, want->alignment);
        if (view) return use_view(search, view);
        missing =
            excess(want->size, stitch_capacity(&dev->memory, want->alignment, search->count_ends));
    }
    struct growth extension =
        pages_plan_extension(&dev->memory, search->list, want->size, want->alignment);
    if (!search->may_stitch || !should_stitch(search, missing, &extension))
        return extend(search, &extension);
    if (has_too_many_views(dev) && affinity_keeps(dev, want->client) && !search->gave_up_views)
        return give_up_kept_views(search);
    return stitch(search, missing);
}

static void count_wait(struct search *search, bool waited) {
    if (waited && !search->waited) search->dev->counters.waits++;
    search->waited |= waited;
}

static kintsu_status wait_once(struct search *search, const struct wait *wait, bool *waited) {
    TRY(wait_briefly(search->dev, wait, waited));
    count_wait(search, *waited);
    return KINTSU_OK;
}

static kintsu_status wait_rather_than_grow(struct search *search) {
    const struct want *want = search->want;
    TRY(wait_patiently(search->dev, want->clock, want->heap, &search->deadline_ns,
                       &search->patient));
    count_wait(search, search->patient);
    return KINTSU_OK;
}

/* Waits for all that was pending when the device was found full, and for later frees only while
 * they could still be enough, so that other threads cannot keep a hopeless request waiting. */
static kintsu_status wait_when_full(struct search *search) {
    struct device *dev = search->dev;
    const struct want *want = search->want;
    uint64_t shortfall = excess(want->size, dev->memory.reserved - device_allocated(dev));
    if (search->room < shortfall) TRY(measure_room(search, shortfall));
    if (search->room < shortfall) return KINTSU_ERR_NO_MEMORY;
    if (want->may_spill && sheet_spare(dev).in_whole_pages + search->room < want->size)
        return KINTSU_ERR_NO_MEMORY;
    /* This wait has no end, so it must not come sooner than it would without the headroom. */
    if (search->headroom) {
        search->headroom = 0;
        return KINTSU_OK;
    }
    if (!search->began_by) {
        TRY(release_unclaimed_pools(dev));
        search->began_by = ++dev->clocks.ticks;
    }
    struct wait wait = {.scope = SCOPE_ALL,
                        .own = search->may_stitch ? want->clock : NULL,
                        .heap = want->heap,
                        .began_by = search->began_by};
    bool waited;
    TRY(wait_once(search, &wait, &waited));
    if (waited) return KINTSU_OK;
    wait.began_by = search->began_by = ++dev->clocks.ticks;
    if (sheet_spare(dev).in_whole_pages + search->room >= want->size)
        TRY(wait_once(search, &wait, &waited));
    return waited ? KINTSU_OK : KINTSU_ERR_NO_MEMORY;
}

/* A poll can do nothing for a kept clock. */
static bool is_only_busy_clock(const struct device *dev, const struct stream_clock *clock) {
    LIST_EACH(stream_clock, other, &dev->clocks.busy, busy) {
        if (other != clock && other->kind != CLOCK_KEPT) return false;
    }
    return true;
}

/* The default stream and attached ones are few, and go on keeping their memory. */
static kintsu_status give_up_short_lived_clocks(struct device *dev, bool *done) {
    LIST_EACH(stream_clock, clock, &dev->clocks.all, link) {
        clock->is_trimmed = clock->kind == CLOCK_KEPT;
    }
    LIST_EACH(stream_clock, clock, &dev->clocks.all, link) {
        if (clock->kind == CLOCK_ATTACHED && clock->kept) clock->kept->is_trimmed = false;
    }
    kintsu_status status =
        pending_try_synchronize(dev, dev->memory.access_mask, SCOPE_VANISHED, done);
    LIST_EACH(stream_clock, clock, &dev->clocks.all, link) {
        clock->is_trimmed = false;
    }
    return status;
}

/* A framework's request below the limit does not wait for clocks that it has no use for. */
static kintsu_status thin_out_crowd(struct device *dev, const struct want *want) {
    bool done = false;
    if (dev->streams.too_many_kept)
        TRY(give_up_short_lived_clocks(dev, &done));
    else if (dev->streams.crowded && affinity_may_wait(dev, want->client, false))
        TRY(pending_try_synchronize(dev, bit(dev->index), SCOPE_VANISHED, &done));
    if (done) dev->streams.crowded = dev->streams.too_many_kept = false;
    return KINTSU_OK;
}

/* A poll moves holes, so it comes before any plan is made. A large request needs none while its own
 * clock has freed all there is. A fence through the device would break a capture that nobody
 * announced, so a request gets it only for a backlog of views. */
static kintsu_status catch_up(struct device *dev, const struct want *want) {
    uint64_t max_views = device_option(dev, OPT_MAX_VIEWS);
    bool backlog = dev->views.idle_count > 2 * max_views + VIEW_BACKLOG;
    TRY(thin_out_crowd(dev, want));
    (void)blocks_revoke_leases(dev, false);
    if (dev->views.idle_count > max_views || want->heap->index != HEAP_LARGE ||
        dev->clocks.holds_may_end || !is_only_busy_clock(dev, want->clock) ||
        wait_bytes_to_gain(dev, want->clock, want->heap))
        TRY(pending_poll(dev, backlog ? SCOPE_VANISHED : SCOPE_STREAMS));
    views_evict(&dev->views, max_views);
    error_mute(); /* What stays queued is reported by the request that it holds up. */
    (void)hits_admit_while_flushing(dev);
    error_unmute();
    return KINTSU_OK;
}

static kintsu_status search_until_placed(struct search *search) {
    struct device *dev = search->dev;
    if (sanitize_is_on(dev)) TRY(release_for_sanitizer(dev));
    TRY(catch_up(dev, search->want));
    for (;;) {
        const struct pool *pool = search->want->heap->pool;
        if (pool && pool->released)
            return fail(KINTSU_ERR_STALE, "the pool was released while this request waited");
        if (search->want->heap->is_asleep)
            return fail(KINTSU_ERR_BUSY, "the memory that this request needs is asleep: wake it");
        TRY(attempt(search));
        if (search->placed->span) return KINTSU_OK;
        TRY(queue_flush(&dev->memory.queue));
        /* A disturbed attempt may have grown the heap, and others will see that during a wait. */
        if (search->disturbances && search->obstacle != OBSTACLE_NONE) sheet_note_peak(dev);
        if (search->obstacle == OBSTACLE_PENDING) TRY(wait_rather_than_grow(search));
        kintsu_status status =
            search->obstacle == OBSTACLE_FULL ? wait_when_full(search) : KINTSU_OK;
        bool is_last_chance = status == KINTSU_ERR_NO_MEMORY && !search->want->may_spill;
        if (!is_last_chance || !blocks_revoke_leases(dev, true)) TRY(status);
    }
}

kintsu_status place(struct device *dev, const struct want *want, struct placed *placed) {
    *placed = (struct placed){0};
    if (want->size > dev->memory.info.total_bytes) return KINTSU_ERR_NO_MEMORY;
    struct search search = {
        .dev = dev,
        .want = want,
        .placed = placed,
        .may_stitch = want->heap->index == HEAP_LARGE && device_option(dev, OPT_STITCH) &&
                      !sanitize_is_on(dev),
        .patient = place_is_patient(dev, want),
        .headroom = want->headroom,
        .count_ends = true,
        .ceiling = UINT64_MAX,
    };
    kintsu_status status = search_until_placed(&search);
    queue_flush_quietly(&dev->memory.queue);
    if (status != KINTSU_OK && search.disturbances) sheet_note_peak(dev); /* It may have grown. */
    if (status != KINTSU_ERR_NO_MEMORY || search.view_failure != KINTSU_ERR_HOST_MEMORY)
        return status;
    return fail(KINTSU_ERR_HOST_MEMORY,
                "%s would have to be stitched from free pages, but the host has no memory or "
                "address space for that",
                units(want->size).text);
}
