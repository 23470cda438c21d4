#include "proxy/client/qp.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/api.h"
#include "proxy/client/calls.h"
#include "proxy/client/rings.h"

/* The real send queue is this much deeper, so that even a shallow one pipelines its segments. */
#define SPARE_FRAGMENTS 8
/* The daemon carries none of this client's other work while it waits for a drain. */
#define DRAIN_SLICE_MS 10

#define CHANGED(field) (next->field != now->field ? next->field : 0)
#define CHANGED_PATH(field) (next->field == 0 && now->field != 0 ? RP_PATH_ZERO : CHANGED(field))

static struct proxy_qp **bucket_of(struct proxy_device *device, uint32_t number)
{
    return &device->qps_by_number[number % QP_BUCKETS];
}

/* Only QPs on an SRQ are in the table: other completions name their QP by its handle. */
struct proxy_qp *rp__proxy_qp_by_number(const struct proxy_device *device, uint32_t number)
{
    struct proxy_qp *qp = device->qps_by_number[number % QP_BUCKETS];
    while (qp != NULL && qp->number != number)
        qp = qp->next_by_number;
    return qp;
}

struct rp__proxy_call *rp__proxy_prepare_qp(struct rp__proxy_call *call, enum rp__proxy_op op,
                                            const struct proxy_qp *qp)
{
    rp__proxy_prepare(call, op, qp->handle)->serial = qp->serial;
    return call;
}

static void set_state(struct proxy_qp *qp, rp_qp_state state)
{
    if (qp->base.state != state)
        rp__qp_set_state(&qp->base, state);
}

void rp__proxy_qp_note_failure(struct proxy_qp *qp, rp_wc_status status, bool send)
{
    if ((uint32_t)status < RP__WC_STATUS_COUNT)
        rp__count(&qp->base.counters.errors[status], 1);
    if (qp->base.state == RP_QP_RESET)
        return;
    if (qp->base.attr.type == RP_QP_RC || (!send && status == RP_WC_FLUSH_ERR))
        set_state(qp, RP_QP_ERROR);
    else if (send && status != RP_WC_FLUSH_ERR && qp->base.state == RP_QP_RTS)
        set_state(qp, RP_QP_SQE);
}

void rp__proxy_qp_fail_locally(struct proxy_qp *qp)
{
    struct proxy_device *device = device_of(&qp->base.object);
    if (qp->failed_locally || qp->base.state == RP_QP_RESET)
        return;
    qp->error_pending = true;
    qp->failed_locally = true;
    set_state(qp, RP_QP_ERROR);
    rp__list_append(&device->failed_qps, &qp->failed_node);
    rp__proxy_wake_service(device);
}

static rp_status on_error_applied(void *subject, rp_status status,
                                  const struct rp__proxy_reply *reply)
{
    (void)reply;
    struct proxy_qp *qp = subject;
    struct proxy_device *device = device_of(&qp->base.object);
    if (status != RP_OK && !device->base.lost)
        RP_LOG(RP_LOG_ERROR, "cannot flush QP %u: %s", qp->number, rp_last_error());
    rp__lock_visit(&device->lock);
    qp->error_pending = false;
    rp__proxy_advance(device);
    rp__unlock(&device->lock, NULL);
    return status;
}

static rp_status send_error(struct proxy_device *device, struct proxy_qp *qp)
{
    struct rp__proxy_call call;
    rp__proxy_prepare_qp(&call, RP__PROXY_QP_MODIFY, qp)->change.state = RP_QP_ERROR;
    return rp__proxy_send(device, &call, &qp->error_call, on_error_applied, qp);
}

void rp__proxy_apply_errors(struct proxy_device *device)
{
    rp__lock_visit(&device->lock);
    RP__LIST_EACH (node, &device->failed_qps) {
        if (send_error(device, RP__CONTAINER(node, struct proxy_qp, failed_node)) == RP_OK)
            rp__list_remove(node);
    }
    rp__unlock(&device->lock, NULL);
}

/* The daemon's report may be older than a failed completion, so it never ends the error state. */
static void follow_state(struct proxy_device *device, struct proxy_qp *qp, rp_qp_state state)
{
    if (qp->base.state == RP_QP_ERROR)
        return;
    set_state(qp, state);
    if (state == RP_QP_ERROR)
        rp__proxy_advance(device);
}

