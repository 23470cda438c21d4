/* A QP's receive queue, or an SRQ's, which the device's lock guards. A buffer that the daemon
 * cannot reach gets a bounce buffer of its full length, and is copied out when it completes. */
#ifndef RP_PROXY_CLIENT_RECEIVE_H
#define RP_PROXY_CLIENT_RECEIVE_H

#include "proxy/client/bounce.h"
#include "proxy/client/cq.h"
#include "queue/rq.h"

/* A receive's place in a tag is a slot and that slot's generation. */
#define QUEUE_DEPTH_MAX (1U << 20)

/* `rq` holds the receives that wait to be issued. An issued one moves to a slot, because those of
 * an SRQ complete in any order. */
struct recv_queue {
    struct rp__rq rq;
    struct proxy_pd *pd;
    struct proxy_qp *qp; /* null in an SRQ */
    uint32_t handle;
    /* No send may pass a receive that waits here, because the peer would not retry, or because the
     * caller counts on that order instead of on the handover. */
    bool precedes_sends;
    uint32_t issued; /* how many slots are in use */
    uint32_t staged; /* how many of those have a bounce buffer */
    uint32_t fresh;  /* slots from here on were never used */
    uint8_t *slots;  /* the start of the queue's one allocation */
    size_t stride;
    struct rp__list free_slots;
    struct rp__list issued_slots;
    struct rp__list stalled;
};

/* These three do not need the lock. */
rp_status rp__recv_queue_init(struct recv_queue *queue, rp_pd *pd, uint32_t depth,
                              uint32_t max_sge);
rp_status rp__proxy_post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
rp_status rp__proxy_post_srq_recv(rp_srq *base, const rp_recv_wr *wrs, uint32_t count,
                                  uint32_t *posted);

void rp__recv_queue_advance(struct recv_queue *queue);
void rp__recv_queue_complete(struct recv_queue *queue, uint32_t place, struct proxy_cq *cq,
                             rp_wc *wc);
/* Empties the queue, with a flushed completion for each receive or with none. */
void rp__recv_queue_clear(struct recv_queue *queue, bool flush);

/* How many receives have yet to complete. */
RP__INLINE uint32_t rp__recv_queue_count(const struct recv_queue *queue)
{
    return queue->issued + rp__rq_count(&queue->rq);
}

#endif
