/* The byte stream: SCIF endpoints.
 *
 * The driver runs all of a node's non-blocking connects one after another, and collecting or
 * closing any of them waits for them all, so processes that dial each other would deadlock. Each
 * dial is therefore a blocking connect on a short-lived thread. That thread and the socket's owner
 * share only `dial`, which is atomic: whichever of them finishes last frees the socket. */
#include "scif/scif.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/random.h"
#include "base/thread.h"

#define BACKLOG 1024
/* The driver picks ports upwards from 1088, so a device's own port is taken from the far end. A
 * random one also makes it unlikely that a stale GID reaches a newer process. */
#define FIRST_PRIVATE_PORT 49152U
#define PRIVATE_PORTS 16384U

enum scif_dial { DIAL_OVER, DIAL_RUNNING, DIAL_ABANDONED };

struct scif_socket {
    struct rp__link_socket base;
    struct scif_port_id peer;
    _Atomic enum scif_dial dial;
    int dial_error; /* valid once the dial is over */
};

static struct scif_socket *wrap(int endpoint)
{
    struct scif_socket *socket = calloc(1, sizeof(*socket));
    if (socket == NULL) {
        rp__scif.scif_close(endpoint);
        rp__fail_errno(ENOMEM, "cannot create a SCIF endpoint");
        return NULL;
    }
    socket->base = (struct rp__link_socket){.link = &rp__scif_link, .fd = endpoint};
    rp__parent_only_add(&socket->base.parent_only, &socket->base.fd);
    return socket;
}

static struct scif_socket *open_socket(rp_status *status)
{
    *status = rp__scif_load();
    if (*status != RP_OK)
        return NULL;
    const int endpoint = rp__fd_adopt(rp__scif.scif_open());
    *status = endpoint < 0 ? rp__scif_fail_driver(errno) : RP_ERR_NO_MEMORY;
    return endpoint < 0 ? NULL : wrap(endpoint);
}

static void destroy(struct scif_socket *socket)
{
    rp__parent_only_remove(&socket->base.parent_only);
    rp__scif.scif_close(socket->base.fd);
    free(socket);
}

void rp__scif_close(struct rp__link_socket *base)
{
    struct scif_socket *socket = RP__CONTAINER(base, struct scif_socket, base);
    if (atomic_exchange(&socket->dial, DIAL_ABANDONED) == DIAL_OVER)
        destroy(socket);
}

rp_status rp__scif_fail(const struct rp__link_socket *socket, int error, const char *step)
{
    if (error == ECONNRESET || error == ENOTCONN)
        return rp__fail_static(RP_ERR_DISCONNECTED, "the peer's process closed the device or died");
    if (error == ENODEV)
        return rp_fail(RP_ERR_DISCONNECTED, "SCIF node %u was lost; check it with `micctrl -s`",
                       socket->node);
    if (error == ENXIO || error == EPERM || error == EACCES)
        return rp_fail(
            RP_ERR_PROTOCOL,
            "cannot %s SCIF node %u: the peer has withdrawn that window, or never had it", step,
            socket->node);
    return rp__fail_errno(error, "cannot %s SCIF node %u", step, socket->node);
}

/* Returns the port, or -1 with errno. A port that is taken gives EINVAL. */
static int bind_port(int endpoint, uint64_t port)
{
    if (port != RP__LINK_PRIVATE_PORT)
        return rp__scif.scif_bind(endpoint, (uint16_t)port);
    const uint64_t start = rp__random();
    for (uint32_t i = 0; i < PRIVATE_PORTS; i++) {
        const int bound = rp__scif.scif_bind(
            endpoint, (uint16_t)(FIRST_PRIVATE_PORT + (start + i) % PRIVATE_PORTS));
        if (bound >= 0 || errno != EINVAL)
            return bound;
    }
    errno = ENOSPC;
    return -1;
}

static rp_status start_listening(int endpoint, struct rp__link_address *address)
{
    const int port = bind_port(endpoint, address->port);
    if (port < 0 && errno == EINVAL)
        return rp_fail(RP_ERR_ADDRESS_IN_USE,
                       "cannot listen on SCIF port %" PRIu64
                       ": the port is in use; choose another, "
                       "or 0 to have one picked",
                       address->port);
    if (port < 0 && errno == EACCES)
        return rp_fail(RP_ERR_PERMISSION,
                       "cannot listen on SCIF port %" PRIu64 ": ports below %d need CAP_SYS_ADMIN; "
                       "choose one from 1088 up",
                       address->port, SCIF_ADMIN_PORT_END);
    if (port < 0 || rp__scif.scif_listen(endpoint, BACKLOG) != 0)
        return rp__fail_errno(errno, "cannot listen on a SCIF port");
    address->port = (uint64_t)port;
    return RP_OK;
}

