/* Managed connections over librdmacm. An rdma_cm_id never owns a QP: we ask it for the attributes
 * and move the QP ourselves, so the QP can exist first and outlive a failed attempt. The device's
 * mutex guards everything here.
 *
 * On iWARP, rdma_destroy_id() waits for the reply to a pending request, and siw's rdma_connect()
 * waits for a TCP connection. Each such call is made in a thread of its own. */
#include "ib/cm.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "ib/cm_terms.h"
#include "ib/ip.h"

#define EVENTS_PER_TURN 64
#define RESTARTS_MAX 6

/* The kernel lets a request name an MTU that the listener's port cannot carry. We reject it with
 * this text, and the code of our MTU in place of its terminator. */
#define IB_MTU_REJECTION "rdmaproxy: MTU too large "

/* The reasons that InfiniBand's connection manager gives for a rejection. */
enum { REJECT_NO_LISTENER = 8, REJECT_STALE = 10, REJECT_MTU = 26, REJECT_BY_APPLICATION = 28 };

enum ib_stage {
    IB_REQUESTED, /* the application has not answered yet */
    IB_WITHDRAWN, /* the requester gave up meanwhile */
    IB_ACCEPTING,
    IB_DIALLING,
    IB_CONNECTED,
    IB_CLOSING,   /* it has no QP, and lives on so that the kernel repeats a lost disconnect */
    IB_ABANDONED, /* a thread is waiting for the driver to let go of it */
};

/* What a connecting side keeps, since it may have to start again with a new identifier. */
struct ib_dial {
    struct sockaddr_storage destination;
    struct sockaddr_storage source; /* AF_UNSPEC lets the routing table choose */
    struct ibv_path_data path;      /* the route with a lower MTU, once it has flags */
    uint32_t restarts;
    uint8_t data_length;
    uint8_t data[RP_CONNECT_DATA_MAX];
};

/* One rdma_cm_id, and what it is being used for. */
struct ib_conn {
    struct rp__list node; /* in the device's `conns` or `abandoned` */
    struct ib_device *device;
    struct rdma_cm_id *id;
    enum ib_stage stage;
    struct ib_qp *qp;
    struct rdma_conn_param param; /* the peer's request, or ours while a thread sends it */
    struct ib_dial dial;
    bool awaiting_peer;    /* on iWARP, a request or an acceptance has had no answer yet */
    bool unconfirmed;      /* a stand-in has had an acceptance, and has not answered it */
    bool in_connect;       /* a thread is in rdma_connect() */
    struct ibv_qp *orphan; /* a destroyed QP that the driver still holds, and what it uses */
    const struct rp__object *orphan_uses[4];
};

static const struct rp__private_data no_data;

/* A connection's life. */

/* Null, with the error message set, if memory ran out. */
static struct ib_conn *conn_create(struct ib_device *device, enum ib_stage stage)
{
    struct ib_conn *conn = calloc(1, sizeof *conn);
    if (conn == NULL) {
        rp__fail_errno(ENOMEM, "cannot keep track of a connection");
        return NULL;
    }
    conn->device = device;
    conn->stage = stage;
    rp__list_append(&device->conns, &conn->node);
    return conn;
}

static void conn_free(struct ib_conn *conn)
{
    rp__list_remove(&conn->node);
    free(conn);
}

static rp_status start_thread(struct ib_conn *conn, void *(*run)(void *))
{
    pthread_t thread;
    RP__TRY(rp__thread_start(&thread, "rp-iwarp", run, conn));
    pthread_detach(thread);
    return RP_OK;
}

/* A thread. Destroying the QP would wait for the driver just as destroying the id does. */
static void *end_abandoned(void *argument)
{
    struct ib_conn *conn = argument;
    struct ib_device *device = conn->device;
    rp__rdma.rdma_destroy_id(conn->id);
    rp__device_relock(&device->handle);
    if (conn->qp != NULL)
        conn->qp->abandoned = NULL;
    if (conn->orphan != NULL) {
        rp__device_unlock(&device->handle);
        rp__ib_released(&device->handle, rp__rdma.ibv_destroy_qp(conn->orphan), "a QP");
        rp__device_relock(&device->handle);
    }
    conn_free(conn);
    pthread_cond_broadcast(&device->abandoned_ended);
    rp__device_unlock(&device->handle);
    return NULL;
}

