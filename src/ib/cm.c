/* Managed connections over librdmacm. An rdma_cm_id never owns a QP: we ask it for the attributes
 * and move the QP ourselves, so the QP can exist first and outlive a failed attempt. The device's
 * mutex guards everything here. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/settings.h"
#include "ib/ib.h"
#include "ib/ip.h"

enum ib_stage {
    IB_LISTENING,
    IB_REQUESTED, /* the application has not answered yet */
    IB_WITHDRAWN, /* the requester gave up meanwhile */
    IB_ACCEPTING,
    IB_DIALLING,
    IB_CONNECTED,
    IB_CLOSING, /* it has no owner, and lives on so that the kernel repeats a lost disconnect
                   message */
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

/* One identifier, and what it is being used for. */
struct ib_conn {
    struct rp__list node;
    struct ib_device *device;
    struct rdma_cm_id *id;
    enum ib_stage stage;
    struct ib_qp *qp;
    rp_listener *listener;
    bool this_host_only;             /* listening */
    struct rdma_conn_param proposal; /* requested; without its private data */
    struct ib_dial dial;
};

/* A copy of an event that has been acknowledged, so that its identifier can be destroyed. */
struct ib_cm_event {
    enum rdma_cm_event_type type;
    int status;
    struct rdma_cm_id *id;
    struct rdma_conn_param param;
    struct rp__private_data data;
};

/* The kernel lets a request name an MTU that the listener's port cannot carry. We reject it with
 * this text, and the code of our MTU in place of its terminator. */
#define IB_MTU_REJECTION "rdmaproxy: MTU too large "

static const struct rp__private_data no_data;

static rp_status start_channel(struct ib_device *device);

#define EVENTS_PER_TURN 64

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

static void conn_destroy(struct ib_conn *conn)
{
    if (conn->qp != NULL)
        conn->qp->conn = NULL;
    if (conn->id != NULL)
        rp__rdma.rdma_destroy_id(conn->id);
    rp__list_remove(&conn->node);
    free(conn);
}

/* Ends an attempt and reports it. A null `cause` stands for the latest error message. */
static void conn_fail(struct ib_conn *conn, rp_status status, struct rp__private_data data,
                      const char *cause)
{
    rp_qp *qp = &conn->qp->handle;
    const struct rp__saved_error kept = rp__save_error();
    conn_destroy(conn);
    rp__conn_failed(qp, status, data, cause != NULL ? cause : kept.text);
}

static bool names_device(const struct ib_device *device, const struct rdma_cm_id *id)
{
    return id->verbs != NULL &&
           strcmp(rp__rdma.ibv_get_device_name(id->verbs->device), device->handle.info.name) == 0;
}

/* An idle identifier on the device. It hears of the device's removal, and keeps librdmacm from
 * setting the device up and down for each connection. We can do without it. */
static void bind_monitor(struct ib_device *device, struct sockaddr_storage address)
{
    if (rp__rdma.rdma_create_id(device->cm_channel, &device->cm_monitor, NULL, RDMA_PS_UDP) != 0) {
        device->cm_monitor = NULL;
        return;
    }
    *rp__ib_ip_port(&address) = 0;
    if (rp__rdma.rdma_bind_addr(device->cm_monitor, (struct sockaddr *)&address) != 0 ||
        !names_device(device, device->cm_monitor)) {
        rp__rdma.rdma_destroy_id(device->cm_monitor);
        device->cm_monitor = NULL;
    }
}

/* Whether the identifier is bound to this device. */
static bool is_ours(struct ib_device *device, struct rdma_cm_id *id)
{
    if (!names_device(device, id))
        return false;
    if (device->cm_monitor == NULL)
        bind_monitor(device, id->route.addr.src_storage);
    return true;
}

/* librdmacm has a context of its own, and never closes that of the last device to leave. Soft-RoCE
 * cannot take it back as an adapter's driver does, so the removal would hang until this process
 * exits and the device could not return. We point the dead context's descriptors at nothing. */
static void release_dead_context(const struct ibv_context *context)
{
    const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing < 0)
        return;
    dup3(nothing, context->cmd_fd, O_CLOEXEC);
    dup3(nothing, context->async_fd, O_CLOEXEC);
    close(nothing);
}

