/* Reading a QP's ring. Small sends are delivered on the spot; anything else is copied out, checked
 * and handed to execute.c. */
#include "soft/responder.h"

#include "core/post.h"
#include "soft/progress.h"

#define BODY_PREFIX offsetof(struct soft_body, data)

bool rp__soft_claim_receive(struct soft_qp *qp)
{
    struct soft_recv_queue *queue = qp->rx.queue;
    if (qp->rx.has_claim)
        return true;
    if (queue->head == queue->tail)
        return false;
    const struct soft_recv *recv = soft_recv_at(queue, queue->head);
    *qp->rx.claimed = *recv;
    for (uint32_t i = 0; i < recv->sge_count; i++)
        qp->rx.claimed->sges[i] = recv->sges[i];
    qp->rx.has_claim = true;
    soft_recv_pop(queue);
    return true;
}

rp_wc_status rp__soft_check_claimed(const struct soft_qp *qp, uint64_t length,
                                    struct soft_spans *spans)
{
    const struct soft_recv *recv = qp->rx.claimed;
    if (length > rp__sge_bytes(recv->sges, recv->sge_count))
        return RP_WC_LOC_LEN_ERR;
    /* An empty message touches no buffer, so it checks none. */
    return rp__soft_spans_check(qp->device, qp->rx.queue->pd, recv->sges,
                                length == 0 ? 0 : recv->sge_count, RP_ACCESS_LOCAL_WRITE, spans)
               ? RP_WC_SUCCESS
               : RP_WC_LOC_PROT_ERR;
}

void rp__soft_fail_claimed(struct soft_qp *qp, rp_wc_status status)
{
    struct soft_cq *cq = (struct soft_cq *)qp->base.attr.recv_cq;
    rp_wc *wc = soft_cq_reserve(cq, qp->rx.released, qp->rx.queue->head);
    wc->id = qp->rx.claimed->id;
    wc->status = status;
    wc->qp_num = qp->base.local.qp_num;
    qp->rx.has_claim = false;
    rp__count(&qp->base.counters.errors[status], 1);
    soft_cq_commit(cq, true);
}

void rp__soft_flush_receives(struct soft_qp *qp)
{
    while (qp->rx.has_claim || (qp->base.attr.srq == NULL && rp__soft_claim_receive(qp)))
        rp__soft_fail_claimed(qp, RP_WC_FLUSH_ERR);
}

RP__INLINE bool deliver_quickly(struct soft_qp *qp, const struct soft_slot *slot,
                                struct soft_header header)
{
    struct soft_recv_queue *queue = qp->rx.queue;
    const uint32_t length = header.body_length;
    if (!qp->rx.quick || header.opcode > RP_OP_SEND_IMM ||
        (header.form & ~SOFT_FORM_SOLICITED) != SOFT_INLINE || length > SOFT_SLOT_BODY ||
        queue->head == queue->tail)
        return false;
    const struct soft_recv *recv = soft_recv_at(queue, queue->head);
    if (length != 0) {
        const rp_sge *sge = &recv->sges[0];
        if (recv->sge_count != 1 || length > sge->length)
            return false;
        const struct soft_key *key = soft_key_check(qp->device, queue->pd, sge->lkey, sge->addr,
                                                    sge->length, RP_ACCESS_LOCAL_WRITE);
        if (key == NULL)
            return false;
        soft_copy_small(soft_key_data(key, sge->addr), slot->first.body, length);
    }
    soft_recv_pop(queue);
    soft_begin_receive_completion(qp, recv->id, header, length);
    soft_commit_receive(qp, header);
    return true;
}

static void copy_body(const struct soft_qp *qp, uint8_t *body, uint32_t length)
{
    const struct soft_slot *ring = qp->rx.ring;
    uint32_t position = qp->rx.position;
    soft_copy_small(body, ring[position % SOFT_RING_SLOTS].first.body,
                    RP__MIN(length, SOFT_SLOT_BODY));
    for (uint32_t at = SOFT_SLOT_BODY; at < length; at += SOFT_SLOT_OVERFLOW)
        soft_copy_small(body + at, ring[++position % SOFT_RING_SLOTS].overflow,
                        RP__MIN(length - at, SOFT_SLOT_OVERFLOW));
    atomic_signal_fence(memory_order_seq_cst);
}

static bool piece_is_sound(const struct soft_message *message)
{
    const struct soft_piece *piece = &message->body.piece;
    return soft_range_within(piece->offset, piece->length, message->body.length) &&
           soft_range_within(piece->staged_at, piece->length, SOFT_STAGING_SIZE) &&
           (!rp__opcode_is_atomic(message->header.opcode) ||
            (piece->length == sizeof(uint64_t) && message->body.length == sizeof(uint64_t)));
}

