/* The responder's fast path: sends with one buffer on each side, whose completions go straight into
 * the caller's array. It only ever succeeds, and leaves anything else in the ring. */
#include "soft/progress.h"
#include "soft/responder.h"

/* Completions that are ready do not wait behind more copying than this. */
#define BURST_BYTES (64U << 10)

RP__INLINE uint8_t *buffer_of(const struct soft_qp *qp, const struct soft_recv *recv,
                              uint32_t length)
{
    const rp_sge *sge = &recv->sges[0];
    if (RP__UNLIKELY(recv->sge_count != 1 || length > sge->length))
        return NULL;
    const struct soft_key *key = soft_key_check(qp->device, qp->rx.queue->pd, sge->lkey, sge->addr,
                                                sge->length, RP_ACCESS_LOCAL_WRITE);
    return RP__LIKELY(key != NULL) ? soft_key_data(key, sge->addr) : NULL;
}

static uint32_t copy_referenced(struct soft_qp *qp, const struct soft_slot *slot,
                                const struct soft_recv *recv)
{
    rp_sge source;
    memcpy(&source, slot->first.body + offsetof(struct soft_body, sges), sizeof source);
    atomic_signal_fence(memory_order_seq_cst);
    uint8_t *buffer = buffer_of(qp, recv, source.length);
    if (buffer == NULL || !qp->device->link->coherent)
        return 0;
    struct soft_remote remote;
    bool copied =
        soft_reach(qp, source.lkey, source.addr, source.length, 0, &remote) == SOFT_REACHED &&
        remote.window != NULL;
    if (copied) {
        memcpy(buffer, remote.window->base + remote.offset, source.length);
        copied = soft_still_lent(qp, source.lkey);
    }
    soft_leave(qp);
    return copied ? source.length : 0;
}

/* For what does not fit in the first slot. Returns the length, or 0 to leave the message. */
static RP__NOINLINE uint32_t copy_long(struct soft_qp *qp, uint32_t position, uint64_t word,
                                       const struct soft_recv *recv)
{
    const struct soft_header header = soft_header_unpack(word);
    const uint32_t carriage = header.form & SOFT_FORM_CARRIAGE;
    if (header.opcode > RP_OP_SEND_IMM)
        return 0;
    if (carriage == SOFT_REFERENCE && header.body_length == SOFT_ONE_REFERENCE && position % 2 == 0)
        return copy_referenced(qp, soft_slot_at(qp->rx.ring, position), recv);
    uint8_t *buffer = carriage == SOFT_INLINE && header.body_length <= SOFT_MAX_INLINE
                          ? buffer_of(qp, recv, header.body_length)
                          : NULL;
    if (buffer == NULL)
        return 0;
    soft_copy_body(qp->rx.ring, position, buffer, header.body_length);
    return header.body_length;
}

RP__INLINE bool is_short_send(uint64_t word, uint32_t position)
{
    const uint64_t free_bits = soft_header_pack((struct soft_header){
        .imm = UINT32_MAX, .opcode = RP_OP_SEND_IMM, .form = SOFT_FORM_SOLICITED | SOFT_FORM_HALF});
    return (word & ~free_bits) >> 32 <= soft_first_body(position);
}

RP__INLINE void write_completion(rp_wc *wc, uint64_t id, uint32_t qp_num, uint64_t word,
                                 uint32_t length)
{
    const struct soft_header header = soft_header_unpack(word);
    *wc = (rp_wc){.id = id, .opcode = RP_WC_RECV, .length = length, .qp_num = qp_num};
    if (header.opcode == RP_OP_SEND_IMM) {
        wc->imm = header.imm;
        wc->flags = RP_WC_HAS_IMM;
    }
}

uint32_t rp__soft_deliver(struct soft_qp *qp, rp_wc *restrict wcs, uint32_t max)
{
    struct soft_recv_queue *queue = qp->rx.queue;
    const struct soft_slot *ring = qp->rx.ring;
    const uint32_t limit = RP__MIN(max, queue->tail - queue->head);
    uint32_t position = qp->rx.position;
    uint32_t count = 0;
    uint32_t ack = 0;
    uint64_t bytes = 0;
    /* A reply is likely, and taking its line from the peer overlaps with the work until then. */
    if (qp->tx.position != qp->tx.position_at_delivery) {
        qp->tx.position_at_delivery = qp->tx.position;
        for (uint32_t i = 0; i <= qp->rx.more_slots; i++)
            soft_prefetch_for_write(soft_ring_slot(qp, qp->tx.position + 2 * i));
    }
    for (; count < limit && bytes < BURST_BYTES; count++) {
        const struct soft_slot *slot = soft_slot_at(ring, position);
        if (!soft_slot_is_ready(slot, position))
            break;
        const uint64_t word = atomic_load_explicit(&slot->first.header, memory_order_relaxed);
        const struct soft_recv *recv = soft_recv_at(queue, queue->head + count);
        uint32_t length = soft_header_unpack(word).body_length;
        if (RP__LIKELY(is_short_send(word, position))) {
            uint8_t *buffer = length != 0 ? buffer_of(qp, recv, length) : NULL;
            if (RP__UNLIKELY(buffer == NULL) && length != 0)
                break;
            soft_copy_small(buffer, slot->first.body, length);
            position = (soft_header_unpack(word).form & SOFT_FORM_HALF) != 0
                           ? position + 1
                           : soft_next_slot(position);
        } else {
            length = copy_long(qp, position, word, recv);
            if (length == 0)
                break;
            position = soft_message_end(position, soft_header_unpack(word));
        }
        ack = atomic_load_explicit(&slot->ack, memory_order_relaxed);
        bytes += length;
        write_completion(&wcs[count], recv->id, qp->base.local.qp_num, word, length);
    }
    if (count == 0)
        return 0;
    qp->rx.more_slots = count == 1 ? (uint8_t)((position - qp->rx.position - 1) / 2) : 0;
    qp->rx.position = position;
    rp__count(&qp->base.counters.received.requests, count);
    rp__count(&qp->base.counters.received.bytes, bytes);
    soft_recv_pop(queue, count);
    soft_acknowledge(qp);
    soft_take_ack(qp, ack);
    return count;
}
