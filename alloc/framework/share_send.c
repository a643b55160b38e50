/* Writing tickets, and handing out their pages. */
#include "../block.h"
#include "../core.h"
#include "../pages.h"
#include "../thread.h"
#include "ticket.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/* Receivers are served in turn, so this is how long a stopped one can delay the others. */
#define RECEIVER_TIMEOUT_SECONDS 20

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct ticket blank; /* Constant once there is a listener. */
static int listener = -1;
static _Atomic uint64_t redeemed;

/* The page that holds the block's byte at `addr`, and where in the page that is. */
static const struct page *page_at(const struct device *dev, const struct span *block, uint64_t addr,
                                  uint64_t *offset) {
    const struct heap *heap = block_heap(dev, block);
    const struct view *view = block_view(block);
    if (view) {
        const struct view_range *range = view->ranges;
        for (addr -= view->addr; addr >= range->bytes; range++)
            addr -= range->bytes;
        heap = range->heap;
        addr += range->home;
    }
    const struct page *page = pages_find(heap, addr);
    *offset = addr - page->addr;
    return page;
}

/* Exports the page that starts `position` bytes into the ticket's pages. */
static kintsu_status export_at(struct device *dev, const struct ticket *ticket, uint64_t position,
                               struct ticket_reply *reply, int *fd) {
    const struct span *block = table_get(&dev->blocks, ticket->address);
    const struct notes *notes = block ? block->block.notes : NULL;
    if (!notes || !notes->share_serial || notes->share_serial != ticket->serial)
        return fail(KINTSU_ERR_POINTER, "the block has been freed");
    uint64_t offset;
    (void)page_at(dev, block, block->addr, &offset);
    reply->lead = offset;
    reply->block_bytes = block_requested(block);
    if (position >= offset + block->size)
        return fail(KINTSU_ERR_ARGUMENT, "the ticket asks for more than its block");
    const struct page *page = page_at(dev, block, block->addr - offset + position, &offset);
    TRY(dev->driver->export_page(dev->driver->ctx, dev->index, page->handle, fd));
    reply->page_bytes = page->size;
    return KINTSU_OK;
}

static void serve(int connection) {
    struct ticket ticket;
    if (!ticket_trust_peer(connection, RECEIVER_TIMEOUT_SECONDS) ||
        recv(connection, &ticket, sizeof ticket, 0) != sizeof ticket ||
        ((ticket.secret[0] ^ blank.secret[0]) | (ticket.secret[1] ^ blank.secret[1])))
        return;
    redeemed++;
    struct device *dev = ticket.device < MAX_DEVICES ? core_device((int)ticket.device) : NULL;
    for (uint64_t position = 0; dev && position < ticket.bytes;) {
        struct ticket_reply reply = {0};
        int fd = -1;
        device_lock(dev);
        kintsu_status status = export_at(dev, &ticket, position, &reply, &fd);
        device_unlock(dev);
        if (status != KINTSU_OK)
            (void)snprintf(reply.problem, sizeof reply.problem, "%.240s", kintsu_last_error());
        bool sent = ticket_send_reply(connection, &reply, status == KINTSU_OK ? fd : -1);
        if (status != KINTSU_OK) return;
        (void)close(fd);
        if (!sent) return;
        position += reply.page_bytes;
    }
}

static void *listen_for_receivers(void *unused) {
    for (;;) {
        int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (connection >= 0) {
            serve(connection);
            (void)close(connection);
        } else if (errno == EBADF || errno == ENOTSOCK || errno == EINVAL) {
            return unused;
        } else {
            (void)usleep(10000); /* Short of descriptors or memory. */
        }
    }
}

/* A child that outlived this process would keep receivers waiting for an answer. */
static void close_in_child(void) {
    if (listener >= 0) (void)close(listener);
    listener = -1;
}

