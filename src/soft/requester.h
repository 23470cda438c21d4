/* The requester of a connected QP: it starts requests in order, completes them as they are
 * acknowledged, and times them out. It owns the QP's `sq` and `tx`, under the group's lock. */
#ifndef RP_SOFT_REQUESTER_H
#define RP_SOFT_REQUESTER_H

#include "soft/qp.h"

/* The general path of posting is rp__sq_admit() and rp__sq_defer() for each request, and then this.
 * It starts or flushes them, and sees that somebody will finish them. */
void rp__soft_finish_post(struct soft_qp *qp);
/* Two device operations. They take the lock. */
uint32_t rp__soft_sends_held(rp_qp *base);
rp_status rp__soft_post_bind(rp_qp *base, const rp_bind_wr *wr, uint32_t *key);
/* Starts deferred requests, until one has to wait. */
void rp__soft_start_requests(struct soft_qp *qp);
/* Completes the requests before `limit` that `tx.acked` covers. */
void rp__soft_complete_acked(struct soft_qp *qp, uint32_t limit);
/* Fails the oldest request, which the peer has refused with `nak`. That value is checked here.
 * `cause` is the peer's rp__soft_nak_cause(), or empty if the peer sent only the status. */
void rp__soft_take_nak(struct soft_qp *qp, uint32_t nak, const char *cause) RP__COLD;
/* Looks for acknowledgements, wakes a peer that is not looking, and fails a request whose time is
 * up. True if one soon may be. */
bool rp__soft_check_timeout(struct soft_qp *qp);

RP__INLINE bool soft_position_reached(uint32_t position, uint32_t target)
{
    return (int32_t)(position - target) >= 0;
}

RP__INLINE bool soft_awaits_signaled(const struct soft_qp *qp)
{
    return !soft_position_reached(qp->sq.completed, qp->sq.signaled_tail);
}

/* Whether later work is held up until the peer acknowledges something. */
RP__INLINE bool soft_is_held_up(const struct soft_qp *qp)
{
    return qp->sq.started != qp->sq.tail || qp->tx.fetches != 0;
}

/* Whether an acknowledgement is worth a wake-up. A completion is only if somebody waits for it. */
static inline bool soft_needs_acks(const struct soft_qp *qp)
{
    return soft_is_held_up(qp) ||
           (soft_group_of(&qp->member)->waiters != 0 && soft_awaits_signaled(qp));
}

/* Whether the application will look at the QP soon, and the progress timer would if it did not. */
RP__INLINE bool soft_is_being_polled(const struct soft_qp *qp)
{
    const struct soft_group *group = soft_group_of(&qp->member);
    return rp__list_linked(&qp->active_node) && group->timed && group->poll_state == SOFT_POLLING;
}

static inline enum soft_step soft_step_fail(struct soft_qp *qp, rp_wc_status status)
{
    qp->tx.error = status;
    return SOFT_STEP_FAILED;
}

/* False if a request's local buffers fail their checks. */
static inline bool soft_check_buffers(const struct soft_qp *qp, const rp_send_wr *wr,
                                      struct rp__iov *iov)
{
    return rp__iov_of_send(iov, &qp->device->regions, qp->pd, wr);
}

#endif
