/* Seeded programs that do what PyTorch allows. The simulator catches any use of one block's bytes
 * by another, and the observer's events must add up to what a walk finds. */
#include "property/dice.h"
#include "support/fixture.h"

enum {
    SEEDS = 120,
    OPERATIONS = 1500,
    STREAMS = 5,
    SLOTS = 48,
    GRAPHS = 3
};

static struct dice dice;
static kintsu_device_stream streams[STREAMS];
static uint64_t last_owner;

static struct tensor {
    char *ptr;
    uint64_t size, owner;
    int stream;
} tensors[SLOTS];

/* Each has a pool to itself, named by its `serial`. */
static struct graph {
    struct sim_graph *graph;
    uint64_t serial;
} graphs[GRAPHS];

static struct totals { int64_t reserved, live, held, lent; } observed;

static void observe(const kintsu_piece *piece, void *user) {
    struct totals *totals = user;
    int64_t size = (int64_t)piece->size;
    totals->reserved +=
        size * ((piece->kind == KINTSU_PIECE_MAPPED) - (piece->kind == KINTSU_PIECE_UNMAPPED));
    totals->live +=
        size * ((piece->kind == KINTSU_PIECE_LIVE) - (piece->kind == KINTSU_PIECE_HELD));
    totals->held +=
        size * ((piece->kind == KINTSU_PIECE_HELD) - (piece->kind == KINTSU_PIECE_FREE));
    totals->lent +=
        size * ((piece->kind == KINTSU_PIECE_LENT) - (piece->kind == KINTSU_PIECE_RETURNED));
}

static void add_up(const kintsu_piece *piece, void *user) {
    struct totals *totals = user;
    int64_t size = (int64_t)piece->size;
    totals->reserved += size;
    if (piece->kind == KINTSU_PIECE_LIVE) totals->live += size;
    if (piece->kind == KINTSU_PIECE_HELD) totals->held += size;
    if (piece->stitched) totals->lent += size;
}

static void audit(void) {
    OK(kintsu_check());
    struct totals walked = {0};
    OK(kintsu_framework_walk(0, add_up, &walked));
    ck_assert_msg(walked.reserved == observed.reserved && walked.live == observed.live &&
                      walked.held == observed.held && walked.lent == observed.lent,
                  "the events and the walk disagree");
}

static void launch(const struct tensor *tensor, int stream) {
    sim_launch(sim, streams[stream].handle, tensor->ptr, tensor->size, tensor->owner);
}

static void allocate(struct tensor *tensor, int stream, uint64_t pool) {
    uint64_t size = dice_between(&dice, 1, dice_percent(&dice, 67) ? 12 * MIB : 64 * KIB);
    void *ptr;
    kintsu_status status =
        kintsu_framework_allocate(&ptr, size, &streams[stream], (kintsu_pool_name){pool, 0});
    if (status != KINTSU_ERR_NO_MEMORY) OK(status);
    *tensor = (struct tensor){ptr, size, ++last_owner, stream};
    if (ptr) launch(tensor, stream);
}

/* Another stream reads it first, and is either recorded or waited for after the free. In between,
 * any stream but its own may allocate. */
static void drop(struct tensor *tensor, int reader, bool in_capture) {
    kintsu_stream own = streams[tensor->stream].handle;
    bool recorded = dice_index(&dice, 2);
    if (tensor->ptr) {
        sim_stream_wait(sim, streams[reader].handle, own);
        launch(tensor, reader);
    }
    if (recorded) OK(kintsu_framework_record_stream(tensor->ptr, &streams[reader]));
    OK(kintsu_framework_free(tensor->ptr));
    if (!recorded && !in_capture) {
        struct tensor meanwhile;
        allocate(&meanwhile, (tensor->stream + 1 + dice_index(&dice, STREAMS - 1)) % STREAMS, 0);
        OK(kintsu_framework_free(meanwhile.ptr));
    }
    if (!recorded) sim_stream_wait(sim, own, streams[reader].handle);
    tensor->ptr = NULL;
}

