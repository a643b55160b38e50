/* Threads that move arrays between the device and the host, in pieces. Each has two small pinned
 * buffers, so the host's memory depends on neither the rows nor the chunks. */
#ifndef KINTSU_COMPUTE_IO_THREADS_H
#define KINTSU_COMPUTE_IO_THREADS_H

#include "device.h"
#include "store/store.h"

#include <pthread.h>

#define BUFFERS_PER_THREAD 2 /* One is filled while the other is on the bus. */
#define IO_MAX_THREADS ((BACKEND_MAX_COPY_EVENTS - 1) / BUFFERS_PER_THREAD)
#define PIECE_BYTES ((size_t)2 << 20)

/* The starting thread has the first copy event, and no buffer. */
#define OWN_EVENT 0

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
    bool is_elastic; /* Otherwise pieces are whole, which a checkpoint's sum relies on. */
    /* Fills a piece before its copy, or takes it after. Pieces run at once, in any order. */
    kintsu_status (*handle)(const struct transfer *transfer, const struct piece *piece);
    void *user;

    /* The threads' own, under their lock. */
    struct transfer *next;
    uint64_t handed_out;
    uint32_t in_progress;
    kintsu_status status;
    char why[FAILURE_CAPACITY];
};

struct io_thread {
    struct io_threads *io;
    uint32_t index;
    pthread_t thread;
};

struct io_threads {
    const struct device *device;
    char *staging;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_finished;
    struct transfer *queue;
    bool is_ending;
    uint32_t size;
    struct io_thread threads[IO_MAX_THREADS];
};

/* The device has a copy event for each buffer, and one more. Stop the threads even if they failed
 * to start. */
kintsu_status io_threads_start(struct io_threads *io, const struct device *device, uint32_t size);
void io_threads_stop(struct io_threads *io);

/* The transfer stays in place until it has been waited for or cancelled. Those from the device go
 * first, since they free memory. */
void io_threads_submit(struct io_threads *io, struct transfer *transfer);

/* These also take a transfer that is zeroed or done. An upload may still be on the bus, but work
 * that is queued after the first follows it, and device_settle waits for it. */
kintsu_status io_threads_wait(struct io_threads *io, struct transfer *transfer);
void io_threads_cancel(struct io_threads *io, struct transfer *transfer);

#endif