void rp__ib_cm_stop(struct ib_device *device)
{
    if (device->cm_channel == NULL)
        return;
    RP__LIST_EACH (node, &device->conns)
        conn_destroy(RP__CONTAINER(node, struct ib_conn, node));
    if (device->cm_monitor != NULL) {
        if (device->removed && device->soft_roce)
            release_dead_context(device->cm_monitor->verbs);
        rp__rdma.rdma_destroy_id(device->cm_monitor);
    }
    rp__ib_unwatch(device, &device->cm_watch);
    rp__rdma.rdma_destroy_event_channel(device->cm_channel);
}

static void peer_closed(struct ib_conn *conn)
{
    rp_qp *qp = &conn->qp->handle;
    rp__rdma.rdma_disconnect(conn->id); /* answers the peer */
    conn_destroy(conn);
    rp__conn_closed(qp, "the peer disconnected, or its process ended");
}

/* Gives the connection a fresh identifier, in place of any that it has. */
static rp_status open_id(struct ib_conn *conn)
{
    struct ib_device *device = conn->device;
    if (device->cm_channel == NULL)
        RP__TRY(start_channel(device));
    struct rdma_cm_id *id = NULL;
    if (rp__rdma.rdma_create_id(device->cm_channel, &id, conn, RDMA_PS_TCP) != 0)
        return rp__fail_errno(errno, "cannot create a connection identifier");
    if (conn->id != NULL)
        rp__rdma.rdma_destroy_id(conn->id);
    conn->id = id;
    return RP_OK;
}

/* RoCE cannot route a loopback address, so this puts the port's own in its place. */
static void replace_loopback(const struct ib_device *device, uint32_t port,
                             struct sockaddr_storage *ip)
{
    struct sockaddr_storage own;
    /* Every loopback address of a family leads to the same place. */
    const struct sockaddr_storage anyone = {.ss_family = ip->ss_family};
    if (rp__ib_own_address(device, port, &anyone, &own)) {
        *rp__ib_ip_port(&own) = *rp__ib_ip_port(ip);
        *ip = own;
    }
}

static void record_addresses(struct rdma_cm_id *id, rp_conn_info *info)
{
    rp__address_format_ip(rdma_get_local_addr(id), info->local_address);
    rp__address_format_ip(rdma_get_peer_addr(id), info->peer_address);
}

/* In bytes; 0 where there is no path, as on iWARP. */
static uint32_t route_mtu_of(const struct rdma_cm_id *id)
{
    return id->route.num_paths > 0 ? rp__ib_mtu_bytes((enum ibv_mtu)id->route.path_rec->mtu) : 0;
}

/* The limits and retry counts to send for `qp`. */
static struct rdma_conn_param conn_param(const struct ib_qp *qp, struct rp__private_data data)
{
    const rp_qp_tuning *tuning = &qp->handle.attr.tuning;
    return (struct rdma_conn_param){
        .private_data = data.length != 0 ? data.bytes : NULL,
        .private_data_len = (uint8_t)data.length,
        .responder_resources = (uint8_t)tuning->reads_in_flight,
        .initiator_depth = (uint8_t)tuning->reads_in_flight,
        .flow_control = 1,
        .retry_count = rp__ib_retry_code(tuning->retries),
        .rnr_retry_count = rp__ib_retry_code(tuning->rnr_retries),
        .srq = qp->handle.attr.srq != NULL,
        .qp_num = qp->verbs->qp_num,
    };
}

static void record_step(rp_qp *qp, const struct rdma_cm_id *id, const struct ibv_qp_attr *attr)
{
    if (attr->qp_state == IBV_QPS_INIT) {
        qp->attr.port = id->port_num;
    } else if (attr->qp_state == IBV_QPS_RTR) {
        const struct rdma_ib_addr *gids = &id->route.addr.addr.ibaddr;
        qp->peer = (rp_endpoint){.qp_num = attr->dest_qp_num,
                                 .psn = attr->rq_psn,
                                 .mtu = rp__ib_mtu_bytes(attr->path_mtu),
                                 .lid = qp->local.lid != 0 ? attr->ah_attr.dlid : 0};
        memcpy(qp->peer.gid.bytes, gids->dgid.raw, sizeof qp->peer.gid.bytes);
        memcpy(qp->local.gid.bytes, gids->sgid.raw, sizeof qp->local.gid.bytes);
    } else {
        qp->local.psn = attr->sq_psn;
        if (attr->max_rd_atomic != 0)
            qp->attr.tuning.reads_in_flight = attr->max_rd_atomic;
    }
    rp__qp_set_state(qp, (rp_qp_state)attr->qp_state);
}

