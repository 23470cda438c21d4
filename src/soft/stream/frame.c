#include "soft/stream/frame.h"

#include <endian.h>
#include <string.h>

#include "core/post.h"
#include "queue/sge.h"

struct cm_prefix {
    uint32_t token;
    uint32_t qp_num;
    uint32_t psn;
    uint8_t reads_in_flight;
    uint8_t reads_issued;
    int8_t retries;
    int8_t rnr_retries;
    uint8_t reason;
    uint8_t unused[3];
};

_Static_assert(sizeof(struct cm_prefix) == STREAM_CM_PREFIX, "the wire format fixes it");

/* Converts between the host's byte order and the wire's, in either direction. */
static void convert(struct stream_frame *frame)
{
    frame->length = htole32(frame->length);
    frame->to_qp = htole32(frame->to_qp);
    frame->from_qp = htole32(frame->from_qp);
    frame->sequence = htole32(frame->sequence);
    frame->total = htole32(frame->total);
    frame->offset = htole32(frame->offset);
    frame->imm = htole32(frame->imm);
    frame->key = htole32(frame->key);
    frame->psn = htole32(frame->psn);
    frame->address = htole64(frame->address);
}

void rp__stream_frame_encode(const struct stream_frame *frame, uint8_t *bytes)
{
    struct stream_frame wire = *frame;
    convert(&wire);
    memcpy(bytes, &wire, sizeof wire);
}

static bool is_fragment(const struct stream_frame *frame)
{
    return frame->total <= STREAM_MESSAGE_MAX && frame->length <= STREAM_PAYLOAD_MAX &&
           rp__range_within(frame->offset, frame->length, frame->total) &&
           (frame->length != 0 || frame->total == 0);
}

static bool is_request(const struct stream_frame *frame)
{
    if (frame->code > RP_OP_SEND_INVALIDATE)
        return false;
    if (rp__opcode_is_atomic(frame->code))
        return frame->length == sizeof(struct stream_operands) &&
               frame->total == sizeof(uint64_t) && frame->offset == 0;
    if (frame->code == RP_OP_READ)
        return frame->length == 0 && frame->total <= STREAM_MESSAGE_MAX && frame->offset == 0;
    return is_fragment(frame);
}

bool rp__stream_frame_decode(const uint8_t *bytes, struct stream_frame *frame)
{
    memcpy(frame, bytes, sizeof *frame);
    convert(frame);
    if ((frame->to_qp | frame->from_qp) > RP_MULTICAST_QP ||
        (frame->flags &
         ~(STREAM_SOLICITED | STREAM_FIRST | STREAM_UNRELIABLE | STREAM_ACK_MAY_WAIT)) != 0)
        return false;
    switch (frame->type) {
    case STREAM_REQUEST:
        return is_request(frame);
    case STREAM_RESPONSE:
        return is_fragment(frame);
    case STREAM_NAK:
        return frame->length == 0 && frame->code <= STREAM_NAK_OPERATION &&
               (frame->code != STREAM_NAK_RNR || frame->imm <= STREAM_RNR_DELAY_MAX_US);
    case STREAM_PROBE:
        return frame->length == 0 && frame->code <= RP_OP_SEND_INVALIDATE;
    case STREAM_ACK:
    case STREAM_RESUME:
    case STREAM_HEARTBEAT:
        return frame->length == 0;
    case STREAM_DATAGRAM:
        return frame->length <= SOFT_MTU && frame->code <= RP_OP_SEND_IMM;
    case STREAM_CONTROL:
        return frame->code == SOFT_GOODBYE
                   ? frame->length == 0
                   : frame->code >= SOFT_CM_REQUEST && frame->code <= SOFT_CM_DISCONNECT &&
                         frame->length >= STREAM_CM_PREFIX && frame->length <= STREAM_CM_MAX;
    default:
        return false;
    }
}

uint32_t rp__stream_cm_encode(const struct soft_cm_message *message, uint8_t bytes[STREAM_CM_MAX])
{
    const struct soft_cm_offer *offer = &message->offer;
    const struct cm_prefix prefix = {
        .token = htole32(message->token),
        .qp_num = htole32(offer->qp_num),
        .psn = htole32(offer->psn),
        .reads_in_flight = offer->reads_in_flight,
        .reads_issued = offer->reads_issued,
        .retries = offer->retries,
        .rnr_retries = offer->rnr_retries,
        .reason = message->reason,
    };
    memcpy(bytes, &prefix, sizeof prefix);
    memcpy(bytes + sizeof prefix, message->data, message->data_length);
    return STREAM_CM_PREFIX + message->data_length;
}

void rp__stream_cm_decode(const struct stream_frame *frame, const uint8_t *payload,
                          struct soft_cm_message *message)
{
    struct cm_prefix prefix;
    memcpy(&prefix, payload, sizeof prefix);
    *message = (struct soft_cm_message){
        .token = le32toh(prefix.token),
        .from_qp = frame->from_qp,
        .to_qp = frame->to_qp,
        .reason = prefix.reason,
        .data_length = (uint8_t)(frame->length - STREAM_CM_PREFIX),
        .offer = {.qp_num = le32toh(prefix.qp_num),
                  .psn = le32toh(prefix.psn),
                  .reads_in_flight = prefix.reads_in_flight,
                  .reads_issued = prefix.reads_issued,
                  .retries = prefix.retries,
                  .rnr_retries = prefix.rnr_retries},
    };
    memcpy(message->data, payload + sizeof prefix, message->data_length);
}
