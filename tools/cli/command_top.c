/* kintsu top: the memory of running jobs, live. */
#include "base/bits.h"
#include "commands.h"
#include "common/printable.h"
#include "common/printed.h"
#include "flags.h"
#include "output/top.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

/* On the terminal's other screen, with no cursor, and with long lines cut. */
#define ENTER_SCREEN "\033[?1049h\033[?25l\033[?7l"
#define LEAVE_SCREEN "\033[?7h\033[?25h\033[?1049l"
#define CLEAR_SCREEN "\033[H\033[2J"

enum {
    USUAL_ROWS = 10
};

static const char usage[] =
    "Usage: kintsu top [FLAG]... [PID]\n\n"
    "Shows the memory of your jobs that are running under `kintsu run` or kintsu.install():\n"
    "the balance sheet, the lines that hold the most, and how those grow. A PID picks that\n"
    "process and all below it, such as a launcher's ranks. Press q to leave.\n\n"
    "  --interval SECONDS  between two looks (default 2)\n"
    "  --once              print once and end, as it does when the output is no terminal\n";

struct top {
    uint32_t pid;
    double seconds;
    struct top_memory memory;
};

static bool print_job(FILE *to, struct top *top, const struct job *job, uint32_t lines,
                      struct problem *problem) {
    static struct status status;
    status = (struct status){0};
    struct source *source = source_open(job->path, problem);
    bool done = source && status_read(&status, source, problem);
    uint64_t each = lines / max_u64((uint64_t)__builtin_popcountll(status.device_mask), 1);
    uint32_t rows = lines ? (uint32_t)max_u64(excess(each, TOP_FIXED_LINES), 1) : USUAL_ROWS;
    done = done && (top_print(to, job, &status, rows, &top->memory) || no_host_memory(problem));
    source_close(source);
    status_destroy(&status);
    return done;
}

/* In about so many lines, or with zero in as many as it takes. */
static bool print_jobs(FILE *to, struct top *top, uint32_t lines, struct problem *problem) {
    struct jobs jobs = {0};
    bool done = jobs_find(&jobs, top->pid, problem);
    if (done && !jobs.list.count)
        SAY("None of your processes is using a GPU under `kintsu run` or kintsu.install().\n");
    for (uint32_t i = 0; done && i < jobs.list.count; i++) {
        if (i) SAY("\n");
        uint32_t share = lines ? (uint32_t)max_u64(lines / jobs.list.count, 1) : 0;
        done = print_job(to, top, &jobs.list.items[i], share, problem);
    }
    jobs_destroy(&jobs);
    return done;
}

/* ---- In a terminal ---- */

static volatile sig_atomic_t is_ending;

static void on_signal(int number) {
    if (number != SIGWINCH) is_ending = true;
}

/* The picture is made first, so that the screen is never blank while a job is waited for. */
static bool draw(struct top *top, struct problem *problem) {
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || !size.ws_row) size.ws_row = 24;
    struct printed picture;
    bool done = printed_open(&picture) && print_jobs(picture.to, top, size.ws_row, problem);
    char *text = printed_close(&picture);
    if (!text) return no_host_memory(problem);
    size_t length = 0;
    for (int line = 0; done && line < size.ws_row && text[length]; line++)
        length += strcspn(text + length, "\n") + 1;
    if (done) (void)printf(CLEAR_SCREEN "%.*s", (int)excess(length, 1), text);
    (void)fflush(stdout);
    free(text);
    return done;
}

static void wait_for_key(bool has_keys, double seconds) {
    struct pollfd input = {.fd = has_keys ? STDIN_FILENO : -1, .events = POLLIN};
    char key;
    if (poll(&input, 1, (int)(seconds * 1000)) > 0 &&
        (read(STDIN_FILENO, &key, 1) != 1 || key == 'q'))
        is_ending = true;
}

static bool watch(struct top *top, struct problem *problem) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        (void)sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal}, NULL);
    struct termios before;
    bool has_keys = tcgetattr(STDIN_FILENO, &before) == 0;
    if (has_keys) {
        struct termios by_key = before;
        by_key.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        (void)tcsetattr(STDIN_FILENO, TCSANOW, &by_key);
    }
    (void)fputs(ENTER_SCREEN, stdout);
    bool has_drawn = false;
    while (!is_ending && draw(top, problem)) {
        has_drawn = true;
        wait_for_key(has_keys, top->seconds);
    }
    (void)fputs(LEAVE_SCREEN, stdout);
    (void)fflush(stdout);
    if (has_keys) (void)tcsetattr(STDIN_FILENO, TCSANOW, &before);
    if (has_drawn && top->pid && problem->status == STATUS_BAD_INPUT) {
        *problem = (struct problem){0};
        (void)printf("The job of process %u has ended.\n", top->pid);
    }
    return !problem->status;
}

bool command_top(int argc, char **argv, struct problem *problem) {
    struct top top = {.seconds = 2};
    bool help = false;
    bool once = false;
    const struct flag flags[] = {{"--interval", parse_interval, .to = &top.seconds},
                                 {"--once", .given = &once},
                                 {"--help", .given = &help, .letter = 'h'},
                                 {0}};
    while (next_flag(argc, argv, ":h", flags, problem))
        if (problem->status) return false;
    if (help) return show_usage(usage);
    if (argc - optind > 1 || (optind < argc && !jobs_parse_pid(argv[optind], &top.pid)))
        return bad_input(problem, "`kintsu top` takes one process id, not \"%s\"", argv[argc - 1]);
    bool done = once || !isatty(STDOUT_FILENO) ? print_jobs(stdout, &top, 0, problem)
                                               : watch(&top, problem);
    top_memory_destroy(&top.memory);
    return done;
}
