#include "soft/requester.h"

#include <inttypes.h>

#include "soft/window.h"

/* A peer that is polling starts on a message sooner than this. */
#define FIRST_WAKE_NS (40 * RP__NS_PER_US)
#define WAKE_GAP_MAX_NS (100 * RP__NS_PER_MS)

static void begin(struct soft_qp *qp, const rp_send_wr *wr)
{
    struct soft_requester *tx = &qp->tx;
    tx->begun = true;
    tx->offset = 0;
    tx->phase = 0;
    tx->error = qp->screened ? rp__fault_screen_work(&qp->base, wr->opcode) : RP_WC_SUCCESS;
    tx->injected = tx->error != RP_WC_SUCCESS;
    tx->not_before_ns =
        wr->opcode == RP_OP_READ && qp->read_delay_ns != 0 ? rp__now_ns() + qp->read_delay_ns : 0;
}

/* Reads are counted up as they start, and only recounted at the limit, so that completing requests
 * costs nothing more. */
static bool at_read_limit(struct soft_qp *qp)
{
    const uint32_t limit = RP__MAX(rp__reads_issued(&qp->tuning), 1);
    if (qp->tx.reads < limit)
        return false;
    qp->tx.reads = 0;
    for (uint32_t at = qp->sq.completed; at != qp->sq.started; at++)
        qp->tx.reads += rp__opcode_fetches(rp__sq_entry(&qp->sq, at)->opcode);
    return qp->tx.reads >= limit;
}

/* A failure on a UC QP stops only its send queue. */
static void fail_request(struct soft_qp *qp, const rp_send_wr *wr)
{
    const rp_wc_status status = qp->tx.error;
    if (qp->tx.injected)
        rp__soft_record_failure(qp, status, "a fault was injected");
    else if (status == RP_WC_BIND_ERR)
        rp__soft_record_failure(qp, status, rp__soft_window_explain_request(qp, wr).text);
    else
        rp__soft_record_failure(qp, status, NULL);
    if (qp->base.attr.type != RP_QP_UC) {
        rp__soft_qp_fail(qp, qp->tx.error);
        return;
    }
    rp__qp_set_state(&qp->base, RP_QP_SQE);
    qp->device->transport->publish(qp);
    qp->tx.begun = false;
    rp__sq_flush(&qp->sq, &qp->base, qp->tx.error);
}

static enum soft_step step(struct soft_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    const struct soft_requester *tx = &qp->tx;
    if (!tx->begun)
        begin(qp, wr);
    if (tx->error != RP_WC_SUCCESS)
        return SOFT_STEP_FAILED;
    if (wr->opcode >= RP_OP_INVALIDATE) {
        if (qp->sq.completed != qp->sq.started)
            return SOFT_STEP_BLOCKED;
        return rp__soft_window_execute(qp, wr) ? SOFT_STEP_DONE
                                               : soft_step_fail(qp, RP_WC_BIND_ERR);
    }
    if (!tx->attached || qp->paused || tx->mismatched || tx->discarding) {
        /* An adapter reads a request's source even if nobody will answer. */
        struct rp__iov source;
        if (!rp__opcode_fetches(wr->opcode) && !soft_check_buffers(qp, wr, &source))
            return soft_step_fail(qp, RP_WC_LOC_PROT_ERR);
        return tx->discarding ? SOFT_STEP_DONE : SOFT_STEP_BLOCKED;
    }
    if ((tx->not_before_ns != 0 && rp__now_ns() < tx->not_before_ns) ||
        ((wr->flags & RP_SEND_FENCE) != 0 && tx->fetches != 0 && tx->offset == 0) ||
        (rp__opcode_fetches(wr->opcode) && at_read_limit(qp)))
        return SOFT_STEP_BLOCKED;
    return qp->device->transport->transmit(qp, wr, length);
}

void rp__soft_start_requests(struct soft_qp *qp)
{
    struct rp__sq *sq = &qp->sq;
    const uint32_t position = qp->tx.position;
    qp->tx.copied = 0;
    while (sq->started != sq->tail) {
        const struct rp__deferred *deferred = rp__sq_deferred(sq, sq->started);
        const enum soft_step result = step(qp, &deferred->wr, deferred->length);
        /* A failure waits its turn, so that the requests before it complete normally. */
        if (result == SOFT_STEP_FAILED && sq->completed == sq->started)
            fail_request(qp, &deferred->wr);
        if (result == SOFT_STEP_FAILED || result == SOFT_STEP_BLOCKED)
            break;
        rp__sq_entry(sq, sq->started++)->end =
            result == SOFT_STEP_DONE ? qp->tx.acked : qp->tx.position;
        qp->tx.begun = false;
        qp->tx.reads += result == SOFT_STEP_SENT && rp__opcode_fetches(deferred->wr.opcode);
        if (result == SOFT_STEP_DONE)
            rp__soft_complete_acked(qp, sq->started);
    }
    if (qp->tx.position != position)
        qp->device->transport->doorbell(qp);
}