/* Does what an iWARP driver may have done already without an event. */
static void fail_qp(struct ib_qp *qp)
{
    rp__ib_qp_flush(qp);
    rp__ib_qp_failed(qp);
    rp__ib_qp_flush_pending(qp);
}

/* Leaves the id to a thread. False if none can be started. */
static bool abandon(struct ib_conn *conn)
{
    /* The request still names the QP, so a late acceptance must find it unusable. */
    if (conn->qp != NULL)
        fail_qp(conn->qp);
    conn->id->context = NULL;
    if (!conn->in_connect && start_thread(conn, end_abandoned) != RP_OK)
        return false;
    if (conn->qp != NULL)
        conn->qp->abandoned = conn;
    conn->stage = IB_ABANDONED;
    rp__list_remove(&conn->node);
    rp__list_append(&conn->device->abandoned, &conn->node);
    return true;
}

static void conn_destroy(struct ib_conn *conn)
{
    if (conn->qp != NULL)
        conn->qp->conn = NULL;
    if ((conn->awaiting_peer || conn->in_connect) && abandon(conn))
        return;
    if (conn->id != NULL)
        rp__rdma.rdma_destroy_id(conn->id);
    conn_free(conn);
}

bool rp__ib_cm_takes_qp(struct ib_qp *qp)
{
    struct ib_conn *conn = qp->abandoned;
    const rp_qp_attr *attr = &qp->handle.attr;
    if (conn == NULL)
        return false;
    conn->qp = NULL;
    conn->orphan = qp->verbs;
    conn->orphan_uses[0] = &qp->handle.pd->object;
    conn->orphan_uses[1] = &attr->send_cq->object;
    conn->orphan_uses[2] = &attr->recv_cq->object;
    conn->orphan_uses[3] = attr->srq != NULL ? &attr->srq->object : NULL;
    return true;
}

static bool used_by_an_orphan(const struct rp__object *object)
{
    RP__LIST_EACH (node, &ib_device_of(object)->abandoned) {
        const struct ib_conn *conn = RP__CONTAINER(node, struct ib_conn, node);
        for (size_t i = 0; i < sizeof conn->orphan_uses / sizeof conn->orphan_uses[0]; i++)
            if (conn->orphan_uses[i] == object)
                return true;
    }
    return false;
}

void rp__ib_await_abandoned(const struct rp__object *object)
{
    struct ib_device *device = ib_device_of(object);
    while (device->cm_channel.verbs != NULL && used_by_an_orphan(object))
        pthread_cond_wait(&device->abandoned_ended, &device->handle.mutex);
}

/* Ends an attempt, and reports it with the latest error message as its cause. */
static void conn_fail(struct ib_conn *conn, rp_status status, struct rp__private_data data)
{
    rp_qp *qp = &conn->qp->handle;
    const struct rp__saved_error cause = rp__save_error();
    conn_destroy(conn);
    rp__conn_failed(qp, status, data, cause.text);
}

static rp_status fail_given_up(void)
{
    return rp_fail(RP_ERR_DISCONNECTED, "the peer has given up");
}

/* For a call that has failed with errno, which is EINVAL once the peer has withdrawn. */
static rp_status fail_handshake(const char *step)
{
    return errno == EINVAL ? fail_given_up() : rp__fail_errno(errno, "%s", step);
}

static void peer_closed(struct ib_conn *conn)
{
    rp_qp *qp = &conn->qp->handle;
    rp__rdma.rdma_disconnect(conn->id); /* answers the peer */
    /* Core flushes only a QP that has not failed yet, and a driver's own flush may skip requests.
     */
    if (atomic_load(&qp->state) == RP_QP_ERROR)
        rp__ib_qp_flush_pending(conn->qp);
    conn_destroy(conn);
    rp__conn_closed(qp, "the peer disconnected, or its process ended");
}

/* What both sides share. */

