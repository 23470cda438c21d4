/* Getting a peer's attention, and giving ours: doorbells, wake-up messages, and which QPs stay in a
 * group's active list. It owns each QP's `waking`, under the group's lock, which every function
 * needs unless it says otherwise. ordering.md shows why no wake-up is lost. */
#ifndef RP_SOFT_MAPPED_DOORBELL_H
#define RP_SOFT_MAPPED_DOORBELL_H

#include "soft/mapped/qp.h"

enum mapped_news { MAPPED_NEWS_MESSAGE, MAPPED_NEWS_ACK };

/* The slow half of mapped_notify(). */
void rp__mapped_notify(struct mapped_qp *qp, enum mapped_news news);

/* Whether the peer of an attached QP has asked to be told of what was just published. */
RP__INLINE bool mapped_peer_may_sleep(const struct mapped_qp *qp)
{
    atomic_signal_fence(memory_order_seq_cst);
    return atomic_load_explicit(&qp->ring->wake, memory_order_relaxed) != MAPPED_WAKE_NEVER;
}

RP__INLINE void mapped_notify(struct mapped_qp *qp, enum mapped_news news)
{
    if (RP__UNLIKELY(mapped_peer_may_sleep(qp)))
        rp__mapped_notify(qp, news);
}

/* Whether looking at the active QPs is all that the next poll has to do. */
RP__INLINE bool mapped_poll_is_routine(const struct soft_group *group)
{
    const _Atomic uint8_t *doorbell = &mapped_device_of(group->device)->control->doorbell;
    const uint32_t news = atomic_load_explicit(doorbell, memory_order_relaxed) |
                          atomic_load_explicit(&group->pending, memory_order_relaxed);
    return news == 0 && group->poll_state == SOFT_POLLING &&
           soft_poll_count(group) + 1 != group->next_idle_scan;
}

/* Hands each QP of the device whose doorbell has rung to its group, and activates this group's. */
void rp__mapped_answer_doorbells(struct soft_group *group);
/* Ends a poll that was not routine: drops idle QPs from the active list if that is due, and tells
 * the peers of the others that they need not ring. */
void rp__mapped_review_active(struct soft_group *group);
/* Tells the peer of a QP that is about to be polled that it need not ring. */
void rp__mapped_cancel_doorbell(struct mapped_qp *qp);

/* Rings the doorbell of the peer's QP that owns `ring`, and wakes whoever should answer it. */
void rp__mapped_ring(struct mapped_peer *peer, uint32_t qp_num, const struct mapped_ring *ring);

/* For an attached QP. The first wakes the peer's service thread; the second wakes nobody. */
void rp__mapped_wake_peer(struct soft_qp *soft);
void rp__mapped_set_peer_doorbells(struct mapped_qp *qp);
/* Whether the peer has cleared that doorbell. */
bool rp__mapped_peer_answered(const struct mapped_qp *qp);
/* An application that has stopped polling without notice still claims to. */
bool rp__mapped_peer_claims_to_poll(const struct mapped_qp *qp);
/* Whether a message sent now would cost a system call. */
bool rp__mapped_would_wake_peer(const struct mapped_qp *qp);

/* Entries of the transport's table. */
void rp__mapped_doorbell(struct soft_qp *soft);
void rp__mapped_arm_group(struct soft_group *group);
void rp__mapped_arm_qp(struct soft_qp *soft);

/* These need the device's mutex instead. The first sets the QP of a doorbell, or clears it. */
void rp__mapped_set_doorbell(struct mapped_device *device, uint32_t qp_num, struct mapped_qp *qp);
rp_status rp__mapped_on_wake_up(struct mapped_peer *peer, const struct rp__wire_message *message);

#endif
