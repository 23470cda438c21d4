#include "msg/progress.h"

#define PORT_DOUBT_NS (500 * RP__NS_PER_MS)
/* Other channels' traffic can keep a call spinning, and it must still notice an interruption. */
#define INTERRUPT_CHECK_NS (8 * RP__NS_PER_MS)
/* A QP in the error state serves no new read, so a lent buffer waits only this long for one that a
 * stopped peer is in the middle of. A buffer that a read may land in must really be free. */
#define LENT_GRACE_NS (100 * RP__NS_PER_MS)
#define DRAIN_TIMEOUT_MS 10000
#define DEREGISTRATION_TIMEOUT_MS 50

RP__COLD static void on_failure(rp_channel *channel, rp_wc_status status)
{
    /* Soft-RoCE says this of an interface that is going down, before its port's state does. */
    if (status == RP_WC_LOC_QP_OP_ERR)
        channel->conn->teardown.port_in_doubt_until_ns = rp__now_ns() + PORT_DOUBT_NS;
    if (status == RP_WC_FLUSH_ERR || !channel->conn->established)
        rp__channel_doubt_path(channel, rp_wc_status_text(status));
    else
        rp__channel_lose_path(channel, rp_wc_status_text(status));
}

RP__INLINE void complete(const rp_hub *hub, const rp_wc *wc)
{
    struct rp__connection *conn = rp__connection_of(hub, wc);
    rp_channel *channel = conn != NULL ? conn->channel : NULL;
    if (RP__UNLIKELY(channel == NULL))
        return;
    if (RP__UNLIKELY(wc->status != RP_WC_SUCCESS)) {
        on_failure(channel, wc->status);
        return;
    }
    if ((wc->id & RP__ID_SEND) == 0) {
        /* A write with immediate leaves the buffer untouched: it is a frame of no bytes. */
        rp__frames_on_receive(channel, rp__id_number(wc->id),
                              wc->opcode == RP_WC_RECV ? wc->length : 0);
    } else {
        /* The id holds only the low bits of the count, and may be older than one already seen. */
        const uint32_t behind = rp__id_number((conn->posted << RP__ID_NUMBER_SHIFT) -
                                              (rp__id_number(wc->id) << RP__ID_NUMBER_SHIFT));
        conn->completed = conn->posted - RP__MIN(behind, conn->posted - conn->completed);
        if ((wc->id & RP__ID_READ) != 0)
            rp__channel_on_read(channel);
    }
    if (RP__UNLIKELY(rp__channel_has_waiters(channel)))
        rp__channel_advance(channel);
}

bool rp__context_handle(struct rp__hub_context *context, const rp_wc *wcs, int count)
{
    context->batch = count > 0 ? RP__POLL_BATCH : 1;
    if (RP__UNLIKELY(count < 0))
        rp__context_mark_broken(context);
    for (int i = 0; i < count; i++)
        complete(context->hub, &wcs[i]);
    return count > 0;
}

bool rp__context_poll(struct rp__hub_context *context, bool arm)
{
    rp_wc wcs[RP__POLL_BATCH];
    const int count = arm ? rp_cq_wait(context->cq, wcs, RP__POLL_BATCH, 0)
                          : rp_cq_poll(context->cq, wcs, context->batch);
    return rp__context_handle(context, wcs, count);
}

rp_status rp__call_wait_slow(struct rp__call *call, struct rp__wait_queue *queue)
{
    rp_hub *hub = call->hub;
    const uint64_t before_ns = call->now_ns;
    RP__TRY(rp__call_read_clock(call));
    if (call->heard || before_ns == 0)
        call->spin_until_ns = call->now_ns + hub->spin_ns;
    call->heard = false;
    call->polls = 0;
    if ((hub->spin_ns == 0 || call->now_ns >= call->spin_until_ns + call->expect_ns) &&
        !rp__hub_poll(hub, true))
        return rp__call_sleep(call, queue);
    if (before_ns != 0 && before_ns / INTERRUPT_CHECK_NS != call->now_ns / INTERRUPT_CHECK_NS)
        return rp__call_check_interrupt(call, queue);
    if (atomic_load_explicit(&hub->contenders, memory_order_relaxed) > 0) {
        rp__call_leave(call);
        rp__hub_let_others_in(hub);
        rp__call_relock(call);
    }
    return RP_OK;
}

