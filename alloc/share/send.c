#include "send.h"

#include "api/devices.h"
#include "base/host.h"
#include "base/thread.h"
#include "exports.h"
#include "leases.h"
#include "process/core.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/* Receivers are served in turn, so this is how long a stopped one can delay the others. */
#define RECEIVER_TIMEOUT_SECONDS 20
#define SHORTAGE_PAUSE_US 10000 /* When short of descriptors or memory. */

/* Guards `blank`, and changes to `sockets`. Once the thread runs, only it makes any. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct ipc_handle blank;
static ARRAY(struct pollfd) sockets; /* The listener, and then the receivers' connections. */
static pthread_t thread;
static _Atomic uint64_t redeemed;

static void lock_server(void) {
    (void)pthread_mutex_lock(&mutex);
}

static void unlock_server(void) {
    (void)pthread_mutex_unlock(&mutex);
}

/* ---- Answering. Each gives false if the connection is to be closed. ---- */

static bool answer(int connection, kintsu_status status, struct ipc_reply *reply, int fd) {
    if (status != KINTSU_OK)
        (void)snprintf(reply->problem, sizeof reply->problem, "%.240s", kintsu_last_error());
    return ipc_send_reply(connection, reply, fd);
}

static bool send_pages(int connection, struct device *dev, const struct ipc_handle *ipc_handle) {
    redeemed++;
    for (uint64_t position = 0; position < ipc_handle->bytes;) {
        struct ipc_reply reply = {0};
        int fd = -1;
        device_lock(dev);
        kintsu_status status = share_export(dev, ipc_handle, position, &reply, &fd);
        device_unlock(dev);
        if (status != KINTSU_OK) fd = -1;
        bool sent = answer(connection, status, &reply, fd);
        if (fd >= 0) (void)close(fd);
        if (!sent || status != KINTSU_OK) return false;
        position += reply.page_bytes;
    }
    return true;
}

static bool serve(int connection) {
    struct ipc_request request;
    const struct ipc_handle *ipc_handle = &request.ipc_handle;
    if (recv(connection, &request, sizeof request, 0) != sizeof request ||
        ((ipc_handle->secret[0] ^ blank.secret[0]) | (ipc_handle->secret[1] ^ blank.secret[1])))
        return false;
    struct device *dev = ipc_handle->device < MAX_DEVICES ? core_device(ipc_handle->device) : NULL;
    if (!dev) return false;
    if (request.verb == IPC_SEND_PAGES) return send_pages(connection, dev, ipc_handle);
    if (request.verb == IPC_BEGIN_LEASE)
        return answer(connection, lease_begin(connection, dev, ipc_handle), &(struct ipc_reply){0},
                      -1);
    leases_end(connection, ipc_handle);
    return true;
}

/* ---- The thread ---- */

/* Takes the lock to add the connection, so that a child that is forked meanwhile closes it. */
static bool admit(void) {
    MUTEX_LOCKED(&mutex);
    int connection = ARRAY_RESERVE(sockets, sockets.count + 1) == KINTSU_OK
                         ? accept4(sockets.items[0].fd, NULL, NULL, SOCK_CLOEXEC)
                         : -1;
    if (connection >= 0 && ipc_trust_peer(connection, RECEIVER_TIMEOUT_SECONDS))
        sockets.items[sockets.count++] = (struct pollfd){.fd = connection, .events = POLLIN};
    else if (connection >= 0)
        (void)close(connection);
    return connection >= 0;
}

static void dismiss(size_t index) {
    leases_end(sockets.items[index].fd, NULL);
    MUTEX_LOCKED(&mutex);
    (void)close(sockets.items[index].fd);
    sockets.items[index] = sockets.items[--sockets.count];
}

/* A program that closes descriptors it does not own ends the thread. */
static void *listen_for_receivers(void *unused) {
    for (;;) {
        bool moved = poll(sockets.items, sockets.count, -1) > 0;
        if (moved && sockets.items[0].revents & ~POLLIN) return unused;
        for (size_t i = sockets.count; moved && --i;)
            if (sockets.items[i].revents && !serve(sockets.items[i].fd)) dismiss(i);
        if (moved && sockets.items[0].revents) moved = admit();
        if (!moved) (void)usleep(SHORTAGE_PAUSE_US);
    }
}

