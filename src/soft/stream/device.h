/* The stream transport's device, connections and QPs.
 *
 * All the QPs between two devices share a connection, and a poll of any CQ may read a message for
 * any of them. So every queue of the device is in one progress group, whose lock guards everything
 * here unless it says otherwise. Each part of a struct names the file that owns it. */
#ifndef RP_SOFT_STREAM_DEVICE_H
#define RP_SOFT_STREAM_DEVICE_H

#include "base/network.h"
#include "soft/peer.h"
#include "soft/qp.h"
#include "soft/stream/output.h"

#define STREAM_INPUT_SIZE (32U << 10)
/* The reads and atomics that a responder holds; also the device's `max_reads_in_flight`. */
#define STREAM_FETCHES_MAX 16U

/* Accepted connections that have come equally far, oldest first. */
struct stream_stage {
    struct rp__list connections;
    uint32_t count;
};

/* handshake.c, under the device's mutex. */
struct stream_admission {
    struct rp__networks allowed;
    bool has_key;
    struct rp__digest key;
    struct rp__digest token_secret;
    struct stream_stage silent;  /* they have sent no whole hello */
    struct stream_stage proving; /* they have, and owe their proof of the key */
    struct stream_stage admitted;
    uint32_t pending_limit; /* of `silent` and `proving` together */
};

/* progress.c */
struct stream_progress {
    /* An epoll set of the connections, which the service thread watches. */
    struct rp__watch sockets;
    struct rp__list connections;
    uint32_t connection_count; /* changes under the device's mutex too */
    bool muted;                /* the service thread leaves the sockets to the application */
    bool working;              /* a function of progress.c is on the stack */
    bool in_service;           /* and it is the service thread's, which will look at `parked` */
    bool posted;               /* since the last poll */
    uint32_t polls_since_armed;
    uint32_t activity;
    uint32_t stay_armed; /* requests that polls must take before the service thread is muted */
    uint64_t spin_until_ns;
    struct rp__flag alert; /* raised for `parked`, and while the service thread spins */
    struct rp__watch alert_watch;
};

/* connection.c: the output queues that have grown long on accepted connections with no QP. */
struct stream_backlog {
    struct rp__list connections; /* the one that has been behind for longest is first */
    uint32_t bytes;
};

struct stream_device {
    struct soft_device soft;
    struct soft_member member;
    struct stream_qp **qps; /* by index; changes under the device's mutex too */

    struct rp__list busy;     /* connections with work that their sockets will not announce */
    struct rp__list parked;   /* those whose next step needs the device's mutex */
    struct rp__list sending;  /* those that may have a payload in place */
    struct rp__list acks_due; /* QPs */
    const struct rp__swcq *polled_cq; /* null unless the application's poll is doing the work */
    bool took_one_sided;              /* these two since progress.c last looked */
    uint32_t requests_taken;

    struct stream_backlog backlog;
    struct stream_progress progress;
    struct stream_admission admission;
    struct rp__link_socket *reserved; /* the GID's port until it is opened; the device's mutex */
    struct soft_group_signal signal;
};

/* handshake.c, under the device's mutex. It is fixed once the connection is open. */
struct stream_identity {
    struct stream_hello hellos[2]; /* the dialler's, and then the acceptor's */
    struct rp__digest proof;
    uint32_t received; /* bytes of the peer's hello, and then of its proof */
    bool hello_sent;
    struct stream_stage *stage; /* the list that `stage_node` is in, or null */
    struct rp__list stage_node;
    /* If it was dialled by endpoint, the hash that the peer promised. If it was accepted, the hash
     * of the token shown. Two that match lead to the same device. */
    struct rp__digest token_hash;
    bool by_endpoint;
};

/* input.c */
struct stream_input {
    uint8_t *buffer; /* STREAM_INPUT_SIZE bytes */
    uint32_t start;
    uint32_t end;
    /* The frame whose long payload is arriving, cut down to the part that is still to come. */
    struct stream_frame frame;
    bool skipping; /* nobody wants that payload */
    bool bulk;     /* the latest payload was long, so the next may be too */
    bool paused;   /* whole frames are left in the buffer */
    uint64_t heartbeat_ns;
    /* The latest request or probe that no QP took, so that one NAK can answer a run of requests. */
    struct stream_frame turned_away;
};

