#include "support/end.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define DEFAULT_DEPTH 128U
#define PATIENT_ACK_US 500000U

struct cq_call {
    uint32_t depth;
    rp_cq *cq;
    int timeout_ms;
    rp_wc wc;
};

struct ah_call {
    rp_pd *pd;
    rp_ah_attr attr;
    rp_ah *ah;
};

struct create_call {
    struct end end;
    rp_qp_attr attr;
};

struct qp_call {
    rp_qp *qp;
    rp_qp_state state;
    rp_endpoint peer;
    rp_qp_tuning tuning;
    rp_qp_info info;
};

struct conn_call {
    rp_qp *qp;
    rp_listener *listener;
    rp_request *request;
    rp_conn_attr attr;
    rp_conn_info info;
    char address[RP_ADDRESS_MAX];
    uint8_t data[2 * RP_ACCEPT_DATA_MAX];
};

struct post_call {
    rp_qp *qp;
    rp_srq *srq;
    uint32_t count;
    uint32_t posted;
    struct work works[WORK_BATCH_MAX];
};
#define POST_CALL_SIZE(count) (offsetof(struct post_call, works) + (count) * sizeof(struct work))

struct event_call {
    int timeout_ms;
    rp_event event;
};

/* Set while a managed connection stands in for one made from endpoints, which has no events. */
static bool hides_disconnects;

/* Each run_ function does its work on the side that owns the handles. */

static int run_pd_create(void *args)
{
    rp_pd **pd = args;
    const rp_status status = rp_pd_create(side_here()->device, pd);
    if (status == RP_OK)
        keep(KEPT_PD, *pd);
    return status;
}

rp_pd *pd_create(struct side *side)
{
    rp_pd *pd = NULL;
    expect_ok(side_call(side, run_pd_create, &pd, sizeof(rp_pd *)));
    return pd;
}

static int run_cq_create(void *args)
{
    struct cq_call *call = args;
    const rp_cq_attr attr = {.size = sizeof attr, .depth = call->depth};
    const rp_status status = rp_cq_create(side_here()->device, &attr, &call->cq);
    if (status == RP_OK)
        keep(KEPT_CQ, call->cq);
    return status;
}

rp_cq *cq_create(struct side *side, uint32_t depth)
{
    struct cq_call call = {.depth = depth};
    expect_ok(SIDE_CALL(side, run_cq_create, &call));
    return call.cq;
}

static int run_ah_create(void *args)
{
    struct ah_call *call = args;
    const rp_status status = rp_ah_create(call->pd, &call->attr, &call->ah);
    if (status == RP_OK)
        keep(KEPT_AH, call->ah);
    return status;
}

rp_ah *ah_create(const struct end *end, rp_pd *pd, const rp_endpoint *destination)
{
    struct ah_call call = {
        .pd = pd,
        .attr = {.size = sizeof call.attr, .gid = destination->gid, .lid = destination->lid}};
    expect_ok(SIDE_CALL(end->side, run_ah_create, &call));
    return call.ah;
}

static int run_end_create(void *args)
{
    struct create_call *call = args;
    struct end *end = &call->end;
    rp_qp_attr *attr = &call->attr;
    if (end->pd == NULL)
        end->pd = pd_create(side_here());
    if (attr->send_cq == NULL)
        attr->send_cq = cq_create(side_here(), attr->send_depth + 2 * DEFAULT_DEPTH);
    if (attr->recv_cq == NULL)
        attr->recv_cq = cq_create(side_here(), attr->recv_depth + 2 * DEFAULT_DEPTH);
    const rp_status status = rp_qp_create(end->pd, attr, &end->qp);
    if (status != RP_OK)
        return status;
    keep(KEPT_QP, end->qp);
    end->send_cq = attr->send_cq;
    end->recv_cq = attr->recv_cq;
    end->info.size = sizeof end->info;
    return rp_qp_query(end->qp, &end->info);
}

static void skip_unless_tunable(const rp_qp_tuning *tuning)
{
    if (tuning->rnr_retries != 0 || tuning->rnr_delay_us != 0)
        skip_without(RP_CAP_RNR_RETRY);
    if (tuning->deny_access != 0)
        skip_without(RP_CAP_DENY_ACCESS);
}

struct end end_create(struct side *side, rp_pd *pd, rp_qp_attr attr)
{
    struct create_call call = {{.side = side, .pd = pd, .srq = attr.srq}, attr};
    call.attr.size = sizeof attr;
    skip_unless_tunable(&attr.tuning);
    if (attr.type == RP_QP_RC && attr.tuning.ack_timeout_us == 0)
        call.attr.tuning.ack_timeout_us = PATIENT_ACK_US;
    expect_ok(SIDE_CALL(side, run_end_create, &call));
    return call.end;
}

