#include "soft/stream/responder.h"

#include <endian.h>
#include <stdlib.h>

#include "soft/responder.h"
#include "soft/window.h"

/* More than a send queue holds. */
#define SEQUENCE_SPAN (1U << 16)
/* A response that is copied to the output queue must not make that grow. */
#define SCREENED_PAYLOAD_MAX (32U << 10)
#define WRONG_KEYS_MAX 256U
#define WRONG_KEYS_PERIOD_NS (60 * RP__NS_PER_S)

static bool has_fetches(const struct stream_qp *qp)
{
    return qp->in.fetch_head != qp->in.fetch_tail;
}

static struct stream_fetch *oldest_fetch(struct stream_qp *qp)
{
    return &qp->in.fetches[qp->in.fetch_head % STREAM_FETCHES_MAX];
}

/* ---- Answers ---- */

/* An acknowledgement never passes a read whose response is still to come. */
static void send_ack(struct stream_qp *qp)
{
    const uint32_t sequence = has_fetches(qp) ? oldest_fetch(qp)->sequence : qp->in.expected;
    rp__list_remove(&qp->in.ack_node);
    if (sequence == qp->in.acked || qp->peer == NULL)
        return;
    const struct stream_frame ack = stream_frame_from(qp, STREAM_ACK, sequence);
    qp->peer->ack_may_wait = !qp->in.ack_is_urgent && stream_output_size(&qp->peer->output) == 0;
    rp__stream_queue(qp->peer, &ack, NULL);
    qp->in.acked = sequence;
    qp->in.ack_is_urgent &= sequence != qp->in.expected;
}

void rp__stream_send_acks(struct stream_device *device)
{
    RP__LIST_EACH (node, &device->acks_due)
        send_ack(RP__CONTAINER(node, struct stream_qp, in.ack_node));
}

static void send_nak(struct stream_qp *qp, uint32_t sequence, enum stream_nak reason)
{
    struct stream_frame nak = stream_frame_from(qp, STREAM_NAK, sequence);
    nak.code = (uint8_t)reason;
    nak.attempt = qp->in.attempt;
    nak.imm = reason == STREAM_NAK_RNR ? qp->soft.tuning.rnr_delay_us : 0;
    rp__stream_queue(qp->peer, &nak, NULL);
}

/* The reads before a refused request are answered first, so that they complete normally. */
static void send_final_nak(struct stream_qp *qp)
{
    const rp_wc_status status = qp->soft.rx.nak;
    if (has_fetches(qp) || qp->in.nak_sent)
        return;
    qp->in.nak_sent = true;
    send_nak(qp, qp->in.expected,
             status == RP_WC_REM_INV_REQ_ERR  ? STREAM_NAK_INVALID_REQUEST
             : status == RP_WC_REM_ACCESS_ERR ? STREAM_NAK_ACCESS
                                              : STREAM_NAK_OPERATION);
}

/* The requester is waiting for more, and on an adapter would hear nothing. */
void rp__stream_abandon_answers(struct stream_qp *qp)
{
    struct stream_responder *in = &qp->in;
    if (!has_fetches(qp) && !in->resume_due)
        return;
    in->attempt = (uint8_t)(in->attempt + in->refusing);
    in->expected = in->acked;
    in->fetch_head = in->fetch_tail;
    in->resume_due = false;
    in->nak_sent = true;
    send_nak(qp, in->expected, STREAM_NAK_ABSENT);
}

void rp__stream_responder_stop(struct stream_qp *qp)
{
    send_ack(qp);
    if (qp->peer == NULL || !qp->in.started)
        return;
    if (qp->soft.rx.nak != RP_WC_SUCCESS && soft_qp_state(&qp->soft) == RP_QP_ERROR)
        send_final_nak(qp);
    else
        rp__stream_abandon_answers(qp);
}

/* If any answer was lost then the latest was, so the NAK names the latest request taken. A
 * requester that has completed that request ignores the NAK. */
