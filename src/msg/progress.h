/* Polling a hub's CQs, and how a call waits for traffic: it polls for a while, then arms the CQs
 * and sleeps. Only the hub's thread sleeps on devices, and it wakes the caller whose channel has
 * changed. Everything here needs the hub's lock. */
#ifndef RP_MSG_PROGRESS_H
#define RP_MSG_PROGRESS_H

#include "msg/frames.h"

/* A waiting call reads the clock only now and then. A batch of completions counts as many polls. */
#define RP__POLLS_PER_CLOCK_READ 128
#define RP__POLLS_PER_BATCH 16

/* Handles the result of a poll of the context's CQ, and says whether there were any completions. */
bool rp__context_handle(struct rp__hub_context *context, const rp_wc *wcs, int count);
/* Polls and handles one batch. If it was asked to arm and there were no completions, the CQ's
 * descriptor will wake the hub's thread. */
bool rp__context_poll(struct rp__hub_context *context, bool arm);

RP__INLINE bool rp__hub_poll(rp_hub *hub, bool arm)
{
    bool any = false;
    for (uint32_t i = 0; i < hub->names.count; i++) {
        if (RP__LIKELY(hub->contexts[i] != NULL))
            any |= rp__context_poll(hub->contexts[i], arm);
    }
    return any;
}

/* Begins a call on the data path. */
RP__INLINE struct rp__call rp__call_enter(rp_hub *hub, int timeout_ms)
{
    return (struct rp__call){.hub = hub, .hold = rp__hub_lock(hub), .timeout_ms = timeout_ms};
}

RP__INLINE void rp__call_leave(struct rp__call *call)
{
    rp__hub_unlock(call->hub, call->hold);
}

RP__INLINE void rp__call_relock(struct rp__call *call)
{
    call->hold = rp__hub_lock(call->hub);
}

RP__INLINE bool rp__call_may_spin(const struct rp__call *call)
{
    return call->timeout_ms != 0 && call->hub->spin_ns != 0;
}

/* Whether the call has polled every CQ, and will do so again before it next reads the clock. */
RP__INLINE bool rp__call_is_spinning(const struct rp__call *call)
{
    return call->polls > 0 && call->polls < RP__POLLS_PER_CLOCK_READ - 1;
}

RP__INLINE void rp__call_note_completions(struct rp__call *call)
{
    call->heard = true;
    call->polls += RP__POLLS_PER_BATCH;
}

/* The slow part of rp__call_wait(): the clock, other threads and sleep. */
rp_status rp__call_wait_slow(struct rp__call *call, struct rp__wait_queue *queue);

/* Polls, or sleeps until the queue is woken, and may release the lock meanwhile. On RP_OK the
 * caller looks at its condition again. Other results are as for rp__call_sleep(). */
RP__INLINE rp_status rp__call_wait(struct rp__call *call, struct rp__wait_queue *queue)
{
    rp_hub *hub = call->hub;
    if (RP__UNLIKELY(call->polls >= RP__POLLS_PER_CLOCK_READ))
        return rp__call_wait_slow(call, queue);
    atomic_store_explicit(&hub->polled, true, memory_order_relaxed);
    if (rp__hub_poll(hub, false))
        rp__call_note_completions(call);
    else
        call->polls = rp__call_may_spin(call) ? call->polls + 1 : RP__POLLS_PER_CLOCK_READ;
    return RP_OK;
}

/* One step of a send's or a receive's wait. `cancels` is the direction's count from when the call
 * began. */
RP__INLINE rp_status rp__channel_wait(rp_channel *channel, struct rp__call *call,
                                      rp_direction direction, uint32_t cancels)
{
    if (RP__UNLIKELY(channel->cancels[direction] != cancels))
        return RP_ERR_CANCELED;
    return rp__call_wait(call, &channel->waiters);
}

/* For a call that cannot return, because it has no reserve and there is no memory for a copy of its
 * half-moved message. It lets the channel work for a moment, and restarts the call. False once the
 * shortage has lasted for `failover_ms`, as counted in `limit`, which starts zeroed. */
bool rp__await_memory(rp_channel *channel, struct rp__call *call, struct rp__countdown *limit);

/* For a transfer that has been paused: lets a read that is under way finish, within its grace and
 * by `due_ns` unless that is 0, or else revokes it. It may release the lock and restart the call.
 */
void rp__rendezvous_stop(rp_channel *channel, struct rp__call *call,
                         struct rp__rendezvous *rendezvous, uint64_t due_ns);

void rp__rendezvous_end_slow(rp_channel *channel, struct rp__call *call,
                             struct rp__rendezvous *rendezvous, uint64_t due_ns);

/* Like rp__rendezvous_stop(), and then waits until no device can touch the buffer. */
RP__INLINE void rp__rendezvous_end(rp_channel *channel, struct rp__call *call,
                                   struct rp__rendezvous *rendezvous, uint64_t due_ns)
{
    if (rendezvous->phase == RP__PHASE_MOVING || rendezvous->exposed_by != NULL ||
        rendezvous->pin.registration != NULL)
        rp__rendezvous_end_slow(channel, call, rendezvous, due_ns);
    rendezvous->pin.has_helper = false;
}

/* send.c and receive.c. These two end a transfer as a timeout does, and give `status` if it came to
 * nothing. They may release the lock. */
int rp__send_conclude(rp_channel *channel, struct rp__call *call, rp_status status);
int rp__receive_conclude(rp_channel *channel, struct rp__call *call, rp_status status);

/* started.c. The first cancels the started transfers that wait for their turn. The second also ends
 * the current one as a timeout would, and may release the lock. */
void rp__started_cancel_waiting(rp_channel *channel, rp_direction direction);
void rp__started_cancel(rp_channel *channel, struct rp__call *call, rp_direction direction);

/* control.c. It takes the lock itself. */
rp_status rp__channel_connect(rp_hub *hub, const char *paths, bool is_stream, rp_channel **channel,
                              int timeout_ms);

#endif
