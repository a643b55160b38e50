#include "claim.h"

#include "base/error.h"
#include "base/rank.h"
#include "base/timing.h"
#include "format.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_NAMESAKES = 10000,
    /* Beside errno's values. */
    TAKEN = -1,
    FOREIGN = -2
};

static uint64_t loaded_ns;

__attribute__((constructor)) static void note_loading(void) {
    loaded_ns = timing_wall_ns();
}

/* "run.kintsu" and ".rank1" give "run.rank1.kintsu". False if that is too long. */
static bool insert_tag(const char *path, const char *tag, char out[PATH_MAX]) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    const char *dot = strrchr(name, '.');
    if (!dot || dot == name) dot = name + strlen(name);
    return snprintf(out, PATH_MAX, "%.*s%s%s", (int)(dot - path), path, tag, dot) < PATH_MAX;
}

static bool read_header(int fd, struct record_header *header) {
    return pread(fd, header, sizeof *header, 0) == sizeof *header &&
           memcmp(header->magic, RECORD_MAGIC, sizeof header->magic) == 0;
}

static bool is_of_a_sibling(const struct record_header *header) {
    uint64_t run_began = loaded_ns;
    (void)launcher_number(RECORD_RUN_VARIABLE, &run_began);
    return header->began_ns >= run_began && header->pid != (uint32_t)getpid();
}

static int take_over(int fd, bool created) {
    struct stat status;
    struct record_header header;
    if (fstat(fd, &status) != 0) return errno;
    if (!S_ISREG(status.st_mode)) return FOREIGN;
    /* Where there are no locks, only a file that we have just made is known to be unused. */
    if (flock(fd, LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || !created)) return TAKEN;
    if (lseek(fd, 0, SEEK_END) == 0) return 0;
    if (!read_header(fd, &header)) return FOREIGN;
    if (is_of_a_sibling(&header)) return TAKEN;
    return ftruncate(fd, 0) == 0 ? 0 : errno;
}

/* A program that has closed a standard descriptor may still print to it. */
static int move_up(int fd) {
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    int error = errno;
    (void)close(fd);
    errno = error;
    return moved;
}

static int try_path(const char *path, int *fd) {
    int flags = O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK;
    *fd = open(path, flags | O_CREAT | O_EXCL, 0666);
    bool created = *fd >= 0;
    if (!created && errno == EEXIST) *fd = open(path, flags);
    if (*fd >= 0 && *fd <= STDERR_FILENO) *fd = move_up(*fd);
    if (*fd < 0) return errno;
    int error = take_over(*fd, created);
    if (error) (void)close(*fd);
    return error;
}

/* The program may change its folder before the file is next needed by name. */
static int make_absolute(const char *path, char out[PATH_MAX]) {
    char folder[PATH_MAX] = "";
    if (*path != '/' && !getcwd(folder, sizeof folder)) return errno;
    return snprintf(out, PATH_MAX, "%s%s%s", folder, *folder ? "/" : "", path) < PATH_MAX
               ? 0
               : ENAMETOOLONG;
}

static kintsu_status explain(int error, const char *path) {
    if (!error) return KINTSU_OK;
    if (error == FOREIGN)
        return fail(KINTSU_ERR_FILE, "cannot record to %s: it exists, and is not a recording",
                    path);
    errno = error == TAKEN ? EEXIST : error;
    return fail(KINTSU_ERR_FILE, "cannot record to %s: %m", path);
}

kintsu_status record_claim(const char *wanted, char path[PATH_MAX], int *fd) {
    char base[PATH_MAX];
    char rank_tag[32] = "";
    uint64_t rank;
    /* Ranks on different machines may share a folder whose locks do not reach across. */
    if (rank_find(&rank))
        (void)snprintf(rank_tag, sizeof rank_tag, ".rank%llu", (unsigned long long)rank);
    int error = make_absolute(wanted, base);
    if (!error) error = TAKEN;
    for (int number = 0; error == TAKEN && number < MAX_NAMESAKES; number++) {
        char tag[64];
        (void)snprintf(tag, sizeof tag, number ? "%s.%d" : "%s", rank_tag, number);
        error = insert_tag(base, tag, path) ? try_path(path, fd) : ENAMETOOLONG;
        if (error == FOREIGN && number) error = TAKEN;
    }
    return explain(error, error == FOREIGN ? path : wanted);
}

/* 0 for an empty file or a recording. */
static int inspect(const char *path) {
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    if (fd < 0) return errno;
    struct stat status;
    struct record_header header;
    bool ours = fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
                (!status.st_size || read_header(fd, &header));
    (void)close(fd);
    return ours ? 0 : FOREIGN;
}

kintsu_status record_check_path(const char *wanted, char path[PATH_MAX]) {
    int error = make_absolute(wanted, path);
    if (error) return explain(error, wanted);
    error = inspect(path);
    if (error == ENOENT) {
        char folder[PATH_MAX];
        (void)snprintf(folder, sizeof folder, "%.*s", (int)(strrchr(path, '/') + 1 - path), path);
        error = access(folder, W_OK | X_OK) == 0 ? 0 : errno;
    }
    return explain(error, wanted);
}

/* Since the claim, the file may have been deleted, and another may have taken its name. */
static int set_aside(const char *path, const struct record_file *file) {
    struct stat status;
    char earlier[PATH_MAX];
    if (stat(path, &status) != 0) return errno == ENOENT ? 0 : errno;
    if (status.st_dev != file->device || status.st_ino != file->inode) return TAKEN;
    if (!insert_tag(path, ".earlier", earlier)) return ENAMETOOLONG;
    int error = inspect(earlier);
    if (error && error != ENOENT) return error;
    return rename(path, earlier) == 0 ? 0 : errno;
}

int record_claim_again(const char *path, const struct record_file *file, int *fd) {
    char real[PATH_MAX];
    if (realpath(path, real)) path = real;
    int error = set_aside(path, file);
    if (!error) error = try_path(path, fd);
    return error < 0 ? EEXIST : error;
}
