/* A QP's managed connection, from the attempt to its end. Owns `conn` and the connection's timer
 * and waiter, under the device's mutex. */
#include <stdio.h>
#include <string.h>

#include "base/api.h"
#include "config/settings.h"
#include "core/device.h"
#include "core/event.h"
#include "core/qp.h"

/* A blocked connect or accept, on its caller's stack. The outcome is kept here because the
 * connection may have ended again by the time that the caller runs. */
struct rp__conn_waiter {
    rp_qp *qp; /* may have been destroyed once `done` is set */
    struct rp__cond woken;
    bool done;
    rp_status status;
    char message[RP_TEXT_MAX];
};

static const struct rp__private_data no_data;

rp_status rp__private_data_check(struct rp__private_data data, uint32_t limit, const char *step)
{
    if (data.length > limit)
        return rp_fail(RP_ERR_LIMIT, "cannot %s with %u bytes of private data: the limit is %u",
                       step, data.length, limit);
    if (data.bytes == NULL && data.length != 0)
        return rp_fail(RP_ERR_INVALID, "cannot %s: the private data is null but its length is %u",
                       step, data.length);
    return RP_OK;
}

void rp__private_data_store(rp_conn_info *conn, struct rp__private_data data)
{
    if (data.length != 0)
        memcpy(conn->private_data, data.bytes, RP__MIN(data.length, sizeof(conn->private_data)));
}

/* Outcomes. */

static void announce(rp_qp *qp, rp_event_type type, const char *message)
{
    const struct rp__event_note note = {.type = type, .status = qp->conn.status, .text = message};
    RP_LOG(RP_LOG_CM, "QP %u on %s: %s", qp->core.number, qp->object.device->info.name, message);
    struct rp__conn_waiter *waiter = qp->core.conn_waiter;
    if (waiter == NULL) {
        rp__events_post_object(&qp->object, &note);
        return;
    }
    qp->core.conn_waiter = NULL;
    waiter->done = true;
    waiter->status = note.status;
    snprintf(waiter->message, sizeof(waiter->message), "%s", message);
    rp__cond_signal(&waiter->woken);
}

/* Reports the end of an attempt, which failed with `status`, or of a connection. */
static void conclude(rp_qp *qp, rp_status status, const char *cause)
{
    char message[RP_TEXT_MAX];
    const bool stood = qp->conn.state == RP_CONN_CONNECTED;
    rp__timer_stop(&qp->core.conn_timer);
    qp->conn.state = stood ? RP_CONN_CLOSED : RP_CONN_FAILED;
    qp->conn.status = status;
    if (qp->cause_is_whole)
        snprintf(message, sizeof(message), "%s", cause);
    else if (stood)
        snprintf(message, sizeof(message), "disconnected from %s: %s", qp->conn.peer_address,
                 cause);
    else
        snprintf(message, sizeof(message), "cannot %s %s: %s",
                 qp->core.accepting ? "accept" : "connect to", qp->conn.peer_address, cause);
    qp->cause_is_whole = false;
    announce(qp, stood ? RP_EVENT_DISCONNECTED : RP_EVENT_CONNECT_FAILED, message);
}

/* Flush before reporting, so that a thread that takes the event finds the completions in its CQ. */
static void flush_and_conclude(rp_qp *qp, rp_status status, const char *cause)
{
    char kept[RP_TEXT_MAX]; /* `cause` may be this thread's error message */
    snprintf(kept, sizeof(kept), "%s", cause);
    if (qp->state != RP_QP_INIT)
        rp__qp_fail(qp);
    conclude(qp, status, kept);
}

static bool is_live(const rp_qp *qp)
{
    return qp->conn.state == RP_CONN_CONNECTING || qp->conn.state == RP_CONN_CONNECTED;
}

/* Tells the peer, and returns the status of an end that this side chose. */
static rp_status hang_up(rp_qp *qp)
{
    rp_device *device = qp->object.device;
    RP__VOID_OP_IF_ANY(device, disconnect, qp);
    if (qp->conn.state != RP_CONN_CONNECTED)
        return RP_ERR_CANCELED;
    rp__count(&device->counters.cm_sent[RP__CM_DISCONNECT], 1);
    return RP_ERR_DISCONNECTED;
}

void rp__conn_established(rp_qp *qp, struct rp__private_data data)
{
    if (qp->conn.state != RP_CONN_CONNECTING)
        return;
    rp__timer_stop(&qp->core.conn_timer);
    qp->conn.state = RP_CONN_CONNECTED;
    if (!qp->core.accepting) {
        rp__count(&qp->object.device->counters.cm_received[RP__CM_ACCEPT], 1);
        rp__private_data_store(&qp->conn, data);
    }
    char message[RP_TEXT_MAX];
    snprintf(message, sizeof(message), "connected to QP %u at %s from %s",
             qp->for_qp != 0 ? qp->conn.terms.peer.qp_num : qp->peer.qp_num, qp->conn.peer_address,
             qp->conn.local_address);
    announce(qp, RP_EVENT_CONNECTED, message);
}

