/* The responder's side of the stream transport. It keeps a peer's requests in sequence, has the
 * verbs model judge each fragment, and answers with acknowledgements, responses and NAKs.
 *
 * It owns a QP's `in`. Functions need the group's lock. */
#ifndef RP_SOFT_STREAM_RESPONDER_H
#define RP_SOFT_STREAM_RESPONDER_H

#include "soft/stream/connection.h"

/* In these, `qp` is the frame's destination if the frame is from its partner, and else null. */

/* Whether the request lacks only a receive. */
bool rp__stream_needs_receive(const struct stream_qp *qp, const struct stream_frame *frame);
/* Gives the buffers that a request may touch, from the frame's offset on. If it returns false, the
 * request has been answered as it must be, and its payload is not wanted. */
bool rp__stream_begin_request(struct stream_peer *arrival, struct stream_qp *qp,
                              const struct stream_frame *frame, struct rp__iov *target);
void rp__stream_on_probe(struct stream_peer *arrival, struct stream_qp *qp,
                         const struct stream_frame *frame);

/* For a send or a write that has begun: `length` bytes of the payload are in place. */
void rp__stream_end_request(struct stream_qp *qp, const struct stream_frame *frame,
                            uint32_t length);
/* For a write that has begun, and that has been refused because its memory is gone. */
void rp__stream_drop_request(struct stream_peer *arrival, const struct stream_qp *qp,
                             const struct stream_frame *frame);
/* For a read or an atomic that has begun. */
void rp__stream_take_fetch(struct stream_qp *qp, const struct stream_frame *frame,
                           const uint8_t *payload, const struct rp__iov *target);

/* Queues the next frame of a response. False if there is none to send. */
bool rp__stream_send_response(struct stream_qp *qp);
/* Queues the acknowledgements that are due, one for each QP. */
void rp__stream_send_acks(struct stream_device *device);
/* Tells a requester that was refused for want of a receive that there is one. */
void rp__stream_resume(struct stream_qp *qp);
/* Queues what a QP still owes its peer now that it has failed, or is being reset. */
void rp__stream_responder_stop(struct stream_qp *qp);
/* Gives up the responses and the RESUME that a stopped QP owes. It must have a connection. */
void rp__stream_abandon_answers(struct stream_qp *qp);
/* The QP's connection is lost, but `route` still leads to its partner, which may be waiting for
 * answers that will never come. */
void rp__stream_report_lost_answers(const struct stream_qp *qp, struct stream_peer *route);

#endif
