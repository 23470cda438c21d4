#include "soft/mapped/delegate.h"

#include "soft/mapped/doorbell.h"

/* A program that watches its memory also polls now and then, but not this often in a row. */
#define PROBE_ROUNDS 4
#define PROBE_ROUND_NS 3000U
#define BURST_LEAST 16U
/* In half slots: the traffic that pays for one wake-up, and the most that may be saved up. */
#define WAKE_COST 16U
#define CREDIT_MAX 1024U
/* The system calls between two attempts to delegate are 16, times 2 to the power of `backoff`. */
#define ATTEMPT_PERIOD 16U
/* Copying this much takes as long as a system call does, and so counts as one. */
#define BYTES_PER_CALL (16U << 10)
#define BACKOFF_AFTER_REFUSALS 4U
#define BACKOFF_FOR_STALL 3U
#define BACKOFF_MAX 12U
/* In half slots. This much traffic has saved more time than a stall costs. */
#define RUN_THAT_PAYS 2048U

static bool suits(rp_opcode opcode, uint32_t length)
{
    return length != 0 &&
           (opcode == RP_OP_READ || (opcode == RP_OP_WRITE && length <= MAPPED_MAX_INLINE));
}

static void start(struct mapped_qp *qp)
{
    qp->delegation = (struct mapped_delegation){.on = true,
                                                .backoff = qp->delegation.backoff,
                                                .started_at = qp->soft.tx.position,
                                                .woke_at = qp->soft.tx.position,
                                                .credit = 2 * WAKE_COST};
}

static void stop(struct mapped_qp *qp, uint32_t penalty)
{
    const struct mapped_delegation *old = &qp->delegation;
    const bool paid = qp->soft.tx.position - old->started_at >= RUN_THAT_PAYS;
    qp->delegation = (struct mapped_delegation){
        .backoff = paid ? 0 : RP__MIN(old->backoff + penalty, BACKOFF_MAX)};
}

/* Such a request can only go through the ring, so it need not wait for those before it. A peer in
 * the checking mode shows no rights for memory that its program could unmap. */
static bool is_withheld(const struct mapped_qp *qp, const rp_send_wr *wr)
{
    const struct mapped_key *entry = mapped_peer_key(qp, wr->rkey);
    return (atomic_load_explicit(&entry->access, memory_order_relaxed) &
            soft_right_needed(wr->opcode)) == 0;
}

bool rp__mapped_delegates(struct mapped_qp *qp, const rp_send_wr *wr, uint32_t length)
{
    struct mapped_delegation *delegation = &qp->delegation;
    if (!suits(wr->opcode, length))
        return false;
    if (!mapped_may_delegate(qp, wr->rkey))
        return is_withheld(qp, wr);
    if (RP__LIKELY(!mapped_peer_may_sleep(qp)) || !rp__mapped_would_wake_peer(qp))
        return true;
    const uint32_t traffic = RP__MIN(qp->soft.tx.position - delegation->woke_at, CREDIT_MAX);
    const uint32_t credit = RP__MIN(delegation->credit + traffic, CREDIT_MAX);
    if (credit < WAKE_COST || wr->opcode == RP_OP_READ) {
        stop(qp, 1);
        return false;
    }
    delegation->credit = credit - WAKE_COST;
    delegation->woke_at = qp->soft.tx.position;
    return true;
}

/* A doorbell with no news behind it is harmless, and any poll clears it. */
static bool peer_keeps_polling(struct mapped_qp *qp)
{
    for (int round = 0; round < PROBE_ROUNDS; round++) {
        if (!rp__mapped_peer_claims_to_poll(qp))
            return false;
        rp__mapped_set_peer_doorbells(qp);
        for (const uint64_t end = rp__now_ns() + PROBE_ROUND_NS; !rp__mapped_peer_answered(qp);)
            if (rp__now_ns() >= end)
                return false;
    }
    return true;
}

void rp__mapped_before_process_copy(struct mapped_qp *qp, rp_opcode opcode, uint32_t length)
{
    struct mapped_delegation *delegation = &qp->delegation;
    if (delegation->on || !suits(opcode, length))
        return;
    /* A write that waited for an answer would come at least one of the peer's system calls later.
     */
    const uint64_t now_ns = rp__now_ns();
    const bool follows = opcode == RP_OP_WRITE && 3 * (now_ns - delegation->ended_ns) <
                                                      delegation->ended_ns - delegation->began_ns;
    delegation->began_ns = now_ns;
    delegation->burst = follows ? RP__MIN(delegation->burst + 1, BURST_LEAST) : 0;
    delegation->woken &= follows;
    if (delegation->woken && rp__mapped_peer_answered(qp)) {
        start(qp);
        return;
    }
    delegation->copies += 1 + length / BYTES_PER_CALL;
    if (delegation->copies < ATTEMPT_PERIOD << delegation->backoff)
        return;
    delegation->copies = 0;
    if (peer_keeps_polling(qp)) {
        start(qp);
        return;
    }
    delegation->backoff += delegation->backoff < BACKOFF_AFTER_REFUSALS;
    /* The burst goes on directly until the service thread answers, since it may be stopped. */
    if (delegation->burst == BURST_LEAST && !delegation->woken) {
        rp__mapped_set_peer_doorbells(qp);
        rp__mapped_wake_peer(&qp->soft);
        delegation->woken = true;
    }
}

void rp__mapped_after_process_copy(struct mapped_qp *qp)
{
    qp->delegation.ended_ns = rp__now_ns();
}

/* A send that waits shows only that the peer is busy between its polls. If that ended the
 * delegating, two peers that read from each other would never keep it up, since each one's system
 * call delays the other's sends. */
static bool awaits_delegated(const struct soft_qp *soft)
{
    return soft->tx.fetches != 0 ||
           (soft->sq.started != soft->sq.completed &&
            !soft_needs_receive(rp__sq_entry(&soft->sq, soft->sq.completed)->opcode));
}

void rp__mapped_on_stall(struct soft_qp *soft)
{
    if (mapped_qp_of(soft)->delegation.on && awaits_delegated(soft))
        stop(mapped_qp_of(soft), BACKOFF_FOR_STALL);
    rp__mapped_wake_peer(soft);
}
