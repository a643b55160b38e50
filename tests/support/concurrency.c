#include "concurrency.h"

#include <check.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

pthread_t thread_start(void *(*body)(void *), void *argument) {
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, body, argument), 0);
    return thread;
}

void thread_join(pthread_t thread) {
    ck_assert_int_eq(pthread_join(thread, NULL), 0);
}

struct errand {
    void (*action)(void *);
    void *argument;
};

static void *run_errand(void *data) {
    const struct errand *errand = data;
    errand->action(errand->argument);
    return NULL;
}

void on_another_thread(void (*action)(void *), void *argument) {
    thread_join(thread_start(run_errand, &(struct errand){action, argument}));
}

int status_of_child(int (*body)(void *), void *argument) {
    ck_assert_int_eq(fflush(NULL), 0);
    pid_t child = fork();
    if (child == 0) {
        (void)signal(SIGALRM, SIG_DFL);
        alarm(60);
        _exit(body(argument));
    }
    int status;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_msg(WIFEXITED(status), "the child died of signal %d", WTERMSIG(status));
    return WEXITSTATUS(status);
}
