#include "base/sleep.h"

#include <errno.h>
#include <fcntl.h>

#include <rdmaproxy/interrupt.h>

#include "base/api.h"
#include "base/mutex.h"
#include "base/wait.h"

static _Thread_local struct {
    int interrupt_fd;
    uint32_t deferrals;
    int callers_state; /* of cancellation, outside the outermost deferral */
} self = {.interrupt_fd = -1};

/* One sleep. `block` makes the system call, and leaves its outcome in `result`. */
struct sleep {
    void (*block)(struct sleep *sleep);
    uint64_t deadline_ns;
    void (*undo)(void *);
    void *argument;
    int result;
    struct rp__cond *cond;
    pthread_mutex_t *mutex;
    struct pollfd *fds;
    size_t fd_count;
    _Atomic uint32_t *word;
    uint32_t seen;
};

/* A waiter on a condition that sleeps in poll(2), with an eventfd in place of the condition. */
struct poller {
    struct rp__list node;
    struct rp__flag woken;
    struct sleep *sleep;
};

rp_status rp_interrupt_on(int fd)
{
    if (fd != -1 && fcntl(fd, F_GETFD) < 0)
        return rp_fail(RP_ERR_INVALID, "cannot interrupt waits on descriptor %d: it is not open",
                       fd);
    self.interrupt_fd = fd;
    return RP_OK;
}

bool rp__interruptible(void)
{
    return self.interrupt_fd >= 0;
}

void rp__cancel_defer(void)
{
    if (self.deferrals++ == 0)
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &self.callers_state);
}

void rp__cancel_allow(void)
{
    if (--self.deferrals == 0)
        pthread_setcancelstate(self.callers_state, NULL);
}

void rp__lock_uncancellable(pthread_mutex_t *mutex)
{
    rp__cancel_defer();
    rp__mutex_take(mutex);
}

void rp__unlock_uncancellable(pthread_mutex_t *mutex)
{
    pthread_mutex_unlock(mutex);
    rp__cancel_allow();
}

int rp__with_undo(int (*run)(void *), void (*undo)(void *), void *argument)
{
    volatile int result = 0; /* the macros below may call setjmp() */
    pthread_cleanup_push(undo, argument);
    result = run(argument);
    pthread_cleanup_pop(0);
    return result;
}

static int block_cancellably(void *argument)
{
    struct sleep *sleep = argument;
    const bool outermost = self.deferrals == 1;
    if (outermost)
        pthread_setcancelstate(self.callers_state, NULL);
    sleep->block(sleep);
    if (outermost)
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    return sleep->result;
}

static void undo_sleep(void *argument)
{
    const struct sleep *sleep = argument;
    if (sleep->undo != NULL)
        sleep->undo(sleep->argument);
    if (sleep->mutex != NULL)
        rp__mutex_unlock(sleep->mutex);
}

static void block_on_fds(struct sleep *sleep)
{
    const int count = poll(sleep->fds, sleep->fd_count, rp__timeout_until(sleep->deadline_ns));
    sleep->result = count >= 0 ? count : -errno;
}

static rp_status poll_fds(struct pollfd *fds, size_t count, uint64_t deadline_ns,
                          void (*undo)(void *), void *argument)
{
    struct pollfd all[RP__SLEEP_FDS_MAX + 1];
    for (size_t i = 0; i < count; i++)
        all[i] = (struct pollfd){.fd = fds[i].fd, .events = fds[i].events};
    all[count] = (struct pollfd){.fd = self.interrupt_fd, .events = POLLIN};
    struct sleep sleep = {.block = block_on_fds,
                          .deadline_ns = deadline_ns,
                          .undo = undo,
                          .argument = argument,
                          .fds = all,
                          .fd_count = count + 1};
    const int ready = rp__with_undo(block_cancellably, undo_sleep, &sleep);
    for (size_t i = 0; i < count; i++)
        fds[i].revents = all[i].revents;
    if (all[count].revents != 0)
        return rp_fail(RP_ERR_CANCELED,
                       "the wait was interrupted: descriptor %d, given to rp_interrupt_on, is %s",
                       all[count].fd, (all[count].revents & POLLIN) != 0 ? "readable" : "closed");
    if (ready < 0 && ready != -EINTR)
        return rp__fail_errno(-ready, "cannot wait");
    return ready == 0 ? RP_ERR_TIMEOUT : RP_OK;
}