void rp__conn_failed(rp_qp *qp, rp_status status, struct rp__private_data data, const char *cause)
{
    if (!is_live(qp))
        return;
    if (status == RP_ERR_REJECTED)
        rp__count(&qp->object.device->counters.cm_received[RP__CM_REJECT], 1);
    if (!qp->core.accepting)
        rp__private_data_store(&qp->conn, data);
    flush_and_conclude(qp, status, cause);
}

void rp__conn_closed(rp_qp *qp, const char *cause)
{
    if (qp->conn.state == RP_CONN_CONNECTED)
        rp__count(&qp->object.device->counters.cm_received[RP__CM_DISCONNECT], 1);
    rp__conn_failed(qp, RP_ERR_DISCONNECTED, no_data, cause);
}

void rp__conn_peer_died(rp_qp *qp, const char *cause)
{
    if (is_live(qp))
        qp->conn.flags |= RP_CONN_PEER_DIED;
    rp__conn_closed(qp, cause);
}

void rp__conn_abandon(rp_qp *qp, const char *cause)
{
    if (is_live(qp))
        conclude(qp, hang_up(qp), cause);
}

void rp__conn_device_lost(rp_qp *qp)
{
    if (!is_live(qp))
        return;
    hang_up(qp);
    rp__qp_fail(qp);
    conclude(qp, RP_ERR_DEVICE_LOST, qp->object.device->core.loss_message);
}

static void time_out(struct rp__timer *timer)
{
    rp_qp *qp = RP__CONTAINER(timer, rp_qp, core.conn_timer);
    char cause[RP_TEXT_MAX];
    snprintf(cause, sizeof(cause),
             "the peer did not answer in %d ms; check that it is running%s, or raise timeout_ms",
             qp->core.conn_timeout_ms, qp->core.accepting ? "" : " and takes its requests");
    hang_up(qp);
    flush_and_conclude(qp, RP_ERR_TIMEOUT, cause);
}

/* Attempts. */

rp_status rp__conn_check_idle(const rp_qp *qp)
{
    if (qp->attr.type == RP_QP_UD)
        return rp_fail(RP_ERR_INVALID, "cannot connect QP %u: a UD QP has no connection",
                       qp->core.number);
    if (is_live(qp))
        return rp_fail(RP_ERR_STATE, "cannot connect QP %u: it is already %s %s", qp->core.number,
                       qp->conn.state == RP_CONN_CONNECTED ? "connected to" : "connecting to",
                       qp->conn.peer_address);
    if (qp->state != RP_QP_INIT)
        return rp_fail(RP_ERR_STATE,
                       "cannot connect QP %u: it is in %s; move it through RESET to INIT first",
                       qp->core.number, rp_qp_state_name(qp->state));
    return RP_OK;
}

static struct rp__private_data data_of(const rp_conn_attr *attr)
{
    return (struct rp__private_data){attr->private_data, attr->private_data_length};
}

static rp_status read_attr(const rp_qp *qp, const rp_conn_attr *attr, uint32_t data_max,
                           const char *step, rp_conn_attr *wanted)
{
    RP__TRY(RP__READ_ATTR(rp_conn_attr, wanted, attr, RP_CONN_NONBLOCK));
    if (qp->attr.type == RP_QP_UC)
        return rp_fail(RP_ERR_INVALID, "cannot %s with QP %u: a UC QP connects only by endpoint",
                       step, qp->core.number);
    RP__TRY(rp__check_timeout(wanted->timeout_ms));
    if (wanted->timeout_ms == 0) {
        const uint64_t ms = rp__setting(RP__SETTING_CONNECT_TIMEOUT) / RP__NS_PER_MS;
        wanted->timeout_ms = (int32_t)RP__MIN(RP__MAX(ms, 1), INT32_MAX);
    }
    return rp__private_data_check(data_of(wanted), data_max, step);
}

/* Call it before the backend starts the exchange, since the backend may report the outcome at once.
 */
