#include "soft/stream/input.h"

#include <endian.h>

#include "base/error.h"
#include "soft/datagram.h"
#include "soft/responder.h"
#include "soft/stream/requester.h"
#include "soft/stream/responder.h"

#define HEADER_SIZE ((uint32_t)sizeof(struct stream_frame))
/* Programs watch a write's last word, which the kernel might not store last. */
#define LAST_WORD ((uint32_t)sizeof(uint64_t))
/* Other connections, and the device's mutex, wait for no more than this. */
#define TURN_BYTES ((size_t)1 << 20)
#define HEARTBEAT_NS (20 * RP__NS_PER_MS)

static struct stream_device *device_of(const struct stream_peer *peer)
{
    return stream_device_of(peer->soft.device);
}

static uint32_t held(const struct stream_input *input)
{
    return input->end - input->start;
}

static bool caller_has_completions(const struct stream_peer *peer)
{
    const struct rp__swcq *cq = device_of(peer)->polled_cq;
    return cq != NULL && rp__swcq_has_completions(cq);
}

/* The frame's destination, or null unless the frame comes from that QP's partner. */
static struct stream_qp *destination(const struct stream_peer *peer,
                                     const struct stream_frame *frame)
{
    struct stream_qp *qp = stream_qp_find(device_of(peer), frame->to_qp);
    return qp != NULL && rp__stream_is_partner(qp, peer, frame) ? qp : NULL;
}

/* Bytes have come from the QP's partner, perhaps over another connection than the QP's own. */
static void hear(const struct stream_qp *qp)
{
    if (qp != NULL)
        qp->peer->heard = true;
}

/* ---- Payloads ----
 *
 * The part of a payload that has yet to arrive is treated as a fragment of its own, and is judged
 * again. So no pointer to a QP or into a region is kept while the lock is released. */

static bool begin(struct stream_peer *peer, struct stream_qp *qp, const struct stream_frame *frame,
                  struct rp__iov *target)
{
    if (frame->type == STREAM_REQUEST)
        return rp__stream_begin_request(peer, qp, frame, target);
    return qp != NULL && rp__stream_begin_response(qp, frame, target);
}

/* False, as from begin(), if the rest of the payload is not wanted. */
static bool store(struct stream_peer *peer, struct stream_qp *qp, const struct stream_frame *frame,
                  struct rp__iov *target, const uint8_t *payload, uint32_t length)
{
    if (RP__LIKELY(soft_store(&qp->soft, target, payload, length)))
        return true;
    rp__stream_drop_request(peer, qp, frame);
    return false;
}

static void end(struct stream_qp *qp, const struct stream_frame *frame, uint32_t length)
{
    if (frame->type == STREAM_REQUEST)
        rp__stream_end_request(qp, frame, length);
    else
        rp__stream_end_response(qp, frame, length);
}

static void advance(struct stream_frame *frame, uint32_t length)
{
    frame->offset += length;
    frame->length -= length;
}

/* How much of the long payload may be stored before its last word has arrived whole. */
static uint32_t before_last_word(const struct stream_frame *frame)
{
    return stream_is_last_fragment(frame) ? frame->length - RP__MIN(frame->length, LAST_WORD)
                                          : frame->length;
}

/* Takes the part of the long payload that is in the buffer. */
static void take_buffered_payload(struct stream_peer *peer)
{
    struct stream_input *input = &peer->input;
    struct stream_frame *frame = &input->frame;
    const uint32_t length = held(input) >= frame->length
                                ? frame->length
                                : RP__MIN(held(input), before_last_word(frame));
    if (length == 0)
        return;
    struct stream_qp *qp = destination(peer, frame);
    hear(qp);
    struct rp__iov target;
    input->skipping = input->skipping || !begin(peer, qp, frame, &target) ||
                      !store(peer, qp, frame, &target, input->buffer + input->start, length);
    if (!input->skipping)
        end(qp, frame, length);
    input->start += length;
    advance(frame, length);
}

/* ---- Whole frames ---- */

static void deliver_datagram(const struct stream_peer *peer, const struct stream_frame *frame,
                             const uint8_t *payload)
{
    struct stream_qp *qp = stream_qp_find(device_of(peer), frame->to_qp);
    if (qp == NULL || qp->soft.base.attr.type != RP_QP_UD)
        return;
    const struct stream_hello *sender = stream_peer_hello(peer);
    struct soft_datagram datagram; /* no initializer, which would clear all of `data` */
    datagram.from = sender->gid;
    datagram.to = peer->soft.device->gid;
    datagram.from_qp = frame->from_qp;
    datagram.qkey = frame->key;
    datagram.imm = frame->imm;
    datagram.length = (uint16_t)frame->length;
    datagram.opcode = frame->code;
    datagram.solicited = (frame->flags & STREAM_SOLICITED) != 0;
    rp__soft_deliver_datagram(&qp->soft, &datagram, le16toh(sender->lid), payload);
}

