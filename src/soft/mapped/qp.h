/* A QP on the mapped transport. Its group's lock guards these fields, and each part names
 * the file that owns it. */
#ifndef RP_SOFT_MAPPED_QP_H
#define RP_SOFT_MAPPED_QP_H

#include "soft/mapped/segment.h"
#include "soft/requester.h"
#include "soft/responder.h"

#define MAPPED_FRAGMENTS_MAX 64U
/* In half slots. Between cores that share no cache, twice this gives half the message rate. */
#define MAPPED_PREFETCH_DISTANCE 8U
/* A QP that has copied this much, which takes about a millisecond, lets go of its group's lock. */
#define MAPPED_STEP_BYTES (8U << 20)

/* send.c */
struct mapped_sender {
    uint32_t polls_without_ack;
    bool expects_reply;   /* the last event was a receive, so an acknowledgement may ride back */
    uintptr_t write_bias; /* from the last short write's remote address to its place here */

    /* The parts of the peer's bounce buffer that are in use. */
    uint32_t fragment_head;
    uint32_t fragment_tail;
    uint32_t bounce_next;
    uint32_t bounce_used;

    /* For giving back idle pages. */
    bool bounce_dirty;
    uint32_t trimmed_at;
    uint32_t position_at_trim;
};

/* A fragment that the peer has not yet acknowledged. */
struct mapped_sent_fragment {
    uint32_t end;       /* the ring position after its message */
    uint32_t footprint; /* in the bounce buffer */
    uint32_t request;   /* its place in the send queue */
    uint32_t offset;
    uint32_t bounce_at;
    uint32_t response_length; /* 0 unless a response is to be copied out */
};

enum mapped_relay_state { MAPPED_RELAY_IDLE, MAPPED_RELAY_ASKED, MAPPED_RELAY_ANSWERED };

/* receive.c */
struct mapped_receiver {
    uint32_t position;
    uint32_t sent_at_receive; /* `tx.position` when the last message arrived */
    uint8_t more_slots;       /* that the last message had, and so probably the next */
    bool one_way;             /* nothing was sent between the last two arrivals */
    bool mid_message;         /* more fragments are due, and the sender has not been reminded */
    bool disabled;            /* a message could not be had, so no later one may be taken */
    bool was_stalled;         /* so the sender may have given up on what is in the ring */
    uint32_t sges_fetched;    /* of a rendezvous that had to wait */
    uint32_t bytes_fetched;   /* of the SGE after those */
    uint32_t copied;          /* by rendezvous, in this run of messages */
    enum mapped_relay_state relay_state;
    uint32_t relay_segment;
    uint64_t relay_offset;
    struct rp__traffic served[RP__SERVED_COUNT]; /* the ring's counts, as last collected */
};

/* doorbell.c */
struct mapped_waking {
    uint32_t asked; /* the value last stored in the peer's `wake` */
    uint32_t epoch;
    uint32_t rung;    /* the value of our `wake` for which the peer's doorbell was last rung */
    uint32_t rung_at; /* `tx.position` then */
    uint32_t activity_at_scan;
};

/* delegate.c */
struct mapped_delegation {
    bool on;
    uint32_t backoff;

    /* While it is on. The first two are values of `tx.position`. */
    uint32_t started_at;
    uint32_t woke_at;
    uint32_t credit; /* traffic that has not yet been spent on wake-ups */

    /* While it is off. */
    uint32_t copies;   /* system calls since the last attempt to turn it on */
    uint32_t burst;    /* how many writes have followed each other at once */
    bool woken;        /* the peer's service thread, during this burst */
    uint64_t began_ns; /* these two are of the last system call */
    uint64_t ended_ns;
};

/* ud.c, for a UD QP */
struct mapped_datagrams {
    uint32_t inbound_count;
    uint32_t outbound_count;
    struct rp__list inbound; /* both of `mapped_ud_end` */
    struct rp__list outbound;
    uint32_t received;  /* from rings */
    uint32_t by_socket; /* sent to QPs that have no ring */
};

/* The part of a ring for datagrams that other modules see. */
struct mapped_ud_end {
    struct rp__list node;
    struct mapped_ring *memory;
};

struct mapped_qp {
    struct soft_qp soft;

