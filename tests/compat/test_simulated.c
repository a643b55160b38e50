/* What takes two devices, a fault on cue, or a look inside the runtime. */
#include "fake_runtime.h"

#include "compat.h"
#include "kit.h"
#include "site.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static uint64_t access_mask(const void *ptr) {
    struct sim_place place;
    ck_assert(sim_translate(fake.sim, ptr, &place));
    return place.access_mask;
}

START_TEST(a_request_gives_the_thread_a_context) {
    const struct driver *driver = sim_driver(fake.sim);
    void *ptr;
    int device;
    CUDA(cudaMalloc(&ptr, 100));
    KINTSU(driver->current_device(driver->ctx, &device));
    ck_assert_int_eq(device, 0);
    ck_assert_int_eq(fake.allocations, 0);
}
END_TEST

START_TEST(memory_is_on_the_threads_device_or_the_streams) {
    void *ptr;
    cudaStream_t stream = new_stream();
    CUDA(cudaSetDevice(1));
    CUDA(cudaMalloc(&ptr, 100));
    ck_assert_int_eq(block_at(ptr).device, 1);
    CUDA(cudaMallocAsync(&ptr, 100, stream));
    ck_assert_int_eq(block_at(ptr).device, 0);
}
END_TEST

START_TEST(peer_access_covers_kintsus_memory_in_that_direction) {
    void *ptrs[2];
    for (int device = 0; device < 2; device++) {
        CUDA(cudaSetDevice(device));
        CUDA(cudaMalloc(&ptrs[device], 100));
    }
    FAILS(cudaDeviceEnablePeerAccess(1, 0), cudaErrorInvalidDevice);
    ck_assert_uint_eq(access_mask(ptrs[0]), 1);
    if (_i == 0) {
        CUDA(cudaDeviceEnablePeerAccess(0, 0));
    } else if (_i == 1) {
        CUDA(kintsu_cuda_runtime()->device_enable_peer_access(0, 0));
        FAILS(cudaDeviceEnablePeerAccess(0, 0), cudaErrorPeerAccessAlreadyEnabled);
    } else {
        cudaMemPool_t pool;
        struct cudaMemAccessDesc grant = {{cudaMemLocationTypeDevice, 1},
                                          cudaMemAccessFlagsProtReadWrite};
        CUDA(cudaDeviceGetDefaultMemPool(&pool, 0));
        CUDA(cudaMemPoolSetAccess(pool, &grant, 1));
    }
    ck_assert_uint_eq(access_mask(ptrs[0]), 3);
    ck_assert_uint_eq(access_mask(ptrs[1]), 2);
}
END_TEST

START_TEST(another_context_gets_cudas_memory_and_is_waited_for) {
    void *ours;
    void *theirs;
    CUDA(cudaMalloc(&ours, 100));
    sim_use_private_context(fake.sim);
    cudaStream_t stream = new_stream();
    CUDA(_i ? cudaMallocAsync(&theirs, 100, stream) : cudaMalloc(&theirs, 100));
    ck_assert(theirs && !is_kintsus(theirs));
    CUDA(_i ? cudaFreeAsync(ours, stream) : cudaFree(ours));
    ck_assert(!is_kintsus(ours));
    ck_assert_int_gt(fake.synchronizations, 0);
}
END_TEST

START_TEST(a_free_beside_a_capture_still_waits_for_the_blocks_device) {
    void *ptr;
    int device;
    cudaGraph_t graph;
    cudaStream_t stream = new_stream();
    CUDA(cudaMalloc(&ptr, 100));
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CUDA(cudaSetDevice(_i));
    CUDA(cudaFree(ptr));
    ck_assert_uint_eq(fake.waited_mask, 1);
    CUDA(cudaGetDevice(&device));
    ck_assert_int_eq(device, _i);
    CUDA(cudaStreamEndCapture(stream, &graph));
    sim_graph_destroy((struct sim_graph *)graph);
}
END_TEST

START_TEST(the_cache_makes_room_for_what_cuda_serves) {
    void *ptr;
    CUDA(cudaMalloc(&ptr, 800 * MIB));
    CUDA(cudaFree(ptr));
    sim_use_private_context(fake.sim);
    CUDA(cudaMalloc(&ptr, 800 * MIB));
    ck_assert_int_eq(fake.allocations, 2);
}
END_TEST

START_TEST(a_freed_stitched_block_is_still_not_cudas_to_free) {
    void *ptrs[4];
    KINTSU(kintsu_set_limit(0, 16 * MIB));
    for (int i = 0; i < 4; i++)
        CUDA(cudaMalloc(&ptrs[i], 4 * MIB));
    CUDA(cudaFree(ptrs[0]));
    CUDA(cudaFree(ptrs[2]));
    CUDA(cudaMalloc(&ptrs[0], 8 * MIB));
    ck_assert(block_at(ptrs[0]).stitched);
    CUDA(cudaFree(ptrs[0]));
    FAILS(cudaFree(ptrs[0]), cudaErrorInvalidValue);
}
END_TEST

