/* What two software devices share: memory layouts and control messages. A change to any of it needs
 * a new SOFT_VERSION. A peer can write all of this memory, so each value is loaded once, and
 * checked, before it is used. */
#ifndef RP_SOFT_LAYOUT_H
#define RP_SOFT_LAYOUT_H

#include <stdalign.h>
#include <stdatomic.h>

#include <rdmaproxy/rdmaproxy.h>

#include "base/util.h"

#define SOFT_MAGIC 0x74667372U
#define SOFT_VERSION 2U

#define SOFT_MAX_QPS (1U << 16)
#define SOFT_MAX_MRS (1U << 18)
#define SOFT_MAX_DOMAINS (1U << 14)
#define SOFT_MAX_SEGMENTS (1U << 14)
#define SOFT_MAX_INLINE 256U
/* Data that the peer cannot map goes in the ring up to here, where staging becomes the faster. */
#define SOFT_MAX_CARRIED 1024U
#define SOFT_MAX_MESSAGE (1U << 31)
#define SOFT_MTU 4096U

/* A key is a table index above a generation, so that a key off by one is never another's. QP
 * numbers and segment ids have the index in their low bits. */
#define SOFT_KEY_GENERATION_BITS 14
#define SOFT_QP_INDEX(number) ((number) % SOFT_MAX_QPS)
#define SOFT_SEGMENT_INDEX(id) ((id) % SOFT_MAX_SEGMENTS)
/* The segment id of memory that only its own process maps. */
#define SOFT_NO_SEGMENT 0U

/* ---- The board: one for each device, mapped by all its peers ---- */

/* Who looks at a domain's rings, and so how to get their attention. */
enum soft_attention {
    SOFT_UNATTENDED, /* nobody: kick the service thread */
    SOFT_POLLING,    /* the application: a bell is enough */
    SOFT_SLEEPING,   /* a thread that waits on `wakeups` */
};

struct soft_domain_slot {
    alignas(RP__CACHE_LINE) _Atomic uint32_t attention;
    _Atomic uint32_t wakeups;
    /* What this domain is copying to or from in a peer; see soft_lane(). 0 between copies. */
    alignas(RP__CACHE_LINE) _Atomic uint64_t lane;
};

struct soft_key_entry {
    alignas(RP__CACHE_LINE) _Atomic uint32_t key; /* stored last; 0 while the entry is void */
    _Atomic uint32_t pd;
    _Atomic uint32_t access;
    _Atomic uint32_t segment;
    _Atomic uint64_t addr;
    _Atomic uint64_t length;
    _Atomic uint64_t offset; /* in the segment, else in the owner's address space */
};

#define SOFT_BELL_GROUP 64U

/* Bells tell a poller which idle QPs have news, so that it need not walk them. Ringing is three
 * plain stores of 1, innermost first, which any number of peers can do on any link. */
struct soft_board {
    alignas(RP__CACHE_LINE) _Atomic uint8_t bell;
    alignas(RP__CACHE_LINE) _Atomic uint32_t domain_count;
    alignas(RP__CACHE_LINE) _Atomic uint8_t group_bells[SOFT_MAX_QPS / SOFT_BELL_GROUP];
    _Atomic uint8_t qp_bells[SOFT_MAX_QPS];
    struct soft_domain_slot domains[SOFT_MAX_DOMAINS];
    struct soft_key_entry keys[];
};

/* ---- The mailbox: one for each connected QP, in its owner's memory, mapped by its peer ---- */

/* Positions count half slots, since a stream of very short messages goes two to a slot. */
#define SOFT_RING_SLOTS 512U
#define SOFT_RING_LENGTH (2 * SOFT_RING_SLOTS)
#define SOFT_MAILBOX_SIZE (256U << 10)
#define SOFT_STAGING_SIZE (SOFT_MAILBOX_SIZE - (36U << 10))
/* Positions start one lap short of wrapping, so that every busy connection exercises the wrap, and
 * a quiet one touches only its mailbox's first page. */
#define SOFT_FIRST_POSITION (0U - SOFT_RING_LENGTH)

/* Where a message's data is. */
enum soft_carriage {
    SOFT_INLINE,    /* in the ring */
    SOFT_REFERENCE, /* in the sender's regions; the ring has the entries */
    SOFT_STAGED, /* a piece at a time in `staging`, which also takes reads' and atomics' answers */
};