bool rp__await_memory(rp_channel *channel, struct rp__call *call, struct rp__countdown *limit)
{
    if (limit->step_ns == 0)
        rp__countdown_start(limit, channel->hub->attr.failover_ms * RP__NS_PER_MS, rp__now_ns());
    if (rp__countdown_expired(limit, rp__now_ns()))
        return false;
    rp__channel_advance(channel);
    rp__call_restart_uninterruptible(call, RP__MEMORY_RETRY_MS);
    while (rp__call_wait(call, &channel->waiters) == RP_OK)
        continue;
    return true;
}

/* When a lent buffer has waited long enough. */
static uint64_t lent_until_ns(const rp_channel *channel, const struct rp__rendezvous *rendezvous)
{
    const uint64_t stopped_at_ns = rendezvous->exposed_by->teardown.stopped_at_ns;
    const bool known = rendezvous == &channel->lending && stopped_at_ns != 0;
    return known ? stopped_at_ns + LENT_GRACE_NS : RP__NEVER;
}

static void await_drain(rp_channel *channel, struct rp__call *call,
                        struct rp__rendezvous *rendezvous)
{
    struct rp__countdown limit;
    rp__countdown_start(&limit, DRAIN_TIMEOUT_MS * RP__NS_PER_MS, rp__now_ns());
    rp__call_restart_uninterruptible(call, RP_FOREVER);
    while (rendezvous->exposed_by != NULL && rp__now_ns() < lent_until_ns(channel, rendezvous)) {
        if (rp__countdown_expired(&limit, rp__now_ns())) {
            rp__channel_fail(channel, RP_ERR_BUSY, "the device did not end a read within %d ms",
                             DRAIN_TIMEOUT_MS);
            break;
        }
        call->wake_ns = RP__MIN(rp__countdown_due(&limit), lent_until_ns(channel, rendezvous));
        rp__call_sleep(call, &channel->waiters);
    }
    /* The buffer is the caller's now, so a later transfer has nothing to wait for. */
    rendezvous->exposed_by = NULL;
}

void rp__rendezvous_stop(rp_channel *channel, struct rp__call *call,
                         struct rp__rendezvous *rendezvous, uint64_t due_ns)
{
    const uint64_t grace_ends_ns = rendezvous->moving_since_ns + RP__READ_GRACE_MS * RP__NS_PER_MS;
    const uint64_t until_ns = due_ns != 0 ? RP__MIN(grace_ends_ns, due_ns) : grace_ends_ns;
    rp__call_restart_uninterruptible(call, rp__timeout_until(until_ns));
    while (rendezvous->phase == RP__PHASE_MOVING && rp__call_wait(call, &channel->waiters) == RP_OK)
        continue;
    if (rendezvous->phase == RP__PHASE_MOVING) {
        rendezvous->overran = true;
        rp__channel_revoke(channel);
    }
}

void rp__rendezvous_end_slow(rp_channel *channel, struct rp__call *call,
                             struct rp__rendezvous *rendezvous, uint64_t due_ns)
{
    struct rp__pin *pin = &rendezvous->pin;
    rp__rendezvous_stop(channel, call, rendezvous, due_ns);
    if (rendezvous->exposed_by != NULL)
        await_drain(channel, call, rendezvous);
    rp__call_restart_uninterruptible(call, DEREGISTRATION_TIMEOUT_MS);
    pin->has_helper = true;
    rp__unpin(pin);
    while (pin->registration != NULL &&
           (rp__pin_help(pin, call) || rp__call_sleep(call, &channel->waiters) == RP_OK))
        continue;
    rp__pin_abandon(pin, NULL);
}
