/* Carrying out a peer's message, with the checks and the failures of an adapter's responder. */
#include "core/post.h"
#include "soft/progress.h"
#include "soft/relay.h"
#include "soft/responder.h"

static enum soft_verdict refuse(struct soft_qp *qp, rp_wc_status refusal, rp_event_type event)
{
    rp__raise_object_event(&qp->base.object, event);
    rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR, refusal);
    return SOFT_STOPPED;
}

/* The failed receive tells this side, so there is no event. */
static enum soft_verdict refuse_with_receive(struct soft_qp *qp, rp_wc_status refusal,
                                             rp_wc_status own)
{
    rp__soft_fail_claimed(qp, own);
    rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR, refusal);
    return SOFT_STOPPED;
}

static uint8_t *staging(const struct soft_qp *qp, const struct soft_piece *piece)
{
    return (uint8_t *)qp->mailbox + SOFT_STAGING_OFFSET + piece->staged_at;
}

static enum soft_reach fetch_entry(struct soft_qp *qp, const rp_sge *sge, struct soft_spans *local)
{
    struct soft_remote remote;
    enum soft_reach reach = rp__soft_reach_or_ask(qp, sge, 0, &remote);
    const struct soft_spans start = *local;
    /* The sender would share the copying if it knew that this side polls, which a sweep tells it.
     */
    if (reach == SOFT_REACHED && remote.window == NULL)
        soft_sweep_soon(soft_domain_of(&qp->member));
    if (reach == SOFT_REACHED && !rp__soft_copy(qp, remote, local, sge->length, SOFT_FROM_PEER))
        reach = SOFT_REACH_NO_WAY;
    if (reach == SOFT_REACH_NO_WAY && !qp->binding.peer->we_reach_process) {
        *local = start;
        reach = rp__soft_fetch_relayed(qp, sge, local);
    }
    if (reach == SOFT_REACHED && !soft_still_lent(qp, sge->lkey))
        reach = SOFT_REACH_DENIED;
    soft_leave(qp);
    return reach;
}

static enum soft_verdict fetch_source(struct soft_qp *qp, const struct soft_message *message,
                                      struct soft_spans *local)
{
    const size_t count =
        (message->header.body_length - offsetof(struct soft_body, sges)) / sizeof(rp_sge);
    /* A peer that rewrites a waiting message must not move us past the end. */
    uint32_t *fetched = &qp->rx.entries_fetched;
    *fetched = (uint32_t)RP__MIN(*fetched, count);
    rp__soft_spans_skip(local, rp__sge_bytes(message->body.sges, *fetched));
    for (; *fetched < count; ++*fetched) {
        const rp_sge *sge = &message->body.sges[*fetched];
        const enum soft_reach reach = sge->length == 0 ? SOFT_REACHED : fetch_entry(qp, sge, local);
        if (reach == SOFT_REACH_PENDING)
            return SOFT_WAITS;
        if (reach == SOFT_REACHED)
            continue;
        /* The sender took its buffer back, or died. That fails its request and not this QP, which
         * on an adapter would simply hear no more. */
        atomic_store(&qp->mailbox->consumed, qp->rx.position);
        atomic_store(&qp->mailbox->refusal,
                     reach == SOFT_REACH_DENIED ? RP_WC_LOC_PROT_ERR : RP_WC_REM_OP_ERR);
        qp->rx.deaf = true;
        rp__soft_qp_publish(qp);
        rp__soft_notify(qp, SOFT_NEWS_MESSAGE);
        return SOFT_STOPPED;
    }
    *fetched = 0;
    return SOFT_TAKEN;
}

/* Puts a send's or a write's data into `local`, and completes the receive after its last byte. */
static enum soft_verdict place(struct soft_qp *qp, const struct soft_message *message,
                               struct soft_spans *local)
{
    const struct soft_body *body = &message->body;
    if (message->carriage == SOFT_INLINE) {
        rp__soft_spans_scatter(local, body->data, body->length);
    } else if (message->carriage == SOFT_REFERENCE) {
        const enum soft_verdict verdict = fetch_source(qp, message, local);
        if (verdict != SOFT_TAKEN)
            return verdict;
    } else {
        rp__soft_spans_skip(local, body->piece.offset);
        rp__soft_spans_scatter(local, staging(qp, &body->piece), body->piece.length);
        qp->rx.awaits_pieces = body->piece.offset + body->piece.length < body->length;
        if (qp->rx.awaits_pieces)
            return SOFT_TAKEN;
    }
    if (message->header.opcode != RP_OP_WRITE) {
        const rp_wc wc =
            soft_receive_completion(qp, qp->rx.claimed->id, message->header, body->length);
        rp__soft_finish_claimed(qp, &wc, (message->header.form & SOFT_FORM_SOLICITED) != 0);
    }
    return SOFT_TAKEN;
}

static enum soft_verdict execute_send(struct soft_qp *qp, const struct soft_message *message)
{
    struct soft_spans local;
    const rp_wc_status status = rp__soft_check_claimed(qp, message->body.length, &local);
    if (status == RP_WC_SUCCESS)
        return place(qp, message, &local);
    return refuse_with_receive(
        qp, status == RP_WC_LOC_LEN_ERR ? RP_WC_REM_INV_REQ_ERR : RP_WC_REM_OP_ERR, status);
}

static enum soft_verdict answer(struct soft_qp *qp, const struct soft_message *message,
                                struct soft_spans *target)
{
    const struct soft_piece *piece = &message->body.piece;
    if (message->header.opcode == RP_OP_READ) {
        rp__soft_spans_skip(target, piece->offset);
        rp__soft_spans_gather(target, staging(qp, piece), piece->length);
        return SOFT_TAKEN;
    }
    if ((uintptr_t)target->spans[0].data % sizeof(uint64_t) != 0)
        return refuse(qp, RP_WC_REM_INV_REQ_ERR, RP_EVENT_QP_REQ_ERR);
    rp__soft_dma_begin();
    const uint64_t old = soft_apply_atomic(target->spans[0].data, message->header.opcode,
                                           piece->operand, piece->compare);
    rp__soft_dma_end();
    memcpy(staging(qp, piece), &old, sizeof old);
    return SOFT_TAKEN;
}

enum soft_verdict rp__soft_execute(struct soft_qp *qp, const struct soft_message *message)
{
    const rp_opcode opcode = message->header.opcode;
    if (opcode <= RP_OP_SEND_IMM)
        return execute_send(qp, message);
    const uint32_t right = soft_right_needed(opcode);
    if ((qp->tuning.deny_access & right) != 0)
        return refuse(qp, RP_WC_REM_INV_REQ_ERR, RP_EVENT_QP_REQ_ERR);
    const rp_sge range = {message->body.remote_addr, message->body.length, message->body.rkey};
    struct soft_spans target;
    if (!rp__soft_spans_check(qp->device, qp->pd, &range, 1, right, &target))
        return opcode == RP_OP_WRITE_IMM
                   ? refuse_with_receive(qp, RP_WC_REM_ACCESS_ERR, RP_WC_LOC_ACCESS_ERR)
                   : refuse(qp, RP_WC_REM_ACCESS_ERR, RP_EVENT_QP_ACCESS_ERR);
    return rp__opcode_fetches(opcode) ? answer(qp, message, &target) : place(qp, message, &target);
}