void rp__proxy_qp_adopt(struct proxy_qp *qp, const struct rp__proxy_qp_view *view)
{
    struct proxy_device *device = device_of(&qp->base.object);
    rp__lock_visit(&device->lock);
    if (view->info.local.qp_num == qp->number) {
        qp->base.local = view->info.local;
        qp->base.peer = view->info.peer;
        qp->base.attr.tuning = view->info.tuning;
    }
    follow_state(device, qp, view->info.state);
    rp__unlock(&device->lock, NULL);
}

rp_status rp__proxy_on_qp_view(void *subject, rp_status status, const struct rp__proxy_reply *reply)
{
    if (status == RP_OK)
        rp__proxy_qp_adopt(subject, &reply->qp);
    return status;
}

static rp_status check_path(const struct proxy_device *device, const rp_qp_tuning *tuning)
{
    if (device->revision != 0 || (tuning->flow_label == 0 && tuning->traffic_class == 0 &&
                                  tuning->service_level == 0 && tuning->pkey_index == 0))
        return RP_OK;
    return rp_fail(RP_ERR_UNSUPPORTED,
                   "cannot set a QP's traffic class, service level, flow label or P_Key index on "
                   "%s: its daemon is too old; upgrade rdmaproxyd",
                   device->base.info.name);
}

static void describe_qp(const struct proxy_device *device, const rp_qp_attr *attr,
                        struct rp__proxy_call *call)
{
    call->qp.send_cq = ((const struct proxy_cq *)attr->send_cq)->handle;
    call->qp.recv_cq = ((const struct proxy_cq *)attr->recv_cq)->handle;
    call->qp.srq = attr->srq != NULL ? ((const struct proxy_srq *)attr->srq)->receives.handle : 0;
    call->qp.type = attr->type;
    call->qp.send_depth =
        RP__MIN(attr->send_depth + SPARE_FRAGMENTS, device->base.info.max_qp_depth);
    call->qp.recv_depth = attr->srq != NULL ? 0 : attr->recv_depth;
    call->qp.max_send_sge = attr->max_send_sge;
    call->qp.max_recv_sge = attr->max_recv_sge;
    call->qp.max_inline = RP__MAX(attr->max_inline, device->staging.inline_threshold);
    call->qp.port = attr->port;
    call->qp.qkey = attr->qkey;
    call->qp.tuning = attr->tuning;
    call->qp.flags = attr->flags & RP_QP_EXACT;
}

static void free_queues(struct proxy_qp *qp)
{
    free(qp->sends.fragments);
    free(qp->receives.slots);
}

rp_status rp__proxy_qp_create(rp_qp *base)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct proxy_device *device = device_of(&base->object);
    rp_qp_attr *attr = &base->attr;
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    RP__TRY(check_path(device, &attr->tuning));
    describe_qp(
        device, attr,
        rp__proxy_prepare(&call, RP__PROXY_QP_CREATE, ((struct proxy_pd *)base->pd)->handle));
    RP__TRY(rp__proxy_call(device, &call, &reply));
    const uint32_t real_inline = RP__MIN(reply.qp.info.max_inline, RP__PROXY_INLINE_MAX);
    attr->max_inline = RP__MIN(attr->max_inline, real_inline);
    qp->sends.inline_limit = RP__MIN(device->staging.inline_threshold, real_inline);
    qp->handle = qp->receives.handle = reply.handle;
    qp->number = reply.qp.info.local.qp_num;
    qp->receives.qp = qp;
    qp->receives.precedes_sends = (attr->flags & RP_QP_CREDITED_RECV) != 0;
    base->post_send = rp__proxy_post_send;
    base->post_recv = rp__proxy_post_recv;
    rp__proxy_qp_adopt(qp, &reply.qp);

    rp_status status = rp__send_queue_init(qp, call.qp.send_depth);
    if (status == RP_OK)
        status =
            rp__recv_queue_init(&qp->receives, base->pd, call.qp.recv_depth, attr->max_recv_sge);
    if (status == RP_OK)
        status = rp__proxy_mirror(device, RP__PROXY_QP, qp->handle, qp);
    else
        rp__proxy_destroy(device, RP__PROXY_QP, qp->handle);
    if (status != RP_OK) {
        free_queues(qp);
        return status;
    }
    if (attr->srq == NULL)
        return RP_OK;
    rp__lock_visit(&device->lock);
    qp->next_by_number = *bucket_of(device, qp->number);
    *bucket_of(device, qp->number) = qp;
    rp__unlock(&device->lock, NULL);
    return RP_OK;
}

