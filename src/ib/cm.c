/* What both ends of a managed connection share: the event channel, readying the QP, and the end. */
#include "ib/cm.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EVENTS_PER_TURN 64

struct ib_exchange *rp__ib_exchange_create(struct ib_device *device, enum ib_stage stage)
{
    struct ib_exchange *exchange = calloc(1, sizeof *exchange);
    if (exchange == NULL) {
        rp__fail_errno(ENOMEM, "cannot keep track of a connection");
        return NULL;
    }
    exchange->device = device;
    exchange->stage = stage;
    rp__list_append(&device->exchanges, &exchange->node);
    return exchange;
}

void rp__ib_exchange_destroy(struct ib_exchange *exchange)
{
    if (exchange->qp != NULL)
        exchange->qp->exchange = NULL;
    if (exchange->id != NULL)
        rp__rdma.rdma_destroy_id(exchange->id);
    rp__list_remove(&exchange->node);
    free(exchange);
}

void rp__ib_exchange_fail(struct ib_exchange *exchange, rp_status status,
                          struct rp__private_data data, const char *cause)
{
    rp_qp *qp = &exchange->qp->handle;
    const struct rp__saved_error kept = rp__save_error();
    rp__ib_exchange_destroy(exchange);
    rp__conn_failed(qp, status, data, cause != NULL ? cause : kept.text);
}

static bool names_device(const struct ib_device *device, const struct rdma_cm_id *id)
{
    return id->verbs != NULL &&
           strcmp(rp__rdma.ibv_get_device_name(id->verbs->device), device->handle.info.name) == 0;
}

/* An idle identifier on the device. It hears of the device's removal, and keeps librdmacm from
 * setting the device up and down for each connection. We can do without it. */
static void drop_anchor(struct ib_device *device, struct sockaddr_storage address)
{
    if (rp__rdma.rdma_create_id(device->cm_channel, &device->cm_anchor, NULL, RDMA_PS_UDP) != 0) {
        device->cm_anchor = NULL;
        return;
    }
    *rp__ib_ip_port(&address) = 0;
    if (rp__rdma.rdma_bind_addr(device->cm_anchor, (struct sockaddr *)&address) != 0 ||
        !names_device(device, device->cm_anchor)) {
        rp__rdma.rdma_destroy_id(device->cm_anchor);
        device->cm_anchor = NULL;
    }
}

bool rp__ib_cm_is_ours(struct ib_device *device, struct rdma_cm_id *id)
{
    if (!names_device(device, id))
        return false;
    if (device->cm_anchor == NULL)
        drop_anchor(device, id->route.addr.src_storage);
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
    RP__LIST_EACH (node, &device->exchanges)
        rp__ib_exchange_destroy(RP__CONTAINER(node, struct ib_exchange, node));
    if (device->cm_anchor != NULL) {
        if (device->removed && device->soft_roce)
            release_dead_context(device->cm_anchor->verbs);
        rp__rdma.rdma_destroy_id(device->cm_anchor);
    }
    rp__ib_unwatch(device, &device->cm_watch);
    rp__rdma.rdma_destroy_event_channel(device->cm_channel);
}

void rp__ib_cm_peer_closed(struct ib_exchange *exchange)
{
    rp_qp *qp = &exchange->qp->handle;
    rp__rdma.rdma_disconnect(exchange->id); /* answers the peer */
    rp__ib_exchange_destroy(exchange);
    rp__conn_closed(qp, "the peer disconnected, or its process ended");
}

static void dispatch(struct ib_exchange *exchange, const struct ib_cm_event *event)
{
    /* A rejection can follow an acceptance, if the peer gave up at the same moment. */
    const bool ended =
        event->type == RDMA_CM_EVENT_DISCONNECTED || event->type == RDMA_CM_EVENT_REJECTED;
    switch (exchange->stage) {
    case IB_LISTENING:
        if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST)
            rp__ib_request_arrived(exchange, event);
        break;
    case IB_REQUESTED:
    case IB_WITHDRAWN:
        if (ended)
            exchange->stage = IB_WITHDRAWN;
        break;
    case IB_ACCEPTING:
        rp__ib_accept_event(exchange, event);
        break;
    case IB_DIALLING:
        rp__ib_dial_event(exchange, event);
        break;
    case IB_CONNECTED:
        if (ended)
            rp__ib_cm_peer_closed(exchange);
        break;
    case IB_CLOSING:
        if (ended || event->type == RDMA_CM_EVENT_TIMEWAIT_EXIT)
            rp__ib_exchange_destroy(exchange);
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
    struct ib_exchange *exchange = (request ? raw->listen_id : raw->id)->context;
    rp__rdma.rdma_ack_cm_event(raw);
    RP_LOG(RP_LOG_CM, "%s: %s, status %d", device->handle.info.name,
           rp__rdma.rdma_event_str(event.type), event.status);
    if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL && names_device(device, event.id))
        rp__ib_lose(device, RP_EVENT_DEVICE_REMOVED);
    else if (exchange != NULL)
        dispatch(exchange, &event);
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

