/* Threads that move arrays between the device and the host, in pieces. Each has two small pinned
 * buffers, so the host's memory depends on neither the rows nor the chunks. */
#ifndef KINTSU_COMPUTE_CREW_H
#define KINTSU_COMPUTE_CREW_H

#include "device.h"
#include "store/store.h"

#include <pthread.h>

#define HAND_LANES 2 /* One is filled while the other is on the bus. */
#define CREW_MAX_THREADS ((BACKEND_MAX_LANES - 1) / HAND_LANES)
#define PIECE_BYTES ((size_t)2 << 20)

struct piece {
    uint64_t first, count; /* Elements of the transfer's array. */
    void *data;            /* On the host. */
    struct store_reader *reader;
};

struct transfer {
    void *array;
    uint64_t count;
    size_t element_bytes;
    bool to_device;
    /* Fills a piece before its copy, or takes it after. Pieces run at once, in any order. */
    kintsu_status (*handle)(const struct transfer *transfer, const struct piece *piece);
    void *user;

    /* The crew's, under its lock. */
    struct transfer *next;
    uint64_t handed_out;
    uint32_t in_hand;
    kintsu_status status;
    char why[FAILURE_CAPACITY];
};

struct hand {
    struct crew *crew;
    uint32_t index;
    pthread_t thread;
};

struct crew {
    const struct device *device;
    char *staging;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_finished;
    struct transfer *queue;
    bool is_ending;
    uint32_t size;
    struct hand hands[CREW_MAX_THREADS];
};

/* The device has HAND_LANES for each thread, and one more. Stop a crew even if it failed to start.
 */
kintsu_status crew_start(struct crew *crew, const struct device *device, uint32_t size);
void crew_stop(struct crew *crew);

/* The transfer stays in place until it has been waited for or cancelled. Those from the device go
 * first, since they free memory. */
void crew_submit(struct crew *crew, struct transfer *transfer);

/* These also take a transfer that is zeroed or done. An upload may still be on the bus, but work
 * that is queued after the first follows it, and device_settle waits for it. */
kintsu_status crew_wait(struct crew *crew, struct transfer *transfer);
void crew_cancel(struct crew *crew, struct transfer *transfer);

/* A copy by the thread that started the crew. */
kintsu_status crew_copy(struct crew *crew, void *to, const void *from, size_t bytes,
                        bool to_device);

#endif
