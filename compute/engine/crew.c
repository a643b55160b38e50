#include "crew.h"

#include "numbers.h"

#include <signal.h>
#include <stdio.h>

/* The starting thread has lane zero, and no buffer. */
#define OWN_LANE 0

static kintsu_status move_piece(const struct crew *crew, uint32_t lane,
                                const struct transfer *transfer, struct piece *piece) {
    const struct device *device = crew->device;
    char *place = (char *)transfer->array + piece->first * transfer->element_bytes;
    size_t bytes = piece->count * transfer->element_bytes;
    piece->data = crew->staging + (lane - 1) * PIECE_BYTES;
    CHECK(ON(device, await_upload, lane));
    if (transfer->to_device) {
        CHECK(transfer->handle(transfer, piece));
        return ON(device, upload, lane, place, piece->data, bytes);
    }
    CHECK(ON(device, copy, lane, piece->data, place, bytes, false));
    return transfer->handle(transfer, piece);
}

/* No more of its pieces are handed out. */
static void leave_queue(struct crew *crew, struct transfer *transfer) {
    transfer->handed_out = transfer->count;
    for (struct transfer **link = &crew->queue; *link; link = &(*link)->next) {
        if (*link != transfer) continue;
        *link = transfer->next;
        return;
    }
}

static void *work(void *user) {
    const struct hand *hand = user;
    struct crew *crew = hand->crew;
    struct store_reader reader = {0};
    struct piece piece = {.reader = &reader};
    uint32_t turn = 0;
    pthread_mutex_lock(&crew->lock);
    while (!crew->is_ending) {
        struct transfer *transfer = crew->queue;
        if (!transfer) {
            pthread_cond_wait(&crew->has_work, &crew->lock);
            continue;
        }
        piece.first = transfer->handed_out;
        piece.count = least(transfer->count - piece.first, PIECE_BYTES / transfer->element_bytes);
        transfer->handed_out += piece.count;
        transfer->in_hand++;
        if (transfer->handed_out == transfer->count) leave_queue(crew, transfer);
        if (crew->queue) pthread_cond_signal(&crew->has_work);
        pthread_mutex_unlock(&crew->lock);
        kintsu_status status =
            move_piece(crew, 1 + hand->index * HAND_LANES + turn++ % HAND_LANES, transfer, &piece);
        pthread_mutex_lock(&crew->lock);
        if (status != KINTSU_OK && transfer->status == KINTSU_OK) {
            transfer->status = status;
            (void)snprintf(transfer->why, sizeof transfer->why, "%s", kintsu_compute_last_error());
            leave_queue(crew, transfer);
        }
        if (!--transfer->in_hand) pthread_cond_signal(&crew->has_finished);
    }
    pthread_mutex_unlock(&crew->lock);
    store_reader_close(&reader);
    return NULL;
}

kintsu_status crew_start(struct crew *crew, const struct device *device, uint32_t size) {
    crew->device = device;
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->has_work, NULL);
    pthread_cond_init(&crew->has_finished, NULL);
    void *staging;
    CHECK(ON(device, make_staging, PIECE_BYTES * HAND_LANES * size, &staging));
    crew->staging = memset(staging, 0, PIECE_BYTES * HAND_LANES * size);
    /* The program's signals are for its own threads. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    for (; crew->size < size; crew->size++) {
        struct hand *hand = &crew->hands[crew->size];
        *hand = (struct hand){.crew = crew, .index = crew->size};
        if (pthread_create(&hand->thread, NULL, work, hand) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return crew->size ? KINTSU_OK : FAIL(KINTSU_ERR_HOST_MEMORY, "cannot start a thread");
}

void crew_stop(struct crew *crew) {
    if (!crew->device) return;
    pthread_mutex_lock(&crew->lock);
    crew->is_ending = true;
    pthread_cond_broadcast(&crew->has_work);
    pthread_mutex_unlock(&crew->lock);
    for (uint32_t i = 0; i < crew->size; i++)
        pthread_join(crew->hands[i].thread, NULL);
    pthread_cond_destroy(&crew->has_finished);
    pthread_cond_destroy(&crew->has_work);
    pthread_mutex_destroy(&crew->lock);
}

void crew_submit(struct crew *crew, struct transfer *transfer) {
    transfer->handed_out = transfer->in_hand = 0;
    transfer->status = KINTSU_OK;
    if (!transfer->count) return;
    pthread_mutex_lock(&crew->lock);
    struct transfer **link = &crew->queue;
    while (*link && transfer->to_device)
        link = &(*link)->next;
    transfer->next = *link;
    *link = transfer;
    pthread_cond_signal(&crew->has_work);
    pthread_mutex_unlock(&crew->lock);
}

static void await(struct crew *crew, struct transfer *transfer, bool cancels) {
    pthread_mutex_lock(&crew->lock);
    if (cancels) leave_queue(crew, transfer);
    while (transfer->handed_out < transfer->count || transfer->in_hand)
        pthread_cond_wait(&crew->has_finished, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
}

kintsu_status crew_wait(struct crew *crew, struct transfer *transfer) {
    await(crew, transfer, false);
    if (transfer->status != KINTSU_OK) return FAIL(transfer->status, "%s", transfer->why);
    return transfer->to_device
               ? device_failure(crew->device->backend->join_uploads(crew->device->own))
               : KINTSU_OK;
}

void crew_cancel(struct crew *crew, struct transfer *transfer) {
    await(crew, transfer, true);
}

kintsu_status crew_copy(struct crew *crew, void *to, const void *from, size_t bytes,
                        bool to_device) {
    return ON(crew->device, copy, OWN_LANE, to, from, bytes, to_device);
}
