/* How much memory the host has for this process, by the kernel and the control groups. */
#ifndef KINTSU_BASE_HOST_ROOM_H
#define KINTSU_BASE_HOST_ROOM_H

#include <stdint.h>

struct host_room {
    uint64_t capacity;  /* The machine's memory, or the lowest limit of a control group. */
    uint64_t available; /* What could be had now without swapping. File caches count as free. */
};

/* `root` goes before /proc and /sys: "" but in tests. Allocates nothing, and is no point of
 * cancellation, so a lock may be held. */
struct host_room host_room_read(const char *root);

/* What must stay available, so that the job's other needs never wake the kernel's OOM killer. */
uint64_t host_room_margin(uint64_t capacity);

/* What this process has of it: its own pages, swapped or not, and shared memory, which is how the
 * kernel counts CUDA's pinned buffers. Mapped files are left out. */
uint64_t host_room_own_bytes(const char *root);

/* How many ranks of the job run on this machine, by the launcher's variables. At least 1. */
uint64_t host_room_ranks(void);

#endif