/* iWARP carries more private data than the API has room for. */
static bool data_fits(const struct ib_cm_event *event, size_t room)
{
    for (size_t i = room; i < event->param.private_data_len; i++)
        if (event->data[i] != 0)
            return false;
    return true;
}

static struct rp__private_data data_of(const struct ib_cm_event *event, uint32_t room)
{
    return (struct rp__private_data){event->data, RP__MIN(event->param.private_data_len, room)};
}

/* INIT is entered again because the route decides the port and the partition. */
static rp_status ready_qp(struct ib_conn *conn, const struct rdma_conn_param *limits)
{
    struct ib_qp *qp = conn->qp;
    if (qp->handle.for_qp != 0)
        return RP_OK;
    if (conn->device->iwarp) { /* its driver moves the QP */
        qp->handle.attr.tuning.reads_in_flight = limits->initiator_depth;
        return RP_OK;
    }
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask = 0;
        if (rp__rdma.rdma_init_qp_attr(conn->id, &attr, &mask) != 0)
            return fail_handshake("cannot read the connection's path");
        attr.max_dest_rd_atomic = RP__MIN(attr.max_dest_rd_atomic, limits->responder_resources);
        attr.max_rd_atomic = RP__MIN(attr.max_rd_atomic, limits->initiator_depth);
        RP__TRY(rp__ib_qp_step(qp, &attr, mask, &qp->handle.attr.tuning));
        rp__ib_record_step(&qp->handle, conn->id, &attr);
    }
    return RP_OK;
}

static void established(struct ib_conn *conn, struct rp__private_data data)
{
    rp_qp *qp = &conn->qp->handle;
    if (conn->device->iwarp)
        rp__qp_set_state(qp, RP_QP_RTS);
    conn->stage = IB_CONNECTED;
    rp__conn_established(qp, data);
}

void rp__ib_disconnect(rp_qp *qp)
{
    struct ib_conn *conn = ib_qp(qp)->conn;
    if (conn == NULL)
        return;
    /* Destroying an identifier that is still connecting sends the peer a rejection. */
    if (conn->stage != IB_CONNECTED || conn->unconfirmed ||
        rp__rdma.rdma_disconnect(conn->id) != 0) {
        conn_destroy(conn);
        return;
    }
    conn->stage = IB_CLOSING;
    conn->qp = NULL;
    ib_qp(qp)->conn = NULL;
}

/* The connecting side. */

static rp_status fail_unreachable(const struct ib_conn *conn, int error)
{
    const char *name = conn->device->handle.info.name;
    if (error == ETIMEDOUT)
        return rp_fail(RP_ERR_UNREACHABLE, "the host does not answer on %s's network", name);
    if (rp__ib_means_no_route(error) || error == EINVAL)
        return rp_fail(RP_ERR_UNREACHABLE,
                       "%s has no route to it; use an address on the adapter's own network", name);
    return rp__fail_errno(error, "cannot find a route on %s", name);
}

static rp_status bind_source(struct ib_conn *conn)
{
    const int error = rp__ib_cm_bind(conn->id, conn->dial.source);
    char text[RP_ADDRESS_MAX];
    if (error == 0)
        return RP_OK;
    rp__address_format_ip((const struct sockaddr *)&conn->dial.source, text);
    if (error == ENODEV || error == EADDRNOTAVAIL)
        return rp_fail(RP_ERR_UNREACHABLE, "the source %s is not an address of %s", text,
                       conn->device->handle.info.name);
    return rp__fail_errno(error, "cannot use %s as the source", text);
}

/* Starts with a fresh id, in place of any that the connection has. */
static rp_status start(struct ib_conn *conn)
{
    const rp_qp *qp = &conn->qp->handle;
    struct rdma_cm_id *id = NULL;
    if (rp__rdma.rdma_create_id(conn->device->cm_channel.verbs, &id, conn, RDMA_PS_TCP) != 0)
        return rp__fail_errno(errno, "cannot create a connection identifier");
    if (conn->id != NULL)
        rp__rdma.rdma_destroy_id(conn->id);
    conn->id = id;
    /* On InfiniBand this option would ask the subnet manager for a QoS class instead. */
    if (qp->local.lid == 0 &&
        rp__ib_cm_set_traffic_class(id, (uint32_t)qp->attr.tuning.traffic_class) != 0)
        return rp__fail_errno(errno, "cannot set the traffic class");
    struct sockaddr *source = NULL;
    if (conn->dial.source.ss_family != AF_UNSPEC) {
        RP__TRY(bind_source(conn));
        source = rdma_get_local_addr(id);
    }
    if (rp__rdma.rdma_resolve_addr(id, source, (struct sockaddr *)&conn->dial.destination,
                                   rp__ib_cm_resolve_timeout_ms()) != 0)
        return fail_unreachable(conn, errno);
    return RP_OK;
}