void rp__stream_report_lost_answers(const struct stream_qp *qp, struct stream_peer *route)
{
    if (!qp->in.started || qp->soft.base.attr.type != RP_QP_RC)
        return;
    struct stream_frame nak = stream_frame_from(qp, STREAM_NAK, qp->in.expected - 1);
    nak.code = STREAM_NAK_ABSENT;
    nak.attempt = qp->in.attempt;
    rp__stream_queue(route, &nak, NULL);
    /* The next request may have been refused, and that NAK lost. */
    nak.sequence++;
    rp__stream_queue(route, &nak, NULL);
}

void rp__stream_resume(struct stream_qp *qp)
{
    if (!qp->in.resume_due || qp->peer == NULL || rp__rq_count(qp->soft.rx.queue) == 0)
        return;
    struct stream_frame resume = stream_frame_from(qp, STREAM_RESUME, qp->in.expected);
    resume.attempt = (uint8_t)(qp->in.attempt + 1);
    resume.imm = rp__rq_count(qp->soft.rx.queue);
    rp__stream_queue(qp->peer, &resume, NULL);
    qp->in.resume_due = false;
}

/* ---- Requests that no QP takes ---- */

/* Whether the frame names a QP whose own connection has yet to show who its peer is. */
static bool is_connecting(const struct stream_peer *arrival, const struct stream_frame *frame)
{
    const struct stream_qp *qp =
        stream_qp_find(stream_device_of(arrival->soft.device), frame->to_qp);
    return qp != NULL && qp->peer != NULL && !qp->peer->open &&
           qp->soft.peer.qp_num == frame->from_qp;
}

/* Whether the request directly follows one that has been turned away, and needs no NAK of its own.
 */
static bool continues_run(const struct stream_frame *last, const struct stream_frame *frame)
{
    return last->type == STREAM_REQUEST && frame->type == STREAM_REQUEST &&
           last->from_qp == frame->from_qp && last->attempt == frame->attempt &&
           frame->sequence == last->sequence + (frame->offset == 0);
}

/* The answer goes back the way that the frame came, and says no more than silence would. */
static bool turn_away(struct stream_peer *arrival, const struct stream_frame *frame)
{
    struct stream_input *input = &arrival->input;
    struct stream_frame answer = stream_reply_to(frame, STREAM_NAK);
    answer.code = is_connecting(arrival, frame) ? STREAM_NAK_CONNECTING : STREAM_NAK_ABSENT;
    if ((frame->flags & STREAM_UNRELIABLE) != 0 && answer.code == STREAM_NAK_ABSENT) {
        /* A UC request is lost, and its sender may have its buffer back. */
        answer.type = frame->type == STREAM_PROBE ? STREAM_RESUME : STREAM_ACK;
        answer.sequence += frame->type != STREAM_PROBE;
        if (stream_is_last_fragment(frame))
            rp__stream_queue(arrival, &answer, NULL);
        return false;
    }
    if (!continues_run(&input->turned_away, frame))
        rp__stream_queue(arrival, &answer, NULL);
    input->turned_away = *frame;
    return false;
}

/* Whether the QP is running, and this is the request that it takes next. */
static bool is_expected(const struct stream_qp *qp, const struct stream_frame *frame)
{
    const struct soft_qp *soft = &qp->soft;
    const rp_qp_state state = soft_qp_state(soft);
    const bool unreliable = soft->base.attr.type == RP_QP_UC;
    if (state < RP_QP_RTR || state == RP_QP_ERROR || soft->paused ||
        unreliable != ((frame->flags & STREAM_UNRELIABLE) != 0))
        return false;
    if (frame->offset != 0)
        return qp->in.started && frame->sequence == qp->in.expected &&
               frame->offset == qp->in.offset;
    if (unreliable || qp->in.started)
        return unreliable || frame->sequence == qp->in.expected;
    const uint32_t expectation = soft_expectation(soft);
    return (frame->flags & STREAM_FIRST) != 0 &&
           (expectation == SOFT_EXPECTS_ANY_PSN || expectation == frame->psn);
}

