#include "soft/check/queue.h"

#include <inttypes.h>

#include "base/sparse.h"
#include "core/device.h"
#include "core/qp.h"
#include "soft/check/hold.h"
#include "soft/check/receive_queue.h"
#include "soft/check/report.h"
#include "soft/check/site.h"

#define QP_TABLE_SIZE (SOFT_MAX_QPS * sizeof(struct check_qp *))

struct check_cq {
    struct rp__site *site;
    int (*poll)(rp_cq *cq, rp_wc *wcs, int max);
    /* Held from the transport's poll until its completions have been matched, to keep their order.
     * It also guards the slots that are free in the send queues that complete here, and `excused`.
     */
    struct rp__lock lock;
    bool excused;    /* it was broken on purpose */
    uint64_t demand; /* the depths of its QPs' own queues; under the device's mutex */
};

struct check_qp {
    struct rp__site *site;
    struct soft_qp *soft;
    struct check_device *device;
    struct check_sq sq;
    struct check_hold hold;
    struct check_rq rq;
    _Atomic bool failed; /* a completion has been turned into a failure */
    bool resetting;      /* the transport's positions are not to be read */
};

static struct check_qp *qp_of(const rp_qp *qp)
{
    return CHECK_STATE(struct check_qp, qp);
}

static struct check_cq *cq_of(const rp_cq *cq)
{
    return CHECK_STATE(struct check_cq, cq);
}

/* ---- Posting ---- */

static rp_status post_send(rp_qp *base, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct check_qp *qp = qp_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    struct rp__site *site = rp__site_here(__builtin_return_address(0));
    rp_status status = RP_OK;
    uint32_t taken = 0;
    while (taken < count && (status = rp__check_sq_post(&qp->sq, site, &wrs[taken])) == RP_OK)
        taken++;
    if (taken != 0)
        rp__check_hold_back(&qp->hold);
    rp__unlock(&rp__check_lock, hold);
    if (posted != NULL)
        *posted = taken;
    return status;
}

// NOLINTNEXTLINE(readability-non-const-parameter): other backends write the key
static rp_status post_bind(rp_qp *base, const rp_bind_wr *wr, uint32_t *key)
{
    struct check_qp *qp = qp_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    const rp_status status =
        rp__check_sq_post_bind(&qp->sq, rp__site_here(__builtin_return_address(0)), wr, *key);
    if (status == RP_OK)
        rp__check_hold_back(&qp->hold);
    rp__unlock(&rp__check_lock, hold);
    return status;
}

static rp_status post_recv(rp_qp *base, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    struct rp__site *site = rp__site_here(__builtin_return_address(0));
    rp_status status = RP_OK;
    uint32_t taken = 0;
    while (taken < count &&
           (status = rp__check_rq_post(&qp_of(base)->rq, site, &wrs[taken])) == RP_OK)
        taken++;
    rp__unlock(&rp__check_lock, hold);
    if (posted != NULL)
        *posted = taken;
    return status;
}

/* ---- Completions ---- */

/* The positions up to which the transport has freed the slots of a QP's queues. */
struct check_limits {
    uint32_t sends;
    uint32_t receives;
};

/* A failed completion does not say which queue it is from. False if the memory of a request
 * is gone. */
static bool match(struct check_qp *qp, rp_wc *wc, struct check_limits limits)
{
    const bool succeeded = wc->status == RP_WC_SUCCESS;
    const bool received = succeeded && wc->opcode >= RP_WC_RECV;
    struct check_request *shared =
        received || !succeeded ? rp__check_srq_find(qp->device, wc->id) : NULL;
    if (received)
        rp__check_sq_take_answer(&qp->sq);
    if (shared != NULL)
        return rp__check_srq_match(qp->device, shared, wc);
    if (succeeded)
        return received ? rp__check_rq_match(&qp->rq, wc, limits.receives)
                        : rp__check_sq_match(&qp->sq, limits.sends);
    return rp__check_sq_match_failure(&qp->sq, wc, limits.sends) ||
           rp__check_rq_match(&qp->rq, wc, limits.receives);
}

/* The first request whose memory is gone fails, and flushes all that follow. False for that one. */
static bool settle(struct check_qp *qp, rp_wc *wc, struct check_limits limits)
{
    const bool flushes = qp->failed;
    if (match(qp, wc, limits) && !flushes)
        return true;
    qp->failed = true;
    /* A CQE's reserved bytes are in use while it waits. */
    const rp_wc failure = {.id = wc->id,
                           .status = flushes ? RP_WC_FLUSH_ERR : RP_WC_LOC_PROT_ERR,
                           .qp_num = wc->qp_num};
    memcpy(wc, &failure, RP__WC_PUBLIC_BYTES);
    return flushes;
}