    /* attach.c changes these, under the device's mutex too. */
    struct mapped_ring *ring;   /* ours; null before RTR */
    struct mapped_ring *remote; /* the peer's; this and the next two are null unless attached */
    struct mapped_peer *peer;
    struct mapped_offer *accepted;
    struct mapped_own_ring *own;
    uint64_t bounce_offset; /* of the peer's bounce buffer, in `bounce_range` */
    const struct rp__link_mapping *bounce_range;
    uint32_t ring_id;
    uint32_t remote_id;
    struct mapped_peer *offered_to; /* null until our offer is out, and once that peer is lost */
    bool queried;                   /* it has asked the peer why no ring has been offered */
    bool peer_absent;               /* the peer's QP is known not to be ready for this one */
    bool spent; /* it carried traffic and ended, so another ring would lose sequence */
    struct rp__list offers;

    /* These follow from the state and the faults; see rp__mapped_publish(). */
    bool fast_send;
    bool fast_receive;
    const struct mapped_slot *slots; /* ours, or empty ones while the QP must not receive */

    struct mapped_sender out;
    struct mapped_receiver in;
    struct mapped_waking waking;
    struct mapped_delegation delegation;
    struct mapped_datagrams datagrams;
    _Atomic uint32_t wanted_segment; /* the service thread reads it without the lock */
    struct mapped_block relayed;     /* our copy of an SGE that the peer could not read */
    struct mapped_sent_fragment fragments[MAPPED_FRAGMENTS_MAX];
};

RP__INLINE struct mapped_qp *mapped_qp_of(const struct soft_qp *qp)
{
    return (struct mapped_qp *)qp;
}

RP__INLINE struct mapped_qp *mapped_active_qp(const struct rp__list *node)
{
    return RP__CONTAINER(node, struct mapped_qp, soft.active_node);
}

RP__INLINE struct mapped_ring *mapped_ud_memory(const struct rp__list *node)
{
    return RP__CONTAINER(node, struct mapped_ud_end, node)->memory;
}

RP__INLINE const struct rp__link_memory *mapped_memory_of(const struct mapped_qp *qp)
{
    return mapped_device_of(qp->soft.device)->memory;
}

RP__INLINE bool mapped_has_message(const struct mapped_qp *qp)
{
    return mapped_slot_is_ready(mapped_slot_at(qp->slots, qp->in.position), qp->in.position);
}

RP__INLINE struct mapped_slot *mapped_remote_slot(const struct mapped_qp *qp, uint32_t position)
{
    return mapped_slot_at(qp->remote->slots, position);
}

/* Orders earlier stores before later loads. A locked instruction is cheaper than mfence, and unlike
 * a bare fence ThreadSanitizer accepts it. */
RP__INLINE void mapped_full_fence(void)
{
#if defined(__x86_64__)
    __asm__ volatile("lock orq $0, -8(%%rsp)" ::: "memory", "cc");
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

/* For up to 64 bytes, without a call. An 8-byte value is stored once, so a poller sees it whole. */
RP__INLINE void mapped_copy_small(uint8_t *to, const uint8_t *from, uint32_t length)
{
    if (RP__LIKELY(length == 8)) {
        memcpy(to, from, 8);
    } else if (length > 32) {
        memcpy(to, from, 32);
        memcpy(to + length - 32, from + length - 32, 32);
    } else if (length >= 16) {
        memcpy(to, from, 16);
        memcpy(to + length - 16, from + length - 16, 16);
    } else if (length > 8) {
        memcpy(to, from, 8);
        memcpy(to + length - 8, from + length - 8, 8);
    } else if (length == 4) {
        memcpy(to, from, 4);
    } else if (length > 4) {
        memcpy(to, from, 4);
        memcpy(to + length - 4, from + length - 4, 4);
    } else {
        if (length >= 2)
            memcpy(to, from, 2);
        if (length % 2 != 0)
            to[length - 1] = from[length - 1];
    }
}

/* The same, with the last word stored last. */
RP__INLINE void mapped_write_small(uint8_t *to, const uint8_t *from, uint32_t length)
{
    if (RP__LIKELY(length <= sizeof(uint64_t))) {
        mapped_copy_small(to, from, length);
        return;
    }
    const uint32_t body = length - (uint32_t)sizeof(uint64_t);
    mapped_copy_small(to, from, body);
    rp__copy_last_word(to + body, from + body);
}

#endif
