/* A QP's life and states. */
#include "soft/qp.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/random.h"
#include "soft/binding.h"
#include "soft/cm.h"
#include "soft/datagram.h"
#include "soft/progress.h"
#include "soft/relay.h"

#define REMOTE_RIGHTS (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_READ | RP_ACCESS_REMOTE_ATOMIC)

/* What a QP that must not receive looks at, so that polling needs no test of its state. */
static const struct soft_slot no_ring[SOFT_RING_SLOTS];

void rp__soft_qp_publish(struct soft_qp *qp)
{
    const rp_qp_state state = soft_qp_state(qp);
    const bool running = state == RP_QP_RTR || state == RP_QP_RTS;
    const bool talking = running && !qp->paused && qp->tx.mailbox != NULL;
    qp->quick = talking && state == RP_QP_RTS && !qp->screened && qp->read_delay_ns == 0 &&
                qp->device->link->coherent;
    qp->rx.quick = talking && state == RP_QP_RTS && !qp->rx.was_stalled && !qp->rx.has_claim;
    qp->rx.ring = talking && !qp->rx.deaf ? qp->mailbox->ring : no_ring;
    if (qp->mailbox == NULL)
        return;
    /* In RTR everything goes through the ring, so that the first arrival raises its event. */
    const bool direct = state == RP_QP_RTS && !qp->paused;
    atomic_store(&qp->mailbox->direct_access, direct ? REMOTE_RIGHTS & ~qp->tuning.deny_access : 0);
    atomic_store(&qp->mailbox->rnr_delay_us, qp->tuning.rnr_delay_us);
    atomic_store(&qp->mailbox->condition, !running     ? SOFT_CLOSED
                                          : qp->paused ? SOFT_PAUSED
                                                       : SOFT_READY);
}

static void stop_starving(struct soft_qp *qp)
{
    qp->rx.starved = false;
    rp__list_remove(&qp->rx.starved_node);
}

void rp__soft_qp_fail(struct soft_qp *qp, rp_wc_status first, rp_wc_status refusal)
{
    if (soft_qp_state(qp) == RP_QP_ERROR)
        return;
    if (refusal != RP_WC_SUCCESS) {
        atomic_store(&qp->mailbox->consumed, qp->rx.position);
        atomic_store(&qp->mailbox->refusal, refusal);
    }
    rp__qp_set_state(&qp->base, RP_QP_ERROR);
    rp__soft_qp_publish(qp);
    stop_starving(qp);
    if (qp->tx.mailbox != NULL && refusal != RP_WC_SUCCESS)
        rp__soft_notify(qp, SOFT_NEWS_MESSAGE);
    rp__soft_flush_sends(qp, first);
    rp__soft_flush_receives(qp);
    if (qp->base.attr.srq != NULL)
        rp__raise_object_event(&qp->base.object, RP_EVENT_QP_LAST_WQE_REACHED);
}

void rp__soft_qp_fail_fatally(struct soft_qp *qp)
{
    if (soft_has_outstanding(qp))
        rp__soft_fetch_acks(qp);
    if (soft_qp_state(qp) == RP_QP_ERROR || soft_qp_state(qp) == RP_QP_RESET)
        return;
    rp__raise_object_event(&qp->base.object, RP_EVENT_QP_FATAL);
    rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR, RP_WC_SUCCESS);
}

void rp__soft_qp_impair(struct soft_qp *qp)
{
    qp->paused = soft_device_offline(qp->device);
    qp->rx.was_stalled |= qp->paused;
    qp->screened = qp->device->impairment.screen_work;
    qp->read_delay_ns = qp->device->impairment.read_delay_ns;
    if (qp->read_delay_ns == 0)
        qp->sq.not_before_ns = 0;
    rp__soft_qp_publish(qp);
}

static void clear_queues(struct soft_qp *qp)
{
    struct soft_send_queue *sq = &qp->sq;
    struct soft_recv_queue *rq = &qp->own_receives;
    sq->released = sq->completed = sq->sent = sq->tail = sq->signaled_tail = SOFT_FIRST_POSITION;
    sq->begun = false;
    rq->released = rq->head = rq->tail = SOFT_FIRST_POSITION;
    qp->tx = (struct soft_transmitter){.position = SOFT_FIRST_POSITION,
                                       .acked = SOFT_FIRST_POSITION,
                                       .trimmed_at = SOFT_FIRST_POSITION,
                                       .staged = qp->tx.staged};
    qp->rx.position = SOFT_FIRST_POSITION;
    qp->rx.was_stalled = qp->paused;
    qp->rx.met = false;
    qp->rx.deaf = false;
    qp->rx.entries_fetched = 0;
    qp->rx.relay.state = SOFT_RELAY_IDLE;
    qp->rx.awaits_pieces = false;
    qp->rx.has_claim = false;
    qp->wanted_segment = SOFT_NO_SEGMENT;
    stop_starving(qp);
}

