#include "soft/recv_queue.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "core/post.h"
#include "soft/progress.h"

size_t rp__soft_recv_queue_init(struct soft_recv_queue *queue, const rp_pd *pd, uint32_t depth,
                                uint32_t max_sge)
{
    *queue = (struct soft_recv_queue){
        .stride = (uint32_t)(sizeof(struct soft_recv) + RP__MAX(max_sge, 1) * sizeof(rp_sge)),
        .mask = (uint32_t)rp__next_power_of_two(depth) - 1,
        .depth = depth,
        .released = SOFT_FIRST_POSITION,
        .head = SOFT_FIRST_POSITION,
        .tail = SOFT_FIRST_POSITION,
        .pd = pd->object.id,
    };
    return ((size_t)queue->mask + 1) * queue->stride;
}

RP__INLINE void append(struct soft_recv_queue *queue, const rp_recv_wr *wr)
{
    struct soft_recv *recv = soft_recv_at(queue, queue->tail++);
    recv->id = wr->id;
    recv->sge_count = wr->sge_count;
    if (RP__LIKELY(wr->sge_count == 1))
        recv->sges[0] = wr->sges[0];
    else
        for (uint32_t i = 0; i < wr->sge_count; i++)
            recv->sges[i] = wr->sges[i];
}

/* Appends all of a batch whose requests have one buffer each and that fits; else nothing. */
RP__INLINE bool append_plain(struct soft_recv_queue *queue, uint32_t oldest, const rp_recv_wr *wrs,
                             uint32_t count)
{
    const struct soft_recv_queue shape = *queue;
    if (RP__UNLIKELY(count > shape.depth - (shape.tail - oldest)))
        return false;
    uint32_t tail = shape.tail;
    for (const rp_recv_wr *wr = wrs; wr != wrs + count; wr++) {
        if (RP__UNLIKELY(wr->sge_count != 1) || RP__UNLIKELY(wr->sges == NULL))
            return false;
        struct soft_recv *recv = soft_recv_at(&shape, tail++);
        recv->id = wr->id;
        recv->sge_count = 1;
        recv->sges[0] = wr->sges[0];
    }
    queue->tail = tail;
    return true;
}

static RP__NOINLINE rp_status post_any_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count,
                                            uint32_t *posted)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    struct soft_recv_queue *queue = &qp->own_receives;
    const struct soft_hold held = soft_lock(&qp->member);
    rp_status status = RP_OK;
    uint32_t taken = 0;
    for (; taken < count; taken++) {
        if (RP__UNLIKELY(!rp__recv_wr_valid(base, &wrs[taken]))) {
            status = rp__refuse_recv(base, &wrs[taken]);
            break;
        }
        if (RP__UNLIKELY(queue->tail - queue->released >= queue->depth)) {
            status = rp__recv_queue_full(base);
            break;
        }
        append(queue, &wrs[taken]);
    }
    rp__count(&base->counters.receives_posted, taken);
    if (RP__UNLIKELY(soft_qp_state(qp) == RP_QP_ERROR))
        rp__soft_flush_receives(qp);
    else if (RP__UNLIKELY(qp->rx.starved))
        rp__soft_receive(qp);
    soft_unlock(held);
    if (posted != NULL)
        *posted = taken;
    return status;
}

rp_status rp__soft_post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    rp__lock_hold hold = soft_try_biased(&qp->member);
    if (RP__UNLIKELY(hold == NULL))
        return post_any_recv(base, wrs, count, posted);
    if (RP__UNLIKELY(soft_qp_state(qp) == RP_QP_ERROR) || RP__UNLIKELY(qp->rx.starved) ||
        RP__UNLIKELY(!atomic_load_explicit(&base->takes_receives, memory_order_relaxed)) ||
        RP__UNLIKELY(!append_plain(&qp->own_receives, qp->own_receives.released, wrs, count))) {
        rp__unlock_biased(hold);
        return post_any_recv(base, wrs, count, posted);
    }
    rp__count(&base->counters.receives_posted, count);
    rp__unlock_biased(hold);
    if (posted != NULL)
        *posted = count;
    return RP_OK;
}

