#include "soft/mapped/doorbell.h"

#include "base/mutex.h"
#include "soft/mapped/control.h"
/* An idle scan comes sooner than usual once the polls add up to this many looks at a QP. */
#define LOOKS_PER_IDLE_SCAN 8192U
/* An idle QP stays active until its idle scans, times the number of active QPs, reach this. */
#define IDLE_SCAN_BUDGET 64U
#define IDLE_SCANS_BEFORE_REMINDER 32U
/* Longer than a store takes to leave a peer's core. */
#define LINGER_NS 1500U
/* The longest that the service thread follows one burst, with the device's mutex held. */
#define BURST_MAX_NS (50 * RP__NS_PER_US)

/* ---- Ringing ---- */

static void send_wake_up(struct mapped_peer *peer, uint32_t qp_num)
{
    rp__mapped_send_lossy(&peer->soft, MAPPED_WAKE_UP, &qp_num, sizeof qp_num);
}

void rp__mapped_wake_peer(struct soft_qp *soft)
{
    send_wake_up(mapped_qp_of(soft)->peer, soft->peer.qp_num);
}

static void set_doorbells(struct mapped_peer *peer, uint32_t qp_num)
{
    const struct rp__link_memory *memory = mapped_device_of(peer->soft.device)->memory;
    struct mapped_control *control = peer->control;
    const uint32_t index = SOFT_QP_INDEX(qp_num);
    atomic_store_explicit(&control->qp_doorbells[index], 1, memory_order_release);
    memory->flush();
    atomic_store_explicit(&control->row_doorbells[index / MAPPED_DOORBELLS_PER_ROW], 1,
                          memory_order_release);
    memory->flush();
    atomic_store_explicit(&control->doorbell, 1, memory_order_release);
    memory->flush();
    mapped_full_fence();
}

void rp__mapped_set_peer_doorbells(struct mapped_qp *qp)
{
    set_doorbells(qp->peer, qp->soft.peer.qp_num);
}

bool rp__mapped_peer_answered(const struct mapped_qp *qp)
{
    return atomic_load(&qp->peer->control->qp_doorbells[SOFT_QP_INDEX(qp->soft.peer.qp_num)]) == 0;
}

static struct soft_group_signal *signal_of(const struct mapped_peer *peer,
                                           const struct mapped_ring *ring)
{
    const uint32_t group = atomic_load_explicit(&ring->group, memory_order_relaxed);
    return &peer->control->groups[group % SOFT_MAX_GROUPS];
}

bool rp__mapped_peer_claims_to_poll(const struct mapped_qp *qp)
{
    return atomic_load(&signal_of(qp->peer, qp->remote)->poll_state) == SOFT_POLLING;
}

bool rp__mapped_would_wake_peer(const struct mapped_qp *qp)
{
    const uint32_t wake = atomic_load_explicit(&qp->ring->wake, memory_order_relaxed);
    return (wake & MAPPED_WAKE_DOORBELL) != 0 && wake != qp->waking.rung &&
           !rp__mapped_peer_claims_to_poll(qp);
}

void rp__mapped_ring(struct mapped_peer *peer, uint32_t qp_num, const struct mapped_ring *ring)
{
    set_doorbells(peer, qp_num);
    struct soft_group_signal *signal = signal_of(peer, ring);
    const uint32_t state = atomic_load_explicit(&signal->poll_state, memory_order_acquire);
    if (state == SOFT_SLEEPING && mapped_device_of(peer->soft.device)->memory->coherent)
        rp__soft_wake_sleepers(signal);
    else if (state != SOFT_POLLING)
        send_wake_up(peer, qp_num);
}

void rp__mapped_notify(struct mapped_qp *qp, enum mapped_news news)
{
    mapped_full_fence();
    const uint32_t wake = atomic_load_explicit(&qp->ring->wake, memory_order_acquire);
    if ((wake & MAPPED_WAKE_DOORBELL) == 0 || wake == qp->waking.rung ||
        (news == MAPPED_NEWS_ACK && (wake & MAPPED_WAKE_ON_ACK) == 0))
        return;
    qp->waking.rung = wake;
    qp->waking.rung_at = qp->soft.tx.position;
    rp__mapped_ring(qp->peer, qp->soft.peer.qp_num, qp->remote);
}

void rp__mapped_doorbell(struct soft_qp *soft)
{
    mapped_notify(mapped_qp_of(soft), MAPPED_NEWS_MESSAGE);
}

/* ---- Answering ---- */

static void ask(struct mapped_qp *qp, uint32_t wake)
{
    if (qp->waking.asked == wake)
        return;
    qp->waking.asked = wake;
    if (qp->remote != NULL)
        atomic_store_explicit(&qp->remote->wake, wake, memory_order_relaxed);
    RP__LIST_EACH (node, &qp->datagrams.inbound)
        atomic_store_explicit(&mapped_ud_memory(node)->wake, wake, memory_order_relaxed);
}

