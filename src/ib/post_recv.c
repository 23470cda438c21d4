/* Posting receive buffers, to a QP or an SRQ. As with sends, a batch is one call, and a short cut
 * serves valid batches from a thread that need not wait for the lock. */
#include <errno.h>

#include "ib/ib.h"

/* Converts requests up to the first malformed one, and returns how many. `count` is not 0. */
RP__INLINE uint32_t build_chain(struct ibv_recv_wr *restrict chain, const rp_recv_wr *restrict wrs,
                                uint32_t count, uint32_t max_sge)
{
    uint32_t valid = 0;
    do {
        const rp_recv_wr *wr = &wrs[valid];
        if (RP__UNLIKELY(!rp__recv_shape_valid(wr, max_sge)))
            break;
        chain[valid].wr_id = wr->id;
        chain[valid].next = &chain[valid + 1];
        chain[valid].sg_list = (struct ibv_sge *)wr->sges;
        chain[valid].num_sge = (int)wr->sge_count;
    } while (++valid != count);
    if (valid != 0)
        chain[valid - 1].next = NULL;
    return valid;
}

/* How many requests of the chain come before the one that the provider has just refused. */
static uint32_t taken_before_refusal(struct ib_receiver *receiver)
{
    const struct ibv_recv_wr *refused = receiver->refused;
    receiver->refused = NULL;
    return refused != NULL ? (uint32_t)(refused - receiver->chain) : 0;
}

/* Counts the requests that the provider took, and sets `*posted` to those and `earlier` ones. */
static RP__COLD rp_status stop_short(struct ib_qp *qp, int result, uint32_t earlier,
                                     uint32_t *posted)
{
    const int error = rp__ib_errno(result);
    const uint32_t taken = taken_before_refusal(&qp->receiver);
    rp__count(&qp->handle.counters.receives_posted, taken);
    ib_report(posted, earlier + taken);
    return error == ENOMEM ? rp__recv_queue_full(&qp->handle)
                           : rp__ib_fail_post(&qp->handle.object, error, earlier + taken);
}

/* Posts up to one chain's worth, and adds what the provider took to `*done`. */
static rp_status post_chain(struct ib_qp *qp, const rp_recv_wr *wrs, uint32_t count, uint32_t *done)
{
    rp_qp *handle = &qp->handle;
    struct ib_receiver *receiver = &qp->receiver;
    if (!atomic_load_explicit(&handle->takes_receives, memory_order_relaxed))
        return rp__refuse_recv(handle, wrs);
    const uint32_t valid = build_chain(receiver->chain, wrs, count, handle->attr.max_recv_sge);
    const int result =
        valid != 0 ? ibv_post_recv(qp->verbs, receiver->chain, &receiver->refused) : 0;
    if (result != 0)
        return stop_short(qp, result, *done, done);
    rp__count(&handle->counters.receives_posted, valid);
    *done += valid;
    return valid == count ? RP_OK : rp__refuse_recv(handle, &wrs[valid]);
}

static RP__NOINLINE rp_status post_any(struct ib_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                                       uint32_t *posted)
{
    const uint32_t room = RP__MAX(qp->handle.attr.recv_depth, 1);
    uint32_t done = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&qp->receiver.lock);
    while (status == RP_OK && done < count)
        status = post_chain(qp, wrs + done, RP__MIN(count - done, room), &done);
    rp__unlock(&qp->receiver.lock, hold);
    ib_report(posted, done);
    return status;
}

/* Takes the lock, builds the chain and reports success ahead of the provider's answer, if the
 * short cut applies. `count` is from 1 to the depth. */
RP__INLINE bool prepare(struct ib_receiver *receiver, const rp_recv_wr *wrs, uint32_t count,
                        uint32_t max_sge, uint32_t *posted)
{
    if (RP__UNLIKELY(rp__lock_try_biased(&receiver->lock) == NULL))
        return false;
    if (RP__UNLIKELY(build_chain(receiver->chain, wrs, count, max_sge) != count)) {
        ib_leave(&receiver->lock);
        return false;
    }
    receiver->posted = posted;
    ib_report(posted, count);
    return true;
}

RP__INLINE rp_status post_valid(struct ib_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                                uint32_t *posted)
{
    rp_qp *handle = &qp->handle;
    struct ib_receiver *receiver = &qp->receiver;
    if (RP__UNLIKELY(!atomic_load_explicit(&handle->takes_receives, memory_order_relaxed)) ||
        !prepare(receiver, wrs, count, handle->attr.max_recv_sge, posted))
        return post_any(qp, wrs, count, posted);
    int result = ibv_post_recv(qp->verbs, receiver->chain, &receiver->refused);
    if (RP__LIKELY(result == 0))
        rp__count(&handle->counters.receives_posted, count);
    else
        result = stop_short(qp, result, 0, receiver->posted);
    ib_leave(&receiver->lock);
    return (rp_status)result;
}

