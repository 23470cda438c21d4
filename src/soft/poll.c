/* Polling a CQ, which is also how the application does its domain's work. */
#include <string.h>

#include "soft/deliver.h"

/* A CQ that is never short of completions must still let the domain's other work through. */
#define POLLS_WITHOUT_PROGRESS 15U
#define WARM_ENTRIES 64U

static RP__COLD int refuse_poll(const struct soft_cq *cq)
{
    return rp_fail(RP_ERR_OVERRUN,
                   "cannot poll CQ %u: it overflowed its %u entries; create it with room for every "
                   "request that its QPs can have outstanding",
                   cq->base.object.id, cq->base.depth);
}

RP__INLINE uint32_t copy_out(struct soft_cq *cq, rp_wc *wcs, uint32_t max)
{
    const uint32_t head = cq->head;
    const uint32_t count = RP__MIN(cq->visible - head, max);
    for (uint32_t i = 0; i < count; i++) {
        const union soft_cqe *entry = &cq->entries[(head + i) & cq->mask];
        memcpy(&wcs[i], entry, SOFT_WC_PUBLIC_BYTES);
        memset((uint8_t *)&wcs[i] + SOFT_WC_PUBLIC_BYTES, 0, sizeof *wcs - SOFT_WC_PUBLIC_BYTES);
        *entry->private_part.released = entry->private_part.release_to;
    }
    cq->head = head + count;
    /* An empty CQ starts over, so that a deep one does not walk all of its memory. */
    if (RP__UNLIKELY((cq->head & cq->mask) >= WARM_ENTRIES) && cq->head == cq->tail)
        cq->head = cq->visible = cq->tail = (cq->head | cq->mask) + 1;
    return count;
}

RP__INLINE bool can_skip_cq(const struct soft_qp *qp, const struct soft_cq *cq)
{
    return qp->rx.quick && qp->base.attr.recv_cq == &cq->base && cq->head == cq->tail &&
           cq->alerts == 0;
}

/* If the QP has sent since its last mail, a reply is likely. Taking that line from the peer
 * overlaps with the work until then. */
RP__INLINE void prepare_reply(struct soft_qp *qp)
{
    const uint32_t position = qp->tx.position;
    if (position == qp->tx.position_at_delivery)
        return;
    rp__prefetch_for_write(soft_ring_slot(qp, position));
    qp->tx.position_at_delivery = position;
    for (uint32_t i = 1; RP__UNLIKELY(i <= qp->rx.more_slots); i++)
        rp__prefetch_for_write(soft_ring_slot(qp, position + 2 * i));
}

/* Like soft_walk(), but this CQ's receives go straight to the caller. */
RP__INLINE uint32_t walk_into(struct soft_domain *domain, struct soft_cq *cq, rp_wc *wcs,
                              uint32_t max)
{
    uint32_t count = 0;
    for (struct rp__list *node = domain->active.next; node != &domain->active; node = node->next) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, active_node);
        if (soft_has_mail(qp)) {
            prepare_reply(qp);
            const uint32_t delivered =
                can_skip_cq(qp, cq) ? rp__soft_deliver(qp, wcs + count, max - count) : 0;
            if (delivered != 0)
                *qp->rx.released = qp->rx.queue->head;
            else
                rp__soft_receive(qp);
            count += delivered;
        }
        if (soft_has_outstanding(qp) && soft_advance_is_due(qp))
            rp__soft_advance(qp);
        if (count == max) {
            /* The next poll starts with the next QP, so that none is starved. */
            if (node->next != &domain->active)
                rp__list_rotate_past(&domain->active, node);
            break;
        }
    }
    return count;
}

static RP__NOINLINE int poll_locked(struct soft_cq *cq, rp_wc *wcs, uint32_t max,
                                    rp__lock_hold hold)
{
    struct soft_domain *domain = soft_domain_of(&cq->member);
    uint32_t count = cq->visible != cq->head ? copy_out(cq, wcs, max) : 0;
    if (count < max || (++cq->skipped_polls & POLLS_WITHOUT_PROGRESS) == 0) {
        const bool routine = soft_poll_is_routine(domain);
        soft_count_poll(domain);
        if (RP__UNLIKELY(!routine))
            rp__soft_attend_fully(domain);
        else if (count < max)
            count += walk_into(domain, cq, wcs + count, max - count);
        else
            soft_walk(domain);
        if (count < max && cq->visible != cq->head)
            count += copy_out(cq, wcs + count, max - count);
    }
    const bool broken = cq->depth == 0 && count == 0;
    rp__unlock(&domain->lock, hold);
    return RP__UNLIKELY(broken) ? refuse_poll(cq) : (int)count;
}

static RP__NOINLINE int poll_contended(struct soft_cq *cq, rp_wc *wcs, uint32_t max)
{
    return poll_locked(cq, wcs, max, rp__soft_lock_contended(&cq->member).hold);
}

/* A failure lasts, so the next poll reports one that the `count` in hand hide. */
RP__INLINE int poll_for_more(struct soft_cq *cq, rp_wc *wcs, uint32_t max, rp__lock_hold hold,
                             uint32_t count)
{
    const int more = poll_locked(cq, wcs + count, max - count, hold);
    return (int)count + RP__MAX(more, 0);
}