static void feed_starved(struct soft_srq *srq)
{
    /* A QP that is still starved afterwards has emptied the queue, and is last in line again. */
    while (!rp__list_empty(&srq->starved) && srq->queue.head != srq->queue.tail) {
        struct soft_qp *qp = RP__CONTAINER(srq->starved.next, struct soft_qp, rx.starved_node);
        rp__list_remove(&qp->rx.starved_node);
        rp__soft_receive(qp);
    }
}

static rp_status post_srq_recv(rp_srq *base, const rp_recv_wr *wrs, uint32_t count,
                               uint32_t *posted)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    const struct soft_hold held = soft_lock(&srq->member);
    rp_status status = RP_OK;
    uint32_t taken =
        !srq->broken && append_plain(&srq->queue, srq->queue.head, wrs, count) ? count : 0;
    while (taken < count && status == RP_OK) {
        if (RP__UNLIKELY(!rp__recv_shape_valid(&wrs[taken], base->max_sge)))
            status = rp__refuse_srq_recv(base, &wrs[taken]);
        else if (RP__UNLIKELY(srq->broken))
            status = rp_fail(RP_ERR_STATE, "cannot post to SRQ %u: it has failed; destroy it",
                             base->object.id);
        else if (RP__UNLIKELY(srq->queue.tail - srq->queue.head >= srq->queue.depth))
            status = rp__fail_static(RP_ERR_QUEUE_FULL, "cannot post: the SRQ is full");
        else
            append(&srq->queue, &wrs[taken++]);
    }
    feed_starved(srq);
    soft_unlock(held);
    *posted = taken;
    return status;
}

void rp__soft_srq_limit_reached(struct soft_recv_queue *queue)
{
    queue->limit = 0;
    rp__raise_object_event(&RP__CONTAINER(queue, struct soft_srq, queue)->base.object,
                           RP_EVENT_SRQ_LIMIT_REACHED);
}

rp_status rp__soft_srq_create(rp_srq *base)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    base->post_recv = post_srq_recv;
    rp__list_init(&srq->starved);
    const size_t size = rp__soft_recv_queue_init(&srq->queue, base->pd, base->depth, base->max_sge);
    srq->queue.entries = malloc(size);
    if (srq->queue.entries == NULL)
        return rp__fail_errno(ENOMEM, "cannot create a queue of %u receives", base->depth);
    const rp_status status =
        rp__soft_domain_found(soft_device_of(&base->object), &srq->member, SOFT_MEMBER_SRQ, false);
    if (status != RP_OK)
        free(srq->queue.entries);
    return status;
}

void rp__soft_srq_destroy(rp_srq *base)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    rp__soft_domain_leave(&srq->member);
    free(srq->queue.entries);
}

rp_status rp__soft_srq_arm(rp_srq *base, uint32_t limit)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    const struct soft_hold held = soft_visit(srq->member.domain);
    srq->queue.limit = limit;
    soft_unlock(held);
    return RP_OK;
}

rp_status rp__soft_srq_limit(rp_srq *base, uint32_t *limit)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    const struct soft_hold held = soft_visit(srq->member.domain);
    *limit = srq->queue.limit;
    soft_unlock(held);
    return RP_OK;
}

void rp__soft_srq_break(rp_srq *base)
{
    struct soft_srq *srq = (struct soft_srq *)base;
    const struct soft_hold held = soft_visit(srq->member.domain);
    srq->broken = true;
    srq->queue.head = srq->queue.tail;
    RP__LIST_EACH (node, &held.domain->members[SOFT_MEMBER_QP]) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, member.node);
        if (qp->base.attr.srq == base)
            rp__soft_qp_fail_fatally(qp);
    }
    soft_unlock(held);
}