void rp__mapped_set_doorbell(struct mapped_device *device, uint32_t qp_num, struct mapped_qp *qp)
{
    const uint32_t index = SOFT_QP_INDEX(qp_num);
    rp__mutex_take(&device->soft.wake_mutex);
    device->qps[index] = qp;
    device->doorbell_rows = RP__MAX(device->doorbell_rows, index / MAPPED_DOORBELLS_PER_ROW + 1);
    pthread_mutex_unlock(&device->soft.wake_mutex);
}

/* Clears a doorbell before the caller scans what lies below it, or news that arrives during the
 * scan would be missed. */
static bool take(_Atomic uint8_t *doorbell)
{
    if (atomic_load_explicit(doorbell, memory_order_acquire) == 0)
        return false;
    atomic_store_explicit(doorbell, 0, memory_order_relaxed);
    mapped_full_fence();
    return true;
}

static void scan_doorbells(struct mapped_device *device, const struct soft_group *own)
{
    for (uint32_t row = 0; row < device->doorbell_rows; row++) {
        if (!take(&device->control->row_doorbells[row]))
            continue;
        const uint32_t first = row * MAPPED_DOORBELLS_PER_ROW;
        for (uint32_t i = first; i < first + MAPPED_DOORBELLS_PER_ROW; i++)
            if (take(&device->control->qp_doorbells[i]) && device->qps[i] != NULL)
                rp__soft_wake_qp(&device->qps[i]->soft, own);
    }
}

void rp__mapped_answer_doorbells(struct soft_group *group)
{
    struct mapped_device *device = mapped_device_of(group->device);
    if (atomic_load(&device->control->doorbell) == 0 &&
        (atomic_load(&group->pending) & SOFT_PENDING_WOKEN) == 0)
        return;
    rp__mutex_take(&device->soft.wake_mutex);
    if (take(&device->control->doorbell))
        scan_doorbells(device, group);
    rp__soft_activate_woken(group);
    pthread_mutex_unlock(&device->soft.wake_mutex);
}

/* The service thread serves writes faster than a peer posts them. If it slept whenever the ring was
 * empty, the peer would pay for a wake-up every few writes. So it follows a burst until that
 * pauses, or until a message takes a receive, which the application must hear of. Meanwhile the
 * peer need not fence after each write. The caller arms the group again. */
static void follow_burst(struct mapped_qp *qp)
{
    const uint32_t receives = qp->soft.rx.queue->head;
    const uint32_t first_end = mapped_next_slot(qp->in.position);
    rp__soft_qp_catch_up(&qp->soft);
    if (soft_position_reached(first_end, qp->in.position))
        return;
    if (qp->soft.rx.queue->head == receives)
        ask(qp, MAPPED_WAKE_NEVER);
    const uint64_t start_ns = rp__now_ns();
    for (uint64_t now_ns = start_ns, heard_ns = start_ns; qp->soft.rx.queue->head == receives &&
                                                          now_ns - heard_ns < LINGER_NS &&
                                                          now_ns - start_ns < BURST_MAX_NS;) {
        const uint32_t position = qp->in.position;
        rp__soft_qp_catch_up(&qp->soft);
        now_ns = rp__now_ns();
        if (qp->in.position != position)
            heard_ns = now_ns;
    }
}

rp_status rp__mapped_on_wake_up(struct mapped_peer *peer, const struct rp__wire_message *message)
{
    uint32_t qp_num;
    if (!soft_decode(message, &qp_num, sizeof qp_num))
        return rp__soft_malformed(message);
    struct soft_qp *qp = soft_qp_find(peer->soft.device, qp_num);
    if (qp != NULL) {
        const struct soft_hold held = soft_visit(qp->member.group);
        rp__soft_activate(qp);
        follow_burst(mapped_qp_of(qp));
        rp__soft_progress(held.group);
        soft_unlock(held);
    }
    return RP_OK;
}

/* ---- Asking to be woken ---- */

void rp__mapped_cancel_doorbell(struct mapped_qp *qp)
{
    if (qp->waking.asked >= MAPPED_WAKE_DOORBELL)
        ask(qp, MAPPED_WAKE_FENCE);
}

/* True if the peer was not fencing, and so may publish without seeing this request. */
static bool ask_for_doorbell(struct mapped_qp *qp)
{
    const bool unfenced = qp->remote != NULL && qp->waking.asked == MAPPED_WAKE_NEVER;
    qp->waking.epoch += MAPPED_WAKE_EPOCH;
    ask(qp, qp->waking.epoch | MAPPED_WAKE_DOORBELL |
                (soft_needs_acks(&qp->soft) ? MAPPED_WAKE_ON_ACK : 0));
    return unfenced;
}

