#include "soft/group.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "soft/requester.h"

/* Periods of the progress timer. */
#define PERIOD_SHORTEST_NS RP__NS_PER_MS
#define PERIOD_POLLED_NS (4 * RP__NS_PER_MS)
#define PERIOD_STALLED_NS (16 * RP__NS_PER_MS)
#define TRIM_DELAY_NS (500 * RP__NS_PER_MS)
/* A program that arms a CQ and then polls this often is not about to sleep. */
#define POLLS_THAT_OUTLAST_ARMING 64U

/* ---- Progress ---- */

static void set_poll_state(struct soft_group *group, enum soft_poll_state state)
{
    if (group->poll_state == state)
        return;
    group->poll_state = state;
    atomic_store_explicit(&group->signal->poll_state, state, memory_order_relaxed);
}

static void arm(struct soft_group *group)
{
    set_poll_state(group, group->sleepers != 0 ? SOFT_SLEEPING : SOFT_UNPOLLED);
    group->device->transport->arm_group(group);
}

/* Shows delayed completions, and fails the QPs of broken CQs. True if some are still delayed. */
static bool check_cqs(struct soft_group *group)
{
    bool delaying = false;
    bool broken = false;
    RP__LIST_EACH (node, &group->members[SOFT_MEMBER_CQ]) {
        struct rp__swcq *cq = &RP__CONTAINER(node, struct soft_cq, member.node)->queue;
        delaying |= rp__swcq_release_delayed(cq);
        broken |= rp__swcq_is_broken(cq);
    }
    if (delaying)
        atomic_fetch_or(&group->pending, SOFT_PENDING_CQS);
    if (!broken)
        return delaying;
    RP__LIST_EACH (node, &group->members[SOFT_MEMBER_QP]) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, member.node);
        const rp_qp_attr *attr = &qp->base.attr;
        const rp_cq *cq =
            rp__swcq_is_broken((struct rp__swcq *)attr->send_cq) ? attr->send_cq : attr->recv_cq;
        if (rp__swcq_is_broken((const struct rp__swcq *)cq))
            rp__soft_qp_fail_fatally(qp, rp__cause_of_overrun(cq).text);
    }
    return delaying;
}

static bool check_timeouts(struct soft_group *group)
{
    bool urgent = false;
    RP__LIST_EACH (node, &group->active) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, active_node);
        urgent |= soft_has_outstanding(qp) && rp__soft_check_timeout(qp);
    }
    return urgent;
}

/* True if the progress timer should come back soon. */
static bool do_pending(struct soft_group *group)
{
    const uint32_t others = ~(uint32_t)SOFT_PENDING_WOKEN;
    if ((atomic_load_explicit(&group->pending, memory_order_relaxed) & others) == 0)
        return false;
    const uint32_t pending = atomic_fetch_and(&group->pending, SOFT_PENDING_WOKEN);
    const bool urgent = (pending & SOFT_PENDING_TIMEOUTS) != 0 && check_timeouts(group);
    return ((pending & SOFT_PENDING_CQS) != 0 && check_cqs(group)) || urgent;
}

bool rp__soft_begin_poll(struct soft_group *group)
{
    do_pending(group);
    if (group->waiters != 0 && group->polls_since_armed < POLLS_THAT_OUTLAST_ARMING) {
        group->polls_since_armed++;
        arm(group);
        return false;
    }
    /* If the polling stops, the progress timer arms the group again for those who wait. */
    if (group->waiters != 0)
        soft_keep_timed(group);
    if (group->poll_state != SOFT_POLLING)
        group->next_idle_scan = soft_poll_count(group) + SOFT_POLLS_PER_IDLE_SCAN;
    set_poll_state(group, SOFT_POLLING);
    return true;
}

bool rp__soft_progress(struct soft_group *group)
{
    group->polls_since_armed = 0;
    arm(group);
    return do_pending(group);
}

void rp__soft_progress_qp(struct soft_qp *qp)
{
    struct soft_group *group = soft_group_of(&qp->member);
    rp__soft_activate(qp);
    qp->device->transport->arm_qp(qp);
    if (soft_has_outstanding(qp))
        rp__soft_check_timeout(qp);
    /* The application may have stopped polling long ago, and then only an armed group would hear
     * of the acknowledgement that a blocked request waits for. */
    if (group->poll_state == SOFT_POLLING && soft_has_outstanding(qp))
        arm(group);
}

