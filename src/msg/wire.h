/* What the two ends of a channel say to each other. Integers are little-endian on the wire. */
#ifndef RP_MSG_WIRE_H
#define RP_MSG_WIRE_H

#include <endian.h>
#include <string.h>

#include <rdmaproxy/channel.h>
#include <rdmaproxy/connection.h>

#include "base/util.h"

#define RP__SECRET_SIZE 16
#define RP__KEEPALIVE_MIN_MS 8
/* Receive buffers that each end keeps for control frames, apart from the window. */
#define RP__CONTROL_SLOTS 4
/* The most that one RDMA read carries. It bounds pinned memory, and the work lost with a path. */
#define RP__SEGMENT_MAX (UINT32_C(4) << 20)

/* Only data frames are numbered and sent again. Control frames state facts about one QP's lifetime,
 * and the hellos of the next QP settle whatever they left open. Pending ones go in this order.
 *
 * A BATCH is a data frame of several whole messages, each behind its length in 16 bits.
 *
 * A zero-copy segment takes four: OFFER, WANT, KEY, the read, DONE. The key is given only to a
 * receiver that is ready, so until then the sender can walk away with a WITHDRAW. */
#define RP__FRAME_KIND_LIST(X) \
    X(DONE)                    \
    X(WANT)                    \
    X(KEY)                     \
    X(WITHDRAW)                \
    X(OFFER)                   \
    X(PORT)                    \
    X(ASK_PORT)                \
    X(NOOP)                    \
    X(DATA)                    \
    X(BATCH)

#define RP__FRAME_ENUMERATOR(name) RP__FRAME_##name,
enum rp__frame_kind { RP__FRAME_KIND_LIST(RP__FRAME_ENUMERATOR) };

/* Every control frame repeats these. */
#define RP__END_FIN 0x1U     /* no more data follows */
#define RP__END_CLOSING 0x2U /* no more will be read */
#define RP__END_BOTH (RP__END_FIN | RP__END_CLOSING)

struct rp__header {
    uint8_t kind;
    uint8_t controls_seen; /* returns control slots */
    uint8_t ends;          /* RP__END_ bits */
    uint8_t ends_seen;
    uint32_t sequence;  /* of this data frame, or of the next one */
    uint32_t consumed;  /* data frames done with: both a credit and an acknowledgement */
    uint32_t remaining; /* DATA and OFFER: bytes from here to the end of the message */
};

struct rp__control {
    struct rp__header header;
    uint32_t offer;  /* pairs the frames of one segment */
    uint32_t length; /* of the segment; 0 in a DONE asks for data frames. In a PORT, the port. */
    uint32_t rkey;
    uint32_t reserved;
    uint64_t address;
};

enum rp__hello_kind { RP__HELLO_OPEN = 1, RP__HELLO_RESUME, RP__HELLO_ACCEPT, RP__HELLO_REFUSE };

enum rp__refusal {
    RP__REFUSAL_NONE,
    RP__REFUSAL_VERSION,
    RP__REFUSAL_WRONG_KIND,
    RP__REFUSAL_FULL,
    RP__REFUSAL_CLOSED,
    RP__REFUSAL_UNKNOWN, /* also a wrong proof, so that a stranger learns nothing */
    RP__REFUSAL_STALE,
    RP__REFUSAL_NO_RESOURCES,
};

/* The speaker's QP is its own and not a daemon's, so if the QP's process dies, the speaker has. */
#define RP__HELLO_OWNS_QP 0x1U
/* The speaker lets a message's segments have any length. Otherwise each is as long as it can be. */
#define RP__HELLO_ANY_SEGMENT 0x2U
#define RP__HELLO_BATCHES 0x4U /* the speaker takes BATCH frames */

/* The private data of a request, an acceptance or a rejection. */
struct rp__hello {
    uint32_t magic;
    uint8_t kind;
    uint8_t is_stream;
    uint8_t is_opener; /* which end speaks, so that a proof cannot be reflected */
    uint8_t refusal;
    uint64_t id;
    uint32_t window;
    uint32_t keepalive_ms;
    uint32_t epoch;    /* rises with each attempt, so that a proof cannot be replayed */
    uint32_t received; /* data frames */
    uint32_t taken;    /* zero-copy segments */
    uint32_t flags;    /* RP__HELLO_ bits */
    uint8_t proof[RP__SECRET_SIZE]; /* in an OPEN, the secret itself */
};

_Static_assert(sizeof(struct rp__header) == 16 && sizeof(struct rp__control) == 40,
               "frames have no padding");
_Static_assert(sizeof(struct rp__hello) == RP_CONNECT_DATA_MAX, "a hello fills a request");

/* These two convert between host and wire order, either way. */
RP__INLINE struct rp__header rp__header_swap(struct rp__header header)
{
    header.sequence = htole32(header.sequence);
    header.consumed = htole32(header.consumed);
    header.remaining = htole32(header.remaining);
    return header;
}

RP__INLINE struct rp__control rp__control_swap(struct rp__control control)
{
    control.header = rp__header_swap(control.header);
    control.offer = htole32(control.offer);
    control.length = htole32(control.length);
    control.rkey = htole32(control.rkey);
    control.address = htole64(control.address);
    return control;
}

RP__INLINE struct rp__header rp__header_read(const void *bytes)
{
    struct rp__header header;
    memcpy(&header, bytes, sizeof(header));
    return rp__header_swap(header);
}

/* Fills in the magic and the proof. A refusal has no secret. */
void rp__hello_encode(struct rp__hello hello, const uint8_t secret[RP__SECRET_SIZE],
                      uint8_t bytes[RP_CONNECT_DATA_MAX]);
/* False unless the bytes are a well-formed hello of this version. */
bool rp__hello_decode(const uint8_t bytes[RP_CONNECT_DATA_MAX], struct rp__hello *hello);
bool rp__hello_proves(const uint8_t bytes[RP_CONNECT_DATA_MAX],
                      const uint8_t secret[RP__SECRET_SIZE]);
const char *rp__refusal_text(enum rp__refusal refusal);

/* SipHash-2-4 of whole 8-byte words. */
uint64_t rp__siphash(const uint8_t key[RP__SECRET_SIZE], const uint8_t *bytes, size_t words);

#endif