/* INIT is entered again because the route decides the port and the partition. */
static rp_status ready_qp(struct ib_conn *conn, const struct rdma_conn_param *limits)
{
    struct ib_qp *qp = conn->qp;
    if (conn->device->iwarp)
        return RP_OK; /* its driver moves the QP */
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask = 0;
        if (rp__rdma.rdma_init_qp_attr(conn->id, &attr, &mask) != 0)
            return errno == EINVAL ? rp_fail(RP_ERR_DISCONNECTED, "the peer has given up")
                                   : rp__fail_errno(errno, "cannot read the connection's path");
        attr.max_dest_rd_atomic = RP__MIN(attr.max_dest_rd_atomic, limits->responder_resources);
        attr.max_rd_atomic = RP__MIN(attr.max_rd_atomic, limits->initiator_depth);
        RP__TRY(rp__ib_qp_step(qp, &attr, mask, &qp->handle.attr.tuning));
        record_step(&qp->handle, conn->id, &attr);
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
    if (conn->stage != IB_CONNECTED || rp__rdma.rdma_disconnect(conn->id) != 0) {
        conn_destroy(conn);
        return;
    }
    conn->stage = IB_CLOSING;
    conn->qp = NULL;
    ib_qp(qp)->conn = NULL;
}

/* The connecting side. */

#define RESOLVE_TIMEOUT_MS 5000
#define RESTARTS_MAX 6
#define PATH_SELECTOR_EXACTLY (2U << 6)

/* The reasons that InfiniBand's connection manager gives for a rejection. */
enum { REJECT_NO_LISTENER = 8, REJECT_STALE = 10, REJECT_MTU = 26, REJECT_BY_APPLICATION = 28 };

/* Short enough that an absent host is reported as that, and not as a timeout. */
static int resolve_timeout_ms(void)
{
    const uint64_t whole_ms = rp__setting(RP__SETTING_CONNECT_TIMEOUT) / RP__NS_PER_MS;
    return (int)RP__MIN(whole_ms / 2 + 1, RESOLVE_TIMEOUT_MS);
}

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

static rp_status start(struct ib_conn *conn)
{
    struct ib_dial *dial = &conn->dial;
    struct sockaddr *source =
        dial->source.ss_family != AF_UNSPEC ? (struct sockaddr *)&dial->source : NULL;
    RP__TRY(open_id(conn));
    if (rp__rdma.rdma_resolve_addr(conn->id, source, (struct sockaddr *)&dial->destination,
                                   resolve_timeout_ms()) != 0)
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

rp_status rp__ib_connect(rp_qp *qp, const struct rp__address *address, struct rp__private_data data)
{
    struct ib_conn *conn = conn_create(ib_device_of(&qp->object), IB_DIALLING);
    if (conn == NULL)
        return RP_ERR_NO_MEMORY;
    struct ib_dial *dial = &conn->dial;
    conn->qp = ib_qp(qp);
    conn->qp->conn = conn;
    dial->destination = address->ip;
    if (rp__ib_ip_is_loopback(&address->ip) || rp__ib_ip_is_any(&address->ip))
        replace_loopback(conn->device, qp->attr.port, &dial->destination);
    dial->data_length = (uint8_t)data.length;
    if (data.length != 0)
        memcpy(dial->data, data.bytes, data.length);
    rp__address_format_ip((const struct sockaddr *)&dial->destination, qp->conn.peer_address);
    const rp_status status = start(conn);
    if (status != RP_OK)
        conn_destroy(conn);
    return status;
}

/* With several adapters on one network, only a source address makes the kernel pick ours. */
static rp_status insist_on_device(struct ib_conn *conn)
{
    struct ib_dial *dial = &conn->dial;
    if (dial->source.ss_family == AF_UNSPEC &&
        rp__ib_own_address(conn->device, conn->qp->handle.attr.port, &dial->destination,
                           &dial->source))
        return restart(conn, "the route leads through another device");
    return rp_fail(RP_ERR_UNREACHABLE,
                   "the route leads through %s, not %s; rp_device_open_route() opens the right one",
                   rp__rdma.ibv_get_device_name(conn->id->verbs->device),
                   conn->device->handle.info.name);
}

static rp_status address_resolved(struct ib_conn *conn)
{
    struct rdma_cm_id *id = conn->id;
    struct ibv_path_data *path = &conn->dial.path;
    if (!is_ours(conn->device, id))
        return insist_on_device(conn);
    record_addresses(id, &conn->qp->handle.conn);
    const int result =
        path->flags == 0
            ? rp__rdma.rdma_resolve_route(id, resolve_timeout_ms())
            : rp__rdma.rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path, sizeof *path);
    return result == 0 ? RP_OK : fail_unreachable(conn, errno);
}

