/* Choosing how a request travels through the ring: inline, by reference, or staged in pieces. */
#include "soft/ring.h"

#include "core/post.h"
#include "soft/progress.h"

#define BODY_PREFIX offsetof(struct soft_body, data)
#define PIECE_SLOTS soft_slots_for(BODY_PREFIX + sizeof(struct soft_piece))
/* Small enough that both sides copy at once, large enough that the ring traffic is negligible. */
#define PIECE_SIZE (16U << 10)
/* Below this, two copies in user space beat one system call. */
#define PROCESS_COPY_LEAST (16U << 10)

static void put(struct soft_qp *qp, struct soft_header header, const uint8_t *body)
{
    const uint32_t slots = soft_slots_for(header.body_length);
    for (uint32_t i = 1; i < slots; i++) {
        struct soft_slot *slot = soft_ring_slot(qp, i);
        const uint32_t at = SOFT_SLOT_BODY + (i - 1) * SOFT_SLOT_OVERFLOW;
        soft_copy_small(slot->overflow, body + at,
                        RP__MIN(SOFT_SLOT_OVERFLOW, header.body_length - at));
        atomic_store_explicit(&slot->marker, soft_marker(qp->tx.position + i),
                              memory_order_relaxed);
    }
    struct soft_slot *first = soft_ring_slot(qp, 0);
    soft_copy_small(first->first.body, body, RP__MIN(SOFT_SLOT_BODY, header.body_length));
    soft_slot_label(qp, first, header);
    const bool coherent = qp->device->link->coherent;
    if (!coherent)
        qp->device->link->flush();
    soft_slot_publish(qp, first, slots);
    if (!coherent)
        qp->device->link->flush();
}

static enum soft_step blocked(struct soft_qp *qp)
{
    if (!qp->sq.counted_stall)
        rp__count(&qp->base.counters.stalls[RP__STALL_TRANSPORT], 1);
    qp->sq.counted_stall = true;
    return SOFT_STEP_BLOCKED;
}

static enum soft_step send_whole(struct soft_qp *qp, struct soft_header header, const uint8_t *body)
{
    if (soft_ring_room(qp) < soft_slots_for(header.body_length))
        return blocked(qp);
    put(qp, header, body);
    return SOFT_STEP_SENT;
}

/* Null if there is no room. A piece never wraps; the gap that it skips counts as its own. */
static struct soft_staged *claim_staging(struct soft_qp *qp, uint32_t length)
{
    struct soft_transmitter *tx = &qp->tx;
    if (tx->staged_head == tx->staged_tail)
        tx->staging_next = 0;
    const uint32_t needed = (uint32_t)rp__align_up(length, RP__CACHE_LINE);
    const bool wraps = tx->staging_next + needed > SOFT_STAGING_SIZE;
    const uint32_t footprint = needed + (wraps ? SOFT_STAGING_SIZE - tx->staging_next : 0);
    if (tx->staged_tail - tx->staged_head == SOFT_STAGED_MAX ||
        tx->staging_used + footprint > SOFT_STAGING_SIZE || soft_ring_room(qp) < PIECE_SLOTS)
        return NULL;
    struct soft_staged *staged = &tx->staged[tx->staged_tail++ % SOFT_STAGED_MAX];
    *staged = (struct soft_staged){
        .ring_end = tx->position + PIECE_SLOTS,
        .footprint = footprint,
        .request = qp->sq.sent,
        .offset = qp->sq.offset,
        .staged_at = wraps ? 0 : tx->staging_next,
    };
    tx->staging_next = staged->staged_at + needed;
    tx->staging_used += footprint;
    atomic_store_explicit(&qp->staging_dirty, true, memory_order_relaxed);
    soft_domain_of(&qp->member)->staged = true;
    return staged;
}

/* With no source, it asks for the pieces instead. */
static enum soft_step send_pieces(struct soft_qp *qp, const rp_send_wr *wr, struct soft_body *body,
                                  struct soft_spans *source)
{
    const struct soft_header header =
        soft_header_of(wr, SOFT_STAGED, BODY_PREFIX + sizeof body->piece);
    if (source != NULL)
        rp__soft_spans_skip(source, qp->sq.offset);
    do {
        const uint32_t length = RP__MIN(body->length - qp->sq.offset, PIECE_SIZE);
        struct soft_staged *staged = claim_staging(qp, length);
        if (staged == NULL)
            return blocked(qp);
        if (source == NULL) {
            staged->fetch_length = length;
            qp->tx.fetches += length != 0;
        } else if (!rp__soft_copy(qp, soft_staging_at(qp, staged->staged_at), source, length,
                                  SOFT_TO_PEER)) {
            return soft_step_fail(qp, RP_WC_RETRY_EXC_ERR);
        }
        body->piece = (struct soft_piece){
            .offset = qp->sq.offset,
            .length = length,
            .staged_at = staged->staged_at,
            .operand = wr->operand,
            .compare = wr->compare,
        };
        put(qp, header, (const uint8_t *)body);
        qp->sq.offset += length;
    } while (qp->sq.offset < body->length);
    return SOFT_STEP_SENT;
}

static bool peer_can_fetch(const struct soft_qp *qp, const struct soft_spans *source)
{
    return source->shareable || (source->length >= (uint64_t)PROCESS_COPY_LEAST * source->count &&
                                 qp->binding.peer->reaches_our_process);
}

enum soft_step rp__soft_transmit(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct soft_body body;
    body.remote_addr = wr->remote_addr;
    body.rkey = wr->rkey;
    body.length = length;
    if (rp__opcode_fetches(wr->opcode))
        return send_pieces(qp, wr, &body, NULL);

    struct soft_spans source;
    if (!rp__soft_spans_of_source(qp->device, qp->pd, wr, &source))
        return soft_step_fail(qp, RP_WC_LOC_PROT_ERR);
    if (length <= SOFT_MAX_INLINE) {
        rp__soft_spans_gather(&source, body.data, length);
        return wr->opcode <= RP_OP_SEND_IMM
                   ? send_whole(qp, soft_header_of(wr, SOFT_INLINE, length), body.data)
                   : send_whole(qp, soft_header_of(wr, SOFT_INLINE, BODY_PREFIX + length),
                                (const uint8_t *)&body);
    }
    if (qp->sq.offset != 0 || !peer_can_fetch(qp, &source))
        return send_pieces(qp, wr, &body, &source);
    const size_t entries = wr->sge_count * sizeof(rp_sge);
    memcpy(body.sges, wr->sges, entries);
    return send_whole(qp, soft_header_of(wr, SOFT_REFERENCE, BODY_PREFIX + entries),
                      (const uint8_t *)&body);
}
