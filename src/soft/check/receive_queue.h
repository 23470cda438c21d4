/* QPs' own receive queues, and SRQs, in the checking mode: their receives, from the post until the
 * completion is polled. It also owns each device's `srq_receives`. rp__check_lock guards them. */
#ifndef RP_SOFT_CHECK_RECEIVE_QUEUE_H
#define RP_SOFT_CHECK_RECEIVE_QUEUE_H

#include "soft/check/ring.h"

struct check_rq {
    rp_qp *qp;
    rp_status (*post_recv)(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
    struct check_ring ring;
};

/* While the QP still has the transport's post function. */
void rp__check_rq_init(struct check_rq *rq, rp_qp *qp);
/* For a QP that is reset: forgets its receives, and those that it has taken from its SRQ. */
void rp__check_rq_clear(struct check_rq *rq);
rp_status rp__check_rq_post(struct check_rq *rq, struct rp__site *site, const rp_recv_wr *wr);
/* Finishes the completion's receive, and is false if its memory is gone. `limit` is the position up
 * to which the transport has freed slots. With no `wc`, it forgets all receives before that. */
bool rp__check_rq_match(struct check_rq *rq, const rp_wc *wc, uint32_t limit);

/* Limits that no receive is before, and that every receive is before. */
static inline uint32_t check_rq_limit_for_none(const struct check_rq *rq)
{
    return rq->ring.tail - rq->qp->attr.recv_depth;
}

static inline uint32_t check_rq_limit_for_all(const struct check_rq *rq)
{
    return rq->ring.tail;
}

/* These two need only the device's mutex. Opening sets the operations and size of SRQs in `ops`. */
void rp__check_srqs_open(struct check_device *device);
void rp__check_srqs_close(struct check_device *device);
/* The SRQ's receive that a completion's id stands for, or null. */
struct check_request *rp__check_srq_find(const struct check_device *device, uint64_t id);
/* Finishes it, and gives the completion the program's id. False if its memory is gone. */
bool rp__check_srq_match(struct check_device *device, struct check_request *request, rp_wc *wc);
/* Where it was created. Needs no lock. */
struct rp__site *rp__check_srq_site(const rp_srq *srq);

#endif
