/* Posting receive buffers, to a QP or an SRQ. As with sends, a batch is one call. */
#include <errno.h>

#include "core/post.h"
#include "ib/ib.h"

RP__INLINE void convert(const rp_recv_wr *restrict wr, struct ibv_recv_wr *restrict out)
{
    out->wr_id = wr->id;
    out->sg_list = (struct ibv_sge *)wr->sges;
    out->num_sge = (int)wr->sge_count;
}

/* Converts requests up to the first malformed one, and returns how many. */
RP__INLINE uint32_t build_chain(struct ibv_recv_wr *chain, const rp_recv_wr *wrs, uint32_t count,
                                uint32_t max_sge)
{
    struct ibv_recv_wr *out = chain;
    for (const rp_recv_wr *wr = wrs; wr != wrs + count && rp__recv_shape_valid(wr, max_sge); wr++) {
        convert(wr, out);
        out->next = out + 1;
        out++;
    }
    if (out != chain)
        out[-1].next = NULL;
    return (uint32_t)(out - chain);
}

static uint32_t taken_before(const struct ibv_recv_wr *chain, const struct ibv_recv_wr *refused)
{
    return refused != NULL ? (uint32_t)(refused - chain) : 0;
}

/* Counts the requests before the one that the provider refused, and adds them to `*done`. */
static RP__COLD rp_status stop_short(struct ib_qp *qp, int result, uint32_t *done)
{
    const int error = rp__ib_errno(result);
    const uint32_t taken = taken_before(qp->recv_chain, qp->refused_recv);
    qp->refused_recv = NULL;
    rp__count(&qp->handle.counters.receives_posted, taken);
    *done += taken;
    return error == ENOMEM ? rp__recv_queue_full(&qp->handle)
                           : rp__ib_fail_post(&qp->handle.object, error, *done);
}

/* Posts up to one chain's worth, and adds what the provider took to `*done`. */
RP__INLINE rp_status post_qp_chain(struct ib_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                                   uint32_t *done)
{
    rp_qp *handle = &qp->handle;
    if (!atomic_load_explicit(&handle->takes_receives, memory_order_relaxed))
        return rp__refuse_recv(handle, wrs);
    const uint32_t valid = build_chain(qp->recv_chain, wrs, count, handle->attr.max_recv_sge);
    const int result = valid != 0 ? ibv_post_recv(qp->verbs, qp->recv_chain, &qp->refused_recv) : 0;
    if (result != 0)
        return stop_short(qp, result, done);
    rp__count(&handle->counters.receives_posted, valid);
    *done += valid;
    return valid == count ? RP_OK : rp__refuse_recv(handle, &wrs[valid]);
}

static RP__NOINLINE rp_status post_any(rp_qp *handle, const rp_recv_wr *wrs, uint32_t count,
                                       uint32_t *posted)
{
    struct ib_qp *qp = ib_qp(handle);
    const uint32_t room = RP__MAX(handle->attr.recv_depth, 1);
    uint32_t done = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&qp->recv_lock);
    while (status == RP_OK && done < count)
        status = post_qp_chain(qp, wrs + done, RP__MIN(count - done, room), &done);
    rp__unlock(&qp->recv_lock, hold);
    if (posted != NULL)
        *posted = done;
    return status;
}

static RP__COLD rp_status fail_one(struct ib_qp *qp, int result, uint32_t *posted,
                                   rp__lock_hold hold)
{
    uint32_t done = 0;
    const rp_status status = stop_short(qp, result, &done);
    ib_leave(hold);
    if (posted != NULL)
        *posted = done;
    return status;
}

/* A short cut for one valid request, from the thread that the lock favours. */
static rp_status post_to_adapter(rp_qp *handle, const rp_recv_wr *wrs, uint32_t count,
                                 uint32_t *posted)
{
    struct ib_qp *qp = ib_qp(handle);
    if (count != 1 || RP__UNLIKELY(!rp__recv_wr_valid(handle, wrs)))
        return post_any(handle, wrs, count, posted);
    rp__lock_hold hold = rp__lock_try_biased(&qp->recv_lock);
    if (RP__UNLIKELY(hold == NULL))
        return post_any(handle, wrs, 1, posted);
    struct ibv_recv_wr *const out = qp->recv_chain;
    convert(wrs, out);
    out->next = NULL;
    const int result = ibv_post_recv(qp->verbs, out, &qp->refused_recv);
    if (RP__UNLIKELY(result != 0))
        return fail_one(qp, result, posted, hold);
    rp__count(&handle->counters.receives_posted, 1);
    ib_leave(hold);
    if (posted != NULL)
        *posted = 1;
    return RP_OK;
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

static rp_status post_srq_chain(struct ib_srq *srq, const rp_recv_wr *wrs, uint32_t count,
                                uint32_t *done)
{
    rp_srq *handle = &srq->handle;
    const uint32_t valid = build_chain(srq->chain, wrs, count, handle->max_sge);
    struct ibv_recv_wr *refused = NULL;
    const int result = valid != 0 ? ibv_post_srq_recv(srq->verbs, srq->chain, &refused) : 0;
    *done += result == 0 ? valid : taken_before(srq->chain, refused);
    if (result == 0)
        return valid == count ? RP_OK : rp__refuse_srq_recv(handle, &wrs[valid]);
    const int error = rp__ib_errno(result);
    return error == ENOMEM ? rp__fail_static(RP_ERR_QUEUE_FULL, "the SRQ is full")
                           : rp__ib_fail_post(&handle->object, error, *done);
}

rp_status rp__ib_post_srq_recv(rp_srq *handle, const rp_recv_wr *wrs, uint32_t count,
                               uint32_t *posted)
{
    struct ib_srq *srq = ib_srq(handle);
    rp_status status = RP_OK;
    uint32_t done = 0;
    rp__lock_hold hold = rp__lock(&srq->lock);
    while (status == RP_OK && done < count)
        status = post_srq_chain(srq, wrs + done, RP__MIN(count - done, handle->depth), &done);
    rp__unlock(&srq->lock, hold);
    *posted = done;
    return status;
}
