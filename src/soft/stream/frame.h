/* The stream transport's wire format, which docs/tcp-protocol.md describes. Numbers are
 * little-endian. A change needs a new STREAM_VERSION. Nothing here has state. */
#ifndef RP_SOFT_STREAM_FRAME_H
#define RP_SOFT_STREAM_FRAME_H

#include "base/sha256.h"
#include "soft/protocol.h"

#define STREAM_MAGIC "RPTC"
#define STREAM_VERSION 1U

/* QPs take turns on a connection a frame at a time, so this bounds how long one delays another. */
#define STREAM_PAYLOAD_MAX (256U << 10)
#define STREAM_MESSAGE_MAX (1U << 31)
/* InfiniBand's longest. A longer one would let a peer put off the requester's time limit. */
#define STREAM_RNR_DELAY_MAX_US 655360U

/* ---- The handshake ---- */

enum stream_verdict {
    STREAM_WELCOME,
    STREAM_NOT_ALLOWED, /* the dialler's address is outside `tcp_allow` */
    STREAM_FULL,        /* the device has as many peers as it takes */
};

/* It has no padding, and its two numbers are kept as they are on the wire. */
struct stream_hello {
    char magic[4]; /* these two lead in every version */
    uint32_t version;
    uint8_t verdict; /* a stream_verdict */
    uint8_t has_key;
    uint16_t lid;
    rp_gid gid;
    uint8_t nonce[20];
    /* From a dialler, its token for the endpoint that it dialled. From an acceptor, the hash of
     * the token that it would give the dialler's endpoint. */
    struct rp__digest token;
};

_Static_assert(sizeof(struct stream_hello) == 80, "the wire format fixes it");

/* ---- Frames ---- */

enum stream_frame_type {
    STREAM_REQUEST = 1, /* a fragment of a send or a write, or a whole read or atomic */
    STREAM_RESPONSE,    /* a fragment of what a read or an atomic fetched */
    STREAM_ACK,         /* every request before `sequence` is done */
    STREAM_NAK,         /* request `sequence` and those after it were not taken */
    STREAM_PROBE,       /* asks whether request `sequence` would be taken now */
    STREAM_RESUME,      /* says that it would */
    STREAM_DATAGRAM,
    STREAM_HEARTBEAT, /* the sender is reading, though it has nothing to acknowledge yet */
    STREAM_CONTROL,   /* a message of the connection manager, or a goodbye */
};

enum stream_nak {
    STREAM_NAK_ABSENT,     /* no QP is ready for it, so an adapter would not answer */
    STREAM_NAK_CONNECTING, /* the QP cannot tell yet whether this is its peer */
    STREAM_NAK_RNR,
    STREAM_NAK_INVALID_REQUEST, /* this and the rest are final */
    STREAM_NAK_ACCESS,
    STREAM_NAK_OPERATION,
};

enum stream_flag {
    STREAM_SOLICITED = 0x1,
    STREAM_FIRST = 0x2, /* the QP's first request since it connected */
    STREAM_UNRELIABLE = 0x4,
    STREAM_ACK_MAY_WAIT = 0x8, /* no harm is done if the responder exits before it acknowledges */
};

/* A frame's header. Fields that its type does not use are zero. */
struct stream_frame {
    uint8_t type;
    uint8_t code;    /* an rp_opcode, a stream_nak or a soft_message_type */
    uint8_t flags;   /* stream_flag bits */
    uint8_t attempt; /* counts the requester's rewinds, so that it can tell a stale NAK */
    uint32_t length; /* of the payload that follows */
    uint32_t to_qp;
    uint32_t from_qp;
    uint32_t sequence; /* counts a QP's requests */
    uint32_t total;    /* the length of the whole message */
    uint32_t offset;   /* of the payload in the message */
    uint32_t imm;      /* in an RNR NAK, the delay in µs; in a RESUME, the receives posted */
    uint32_t key;      /* an rkey or a Q_Key */
    uint32_t psn;      /* the requester's first */
    uint64_t address;
};

_Static_assert(sizeof(struct stream_frame) == 48, "the wire format fixes it");

/* The payload of an atomic request. */
struct stream_operands {
    uint64_t operand;
    uint64_t compare;
};

#define STREAM_CM_PREFIX 20U
#define STREAM_CM_MAX (STREAM_CM_PREFIX + RP_ACCEPT_DATA_MAX)

void rp__stream_frame_encode(const struct stream_frame *frame, uint8_t *bytes);
/* False if no peer of this version would send it. Otherwise its lengths agree with each other and
 * with its type, and its code is one that the type has. */
bool rp__stream_frame_decode(const uint8_t *bytes, struct stream_frame *frame);

/* Writes the payload of a connection manager's message, and returns its length. Addresses are left
 * out, because only the socket knows them behind NAT. */
uint32_t rp__stream_cm_encode(const struct soft_cm_message *message, uint8_t bytes[STREAM_CM_MAX]);
/* For a STREAM_CONTROL frame that has been decoded, and is no goodbye. */
void rp__stream_cm_decode(const struct stream_frame *frame, const uint8_t *payload,
                          struct soft_cm_message *message);

static inline bool stream_is_last_fragment(const struct stream_frame *frame)
{
    return frame->offset + frame->length == frame->total;
}

/* A header that answers `frame`. */
static inline struct stream_frame stream_reply_to(const struct stream_frame *frame,
                                                  enum stream_frame_type type)
{
    return (struct stream_frame){.type = (uint8_t)type,
                                 .attempt = frame->attempt,
                                 .to_qp = frame->from_qp,
                                 .from_qp = frame->to_qp,
                                 .sequence = frame->sequence};
}

#endif