static uint64_t posts_so_far(const struct proxy_qp *qp)
{
    return (uint64_t)qp->sends.sq.tail << 32 | qp->receives.rq.tail;
}

/* From here on the QP takes no posts and hears of no completion or answer, but it keeps its bounce
 * buffers. Returns whether the real QP is known to have let go of those and of the caller's. */
static bool detach_queues(struct proxy_device *device, struct proxy_qp *qp)
{
    rp__lock_visit(&device->lock);
    set_state(qp, RP_QP_RESET);
    rp__handles_remove(&device->mirrors[RP__PROXY_QP], qp->handle);
    rp__list_remove(&qp->sends.stalled);
    rp__list_remove(&qp->receives.stalled);
    rp__list_remove(&qp->failed_node);
    const bool drained = qp->drained && qp->posts_at_drain == posts_so_far(qp);
    rp__unlock(&device->lock, NULL);
    rp__list_remove(&qp->error_call.node);
    rp__list_remove(&qp->connection_call.node);
    rp__list_remove(&qp->drain_call.node);
    qp->drained = false;
    /* A device may purge the completions that tell which of an SRQ's buffers it has used. */
    if (qp->base.attr.srq != NULL && !drained && device->control.ending.status == RP_OK)
        rp__proxy_collect(device, ((struct proxy_cq *)qp->base.attr.recv_cq)->handle);
    return drained;
}

/* Needs the lock. */
static void drop_work(struct proxy_device *device, struct proxy_qp *qp)
{
    rp__proxy_take_completions(device);
    rp__send_queue_clear(qp, false);
    rp__recv_queue_clear(&qp->receives, false);
    rp__swcq_purge((struct rp__swcq *)qp->base.attr.send_cq, qp->number);
    rp__swcq_purge((struct rp__swcq *)qp->base.attr.recv_cq, qp->number);
    qp->error_pending = false;
    qp->failed_locally = false;
    rp__proxy_advance(device);
}

void rp__proxy_qp_destroy(rp_qp *base)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct proxy_device *device = device_of(&base->object);
    const bool drained = detach_queues(device, qp);
    rp__proxy_destroy(device, RP__PROXY_QP, qp->handle);
    if (!drained)
        rp__proxy_await(device);
    rp__lock_visit(&device->lock);
    drop_work(device, qp);
    if (base->attr.srq != NULL) {
        struct proxy_qp **link = bucket_of(device, qp->number);
        while (*link != qp)
            link = &(*link)->next_by_number;
        *link = qp->next_by_number;
    }
    rp__unlock(&device->lock, NULL);
    free_queues(qp);
}

/* Core has resolved every value, and the daemon's core wants only those that change. */
static void describe_change(const rp_qp *qp, const struct rp__transition *transition,
                            struct rp__proxy_call *call)
{
    const rp_qp_tuning *now = &qp->attr.tuning;
    const rp_qp_tuning *next = &transition->tuning;
    call->change.state = transition->to;
    call->change.qkey = transition->qkey != qp->attr.qkey || (qp->attr.flags & RP_QP_EXACT) != 0
                            ? transition->qkey
                            : 0;
    call->change.has_peer = qp->attr.type != RP_QP_UD && transition->to == RP_QP_RTR;
    call->change.peer = transition->peer;
    call->change.tuning = (rp_qp_tuning){
        .ack_timeout_us = CHANGED(ack_timeout_us),
        .retries = CHANGED(retries),
        .rnr_delay_us = CHANGED(rnr_delay_us),
        .rnr_retries = CHANGED(rnr_retries),
        .reads_in_flight = CHANGED(reads_in_flight),
        .reads_issued = (uint16_t)CHANGED(reads_issued),
        .first_psn = CHANGED(first_psn),
        .mtu = CHANGED(mtu),
        .flow_label = CHANGED_PATH(flow_label),
        .traffic_class = (int16_t)CHANGED_PATH(traffic_class),
        .service_level = (int16_t)CHANGED_PATH(service_level),
        .pkey_index = (int16_t)CHANGED_PATH(pkey_index),
        .deny_access = next->deny_access == 0 && now->deny_access != 0 ? RP_DENY_NOTHING
                                                                       : CHANGED(deny_access),
    };
}

