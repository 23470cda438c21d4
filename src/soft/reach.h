/* Touching a peer's regions from this side.
 *
 * Before it checks a key, a domain announces in its lane which key and QP it is about to use. The
 * owner voids the key, or closes the QP, before it looks at the lanes. So either the check fails or
 * the owner sees the lane, and waits for the copy to end. */
#ifndef RP_SOFT_REACH_H
#define RP_SOFT_REACH_H

#include "soft/qp.h"
#include "soft/spans.h"

/* A lane is a byte of the owner's GID, its QP's number and its key. */
#define SOFT_LANE_TAG_MASK (UINT64_C(0xff) << 56)
#define SOFT_LANE_QP_MASK (UINT64_C(0xffffff) << 32)

struct soft_lane_match {
    uint64_t mask;
    uint64_t value;
};

static inline uint64_t soft_lane_tag(const rp_gid *gid)
{
    return (uint64_t)gid->bytes[7] << 56;
}

RP__INLINE uint64_t soft_lane(uint64_t tag, uint32_t qp_num, uint32_t key)
{
    return tag | (uint64_t)qp_num << 32 | key;
}

static inline struct soft_lane_match soft_lane_of_qp(const struct soft_qp *qp)
{
    return (struct soft_lane_match){
        SOFT_LANE_TAG_MASK | SOFT_LANE_QP_MASK,
        soft_lane(soft_lane_tag(&qp->device->gid), qp->base.local.qp_num, 0)};
}

static inline struct soft_lane_match soft_lane_of_key(const struct soft_device *device,
                                                      uint32_t key)
{
    return (struct soft_lane_match){~SOFT_LANE_QP_MASK,
                                    soft_lane(soft_lane_tag(&device->gid), 0, key)};
}

/* With the device's mutex. Waiting is bounded; false if a peer is still there at the end. */
bool rp__soft_lane_busy(struct soft_device *device, struct soft_lane_match match);
bool rp__soft_await_lanes(struct soft_device *device, struct soft_lane_match match);
void rp__soft_lane_pause(void);

enum soft_reach {
    SOFT_REACHED,
    SOFT_REACH_DENIED,  /* the owner decides why */
    SOFT_REACH_PENDING, /* its segment is not mapped yet */
    SOFT_REACH_NO_WAY,  /* the key is good, but only the owner can touch that memory */
};

/* A checked place in a peer's memory. */
struct soft_remote {
    const struct rp__link_window *window; /* null: `offset` is an address in its process */
    uint64_t offset;
    uint32_t segment;
};

enum soft_direction { SOFT_TO_PEER, SOFT_FROM_PEER };

RP__INLINE const struct soft_key_entry *soft_peer_key(const struct soft_qp *qp, uint32_t key)
{
    return &qp->binding.peer->board->keys[soft_key_index(key) & qp->binding.peer->key_mask];
}

/* Whatever the result, call soft_leave() afterwards. `access` is one remote right, or 0 for the
 * source of a message that the peer has sent. */
RP__INLINE enum soft_reach soft_reach(struct soft_qp *qp, uint32_t key, uint64_t addr,
                                      uint64_t length, uint32_t access, struct soft_remote *remote)
{
    const struct soft_peer *peer = qp->binding.peer;
    const struct soft_mailbox *mailbox = qp->tx.mailbox;
    const struct soft_key_entry *entry = soft_peer_key(qp, key);
    atomic_exchange(&soft_domain_of(&qp->member)->slot->lane,
                    soft_lane(peer->lane_tag, qp->peer.qp_num, key));
    if (RP__UNLIKELY(key == 0 || atomic_load(&entry->key) != key))
        return SOFT_REACH_DENIED;
    const bool open = access != 0
                          ? (atomic_load(&mailbox->direct_access) & access &
                             atomic_load_explicit(&entry->access, memory_order_relaxed)) != 0
                          : atomic_load(&mailbox->condition) != SOFT_CLOSED;
    const uint64_t within = addr - atomic_load_explicit(&entry->addr, memory_order_relaxed);
    if (RP__UNLIKELY(
            !open ||
            atomic_load_explicit(&entry->pd, memory_order_relaxed) !=
                atomic_load_explicit(&mailbox->pd, memory_order_relaxed) ||
            !soft_range_within(within, length,
                               atomic_load_explicit(&entry->length, memory_order_relaxed))))
        return SOFT_REACH_DENIED;

    const uint32_t segment = atomic_load_explicit(&entry->segment, memory_order_relaxed);
    remote->offset = atomic_load_explicit(&entry->offset, memory_order_relaxed) + within;
    remote->window = NULL;
    if (segment == SOFT_NO_SEGMENT)
        return peer->we_reach_process ? SOFT_REACHED : SOFT_REACH_NO_WAY;
    const struct soft_window *window = soft_window_find(peer, segment);
    remote->segment = segment;
    if (RP__UNLIKELY(window == NULL))
        return SOFT_REACH_PENDING;
    remote->window = &window->mapping;
    return soft_range_within(remote->offset, length, window->mapping.size) ? SOFT_REACHED
                                                                           : SOFT_REACH_NO_WAY;
}

/* The same, but a segment that is pending is asked for, and the QP resumed when it comes. */
enum soft_reach rp__soft_reach_or_ask(struct soft_qp *qp, const rp_sge *range, uint32_t access,
                                      struct soft_remote *remote);

RP__INLINE void soft_leave(struct soft_qp *qp)
{
    atomic_store_explicit(&soft_domain_of(&qp->member)->slot->lane, 0, memory_order_release);
}

/* After reading: false if the owner has taken the memory back meanwhile, so the bytes may be new.
 */
RP__INLINE bool soft_still_lent(const struct soft_qp *qp, uint32_t key)
{
    soft_load_fence();
    return atomic_load(&soft_peer_key(qp, key)->key) == key &&
           atomic_load(&qp->tx.mailbox->condition) != SOFT_CLOSED;
}

/* Copies between `remote` and the next `length` bytes of `local`. */
bool rp__soft_copy(struct soft_qp *qp, struct soft_remote remote, struct soft_spans *local,
                   size_t length, enum soft_direction direction);

/* Returns the old value. */
RP__INLINE uint64_t soft_apply_atomic(uint8_t *word, rp_opcode opcode, uint64_t operand,
                                      uint64_t compare)
{
    _Atomic uint64_t *target = (_Atomic uint64_t *)(void *)word;
    if (opcode == RP_OP_FETCH_ADD)
        return atomic_fetch_add(target, operand);
    atomic_compare_exchange_strong(target, &compare, operand);
    return compare;
}

RP__INLINE uint32_t soft_right_needed(rp_opcode opcode)
{
    return opcode < RP_OP_READ    ? RP_ACCESS_REMOTE_WRITE
           : opcode == RP_OP_READ ? RP_ACCESS_REMOTE_READ
                                  : RP_ACCESS_REMOTE_ATOMIC;
}

#endif
