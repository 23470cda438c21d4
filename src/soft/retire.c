/* Finishing requests: acknowledgements, the peer's refusals, timeouts and flushes. */
#include "soft/progress.h"
#include "soft/ring.h"

/* A peer that is polling takes a message sooner than this, plus the time to copy it. */
#define FIRST_KICK_NS (40 * RP__NS_PER_US)
#define KICK_GAP_MAX_NS (100 * RP__NS_PER_MS)

static bool covers(uint32_t acked, uint32_t ring_end)
{
    return (int32_t)(acked - ring_end) >= 0;
}

static void complete_acked(struct soft_qp *qp, uint32_t limit)
{
    struct soft_send_queue *sq = &qp->sq;
    const struct soft_record *records = sq->records;
    const uint32_t mask = sq->mask;
    const uint32_t acked = qp->tx.acked;
    uint32_t at = sq->completed;
    for (; at != limit && covers(acked, records[at & mask].ring_end); at++) {
        const struct soft_record *record = &records[at & mask];
        if (RP__LIKELY(!record->signaled))
            continue;
        /* Only a fetch reports its length, and one that has a record was deferred. */
        const uint32_t length = record->opcode >= RP_OP_READ ? soft_deferred_at(sq, at)->length : 0;
        sq->completed = at + 1;
        soft_complete_send(qp, record->id, record->opcode, length, RP_WC_SUCCESS);
    }
    sq->completed = at;
    /* Keeps the comparison of the two right however far the queue moves without a signal. */
    if (sq->completed == sq->tail)
        sq->signaled_tail = sq->tail;
}

static rp_wc_status copy_answer(struct soft_qp *qp, const struct soft_staged *staged)
{
    const rp_send_wr *wr = &soft_deferred_at(&qp->sq, staged->request)->wr;
    struct soft_spans local;
    if (!rp__soft_spans_check(qp->device, qp->pd, wr->sges, wr->sge_count, RP_ACCESS_LOCAL_WRITE,
                              &local))
        return RP_WC_LOC_PROT_ERR;
    rp__soft_spans_skip(&local, staged->offset);
    return rp__soft_copy(qp, soft_staging_at(qp, staged->staged_at), &local, staged->fetch_length,
                         SOFT_FROM_PEER)
               ? RP_WC_SUCCESS
               : RP_WC_RETRY_EXC_ERR;
}

static RP__NOINLINE void retire_staged(struct soft_qp *qp)
{
    struct soft_transmitter *tx = &qp->tx;
    while (tx->staged_head != tx->staged_tail) {
        const struct soft_staged *staged = &tx->staged[tx->staged_head % SOFT_STAGED_MAX];
        if (!covers(tx->acked, staged->ring_end))
            return;
        tx->staged_head++;
        tx->staging_used -= staged->footprint;
        if (staged->fetch_length == 0)
            continue;
        tx->fetches--;
        const rp_wc_status status = copy_answer(qp, staged);
        if (status != RP_WC_SUCCESS) {
            complete_acked(qp, staged->request);
            rp__soft_qp_fail(qp, status, RP_WC_SUCCESS);
        }
    }
}

void rp__soft_retire(struct soft_qp *qp)
{
    if (RP__UNLIKELY(qp->tx.staged_head != qp->tx.staged_tail))
        retire_staged(qp);
    complete_acked(qp, qp->sq.sent);
}

static rp_wc_status refusal_of(const struct soft_mailbox *mailbox)
{
    const uint32_t refusal = atomic_load(&mailbox->refusal);
    return refusal == RP_WC_SUCCESS || refusal == RP_WC_REM_INV_REQ_ERR ||
                   refusal == RP_WC_REM_ACCESS_ERR || refusal == RP_WC_REM_OP_ERR ||
                   refusal == RP_WC_LOC_PROT_ERR
               ? (rp_wc_status)refusal
               : RP_WC_BAD_RESP_ERR;
}

void rp__soft_fetch_acks(struct soft_qp *qp)
{
    struct soft_transmitter *tx = &qp->tx;
    if (tx->mailbox == NULL || qp->paused || tx->position == tx->acked)
        return;
    /* In this order: once it has refused a message, what it has consumed is final. */
    const rp_wc_status refusal = refusal_of(tx->mailbox);
    const uint32_t consumed = atomic_load_explicit(&tx->mailbox->consumed, memory_order_acquire);
    /* It may lag behind an acknowledgement that rode on a message. */
    if (consumed != tx->acked && consumed - tx->acked <= tx->position - tx->acked) {
        tx->acked = consumed;
        tx->idle_passes = 0;
        rp__soft_retire(qp);
    }
    if (RP__UNLIKELY(refusal != RP_WC_SUCCESS) && tx->position != tx->acked)
        rp__soft_qp_fail(qp, refusal, RP_WC_SUCCESS);
}

