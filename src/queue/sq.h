/* A send queue in software: its slots, the requests that wait to start, and their completions.
 * The backend's data-path lock guards it. The QP's CQs are of type `struct rp__swcq`. */
#ifndef RP_QUEUE_SQ_H
#define RP_QUEUE_SQ_H

#include "core/post.h"
#include "queue/cq.h"

/* What the completion of any posted request needs. */
struct rp__sqe {
    uint64_t id;
    uint32_t end; /* the backend's: for instance, the acknowledgement that completes it */
    uint16_t opcode;
    uint16_t signaled;
};

/* A copy of a request that could not start, or finish, while it was being posted. */
struct rp__deferred {
    rp_send_wr wr; /* `sges` points below; `ah` may have been destroyed since */
    uint32_t length;
    rp_sge sges[]; /* or one SGE, and the inline data after it */
};

/* released <= completed <= started <= tail, modulo 2^32. The backend advances `started`. */
struct rp__sq {
    struct rp__sqe *entries;
    uint32_t mask;
    uint32_t
        released; /* slots before this are free: their completion, or a later one, was polled */
    uint32_t completed;
    uint32_t started;
    uint32_t tail;
    uint32_t signaled_tail; /* just past the last signalled request */
    uint32_t signal_all;    /* RP_SEND_SIGNALED or 0 */
    uint32_t deferred_stride;
    uint32_t reported; /* just past the last request for which rp__sq_complete() was called */
    uint8_t *deferred;
};

/* The bytes that rp__sq_init() needs, a multiple of 8, for a QP with these granted attributes. */
size_t rp__sq_size(const rp_qp_attr *attr);
/* The caller provides and frees `memory`, so that a QP's queues can share one allocation. */
void rp__sq_init(struct rp__sq *sq, const rp_qp_attr *attr, uint8_t *memory);
/* Forgets every request. The caller also purges the CQ, whose entries point into the queue. */
void rp__sq_reset(struct rp__sq *sq);

/* Appends a copy of an admitted request, with its inline data. */
void rp__sq_defer(struct rp__sq *sq, const rp_send_wr *wr, uint32_t length);
/* Completes every request: the oldest with `first`, and the others as flushed. */
void rp__sq_flush(struct rp__sq *sq, rp_qp *qp, rp_wc_status first);

RP__INLINE bool rp__sq_is_full(const struct rp__sq *sq, const rp_qp *qp)
{
    return sq->tail - sq->released >= qp->attr.send_depth;
}

/* Checks a request and that it has a slot, and counts it. Then append or defer it. */
RP__INLINE rp_status rp__sq_admit(const struct rp__sq *sq, rp_qp *qp, const rp_send_wr *wr,
                                  uint32_t *length)
{
    if (RP__UNLIKELY(!rp__send_wr_valid(qp, wr, length) ||
                     (qp->attr.type == RP_QP_UD && !rp__datagram_wr_valid(qp, wr))))
        return rp__refuse_send(qp, wr);
    if (RP__UNLIKELY(rp__sq_is_full(sq, qp)))
        return rp__send_queue_full(qp);
    rp__count_traffic(&qp->counters.posted[wr->opcode], *length);
    return RP_OK;
}

RP__INLINE bool rp__sq_signals(const struct rp__sq *sq, const rp_send_wr *wr)
{
    return ((wr->flags | sq->signal_all) & RP_SEND_SIGNALED) != 0;
}

/* Appends a request without keeping a copy. Returns the new tail, which the caller stores in
 * `started` if it has started the request. */
RP__INLINE uint32_t rp__sq_append(struct rp__sq *sq, const rp_send_wr *wr, uint32_t end)
{
    const bool signaled = rp__sq_signals(sq, wr);
    const uint32_t tail = sq->tail + 1;
    sq->entries[sq->tail & sq->mask] =
        (struct rp__sqe){wr->id, end, (uint16_t)wr->opcode, signaled};
    sq->tail = tail;
    if (signaled)
        sq->signaled_tail = tail;
    return tail;
}

RP__INLINE struct rp__sqe *rp__sq_entry(const struct rp__sq *sq, uint32_t position)
{
    return &sq->entries[position & sq->mask];
}

RP__INLINE struct rp__deferred *rp__sq_deferred(const struct rp__sq *sq, uint32_t position)
{
    return (struct rp__deferred *)(void *)(sq->deferred +
                                           (size_t)(position & sq->mask) * sq->deferred_stride);
}

/* Pushes the completion of the request just before `completed`, which the caller has advanced, and
 * counts it if it failed. `length` is reported only for a read or an atomic. */
RP__INLINE void rp__sq_complete(struct rp__sq *sq, rp_qp *qp, uint64_t id, rp_opcode opcode,
                                uint32_t length, rp_wc_status status)
{
    static const uint8_t wc_opcodes[RP__OPCODE_COUNT] = {
        [RP_OP_SEND] = RP_WC_SEND,
        [RP_OP_SEND_IMM] = RP_WC_SEND,
        [RP_OP_WRITE] = RP_WC_WRITE,
        [RP_OP_WRITE_IMM] = RP_WC_WRITE,
        [RP_OP_READ] = RP_WC_READ,
        [RP_OP_COMPARE_SWAP] = RP_WC_COMPARE_SWAP,
        [RP_OP_FETCH_ADD] = RP_WC_FETCH_ADD,
        [RP_OP_SEND_INVALIDATE] = RP_WC_SEND,
        [RP_OP_INVALIDATE] = RP_WC_INVALIDATE,
        [RP_OP_BIND] = RP_WC_BIND,
    };
    rp_wc wc = {.id = id, .status = status, .qp_num = qp->local.qp_num};
    /* An adapter leaves the other fields undefined after a failure, so they stay zero here. */
    if (RP__LIKELY(status == RP_WC_SUCCESS)) {
        wc.opcode = (rp_wc_opcode)wc_opcodes[opcode];
        wc.length = rp__opcode_fetches(opcode) ? length : 0;
    } else {
        rp__count(&qp->counters.errors[status], 1);
    }
    sq->reported = sq->completed;
    rp__swcq_push((struct rp__swcq *)qp->attr.send_cq, &wc, status != RP_WC_SUCCESS, &sq->released,
                  sq->completed);
}

/* Appends and completes a request that the backend has already carried out. Nothing earlier is
 * outstanding. */
RP__INLINE void rp__sq_append_finished(struct rp__sq *sq, rp_qp *qp, const rp_send_wr *wr,
                                       rp_opcode opcode, uint32_t length, rp_wc_status status)
{
    sq->completed = sq->started = ++sq->tail;
    if (status != RP_WC_SUCCESS || rp__sq_signals(sq, wr))
        rp__sq_complete(sq, qp, wr->id, opcode, length, status);
}

#endif
