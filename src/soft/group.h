/* Progress groups, and the CQs that drive them.
 *
 * A group is a set of CQs, SRQs and QPs that refer to one another. Its lock guards the group and
 * all of its members. Creating a QP merges the groups that it touches, so threads that share no
 * queue share no lock. Polling any CQ of a group does the work of all its QPs; while the
 * application is away, the service thread does it. Functions need the group's lock unless they say
 * otherwise. */
#ifndef RP_SOFT_GROUP_H
#define RP_SOFT_GROUP_H

#include <stdalign.h>

#include "base/lock.h"
#include "queue/cq.h"
#include "soft/device.h"

#define SOFT_POLLS_PER_IDLE_SCAN 256U

enum soft_member_kind {
    SOFT_MEMBER_CQ,
    SOFT_MEMBER_SRQ,
    SOFT_MEMBER_QP,
    SOFT_MEMBER_TRANSPORT, /* state of the transport's own that the group's lock guards */
    SOFT_MEMBER_KINDS,
};

struct soft_member {
    _Atomic(struct soft_group *) group;
    struct rp__list node;
};

/* Who looks at a group's QPs, and so what it takes to have a new message noticed. */
enum soft_poll_state {
    SOFT_UNPOLLED, /* nobody: wake the service thread */
    SOFT_POLLING,  /* the application, which will notice by itself */
    SOFT_SLEEPING, /* a thread that waits on `futex` */
};

/* The part of a group that a waker reads. A transport may keep it where peers can see it. */
struct soft_group_signal {
    alignas(RP__CACHE_LINE) _Atomic uint32_t poll_state;
    _Atomic uint32_t futex;
};

/* Work for the next poll, beyond looking at the active QPs. */
enum soft_pending {
    SOFT_PENDING_WOKEN = 0x1,    /* `woken` has QPs */
    SOFT_PENDING_TIMEOUTS = 0x2, /* the progress timer has fired */
    SOFT_PENDING_CQS = 0x4,      /* a CQ has overrun, or holds delayed completions */
};

struct soft_group {
    struct rp__lock lock;
    struct soft_device *device;
    struct soft_group_signal *signal;
    struct rp__list active;  /* the QPs that a poll looks at, including all with work outstanding */
    _Atomic uint32_t polls;  /* tells the progress timer that the application is there */
    uint32_t next_idle_scan; /* the value of `polls` at which the transport drops idle QPs */
    _Atomic uint32_t pending;
    enum soft_poll_state poll_state;
    uint32_t waiters; /* armed CQs and sleeping threads */
    uint32_t sleepers;
    uint32_t polls_since_armed;
    bool timed; /* the progress timer is watching it */
    bool used;  /* it is in the device's `used_groups`, or being taken from there */
    uint32_t polls_at_quiesce;

    /* These change under the device's mutex too. */
    uint32_t index;
    uint32_t member_count;
    struct rp__list members[SOFT_MEMBER_KINDS];
    struct rp__list spare_node;
    struct rp__list trim_node;

    /* Under the device's `wake_mutex` instead. */
    struct rp__list woken; /* idle QPs that have news */
    struct rp__list used_node;
    struct rp__list timer_node;
    uint32_t polls_at_timer;
};

struct soft_cq {
    struct rp__swcq queue;
    struct soft_member member;
    uint32_t polls_without_progress;
};

struct soft_hold {
    struct soft_group *group;
    rp__lock_hold hold;
};

/* The member's group cannot change while its lock, or the device's mutex, is held. */
RP__INLINE struct soft_group *soft_group_of(const struct soft_member *member)
{
    return atomic_load_explicit(&member->group, memory_order_relaxed);
}

/* Takes the lock if this thread has its bias; null otherwise. */
RP__INLINE rp__lock_hold soft_try_biased(struct soft_member *member)
{
    struct soft_group *group = atomic_load_explicit(&member->group, memory_order_acquire);
    rp__lock_hold hold = rp__lock_try_biased(&group->lock);
    /* The group may have merged into another just before its lock was taken. */
    if (hold == NULL || RP__LIKELY(soft_group_of(member) == group))
        return hold;
    rp__unlock_biased(hold);
    return NULL;
}

