/* A loop's state is guarded by its lock, and whoever holds that lock may run its callbacks.
 *
 * A loop's own thread sleeps on a second epoll set, which holds `wake` and the set of watches. A
 * caller that spins on the watches can therefore mute them all with one call, and the thread stays
 * asleep. Nothing is lost: unmuting wakes the thread if a watch is ready. */
#include "base/loop.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "base/spin.h"

#define BATCH_MAX 64
/* Long enough for a sleeping peer to wake and answer. */
#define SPIN_NS (200 * RP__NS_PER_US)

struct rp__loop {
    int watches_fd;
    struct rp__flag wake;
    int batch_count;
    struct epoll_event batch[BATCH_MAX];
    struct rp__timer *timers; /* the root of the heap, which is the earliest */
    /* When the loop next looks at its timers. Stopping a timer does not put this off, so that a run
     * of short-lived timers wakes the loop once. */
    uint64_t alarm_ns;
    bool dispatching;

    /* Only for a loop with its own thread. */
    pthread_mutex_t *mutex;
    pthread_t thread;
    int sleep_fd;
    bool stopping;
    bool has_spinner;
    struct rp__spin_history spins;
};

static void place(struct rp__timer **link, struct rp__timer *timer)
{
    *link = timer;
    if (timer != NULL)
        timer->link = link;
}

/* Joins two heaps. The caller sets the `link` and `sibling` of the root that is returned. */
static struct rp__timer *meld(struct rp__timer *a, struct rp__timer *b)
{
    if (a == NULL || b == NULL)
        return a != NULL ? a : b;
    struct rp__timer *root = a->deadline_ns <= b->deadline_ns ? a : b;
    struct rp__timer *other = root == a ? b : a;
    place(&other->sibling, root->child);
    place(&root->child, other);
    return root;
}

/* Melds siblings in pairs, and then the pairs from last to first, which keeps the heap shallow. */
static struct rp__timer *meld_siblings(struct rp__timer *first)
{
    struct rp__timer *pairs = NULL;
    while (first != NULL) {
        struct rp__timer *second = first->sibling;
        struct rp__timer *rest = second != NULL ? second->sibling : NULL;
        struct rp__timer *pair = meld(first, second);
        pair->sibling = pairs;
        pairs = pair;
        first = rest;
    }
    struct rp__timer *root = NULL;
    while (pairs != NULL) {
        struct rp__timer *rest = pairs->sibling;
        root = meld(root, pairs);
        pairs = rest;
    }
    return root;
}

void rp__timer_stop(struct rp__timer *timer)
{
    if (!rp__timer_pending(timer))
        return;
    /* The timer's children are no earlier than its parent, so their heap can take its place. */
    struct rp__timer *subtree = meld_siblings(timer->child);
    if (subtree != NULL)
        place(&subtree->sibling, timer->sibling);
    place(timer->link, subtree != NULL ? subtree : timer->sibling);
    timer->link = NULL;
    timer->child = NULL;
    timer->sibling = NULL;
}

static void schedule(struct rp__loop *loop, struct rp__timer *timer, uint64_t deadline_ns)
{
    rp__timer_stop(timer);
    timer->deadline_ns = deadline_ns;
    place(&loop->timers, meld(loop->timers, timer));
    if (deadline_ns < loop->alarm_ns) {
        loop->alarm_ns = deadline_ns;
        if (!loop->dispatching)
            rp__loop_wake(loop);
    }
}

void rp__timer_start(struct rp__loop *loop, struct rp__timer *timer, uint64_t delay_ns)
{
    const uint64_t now = rp__now_ns();
    timer->countdown = (struct rp__countdown){0};
    /* Never due at once, so that a timer that restarts itself cannot starve the descriptors. */
    schedule(loop, timer, delay_ns < RP__NEVER - now ? now + RP__MAX(delay_ns, 1) : RP__NEVER);
}