struct stream_peer {
    struct soft_peer soft;
    bool open; /* the handshake is over, and the connection is not being dropped */
    struct rp__list qps;
    struct rp__list ready; /* QPs that may have a frame to send, in the order of their turns */
    struct rp__list busy_node;
    struct rp__list parked_node;
    struct rp__list sending_node;
    struct stream_output output;
    struct stream_qp *payload_qp; /* whose payload is in place, if one is */
    uint32_t payload_sequence;
    bool payload_is_request;
    bool ack_may_wait;      /* the first ACK of the output covers only STREAM_ACK_MAY_WAIT */
    uint32_t backlog_bytes; /* its share of the device's `backlog` */
    struct rp__list backlog_node;

    /* Why the connection must be dropped. The cause is the first that was seen. */
    rp_status failure;
    char cause[RP_TEXT_MAX];

    /* requester.c */
    bool heard; /* since `silence` was started */
    struct rp__countdown silence;

    /* progress.c */
    struct rp__list node;
    bool blocked;      /* the socket is full */
    bool watching_out; /* the epoll set reports room */
    bool deferred;     /* output waits for more to join it */
    bool corked;       /* the kernel holds acknowledgements for a reply to carry */
    bool holding;      /* the output is one ACK that may wait, and is kept from the kernel */
    bool replies;      /* something was posted since the last request arrived */
    bool send_failed;
    rp_status send_error; /* that a write met, with its message in `cause` */

    struct stream_input input;
    struct stream_identity identity;
};

/* requester.c */
struct stream_requester {
    uint32_t next;   /* the sequence number to send next */
    uint32_t offset; /* within that request */
    uint32_t window; /* how many requests may be unacknowledged; small after an RNR NAK */
    uint32_t response_offset;
    uint32_t first; /* sequence number */
    bool answered;  /* the peer has taken the first request */
    bool managed;   /* the QP fails when its connection ends, whatever is outstanding */
    uint8_t attempt;
    bool halted; /* by a NAK, until a RESUME */
    enum stream_nak reason;
    uint32_t rnr_delay_us;
    uint64_t next_probe_ns;
};

/* A read or an atomic that has been taken, and not yet answered in full. */
struct stream_fetch {
    uint32_t sequence;
    uint32_t sent;
    rp_sge range; /* of a read, with a region's key */
    uint64_t old_value;
    bool atomic;
};

/* responder.c */
struct stream_responder {
    bool started;      /* the first request has set `expected` */
    uint32_t expected; /* sequence number */
    uint32_t acked;
    uint32_t offset; /* these three describe a message that has partly arrived */
    uint32_t total;
    uint8_t opcode;
    bool refusing;      /* an RNR NAK has gone out for `attempt` */
    bool resume_due;    /* and no RESUME yet */
    bool nak_sent;      /* the final one */
    bool ack_is_urgent; /* a request since `acked` lacked STREAM_ACK_MAY_WAIT */
    uint8_t attempt;
    uint32_t wrong_key_count; /* distinct wrong rkeys that a UC peer has written with */
    uint32_t *wrong_keys;     /* null until the first */
    uint64_t wrong_keys_since_ns;
    struct rp__list ack_node;
    uint32_t fetch_head;
    uint32_t fetch_tail;
    struct stream_fetch fetches[STREAM_FETCHES_MAX];
};

struct stream_qp {
    struct soft_qp soft;
    struct stream_peer *peer; /* that its requests and its answers go to; null if there is none */
    struct stream_peer *prepared; /* under the device's mutex, between `prepare` and `attach` */
    struct rp__list peer_node;
    struct rp__list ready_node;
    bool responds_next; /* requests and responses take turns */
    struct stream_requester out;
    struct stream_responder in;
};

static inline struct stream_device *stream_device_of(struct soft_device *soft)
{
    return (struct stream_device *)soft;
}

static inline struct soft_hold stream_visit(struct stream_device *device)
{
    return soft_visit(device->soft.sole_group);
}

static inline const struct rp__link_network *stream_network(const struct stream_peer *peer)
{
    return peer->soft.socket->link->network;
}

/* The hello that the peer sent. */
static inline const struct stream_hello *stream_peer_hello(const struct stream_peer *peer)
{
    return &peer->identity.hellos[peer->soft.socket->dialled];
}

static inline struct stream_qp *stream_qp_find(const struct stream_device *device, uint32_t number)
{
    struct stream_qp *qp = device->qps[SOFT_QP_INDEX(number)];
    return qp != NULL && qp->soft.base.local.qp_num == number ? qp : NULL;
}

#endif