static rp_status restart(struct ib_conn *conn, const char *why)
{
    RP_LOG(RP_LOG_CM, "QP %u starts again: %s", conn->qp->verbs->qp_num, why);
    if (++conn->dial.restarts > RESTARTS_MAX)
        return rp_fail(RP_ERR_PROTOCOL, "%s, after %d tries", why, RESTARTS_MAX);
    return start(conn);
}

rp_status rp__ib_connect_from(rp_qp *qp, const struct rp__address *source,
                              const struct rp__address *address, struct rp__private_data data)
{
    RP__TRY(rp__ib_cm_start(ib_device_of(&qp->object)));
    struct ib_conn *conn = conn_create(ib_device_of(&qp->object), IB_DIALLING);
    if (conn == NULL)
        return RP_ERR_NO_MEMORY;
    struct ib_dial *dial = &conn->dial;
    conn->qp = ib_qp(qp);
    conn->qp->conn = conn;
    dial->destination = address->ip;
    if (rp__ib_ip_is_loopback(&address->ip) || rp__ib_ip_is_any(&address->ip))
        rp__ib_cm_replace_loopback(conn->device, qp->attr.port, &dial->destination);
    if (source != NULL)
        dial->source = source->ip;
    if (source != NULL && rp__ib_ip_is_loopback(&source->ip))
        rp__ib_cm_replace_loopback(conn->device, qp->attr.port, &dial->source);
    dial->data_length = (uint8_t)data.length;
    if (data.length != 0)
        memcpy(dial->data, data.bytes, data.length);
    rp__address_format_ip((const struct sockaddr *)&dial->destination, qp->conn.peer_address);
    const rp_status status = start(conn);
    if (status != RP_OK)
        conn_destroy(conn);
    return status;
}

rp_status rp__ib_connect(rp_qp *qp, const struct rp__address *address, struct rp__private_data data)
{
    return rp__ib_connect_from(qp, NULL, address, data);
}

/* With several adapters on one network, only a source address makes the kernel pick ours. */
static rp_status insist_on_device(struct ib_conn *conn)
{
    struct ib_dial *dial = &conn->dial;
    if (dial->source.ss_family == AF_UNSPEC &&
        rp__ib_own_address(conn->device, conn->qp->handle.attr.port, &dial->destination,
                           &dial->source))
        return restart(conn, "the route leads through another device");
    const char *cure = rp__ib_ip_is_loopback(&dial->destination)
                           ? "connect to an address of this adapter instead of loopback"
                           : "give rp_connect_from() an address of this adapter, or open the other "
                             "with rp_device_open_route()";
    return rp_fail(RP_ERR_UNREACHABLE, "the route leads through %s, not %s; %s",
                   rp__rdma.ibv_get_device_name(conn->id->verbs->device),
                   conn->device->handle.info.name, cure);
}

static rp_status address_resolved(struct ib_conn *conn)
{
    struct rdma_cm_id *id = conn->id;
    struct ibv_path_data *path = &conn->dial.path;
    if (!rp__ib_cm_names_device(conn->device, id))
        return insist_on_device(conn);
    rp__ib_cm_monitor(conn->device, id);
    rp__ib_record_addresses(id, &conn->qp->handle.conn);
    const int result =
        path->flags == 0
            ? rp__rdma.rdma_resolve_route(id, rp__ib_cm_resolve_timeout_ms())
            : rp__rdma.rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path, sizeof *path);
    return result == 0 ? RP_OK : fail_unreachable(conn, errno);
}

