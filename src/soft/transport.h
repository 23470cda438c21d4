/* What the verbs model asks of a transport, which moves a connected QP's messages.
 *
 * The model decides what a request means, when it fails and what completes. A transport carries
 * requests and acknowledgements, and calls requester.h and responder.h as they arrive. It embeds
 * the model's device, peer and QP as the first member of its own, and builds its table of device
 * operations on SOFT_DEVICE_OPS. It also provides the post and poll functions, so that its fast
 * paths cost no second indirect call. */
#ifndef RP_SOFT_TRANSPORT_H
#define RP_SOFT_TRANSPORT_H

#include "link/wire.h"
#include "soft/protocol.h"

struct soft_device;
struct soft_group;
struct soft_peer;
struct soft_qp;

/* How far the transport got with a request. */
enum soft_step {
    SOFT_STEP_DONE,    /* it is carried out, and nothing earlier is outstanding */
    SOFT_STEP_SENT,    /* it completes when `tx.position` is acknowledged */
    SOFT_STEP_BLOCKED, /* call again later */
    SOFT_STEP_FAILED,  /* for the reason in `tx.error` */
};

/* Why a QP's oldest request is not completing, which decides how long it may take. */
enum soft_stall {
    SOFT_STALL_LOCAL,      /* it waits on this side, for something that passes by itself */
    SOFT_STALL_SLOW,       /* the peer has not looked yet, or its process is stopped */
    SOFT_STALL_RNR,        /* the peer has no receive posted */
    SOFT_STALL_NO_ANSWER,  /* the peer's QP is not ready, so an adapter would drop the message */
    SOFT_STALL_IN_TRANSIT, /* it is on a connection whose silence the transport times itself */
};

struct soft_transport {
    size_t peer_size;
    size_t peer_buffer_size; /* of room after the peer, which is not zeroed */

    /* With the device's mutex. */

    /* Sets the device's `gid` and `lid`, and may open its acceptor. */
    rp_status (*open_address)(struct soft_device *device);
    /* Gives the address of the device that has a GID and a LID; false if there is none to dial. It
     * may replace the GID with another name for that device, by which its connection is found. */
    bool (*locate)(const struct soft_device *device, rp_gid *gid, uint32_t lid,
                   struct rp__link_address *address);
    /* Prepares the transport's part of a new peer, which is zeroed. */
    void (*add_peer)(struct soft_peer *peer);
    /* The socket is connected. The transport ends its handshake with rp__soft_peer_ready(). */
    rp_status (*greet)(struct soft_peer *peer);
    /* Sends a control message; `fd` is -1 for none. Where the transport has no carrier for them, it
     * is also given datagrams, under the group's lock instead, and may drop those. */
    void (*send)(struct soft_peer *peer, uint32_t type, const void *body, size_t length, int fd);
    /* Takes one of the transport's own messages. A failure drops the peer. */
    rp_status (*on_message)(struct soft_peer *peer, const struct rp__wire_message *message);
    /* The peer is about to be freed. `hung_up` says that it has let go of everything of ours. */
    void (*lose_peer)(struct soft_peer *peer, bool hung_up);
    /* Follows `lose_peer`, once nothing else can send. Says goodbye, unless the peer has gone. */
    void (*hang_up)(struct soft_peer *peer, bool hung_up);
    /* The part of entering RTR that can fail. `peer` is null if no device has the remote GID, and
     * may not be ready yet. `attach` always follows a success. */
    rp_status (*prepare)(struct soft_qp *qp, struct soft_peer *peer);
    /* These let a description ride on a CM message. The first is false if there is none to send.
     * They and `prefetch` may be null, as may `on_message` if the transport dispatches none. */
    bool (*describe)(const struct soft_qp *qp, struct soft_qp_description *description);
    void (*on_description)(struct soft_peer *peer, const struct soft_qp_description *description);
    /* A CM message has just been sent, so work for the next connection can overlap the wait. */
    void (*prefetch)(struct soft_peer *peer);

    /* With the device's mutex and the group's lock. */

    void (*attach)(struct soft_qp *qp);
    /* The QP has been reset. Forgets its connection and everything in flight. */
    void (*detach)(struct soft_qp *qp);
    /* Frees buffers that have been idle since the last call. True if it should be called again. */
    bool (*trim)(struct soft_qp *qp);

    /* With the group's lock. */

    /* The QP's state, tuning, faults, group or `rx.nak` have changed. It also shows the peer
     * soft_expectation(), and sets `tx.mismatched` by the peer's. */
    void (*publish)(struct soft_qp *qp);
    /* Starts or continues the request at `sq.started`. The QP is attached and not paused. */
    enum soft_step (*transmit)(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length);
    /* Ends a run of transmissions that moved `tx.position`. */
    void (*doorbell)(struct soft_qp *qp);
    /* Takes the messages that have arrived, if any. */
    void (*receive)(struct soft_qp *qp);
    /* Completes what the peer has acknowledged, and fails what it has refused. */
    void (*fetch_acks)(struct soft_qp *qp);
    /* Sets `*rnr_delay_us` to the peer's if the answer is SOFT_STALL_RNR. */
    enum soft_stall (*stall_reason)(struct soft_qp *qp, uint32_t *rnr_delay_us);
    /* Wakes the service thread of an attached peer that seems not to be looking. */
    void (*wake_peer)(struct soft_qp *qp);
    /* Nobody may poll for a while. These arrange to be woken for new work, then do the work that is
     * there, and take QPs with nothing outstanding out of the active list. */
    void (*arm_group)(struct soft_group *group);
    void (*arm_qp)(struct soft_qp *qp);
};

#endif
