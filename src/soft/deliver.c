/* The responder's fast path: sends with one buffer on each side, whose completions go straight into
 * the caller's array. It only ever succeeds, and leaves anything else in the ring. */
#include "soft/deliver.h"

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
    if (buffer == NULL || source.length == 0 || !qp->device->link->coherent)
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

/* Returns the length, or 0 to leave the message. */
RP__INLINE uint32_t copy_message(struct soft_qp *qp, uint32_t position, uint64_t word,
                                 const struct soft_recv *recv)
{
    const struct soft_header header = soft_header_unpack(word);
    const uint32_t carriage = header.form & SOFT_FORM_CARRIAGE;
    if (header.opcode > RP_OP_SEND_IMM)
        return 0;
    if (carriage == SOFT_REFERENCE && header.body_length == SOFT_ONE_REFERENCE && position % 2 == 0)
        return copy_referenced(qp, soft_slot_at(qp->rx.ring, position), recv);
    uint8_t *buffer = carriage == SOFT_INLINE && header.body_length <= SOFT_MAX_CARRIED
                          ? buffer_of(qp, recv, header.body_length)
                          : NULL;
    if (buffer == NULL)
        return 0;
    soft_copy_body(qp->rx.ring, position, buffer, header.body_length);
    return header.body_length;
}

/* What a run of messages came to. */
struct haul {
    uint32_t count;
    uint32_t position; /* after the last */
    uint32_t ack;
    uint64_t bytes;
};

RP__INLINE uint32_t book(struct soft_qp *qp, struct haul haul)
{
    qp->rx.position = haul.position;
    rp__count(&qp->base.counters.received.requests, haul.count);
    rp__count(&qp->base.counters.received.bytes, haul.bytes);
    soft_recv_pop(qp->rx.queue, haul.count);
    soft_acknowledge(qp);
    soft_take_ack(qp, haul.ack);
    return haul.count;
}

RP__NOINLINE uint32_t rp__soft_deliver_long(struct soft_qp *qp, rp_wc *restrict wcs, uint32_t max)
{
    const struct soft_recv_queue *queue = qp->rx.queue;
    const uint32_t limit = RP__MIN(max, queue->tail - queue->head);
    struct haul haul = {.position = qp->rx.position};
    for (; haul.count < limit && haul.bytes < BURST_BYTES; haul.count++) {
        const struct soft_slot *slot = soft_slot_at(qp->rx.ring, haul.position);
        if (!soft_slot_is_ready(slot, haul.position))
            break;
        const uint64_t word = atomic_load_explicit(&slot->first.header, memory_order_relaxed);
        const struct soft_recv *recv = soft_recv_at(queue, queue->head + haul.count);
        const bool empty = soft_is_short_send(word, 0) && soft_header_unpack(word).body_length == 0;
        const uint32_t length = empty ? 0 : copy_message(qp, haul.position, word, recv);
        if (length == 0 && !empty)
            break;
        haul.position = soft_message_end(haul.position, soft_header_unpack(word));
        haul.ack = atomic_load_explicit(&slot->ack, memory_order_relaxed);
        haul.bytes += length;
        soft_write_received(&wcs[haul.count], recv->id, qp->base.local.qp_num, word, length);
    }
    if (haul.count == 0)
        return 0;
    qp->rx.more_slots = haul.count == 1 ? (uint8_t)((haul.position - qp->rx.position - 1) / 2) : 0;
    return book(qp, haul);
}

/* Takes a run of sends that each fit their slot, into buffers of one region. */
uint32_t rp__soft_deliver(struct soft_qp *qp, rp_wc *restrict wcs, uint32_t max)
{
    const struct soft_recv_queue *queue = qp->rx.queue;
    const uint32_t limit = RP__MIN(max, queue->tail - queue->head);
    const struct soft_recv *recv = soft_recv_at(queue, queue->head);
    /* The region cannot go while the domain's lock is held, so one look serves the run. */
    const struct soft_key *key = RP__LIKELY(limit != 0) ? soft_region_of(qp, recv) : NULL;
    if (RP__UNLIKELY(key == NULL))
        return rp__soft_deliver_long(qp, wcs, max);

    const uint32_t lkey = recv->sges[0].lkey;
    const rp_wc *const end = wcs + RP__MIN(limit, queue->mask + 1 - (queue->head & queue->mask));
    struct haul haul = {.position = qp->rx.position};
    rp_wc *wc = wcs;
    do {
        const struct soft_slot *slot = soft_slot_at(qp->rx.ring, haul.position);
        if (!soft_slot_is_ready(slot, haul.position) || RP__UNLIKELY(recv->sge_count != 1) ||
            RP__UNLIKELY(recv->sges[0].lkey != lkey) ||
            RP__UNLIKELY(!soft_take_short(qp, slot, &haul.position, recv, key, wc)))
            break;
        haul.ack = atomic_load_explicit(&slot->ack, memory_order_relaxed);
        haul.bytes += wc->length;
        recv = soft_recv_after(queue, recv);
    } while (++wc != end);
    haul.count = (uint32_t)(wc - wcs);
    if (RP__UNLIKELY(haul.count == 0))
        return rp__soft_deliver_long(qp, wcs, max);
    qp->rx.more_slots = 0;
    return book(qp, haul);
}
