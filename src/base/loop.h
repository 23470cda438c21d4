/* An event loop: descriptor and timer callbacks that run under one lock.
 *
 * Hold that lock for every call, except where one says otherwise. Once a watch or timer has been
 * removed its callback does not run, so its owner can be freed at once, even from a callback. */
#ifndef RP_BASE_LOOP_H
#define RP_BASE_LOOP_H

#include "base/list.h"
#include "base/thread.h"
#include "base/wait.h"

struct rp__loop;

struct rp__watch {
    int fd;
    void (*ready)(struct rp__watch *watch, uint32_t epoll_events);
};

/* Set `fire`, and zero the rest. */
struct rp__timer {
    void (*fire)(struct rp__timer *timer);
    uint64_t deadline_ns;
    struct rp__countdown countdown;
    /* Its place in the loop's pairing heap. `link` is the pointer that points here, if any. */
    struct rp__timer **link;
    struct rp__timer *child;
    struct rp__timer *sibling;
};

/* A loop with a thread of its own, whose lock is `mutex`. Its callbacks must neither sleep nor
 * release the mutex. Call these two without the mutex; stopping also frees the loop. */
rp_status rp__loop_start(pthread_mutex_t *mutex, const char *thread_name, struct rp__loop **loop);
void rp__loop_stop(struct rp__loop *loop);

/* A loop that its owner drives from one thread, under a lock of the owner's choice: dispatch, take
 * the timeout, unlock, sleep. Its callbacks may release the lock and take it again. */
rp_status rp__loop_open(struct rp__loop **loop);
void rp__loop_close(struct rp__loop *loop);
/* Runs the callbacks of ready watches, and then those of due timers. */
void rp__loop_dispatch(struct rp__loop *loop);
/* Milliseconds until a timer may be due, or -1. */
int rp__loop_timeout(const struct rp__loop *loop);
/* Call it unlocked. True if a watch is ready, an earlier timer was started or the loop was woken.
 */
bool rp__loop_sleep(struct rp__loop *loop, int timeout_ms);
/* Ends the current or the next sleep. */
void rp__loop_wake(struct rp__loop *loop);

/* Level-triggered, unless the events include EPOLLET. Rewatching needs no lock. Unwatch a
 * descriptor before closing it, since another thread may reuse its number. */
rp_status rp__loop_watch(struct rp__loop *loop, struct rp__watch *watch, uint32_t epoll_events);
void rp__loop_rewatch(struct rp__loop *loop, struct rp__watch *watch, uint32_t epoll_events);
void rp__loop_unwatch(struct rp__loop *loop, struct rp__watch *watch);

/* For a thread about to sleep until a callback of a loop from rp__loop_start() makes `done` true.
 * It runs the descriptors' callbacks itself for a moment first, which spares two wake-ups if the
 * answer comes soon. As in a condition wait, the mutex is released meanwhile, and `done` may still
 * be false afterwards. */
void rp__loop_spin_until(struct rp__loop *loop, bool (*done)(const void *subject),
                         const void *subject);

/* One shot, rounded up to a millisecond; starting a pending timer moves it. These cannot fail, and
 * take amortised logarithmic time. */
void rp__timer_start(struct rp__loop *loop, struct rp__timer *timer, uint64_t delay_ns);
/* For a time limit on a peer: the delay runs as a struct rp__countdown does. */
void rp__timer_start_countdown(struct rp__loop *loop, struct rp__timer *timer, uint64_t delay_ns);
void rp__timer_stop(struct rp__timer *timer);

static inline bool rp__timer_pending(const struct rp__timer *timer)
{
    return timer->link != NULL;
}

#endif