struct soft_header {
    uint32_t imm;
    uint16_t body_length;
    uint8_t opcode;
    uint8_t form; /* a soft_carriage, and SOFT_FORM_ bits */
};

#define SOFT_FORM_SOLICITED 0x80U
#define SOFT_FORM_HALF 0x40U /* the next message starts half a slot on */
#define SOFT_FORM_CARRIAGE 0x3fU
#define SOFT_HALF_SLOT_BODY 16U
#define SOFT_SLOT_BODY 48U
#define SOFT_SLOT_OVERFLOW 56U

/* A message is the rest of one slot and as many more as its body needs. Its first marker is stored
 * last. Every slot has a marker, so that stale data is never taken for one. */
struct soft_slot {
    _Atomic uint32_t marker; /* soft_marker() of its position */
    _Atomic uint32_t ack;    /* how far the sender has consumed its own ring */
    union {
        struct {
            _Atomic uint64_t header;
            uint8_t body[SOFT_SLOT_BODY];
        } first;
        uint8_t overflow[SOFT_SLOT_OVERFLOW];
    };
};

/* Never zero, so that a ring's pages can be given back while it is empty. */
RP__INLINE uint32_t soft_marker(uint32_t position)
{
    return position << 1 | 1;
}

RP__INLINE struct soft_slot *soft_slot_at(const struct soft_slot *ring, uint32_t position)
{
    return (struct soft_slot *)((uintptr_t)ring + position % SOFT_RING_LENGTH * (sizeof *ring / 2));
}

RP__INLINE struct soft_slot *soft_second_half(const struct soft_slot *slot)
{
    return (struct soft_slot *)((uintptr_t)slot + sizeof *slot / 2);
}

/* How much of a body shares the slot of a message that starts here. */
RP__INLINE uint32_t soft_first_body(uint32_t position)
{
    return position % 2 != 0 ? SOFT_HALF_SLOT_BODY : SOFT_SLOT_BODY;
}

RP__INLINE uint32_t soft_next_slot(uint32_t position)
{
    return (position | 1) + 1;
}

RP__INLINE uint32_t soft_message_end(uint32_t position, struct soft_header header)
{
    if ((header.form & SOFT_FORM_HALF) != 0)
        return position + 1;
    const uint32_t more =
        (header.body_length + SOFT_SLOT_OVERFLOW - 1 - soft_first_body(position)) /
        SOFT_SLOT_OVERFLOW;
    return soft_next_slot(position) + 2 * more;
}

struct soft_piece {
    uint32_t offset; /* in the whole request */
    uint32_t length;
    uint32_t staged_at;
    uint32_t unused;
    uint64_t operand;
    uint64_t compare;
};

/* Every body but an inline send's, which is the data alone. */
struct soft_body {
    uint64_t remote_addr;
    uint32_t rkey;
    uint32_t length;
    union {
        uint8_t data[SOFT_MAX_CARRIED];
        rp_sge sges[RP_MAX_SGE];
        struct soft_piece piece;
    };
};

#define SOFT_BODY_PREFIX offsetof(struct soft_body, data)
#define SOFT_ONE_REFERENCE (SOFT_BODY_PREFIX + sizeof(rp_sge))

enum soft_condition {
    SOFT_READY,
    SOFT_PAUSED, /* by an injected fault */
    SOFT_CLOSED,
};

/* What a QP asks of its peer after each publication. See ordering.md for why it holds. */
#define SOFT_WAKE_NEVER 0U  /* it is polled all the time */
#define SOFT_WAKE_FENCE 1U  /* it is polled now, but sleeps often: fence, then look again */
#define SOFT_WAKE_RING 2U   /* ring its bell, once for each value of the upper bits */
#define SOFT_WAKE_ON_ACK 1U /* with SOFT_WAKE_RING: for acknowledgements too */
#define SOFT_WAKE_EPOCH 4U

