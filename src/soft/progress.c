/* The active set: which QPs a poll looks at, and what the others ask of their peers. */
#include "soft/progress.h"

#include "soft/peer.h"

/* A sweep comes after this many polls, or sooner if they add up to this many looks at a QP. */
#define POLLS_PER_SWEEP 256U
#define LOOKS_PER_SWEEP 8192U
/* An idle QP stays active until looking at it has cost about this many sweeps of one QP. */
#define IDLE_SWEEP_BUDGET 64U
#define SWEEPS_BEFORE_REMINDER 32U
/* Longer than a store takes to leave a peer's core. */
#define LINGER_NS 1500U

static struct soft_qp *active_qp(struct rp__list *node)
{
    return RP__CONTAINER(node, struct soft_qp, active_node);
}

static void announce(struct soft_qp *qp, uint32_t wake)
{
    if (qp->tx.mailbox == NULL || qp->announced == wake)
        return;
    qp->announced = wake;
    atomic_store_explicit(&qp->tx.mailbox->wake, wake, memory_order_relaxed);
}

/* A signalled request matters only to someone who waits; the others hold up later work. */
static bool needs_acks(const struct soft_qp *qp)
{
    const struct soft_send_queue *sq = &qp->sq;
    return sq->sent != sq->tail || qp->tx.fetches != 0 ||
           (soft_domain_of(&qp->member)->watchers != 0 &&
            (int32_t)(sq->signaled_tail - sq->completed) > 0);
}

/* True if the peer was not fencing, and so may publish without seeing this. */
static bool ask_for_bell(struct soft_qp *qp)
{
    const bool unfenced = qp->tx.mailbox != NULL && qp->announced == SOFT_WAKE_NEVER;
    qp->wake_epoch += SOFT_WAKE_EPOCH;
    announce(qp, qp->wake_epoch | SOFT_WAKE_RING | (needs_acks(qp) ? SOFT_WAKE_ON_ACK : 0));
    return unfenced;
}

/* Orders the requests for bells before the last look. The linger is not needed for correctness:
 * it spares a peer that was not fencing the wait for its own tick. */
static void fence_requests(const struct soft_device *device, bool linger)
{
    device->link->flush();
    soft_full_fence();
    if (!linger)
        return;
    for (const uint64_t end = rp__now_ns() + LINGER_NS; rp__now_ns() < end;)
        rp__cpu_relax();
}

void rp__soft_catch_up(struct soft_qp *qp)
{
    if (soft_has_mail(qp))
        rp__soft_receive(qp);
    if (soft_has_outstanding(qp))
        rp__soft_fetch_acks(qp);
}

/* The sender of a long message may have posted it and gone off to compute. */
static void remind_sender(struct soft_qp *qp)
{
    if (qp->rx.awaits_pieces && qp->tx.mailbox != NULL && !soft_peer_may_sleep(qp))
        rp__soft_kick(qp);
    qp->rx.awaits_pieces = false;
}

/* A QP with work outstanding stays active, so that the tick finds it. */
static void look_last(struct soft_qp *qp)
{
    rp__soft_catch_up(qp);
    rp__soft_start_requests(qp);
    remind_sender(qp);
    if (!soft_has_outstanding(qp)) {
        rp__list_remove(&qp->active_node);
        return;
    }
    /* In case the peer went to sleep just as this was published. Once is enough, and more would
     * have two QPs that wait for each other answer every bell with another. */
    if (qp->tx.mailbox != NULL && qp->tx.position != qp->tx.acked &&
        qp->tx.position != qp->tx.rung_at)
        soft_notify(qp, SOFT_NEWS_MESSAGE);
    soft_keep_ticking(soft_domain_of(&qp->member));
}

static void rest(struct soft_qp *qp)
{
    fence_requests(qp->device, ask_for_bell(qp));
    look_last(qp);
}

void rp__soft_activate(struct soft_qp *qp)
{
    if (rp__list_linked(&qp->active_node))
        return;
    qp->idle_sweeps = 0;
    rp__list_append(&soft_domain_of(&qp->member)->active, &qp->active_node);
}

void rp__soft_follow_up(struct soft_qp *qp)
{
    struct soft_domain *domain = soft_domain_of(&qp->member);
    rp__soft_activate(qp);
    if (domain->attention == SOFT_POLLING)
        announce(qp, qp->announced == SOFT_WAKE_NEVER ? SOFT_WAKE_NEVER : SOFT_WAKE_FENCE);
    else if (needs_acks(qp))
        rest(qp);
    if (soft_has_outstanding(qp))
        soft_keep_ticking(domain);
}

