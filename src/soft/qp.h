/* A queue pair. Its fields are guarded by its domain's lock, unless they say otherwise. */
#ifndef RP_SOFT_QP_H
#define RP_SOFT_QP_H

#include "soft/cq.h"
#include "soft/heap.h"
#include "soft/recv_queue.h"

/* What a request's completion needs. */
struct soft_record {
    uint64_t id;
    uint32_t ring_end; /* it is done once the peer has consumed this far */
    uint16_t opcode;
    uint16_t signaled;
};

/* The whole of a request that could not be finished while it was posted. */
struct soft_deferred {
    rp_send_wr wr;
    uint32_t length;
    rp_sge sges[]; /* or one entry and the inline data */
};

/* released <= completed <= sent <= tail. */
struct soft_send_queue {
    struct soft_record *records;
    uint32_t mask;
    uint32_t released;
    uint32_t completed;
    uint32_t sent;
    uint32_t tail;
    uint32_t signaled_tail; /* just past the last signalled request */
    uint8_t *deferred;
    uint32_t deferred_stride;
    /* About the request at `sent`. */
    uint32_t offset;
    bool begun;
    bool by_ring;
    bool counted_stall;
    rp_wc_status doom;
    uint64_t not_before_ns;
};

/* A piece of the peer's staging area that is in use. */
struct soft_staged {
    uint32_t ring_end;
    uint32_t footprint;
    uint32_t request;
    uint32_t offset;
    uint32_t staged_at;
    uint32_t fetch_length; /* 0 unless an answer is to be copied out */
};

#define SOFT_STAGED_MAX 64U

/* Why the peer is not taking the next message. */
enum soft_obstacle {
    SOFT_OBSTACLE_NONE,       /* on this side, for a reason that passes by itself */
    SOFT_OBSTACLE_SLOW,       /* it has not looked yet, or its process is stopped */
    SOFT_OBSTACLE_NO_RECEIVE, /* an adapter would send RNR */
    SOFT_OBSTACLE_NO_ANSWER,  /* an adapter would drop the message */
};

struct soft_transmitter {
    struct soft_mailbox *mailbox; /* the peer's; null unless bound */
    uint32_t position;
    uint32_t acked;
    uint32_t rung;    /* the last wake value answered with a bell */
    uint32_t rung_at; /* the position then */
    uint32_t idle_passes;
    uint32_t position_at_delivery;
    uint32_t last_referenced; /* the latest such length, which the peer needs time to copy */
    bool expects_reply;
    bool gone; /* the peer's device is, so there is nothing to wait for */
    /* The stall that began when the QP last made progress. */
    uint32_t stalled_at;
    uint64_t stalled_since_ns;
    uint64_t next_kick_ns;
    enum soft_obstacle obstacle;

    struct soft_staged *staged;
    uint32_t staged_head;
    uint32_t staged_tail;
    uint32_t staging_next;
    uint32_t staging_used;
    uint32_t fetches;
    bool staging_dirty;
    uint32_t trimmed_at;
    uint32_t seen_by_trim;
};

struct soft_relay {
    enum { SOFT_RELAY_IDLE, SOFT_RELAY_ASKED, SOFT_RELAY_ANSWERED } state;
    uint32_t segment;
    uint64_t offset;
};

struct soft_receiver {
    /* Always readable: a ring of one QP that nobody writes, while this one must not receive. */
    const struct soft_slot *ring;
    struct soft_recv_queue *queue;
    uint32_t *released;
    uint32_t position;
    bool awaits_pieces; /* and has not yet reminded the sender of them */
    uint8_t more_slots; /* that the last message had, and so probably the next */
    bool deaf;          /* a message could not be had, so none after it may be */
    bool quick;         /* small sends need no more than their own checks */
    bool starved;
    bool was_stalled;          /* so the sender may have given up on what is in the ring */
    bool met;                  /* a message has arrived since RTR */
    struct soft_recv *claimed; /* the receive that a message in pieces is filling */
    bool has_claim;
    uint32_t entries_fetched; /* of a message that had to wait */
    struct soft_relay relay;
    uint32_t unused_release;
    struct rp__list starved_node;
};

