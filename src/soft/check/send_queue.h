/* A QP's send queue in the checking mode: its requests, from their post until a polled completion
 * has finished them. rp__check_lock guards it, and the send CQ's lock also guards `released`. */
#ifndef RP_SOFT_CHECK_SEND_QUEUE_H
#define RP_SOFT_CHECK_SEND_QUEUE_H

#include "soft/check/ring.h"
#include "soft/qp.h"

struct check_sq {
    struct soft_qp *soft;
    rp_status (*post_send)(rp_qp *qp, const rp_send_wr *wrs, uint32_t count, uint32_t *posted);
    /* A request passes from `held` to `ring.posted`, and from there to `answered` if the peer sends
     * something before the request's completion is polled. */
    struct rp__list held;
    struct check_ring ring;
    struct rp__list answered;
    uint32_t released;      /* slots before this are free */
    uint32_t signaled_tail; /* just past the last signalled request */
    uint32_t last_fence;
    _Atomic uint32_t peer_writes;
};

/* While the QP still has the transport's post function. */
void rp__check_sq_init(struct check_sq *sq, struct soft_qp *soft);
/* Forgets every request. */
void rp__check_sq_clear(struct check_sq *sq);

/* These two hold the request, so that the transport does not see it yet. */
rp_status rp__check_sq_post(struct check_sq *sq, struct rp__site *site, const rp_send_wr *wr);
rp_status rp__check_sq_post_bind(struct check_sq *sq, struct rp__site *site, const rp_bind_wr *wr,
                                 uint32_t key);
/* Hands held requests to the transport, up to one that waits for a read. `unprompted` says that no
 * poll caused that. */
void rp__check_sq_start(struct check_sq *sq, bool unprompted);
/* With the device's mutex, for a queue whose first held request waits for a read. False if it has
 * to go on waiting. */
bool rp__check_sq_pass_fence(struct check_sq *sq);

/* In these two, `limit` is the position up to which the transport has freed slots. */

/* Finishes the requests of a successful completion. False if the memory of one is gone. */
bool rp__check_sq_match(struct check_sq *sq, uint32_t limit);
/* False if no request has the failed completion's id. */
bool rp__check_sq_match_failure(struct check_sq *sq, const rp_wc *wc, uint32_t limit);
/* A message from the peer has been polled. */
void rp__check_sq_take_answer(struct check_sq *sq);

/* A peer's write or atomic has reached the QP. Needs no lock. */
static inline void check_sq_count_answer(struct check_sq *sq)
{
    sq->peer_writes++;
}

static inline uint32_t check_sq_held_count(const struct check_sq *sq)
{
    return rp__list_empty(&sq->held) ? 0
                                     : sq->ring.tail - check_request_at(sq->held.next)->position;
}

static inline uint32_t check_sq_slots_taken(const struct check_sq *sq)
{
    return sq->ring.tail - sq->released;
}

/* Limits that no request is before, and that every request is before. */
static inline uint32_t check_sq_limit_for_none(const struct check_sq *sq)
{
    return sq->released - sq->soft->base.attr.send_depth;
}

static inline uint32_t check_sq_limit_for_all(const struct check_sq *sq)
{
    return sq->ring.tail;
}

/* After a poll of the send CQ: frees the slots that the transport has, and returns their limit. */
static inline uint32_t check_sq_release(struct check_sq *sq)
{
    return sq->released = sq->soft->sq.released;
}

#endif
