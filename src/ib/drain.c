/* Draining a failed QP. Each queue flushes in order, so a marker posted behind the caller's work
 * completes only after all of it. To see the marker we must poll, and what we find ahead of it is
 * held for the caller's next poll. Where the provider would lose a marker, the queue keeps a list
 * of its pending requests instead, and we complete those ourselves. */
#include <errno.h>

#include "ib/ib.h"

#define FIRST_PAUSE_NS (10 * RP__NS_PER_US)
#define LONGEST_PAUSE_NS RP__NS_PER_MS
/* A flush begins far sooner than this. */
#define FLUSH_START_NS (100 * RP__NS_PER_MS)
#define LOST_DEVICE_GRACE_NS (100 * RP__NS_PER_MS)

struct drain {
    struct ib_qp *qp;
    uint64_t ahead[IB_SIDES]; /* requests posted before the drain began */
    struct ibv_ah *ah;        /* a datagram needs one, even to be flushed */
};

static uint64_t requests_posted(const rp_qp *qp, enum ib_side side)
{
    if (side == IB_RECV)
        return atomic_load(&qp->counters.receives_posted);
    uint64_t total = 0;
    for (size_t opcode = 0; opcode < RP__OPCODE_COUNT; opcode++)
        total += atomic_load(&qp->counters.posted[opcode].requests);
    return total;
}

static int post_send_marker(const struct drain *drain)
{
    struct ibv_send_wr *refused = NULL;
    struct ibv_sge none = {0};
    struct ibv_send_wr marker = {
        .wr_id = rp__ib_marker_id(IB_SEND),
        .sg_list = &none,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.ud.ah = drain->ah,
    };
    return rp__ib_errno(ibv_post_send(drain->qp->verbs, &marker, &refused));
}

static int post_recv_marker(struct ib_qp *qp)
{
    struct ibv_recv_wr *refused = NULL;
    struct ibv_sge none = {0};
    struct ibv_recv_wr marker = {.wr_id = rp__ib_marker_id(IB_RECV), .sg_list = &none};
    const int error = rp__ib_errno(ibv_post_recv(qp->verbs, &marker, &refused));
    rp__ib_qp_flush(qp); /* some providers flush only when they are told to */
    return error;
}

/* For a queue that had no room for a marker after its CQ was emptied at `now_ns`. A flush would
 * make room, so a send queue that stays full holds only unsignalled requests that had finished, and
 * whose slots nothing will ever free. An adapter that is merely slow to flush still holds up the
 * drain at the receive queue. */
static rp_status await_room(struct ib_member *queue, enum ib_side side, uint64_t now_ns)
{
    if (queue->full_since_ns == 0)
        queue->full_since_ns = now_ns;
    return side == IB_SEND && now_ns - queue->full_since_ns >= FLUSH_START_NS ? RP_OK
                                                                              : RP_ERR_AGAIN;
}

/* Needs the CQ's lock. RP_ERR_AGAIN until the queue is empty. */
static rp_status advance_locked(const struct drain *drain, enum ib_side side)
{
    struct ib_member *queue = &drain->qp->members[side];
    const uint64_t now_ns = rp__now_ns();
    const rp_status status = rp__ib_cq_collect(ib_cq_of(drain->qp, side));
    /* No completion reaches a CQ that has overflowed, so none is left to wait for. */
    if (status != RP_OK)
        return status == RP_ERR_OVERRUN ? RP_OK : status;
    if (queue->marker_pending)
        return RP_ERR_AGAIN;
    if (queue->marker_place > drain->ahead[side])
        return RP_OK;
    const int error = side == IB_SEND ? post_send_marker(drain) : post_recv_marker(drain->qp);
    if (error == ENOMEM)
        return await_room(queue, side, now_ns);
    queue->full_since_ns = 0;
    /* A provider that refuses posts in the error state flushes on entering it. */
    if (error != 0)
        return RP_OK;
    queue->marker_pending = true;
    queue->marker_place = drain->ahead[side] + 1;
    return RP_ERR_AGAIN;
}

static rp_status advance_queue(const struct drain *drain, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(drain->qp, side);
    rp__lock_visit(&cq->lock);
    const rp_status status = advance_locked(drain, side);
    rp__unlock(&cq->lock, NULL);
    return status;
}

/* A port that is down may have no GID to make an address handle from. The caller keeps its own
 * until its sends complete, so either one can be borrowed or no send is pending. */