static void take_whole(struct stream_peer *peer, struct stream_qp *qp,
                       const struct stream_frame *frame, const uint8_t *payload)
{
    struct rp__iov target;
    switch (frame->type) {
    case STREAM_REQUEST:
    case STREAM_RESPONSE:
        if (!begin(peer, qp, frame, &target))
            break;
        if (frame->type == STREAM_REQUEST && rp__opcode_fetches(frame->code)) {
            rp__stream_take_fetch(qp, frame, payload, &target);
            break;
        }
        if (store(peer, qp, frame, &target, payload, frame->length))
            end(qp, frame, frame->length);
        break;
    case STREAM_PROBE:
        rp__stream_on_probe(peer, qp, frame);
        break;
    case STREAM_DATAGRAM:
        deliver_datagram(peer, frame, payload);
        break;
    case STREAM_HEARTBEAT:
        break;
    default:
        if (qp != NULL)
            rp__stream_on_answer(qp, frame);
    }
}

/* Whether the frame would be refused or dropped for want of a receive, which the caller will
 * probably post once it has seen its completions. */
static bool should_wait(const struct stream_peer *peer, const struct stream_qp *qp,
                        const struct stream_frame *frame)
{
    if (!caller_has_completions(peer))
        return false;
    if (frame->type != STREAM_DATAGRAM)
        return frame->type == STREAM_REQUEST && rp__stream_needs_receive(qp, frame);
    qp = stream_qp_find(device_of(peer), frame->to_qp);
    return qp != NULL && rp__rq_count(qp->soft.rx.queue) == 0;
}

/* Takes the frame at the start of the buffer. False if it has to wait. */
static bool take_frame(struct stream_peer *peer)
{
    struct stream_input *input = &peer->input;
    struct stream_frame frame;
    if (!rp__stream_frame_decode(input->buffer + input->start, &frame)) {
        rp__stream_fail(peer,
                        rp_fail(RP_ERR_PROTOCOL, "the peer at %s sent a malformed frame of type %u",
                                rp__stream_address(peer).text, frame.type));
        return false;
    }
    const bool whole = held(input) - HEADER_SIZE >= frame.length;
    if (!whole && frame.length <= SOFT_MTU)
        return false;
    if (frame.type == STREAM_CONTROL) {
        rp__stream_park(peer);
        return false;
    }
    struct stream_qp *qp = destination(peer, &frame);
    hear(qp);
    input->paused = should_wait(peer, qp, &frame);
    if (input->paused)
        return false;
    input->start += HEADER_SIZE;
    if (frame.length != 0)
        input->bulk = frame.length >= STREAM_INPUT_SIZE;
    if (whole) {
        input->start += frame.length;
        take_whole(peer, qp, &frame, input->buffer + input->start - frame.length);
    } else {
        input->frame = frame;
        input->skipping = false;
    }
    return true;
}

/* False if the connection must not be read for now. */
static bool take_buffered(struct stream_peer *peer)
{
    struct stream_input *input = &peer->input;
    input->paused = false;
    do {
        if (input->frame.length != 0)
            take_buffered_payload(peer);
    } while (input->frame.length == 0 && held(input) >= HEADER_SIZE && take_frame(peer));
    return !input->paused && !rp__list_linked(&peer->parked_node);
}

/* ---- The socket ---- */

/* `result` is 0, or the link's status with its message set. */
static void on_end_of_stream(struct stream_peer *peer, int result)
{
    const struct stream_address_text address = rp__stream_address(peer);
    if (peer->soft.said_goodbye)
        result =
            rp_fail(RP_ERR_DISCONNECTED,
                    "the peer at %s closed its device, or dropped the connection", address.text);
    else if (peer->send_error != RP_OK)
        result = rp_fail(peer->send_error, "%s", peer->cause);
    /* Only a process's exit closes a connection in good order without a goodbye. A reset may come
     * from a firewall, so it is no proof of the peer's death. */
    peer->soft.said_goodbye = result != 0;
    if (result == 0)
        result = rp_fail(RP_ERR_DISCONNECTED,
                         "the peer's process at %s died, or ended without closing its device",
                         address.text);
    rp__stream_fail(peer, (rp_status)result);
}

/* Nothing was read, so the stream is intact, and only this QP fails. The rest of the payload is
 * then judged again, and refused as a failed QP's. */
static void fail_unmapped(struct stream_peer *peer, struct stream_qp *qp, uint32_t screened_key,
                          struct rp__iov_span target)
{
    const struct stream_frame *frame = &peer->input.frame;
    const char *cause = "its buffer is no longer mapped";
    if (rp__soft_is_gone(&qp->soft, screened_key, target)) {
        rp__soft_refuse_gone(&qp->soft, frame->code);
        rp__stream_drop_request(peer, qp, frame);
        peer->input.skipping = true;
        return;
    }
    if (frame->type == STREAM_RESPONSE) {
        rp__soft_record_failure(&qp->soft, RP_WC_LOC_PROT_ERR, cause);
        rp__soft_qp_fail(&qp->soft, RP_WC_LOC_PROT_ERR);
        return;
    }
    rp__failure_record(&qp->soft.base, RP_WC_FLUSH_ERR, rp__subject_arrival(frame->code).text,
                       cause);
    if (qp->soft.base.attr.type == RP_QP_RC)
        qp->soft.rx.nak = RP_WC_REM_OP_ERR;
    rp__soft_qp_fail_fatally(&qp->soft, cause);
}