static bool read_message(const struct soft_qp *qp, struct soft_header header,
                         struct soft_message *message)
{
    struct soft_body *body = &message->body;
    message->header = header;
    message->carriage = (enum soft_carriage)(header.form & ~SOFT_FORM_SOLICITED);
    if (header.opcode <= RP_OP_SEND_IMM && message->carriage == SOFT_INLINE) {
        body->length = header.body_length;
        if (body->length <= sizeof body->data)
            copy_body(qp, body->data, body->length);
        return body->length <= sizeof body->data;
    }
    if (header.opcode >= RP__OPCODE_COUNT || header.body_length < BODY_PREFIX ||
        header.body_length > sizeof *body)
        return false;
    copy_body(qp, (uint8_t *)body, header.body_length);
    const uint32_t rest = header.body_length - (uint32_t)BODY_PREFIX;
    if (message->carriage == SOFT_STAGED)
        return rest == sizeof body->piece && piece_is_sound(message);
    if (rp__opcode_fetches(header.opcode))
        return false;
    if (message->carriage == SOFT_INLINE)
        return rest == body->length;
    return message->carriage == SOFT_REFERENCE && rest % sizeof(rp_sge) == 0 &&
           rp__sge_bytes(body->sges, rest / sizeof(rp_sge)) == body->length;
}

static void set_starved(struct soft_qp *qp, bool starved)
{
    struct soft_srq *srq = (struct soft_srq *)qp->base.attr.srq;
    if (starved && srq != NULL && !rp__list_linked(&qp->rx.starved_node))
        rp__list_append(&srq->starved, &qp->rx.starved_node);
    if (starved == qp->rx.starved)
        return;
    qp->rx.starved = starved;
    qp->rx.was_stalled |= starved;
    if (starved)
        rp__count(&qp->base.counters.stalls[RP__STALL_NO_RECEIVE], 1);
    else
        rp__list_remove(&qp->rx.starved_node);
    atomic_store_explicit(&qp->mailbox->starved, starved, memory_order_release);
}

static bool needs_receive(const struct soft_message *message)
{
    return message->header.opcode <= RP_OP_SEND_IMM || message->header.opcode == RP_OP_WRITE_IMM;
}

static enum soft_verdict consider(struct soft_qp *qp, struct soft_header header)
{
    struct soft_message message;
    if (!read_message(qp, header, &message)) {
        RP_LOG(RP_LOG_WARN, "QP %#x: the peer's ring holds a malformed message",
               qp->base.local.qp_num);
        rp__raise_object_event(&qp->base.object, RP_EVENT_QP_REQ_ERR);
        rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR, RP_WC_REM_INV_REQ_ERR);
        return SOFT_STOPPED;
    }
    /* An adapter keeps no message that it could not take: the sender would have to send it again.
     */
    if (qp->rx.was_stalled && atomic_load(&qp->tx.mailbox->condition) == SOFT_CLOSED)
        return SOFT_STOPPED;
    if (!qp->rx.met && soft_qp_state(qp) == RP_QP_RTR)
        rp__raise_object_event(&qp->base.object, RP_EVENT_COMM_EST);
    qp->rx.met = true;
    set_starved(qp, needs_receive(&message) && !rp__soft_claim_receive(qp));
    if (qp->rx.starved)
        return SOFT_WAITS;
    qp->rx.was_stalled = false;
    return rp__soft_execute(qp, &message);
}

static RP__NOINLINE bool take_carefully(struct soft_qp *qp, struct soft_header header)
{
    const enum soft_verdict verdict = consider(qp, header);
    qp->rx.quick = verdict == SOFT_TAKEN && !qp->rx.has_claim;
    if (verdict != SOFT_TAKEN)
        return false;
    qp->rx.position += soft_slots_for(header.body_length);
    /* At once, since the next copy may take long and the sender has a use for the room. */
    atomic_store_explicit(&qp->mailbox->consumed, qp->rx.position, memory_order_release);
    return true;
}

void rp__soft_receive(struct soft_qp *qp)
{
    struct soft_receiver *rx = &qp->rx;
    struct soft_transmitter *tx = &qp->tx;
    const uint32_t start = rx->position;
    uint32_t ack = tx->acked;
    /* One ring's worth, so that a fast sender cannot keep this thread for ever. */
    while (rx->position - start < SOFT_RING_SLOTS && soft_has_mail(qp)) {
        const struct soft_slot *slot = &rx->ring[rx->position % SOFT_RING_SLOTS];
        const struct soft_header header =
            soft_header_unpack(atomic_load_explicit(&slot->first.header, memory_order_relaxed));
        ack = atomic_load_explicit(&slot->ack, memory_order_relaxed);
        if (RP__LIKELY(deliver_quickly(qp, slot, header)))
            rx->position++;
        else if (!take_carefully(qp, header))
            break;
    }
    if (rx->position != start) {
        atomic_store_explicit(&qp->mailbox->consumed, rx->position, memory_order_release);
        soft_notify(qp, SOFT_NEWS_ACK);
        tx->expects_reply = true;
    }
    if (!soft_has_outstanding(qp))
        return;
    if (ack != tx->acked && ack - tx->acked <= tx->position - tx->acked) {
        tx->acked = ack;
        tx->idle_passes = 0;
        rp__soft_retire(qp);
    }
    if (soft_has_outstanding(qp))
        rp__soft_advance(qp);
}
