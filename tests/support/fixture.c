#include "fixture.h"

#undef fail /* Check's. */
#include "process/core.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    REMEMBERED_BLOCKS = 1024
};

struct sim *sim;
struct driver fixture_driver;

/* A block's number tells the simulator its work from that of an earlier one at the same address. */
static const char *recent_blocks[REMEMBERED_BLOCKS];
static uint64_t block_count;

static void start(const struct sim_config *config) {
    sim = sim_create(config);
    ck_assert_ptr_nonnull(sim);
    sim_set_device(sim, 0);
    fixture_driver = *sim_driver(sim);
    OK(core_reset(&fixture_driver));
}

static void set_up(void) {
    start(NULL);
}

static void tear_down(void) {
    OK(kintsu_check());
    OK(core_reset(NULL));
    ck_assert_msg(!sim_violation(sim), "%s", sim_violation(sim));
    struct sim_counts held = sim_counts(sim);
    ck_assert_uint_eq(held.handles, 0);
    ck_assert_uint_eq(held.mappings, 0);
    ck_assert_uint_eq(held.reservations, 0);
    ck_assert_uint_eq(held.events, 0);
    ck_assert_uint_eq(host_live_count(), 0);
    sim_destroy(sim);
    ck_assert_int_eq(unsetenv("KINTSU_CONF"), 0);
}

TCase *fixture_case(const char *name) {
    TCase *tests = tcase_create(name);
    tcase_add_checked_fixture(tests, set_up, tear_down);
    return tests;
}

void fixture_restart(struct sim_config config) {
    tear_down();
    start(&config);
}

void expect_sheet(kintsu_sheet found, kintsu_sheet lines, const char *file, int line) {
    lines.reserved =
        lines.requested + lines.rounding + lines.pooled + lines.pending + lines.idle + lines.split;
    ck_assert_msg(memcmp(&found, &lines, sizeof found) == 0,
                  "%s:%d: the sheet is reserved %" PRIu64 " = requested %" PRIu64
                  " + rounding %" PRIu64 " + pooled %" PRIu64 " + pending %" PRIu64
                  " + idle %" PRIu64 " + split %" PRIu64,
                  file, line, found.reserved, found.requested, found.rounding, found.pooled,
                  found.pending, found.idle, found.split);
}

struct footprint {
    uint64_t records, events, bytes;
};

static struct footprint peak_footprint(void (*step)(kintsu_stream), kintsu_stream stream,
                                       int rounds) {
    struct footprint peak = {0};
    for (int i = 0; i < rounds; i++) {
        step(stream);
        struct sim_counts held = sim_counts(sim);
        peak.records = max_u64(peak.records, host_live_count());
        peak.events = max_u64(peak.events, held.events);
        peak.bytes = max_u64(peak.bytes, held.handle_bytes);
    }
    return peak;
}

void expect_no_build_up(void (*step)(kintsu_stream), kintsu_stream stream, int rounds) {
    struct footprint early = peak_footprint(step, stream, rounds);
    struct footprint late = peak_footprint(step, stream, rounds);
    ck_assert_uint_le(late.records, early.records + early.records / 4);
    ck_assert_uint_le(late.events, early.events + early.events / 4);
    ck_assert_uint_le(late.bytes, early.bytes + early.bytes / 4);
}

/* Records come in chunks, so few requests for one could fail. A fault on the host therefore comes
 * with only `spare_spans` left over, which decides how far into a call they last. */
static const struct fault {
    bool on_host, persists;
    int spare_spans;
} FAULTS[] = {{false, false, 0}, {false, true, 0}, {true, false, 0}, {true, true, 8}};

static struct sweep {
    struct fault fault;
    uint64_t target_step, nth;
    uint64_t step, met, failures;
    uint64_t requested; /* Before the target step. */
} sweep;

static void keep_spares(struct slab *slab, int count) {
    struct slab_spare **link = &slab->spares;
    while (*link && count--)
        link = &(*link)->next;
    *link = NULL;
}

static uint64_t requested_in_all(void) {
    uint64_t requested = 0;
    EACH_OPEN_DEVICE(dev) {
        requested += dev->blocks.requested + dev->blocks.asleep_requested;
    }
    return requested;
}

void step_begin(void) {
    if (++sweep.step != sweep.target_step) return;
    sweep.requested = requested_in_all();
    if (!sweep.fault.on_host) {
        (void)sim_fail_at(sim, sweep.nth, sweep.fault.persists);
        return;
    }
    for (uint64_t mask = core_open_mask(); mask; mask &= mask - 1) {
        keep_spares(&core_device(lowest_bit(mask))->heaps.spans, sweep.fault.spare_spans);
        keep_spares(&core_device(lowest_bit(mask))->blocks.extras, 0);
    }
    (void)host_fail_at(sweep.nth, sweep.fault.persists);
}

bool step_failed(kintsu_status status, const char *file, int line) {
    bool is_target = sweep.step == sweep.target_step;
    if (is_target) sweep.met = sim_fail_at(sim, 0, false) + host_fail_at(0, false);
    if (!is_target || !sweep.met || status == KINTSU_OK) {
        expect_status(status, KINTSU_OK, "", file, line);
        return false;
    }
    expect_status(status, status, sweep.fault.on_host ? "host memory" : " failed", file, line);
    expect_status(kintsu_check(), KINTSU_OK, "", file, line);
    if (requested_in_all() != sweep.requested)
        ck_abort_msg("%s:%d: a call that failed changed the live blocks", file, line);
    sweep.failures++;
    return true;
}

