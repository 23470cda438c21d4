#include "soft/cq.h"

#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "soft/progress.h"

static uint32_t now_us(void)
{
    return (uint32_t)(rp__now_ns() / RP__NS_PER_US);
}

void rp__soft_cq_signal(struct soft_cq *cq, bool solicited)
{
    struct soft_domain *domain = soft_domain_of(&cq->member);
    if ((cq->alerts & (solicited ? SOFT_CQ_ARMED : SOFT_CQ_ARMED_ANY)) != 0) {
        cq->alerts &= ~SOFT_CQ_ARMED;
        domain->watchers--;
        rp__flag_set(&cq->flag, true);
    }
    if ((cq->alerts & SOFT_CQ_SLEPT_ON) != 0) {
        cq->alerts &= ~SOFT_CQ_SLEPT_ON;
        rp__soft_wake_sleepers(domain->slot);
    }
}

static void schedule_cq_chore(struct soft_cq *cq)
{
    struct soft_domain *domain = soft_domain_of(&cq->member);
    atomic_fetch_or(&domain->chores, SOFT_CHORE_CQS);
    soft_keep_ticking(domain);
}

void rp__soft_cq_alert(struct soft_cq *cq, bool solicited)
{
    if ((cq->alerts & SOFT_CQ_DELAYING) == 0) {
        cq->visible = ++cq->tail;
        rp__soft_cq_signal(cq, solicited);
        return;
    }
    /* The low bit keeps whether it was solicited. */
    cq->entries[cq->tail++ & cq->mask].private_part.due_us =
        ((now_us() + cq->delay_us + 2) & ~1U) | solicited;
    schedule_cq_chore(cq);
}

bool rp__soft_cq_release_due(struct soft_cq *cq)
{
    while (cq->visible != cq->tail) {
        const uint32_t due_us = cq->entries[cq->visible & cq->mask].private_part.due_us;
        if ((cq->alerts & SOFT_CQ_DELAYING) != 0 && (int32_t)(now_us() - due_us) < 0)
            return true;
        cq->visible++;
        rp__soft_cq_signal(cq, (due_us & 1) != 0);
    }
    return false;
}

void rp__soft_cq_set_delay(struct soft_cq *cq, uint64_t delay_ns)
{
    cq->delay_us = (uint32_t)RP__MIN(delay_ns / RP__NS_PER_US, INT32_MAX / 2);
    cq->alerts = delay_ns != 0 ? cq->alerts | SOFT_CQ_DELAYING : cq->alerts & ~SOFT_CQ_DELAYING;
    rp__soft_cq_release_due(cq);
}

/* Its QPs fail in the next chores, since one of them is in the middle of a step now. */
static void mark_broken(struct soft_cq *cq)
{
    cq->alerts |= SOFT_CQ_BROKEN;
    cq->depth = 0;
    cq->head = cq->visible = cq->tail;
    rp__soft_cq_signal(cq, true);
    schedule_cq_chore(cq);
}

void rp__soft_cq_overrun(struct soft_cq *cq)
{
    if ((cq->alerts & SOFT_CQ_BROKEN) == 0) {
        mark_broken(cq);
        rp__raise_object_event(&cq->base.object, RP_EVENT_CQ_ERR);
    }
}

void rp__soft_cq_break(rp_cq *base)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const struct soft_hold held = soft_visit(cq->member.domain);
    mark_broken(cq);
    rp__soft_serve(held.domain);
    soft_unlock(held);
}

void rp__soft_cq_purge(struct soft_cq *cq, uint32_t qp_num)
{
    const uint32_t visible = cq->visible - cq->head;
    uint32_t kept = cq->head;
    for (uint32_t at = cq->head; at != cq->tail; at++) {
        if (cq->entries[at & cq->mask].wc.qp_num != qp_num)
            cq->entries[kept++ & cq->mask] = cq->entries[at & cq->mask];
        else if (at - cq->head < visible)
            cq->visible--;
    }
    cq->tail = kept;
}

static size_t table_size(uint32_t mask)
{
    return ((size_t)mask + 1) * sizeof(union soft_cqe);
}

