/* A service thread that runs descriptor and timer callbacks under one mutex, and sleeps when idle.
 *
 * Call everything but start, stop and rewatch with that mutex held. Once a watch or timer has been
 * removed its callback does not run, so its owner can be freed at once, even from a callback. */
#ifndef RP_CORE_LOOP_H
#define RP_CORE_LOOP_H

#include <pthread.h>

#include <rdmaproxy/status.h>

#include "core/list.h"

struct rp__loop;

struct rp__watch {
    int fd;
    void (*ready)(struct rp__watch *watch, uint32_t epoll_events);
};

struct rp__timer {
    void (*fire)(struct rp__timer *timer);
    uint64_t deadline_ns;
    struct rp__list node; /* linked while it is pending */
};

rp_status rp__loop_start(pthread_mutex_t *mutex, const char *thread_name, struct rp__loop **loop);
/* Joins the thread and frees the loop. */
void rp__loop_stop(struct rp__loop *loop);

/* Level-triggered. */
rp_status rp__loop_watch(struct rp__loop *loop, struct rp__watch *watch, uint32_t epoll_events);
void rp__loop_rewatch(struct rp__loop *loop, struct rp__watch *watch, uint32_t epoll_events);
void rp__loop_unwatch(struct rp__loop *loop, struct rp__watch *watch);

/* Polls instead of sleeping for this long, when the next event is likely sooner than a wake-up. */
void rp__loop_stay_awake(struct rp__loop *loop, uint64_t duration_ns);

/* One shot, rounded up to a millisecond; starting a pending timer moves it. Neither can fail. */
void rp__timer_start(struct rp__loop *loop, struct rp__timer *timer, uint64_t delay_ns);
void rp__timer_stop(struct rp__timer *timer);

/* Starts a joinable thread with every signal blocked. */
rp_status rp__thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                           void *argument);

#endif
