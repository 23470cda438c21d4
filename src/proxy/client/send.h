/* A QP's send queue, which the device's lock guards.
 *
 * A request on shared memory goes straight into the ring as one fragment. Any other is deferred,
 * and issued in order as room allows: inline, through one bounce buffer, or in segments where the
 * peer cannot tell, which is for reads and for writes without an immediate. */
#ifndef RP_PROXY_CLIENT_SEND_H
#define RP_PROXY_CLIENT_SEND_H

#include "proxy/client/bounce.h"
#include "queue/sq.h"

/* One request on the real send queue: a whole request of the caller's, or a segment of one. */
struct fragment {
    uint32_t request; /* its position in `sq` */
    uint32_t flags;
    uint32_t offset;
    uint32_t length;
    struct bounce bounce;
};

/* A request counts as started once its last fragment has been issued. An SQE's `end` holds the
 * daemon's handle of a deferred datagram's AH, or says that the request was never deferred.
 * Fragments are numbered, and the numbers wrap. */
struct send_queue {
    struct rp__sq sq;
    uint32_t pd;
    uint32_t next_fragment;
    uint32_t oldest_fragment;
    uint32_t real_depth;
    uint32_t mask;
    struct fragment *fragments; /* the start of the queue's one allocation */
    uint32_t issued_bytes;      /* of the oldest deferred request */
    uint32_t inline_limit;      /* for staged data */
    uint32_t fetches;           /* fragments in flight that bring data back */
    uint32_t unreported;        /* fragments in flight whose completion the caller may yet get */
    uint32_t unsignalled;       /* segments since the last signalled one */
    uint64_t staged_bytes;
    struct rp__list stalled;
};

/* These three do not need the lock. */
rp_status rp__send_queue_init(struct proxy_qp *qp, uint32_t real_depth);
rp_status rp__proxy_post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted);
uint32_t rp__proxy_sends_held(rp_qp *base);

void rp__send_queue_advance(struct proxy_qp *qp);
void rp__send_queue_complete(struct proxy_qp *qp, uint32_t place, rp_wc *wc);
/* Empties the queue, with a flushed completion for each request or with none. */
void rp__send_queue_clear(struct proxy_qp *qp, bool flush);

#endif
