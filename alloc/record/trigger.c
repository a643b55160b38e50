#include "trigger.h"

#include "base/error.h"
#include "base/thread.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>

static int armed_signal; /* Or zero. */
static void (*armed_action)(void);
static pthread_t thread;
static atomic_bool leaving;
static sem_t signals; /* Never destroyed: a handler may be late. */

static void on_signal(int signal_number) {
    (void)signal_number;
    ERRNO_KEPT;
    (void)sem_post(&signals);
}

static void *serve(void *unused) {
    (void)pthread_setname_np(pthread_self(), "kintsu-signal");
    for (;;) {
        if (sem_wait(&signals) != 0) continue;
        if (leaving) return unused;
        armed_action();
    }
}

static bool has_handler(int signal_number, void (*handler)(int)) {
    struct sigaction present;
    return sigaction(signal_number, NULL, &present) == 0 && present.sa_handler == handler;
}

int trigger_arm(int signal_number, void (*action)(void)) {
    if (!has_handler(signal_number, SIG_DFL)) return EBUSY;
    if (!armed_action) (void)sem_init(&signals, 0, 0);
    while (sem_trywait(&signals) == 0) {
    }
    armed_action = action;
    leaving = false;
    int error = thread_start_masked(&thread, serve, NULL);
    if (error) return error;
    armed_signal = signal_number;
    struct sigaction ours = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    (void)sigaction(signal_number, &ours, NULL);
    return 0;
}

void trigger_disarm(bool in_forked_child) {
    if (!armed_signal) return;
    if (has_handler(armed_signal, on_signal))
        (void)sigaction(armed_signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    armed_signal = 0;
    if (in_forked_child) return;
    leaving = true;
    (void)sem_post(&signals);
    (void)pthread_join(thread, NULL);
}
