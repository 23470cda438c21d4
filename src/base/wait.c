#include "base/wait.h"

#include <errno.h>
#include <limits.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"

rp_status rp__flag_open(struct rp__flag *flag)
{
    *flag = (struct rp__flag){.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    return flag->fd >= 0 ? RP_OK : rp__fail_errno(errno, "cannot create an eventfd");
}

rp_status rp__flag_open_in_epoll(struct rp__flag *flag, int *epoll_fd)
{
    *epoll_fd = -1;
    const rp_status status = rp__flag_open(flag);
    if (status != RP_OK)
        return status;
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = NULL};
    *epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (*epoll_fd < 0 || epoll_ctl(*epoll_fd, EPOLL_CTL_ADD, flag->fd, &event) != 0)
        return rp__fail_errno(errno, "cannot create an epoll set");
    return RP_OK;
}

void rp__flag_close(struct rp__flag *flag)
{
    if (flag->fd >= 0)
        close(flag->fd);
    flag->fd = -1;
}

void rp__flag_set(struct rp__flag *flag, bool raised)
{
    if (flag->raised == raised)
        return;
    flag->raised = raised;
    eventfd_t ignored = 0;
    if (raised)
        eventfd_write(flag->fd, 1);
    else
        eventfd_read(flag->fd, &ignored);
}

void rp__cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attr;
    pthread_condattr_init(&attr);
    pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attr);
    pthread_condattr_destroy(&attr);
}

bool rp__cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns)
{
    if (deadline_ns == RP__NEVER)
        return pthread_cond_wait(cond, mutex) == 0;
    if (rp__now_ns() >= deadline_ns)
        return false;
    const struct timespec until = rp__timespec(deadline_ns);
    return pthread_cond_timedwait(cond, mutex, &until) == 0;
}

int rp__timeout_until(uint64_t deadline_ns)
{
    if (deadline_ns == RP__NEVER)
        return -1;
    const uint64_t now = rp__now_ns();
    if (now >= deadline_ns)
        return 0;
    return (int)RP__MIN((deadline_ns - now - 1) / RP__NS_PER_MS + 1, INT_MAX);
}
