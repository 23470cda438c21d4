#include "soft/domain.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "soft/progress.h"

struct soft_hold rp__soft_lock_contended(struct soft_member *member)
{
    for (;;) {
        struct soft_domain *domain = atomic_load(&member->domain);
        rp__lock_contended(&domain->lock);
        if (atomic_load(&member->domain) == domain)
            return (struct soft_hold){domain, NULL};
        rp__unlock(&domain->lock, NULL);
    }
}

rp_status rp__soft_domains_open(struct soft_device *device)
{
    device->domains = rp__soft_pointer_table_new(SOFT_MAX_DOMAINS);
    return device->domains == NULL ? RP_ERR_NO_MEMORY
                                   : rp__soft_ids_init(&device->domain_ids, SOFT_MAX_DOMAINS, 1);
}

void rp__soft_domains_close(struct soft_device *device)
{
    for (uint32_t i = 0; i < device->domain_ids.high_water; i++) {
        if (device->domains[i] != NULL)
            rp__lock_destroy(&device->domains[i]->lock);
        free(device->domains[i]);
    }
    rp__soft_ids_destroy(&device->domain_ids);
    free(device->domains);
}

static struct soft_domain *domain_new(struct soft_device *device, uint32_t index,
                                      bool single_thread)
{
    const size_t size = rp__align_up(sizeof(struct soft_domain), RP__CACHE_LINE);
    struct soft_domain *domain = aligned_alloc(RP__CACHE_LINE, size);
    if (domain == NULL)
        return NULL;
    *domain = (struct soft_domain){.device = device,
                                   .slot = &device->board->domains[index],
                                   .bell = &device->board->bell,
                                   .index = index};
    rp__lock_init(&domain->lock, single_thread);
    rp__list_init(&domain->active);
    rp__list_init(&domain->rung);
    for (int kind = 0; kind < SOFT_MEMBER_KINDS; kind++)
        rp__list_init(&domain->members[kind]);
    return domain;
}

rp_status rp__soft_domain_found(struct soft_device *device, struct soft_member *member,
                                enum soft_member_kind kind, bool single_thread)
{
    uint32_t index;
    if (!rp__soft_ids_take(&device->domain_ids, &index))
        return rp_fail(RP_ERR_LIMIT,
                       "cannot create a queue: the device has %u CQs and SRQs, the limit",
                       SOFT_MAX_DOMAINS);
    if (device->domains[index] == NULL)
        device->domains[index] = domain_new(device, index, single_thread);
    if (device->domains[index] == NULL) {
        rp__soft_ids_give(&device->domain_ids, index);
        return rp__fail_errno(ENOMEM, "cannot create a queue");
    }
    atomic_store(&device->board->domain_count, device->domain_ids.high_water);
    rp__soft_domain_join(device->domains[index], member, kind);
    return RP_OK;
}

void rp__soft_domain_join(struct soft_domain *domain, struct soft_member *member,
                          enum soft_member_kind kind)
{
    const struct soft_hold held = soft_visit(domain);
    member->domain = domain;
    rp__list_append(&domain->members[kind], &member->node);
    domain->member_count++;
    soft_unlock(held);
}

static void retire(struct soft_domain *domain)
{
    domain->member_count = 0;
    domain->watchers = 0;
    domain->sleepers = 0;
    soft_set_attention(domain, SOFT_UNATTENDED);
    rp__soft_ids_give(&domain->device->domain_ids, domain->index);
}

void rp__soft_domain_leave(struct soft_member *member)
{
    const struct soft_hold held = soft_visit(member->domain);
    rp__list_remove(&member->node);
    if (--held.domain->member_count == 0)
        retire(held.domain);
    soft_unlock(held);
}

static void move_members(struct soft_domain *from, struct soft_domain *to)
{
    RP__LIST_EACH (node, &from->members[SOFT_MEMBER_QP]) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, member.node);
        if (qp->mailbox != NULL)
            atomic_store(&qp->mailbox->domain, to->index);
    }
    pthread_mutex_lock(&from->device->bell_mutex);
    for (int kind = 0; kind < SOFT_MEMBER_KINDS; kind++) {
        RP__LIST_EACH (node, &from->members[kind])
            RP__CONTAINER(node, struct soft_member, node)->domain = to;
        rp__list_move_all(&from->members[kind], &to->members[kind]);
    }
    rp__list_move_all(&from->rung, &to->rung);
    pthread_mutex_unlock(&from->device->bell_mutex);
    rp__list_move_all(&from->active, &to->active);
}

void rp__soft_domain_merge(struct soft_member *a, struct soft_member *b)
{
    if (a->domain == b->domain)
        return;
    const bool a_is_larger = a->domain->member_count >= b->domain->member_count;
    struct soft_domain *to = a_is_larger ? a->domain : b->domain;
    struct soft_domain *from = a_is_larger ? b->domain : a->domain;

    const struct soft_hold first = soft_visit(to->index < from->index ? to : from);
    const struct soft_hold second = soft_visit(to->index < from->index ? from : to);
    move_members(from, to);
    to->member_count += from->member_count;
    to->watchers += from->watchers;
    to->sleepers += from->sleepers;
    to->needs_trim |= from->needs_trim;
    if (from->sleepers != 0)
        rp__soft_wake_sleepers(from->slot);
    const bool had_work = from->ticking;
    retire(from);

    atomic_fetch_or(&to->chores, SOFT_CHORE_BELLS | SOFT_CHORE_CQS);
    rp__soft_serve(to);
    if (had_work)
        soft_keep_ticking(to);
    soft_unlock(second);
    soft_unlock(first);
}

void rp__soft_quiesce(struct soft_device *device)
{
    for (uint32_t i = 0; i < device->domain_ids.high_water; i++)
        if (device->domains[i] != NULL && device->domains[i]->member_count != 0)
            soft_unlock(soft_visit(device->domains[i]));
}
