/* What every part of the stream transport does to a connection: queueing frames, asking for a turn
 * to send, and giving it up for lost. Nothing here touches the socket; progress.c does that for
 * the connections that are marked busy. Functions need the group's lock. */
#ifndef RP_SOFT_STREAM_CONNECTION_H
#define RP_SOFT_STREAM_CONNECTION_H

#include "soft/stream/device.h"

struct stream_address_text {
    char text[RP_ADDRESS_MAX];
};

/* The peer's address, for use as `rp__stream_address(peer).text`. It needs no lock. */
struct stream_address_text rp__stream_address(const struct stream_peer *peer);

/* Stops reading until the service thread has dealt with the connection. */
void rp__stream_park(struct stream_peer *peer);
/* Has the service thread drop the connection, with this thread's error message as the cause. */
void rp__stream_fail(struct stream_peer *peer, rp_status status);

/* These queue a frame. A failure fails the connection. */
void rp__stream_queue(struct stream_peer *peer, const struct stream_frame *frame,
                      const void *payload);
/* The payload is in the buffers of one of the QP's requests, or of a region that its peer reads. */
void rp__stream_queue_data(struct stream_qp *qp, const struct stream_frame *frame,
                           struct rp__iov *source);
/* Stops using the buffers of a payload that is partly sent. */
void rp__stream_release_payload(struct stream_peer *peer);

/* Follows a write. It keeps the device's backlog up to date and within its limit, for which it may
 * fail any connection that is a stranger's. */
void rp__stream_limit_backlog(struct stream_peer *peer);
/* Drops the output that is waiting. Nothing more is sent, since the peer would misread it. */
void rp__stream_abandon_output(struct stream_peer *peer);

/* Whether `accepted` was dialled by the device whose endpoint `own` leads to. */
bool rp__stream_is_same_device(const struct stream_peer *own, const struct stream_peer *accepted);
/* Whether a frame that came over `arrival` is from the QP that `qp` is connected to. */
bool rp__stream_is_partner(const struct stream_qp *qp, const struct stream_peer *arrival,
                           const struct stream_frame *frame);

/* Whether the program has neither dialled the connection nor put a QP on it. Its output is then
 * refusals, which anybody who can connect can ask for. */
static inline bool stream_is_stranger(const struct stream_peer *peer)
{
    return rp__list_empty(&peer->qps) && !peer->soft.socket->dialled;
}

static inline void stream_mark_busy(struct stream_peer *peer)
{
    if (!rp__list_linked(&peer->busy_node) && peer->open)
        rp__list_append(&stream_device_of(peer->soft.device)->busy, &peer->busy_node);
}

/* Gives the QP a turn to send, if it has a connection. */
static inline void stream_mark_ready(struct stream_qp *qp)
{
    if (qp->peer == NULL)
        return;
    if (!rp__list_linked(&qp->ready_node))
        rp__list_append(&qp->peer->ready, &qp->ready_node);
    stream_mark_busy(qp->peer);
}

/* A header from the QP to its peer. */
static inline struct stream_frame stream_frame_from(const struct stream_qp *qp,
                                                    enum stream_frame_type type, uint32_t sequence)
{
    return (struct stream_frame){.type = (uint8_t)type,
                                 .to_qp = qp->soft.peer.qp_num,
                                 .from_qp = qp->soft.base.local.qp_num,
                                 .sequence = sequence};
}

#endif