static struct check_qp *find_qp(const struct check_device *device, uint32_t number)
{
    struct check_qp *qp = device->qps[SOFT_QP_INDEX(number)];
    return qp != NULL && qp->soft->base.core.number == number ? qp : NULL;
}

/* After a poll of `cq`. A queue that completes elsewhere gets a limit that no request is before. */
static struct check_limits limits_after_poll(struct check_qp *qp, const rp_cq *cq)
{
    const rp_qp_attr *attr = &qp->soft->base.attr;
    struct check_limits limits = {check_sq_limit_for_all(&qp->sq), check_rq_limit_for_all(&qp->rq)};
    if (cq != attr->send_cq)
        limits.sends = check_sq_limit_for_none(&qp->sq);
    else if (!qp->resetting)
        limits.sends = check_sq_release(&qp->sq);
    if (cq != attr->recv_cq)
        limits.receives = check_rq_limit_for_none(&qp->rq);
    else if (!qp->resetting)
        limits.receives = qp->soft->rq.released;
    return limits;
}

/* False if it has turned one of them into a failure. */
static bool match_polled(rp_cq *cq, rp_wc *wcs, int count)
{
    const struct check_device *device = check_device_of(&cq->object);
    bool intact = true;
    bool failures = false;
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    for (rp_wc *wc = wcs; wc != wcs + count; wc++) {
        struct check_qp *qp = find_qp(device, wc->qp_num);
        failures |= wc->status != RP_WC_SUCCESS;
        if (qp != NULL)
            intact &= settle(qp, wc, limits_after_poll(qp, cq));
    }
    for (int i = 0; failures && i < count; i++) {
        struct check_qp *qp = find_qp(device, wcs[i].qp_num);
        if (qp != NULL && !qp->resetting)
            rp__check_rq_match(&qp->rq, NULL, limits_after_poll(qp, cq).receives);
    }
    rp__unlock(&rp__check_lock, hold);
    return intact;
}

/* The transport knows nothing of a failure that was found here, so its QP is still running. */
RP__COLD static void fail_qps(rp_device *device, const rp_wc *wcs, int count)
{
    rp__cancel_defer();
    rp__mutex_lock(&device->mutex);
    for (int i = 0; i < count; i++) {
        struct soft_qp *qp = soft_qp_find((struct soft_device *)device, wcs[i].qp_num);
        if (qp != NULL && rp__list_linked(&qp->base.object.node) && qp_of(&qp->base)->failed)
            rp__qp_fail(&qp->base);
    }
    rp__mutex_unlock(&device->mutex);
    rp__cancel_allow();
}

static void report_overrun(rp_cq *base)
{
    const struct check_cq *cq = cq_of(base);
    if (!cq->excused)
        rp__report(RP__MISTAKE_CQ_OVERRUN, "Created", cq->site,
                   "CQ %u overflowed its depth of %u, so it and its QPs have failed",
                   base->object.id, (uint32_t)base->depth);
}

static int poll_cq(rp_cq *base, rp_wc *wcs, int max)
{
    struct check_cq *cq = cq_of(base);
    if (rp__check_holds_requests())
        rp__check_count_poll();
    rp__lock_hold hold = rp__lock(&cq->lock);
    const int count = cq->poll(base, wcs, max);
    const bool intact = count <= 0 || match_polled(base, wcs, count);
    if (count == RP_ERR_OVERRUN)
        report_overrun(base);
    rp__unlock(&cq->lock, hold);
    if (!intact)
        fail_qps(base->object.device, wcs, count);
    return count;
}

/* ---- CQs ---- */

static rp_status cq_create(rp_cq *base)
{
    struct check_cq *cq = cq_of(base);
    RP__TRY(check_device_of(&base->object)->inner->cq_create(base));
    cq->site = rp__site_of_creation(__builtin_return_address(0));
    cq->poll = base->poll;
    base->poll = poll_cq;
    rp__lock_init(&cq->lock, false);
    return RP_OK;
}

static void cq_destroy(rp_cq *base)
{
    if (rp__swcq_is_broken((struct rp__swcq *)base))
        report_overrun(base);
    rp__lock_destroy(&cq_of(base)->lock);
    check_device_of(&base->object)->inner->cq_destroy(base);
}

static void cq_break(rp_cq *base)
{
    struct check_cq *cq = cq_of(base);
    rp__lock_visit(&cq->lock);
    cq->excused = true;
    rp__unlock(&cq->lock, NULL);
    check_device_of(&base->object)->inner->cq_break(base);
}