START_TEST(a_free_reports_a_fault_and_a_reset_then_frees_the_block) {
    void *ptr;
    CUDA(cudaMalloc(&ptr, 100));
    fake.fault = cudaErrorIllegalAddress;
    (void)sim_fail_at(fake.sim, 2, true);
    FAILS(cudaFree(ptr), cudaErrorIllegalAddress);
    (void)sim_fail_at(fake.sim, 2, true);
    CUDA(cudaDeviceReset());
    ck_assert_uint_eq(stats_now().now.reserved, 0);
}
END_TEST

START_TEST(a_mistake_in_the_options_is_told_once_and_cuda_serves) {
    FILE *log = tmpfile();
    ck_assert(log && dup2(fileno(log), STDERR_FILENO) >= 0);
    ck_assert_int_eq(setenv("KINTSU_CONF", "limmit=1GiB", 1), 0);
    void *ptr;
    for (int i = 0; i < 2; i++) {
        CUDA(cudaMalloc(&ptr, 100));
        CUDA(cudaFree(ptr));
    }
    ck_assert_int_eq(fake.allocations, 2);
    char line[512];
    rewind(log);
    ck_assert(fgets(line, sizeof line, log) && strstr(line, "limmit"));
    ck_assert(!fgets(line, sizeof line, log) && fclose(log) == 0);
}
END_TEST

START_TEST(under_the_preload_library_calls_go_to_cuda_with_their_site) {
    void *ptr;
    compat_defers = true;
    int line = (cuda_must(cudaMalloc(&ptr, 100)), __LINE__);
    ck_assert_int_eq(site_name(fake.last_site)->line, line);
    ck_assert_str_eq(site_name(fake.last_site)->file, __FILE__);
    CUDA(cudaFree(ptr));
    fake.leaves_sites = true;
    CUDA(cudaMallocAsync(&ptr, 100, 0));
    ck_assert_ptr_null(compat_take_site());
    ck_assert_int_eq(fake.allocations, 2);
    ck_assert_uint_eq(stats_now().allocations, 0);
}
END_TEST

START_TEST(a_site_keeps_a_copy_of_its_file) {
    static const char code[2] = {0};
    char file[] = "first.c";
    char text[32];
    const void *first = site_named(code, file, 7);
    strcpy(file, "other.c"); /* NOLINT(clang-analyzer-security.insecureAPI.strcpy) */
    ck_assert_ptr_ne(site_named(code, file, 7), first);
    ck_assert_ptr_ne(site_named(code, "first.c", 8), first);
    ck_assert_ptr_ne(site_named(code + 1, "first.c", 7), first);
    ck_assert_ptr_eq(site_named(code, "first.c", 7), first);
    ck_assert_ptr_eq(site_address(first), code);
    ck_assert_str_eq(kintsu_describe_site(first, text, sizeof text), "first.c:7");
}
END_TEST

START_TEST(without_room_a_site_is_its_address) {
    static const char code[1] = {0};
    (void)host_fail_at(1, false);
    ck_assert_ptr_eq(site_named(code, "a.c", 1), code);
    const void *first = site_named(code, "a.c", 1);
    int line = 2;
    while (site_named(code, "a.c", line) != code)
        line++;
    ck_assert_int_gt(line, 30000);
    ck_assert_int_eq(site_name(first)->line, 1);
}
END_TEST

void add_simulated_tests(Suite *suite) {
    TCase *tests = compat_case("simulated");
    tcase_add_test(tests, a_request_gives_the_thread_a_context);
    tcase_add_test(tests, memory_is_on_the_threads_device_or_the_streams);
    tcase_add_loop_test(tests, peer_access_covers_kintsus_memory_in_that_direction, 0, 3);
    tcase_add_loop_test(tests, another_context_gets_cudas_memory_and_is_waited_for, 0, 2);
    tcase_add_loop_test(tests, a_free_beside_a_capture_still_waits_for_the_blocks_device, 0, 2);
    tcase_add_test(tests, the_cache_makes_room_for_what_cuda_serves);
    tcase_add_test(tests, a_freed_stitched_block_is_still_not_cudas_to_free);
    tcase_add_test(tests, a_free_reports_a_fault_and_a_reset_then_frees_the_block);
    tcase_add_test(tests, a_mistake_in_the_options_is_told_once_and_cuda_serves);
    tcase_add_test(tests, under_the_preload_library_calls_go_to_cuda_with_their_site);
    tcase_add_test(tests, a_site_keeps_a_copy_of_its_file);
    tcase_add_test(tests, without_room_a_site_is_its_address);
    suite_add_tcase(suite, tests);
}
