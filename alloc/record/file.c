#include "file.h"

#include "base/bits.h"
#include "base/timing.h"
#include "format.h"
#include "guard.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* The wheel is built with headers from before Linux 5.14. Such a kernel only refuses the advice. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum {
    WINDOW_BYTES = 256 * 1024,
    LAST_RECORD_BYTES = 32,
    /* Where our descriptor's position stays. It tells it from another before each write, since on a
     * remote file system fstat would wait for the server. */
    OWN_POSITION = 0x6b696e74
};

/* These overwrite in place. Those that copy on write, or that are remote, may find the disk full
 * when a mapped page is written, whatever they granted. */
static bool keeps_granted_room(int fd) {
    struct statfs system;
    if (fstatfs(fd, &system) != 0) return false;
    return system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
           system.f_type == TMPFS_MAGIC || system.f_type == OVERLAYFS_SUPER_MAGIC;
}

/* EBADF if the descriptor is another file's, and EIO if records have been cut off. */
static int check_file(const struct record_file *file) {
    struct stat status;
    if (fstat(file->fd, &status) != 0 || status.st_dev != file->device ||
        status.st_ino != file->inode)
        return EBADF;
    return file->window && (uint64_t)status.st_size < file->size ? EIO : 0;
}

/* Passing this would raise SIGXFSZ, which kills. */
static uint64_t largest_size(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : UINT64_MAX;
}

static void drop_window(struct record_file *file) {
    if (!file->window) return;
    guard_watch(NULL, 0);
    (void)munmap(file->window, file->end - file->start);
    file->window = NULL;
}

/* One call is cheaper than a fault for each page, and fails where the fault would kill. */
static int touch_pages(void *window, size_t bytes) {
    if (madvise(window, bytes, MADV_POPULATE_WRITE) != 0 && errno == EFAULT) return ENOSPC;
    return 0;
}

static int move_window(struct record_file *file, uint64_t start, uint64_t end) {
    size_t bytes = end - start;
    while (fallocate(file->fd, 0, (off_t)start, (off_t)bytes) != 0)
        if (errno != EINTR) return errno;
    void *window = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, (off_t)start);
    if (window == MAP_FAILED) return errno;
    int error = touch_pages(window, bytes);
    if (error) {
        (void)munmap(window, bytes);
        return error;
    }
    if (!file->window) guard_begin();
    drop_window(file);
    guard_watch(window, bytes);
    file->window = window;
    file->start = start;
    return 0;
}

/* On failure, the room that there was is still there. */
static int make_room(struct record_file *file, size_t bytes) {
    uint64_t start = round_down(file->size, (uint64_t)sysconf(_SC_PAGESIZE));
    uint64_t end = min_u64(start + WINDOW_BYTES, largest_size());
    if (file->size + bytes > end) return EFBIG;
    int error = check_file(file);
    if (!error && file->mapped) error = move_window(file, start, end);
    if (!error) file->end = end;
    return error;
}

static int write_all(struct record_file *file, const uint8_t *bytes, size_t count) {
    if (lseek(file->fd, 0, SEEK_CUR) != OWN_POSITION) return EBADF;
    for (size_t done = 0; done < count;) {
        ssize_t written = pwrite(file->fd, bytes + done, count - done, (off_t)(file->size + done));
        if (written < 0 && errno == EINTR) continue;
        if (written <= 0) return written ? errno : ENOSPC;
        done += (size_t)written;
    }
    file->size += count;
    return 0;
}

static struct record_header make_header(void) {
    struct record_header header = {
        .version = RECORD_VERSION, .pid = (uint32_t)getpid(), .began_ns = timing_wall_ns()};
    memcpy(header.magic, RECORD_MAGIC, sizeof header.magic);
    return header;
}

static int write_header(struct record_file *file) {
    struct record_header header = make_header();
    if (sizeof header > largest_size()) return EFBIG;
    return write_all(file, (const uint8_t *)&header, sizeof header);
}

void record_file_begin_in(struct record_file *file, uint8_t *memory, size_t bytes) {
    struct record_header header = make_header();
    memcpy(memory, &header, sizeof header);
    *file = (struct record_file){
        .fd = -1, .mapped = true, .size = sizeof header, .end = bytes, .window = memory};
}

int record_file_begin(struct record_file *file, int fd, bool may_map) {
    struct stat status = {0};
    int error = fstat(fd, &status) == 0 && lseek(fd, OWN_POSITION, SEEK_SET) >= 0 ? 0 : errno;
    *file = (struct record_file){.fd = fd,
                                 .device = status.st_dev,
                                 .inode = status.st_ino,
                                 .mapped = may_map && keeps_granted_room(fd)};
    if (!error) error = write_header(file);
    if (!error) error = make_room(file, LAST_RECORD_BYTES);
    if (error == EOPNOTSUPP || error == ENODEV) {
        file->mapped = false;
        error = make_room(file, LAST_RECORD_BYTES);
    }
    if (error) record_file_close(file);
    return error;
}

int record_file_append(struct record_file *file, const uint8_t *record, size_t bytes, bool last) {
    size_t needed = bytes + (last ? 0 : LAST_RECORD_BYTES);
    if (UNLIKELY(file->size + needed > file->end)) {
        int error = file->fd < 0 ? ENOSPC : make_room(file, needed);
        if (error) return error;
    }
    if (!file->mapped) return write_all(file, record, bytes);
    uint8_t *place = file->window + (file->size - file->start);
    memcpy(place + 1, record + 1, bytes - 1);
    __atomic_store_n(place, record[0], __ATOMIC_RELEASE);
    if (UNLIKELY(guard_has_tripped()) && file->fd >= 0) return EIO;
    file->size += bytes;
    return 0;
}

void record_file_close(struct record_file *file) {
    if (file->fd < 0) return;
    /* If this fails, zeros follow the records, as after a kill. */
    if (!check_file(file)) (void)!ftruncate(file->fd, (off_t)file->size);
    record_file_disown(file);
}

void record_file_disown(struct record_file *file) {
    if (file->window) guard_end();
    drop_window(file);
    if (check_file(file) != EBADF) (void)close(file->fd);
    file->fd = -1;
}
