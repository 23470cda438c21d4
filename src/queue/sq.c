#include "queue/sq.h"

#include "queue/sge.h"

static size_t deferred_stride(const rp_qp_attr *attr)
{
    return sizeof(struct rp__deferred) +
           RP__MAX(attr->max_send_sge * sizeof(rp_sge),
                   sizeof(rp_sge) + rp__align_up(attr->max_inline, sizeof(rp_sge)));
}

size_t rp__sq_size(const rp_qp_attr *attr)
{
    return rp__next_power_of_two(attr->send_depth) *
           (sizeof(struct rp__sqe) + deferred_stride(attr));
}

void rp__sq_init(struct rp__sq *sq, const rp_qp_attr *attr, uint8_t *memory)
{
    const size_t slots = rp__next_power_of_two(attr->send_depth);
    *sq = (struct rp__sq){
        .entries = (struct rp__sqe *)(void *)memory,
        .mask = (uint32_t)slots - 1,
        .signal_all = (attr->flags & RP_QP_SIGNAL_ALL) != 0 ? RP_SEND_SIGNALED : 0,
        .deferred_stride = (uint32_t)deferred_stride(attr),
        .deferred = memory + slots * sizeof(struct rp__sqe),
    };
    rp__sq_reset(sq);
}

void rp__sq_reset(struct rp__sq *sq)
{
    sq->released = sq->completed = sq->started = sq->tail = sq->signaled_tail = RP__FIRST_POSITION;
    sq->reported = RP__FIRST_POSITION;
}

void rp__sq_defer(struct rp__sq *sq, const rp_send_wr *wr, uint32_t length)
{
    struct rp__deferred *deferred = rp__sq_deferred(sq, sq->tail);
    deferred->wr = *wr;
    deferred->wr.sges = deferred->sges;
    deferred->length = length;
    if ((wr->flags & RP_SEND_INLINE) != 0) {
        struct rp__iov source;
        uint8_t *copy = (uint8_t *)&deferred->sges[1];
        rp__iov_of_send(&source, NULL, 0, wr);
        rp__iov_gather(&source, copy, length);
        deferred->sges[0] = (rp_sge){.addr = (uintptr_t)copy, .length = length};
        deferred->wr.sge_count = 1;
    } else {
        for (uint32_t i = 0; i < wr->sge_count; i++)
            deferred->sges[i] = wr->sges[i];
    }
    rp__sq_append(sq, wr, 0);
}

void rp__sq_flush(struct rp__sq *sq, rp_qp *qp, rp_wc_status first)
{
    for (rp_wc_status status = first; sq->completed != sq->tail; status = RP_WC_FLUSH_ERR) {
        const struct rp__sqe *sqe = rp__sq_entry(sq, sq->completed++);
        rp__sq_complete(sq, qp, sqe->id, sqe->opcode, 0, status);
    }
    sq->started = sq->tail;
}
