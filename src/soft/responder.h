/* What the two halves of the responder, and datagrams, share. Needs the domain's lock. */
#ifndef RP_SOFT_RESPONDER_H
#define RP_SOFT_RESPONDER_H

#include "soft/ring.h"

/* A private copy of one message. */
struct soft_message {
    struct soft_header header;
    enum soft_carriage carriage;
    struct soft_body body;
};

enum soft_verdict {
    SOFT_TAKEN,
    SOFT_WAITS,   /* for a receive or a segment; it stays in the ring */
    SOFT_STOPPED, /* the QP has failed, or its peer has */
};

RP__INLINE void soft_copy_body(const struct soft_slot *ring, uint32_t position, uint8_t *body,
                               uint32_t length)
{
    const uint32_t first_body = soft_first_body(position);
    soft_copy_small(body, soft_slot_at(ring, position)->first.body, RP__MIN(length, first_body));
    for (uint32_t at = first_body; at < length; at += SOFT_SLOT_OVERFLOW) {
        position = soft_next_slot(position);
        soft_copy_small(body + at, soft_slot_at(ring, position)->overflow,
                        RP__MIN(length - at, SOFT_SLOT_OVERFLOW));
    }
}

/* Carries out a message whose shape has been checked. */
enum soft_verdict rp__soft_execute(struct soft_qp *qp, const struct soft_message *message);

RP__INLINE rp_wc soft_receive_completion(const struct soft_qp *qp, uint64_t id,
                                         struct soft_header header, uint32_t length)
{
    const bool has_imm = header.opcode != RP_OP_SEND;
    return (rp_wc){
        .id = id,
        .opcode = header.opcode == RP_OP_WRITE_IMM ? RP_WC_RECV_WRITE_IMM : RP_WC_RECV,
        .length = length,
        .imm = has_imm ? header.imm : 0,
        .qp_num = qp->base.local.qp_num,
        .flags = has_imm ? RP_WC_HAS_IMM : 0,
    };
}

/* Completes the claimed receive. */
void rp__soft_finish_claimed(struct soft_qp *qp, const rp_wc *wc, bool solicited);
/* Moves the next receive to `rx.claimed`, unless one is there. False if there is none. */
bool rp__soft_claim_receive(struct soft_qp *qp);
void rp__soft_fail_claimed(struct soft_qp *qp, rp_wc_status status);
/* Why the claimed receive cannot take `length` bytes, or RP_WC_SUCCESS and its buffers. */
rp_wc_status rp__soft_check_claimed(const struct soft_qp *qp, uint64_t length,
                                    struct soft_spans *spans);

#endif