/* Both ends take the MTU from the request, and a route cannot be edited once it is resolved. So we
 * start again, and hand the kernel the same route with a lower MTU. */
static rp_status restart_with_mtu(struct ib_conn *conn, enum ibv_mtu mtu)
{
    const struct ibv_sa_path_rec *route = conn->id->route.path_rec;
    conn->dial.path = (struct ibv_path_data){
        .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
        .path = {.dgid = route->dgid,
                 .sgid = route->sgid,
                 .dlid = route->dlid,
                 .slid = route->slid,
                 .flowlabel_hoplimit = htobe32(be32toh(route->flow_label) << 8 | route->hop_limit),
                 .tclass = route->traffic_class,
                 .reversible_numpath = IBV_PATH_RECORD_REVERSIBLE | 1,
                 .pkey = route->pkey,
                 .qosclass_sl = htobe16(route->sl),
                 .mtu = (uint8_t)(PATH_SELECTOR_EXACTLY | mtu),
                 .rate = (uint8_t)(PATH_SELECTOR_EXACTLY | route->rate),
                 .packetlifetime = (uint8_t)(PATH_SELECTOR_EXACTLY | route->packet_life_time)},
    };
    return restart(conn, "the route's MTU is too large");
}

static rp_status route_resolved(struct ib_conn *conn)
{
    const struct ib_dial *dial = &conn->dial;
    const uint32_t route_mtu = route_mtu_of(conn->id);
    const uint32_t mtu = rp__ib_mtu_within(route_mtu, conn->qp->handle.attr.tuning.mtu);
    if (mtu < route_mtu)
        return restart_with_mtu(conn, rp__ib_mtu_code(mtu));
    struct rdma_conn_param offer =
        conn_param(conn->qp, (struct rp__private_data){dial->data, dial->data_length});
    if (rp__rdma.rdma_connect(conn->id, &offer) != 0)
        return rp__fail_errno(errno, "cannot send the request");
    return RP_OK;
}

static rp_status accepted(struct ib_conn *conn, const struct ib_cm_event *event)
{
    const struct rdma_conn_param limits = conn_param(conn->qp, no_data);
    RP__TRY(ready_qp(conn, &limits));
    if (rp__rdma.rdma_establish(conn->id) != 0)
        return errno == EINVAL ? rp_fail(RP_ERR_DISCONNECTED, "the peer has given up")
                               : rp__fail_errno(errno, "cannot confirm the connection");
    established(conn, event->data);
    return RP_OK;
}

/* The MTU that a rejection asks for, or 0. */
static uint32_t mtu_asked_for(const struct ib_conn *conn, const struct ib_cm_event *event)
{
    const size_t code_at = strlen(IB_MTU_REJECTION);
    const uint32_t tried = route_mtu_of(conn->id);
    uint32_t asked = 0;
    if (event->status == REJECT_MTU)
        asked = tried / 2;
    else if (event->data.length > code_at &&
             memcmp(event->data.bytes, IB_MTU_REJECTION, code_at) == 0)
        asked = rp__ib_mtu_bytes((enum ibv_mtu)event->data.bytes[code_at]);
    return asked >= rp__ib_mtu_bytes(IBV_MTU_256) && asked < tried ? asked : 0;
}