/* Set under both the device's mutex and the domain's lock. */
struct soft_binding {
    struct soft_peer *peer; /* whose mailbox `tx` has */
    const struct soft_window *window;
    struct soft_mailbox_note offer;
    bool spent; /* it carried traffic and ended, so another would lose sequence */
    /* Our own mailbox, and the connection that it is offered on. */
    struct soft_block block;
    struct soft_peer *offered_to;
    uint32_t offer_serial;
    bool offer_sent;
    bool offer_seen;
    struct rp__list offers;
    struct soft_block relayed;
};

enum soft_cm_state {
    SOFT_CM_IDLE,
    SOFT_CM_DIALING,
    SOFT_CM_REQUESTED,
    SOFT_CM_ACCEPTED,
    SOFT_CM_CONNECTED,
};

/* Under the device's mutex. */
struct soft_cm {
    enum soft_cm_state state;
    struct soft_peer *peer;
    uint32_t node;
    bool fresh_dial;
    struct soft_cm_note request;
    uint32_t peer_qp;
};

struct soft_qp {
    rp_qp base;
    struct soft_member member;
    struct soft_device *device;
    bool quick; /* bound, in RTS, unimpaired and on a coherent link */
    bool paused;
    bool screened;
    uint32_t signal_all; /* RP_SEND_SIGNALED or 0 */
    uint32_t pd;
    _Atomic uint32_t wanted_segment; /* the service thread looks without the lock */
    uintptr_t write_bias; /* from the last short write's remote address to its place here */
    struct soft_mailbox *mailbox;
    struct soft_send_queue sq;
    struct soft_transmitter tx;
    struct soft_receiver rx;
    struct soft_recv_queue own_receives;

    struct rp__list active_node;
    uint32_t announced; /* the wake value last stored in the peer's mailbox */
    uint32_t wake_epoch;
    uint32_t swept_activity;
    uint32_t idle_sweeps;
    struct rp__list rung_node; /* under the bell mutex */

    rp_qp_tuning tuning;
    rp_endpoint peer;
    uint32_t qkey;
    uint64_t read_delay_ns;
    struct soft_binding binding;
    struct soft_cm cm;
};

RP__INLINE rp_qp_state soft_qp_state(const struct soft_qp *qp)
{
    return atomic_load_explicit(&qp->base.state, memory_order_relaxed);
}

/* Nothing here counts packets, but an endpoint has one, and programs compare them. */
static inline uint32_t soft_psn_of(uint32_t qp_num)
{
    return (qp_num * 2654435761U) & 0xffffffU;
}

RP__INLINE struct soft_qp *soft_qp_of_object(struct rp__list *node)
{
    return RP__CONTAINER(node, struct soft_qp, base.object.node);
}

/* With the device's mutex or its bell mutex. */
static inline struct soft_qp *soft_qp_find(const struct soft_device *device, uint32_t number)
{
    struct soft_qp *qp = device->qps[SOFT_QP_INDEX(number)];
    return qp != NULL && qp->base.local.qp_num == number ? qp : NULL;
}

/* With the domain's lock. */

/* Works out what follows from the state, the binding and the faults, and tells the peer. */
void rp__soft_qp_publish(struct soft_qp *qp);
/* Enters the error state. The oldest request gets `first`, the peer's next one `refusal`. */
void rp__soft_qp_fail(struct soft_qp *qp, rp_wc_status first, rp_wc_status refusal);
/* The same with RP_EVENT_QP_FATAL, unless it is not running anyway. */
void rp__soft_qp_fail_fatally(struct soft_qp *qp);
void rp__soft_qp_impair(struct soft_qp *qp);

rp_status rp__soft_qp_create(rp_qp *base);
void rp__soft_qp_destroy(rp_qp *base);
rp_status rp__soft_qp_modify(rp_qp *base, struct rp__transition *transition);
rp_status rp__soft_qp_refresh(rp_qp *base);
rp_status rp__soft_qp_drain(rp_qp *base, uint64_t deadline_ns);
void rp__soft_qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog);

#endif
