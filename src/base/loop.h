/* A service thread that runs descriptor and timer callbacks under one mutex, and sleeps when idle.
 *
 * Call everything but start, stop and rewatch with that mutex held. Once a watch or timer has been
 * removed its callback does not run, so its owner can be freed at once, even from a callback.
 * A callback must not release the mutex. */
#ifndef RP_BASE_LOOP_H
#define RP_BASE_LOOP_H

#include <pthread.h>

#include <rdmaproxy/status.h>

#include "base/list.h"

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

/* For a thread about to sleep until a callback makes `done` true. It runs the descriptors'
 * callbacks itself for a moment first, which spares two wake-ups if the answer comes soon. As with
 * a condition, the mutex is released meanwhile, and `done` may still be false afterwards. */
void rp__loop_stand_in(struct rp__loop *loop, bool (*done)(const void *subject),
                       const void *subject);

/* One shot, rounded up to a millisecond; starting a pending timer moves it. Neither can fail. */
void rp__timer_start(struct rp__loop *loop, struct rp__timer *timer, uint64_t delay_ns);
void rp__timer_stop(struct rp__timer *timer);

/* Starts a joinable thread with every signal blocked. */
rp_status rp__thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                           void *argument);

#endif