/* Ends a poll that has put one message of `qp` into `wcs`. */
static RP__NOINLINE int poll_on(struct soft_cq *cq, rp_wc *wcs, uint32_t max, rp__lock_hold hold,
                                struct soft_qp *qp, uint32_t ack)
{
    soft_notify(qp, SOFT_NEWS_ACK);
    soft_take_ack(qp, ack);
    return poll_for_more(cq, wcs, max, hold, 1);
}

/* As poll_mail(), for what that cannot take. */
static RP__NOINLINE int poll_long_mail(struct soft_cq *cq, rp_wc *wcs, uint32_t max,
                                       rp__lock_hold hold, struct soft_qp *qp)
{
    const uint32_t count = rp__soft_deliver_long(qp, wcs, max);
    if (RP__UNLIKELY(count == 0))
        return poll_locked(cq, wcs, max, hold);
    *qp->rx.released = qp->rx.queue->head;
    if (count < max && (cq->visible != cq->head || soft_has_outstanding(qp)))
        return poll_for_more(cq, wcs, max, hold, count);
    soft_count_poll(soft_domain_of(&cq->member));
    rp__unlock_biased(hold);
    return (int)count;
}

/* For a domain's only active QP, which has mail in `slot`, and a CQ with nothing in it. Most of the
 * time from a message to its answer passes here. */
static RP__NOINLINE int poll_mail(struct soft_cq *cq, rp_wc *wcs, uint32_t max, rp__lock_hold hold,
                                  struct soft_qp *qp, const struct soft_slot *slot)
{
    struct soft_recv_queue *queue = qp->rx.queue;
    const struct soft_recv *recv = soft_recv_at(queue, queue->head);
    const struct soft_key *key =
        RP__LIKELY(queue->tail - queue->head > queue->limit) ? soft_region_of(qp, recv) : NULL;
    uint32_t position = qp->rx.position;
    if (RP__UNLIKELY(key == NULL) ||
        RP__UNLIKELY(!soft_take_short(qp, slot, &position, recv, key, wcs)))
        return poll_long_mail(cq, wcs, max, hold, qp);
    const uint32_t ack = atomic_load_explicit(&slot->ack, memory_order_relaxed);
    qp->rx.position = position;
    qp->rx.more_slots = 0;
    *qp->rx.released = ++queue->head;
    rp__count_traffic(&qp->base.counters.received, wcs->length);
    soft_publish_progress(qp);
    if (RP__UNLIKELY(soft_peer_may_sleep(qp)) || RP__UNLIKELY(!soft_take_full_ack(qp, ack)) ||
        (max > 1 && soft_has_mail(qp)))
        return poll_on(cq, wcs, max, hold, qp, ack);
    soft_count_poll(soft_domain_of(&cq->member));
    rp__unlock_biased(hold);
    return 1;
}

/* For a CQ with nothing in it. It calls nothing, and only jumps if it finds something. */
static RP__NOINLINE int poll_empty(struct soft_cq *cq, rp_wc *wcs, uint32_t max, rp__lock_hold hold)
{
    struct soft_domain *domain = soft_domain_of(&cq->member);
    if (RP__UNLIKELY(cq->depth == 0) || RP__UNLIKELY(!soft_poll_is_routine(domain)))
        return poll_locked(cq, wcs, max, hold);
    for (struct rp__list *node = domain->active.next; node != &domain->active; node = node->next) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, active_node);
        const uint32_t position = qp->rx.position;
        const struct soft_slot *slot = soft_slot_at(qp->rx.ring, position);
        if (soft_slot_is_ready(slot, position)) {
            prepare_reply(qp);
            return RP__LIKELY(node->next == node->prev && can_skip_cq(qp, cq))
                       ? poll_mail(cq, wcs, max, hold, qp, slot)
                       : poll_locked(cq, wcs, max, hold);
        }
        if (soft_has_outstanding(qp) && soft_advance_is_due(qp))
            return poll_locked(cq, wcs, max, hold);
        /* So that all the lines of a message arrive together, not one after the first. */
        for (uint32_t i = 1; RP__UNLIKELY(i <= qp->rx.more_slots); i++)
            __builtin_prefetch(soft_slot_at(qp->rx.ring, position + 2 * i));
    }
    soft_count_poll(domain);
    rp__unlock_biased(hold);
    rp__stop_speculating();
    return 0;
}

int rp__soft_cq_poll(rp_cq *base, rp_wc *wcs, int max)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    rp__lock_hold hold = soft_try_biased(&cq->member);
    if (RP__UNLIKELY(hold == NULL))
        return poll_contended(cq, wcs, (uint32_t)max);
    if (cq->visible == cq->head)
        return poll_empty(cq, wcs, (uint32_t)max, hold);
    if (max != 1 || ((cq->skipped_polls + 1) & POLLS_WITHOUT_PROGRESS) == 0)
        return poll_locked(cq, wcs, (uint32_t)max, hold);
    cq->skipped_polls++;
    copy_out(cq, wcs, 1);
    rp__unlock_biased(hold);
    return 1;
}
