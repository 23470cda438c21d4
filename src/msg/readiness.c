#include "msg/readiness.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"

/* A socket is writable while under a quarter of its buffer is used, and the least buffer is about
 * 4.5 KiB. */
#define FILLER_SIZE 2048

rp_status rp__readiness_open(struct rp__readiness *readiness)
{
    int fds[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, fds) != 0)
        return rp__fail_errno(errno, "cannot create a channel's descriptor");
    const int least = 1;
    setsockopt(fds[0], SOL_SOCKET, SO_SNDBUF, &least, sizeof(least));
    *readiness =
        (struct rp__readiness){.open = true, .writable = true, .fd = fds[0], .far_fd = fds[1]};
    return RP_OK;
}

void rp__readiness_close(struct rp__readiness *readiness)
{
    if (readiness->open) {
        close(readiness->fd);
        close(readiness->far_fd);
    }
    readiness->open = false;
}

/* False if the kernel had no memory, in which case the next change tries again. */
static bool move_filler(bool fill, int from, int to, size_t size)
{
    static const char filler[FILLER_SIZE];
    char drained[FILLER_SIZE];
    return (fill ? send(from, filler, size, MSG_NOSIGNAL) : recv(to, drained, size, 0)) > 0;
}

void rp__readiness_set(struct rp__readiness *readiness, bool readable, bool writable)
{
    if (readable != readiness->readable &&
        move_filler(readable, readiness->far_fd, readiness->fd, 1))
        readiness->readable = readable;
    if (writable != readiness->writable &&
        move_filler(!writable, readiness->fd, readiness->far_fd, FILLER_SIZE))
        readiness->writable = writable;
}