/* Both ends take the MTU from the request, and a route cannot be edited once it is resolved. So we
 * start again, and hand the kernel the same route with a lower MTU. */
static rp_status restart_with_mtu(struct ib_conn *conn, enum ibv_mtu mtu)
{
    conn->dial.path = rp__ib_path_with_mtu(conn->id, mtu);
    return restart(conn, "the route's MTU is too large");
}

static rp_status fail_request(struct ib_conn *conn, int error)
{
    conn->awaiting_peer = false;
    if (error == ECONNREFUSED)
        return rp_fail(RP_ERR_REFUSED, "nothing listens there");
    if (rp__ib_means_no_route(error))
        return fail_unreachable(conn, error);
    return rp__fail_errno(error, "cannot send the request");
}

/* A thread. */
static void *send_request_slowly(void *argument)
{
    struct ib_conn *conn = argument;
    rp_device *device = &conn->device->handle;
    const int error = rp__ib_errno(rp__rdma.rdma_connect(conn->id, &conn->param));
    rp__device_relock(device);
    conn->in_connect = false;
    const bool abandoned = conn->stage == IB_ABANDONED;
    if (!abandoned && error != 0)
        conn_fail(conn, fail_request(conn, error), no_data);
    rp__device_unlock(device);
    return abandoned ? end_abandoned(conn) : NULL;
}

static rp_status route_resolved(struct ib_conn *conn)
{
    const struct ib_dial *dial = &conn->dial;
    const uint32_t route_mtu = rp__ib_route_mtu(conn->id);
    const uint32_t mtu = rp__ib_mtu_within(route_mtu, conn->qp->handle.attr.tuning.mtu);
    if (mtu < route_mtu)
        return restart_with_mtu(conn, rp__ib_mtu_code(mtu));
    conn->param =
        rp__ib_conn_param(conn->qp, (struct rp__private_data){dial->data, dial->data_length});
    if ((conn->device->quirks & IB_CONNECT_BLOCKS) != 0) {
        RP__TRY(start_thread(conn, send_request_slowly));
        conn->in_connect = true;
    } else if (rp__rdma.rdma_connect(conn->id, &conn->param) != 0) {
        return fail_request(conn, errno);
    }
    conn->awaiting_peer = conn->device->iwarp;
    return RP_OK;
}

rp_status rp__ib_confirm(rp_qp *qp)
{
    struct ib_conn *conn = ib_qp(qp)->conn;
    if (conn->unconfirmed && rp__rdma.rdma_establish(conn->id) != 0)
        return fail_handshake("cannot confirm the connection");
    conn->unconfirmed = false;
    return RP_OK;
}

static rp_status accepted(struct ib_conn *conn, const struct ib_cm_event *event)
{
    rp_qp *qp = &conn->qp->handle;
    const struct rdma_conn_param limits = rp__ib_conn_param(conn->qp, no_data);
    RP__TRY(ready_qp(conn, &limits));
    conn->unconfirmed = true;
    if (qp->for_qp == 0)
        RP__TRY(rp__ib_confirm(qp));
    else if (!rp__ib_read_terms(conn->id, &event->param, &qp->conn.terms))
        return fail_handshake("cannot read the connection's path");
    established(conn, data_of(event, RP_ACCEPT_DATA_MAX));
    return RP_OK;
}

/* iWARP has no reply to confirm. Its event tells how many reads the peer serves, or nothing. */
static rp_status accepted_on_iwarp(struct ib_conn *conn, const struct ib_cm_event *event)
{
    uint32_t *reads = &conn->qp->handle.attr.tuning.reads_in_flight;
    if (!data_fits(event, RP_ACCEPT_DATA_MAX)) {
        fail_qp(conn->qp);
        return rp_fail(RP_ERR_LIMIT,
                       "the peer accepted with %u bytes of private data, and the limit is %u",
                       event->param.private_data_len, RP_ACCEPT_DATA_MAX);
    }
    /* Drivers disagree on which of the two limits is whose, and one value serves both ways. */
    const uint32_t agreed = RP__MIN(event->param.initiator_depth, event->param.responder_resources);
    if (agreed != 0)
        *reads = RP__MIN(*reads, agreed);
    established(conn, data_of(event, RP_ACCEPT_DATA_MAX));
    return RP_OK;
}