static rp_status advance_with_borrowed_ah(struct drain drain)
{
    rp_device *device = drain.qp->handle.object.device;
    rp__device_relock(device);
    for (const struct rp__list *head = &device->objects[RP__KIND_AH], *node = head->next;
         node != head && drain.ah == NULL; node = node->next) {
        const rp_ah *ah = RP__CONTAINER(node, rp_ah, object.node);
        if (ah->pd == drain.qp->handle.pd)
            drain.ah = ib_ah(ah)->verbs;
    }
    const rp_status status = drain.ah != NULL ? advance_queue(&drain, IB_SEND) : RP_OK;
    rp__device_unlock(device);
    return status;
}

static rp_status advance(const struct drain *drain, enum ib_side side)
{
    if (drain->qp->members[side].pending.wrs != NULL)
        return RP_OK;
    if (side == IB_RECV && drain->qp->handle.attr.srq != NULL)
        return atomic_load(&drain->qp->left_srq) ? RP_OK : RP_ERR_AGAIN;
    if (side == IB_SEND && drain->ahead[IB_SEND] == 0)
        return RP_OK;
    if (side == IB_SEND && drain->qp->handle.attr.type == RP_QP_UD && drain->ah == NULL)
        return advance_with_borrowed_ah(*drain);
    return advance_queue(drain, side);
}

static rp_status drain_queue(const struct drain *drain, enum ib_side side, uint64_t deadline_ns)
{
    const rp_qp *qp = &drain->qp->handle;
    for (uint64_t pause = 0;; pause = RP__MIN(pause * 2 + FIRST_PAUSE_NS, LONGEST_PAUSE_NS)) {
        const rp_status status = advance(drain, side);
        if (status != RP_ERR_AGAIN)
            return status;
        if (pause == 0)
            continue; /* the marker has only just been posted */
        if (atomic_load(&qp->object.device->lost))
            deadline_ns = RP__MIN(deadline_ns, rp__now_ns() + LOST_DEVICE_GRACE_NS);
        if (rp__now_ns() >= deadline_ns)
            return rp_fail(RP_ERR_TIMEOUT, "cannot drain QP %u: %s still holds its %s queue",
                           qp->local.qp_num, qp->object.device->info.name,
                           side == IB_SEND ? "send" : "receive");
        rp__pause(pause);
    }
}

rp_status rp__ib_qp_flush_pending(struct ib_qp *qp)
{
    rp_status status = RP_OK;
    if (!atomic_load(&qp->flushed))
        rp__ib_qp_flush(qp);
    for (enum ib_side side = IB_SEND; side < IB_SIDES && status == RP_OK; side++) {
        if (qp->members[side].pending.wrs == NULL)
            continue;
        rp__lock_visit(&qp->queues[side].lock);
        status = rp__ib_cq_flush_pending(qp, side);
        rp__unlock(&qp->queues[side].lock, NULL);
    }
    return status;
}

rp_status rp__ib_qp_drain(rp_qp *handle, uint64_t deadline_ns)
{
    struct drain drain = {
        .qp = ib_qp(handle),
        .ahead = {requests_posted(handle, IB_SEND), requests_posted(handle, IB_RECV)},
    };
    rp_status status = rp__ib_qp_flush_pending(drain.qp);
    if (status == RP_OK && handle->attr.type == RP_QP_UD && drain.ahead[IB_SEND] != 0 &&
        drain.qp->members[IB_SEND].pending.wrs == NULL) {
        const rp_ah_attr self = {
            .gid = handle->local.gid, .lid = handle->local.lid, .port = handle->attr.port};
        status = rp__ib_make_ah(handle->pd, &self, &drain.ah);
        if (status == RP_ERR_UNREACHABLE)
            status = RP_OK;
    }
    for (enum ib_side side = IB_SEND; side < IB_SIDES && status == RP_OK; side++)
        status = drain_queue(&drain, side, deadline_ns);
    if (drain.ah != NULL)
        rp__ib_released(handle->object.device, rp__rdma.ibv_destroy_ah(drain.ah),
                        "an address handle");
    /* A lost device may never flush, but it touches no buffer either. */
    return atomic_load(&handle->object.device->lost) ? RP_OK : status;
}

/* Failures still in the CQ are looked at now, or they would pass for failures after the reset. */
void rp__ib_forget_drain(struct ib_qp *qp)
{
    for (enum ib_side side = IB_SEND; side < IB_SIDES; side++) {
        struct ib_cq *cq = ib_cq_of(qp, side);
        rp__lock_visit(&cq->lock);
        rp__ib_cq_collect(cq);
        qp->members[side].marker_pending = false;
        qp->members[side].marker_place = 0;
        qp->members[side].full_since_ns = 0;
        rp__unlock(&cq->lock, NULL);
        rp__ib_cq_drop_pending(qp, side);
    }
}
