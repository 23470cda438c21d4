/* The listening side: requests, and their acceptance or rejection. */
#include <errno.h>
#include <string.h>

#include "ib/cm.h"

static const struct rp__private_data no_data;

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

static rp_status bind_and_listen(struct ib_exchange *exchange, struct sockaddr_storage ip)
{
    struct ib_device *device = exchange->device;
    exchange->this_host_only = rp__ib_ip_is_loopback(&ip);
    if (exchange->this_host_only)
        rp__ib_cm_unloop(device, device->handle.info.default_port, &ip);
    RP__TRY(rp__ib_cm_open_id(exchange));
    if (rp__rdma.rdma_bind_addr(exchange->id, (struct sockaddr *)&ip) != 0)
        return fail_listen(device, &ip, errno);
    if (exchange->id->verbs != NULL && !rp__ib_cm_is_ours(device, exchange->id))
        return fail_listen(device, &ip, ENODEV);
    /* Core keeps the caller's backlog. The kernel's only has to cover our thread's delay. */
    if (rp__rdma.rdma_listen(exchange->id, 0) != 0)
        return fail_listen(device, &ip, errno);
    return RP_OK;
}

rp_status rp__ib_listen(rp_listener *listener, const struct rp__address *address)
{
    struct ib_exchange *exchange =
        rp__ib_exchange_create(ib_device_of(&listener->object), IB_LISTENING);
    if (exchange == NULL)
        return RP_ERR_NO_MEMORY;
    const rp_status status = bind_and_listen(exchange, address->ip);
    if (status != RP_OK) {
        rp__ib_exchange_destroy(exchange);
        return status;
    }
    exchange->listener = listener;
    ib_listener(listener)->exchange = exchange;
    listener->port = ntohs(*rp__ib_ip_port(&exchange->id->route.addr.src_storage));
    rp__address_format_ip(rdma_get_local_addr(exchange->id), listener->address);
    return RP_OK;
}

void rp__ib_unlisten(rp_listener *listener)
{
    rp__ib_exchange_destroy(ib_listener(listener)->exchange);
}

static void turn_away(struct rdma_cm_id *id, struct rp__private_data data, const char *why)
{
    RP_LOG(RP_LOG_CM, "a request is rejected: %s", why);
    rp__rdma.rdma_reject(id, data.bytes, (uint8_t)data.length);
    rp__rdma.rdma_destroy_id(id);
}

/* Whether the request got its answer here, without the application. */
static bool screen(const struct ib_exchange *listening, struct rdma_cm_id *id)
{
    const struct rdma_addr *ends = &id->route.addr;
    struct ibv_port_attr port;
    if (!rp__ib_cm_is_ours(listening->device, id)) {
        turn_away(id, no_data, "it came through another device");
    } else if (listening->this_host_only &&
               !rp__ib_ip_same_host(&ends->src_storage, &ends->dst_storage)) {
        turn_away(id, no_data, "the listener is for this host only");
    } else if (rp__ib_port_attr(listening->device, id->port_num, &port) == RP_OK &&
               rp__ib_cm_route_mtu(id) > rp__ib_mtu_bytes(port.active_mtu)) {
        uint8_t hint[] = IB_MTU_REJECTION;
        hint[sizeof hint - 1] = (uint8_t)port.active_mtu;
        turn_away(id, (struct rp__private_data){hint, sizeof hint}, "its MTU is above the port's");
    } else {
        return false;
    }
    return true;
}

void rp__ib_request_arrived(const struct ib_exchange *listening, const struct ib_cm_event *event)
{
    struct rdma_cm_id *id = event->id;
    if (screen(listening, id))
        return;
    const struct rp__private_data data = {event->data.bytes,
                                          RP__MIN(event->data.length, RP_CONNECT_DATA_MAX)};
    struct ib_exchange *exchange = rp__ib_exchange_create(listening->device, IB_REQUESTED);
    rp_request *request = exchange != NULL ? rp__request_arrived(listening->listener, data) : NULL;
    if (request == NULL) {
        turn_away(id, no_data, "the backlog is full, or memory ran out");
        if (exchange != NULL)
            rp__ib_exchange_destroy(exchange);
        return;
    }
    id->context = exchange;
    exchange->id = id;
    exchange->proposal = event->param;
    ib_request(request)->exchange = exchange;
    rp__ib_cm_addresses(id, &request->conn);
}

static rp_status send_acceptance(struct ib_exchange *exchange, struct rp__private_data data)
{
    const struct rdma_conn_param *proposal = &exchange->proposal;
    struct rdma_conn_param offer = rp__ib_cm_offer(exchange->qp, data);
    offer.responder_resources = RP__MIN(offer.responder_resources, proposal->responder_resources);
    offer.initiator_depth = RP__MIN(offer.initiator_depth, proposal->initiator_depth);
    RP__TRY(rp__ib_cm_ready_qp(exchange, &offer));
    if (rp__rdma.rdma_accept(exchange->id, &offer) != 0)
        return errno == EINVAL ? rp_fail(RP_ERR_DISCONNECTED, "the peer has given up")
                               : rp__fail_errno(errno, "cannot send the acceptance");
    return RP_OK;
}

rp_status rp__ib_accept(rp_request *request, rp_qp *qp, struct rp__private_data data)
{
    struct ib_exchange *exchange = ib_request(request)->exchange;
    if (exchange->stage == IB_WITHDRAWN)
        return rp_fail(RP_ERR_DISCONNECTED, "the peer has given up");
    const uint32_t mtu = rp__ib_cm_route_mtu(exchange->id);
    if (mtu > qp->attr.tuning.mtu)
        return rp_fail(RP_ERR_LIMIT,
                       "it asks for an MTU of %u and the QP allows %u; set tuning.mtu on the "
                       "connecting side, which chooses for both",
                       mtu, qp->attr.tuning.mtu);
    exchange->qp = ib_qp(qp);
    exchange->qp->exchange = exchange;
    exchange->stage = IB_ACCEPTING;
    return send_acceptance(exchange, data);
}

void rp__ib_accept_event(struct ib_exchange *exchange, const struct ib_cm_event *event)
{
    switch (event->type) {
    case RDMA_CM_EVENT_DISCONNECTED:
        /* Only a peer that was connected says this, so its confirmation was lost on the way. */
        rp__ib_cm_established(exchange, no_data);
        rp__ib_cm_peer_closed(exchange);
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        rp__ib_cm_established(exchange, no_data);
        break;
    case RDMA_CM_EVENT_REJECTED:
    case RDMA_CM_EVENT_CONNECT_ERROR:
        rp__ib_exchange_fail(exchange, RP_ERR_DISCONNECTED, no_data, "the peer has given up");
        break;
    case RDMA_CM_EVENT_UNREACHABLE:
        rp__ib_exchange_fail(exchange, RP_ERR_TIMEOUT, no_data, "the peer never confirmed");
        break;
    default:
        break;
    }
}

void rp__ib_reject(rp_request *request, struct rp__private_data data)
{
    struct ib_exchange *exchange = ib_request(request)->exchange;
    rp__rdma.rdma_reject(exchange->id, data.bytes, (uint8_t)data.length);
    rp__ib_exchange_destroy(exchange);
}
