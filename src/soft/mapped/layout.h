/* What two devices share on the mapped transport: memory layouts and control messages. A change to
 * any of it needs a new SOFT_VERSION. A peer can write all of this memory, so each value is loaded
 * once, and checked, before it is used. ordering.md explains the order of the loads and stores. */
#ifndef RP_SOFT_MAPPED_LAYOUT_H
#define RP_SOFT_MAPPED_LAYOUT_H

#include "soft/group.h"

/* A segment's id is its index above a generation. Memory that only its own process maps has 0. */
#define MAPPED_SEGMENT_GENERATION_BITS 18
#define MAPPED_MAX_SEGMENTS (1U << (32 - MAPPED_SEGMENT_GENERATION_BITS))
#define MAPPED_SEGMENT_INDEX(id) ((id) >> MAPPED_SEGMENT_GENERATION_BITS)
#define MAPPED_NO_SEGMENT 0U

/* ---- The control block: one for each device, mapped by all its peers ---- */

#define MAPPED_KEY_WRITERS 5

/* The peers' copy of a region. Its owner reads back only the last two fields. */
struct mapped_key {
    alignas(RP__CACHE_LINE) _Atomic uint32_t key; /* stored last; 0 while the entry is invalid */
    _Atomic uint32_t pd;
    _Atomic uint32_t access;
    _Atomic uint32_t segment;
    _Atomic uint64_t addr;
    _Atomic uint64_t length;
    _Atomic uint64_t offset; /* in the segment, else in the owner's address space */
    /* Whose hazards the owner must look at when it invalidates the key: ids of its rings, and then
     * zeros. A peer adds its ring before its first write. If there is no room, it sets the next
     * field, and from then on a peer may mark its ring in `mapped_marks` instead. */
    _Atomic uint32_t writers[MAPPED_KEY_WRITERS];
    _Atomic uint32_t has_more_writers;
};

_Static_assert(sizeof(struct mapped_key) == RP__CACHE_LINE, "a key's entry is one cache line");

#define MAPPED_MARKS_PER_ROW 64U
#define MAPPED_MARKS (1U << 16)

/* The rings that may be writing with a key that does not name them, by their indices modulo
 * MAPPED_MARKS. It is a tree: a mark says that the row below it has one. */
struct mapped_marks {
    alignas(RP__CACHE_LINE) _Atomic uint8_t rings[MAPPED_MARKS];
    _Atomic uint8_t rows[MAPPED_MARKS / MAPPED_MARKS_PER_ROW];
    _Atomic uint8_t top[MAPPED_MARKS / MAPPED_MARKS_PER_ROW / MAPPED_MARKS_PER_ROW];
};

/* A ring's id is its index above a generation. */
#define MAPPED_RING_GENERATION_BITS 12
#define MAPPED_RING_INDEX(id) ((id) >> MAPPED_RING_GENERATION_BITS)

#define MAPPED_DOORBELLS_PER_ROW 64U

/* Doorbells tell a poller which idle QPs have news, so that it need not look at each. Ringing one
 * is three plain stores of 1 (QP, row, device), which any number of peers can do on any link. */
struct mapped_control {
    alignas(RP__CACHE_LINE) _Atomic uint8_t doorbell;
    alignas(RP__CACHE_LINE) _Atomic uint8_t row_doorbells[SOFT_MAX_QPS / MAPPED_DOORBELLS_PER_ROW];
    _Atomic uint8_t qp_doorbells[SOFT_MAX_QPS];
    struct soft_group_signal groups[SOFT_MAX_GROUPS];
    struct mapped_marks marks;
    struct mapped_key keys[];
};

/* ---- The receive ring: one for each connected QP, in its owner's memory, mapped by its peer ----
 *
 * Positions count half slots, since a stream of very short messages goes two to a slot. The first
 * position is a whole lap before the wrap, so a quiet connection touches only the first page. */

#define MAPPED_RING_SLOTS 512U
#define MAPPED_RING_LENGTH (2 * MAPPED_RING_SLOTS)
#define MAPPED_RING_BYTES (256U << 10)
#define MAPPED_BOUNCE_OFFSET (36U << 10)
#define MAPPED_BOUNCE_BYTES (MAPPED_RING_BYTES - MAPPED_BOUNCE_OFFSET)
/* Here the owner writes a `struct rp__cause` before it sets `nak`. */
#define MAPPED_NAK_CAUSE_OFFSET (MAPPED_BOUNCE_OFFSET - sizeof(struct rp__cause))
/* Data goes inline up to here, where one contiguous copy from elsewhere becomes faster. */
#define MAPPED_MAX_INLINE 384U

