/* Threads and child processes. One that cannot be started or waited for fails the test. */
#ifndef KINTSU_TESTS_CONCURRENCY_H
#define KINTSU_TESTS_CONCURRENCY_H

#include <pthread.h>

pthread_t thread_start(void *(*body)(void *), void *argument);
void thread_join(pthread_t thread);

/* Runs `action` on a new thread, which has no current device, and waits for it. */
void on_another_thread(void (*action)(void *), void *argument);

/* Gives the exit status of a forked child that runs `body`. A hang ends in a signal, and so fails.
 */
int status_of_child(int (*body)(void *), void *argument);

#endif
