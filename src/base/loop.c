#include "base/loop.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <rdmaproxy/log.h>

#include "base/error.h"
#include "base/spin.h"
#include "base/wait.h"

#define BATCH_MAX 64
#define TIMER_LANES 24
#define THREAD_NAME_MAX 16
/* Long enough for a sleeping peer to wake and answer. */
#define STAND_IN_NS (200 * RP__NS_PER_US)

/* Whoever holds the mutex may take a turn, which gathers what is ready and runs its callbacks. The
 * thread sleeps on a second epoll set, which holds `wake` and the first, so a caller that stands in
 * can mute all the watches at once. That loses nothing: they are level-triggered, and unmuting
 * wakes the thread if any is ready. */
struct rp__loop {
    pthread_mutex_t *mutex;
    pthread_t thread;
    int watches_fd;
    int sleep_fd;
    struct rp__flag wake;
    bool stopping;
    bool has_stand_in;
    struct rp__spin_history stand_ins;
    int batch_count;
    struct epoll_event batch[BATCH_MAX];
    /* The thread looks at the timers by then. It is not put off when a timer stops, so that a run
     * of short-lived timers wakes the thread once. */
    uint64_t alarm_ns;
    /* Sorted lists, one for each power of two of delay: a new timer nearly always goes last. */
    struct rp__list lanes[TIMER_LANES];
};

rp_status rp__thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                           void *argument)
{
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error == EAGAIN)
        return rp_fail(RP_ERR_NO_RESOURCES,
                       "cannot start thread %s: threads or address space ran out; raise "
                       "`ulimit -u`, `ulimit -v` or the cgroup's pids.max",
                       name);
    if (error != 0)
        return rp__fail_errno(error, "cannot start thread %s", name);
    char short_name[THREAD_NAME_MAX];
    snprintf(short_name, sizeof(short_name), "%s", name);
    pthread_setname_np(*thread, short_name);
    RP_LOG(RP_LOG_THREAD, "started thread %s", name);
    return RP_OK;
}

static struct rp__timer *timer_at(struct rp__list *node)
{
    return RP__CONTAINER(node, struct rp__timer, node);
}

static struct rp__timer *earliest_timer(struct rp__loop *loop)
{
    struct rp__timer *earliest = NULL;
    for (size_t lane = 0; lane < TIMER_LANES; lane++) {
        if (rp__list_empty(&loop->lanes[lane]))
            continue;
        struct rp__timer *first = timer_at(loop->lanes[lane].next);
        if (earliest == NULL || first->deadline_ns < earliest->deadline_ns)
            earliest = first;
    }
    return earliest;
}

void rp__timer_start(struct rp__loop *loop, struct rp__timer *timer, uint64_t delay_ns)
{
    rp__list_remove(&timer->node);
    const uint64_t now = rp__now_ns();
    /* Never due at once, so that a timer that restarts itself cannot starve the descriptors. */
    timer->deadline_ns = delay_ns < RP__NEVER - now ? now + RP__MAX(delay_ns, 1) : RP__NEVER;

    const int magnitude = 63 - __builtin_clzll(delay_ns / RP__NS_PER_MS + 1);
    struct rp__list *lane = &loop->lanes[RP__MIN(magnitude, TIMER_LANES - 1)];
    struct rp__list *successor = lane;
    while (successor->prev != lane && timer_at(successor->prev)->deadline_ns > timer->deadline_ns)
        successor = successor->prev;
    rp__list_append(successor, &timer->node);

    if (timer->deadline_ns < loop->alarm_ns) {
        loop->alarm_ns = timer->deadline_ns;
        if (!pthread_equal(pthread_self(), loop->thread))
            rp__flag_set(&loop->wake, true);
    }
}

void rp__timer_stop(struct rp__timer *timer)
{
    rp__list_remove(&timer->node);
}

static void fire_timers(struct rp__loop *loop)
{
    if (loop->alarm_ns == RP__NEVER)
        return;
    const uint64_t now = rp__now_ns();
    if (now < loop->alarm_ns)
        return;
    struct rp__timer *timer = earliest_timer(loop);
    for (; timer != NULL && timer->deadline_ns <= now; timer = earliest_timer(loop)) {
        rp__list_remove(&timer->node);
        timer->fire(timer);
    }
    loop->alarm_ns = timer != NULL ? timer->deadline_ns : RP__NEVER;
}

static int control(struct rp__loop *loop, int operation, struct rp__watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};
    return epoll_ctl(loop->watches_fd, operation, watch->fd, &event);
}

rp_status rp__loop_watch(struct rp__loop *loop, struct rp__watch *watch, uint32_t epoll_events)
{
    if (control(loop, EPOLL_CTL_ADD, watch, epoll_events) != 0)
        return rp__fail_errno(errno, "cannot watch descriptor %d", watch->fd);
    return RP_OK;
}

void rp__loop_rewatch(struct rp__loop *loop, struct rp__watch *watch, uint32_t epoll_events)
{
    control(loop, EPOLL_CTL_MOD, watch, epoll_events);
}