static bool start_thread(void) {
    pthread_t thread;
    int error = thread_start_masked(&thread, listen_for_receivers);
    if (!error) (void)pthread_detach(thread);
    errno = error;
    return !error;
}

static kintsu_status start_listening(void) {
    if (listener >= 0) return KINTSU_OK;
    blank = (struct ticket){.prefix = KINTSU_TICKET_PREFIX, .version = TICKET_VERSION};
    if (getentropy(&blank.server, sizeof blank.server) ||
        getentropy(blank.secret, sizeof blank.secret))
        return ticket_system_error("cannot get random bytes for sharing memory");
    struct sockaddr_un address;
    socklen_t length = ticket_socket_address(&blank, &address);
    listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (listener >= 0 && bind(listener, (struct sockaddr *)&address, length) == 0 &&
        listen(listener, SOMAXCONN) == 0 && start_thread()) {
        (void)pthread_atfork(NULL, NULL, close_in_child);
        return KINTSU_OK;
    }
    kintsu_status status = ticket_system_error("cannot listen on a socket for sharing memory");
    close_in_child();
    return status;
}

/* Fills in the block's part of the ticket. */
static kintsu_status describe(struct device *dev, struct span *block, struct ticket *ticket,
                              uint64_t *lead) {
    if (sanitize_is_on(dev))
        return fail(KINTSU_ERR_UNSUPPORTED,
                    "the option 'sanitize' rules out sharing with another process");
    TRY(slab_reserve(&dev->notes, 1));
    struct notes *notes = block_notes(dev, block);
    if (!notes->share_serial) notes->share_serial = ++dev->ticks;
    uint64_t into_last;
    (void)page_at(dev, block, block->addr, lead);
    const struct page *last = page_at(dev, block, span_end(block) - 1, &into_last);
    ticket->address = block->addr;
    ticket->serial = notes->share_serial;
    ticket->bytes = *lead + block->size - 1 - into_last + last->size;
    ticket->device = (uint64_t)dev->index;
    return KINTSU_OK;
}

static kintsu_status find_and_describe(const void *ptr, bool any_block, struct ticket *ticket,
                                       uint64_t *lead) {
    for (uint64_t mask = core_open_mask(); mask; mask &= mask - 1) {
        struct device *dev = core_device(lowest_bit(mask));
        device_lock(dev);
        struct span *block = block_containing(dev, (uintptr_t)ptr);
        bool found = block && (any_block || block_origin(block));
        kintsu_status status = found ? describe(dev, block, ticket, lead) : KINTSU_OK;
        device_unlock(dev);
        if (found) return status;
    }
    return fail(KINTSU_ERR_POINTER, "%p is not in a live block%s", ptr,
                any_block ? "" : " of a framework");
}

kintsu_status ticket_write(const void *ptr, bool any_block, struct ticket *ticket, size_t *offset) {
    TRY(core_usable());
    uint64_t lead = 0;
    *ticket = (struct ticket){0};
    TRY(find_and_describe(ptr, any_block, ticket, &lead));
    *offset = lead + ((uintptr_t)ptr - ticket->address);
    (void)pthread_mutex_lock(&mutex);
    kintsu_status status = start_listening();
    if (status == KINTSU_OK) memcpy(ticket, &blank, offsetof(struct ticket, address));
    (void)pthread_mutex_unlock(&mutex);
    return status;
}

kintsu_status kintsu_framework_share(const void *ptr, char text[KINTSU_TICKET_BYTES],
                                     size_t *offset) {
    struct ticket ticket;
    TRY(ticket_write(ptr, false, &ticket, offset));
    memcpy(text, &ticket, sizeof ticket);
    return KINTSU_OK;
}

bool ticket_is_own(const struct ticket *ticket) {
    (void)pthread_mutex_lock(&mutex);
    bool own = listener >= 0 && ticket->server == blank.server;
    (void)pthread_mutex_unlock(&mutex);
    return own;
}

uint64_t tickets_redeemed(void) {
    return redeemed;
}