/* Where a message's data is. */
enum mapped_protocol {
    MAPPED_INLINE,     /* in the ring */
    MAPPED_RENDEZVOUS, /* in the sender's regions; the ring has the SGEs */
    MAPPED_BOUNCE,     /* in the bounce buffer, a fragment at a time; so are the responses */
};

struct mapped_header {
    uint32_t imm;
    uint16_t body_length;
    uint8_t opcode;
    uint8_t form; /* a mapped_protocol, and MAPPED_FORM_ bits */
};

#define MAPPED_FORM_SOLICITED 0x80U
#define MAPPED_FORM_HALF 0x40U /* the next message starts half a slot on */
#define MAPPED_FORM_PROTOCOL 0x3fU
#define MAPPED_HALF_SLOT_BODY 16U
#define MAPPED_SLOT_BODY 48U
#define MAPPED_SLOT_OVERFLOW 56U

/* A message is the rest of one slot and as many more as its body needs. Its first marker is stored
 * last. Every slot has a marker, so that stale data is never taken for one. */
struct mapped_slot {
    _Atomic uint32_t marker; /* mapped_marker() of its position */
    _Atomic uint32_t ack;    /* how far the sender has consumed its own ring */
    union {
        struct {
            _Atomic uint64_t header;
            uint8_t body[MAPPED_SLOT_BODY];
        } first;
        uint8_t overflow[MAPPED_SLOT_OVERFLOW];
    };
};

RP__INLINE uint64_t mapped_header_pack(struct mapped_header header)
{
    return header.imm | (uint64_t)header.body_length << 32 | (uint64_t)header.opcode << 48 |
           (uint64_t)header.form << 56;
}

RP__INLINE struct mapped_header mapped_header_unpack(uint64_t word)
{
    return (struct mapped_header){(uint32_t)word, (uint16_t)(word >> 32), (uint8_t)(word >> 48),
                                  (uint8_t)(word >> 56)};
}

/* Never zero, so that an empty ring's pages can be given back. */
RP__INLINE uint32_t mapped_marker(uint32_t position)
{
    return position << 1 | 1;
}

RP__INLINE struct mapped_slot *mapped_slot_at(const struct mapped_slot *slots, uint32_t position)
{
    return (struct mapped_slot *)((uintptr_t)slots +
                                  position % MAPPED_RING_LENGTH * (sizeof *slots / 2));
}

RP__INLINE bool mapped_slot_is_ready(const struct mapped_slot *slot, uint32_t position)
{
    return atomic_load_explicit(&slot->marker, memory_order_acquire) == mapped_marker(position);
}

/* How much of a body shares the slot of a message that starts here. */
RP__INLINE uint32_t mapped_first_body(uint32_t position)
{
    return position % 2 != 0 ? MAPPED_HALF_SLOT_BODY : MAPPED_SLOT_BODY;
}

RP__INLINE uint32_t mapped_next_slot(uint32_t position)
{
    return (position | 1) + 1;
}

RP__INLINE uint32_t mapped_message_end(uint32_t position, struct mapped_header header)
{
    if ((header.form & MAPPED_FORM_HALF) != 0)
        return position + 1;
    const uint32_t more =
        (header.body_length + MAPPED_SLOT_OVERFLOW - 1 - mapped_first_body(position)) /
        MAPPED_SLOT_OVERFLOW;
    return mapped_next_slot(position) + 2 * more;
}

struct mapped_fragment {
    uint32_t offset; /* in the whole request */
    uint32_t length;
    uint32_t bounce_at;
    uint32_t unused;
    uint64_t operand;
    uint64_t compare;
};

/* The body of every message but an inline send, whose body is its data alone. */
struct mapped_body {
    uint64_t remote_addr;
    uint32_t rkey;
    uint32_t length;
    union {
        uint8_t data[MAPPED_MAX_INLINE];
        rp_sge sges[RP_MAX_SGE];
        struct mapped_fragment fragment;
    };
};

#define MAPPED_BODY_PREFIX offsetof(struct mapped_body, data)

enum mapped_ring_state {
    MAPPED_READY,
    MAPPED_PAUSED, /* by an injected fault */
    MAPPED_CLOSED, /* for good */
};

/* What a QP asks its peer to do after each message or acknowledgement. */
#define MAPPED_WAKE_NEVER 0U    /* nothing: its ring is being looked at all the time */
#define MAPPED_WAKE_FENCE 1U    /* it is polled now, but sleeps often: fence, then look again */
#define MAPPED_WAKE_DOORBELL 2U /* ring its doorbell, once for each value of the upper bits */
#define MAPPED_WAKE_ON_ACK 1U   /* with MAPPED_WAKE_DOORBELL: for acknowledgements too */
#define MAPPED_WAKE_EPOCH 4U