/* Core may be in a callback, so this only starts the change. Requests are held back until it is
 * done, or the daemon could take one from the ring first and let it succeed. */
static rp_status enter_error_state(struct proxy_device *device, struct proxy_qp *qp)
{
    const bool connected = device->control.ending.status == RP_OK;
    if (connected)
        RP__TRY(send_error(device, qp));
    rp__lock_visit(&device->lock);
    rp__proxy_take_completions(device);
    qp->error_pending |= connected;
    set_state(qp, RP_QP_ERROR);
    rp__unlock(&device->lock, NULL);
    return RP_OK;
}

rp_status rp__proxy_qp_modify(rp_qp *base, struct rp__transition *transition)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct proxy_device *device = device_of(&base->object);
    const bool resets = transition->to == RP_QP_RESET;
    if (transition->to == RP_QP_ERROR)
        return enter_error_state(device, qp);
    RP__TRY(check_path(device, &transition->tuning));
    if (resets) {
        qp->serial++;
        qp->dialled = false;
        detach_queues(device, qp);
    } else {
        rp__proxy_catch_up(device); /* a send that failed earlier must not undo this change */
    }
    struct rp__proxy_call call;
    describe_change(base, transition, rp__proxy_prepare_qp(&call, RP__PROXY_QP_MODIFY, qp));
    const rp_status status = rp__proxy_call_with(device, &call, -1, rp__proxy_on_qp_view, qp);
    if (resets) {
        rp__lock_visit(&device->lock);
        drop_work(device, qp);
        /* The table has had this handle, so it need not grow. */
        rp__handles_mirror(&device->mirrors[RP__PROXY_QP], qp, qp->handle);
        rp__unlock(&device->lock, NULL);
    }
    transition->tuning = base->attr.tuning;
    return status;
}

rp_status rp__proxy_qp_refresh(rp_qp *base)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct rp__proxy_call call;
    rp__proxy_prepare_qp(&call, RP__PROXY_QP_QUERY, qp);
    return rp__proxy_call_with(device_of(&base->object), &call, -1, rp__proxy_on_qp_view, qp);
}

static rp_status on_drain_answer(void *subject, rp_status status,
                                 const struct rp__proxy_reply *reply)
{
    struct proxy_qp *qp = subject;
    qp->drained = qp->issued_at_drain && reply->number != 0 && !reply->more;
    if (status != RP_OK && status != RP_ERR_DEVICE_LOST)
        RP_LOG(RP_LOG_ERROR, "cannot drain QP %u: %s", qp->number, rp_last_error());
    return status;
}

/* The steps left for the QP's work: a request that waits must be issued, and then complete. */
static uint32_t unfinished(const struct proxy_qp *qp)
{
    const struct send_queue *sends = &qp->sends;
    const uint32_t waiting = sends->sq.tail - sends->sq.started + rp__rq_count(&qp->receives.rq);
    return 2 * waiting + (sends->next_fragment - sends->oldest_fragment) + qp->receives.issued;
}

/* RP_OK if the QP is drained. If not, it asks the daemon to drain it, unless that call is out
 * already, and gives RP_ERR_AGAIN. An answer that comes late still counts at the next check. */
static rp_status check_drain(struct proxy_device *device, struct proxy_qp *qp, uint64_t deadline_ns,
                             uint32_t *left)
{
    rp__proxy_apply_errors(device);
    rp__lock_visit(&device->lock);
    rp__proxy_take_completions(device);
    rp__proxy_advance(device);
    const uint64_t posts = posts_so_far(qp);
    const bool all_issued =
        qp->sends.sq.started == qp->sends.sq.tail && rp__rq_count(&qp->receives.rq) == 0;
    *left = unfinished(qp);
    rp__unlock(&device->lock, NULL);
    if (device->base.lost || (qp->drained && qp->posts_at_drain == posts))
        return RP_OK;
    if (rp__list_linked(&qp->drain_call.node) || device->control.ending.status != RP_OK)
        return RP_ERR_AGAIN;
    struct rp__proxy_call call;
    rp__proxy_prepare_qp(&call, RP__PROXY_QP_DRAIN, qp)->number =
        RP__MIN((uint32_t)rp__timeout_until(deadline_ns), DRAIN_SLICE_MS);
    qp->drained = false;
    qp->posts_at_drain = posts;
    qp->issued_at_drain = all_issued;
    RP__TRY(rp__proxy_send(device, &call, &qp->drain_call, on_drain_answer, qp));
    return RP_ERR_AGAIN;
}

