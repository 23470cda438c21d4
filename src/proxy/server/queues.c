/* CQs, QPs and SRQs. Each of a client's has a real one behind it. */
#include <string.h>
#include <sys/epoll.h>

#include "proxy/server/forward.h"
#include "proxy/server/handlers.h"

/* Generous guesses at what queues take inside a device, for the memory quota. */
#define QP_BYTES 4096
#define SLOT_BYTES 64
#define FLUSH_WAIT_MS 5000
#define DRAIN_WAIT_MAX_MS 1000
#define CONTROLLED_QKEY 0x80000000U

static uint64_t queue_bytes(uint64_t depth, uint64_t sges, uint64_t inline_bytes)
{
    /* Devices refuse more SGEs or inline bytes than these, and the product cannot overflow. */
    return depth * (SLOT_BYTES + RP__MIN(sges, RP_MAX_SGE) * sizeof(rp_sge) +
                    RP__MIN(inline_bytes, RP__PROXY_INLINE_MAX));
}

static uint32_t real_depth(const struct rp__session *session, uint64_t wanted)
{
    rp_device_info info = {.size = sizeof(info)};
    rp_device_query(session->device, &info);
    return (uint32_t)RP__MIN(wanted + RP__PROXY_CQ_SLACK, info.max_cq_depth);
}

/* A client that keeps within its own depth must not overrun the real CQ, which only ever grows. */
static rp_status fit_cq(struct rp__session *session, struct served_object *object,
                        uint32_t client_depth)
{
    struct served_cq *cq = &object->cq;
    const uint32_t depth = rp_cq_depth(cq->real);
    const uint64_t needed = client_depth + cq->send_slots;
    const uint32_t grown = needed < depth ? 0 : real_depth(session, needed + cq->send_slots);
    const uint64_t charged = object->cost[RP__PROXY_BYTES];
    rp_status status = RP_OK;
    if (grown > depth)
        status = rp__recharge(session, object, RP__PROXY_BYTES, queue_bytes(grown, 0, 0));
    if (grown > depth && status == RP_OK)
        status = rp_cq_resize(cq->real, grown);
    if (status == RP_OK)
        cq->client_depth = client_depth;
    else
        rp__recharge(session, object, RP__PROXY_BYTES, charged);
    return status;
}

static bool readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) > 0;
}

static void on_cq_ready(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct served_object *object = RP__CONTAINER(watch, struct served_object, watch);
    struct rp__session *session = object->session;
    rp__start_polling(session, object);
    if (!object->cq.solicited || !readable(watch->fd, 0))
        return;
    rp__cq_unsolicit(session, object);
    rp__forward_completions(session, object);
    struct rp__proxy_notice notice;
    rp__notice_init(&notice, RP__PROXY_SOLICITED, object);
    rp__session_notify(session, &notice);
    rp__session_wait_until_read(session);
}

rp_status rp__serve_cq_create(struct rp__session *session, struct served_object *object,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    const uint32_t depth = real_depth(session, call->number);
    RP__TRY(
        rp__object_add(session, RP__PROXY_CQ, queue_bytes(depth, 0, 0), &reply->handle, &object));
    struct served_cq *cq = &object->cq;
    const rp_cq_attr attr = {
        .size = sizeof(attr), .depth = depth, .vector = call->cq_vector, .context = object};
    const uint32_t index = rp__handle_index(object->handle);
    cq->client_depth = RP__MIN(call->number, depth);
    if (index >= RP__PROXY_CQS_MAX)
        return rp_fail(RP_ERR_LIMIT, "a client has at most %u CQs", RP__PROXY_CQS_MAX);
    RP__TRY(rp_cq_create(session->device, &attr, &cq->real));
    cq->futex_request = atomic_load(&session->shared->cq_waits[index].by_futex);
    rp__start_polling(session, object);
    const int fd = rp_cq_fd(cq->real);
    if (fd < 0)
        return (rp_status)fd;
    /* The descriptor stays readable until the CQ is armed again, which may be much later. */
    object->watch = (struct rp__watch){fd, on_cq_ready};
    object->watched_events = EPOLLIN | EPOLLET;
    return rp__loop_watch(session->loop, &object->watch, object->watched_events);
}

rp_status rp__cq_release(struct rp__session *session, struct served_object *object)
{
    RP__TRY(rp_cq_destroy(object->cq.real));
    rp__cq_unsolicit(session, object);
    rp__list_remove(&object->cq.polled_node);
    return RP_OK;
}

rp_status rp__serve_cq_resize(struct rp__session *session, struct served_object *object,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)reply;
    return fit_cq(session, object, call->number);
}

/* An arming for any completion outranks a solicited one and cannot be withdrawn, so it is used up
 * on a flushed receive. That one's id names no queue, and so no client ever sees it. */
