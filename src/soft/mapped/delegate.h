/* Who copies for a write or a read of memory that the requester cannot map. Doing it directly takes
 * a system call, but needs nothing of the target. Delegating it through the ring is several times
 * faster while the target polls, or if one wake-up of its service thread serves many writes, and
 * many times slower otherwise. So a QP delegates only after its peer has shown that it answers, and
 * stops when such a request stalls. This module owns the QP's `delegation`, under the group's lock.
 */
#ifndef RP_SOFT_MAPPED_DELEGATE_H
#define RP_SOFT_MAPPED_DELEGATE_H

#include "soft/mapped/remote.h"

/* The peer checks the key of what it is sent, so here its table is only a hint. */
RP__INLINE bool mapped_cannot_map(const struct mapped_qp *qp, uint32_t key)
{
    return atomic_load_explicit(&mapped_peer_key(qp, key)->segment, memory_order_relaxed) ==
           MAPPED_NO_SEGMENT;
}

/* The cheap part of rp__mapped_delegates(). */
RP__INLINE bool mapped_may_delegate(const struct mapped_qp *qp, uint32_t key)
{
    return RP__UNLIKELY(qp->delegation.on) && mapped_cannot_map(qp, key);
}

/* Whether a one-sided request of an attached QP should go through the ring. */
bool rp__mapped_delegates(struct mapped_qp *qp, const rp_send_wr *wr, uint32_t length);
/* These surround a request's system call. The first may start delegating, from the next request. */
void rp__mapped_before_process_copy(struct mapped_qp *qp, rp_opcode opcode, uint32_t length);
void rp__mapped_after_process_copy(struct mapped_qp *qp);
/* The transport's `wake_peer`. */
void rp__mapped_on_stall(struct soft_qp *soft);

#endif