static void free_queues(struct soft_qp *qp)
{
    free(qp->own_receives.entries);
}

/* One block that begins with the receives, because each further one would touch a page. */
static rp_status alloc_queues(struct soft_qp *qp)
{
    const rp_qp_attr *attr = &qp->base.attr;
    struct soft_srq *srq = (struct soft_srq *)attr->srq;
    const size_t slots = rp__next_power_of_two(attr->send_depth);
    const size_t tail_size =
        RP__MAX(attr->max_send_sge * sizeof(rp_sge),
                sizeof(rp_sge) + rp__align_up(attr->max_inline, sizeof(rp_sge)));
    qp->sq.mask = (uint32_t)slots - 1;
    qp->sq.deferred_stride = (uint32_t)(sizeof(struct soft_deferred) + tail_size);
    const size_t records_at = srq != NULL
                                  ? 0
                                  : rp__soft_recv_queue_init(&qp->own_receives, qp->base.pd,
                                                             attr->recv_depth, attr->max_recv_sge);
    const size_t claimed_at = records_at + slots * sizeof *qp->sq.records;
    const size_t staged_at = claimed_at + sizeof(struct soft_recv) + RP_MAX_SGE * sizeof(rp_sge);
    const size_t deferred_at = staged_at + SOFT_STAGED_MAX * sizeof *qp->tx.staged;
    uint8_t *block = malloc(deferred_at + slots * qp->sq.deferred_stride);
    if (block == NULL)
        return rp__fail_errno(ENOMEM, "cannot create a QP for %u sends and %u receives",
                              attr->send_depth, attr->recv_depth);
    qp->own_receives.entries = block;
    qp->sq.records = (void *)(block + records_at);
    qp->rx.claimed = (void *)(block + claimed_at);
    qp->tx.staged = (void *)(block + staged_at);
    qp->sq.deferred = block + deferred_at;
    qp->rx.queue = srq != NULL ? &srq->queue : &qp->own_receives;
    qp->rx.released = srq != NULL ? &qp->rx.unused_release : &qp->own_receives.released;
    return RP_OK;
}

static void join_domain(struct soft_qp *qp)
{
    struct soft_member *send_cq = &((struct soft_cq *)qp->base.attr.send_cq)->member;
    rp__soft_domain_merge(send_cq, &((struct soft_cq *)qp->base.attr.recv_cq)->member);
    if (qp->base.attr.srq != NULL)
        rp__soft_domain_merge(send_cq, &((struct soft_srq *)qp->base.attr.srq)->member);
    rp__soft_domain_join(send_cq->domain, &qp->member, SOFT_MEMBER_QP);
}

rp_status rp__soft_qp_create(rp_qp *base)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    struct soft_device *device = soft_device_of(&base->object);
    base->attr.max_inline = RP__MIN(base->attr.max_inline, SOFT_MAX_INLINE);
    rp_status status = alloc_queues(qp);
    uint32_t index = 0;
    if (status == RP_OK && !rp__soft_ids_take(&device->qp_ids, &index))
        status =
            rp_fail(RP_ERR_LIMIT, "cannot create a QP: the device has %u, the limit", SOFT_MAX_QPS);
    if (status != RP_OK) {
        free_queues(qp);
        return status;
    }
    base->post_send = base->attr.type == RP_QP_UD ? rp__soft_post_datagrams : rp__soft_post_send;
    base->post_recv = rp__soft_post_recv;
    base->local.gid = device->gid;
    base->local.qp_num = device->qp_ids.entries[index].generation * SOFT_MAX_QPS + index;
    base->local.psn = soft_psn_of(base->local.qp_num);
    base->local.mtu = SOFT_MTU;
    base->local.qkey = base->attr.qkey;
    qp->device = device;
    qp->pd = base->pd->object.id;
    qp->signal_all = (base->attr.flags & RP_QP_SIGNAL_ALL) != 0 ? RP_SEND_SIGNALED : 0;
    rp__list_init(&qp->binding.offers);
    rp__soft_qp_impair(qp);
    clear_queues(qp);
    join_domain(qp);

    pthread_mutex_lock(&device->bell_mutex);
    device->qps[index] = qp;
    device->bell_groups = RP__MAX(device->bell_groups, index / SOFT_BELL_GROUP + 1);
    pthread_mutex_unlock(&device->bell_mutex);
    return RP_OK;
}