static rp_status spend_arming(struct rp__session *session, struct served_object *object)
{
    struct served_cq *cq = &object->cq;
    const rp_qp_attr attr = {
        .size = sizeof(attr), .send_cq = cq->real, .send_depth = 1, .recv_depth = 1};
    rp_pd *pd = NULL;
    rp_qp *qp = NULL;
    RP__TRY(rp__own_pd(session, &pd));
    RP__TRY(rp_qp_create(pd, &attr, &qp));
    rp_status status = rp_cq_arm(cq->real, RP_ARM_ANY);
    if (status == RP_OK)
        status = rp_post_recv(qp, &(rp_recv_wr){0}, 1, NULL);
    if (status == RP_OK)
        status = rp_qp_modify(qp, RP_QP_ERROR, NULL);
    if (status == RP_OK)
        cq->armed_any = !readable(object->watch.fd, FLUSH_WAIT_MS);
    rp_qp_destroy(qp);
    return status;
}

/* A completion does not say whether it was solicited. Only the real CQ's descriptor does. */
rp_status rp__serve_cq_solicit(struct rp__session *session, struct served_object *object,
                               const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)call;
    (void)reply;
    struct served_cq *cq = &object->cq;
    rp__start_polling(session, object);
    if (cq->armed_any)
        RP__TRY(spend_arming(session, object));
    RP__TRY(rp_cq_arm(cq->real, RP_ARM_SOLICITED));
    session->solicited_cqs += !cq->solicited;
    cq->solicited = true;
    reply->more = !rp__forward_completions(session, object);
    return RP_OK;
}

rp_status rp__serve_cq_collect(struct rp__session *session, struct served_object *object,
                               const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)object;
    reply->more = !rp__collect(session, call->handle);
    return RP_OK;
}

static bool collect_qp(struct rp__session *session, const struct served_qp *qp)
{
    return rp__forward_completions(session, qp->send_cq) &&
           rp__forward_completions(session, qp->recv_cq);
}

rp_status rp__qp_view(struct rp__session *session, struct served_object *object,
                      struct rp__proxy_qp_view *view)
{
    rp_conn_info conn = {.size = sizeof(view->conn)};
    if (!object->qp.datagram)
        rp_conn_query(object->qp.real, &conn);
    memcpy(&view->conn, &conn, sizeof(view->conn));
    view->info.size = sizeof(view->info);
    const rp_status status = rp_qp_query(object->qp.real, &view->info);
    rp_qp_tuning *tuning = &view->info.tuning;
    if (session->revision == 0) /* these are reserved there, and would be refused if passed back */
        tuning->flow_label = tuning->traffic_class = tuning->service_level = tuning->pkey_index = 0;
    object->qp.connected_by_endpoint &=
        view->info.state == RP_QP_RTR || view->info.state == RP_QP_RTS;
    if (conn.state != RP_CONN_CONNECTING && conn.state != RP_CONN_CONNECTED &&
        !object->qp.connected_by_endpoint)
        rp__recharge(session, object, RP__PROXY_CONNECTIONS, 0);
    collect_qp(session, &object->qp);
    return status;
}

static rp_status check_keys(const struct rp__session *session, uint32_t qkey, int32_t pkey_index)
{
    if ((qkey & CONTROLLED_QKEY) != 0)
        return rp__require_root(session, "Q_Keys with the top bit set");
    if (pkey_index > 0 && !rp__id_listed(&session->config->pkey_indexes, (uint32_t)pkey_index))
        return rp__require_root(session, "P_Key indexes that are not in allow_pkey_indexes");
    return RP_OK;
}

/* A client of revision 0 cannot know that the device has no RNR retries, and asks for some. */
static rp_qp_tuning tuning_for_device(const struct rp__session *session, rp_qp_tuning tuning)
{
    if (session->revision == 0 && (session->caps & RP_CAP_RNR_RETRY) == 0)
        tuning.rnr_retries = 0;
    return tuning;
}

static rp_status create_qp(struct rp__session *session, rp_pd *pd,
                           const struct rp__proxy_call *call, struct served_object *object)
{
    struct served_qp *qp = &object->qp;
    const struct served_object *srq =
        call->qp.srq != 0 ? rp__find(session, RP__PROXY_SRQ, call->qp.srq) : NULL;
    qp->send_cq = rp__find(session, RP__PROXY_CQ, call->qp.send_cq);
    qp->recv_cq = rp__find(session, RP__PROXY_CQ, call->qp.recv_cq);
    if (qp->send_cq == NULL || qp->recv_cq == NULL || (call->qp.srq != 0 && srq == NULL))
        return RP_ERR_INVALID;
    const rp_qp_attr attr = {
        .size = sizeof(attr),
        .flags = RP_QP_START_RESET | (call->qp.flags & RP_QP_EXACT),
        .send_cq = qp->send_cq->cq.real,
        .recv_cq = qp->recv_cq->cq.real,
        .srq = srq != NULL ? srq->srq : NULL,
        .context = object,
        .type = (rp_qp_type)call->qp.type,
        .send_depth = RP__MAX(call->qp.send_depth, 1),
        .recv_depth = RP__MAX(call->qp.recv_depth, 1),
        .max_send_sge = call->qp.max_send_sge,
        .max_recv_sge = call->qp.max_recv_sge,
        .max_inline = RP__MIN(call->qp.max_inline, RP__PROXY_INLINE_MAX),
        .port = call->qp.port,
        .qkey = call->qp.qkey,
        .tuning = tuning_for_device(session, call->qp.tuning),
    };
    RP__TRY(rp_qp_create(pd, &attr, &qp->real));
    qp->datagram = attr.type == RP_QP_UD;
    qp->send_depth = attr.send_depth;
    qp->recv_depth = attr.recv_depth;
    qp->send_cq->cq.send_slots += qp->send_depth;
    const rp_status fitted = fit_cq(session, qp->send_cq, qp->send_cq->cq.client_depth);
    return fitted == RP_ERR_UNSUPPORTED ? RP_OK : fitted;
}