rp_status rp__scif_listen(struct rp__link_address *address, struct rp__link_socket **listener)
{
    if (address->port > UINT16_MAX && address->port != RP__LINK_PRIVATE_PORT)
        return rp_fail(RP_ERR_BAD_ADDRESS,
                       "cannot listen on SCIF port %" PRIu64 ": the last is 65535", address->port);
    rp_status status = RP_OK;
    struct scif_socket *socket = open_socket(&status);
    if (socket == NULL)
        return status;
    status = start_listening(socket->base.fd, address);
    if (status == RP_OK)
        *listener = &socket->base;
    else
        rp__scif_close(&socket->base);
    return status;
}

rp_status rp__scif_accept(struct rp__link_socket *listener, struct rp__link_socket **socket)
{
    struct scif_port_id peer = {0};
    int endpoint = -1;
    if (rp__scif.scif_accept(listener->fd, &peer, &endpoint, 0) != 0) {
        /* ENOENT: the caller gave up during the handshake. */
        const bool passing = errno == EAGAIN || errno == EINTR || errno == ENOENT;
        return passing ? RP_ERR_AGAIN : rp__fail_errno(errno, "cannot accept a SCIF peer");
    }
    fcntl(endpoint, F_SETFD, FD_CLOEXEC); /* unlike scif_open, scif_accept leaves it out */
    endpoint = rp__fd_adopt(endpoint);
    if (endpoint < 0)
        return rp__fail_errno(errno, "cannot accept a SCIF peer");
    struct scif_socket *accepted = wrap(endpoint);
    if (accepted == NULL)
        return RP_ERR_NO_MEMORY;
    accepted->base.node = peer.node;
    *socket = &accepted->base;
    return RP_OK;
}

/* The connect returns when the peer accepts or refuses, or after the driver's 30 seconds. */
static void *run_dial(void *argument)
{
    struct scif_socket *socket = argument;
    socket->dial_error = rp__scif.scif_connect(socket->base.fd, &socket->peer) < 0 ? errno : 0;
    if (atomic_exchange(&socket->dial, DIAL_OVER) == DIAL_ABANDONED)
        destroy(socket);
    return NULL;
}

rp_status rp__scif_dial(const struct rp__link_address *address, struct rp__link_socket **socket)
{
    if (address->node > UINT16_MAX || address->port == 0 || address->port > UINT16_MAX)
        return rp_fail(RP_ERR_UNREACHABLE, "%u:%" PRIu64 " is not the address of a SCIF port",
                       address->node, address->port);
    rp_status status = RP_OK;
    struct scif_socket *dialled = open_socket(&status);
    if (dialled == NULL)
        return status;
    dialled->base.node = address->node;
    dialled->base.dialled = true;
    dialled->peer = (struct scif_port_id){(uint16_t)address->node, (uint16_t)address->port};
    dialled->dial = DIAL_RUNNING;
    pthread_t thread;
    status = rp__thread_start(&thread, "rp-dial", run_dial, dialled);
    if (status != RP_OK) {
        destroy(dialled);
        return status;
    }
    pthread_detach(thread);
    *socket = &dialled->base;
    return RP_OK;
}

rp_status rp__scif_finish_dial(struct rp__link_socket *base)
{
    const struct scif_socket *socket = RP__CONTAINER(base, struct scif_socket, base);
    if (socket->dial == DIAL_RUNNING)
        return RP_ERR_AGAIN;
    switch (socket->dial_error) {
    case 0:
        return RP_OK;
    case ECONNREFUSED:
        return rp_fail(RP_ERR_REFUSED, "nothing listens there");
    case ENODEV:
        return rp_fail(RP_ERR_UNREACHABLE,
                       "SCIF node %u is not online or does not answer; check it with `micctrl -s`",
                       base->node);
    default:
        return rp__fail_errno(socket->dial_error, "cannot reach SCIF node %u", base->node);
    }
}

/* Zero means full or empty, and never the end of the stream. */
static int transfer_result(const struct rp__link_socket *socket, int moved, const char *step)
{
    if (moved > 0)
        return moved;
    return moved == 0 || errno == EAGAIN || errno == EINTR ? RP_ERR_AGAIN
                                                           : rp__scif_fail(socket, errno, step);
}

int rp__scif_send(struct rp__link_socket *socket, const uint8_t *bytes, size_t length, int fd)
{
    if (fd >= 0)
        return rp__fail_static(RP_ERR_UNSUPPORTED, "SCIF cannot carry a descriptor");
    const int moved =
        rp__scif.scif_send(socket->fd, (void *)(uintptr_t)bytes, (int)RP__MIN(length, INT_MAX), 0);
    return transfer_result(socket, moved, "send to");
}

int rp__scif_recv(struct rp__link_socket *socket, uint8_t *bytes, size_t length, int *fd)
{
    *fd = -1;
    const int moved = rp__scif.scif_recv(socket->fd, bytes, (int)RP__MIN(length, INT_MAX), 0);
    return transfer_result(socket, moved, "receive from");
}
