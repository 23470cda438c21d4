#include "soft/stream/requester.h"

#include <endian.h>

#include "base/quantity.h"
#include "base/random.h"
#include "soft/requester.h"

#define WINDOW_MAX (1U << 16)
/* A responder says when it has a receive, so probing it only shows that it is still there. */
#define RNR_PROBE_NS (100 * RP__NS_PER_MS)
#define ABSENT_PROBE_NS RP__NS_PER_MS

void rp__stream_requester_start(struct stream_qp *qp)
{
    /* Answers to the QP's earlier connections then fall outside the window. */
    const uint32_t first = (uint32_t)rp__random();
    qp->soft.tx.position = qp->soft.tx.acked = first;
    qp->out = (struct stream_requester){.next = first,
                                        .first = first,
                                        .window = WINDOW_MAX,
                                        .managed = qp->soft.cm.state != SOFT_CM_IDLE};
}

/* The sequence number of the oldest request that has started and not completed, if there is one. It
 * differs from `tx.acked` on a UC QP that has given up on some. */
static uint32_t oldest(const struct stream_qp *qp)
{
    return qp->soft.tx.position - (qp->soft.sq.started - qp->soft.sq.completed);
}

static const struct rp__deferred *request_at(const struct stream_qp *qp, uint32_t sequence)
{
    return rp__sq_deferred(&qp->soft.sq, qp->soft.sq.completed + (sequence - oldest(qp)));
}

/* Whether the request has been sent, at least in part, and has not completed. */
static bool is_in_flight(const struct stream_qp *qp, uint32_t sequence)
{
    const uint32_t end = qp->out.next + (qp->out.offset != 0);
    return soft_position_reached(sequence, oldest(qp)) && !soft_position_reached(sequence, end) &&
           sequence - oldest(qp) < qp->soft.sq.started - qp->soft.sq.completed;
}

/* ---- Sending ---- */

/* It only numbers the request, which goes out when the QP has its turn on the connection. */
enum soft_step rp__stream_transmit(struct soft_qp *soft, const rp_send_wr *wr, uint32_t length)
{
    (void)length;
    struct rp__iov source;
    /* The buffers of a read are checked when the response arrives, as on an adapter. */
    if (rp__opcode_fetches(wr->opcode))
        soft->tx.fetches++;
    else if (!soft_check_buffers(soft, wr, &source))
        return soft_step_fail(soft, RP_WC_LOC_PROT_ERR);
    soft->tx.position++;
    return SOFT_STEP_SENT;
}

static struct stream_frame describe_next(const struct stream_qp *qp, enum stream_frame_type type)
{
    const struct soft_qp *soft = &qp->soft;
    const struct stream_requester *out = &qp->out;
    struct stream_frame frame = stream_frame_from(qp, type, out->next);
    frame.code = (uint8_t)request_at(qp, out->next)->wr.opcode;
    frame.attempt = out->attempt;
    if (soft->base.attr.type == RP_QP_UC)
        frame.flags = STREAM_UNRELIABLE;
    if (!out->answered && out->next == out->first) {
        frame.flags |= STREAM_FIRST;
        frame.psn = rp__first_psn(&soft->tuning, soft_psn_of(soft->base.local.qp_num));
    }
    return frame;
}

/* Passes over requests that have been flushed, or given up for lost. */
static void skip_completed(struct stream_qp *qp)
{
    if (soft_position_reached(qp->out.next, oldest(qp)))
        return;
    qp->out.next = oldest(qp);
    qp->out.offset = 0;
}

bool rp__stream_send_request(struct stream_qp *qp)
{
    struct soft_qp *soft = &qp->soft;
    struct stream_requester *out = &qp->out;
    skip_completed(qp);
    if (out->next == soft->tx.position || out->halted || out->next - oldest(qp) >= out->window ||
        soft->paused || soft_qp_state(soft) != RP_QP_RTS)
        return false;
    const struct rp__deferred *request = request_at(qp, out->next);
    const rp_send_wr *wr = &request->wr;
    struct stream_frame frame = describe_next(qp, STREAM_REQUEST);
    frame.flags |= (wr->flags & RP_SEND_SOLICITED) != 0 ? STREAM_SOLICITED : 0;
    /* If the peer exits before it acknowledges this, the request is flushed with the QP's other
     * work. A QP that was connected by endpoint would fail for that reason alone. */
    frame.flags |= out->managed && !rp__sq_signals(&soft->sq, wr) ? STREAM_ACK_MAY_WAIT : 0;
    frame.total = request->length;
    /* Fields that the opcode does not use may hold anything of the caller's, so they stay here. */
    frame.imm = wr->opcode == RP_OP_SEND_IMM || wr->opcode == RP_OP_WRITE_IMM ? wr->imm : 0;
    frame.key = wr->opcode > RP_OP_SEND_IMM ? wr->rkey : 0;
    frame.address = rp__opcode_is_one_sided(wr->opcode) ? wr->remote_addr : 0;
    if (rp__opcode_fetches(wr->opcode)) {
        const struct stream_operands operands = {
            htole64(wr->operand), wr->opcode == RP_OP_COMPARE_SWAP ? htole64(wr->compare) : 0};
        frame.length = wr->opcode == RP_OP_READ ? 0 : sizeof operands;
        rp__stream_queue(qp->peer, &frame, &operands);
        out->next++;
        return true;
    }
    struct rp__iov source;
    if (!soft_check_buffers(soft, wr, &source)) {
        /* Its region has gone since it started. The requests before it complete first. */
        if (out->next == oldest(qp))
            rp__soft_qp_fail(soft, RP_WC_LOC_PROT_ERR);
        return false;
    }
    frame.offset = out->offset;
    frame.length = RP__MIN(frame.total - frame.offset, STREAM_PAYLOAD_MAX);
    rp__iov_skip(&source, frame.offset);
    rp__stream_queue_data(qp, &frame, &source);
    out->offset = stream_is_last_fragment(&frame) ? 0 : frame.offset + frame.length;
    out->next += out->offset == 0;
    return true;
}

