/* The byte stream: non-blocking Unix sockets that carry descriptors and credentials. A socket
 * belongs to its caller, so nothing here needs a lock. */
#include "shm/shm.h"

#include <errno.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

static rp_status wrap(int fd, struct shm_socket **socket)
{
    *socket = calloc(1, sizeof **socket);
    if (*socket == NULL) {
        close(fd);
        rp__fail_errno(ENOMEM, "cannot create a Unix socket");
        return RP_ERR_NO_MEMORY;
    }
    (*socket)->base = (struct rp__link_socket){.link = &rp__shm_link, .fd = fd};
    rp__parent_only_add(&(*socket)->base.parent_only, &(*socket)->base.fd);
    return RP_OK;
}

rp_status rp__shm_socket_new(int type, struct shm_socket **created)
{
    const int fd = rp__fd_adopt(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    return fd < 0 ? rp__fail_errno(errno, "cannot create a Unix socket") : wrap(fd, created);
}

static void destroy(struct rp__link_socket *base)
{
    struct shm_socket *socket = (struct shm_socket *)base;
    rp__parent_only_remove(&base->parent_only);
    if (socket->owns_file && base->fd >= 0) /* in a forked child, the file is the parent's */
        unlink(socket->name.address.sun_path);
    /* A child made by vfork() or clone() still has a copy, which would hide the close. */
    shutdown(base->fd, SHUT_RDWR);
    rp__fd_close(&base->fd);
    free(socket);
}

void rp__shm_close(struct rp__link_socket *base)
{
    struct shm_socket *claim = ((struct shm_socket *)base)->claim;
    destroy(base);
    if (claim != NULL)
        destroy(&claim->base);
}

rp_status rp__shm_listen(struct rp__link_address *address, struct rp__link_socket **listener)
{
    struct shm_socket *socket = NULL;
    rp_status status = rp__shm_socket_new(SOCK_STREAM, &socket);
    if (socket == NULL)
        return status;
    status = rp__shm_bind_listener(socket, address);
    if (status == RP_OK && listen(socket->base.fd, SOMAXCONN) != 0)
        status = rp__fail_errno(errno, "cannot listen on a Unix socket");
    if (status != RP_OK) {
        rp__shm_close(&socket->base);
        return status;
    }
    *listener = &socket->base;
    return RP_OK;
}

static void adopt_credentials(struct rp__link_socket *socket, const struct ucred *peer)
{
    socket->has_credentials = true;
    socket->uid = peer->uid;
    socket->gid = peer->gid;
    socket->pid = peer->pid;
}

static rp_status identify_peer(struct shm_socket *socket)
{
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(socket->base.fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0)
        return rp__fail_errno(errno, "cannot learn who is at the other end of a Unix socket");
    adopt_credentials(&socket->base, &peer);
    socket->connected = true;
    return RP_OK;
}

rp_status rp__shm_accept(struct rp__link_socket *listener, struct rp__link_socket **accepted)
{
    const int fd = rp__fd_adopt(accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (fd < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED))
        return RP_ERR_AGAIN;
    if (fd < 0)
        return rp__fail_errno(errno, "cannot accept a peer");
    struct shm_socket *socket = NULL;
    rp_status status = wrap(fd, &socket);
    if (status != RP_OK)
        return status;
    status = identify_peer(socket);
    if (status != RP_OK) {
        rp__shm_close(&socket->base);
        return status;
    }
    *accepted = &socket->base;
    return RP_OK;
}

rp_status rp__shm_dial(const struct rp__link_address *address, struct rp__link_socket **dialled)
{
    struct shm_name name;
    struct shm_socket *socket = NULL;
    rp_status status = rp__shm_name_to_dial(address, &name);
    if (status == RP_OK)
        status = rp__shm_socket_new(SOCK_STREAM, &socket);
    if (socket == NULL)
        return status;
    socket->name = name;
    socket->base.dialled = true;
    *dialled = &socket->base;
    return RP_OK;
}

rp_status rp__shm_finish_dial(struct rp__link_socket *base)
{
    struct shm_socket *socket = (struct shm_socket *)base;
    if (socket->connected)
        return RP_OK;
    if (connect(base->fd, (const struct sockaddr *)&socket->name.address, socket->name.length) == 0)
        return identify_peer(socket);
    /* EAGAIN is a full backlog. */
    if (errno == EAGAIN || errno == EINTR || errno == ENOMEM || errno == ENOBUFS)
        return RP_ERR_AGAIN;
    if (errno == ECONNREFUSED || errno == ENOENT)
        return rp_fail(RP_ERR_REFUSED, "nothing listens there");
    return rp__fail_errno(errno, "cannot reach the peer's socket");
}

static int transfer_failure(const char *step)
{
    if (errno == EAGAIN || errno == EINTR || errno == ENOMEM)
        return RP_ERR_AGAIN;
    if (errno == EPIPE || errno == ECONNRESET)
        return rp__fail_static(RP_ERR_DISCONNECTED, "the peer's process closed the device or died");
    return rp__fail_errno(errno, "cannot %s the peer's socket", step);
}

int rp__shm_send(struct rp__link_socket *socket, const uint8_t *bytes, size_t length, int fd)
{
    alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof fd)] = {0};
    struct iovec data = {(void *)(uintptr_t)bytes, length};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (fd >= 0) {
        const struct cmsghdr header = {
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control, &header, sizeof header);
        memcpy(control + CMSG_LEN(0), &fd, sizeof fd);
        message.msg_control = control;
        message.msg_controllen = sizeof control;
    }
    const ssize_t sent = sendmsg(socket->fd, &message, MSG_NOSIGNAL);
    if (sent < 0 && (errno == ETOOMANYREFS || errno == ENOMEM || errno == ENOBUFS))
        return rp__fail_static(RP_ERR_NO_RESOURCES, "the kernel has no room for a message now");
    return sent < 0 ? transfer_failure("write to") : (int)sent;
}

/* Keeps the first descriptor, and closes any others that a peer slipped in. */
static void take_descriptors(const struct cmsghdr *header, int *kept)
{
    const size_t count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    for (size_t i = 0; i < count; i++) {
        int fd;
        memcpy(&fd, CMSG_DATA(header) + i * sizeof fd, sizeof fd);
        if (*kept < 0)
            *kept = fd;
        else
            close(fd);
    }
}

int rp__shm_recv(struct rp__link_socket *socket, uint8_t *bytes, size_t length, int *fd)
{
    alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof(struct ucred))];
    struct iovec data = {bytes, length};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    *fd = -1;
    const ssize_t got = recvmsg(socket->fd, &message, MSG_CMSG_CLOEXEC);
    if (got < 0)
        return transfer_failure("read from");
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header != NULL && header->cmsg_type == SCM_RIGHTS)
        take_descriptors(header, fd);
    if (header != NULL && header->cmsg_type == SCM_CREDENTIALS) {
        struct ucred sender;
        memcpy(&sender, CMSG_DATA(header), sizeof sender);
        adopt_credentials(socket, &sender);
    }
    if (got == 0) {
        if (*fd >= 0)
            close(*fd);
        *fd = -1;
        errno = EPIPE;
        return transfer_failure("read from");
    }
    const bool had_descriptor = *fd >= 0 || (message.msg_flags & MSG_CTRUNC) != 0;
    *fd = rp__fd_adopt(*fd);
    if (*fd < 0 && had_descriptor)
        *fd = RP__FD_LOST;
    return (int)got;
}
