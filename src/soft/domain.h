/* A domain is a set of CQs, SRQs and QPs that refer to one another, under one lock. Creating a QP
 * merges the domains it touches, so threads that share nothing never meet. Polling any CQ of a
 * domain does the work of all its QPs. */
#ifndef RP_SOFT_DOMAIN_H
#define RP_SOFT_DOMAIN_H

#include "base/lock.h"
#include "soft/device.h"

enum soft_member_kind { SOFT_MEMBER_CQ, SOFT_MEMBER_SRQ, SOFT_MEMBER_QP, SOFT_MEMBER_KINDS };

struct soft_member {
    _Atomic(struct soft_domain *) domain;
    struct rp__list node;
};

/* Reasons for the next poll to do more than walk the active QPs. */
#define SOFT_CHORE_BELLS 0x1U  /* `rung` has QPs */
#define SOFT_CHORE_CLOCKS 0x2U /* check for stalls and timeouts */
#define SOFT_CHORE_CQS 0x4U    /* a CQ has overrun, or holds completions back */

struct soft_domain {
    struct rp__lock lock;
    struct soft_device *device;
    struct soft_domain_slot *slot;
    const _Atomic uint8_t *bell; /* the board's */
    struct rp__list active;      /* the QPs that a poll looks at; the rest have their bells */
    _Atomic uint32_t polls;      /* tells the tick that the application is there */
    uint32_t next_sweep;
    _Atomic uint32_t chores;
    enum soft_attention attention;
    uint32_t watchers; /* armed CQs and sleeping threads */
    uint32_t sleepers;
    bool ticking;

    bool needs_trim; /* under the device's mutex */
    uint32_t index;
    uint32_t member_count;
    struct rp__list members[SOFT_MEMBER_KINDS];

    /* Under the device's bell mutex. */
    struct rp__list rung;
    struct rp__list tick_node;
    uint32_t polls_at_tick;
};

struct soft_hold {
    struct soft_domain *domain;
    rp__lock_hold hold;
};

struct soft_hold rp__soft_lock_contended(struct soft_member *member);

/* Null unless this thread has the bias. */
RP__INLINE rp__lock_hold soft_try_biased(struct soft_member *member)
{
    struct soft_domain *domain = atomic_load_explicit(&member->domain, memory_order_acquire);
    rp__lock_hold hold = rp__lock_try_biased(&domain->lock);
    /* It may have merged into another just before the lock was taken. */
    if (hold == NULL ||
        RP__LIKELY(atomic_load_explicit(&member->domain, memory_order_relaxed) == domain))
        return hold;
    rp__unlock_biased(hold);
    return NULL;
}

RP__INLINE struct soft_hold soft_lock(struct soft_member *member)
{
    rp__lock_hold hold = soft_try_biased(member);
    if (RP__UNLIKELY(hold == NULL))
        return rp__soft_lock_contended(member);
    return (struct soft_hold){atomic_load_explicit(&member->domain, memory_order_relaxed), hold};
}

RP__INLINE void soft_unlock(struct soft_hold held)
{
    rp__unlock(&held.domain->lock, held.hold);
}

/* For those who hold the device's mutex, under which domains do not merge. */
static inline struct soft_hold soft_visit(struct soft_domain *domain)
{
    rp__lock_visit(&domain->lock);
    return (struct soft_hold){domain, NULL};
}

/* With the lock held. */
RP__INLINE struct soft_domain *soft_domain_of(const struct soft_member *member)
{
    return atomic_load_explicit(&member->domain, memory_order_relaxed);
}

/* These need the device's mutex, and no domain's lock. */
rp_status rp__soft_domains_open(struct soft_device *device);
void rp__soft_domains_close(struct soft_device *device);
rp_status rp__soft_domain_found(struct soft_device *device, struct soft_member *member,
                                enum soft_member_kind kind, bool single_thread);
void rp__soft_domain_join(struct soft_domain *domain, struct soft_member *member,
                          enum soft_member_kind kind);
void rp__soft_domain_merge(struct soft_member *a, struct soft_member *b);
void rp__soft_domain_leave(struct soft_member *member);
/* Returns once no thread can still be using something that was unpublished before the call. */
void rp__soft_quiesce(struct soft_device *device);

#endif