/* The MTU that a rejection asks for, or 0. */
static uint32_t mtu_asked_for(const struct ib_conn *conn, const struct ib_cm_event *event)
{
    const size_t code_at = strlen(IB_MTU_REJECTION);
    const uint32_t tried = rp__ib_route_mtu(conn->id);
    uint32_t asked = 0;
    if (event->status == REJECT_MTU)
        asked = tried / 2;
    else if (event->param.private_data_len > code_at &&
             memcmp(event->data, IB_MTU_REJECTION, code_at) == 0)
        asked = rp__ib_mtu_bytes((enum ibv_mtu)event->data[code_at]);
    return asked >= rp__ib_mtu_bytes(IBV_MTU_256) && asked < tried ? asked : 0;
}

static rp_status rejected(struct ib_conn *conn, const struct ib_cm_event *event)
{
    const uint32_t mtu = mtu_asked_for(conn, event);
    if (mtu != 0)
        return restart_with_mtu(conn, rp__ib_mtu_code(mtu));
    /* A driver that connects within rdma_connect() has reported a missing listener there. With
     * another, only private data tells a rejection from that. */
    const uint32_t quirks = conn->device->quirks;
    if (event->status == -ECONNRESET && (quirks & IB_REJECTS_WITH_RESET) != 0)
        return (quirks & IB_CONNECT_BLOCKS) != 0 || event->param.private_data_len != 0
                   ? rp_fail(RP_ERR_REJECTED, "the peer rejected the request")
                   : rp_fail(
                         RP_ERR_REFUSED,
                         "nothing listens there, or it rejected the request without private data");
    switch (event->status) {
    case REJECT_STALE: /* the peer forgets that connection on seeing this request */
        return restart(conn, "the peer still has a connection to this QP number");
    case REJECT_NO_LISTENER:
    case -ECONNRESET:
        return rp_fail(RP_ERR_REFUSED, "nothing listens there");
    case REJECT_BY_APPLICATION:
    case -ECONNREFUSED:
        return rp_fail(RP_ERR_REJECTED, "the peer rejected the request");
    default:
        return rp_fail(RP_ERR_REJECTED,
                       "the peer's connection manager rejected the request, with reason %d",
                       event->status);
    }
}

static rp_status advance(struct ib_conn *conn, const struct ib_cm_event *event)
{
    switch (event->type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        return address_resolved(conn);
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        return route_resolved(conn);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
        return accepted(conn, event);
    case RDMA_CM_EVENT_ESTABLISHED:
        return accepted_on_iwarp(conn, event);
    case RDMA_CM_EVENT_REJECTED:
        return rejected(conn, event);
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
    case RDMA_CM_EVENT_DEVICE_REMOVAL: /* of another device, which the route led through */
        return fail_unreachable(conn, event->status != 0 ? abs(event->status) : ENODEV);
    case RDMA_CM_EVENT_UNREACHABLE:
        return rp_fail(RP_ERR_TIMEOUT, "no RDMA device answers there");
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_DISCONNECTED:
        return rp_fail(RP_ERR_DISCONNECTED, "the handshake broke off, with status %d",
                       event->status);
    default:
        return RP_OK;
    }
}

static void dial_event(struct ib_conn *conn, const struct ib_cm_event *event, bool answered)
{
    const rp_status status = advance(conn, event);
    if (status == RP_OK)
        return;
    if (answered && (conn->device->quirks & IB_REJECTS_WITH_RESET) != 0)
        fail_qp(conn->qp);
    conn_fail(conn, status,
              status == RP_ERR_REJECTED ? data_of(event, RP_REJECT_DATA_MAX) : no_data);
}

/* The accepting side. */

static struct ib_request *ib_request(rp_request *handle)
{
    return (struct ib_request *)handle;
}

static void reject_id(struct rdma_cm_id *id, struct rp__private_data data)
{
    rp__rdma.rdma_reject(id, data.bytes, (uint8_t)data.length);
    rp__rdma.rdma_destroy_id(id);
}

