/* How one process gets the pages of another's block.
 *
 * A page travels as a file descriptor. Exporting them all when the ticket is written would use up
 * the sender's descriptors, and taking them with pidfd_getfd needs the right to trace the sender,
 * which containers withhold. So the sender has a thread behind an abstract Unix socket. A receiver
 * connects and sends the ticket, and gets one reply for each page or one that says what failed. */
#ifndef KINTSU_FRAMEWORK_TICKET_H
#define KINTSU_FRAMEWORK_TICKET_H

#include "framework.h"

#include <sys/socket.h>
#include <sys/un.h>

#define TICKET_VERSION 1

struct ticket {
    char prefix[sizeof KINTSU_TICKET_PREFIX];
    uint8_t version;
    uint64_t server; /* Names the socket, and so is public. */
    uint64_t secret[2];
    uint64_t address, serial; /* Of the block. */
    uint64_t bytes;           /* Of its pages. */
    uint64_t device;
};

_Static_assert(sizeof(struct ticket) == KINTSU_TICKET_BYTES, "a ticket has no padding");

struct ticket_reply {
    uint64_t page_bytes;        /* Zero for a failure. */
    uint64_t lead, block_bytes; /* Where the block is in all the pages. */
    char problem[248];
};

/* As kintsu_framework_share, or with `any_block` for one that is no framework's too. */
kintsu_status ticket_write(const void *ptr, bool any_block, struct ticket *ticket, size_t *offset);

struct shared_pages {
    void *base;
    uint64_t lead, block_bytes;
};

/* As kintsu_framework_open_shared. */
kintsu_status ticket_redeem(int device, const char *text, size_t length,
                            struct shared_pages *shared);

/* Whether this process wrote it, and how many times this process's tickets have been redeemed. */
bool ticket_is_own(const struct ticket *ticket);
uint64_t tickets_redeemed(void);

socklen_t ticket_socket_address(const struct ticket *ticket, struct sockaddr_un *address);

/* Whether the other end runs as this user. If so, makes the socket's calls time out. */
bool ticket_trust_peer(int connection, int timeout_seconds);

/* `fd` is -1 if there is none. Both give false and set errno on failure. */
bool ticket_send_reply(int connection, const struct ticket_reply *reply, int fd);
bool ticket_receive_reply(int connection, struct ticket_reply *reply, int *fd);

/* Sets the error message to `what`, and errno's reason. */
kintsu_status ticket_system_error(const char *what);

#endif