static int run_query(void *args)
{
    struct qp_call *call = args;
    return rp_qp_query(call->qp, &call->info);
}

rp_qp_info end_query(const struct end *end)
{
    struct qp_call call = {.qp = end->qp, .info.size = sizeof call.info};
    expect_ok(SIDE_CALL(end->side, run_query, &call));
    return call.info;
}

static int run_modify(void *args)
{
    const struct qp_call *call = args;
    const rp_qp_change change = {.size = sizeof change,
                                 .peer = call->peer.qp_num != 0 ? &call->peer : NULL,
                                 .tuning = call->tuning};
    return rp_qp_modify(call->qp, call->state, &change);
}

rp_status end_modify(const struct end *end, rp_qp_state state, const struct end *peer,
                     const rp_qp_tuning *tuning)
{
    struct qp_call call = {.qp = end->qp, .state = state};
    if (peer != NULL)
        call.peer = end_query(peer).local;
    if (tuning != NULL)
        call.tuning = *tuning;
    skip_unless_tunable(&call.tuning);
    if (state == RP_QP_RESET)
        skip_without(RP_CAP_QP_RESET);
    if (peer != NULL)
        skip_without(RP_CAP_CONNECT_ENDPOINT);
    return SIDE_CALL(end->side, run_modify, &call);
}

static int run_drain(void *args)
{
    const struct qp_call *call = args;
    return rp_qp_drain(call->qp, PATIENCE_MS);
}

rp_status end_drain(const struct end *end)
{
    struct qp_call call = {.qp = end->qp};
    return SIDE_CALL(end->side, run_drain, &call);
}

static int run_disconnect(void *args)
{
    const struct qp_call *call = args;
    return rp_disconnect(call->qp);
}

rp_status end_disconnect(const struct end *end)
{
    struct qp_call call = {.qp = end->qp};
    return SIDE_CALL(end->side, run_disconnect, &call);
}

static int run_aim(void *args)
{
    const struct qp_call *call = args;
    return rp_connect_endpoint(call->qp, &call->peer);
}

void end_aim(const struct end *end, const struct end *peer)
{
    struct qp_call call = {.qp = end->qp, .peer = end_query(peer).local};
    skip_without(RP_CAP_CONNECT_ENDPOINT);
    expect_ok(SIDE_CALL(end->side, run_aim, &call));
}

static int run_conn_query(void *args)
{
    struct conn_call *call = args;
    return rp_conn_query(call->qp, &call->info);
}

rp_conn_info end_connection(const struct end *end)
{
    struct conn_call call = {.qp = end->qp, .info.size = sizeof call.info};
    expect_ok(SIDE_CALL(end->side, run_conn_query, &call));
    return call.info;
}

static int run_listen(void *args)
{
    struct conn_call *call = args;
    test_address(call->address, 0);
    const rp_status status = rp_listen(side_here()->device, call->address, NULL, &call->listener);
    if (status == RP_OK) {
        keep(KEPT_LISTENER, call->listener);
        snprintf(call->address, sizeof call->address, "%s", rp_listener_address(call->listener));
    }
    return status;
}

rp_listener *side_listen(struct side *side, char address[RP_ADDRESS_MAX])
{
    struct conn_call call = {0};
    hides_disconnects = false;
    expect_ok(SIDE_CALL(side, run_listen, &call));
    memcpy(address, call.address, RP_ADDRESS_MAX);
    return call.listener;
}

static int run_take_request(void *args)
{
    struct conn_call *call = args;
    const rp_status status = rp_listener_wait(call->listener, &call->request, PATIENCE_MS);
    return status != RP_OK ? status : rp_request_query(call->request, &call->info);
}

rp_request *side_take_request(struct side *side, rp_listener *listener, rp_conn_info *info)
{
    struct conn_call call = {.listener = listener, .info.size = sizeof call.info};
    expect_ok(SIDE_CALL(side, run_take_request, &call));
    if (info != NULL)
        *info = call.info;
    return call.request;
}

static struct conn_call conn_call_create(rp_qp *qp, rp_request *request, rp_conn_attr attr)
{
    struct conn_call call = {.qp = qp, .request = request, .attr = attr};
    call.attr.size = sizeof attr;
    if (attr.timeout_ms == 0)
        call.attr.timeout_ms = PATIENCE_MS;
    expect(attr.private_data_length <= sizeof call.data);
    if (attr.private_data != NULL)
        memcpy(call.data, attr.private_data, attr.private_data_length);
    return call;
}

static int run_reject(void *args)
{
    const struct conn_call *call = args;
    return rp_reject(call->request, call->data, call->attr.private_data_length);
}

rp_status side_reject(struct side *side, rp_request *request, const void *data, uint32_t length)
{
    struct conn_call call = conn_call_create(
        NULL, request, (rp_conn_attr){.private_data = data, .private_data_length = length});
    return SIDE_CALL(side, run_reject, &call);
}