static RP__NOINLINE rp_status post_several(struct ib_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                                           uint32_t *posted)
{
    return count - 1 < qp->handle.attr.recv_depth ? post_valid(qp, wrs, count, posted)
                                                  : post_any(qp, wrs, count, posted);
}

static rp_status post_to_adapter(rp_qp *handle, const rp_recv_wr *wrs, uint32_t count,
                                 uint32_t *posted)
{
    return RP__LIKELY(count == 1) ? post_valid(ib_qp(handle), wrs, 1, posted)
                                  : post_several(ib_qp(handle), wrs, count, posted);
}

/* Soft-RoCE never hears of a posted receive, so in the error state it has to be told to flush. */
static rp_status post_to_soft_roce(rp_qp *handle, const rp_recv_wr *wrs, uint32_t count,
                                   uint32_t *posted)
{
    const rp_status status = post_to_adapter(handle, wrs, count, posted);
    if (atomic_load(&handle->state) == RP_QP_ERROR)
        rp__ib_qp_flush(ib_qp(handle));
    return status;
}

void rp__ib_post_recv_install(struct ib_qp *qp)
{
    const bool soft_roce = ib_device_of(&qp->handle.object)->soft_roce;
    qp->handle.post_recv = soft_roce ? post_to_soft_roce : post_to_adapter;
}

static RP__COLD rp_status stop_srq_short(struct ib_srq *srq, int result, uint32_t earlier,
                                         uint32_t *posted)
{
    const int error = rp__ib_errno(result);
    const uint32_t taken = taken_before_refusal(&srq->receiver);
    ib_report(posted, earlier + taken);
    return error == ENOMEM ? rp__fail_static(RP_ERR_QUEUE_FULL, "the SRQ is full")
                           : rp__ib_fail_post(&srq->handle.object, error, earlier + taken);
}

static rp_status post_srq_chain(struct ib_srq *srq, const rp_recv_wr *wrs, uint32_t count,
                                uint32_t *done)
{
    struct ib_receiver *receiver = &srq->receiver;
    const uint32_t valid = build_chain(receiver->chain, wrs, count, srq->handle.max_sge);
    const int result =
        valid != 0 ? ibv_post_srq_recv(srq->verbs, receiver->chain, &receiver->refused) : 0;
    if (result != 0)
        return stop_srq_short(srq, result, *done, done);
    *done += valid;
    return valid == count ? RP_OK : rp__refuse_srq_recv(&srq->handle, &wrs[valid]);
}

static RP__NOINLINE rp_status post_any_to_srq(struct ib_srq *srq, const rp_recv_wr *wrs,
                                              uint32_t count, uint32_t *posted)
{
    rp_status status = RP_OK;
    uint32_t done = 0;
    rp__lock_hold hold = rp__lock(&srq->receiver.lock);
    while (status == RP_OK && done < count)
        status = post_srq_chain(srq, wrs + done, RP__MIN(count - done, srq->handle.depth), &done);
    rp__unlock(&srq->receiver.lock, hold);
    ib_report(posted, done);
    return status;
}

RP__INLINE rp_status post_valid_to_srq(struct ib_srq *srq, const rp_recv_wr *wrs, uint32_t count,
                                       uint32_t *posted)
{
    struct ib_receiver *receiver = &srq->receiver;
    if (!prepare(receiver, wrs, count, srq->handle.max_sge, posted))
        return post_any_to_srq(srq, wrs, count, posted);
    int result = ibv_post_srq_recv(srq->verbs, receiver->chain, &receiver->refused);
    if (RP__UNLIKELY(result != 0))
        result = stop_srq_short(srq, result, 0, receiver->posted);
    ib_leave(&receiver->lock);
    return (rp_status)result;
}

rp_status rp__ib_post_srq_recv(rp_srq *handle, const rp_recv_wr *wrs, uint32_t count,
                               uint32_t *posted)
{
    struct ib_srq *srq = ib_srq(handle);
    if (RP__LIKELY(count == 1))
        return post_valid_to_srq(srq, wrs, 1, posted);
    return count - 1 < handle->depth ? post_valid_to_srq(srq, wrs, count, posted)
                                     : post_any_to_srq(srq, wrs, count, posted);
}