void rp__soft_activate(struct soft_qp *qp)
{
    if (rp__list_linked(&qp->active_node))
        return;
    qp->idle_scans = 0;
    rp__list_append(&soft_group_of(&qp->member)->active, &qp->active_node);
}

/* ---- The progress timer ----
 *
 * While a group has requests outstanding, the service thread checks every few milliseconds that the
 * application is still polling it, and does its work if not. An idle device has no timer running.
 * It is a timerfd, so that the data path can start it without waking a thread. */

static void set_timer(struct soft_device *device, uint64_t delay_ns)
{
    const struct itimerspec when = {.it_value = rp__timespec(delay_ns)};
    device->timer_period_ns = delay_ns;
    timerfd_settime(device->progress_timer.fd, 0, &when, NULL);
}

/* With `wake_mutex`. */
static void time_group(struct soft_group *group, uint64_t delay_ns)
{
    struct soft_device *device = group->device;
    if (!rp__list_linked(&group->timer_node)) {
        group->polls_at_timer = soft_poll_count(group);
        rp__list_append(&device->timed_groups, &group->timer_node);
    }
    if (device->timer_period_ns == 0 || device->timer_period_ns > 4 * delay_ns)
        set_timer(device, delay_ns);
}

void rp__soft_start_timer(struct soft_group *group)
{
    group->timed = true;
    rp__mutex_take(&group->device->wake_mutex);
    time_group(group, PERIOD_SHORTEST_NS);
    pthread_mutex_unlock(&group->device->wake_mutex);
}

static void trim_later(struct soft_group *group)
{
    struct soft_device *device = group->device;
    if (rp__list_empty(&device->groups_to_trim))
        rp__timer_start(device->base.loop, &device->trim_timer, TRIM_DELAY_NS);
    if (!rp__list_linked(&group->trim_node))
        rp__list_append(&device->groups_to_trim, &group->trim_node);
}

static void on_trim_timer(struct rp__timer *timer)
{
    struct soft_device *device = RP__CONTAINER(timer, struct soft_device, trim_timer);
    RP__LIST_EACH (group_node, &device->groups_to_trim) {
        const struct soft_hold held =
            soft_visit(RP__CONTAINER(group_node, struct soft_group, trim_node));
        bool again = false;
        RP__LIST_EACH (node, &held.group->members[SOFT_MEMBER_QP])
            again |= device->transport->trim(RP__CONTAINER(node, struct soft_qp, member.node));
        soft_unlock(held);
        if (!again)
            rp__list_remove(group_node);
    }
    if (!rp__list_empty(&device->groups_to_trim))
        rp__timer_start(device->base.loop, timer, TRIM_DELAY_NS);
}

/* Returns the longest period that suits the group, or 0 if it needs the timer no more. It is called
 * with `wake_mutex`, which it releases while it works. */
static uint64_t check_on_group(struct soft_group *group)
{
    const uint32_t polls = soft_poll_count(group);
    const uint32_t pending = atomic_fetch_or(&group->pending, SOFT_PENDING_TIMEOUTS);
    const bool polled = polls != group->polls_at_timer;
    group->polls_at_timer = polls;
    if (polled && (pending & SOFT_PENDING_WOKEN) == 0)
        return PERIOD_POLLED_NS;

    pthread_mutex_unlock(&group->device->wake_mutex);
    const struct soft_hold held = soft_visit(group);
    const bool urgent = rp__soft_progress(group);
    group->timed =
        !rp__list_empty(&group->active) || (atomic_load(&group->pending) & SOFT_PENDING_CQS) != 0;
    const uint64_t period_ns = !group->timed ? 0 : urgent ? PERIOD_SHORTEST_NS : PERIOD_STALLED_NS;
    soft_unlock(held);
    rp__mutex_take(&group->device->wake_mutex);
    return period_ns;
}

static void on_progress_timer(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct soft_device *device = RP__CONTAINER(watch, struct soft_device, progress_timer);
    rp__mutex_take(&device->wake_mutex);
    uint64_t period_ns = RP__MAX(2 * device->timer_period_ns, PERIOD_SHORTEST_NS);
    set_timer(device, 0);
    struct rp__list due;
    rp__list_init(&due);
    rp__list_move_all(&device->timed_groups, &due);
    while (!rp__list_empty(&due)) {
        struct soft_group *group = RP__CONTAINER(due.next, struct soft_group, timer_node);
        rp__list_remove(&group->timer_node);
        const uint64_t longest_ns = check_on_group(group);
        if (longest_ns != 0 && !rp__list_linked(&group->timer_node))
            rp__list_append(&device->timed_groups, &group->timer_node);
        if (longest_ns != 0)
            period_ns = RP__MIN(period_ns, longest_ns);
        trim_later(group);
    }
    if (device->timer_period_ns == 0 && !rp__list_empty(&device->timed_groups))
        set_timer(device, period_ns);
    pthread_mutex_unlock(&device->wake_mutex);
}