void rp__timer_start_countdown(struct rp__loop *loop, struct rp__timer *timer, uint64_t delay_ns)
{
    rp__countdown_start(&timer->countdown, RP__MAX(delay_ns, 1), rp__now_ns());
    schedule(loop, timer, rp__countdown_due(&timer->countdown));
}

static void fire_timers(struct rp__loop *loop)
{
    if (loop->alarm_ns == RP__NEVER)
        return;
    const uint64_t now = rp__now_ns();
    if (now < loop->alarm_ns)
        return;
    while (loop->timers != NULL && loop->timers->deadline_ns <= now) {
        struct rp__timer *timer = loop->timers;
        rp__timer_stop(timer);
        if (rp__countdown_expired(&timer->countdown, now))
            timer->fire(timer);
        else
            schedule(loop, timer, rp__countdown_due(&timer->countdown));
    }
    loop->alarm_ns = loop->timers != NULL ? loop->timers->deadline_ns : RP__NEVER;
}

static int control(struct rp__loop *loop, int operation, struct rp__watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};
    return epoll_ctl(loop->watches_fd, operation, watch->fd, &event);
}

rp_status rp__loop_watch(struct rp__loop *loop, struct rp__watch *watch, uint32_t epoll_events)
{
    /* The SCIF driver joins its queue of senders only if EPOLLOUT is asked for when the descriptor
     * is added. Otherwise a later rewatch would never report room to send. */
    if (control(loop, EPOLL_CTL_ADD, watch, epoll_events | EPOLLOUT) != 0)
        return rp__fail_errno(errno, "cannot watch descriptor %d", watch->fd);
    if ((epoll_events & EPOLLOUT) == 0)
        rp__loop_rewatch(loop, watch, epoll_events);
    return RP_OK;
}

void rp__loop_rewatch(struct rp__loop *loop, struct rp__watch *watch, uint32_t epoll_events)
{
    control(loop, EPOLL_CTL_MOD, watch, epoll_events);
}

void rp__loop_unwatch(struct rp__loop *loop, struct rp__watch *watch)
{
    if (control(loop, EPOLL_CTL_DEL, watch, 0) != 0)
        assert(errno != EBADF);
    for (int i = 0; i < loop->batch_count; i++) {
        if (loop->batch[i].data.ptr == watch)
            loop->batch[i].data.ptr = NULL;
    }
}

static void run_watches(struct rp__loop *loop)
{
    loop->batch_count = epoll_wait(loop->watches_fd, loop->batch, BATCH_MAX, 0);
    for (int i = 0; i < loop->batch_count && !loop->stopping; i++) {
        struct rp__watch *watch = loop->batch[i].data.ptr;
        if (watch != NULL)
            watch->ready(watch, loop->batch[i].events);
    }
    loop->batch_count = 0;
}

void rp__loop_dispatch(struct rp__loop *loop)
{
    rp__flag_set(&loop->wake, false);
    loop->dispatching = true;
    run_watches(loop);
    if (!loop->stopping)
        fire_timers(loop);
    loop->dispatching = false;
}

int rp__loop_timeout(const struct rp__loop *loop)
{
    return rp__timeout_until(loop->alarm_ns);
}

bool rp__loop_sleep(struct rp__loop *loop, int timeout_ms)
{
    rp__assert_may_sleep(NULL);
    /* Not epoll_wait(), which would consume an edge-triggered event. */
    return poll(&(struct pollfd){.fd = loop->watches_fd, .events = POLLIN}, 1, timeout_ms) > 0;
}

void rp__loop_wake(struct rp__loop *loop)
{
    rp__flag_set(&loop->wake, true);
}

static bool wait_unlocked(struct rp__loop *loop, int epoll_fd, int timeout_ms)
{
    struct epoll_event ignored;
    pthread_mutex_unlock(loop->mutex);
    const int count = epoll_wait(epoll_fd, &ignored, 1, timeout_ms);
    rp__mutex_take(loop->mutex);
    return count > 0;
}