static void begin_attempt(rp_qp *qp, const rp_conn_attr *attr, struct rp__conn_waiter *waiter)
{
    qp->conn.state = RP_CONN_CONNECTING;
    qp->conn.status = RP_OK;
    qp->cause_is_whole = false;
    qp->core.conn_timeout_ms = attr->timeout_ms;
    qp->core.conn_timer.fire = time_out;
    if (attr->timeout_ms != RP_FOREVER)
        rp__timer_start_countdown(qp->object.device->loop, &qp->core.conn_timer,
                                  (uint64_t)attr->timeout_ms * RP__NS_PER_MS);
    waiter->qp = qp;
    rp__cond_open(&waiter->woken);
    const bool blocks = (attr->flags & RP_CONN_NONBLOCK) == 0;
    waiter->done = !blocks;
    waiter->status = RP_OK;
    qp->core.conn_waiter = blocks ? waiter : NULL;
    RP_LOG(RP_LOG_CM, "QP %u on %s: %s %s", qp->core.number, qp->object.device->info.name,
           qp->core.accepting ? "accepting" : "connecting to", qp->conn.peer_address);
}

static bool has_outcome(const void *waiter)
{
    return ((const struct rp__conn_waiter *)waiter)->done;
}

/* Also runs if the waiting thread is cancelled, since `waiter` is on its stack. */
static void stop_waiting(void *argument)
{
    struct rp__conn_waiter *waiter = argument;
    if (!waiter->done)
        flush_and_conclude(waiter->qp, hang_up(waiter->qp), "the wait was interrupted");
    rp__cond_close(&waiter->woken);
}

/* `started` is what the backend returned. A failure that is returned raises no event. Releases the
 * QP before it waits, so that another thread can end the attempt. */
static rp_status finish_attempt(rp_qp *qp, rp_status started, struct rp__conn_waiter *waiter)
{
    rp_device *device = qp->object.device;
    if (started == RP_OK) {
        rp__count(&device->counters.cm_sent[qp->core.accepting ? RP__CM_ACCEPT : RP__CM_REQUEST],
                  1);
    } else if (qp->conn.state == RP_CONN_CONNECTING) {
        qp->core.conn_waiter = waiter;
        flush_and_conclude(qp, started, rp_last_error());
    }
    rp__qp_unclaim(qp);
    rp__loop_spin_until(device->loop, has_outcome, waiter);
    rp_status slept = RP_OK;
    while (!waiter->done && slept == RP_OK)
        slept = rp__sleep_on_cond(&waiter->woken, &device->mutex, RP__NEVER, stop_waiting, waiter);
    const bool sleep_failed = !waiter->done && slept != RP_ERR_CANCELED;
    stop_waiting(waiter);
    if (sleep_failed)
        return slept;
    return waiter->status == RP_OK ? started : rp_fail(waiter->status, "%s", waiter->message);
}

static rp_status dial(rp_qp *qp, const char *text, const struct rp__address *source,
                      const struct rp__address *address, const rp_conn_attr *attr)
{
    qp->conn = (rp_conn_info){0};
    /* The backend replaces this with the numeric address. */
    snprintf(qp->conn.peer_address, sizeof(qp->conn.peer_address), "%s", text);
    qp->core.accepting = false;
    struct rp__conn_waiter waiter;
    begin_attempt(qp, attr, &waiter);
    rp_device *device = qp->object.device;
    const rp_status started = source != NULL
                                  ? RP__OP(device, connect_from, qp, source, address, data_of(attr))
                                  : RP__OP(device, connect, qp, address, data_of(attr));
    return finish_attempt(qp, started, &waiter);
}

static rp_status connect_qp(rp_qp *qp, const char *from, const char *address,
                            const rp_conn_attr *attr)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(address);
    rp_device *device = qp->object.device;
    rp_conn_attr wanted;
    RP__TRY(read_attr(qp, attr, RP_CONNECT_DATA_MAX, "connect", &wanted));
    struct rp__address peer;
    RP__TRY(rp__device_resolve(device, address, false, &peer));
    struct rp__address source;
    if (from != NULL) {
        RP__TRY(rp__device_check_cap(device, RP_CAP_SOURCE_ADDRESS));
        RP__TRY(rp__device_resolve(device, from, true, &source));
    }
    RP__TRY(rp__qp_enter(qp));
    const rp_status status = rp__conn_check_idle(qp);
    if (status != RP_OK)
        return rp__qp_leave(qp, status);
    return rp__device_leave(device,
                            dial(qp, address, from != NULL ? &source : NULL, &peer, &wanted));
}

rp_status rp_connect(rp_qp *qp, const char *address, const rp_conn_attr *attr)
{
    return RP__CONTROL(connect_qp(qp, NULL, address, attr));
}

rp_status rp_connect_from(rp_qp *qp, const char *source, const char *address,
                          const rp_conn_attr *attr)
{
    return RP__CONTROL(connect_qp(qp, source, address, attr));
}