static rp_status rejected(struct ib_conn *conn, const struct ib_cm_event *event)
{
    const uint32_t mtu = mtu_asked_for(conn, event);
    if (mtu != 0)
        return restart_with_mtu(conn, rp__ib_mtu_code(mtu));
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
    case RDMA_CM_EVENT_ESTABLISHED: /* iWARP has no reply to confirm */
        established(conn, event->data);
        return RP_OK;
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

static void dial_event(struct ib_conn *conn, const struct ib_cm_event *event)
{
    const rp_status status = advance(conn, event);
    if (status != RP_OK)
        conn_fail(conn, status, status == RP_ERR_REJECTED ? event->data : no_data, NULL);
}

rp_status rp__ib_route(const struct rp__address *address, char device_name[RP_NAME_MAX])
{
    struct sockaddr_storage ip = address->ip;
    if (rp__ib_ip_is_loopback(&ip) || rp__ib_ip_is_any(&ip))
        return rp_fail(RP_ERR_UNREACHABLE, "no verbs device carries loopback traffic");
    if (rp__ib_load_cm() != RP_OK)
        return rp_fail(RP_ERR_UNREACHABLE, "%s", rp_last_error());
    struct rdma_cm_id *id = NULL;
    if (rp__rdma.rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) != 0)
        return rp_fail(RP_ERR_UNREACHABLE, "there is no verbs device, or no rdma_ucm module");
    rp_status status = RP_OK;
    /* Without a channel the call waits. */
    rp__rdma.rdma_resolve_addr(id, NULL, (struct sockaddr *)&ip, resolve_timeout_ms());
    if (id->verbs != NULL)
        snprintf(device_name, RP_NAME_MAX, "%s", rp__rdma.ibv_get_device_name(id->verbs->device));
    else
        status = rp_fail(RP_ERR_UNREACHABLE, "no verbs device has a route to a host that answers");
    rp__rdma.rdma_destroy_id(id);
    return status;
}

/* The listening side. */

static struct ib_listener *ib_listener(rp_listener *handle)
{
    return (struct ib_listener *)handle;
}

static struct ib_request *ib_request(rp_request *handle)
{
    return (struct ib_request *)handle;
}

static rp_status fail_listen(const struct ib_device *device, const struct sockaddr_storage *ip,
                             int error)
{
    char text[RP_ADDRESS_MAX];
    rp__address_format_ip((const struct sockaddr *)ip, text);
    if (error == EADDRINUSE)
        return rp_fail(RP_ERR_ADDRESS_IN_USE,
                       "cannot listen at %s: the port is in use; `rdma resource show cm_id` names "
                       "its owner, and port 0 picks a free one",
                       text);
    if (error == ENODEV || error == EADDRNOTAVAIL)
        return rp_fail(RP_ERR_UNREACHABLE,
                       "cannot listen at %s: it is not an address of %s; use that of the adapter's "
                       "network interface, or `*`",
                       text, device->handle.info.name);
    return rp__fail_errno(error, "cannot listen at %s", text);
}

static rp_status bind_and_listen(struct ib_conn *conn, struct sockaddr_storage ip)
{
    struct ib_device *device = conn->device;
    conn->this_host_only = rp__ib_ip_is_loopback(&ip);
    if (conn->this_host_only)
        replace_loopback(device, device->handle.info.default_port, &ip);
    RP__TRY(open_id(conn));
    if (rp__rdma.rdma_bind_addr(conn->id, (struct sockaddr *)&ip) != 0)
        return fail_listen(device, &ip, errno);
    if (conn->id->verbs != NULL && !is_ours(device, conn->id))
        return fail_listen(device, &ip, ENODEV);
    /* Core keeps the caller's backlog. The kernel's only has to cover our thread's delay. */
    if (rp__rdma.rdma_listen(conn->id, 0) != 0)
        return fail_listen(device, &ip, errno);
    return RP_OK;
}