static void sweep(struct soft_domain *domain)
{
    uint32_t count = 0;
    RP__LIST_EACH (node, &domain->active)
        count++;
    struct rp__list idle;
    rp__list_init(&idle);
    bool linger = false;
    RP__LIST_EACH (node, &domain->active) {
        struct soft_qp *qp = active_qp(node);
        const uint32_t activity = qp->rx.position + qp->sq.tail;
        const bool quiet = activity == qp->swept_activity && !soft_has_outstanding(qp);
        qp->swept_activity = activity;
        qp->idle_sweeps = quiet ? RP__MIN(qp->idle_sweeps + 1, IDLE_SWEEP_BUDGET) : 0;
        if (qp->idle_sweeps >= SWEEPS_BEFORE_REMINDER)
            remind_sender(qp);
        if (count > 1 && qp->idle_sweeps * count >= IDLE_SWEEP_BUDGET) {
            linger |= ask_for_bell(qp);
            rp__list_remove(node);
            rp__list_append(&idle, node);
        } else {
            announce(qp, SOFT_WAKE_NEVER);
        }
    }
    if (rp__list_empty(&idle))
        return;
    fence_requests(domain->device, linger);
    RP__LIST_EACH (node, &idle) {
        rp__list_remove(node);
        rp__soft_catch_up(active_qp(node));
        remind_sender(active_qp(node));
    }
}

static bool tend_cqs(struct soft_domain *domain)
{
    bool holding = false;
    bool broken = false;
    RP__LIST_EACH (node, &domain->members[SOFT_MEMBER_CQ]) {
        struct soft_cq *cq = RP__CONTAINER(node, struct soft_cq, member.node);
        holding |= rp__soft_cq_release_due(cq);
        broken |= (cq->alerts & SOFT_CQ_BROKEN) != 0;
    }
    if (holding)
        atomic_fetch_or(&domain->chores, SOFT_CHORE_CQS);
    if (!broken)
        return holding;
    RP__LIST_EACH (node, &domain->members[SOFT_MEMBER_QP]) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, member.node);
        const uint32_t alerts = ((struct soft_cq *)qp->base.attr.send_cq)->alerts |
                                ((struct soft_cq *)qp->base.attr.recv_cq)->alerts;
        if ((alerts & SOFT_CQ_BROKEN) != 0)
            rp__soft_qp_fail_fatally(qp);
    }
    return holding;
}

static bool check_clocks(struct soft_domain *domain)
{
    const uint64_t now_ns = rp__now_ns();
    bool urgent = false;
    RP__LIST_EACH (node, &domain->active)
        if (soft_has_outstanding(active_qp(node)))
            urgent |= rp__soft_check_stall(active_qp(node), now_ns);
    return urgent;
}

static bool do_chores(struct soft_domain *domain)
{
    if ((atomic_load_explicit(&domain->chores, memory_order_relaxed) & ~SOFT_CHORE_BELLS) == 0)
        return false;
    const uint32_t chores = atomic_fetch_and(&domain->chores, SOFT_CHORE_BELLS);
    const bool urgent = (chores & SOFT_CHORE_CLOCKS) != 0 && check_clocks(domain);
    return ((chores & SOFT_CHORE_CQS) != 0 && tend_cqs(domain)) || urgent;
}

void rp__soft_settle(struct soft_domain *domain)
{
    /* A bell rung before a peer can see this is answered below; one rung after wakes somebody. */
    soft_set_attention(domain, domain->sleepers != 0 ? SOFT_SLEEPING : SOFT_UNATTENDED);
    soft_full_fence();
    rp__soft_answer_bells(domain);
    if (rp__list_empty(&domain->active))
        return;
    bool linger = false;
    RP__LIST_EACH (node, &domain->active)
        linger |= ask_for_bell(active_qp(node));
    fence_requests(domain->device, linger);
    RP__LIST_EACH (node, &domain->active)
        look_last(active_qp(node));
}

void rp__soft_attend_fully(struct soft_domain *domain)
{
    const uint32_t polls = atomic_load_explicit(&domain->polls, memory_order_relaxed);
    do_chores(domain);
    if (domain->watchers != 0) {
        rp__soft_settle(domain);
        return;
    }
    const bool sweep_due = domain->attention == SOFT_POLLING && polls == domain->next_sweep;
    if (domain->attention != SOFT_POLLING || sweep_due)
        domain->next_sweep = polls + POLLS_PER_SWEEP;
    soft_set_attention(domain, SOFT_POLLING);
    rp__soft_answer_bells(domain);
    soft_walk(domain);
    if (sweep_due)
        sweep(domain);
    uint32_t count = 1;
    RP__LIST_EACH (node, &domain->active) {
        count++;
        if (active_qp(node)->announced >= SOFT_WAKE_RING)
            announce(active_qp(node), SOFT_WAKE_FENCE);
    }
    domain->next_sweep = polls + RP__MIN(domain->next_sweep - polls, LOOKS_PER_SWEEP / count + 2);
}

bool rp__soft_serve(struct soft_domain *domain)
{
    rp__soft_settle(domain);
    return do_chores(domain);
}

void rp__soft_serve_qp(struct soft_qp *qp)
{
    struct soft_domain *domain = soft_domain_of(&qp->member);
    rp__soft_activate(qp);
    rest(qp);
    if (soft_has_outstanding(qp))
        rp__soft_check_stall(qp, rp__now_ns());
    /* The application may have stopped polling long ago, and a blocked request needs its bell. */
    if (domain->attention == SOFT_POLLING && soft_has_outstanding(qp))
        rp__soft_settle(domain);
}
