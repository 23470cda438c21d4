#include "soft/qp.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/mutex.h"
#include "soft/responder.h"

void rp__soft_qp_catch_up(struct soft_qp *qp)
{
    qp->device->transport->receive(qp);
    if (soft_has_outstanding(qp))
        qp->device->transport->fetch_acks(qp);
}

/* A request's SGEs are kept until it starts, and a read's or an atomic's until it completes. */
static struct rp__cause explain_oldest(const struct soft_qp *qp, rp_wc_status status)
{
    const struct rp__sq *sq = &qp->sq;
    if (status != RP_WC_LOC_PROT_ERR)
        return rp__cause_of_status(&qp->base, status);
    if (sq->completed != sq->started &&
        !rp__opcode_fetches(rp__sq_entry(sq, sq->completed)->opcode))
        return rp__cause("its buffer was deregistered or unmapped before the data had left");
    return rp__send_explain(&qp->device->regions, qp->pd, &rp__sq_deferred(sq, sq->completed)->wr);
}

void rp__soft_record_failure(struct soft_qp *qp, rp_wc_status status, const char *cause)
{
    const struct rp__sqe *sqe = rp__sq_entry(&qp->sq, qp->sq.completed);
    if (soft_has_outstanding(qp))
        rp__failure_record(&qp->base, status, rp__subject_request(sqe->id, sqe->opcode).text,
                           cause != NULL ? cause : explain_oldest(qp, status).text);
}

void rp__soft_qp_fail(struct soft_qp *qp, rp_wc_status first)
{
    if (soft_qp_state(qp) == RP_QP_ERROR)
        return;
    if (first != RP_WC_FLUSH_ERR)
        rp__soft_record_failure(qp, first, NULL);
    rp__qp_set_state(&qp->base, RP_QP_ERROR);
    qp->device->transport->publish(qp);
    rp__sq_flush(&qp->sq, &qp->base, first);
    rp__soft_flush_receives(qp);
    if (qp->base.attr.srq != NULL)
        rp__raise_object_event(&qp->base.object, RP_EVENT_QP_LAST_WQE_REACHED);
}

void rp__soft_qp_fail_fatally(struct soft_qp *qp, const char *cause)
{
    if (soft_has_outstanding(qp))
        qp->device->transport->fetch_acks(qp);
    if (soft_qp_state(qp) == RP_QP_ERROR || soft_qp_state(qp) == RP_QP_RESET)
        return;
    rp__failure_record(&qp->base, RP_WC_FLUSH_ERR, NULL, cause);
    rp__raise_object_event(&qp->base.object, RP_EVENT_QP_FATAL);
    rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR);
}

void rp__soft_qp_impair(struct soft_qp *qp)
{
    qp->paused = soft_device_offline(qp->device);
    qp->screened = qp->device->impairment.screen_work;
    qp->read_delay_ns = qp->device->impairment.read_delay_ns;
    if (qp->read_delay_ns == 0)
        qp->tx.not_before_ns = 0;
    qp->device->transport->publish(qp);
}

/* One allocation, with the parts that every QP touches first, since each further one costs a page.
 */
static rp_status alloc_queues(struct soft_qp *qp)
{
    const rp_qp_attr *attr = &qp->base.attr;
    struct soft_srq *srq = (struct soft_srq *)attr->srq;
    const size_t claimed_at = srq != NULL ? 0 : rp__rq_size(attr->recv_depth, attr->max_recv_sge);
    const size_t sq_at = claimed_at + rp__rq_size(1, RP_MAX_SGE);
    uint8_t *memory = malloc(sq_at + rp__sq_size(attr));
    if (memory == NULL)
        return rp__fail_errno(ENOMEM, "cannot create a QP for %u sends and %u receives",
                              attr->send_depth, attr->recv_depth);
    rp__rq_init(&qp->rq, qp->base.pd, attr->recv_depth, attr->max_recv_sge, memory);
    rp__sq_init(&qp->sq, attr, memory + sq_at);
    qp->rx.claimed = (struct rp__rqe *)(void *)(memory + claimed_at);
    qp->rx.queue = srq != NULL ? &srq->queue : &qp->rq;
    return RP_OK;
}

static void join_group(struct soft_qp *qp)
{
    struct soft_member *send_cq = &((struct soft_cq *)qp->base.attr.send_cq)->member;
    rp__soft_group_merge(send_cq, &((struct soft_cq *)qp->base.attr.recv_cq)->member);
    if (qp->base.attr.srq != NULL)
        rp__soft_group_merge(send_cq, &((struct soft_srq *)qp->base.attr.srq)->member);
    rp__soft_group_join(send_cq->group, &qp->member, SOFT_MEMBER_QP);
    if ((qp->base.attr.flags & RP_QP_SINGLE_THREAD) != 0)
        rp__lock_set_single_thread(&send_cq->group->lock, true);
}