void with_each_fault(struct sim_config config, void (*scenario)(void)) {
    sweep.failures = 0;
    for (int i = 0; i < COUNT_OF(FAULTS); i++) {
        sweep = (struct sweep){FAULTS[i], .target_step = 1, .nth = 1, .failures = sweep.failures};
        do {
            fixture_restart(config);
            sweep.step = sweep.met = 0;
            scenario();
            sweep.nth = sweep.met ? sweep.nth + 1 : 1;
            sweep.target_step += !sweep.met;
        } while (sweep.target_step <= sweep.step);
    }
    ck_assert_uint_gt(sweep.failures, 0);
}

kintsu_stream new_stream(int kind) {
    if (kind == LEGACY) return NULL;
    if (kind == PER_THREAD) return STREAM_PER_THREAD;
    kintsu_stream stream = sim_stream_create(sim, 0, false);
    if (kind == ATTACHED) OK(kintsu_stream_attach(stream));
    return stream;
}

static char *remember(void *block) {
    recent_blocks[++block_count % REMEMBERED_BLOCKS] = block;
    return block;
}

char *take(size_t size) {
    void *block;
    OK(kintsu_malloc(&block, size));
    return remember(block);
}

char *take_on(kintsu_stream stream, size_t size) {
    void *block;
    OK(kintsu_malloc_async(&block, size, stream));
    return remember(block);
}

char *take_as(kintsu_request request) {
    void *block;
    request.struct_size = sizeof request;
    OK(kintsu_allocate(&block, &request));
    return remember(block);
}

char *take_tensor(kintsu_device_stream stream, size_t size, uint64_t pool) {
    void *block;
    OK(kintsu_framework_allocate(&block, size, &stream, (kintsu_pool_name){0, pool}));
    return remember(block);
}

kintsu_status try_request(kintsu_request request) {
    void *block = &block;
    request.struct_size = sizeof request;
    kintsu_status status = kintsu_allocate(&block, &request);
    if (status != KINTSU_OK) ck_assert_ptr_null(block);
    return status;
}

void use(kintsu_stream stream, const char *block) {
    uint64_t owner = block_count;
    while (recent_blocks[owner % REMEMBERED_BLOCKS] != block)
        if (block_count - --owner == REMEMBERED_BLOCKS) ck_abort_msg("not a recent block");
    sim_launch(sim, stream, block, lookup(block).size, owner);
}

char *take_busy(kintsu_stream stream, size_t size) {
    char *block = take_on(stream, size);
    use(stream, block);
    return block;
}

char *leave_pending(kintsu_stream stream, size_t size) {
    char *block = take_busy(stream, size);
    OK(kintsu_free_async(block, stream));
    return block;
}

void make_holes(char **blocks, int count, size_t size) {
    for (int i = 0; i < count; i++)
        blocks[i] = take(size);
    for (int i = 0; i < count; i += 2)
        OK(kintsu_free(blocks[i]));
}

char *step_take_on(kintsu_stream stream, size_t size) {
    void *block;
    kintsu_request request = {.struct_size = sizeof request,
                              .flags = KINTSU_REQUEST_ASYNC,
                              .size = size,
                              .stream = stream};
    STEP(kintsu_allocate(&block, &request));
    use(stream, remember(block));
    return block;
}

char *step_take_tensor(kintsu_device_stream stream, size_t size, uint64_t pool) {
    void *block;
    STEP(kintsu_framework_allocate(&block, size, &stream, (kintsu_pool_name){0, pool}));
    use(stream.handle, remember(block));
    return block;
}

kintsu_stats stats_of(int device) {
    kintsu_stats found = {.struct_size = sizeof found};
    OK(kintsu_get_stats(device, &found));
    return found;
}

kintsu_stats stats(void) {
    return stats_of(0);
}

kintsu_range lookup(const void *ptr) {
    kintsu_range block = {.struct_size = sizeof block};
    OK(kintsu_lookup(ptr, &block));
    return block;
}

bool is_live(const void *ptr) {
    kintsu_range block = {.struct_size = sizeof block};
    return kintsu_lookup(ptr, &block) == KINTSU_OK;
}

bool is_mapped(const void *ptr) {
    struct sim_place place;
    return sim_translate(sim, ptr, &place);
}

struct sim_place place_of(const void *ptr) {
    struct sim_place place = {0};
    if (!sim_translate(sim, ptr, &place)) ck_abort_msg("%p is not mapped", ptr);
    return place;
}

bool aliases(const void *a, const void *b) {
    struct sim_place first = place_of(a);
    struct sim_place second = place_of(b);
    return first.handle == second.handle && first.offset == second.offset;
}

size_t trim_to(size_t keep_bytes) {
    size_t released;
    OK(kintsu_trim(0, keep_bytes, &released));
    return released;
}

bool collect_range(const kintsu_range *range, void *ranges) {
    struct ranges *list = ranges;
    ck_assert_int_lt(list->count, COUNT_OF(list->items));
    list->items[list->count++] = *range;
    return list->count != list->stop_after;
}