rp_status rp__soft_cq_create(rp_cq *base)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    struct soft_device *device = soft_device_of(&base->object);
    cq->depth = base->depth;
    cq->mask = (uint32_t)rp__next_power_of_two(cq->depth) - 1;
    cq->head = cq->visible = cq->tail = SOFT_FIRST_POSITION;
    cq->flag.fd = -1;
    cq->entries = rp__soft_table_new(table_size(cq->mask));
    if (cq->entries == NULL)
        return RP_ERR_NO_MEMORY;
    rp__soft_cq_set_delay(cq, device->impairment.completion_delay_ns);
    base->poll = rp__soft_cq_poll;
    const rp_status status = rp__soft_domain_found(device, &cq->member, SOFT_MEMBER_CQ,
                                                   (base->flags & RP_CQ_SINGLE_THREAD) != 0);
    if (status != RP_OK)
        rp__soft_table_free(cq->entries, table_size(cq->mask));
    return status;
}

void rp__soft_cq_destroy(rp_cq *base)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const struct soft_hold held = soft_visit(cq->member.domain);
    if ((cq->alerts & SOFT_CQ_ARMED) != 0)
        held.domain->watchers--;
    cq->alerts = 0;
    soft_unlock(held);
    rp__soft_domain_leave(&cq->member);
    rp__flag_close(&cq->flag);
    rp__soft_table_free(cq->entries, table_size(cq->mask));
}

static rp_status move_entries(struct soft_cq *cq, uint32_t depth)
{
    if ((cq->alerts & SOFT_CQ_BROKEN) != 0)
        return rp_fail(RP_ERR_OVERRUN, "cannot resize CQ %u: it has overflowed",
                       cq->base.object.id);
    if (cq->tail - cq->head > depth)
        return rp_fail(RP_ERR_BUSY,
                       "cannot resize CQ %u to %u entries: it holds %u; poll them first",
                       cq->base.object.id, depth, cq->tail - cq->head);
    const uint32_t mask = (uint32_t)rp__next_power_of_two(depth) - 1;
    union soft_cqe *entries = rp__soft_table_new(table_size(mask));
    if (entries == NULL)
        return RP_ERR_NO_MEMORY;
    for (uint32_t at = cq->head; at != cq->tail; at++)
        entries[at & mask] = cq->entries[at & cq->mask];
    rp__soft_table_free(cq->entries, table_size(cq->mask));
    cq->entries = entries;
    cq->mask = mask;
    cq->depth = depth;
    cq->base.depth = depth;
    return RP_OK;
}

rp_status rp__soft_cq_resize(rp_cq *base, uint32_t depth)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const struct soft_hold held = soft_visit(cq->member.domain);
    const rp_status status = move_entries(cq, depth);
    soft_unlock(held);
    return status;
}

int rp__soft_cq_open_fd(rp_cq *base)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const rp_status status = rp__flag_open(&cq->flag);
    return status == RP_OK ? cq->flag.fd : status;
}

rp_status rp__soft_cq_arm(rp_cq *base, rp_arm arm)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const struct soft_hold held = soft_lock(&cq->member);
    rp__flag_set(&cq->flag, false);
    if ((cq->alerts & SOFT_CQ_ARMED) == 0)
        held.domain->watchers++;
    cq->alerts |= arm == RP_ARM_ANY ? SOFT_CQ_ARMED_ANY : SOFT_CQ_ARMED_SOLICITED;
    rp__soft_settle(held.domain);
    soft_unlock(held);
    return RP_OK;
}

static bool has_news(const struct soft_cq *cq)
{
    return cq->visible != cq->head || (cq->alerts & SOFT_CQ_BROKEN) != 0 ||
           cq->base.object.device->lost;
}

void rp__soft_cq_sleep(rp_cq *base, uint64_t deadline_ns)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    struct soft_hold held = soft_lock(&cq->member);
    _Atomic uint32_t *word = &held.domain->slot->wakeups;
    const uint32_t seen = atomic_load(word);
    held.domain->sleepers++;
    held.domain->watchers++;
    rp__soft_settle(held.domain);
    if (!has_news(cq)) {
        cq->sleepers++;
        cq->alerts |= SOFT_CQ_SLEPT_ON;
        soft_unlock(held);
        const struct timespec deadline = rp__timespec(deadline_ns);
        syscall(SYS_futex, word, FUTEX_WAIT_BITSET, seen,
                deadline_ns == RP__NEVER ? NULL : &deadline, NULL, FUTEX_BITSET_MATCH_ANY);
        held = soft_lock(&cq->member);
        if (--cq->sleepers == 0)
            cq->alerts &= ~SOFT_CQ_SLEPT_ON;
    }
    held.domain->sleepers--;
    held.domain->watchers--;
    rp__soft_attend_fully(held.domain);
    soft_unlock(held);
}