/* Orders the requests for doorbells before the last look at the rings. Correctness does not need
 * the linger: it spares a peer that was not fencing the wait for its progress timer. */
static void fence_requests(const struct soft_device *device, bool linger)
{
    mapped_device_of(device)->memory->flush();
    mapped_full_fence();
    if (!linger)
        return;
    for (const uint64_t end = rp__now_ns() + LINGER_NS; rp__now_ns() < end;)
        rp__cpu_relax();
}

/* The sender of a message in fragments may have posted it and gone off to compute. */
static void remind_sender(struct mapped_qp *qp)
{
    if (qp->in.mid_message && qp->remote != NULL && !mapped_peer_may_sleep(qp))
        rp__mapped_wake_peer(&qp->soft);
    qp->in.mid_message = false;
}

/* A QP with work outstanding stays active, so that the progress timer finds it. */
static void look_last(struct mapped_qp *qp)
{
    struct soft_qp *soft = &qp->soft;
    rp__soft_qp_catch_up(soft);
    if (soft->sq.started != soft->sq.tail)
        rp__soft_start_requests(soft);
    remind_sender(qp);
    if (!soft_has_outstanding(soft)) {
        rp__list_remove(&soft->active_node);
        return;
    }
    /* The peer may have gone to sleep just as our last message was published. Ring only once for
     * that message, or two QPs that wait for each other would keep answering with doorbells. */
    if (qp->remote != NULL && soft->tx.position != soft->tx.acked &&
        soft->tx.position != qp->waking.rung_at)
        mapped_notify(qp, MAPPED_NEWS_MESSAGE);
    soft_keep_timed(soft_group_of(&soft->member));
}

void rp__mapped_arm_qp(struct soft_qp *soft)
{
    fence_requests(soft->device, ask_for_doorbell(mapped_qp_of(soft)));
    look_last(mapped_qp_of(soft));
}

void rp__mapped_arm_group(struct soft_group *group)
{
    /* The new poll state has been stored. A doorbell that was rung before a peer could see it is
     * answered here, and a peer that rings later wakes somebody. */
    mapped_full_fence();
    rp__mapped_answer_doorbells(group);
    if (rp__list_empty(&group->active))
        return;
    bool linger = false;
    RP__LIST_EACH (node, &group->active)
        linger |= ask_for_doorbell(mapped_active_qp(node));
    fence_requests(group->device, linger);
    RP__LIST_EACH (node, &group->active)
        look_last(mapped_active_qp(node));
}

static void scan_for_idle(struct soft_group *group)
{
    uint32_t count = 0;
    RP__LIST_EACH (node, &group->active)
        count++;
    struct rp__list idle;
    rp__list_init(&idle);
    bool linger = false;
    RP__LIST_EACH (node, &group->active) {
        struct mapped_qp *qp = mapped_active_qp(node);
        struct soft_qp *soft = &qp->soft;
        const uint32_t activity = qp->in.position + qp->datagrams.received + soft->sq.tail;
        const bool quiet = activity == qp->waking.activity_at_scan && !soft_has_outstanding(soft);
        qp->waking.activity_at_scan = activity;
        soft->idle_scans = quiet ? RP__MIN(soft->idle_scans + 1, IDLE_SCAN_BUDGET) : 0;
        if (soft->idle_scans >= IDLE_SCANS_BEFORE_REMINDER)
            remind_sender(qp);
        if (count > 1 && soft->idle_scans * count >= IDLE_SCAN_BUDGET) {
            linger |= ask_for_doorbell(qp);
            rp__list_remove(node);
            rp__list_append(&idle, node);
        } else {
            ask(qp, MAPPED_WAKE_NEVER);
        }
    }
    if (rp__list_empty(&idle))
        return;
    fence_requests(group->device, linger);
    RP__LIST_EACH (node, &idle) {
        rp__list_remove(node);
        rp__soft_qp_catch_up(&mapped_active_qp(node)->soft);
        remind_sender(mapped_active_qp(node));
    }
}

void rp__mapped_review_active(struct soft_group *group)
{
    const uint32_t polls = soft_poll_count(group);
    if (polls == group->next_idle_scan) {
        group->next_idle_scan = polls + SOFT_POLLS_PER_IDLE_SCAN;
        scan_for_idle(group);
    }
    uint32_t count = 1;
    RP__LIST_EACH (node, &group->active) {
        count++;
        rp__mapped_cancel_doorbell(mapped_active_qp(node));
    }
    group->next_idle_scan =
        polls + RP__MIN(group->next_idle_scan - polls, LOOKS_PER_IDLE_SCAN / count + 2);
}
