/* A hub's state, its lock, and how calls wait. Functions need the lock unless they say otherwise.
 */
#ifndef RP_MSG_HUB_H
#define RP_MSG_HUB_H

#include "base/api.h"
#include "base/lock.h"
#include "base/wait.h"
#include "msg/context.h"
#include "msg/paths.h"

#define RP__HUB_EVENTS 64
/* A waiting call reads the clock only now and then. An empty poll is one unit of polls. */
#define RP__POLLS_PER_CLOCK_READ 128
#define RP__POLLS_PER_BATCH 16

/* Why the service thread woke. */
enum rp__wake_source {
    RP__WAKE_KICK,
    RP__WAKE_CQ,
    RP__WAKE_EVENT,
    RP__WAKE_LISTENER,
    RP__WAKE_COUNT
};

/* Where threads sleep until an object changes. */
struct rp__wait_queue {
    _Atomic uint32_t wakeups;
    uint32_t sleepers;
    bool needs_cqs; /* its sleepers count in the hub's */
};

struct rp_hub {
    struct rp__lock lock;
    _Atomic uint32_t contenders; /* a polling thread steps aside for them */
    _Atomic bool polled;         /* tells the service thread that the application is polling */
    struct rp__hub_context *contexts[RP_HUB_DEVICES_MAX]; /* null while the device is lost */
    struct rp__device_names devices;
    rp_hub_attr attr; /* with the defaults filled in, but for the threshold */
    uint64_t spin_ns;
    uint32_t hub_memory_threshold;
    uint32_t other_memory_threshold;

    /* While either is above 0, the CQs are kept armed. */
    uint32_t sleepers;
    uint32_t descriptors;

    struct rp__list channels;
    struct rp__list acceptors;
    struct rp__list regions;
    struct rp__list retired_contexts;
    struct rp__list stuck_pins;
    struct rp__range *region_tree;
    uint32_t channel_count;
    bool may_shrink; /* max_channels is a default, and the hub is still being opened */

    pid_t process;
    pthread_t thread;
    bool has_thread;
    bool stopping;
    bool serving; /* the thread has the lock, and needs no kick */
    int epoll_fd;
    struct rp__flag kick;
    rp_event_queue *device_events;
    uint64_t due_ns;
    uint64_t tidy_at_ns;
    bool had_traffic;     /* there may have been traffic since the channels were last watched */
    uint64_t watch_at_ns; /* 0 while nothing needs watching */
    uint64_t lost_at_ns[RP_HUB_DEVICES_MAX];
    uint64_t reopen_at_ns[RP_HUB_DEVICES_MAX];

    struct rp__wait_queue event_waiters;
    struct rp__flag event_flag;
    uint32_t events_taken;
    uint32_t events_raised;
    uint32_t events_dropped;
    rp_hub_event events[RP__HUB_EVENTS];
};

/* One public call's hold on a hub, and its progress towards its timeout. */
struct rp__call {
    rp_hub *hub;
    rp__lock_hold hold;
    int timeout_ms;
    uint32_t polls; /* since the clock was read */
    bool heard;     /* likewise */
    /* The clock is first read once a call has waited a little; until then these are 0. */
    uint64_t now_ns;
    uint64_t deadline_ns;
    uint64_t spin_until_ns;
    /* The caller's hints for the next step: wake by then, and expect an answer after this long. */
    uint64_t wake_ns;
    uint64_t expect_ns;
};

/* Without the lock, which a forked child may find held for ever: refuses such a child, whose calls
 * would act on descriptors and rings that it shares with its parent. */
rp_status rp__hub_check_process(const rp_hub *hub);
void rp__hub_lock_contended(rp_hub *hub);

__attribute__((nonnull)) RP__INLINE rp__lock_hold rp__hub_lock(rp_hub *hub)
{
    rp__lock_hold hold = rp__lock_try_biased(&hub->lock);
    if (RP__UNLIKELY(hold == NULL))
        rp__hub_lock_contended(hub);
    return hold;
}

RP__INLINE void rp__call_relock(struct rp__call *call)
{
    call->hold = rp__hub_lock(call->hub);
}