rp_status rp__serve_qp_create(struct rp__session *session, struct served_object *pd,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    const uint64_t bytes =
        QP_BYTES + queue_bytes(call->qp.send_depth, call->qp.max_send_sge, call->qp.max_inline) +
        queue_bytes(call->qp.recv_depth, call->qp.max_recv_sge, 0);
    struct served_object *object = NULL;
    RP__TRY(check_keys(session, call->qp.qkey, call->qp.tuning.pkey_index));
    RP__TRY(rp__object_add(session, RP__PROXY_QP, bytes, &reply->handle, &object));
    rp__list_init(&object->qp.groups);
    RP__TRY(create_qp(session, pd->pd, call, object));
    return rp__qp_view(session, object, &reply->qp);
}

rp_status rp__qp_release(struct rp__session *session, struct served_object *object)
{
    struct served_qp *qp = &object->qp;
    if (qp->real == NULL)
        return RP_OK;
    rp__leave_groups(object);
    rp__forget_refusals(qp);
    /* The client must learn which of an SRQ's buffers the QP has used up. */
    rp__forward_completions(session, qp->recv_cq);
    const rp_status status = rp_qp_destroy(qp->real);
    if (status == RP_OK)
        qp->send_cq->cq.send_slots -= qp->send_depth;
    return status;
}

rp_status rp__serve_qp_modify(struct rp__session *session, struct served_object *object,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    const rp_qp_change change = {
        .size = sizeof(change),
        .qkey = call->change.qkey,
        .peer = call->change.has_peer ? &call->change.peer : NULL,
        .tuning = tuning_for_device(session, call->change.tuning),
    };
    rp__forward_completions(session, object->qp.recv_cq);
    rp_status status = check_keys(session, change.qkey, change.tuning.pkey_index);
    const uint64_t connections = object->cost[RP__PROXY_CONNECTIONS];
    if (status == RP_OK && change.peer != NULL)
        status = rp__recharge(session, object, RP__PROXY_CONNECTIONS, 1);
    if (status == RP_OK)
        status = rp_qp_modify(object->qp.real, (rp_qp_state)call->change.state, &change);
    if (status != RP_OK) {
        rp__recharge(session, object, RP__PROXY_CONNECTIONS, connections);
        return status;
    }
    object->qp.connected_by_endpoint |= change.peer != NULL;
    if (call->change.state == RP_QP_RESET)
        rp__forget_refusals(&object->qp);
    return rp__qp_view(session, object, &reply->qp);
}

rp_status rp__serve_qp_query(struct rp__session *session, struct served_object *object,
                             const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)call;
    return rp__qp_view(session, object, &reply->qp);
}

rp_status rp__serve_qp_drain(struct rp__session *session, struct served_object *object,
                             const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    const int timeout_ms = (int)RP__MIN(call->number, DRAIN_WAIT_MAX_MS);
    const rp_status status = rp_qp_drain(object->qp.real, timeout_ms);
    rp__complete_refusals(session);
    reply->number = status == RP_OK && object->qp.refusals == NULL;
    reply->more = !collect_qp(session, &object->qp);
    return status == RP_ERR_TIMEOUT ? RP_OK : status;
}

rp_status rp__serve_srq_create(struct rp__session *session, struct served_object *pd,
                               const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    struct served_object *object = NULL;
    RP__TRY(rp__object_add(session, RP__PROXY_SRQ, queue_bytes(call->number, call->srq_max_sge, 0),
                           &reply->handle, &object));
    const rp_srq_attr attr = {.size = sizeof(attr),
                              .depth = RP__MAX(call->number, 1),
                              .max_sge = call->srq_max_sge,
                              .context = object};
    RP__TRY(rp_srq_create(pd->pd, &attr, &object->srq));
    return rp__serve_srq_query(session, object, call, reply);
}

rp_status rp__serve_srq_arm(struct rp__session *session, struct served_object *object,
                            const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)session;
    (void)reply;
    return rp_srq_arm(object->srq, call->number);
}

rp_status rp__serve_srq_query(struct rp__session *session, struct served_object *object,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)session;
    (void)call;
    reply->srq.size = sizeof(reply->srq);
    return rp_srq_query(object->srq, &reply->srq);
}