/* ---- Waking ---- */

void rp__soft_wake_sleepers(struct soft_group_signal *signal)
{
    atomic_fetch_add(&signal->futex, 1);
    rp__futex_wake(&signal->futex);
}

void rp__soft_wake_qp(struct soft_qp *qp, const struct soft_group *own)
{
    struct soft_group *group = soft_group_of(&qp->member);
    if (!rp__list_linked(&qp->woken_node))
        rp__list_append(&group->woken, &qp->woken_node);
    if (group == own)
        return;
    /* The group may have stopped polling since the sender read its state. It would then have missed
     * the news, which the caller has taken. */
    atomic_fetch_or(&group->pending, SOFT_PENDING_WOKEN);
    const uint32_t state = atomic_load(&group->signal->poll_state);
    if (state == SOFT_SLEEPING)
        rp__soft_wake_sleepers(group->signal);
    else if (state != SOFT_POLLING)
        time_group(group, 1);
}

void rp__soft_continue_later(struct soft_qp *qp)
{
    soft_keep_timed(soft_group_of(&qp->member));
    pthread_mutex_lock(&qp->device->wake_mutex);
    rp__soft_wake_qp(qp, NULL);
    pthread_mutex_unlock(&qp->device->wake_mutex);
}

void rp__soft_activate_woken(struct soft_group *group)
{
    if ((atomic_load_explicit(&group->pending, memory_order_relaxed) & SOFT_PENDING_WOKEN) != 0)
        atomic_fetch_and(&group->pending, ~(uint32_t)SOFT_PENDING_WOKEN);
    RP__LIST_EACH (node, &group->woken) {
        rp__list_remove(node);
        rp__soft_activate(RP__CONTAINER(node, struct soft_qp, woken_node));
    }
}

/* ---- Membership ---- */

rp_status rp__soft_groups_open(struct soft_device *device)
{
    rp__list_init(&device->used_groups);
    rp__list_init(&device->spare_groups);
    rp__list_init(&device->groups_to_trim);
    rp__list_init(&device->timed_groups);
    rp__mutex_init(&device->wake_mutex);
    device->trim_timer.fire = on_trim_timer;
    device->progress_timer = (struct rp__watch){
        .fd = rp__fd_adopt(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)),
        .ready = on_progress_timer};
    return device->progress_timer.fd < 0
               ? rp__fail_errno(errno, "cannot create the device's timer")
               : rp__loop_watch(device->base.loop, &device->progress_timer, EPOLLIN);
}

void rp__soft_groups_close(struct soft_device *device)
{
    rp__timer_stop(&device->trim_timer);
    if (device->progress_timer.fd >= 0) {
        rp__loop_unwatch(device->base.loop, &device->progress_timer);
        close(device->progress_timer.fd);
    }
    RP__LIST_EACH (node, &device->spare_groups) {
        struct soft_group *group = RP__CONTAINER(node, struct soft_group, spare_node);
        rp__lock_destroy(&group->lock);
        free(group);
    }
    pthread_mutex_destroy(&device->wake_mutex);
}

struct soft_hold rp__soft_lock_contended(struct soft_member *member)
{
    for (;;) {
        struct soft_group *group = atomic_load(&member->group);
        rp__lock_contended(&group->lock);
        if (!group->used) {
            group->used = true;
            rp__mutex_take(&group->device->wake_mutex);
            rp__list_append(&group->device->used_groups, &group->used_node);
            pthread_mutex_unlock(&group->device->wake_mutex);
        }
        if (atomic_load(&member->group) == group)
            return (struct soft_hold){group, NULL};
        rp__unlock(&group->lock, NULL);
    }
}

/* Passes only through the locks that the data path has taken lately, so idle groups cost nothing. A
 * group leaves `used_groups` with no bias left, and so the next thread to lock it puts it back, and
 * sees through `wake_mutex` whatever was unpublished meanwhile. */