void rp__soft_finish_post(struct soft_qp *qp)
{
    if (soft_qp_state(qp) == RP_QP_ERROR || soft_qp_state(qp) == RP_QP_SQE)
        rp__sq_flush(&qp->sq, &qp->base, RP_WC_FLUSH_ERR);
    if (qp->sq.started != qp->sq.tail)
        rp__soft_start_requests(qp);
    if (qp->sq.started != qp->sq.tail) {
        qp->device->transport->fetch_acks(qp);
        rp__soft_start_requests(qp);
    }
    if (!soft_has_outstanding(qp) || soft_is_being_polled(qp))
        return;
    struct soft_group *group = soft_group_of(&qp->member);
    rp__soft_activate(qp);
    if (group->poll_state != SOFT_POLLING && soft_needs_acks(qp))
        qp->device->transport->arm_qp(qp);
    if (soft_has_outstanding(qp))
        soft_keep_timed(group);
}

uint32_t rp__soft_sends_held(rp_qp *base)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const struct soft_hold held = soft_lock(&qp->member);
    const uint32_t count = qp->sq.tail - qp->sq.released;
    soft_unlock(held);
    return count;
}

// NOLINTNEXTLINE(readability-non-const-parameter): other backends write the key
rp_status rp__soft_post_bind(rp_qp *base, const rp_bind_wr *wr, uint32_t *key)
{
    struct soft_qp *qp = (struct soft_qp *)base;
    const rp_send_wr request = rp__soft_bind_request(wr, *key);
    const struct soft_hold held = soft_lock(&qp->member);
    const bool full = rp__sq_is_full(&qp->sq, base);
    if (!full) {
        rp__count_traffic(&base->counters.posted[RP_OP_BIND], 0);
        rp__sq_defer(&qp->sq, &request, 0);
        rp__soft_finish_post(qp);
    }
    soft_unlock(held);
    return full ? rp__send_queue_full(base) : RP_OK;
}

void rp__soft_complete_acked(struct soft_qp *qp, uint32_t limit)
{
    struct rp__sq *sq = &qp->sq;
    /* Copies, since the compiler must assume that pushing a completion changes the originals. */
    const struct rp__sqe *entries = sq->entries;
    const uint32_t mask = sq->mask;
    const uint32_t acked = qp->tx.acked;
    uint32_t at = sq->completed;
    for (; at != limit && soft_position_reached(acked, entries[at & mask].end); at++) {
        const struct rp__sqe *sqe = &entries[at & mask];
        if (RP__LIKELY(!sqe->signaled))
            continue;
        /* Only reads and atomics report a length, and those that get here were deferred. */
        const uint32_t length =
            rp__opcode_fetches(sqe->opcode) ? rp__sq_deferred(sq, at)->length : 0;
        sq->completed = at + 1;
        rp__sq_complete(sq, &qp->base, sqe->id, sqe->opcode, length, RP_WC_SUCCESS);
    }
    sq->completed = at;
    /* Or `signaled_tail` would seem to be ahead again after 2^31 unsignalled requests. */
    if (sq->completed == sq->tail)
        sq->signaled_tail = sq->tail;
}

void rp__soft_take_nak(struct soft_qp *qp, uint32_t nak, const char *cause)
{
    const bool refused =
        nak == RP_WC_REM_INV_REQ_ERR || nak == RP_WC_REM_ACCESS_ERR || nak == RP_WC_REM_OP_ERR;
    if (refused && cause[0] != '\0')
        rp__soft_record_failure(qp, (rp_wc_status)nak,
                                rp__cause("the peer refused it: %s", cause).text);
    rp__soft_qp_fail(qp,
                     refused || nak == RP_WC_LOC_PROT_ERR ? (rp_wc_status)nak : RP_WC_BAD_RESP_ERR);
}

static uint64_t timeout_ns(const struct soft_qp *qp, enum soft_stall stall, uint32_t rnr_delay_us)
{
    const rp_qp_tuning *tuning = &qp->tuning;
    const uint64_t tries_ns = (uint64_t)tuning->ack_timeout_us * RP__NS_PER_US *
                              (uint64_t)(RP__MAX(tuning->retries, 0) + 1);
    if (stall == SOFT_STALL_NO_ANSWER)
        return qp->base.attr.type == RP_QP_UC ? 0 : tries_ns;
    /* An adapter would have gone on working for a process that does not run. */
    if (stall == SOFT_STALL_SLOW)
        return RP__MAX(tries_ns, qp->device->stall_timeout_ns);
    if (stall == SOFT_STALL_LOCAL || stall == SOFT_STALL_IN_TRANSIT ||
        tuning->rnr_retries == RP_RETRY_FOREVER)
        return RP__NEVER;
    return rnr_delay_us * RP__NS_PER_US * (uint64_t)RP__MAX(tuning->rnr_retries, 0);
}