static rp_status cq_arm(rp_cq *base, rp_arm arm)
{
    /* Arm first, so that the completions of the requests that start now fire the CQ. */
    const rp_status status = check_device_of(&base->object)->inner->cq_arm(base, arm);
    rp__check_start_held();
    return status;
}

static void cq_sleep(rp_cq *base, uint64_t deadline_ns)
{
    rp__check_start_held();
    check_device_of(&base->object)->inner->cq_sleep(base, deadline_ns);
}

/* ---- QPs ---- */

static void lock_queues(const rp_qp_attr *attr)
{
    const bool send_first = (uintptr_t)attr->send_cq < (uintptr_t)attr->recv_cq;
    rp__lock_visit(&cq_of(send_first ? attr->send_cq : attr->recv_cq)->lock);
    if (attr->recv_cq != attr->send_cq)
        rp__lock_visit(&cq_of(send_first ? attr->recv_cq : attr->send_cq)->lock);
    rp__lock_visit(&rp__check_lock);
}

static void unlock_queues(const rp_qp_attr *attr)
{
    rp__unlock(&rp__check_lock, NULL);
    if (attr->recv_cq != attr->send_cq)
        rp__unlock(&cq_of(attr->recv_cq)->lock, NULL);
    rp__unlock(&cq_of(attr->send_cq)->lock, NULL);
}

static void begin_reset(struct check_qp *qp)
{
    lock_queues(&qp->soft->base.attr);
    rp__check_hold_start(&qp->hold);
    rp__check_hold_cancel(&qp->hold);
    qp->resetting = true;
    unlock_queues(&qp->soft->base.attr);
}

static void end_reset(struct check_qp *qp, bool destroyed)
{
    const rp_qp *base = &qp->soft->base;
    lock_queues(&base->attr);
    rp__check_hold_cancel(&qp->hold);
    rp__check_sq_clear(&qp->sq);
    rp__check_rq_clear(&qp->rq);
    qp->failed = qp->resetting = false;
    if (destroyed && qp->device->qps[SOFT_QP_INDEX(base->core.number)] == qp)
        qp->device->qps[SOFT_QP_INDEX(base->core.number)] = NULL;
    unlock_queues(&base->attr);
}

static void count_demand(const rp_qp_attr *attr, int64_t sign)
{
    cq_of(attr->send_cq)->demand += (uint64_t)(sign * attr->send_depth);
    cq_of(attr->recv_cq)->demand += (uint64_t)(attr->srq == NULL ? sign * attr->recv_depth : 0);
}

static void judge_depth(const rp_qp *qp, const rp_cq *cq)
{
    const uint64_t needed =
        cq_of(cq)->demand +
        (qp->attr.srq != NULL && cq == qp->attr.recv_cq ? qp->attr.srq->depth : 0);
    if (needed > cq->depth)
        rp__report(RP__MISTAKE_SMALL_CQ, "Created", qp_of(qp)->site,
                   "QP %u: CQ %u has a depth of %u, but its QPs can have %" PRIu64
                   " requests outstanding, and an error completes them all at once",
                   qp->local.qp_num, cq->object.id, (uint32_t)cq->depth, needed);
}

static rp_status qp_create(rp_qp *base)
{
    struct check_device *device = check_device_of(&base->object);
    struct check_qp *qp = qp_of(base);
    RP__TRY(device->inner->qp_create(base));
    *qp = (struct check_qp){.site = rp__site_of_creation(__builtin_return_address(0)),
                            .soft = (struct soft_qp *)base,
                            .device = device};
    rp__check_sq_init(&qp->sq, qp->soft);
    rp__check_hold_init(&qp->hold, &qp->sq, base);
    rp__check_rq_init(&qp->rq, base);
    base->post_send = post_send;
    base->post_recv = post_recv;
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    device->qps[SOFT_QP_INDEX(base->local.qp_num)] = qp;
    rp__unlock(&rp__check_lock, hold);
    count_demand(&base->attr, 1);
    return RP_OK;
}

static void qp_destroy(rp_qp *base)
{
    struct check_qp *qp = qp_of(base);
    begin_reset(qp);
    qp->device->inner->qp_destroy(base);
    end_reset(qp, true);
    count_demand(&base->attr, -1);
}

static void start_own(struct check_qp *qp)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    rp__check_hold_start(&qp->hold);
    rp__unlock(&rp__check_lock, hold);
}

/* Requests meet the state that they were posted in. */
static rp_status qp_modify(rp_qp *base, struct rp__transition *transition)
{
    struct check_qp *qp = qp_of(base);
    /* Not at creation, since libraries make QPs that they never use to learn the device's limits.
     */
    if (transition->to == RP_QP_INIT) {
        judge_depth(base, base->attr.send_cq);
        judge_depth(base, base->attr.recv_cq);
    }
    if (transition->to == RP_QP_RESET)
        begin_reset(qp);
    else
        start_own(qp);
    const rp_status status = qp->device->inner->qp_modify(base, transition);
    if (transition->to == RP_QP_RESET)
        end_reset(qp, false);
    else if (transition->to == RP_QP_ERROR)
        start_own(qp);
    return status;
}

