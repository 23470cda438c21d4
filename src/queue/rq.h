/* A receive queue in software, a QP's own or an SRQ's: posting, slots, the SRQ limit, completions.
 * The backend's data-path lock guards it. A QP's CQs are of type `struct rp__swcq`. */
#ifndef RP_QUEUE_RQ_H
#define RP_QUEUE_RQ_H

#include "queue/cq.h"
#include "queue/sge.h"

struct rp__rqe {
    uint64_t id;
    uint32_t sge_count;
    rp_sge sges[];
};

/* Receives from `head` to `tail` are posted and not yet consumed. A QP's slot stays taken until its
 * completion is polled, and an SRQ's only until it is consumed. */
struct rp__rq {
    uint8_t *entries;
    uint32_t stride;
    uint32_t mask;
    uint32_t depth;
    uint32_t released; /* a QP's first slot still taken; an SRQ never reads it */
    uint32_t head;
    uint32_t tail;
    uint32_t pd;    /* the object id of the PD that its buffers must be in */
    uint32_t limit; /* an SRQ's armed limit, or 0 */
    rp_srq *srq;    /* null in a QP's own */
};

/* The bytes that rp__rq_init() needs, a multiple of 8. */
size_t rp__rq_size(uint32_t depth, uint32_t max_sge);
/* The caller provides and frees `memory`, and sets `srq` afterwards for an SRQ. */
void rp__rq_init(struct rp__rq *rq, const rp_pd *pd, uint32_t depth, uint32_t max_sge,
                 uint8_t *memory);
/* Forgets every receive. The caller also purges the CQ, whose entries point into the queue. */
void rp__rq_reset(struct rp__rq *rq);

/* These check, count and append, as `post_recv` promises. `posted` is not null. If the QP is in the
 * error state, follow the first with a flush. */
rp_status rp__rq_post(struct rp__rq *rq, rp_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                      uint32_t *posted);
rp_status rp__rq_post_shared(struct rp__rq *rq, const rp_recv_wr *wrs, uint32_t count,
                             uint32_t *posted);

/* Why a receive cannot take `length` bytes, or RP_WC_SUCCESS and its buffers. */
rp_wc_status rp__rqe_check(const struct rp__rqe *rqe, const struct rp__regions *regions,
                           uint32_t pd, uint64_t length, struct rp__iov *iov);
/* Counts and pushes the completion of the receive that `qp` consumed last. */
void rp__rq_complete(struct rp__rq *rq, rp_qp *qp, const rp_wc *wc, bool solicited);
/* Completes all of a QP's own receives as flushed. Does nothing to an SRQ. */
void rp__rq_flush(struct rp__rq *rq, rp_qp *qp);

void rp__rq_limit_reached(struct rp__rq *rq) RP__COLD;

RP__INLINE uint32_t rp__rq_count(const struct rp__rq *rq)
{
    return rq->tail - rq->head;
}

RP__INLINE struct rp__rqe *rp__rq_entry(const struct rp__rq *rq, uint32_t position)
{
    return (struct rp__rqe *)(void *)(rq->entries + (size_t)(position & rq->mask) * rq->stride);
}

/* Consumes the oldest receives, and raises an SRQ's limit event. The next post to an SRQ may
 * overwrite them, so copy one that is still needed after the lock is released. */
RP__INLINE void rp__rq_consume(struct rp__rq *rq, uint32_t count)
{
    rq->head += count;
    if (RP__UNLIKELY(rp__rq_count(rq) < rq->limit))
        rp__rq_limit_reached(rq);
}

/* The fast path of posting: appends a whole batch if it fits and each request has one SGE, and
 * otherwise nothing. `oldest` is the first slot still taken. It neither checks the QP's state nor
 * counts. */
RP__INLINE bool rp__rq_append_plain(struct rp__rq *rq, uint32_t oldest, const rp_recv_wr *wrs,
                                    uint32_t count)
{
    /* A copy, so that the compiler need not reload the fields after each store to an entry. */
    const struct rp__rq shape = *rq;
    if (RP__UNLIKELY(count > shape.depth - (shape.tail - oldest)))
        return false;
    uint32_t tail = shape.tail;
    for (const rp_recv_wr *wr = wrs; wr != wrs + count; wr++) {
        if (RP__UNLIKELY(wr->sge_count != 1) || RP__UNLIKELY(wr->sges == NULL))
            return false;
        struct rp__rqe *rqe = rp__rq_entry(&shape, tail++);
        rqe->id = wr->id;
        rqe->sge_count = 1;
        rqe->sges[0] = wr->sges[0];
    }
    rq->tail = tail;
    return true;
}

#endif
