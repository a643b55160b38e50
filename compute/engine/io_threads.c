#include "io_threads.h"

#include "base/timing.h"
#include "numbers.h"

#include <signal.h>
#include <stdio.h>

/* The bus is faster with whole pieces. The host's memory is faster with halves, more of which are
 * still in the cache when the bus reads them. So a thread takes halves unless it has had to wait
 * this long for the bus. */
#define BUS_WAIT_NS 100000

static kintsu_status move_piece(const struct io_threads *io, uint32_t event,
                                const struct transfer *transfer, struct piece *piece,
                                bool *has_waited) {
    const struct device *device = io->device;
    char *place = (char *)transfer->array + piece->first * transfer->element_bytes;
    size_t bytes = piece->count * transfer->element_bytes;
    piece->data = io->staging + (event - 1) * PIECE_BYTES;
    uint64_t began = timing_steady_ns();
    CHECK(ON(device, await_upload, event));
    *has_waited = timing_steady_ns() - began > BUS_WAIT_NS;
    if (transfer->to_device) {
        CHECK(transfer->handle(transfer, piece));
        return ON(device, upload, event, place, piece->data, bytes);
    }
    CHECK(ON(device, copy, event, piece->data, place, bytes, false));
    return transfer->handle(transfer, piece);
}

/* No more of its pieces are handed out. */
static void leave_queue(struct io_threads *io, struct transfer *transfer) {
    transfer->handed_out = transfer->count;
    for (struct transfer **link = &io->queue; *link; link = &(*link)->next) {
        if (*link != transfer) continue;
        *link = transfer->next;
        return;
    }
}

static void *work(void *user) {
    const struct io_thread *own = user;
    struct io_threads *io = own->io;
    struct store_reader reader = {0};
    struct piece piece = {.reader = &reader};
    uint32_t turn = 0;
    bool has_waited = false;
    pthread_mutex_lock(&io->lock);
    while (!io->is_ending) {
        struct transfer *transfer = io->queue;
        if (!transfer) {
            pthread_cond_wait(&io->has_work, &io->lock);
            continue;
        }
        size_t bytes = transfer->is_elastic && !has_waited ? PIECE_BYTES / 2 : PIECE_BYTES;
        piece.first = transfer->handed_out;
        piece.count = min_u64(transfer->count - piece.first, bytes / transfer->element_bytes);
        transfer->handed_out += piece.count;
        transfer->in_progress++;
        if (transfer->handed_out == transfer->count) leave_queue(io, transfer);
        if (io->queue) pthread_cond_signal(&io->has_work);
        pthread_mutex_unlock(&io->lock);
        kintsu_status status =
            move_piece(io, 1 + own->index * BUFFERS_PER_THREAD + turn++ % BUFFERS_PER_THREAD,
                       transfer, &piece, &has_waited);
        pthread_mutex_lock(&io->lock);
        if (status != KINTSU_OK && transfer->status == KINTSU_OK) {
            transfer->status = status;
            (void)snprintf(transfer->why, sizeof transfer->why, "%s", kintsu_compute_last_error());
            leave_queue(io, transfer);
        }
        if (!--transfer->in_progress) pthread_cond_signal(&io->has_finished);
    }
    pthread_mutex_unlock(&io->lock);
    store_reader_close(&reader);
    return NULL;
}

kintsu_status io_threads_start(struct io_threads *io, const struct device *device, uint32_t size) {
    io->device = device;
    pthread_mutex_init(&io->lock, NULL);
    pthread_cond_init(&io->has_work, NULL);
    pthread_cond_init(&io->has_finished, NULL);
    void *staging;
    CHECK(ON(device, make_staging, PIECE_BYTES * BUFFERS_PER_THREAD * size, &staging));
    io->staging = memset(staging, 0, PIECE_BYTES * BUFFERS_PER_THREAD * size);
    /* The program's signals are for its own threads. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    for (; io->size < size; io->size++) {
        struct io_thread *own = &io->threads[io->size];
        *own = (struct io_thread){.io = io, .index = io->size};
        if (pthread_create(&own->thread, NULL, work, own) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return io->size ? KINTSU_OK : FAIL(KINTSU_ERR_HOST_MEMORY, "cannot start a thread");
}

void io_threads_stop(struct io_threads *io) {
    if (!io->device) return;
    pthread_mutex_lock(&io->lock);
    io->is_ending = true;
    pthread_cond_broadcast(&io->has_work);
    pthread_mutex_unlock(&io->lock);
    for (uint32_t i = 0; i < io->size; i++)
        pthread_join(io->threads[i].thread, NULL);
    pthread_cond_destroy(&io->has_finished);
    pthread_cond_destroy(&io->has_work);
    pthread_mutex_destroy(&io->lock);
}

void io_threads_submit(struct io_threads *io, struct transfer *transfer) {
    transfer->handed_out = transfer->in_progress = 0;
    transfer->status = KINTSU_OK;
    if (!transfer->count) return;
    pthread_mutex_lock(&io->lock);
    struct transfer **link = &io->queue;
    while (*link && transfer->to_device)
        link = &(*link)->next;
    transfer->next = *link;
    *link = transfer;
    pthread_cond_signal(&io->has_work);
    pthread_mutex_unlock(&io->lock);
}

static void await(struct io_threads *io, struct transfer *transfer, bool cancels) {
    pthread_mutex_lock(&io->lock);
    if (cancels) leave_queue(io, transfer);
    while (transfer->handed_out < transfer->count || transfer->in_progress)
        pthread_cond_wait(&io->has_finished, &io->lock);
    pthread_mutex_unlock(&io->lock);
}

kintsu_status io_threads_wait(struct io_threads *io, struct transfer *transfer) {
    await(io, transfer, false);
    if (transfer->status != KINTSU_OK) return FAIL(transfer->status, "%s", transfer->why);
    return transfer->to_device ? device_failure(io->device->backend->join_uploads(io->device->own))
                               : KINTSU_OK;
}

void io_threads_cancel(struct io_threads *io, struct transfer *transfer) {
    await(io, transfer, true);
}
