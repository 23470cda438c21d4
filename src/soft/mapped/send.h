/* The sending half of a QP: posting, the protocols through the peer's ring, direct access to its
 * memory, and acknowledgements. It owns the QP's `out` and `fragments`, under the group's lock. */
#ifndef RP_SOFT_MAPPED_SEND_H
#define RP_SOFT_MAPPED_SEND_H

#include "soft/mapped/qp.h"

/* Reading the peer's `consumed` takes that cache line from it. So a QP that nobody waits for, or
 * that expects a reply to carry the acknowledgement, first lets this many polls pass. */
#define MAPPED_POLLS_PER_ACK_FETCH 256U

/* A connected QP's `post_send`. It takes the lock. */
rp_status rp__mapped_post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                               uint32_t *posted);

/* Entries of the transport's table. */
enum soft_step rp__mapped_transmit(struct soft_qp *soft, const rp_send_wr *wr, uint32_t length);
void rp__mapped_fetch_acks(struct soft_qp *soft);
bool rp__mapped_trim(struct soft_qp *soft);

/* One poll's worth of work on a QP for which mapped_sender_is_due() is true. */
void rp__mapped_advance(struct mapped_qp *qp);
/* Completes what the peer has acknowledged up to `acked`, which is new and plausible. */
void rp__mapped_retire(struct mapped_qp *qp, uint32_t acked);

/* Whether this poll should look for the QP's acknowledgements. If not, it counts the poll. */
RP__INLINE bool mapped_sender_is_due(struct mapped_qp *qp)
{
    if (!soft_has_outstanding(&qp->soft))
        return false;
    if ((!qp->out.expects_reply && soft_awaits_signaled(&qp->soft)) || soft_is_held_up(&qp->soft) ||
        qp->out.polls_without_ack >= MAPPED_POLLS_PER_ACK_FETCH)
        return true;
    qp->out.polls_without_ack++;
    return false;
}

/* Takes an acknowledgement from the peer, which may be stale or invented. */
RP__INLINE void mapped_take_ack(struct mapped_qp *qp, uint32_t ack)
{
    const struct soft_requester *tx = &qp->soft.tx;
    if (ack != tx->acked && ack - tx->acked <= tx->position - tx->acked)
        rp__mapped_retire(qp, ack);
}

/* The same without a call, if `ack` covers everything posted and none of that needs a completion or
 * holds a fragment. False, with nothing done, in any other case. */
RP__INLINE bool mapped_take_silent_ack(struct mapped_qp *qp, uint32_t ack)
{
    struct rp__sq *sq = &qp->soft.sq;
    const uint32_t tail = sq->tail;
    if (ack != qp->soft.tx.position || sq->started != tail ||
        qp->out.fragment_head != qp->out.fragment_tail || soft_awaits_signaled(&qp->soft))
        return false;
    qp->soft.tx.acked = ack;
    qp->out.polls_without_ack = 0;
    sq->completed = sq->signaled_tail = tail;
    return true;
}

#endif