/* Whether the requester will hear of the frame's fate through a NAK for an earlier request. */
static bool follows_nak(const struct stream_qp *qp, const struct stream_frame *frame)
{
    const struct stream_responder *in = &qp->in;
    return frame->attempt == in->attempt && frame->sequence - in->expected < SEQUENCE_SPAN &&
           (in->refusing || qp->soft.rx.nak != RP_WC_SUCCESS);
}

static bool lacks_receive(const struct stream_qp *qp, const struct stream_frame *frame)
{
    return soft_needs_receive(frame->code) && !qp->soft.rx.has_claim &&
           rp__rq_count(qp->soft.rx.queue) == 0;
}

bool rp__stream_needs_receive(const struct stream_qp *qp, const struct stream_frame *frame)
{
    return qp != NULL && lacks_receive(qp, frame) && !follows_nak(qp, frame) &&
           is_expected(qp, frame);
}

void rp__stream_on_probe(struct stream_peer *arrival, struct stream_qp *qp,
                         const struct stream_frame *frame)
{
    if (qp == NULL || !is_expected(qp, frame)) {
        turn_away(arrival, frame);
        return;
    }
    /* A QP that has not refused this request yet does so when it comes, and then remembers to say
     * when it has a receive. */
    const bool rnr = qp->in.resume_due && lacks_receive(qp, frame);
    struct stream_frame answer = stream_reply_to(frame, rnr ? STREAM_NAK : STREAM_RESUME);
    answer.code = rnr ? STREAM_NAK_RNR : 0;
    answer.imm = rnr ? qp->soft.tuning.rnr_delay_us : rp__rq_count(qp->soft.rx.queue);
    /* The answer takes the same connection as the NAK that halted the requester. On the other, it
     * could overtake the NAK for an earlier probe, which would then rewind a request already taken.
     */
    rp__stream_queue(qp->in.refusing ? qp->peer : arrival, &answer, NULL);
}

/* ---- Taking requests ---- */

static struct soft_request request_of(const struct stream_frame *frame)
{
    return (struct soft_request){
        .opcode = frame->code,
        .length = frame->total,
        .imm = frame->imm,
        .solicited = (frame->flags & STREAM_SOLICITED) != 0,
        .continues = frame->offset != 0,
        .rkey = frame->key,
        .remote_addr = frame->address,
    };
}

static void finish(struct stream_qp *qp, const struct stream_frame *frame)
{
    struct stream_device *device = stream_device_of(qp->soft.device);
    qp->in.offset = 0;
    qp->in.expected++;
    qp->in.ack_is_urgent |= (frame->flags & STREAM_ACK_MAY_WAIT) == 0;
    device->requests_taken++;
    device->took_one_sided |= !soft_needs_receive(frame->code);
    if (rp__opcode_is_one_sided(frame->code))
        soft_count_served(&qp->soft, frame->code, frame->total);
    if (!rp__list_linked(&qp->in.ack_node))
        rp__list_append(&device->acks_due, &qp->in.ack_node);
}

/* A UC QP drops a write with a wrong key and goes on, so its peer could try every key. An honest
 * peer that streams writes to keys that were just revoked repeats those, and each counts once. */
static RP__COLD void count_wrong_key(struct stream_qp *qp, uint32_t key)
{
    struct stream_responder *in = &qp->in;
    const uint64_t now_ns = rp__now_ns();
    if (in->wrong_key_count == 0 || now_ns - in->wrong_keys_since_ns >= WRONG_KEYS_PERIOD_NS) {
        in->wrong_keys_since_ns = now_ns;
        in->wrong_key_count = 0;
    }
    /* While there is no memory for the list, repeated keys count too. */
    if (in->wrong_keys == NULL)
        in->wrong_keys = calloc(WRONG_KEYS_MAX, sizeof *in->wrong_keys);
    for (uint32_t i = 0; in->wrong_keys != NULL && i < in->wrong_key_count; i++) {
        if (in->wrong_keys[i] == key)
            return;
    }
    if (in->wrong_key_count < WRONG_KEYS_MAX) {
        if (in->wrong_keys != NULL)
            in->wrong_keys[in->wrong_key_count] = key;
        in->wrong_key_count++;
        return;
    }
    rp__soft_qp_fail_fatally(
        &qp->soft, rp__cause("the peer at %s has written with more than %u wrong keys in a "
                             "minute, and may be guessing",
                             rp__stream_address(qp->peer).text, WRONG_KEYS_MAX)
                       .text);
}