static int run_connect_or_accept(void *args)
{
    struct conn_call *call = args;
    if (call->attr.private_data != NULL)
        call->attr.private_data = call->data;
    return call->request != NULL ? rp_accept(call->request, call->qp, &call->attr)
                                 : rp_connect(call->qp, call->address, &call->attr);
}

rp_status end_connect(const struct end *end, const char *address, rp_conn_attr attr)
{
    struct conn_call call = conn_call_create(end->qp, NULL, attr);
    snprintf(call.address, sizeof call.address, "%s", address);
    return SIDE_CALL(end->side, run_connect_or_accept, &call);
}

rp_status end_accept(const struct end *end, rp_request *request, rp_conn_attr attr)
{
    struct conn_call call = conn_call_create(end->qp, request, attr);
    return SIDE_CALL(end->side, run_connect_or_accept, &call);
}

/* Connecting from endpoints takes no events, so its stand-in passes over those of earlier QPs. */
static void expect_connected(const struct end *end, bool stands_in)
{
    rp_event event;
    if (!stands_in) {
        expect_event(end->side, RP_EVENT_CONNECTED);
        return;
    }
    do
        expect(side_event(end->side, &event, PATIENCE_MS));
    while (event.type != RP_EVENT_CONNECTED && event.qp != end->qp);
    compare_result(HERE, "event", rp_event_type_name(event.type), "RP_EVENT_CONNECTED");
}

static void connect_through_listener(const struct end *client, const struct end *server,
                                     bool stands_in)
{
    const rp_conn_attr attr = {.flags = RP_CONN_NONBLOCK};
    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(server->side, address);
    expect_ok(end_connect(client, address, attr));
    expect_ok(end_accept(server, side_take_request(server->side, listener, NULL), attr));
    expect_connected(client, stands_in);
    expect_connected(server, stands_in);
    expect_ok(side_release(server->side, listener));
    hides_disconnects = stands_in;
}

void ends_connect_managed(const struct end *client, const struct end *server)
{
    connect_through_listener(client, server, false);
}

void ends_connect(const struct end *one, const struct end *other)
{
    if (side_has(RP_CAP_CONNECT_ENDPOINT)) {
        end_aim(one, other);
        end_aim(other, one);
    } else {
        connect_through_listener(one, other, true);
    }
}

struct work work_create(uint64_t id, rp_opcode opcode, rp_sge sge)
{
    return (struct work){{.id = id, .sge_count = 1, .opcode = opcode, .flags = RP_SEND_SIGNALED},
                         {sge}};
}

void work_aim(struct work *work, const struct buffer *target, size_t offset)
{
    work->wr.remote_addr = target->addr + offset;
    work->wr.rkey = target->rkey;
}

static int run_post_sends(void *args)
{
    struct post_call *call = args;
    rp_send_wr wrs[WORK_BATCH_MAX];
    for (uint32_t i = 0; i < call->count; i++) {
        wrs[i] = call->works[i].wr;
        wrs[i].sges = call->works[i].sges;
    }
    const rp_status status = rp_post_send(call->qp, wrs, call->count, &call->posted);
    /* A device that reads the entries after the call has returned must find nonsense. */
    explicit_bzero(call->works, call->count * sizeof(struct work));
    return status;
}

rp_status end_post_sends(const struct end *end, const struct work *works, uint32_t count,
                         uint32_t *posted)
{
    struct post_call call = {.qp = end->qp, .count = count, .posted = UINT32_MAX};
    expect(count <= WORK_BATCH_MAX);
    memcpy(call.works, works, count * sizeof *works);
    const rp_status status = side_call(end->side, run_post_sends, &call, POST_CALL_SIZE(count));
    if (posted != NULL)
        *posted = call.posted;
    return status;
}

static int run_post_receive(void *args)
{
    struct post_call *call = args;
    struct work *work = &call->works[0];
    const rp_recv_wr wr = {.id = work->wr.id, .sges = work->sges, .sge_count = work->wr.sge_count};
    const rp_status status = call->srq != NULL ? rp_post_srq_recv(call->srq, &wr, 1, NULL)
                                               : rp_post_recv(call->qp, &wr, 1, NULL);
    explicit_bzero(work, sizeof *work);
    return status;
}

rp_status end_post_receive(const struct end *end, uint64_t id, const rp_sge *sges, uint32_t count)
{
    struct post_call call = {.qp = end->qp, .srq = end->srq};
    call.works[0].wr = (rp_send_wr){.id = id, .sge_count = count};
    for (uint32_t i = 0; i < count; i++)
        call.works[0].sges[i] = sges[i];
    return side_call(end->side, run_post_receive, &call, POST_CALL_SIZE(1));
}

void post_send_at(struct where where, const struct end *end, struct work work)
{
    expect_ok_at(where, "rp_post_send", end_post_sends(end, &work, 1, NULL));
}

