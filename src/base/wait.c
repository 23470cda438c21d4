#include "base/wait.h"

#include <assert.h>
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

#define COUNTDOWN_STEPS 8

#ifndef NDEBUG
static _Thread_local uint32_t locks_held;
static _Thread_local const void *outermost_lock;

void rp__forbid_sleep(const void *lock)
{
    if (locks_held++ == 0)
        outermost_lock = lock;
}

void rp__permit_sleep(void)
{
    locks_held -= locks_held != 0;
}

void rp__assert_may_sleep(const void *released)
{
    const bool sleeps_unlocked = locks_held == 0 || (locks_held == 1 && outermost_lock == released);
    assert(sleeps_unlocked);
}
#endif

rp_status rp__flag_open(struct rp__flag *flag)
{
    *flag = (struct rp__flag){.fd = rp__fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))};
    return flag->fd >= 0 ? RP_OK : rp__fail_errno(errno, "cannot create an eventfd");
}

rp_status rp__flag_open_in_epoll(struct rp__flag *flag, int *epoll_fd)
{
    *epoll_fd = -1;
    const rp_status status = rp__flag_open(flag);
    if (status != RP_OK)
        return status;
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = NULL};
    *epoll_fd = rp__fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    if (*epoll_fd < 0 || epoll_ctl(*epoll_fd, EPOLL_CTL_ADD, flag->fd, &event) != 0)
        return rp__fail_errno(errno, "cannot create an epoll set");
    return RP_OK;
}

void rp__flag_close(struct rp__flag *flag)
{
    rp__fd_close(&flag->fd);
}

void rp__flag_set(struct rp__flag *flag, bool raised)
{
    if (flag->raised == raised)
        return;
    flag->raised = raised;
    eventfd_t value = 1;
    /* Callers hold locks, and libc's write() and read() are cancellation points. */
    syscall(raised ? SYS_write : SYS_read, flag->fd, &value, sizeof(value));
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
    if (deadline_ns != RP__NEVER && rp__now_ns() >= deadline_ns)
        return false;
    rp__assert_may_sleep(mutex);
    if (deadline_ns == RP__NEVER)
        return pthread_cond_wait(cond, mutex) == 0;
    const struct timespec until = rp__timespec(deadline_ns);
    return pthread_cond_timedwait(cond, mutex, &until) == 0;
}

void rp__futex_wait(_Atomic uint32_t *word, uint32_t seen, uint64_t deadline_ns)
{
    rp__assert_may_sleep(NULL);
    const struct timespec until = rp__timespec(deadline_ns);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, seen, deadline_ns == RP__NEVER ? NULL : &until,
            NULL, FUTEX_BITSET_MATCH_ANY);
}

void rp__futex_wake(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

int rp__poll(struct pollfd *fds, size_t count, uint64_t deadline_ns)
{
    const int timeout_ms = rp__timeout_until(deadline_ns);
    if (timeout_ms != 0)
        rp__assert_may_sleep(NULL);
    return poll(fds, count, timeout_ms);
}

void rp__pause(uint64_t duration_ns)
{
    _Atomic uint32_t never_woken = 0;
    rp__futex_wait(&never_woken, 0, rp__now_ns() + duration_ns);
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

void rp__countdown_start(struct rp__countdown *countdown, uint64_t limit_ns, uint64_t now_ns)
{
    *countdown = (struct rp__countdown){
        .left_ns = limit_ns,
        .step_ns = RP__MAX(limit_ns / COUNTDOWN_STEPS + 1, 10 * RP__NS_PER_MS),
        .checked_ns = now_ns,
    };
}

bool rp__countdown_expired(struct rp__countdown *countdown, uint64_t now_ns)
{
    if (now_ns > countdown->checked_ns) {
        const uint64_t counted = RP__MIN(now_ns - countdown->checked_ns, countdown->step_ns);
        countdown->left_ns -= RP__MIN(counted, countdown->left_ns);
        countdown->checked_ns = now_ns;
    }
    return countdown->left_ns == 0;
}

uint64_t rp__countdown_due(const struct rp__countdown *countdown)
{
    return countdown->checked_ns + RP__MIN(countdown->left_ns, countdown->step_ns);
}
