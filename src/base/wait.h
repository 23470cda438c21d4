/* The library's own waits, each until a deadline from rp__deadline(). Public calls that block use
 * base/sleep.h, which adds cancellation and interruption. */
#ifndef RP_BASE_WAIT_H
#define RP_BASE_WAIT_H

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include <rdmaproxy/status.h>

#include "base/mutex.h"
#include "base/util.h"

/* Nothing may sleep under a device's or a hub's lock, since every peer's traffic needs it. Such a
 * lock is bracketed with these calls, and without NDEBUG every wait below asserts the rule. */
#ifdef NDEBUG
#define rp__forbid_sleep(lock) ((void)(lock))
#define rp__permit_sleep() ((void)0)
#define rp__assert_may_sleep(released) ((void)(released))
#else
void rp__forbid_sleep(const void *lock);
void rp__permit_sleep(void);
/* `released` is the lock that the wait gives up meanwhile, or null. */
void rp__assert_may_sleep(const void *released);
#endif

/* For a mutex under which nothing may sleep. */
static inline void rp__mutex_lock(pthread_mutex_t *mutex)
{
    rp__mutex_take(mutex);
    rp__forbid_sleep(mutex);
}

static inline void rp__mutex_unlock(pthread_mutex_t *mutex)
{
    rp__permit_sleep();
    pthread_mutex_unlock(mutex);
}

/* A descriptor that is readable while the flag is raised. Its owner serialises changes. None of
 * these calls is a cancellation point. */
struct rp__flag {
    int fd;
    bool raised;
};

/* After a failure, closing is harmless. */
rp_status rp__flag_open(struct rp__flag *flag);
/* Also makes an epoll set (-1 if it could not) that reports the flag with a null pointer. */
rp_status rp__flag_open_in_epoll(struct rp__flag *flag, int *epoll_fd);
void rp__flag_close(struct rp__flag *flag);
/* Enters the kernel only when the value changes. */
void rp__flag_set(struct rp__flag *flag, bool raised);

void rp__cond_init(pthread_cond_t *cond);
/* False once the deadline has passed. */
bool rp__cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns);

/* Sleeps while `*word`, which may be in shared memory, equals `seen`. It may return early. Neither
 * call is a cancellation point. */
void rp__futex_wait(_Atomic uint32_t *word, uint32_t seen, uint64_t deadline_ns);
void rp__futex_wake(_Atomic uint32_t *word);

/* As poll(2). */
int rp__poll(struct pollfd *fds, size_t count, uint64_t deadline_ns);
/* A pause between two tries. It may end early, and is no cancellation point. */
void rp__pause(uint64_t duration_ns);

/* The timeout for poll(2) or epoll_wait(2), rounded up. */
int rp__timeout_until(uint64_t deadline_ns);

/* A time limit for a peer, which leaves out time during which this process was stopped: a job that
 * is suspended and resumed as a whole must not find its peers overdue. No clock tells that time, so
 * the limit is counted in steps, and a check that comes late counts for one step only. */
struct rp__countdown {
    uint64_t left_ns;
    uint64_t step_ns;
    uint64_t checked_ns;
};

void rp__countdown_start(struct rp__countdown *countdown, uint64_t limit_ns, uint64_t now_ns);
bool rp__countdown_expired(struct rp__countdown *countdown, uint64_t now_ns);
/* When to check next. Checking less often makes the limit longer. */
uint64_t rp__countdown_due(const struct rp__countdown *countdown);

#endif
