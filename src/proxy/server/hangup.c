#include "proxy/server/hangup.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include "base/thread.h"
#include "link/wire.h"

#define CLOSERS_MAX 256

static _Atomic uint32_t closers;

void rp__socket_empty(struct rp__link_socket *socket)
{
    if (!socket->has_credentials || shutdown(socket->fd, SHUT_RDWR) != 0)
        return;
    uint8_t bytes[RP__WIRE_BODY_MAX];
    for (int fd = -1; socket->link->recv(socket, bytes, sizeof(bytes), &fd) > 0;) {
        if (fd >= 0)
            close(fd);
    }
}

static void *run_closer(void *argument)
{
    struct rp__link_socket *socket = argument;
    socket->link->close(socket);
    closers--;
    return NULL;
}

bool rp__socket_can_discard(void)
{
    return closers < CLOSERS_MAX;
}

void rp__socket_discard(struct rp__link_socket *socket)
{
    int unread = 0;
    pthread_t closer;
    closers++;
    if (socket->has_credentials && shutdown(socket->fd, SHUT_RDWR) == 0 &&
        ioctl(socket->fd, FIONREAD, &unread) == 0 && unread != 0 &&
        rp__thread_start(&closer, "rp-closer", run_closer, socket) == RP_OK)
        pthread_detach(closer);
    else
        run_closer(socket);
}
