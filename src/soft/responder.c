/* Reading a QP's ring. What deliver.c leaves is copied out, checked and handed to execute.c. */
#include "soft/responder.h"

#include "core/post.h"
#include "soft/deliver.h"

#define DELIVERY_BURST 16U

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
    soft_recv_pop(queue, 1);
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

void rp__soft_finish_claimed(struct soft_qp *qp, const rp_wc *wc, bool solicited)
{
    qp->rx.has_claim = false;
    if (wc->status == RP_WC_SUCCESS)
        rp__count_traffic(&qp->base.counters.received, wc->length);
    else
        rp__count(&qp->base.counters.errors[wc->status], 1);
    soft_cq_push((struct soft_cq *)qp->base.attr.recv_cq, wc, solicited, qp->rx.released,
                 qp->rx.queue->head);
}

void rp__soft_fail_claimed(struct soft_qp *qp, rp_wc_status status)
{
    const rp_wc wc = {.id = qp->rx.claimed->id, .status = status, .qp_num = qp->base.local.qp_num};
    rp__soft_finish_claimed(qp, &wc, true);
}

void rp__soft_flush_receives(struct soft_qp *qp)
{
    while (qp->rx.has_claim || (qp->base.attr.srq == NULL && rp__soft_claim_receive(qp)))
        rp__soft_fail_claimed(qp, RP_WC_FLUSH_ERR);
}

static void copy_body(const struct soft_qp *qp, uint8_t *body, uint32_t length)
{
    soft_copy_body(qp->rx.ring, qp->rx.position, body, length);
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
    message->carriage = (enum soft_carriage)(header.form & SOFT_FORM_CARRIAGE);
    if (header.opcode <= RP_OP_SEND_IMM && message->carriage == SOFT_INLINE) {
        body->length = header.body_length;
        if (body->length <= sizeof body->data)
            copy_body(qp, body->data, body->length);
        return body->length <= sizeof body->data;
    }
    if (header.opcode >= RP__OPCODE_COUNT || header.body_length < SOFT_BODY_PREFIX ||
        header.body_length > sizeof *body)
        return false;
    copy_body(qp, (uint8_t *)body, header.body_length);
    const uint32_t rest = header.body_length - (uint32_t)SOFT_BODY_PREFIX;
    if (message->carriage == SOFT_STAGED)
        return rest == sizeof body->piece && piece_is_sound(message);
    if (rp__opcode_fetches(header.opcode))
        return false;
    if (message->carriage == SOFT_INLINE)
        return rest == body->length;
    return message->carriage == SOFT_REFERENCE && rest % sizeof(rp_sge) == 0 &&
           rest <= sizeof body->sges &&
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
    set_starved(qp, soft_needs_receive(header.opcode) && !rp__soft_claim_receive(qp));
    if (qp->rx.starved)
        return SOFT_WAITS;
    qp->rx.was_stalled = false;
    return rp__soft_execute(qp, &message);
}

static bool take_one(struct soft_qp *qp)
{
    const struct soft_slot *slot = soft_slot_at(qp->rx.ring, qp->rx.position);
    const struct soft_header header =
        soft_header_unpack(atomic_load_explicit(&slot->first.header, memory_order_relaxed));
    /* First, since the message may fail this QP, and what the peer has taken must not flush. */
    soft_take_ack(qp, atomic_load_explicit(&slot->ack, memory_order_relaxed));
    if (soft_qp_state(qp) == RP_QP_ERROR)
        return false;
    const enum soft_verdict verdict = consider(qp, header);
    qp->rx.quick = verdict == SOFT_TAKEN && !qp->rx.has_claim;
    if (verdict != SOFT_TAKEN)
        return false;
    qp->rx.position = soft_message_end(qp->rx.position, header);

    soft_acknowledge(qp);
    return true;
}

/* The fast path, for a CQ that nobody is polling at this moment. */
static bool deliver_to_cq(struct soft_qp *qp)
{
    struct soft_cq *cq = (struct soft_cq *)qp->base.attr.recv_cq;
    rp_wc wcs[DELIVERY_BURST];
    uint32_t head = qp->rx.queue->head;
    if (!qp->rx.quick || cq->alerts != 0)
        return false;
    rp__soft_dma_begin();
    const uint32_t count = rp__soft_deliver(qp, wcs, DELIVERY_BURST);
    rp__soft_dma_end();
    for (uint32_t i = 0; i < count; i++)
        soft_cq_push(cq, &wcs[i], false, qp->rx.released, ++head);
    return count != 0;
}

void rp__soft_receive(struct soft_qp *qp)
{
    /* One ring's worth, so that a fast sender cannot keep this thread for ever. */
    const uint32_t start = qp->rx.position;
    while (qp->rx.position - start < SOFT_RING_LENGTH && soft_has_mail(qp))
        if (!deliver_to_cq(qp) && !take_one(qp))
            return;
}