static struct rp__cause explain_silence(const struct soft_qp *qp, enum soft_stall stall,
                                        uint32_t rnr_delay_us)
{
    const rp_qp_tuning *tuning = &qp->tuning;
    const uint32_t peer = qp->peer.qp_num;
    const uint64_t waited_ms = timeout_ns(qp, stall, rnr_delay_us) / RP__NS_PER_MS;
    if (qp->tx.loss != NULL)
        return rp__cause("the peer's QP %u is gone: %s", peer, qp->tx.loss);
    if (qp->tx.peer_gone)
        return rp__cause("the peer's QP %u is gone, or no device has its GID", peer);
    if (qp->paused)
        return rp__cause("an injected fault has taken the port down or silenced the device");
    if (qp->tx.mismatched)
        return rp__cause("the peer's QP %u expects another first PSN, or is of another type", peer);
    if (stall == SOFT_STALL_RNR)
        return rp__cause("the peer's QP %u had no receive posted (rnr_retries %d, %u us apart)",
                         peer, RP__MAX(tuning->rnr_retries, 0), rnr_delay_us);
    if (stall == SOFT_STALL_SLOW)
        return rp__cause("the peer did not answer in %" PRIu64
                         " ms: its process is stopped, starved or out of reach",
                         waited_ms);
    return rp__cause("the peer's QP %u was not ready to receive from this one for %" PRIu64
                     " ms (ack_timeout_us %u, retries %d)",
                     peer, waited_ms, tuning->ack_timeout_us, RP__MAX(tuning->retries, 0));
}

/* Nobody will answer. That fails an RC QP, while a UC QP's requests succeed and are lost. */
static RP__COLD void give_up(struct soft_qp *qp, enum soft_stall stall, uint32_t rnr_delay_us)
{
    if (qp->base.attr.type != RP_QP_UC) {
        const rp_wc_status status =
            stall == SOFT_STALL_RNR ? RP_WC_RNR_RETRY_EXC_ERR : RP_WC_RETRY_EXC_ERR;
        rp__soft_record_failure(qp, status, explain_silence(qp, stall, rnr_delay_us).text);
        rp__soft_qp_fail(qp, status);
        return;
    }
    for (uint32_t at = qp->sq.completed; at != qp->sq.started; at++)
        rp__sq_entry(&qp->sq, at)->end = qp->tx.acked;
    rp__soft_complete_acked(qp, qp->sq.started);
    qp->tx.discarding = true;
    rp__soft_start_requests(qp);
    qp->tx.discarding = false;
}

bool rp__soft_check_timeout(struct soft_qp *qp)
{
    const struct soft_transport *transport = qp->device->transport;
    struct soft_requester *tx = &qp->tx;
    const uint64_t now_ns = rp__now_ns();
    transport->fetch_acks(qp);
    rp__soft_start_requests(qp);
    /* A verbs program may end with requests that its peer did not stay for, and counts on their
     * errors coming only after the retries. */
    if (tx->peer_gone && soft_has_outstanding(qp) && (qp->base.attr.flags & RP_QP_EXACT) == 0)
        give_up(qp, SOFT_STALL_NO_ANSWER, 0);
    if (!soft_has_outstanding(qp))
        return false;

    uint32_t rnr_delay_us = 0;
    enum soft_stall stall = qp->paused || tx->mismatched || tx->peer_gone
                                ? SOFT_STALL_NO_ANSWER
                                : transport->stall_reason(qp, &rnr_delay_us);
    if (stall == SOFT_STALL_SLOW && tx->attached && tx->position == tx->acked &&
        (tx->not_before_ns != 0 || tx->copied != 0))
        stall = SOFT_STALL_LOCAL;
    const uint32_t progress = tx->acked + qp->sq.completed;
    if (tx->stalled_since_ns == 0 || progress != tx->stalled_at || stall != tx->stall) {
        tx->stalled_at = progress;
        tx->stalled_since_ns = now_ns;
        tx->stall = stall;
        rp__countdown_start(&tx->timeout, timeout_ns(qp, stall, rnr_delay_us), now_ns);
        tx->next_wake_ns = now_ns + FIRST_WAKE_NS + tx->peer_work_ns;
    }
    const uint64_t stalled_ns = now_ns - RP__MIN(now_ns, tx->stalled_since_ns);
    if (rp__countdown_expired(&tx->timeout, now_ns)) {
        give_up(qp, stall, rnr_delay_us);
        return false;
    }
    if (stall == SOFT_STALL_SLOW && tx->attached && now_ns >= tx->next_wake_ns) {
        tx->next_wake_ns = now_ns + RP__MIN(8 * stalled_ns, WAKE_GAP_MAX_NS);
        transport->wake_peer(qp);
    }
    return stall == SOFT_STALL_LOCAL || stalled_ns == 0 || tx->timeout.left_ns < WAKE_GAP_MAX_NS;
}
