/* The host's memory, as made-up /proc and /sys files give it. */
#include "base/host_room.h"
#include "base/units.h"
#include "support/harness.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static char root[] = "/tmp/kintsu-host-XXXXXX";

static void put(const char *name, const char *text) {
    char path[256];
    (void)snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        (void)mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

/* A machine of 64 GiB, of which 48 are available. */
static void set_up(void) {
    ck_assert_ptr_nonnull(mkdtemp(strcpy(root, "/tmp/kintsu-host-XXXXXX")));
    put("proc/meminfo", "MemTotal:       67108864 kB\nMemFree:         1024 kB\n"
                        "MemAvailable:   50331648 kB\n");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void tear_down(void) {
    ck_assert_int_eq(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

static void expect_gib(uint64_t capacity, uint64_t available) {
    struct host_room room = host_room_read(root);
    ck_assert_uint_eq(room.capacity, capacity * GIB);
    ck_assert_uint_eq(room.available, available * GIB);
}

START_TEST(without_a_limit_the_kernels_figures_count) {
    expect_gib(64, 48);
    put("proc/self/cgroup", "4:memory:/job\n0::/job\n");
    put("sys/fs/cgroup/job/memory.max", "max\n");
    put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9223372036854771712\n");
    expect_gib(64, 48);
}
END_TEST

START_TEST(the_tightest_group_above_counts_and_file_caches_are_free) {
    put("proc/self/cgroup", "0::/job/step/task\n");
    put("sys/fs/cgroup/job/step/task/memory.max", "17179869184\n");
    put("sys/fs/cgroup/job/step/task/memory.current", "1073741824\n");
    expect_gib(16, 15);
    put("sys/fs/cgroup/job/memory.max", "34359738368\n");
    put("sys/fs/cgroup/job/memory.current", "32212254720\n");
    put("sys/fs/cgroup/job/memory.stat",
        "anon 1\nshmem 8589934592\ninactive_file 1073741824\nactive_file 2147483648\n");
    expect_gib(16, 5);
    put("sys/fs/cgroup/job/step/memory.high", "4294967296\n");
    expect_gib(4, 4);
}
END_TEST

START_TEST(a_container_finds_its_group_of_version_1_at_the_mount) {
    put("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/0123\n");
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "8589934592\n");
    put("sys/fs/cgroup/memory/memory.usage_in_bytes", "7516192768\n");
    put("sys/fs/cgroup/memory/memory.stat", "inactive_file 5\ntotal_inactive_file 1073741824\n");
    expect_gib(8, 2);
}
END_TEST

START_TEST(a_group_over_its_limit_has_nothing) {
    put("proc/self/cgroup", "0::/\n");
    put("sys/fs/cgroup/memory.max", "1073741824\n");
    put("sys/fs/cgroup/memory.current", "2147483648\n");
    expect_gib(1, 0);
}
END_TEST

START_TEST(without_proc_the_c_library_is_asked) {
    struct host_room room = host_room_read("/dev/null");
    ck_assert(room.available > 0 && room.available <= room.capacity);
}
END_TEST

START_TEST(the_margin_is_a_tenth_but_at_least_2_gib_and_at_most_half) {
    ck_assert_uint_eq(host_room_margin(100 * GIB), 10 * GIB);
    ck_assert_uint_eq(host_room_margin(8 * GIB), 2 * GIB);
    ck_assert_uint_eq(host_room_margin(2 * GIB), GIB);
}
END_TEST

START_TEST(the_innermost_launcher_gives_the_ranks) {
    ck_assert_int_eq(clearenv(), 0);
    ck_assert_uint_eq(host_room_ranks(), 1);
    ck_assert_int_eq(setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),3", 1), 0);
    ck_assert_int_eq(setenv("LOCAL_WORLD_SIZE", "-1", 1), 0);
    ck_assert_uint_eq(host_room_ranks(), 4);
    ck_assert_int_eq(setenv("LOCAL_WORLD_SIZE", "8", 1), 0);
    ck_assert_uint_eq(host_room_ranks(), 8);
}
END_TEST

static uint64_t own_mib(int shared_mib, int machine_mib) {
    char text[64];
    (void)snprintf(text, sizeof text, "RssAnon: 1024 kB\nRssShmem: %d kB\n", shared_mib * 1024);
    put("proc/self/status", text);
    (void)snprintf(text, sizeof text, "Shmem: %d kB\n", machine_mib * 1024);
    put("proc/meminfo", text);
    return host_room_own_bytes(root) / MIB;
}

/* In the second, each step pins a buffer. In both, a loader's batches come and go. */
START_TEST(shared_memory_counts_if_it_is_new_and_not_if_it_is_only_read) {
    uint64_t at_50 = 0;
    for (int step = 0; step < 100; step++) {
        uint64_t own = own_mib(2 * step, 1000 + 2 * step * _i + step % 3 * 10);
        if (step == 50) at_50 = own;
        if (step == 98) ck_assert_uint_eq(own - at_50, _i ? 96 : 0);
    }
    ck_assert_uint_eq(own_mib(0, 1000), 1);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("host_room");
    TCase *tests = tcase_create("host_room");
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, without_a_limit_the_kernels_figures_count);
    tcase_add_test(tests, the_tightest_group_above_counts_and_file_caches_are_free);
    tcase_add_test(tests, a_container_finds_its_group_of_version_1_at_the_mount);
    tcase_add_test(tests, a_group_over_its_limit_has_nothing);
    tcase_add_test(tests, without_proc_the_c_library_is_asked);
    tcase_add_test(tests, the_margin_is_a_tenth_but_at_least_2_gib_and_at_most_half);
    tcase_add_test(tests, the_innermost_launcher_gives_the_ranks);
    tcase_add_loop_test(tests, shared_memory_counts_if_it_is_new_and_not_if_it_is_only_read, 0, 2);
    suite_add_tcase(suite, tests);
    return suite;
}
