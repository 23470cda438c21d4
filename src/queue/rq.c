#include "queue/rq.h"

#include "base/error.h"
#include "core/backend.h"
#include "core/post.h"

static size_t stride(uint32_t max_sge)
{
    return sizeof(struct rp__rqe) + RP__MAX(max_sge, 1) * sizeof(rp_sge);
}

size_t rp__rq_size(uint32_t depth, uint32_t max_sge)
{
    return rp__next_power_of_two(depth) * stride(max_sge);
}

void rp__rq_init(struct rp__rq *rq, const rp_pd *pd, uint32_t depth, uint32_t max_sge,
                 uint8_t *memory)
{
    *rq = (struct rp__rq){
        .stride = (uint32_t)stride(max_sge),
        .mask = (uint32_t)rp__next_power_of_two(depth) - 1,
        .depth = depth,
        .pd = pd->object.id,
    };
    rq->entries = memory;
    rp__rq_reset(rq);
}

void rp__rq_reset(struct rp__rq *rq)
{
    rq->released = rq->head = rq->tail = RP__FIRST_POSITION;
}

static void append(struct rp__rq *rq, const rp_recv_wr *wr)
{
    struct rp__rqe *rqe = rp__rq_entry(rq, rq->tail++);
    rqe->id = wr->id;
    rqe->sge_count = wr->sge_count;
    for (uint32_t i = 0; i < wr->sge_count; i++)
        rqe->sges[i] = wr->sges[i];
}

rp_status rp__rq_post(struct rp__rq *rq, rp_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                      uint32_t *posted)
{
    rp_status status = RP_OK;
    for (*posted = 0; *posted < count && status == RP_OK;) {
        if (RP__UNLIKELY(!rp__recv_wr_valid(qp, &wrs[*posted])))
            status = rp__refuse_recv(qp, &wrs[*posted]);
        else if (RP__UNLIKELY(rq->tail - rq->released >= rq->depth))
            status = rp__recv_queue_full(qp);
        else
            append(rq, &wrs[(*posted)++]);
    }
    rp__count(&qp->counters.receives_posted, *posted);
    return status;
}

rp_status rp__rq_post_shared(struct rp__rq *rq, const rp_recv_wr *wrs, uint32_t count,
                             uint32_t *posted)
{
    *posted = rp__rq_append_plain(rq, rq->head, wrs, count) ? count : 0;
    for (; *posted < count; ++*posted) {
        if (RP__UNLIKELY(!rp__recv_shape_valid(&wrs[*posted], rq->srq->max_sge)))
            return rp__refuse_srq_recv(rq->srq, &wrs[*posted]);
        if (RP__UNLIKELY(rp__rq_count(rq) >= rq->depth))
            return rp__fail_static(RP_ERR_QUEUE_FULL, "cannot post: the SRQ is full");
        append(rq, &wrs[*posted]);
    }
    return RP_OK;
}

rp_wc_status rp__rqe_check(const struct rp__rqe *rqe, const struct rp__regions *regions,
                           uint32_t pd, uint64_t length, struct rp__iov *iov)
{
    if (length > rp__sge_bytes(rqe->sges, rqe->sge_count))
        return RP_WC_LOC_LEN_ERR;
    /* An empty message touches no buffer, so it checks none. */
    const uint32_t count = length == 0 ? 0 : rqe->sge_count;
    return rp__iov_check(iov, regions, pd, rqe->sges, count, RP_ACCESS_LOCAL_WRITE)
               ? RP_WC_SUCCESS
               : RP_WC_LOC_PROT_ERR;
}

void rp__rq_complete(struct rp__rq *rq, rp_qp *qp, const rp_wc *wc, bool solicited)
{
    const bool failed = wc->status != RP_WC_SUCCESS;
    if (failed)
        rp__count(&qp->counters.errors[wc->status], 1);
    else
        rp__count_traffic(&qp->counters.received, wc->length);
    rp__swcq_push((struct rp__swcq *)qp->attr.recv_cq, wc, solicited || failed, &rq->released,
                  rq->head);
}

void rp__rq_flush(struct rp__rq *rq, rp_qp *qp)
{
    while (rq->srq == NULL && rp__rq_count(rq) != 0) {
        const rp_wc wc = {.id = rp__rq_entry(rq, rq->head++)->id,
                          .status = RP_WC_FLUSH_ERR,
                          .qp_num = qp->local.qp_num};
        rp__rq_complete(rq, qp, &wc, true);
    }
}

void rp__rq_limit_reached(struct rp__rq *rq)
{
    rq->limit = 0;
    rp__raise_object_event(&rq->srq->object, RP_EVENT_SRQ_LIMIT_REACHED);
}