static void set_spinner(struct rp__loop *loop, bool present)
{
    struct epoll_event event = {.events = present ? 0 : EPOLLIN};
    loop->has_spinner = present;
    epoll_ctl(loop->sleep_fd, EPOLL_CTL_MOD, loop->watches_fd, &event);
}

void rp__loop_spin_until(struct rp__loop *loop, bool (*done)(const void *subject),
                         const void *subject)
{
    if (done(subject) || loop->has_spinner || !rp__spin_is_due(&loop->spins))
        return;
    const uint64_t until_ns = rp__now_ns() + SPIN_NS;
    bool in_time = true;
    set_spinner(loop, true);
    /* No sched_yield(): on a busy core it gives away a whole time slice. */
    for (run_watches(loop); !done(subject) && in_time; in_time = rp__now_ns() < until_ns)
        if (wait_unlocked(loop, loop->watches_fd, 0))
            run_watches(loop);
    set_spinner(loop, false);
    /* A success cancels one miss only. When the peer shares this core, every other spin succeeds
     * although spinning only delays the peer. */
    if (in_time)
        rp__spin_forgive(&loop->spins, 1);
    else
        rp__spin_missed(&loop->spins);
}

static void *run(void *argument)
{
    struct rp__loop *loop = argument;
    rp__mutex_lock(loop->mutex);
    while (!loop->stopping) {
        wait_unlocked(loop, loop->sleep_fd, rp__loop_timeout(loop));
        rp__loop_dispatch(loop);
    }
    rp__mutex_unlock(loop->mutex);
    return NULL;
}

void rp__loop_close(struct rp__loop *loop)
{
    /* A timer that is still pending may be stopped later, and must not point into the loop. */
    while (loop->timers != NULL)
        rp__timer_stop(loop->timers);
    rp__flag_close(&loop->wake);
    rp__fd_close(&loop->sleep_fd);
    rp__fd_close(&loop->watches_fd);
    free(loop);
}

rp_status rp__loop_open(struct rp__loop **loop)
{
    struct rp__loop *made = malloc(sizeof(*made));
    if (made == NULL)
        return rp__fail_errno(ENOMEM, "cannot allocate an event loop");
    *made = (struct rp__loop){.alarm_ns = RP__NEVER, .sleep_fd = -1};
    const rp_status status = rp__flag_open_in_epoll(&made->wake, &made->watches_fd);
    if (status == RP_OK)
        *loop = made;
    else
        rp__loop_close(made);
    return status;
}

/* Makes the set that holds `wake` the outer one. */
static rp_status nest_watches(struct rp__loop *loop)
{
    struct epoll_event event = {.events = EPOLLIN};
    loop->sleep_fd = loop->watches_fd;
    loop->watches_fd = rp__fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    if (loop->watches_fd < 0 ||
        epoll_ctl(loop->sleep_fd, EPOLL_CTL_ADD, loop->watches_fd, &event) != 0)
        return rp__fail_errno(errno, "cannot create an epoll set");
    return RP_OK;
}

rp_status rp__loop_start(pthread_mutex_t *mutex, const char *thread_name, struct rp__loop **loop)
{
    struct rp__loop *made = NULL;
    rp_status status = rp__loop_open(&made);
    if (made == NULL)
        return status;
    made->mutex = mutex;
    status = nest_watches(made);
    if (status == RP_OK)
        status = rp__thread_start(&made->thread, thread_name, run, made);
    if (status == RP_OK)
        *loop = made;
    else
        rp__loop_close(made);
    return status;
}

void rp__loop_stop(struct rp__loop *loop)
{
    rp__mutex_take(loop->mutex);
    loop->stopping = true;
    rp__loop_wake(loop);
    pthread_mutex_unlock(loop->mutex);
    pthread_join(loop->thread, NULL);
    rp__loop_close(loop);
}