bool rp__stream_begin_request(struct stream_peer *arrival, struct stream_qp *qp,
                              const struct stream_frame *frame, struct rp__iov *target)
{
    if (qp != NULL && follows_nak(qp, frame))
        return false;
    if (qp == NULL || !is_expected(qp, frame))
        return turn_away(arrival, frame);
    struct stream_responder *in = &qp->in;
    if (!in->started)
        in->acked = frame->sequence;
    in->started = true;
    in->refusing = in->resume_due = false;
    in->attempt = frame->attempt;
    in->expected = frame->sequence;
    in->offset = frame->offset;
    if ((frame->offset != 0 && (frame->code != in->opcode || frame->total != in->total)) ||
        (rp__opcode_fetches(frame->code) &&
         in->fetch_tail - in->fetch_head == STREAM_FETCHES_MAX)) {
        rp__soft_refuse_invalid(&qp->soft);
        return false;
    }
    in->opcode = frame->code;
    in->total = frame->total;

    const struct soft_request request = request_of(frame);
    if (rp__soft_admit(&qp->soft, &request, target)) {
        rp__iov_skip(target, frame->offset);
        return true;
    }
    if (qp->soft.base.attr.type == RP_QP_UC) {
        if (rp__opcode_is_one_sided(frame->code) && !lacks_receive(qp, frame))
            count_wrong_key(qp, frame->key);
        return turn_away(arrival, frame);
    }
    if (qp->soft.rx.rnr) {
        in->refusing = in->resume_due = true;
        send_ack(qp);
        send_nak(qp, frame->sequence, STREAM_NAK_RNR);
    }
    return false;
}

void rp__stream_end_request(struct stream_qp *qp, const struct stream_frame *frame, uint32_t length)
{
    qp->in.offset += length;
    if (qp->in.offset != frame->total)
        return;
    finish(qp, frame);
    if (soft_needs_receive(frame->code)) {
        const struct soft_request request = request_of(frame);
        rp__soft_complete_request(&qp->soft, &request);
    }
}

void rp__stream_drop_request(struct stream_peer *arrival, const struct stream_qp *qp,
                             const struct stream_frame *frame)
{
    if (qp->soft.base.attr.type == RP_QP_UC)
        turn_away(arrival, frame);
}

void rp__stream_take_fetch(struct stream_qp *qp, const struct stream_frame *frame,
                           const uint8_t *payload, const struct rp__iov *target)
{
    const struct soft_qp *soft = &qp->soft;
    struct stream_fetch *fetch = &qp->in.fetches[qp->in.fetch_tail++ % STREAM_FETCHES_MAX];
    *fetch = (struct stream_fetch){.sequence = frame->sequence,
                                   .range = {frame->address, frame->total, frame->key},
                                   .atomic = frame->code != RP_OP_READ};
    if (fetch->atomic) {
        struct stream_operands operands;
        memcpy(&operands, payload, sizeof operands);
        rp__dma_begin();
        fetch->old_value =
            htole64(soft_apply_atomic(target->spans[0].data, frame->code, le64toh(operands.operand),
                                      le64toh(operands.compare)));
        rp__dma_end();
    } else if (rp__sge_check(&soft->device->regions, soft->pd, &fetch->range, 0) == NULL) {
        /* A read that was allowed goes on even if its window is invalidated meanwhile. */
        rp__soft_window_translate(soft, &fetch->range, RP_ACCESS_REMOTE_READ);
    }
    finish(qp, frame);
    stream_mark_ready(qp);
}

