/* Choosing how a request travels through the ring: inline, by reference, or staged in pieces. */
#include "soft/ring.h"

#include "core/post.h"
#include "soft/progress.h"
#include "soft/uncached.h"

/* Small enough that both sides copy at once, large enough that the ring traffic is negligible. */
#define PIECE_SIZE (16U << 10)
/* Below this, two copies in user space beat one system call. */
#define PROCESS_COPY_LEAST (16U << 10)

static void put(struct soft_qp *qp, struct soft_header header, const uint8_t *body)
{
    const uint32_t first_body = soft_first_body(qp->tx.position);
    uint32_t end = soft_next_slot(qp->tx.position);
    for (uint32_t at = first_body; at < header.body_length; at += SOFT_SLOT_OVERFLOW, end += 2) {
        struct soft_slot *slot = soft_ring_slot(qp, end);
        soft_copy_small(slot->overflow, body + at,
                        RP__MIN(SOFT_SLOT_OVERFLOW, header.body_length - at));
        atomic_store_explicit(&slot->marker, soft_marker(end), memory_order_relaxed);
    }
    struct soft_slot *first = soft_ring_slot(qp, qp->tx.position);
    soft_copy_small(first->first.body, body, RP__MIN(first_body, header.body_length));
    soft_slot_label(qp, first, soft_header_pack(header));
    const bool coherent = qp->device->link->coherent;
    if (!coherent)
        qp->device->link->flush();
    soft_slot_publish(qp, first, qp->tx.position, end);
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

bool rp__soft_put(struct soft_qp *qp, struct soft_header header, const uint8_t *body)
{
    const bool fits = soft_ring_has_room(qp, soft_message_end(qp->tx.position, header));
    if (fits)
        put(qp, header, body);
    return fits;
}

/* Null if there is no room. A piece never wraps; the gap that it skips counts as its own. */
static struct soft_staged *claim_staging(struct soft_qp *qp, uint32_t length, uint32_t ring_end)
{
    struct soft_transmitter *tx = &qp->tx;
    if (tx->staged_head == tx->staged_tail)
        tx->staging_next = 0;
    const uint32_t needed = (uint32_t)rp__align_up(length, RP__CACHE_LINE);
    const bool wraps = tx->staging_next + needed > SOFT_STAGING_SIZE;
    const uint32_t footprint = needed + (wraps ? SOFT_STAGING_SIZE - tx->staging_next : 0);
    if (tx->staged_tail - tx->staged_head == SOFT_STAGED_MAX ||
        tx->staging_used + footprint > SOFT_STAGING_SIZE || !soft_ring_has_room(qp, ring_end))
        return NULL;
    struct soft_staged *staged = &tx->staged[tx->staged_tail++ % SOFT_STAGED_MAX];
    *staged = (struct soft_staged){
        .ring_end = ring_end,
        .footprint = footprint,
        .request = qp->sq.sent,
        .offset = qp->sq.offset,
        .staged_at = wraps ? 0 : tx->staging_next,
    };
    tx->staging_next = staged->staged_at + needed;
    tx->staging_used += footprint;
    tx->staging_dirty = true;
    return staged;
}

static bool stage(struct soft_qp *qp, uint32_t staged_at, struct soft_spans *source,
                  uint32_t length)
{
    const struct soft_remote place = soft_staging_at(qp, staged_at);
    if (source->length <= SOFT_STAGING_SIZE || source->spans[source->next].length < length ||
        !qp->device->link->coherent)
        return rp__soft_copy(qp, place, source, length, SOFT_TO_PEER);
    rp__soft_dma_begin();
    soft_copy_uncached(place.window->base + place.offset, soft_spans_take(source, length).data,
                       length);
    rp__soft_dma_end();
    return true;
}

/* With no source, it asks for the pieces instead. */
static enum soft_step send_pieces(struct soft_qp *qp, const rp_send_wr *wr, struct soft_body *body,
                                  struct soft_spans *source)
{
    const struct soft_header header =
        soft_header_of(wr, SOFT_STAGED, SOFT_BODY_PREFIX + sizeof body->piece);
    if (source != NULL)
        rp__soft_spans_skip(source, qp->sq.offset);
    do {
        const uint32_t length = RP__MIN(body->length - qp->sq.offset, PIECE_SIZE);
        struct soft_staged *staged =
            claim_staging(qp, length, soft_message_end(qp->tx.position, header));
        if (staged == NULL)
            return blocked(qp);
        if (source == NULL) {
            staged->fetch_length = length;
            qp->tx.fetches += length != 0;
        } else if (!stage(qp, staged->staged_at, source, length)) {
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

/* Two cores that copy at once are faster than one system call, but only while both are at it. */
static bool both_are_polling(const struct soft_qp *qp)
{
    return soft_domain_of(&qp->member)->attention == SOFT_POLLING && !soft_peer_may_sleep(qp);
}

static bool goes_whole(const struct soft_qp *qp, const struct soft_spans *source)
{
    return soft_is_carried(source->length, source->shareable) || source->shareable ||
           (source->length >= (uint64_t)PROCESS_COPY_LEAST * source->count &&
            qp->binding.peer->reaches_our_process && !both_are_polling(qp));
}

static void describe_target(struct soft_body *body, const rp_send_wr *wr, uint32_t length)
{
    body->remote_addr = wr->remote_addr;
    body->rkey = wr->rkey;
    body->length = length;
}

static bool send_whole(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length,
                       struct soft_spans *source)
{
    struct soft_body body;
    describe_target(&body, wr, length);
    if (!soft_is_carried(length, source->shareable)) {
        for (uint32_t i = 0; i < wr->sge_count; i++)
            body.sges[i] = wr->sges[i];
        qp->tx.last_referenced = length;
        return rp__soft_put(
            qp,
            soft_header_of(wr, SOFT_REFERENCE, SOFT_BODY_PREFIX + wr->sge_count * sizeof(rp_sge)),
            (const uint8_t *)&body);
    }
    rp__soft_spans_gather(source, body.data, length);
    return wr->opcode <= RP_OP_SEND_IMM
               ? rp__soft_put(qp, soft_header_of(wr, SOFT_INLINE, length), body.data)
               : rp__soft_put(qp, soft_header_of(wr, SOFT_INLINE, SOFT_BODY_PREFIX + length),
                              (const uint8_t *)&body);
}

bool rp__soft_transmit_whole(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    /* Taking the slot's line from the peer overlaps with the checks. */
    rp__prefetch_for_write(soft_ring_slot(qp, qp->tx.position));
    struct soft_spans source;
    return rp__soft_spans_of_source(qp->device, qp->pd, wr, &source) && goes_whole(qp, &source) &&
           send_whole(qp, wr, length, &source);
}

enum soft_step rp__soft_transmit(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct soft_body body;
    describe_target(&body, wr, length);
    if (rp__opcode_fetches(wr->opcode))
        return send_pieces(qp, wr, &body, NULL);
    struct soft_spans source;
    if (!rp__soft_spans_of_source(qp->device, qp->pd, wr, &source))
        return soft_step_fail(qp, RP_WC_LOC_PROT_ERR);
    if (qp->sq.offset != 0 || !goes_whole(qp, &source))
        return send_pieces(qp, wr, &body, &source);
    return send_whole(qp, wr, length, &source) ? SOFT_STEP_SENT : blocked(qp);
}