void rp__ib_request_drop(struct rdma_cm_id *id)
{
    reject_id(id, no_data);
}

/* Queues the request for the application, or returns why not. */
static const char *queue_request(struct ib_listener *listener, const struct ib_cm_event *event)
{
    struct ib_device *device = ib_device_of(&listener->handle.object);
    struct rdma_cm_id *id = event->id;
    if (listener->this_host_only &&
        !rp__ib_ip_same_host(&id->route.addr.src_storage, &id->route.addr.dst_storage))
        return "the listener is for this host only";
    if (!data_fits(event, RP_CONNECT_DATA_MAX))
        return "its private data is longer than RP_CONNECT_DATA_MAX";
    if (rp__rdma.rdma_migrate_id(id, device->cm_channel.verbs) != 0)
        return "it cannot be moved to the device's channel";
    struct ib_conn *conn = conn_create(device, IB_REQUESTED);
    if (conn == NULL)
        return "memory ran out";
    rp_request *request =
        rp__request_arrived(&listener->handle, data_of(event, RP_CONNECT_DATA_MAX));
    if (request == NULL) {
        conn_free(conn);
        return "the backlog is full, or memory ran out";
    }
    id->context = conn;
    conn->id = id;
    conn->param = event->param;
    ib_request(request)->conn = conn;
    rp__ib_record_addresses(id, &request->conn);
    if (!device->iwarp)
        rp__ib_read_terms(id, &event->param,
                          &request->conn.terms); /* accepting will report a failure */
    return NULL;
}

void rp__ib_request_arrived(struct ib_listener *listener, const struct ib_cm_event *event)
{
    struct ib_device *device = ib_device_of(&listener->handle.object);
    struct ibv_port_attr port;
    rp__ib_cm_monitor(device, event->id);
    if (rp__ib_port_attr(device, event->id->port_num, &port) == RP_OK &&
        rp__ib_route_mtu(event->id) > rp__ib_mtu_bytes(port.active_mtu)) {
        uint8_t hint[] = IB_MTU_REJECTION;
        hint[sizeof hint - 1] = (uint8_t)port.active_mtu;
        RP_LOG(RP_LOG_CM, "a request is rejected: its MTU is above the port's");
        reject_id(event->id, (struct rp__private_data){hint, sizeof hint});
        return;
    }
    const char *refusal = queue_request(listener, event);
    if (refusal != NULL) {
        RP_LOG(RP_LOG_CM, "a request is rejected: %s", refusal);
        rp__ib_request_drop(event->id);
    }
}

static rp_status send_acceptance(struct ib_conn *conn, struct rp__private_data data)
{
    struct rdma_conn_param offer = rp__ib_conn_param(conn->qp, data);
    offer.responder_resources = RP__MIN(offer.responder_resources, conn->param.responder_resources);
    offer.initiator_depth = RP__MIN(offer.initiator_depth, conn->param.initiator_depth);
    RP__TRY(ready_qp(conn, &offer));
    if (rp__rdma.rdma_accept(conn->id, &offer) != 0)
        return fail_handshake("cannot send the acceptance");
    conn->awaiting_peer = conn->device->iwarp;
    return RP_OK;
}

rp_status rp__ib_accept(rp_request *request, rp_qp *qp, struct rp__private_data data)
{
    struct ib_conn *conn = ib_request(request)->conn;
    if (conn->stage == IB_WITHDRAWN)
        return fail_given_up();
    const uint32_t mtu = rp__ib_route_mtu(conn->id);
    if (mtu > qp->attr.tuning.mtu)
        return rp_fail(RP_ERR_LIMIT,
                       "it asks for an MTU of %u and the QP allows %u; set tuning.mtu on the "
                       "connecting side, which chooses for both",
                       mtu, qp->attr.tuning.mtu);
    conn->qp = ib_qp(qp);
    conn->qp->conn = conn;
    conn->stage = IB_ACCEPTING;
    return send_acceptance(conn, data);
}