/* Claims the QP if it succeeds. */
static rp_status check_acceptance(const rp_request *request, rp_qp *qp, const rp_conn_attr *attr,
                                  rp_conn_attr *wanted)
{
    const rp_device *device = request->object.device;
    RP__REQUIRE(qp);
    RP__TRY(read_attr(qp, attr, RP_ACCEPT_DATA_MAX, "accept", wanted));
    if (qp->object.device != device)
        return rp_fail(RP_ERR_INVALID,
                       "cannot accept with QP %u: the request came to another open device (%s)",
                       qp->core.number, device->info.name);
    rp__qp_claim(qp);
    rp_status status = rp__device_check_alive(device);
    if (status == RP_OK)
        status = rp__conn_check_idle(qp);
    if (status != RP_OK)
        rp__qp_unclaim(qp);
    return status;
}

static rp_status answer(rp_request *request, rp_qp *qp, const rp_conn_attr *attr)
{
    rp_conn_attr wanted;
    rp_status status = check_acceptance(request, qp, attr, &wanted);
    if (status != RP_OK) {
        rp__request_reject(request, no_data);
        return status;
    }
    qp->conn = request->conn;
    qp->core.accepting = true;
    struct rp__conn_waiter waiter;
    begin_attempt(qp, &wanted, &waiter);
    status = RP__OP(qp->object.device, accept, request, qp, data_of(&wanted));
    if (status == RP_OK)
        rp__object_free(&request->object);
    else
        rp__request_reject(request, no_data);
    return finish_attempt(qp, status, &waiter);
}

static rp_status accept_request(rp_request *request, rp_qp *qp, const rp_conn_attr *attr)
{
    RP__REQUIRE(request);
    rp_device *device = request->object.device;
    RP__TRY(rp__device_enter_any(device));
    return rp__device_leave(device, answer(request, qp, attr));
}

rp_status rp_accept(rp_request *request, rp_qp *qp, const rp_conn_attr *attr)
{
    return RP__CONTROL(accept_request(request, qp, attr));
}

static rp_status stand_in(rp_qp *qp, uint32_t qp_num)
{
    RP__REQUIRE(qp);
    RP__TRY(rp__device_check_cap(qp->object.device, RP_CAP_CONNECT_FOR));
    if (qp_num > RP_MULTICAST_QP)
        return rp_fail(RP_ERR_INVALID, "cannot stand in for QP %#x: a QP's number has 24 bits",
                       qp_num);
    RP__TRY(rp__qp_enter(qp));
    const rp_status status = rp__conn_check_idle(qp);
    if (status == RP_OK)
        qp->for_qp = qp_num;
    return rp__qp_leave(qp, status);
}

rp_status rp_conn_stand_in(rp_qp *qp, uint32_t qp_num)
{
    return RP__CONTROL(stand_in(qp, qp_num));
}

static rp_status confirm(rp_qp *qp)
{
    RP__REQUIRE(qp);
    RP__TRY(rp__qp_enter(qp));
    if (qp->conn.state != RP_CONN_CONNECTED || qp->for_qp == 0 || qp->core.accepting)
        return rp__qp_leave(qp, rp_fail(RP_ERR_STATE,
                                        "cannot confirm on QP %u: it has no standing connection "
                                        "that rp_connect made for a stand-in",
                                        qp->core.number));
    return rp__qp_leave(qp, RP__OP(qp->object.device, confirm, qp));
}

rp_status rp_conn_confirm(rp_qp *qp)
{
    return RP__CONTROL(confirm(qp));
}

static rp_status disconnect_qp(rp_qp *qp)
{
    RP__REQUIRE(qp);
    RP__TRY(rp__qp_enter_any(qp));
    rp_status status = RP_OK;
    if (is_live(qp))
        flush_and_conclude(qp, hang_up(qp), "this side called rp_disconnect");
    else if (qp->conn.state == RP_CONN_IDLE)
        status = rp_fail(RP_ERR_STATE,
                         "cannot disconnect QP %u: neither rp_connect nor rp_accept was called on "
                         "it; use rp_qp_modify",
                         qp->core.number);
    return rp__device_sync(qp->object.device, rp__qp_leave(qp, status));
}

rp_status rp_disconnect(rp_qp *qp)
{
    return RP__CONTROL(disconnect_qp(qp));
}

static rp_status query_connection(rp_qp *qp, rp_conn_info *info)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(info);
    RP__TRY(rp__device_enter_any(qp->object.device));
    return rp__device_leave(qp->object.device, RP__WRITE_INFO(rp_conn_info, info, &qp->conn));
}

rp_status rp_conn_query(rp_qp *qp, rp_conn_info *info)
{
    return RP__CONTROL(query_connection(qp, info));
}
