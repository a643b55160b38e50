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
    uint64_t server[2]; /* Names the socket, and so is public. */
    uint64_t secret[2];
    uint64_t address, serial; /* Of the block. */
    uint64_t bytes;           /* Of its pages. */
    uint64_t device;
};

_Static_assert(sizeof(struct ticket) == KINTSU_TICKET_BYTES, "a ticket has no padding");

struct ticket_reply {
    uint64_t page_bytes; /* Zero for a failure. */
    char problem[248];
};

socklen_t ticket_socket_address(const struct ticket *ticket, struct sockaddr_un *address);

/* Whether the other end runs as this user. If so, makes the socket's calls time out. */
bool ticket_trust_peer(int connection, int timeout_seconds);

/* `fd` is -1 if there is none. Both give false and set errno on failure. */
bool ticket_send_reply(int connection, const struct ticket_reply *reply, int fd);
bool ticket_receive_reply(int connection, struct ticket_reply *reply, int *fd);

/* Sets the error message to `what`, and errno's reason. */
kintsu_status ticket_system_error(const char *what);

#endif
