/* The connecting side: address, route, request, reply. */
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/settings.h"
#include "ib/cm.h"

#define RESOLVE_TIMEOUT_MS 5000
#define RESTARTS_MAX 6
#define PATH_SELECTOR_EXACTLY (2U << 6)

/* The reasons that InfiniBand's connection manager gives for a rejection. */
enum { REJECT_NO_LISTENER = 8, REJECT_STALE = 10, REJECT_MTU = 26, REJECT_BY_APPLICATION = 28 };

static const struct rp__private_data no_data;

/* Short enough that an absent host is reported as that, and not as a timeout. */
static int resolve_timeout_ms(void)
{
    const uint64_t whole_ms = rp__setting(RP__SETTING_CONNECT_TIMEOUT) / RP__NS_PER_MS;
    return (int)RP__MIN(whole_ms / 2 + 1, RESOLVE_TIMEOUT_MS);
}

static rp_status fail_unreachable(const struct ib_exchange *exchange, int error)
{
    const char *name = exchange->device->handle.info.name;
    if (error == ETIMEDOUT)
        return rp_fail(RP_ERR_UNREACHABLE, "the host does not answer on %s's network", name);
    if (rp__ib_means_no_route(error) || error == EINVAL)
        return rp_fail(RP_ERR_UNREACHABLE,
                       "%s has no route to it; use an address on the adapter's own network", name);
    return rp__fail_errno(error, "cannot find a route on %s", name);
}

static rp_status start(struct ib_exchange *exchange)
{
    struct ib_dial *dial = &exchange->dial;
    struct sockaddr *source =
        dial->source.ss_family != AF_UNSPEC ? (struct sockaddr *)&dial->source : NULL;
    RP__TRY(rp__ib_cm_open_id(exchange));
    if (rp__rdma.rdma_resolve_addr(exchange->id, source, (struct sockaddr *)&dial->destination,
                                   resolve_timeout_ms()) != 0)
        return fail_unreachable(exchange, errno);
    return RP_OK;
}

static rp_status restart(struct ib_exchange *exchange, const char *why)
{
    RP_LOG(RP_LOG_CM, "QP %u starts again: %s", exchange->qp->verbs->qp_num, why);
    if (++exchange->dial.restarts > RESTARTS_MAX)
        return rp_fail(RP_ERR_PROTOCOL, "%s, after %d tries", why, RESTARTS_MAX);
    return start(exchange);
}

rp_status rp__ib_connect(rp_qp *qp, const struct rp__address *address, struct rp__private_data data)
{
    struct ib_exchange *exchange = rp__ib_exchange_create(ib_device_of(&qp->object), IB_DIALLING);
    if (exchange == NULL)
        return RP_ERR_NO_MEMORY;
    struct ib_dial *dial = &exchange->dial;
    exchange->qp = ib_qp(qp);
    exchange->qp->exchange = exchange;
    dial->destination = address->ip;
    if (rp__ib_ip_is_loopback(&address->ip) || rp__ib_ip_is_any(&address->ip))
        rp__ib_cm_unloop(exchange->device, qp->attr.port, &dial->destination);
    dial->data_length = (uint8_t)data.length;
    if (data.length != 0)
        memcpy(dial->data, data.bytes, data.length);
    rp__address_format_ip((const struct sockaddr *)&dial->destination, qp->conn.peer_address);
    const rp_status status = start(exchange);
    if (status != RP_OK)
        rp__ib_exchange_destroy(exchange);
    return status;
}

/* With several adapters on one network, only a source address makes the kernel pick ours. */
static rp_status insist_on_device(struct ib_exchange *exchange)
{
    struct ib_dial *dial = &exchange->dial;
    if (dial->source.ss_family == AF_UNSPEC &&
        rp__ib_own_address(exchange->device, exchange->qp->handle.attr.port, &dial->destination,
                           &dial->source))
        return restart(exchange, "the route leads through another device");
    return rp_fail(RP_ERR_UNREACHABLE,
                   "the route leads through %s, not %s; rp_device_open_route() opens the right one",
                   rp__rdma.ibv_get_device_name(exchange->id->verbs->device),
                   exchange->device->handle.info.name);
}

static rp_status address_resolved(struct ib_exchange *exchange)
{
    struct rdma_cm_id *id = exchange->id;
    struct ibv_path_data *path = &exchange->dial.path;
    if (!rp__ib_cm_is_ours(exchange->device, id))
        return insist_on_device(exchange);
    rp__ib_cm_addresses(id, &exchange->qp->handle.conn);
    const int result =
        path->flags == 0
            ? rp__rdma.rdma_resolve_route(id, resolve_timeout_ms())
            : rp__rdma.rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path, sizeof *path);
    return result == 0 ? RP_OK : fail_unreachable(exchange, errno);
}