static void disconnect(rp_qp *base)
{
    start_own(qp_of(base));
    qp_of(base)->device->inner->disconnect(base);
}

/* Matches the QP's completions where they wait. Each records its queue's limit. */
static void match_waiting(struct check_qp *qp, rp_cq *base)
{
    const struct rp__swcq *cq = (struct rp__swcq *)base;
    for (uint32_t at = cq->head; at != cq->tail; at++) {
        union rp__cqe *cqe = &cq->entries[at & cq->mask];
        if (cqe->wc.qp_num != qp->soft->base.core.number || rp__swcq_is_purged(cq, at))
            continue;
        struct check_limits limits = {check_sq_limit_for_none(&qp->sq),
                                      check_rq_limit_for_none(&qp->rq)};
        *(cqe->private_part.released == &qp->soft->sq.released ? &limits.sends : &limits.receives) =
            cqe->private_part.release_to;
        settle(qp, &cqe->wc, limits);
    }
}

/* A drained QP touches no buffer, so its data cannot wait for the poll. */
static rp_status qp_drain(rp_qp *base, uint64_t deadline_ns)
{
    struct check_qp *qp = qp_of(base);
    rp__device_relock(base->object.device);
    start_own(qp);
    rp__device_unlock(base->object.device);
    if (qp->device->inner->qp_drain != NULL)
        RP__TRY(qp->device->inner->qp_drain(base, deadline_ns));
    rp__device_relock(base->object.device);
    lock_queues(&base->attr);
    const struct soft_hold held = soft_visit(qp->soft->member.group);
    match_waiting(qp, base->attr.send_cq);
    if (base->attr.recv_cq != base->attr.send_cq)
        match_waiting(qp, base->attr.recv_cq);
    soft_unlock(held);
    unlock_queues(&base->attr);
    rp__device_unlock(base->object.device);
    return RP_OK;
}

static void qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog)
{
    struct check_qp *qp = qp_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    qp->device->inner->qp_backlog(base, backlog);
    backlog->sends += check_sq_held_count(&qp->sq);
    rp__unlock(&rp__check_lock, hold);
}

static uint32_t qp_sends_held(rp_qp *base)
{
    const struct check_qp *qp = qp_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    const uint32_t count = check_sq_slots_taken(&qp->sq);
    rp__unlock(&rp__check_lock, hold);
    return count;
}

void rp__check_count_answer(rp_qp *qp)
{
    check_sq_count_answer(&qp_of(qp)->sq);
}

struct rp__site *rp__check_queue_site(const struct rp__object *object)
{
    if (object->kind == RP__KIND_QP)
        return qp_of(RP__HANDLE(object, rp_qp))->site;
    return object->kind == RP__KIND_CQ ? cq_of(RP__HANDLE(object, rp_cq))->site
                                       : rp__check_srq_site(RP__HANDLE(object, rp_srq));
}

/* ---- The device ---- */

rp_status rp__check_queues_open(struct check_device *device)
{
    struct rp__device_ops *ops = &device->ops;
    ops->object_size[RP__KIND_QP] =
        check_state_offset(device, RP__KIND_QP) + sizeof(struct check_qp);
    ops->object_size[RP__KIND_CQ] =
        check_state_offset(device, RP__KIND_CQ) + sizeof(struct check_cq);
    ops->cq_create = cq_create;
    ops->cq_destroy = cq_destroy;
    ops->cq_break = cq_break;
    ops->cq_arm = cq_arm;
    ops->cq_sleep = ops->cq_sleep != NULL ? cq_sleep : NULL;
    ops->qp_create = qp_create;
    ops->qp_destroy = qp_destroy;
    ops->qp_modify = qp_modify;
    ops->qp_drain = qp_drain;
    ops->qp_backlog = qp_backlog;
    ops->qp_sends_held = qp_sends_held;
    ops->post_bind = post_bind;
    ops->disconnect = disconnect;

    rp__check_srqs_open(device);
    RP__TRY(rp__check_timer_open(device));
    device->qps = rp__sparse_alloc(QP_TABLE_SIZE);
    return device->qps != NULL ? RP_OK : RP_ERR_NO_MEMORY;
}

void rp__check_queues_close(struct check_device *device)
{
    rp__check_timer_close(device);
    rp__sparse_free(device->qps, QP_TABLE_SIZE);
    rp__check_srqs_close(device);
}