void rp__soft_advance(struct soft_qp *qp)
{
    struct soft_transmitter *tx = &qp->tx;
    const bool long_idle = ++tx->idle_passes >= SOFT_PATIENT_PASSES;
    tx->expects_reply = false;
    if (long_idle) {
        tx->idle_passes = 0;
        rp__soft_check_stall(qp, rp__now_ns());
        return;
    }
    rp__soft_fetch_acks(qp);
    if (qp->sq.sent != qp->sq.tail)
        rp__soft_start_requests(qp);
}

static enum soft_obstacle find_obstacle(const struct soft_qp *qp)
{
    const struct soft_mailbox *mailbox = qp->tx.mailbox;
    if (qp->paused)
        return SOFT_OBSTACLE_NO_ANSWER;
    /* Until the peer's service thread has spoken, its QP may be as ready as ours. */
    if (mailbox == NULL)
        return qp->binding.offer_seen ? SOFT_OBSTACLE_NO_ANSWER : SOFT_OBSTACLE_SLOW;
    if (atomic_load(&mailbox->condition) != SOFT_READY)
        return SOFT_OBSTACLE_NO_ANSWER;
    if (qp->tx.position == qp->tx.acked)
        return qp->sq.not_before_ns != 0 ? SOFT_OBSTACLE_NONE : SOFT_OBSTACLE_SLOW;

    return atomic_load(&mailbox->starved) != 0 ? SOFT_OBSTACLE_NO_RECEIVE : SOFT_OBSTACLE_SLOW;
}

static uint64_t patience_ns(const struct soft_qp *qp, enum soft_obstacle obstacle)
{
    const rp_qp_tuning *tuning = &qp->tuning;
    const uint64_t tries_ns = (uint64_t)tuning->ack_timeout_us * RP__NS_PER_US *
                              (uint64_t)(RP__MAX(tuning->retries, 0) + 1);
    if (obstacle == SOFT_OBSTACLE_NO_ANSWER)
        return tries_ns;
    if (obstacle == SOFT_OBSTACLE_SLOW)
        return RP__MAX(tries_ns, qp->device->stall_timeout_ns);
    if (obstacle == SOFT_OBSTACLE_NONE || tuning->rnr_retries == RP_RETRY_FOREVER)
        return RP__NEVER;
    return atomic_load(&qp->tx.mailbox->rnr_delay_us) * RP__NS_PER_US *
           (uint64_t)RP__MAX(tuning->rnr_retries, 0);
}

bool rp__soft_check_stall(struct soft_qp *qp, uint64_t now_ns)
{
    struct soft_transmitter *tx = &qp->tx;
    rp__soft_fetch_acks(qp);
    rp__soft_start_requests(qp);
    if (tx->gone && soft_has_outstanding(qp))
        rp__soft_qp_fail(qp, RP_WC_RETRY_EXC_ERR, RP_WC_SUCCESS);
    if (!soft_has_outstanding(qp))
        return false;

    const enum soft_obstacle obstacle = find_obstacle(qp);
    const uint32_t progress = tx->acked + qp->sq.completed;
    if (tx->stalled_since_ns == 0 || progress != tx->stalled_at || obstacle != tx->obstacle) {
        tx->stalled_at = progress;
        tx->stalled_since_ns = now_ns;
        tx->obstacle = obstacle;
        tx->next_kick_ns = now_ns + FIRST_KICK_NS + tx->last_referenced;
    }
    const uint64_t stalled_ns = now_ns - RP__MIN(now_ns, tx->stalled_since_ns);
    const uint64_t limit_ns = patience_ns(qp, obstacle);
    if (stalled_ns >= limit_ns) {
        rp__soft_qp_fail(qp,
                         obstacle == SOFT_OBSTACLE_NO_RECEIVE ? RP_WC_RNR_RETRY_EXC_ERR
                                                              : RP_WC_RETRY_EXC_ERR,
                         RP_WC_SUCCESS);
        return false;
    }
    if (obstacle == SOFT_OBSTACLE_SLOW && tx->mailbox != NULL && now_ns >= tx->next_kick_ns) {
        tx->next_kick_ns = now_ns + RP__MIN(8 * stalled_ns, KICK_GAP_MAX_NS);
        rp__soft_kick(qp);
    }
    return obstacle == SOFT_OBSTACLE_NONE || stalled_ns == 0 ||
           limit_ns - stalled_ns < KICK_GAP_MAX_NS;
}

void rp__soft_flush_sends(struct soft_qp *qp, rp_wc_status first)
{
    struct soft_send_queue *sq = &qp->sq;
    for (rp_wc_status status = first; sq->completed != sq->tail; status = RP_WC_FLUSH_ERR) {
        const struct soft_record *record = &sq->records[sq->completed++ & sq->mask];
        soft_complete_send(qp, record->id, record->opcode, 0, status);
    }
    sq->sent = sq->tail;
    sq->begun = false;
    qp->tx.staged_head = qp->tx.staged_tail;
    qp->tx.fetches = 0;
}