static void reset(struct soft_qp *qp)
{
    const struct soft_hold held = soft_visit(qp->member.domain);
    const bool was_reachable = qp->mailbox != NULL;
    rp__qp_set_state(&qp->base, RP_QP_RESET);
    rp__soft_qp_publish(qp);
    rp__soft_withdraw(qp);
    rp__soft_relay_free(qp);
    rp__soft_cq_purge((struct soft_cq *)qp->base.attr.send_cq, qp->base.local.qp_num);
    if (qp->base.attr.recv_cq != qp->base.attr.send_cq)
        rp__soft_cq_purge((struct soft_cq *)qp->base.attr.recv_cq, qp->base.local.qp_num);
    clear_queues(qp);
    rp__list_remove(&qp->active_node);
    soft_unlock(held);
    if (was_reachable && !rp__soft_await_lanes(qp->device, soft_lane_of_qp(qp)))
        RP_LOG(RP_LOG_WARN, "QP %#x: a stopped peer is in the middle of a copy",
               qp->base.local.qp_num);
}

void rp__soft_qp_destroy(rp_qp *base)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    struct soft_device *device = qp->device;
    pthread_mutex_lock(&device->bell_mutex);
    device->qps[SOFT_QP_INDEX(base->local.qp_num)] = NULL;
    rp__list_remove(&qp->rung_node);
    pthread_mutex_unlock(&device->bell_mutex);
    reset(qp);
    rp__soft_drop_offers(qp);
    rp__soft_domain_leave(&qp->member);
    rp__soft_ids_give(&device->qp_ids, SOFT_QP_INDEX(base->local.qp_num));
    free_queues(qp);
}

static void enter_error(struct soft_qp *qp)
{
    const struct soft_hold held = soft_visit(qp->member.domain);
    /* An adapter would have taken what has arrived, and heard what has been acknowledged. */
    rp__soft_catch_up(qp);
    rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR, RP_WC_SUCCESS);
    soft_unlock(held);
}

rp_status rp__soft_qp_modify(rp_qp *base, struct rp__transition *transition)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    if (transition->to == RP_QP_RESET) {
        reset(qp);
        return RP_OK;
    }
    if (transition->to == RP_QP_ERROR) {
        enter_error(qp);
        return RP_OK;
    }
    const bool connects = base->attr.type == RP_QP_RC && transition->from == RP_QP_INIT &&
                          transition->to != RP_QP_INIT;
    if (connects) {
        const rp_status status = rp__soft_prepare_offer(qp, &transition->peer);
        if (status != RP_OK)
            return status;
    }
    const struct soft_hold held = soft_visit(qp->member.domain);
    /* The data path may have failed it since core looked. */
    const bool overtaken = soft_qp_state(qp) == RP_QP_ERROR;
    if (!overtaken) {
        qp->tuning = transition->tuning;
        qp->qkey = transition->qkey;
        rp__qp_set_state(base, transition->to);
    }
    if (connects)
        rp__soft_offer(qp);
    rp__soft_qp_publish(qp);
    soft_unlock(held);
    return overtaken ? rp_fail(RP_ERR_STATE, "cannot change QP %#x: it has just failed",
                               base->local.qp_num)
                     : RP_OK;
}

rp_status rp__soft_qp_refresh(rp_qp *base)
{
    struct soft_domain *domain = ((struct soft_qp *)base)->member.domain;
    if ((atomic_load(&domain->chores) & SOFT_CHORE_CQS) != 0) {
        const struct soft_hold held = soft_visit(domain);
        rp__soft_serve(domain);
        soft_unlock(held);
    }
    return RP_OK;
}

rp_status rp__soft_qp_drain(rp_qp *base, uint64_t deadline_ns)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    for (;;) {
        pthread_mutex_lock(&qp->device->base.mutex);
        const bool busy = rp__soft_lane_busy(qp->device, soft_lane_of_qp(qp));
        pthread_mutex_unlock(&qp->device->base.mutex);
        if (!busy)
            return RP_OK;
        if (rp__now_ns() >= deadline_ns)
            return rp_fail(RP_ERR_TIMEOUT,
                           "cannot drain QP %#x: its peer is still in the middle of "
                           "a copy, and may be stopped",
                           base->local.qp_num);
        rp__soft_lane_pause();
    }
}

void rp__soft_qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const struct soft_hold held = soft_visit(qp->member.domain);
    backlog->known = true;
    backlog->sends = qp->sq.tail - qp->sq.completed;
    backlog->receives = qp->rx.queue->tail - qp->rx.queue->head;
    snprintf(backlog->detail, sizeof backlog->detail,
             "%u sends not started, %u slots held by unpolled completions, %u half slots of the "
             "ring not "
             "acknowledged; the peer's QP is %s%s",
             qp->sq.tail - qp->sq.sent, qp->sq.completed - qp->sq.released,
             qp->tx.position - qp->tx.acked, qp->tx.mailbox != NULL ? "attached" : "not attached",
             qp->rx.starved ? "; a message waits for a receive" : "");
    soft_unlock(held);
}
