#include "leases.h"

#include "base/host.h"
#include "device/block.h"
#include "process/core.h"

#include <string.h>
#include <unistd.h>

/* ---- The receiver's side ---- */

struct sender {
    uint64_t server, leases;
    int connection;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static ARRAY(struct sender) senders;

static void lock_senders(void) {
    (void)pthread_mutex_lock(&mutex);
}

static void unlock_senders(void) {
    (void)pthread_mutex_unlock(&mutex);
}

static void hang_up(void) {
    while (senders.count)
        (void)close(senders.items[--senders.count].connection);
}

/* A forked child cannot use the memory, and must not keep the leases alive. */
static void hang_up_in_child(void) {
    hang_up();
    unlock_senders();
}

static void watch_for_forks(void) {
    (void)pthread_atfork(lock_senders, unlock_senders, hang_up_in_child);
}

static struct sender *sender_of(const struct ipc_handle *ipc_handle) {
    for (size_t i = 0; i < senders.count; i++)
        if (senders.items[i].server == ipc_handle->server) return &senders.items[i];
    return NULL;
}

static void count_out(struct sender *sender) {
    if (--sender->leases) return;
    (void)close(sender->connection);
    *sender = senders.items[--senders.count];
}

kintsu_status lease_take(const struct ipc_handle *ipc_handle) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!ipc_handle->is_for_block) return KINTSU_OK;
    (void)pthread_once(&once, watch_for_forks);
    MUTEX_LOCKED(&mutex);
    struct sender *sender = sender_of(ipc_handle);
    if (!sender) {
        int connection;
        TRY(ARRAY_RESERVE(senders, senders.count + 1));
        TRY(ipc_connect(ipc_handle, &connection));
        sender = &senders.items[senders.count++];
        *sender = (struct sender){.server = ipc_handle->server, .connection = connection};
    }
    sender->leases++;
    struct ipc_reply reply;
    kintsu_status status = ipc_ask(sender->connection, ipc_handle, IPC_BEGIN_LEASE);
    if (status == KINTSU_OK) status = ipc_await_reply(sender->connection, &reply, &(int){0});
    if (status != KINTSU_OK) count_out(sender);
    return status;
}

/* A sender that cannot be told has ended. */
void lease_give_back(const struct ipc_handle *ipc_handle) {
    MUTEX_LOCKED(&mutex);
    struct sender *sender = ipc_handle->is_for_block ? sender_of(ipc_handle) : NULL;
    if (sender) {
        error_mute();
        (void)ipc_ask(sender->connection, ipc_handle, IPC_END_LEASE);
        error_unmute();
        count_out(sender);
    }
}

/* ---- The sender's side ---- */

struct lease {
    int connection, device;
    uint64_t address, serial;
};

static ARRAY(struct lease) leases;

kintsu_status lease_begin(int connection, struct device *dev, const struct ipc_handle *ipc_handle) {
    TRY(ARRAY_RESERVE(leases, leases.count + 1));
    device_lock(dev);
    struct block_extra *extra = blocks_find_shared(dev, ipc_handle->address, ipc_handle->serial);
    bool is_asleep = extra && block_is_asleep(&dev->heaps, extra->block);
    if (extra && !is_asleep) extra->leases++;
    device_unlock(dev);
    if (is_asleep) return fail(KINTSU_ERR_BUSY, "the memory is asleep");
    if (!extra && ipc_handle->outlives_block) return KINTSU_OK;
    if (!extra) return fail(KINTSU_ERR_POINTER, "the block has been freed");
    leases.items[leases.count++] =
        (struct lease){connection, dev->index, ipc_handle->address, ipc_handle->serial};
    return KINTSU_OK;
}

/* The lease may have been revoked. */
static void end(const struct lease *lease) {
    struct device *dev = core_device(lease->device);
    if (!dev) return;
    DEVICE_LOCKED(dev);
    struct block_extra *extra = blocks_find_shared(dev, lease->address, lease->serial);
    if (extra && extra->leases && !--extra->leases) blocks_end_holds(dev);
}

void leases_end(int connection, const struct ipc_handle *ipc_handle) {
    for (size_t i = leases.count; i--;) {
        struct lease *lease = &leases.items[i];
        if (lease->connection != connection ||
            (ipc_handle &&
             (lease->device != ipc_handle->device || lease->serial != ipc_handle->serial)))
            continue;
        end(lease);
        *lease = leases.items[--leases.count];
        if (ipc_handle) return;
    }
}

void leases_reset(void) {
    hang_up();
    host_free(senders.items);
    host_free(leases.items);
    memset(&senders, 0, sizeof senders);
    memset(&leases, 0, sizeof leases);
}
