/* How the projectors use the allocator, on the simulated driver and with kernels that do nothing.
 */
#include "module.h"
#include "project/kernels.h"
#include "support/fixture.h"

#include <string.h>

static const char *trouble;
static int entered;

static const char *enter(int device, struct visit *visit) {
    (void)visit;
    ck_assert_int_eq(device, 0);
    entered++;
    return NULL;
}

static void leave(const struct visit *visit) {
    (void)visit;
    entered--;
}

static const char *prepare(struct device_traits *traits) {
    *traits = (struct device_traits){.multiprocessors = 132, .shared_bytes = 232448};
    return NULL;
}

static const char *upload(void *to, const void *from, size_t bytes) {
    (void)from;
    ck_assert_uint_eq(lookup(to).size, bytes);
    return trouble;
}

static const char *product(const struct layer_job *job, struct launch launch) {
    ck_assert(!launch.starts_early && is_live(job->to) && is_live(job->inputs.mask));
    return trouble;
}

static const char *total(const struct total_job *job, struct launch launch) {
    kintsu_stream legacy = (kintsu_stream)1;
    ck_assert_ptr_eq(lookup(job->from).stream, launch.stream ? launch.stream : legacy);
    return NULL;
}

/* Takes the place of the library's own. */
kintsu_status module_symbol(enum module module, const char *name, const void **symbol) {
    static const struct project_kernels kernels = {.enter = enter,
                                                   .leave = leave,
                                                   .prepare = prepare,
                                                   .upload = upload,
                                                   .product = product,
                                                   .total = total};
    ck_assert(module == MODULE_CUDA && strcmp(name, PROJECT_KERNELS_SYMBOL) == 0);
    *symbol = &kernels;
    return KINTSU_OK;
}

static const kintsu_projector_config config = {.struct_size = sizeof config,
                                               .kind = KINTSU_FACTGRASS,
                                               .device = KINTSU_CURRENT_DEVICE,
                                               .inputs = 4096,
                                               .outputs = 4096,
                                               .width = 4096};

static kintsu_status project(const kintsu_projector *projector, uint64_t samples,
                             kintsu_stream stream) {
    static float unread;
    kintsu_batch batch = {.struct_size = sizeof batch,
                          .samples = samples,
                          .tokens = 1024,
                          .inputs.data = &unread,
                          .output_gradients.data = &unread,
                          .out = &unread};
    return kintsu_project(projector, &batch, stream);
}

START_TEST(calls_reuse_their_scratch_without_waiting) {
    kintsu_stream stream = new_stream(_i);
    kintsu_projector *projector;
    OK(kintsu_projector_create(&config, &projector));
    OK(project(projector, 6, stream));
    kintsu_stats first = stats();
    for (uint64_t call = 0; call < 1000; call++)
        OK(project(projector, 1 + call % 6, stream));
    ck_assert_uint_eq(stats().now.reserved, first.now.reserved);
    ck_assert_uint_eq(stats().waits, 0);
    ck_assert_uint_eq(stats().live_blocks, 1);
    kintsu_projector_destroy(projector);
    ck_assert_uint_eq(stats().live_blocks, 0);
}
END_TEST

START_TEST(a_generation_leaves_the_tables) {
    kintsu_generation generation;
    kintsu_projector *projector;
    OK(kintsu_generation_begin(&generation));
    OK(kintsu_projector_create(&config, &projector));
    OK(kintsu_generation_free(generation));
    OK(project(projector, 6, NULL));
    kintsu_projector_destroy(projector);
    ck_assert_uint_eq(stats().live_blocks, 0);
}
END_TEST

START_TEST(failures_are_reported_and_leak_nothing) {
    kintsu_projector *projector;
    trouble = "a fault";
    ck_assert_int_eq(kintsu_projector_create(&config, &projector), KINTSU_ERR_DRIVER);
    trouble = NULL;
    OK(kintsu_projector_create(&config, &projector));
    trouble = "another fault";
    ck_assert_int_eq(project(projector, 6, NULL), KINTSU_ERR_DRIVER);
    ck_assert_ptr_nonnull(strstr(kintsu_compute_last_error(), trouble));
    trouble = NULL;
    OK(kintsu_set_limit(0, 64 * MIB));
    ck_assert_int_eq(project(projector, 6000, NULL), KINTSU_ERR_NO_MEMORY);
    OK(project(projector, 6, NULL));
    kintsu_projector_destroy(projector);
    ck_assert_uint_eq(stats().live_blocks, 0);
    ck_assert_int_eq(entered, 0);
}
END_TEST

static void end_whole_capture(kintsu_stream stream) {
    struct sim_graph *graph = sim_capture_end(sim, stream);
    ck_assert_ptr_nonnull(graph);
    sim_graph_destroy(graph);
}

START_TEST(an_announced_capture_takes_the_scratch_from_its_pool) {
    kintsu_stream stream = new_stream(UNATTACHED);
    kintsu_projector *projector;
    kintsu_pool pool;
    OK(kintsu_projector_create(&config, &projector));
    OK(kintsu_pool_create(0, &pool));
    OK(kintsu_capture_begin(pool, stream));
    sim_capture_begin(sim, stream);
    OK(project(projector, 6, stream));
    end_whole_capture(stream);
    OK(kintsu_capture_end(pool));
    ck_assert_uint_gt(stats().now.pooled, 0);
    OK(kintsu_pool_release(pool));
    kintsu_projector_destroy(projector);
}
END_TEST

/* As in torch.cuda.graph, on PyTorch's own allocator and on kintsu. */
START_TEST(a_capture_with_no_pool_survives_a_call_and_the_projectors_end) {
    bool is_installed = _i;
    kintsu_stream stream = new_stream(UNATTACHED);
    kintsu_framework_enter();
    if (is_installed) take_tensor((kintsu_device_stream){stream, 0, true}, 512, 0);
    kintsu_projector *projector;
    OK(kintsu_projector_create(&config, &projector));
    if (is_installed) OK(kintsu_framework_capture_begin(0));
    sim_capture_begin(sim, stream);
    ck_assert_int_eq(project(projector, 6, stream), KINTSU_ERR_CAPTURE);
    kintsu_projector_destroy(projector);
    end_whole_capture(stream);
    if (is_installed) OK(kintsu_framework_capture_end(0));
    ck_assert_uint_eq(stats().live_blocks, is_installed);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("projection memory");
    TCase *tests = fixture_case("memory");
    tcase_add_loop_test(tests, calls_reuse_their_scratch_without_waiting, 0, STREAM_KINDS);
    tcase_add_test(tests, a_generation_leaves_the_tables);
    tcase_add_test(tests, failures_are_reported_and_leak_nothing);
    tcase_add_test(tests, an_announced_capture_takes_the_scratch_from_its_pool);
    tcase_add_loop_test(tests, a_capture_with_no_pool_survives_a_call_and_the_projectors_end, 0, 2);
    suite_add_tcase(suite, tests);
    return suite;
}