static void close_all(void) {
    while (sockets.count)
        (void)close(sockets.items[--sockets.count].fd);
}

/* A child that outlived this process would keep receivers waiting for an answer. */
static void close_in_child(void) {
    close_all();
    unlock_server();
}

static void watch_for_forks(void) {
    (void)pthread_atfork(lock_server, unlock_server, close_in_child);
}

static bool start_thread(void) {
    errno = thread_start_masked(&thread, listen_for_receivers, NULL);
    return !errno;
}

static kintsu_status start_listening(void) {
    if (sockets.count) return KINTSU_OK;
    blank = (struct ipc_handle){.prefix = KINTSU_IPC_HANDLE_PREFIX, .version = IPC_VERSION};
    if (getentropy(&blank.server, sizeof blank.server) ||
        getentropy(blank.secret, sizeof blank.secret))
        return ipc_system_error("cannot get random bytes for sharing memory");
    TRY(ARRAY_RESERVE(sockets, 1));
    struct sockaddr_un address;
    socklen_t length = ipc_socket_address(&blank, &address);
    int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener >= 0)
        sockets.items[sockets.count++] = (struct pollfd){.fd = listener, .events = POLLIN};
    if (listener >= 0 && bind(listener, (struct sockaddr *)&address, length) == 0 &&
        listen(listener, SOMAXCONN) == 0 && start_thread())
        return KINTSU_OK;
    kintsu_status status = ipc_system_error("cannot listen on a socket for sharing memory");
    close_all();
    return status;
}

void ipc_handles_reset(void) {
    lock_server();
    bool is_ending = sockets.count && shutdown(sockets.items[0].fd, SHUT_RDWR) == 0;
    unlock_server();
    if (is_ending) (void)pthread_join(thread, NULL);
    close_all();
    host_free(sockets.items);
    memset(&sockets, 0, sizeof sockets);
    leases_reset();
}

/* ---- Handles ---- */

/* Fills in the fields that name this process. */
static kintsu_status sign(struct ipc_handle *ipc_handle) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, watch_for_forks);
    MUTEX_LOCKED(&mutex);
    kintsu_status status = start_listening();
    if (status == KINTSU_OK) memcpy(ipc_handle, &blank, offsetof(struct ipc_handle, address));
    return status;
}

static kintsu_status describe(struct device *dev, const struct segment *segment,
                              struct ipc_handle *ipc_handle) {
    if (segment->kind == SEGMENT_PAGES) return share_describe_pages(dev, segment, ipc_handle);
    struct span *block = table_get(&dev->blocks.table, segment->addr);
    ipc_handle->outlives_block = block && block_origin(block);
    if (segment->kind == SEGMENT_BLOCK && block)
        return share_describe_block(dev, block, ipc_handle);
    return fail(KINTSU_ERR_POINTER, "%p has been freed, or is another process's memory",
                as_pointer(segment->addr));
}

kintsu_status ipc_write(const struct segment *segment, struct ipc_handle *ipc_handle) {
    struct device *dev;
    TRY(devices_lock(segment->device, &dev));
    kintsu_status status = describe(dev, segment, ipc_handle);
    device_unlock(dev);
    return status == KINTSU_OK ? sign(ipc_handle) : status;
}

static kintsu_status describe_frameworks_block(const void *ptr, struct ipc_handle *ipc_handle) {
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        struct span *block = block_containing(&dev->blocks, (uintptr_t)ptr);
        if (block && block_origin(block)) return share_describe_block(dev, block, ipc_handle);
    }
    return fail(KINTSU_ERR_POINTER, "%p is not in a live block of a framework", ptr);
}

kintsu_status kintsu_framework_share(const void *ptr, char text[KINTSU_IPC_HANDLE_BYTES],
                                     size_t *offset) {
    struct ipc_handle ipc_handle = {0};
    TRY(core_usable());
    TRY(describe_frameworks_block(ptr, &ipc_handle));
    TRY(sign(&ipc_handle));
    *offset = (uintptr_t)ptr - ipc_handle.address;
    memcpy(text, &ipc_handle, sizeof ipc_handle);
    return KINTSU_OK;
}

bool ipc_is_own(const struct ipc_handle *ipc_handle) {
    MUTEX_LOCKED(&mutex);
    return sockets.count && ipc_handle->server == blank.server;
}

uint64_t ipc_handles_redeemed(void) {
    return redeemed;
}