void rp__soft_quiesce(struct soft_device *device)
{
    struct rp__list used;
    rp__list_init(&used);
    rp__mutex_take(&device->wake_mutex);
    rp__list_move_all(&device->used_groups, &used);
    pthread_mutex_unlock(&device->wake_mutex);
    RP__LIST_EACH (node, &used) {
        struct soft_group *group = RP__CONTAINER(node, struct soft_group, used_node);
        /* A group that is being polled stays, so that a caller that has its bias keeps that. */
        const uint32_t polls = soft_poll_count(group);
        if (polls != group->polls_at_quiesce) {
            rp__lock_visit(&group->lock);
        } else {
            rp__lock_revoke(&group->lock);
            group->used = false;
            rp__list_remove(node);
        }
        group->polls_at_quiesce = polls;
        rp__unlock(&group->lock, NULL);
    }
    rp__mutex_take(&device->wake_mutex);
    rp__list_move_all(&used, &device->used_groups);
    pthread_mutex_unlock(&device->wake_mutex);
}

/* A group is freed only with its device, since a thread may be about to lock one that has just
 * merged into another. Core's limits on CQs and SRQs keep the index below SOFT_MAX_GROUPS. */
static rp_status add_spare_group(struct soft_device *device)
{
    struct soft_group *group =
        aligned_alloc(RP__CACHE_LINE, rp__align_up(sizeof *group, RP__CACHE_LINE));
    if (group == NULL)
        return rp__fail_errno(ENOMEM, "cannot create a queue");
    const uint32_t index = device->group_count++;
    *group =
        (struct soft_group){.device = device, .signal = &device->signals[index], .index = index};
    rp__lock_init(&group->lock, false);
    rp__list_init(&group->active);
    rp__list_init(&group->woken);
    for (int kind = 0; kind < SOFT_MEMBER_KINDS; kind++)
        rp__list_init(&group->members[kind]);
    rp__list_append(&device->spare_groups, &group->spare_node);
    return RP_OK;
}

rp_status rp__soft_group_create(struct soft_device *device, struct soft_member *member,
                                enum soft_member_kind kind, bool single_thread)
{
    if (device->sole_group != NULL) {
        rp__soft_group_join(device->sole_group, member, kind);
        return RP_OK;
    }
    const rp_status status =
        rp__list_empty(&device->spare_groups) ? add_spare_group(device) : RP_OK;
    if (status != RP_OK)
        return status;
    struct soft_group *group =
        RP__CONTAINER(device->spare_groups.prev, struct soft_group, spare_node);
    rp__list_remove(&group->spare_node);
    rp__lock_set_single_thread(&group->lock, single_thread);
    rp__soft_group_join(group, member, kind);
    return RP_OK;
}

void rp__soft_group_join(struct soft_group *group, struct soft_member *member,
                         enum soft_member_kind kind)
{
    const struct soft_hold held = soft_visit(group);
    member->group = group;
    rp__list_append(&group->members[kind], &member->node);
    group->member_count++;
    soft_unlock(held);
}

static void make_spare(struct soft_group *group)
{
    group->member_count = 0;
    group->waiters = 0;
    group->sleepers = 0;
    set_poll_state(group, SOFT_UNPOLLED);
    rp__list_append(&group->device->spare_groups, &group->spare_node);
}

void rp__soft_group_leave(struct soft_member *member)
{
    const struct soft_hold held = soft_visit(member->group);
    rp__list_remove(&member->node);
    if (--held.group->member_count == 0)
        make_spare(held.group);
    soft_unlock(held);
}

static void move_members(struct soft_group *from, struct soft_group *to)
{
    struct soft_device *device = from->device;
    rp__mutex_take(&device->wake_mutex);
    for (int kind = 0; kind < SOFT_MEMBER_KINDS; kind++)
        RP__LIST_EACH (node, &from->members[kind])
            RP__CONTAINER(node, struct soft_member, node)->group = to;
    rp__list_move_all(&from->woken, &to->woken);
    pthread_mutex_unlock(&device->wake_mutex);
    RP__LIST_EACH (node, &from->members[SOFT_MEMBER_QP])
        device->transport->publish(RP__CONTAINER(node, struct soft_qp, member.node));
    for (int kind = 0; kind < SOFT_MEMBER_KINDS; kind++)
        rp__list_move_all(&from->members[kind], &to->members[kind]);
    rp__list_move_all(&from->active, &to->active);
}

