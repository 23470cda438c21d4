/* The checks that every posted request passes, so that all devices refuse the same posts.
 * They are inline so that a backend checks and converts in one pass. */
#ifndef RP_CORE_POST_H
#define RP_CORE_POST_H

#include "core/object.h"

#define RP__SEND_FLAGS (RP_SEND_FENCE | RP_SEND_SIGNALED | RP_SEND_SOLICITED | RP_SEND_INLINE)

/* Each sets the error message for a request that failed its check, and returns the status. */
rp_status rp__refuse_send(const rp_qp *qp, const rp_send_wr *wr) RP__COLD;
rp_status rp__refuse_recv(const rp_qp *qp, const rp_recv_wr *wr) RP__COLD;
rp_status rp__refuse_srq_recv(const rp_srq *srq, const rp_recv_wr *wr) RP__COLD;
/* These count the stall and return RP_ERR_QUEUE_FULL, cheaply. */
rp_status rp__send_queue_full(rp_qp *qp);
rp_status rp__recv_queue_full(rp_qp *qp);

RP__INLINE uint64_t rp__sge_bytes(const rp_sge *sges, uint32_t count)
{
    if (RP__LIKELY(count == 1))
        return sges[0].length;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < count; i++)
        bytes += sges[i].length;
    return bytes;
}

RP__INLINE bool rp__opcode_is_atomic(rp_opcode opcode)
{
    return opcode >= RP_OP_COMPARE_SWAP && opcode <= RP_OP_FETCH_ADD;
}

/* Whether it is a write, a read or an atomic, which names the peer's memory by address and key. */
RP__INLINE bool rp__opcode_is_one_sided(rp_opcode opcode)
{
    return opcode >= RP_OP_WRITE && opcode <= RP_OP_FETCH_ADD;
}

/* Whether data flows back into the local buffer. */
RP__INLINE bool rp__opcode_fetches(rp_opcode opcode)
{
    return opcode >= RP_OP_READ && opcode <= RP_OP_FETCH_ADD;
}

RP__INLINE bool rp__atomic_address_valid(const rp_qp *qp, const rp_send_wr *wr)
{
    return RP__LIKELY(wr->remote_addr % sizeof(uint64_t) == 0) ||
           (qp->attr.flags & RP_QP_EXACT) != 0;
}

/* `opcode` is a valid one. */
RP__INLINE bool rp__takes_opcode(const rp_qp *qp, rp_opcode opcode)
{
    return (atomic_load_explicit(&qp->send_opcodes, memory_order_relaxed) >> opcode & 1U) != 0;
}

/* On success `*length` is the request's total length. */
RP__INLINE bool rp__send_wr_valid(const rp_qp *qp, const rp_send_wr *wr, uint32_t *length)
{
    const uint32_t allowed = atomic_load_explicit(&qp->send_opcodes, memory_order_relaxed);
    const uint32_t opcode = (uint32_t)wr->opcode;
    if (RP__UNLIKELY(opcode >= RP__OPCODE_COUNT || (allowed >> opcode & 1U) == 0 ||
                     wr->flags > RP__SEND_FLAGS || wr->sge_count > qp->attr.max_send_sge ||
                     (wr->sges == NULL && wr->sge_count != 0)))
        return false;
    const uint64_t bytes = rp__sge_bytes(wr->sges, wr->sge_count);
    *length = (uint32_t)bytes;
    if ((wr->flags & RP_SEND_INLINE) != 0)
        return bytes <= qp->attr.max_inline &&
               (RP__LIKELY(opcode < RP_OP_READ) || opcode == RP_OP_SEND_INVALIDATE);
    if (RP__UNLIKELY(opcode >= RP_OP_COMPARE_SWAP) && opcode != RP_OP_SEND_INVALIDATE)
        return opcode == RP_OP_INVALIDATE ? wr->sge_count == 0
                                          : wr->sge_count == 1 && bytes == sizeof(uint64_t) &&
                                                rp__atomic_address_valid(qp, wr);
    return bytes <= qp->max_message_size &&
           (wr->opcode != RP_OP_READ || wr->sge_count <= qp->max_read_sge);
}

/* What a UD send must pass as well. One above the MTU is posted, and fails in its completion. */
RP__INLINE bool rp__datagram_wr_valid(const rp_qp *qp, const rp_send_wr *wr)
{
    return wr->ah != NULL && wr->ah->pd == qp->pd && wr->remote_qp <= RP_MULTICAST_QP;
}

RP__INLINE uint32_t rp__datagram_qkey(const rp_qp *qp, const rp_send_wr *wr)
{
    const bool is_own = wr->qkey == 0 ? (qp->attr.flags & RP_QP_EXACT) == 0 : wr->qkey > INT32_MAX;
    return is_own ? qp->attr.qkey : wr->qkey;
}

RP__INLINE bool rp__recv_shape_valid(const rp_recv_wr *wr, uint32_t max_sge)
{
    return wr->sge_count <= max_sge && (wr->sges != NULL || wr->sge_count == 0);
}

RP__INLINE bool rp__recv_wr_valid(const rp_qp *qp, const rp_recv_wr *wr)
{
    return atomic_load_explicit(&qp->takes_receives, memory_order_relaxed) &&
           rp__recv_shape_valid(wr, qp->attr.max_recv_sge);
}

#endif
