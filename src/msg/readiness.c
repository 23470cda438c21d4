#include "msg/readiness.h"

#include <errno.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/sleep.h"

/* A socket is writable while under a quarter of its buffer is used, and the least buffer is about
 * 4.5 KiB. */
#define FILLER_SIZE 2048

rp_status rp__readiness_open(struct rp__readiness *readiness)
{
    int fds[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, fds) != 0)
        return rp__fail_errno(errno, "cannot create a channel's descriptor");
    *readiness = (struct rp__readiness){
        .open = true, .writable = true, .fd = rp__fd_adopt(fds[0]), .far_fd = rp__fd_adopt(fds[1])};
    if (readiness->fd < 0 || readiness->far_fd < 0) {
        rp__readiness_close(readiness);
        return rp__fail_errno(EMFILE, "cannot create a channel's descriptor");
    }
    const int least = 1;
    setsockopt(readiness->fd, SOL_SOCKET, SO_SNDBUF, &least, sizeof(least));
    return RP_OK;
}

void rp__readiness_close(struct rp__readiness *readiness)
{
    if (readiness->open) {
        rp__fd_close(&readiness->fd);
        rp__fd_close(&readiness->far_fd);
    }
    readiness->open = false;
}

/* False if the kernel had no memory, in which case the next change tries again. */
static bool move_filler(bool fill, int from, int to, size_t size)
{
    static const char filler[FILLER_SIZE];
    char drained[FILLER_SIZE];
    rp__cancel_defer();
    const ssize_t moved =
        fill ? send(from, filler, size, MSG_NOSIGNAL) : recv(to, drained, size, 0);
    rp__cancel_allow();
    return moved > 0;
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