rp_status rp__proxy_qp_drain(rp_qp *base, uint64_t deadline_ns)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct proxy_device *device = device_of(&base->object);
    rp__device_relock(&device->base);
    rp_status status;
    /* Rounds that make progress end by themselves, so they may pass the deadline. */
    for (uint32_t before = UINT32_MAX, left = 0;
         (status = check_drain(device, qp, deadline_ns, &left)) == RP_ERR_AGAIN &&
         (left < before || rp__now_ns() < deadline_ns);
         before = left)
        rp__proxy_await_until(device, deadline_ns);
    rp__device_unlock(&device->base);
    if (status != RP_ERR_AGAIN)
        return status;
    return rp_fail(RP_ERR_TIMEOUT,
                   "cannot drain QP %u in time: the daemon has not yet given all its work back",
                   qp->number);
}

void rp__proxy_qp_backlog(rp_qp *base, struct rp__qp_backlog *backlog)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct proxy_device *device = device_of(&base->object);
    const struct send_queue *sends = &qp->sends;
    rp__lock_visit(&device->lock);
    rp__proxy_take_completions(device);
    *backlog = (struct rp__qp_backlog){.sends = sends->sq.tail - sends->sq.released,
                                       .receives = rp__recv_queue_count(&qp->receives),
                                       .known = true};
    snprintf(
        backlog->detail, sizeof(backlog->detail),
        "%u sends wait for room; %u fragments are with the daemon, staging %s; %u receives are "
        "staged",
        sends->sq.tail - sends->sq.started, sends->next_fragment - sends->oldest_fragment,
        rp__size_text(sends->staged_bytes).text, qp->receives.staged);
    rp__unlock(&device->lock, NULL);
}

rp_status rp__proxy_srq_create(rp_srq *base)
{
    struct recv_queue *queue = &((struct proxy_srq *)base)->receives;
    struct proxy_device *device = device_of(&base->object);
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    base->post_recv = rp__proxy_post_srq_recv;
    RP__TRY(rp__recv_queue_init(queue, base->pd, base->depth, base->max_sge));
    queue->rq.srq = base;
    rp__proxy_prepare(&call, RP__PROXY_SRQ_CREATE, queue->pd->handle)->number = base->depth;
    call.srq_max_sge = base->max_sge;
    rp_status status = rp__proxy_call(device, &call, &reply);
    if (status == RP_OK) {
        queue->handle = reply.handle;
        status = rp__proxy_mirror(device, RP__PROXY_SRQ, queue->handle, base);
    }
    if (status != RP_OK)
        free(queue->slots);
    return status;
}

void rp__proxy_srq_destroy(rp_srq *base)
{
    struct recv_queue *queue = &((struct proxy_srq *)base)->receives;
    struct proxy_device *device = device_of(&base->object);
    /* No QP uses it, so no buffer of it is being written. */
    rp__lock_visit(&device->lock);
    rp__handles_remove(&device->mirrors[RP__PROXY_SRQ], queue->handle);
    rp__recv_queue_clear(queue, false);
    rp__proxy_advance(device);
    rp__unlock(&device->lock, NULL);
    rp__proxy_destroy(device, RP__PROXY_SRQ, queue->handle);
    free(queue->slots);
}

static rp_status ask_srq(rp_srq *srq, enum rp__proxy_op op, uint32_t limit,
                         struct rp__proxy_reply *reply)
{
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, op, ((struct proxy_srq *)srq)->receives.handle)->number = limit;
    return rp__proxy_call(device_of(&srq->object), &call, reply);
}

rp_status rp__proxy_srq_arm(rp_srq *srq, uint32_t limit)
{
    return ask_srq(srq, RP__PROXY_SRQ_ARM, limit, NULL);
}

rp_status rp__proxy_srq_limit(rp_srq *srq, uint32_t *limit)
{
    struct rp__proxy_reply reply;
    RP__TRY(ask_srq(srq, RP__PROXY_SRQ_QUERY, 0, &reply));
    *limit = reply.srq.limit;
    return RP_OK;
}