rp_status rp__ib_listen(rp_listener *listener, const struct rp__address *address)
{
    struct ib_conn *conn = conn_create(ib_device_of(&listener->object), IB_LISTENING);
    if (conn == NULL)
        return RP_ERR_NO_MEMORY;
    const rp_status status = bind_and_listen(conn, address->ip);
    if (status != RP_OK) {
        conn_destroy(conn);
        return status;
    }
    conn->listener = listener;
    ib_listener(listener)->conn = conn;
    listener->port = ntohs(*rp__ib_ip_port(&conn->id->route.addr.src_storage));
    rp__address_format_ip(rdma_get_local_addr(conn->id), listener->address);
    return RP_OK;
}

void rp__ib_unlisten(rp_listener *listener)
{
    conn_destroy(ib_listener(listener)->conn);
}

static void reject_unseen(struct rdma_cm_id *id, struct rp__private_data data, const char *why)
{
    RP_LOG(RP_LOG_CM, "a request is rejected: %s", why);
    rp__rdma.rdma_reject(id, data.bytes, (uint8_t)data.length);
    rp__rdma.rdma_destroy_id(id);
}

/* Whether the request got its answer here, without the application. */
static bool screen(const struct ib_conn *listening, struct rdma_cm_id *id)
{
    const struct rdma_addr *ends = &id->route.addr;
    struct ibv_port_attr port;
    if (!is_ours(listening->device, id)) {
        reject_unseen(id, no_data, "it came through another device");
    } else if (listening->this_host_only &&
               !rp__ib_ip_same_host(&ends->src_storage, &ends->dst_storage)) {
        reject_unseen(id, no_data, "the listener is for this host only");
    } else if (rp__ib_port_attr(listening->device, id->port_num, &port) == RP_OK &&
               route_mtu_of(id) > rp__ib_mtu_bytes(port.active_mtu)) {
        uint8_t hint[] = IB_MTU_REJECTION;
        hint[sizeof hint - 1] = (uint8_t)port.active_mtu;
        reject_unseen(id, (struct rp__private_data){hint, sizeof hint},
                      "its MTU is above the port's");
    } else {
        return false;
    }
    return true;
}

static void request_arrived(const struct ib_conn *listening, const struct ib_cm_event *event)
{
    struct rdma_cm_id *id = event->id;
    if (screen(listening, id))
        return;
    const struct rp__private_data data = {event->data.bytes,
                                          RP__MIN(event->data.length, RP_CONNECT_DATA_MAX)};
    struct ib_conn *conn = conn_create(listening->device, IB_REQUESTED);
    rp_request *request = conn != NULL ? rp__request_arrived(listening->listener, data) : NULL;
    if (request == NULL) {
        reject_unseen(id, no_data, "the backlog is full, or memory ran out");
        if (conn != NULL)
            conn_destroy(conn);
        return;
    }
    id->context = conn;
    conn->id = id;
    conn->proposal = event->param;
    ib_request(request)->conn = conn;
    record_addresses(id, &request->conn);
}

static rp_status send_acceptance(struct ib_conn *conn, struct rp__private_data data)
{
    const struct rdma_conn_param *proposal = &conn->proposal;
    struct rdma_conn_param offer = conn_param(conn->qp, data);
    offer.responder_resources = RP__MIN(offer.responder_resources, proposal->responder_resources);
    offer.initiator_depth = RP__MIN(offer.initiator_depth, proposal->initiator_depth);
    RP__TRY(ready_qp(conn, &offer));
    if (rp__rdma.rdma_accept(conn->id, &offer) != 0)
        return errno == EINVAL ? rp_fail(RP_ERR_DISCONNECTED, "the peer has given up")
                               : rp__fail_errno(errno, "cannot send the acceptance");
    return RP_OK;
}

