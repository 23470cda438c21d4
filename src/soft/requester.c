/* Starting the requests that wait in the send queue, in order. */
#include "core/post.h"
#include "soft/progress.h"
#include "soft/ring.h"

static void begin(struct soft_qp *qp, const rp_send_wr *wr)
{
    struct soft_send_queue *sq = &qp->sq;
    sq->begun = true;
    sq->offset = 0;
    sq->counted_stall = false;
    /* A write with an immediate needs the peer anyway, and so need not wait for earlier sends. */
    sq->by_ring = soft_needs_receive(wr->opcode);
    sq->doom = qp->screened ? rp__fault_screen_work(&qp->base, wr->opcode) : RP_WC_SUCCESS;
    sq->not_before_ns =
        wr->opcode == RP_OP_READ && qp->read_delay_ns != 0 ? rp__now_ns() + qp->read_delay_ns : 0;
}

static enum soft_step step(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct soft_send_queue *sq = &qp->sq;
    if (!sq->begun)
        begin(qp, wr);
    if (sq->doom != RP_WC_SUCCESS)
        return SOFT_STEP_FAILED;
    if (qp->tx.mailbox == NULL || qp->paused) {
        struct soft_spans source;
        const bool valid = rp__opcode_fetches(wr->opcode) ||
                           rp__soft_spans_of_source(qp->device, qp->pd, wr, &source);
        return valid ? SOFT_STEP_BLOCKED : soft_step_fail(qp, RP_WC_LOC_PROT_ERR);
    }
    if ((sq->not_before_ns != 0 && rp__now_ns() < sq->not_before_ns) ||
        ((wr->flags & RP_SEND_FENCE) != 0 && qp->tx.fetches != 0 && sq->offset == 0))
        return SOFT_STEP_BLOCKED;
    if (!sq->by_ring) {
        /* It must not land before an earlier message, which may yet fail. Behind fetches that the
         * peer is answering, though, this one will most likely need the peer too. */
        if (sq->completed != sq->sent && !(qp->tx.fetches != 0 && rp__opcode_fetches(wr->opcode)))
            return SOFT_STEP_BLOCKED;
        const enum soft_step direct =
            sq->completed == sq->sent ? rp__soft_do_directly(qp, wr, length) : SOFT_STEP_BY_RING;
        if (direct != SOFT_STEP_BY_RING)
            return direct;
        sq->by_ring = true;
    }
    return rp__soft_transmit(qp, wr, length);
}

void rp__soft_start_requests(struct soft_qp *qp)
{
    struct soft_send_queue *sq = &qp->sq;
    const uint32_t position = qp->tx.position;
    while (sq->sent != sq->tail) {
        struct soft_record *record = &sq->records[sq->sent & sq->mask];
        const struct soft_deferred *deferred = soft_deferred_at(sq, sq->sent);
        const enum soft_step result = step(qp, &deferred->wr, deferred->length);
        if (result == SOFT_STEP_FAILED && sq->completed == sq->sent)
            rp__soft_qp_fail(qp, sq->doom, RP_WC_SUCCESS);
        if (result == SOFT_STEP_FAILED || result == SOFT_STEP_BLOCKED)
            break;
        record->ring_end = qp->tx.position;
        sq->begun = false;
        sq->sent++;
        if (result == SOFT_STEP_DONE)
            rp__soft_retire(qp);
    }
    if (qp->tx.position != position)
        soft_notify(qp, SOFT_NEWS_MESSAGE);
}
