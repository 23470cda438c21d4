/* Polling a CQ, which is also how the application does its domain's work. */
#include <string.h>

#include "soft/progress.h"
#include "soft/ring.h"

/* A CQ that is never short of completions must still let the domain's other work through. */
#define POLLS_WITHOUT_PROGRESS 15U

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
    soft_prefetch_for_write(soft_ring_slot(qp, position));
    qp->tx.position_at_delivery = position;
    for (uint32_t i = 1; i <= qp->rx.more_slots; i++)
        soft_prefetch_for_write(soft_ring_slot(qp, position + 2 * i));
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

/* For a domain with one active QP, which has mail, and a CQ with nothing in it. */
static RP__NOINLINE int poll_sole_qp(struct soft_cq *cq, rp_wc *wcs, uint32_t max,
                                     rp__lock_hold hold, struct soft_qp *qp)
{
    const uint32_t count = rp__soft_deliver(qp, wcs, max);
    if (RP__LIKELY(count != 0))
        *qp->rx.released = qp->rx.queue->head;
    if (RP__UNLIKELY(count == 0))
        return poll_locked(cq, wcs, max, hold);
    soft_count_poll(soft_domain_of(&cq->member));
    if (soft_has_outstanding(qp) && soft_advance_is_due(qp))
        rp__soft_advance(qp);
    const uint32_t more =
        count < max && cq->visible != cq->head ? copy_out(cq, wcs + count, max - count) : 0;
    rp__unlock_biased(hold);
    return (int)(count + more);
}

/* A poll that finds nothing, or the one completion that it wants, calls nothing. */
int rp__soft_cq_poll(rp_cq *base, rp_wc *wcs, int max)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    rp__lock_hold hold = soft_try_biased(&cq->member);
    if (RP__UNLIKELY(hold == NULL))
        return poll_contended(cq, wcs, (uint32_t)max);
    struct soft_domain *domain = soft_domain_of(&cq->member);
    if (max == 1 && cq->visible != cq->head &&
        ((cq->skipped_polls + 1) & POLLS_WITHOUT_PROGRESS) != 0) {
        cq->skipped_polls++;
        copy_out(cq, wcs, 1);
        rp__unlock_biased(hold);
        return 1;
    }
    if (cq->visible != cq->head || RP__UNLIKELY(cq->depth == 0 || !soft_poll_is_routine(domain)))
        return poll_locked(cq, wcs, (uint32_t)max, hold);
    for (struct rp__list *node = domain->active.next; node != &domain->active; node = node->next) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, active_node);
        if (soft_has_mail(qp)) {
            prepare_reply(qp);
            return domain->active.next == domain->active.prev && can_skip_cq(qp, cq)
                       ? poll_sole_qp(cq, wcs, (uint32_t)max, hold, qp)
                       : poll_locked(cq, wcs, (uint32_t)max, hold);
        }
        if (soft_has_outstanding(qp) && soft_advance_is_due(qp))
            return poll_locked(cq, wcs, (uint32_t)max, hold);
        /* So that all the lines of a message arrive together, not one after the first. */
        for (uint32_t i = 1; i <= qp->rx.more_slots; i++)
            __builtin_prefetch(soft_slot_at(qp->rx.ring, qp->rx.position + 2 * i));
    }
    soft_count_poll(domain);
    rp__unlock_biased(hold);
    return 0;
}