struct soft_mailbox {
    /* Written by the owner. The peer reads `consumed` when it wants an acknowledgement, so one
     * that has returned from a poll has nothing left to send. */
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t consumed;
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t condition;
    _Atomic uint32_t refusal; /* the status of the message at `consumed`, if it has failed */
    _Atomic uint32_t starved; /* 1 while the message at `consumed` has no receive */
    _Atomic uint32_t rnr_delay_us;
    _Atomic uint32_t direct_access; /* the rights that the peer may use without asking */
    _Atomic uint32_t pd;
    _Atomic uint32_t domain;
    _Atomic uint32_t bound_to; /* the serial of the peer's offer that the owner uses, or 0 */

    /* Written by the peer. */
    alignas(2 * RP__CACHE_LINE) _Atomic uint32_t wake;
    alignas(2 * RP__CACHE_LINE) struct soft_slot ring[SOFT_RING_SLOTS];
};

#define SOFT_STAGING_OFFSET (SOFT_MAILBOX_SIZE - SOFT_STAGING_SIZE)

_Static_assert(sizeof(struct soft_slot) == RP__CACHE_LINE, "a slot is one cache line");
_Static_assert(sizeof(struct soft_mailbox) + sizeof(struct soft_slot) <= SOFT_STAGING_OFFSET,
               "staging follows the ring, and a slot that starts in its last half");

/* ---- Control messages, over the link's stream ---- */

enum soft_message_type {
    SOFT_HELLO = 1,    /* soft_hello, perhaps with a pidfd */
    SOFT_UNWELCOME,    /* no body: the sender does not accept this user */
    SOFT_CAN_READ,     /* no body: the sender can read the receiver's process */
    SOFT_SEGMENT,      /* soft_segment_note, perhaps with a descriptor; the first is the board */
    SOFT_WANT_SEGMENT, /* soft_segment_note */
    SOFT_DROP_SEGMENT, /* soft_segment_note */
    SOFT_OFFER,        /* soft_mailbox_note: here is my QP's mailbox for yours */
    SOFT_OFFER_SEEN,   /* soft_mailbox_note */
    SOFT_WITHDRAW,     /* soft_mailbox_note: stop using it */
    SOFT_RELEASED,     /* soft_mailbox_note: I have */
    SOFT_KICK,         /* soft_mailbox_note: this QP has work and nobody is looking */
    SOFT_CM_REQUEST,   /* soft_cm_note, as are the next four */
    SOFT_CM_ACCEPT,
    SOFT_CM_REJECT,
    SOFT_CM_READY,
    SOFT_CM_DISCONNECT,
    SOFT_RELAY_REQUEST, /* soft_relay_note; with an empty entry, the last one is no longer needed */
    SOFT_RELAY,         /* soft_relay_note */
    SOFT_DATAGRAM,      /* soft_datagram, cut to its data's length */
};

struct soft_hello {
    uint32_t magic; /* these two lead in every version */
    uint32_t version;
    rp_gid gid;
    uint64_t probe_address; /* of a word to try cross-process copies on; 0 to forbid them */
    uint64_t probe_value;
    uint32_t has_pidfd;
    uint32_t unused;
};

struct soft_segment_note {
    uint64_t token;
    uint64_t size; /* 0 if it cannot be had */
    uint32_t id;
    uint32_t has_fd;
};

struct soft_mailbox_note {
    uint64_t offset;
    uint32_t segment;
    uint32_t serial;
    uint32_t from_qp;
    uint32_t to_qp;
};

struct soft_relay_note {
    rp_sge entry;
    uint64_t offset;
    uint32_t segment;
    uint32_t to_qp;
};

enum soft_reject_reason { SOFT_REJECT_NO_LISTENER, SOFT_REJECT_BY_LISTENER };

struct soft_cm_note {
    uint32_t token; /* chosen by the connecting side */
    uint32_t from_qp;
    uint32_t to_qp;
    uint16_t port;
    uint8_t reason;
    uint8_t data_length;
    uint8_t data[RP_ACCEPT_DATA_MAX];
    uint32_t has_offer;
    struct soft_mailbox_note offer; /* spares an acceptance or a confirmation its own SOFT_OFFER */
};

struct soft_datagram {
    rp_gid from;
    rp_gid to;
    uint32_t from_qp;
    uint32_t to_qp;
    uint32_t qkey;
    struct soft_header header;
    uint8_t data[SOFT_MTU];
};

#endif
