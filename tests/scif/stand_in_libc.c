/* What the driver does in calls that are not libscif's own. These replace the C library's functions
 * only in a program that is linked with the stand-in or preloads it. */
#undef _FORTIFY_SOURCE /* it would define poll() in the header */
#include "scif/stand_in.h"

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

static int driver_events(const struct endpoint *endpoint, const struct pollfd *polled)
{
    int unread = 0;
    switch (endpoint->state) {
    case LISTENING:
        return (polled->events & POLLIN) != 0 ? polled->revents : POLLERR;
    case CONNECTING:
        return 0;
    case ANSWERED:
        return polled->events & POLLOUT;
    case CONNECTED:
        if ((polled->revents & POLLHUP) == 0)
            return polled->revents;
        ioctl(polled->fd, FIONREAD, &unread);
        return POLLHUP | (unread != 0 ? polled->events & POLLIN : 0);
    default:
        return POLLERR;
    }
}

static int translate_events(struct pollfd *fds, nfds_t count)
{
    int ready = 0;
    lock_library();
    for (nfds_t i = 0; i < count; i++) {
        struct endpoint *endpoint = NULL;
        if (find_endpoint(fds[i].fd, &endpoint) == 0)
            fds[i].revents = (short)driver_events(endpoint, &fds[i]);
        ready += fds[i].revents != 0;
    }
    return (int)unlock_library(ready);
}

RP_API int poll(struct pollfd *fds, nfds_t nfds, int timeout)
{
    for (;; timeout -= timeout > 0) {
        const struct timespec limit = {timeout / 1000, timeout % 1000 * 1000000L};
        const int sockets = ppoll(fds, nfds, timeout < 0 ? NULL : &limit, NULL);
        const int ready = sockets < 0 ? sockets : translate_events(fds, nfds);
        if (ready != 0 || sockets == 0 || timeout == 0)
            return ready;
        usleep(1000);
    }
}

/* epoll joins a descriptor's wait queues only when it is added, and the driver offers its queue of
 * senders only to a poll for POLLOUT. A listener that is not polled for POLLIN reports an error,
 * which cannot be muted; here it stays readable. */
static uint32_t watched_events(struct endpoint *endpoint, int operation, uint32_t events)
{
    if (endpoint->state == LISTENING)
        return events | EPOLLIN;
    if (operation == EPOLL_CTL_ADD)
        endpoint->epoll_sees_room = (events & EPOLLOUT) != 0;
    if (endpoint->epoll_sees_room || socket_events(endpoint->fd, POLLOUT, 0) > 0)
        return events;
    return events & ~(uint32_t)EPOLLOUT;
}

RP_API int epoll_ctl(int epfd, int op, int fd, struct epoll_event *event)
{
    struct epoll_event passed = event != NULL ? *event : (struct epoll_event){0};
    struct endpoint *endpoint = NULL;
    lock_library();
    if (find_endpoint(fd, &endpoint) == 0)
        passed.events = watched_events(endpoint, op, passed.events);
    unlock_library(0);
    return (int)syscall(SYS_epoll_ctl, epfd, op, fd, &passed);
}

/* A mapping is raw page frames, with no file behind them. */
RP_API int madvise(void *addr, size_t len, int advice)
{
    if (advice == MADV_REMOVE || advice == MADV_POPULATE_WRITE) {
        lock_library();
        const int refusal = advice == MADV_REMOVE ? -ENODEV : -EINVAL;
        if (unlock_library(overlaps_mapping(addr, len) ? refusal : 0) != 0)
            return -1;
    }
    return (int)syscall(SYS_madvise, addr, len, advice);
}