rp_status rp__ib_cm_open_id(struct ib_exchange *exchange)
{
    struct ib_device *device = exchange->device;
    if (device->cm_channel == NULL)
        RP__TRY(start_channel(device));
    struct rdma_cm_id *id = NULL;
    if (rp__rdma.rdma_create_id(device->cm_channel, &id, exchange, RDMA_PS_TCP) != 0)
        return rp__fail_errno(errno, "cannot create a connection identifier");
    if (exchange->id != NULL)
        rp__rdma.rdma_destroy_id(exchange->id);
    exchange->id = id;
    return RP_OK;
}

void rp__ib_cm_unloop(const struct ib_device *device, uint32_t port, struct sockaddr_storage *ip)
{
    struct sockaddr_storage own;
    /* Every loopback address of a family leads to the same place. */
    const struct sockaddr_storage anyone = {.ss_family = ip->ss_family};
    if (rp__ib_own_address(device, port, &anyone, &own)) {
        *rp__ib_ip_port(&own) = *rp__ib_ip_port(ip);
        *ip = own;
    }
}

void rp__ib_cm_addresses(struct rdma_cm_id *id, rp_conn_info *conn)
{
    rp__address_format_ip(rdma_get_local_addr(id), conn->local_address);
    rp__address_format_ip(rdma_get_peer_addr(id), conn->peer_address);
}

uint32_t rp__ib_cm_route_mtu(const struct rdma_cm_id *id)
{
    return id->route.num_paths > 0 ? rp__ib_mtu_bytes((enum ibv_mtu)id->route.path_rec->mtu) : 0;
}

struct rdma_conn_param rp__ib_cm_offer(const struct ib_qp *qp, struct rp__private_data data)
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
rp_status rp__ib_cm_ready_qp(struct ib_exchange *exchange, const struct rdma_conn_param *limits)
{
    struct ib_qp *qp = exchange->qp;
    if (exchange->device->iwarp)
        return RP_OK; /* its driver moves the QP */
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask = 0;
        if (rp__rdma.rdma_init_qp_attr(exchange->id, &attr, &mask) != 0)
            return errno == EINVAL ? rp_fail(RP_ERR_DISCONNECTED, "the peer has given up")
                                   : rp__fail_errno(errno, "cannot read the connection's path");
        attr.max_dest_rd_atomic = RP__MIN(attr.max_dest_rd_atomic, limits->responder_resources);
        attr.max_rd_atomic = RP__MIN(attr.max_rd_atomic, limits->initiator_depth);
        RP__TRY(rp__ib_qp_step(qp, &attr, mask, &qp->handle.attr.tuning));
        record_step(&qp->handle, exchange->id, &attr);
    }
    return RP_OK;
}

void rp__ib_cm_established(struct ib_exchange *exchange, struct rp__private_data data)
{
    rp_qp *qp = &exchange->qp->handle;
    if (exchange->device->iwarp)
        rp__qp_set_state(qp, RP_QP_RTS);
    exchange->stage = IB_CONNECTED;
    rp__conn_established(qp, data);
}

void rp__ib_disconnect(rp_qp *qp)
{
    struct ib_exchange *exchange = ib_qp(qp)->exchange;
    if (exchange == NULL)
        return;
    /* Destroying an identifier that is still in its exchange sends the peer a rejection. */
    if (exchange->stage != IB_CONNECTED || rp__rdma.rdma_disconnect(exchange->id) != 0) {
        rp__ib_exchange_destroy(exchange);
        return;
    }
    exchange->stage = IB_CLOSING;
    exchange->qp = NULL;
    ib_qp(qp)->exchange = NULL;
}
