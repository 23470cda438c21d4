/* Writing messages into a peer's ring. The QP is bound, and the caller holds its domain's lock. */
#ifndef RP_SOFT_RING_H
#define RP_SOFT_RING_H

#include "soft/reach.h"

/* How far a step got. Failures are returned beside it, as a completion status. */
enum soft_step {
    SOFT_STEP_DONE,    /* complete: nothing to wait for */
    SOFT_STEP_SENT,    /* in the ring */
    SOFT_STEP_BLOCKED, /* try again later */
    SOFT_STEP_BY_RING, /* it cannot be done from this side */
    SOFT_STEP_FAILED,  /* for the reason in `sq.doom` */
};

RP__INLINE uint64_t soft_header_pack(struct soft_header header)
{
    return header.imm | (uint64_t)header.body_length << 32 | (uint64_t)header.opcode << 48 |
           (uint64_t)header.form << 56;
}

RP__INLINE struct soft_header soft_header_unpack(uint64_t word)
{
    return (struct soft_header){(uint32_t)word, (uint16_t)(word >> 32), (uint8_t)(word >> 48),
                                (uint8_t)(word >> 56)};
}

RP__INLINE struct soft_header soft_header_of(const rp_send_wr *wr, enum soft_carriage carriage,
                                             size_t body_length)
{
    const uint32_t solicited = (wr->flags & RP_SEND_SOLICITED) != 0 ? SOFT_FORM_SOLICITED : 0;
    return (struct soft_header){wr->imm, (uint16_t)body_length, (uint8_t)wr->opcode,
                                (uint8_t)(carriage | solicited)};
}

/* A first message ties both QPs to their mailboxes for good. So it waits while news of a reset is
 * on its way: if the peer's mailbox is closed, or the peer still uses our last one. */
RP__INLINE bool soft_ring_is_open(const struct soft_qp *qp)
{
    if (RP__LIKELY(qp->tx.position != SOFT_FIRST_POSITION))
        return true;
    const uint32_t bound_to = atomic_load(&qp->tx.mailbox->bound_to);
    return (bound_to == 0 || bound_to == qp->binding.offer_serial) &&
           atomic_load(&qp->tx.mailbox->condition) != SOFT_CLOSED;
}

RP__INLINE bool soft_ring_has_room(const struct soft_qp *qp, uint32_t end)
{
    /* Whole slots, since a message in a first half clears the second's marker. */
    return end - (qp->tx.acked & ~1U) <= SOFT_RING_LENGTH && soft_ring_is_open(qp);
}

RP__INLINE struct soft_slot *soft_ring_slot(const struct soft_qp *qp, uint32_t position)
{
    return soft_slot_at(qp->tx.mailbox->ring, position);
}

RP__INLINE void soft_slot_label(const struct soft_qp *qp, struct soft_slot *slot, uint64_t header)
{
    atomic_store_explicit(&slot->first.header, header, memory_order_relaxed);
    atomic_store_explicit(&slot->ack, qp->rx.position, memory_order_relaxed);
}

RP__INLINE void soft_slot_publish(struct soft_qp *qp, struct soft_slot *slot, uint32_t position,
                                  uint32_t end)
{
    atomic_store_explicit(&slot->marker, soft_marker(position), memory_order_release);
    qp->tx.position = end;
}

RP__INLINE bool soft_needs_receive(rp_opcode opcode)
{
    return opcode <= RP_OP_SEND_IMM || opcode == RP_OP_WRITE_IMM;
}

/* Whether the data itself goes in the ring. */
RP__INLINE bool soft_is_carried(uint64_t length, bool shareable)
{
    return length <= (shareable ? SOFT_MAX_INLINE : SOFT_MAX_CARRIED);
}

/* False if there is no room. */
bool rp__soft_put(struct soft_qp *qp, struct soft_header header, const uint8_t *body);
/* Sends a request that is valid and needs no staging, if there is room; else does nothing. */
bool rp__soft_transmit_whole(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length);
/* Sends the request at `sq.sent`, or as much of it as there is room for. */
enum soft_step rp__soft_transmit(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length);
/* Does a write, a read or an atomic without the peer's help. Nothing earlier is outstanding. */
enum soft_step rp__soft_do_directly(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length);

static inline enum soft_step soft_step_fail(struct soft_qp *qp, rp_wc_status status)
{
    qp->sq.doom = status;
    return SOFT_STEP_FAILED;
}

/* A place in the staging area of the peer's mailbox. */
static inline struct soft_remote soft_staging_at(const struct soft_qp *qp, uint32_t staged_at)
{
    return (struct soft_remote){.window = &qp->binding.window->mapping,
                                .offset =
                                    qp->binding.offer.offset + SOFT_STAGING_OFFSET + staged_at};
}

RP__INLINE struct soft_deferred *soft_deferred_at(const struct soft_send_queue *sq,
                                                  uint32_t position)
{
    return (struct soft_deferred *)(void *)(sq->deferred +
                                            (size_t)(position & sq->mask) * sq->deferred_stride);
}

RP__INLINE void soft_complete_send(struct soft_qp *qp, uint64_t id, rp_opcode opcode,
                                   uint32_t length, rp_wc_status status)
{
    static const uint8_t completion_opcodes[] = {RP_WC_SEND,     RP_WC_SEND, RP_WC_WRITE,
                                                 RP_WC_WRITE,    RP_WC_READ, RP_WC_COMPARE_SWAP,
                                                 RP_WC_FETCH_ADD};
    rp_wc wc = {.id = id, .status = status, .qp_num = qp->base.local.qp_num};
    /* An adapter leaves the rest undefined after a failure, so nothing may rely on it here. */
    if (RP__LIKELY(status == RP_WC_SUCCESS)) {
        wc.opcode = (rp_wc_opcode)completion_opcodes[opcode];
        wc.length = opcode >= RP_OP_READ ? length : 0;
    } else {
        rp__count(&qp->base.counters.errors[status], 1);
    }
    soft_cq_push((struct soft_cq *)qp->base.attr.send_cq, &wc, status != RP_WC_SUCCESS,
                 &qp->sq.released, qp->sq.completed);
}

#endif
