#include "core/loop.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <rdmaproxy/log.h>

#include "core/error.h"
#include "core/wait.h"

#define BATCH_MAX 64
#define TIMER_LANES 24
#define THREAD_NAME_MAX 16

struct rp__loop {
    pthread_mutex_t *mutex;
    pthread_t thread;
    int epoll_fd;
    struct rp__flag wake;
    bool stopping;
    /* A watch went while the thread slept, so what epoll returned may name freed memory. */
    bool batch_stale;
    int batch_count;
    struct epoll_event batch[BATCH_MAX];
    /* The thread looks at the timers by then. It is not put off when a timer stops, so that a run
     * of short-lived timers wakes the thread once. */
    uint64_t alarm_ns;
    uint64_t awake_until_ns;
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
    return epoll_ctl(loop->epoll_fd, operation, watch->fd, &event);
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
    loop->batch_stale = true;
    for (int i = 0; i < loop->batch_count; i++) {
        if (loop->batch[i].data.ptr == watch)
            loop->batch[i].data.ptr = NULL;
    }
}

void rp__loop_stay_awake(struct rp__loop *loop, uint64_t duration_ns)
{
    loop->awake_until_ns = rp__now_ns() + duration_ns;
}

static int await_events(struct rp__loop *loop, uint64_t awake_until_ns, int timeout_ms)
{
    while (timeout_ms != 0 && rp__now_ns() < awake_until_ns) {
        const int count = epoll_wait(loop->epoll_fd, loop->batch, BATCH_MAX, 0);
        if (count != 0)
            return count;
        sched_yield();
    }
    return epoll_wait(loop->epoll_fd, loop->batch, BATCH_MAX, timeout_ms);
}

static void gather_batch(struct rp__loop *loop)
{
    const int timeout_ms = rp__timeout_until(loop->alarm_ns);
    const uint64_t awake_until_ns = loop->awake_until_ns;
    loop->batch_stale = false;
    pthread_mutex_unlock(loop->mutex);
    int count = await_events(loop, awake_until_ns, timeout_ms);
    pthread_mutex_lock(loop->mutex);
    if (loop->batch_stale)
        count = epoll_wait(loop->epoll_fd, loop->batch, BATCH_MAX, 0);
    loop->batch_count = RP__MAX(count, 0);
    rp__flag_set(&loop->wake, false);
}

static void *serve(void *argument)
{
    struct rp__loop *loop = argument;
    pthread_mutex_lock(loop->mutex);
    while (!loop->stopping) {
        gather_batch(loop);
        for (int i = 0; i < loop->batch_count && !loop->stopping; i++) {
            struct rp__watch *watch = loop->batch[i].data.ptr;
            if (watch != NULL)
                watch->ready(watch, loop->batch[i].events);
        }
        loop->batch_count = 0;
        if (!loop->stopping)
            fire_timers(loop);
    }
    pthread_mutex_unlock(loop->mutex);
    return NULL;
}

static void free_loop(struct rp__loop *loop)
{
    rp__flag_close(&loop->wake);
    if (loop->epoll_fd >= 0)
        close(loop->epoll_fd);
    free(loop);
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

    rp_status status = rp__flag_open_in_epoll(&made->wake, &made->epoll_fd);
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