/* Makes one system call, and returns the bytes read. `*drained` says that it left nothing. */
static uint32_t read_socket(struct stream_peer *peer, bool *drained)
{
    struct stream_input *input = &peer->input;
    struct stream_frame *frame = &input->frame;
    if (input->start != 0) {
        memmove(input->buffer, input->buffer + input->start, held(input));
        input->end = held(input);
        input->start = 0;
    }
    struct iovec buffers[RP_MAX_SGE + 1];
    size_t count = 0;
    struct stream_qp *qp = NULL;
    uint32_t direct = 0;
    uint32_t screened_key = 0;
    if (frame->length > LAST_WORD && !input->skipping && input->end == 0) {
        struct rp__iov target;
        qp = destination(peer, frame);
        input->skipping = !begin(peer, qp, frame, &target);
        while (!input->skipping && direct < before_last_word(frame)) {
            const struct rp__iov_span span =
                rp__iov_take(&target, before_last_word(frame) - direct);
            buffers[count++] = (struct iovec){span.data, span.length};
            direct += span.length;
            screened_key = target.screened_key;
        }
    }
    /* While long payloads arrive, read little past each, or the next would be copied twice. */
    const uint32_t room = input->bulk && !input->skipping && input->end < HEADER_SIZE
                              ? LAST_WORD + 4 * HEADER_SIZE
                              : STREAM_INPUT_SIZE - input->end;
    buffers[count++] = (struct iovec){input->buffer + input->end, room};

    const int result = stream_network(peer)->recv_vector(peer->soft.socket, buffers, count);
    *drained = result < (int)(direct + room);
    if (result == RP_ERR_BAD_MEMORY && qp != NULL)
        fail_unmapped(peer, qp, screened_key, (struct rp__iov_span){buffers[0].iov_base, direct});
    else if (result <= 0 && result != RP_ERR_AGAIN)
        on_end_of_stream(peer, result);
    if (result <= 0)
        return 0;
    peer->heard = true;
    hear(qp);
    direct = RP__MIN(direct, (uint32_t)result);
    if (direct != 0) {
        end(qp, frame, direct);
        advance(frame, direct);
    }
    input->end += (uint32_t)result - direct;
    return (uint32_t)result;
}

/* On a slow link a frame can take longer to arrive than its sender would wait in silence. */
static void send_heartbeat(struct stream_peer *peer)
{
    const uint64_t now_ns = rp__now_ns();
    if (now_ns - peer->input.heartbeat_ns < HEARTBEAT_NS)
        return;
    peer->input.heartbeat_ns = now_ns;
    rp__stream_queue(peer, &(struct stream_frame){.type = STREAM_HEARTBEAT}, NULL);
}

/* A stranger's turn is over once it has a buffer's worth of answers to read. */
static bool may_read_more(const struct stream_peer *peer, size_t total)
{
    return total < TURN_BYTES && !caller_has_completions(peer) &&
           !(stream_output_size(&peer->output) >= STREAM_INPUT_SIZE && stream_is_stranger(peer));
}

size_t rp__stream_read(struct stream_peer *peer)
{
    struct stream_input *input = &peer->input;
    if (rp__list_linked(&peer->parked_node))
        return 0;
    size_t total = 0;
    bool drained = false;
    while (take_buffered(peer) && !drained && (total == 0 || may_read_more(peer, total)))
        total += read_socket(peer, &drained);
    if (input->paused)
        stream_mark_busy(peer);
    else if (total != 0 && (input->frame.length != 0 || held(input) != 0))
        send_heartbeat(peer);
    return total;
}

enum soft_message_type rp__stream_take_control(struct stream_peer *peer,
                                               struct soft_cm_message *message)
{
    struct stream_input *input = &peer->input;
    struct stream_frame frame;
    rp__stream_frame_decode(input->buffer + input->start, &frame);
    if (frame.code != SOFT_GOODBYE)
        rp__stream_cm_decode(&frame, input->buffer + input->start + HEADER_SIZE, message);
    input->start += HEADER_SIZE + frame.length;
    if (frame.code == SOFT_CM_REQUEST) {
        const struct rp__link_address *local =
            stream_network(peer)->local_address(peer->soft.socket);
        message->port = (uint16_t)local->port;
        message->to_ip = local->ip;
        message->from_ip = stream_network(peer)->remote_address(peer->soft.socket)->ip;
    }
    return frame.code;
}
