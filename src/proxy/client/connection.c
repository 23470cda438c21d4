#include "proxy/client/connection.h"

#include <stdio.h>
#include <string.h>

#include "base/api.h"
#include "proxy/client/rings.h"

/* Names are looked up here, where a slow name server holds up nobody else. */
rp_status rp__proxy_resolve(rp_device *device, struct rp__address *address)
{
    return ((struct proxy_device *)device)->nodes_for_hosts ? RP_OK
                                                            : rp__address_resolve_ip(address);
}

static void set_address(const struct proxy_device *device, const struct rp__address *address,
                        char text[RP_ADDRESS_MAX])
{
    if (device->nodes_for_hosts || address->host[0] == '\0')
        snprintf(text, RP_ADDRESS_MAX, "%.50s:%u", address->host, address->port);
    else
        rp__address_format_ip((const struct sockaddr *)&address->ip, text);
}

static void set_data(struct rp__private_data data, struct rp__proxy_call *call)
{
    call->conn.length = data.length;
    if (data.length != 0)
        memcpy(call->conn.data, data.bytes, data.length);
}

static void copy_address(char to[RP_ADDRESS_MAX], const char from[RP_ADDRESS_MAX])
{
    if (from[0] != '\0')
        snprintf(to, RP_ADDRESS_MAX, "%.*s", RP_ADDRESS_MAX - 1, from);
}

static void copy_addresses(rp_conn_info *to, const struct rp__proxy_conn_info *from)
{
    copy_address(to->local_address, from->local_address);
    copy_address(to->peer_address, from->peer_address);
}

/* The next message may be a request for this listener. */
static rp_status on_listening(void *subject, rp_status status, const struct rp__proxy_reply *reply)
{
    struct proxy_listener *listener = subject;
    RP__TRY(status);
    listener->handle = reply->handle;
    listener->base.port = (uint16_t)reply->number;
    copy_address(listener->base.address, reply->address);
    return rp__proxy_mirror(device_of(&listener->base.object), RP__PROXY_LISTENER, reply->handle,
                            listener);
}

rp_status rp__proxy_listen(rp_listener *base, const struct rp__address *address)
{
    struct proxy_device *device = device_of(&base->object);
    struct rp__proxy_call call;
    set_address(device, address, rp__proxy_prepare(&call, RP__PROXY_LISTEN, 0)->conn.address);
    call.number = base->backlog;
    return rp__proxy_call_with(device, &call, -1, on_listening, base);
}

void rp__proxy_unlisten(rp_listener *base)
{
    struct proxy_device *device = device_of(&base->object);
    const uint32_t handle = ((struct proxy_listener *)base)->handle;
    rp__handles_remove(&device->mirrors[RP__PROXY_LISTENER], handle);
    rp__proxy_destroy(device, RP__PROXY_LISTENER, handle);
    rp__proxy_await(device); /* so that the port is free */
}

void rp__proxy_on_arrival(struct proxy_device *device, const struct rp__proxy_notice *notice)
{
    const struct rp__private_data data = {notice->qp.conn.private_data, RP_CONNECT_DATA_MAX};
    rp_listener *listener = rp__handles_find(&device->mirrors[RP__PROXY_LISTENER], notice->handle);
    rp_request *request = listener != NULL ? rp__request_arrived(listener, data) : NULL;
    if (request == NULL) {
        rp__proxy_destroy(device, RP__PROXY_REQUEST, notice->code);
        return;
    }
    ((struct proxy_request *)request)->handle = notice->code;
    request->conn.terms = notice->terms;
    copy_addresses(&request->conn, &notice->qp.conn);
}

static rp_status on_started(void *subject, rp_status status, const struct rp__proxy_reply *reply)
{
    struct proxy_qp *qp = subject;
    struct proxy_device *device = device_of(&qp->base.object);
    if (status == RP_OK) {
        rp__proxy_qp_adopt(qp, &reply->qp);
        copy_addresses(&qp->base.conn, &reply->qp.conn);
    } else if (qp->base.conn.state == RP_CONN_CONNECTING) {
        qp->base.cause_is_whole = true;
        rp__conn_failed(&qp->base, status, (struct rp__private_data){0}, rp_last_error());
        /* The attempt may have taken the real QP too far to be used again. */
        struct rp__proxy_call call;
        rp__proxy_send(device, rp__proxy_prepare_qp(&call, RP__PROXY_QP_QUERY, qp),
                       &qp->connection_call, rp__proxy_on_qp_view, qp);
    }
    return status;
}

/* The daemon takes the ring's posts before a call. So where a missing receive ends the connection,
 * those that found the ring full get into it first, unless the daemon is not answering. */
static void issue_receives(struct proxy_device *device, const struct proxy_qp *qp)
{
    struct rp__proxy_call call;
    rp__proxy_prepare_qp(&call, RP__PROXY_QP_QUERY, qp);
    while (qp->receives.precedes_sends && qp->base.conn.state == RP_CONN_CONNECTING) {
        rp__lock_visit(&device->lock);
        rp__proxy_take_completions(device);
        const bool waiting = device->needs_room && rp__rq_count(&qp->receives.rq) != 0;
        rp__unlock(&device->lock, NULL);
        if (!waiting || rp__proxy_send(device, &call, NULL, NULL, NULL) != RP_OK)
            return;
        const uint64_t asked = device->calls_sent;
        rp__proxy_await_until(device, 0);
        if (device->calls_answered < asked)
            return;
    }
}