rp_status rp__soft_qp_create(rp_qp *base)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    struct soft_device *device = soft_device_of(&base->object);
    base->attr.max_inline = RP__MIN(base->attr.max_inline, SOFT_MAX_INLINE);
    rp_status status = alloc_queues(qp);
    /* QP 1 is InfiniBand's management QP, so that number is passed over. */
    while (status == RP_OK && base->local.qp_num <= 1) {
        rp__handles_remove(&device->qps, base->local.qp_num);
        status = rp__handles_add(&device->qps, qp, &base->local.qp_num);
    }
    if (status != RP_OK) {
        free(qp->rq.entries);
        return status;
    }
    base->post_recv = rp__soft_post_recv;
    base->local.gid = device->gid;
    base->local.lid = device->lid;
    base->local.psn = soft_psn_of(base->local.qp_num);
    base->local.mtu = SOFT_MTU;
    base->local.qkey = base->attr.qkey;
    qp->device = device;
    qp->pd = base->pd->object.id;
    qp->tx.position = qp->tx.acked = RP__FIRST_POSITION;
    rp__soft_qp_impair(qp);
    join_group(qp);
    return RP_OK;
}

/* Each unpolled completion holds a queue slot, except those of an SRQ's receives. */
static void purge_completions(struct soft_qp *qp)
{
    const rp_qp_attr *attr = &qp->base.attr;
    const uint32_t number = qp->base.local.qp_num;
    if (qp->sq.reported != qp->sq.released)
        rp__swcq_purge((struct rp__swcq *)attr->send_cq, number);
    if (attr->srq != NULL || qp->rq.head != qp->rq.released)
        rp__swcq_purge((struct rp__swcq *)attr->recv_cq, number);
}

void rp__soft_qp_reset(struct soft_qp *qp)
{
    const struct soft_hold held = soft_visit(qp->member.group);
    rp__qp_set_state(&qp->base, RP_QP_RESET);
    qp->device->transport->detach(qp);
    purge_completions(qp);
    rp__sq_reset(&qp->sq);
    rp__rq_reset(&qp->rq);
    rp__list_remove(&qp->rx.rnr_node);
    rp__list_remove(&qp->active_node);
    qp->rx = (struct soft_responder){.queue = qp->rx.queue, .claimed = qp->rx.claimed};
    qp->tx = (struct soft_requester){.position = RP__FIRST_POSITION, .acked = RP__FIRST_POSITION};
    soft_unlock(held);
}

void rp__soft_qp_destroy(struct soft_qp *qp)
{
    const struct soft_hold held = soft_visit(qp->member.group);
    rp__mutex_take(&qp->device->wake_mutex);
    rp__list_remove(&qp->woken_node);
    pthread_mutex_unlock(&qp->device->wake_mutex);
    rp__list_remove(&qp->active_node);
    soft_unlock(held);
    rp__soft_group_leave(&qp->member);
    rp__handles_remove(&qp->device->qps, qp->base.local.qp_num);
    free(qp->rq.entries);
}

rp_status rp__soft_qp_transition(struct soft_qp *qp, const struct rp__transition *transition,
                                 struct soft_peer *peer)
{
    const struct soft_transport *transport = qp->device->transport;
    if (transition->to == RP_QP_RESET) {
        rp__soft_qp_reset(qp);
        return RP_OK;
    }
    const bool connects = soft_transition_connects(qp, transition);
    rp_status status = connects ? transport->prepare(qp, peer) : RP_OK;
    if (status != RP_OK)
        return status;
    const struct soft_hold held = soft_visit(qp->member.group);
    if (transition->to == RP_QP_ERROR) {
        rp__soft_qp_catch_up(qp);
        rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR);
    } else if (soft_qp_state(qp) == RP_QP_ERROR) {
        /* The data path has failed it since core looked. */
        status = rp_fail(RP_ERR_STATE, "cannot change QP %#x: it has just failed",
                         qp->base.local.qp_num);
    } else {
        qp->tuning = transition->tuning;
        qp->qkey = transition->qkey;
        rp__qp_set_state(&qp->base, transition->to);
    }
    if (connects) {
        qp->peer = transition->peer;
        qp->tx.peer_gone = peer == NULL;
        transport->attach(qp);
    }
    transport->publish(qp);
    soft_unlock(held);
    return status;
}

/* A QP whose CQ has just overrun must not be reported as running. */
rp_status rp__soft_qp_refresh(rp_qp *base)
{
    struct soft_group *group = ((struct soft_qp *)base)->member.group;
    if ((atomic_load(&group->pending) & SOFT_PENDING_CQS) != 0) {
        const struct soft_hold held = soft_visit(group);
        rp__soft_progress(group);
        soft_unlock(held);
    }
    return RP_OK;
}

void rp__soft_qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const struct soft_hold held = soft_visit(qp->member.group);
    backlog->known = true;
    backlog->sends = qp->sq.tail - qp->sq.completed;
    backlog->receives = rp__rq_count(qp->rx.queue);
    snprintf(backlog->detail, sizeof backlog->detail,
             "%u sends not started, %u not acknowledged, %u slots held until a completion is "
             "polled; the peer's QP is %s%s",
             qp->sq.tail - qp->sq.started, qp->sq.started - qp->sq.completed,
             qp->sq.completed - qp->sq.released, qp->tx.attached ? "attached" : "not attached",
             qp->rx.rnr ? "; a message waits for a receive" : "");
    soft_unlock(held);
}