rp_status rp__ib_accept(rp_request *request, rp_qp *qp, struct rp__private_data data)
{
    struct ib_conn *conn = ib_request(request)->conn;
    if (conn->stage == IB_WITHDRAWN)
        return rp_fail(RP_ERR_DISCONNECTED, "the peer has given up");
    const uint32_t mtu = route_mtu_of(conn->id);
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
        conn_fail(conn, RP_ERR_DISCONNECTED, no_data, "the peer has given up");
        break;
    case RDMA_CM_EVENT_UNREACHABLE:
        conn_fail(conn, RP_ERR_TIMEOUT, no_data, "the peer never confirmed");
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
    switch (conn->stage) {
    case IB_LISTENING:
        if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST)
            request_arrived(conn, event);
        break;
    case IB_REQUESTED:
    case IB_WITHDRAWN:
        if (ended)
            conn->stage = IB_WITHDRAWN;
        break;
    case IB_ACCEPTING:
        accept_event(conn, event);
        break;
    case IB_DIALLING:
        dial_event(conn, event);
        break;
    case IB_CONNECTED:
        if (ended)
            peer_closed(conn);
        break;
    case IB_CLOSING:
        if (ended || event->type == RDMA_CM_EVENT_TIMEWAIT_EXIT)
            conn_destroy(conn);
        break;
    }
}

static bool carries_data(enum rdma_cm_event_type type)
{
    return type == RDMA_CM_EVENT_CONNECT_REQUEST || type == RDMA_CM_EVENT_CONNECT_RESPONSE ||
           type == RDMA_CM_EVENT_REJECTED || type == RDMA_CM_EVENT_ESTABLISHED;
}

static void handle_event(struct ib_device *device, struct rdma_cm_event *raw)
{
    uint8_t data[RP_ACCEPT_DATA_MAX];
    struct ib_cm_event event = {raw->event, raw->status, raw->id, raw->param.conn, {data, 0}};
    if (carries_data(event.type) && event.param.private_data != NULL) {
        event.data.length = RP__MIN(event.param.private_data_len, RP_ACCEPT_DATA_MAX);
        memcpy(data, event.param.private_data, event.data.length);
    }
    const bool request = event.type == RDMA_CM_EVENT_CONNECT_REQUEST;
    struct ib_conn *conn = (request ? raw->listen_id : raw->id)->context;
    rp__rdma.rdma_ack_cm_event(raw);
    RP_LOG(RP_LOG_CM, "%s: %s, status %d", device->handle.info.name,
           rp__rdma.rdma_event_str(event.type), event.status);
    if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL && names_device(device, event.id))
        rp__ib_lose(device, RP_EVENT_DEVICE_REMOVED);
    else if (conn != NULL)
        dispatch(conn, &event);
}

static void channel_ready(struct rp__watch *watch, uint32_t epoll_events)
{
    struct ib_device *device = RP__CONTAINER(watch, struct ib_device, cm_watch);
    (void)epoll_events;
    for (int i = 0; i < EVENTS_PER_TURN; i++) {
        struct rdma_cm_event *event = NULL;
        if (rp__rdma.rdma_get_cm_event(device->cm_channel, &event) == 0) {
            handle_event(device, event);
            continue;
        }
        /* The kernel refuses a process that has changed its credentials, and would keep us busy. */
        if (errno == EACCES || errno == EBADF) {
            RP_LOG(RP_LOG_ERROR,
                   "%s: cannot read connection events any more; open the device "
                   "after changing user, not before",
                   device->handle.info.name);
            rp__ib_unwatch(device, watch);
        }
        return;
    }
}

static rp_status start_channel(struct ib_device *device)
{
    RP__TRY(rp__ib_load_cm());
    struct rdma_event_channel *channel = rp__rdma.rdma_create_event_channel();
    if (channel == NULL && (errno == ENOENT || errno == ENODEV))
        return rp_fail(RP_ERR_UNSUPPORTED,
                       "cannot use addresses on %s: /dev/infiniband/rdma_cm is missing; run "
                       "`modprobe rdma_ucm`, or pass it to the container",
                       device->handle.info.name);
    if (channel == NULL)
        return rp__fail_errno(errno, "cannot open /dev/infiniband/rdma_cm");
    device->cm_watch = (struct rp__watch){.fd = channel->fd, .ready = channel_ready};
    const rp_status status = rp__ib_watch(device, &device->cm_watch);
    if (status == RP_OK)
        device->cm_channel = channel;
    else
        rp__rdma.rdma_destroy_event_channel(channel);
    return status;
}
