/* The requester's side of the stream transport. It turns a QP's started requests into frames, and
 * takes the answers. A request that the responder cannot take is dropped there with all that follow
 * it, so that other QPs are not held up, and is sent again when the responder is ready.
 *
 * It owns a QP's `out`. Functions need the group's lock. */
#ifndef RP_SOFT_STREAM_REQUESTER_H
#define RP_SOFT_STREAM_REQUESTER_H

#include "soft/stream/connection.h"

/* For a QP that is being connected. */
void rp__stream_requester_start(struct stream_qp *qp);

/* Queues the QP's next request frame. False if it has none to send now. */
bool rp__stream_send_request(struct stream_qp *qp);
/* The frame that is being sent has met unmapped memory. */
void rp__stream_fail_payload(struct stream_qp *qp);

/* Takes an ACK, a NAK or a RESUME from the QP's partner. */
void rp__stream_on_answer(struct stream_qp *qp, const struct stream_frame *frame);
/* Gives the place for a response's payload. False if it is not wanted. */
bool rp__stream_begin_response(struct stream_qp *qp, const struct stream_frame *frame,
                               struct rp__iov *target);
/* `length` bytes of that payload are in place. */
void rp__stream_end_response(struct stream_qp *qp, const struct stream_frame *frame,
                             uint32_t length);

/* Entries of the transport's table. The second may queue a probe, or fail the connection. */
enum soft_step rp__stream_transmit(struct soft_qp *soft, const rp_send_wr *wr, uint32_t length);
enum soft_stall rp__stream_stall_reason(struct soft_qp *soft, uint32_t *rnr_delay_us);

#endif
