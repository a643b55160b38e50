/* Redeeming a ticket. */
#include "../core.h"
#include "../imports.h"
#include "ticket.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

/* The sender may be serving others first. */
#define SENDER_TIMEOUT_SECONDS 300

static kintsu_status read_ticket(const char *text, size_t length, struct ticket *ticket) {
    if (length <= sizeof ticket->prefix ||
        memcmp(text, KINTSU_TICKET_PREFIX, sizeof ticket->prefix) != 0)
        return fail(KINTSU_ERR_ARGUMENT, "this is not a ticket for kintsu's memory");
    if (text[offsetof(struct ticket, version)] != TICKET_VERSION)
        return fail(KINTSU_ERR_UNSUPPORTED, "the memory was shared by another release of kintsu");
    if (length == sizeof *ticket) memcpy(ticket, text, length);
    if (length != sizeof *ticket || ticket->bytes - 1 >= MAX_BLOCK_BYTES)
        return fail(KINTSU_ERR_ARGUMENT, "the ticket for the shared memory is damaged");
    return KINTSU_OK;
}

static kintsu_status ask_sender(int connection, const struct ticket *ticket) {
    struct sockaddr_un address;
    socklen_t length = ticket_socket_address(ticket, &address);
    if (TEMP_FAILURE_RETRY(connect(connection, (struct sockaddr *)&address, length)) != 0)
        return ticket_system_error("the process that shared this memory has ended, or is on "
                                   "another host or in another network namespace");
    if (!ticket_trust_peer(connection, SENDER_TIMEOUT_SECONDS))
        return fail(KINTSU_ERR_UNSUPPORTED, "the memory was shared by another user");
    if (TEMP_FAILURE_RETRY(send(connection, ticket, sizeof *ticket, MSG_NOSIGNAL)) < 0)
        return ticket_system_error("cannot ask for the shared memory");
    return KINTSU_OK;
}

/* The lock is dropped while waiting for the sender, which may be this process. */
static kintsu_status receive_pages(struct device *dev, int connection, struct import *import,
                                   struct shared_pages *shared) {
    while (import->mapped_bytes < import->reserved_bytes) {
        struct ticket_reply reply;
        int fd;
        device_unlock(dev);
        kintsu_status status = ticket_receive_reply(connection, &reply, &fd)
                                   ? KINTSU_OK
                                   : ticket_system_error("the shared memory did not arrive");
        device_lock(dev);
        TRY(status);
        if (!reply.page_bytes)
            return fail(KINTSU_ERR_POINTER, "the sender cannot share the memory: %s",
                        reply.problem);
        shared->lead = reply.lead;
        shared->block_bytes = reply.block_bytes;
        status = import_add_page(dev, import, fd, reply.page_bytes);
        (void)close(fd);
        TRY(status);
    }
    return KINTSU_OK;
}

static kintsu_status map_from(int connection, int device, const struct ticket *ticket,
                              struct shared_pages *shared) {
    TRY(ask_sender(connection, ticket));
    struct device *dev;
    struct import *import = NULL;
    TRY(core_lock_device(device, &dev));
    kintsu_status status = import_create(dev, ticket->bytes, &import);
    if (status == KINTSU_OK) status = receive_pages(dev, connection, import, shared);
    if (status == KINTSU_OK)
        shared->base = as_pointer(import->addr);
    else if (import)
        import_destroy(dev, import);
    ledger_flush_quietly(&dev->ledger);
    device_unlock(dev);
    return status;
}

kintsu_status ticket_redeem(int device, const char *text, size_t length,
                            struct shared_pages *shared) {
    *shared = (struct shared_pages){0};
    TRY(core_usable());
    struct ticket ticket;
    TRY(read_ticket(text, length, &ticket));
    int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connection < 0) return ticket_system_error("cannot make a socket to get shared memory");
    kintsu_status status = map_from(connection, device, &ticket, shared);
    (void)close(connection);
    return status;
}

kintsu_status kintsu_framework_open_shared(int device, const char *text, size_t length,
                                           void **base) {
    struct shared_pages shared;
    kintsu_status status = ticket_redeem(device, text, length, &shared);
    *base = shared.base;
    return status;
}

kintsu_status kintsu_framework_close_shared(int device, void *base) {
    struct device *dev;
    TRY(core_lock_device(device, &dev));
    kintsu_status status = import_close(dev, (uintptr_t)base);
    device_unlock(dev);
    return status;
}
