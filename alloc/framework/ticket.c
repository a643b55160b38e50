#include "ticket.h"

#include "../error.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

union one_descriptor {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
};

socklen_t ticket_socket_address(const struct ticket *ticket, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "kintsu-%016" PRIx64,
                          ticket->server);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

bool ticket_trust_peer(int connection, int timeout_seconds) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    struct timeval timeout = {.tv_sec = timeout_seconds};
    return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           peer.uid == geteuid() &&
           setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0 &&
           setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0;
}

bool ticket_send_reply(int connection, const struct ticket_reply *reply, int fd) {
    struct iovec data = {(void *)reply, sizeof *reply};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    union one_descriptor control;
    if (fd >= 0) {
        memset(&control, 0, sizeof control);
        control.header.cmsg_len = CMSG_LEN(sizeof fd);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    return TEMP_FAILURE_RETRY(sendmsg(connection, &message, MSG_NOSIGNAL)) >= 0;
}

bool ticket_receive_reply(int connection, struct ticket_reply *reply, int *fd) {
    struct iovec data = {reply, sizeof *reply};
    union one_descriptor control;
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    *fd = -1;
    ssize_t length = TEMP_FAILURE_RETRY(recvmsg(connection, &message, MSG_CMSG_CLOEXEC));
    if (length < 0) return false;
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS) memcpy(fd, CMSG_DATA(header), sizeof *fd);
    reply->problem[sizeof reply->problem - 1] = '\0';
    if (length == sizeof *reply && (*fd >= 0) == (reply->page_bytes != 0)) return true;
    if (*fd >= 0) (void)close(*fd);
    /* The kernel drops a descriptor that this process has no room for. */
    errno = message.msg_flags & MSG_CTRUNC ? EMFILE : ECONNRESET;
    return false;
}

kintsu_status ticket_system_error(const char *what) {
    return fail(KINTSU_ERR_UNSUPPORTED, "%s: %m", what);
}