void rp__loop_unwatch(struct rp__loop *loop, struct rp__watch *watch)
{
    control(loop, EPOLL_CTL_DEL, watch, 0);
    for (int i = 0; i < loop->batch_count; i++) {
        if (loop->batch[i].data.ptr == watch)
            loop->batch[i].data.ptr = NULL;
    }
}

static void take_turn(struct rp__loop *loop)
{
    loop->batch_count = epoll_wait(loop->watches_fd, loop->batch, BATCH_MAX, 0);
    for (int i = 0; i < loop->batch_count && !loop->stopping; i++) {
        struct rp__watch *watch = loop->batch[i].data.ptr;
        if (watch != NULL)
            watch->ready(watch, loop->batch[i].events);
    }
    loop->batch_count = 0;
}

static bool await_event(struct rp__loop *loop, int epoll_fd, int timeout_ms)
{
    struct epoll_event ignored;
    pthread_mutex_unlock(loop->mutex);
    const int count = epoll_wait(epoll_fd, &ignored, 1, timeout_ms);
    pthread_mutex_lock(loop->mutex);
    return count > 0;
}

static void set_stand_in(struct rp__loop *loop, bool present)
{
    struct epoll_event event = {.events = present ? 0 : EPOLLIN};
    loop->has_stand_in = present;
    epoll_ctl(loop->sleep_fd, EPOLL_CTL_MOD, loop->watches_fd, &event);
}

void rp__loop_stand_in(struct rp__loop *loop, bool (*done)(const void *subject),
                       const void *subject)
{
    if (done(subject) || loop->has_stand_in || !rp__spin_is_due(&loop->stand_ins))
        return;
    const struct rp__saved_error before = rp__save_error();
    const uint64_t until_ns = rp__now_ns() + STAND_IN_NS;
    bool in_time = true;
    set_stand_in(loop, true);
    /* No sched_yield(): on a busy core it gives away a whole time slice. */
    for (take_turn(loop); !done(subject) && in_time; in_time = rp__now_ns() < until_ns)
        if (await_event(loop, loop->watches_fd, 0))
            take_turn(loop);
    set_stand_in(loop, false);
    /* One at a time: with the peer on the same core, every other attempt seems to pay. */
    if (in_time)
        rp__spin_forgive(&loop->stand_ins, 1);
    else
        rp__spin_missed(&loop->stand_ins);
    rp_fail(RP_OK, "%s", before.text);
}

static void *serve(void *argument)
{
    struct rp__loop *loop = argument;
    pthread_mutex_lock(loop->mutex);
    while (!loop->stopping) {
        await_event(loop, loop->sleep_fd, rp__timeout_until(loop->alarm_ns));
        rp__flag_set(&loop->wake, false);
        take_turn(loop);
        if (!loop->stopping)
            fire_timers(loop);
    }
    pthread_mutex_unlock(loop->mutex);
    return NULL;
}

static void free_loop(struct rp__loop *loop)
{
    rp__flag_close(&loop->wake);
    if (loop->sleep_fd >= 0)
        close(loop->sleep_fd);
    if (loop->watches_fd >= 0)
        close(loop->watches_fd);
    free(loop);
}

static rp_status open_epoll_sets(struct rp__loop *loop)
{
    loop->watches_fd = -1;
    const rp_status status = rp__flag_open_in_epoll(&loop->wake, &loop->sleep_fd);
    if (status != RP_OK)
        return status;
    struct epoll_event event = {.events = EPOLLIN};
    loop->watches_fd = epoll_create1(EPOLL_CLOEXEC);
    if (loop->watches_fd < 0 ||
        epoll_ctl(loop->sleep_fd, EPOLL_CTL_ADD, loop->watches_fd, &event) != 0)
        return rp__fail_errno(errno, "cannot create an epoll set");
    return RP_OK;
}

rp_status rp__loop_start(pthread_mutex_t *mutex, const char *thread_name, struct rp__loop **loop)
{
    struct rp__loop *made = calloc(1, sizeof(*made));
    if (made == NULL)
        return rp__fail_errno(ENOMEM, "cannot allocate the loop of thread %s", thread_name);
    made->mutex = mutex;
    made->alarm_ns = RP__NEVER;
    for (size_t lane = 0; lane < TIMER_LANES; lane++)
        rp__list_init(&made->lanes[lane]);

    rp_status status = open_epoll_sets(made);
    if (status == RP_OK)
        status = rp__thread_start(&made->thread, thread_name, serve, made);
    if (status != RP_OK) {
        free_loop(made);
        return status;
    }
    *loop = made;
    return RP_OK;
}

void rp__loop_stop(struct rp__loop *loop)
{
    pthread_mutex_lock(loop->mutex);
    loop->stopping = true;
    rp__flag_set(&loop->wake, true);
    pthread_mutex_unlock(loop->mutex);
    pthread_join(loop->thread, NULL);
    RP_LOG(RP_LOG_THREAD, "stopped a service thread");
    free_loop(loop);
}
