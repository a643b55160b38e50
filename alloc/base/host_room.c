#include "host_room.h"

#include "error.h"
#include "units.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MARGIN_PERCENT 10
#define LEAST_MARGIN (2 * GIB)

/* See own_shared_kib. A data loader's batches come and go by up to the second. */
#define SHARED_CREDIT_KIB (16 * KIB)
#define SHARED_SWING_KIB (256 * KIB)

/* What is wanted stands in the first 4 KiB of each file. A newline comes before the first line. */
struct text {
    char bytes[4098];
};

/* The two versions of control groups. */
static const struct hierarchy {
    const char *in_list, *mount, *limit, *soft_limit, *usage, *active_cache, *inactive_cache;
} hierarchies[] = {
    {"\n0::", "/sys/fs/cgroup", "memory.max", "memory.high", "memory.current", "\nactive_file ",
     "\ninactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", NULL, "memory.usage_in_bytes",
     "\ntotal_active_file ", "\ntotal_inactive_file "},
};

/* A file that cannot be read is empty. */
static const char *read_text(struct text *text, const char *folder, const char *name) {
    char path[PATH_MAX];
    bool fits = (size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path;
    int fd = fits ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t length = fd < 0 ? 0 : read(fd, text->bytes + 1, sizeof text->bytes - 2);
    if (fd >= 0) (void)close(fd);
    text->bytes[0] = '\n';
    text->bytes[1 + (length < 0 ? 0 : length)] = '\0';
    return text->bytes;
}

static uint64_t number_after(const char *text, const char *label, uint64_t otherwise) {
    const char *found = strstr(text, label);
    if (!found) return otherwise;
    char *end;
    uint64_t number = strtoull(found + strlen(label), &end, 10);
    return end == found + strlen(label) ? otherwise : number;
}

static void apply_group(struct host_room *room, const struct hierarchy *kind, const char *folder) {
    struct text text;
    uint64_t limit = number_after(read_text(&text, folder, kind->limit), "\n", UINT64_MAX);
    /* Above this one the kernel stalls the job until it has reclaimed, which pinning rules out. */
    if (kind->soft_limit)
        limit =
            min_u64(limit, number_after(read_text(&text, folder, kind->soft_limit), "\n", limit));
    if (limit >= UINT64_MAX / 4) return; /* Version 1 says "none" with a number like this. */
    uint64_t usage = number_after(read_text(&text, folder, kind->usage), "\n", 0);
    const char *stat = read_text(&text, folder, "memory.stat");
    uint64_t cache =
        number_after(stat, kind->active_cache, 0) + number_after(stat, kind->inactive_cache, 0);
    room->capacity = min_u64(room->capacity, limit);
    room->available = min_u64(room->available, excess(limit, excess(usage, cache)));
}

/* Every group above ours limits us too. A container may see its own group at the mount itself. */
static void apply_groups(struct host_room *room, const struct hierarchy *kind, const char *root,
                         const char *list) {
    const char *group = strstr(list, kind->in_list);
    if (!group) return;
    group += strlen(kind->in_list);
    char folder[PATH_MAX];
    (void)snprintf(folder, sizeof folder, "%s%s%.*s", root, kind->mount, (int)strcspn(group, "\n"),
                   group);
    const char *below_mount = folder + min_u64(strlen(root) + strlen(kind->mount), strlen(folder));
    for (char *end = folder + strlen(folder); end; end = strrchr(below_mount, '/')) {
        *end = '\0';
        apply_group(room, kind, folder);
    }
}

struct host_room host_room_read(const char *root) {
    ERRNO_KEPT;
    int cancel_state;
    (void)pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    struct text text;
    uint64_t page_kib = (uint64_t)sysconf(_SC_PAGESIZE) / KIB;
    const char *info = read_text(&text, root, "proc/meminfo");
    struct host_room room = {
        KIB * number_after(info, "\nMemTotal:", page_kib * (uint64_t)sysconf(_SC_PHYS_PAGES)),
        KIB *
            number_after(info, "\nMemAvailable:", page_kib * (uint64_t)sysconf(_SC_AVPHYS_PAGES))};
    const char *list = read_text(&text, root, "proc/self/cgroup");
    for (size_t i = 0; i < sizeof hierarchies / sizeof *hierarchies; i++)
        apply_groups(&room, &hierarchies[i], root, list);
    (void)pthread_setcancelstate(cancel_state, &cancel_state);
    return room;
}

uint64_t host_room_margin(uint64_t capacity) {
    return min_u64(max_u64(percent_of(capacity, MARGIN_PERCENT), LEAST_MARGIN), capacity / 2);
}

/* Shared memory that was there already, such as a dataset, becomes the process's as it is read. So
 * a rise counts only as far as the machine has lately reached a new height too. Looks that overlap
 * can at worst miscount one rise. */
static uint64_t own_shared_kib(uint64_t resident, uint64_t on_machine) {
    static _Atomic uint64_t before, left_out, height, credit;
    if (!on_machine) return resident;
    uint64_t rise = excess(resident, before);
    uint64_t allowed = credit + excess(on_machine, height);
    left_out = excess(left_out + excess(rise, allowed), excess(before, resident));
    credit = min_u64(excess(allowed, rise), SHARED_CREDIT_KIB);
    height = min_u64(max_u64(height, on_machine), on_machine + SHARED_SWING_KIB);
    before = resident;
    return excess(resident, left_out);
}

uint64_t host_room_own_bytes(const char *root) {
    ERRNO_KEPT;
    int cancel_state;
    struct text text;
    (void)pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    const char *status = read_text(&text, root, "proc/self/status");
    uint64_t own = number_after(status, "\nRssAnon:", 0) + number_after(status, "\nVmSwap:", 0);
    uint64_t shared = number_after(status, "\nRssShmem:", 0);
    uint64_t on_machine = number_after(read_text(&text, root, "proc/meminfo"), "\nShmem:", 0);
    (void)pthread_setcancelstate(cancel_state, &cancel_state);
    return KIB * (own + own_shared_kib(shared, on_machine));
}

/* Slurm comes last, since its one task may start many ranks. It writes "8(x2),4" for uneven nodes.
 */
uint64_t host_room_ranks(void) {
    static const char *const names[] = {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                                        "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE",
                                        "SLURM_STEP_TASKS_PER_NODE"};
    ERRNO_KEPT;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *text = getenv(names[i]); /* NOLINT(concurrency-mt-unsafe) */
        long ranks = text ? strtol(text, NULL, 10) : 0;
        if (ranks > 0) return (uint64_t)ranks;
    }
    return 1;
}