static void capture(struct graph *graph) {
    if (graph->graph) {
        sim_graph_destroy(graph->graph);
        OK(kintsu_framework_release_pool(0, (kintsu_pool_name){graph->serial, 0}));
    }
    graph->serial = ++last_owner;
    int members[] = {1, 2 + dice_index(&dice, STREAMS - 2)};
    OK(kintsu_framework_capture_begin(0));
    sim_capture_begin(sim, streams[1].handle);
    sim_stream_wait(sim, streams[members[1]].handle, streams[1].handle);
    struct tensor own[4] = {0};
    for (int i = 0; i < 12 + COUNT_OF(own); i++) {
        struct tensor *tensor = &own[i % COUNT_OF(own)];
        if (tensor->ptr) drop(tensor, members[dice_index(&dice, 2)], true);
        if (i < 12) allocate(tensor, members[dice_index(&dice, 2)], graph->serial);
        /* As the garbage collector may. */
        struct tensor *outsider = &tensors[dice_index(&dice, SLOTS)];
        OK(kintsu_framework_free(outsider->ptr));
        outsider->ptr = NULL;
    }
    sim_stream_wait(sim, streams[1].handle, streams[members[1]].handle);
    graph->graph = sim_capture_end(sim, streams[1].handle);
    ck_assert_ptr_nonnull(graph->graph);
    OK(kintsu_framework_capture_end(0));
}

static void replace_external_stream(void) {
    for (int i = 0; i < SLOTS; i++)
        if (tensors[i].ptr && tensors[i].stream == STREAMS - 1) drop(&tensors[i], 0, false);
    sim_stream_destroy(sim, streams[STREAMS - 1].handle);
    streams[STREAMS - 1].handle = new_stream(PLAIN);
}

static void operate(void) {
    int choice = dice_index(&dice, 100);
    int stream = dice_index(&dice, STREAMS);
    struct tensor *tensor = &tensors[dice_index(&dice, SLOTS)];
    struct graph *graph = &graphs[dice_index(&dice, GRAPHS)];
    if (choice < 75 && tensor->ptr)
        drop(tensor, dice_index(&dice, 2) ? stream : tensor->stream, false);
    else if (choice < 75)
        allocate(tensor, stream, 0);
    else if (choice < 87)
        sim_advance(sim, streams[stream].handle, dice_between(&dice, 0, 7));
    else if (choice < 92 && graph->graph)
        sim_graph_launch(sim, graph->graph, streams[stream].handle);
    else if (choice < 94)
        capture(graph);
    else if (choice < 96)
        replace_external_stream();
    else if (choice < 97)
        trim_to(0);
    else if (choice < 98)
        OK(kintsu_framework_trim_pools(0));
    else
        audit();
}

START_TEST(random_programs_never_share_a_byte) {
    dice = (struct dice){(uint64_t)_i};
    RESTART(.no_device_events = _i % 4 == 0, .capacity_bytes = _i % 3 ? 80 * GIB : 200 * MIB);
    if (_i % 5 == 0) OK(kintsu_configure("wait_timeout_ms=0,max_views=2"));
    if (_i % 7 == 0) OK(kintsu_configure("stream_affinity=on"));
    OK(kintsu_framework_observe(observe, &observed));
    for (int i = 1; i < STREAMS; i++)
        streams[i] = (kintsu_device_stream){new_stream(PLAIN), 0, i < STREAMS - 2};
    for (int i = 0; i < OPERATIONS; i++) {
        operate();
        if (sim_violation(sim)) ck_abort_msg("operation %d: %s", i, sim_violation(sim));
    }
    for (int i = 0; i < SLOTS; i++)
        OK(kintsu_framework_free(tensors[i].ptr));
    for (int i = 0; i < GRAPHS; i++) {
        if (graphs[i].graph) sim_graph_destroy(graphs[i].graph);
        OK(kintsu_framework_release_pool(0, (kintsu_pool_name){graphs[i].serial, 0}));
    }
    trim_to(0);
    audit();
    ck_assert_int_eq(observed.reserved, 0);
    ck_assert_uint_gt(stats().views_built, 0);
}

Suite *test_suite(void) {
    Suite *suite = suite_create("framework_random");
    TCase *tests = fixture_case("random");
    tcase_add_loop_test(tests, random_programs_never_share_a_byte, 1, SEEDS + 1);
    suite_add_tcase(suite, tests);
    return suite;
}
