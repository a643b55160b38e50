#include "jobs.h"

#include "base/bits.h"
#include "base/timing.h"
#include "record/status_page.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE_LINK "/memfd:" STATUS_PAGE_NAME " (deleted)"

enum {
    PATIENCE_MS = 1000, /* For all jobs together. */
    COPY_TRIES = 8
};

struct asked_job {
    const struct process *process;
    struct status_page *page;
    uint32_t count; /* Before it was asked. */
};

struct asked_jobs {
    ARRAY32(struct asked_job) list;
};

bool jobs_parse_pid(const char *text, uint32_t *pid) {
    unsigned long long number = strtoull(text, NULL, 10);
    *pid = (uint32_t)number;
    return !text[strspn(text, "0123456789")] && number && number <= INT32_MAX;
}

static DIR *open_files_of(uint32_t pid) {
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%u/fd", pid);
    return opendir(path);
}

/* The descriptor may have become another file's since its link was read, so nothing may block, and
 * only a file that cannot shrink is mapped. */
static struct status_page *map_page(int folder, const char *name) {
    struct stat status;
    int fd = openat(folder, name, O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return NULL;
    int seals = fcntl(fd, F_GET_SEALS);
    bool fits = seals > 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &status) == 0 &&
                status.st_size == (off_t)sizeof(struct status_page);
    void *page =
        fits ? mmap(NULL, sizeof(struct status_page), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
             : MAP_FAILED;
    (void)close(fd);
    return page == MAP_FAILED ? NULL : page;
}

static struct status_page *find_page(uint32_t pid) {
    struct status_page *page = NULL;
    DIR *files = open_files_of(pid);
    for (const struct dirent *entry; files && !page && (entry = readdir(files));) {
        char link[sizeof PAGE_LINK + 1] = "";
        (void)!readlinkat(dirfd(files), entry->d_name, link, sizeof link - 1);
        if (strcmp(link, PAGE_LINK) == 0) page = map_page(dirfd(files), entry->d_name);
    }
    if (files) (void)closedir(files);
    return page;
}

static bool ask_all(struct asked_jobs *asked, const struct survey *survey, uint32_t pid) {
    for (uint32_t i = 0; i < survey->processes.count; i++) {
        const struct process *process = &survey->processes.items[i];
        if (pid && !survey_descends(survey, process->pid, pid)) continue;
        struct status_page *page = find_page(process->pid);
        if (!page) continue;
        if (!ARRAY_PUSH(asked->list, (struct asked_job){process, page, page->count})) {
            (void)munmap(page, sizeof *page);
            return false;
        }
        page->asked++;
        (void)syscall(SYS_futex, &page->asked, FUTEX_WAKE, 1, NULL, NULL, 0);
    }
    return true;
}

static void await_answers(const struct asked_jobs *asked) {
    int waited_ms = 0;
    for (uint32_t i = 0; i < asked->list.count; i++) {
        const struct asked_job *job = &asked->list.items[i];
        while (job->process->state != 'T' && job->page->count == job->count &&
               waited_ms++ < PATIENCE_MS)
            timing_sleep_ns(1000000);
    }
}

static bool copy_status(const struct status_page *page, int fd) {
    for (int tries = 0; tries < COPY_TRIES; tries++) {
        uint32_t count = page->count;
        size_t size = min_u64(page->slots[count % 2].size, STATUS_SLOT_BYTES);
        if (ftruncate(fd, 0) != 0 ||
            pwrite(fd, page->slots[count % 2].bytes, size, 0) != (ssize_t)size)
            return false;
        __sync_synchronize(); /* GCC refuses atomic_thread_fence under ThreadSanitizer. */
        if (page->count == count) return true;
    }
    errno = EBUSY;
    return false;
}

static bool add_job(struct jobs *jobs, const struct asked_job *asked, struct problem *problem) {
    if (!asked->page->count) return true;
    struct job job = {*asked->process, .fd = memfd_create("status", MFD_CLOEXEC)};
    (void)snprintf(job.name, sizeof job.name, "process %u", job.process.pid);
    (void)snprintf(job.path, sizeof job.path, "/proc/self/fd/%d", job.fd);
    bool added = job.fd >= 0 && copy_status(asked->page, job.fd) && ARRAY_PUSH(jobs->list, job);
    if (!added) (void)trouble(problem, "cannot copy the status of %s: %m", job.name);
    if (!added && job.fd >= 0) (void)close(job.fd);
    return added;
}

static bool explain_absence(const struct survey *survey, uint32_t pid, bool has_page,
                            struct problem *problem) {
    DIR *files = open_files_of(pid);
    int error = files ? 0 : errno;
    if (files) (void)closedir(files);
    if (error == EACCES)
        return bad_input(problem, "only the user of process %u may look at it", pid);
    if (!survey_find(survey, pid)) return bad_input(problem, "there is no such file or process");
    if (has_page) return bad_input(problem, "process %u stopped before it had a status", pid);
    return bad_input(problem,
                     "process %u has not used a GPU under `kintsu run` or kintsu.install(), and "
                     "neither has any process below it",
                     pid);
}

bool jobs_find(struct jobs *jobs, uint32_t pid, struct problem *problem) {
    static struct survey survey;
    struct asked_jobs asked = {0};
    bool done = survey_host(&survey, "", problem) &&
                (ask_all(&asked, &survey, pid) || no_host_memory(problem));
    await_answers(&asked);
    for (uint32_t i = 0; i < asked.list.count; i++) {
        done = done && add_job(jobs, &asked.list.items[i], problem);
        (void)munmap(asked.list.items[i].page, sizeof(struct status_page));
    }
    if (done && pid && !jobs->list.count)
        done = explain_absence(&survey, pid, asked.list.count, problem);
    ARRAY_FREE(asked.list);
    survey_destroy(&survey);
    return done;
}

void jobs_destroy(struct jobs *jobs) {
    for (uint32_t i = 0; i < jobs->list.count; i++)
        (void)close(jobs->list.items[i].fd);
    ARRAY_FREE(jobs->list);
}
