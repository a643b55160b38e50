#include "parts.h"

#include "base/host.h"
#include "heap/stitch.h"

struct parts parts;

static uint64_t host_records;

void parts_begin(const struct driver *driver) {
    parts = (struct parts){.heap = &parts.heaps.main[HEAP_LARGE]};
    options_init(&parts.options);
    clocks_init(&parts.clocks, driver);
    views_init(&parts.views, &parts.memory);
    OK(heaps_init(&parts.heaps));
    OK(memory_init(&parts.memory, driver, 0, &parts.options));
    OK(slab_reserve(&parts.heaps.spans, 64));
    ck_assert_uint_eq(parts.memory.info.granularity, PAGE);
}

void parts_end(void) {
    views_destroy_all(&parts.views);
    LIST_EACH(heap, heap, &parts.heaps.all, link) {
        pages_destroy_all(&parts.memory, heap);
    }
    OK(queue_flush(&parts.memory.queue));
    ck_assert_uint_eq(parts.memory.off_device, 0);
    heaps_destroy(&parts.heaps);
    LIST_EACH(stream_clock, clock, &parts.clocks.all, link) {
        clock_destroy(&parts.clocks, clock);
    }
    memory_destroy(&parts.memory);
}

static void set_up(void) {
    host_records = host_live_count();
    struct sim *sim = sim_create(
        &(struct sim_config){.device_count = 2, .capacity_bytes = 32 * PAGE, .backed = true});
    parts_begin(sim_driver(sim));
    parts.sim = sim;
}

static void tear_down(void) {
    parts_end();
    struct sim_counts counts = sim_counts(parts.sim);
    ck_assert_pstr_eq(sim_violation(parts.sim), NULL);
    ck_assert_uint_eq(counts.handles + counts.mappings + counts.reservations + counts.events, 0);
    ck_assert_uint_eq(host_live_count(), host_records);
    sim_destroy(parts.sim);
}

TCase *parts_case(const char *name) {
    TCase *tests = tcase_create(name);
    tcase_add_checked_fixture(tests, set_up, tear_down);
    return tests;
}

uint64_t parts_grow(int page_count) {
    uint64_t room = (uint64_t)page_count * PAGE;
    struct growth growth = pages_plan_anywhere(&parts.memory, parts.heap, room, PAGE);
    OK(pages_grow(&parts.memory, parts.heap->safe, &growth, &room));
    return growth.addr;
}

struct span *parts_carve(struct free_list *list, uint64_t addr, uint64_t size) {
    struct span *block = heap_carve(list, pages_span_at(parts.heap, addr), addr, size);
    block->tag = tag_make(SPAN_BLOCK, parts.heap->safe->id, 0);
    return block;
}

struct view *parts_stitch(uint64_t *home) {
    *home = parts_grow(4);
    parts_carve(parts.heap->safe, *home + PAGE, PAGE);
    parts_carve(parts.heap->safe, *home + 3 * PAGE, PAGE);
    OK(stitch_survey(&parts.memory, parts.heaps.main, NULL));
    ck_assert_uint_eq(stitch_capacity(&parts.memory, BLOCK_UNIT, true), 2 * PAGE);
    struct view *view = stitch_plan(&parts.memory, 2 * PAGE, BLOCK_UNIT);
    ck_assert_ptr_nonnull(view);
    OK(view_map(&parts.views, view, BLOCK_UNIT, 0));
    return view;
}

struct sim_place parts_place(uint64_t addr) {
    struct sim_place place;
    return sim_translate(parts.sim, as_pointer(addr), &place) ? place : (struct sim_place){0};
}
