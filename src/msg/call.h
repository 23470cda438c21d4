/* A public call's hold on its hub's lock, its timeout, and its sleep. progress.h adds the waits
 * that poll. */
#ifndef RP_MSG_CALL_H
#define RP_MSG_CALL_H

#include <rdmaproxy/hub.h>

#include "base/list.h"
#include "base/lock.h"

/* Where threads sleep until an object changes. A zeroed one is empty. */
struct rp__wait_queue {
    uint32_t sleepers;
    bool needs_cqs;       /* its sleepers count in the hub's */
    struct rp__list list; /* valid while there are sleepers */
};

struct rp__call {
    rp_hub *hub;
    rp__lock_hold hold;
    /* Runs under the lock if the thread is cancelled while it waits on `queue`. May be null. */
    void (*undo)(struct rp__call *call, struct rp__wait_queue *queue);
    int timeout_ms;
    uint16_t polls;       /* since the clock was read */
    bool heard;           /* likewise: whether a poll found anything */
    bool uninterruptible; /* by pthread_cancel() and rp_interrupt_on() */
    bool lacks_memory;    /* it is waiting for a reserve */
    /* The clock is first read once a call has waited a little; until then these are 0. */
    uint64_t now_ns;
    uint64_t deadline_ns;
    uint64_t spin_until_ns;
    /* The caller's hints for the next step: wake by then, and expect an answer after this long. */
    uint64_t wake_ns;
    uint64_t expect_ns;
};

/* Begins a control call: checks the process and the timeout, and takes the lock with
 * rp__hub_acquire(). */
rp_status rp__call_begin(struct rp__call *call, rp_hub *hub, int timeout_ms);
void rp__call_end(struct rp__call *call);

/* Takes the lock anew as rp__hub_acquire() does, for a function that releases it. Other threads may
 * get in between. */
void rp__call_drop_bias(struct rp__call *call);

/* Starts a new wait, for something that must happen before the call can return. */
static inline void rp__call_restart_uninterruptible(struct rp__call *call, int timeout_ms)
{
    *call = (struct rp__call){
        .hub = call->hub, .hold = call->hold, .timeout_ms = timeout_ms, .uninterruptible = true};
}

/* When the call must return, or a few milliseconds sooner; 0 if it has no timeout. */
static inline uint64_t rp__call_due_ns(const struct rp__call *call)
{
    if (call->timeout_ms < 0)
        return 0;
    return call->deadline_ns != 0
               ? call->deadline_ns
               : rp__coarse_now_ns() + (uint64_t)call->timeout_ms * RP__NS_PER_MS;
}

/* Updates `now_ns`. Gives RP_ERR_TIMEOUT, or RP_ERR_AGAIN for timeout 0, once the time has run
 * out, and sets no message. */
rp_status rp__call_read_clock(struct rp__call *call);
/* Releases the lock until the queue is woken, the call's time or `wake_ns` has come, or the thread
 * is interrupted. On RP_OK the caller looks at its condition again. It does not poll, so a thread
 * that waits for hours costs the data path nothing. */
rp_status rp__call_sleep(struct rp__call *call, struct rp__wait_queue *queue);
/* Likewise, but only finds out whether the thread has been cancelled or interrupted. */
rp_status rp__call_check_interrupt(struct rp__call *call, struct rp__wait_queue *queue);
/* Sets the message for a wait that ended with `status` while `nothing` had happened. */
rp_status rp__call_explain(const struct rp__call *call, rp_status status, const char *nothing);

void rp__wake_sleepers(rp_hub *hub, struct rp__wait_queue *queue);

RP__INLINE void rp__wake(rp_hub *hub, struct rp__wait_queue *queue)
{
    if (RP__UNLIKELY(queue->sleepers > 0))
        rp__wake_sleepers(hub, queue);
}

#endif