/* A client may offer a peer only its own QPs, so it names one by its handle. */
static rp_status name_own_qp(struct proxy_device *device, uint32_t number, uint32_t *handle)
{
    const struct rp__list *qps = &device->base.objects[RP__KIND_QP];
    for (struct rp__list *node = qps->prev; node != qps; node = node->prev) {
        const struct proxy_qp *qp = RP__CONTAINER(node, struct proxy_qp, base.object.node);
        *handle = qp->handle;
        if (qp->number == number)
            return RP_OK;
    }
    return rp_fail(RP_ERR_PERMISSION,
                   "QP %u is not one of this device's, and the daemon offers a peer no other",
                   number);
}

static rp_status start(struct proxy_qp *qp, struct rp__proxy_call *call,
                       struct rp__private_data data)
{
    struct proxy_device *device = device_of(&qp->base.object);
    issue_receives(device, qp);
    if (qp->base.conn.state != RP_CONN_CONNECTING)
        return rp_fail(RP_ERR_CANCELED, "the attempt ended before it could start");
    if (qp->base.for_qp != 0)
        RP__TRY(name_own_qp(device, qp->base.for_qp, &call->number));
    set_data(data, call);
    call->serial = ++qp->serial;
    qp->dialled = true;
    return rp__proxy_send(device, call, &qp->connection_call, on_started, qp);
}

rp_status rp__proxy_connect_from(rp_qp *base, const struct rp__address *source,
                                 const struct rp__address *address, struct rp__private_data data)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    const struct proxy_device *device = device_of(&base->object);
    struct rp__proxy_call call;
    set_address(device, address, rp__proxy_prepare_qp(&call, RP__PROXY_CONNECT, qp)->conn.address);
    if (source != NULL)
        set_address(device, source, call.conn.source);
    return start(qp, &call, data);
}

rp_status rp__proxy_connect(rp_qp *base, const struct rp__address *address,
                            struct rp__private_data data)
{
    return rp__proxy_connect_from(base, NULL, address, data);
}

rp_status rp__proxy_accept(rp_request *request, rp_qp *base, struct rp__private_data data)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct rp__proxy_call call;
    rp__proxy_prepare_qp(&call, RP__PROXY_ACCEPT, qp)->conn.request =
        ((struct proxy_request *)request)->handle;
    RP__TRY(start(qp, &call, data));
    ((struct proxy_request *)request)->handle = 0; /* the daemon consumes it, come what may */
    return RP_OK;
}

void rp__proxy_reject(rp_request *base, struct rp__private_data data)
{
    const uint32_t handle = ((struct proxy_request *)base)->handle;
    struct proxy_device *device = device_of(&base->object);
    struct rp__proxy_call call;
    set_data(data, rp__proxy_prepare(&call, RP__PROXY_REJECT, handle));
    if (handle != 0 && device->control.ending.status == RP_OK)
        rp__proxy_send(device, &call, NULL, NULL, NULL);
}

rp_status rp__proxy_confirm(rp_qp *base)
{
    struct rp__proxy_call call;
    return rp__proxy_call(device_of(&base->object),
                          rp__proxy_prepare_qp(&call, RP__PROXY_CONFIRM, (struct proxy_qp *)base),
                          NULL);
}

void rp__proxy_disconnect(rp_qp *base)
{
    struct proxy_qp *qp = (struct proxy_qp *)base;
    struct proxy_device *device = device_of(&base->object);
    struct rp__proxy_call call;
    if (device->control.ending.status == RP_OK)
        rp__proxy_send(device, rp__proxy_prepare_qp(&call, RP__PROXY_DISCONNECT, qp),
                       &qp->connection_call, rp__proxy_on_qp_view, qp);
}

void rp__proxy_on_connection_event(struct proxy_qp *qp, const struct rp__proxy_notice *notice)
{
    const rp_conn_state state = qp->base.conn.state;
    const struct rp__private_data data = {notice->qp.conn.private_data, RP_ACCEPT_DATA_MAX};
    if (state != RP_CONN_CONNECTING && state != RP_CONN_CONNECTED)
        return;
    rp__proxy_qp_adopt(qp, &notice->qp);
    copy_addresses(&qp->base.conn, &notice->qp.conn);
    if (notice->event == RP_EVENT_CONNECTED && qp->base.for_qp != 0)
        qp->base.conn.terms = notice->terms;
    qp->base.cause_is_whole = notice->event != RP_EVENT_CONNECTED;
    if (notice->event == RP_EVENT_CONNECTED)
        rp__conn_established(&qp->base, data);
    else if (notice->event != RP_EVENT_DISCONNECTED || notice->status != RP_ERR_DISCONNECTED)
        rp__conn_failed(&qp->base, (rp_status)notice->status, data, notice->text);
    else if ((notice->code & RP_CONN_PEER_DIED) != 0)
        rp__conn_peer_died(&qp->base, notice->text);
    else
        rp__conn_closed(&qp->base, notice->text);
}
