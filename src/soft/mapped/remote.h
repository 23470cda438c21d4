/* Touching a peer's regions from this side. It has no state but the QP's `wanted_segment`, and
 * needs the group's lock and an attached QP.
 *
 * Before it looks up a key for a write or an atomic, a QP stores that key as the hazard in the
 * peer's ring. The owner invalidates the key, or closes its QP, before it reads the hazard. So
 * either the lookup fails, or the owner sees the hazard and keeps the memory until the write has
 * ended. A read holds nobody up: it checks the key again afterwards, and fails if that has gone. */
#ifndef RP_SOFT_MAPPED_REMOTE_H
#define RP_SOFT_MAPPED_REMOTE_H

#include "soft/mapped/qp.h"

enum mapped_lookup {
    MAPPED_FOUND,
    MAPPED_DENIED,      /* the owner decides why */
    MAPPED_PENDING,     /* its segment is not mapped yet */
    MAPPED_UNREACHABLE, /* the key is good, but only the owner can touch that memory */
};

/* A checked place in a peer's memory. */
struct mapped_place {
    const struct rp__link_mapping *range; /* null: `offset` is an address in its process */
    uint64_t offset;
    uint32_t segment;
};

enum mapped_direction { MAPPED_TO_PEER, MAPPED_FROM_PEER };

/* For a coherent link. */
RP__INLINE void mapped_set_hazard(struct mapped_qp *qp, uint32_t key)
{
    atomic_exchange(&qp->remote->hazard, key);
}

RP__INLINE void mapped_clear_hazard(struct mapped_qp *qp)
{
    atomic_store_explicit(&qp->remote->hazard, 0, memory_order_release);
}

RP__INLINE struct mapped_key *mapped_peer_key(const struct mapped_qp *qp, uint32_t key)
{
    return &qp->peer->control->keys[rp__key_index(key) & qp->peer->key_mask];
}

RP__INLINE bool mapped_is_writer(const struct mapped_qp *qp, const struct mapped_key *entry)
{
    if (RP__LIKELY(atomic_load(&entry->writers[0]) == qp->remote_id) ||
        (atomic_load(&entry->has_more_writers) != 0 && atomic_load(&qp->remote->marked) != 0))
        return true;
#pragma GCC unroll 8
    for (size_t i = 1; i < MAPPED_KEY_WRITERS; i++)
        if (atomic_load(&entry->writers[i]) == qp->remote_id)
            return true;
    return false;
}

/* `access` is one remote right, or 0 for the source of a message that the peer has sent. */
RP__INLINE enum mapped_lookup mapped_look_up(const struct mapped_qp *qp, rp_sge range,
                                             uint32_t access, struct mapped_place *place)
{
    const struct mapped_ring *remote = qp->remote;
    const struct mapped_key *entry = mapped_peer_key(qp, range.lkey);
    if ((access & (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_ATOMIC)) != 0 &&
        RP__UNLIKELY(!mapped_is_writer(qp, entry)))
        return MAPPED_DENIED;
    if (RP__UNLIKELY(range.lkey == 0 || atomic_load(&entry->key) != range.lkey))
        return MAPPED_DENIED;
    const bool open = access != 0
                          ? (atomic_load(&remote->direct_access) & access &
                             atomic_load_explicit(&entry->access, memory_order_relaxed)) != 0
                          : atomic_load(&remote->state) != MAPPED_CLOSED;
    const uint64_t within = range.addr - atomic_load_explicit(&entry->addr, memory_order_relaxed);
    if (RP__UNLIKELY(!open ||
                     atomic_load_explicit(&entry->pd, memory_order_relaxed) !=
                         atomic_load_explicit(&remote->pd, memory_order_relaxed) ||
                     !rp__range_within(within, range.length,
                                       atomic_load_explicit(&entry->length, memory_order_relaxed))))
        return MAPPED_DENIED;

    place->segment = atomic_load_explicit(&entry->segment, memory_order_relaxed);
    place->offset = atomic_load_explicit(&entry->offset, memory_order_relaxed) + within;
    place->range = NULL;
    if (place->segment == MAPPED_NO_SEGMENT)
        return qp->peer->we_reach_process ? MAPPED_FOUND : MAPPED_UNREACHABLE;
    const struct mapped_mapping *mapping = mapped_mapping_find(qp->peer, place->segment);
    /* While a segment cannot be mapped, its owner does our accesses, but its own messages wait. */
    if (RP__UNLIKELY(mapping == NULL) || (access == 0 && RP__UNLIKELY(mapping->retrying)))
        return MAPPED_PENDING;
    place->range = &mapping->range;
    return mapped_mapping_holds(mapping, place->offset, range.length) ? MAPPED_FOUND
                                                                      : MAPPED_UNREACHABLE;
}

/* Follows a read. False if the owner has taken the memory back meanwhile, so that the bytes read
 * may be new ones. */
RP__INLINE bool mapped_still_valid(const struct mapped_qp *qp, uint32_t key)
{
#if defined(__x86_64__)
    atomic_signal_fence(memory_order_acquire); /* x86 keeps loads in order by itself */
#else
    atomic_thread_fence(memory_order_acquire);
#endif
    return atomic_load(&mapped_peer_key(qp, key)->key) == key &&
           atomic_load(&qp->remote->state) != MAPPED_CLOSED;
}

/* Looks up. A segment that is pending is asked for, and the QP is resumed when it comes. For a
 * write or an atomic this first sets the hazard, which the caller clears whatever the result. */
enum mapped_lookup rp__mapped_enter(struct mapped_qp *qp, rp_sge range, uint32_t access,
                                    struct mapped_place *place);
/* Copies between `place` and the next `length` bytes of `local`. */
rp_status rp__mapped_copy(struct mapped_qp *qp, struct mapped_place place, struct rp__iov *local,
                          size_t length, enum mapped_direction direction);

#endif