static void accept_event(struct ib_conn *conn, const struct ib_cm_event *event)
{
    switch (event->type) {
    case RDMA_CM_EVENT_DISCONNECTED:
        /* Only a peer that was connected says this, so its confirmation was lost on the way. */
        established(conn, no_data);
        peer_closed(conn);
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        established(conn, no_data);
        break;
    case RDMA_CM_EVENT_REJECTED:
    case RDMA_CM_EVENT_CONNECT_ERROR:
        conn_fail(conn, fail_given_up(), no_data);
        break;
    case RDMA_CM_EVENT_UNREACHABLE:
        conn_fail(conn, rp_fail(RP_ERR_TIMEOUT, "the peer never confirmed"), no_data);
        break;
    default:
        break;
    }
}

void rp__ib_reject(rp_request *request, struct rp__private_data data)
{
    struct ib_conn *conn = ib_request(request)->conn;
    rp__rdma.rdma_reject(conn->id, data.bytes, (uint8_t)data.length);
    conn_destroy(conn);
}

/* Events. */

static void dispatch(struct ib_conn *conn, const struct ib_cm_event *event)
{
    /* A rejection can follow an acceptance, if the peer gave up at the same moment. */
    const bool ended =
        event->type == RDMA_CM_EVENT_DISCONNECTED || event->type == RDMA_CM_EVENT_REJECTED;
    const bool answered = conn->awaiting_peer && event->type != RDMA_CM_EVENT_ADDR_CHANGE;
    if (answered)
        conn->awaiting_peer = false;
    switch (conn->stage) {
    case IB_REQUESTED:
    case IB_WITHDRAWN:
        if (ended)
            conn->stage = IB_WITHDRAWN;
        break;
    case IB_ACCEPTING:
        accept_event(conn, event);
        break;
    case IB_DIALLING:
        dial_event(conn, event, answered);
        break;
    case IB_CONNECTED:
        if (ended)
            peer_closed(conn);
        break;
    case IB_CLOSING:
        if (ended || event->type == RDMA_CM_EVENT_TIMEWAIT_EXIT)
            conn_destroy(conn);
        break;
    case IB_ABANDONED:
        break;
    }
}

static void channel_ready(struct rp__watch *watch, uint32_t epoll_events)
{
    struct ib_device *device = RP__CONTAINER(watch, struct ib_device, cm_watch);
    struct ib_cm_event event;
    (void)epoll_events;
    for (int i = 0;
         i < EVENTS_PER_TURN && rp__ib_cm_next_event(device, &device->cm_channel, watch, &event);
         i++) {
        RP_LOG(RP_LOG_CM, "%s: %s, status %d", device->handle.info.name,
               rp__rdma.rdma_event_str(event.type), event.status);
        if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL && event.on_this_device)
            rp__ib_lose(device, RP_EVENT_DEVICE_REMOVED);
        else if (event.conn != NULL)
            dispatch(event.conn, &event);
    }
}

/* The device's channel. */

rp_status rp__ib_cm_start(struct ib_device *device)
{
    if (device->cm_channel.verbs != NULL)
        return RP_OK;
    RP__TRY(rp__ib_load_cm());
    RP__TRY(rp__ib_cm_channel_open(&device->cm_channel, device));
    const rp_status status =
        rp__ib_watch(device, &device->cm_watch, device->cm_channel.verbs->fd, channel_ready);
    if (status != RP_OK) {
        rp__ib_cm_channel_close(&device->cm_channel);
        return status;
    }
    rp__list_init(&device->conns);
    rp__list_init(&device->abandoned);
    pthread_cond_init(&device->abandoned_ended, NULL);
    return RP_OK;
}

void rp__ib_cm_stop(struct ib_device *device)
{
    if (device->cm_channel.verbs == NULL)
        return;
    RP__LIST_EACH (node, &device->conns)
        conn_destroy(RP__CONTAINER(node, struct ib_conn, node));
    while (!rp__list_empty(&device->abandoned))
        pthread_cond_wait(&device->abandoned_ended, &device->handle.mutex);
    pthread_cond_destroy(&device->abandoned_ended);
    rp__ib_cm_stop_monitor(device);
    rp__ib_unwatch(device, &device->cm_watch);
    rp__ib_cm_channel_close(&device->cm_channel);
}