void rp__stream_fail_payload(struct stream_qp *qp)
{
    if (!qp->peer->payload_is_request || qp->peer->payload_sequence != oldest(qp) ||
        !soft_has_outstanding(&qp->soft))
        return;
    rp__soft_record_failure(&qp->soft, RP_WC_LOC_PROT_ERR, "its buffer is no longer mapped");
    rp__soft_qp_fail(&qp->soft, RP_WC_LOC_PROT_ERR);
}

/* ---- Answers ---- */

static void complete_before(struct stream_qp *qp, uint32_t sequence)
{
    struct soft_qp *soft = &qp->soft;
    struct stream_peer *peer = qp->peer;
    /* A responder that drops a message, or lies, can acknowledge it before it has all gone. */
    if (peer->payload_qp == qp && peer->payload_is_request &&
        !soft_position_reached(peer->payload_sequence, sequence))
        rp__stream_release_payload(peer);
    qp->out.window = RP__MIN(qp->out.window + (sequence - oldest(qp)), WINDOW_MAX);
    qp->out.answered = true;
    soft->tx.acked = sequence;
    rp__soft_complete_acked(soft, soft->sq.started);
    if (soft->sq.started != soft->sq.tail)
        rp__soft_start_requests(soft);
    if (qp->out.next != soft->tx.position)
        stream_mark_ready(qp);
    if (!soft_has_outstanding(soft))
        rp__list_remove(&soft->active_node);
}

/* Completes the requests before `sequence`, which have all been sent. False, with the QP failed, if
 * one of them still lacks its response. */
static bool acknowledge(struct stream_qp *qp, uint32_t sequence)
{
    for (uint32_t at = oldest(qp); qp->soft.tx.fetches != 0 && at != sequence; at++) {
        if (rp__opcode_fetches(request_at(qp, at)->wr.opcode)) {
            rp__soft_qp_fail(&qp->soft, RP_WC_BAD_RESP_ERR);
            return false;
        }
    }
    if (sequence != oldest(qp))
        complete_before(qp, sequence);
    return soft_qp_state(&qp->soft) == RP_QP_RTS;
}

static void halt(struct stream_qp *qp, const struct stream_frame *frame)
{
    struct stream_requester *out = &qp->out;
    out->reason = frame->code;
    out->rnr_delay_us = frame->imm;
    out->next_probe_ns =
        rp__now_ns() + (out->reason == STREAM_NAK_RNR ? RNR_PROBE_NS : ABSENT_PROBE_NS);
    if (!out->halted) {
        out->halted = true;
        out->attempt++;
        out->next = frame->sequence;
        out->offset = 0;
    }
    rp__soft_check_timeout(&qp->soft);
}

static void on_nak(struct stream_qp *qp, const struct stream_frame *frame)
{
    static const rp_wc_status statuses[] = {
        [STREAM_NAK_INVALID_REQUEST] = RP_WC_REM_INV_REQ_ERR,
        [STREAM_NAK_ACCESS] = RP_WC_REM_ACCESS_ERR,
        [STREAM_NAK_OPERATION] = RP_WC_REM_OP_ERR,
    };
    /* No responder refuses a UC request. Giving up on one would complete it while the socket still
     * reads its buffers. */
    if (qp->soft.base.attr.type == RP_QP_UC && frame->code != STREAM_NAK_CONNECTING)
        return;
    const bool in_flight = is_in_flight(qp, frame->sequence);
    if (frame->code > STREAM_NAK_RNR) {
        if (in_flight && acknowledge(qp, frame->sequence))
            rp__soft_take_nak(&qp->soft, statuses[frame->code], "");
    } else if (frame->attempt == qp->out.attempt &&
               (qp->out.halted ? frame->sequence == qp->out.next : in_flight)) {
        halt(qp, frame);
    }
}

