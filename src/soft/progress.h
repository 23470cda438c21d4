/* Who does a domain's work, and when. The application does it while it polls, and the service
 * thread when the application is away. Everything here needs the domain's lock, unless it says
 * otherwise. */
#ifndef RP_SOFT_PROGRESS_H
#define RP_SOFT_PROGRESS_H

#include "soft/qp.h"

/* ---- responder.c: what arrives ---- */

void rp__soft_receive(struct soft_qp *qp);
void rp__soft_flush_receives(struct soft_qp *qp);

RP__INLINE bool soft_slot_is_ready(const struct soft_slot *slot, uint32_t position)
{
    return atomic_load_explicit(&slot->marker, memory_order_acquire) == soft_marker(position);
}

RP__INLINE bool soft_has_mail(const struct soft_qp *qp)
{
    const uint32_t position = qp->rx.position;
    return soft_slot_is_ready(soft_slot_at(qp->rx.ring, position), position);
}

/* ---- post.c and requester.c: starting requests ---- */

rp_status rp__soft_post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted);
/* Starts deferred requests, until one has to wait. */
void rp__soft_start_requests(struct soft_qp *qp);

/* ---- retire.c: finishing them ---- */

/* Completes what the acknowledgements seen so far cover. */
void rp__soft_retire(struct soft_qp *qp);
/* Reads the peer's progress, then retires. */
void rp__soft_fetch_acks(struct soft_qp *qp);
/* One poll's worth of work on a QP with requests outstanding. */
void rp__soft_advance(struct soft_qp *qp);
/* Kicks a peer that is not looking, and fails a request whose time is up. True if one may soon be.
 */
bool rp__soft_check_stall(struct soft_qp *qp, uint64_t now_ns);
void rp__soft_flush_sends(struct soft_qp *qp, rp_wc_status first);

RP__INLINE bool soft_has_outstanding(const struct soft_qp *qp)
{
    return qp->sq.completed != qp->sq.tail;
}

/* Reading the peer's progress takes the line from it. So a QP that nobody waits for, or that
 * expects a reply to carry the acknowledgement, first lets this many polls pass. */
#define SOFT_PATIENT_PASSES 256U

/* Counts the pass if it is not. */
RP__INLINE bool soft_advance_is_due(struct soft_qp *qp)
{
    const struct soft_send_queue *sq = &qp->sq;
    const bool awaited = !qp->tx.expects_reply && (int32_t)(sq->signaled_tail - sq->completed) > 0;
    if (awaited || sq->sent != sq->tail || qp->tx.fetches != 0 ||
        qp->tx.idle_passes >= SOFT_PATIENT_PASSES)
        return true;
    qp->tx.idle_passes++;
    return false;
}

/* ---- bells.c: getting a peer's attention ---- */

enum soft_news { SOFT_NEWS_MESSAGE, SOFT_NEWS_ACK };

void rp__soft_notify(struct soft_qp *qp, enum soft_news news);
void rp__soft_kick(struct soft_qp *qp);
/* Without any lock. */
void rp__soft_wake_sleepers(struct soft_domain_slot *slot);
/* Hands every rung QP of the device to its domain, and activates those of this one. */
void rp__soft_answer_bells(struct soft_domain *domain);

/* These two follow publishing something that a bound QP's peer may be asleep for. */
RP__INLINE bool soft_peer_may_sleep(const struct soft_qp *qp)
{
    atomic_signal_fence(memory_order_seq_cst);
    return atomic_load_explicit(&qp->mailbox->wake, memory_order_relaxed) != SOFT_WAKE_NEVER;
}

RP__INLINE void soft_notify(struct soft_qp *qp, enum soft_news news)
{
    if (RP__UNLIKELY(soft_peer_may_sleep(qp)))
        rp__soft_notify(qp, news);
}

/* After taking messages. The peer may be asleep for this. */
RP__INLINE void soft_publish_progress(struct soft_qp *qp)
{
    atomic_store_explicit(&qp->mailbox->consumed, qp->rx.position, memory_order_release);
    qp->tx.expects_reply = true;
}

