/* A QP's life and states. Its group's lock guards its fields, unless they say otherwise. The
 * requester owns `sq` and `tx`, the responder `rx`, and the connection manager `cm`. */
#ifndef RP_SOFT_QP_H
#define RP_SOFT_QP_H

#include "queue/rq.h"
#include "queue/sq.h"
#include "soft/group.h"

struct soft_requester {
    /* The transport numbers what it sends, in units of its own, from RP__FIRST_POSITION. */
    uint32_t position;
    uint32_t acked;
    uint32_t fetches; /* responses to reads and atomics that have yet to arrive */
    uint32_t reads;   /* no fewer than the reads and atomics that are in flight */
    bool attached;    /* the transport has a way to the peer's QP */
    bool peer_gone;   /* it never will, so there is nothing to wait for */
    bool mismatched;  /* that QP expects another PSN or service, so it would not answer */
    bool discarding;  /* UC: requests are being lost on the way */
    char *loss;       /* why the peer has gone, if the transport knows; it owns the text */
    uint32_t copied;  /* bytes that the transport has moved itself, in this run of requests */

    /* The request at `sq.started`. */
    bool begun;
    uint32_t offset; /* these two are the transport's, and start at 0 for each request */
    uint32_t phase;
    rp_wc_status error;
    bool injected; /* `error` comes from fault injection */
    uint64_t not_before_ns;

    /* The stall that began when the QP last made progress. */
    enum soft_stall stall;
    uint32_t stalled_at;
    uint64_t stalled_since_ns;
    struct rp__countdown timeout; /* leaves out time during which this process was stopped */
    uint64_t next_wake_ns;
    uint32_t peer_work_ns; /* how long the peer may need for the latest message, once it looks */
};

struct soft_responder {
    struct rp__rq *queue;    /* the QP's own, or its SRQ's */
    struct rp__rqe *claimed; /* a copy of the receive that the current message is filling */
    bool has_claim;
    bool rnr;         /* the next message waits for a receive */
    bool dropping;    /* UC: the current message is being thrown away */
    bool established; /* a message has arrived since RTR */
    rp_wc_status nak; /* what the peer is told of the message that was refused */
    struct rp__list rnr_node;
};

enum soft_cm_state {
    SOFT_CM_IDLE,
    SOFT_CM_DIALING,
    SOFT_CM_REQUESTED,
    SOFT_CM_ACCEPTED,
    SOFT_CM_ANSWERED, /* the connecting side has yet to confirm */
    SOFT_CM_CONNECTED,
};

/* Under the device's mutex instead. */
struct soft_cm {
    enum soft_cm_state state;
    struct soft_peer *peer;
    struct rp__list peer_node;
    struct rp__link_address address; /* the one dialled */
    uint32_t peer_qp;
    bool fresh_dial; /* the request did not go over a connection that stood already */
    struct soft_cm_message request;
};

struct soft_qp {
    rp_qp base;
    struct soft_member member;
    struct soft_device *device;
    uint32_t pd;
    bool paused;   /* by an injected fault, as are the next two */
    bool screened; /* each request is shown to rp__fault_screen_work() */
    uint64_t read_delay_ns;
    struct rp__sq sq;
    struct rp__rq rq; /* unused with an SRQ, except that `entries` is the start of the allocation */
    struct soft_responder rx;
    struct soft_requester tx;

    struct rp__list active_node;
    uint32_t idle_scans;        /* since it became active or last had traffic */
    struct rp__list woken_node; /* under the device's `wake_mutex` */

    rp_qp_tuning tuning;
    rp_endpoint peer;
    uint32_t qkey;
    struct soft_cm cm;
};

RP__INLINE rp_qp_state soft_qp_state(const struct soft_qp *qp)
{
    return atomic_load_explicit(&qp->base.state, memory_order_relaxed);
}

RP__INLINE bool soft_has_outstanding(const struct soft_qp *qp)
{
    return qp->sq.completed != qp->sq.tail;
}

/* A first PSN for a QP that has not chosen one. Nothing here counts packets, so only that is
 * checked. */
static inline uint32_t soft_psn_of(uint32_t qp_num)
{
    return (qp_num * 2654435761U) & 0xffffffU;
}

#define SOFT_EXPECTS_ANY_PSN (RP__PSN_MASK + 1)
#define SOFT_EXPECTS_UC (SOFT_EXPECTS_ANY_PSN * 2)

/* What a connected QP expects of its peer's first request. The transport shows it to that peer. */
static inline uint32_t soft_expectation(const struct soft_qp *qp)
{
    const bool any = qp->peer.psn == 0 && (qp->base.attr.flags & RP_QP_EXACT) == 0;
    return (any ? SOFT_EXPECTS_ANY_PSN : qp->peer.psn) |
           (qp->base.attr.type == RP_QP_UC ? SOFT_EXPECTS_UC : 0);
}

/* A UC responder takes up whatever PSN a message starts with. */
static inline bool soft_meets_expectation(const struct soft_qp *qp, uint32_t expectation)
{
    if (qp->base.attr.type == RP_QP_UC)
        return (expectation & SOFT_EXPECTS_UC) != 0;
    return expectation == SOFT_EXPECTS_ANY_PSN ||
           expectation == rp__first_psn(&qp->tuning, soft_psn_of(qp->base.local.qp_num));
}

/* With the device's mutex. Null if there is none. */
static inline struct soft_qp *soft_qp_find(const struct soft_device *device, uint32_t number)
{
    return rp__handles_find(&device->qps, number);
}

/* These need the group's lock. */

/* Takes what has arrived and what has been acknowledged, as an adapter would have by now. */
void rp__soft_qp_catch_up(struct soft_qp *qp);
/* Records why the oldest request is about to fail. With a null `cause` it works that out from the
 * status and the request. */
void rp__soft_record_failure(struct soft_qp *qp, rp_wc_status status, const char *cause) RP__COLD;
/* Enters the error state. The oldest request completes with `first`, and all other work flushes.
 * Unless a cause has been recorded, it records one as with a null `cause` above. */
void rp__soft_qp_fail(struct soft_qp *qp, rp_wc_status first);
/* Flushes all work and raises RP_EVENT_QP_FATAL, unless the QP is not running anyway. */
void rp__soft_qp_fail_fatally(struct soft_qp *qp, const char *cause);
/* Takes a copy of the device's faults. */
void rp__soft_qp_impair(struct soft_qp *qp);

/* These need the device's mutex instead. */

/* The transport's `qp_create` calls this, and sets `post_send`. */
rp_status rp__soft_qp_create(rp_qp *base);
void rp__soft_qp_reset(struct soft_qp *qp);
/* The QP has been reset. */
void rp__soft_qp_destroy(struct soft_qp *qp);
/* `peer` is the way to `transition->peer`, if the QP is about to connect and that device exists. */
rp_status rp__soft_qp_transition(struct soft_qp *qp, const struct rp__transition *transition,
                                 struct soft_peer *peer);
rp_status rp__soft_qp_refresh(rp_qp *base);
void rp__soft_qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog);

static inline bool soft_transition_connects(const struct soft_qp *qp,
                                            const struct rp__transition *transition)
{
    return qp->base.attr.type != RP_QP_UD && transition->from == RP_QP_INIT &&
           (transition->to == RP_QP_RTR || transition->to == RP_QP_RTS);
}

#endif
