/* Ringing a peer's bells, and answering our own. */
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "soft/peer.h"
#include "soft/progress.h"

void rp__soft_wake_sleepers(struct soft_domain_slot *slot)
{
    atomic_fetch_add(&slot->wakeups, 1);
    syscall(SYS_futex, &slot->wakeups, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void rp__soft_kick(struct soft_qp *qp)
{
    const struct soft_mailbox_note note = {.to_qp = qp->peer.qp_num};
    rp__soft_peer_send_lossy(qp->binding.peer, SOFT_KICK, &note, sizeof note);
}

static void ring(struct soft_qp *qp)
{
    const struct rp__link *link = qp->device->link;
    struct soft_board *board = qp->binding.peer->board;
    const uint32_t index = SOFT_QP_INDEX(qp->peer.qp_num);
    atomic_store_explicit(&board->qp_bells[index], 1, memory_order_release);
    link->flush();
    atomic_store_explicit(&board->group_bells[index / SOFT_BELL_GROUP], 1, memory_order_release);
    link->flush();
    atomic_store_explicit(&board->bell, 1, memory_order_release);
    link->flush();
    soft_full_fence();

    const uint32_t domain = atomic_load_explicit(&qp->tx.mailbox->domain, memory_order_relaxed);
    struct soft_domain_slot *slot = &board->domains[domain % SOFT_MAX_DOMAINS];
    const uint32_t attention = atomic_load_explicit(&slot->attention, memory_order_acquire);
    if (attention == SOFT_SLEEPING && link->coherent)
        rp__soft_wake_sleepers(slot);
    else if (attention != SOFT_POLLING)
        rp__soft_kick(qp);
}

void rp__soft_notify(struct soft_qp *qp, enum soft_news news)
{
    soft_full_fence();
    const uint32_t wake = atomic_load_explicit(&qp->mailbox->wake, memory_order_acquire);
    if ((wake & SOFT_WAKE_RING) == 0 || wake == qp->tx.rung ||
        (news == SOFT_NEWS_ACK && (wake & SOFT_WAKE_ON_ACK) == 0))
        return;
    qp->tx.rung = wake;
    qp->tx.rung_at = qp->tx.position;
    ring(qp);
}

/* Clearing comes before looking, so that a bell rung meanwhile stays rung. */
static bool take(_Atomic uint8_t *bell)
{
    if (atomic_load_explicit(bell, memory_order_acquire) == 0)
        return false;
    atomic_store_explicit(bell, 0, memory_order_relaxed);
    soft_full_fence();
    return true;
}

static void hand_over(struct soft_qp *qp, const struct soft_domain *own)
{
    struct soft_domain *domain = soft_domain_of(&qp->member);
    if (!rp__list_linked(&qp->rung_node))
        rp__list_append(&domain->rung, &qp->rung_node);
    if (domain == own)
        return;
    /* Its owner may have stopped polling since the peer looked, and missed the bell taken here. */
    atomic_fetch_or(&domain->chores, SOFT_CHORE_BELLS);
    const uint32_t attention = atomic_load(&domain->slot->attention);
    if (attention == SOFT_SLEEPING)
        rp__soft_wake_sleepers(domain->slot);
    else if (attention != SOFT_POLLING)
        rp__soft_tick_soon(domain, 1);
}

static void scan(struct soft_device *device, const struct soft_domain *own)
{
    for (uint32_t group = 0; group < device->bell_groups; group++) {
        if (!take(&device->board->group_bells[group]))
            continue;
        for (uint32_t i = group * SOFT_BELL_GROUP; i < (group + 1) * SOFT_BELL_GROUP; i++)
            if (take(&device->board->qp_bells[i]) && device->qps[i] != NULL)
                hand_over(device->qps[i], own);
    }
}

void rp__soft_answer_bells(struct soft_domain *domain)
{
    struct soft_device *device = domain->device;
    if (atomic_load(&device->board->bell) == 0 &&
        (atomic_load(&domain->chores) & SOFT_CHORE_BELLS) == 0)
        return;
    pthread_mutex_lock(&device->bell_mutex);
    if (take(&device->board->bell))
        scan(device, domain);
    if ((atomic_load_explicit(&domain->chores, memory_order_relaxed) & SOFT_CHORE_BELLS) != 0)
        atomic_fetch_and(&domain->chores, ~SOFT_CHORE_BELLS);
    RP__LIST_EACH (node, &domain->rung) {
        rp__list_remove(node);
        rp__soft_activate(RP__CONTAINER(node, struct soft_qp, rung_node));
    }
    pthread_mutex_unlock(&device->bell_mutex);
}