/* ---- Responses ---- */

/* The oldest read cannot be answered after all. */
static void refuse_fetch(struct stream_qp *qp, const char *cause)
{
    qp->in.expected = oldest_fetch(qp)->sequence;
    qp->in.fetch_head = qp->in.fetch_tail;
    qp->soft.rx.nak = RP_WC_REM_ACCESS_ERR;
    if (soft_qp_state(&qp->soft) != RP_QP_ERROR) {
        rp__failure_record(&qp->soft.base, RP_WC_FLUSH_ERR, rp__subject_arrival(RP_OP_READ).text,
                           cause);
        rp__raise_explained_event(&qp->soft.base.object, RP_EVENT_QP_ACCESS_ERR, cause);
    }
    rp__soft_qp_fail(&qp->soft, RP_WC_FLUSH_ERR);
    send_final_nak(qp);
}

/* The checking mode looks at the memory again for each frame, and may have the kernel copy it,
 * which shortens the frame. Returns why it has failed, or null. */
static RP__NOINLINE const char *queue_screened(struct stream_qp *qp, struct stream_frame *frame,
                                               uint32_t lkey, struct rp__iov *source)
{
    if (!rp__soft_screen(&qp->soft, RP_OP_READ, lkey, true, source))
        return SOFT_MEMORY_GONE;
    if (source->screened_key == 0) {
        rp__stream_queue_data(qp, frame, source);
        return NULL;
    }
    frame->length = RP__MIN(frame->length, SCREENED_PAYLOAD_MAX);
    uint8_t *copy = malloc(frame->length);
    if (copy == NULL)
        return "there was no memory for a copy of the response";
    const bool loaded = rp__soft_load_screened(&qp->soft, source, copy, frame->length);
    if (loaded)
        rp__stream_queue(qp->peer, frame, copy);
    free(copy);
    return loaded ? NULL : SOFT_MEMORY_GONE;
}

/* Returns why the frame of a read's response could not be queued, or null. */
static const char *queue_read(struct stream_qp *qp, struct stream_frame *frame, const rp_sge *range)
{
    struct rp__iov source;
    if (!rp__iov_check(&source, &qp->soft.device->regions, qp->soft.pd, range, 1, 0))
        return "its region was deregistered while the response was being sent";
    rp__iov_skip(&source, frame->offset);
    if (RP__UNLIKELY(qp->soft.device->base.ops->screen_access != NULL))
        return queue_screened(qp, frame, range->lkey, &source);
    rp__stream_queue_data(qp, frame, &source);
    return NULL;
}

bool rp__stream_send_response(struct stream_qp *qp)
{
    if (!has_fetches(qp))
        return false;
    struct stream_fetch *fetch = oldest_fetch(qp);
    struct stream_frame frame = stream_frame_from(qp, STREAM_RESPONSE, fetch->sequence);
    frame.total = fetch->range.length;
    frame.offset = fetch->sent;
    frame.length = RP__MIN(frame.total - frame.offset, STREAM_PAYLOAD_MAX);
    const char *problem = NULL;
    if (fetch->atomic)
        rp__stream_queue(qp->peer, &frame, &fetch->old_value);
    else
        problem = queue_read(qp, &frame, &fetch->range);
    if (problem != NULL) {
        refuse_fetch(qp, problem);
        return false;
    }
    fetch->sent += frame.length;
    if (fetch->sent != frame.total)
        return true;
    qp->in.fetch_head++;
    qp->in.acked = frame.sequence + 1;
    /* The next response acknowledges what comes before it, so only the last needs an ACK. */
    if (!has_fetches(qp))
        send_ack(qp);
    if (qp->soft.rx.nak != RP_WC_SUCCESS)
        send_final_nak(qp);
    return true;
}