RP__INLINE struct rp__call rp__call_enter(rp_hub *hub, int timeout_ms)
{
    struct rp__call call = {.hub = hub, .timeout_ms = timeout_ms};
    rp__call_relock(&call);
    return call;
}

RP__INLINE void rp__call_leave(struct rp__call *call)
{
    rp__unlock(&call->hub->lock, call->hold);
}

/* Starts the call's wait afresh. */
RP__INLINE void rp__call_restart(struct rp__call *call, int timeout_ms)
{
    *call = (struct rp__call){.hub = call->hub, .hold = call->hold, .timeout_ms = timeout_ms};
}

/* The slow part of rp__call_wait(): the clock, other threads and sleep. */
bool rp__call_wait_slow(struct rp__call *call, struct rp__wait_queue *waiters);
/* Like rp__call_wait(), for what the service thread alone brings about. It does not poll, so a
 * thread that waits for hours costs the data path nothing. */
bool rp__call_sleep(struct rp__call *call, struct rp__wait_queue *waiters);
/* Without the lock: lets the threads that wait for it go first. */
void rp__hub_let_others_in(rp_hub *hub);
void rp__wake_sleepers(rp_hub *hub, struct rp__wait_queue *waiters);

RP__INLINE void rp__wake(rp_hub *hub, struct rp__wait_queue *waiters)
{
    if (RP__UNLIKELY(waiters->sleepers > 0))
        rp__wake_sleepers(hub, waiters);
}

/* rp__context_poll() on every context. */
RP__INLINE bool rp__hub_poll(rp_hub *hub, bool arm)
{
    bool any = false;
    for (uint32_t i = 0; i < hub->devices.count; i++) {
        if (RP__LIKELY(hub->contexts[i] != NULL))
            any |= rp__context_poll(hub->contexts[i], arm);
    }
    return any;
}

RP__INLINE bool rp__call_may_spin(const struct rp__call *call)
{
    return call->timeout_ms != 0 && call->hub->spin_ns != 0;
}

/* Whether the call has polled every context, and will do so again before it next reads the clock.
 */
RP__INLINE bool rp__call_is_spinning(const struct rp__call *call)
{
    return call->polls > 0 && call->polls < RP__POLLS_PER_CLOCK_READ - 1;
}

RP__INLINE void rp__call_note_completions(struct rp__call *call)
{
    call->heard = true;
    call->polls += RP__POLLS_PER_BATCH;
}

/* Makes progress, or sleeps until the waiters wakeups; it may let go of the lock meanwhile. The
 * caller then looks at its condition again. False once the time has run out. */
RP__INLINE bool rp__call_wait(struct rp__call *call, struct rp__wait_queue *waiters)
{
    rp_hub *hub = call->hub;
    if (RP__UNLIKELY(call->polls >= RP__POLLS_PER_CLOCK_READ))
        return rp__call_wait_slow(call, waiters);
    atomic_store_explicit(&hub->polled, true, memory_order_relaxed);
    if (rp__hub_poll(hub, false))
        rp__call_note_completions(call);
    else
        call->polls += rp__call_may_spin(call) ? 1 : RP__POLLS_PER_CLOCK_READ;
    return true;
}

/* The first device that is not lost; null, with the sentence set, if all are. */
struct rp__hub_context *rp__hub_any_context(const rp_hub *hub);

/* These two take the lock themselves. */
rp_status rp__service_start(rp_hub *hub);
void rp__service_stop(rp_hub *hub);
/* Has the service thread run its timers no later than `when_ns`; 0 is now. */
void rp__hub_schedule(rp_hub *hub, uint64_t when_ns);
rp_status rp__hub_watch(rp_hub *hub, int fd, enum rp__wake_source wake);
void rp__hub_unwatch(rp_hub *hub, int fd);
/* When to try again something that has been failing since `since_ns`. */
uint64_t rp__retry_time(uint64_t now_ns, uint64_t since_ns);

void rp__hub_raise(rp_hub *hub, rp_hub_event_type type, uint64_t channel_id, uint32_t device,
                   const char *format, ...) RP__PRINTF(5, 6);

#endif