struct mapped_ring {
    /* Written by the owner. The peer reads `consumed` when it wants an acknowledgement, so an owner
     * that has returned from a poll has nothing left to send. */
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t consumed;
    _Atomic uint32_t data_consumed; /* of the bounce buffer, in a ring for datagrams */
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t state;
    _Atomic uint32_t nak; /* the status of the message at `consumed`, if it has failed */
    _Atomic uint32_t rnr; /* 1 while the message at `consumed` has no receive */
    _Atomic uint32_t rnr_delay_us;
    _Atomic uint32_t direct_access; /* the rights that the peer may use without asking */
    _Atomic uint32_t pd;
    _Atomic uint32_t expectation; /* soft_expectation(); stored before the ring is offered */
    _Atomic uint32_t group;
    _Atomic uint32_t attached_to; /* the id of the peer's ring that the owner sends to, or 0 */

    /* Written by the peer. */
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t wake;
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t hazard; /* the key that it is writing with, or 0 */
    _Atomic uint32_t marked; /* it has set its mark; the owner clears this when it takes that */
    struct rp__traffic served[RP__SERVED_COUNT]; /* what it has done by direct access */
    alignas(2 * RP__CACHE_LINE) struct mapped_slot slots[MAPPED_RING_SLOTS];
};

_Static_assert(sizeof(struct mapped_slot) == RP__CACHE_LINE, "a slot is one cache line");
_Static_assert(sizeof(struct mapped_ring) + sizeof(struct mapped_slot) <= MAPPED_NAK_CAUSE_OFFSET,
               "a NAK's cause follows the slots, and one that starts in the last half");
_Static_assert(RP__FIRST_POSITION % MAPPED_RING_LENGTH == 0,
               "the first position is the first slot");

/* A ring for datagrams has one in each slot, with its Q_Key in place of `ack`. Data that does not
 * fit the slot goes to the next free cache lines of the bounce buffer, of which it uses this much.
 * The receiver owns the ring and also writes `wake`; the other words of the header are unused. */
#define MAPPED_UD_DATA_BYTES (128U << 10)

/* ---- Control messages ---- */

enum mapped_message_type {
    /* mapped_segment_message, perhaps with a descriptor. The first is the control block. */
    MAPPED_SEGMENT = SOFT_TRANSPORT_MESSAGES,
    MAPPED_WANT_SEGMENT,  /* mapped_segment_message */
    MAPPED_DROP_SEGMENT,  /* mapped_segment_message */
    MAPPED_RING_OFFER,    /* mapped_ring_message: here is my QP's ring for yours */
    MAPPED_RING_QUERY,    /* mapped_ring_message: my QP has work; will yours offer a ring? */
    MAPPED_RING_ABSENT,   /* mapped_ring_message: not for now, unless it already has */
    MAPPED_RING_WITHDRAW, /* mapped_ring_message: stop using it */
    MAPPED_RING_RELEASED, /* mapped_ring_message: I have stopped */
    MAPPED_WAKE_UP,       /* a QP's number: it has work and nobody is looking */
    MAPPED_RELAY_REQUEST, /* mapped_relay_message; an empty SGE frees the last relayed copy */
    MAPPED_RELAY,         /* mapped_relay_message */
    MAPPED_CAN_READ,      /* no body: the sender can read the receiver's process */
    /* For rings of datagrams. Each is a mapped_ring_message. */
    MAPPED_UD_REQUEST,  /* sender: give me a ring */
    MAPPED_UD_OFFER,    /* receiver: here is one, and it is empty */
    MAPPED_UD_START,    /* sender: my next datagrams are in the ring */
    MAPPED_UD_FULL,     /* sender: my next datagrams are on the socket */
    MAPPED_UD_WITHDRAW, /* receiver: stop using it */
    MAPPED_UD_CLOSE,    /* sender: I have stopped for good */
};

struct mapped_segment_message {
    uint64_t token;
    uint64_t size; /* 0 if it cannot be had */
    uint32_t id;
    uint16_t has_fd;
    uint16_t retry;         /* a refusal is for a shortage; a request follows one, on either side */
    uint64_t process_token; /* with the control block; 0 forbids cross-process copies */
};

struct mapped_ring_message {
    uint64_t offset;
    uint32_t segment;
    uint32_t id;
    uint32_t from_qp;
    uint32_t to_qp;
};

_Static_assert(sizeof(struct mapped_ring_message) == sizeof(struct soft_qp_description),
               "an offer can ride on a CM message");

/* The most that one request may ask for, since the copy is made under the device's mutex. */
#define MAPPED_RELAY_MAX (256U << 10)

struct mapped_relay_message {
    rp_sge sge;
    uint64_t offset;
    uint32_t segment;
    uint32_t to_qp;
};

#endif