void rp__stream_on_answer(struct stream_qp *qp, const struct stream_frame *frame)
{
    struct stream_requester *out = &qp->out;
    if (soft_qp_state(&qp->soft) != RP_QP_RTS)
        return;
    if (frame->type == STREAM_NAK) {
        on_nak(qp, frame);
    } else if (frame->type == STREAM_ACK) {
        if (is_in_flight(qp, frame->sequence - 1) &&
            soft_position_reached(out->next, frame->sequence))
            acknowledge(qp, frame->sequence);
    } else if (out->halted && frame->attempt == out->attempt && frame->sequence == out->next) {
        /* Sending more than the responder has receives for would only have it dropped again. */
        out->window = out->reason != STREAM_NAK_RNR
                          ? WINDOW_MAX
                          : out->next - oldest(qp) + RP__MIN(RP__MAX(frame->imm, 1), WINDOW_MAX);
        out->halted = false;
        stream_mark_ready(qp);
    }
}

bool rp__stream_begin_response(struct stream_qp *qp, const struct stream_frame *frame,
                               struct rp__iov *target)
{
    struct soft_qp *soft = &qp->soft;
    if (soft_qp_state(soft) != RP_QP_RTS || !is_in_flight(qp, frame->sequence) ||
        !acknowledge(qp, frame->sequence))
        return false;
    const struct rp__deferred *request = request_at(qp, frame->sequence);
    const bool fits = rp__opcode_fetches(request->wr.opcode) && frame->total == request->length &&
                      frame->offset == qp->out.response_offset;
    if (!fits || !soft_check_buffers(soft, &request->wr, target)) {
        rp__soft_qp_fail(soft, fits ? RP_WC_LOC_PROT_ERR : RP_WC_BAD_RESP_ERR);
        return false;
    }
    rp__iov_skip(target, frame->offset);
    return true;
}

/* An atomic's result arrives in the wire's byte order. */
static void convert_result(const struct stream_qp *qp, const rp_send_wr *wr)
{
    struct rp__iov result;
    if (BYTE_ORDER == LITTLE_ENDIAN || !rp__opcode_is_atomic(wr->opcode) ||
        !soft_check_buffers(&qp->soft, wr, &result))
        return;
    struct rp__iov again = result;
    uint64_t value = 0;
    rp__iov_gather(&result, (uint8_t *)&value, sizeof value);
    value = le64toh(value);
    rp__iov_scatter(&again, (const uint8_t *)&value, sizeof value);
}

void rp__stream_end_response(struct stream_qp *qp, const struct stream_frame *frame,
                             uint32_t length)
{
    qp->out.response_offset += length;
    if (qp->out.response_offset != frame->total)
        return;
    convert_result(qp, &request_at(qp, frame->sequence)->wr);
    qp->out.response_offset = 0;
    qp->soft.tx.fetches--;
    complete_before(qp, frame->sequence + 1);
}

/* ---- Time limits ---- */

static void check_silence(struct stream_peer *peer, uint64_t now_ns)
{
    const uint64_t limit_ns = peer->soft.device->stall_timeout_ns;
    if (peer->heard) {
        peer->heard = false;
        rp__countdown_start(&peer->silence, limit_ns, now_ns);
    } else if (peer->failure == RP_OK && rp__countdown_expired(&peer->silence, now_ns)) {
        char limit[32];
        struct rp__writer writer = rp__writer_on(limit, sizeof limit);
        rp__quantity_write(&writer, RP__MEASURE_NS, limit_ns);
        rp__stream_fail(peer, rp_fail(RP_ERR_TIMEOUT,
                                      "the peer at %s has been silent for %s (stall_timeout); its "
                                      "process is stopped, its host is down, or the network is "
                                      "partitioned",
                                      rp__stream_address(peer).text, limit));
    }
}

enum soft_stall rp__stream_stall_reason(struct soft_qp *soft, uint32_t *rnr_delay_us)
{
    struct stream_qp *qp = (struct stream_qp *)soft;
    struct stream_requester *out = &qp->out;
    if (!soft->tx.attached) /* the handshake has a time limit of its own */
        return SOFT_STALL_IN_TRANSIT;
    if (soft->sq.completed == soft->sq.started)
        return SOFT_STALL_LOCAL;
    const uint64_t now_ns = rp__now_ns();
    check_silence(qp->peer, now_ns);
    if (!out->halted)
        return SOFT_STALL_IN_TRANSIT;
    skip_completed(qp);
    if (now_ns >= out->next_probe_ns && out->next != soft->tx.position) {
        const struct stream_frame probe = describe_next(qp, STREAM_PROBE);
        rp__stream_queue(qp->peer, &probe, NULL);
        out->next_probe_ns = now_ns + RNR_PROBE_NS; /* unless the answer sets a sooner time */
    }
    *rnr_delay_us = out->rnr_delay_us;
    if (out->reason == STREAM_NAK_ABSENT)
        return SOFT_STALL_NO_ANSWER;
    if (out->reason == STREAM_NAK_CONNECTING)
        return SOFT_STALL_LOCAL;
    return out->next == oldest(qp) ? SOFT_STALL_RNR : SOFT_STALL_IN_TRANSIT;
}
