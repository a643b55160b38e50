/* libkintsu.so as ctypes and plug-in loaders use it. */
#include "support/harness.h"

#include <dlfcn.h>
#include <kintsu/kintsu.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static void *load(int scope) {
    void *library = dlopen(LIBRARY, RTLD_NOW | scope);
    ck_assert_msg(library, "%s", dlerror());
    return library;
}

static void *allocate_and_unload(void *library) {
    kintsu_status (*allocate)(void **, size_t) = dlsym(library, "kintsu_malloc");
    const char *(*last_error)(void) = dlsym(library, "kintsu_last_error");
    void *ptr = &ptr;
    ck_assert_int_eq(allocate(&ptr, 1), KINTSU_ERR_NO_DRIVER);
    ck_assert_ptr_null(ptr);
    ck_assert_uint_gt(strlen(last_error()), 0);
    ck_assert_int_eq(dlclose(library), 0);
    return NULL;
}

START_TEST(without_a_gpu_it_loads_and_says_so_on_a_thread_that_outlives_dlclose) {
    ck_assert_int_eq(setenv("CUDA_VISIBLE_DEVICES", "", 1), 0);
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, allocate_and_unload, load(RTLD_LOCAL)), 0);
    ck_assert_int_eq(pthread_join(thread, NULL), 0);
}
END_TEST

START_TEST(neither_it_nor_what_it_needs_brings_a_malloc) {
    void *library = load(RTLD_GLOBAL);
    Dl_info found;
    ck_assert_int_ne(dladdr(dlsym(library, "malloc"), &found), 0);
    ck_assert_msg(!strstr(basename(found.dli_fname), "kintsu") &&
                      !strstr(basename(found.dli_fname), "jemalloc"),
                  "malloc comes from %s", found.dli_fname);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("dlopen");
    TCase *tests = tcase_create("dlopen");
    tcase_add_test(tests, without_a_gpu_it_loads_and_says_so_on_a_thread_that_outlives_dlclose);
    tcase_add_test(tests, neither_it_nor_what_it_needs_brings_a_malloc);
    suite_add_tcase(suite, tests);
    return suite;
}