RP__INLINE void soft_acknowledge(struct soft_qp *qp)
{
    soft_publish_progress(qp);
    soft_notify(qp, SOFT_NEWS_ACK);
}

/* For the acknowledgement that rode on a message. */
RP__INLINE void soft_take_ack(struct soft_qp *qp, uint32_t ack)
{
    struct soft_transmitter *tx = &qp->tx;
    if (soft_has_outstanding(qp) && ack != tx->acked &&
        ack - tx->acked <= tx->position - tx->acked) {
        tx->acked = ack;
        tx->idle_passes = 0;
        rp__soft_retire(qp);
    }
}

/* The same for a reply that covers all that was sent, when none of that asks for more than to be
 * forgotten. False, with nothing done, in any other case. */
RP__INLINE bool soft_take_full_ack(struct soft_qp *qp, uint32_t ack)
{
    struct soft_transmitter *tx = &qp->tx;
    struct soft_send_queue *sq = &qp->sq;
    const uint32_t tail = sq->tail;
    if (ack != tx->position || sq->sent != tail || tx->staged_head != tx->staged_tail ||
        (int32_t)(sq->signaled_tail - sq->completed) > 0)
        return false;
    tx->acked = ack;
    tx->idle_passes = 0;
    sq->completed = sq->signaled_tail = tail;
    return true;
}

/* ---- tick.c: the service thread's check on domains with work outstanding ---- */

/* These two with the device's mutex instead. */
rp_status rp__soft_tick_open(struct soft_device *device);
void rp__soft_tick_close(struct soft_device *device);
void rp__soft_start_ticking(struct soft_domain *domain);
/* With the bell mutex instead. */
void rp__soft_tick_soon(struct soft_domain *domain, uint64_t delay_ns);

RP__INLINE void soft_keep_ticking(struct soft_domain *domain)
{
    if (RP__UNLIKELY(!domain->ticking))
        rp__soft_start_ticking(domain);
}

/* ---- progress.c ---- */

/* Makes polls look at the QP. */
void rp__soft_activate(struct soft_qp *qp);
/* After a post that left work outstanding, if the domain is not simply being polled. */
void rp__soft_follow_up(struct soft_qp *qp);
/* Takes what has arrived and what has been acknowledged, before the QP stops listening. */
void rp__soft_catch_up(struct soft_qp *qp);
void rp__soft_attend_fully(struct soft_domain *domain);
/* Does all work there is, and asks peers to ring for more. */
void rp__soft_settle(struct soft_domain *domain);
/* Stands in for an application that is away. True if a request may soon time out. */
bool rp__soft_serve(struct soft_domain *domain);
/* After the service thread has changed something about one QP. */
void rp__soft_serve_qp(struct soft_qp *qp);

static inline void soft_set_attention(struct soft_domain *domain, enum soft_attention attention)
{
    if (domain->attention == attention)
        return;
    domain->attention = attention;
    atomic_store_explicit(&domain->slot->attention, attention, memory_order_relaxed);
}

RP__INLINE void soft_walk(struct soft_domain *domain)
{
    for (struct rp__list *node = domain->active.next; node != &domain->active; node = node->next) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, active_node);
        if (soft_has_mail(qp))
            rp__soft_receive(qp);
        if (soft_has_outstanding(qp) && soft_advance_is_due(qp))
            rp__soft_advance(qp);
    }
}

/* Whether walking the active QPs is all that the next poll has to do. */
RP__INLINE bool soft_poll_is_routine(const struct soft_domain *domain)
{
    const uint32_t news = atomic_load_explicit(domain->bell, memory_order_relaxed) |
                          atomic_load_explicit(&domain->chores, memory_order_relaxed);
    return news == 0 && domain->attention == SOFT_POLLING &&
           atomic_load_explicit(&domain->polls, memory_order_relaxed) + 1 != domain->next_sweep;
}

static inline void soft_sweep_soon(struct soft_domain *domain)
{
    domain->next_sweep = atomic_load_explicit(&domain->polls, memory_order_relaxed) + 1;
}

RP__INLINE void soft_count_poll(struct soft_domain *domain)
{
    atomic_store_explicit(&domain->polls,
                          atomic_load_explicit(&domain->polls, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

#endif