void rp__soft_group_merge(struct soft_member *a, struct soft_member *b)
{
    if (a->group == b->group)
        return;
    const bool a_is_larger = a->group->member_count >= b->group->member_count;
    struct soft_group *to = a_is_larger ? a->group : b->group;
    struct soft_group *from = a_is_larger ? b->group : a->group;

    const struct soft_hold first = soft_visit(to->index < from->index ? to : from);
    const struct soft_hold second = soft_visit(to->index < from->index ? from : to);
    move_members(from, to);
    to->member_count += from->member_count;
    to->waiters += from->waiters;
    to->sleepers += from->sleepers;
    if (from->sleepers != 0)
        rp__soft_wake_sleepers(from->signal);
    if (rp__list_linked(&from->trim_node))
        trim_later(to);
    make_spare(from);

    atomic_fetch_or(&to->pending, SOFT_PENDING_WOKEN | (from->pending & SOFT_PENDING_CQS));
    rp__soft_progress(to);
    if (from->timed)
        soft_keep_timed(to);
    soft_unlock(second);
    soft_unlock(first);
}

/* ---- CQs ---- */

static void on_cq_changed(struct rp__swcq *cq, uint32_t old_flags)
{
    struct soft_group *group = soft_group_of(&((struct soft_cq *)cq)->member);
    group->waiters += (cq->flags & RP__SWCQ_ARMED) != 0;
    group->waiters -= (old_flags & RP__SWCQ_ARMED) != 0;
    /* A broken CQ's QPs fail later, because one of them is in the middle of its work now. */
    if ((cq->flags & ~old_flags & RP__SWCQ_BROKEN) != 0 || cq->visible != cq->tail) {
        atomic_fetch_or(&group->pending, SOFT_PENDING_CQS);
        soft_keep_timed(group);
    }
}

rp_status rp__soft_cq_create(rp_cq *base)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    struct soft_device *device = soft_device_of(&base->object);
    rp_status status = rp__swcq_init(&cq->queue, on_cq_changed);
    if (status != RP_OK)
        return status;
    rp__swcq_set_delay(&cq->queue, device->impairment.completion_delay_ns);
    status = rp__soft_group_create(device, &cq->member, SOFT_MEMBER_CQ,
                                   (base->flags & RP_CQ_SINGLE_THREAD) != 0);
    if (status != RP_OK)
        rp__swcq_destroy(&cq->queue);
    return status;
}

void rp__soft_cq_destroy(rp_cq *base)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const struct soft_hold held = soft_visit(cq->member.group);
    held.group->waiters -= (cq->queue.flags & RP__SWCQ_ARMED) != 0;
    cq->queue.flags = 0;
    soft_unlock(held);
    rp__soft_group_leave(&cq->member);
    rp__swcq_destroy(&cq->queue);
}

static struct rp__lock *lock_of(struct rp__swcq *cq)
{
    return &soft_group_of(&((struct soft_cq *)cq)->member)->lock;
}

rp_status rp__soft_cq_resize(rp_cq *base, uint32_t depth)
{
    return rp__swcq_resize((struct rp__swcq *)base, depth, lock_of);
}

void rp__soft_cq_break(rp_cq *base)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const struct soft_hold held = soft_visit(cq->member.group);
    rp__swcq_break(&cq->queue);
    rp__soft_progress(held.group);
    soft_unlock(held);
}

rp_status rp__soft_cq_arm(rp_cq *base, rp_arm kind)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const struct soft_hold held = soft_lock(&cq->member);
    rp__swcq_arm(&cq->queue, kind);
    held.group->polls_since_armed = 0;
    arm(held.group);
    soft_unlock(held);
    return RP_OK;
}

/* With the lock, which it releases. */
static void stop_sleeping(struct soft_cq *cq, struct soft_hold held)
{
    rp__swcq_end_sleep(&cq->queue);
    held.group->sleepers--;
    held.group->waiters--;
    rp__soft_begin_poll(held.group);
    soft_unlock(held);
}

static void after_sleep(void *argument)
{
    struct soft_cq *cq = argument;
    stop_sleeping(cq, soft_lock(&cq->member));
}

void rp__soft_cq_sleep(rp_cq *base, uint64_t deadline_ns)
{
    struct soft_cq *cq = (struct soft_cq *)base;
    const struct soft_hold held = soft_lock(&cq->member);
    _Atomic uint32_t *futex = &held.group->signal->futex;
    const uint32_t seen = atomic_load(futex);
    held.group->polls_since_armed = 0;
    held.group->sleepers++;
    held.group->waiters++;
    arm(held.group);
    if (!rp__swcq_begin_sleep(&cq->queue, futex)) {
        stop_sleeping(cq, held);
        return;
    }
    soft_unlock(held);
    rp__sleep_on_futex(futex, seen, deadline_ns, after_sleep, cq);
    after_sleep(cq);
}