struct soft_hold rp__soft_lock_contended(struct soft_member *member);

RP__INLINE struct soft_hold soft_lock(struct soft_member *member)
{
    rp__lock_hold hold = soft_try_biased(member);
    if (RP__UNLIKELY(hold == NULL))
        return rp__soft_lock_contended(member);
    return (struct soft_hold){soft_group_of(member), hold};
}

/* Takes the lock for a caller that holds the device's mutex, and earns it no bias. */
static inline struct soft_hold soft_visit(struct soft_group *group)
{
    rp__lock_visit(&group->lock);
    return (struct soft_hold){group, NULL};
}

RP__INLINE void soft_unlock(struct soft_hold held)
{
    rp__unlock(&held.group->lock, held.hold);
}

/* These need the device's mutex, and no group's lock. */

/* Closing is needed after a failed opening too. */
rp_status rp__soft_groups_open(struct soft_device *device);
void rp__soft_groups_close(struct soft_device *device);
/* Makes a group with one member. */
rp_status rp__soft_group_create(struct soft_device *device, struct soft_member *member,
                                enum soft_member_kind kind, bool single_thread);
void rp__soft_group_join(struct soft_group *group, struct soft_member *member,
                         enum soft_member_kind kind);
void rp__soft_group_merge(struct soft_member *a, struct soft_member *b);
void rp__soft_group_leave(struct soft_member *member);
/* Returns once no thread can still be using something that was unpublished before the call. */
void rp__soft_quiesce(struct soft_device *device);

/* Makes polls look at the QP. */
void rp__soft_activate(struct soft_qp *qp);
/* With `wake_mutex` instead: has the QP's group activate it soon, and wakes somebody to do so,
 * unless that group is `own`, the caller's. */
void rp__soft_wake_qp(struct soft_qp *qp, const struct soft_group *own);
/* For a QP that stops in the middle of long work, so that other threads can have the lock: sees
 * that a poll or the service thread continues it. */
void rp__soft_continue_later(struct soft_qp *qp);
/* With `wake_mutex` as well: activates the group's woken QPs. */
void rp__soft_activate_woken(struct soft_group *group);
/* Needs no lock. */
void rp__soft_wake_sleepers(struct soft_group_signal *signal);

/* Starts a poll that is not routine, and does the pending work. False if it has armed the group and
 * done all other work too, because somebody has lately asked for a wake-up. */
bool rp__soft_begin_poll(struct soft_group *group);
/* Does all of the group's work in the application's place, and arms it. True if a request may soon
 * time out. */
bool rp__soft_progress(struct soft_group *group);
/* The same after the service thread has changed something about one QP. */
void rp__soft_progress_qp(struct soft_qp *qp);

void rp__soft_start_timer(struct soft_group *group);

/* Has the service thread check on the group for as long as it has work outstanding. */
RP__INLINE void soft_keep_timed(struct soft_group *group)
{
    if (RP__UNLIKELY(!group->timed))
        rp__soft_start_timer(group);
}

RP__INLINE uint32_t soft_poll_count(const struct soft_group *group)
{
    return atomic_load_explicit(&group->polls, memory_order_relaxed);
}

RP__INLINE void soft_count_poll(struct soft_group *group)
{
    atomic_store_explicit(&group->polls, soft_poll_count(group) + 1, memory_order_relaxed);
}

/* Device operations. The transport's `cq_create` calls the first, and sets `poll`. */
rp_status rp__soft_cq_create(rp_cq *base);
void rp__soft_cq_destroy(rp_cq *base);
rp_status rp__soft_cq_resize(rp_cq *base, uint32_t depth);
rp_status rp__soft_cq_arm(rp_cq *base, rp_arm kind);
void rp__soft_cq_sleep(rp_cq *base, uint64_t deadline_ns);
void rp__soft_cq_break(rp_cq *base);

#endif
