/* The library's own threads. */
#ifndef KINTSU_BASE_THREAD_H
#define KINTSU_BASE_THREAD_H

#include <pthread.h>
#include <signal.h>

/* The program's signals never land on it. Gives 0 or an errno. */
static inline int thread_start_masked(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all;
    sigset_t before;
    (void)sigfillset(&all);
    (void)pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

#endif