rp_status rp__sleep_on_fds(struct pollfd *fds, size_t count, uint64_t deadline_ns,
                           void (*undo)(void *), void *argument)
{
    rp__assert_may_sleep(NULL);
    return poll_fds(fds, count, deadline_ns, undo, argument);
}

/* A futex wait is no cancellation point, so cancellation is asynchronous for that one call, which
 * holds no lock and changes nothing. */
static void block_on_futex(struct sleep *sleep)
{
    int type = PTHREAD_CANCEL_DEFERRED;
    /* NOLINTNEXTLINE(cert-pos47-c,concurrency-thread-canceltype-asynchronous) */
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
    rp__futex_wait(sleep->word, sleep->seen, sleep->deadline_ns);
    pthread_setcanceltype(type, NULL);
}

void rp__sleep_on_futex(_Atomic uint32_t *word, uint32_t seen, uint64_t deadline_ns,
                        void (*undo)(void *), void *argument)
{
    struct sleep sleep = {.block = block_on_futex,
                          .deadline_ns = deadline_ns,
                          .undo = undo,
                          .argument = argument,
                          .word = word,
                          .seen = seen};
    rp__with_undo(block_cancellably, undo_sleep, &sleep);
}

void rp__cond_open(struct rp__cond *cond)
{
    rp__cond_init(&cond->plain);
    rp__list_init(&cond->pollers);
}

void rp__cond_close(struct rp__cond *cond)
{
    pthread_cond_destroy(&cond->plain);
}

/* Wakes them all, because one that is interrupted at the same moment would swallow a signal. */
static void wake_pollers(struct rp__cond *cond)
{
    RP__LIST_EACH (node, &cond->pollers)
        rp__flag_set(&RP__CONTAINER(node, struct poller, node)->woken, true);
}

void rp__cond_signal(struct rp__cond *cond)
{
    pthread_cond_signal(&cond->plain);
    wake_pollers(cond);
}

void rp__cond_broadcast(struct rp__cond *cond)
{
    pthread_cond_broadcast(&cond->plain);
    wake_pollers(cond);
}

static void stop_polling(struct poller *poller)
{
    rp__mutex_take(poller->sleep->mutex);
    rp__list_remove(&poller->node);
    rp__flag_close(&poller->woken);
}

static void undo_polling(void *argument)
{
    struct poller *poller = argument;
    stop_polling(poller);
    undo_sleep(poller->sleep);
}

static rp_status poll_on_cond(struct sleep *sleep)
{
    struct poller poller = {.sleep = sleep};
    RP__TRY(rp__flag_open(&poller.woken));
    rp__list_append(&sleep->cond->pollers, &poller.node);
    pthread_mutex_unlock(sleep->mutex);
    struct pollfd woken = {.fd = poller.woken.fd, .events = POLLIN};
    const rp_status status = poll_fds(&woken, 1, sleep->deadline_ns, undo_polling, &poller);
    stop_polling(&poller);
    return status;
}

static void block_on_cond(struct sleep *sleep)
{
    const bool in_time = rp__cond_wait(&sleep->cond->plain, sleep->mutex, sleep->deadline_ns);
    sleep->result = in_time ? RP_OK : RP_ERR_TIMEOUT;
}

rp_status rp__sleep_on_cond(struct rp__cond *cond, pthread_mutex_t *mutex, uint64_t deadline_ns,
                            void (*undo)(void *), void *argument)
{
    struct sleep sleep = {.block = block_on_cond,
                          .deadline_ns = deadline_ns,
                          .undo = undo,
                          .argument = argument,
                          .cond = cond,
                          .mutex = mutex};
    if (deadline_ns != RP__NEVER && rp__now_ns() >= deadline_ns)
        return RP_ERR_TIMEOUT;
    rp__assert_may_sleep(mutex);
    return rp__interruptible() ? poll_on_cond(&sleep)
                               : rp__with_undo(block_cancellably, undo_sleep, &sleep);
}