void post_receive_at(struct where where, const struct end *end, uint64_t id, rp_sge sge)
{
    expect_ok_at(where, "rp_post_recv", end_post_receive(end, id, &sge, 1));
}

static int run_wait(void *args)
{
    struct cq_call *call = args;
    return rp_cq_wait(call->cq, &call->wc, 1, call->timeout_ms);
}

int side_wait(struct side *side, rp_cq *cq, rp_wc *wc, int timeout_ms)
{
    struct cq_call call = {.cq = cq, .timeout_ms = timeout_ms};
    const int count = SIDE_CALL(side, run_wait, &call);
    *wc = call.wc;
    return count;
}

/* A real port may change at any time, which is no business of these tests. */
static int run_event(void *args)
{
    struct event_call *call = args;
    rp_event_queue *queue = rp_device_events(side_here()->device);
    rp_status status;
    do
        status = rp_event_wait(queue, &call->event, call->timeout_ms);
    while (status == RP_OK && call->event.event_class == RP_CLASS_DEVICE && !call->event.fatal);
    return status;
}

bool side_event(struct side *side, rp_event *event, int timeout_ms)
{
    struct event_call call = {.timeout_ms = timeout_ms};
    rp_status status;
    do
        status = SIDE_CALL(side, run_event, &call);
    while (status == RP_OK && hides_disconnects && call.event.type == RP_EVENT_DISCONNECTED);
    *event = call.event;
    return status != RP_ERR_TIMEOUT && status != RP_ERR_AGAIN && expect_ok(status) == RP_OK;
}

static const char *queue_name(enum queue queue)
{
    return queue == QUEUE_SEND ? "send" : "receive";
}

static rp_cq *queue_cq(const struct end *end, enum queue queue)
{
    return queue == QUEUE_SEND ? end->send_cq : end->recv_cq;
}

rp_wc next_completion_at(struct where where, const struct end *end, enum queue queue)
{
    rp_wc wc;
    const int count = side_wait(end->side, queue_cq(end, queue), &wc, PATIENCE_MS);
    if (expect_ok_at(where, "rp_cq_wait", count) == 0)
        fail_at(where, "no %s completed", queue_name(queue));
    return wc;
}

rp_wc expect_completion_at(struct where where, const struct end *end, enum queue queue, uint64_t id,
                           rp_wc_status status)
{
    rp_wc wc;
    const char *aspect = queue_name(queue);
    const int count =
        side_wait(end->side, queue_cq(end, queue), &wc, patience_unless(aspect, "none"));
    expect_ok_at(where, "rp_cq_wait", count);
    if (count != 0 && wc.id != id)
        fail_at(where, "%s %" PRIu64 " completed with %s, but %" PRIu64 " was due", aspect, wc.id,
                rp_wc_status_name(wc.status), id);
    compare_result(where, aspect, count != 0 ? rp_wc_status_name(wc.status) : "none",
                   rp_wc_status_name(status));
    if (count != 0)
        expect_equal_at(where, "qp_num", wc.qp_num, end->info.local.qp_num);
    return wc;
}

void expect_idle_at(struct where where, const struct end *end)
{
    for (enum queue queue = QUEUE_SEND; queue <= QUEUE_RECEIVE; queue++) {
        rp_wc wc;
        const int count =
            side_wait(end->side, queue_cq(end, queue), &wc, queue == QUEUE_SEND ? QUIET_MS : 0);
        if (expect_ok_at(where, "rp_cq_wait", count) != 0)
            compare_result(where, queue_name(queue), rp_wc_status_name(wc.status), "none");
    }
}

void expect_state_at(struct where where, const struct end *end, rp_qp_state state)
{
    const int64_t start = now_ms();
    rp_qp_state found;
    while ((found = end_query(end).state) != state && found != RP_QP_ERROR &&
           now_ms() - start < patience_unless("state", rp_qp_state_name(found)))
        sleep_us(1000);
    compare_result(where, "state", rp_qp_state_name(found), rp_qp_state_name(state));
}

rp_event expect_event_at(struct where where, struct side *side, rp_event_type type)
{
    rp_event event;
    const bool raised = side_event(side, &event, patience_unless("event", "none"));
    if (raised && event.type == RP_EVENT_CONNECT_FAILED && type != RP_EVENT_CONNECT_FAILED)
        fail_at(where, "wanted %s, but %s", rp_event_type_name(type), event.text);
    compare_result(where, "event", raised ? rp_event_type_name(event.type) : "none",
                   rp_event_type_name(type));
    return raised ? event : (rp_event){0};
}

void expect_no_event_at(struct where where, struct side *side)
{
    rp_event event;
    if (side_event(side, &event, QUIET_MS))
        compare_result(where, "event", rp_event_type_name(event.type), "none");
}