/* Both ends take the MTU from the request, and a route cannot be edited once it is resolved. So we
 * start again, and hand the kernel the same route with a lower MTU. */
static rp_status restart_with_mtu(struct ib_exchange *exchange, enum ibv_mtu mtu)
{
    const struct ibv_sa_path_rec *route = exchange->id->route.path_rec;
    exchange->dial.path = (struct ibv_path_data){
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
    return restart(exchange, "the route's MTU is too large");
}

static rp_status route_resolved(struct ib_exchange *exchange)
{
    const struct ib_dial *dial = &exchange->dial;
    const uint32_t route_mtu = rp__ib_cm_route_mtu(exchange->id);
    const uint32_t mtu = rp__ib_mtu_within(route_mtu, exchange->qp->handle.attr.tuning.mtu);
    if (mtu < route_mtu)
        return restart_with_mtu(exchange, rp__ib_mtu_code(mtu));
    struct rdma_conn_param offer =
        rp__ib_cm_offer(exchange->qp, (struct rp__private_data){dial->data, dial->data_length});
    if (rp__rdma.rdma_connect(exchange->id, &offer) != 0)
        return rp__fail_errno(errno, "cannot send the request");
    return RP_OK;
}

static rp_status accepted(struct ib_exchange *exchange, const struct ib_cm_event *event)
{
    const struct rdma_conn_param limits = rp__ib_cm_offer(exchange->qp, no_data);
    RP__TRY(rp__ib_cm_ready_qp(exchange, &limits));
    if (rp__rdma.rdma_establish(exchange->id) != 0)
        return errno == EINVAL ? rp_fail(RP_ERR_DISCONNECTED, "the peer has given up")
                               : rp__fail_errno(errno, "cannot confirm the connection");
    rp__ib_cm_established(exchange, event->data);
    return RP_OK;
}

/* The MTU that a rejection asks for, or 0. */
static uint32_t mtu_asked_for(const struct ib_exchange *exchange, const struct ib_cm_event *event)
{
    const size_t code_at = strlen(IB_MTU_REJECTION);
    const uint32_t tried = rp__ib_cm_route_mtu(exchange->id);
    uint32_t asked = 0;
    if (event->status == REJECT_MTU)
        asked = tried / 2;
    else if (event->data.length > code_at &&
             memcmp(event->data.bytes, IB_MTU_REJECTION, code_at) == 0)
        asked = rp__ib_mtu_bytes((enum ibv_mtu)event->data.bytes[code_at]);
    return asked >= rp__ib_mtu_bytes(IBV_MTU_256) && asked < tried ? asked : 0;
}

static rp_status rejected(struct ib_exchange *exchange, const struct ib_cm_event *event)
{
    const uint32_t mtu = mtu_asked_for(exchange, event);
    if (mtu != 0)
        return restart_with_mtu(exchange, rp__ib_mtu_code(mtu));
    switch (event->status) {
    case REJECT_STALE: /* the peer forgets that connection on seeing this request */
        return restart(exchange, "the peer still has a connection to this QP number");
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

static rp_status advance(struct ib_exchange *exchange, const struct ib_cm_event *event)
{
    switch (event->type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        return address_resolved(exchange);
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        return route_resolved(exchange);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
        return accepted(exchange, event);
    case RDMA_CM_EVENT_ESTABLISHED: /* iWARP has no reply to confirm */
        rp__ib_cm_established(exchange, event->data);
        return RP_OK;
    case RDMA_CM_EVENT_REJECTED:
        return rejected(exchange, event);
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
    case RDMA_CM_EVENT_DEVICE_REMOVAL: /* of another device, which the route led through */
        return fail_unreachable(exchange, event->status != 0 ? abs(event->status) : ENODEV);
    case RDMA_CM_EVENT_UNREACHABLE:
        return rp_fail(RP_ERR_TIMEOUT, "no RDMA device answers there");
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_DISCONNECTED:
        return rp_fail(RP_ERR_DISCONNECTED, "the exchange broke off, with status %d",
                       event->status);
    default:
        return RP_OK;
    }
}

void rp__ib_dial_event(struct ib_exchange *exchange, const struct ib_cm_event *event)
{
    const rp_status status = advance(exchange, event);
    if (status != RP_OK)
        rp__ib_exchange_fail(exchange, status, status == RP_ERR_REJECTED ? event->data : no_data,
                             NULL);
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
