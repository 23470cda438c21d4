/* From binding an identifier to destroying it, on the library's listeners and managed connections.
 *
 * In the UDP port space nothing stays connected: the active side only asks for the passive side's
 * QP number. It asks with a stand-in QP, and the answer is a rejection that carries a
 * `struct lookup_answer`. */
#include <endian.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "cm_endpoint.h"
#include "query.h"

/* InfiniBand's reasons for a rejection, which programs find in an event's status. */
#define REJECT_NO_LISTENER 8
#define REJECT_BY_PROGRAM 28
#define LOOKUP_REJECTED 2
#define LISTENER_GRACE_MS 200
#define KNOWN_LISTENER_GRACE_MS 5000
#define LISTENER_POLL_NS (5 * RP__NS_PER_MS)
#define LOOKUP_MAGIC 0x72705544U

/* In network byte order. */
struct lookup_answer {
    uint32_t magic;
    uint32_t qp_num;
    uint32_t qkey;
    uint32_t lid;
    rp_gid gid;
    uint8_t private_data[RP_REJECT_DATA_MAX - 32];
};

/* Where the latest attempt went, if it succeeded. Under the mutex. */
static char last_reached[RP_ADDRESS_MAX];

static struct sockaddr *source_of(struct layer_id *id)
{
    return &id->cm.route.addr.src_addr;
}

static void describe_route(struct layer_id *id)
{
    const struct rdma_ib_addr *ib = &id->cm.route.addr.addr.ibaddr;
    struct ibv_port_attr port = {0};
    layer_query_port(id->cm.verbs, LAYER_PORT, &port, sizeof(port));
    id->path = (struct ibv_sa_path_rec){.sgid = ib->sgid,
                                        .slid = htobe16(port.lid),
                                        .traffic_class = id->traffic_class,
                                        .reversible = 1,
                                        .numb_path = 1,
                                        .pkey = ib->pkey,
                                        .mtu = (uint8_t)port.active_mtu};
    id->cm.route.path_rec = &id->path;
    id->cm.route.num_paths = 1;
}

static int raise_and_complete(struct layer_id *id, enum rdma_cm_event_type type)
{
    struct layer_cm_event *event = layer_event_new(id, type, 0);
    layer_lock();
    layer_event_raise(event);
    layer_unlock();
    return event != NULL ? layer_id_complete(id) : -1;
}

int rdma_bind_addr(struct rdma_cm_id *id_handle, struct sockaddr *address)
{
    struct layer_id *id = layer_id_find(address != NULL ? id_handle : NULL);
    char text[RP_ADDRESS_MAX];
    if (id == NULL || !layer_id_advance(id, LAYER_ID_IDLE, LAYER_ID_IDLE))
        return -1;
    if (layer_address_size(address) == 0)
        return layer_minus_one(EAFNOSUPPORT);
    layer_address_format(address, text);
    const rp_status status = rp_listen(id->context->device->rp, text, NULL, &id->listener);
    if (status == RP_ERR_UNREACHABLE)
        return layer_minus_one(layer_refuse(EADDRNOTAVAIL, "%s", rp_last_error()));
    if (status != RP_OK)
        return layer_minus_one(layer_failed(status));
    memmove(source_of(id), address, layer_address_size(address));
    layer_address_set_port(source_of(id), htons(rp_listener_port(id->listener)));
    id->source_is_given = !layer_address_is_wildcard(address);
    if (id->source_is_given)
        layer_id_attach(id);
    return layer_id_advance(id, LAYER_ID_IDLE, LAYER_ID_BOUND) ? 0 : -1;
}

int rdma_resolve_addr(struct rdma_cm_id *id_handle, struct sockaddr *src_addr,
                      struct sockaddr *dst_addr, int timeout_ms)
{
    struct layer_id *id = layer_id_find(dst_addr != NULL ? id_handle : NULL);
    (void)timeout_ms; /* the library resolves when it connects */
    if (id == NULL)
        return -1;
    if (layer_address_size(dst_addr) == 0)
        return layer_minus_one(EAFNOSUPPORT);
    if (id->state == LAYER_ID_IDLE && layer_address_size(src_addr) != 0 &&
        rdma_bind_addr(id_handle, src_addr) != 0)
        return -1;
    if (!layer_id_advance(id, id->listener != NULL ? LAYER_ID_BOUND : LAYER_ID_IDLE,
                          LAYER_ID_ADDRESS_RESOLVED))
        return -1;
    /* An active identifier gives up its listener, so that it can connect from that port. */
    rp_listener_destroy(id->listener);
    id->listener = NULL;
    memmove(&id_handle->route.addr.dst_storage, dst_addr, layer_address_size(dst_addr));
    if (!id->source_is_given)
        layer_address_route(dst_addr, &id_handle->route.addr.src_storage);
    layer_id_attach(id);
    return raise_and_complete(id, RDMA_CM_EVENT_ADDR_RESOLVED);
}

int rdma_resolve_route(struct rdma_cm_id *id_handle, int timeout_ms)
{
    struct layer_id *id = layer_id_find(id_handle);
    (void)timeout_ms;
    if (id == NULL || !layer_id_advance(id, LAYER_ID_ADDRESS_RESOLVED, LAYER_ID_ROUTE_RESOLVED))
        return -1;
    describe_route(id);
    return raise_and_complete(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void announce_request(struct layer_id *listener, rp_request *request)
{
    rp_conn_info info = {.size = sizeof(info)};
    struct layer_cm_event *event = layer_event_new(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
    struct layer_id *id = event != NULL && rp_request_query(request, &info) == RP_OK
                              ? layer_id_for_request(listener)
                              : NULL;
    if (id == NULL) {
        rp_reject(request, NULL, 0);
        free(event);
        return;
    }
    struct rdma_cm_id *handle = &id->cm;
    id->state = LAYER_ID_REQUESTED;
    id->request = request;
    id->accepts = true;
    id->terms = info.terms;
    id->retries =
        info.terms.peer.qp_num != 0 ? (uint8_t)RP__MAX(info.terms.retries, 0) : LAYER_RETRIES_MAX;
    id->traffic_class = listener->traffic_class;
    layer_address_parse(info.local_address, &handle->route.addr.src_storage);
    layer_address_parse(info.peer_address, &handle->route.addr.dst_storage);
    layer_id_attach(id);
    describe_route(id);
    event->cm.id = handle;
    event->cm.listen_id = &listener->cm;
    layer_event_attach(event, info.private_data, RP_CONNECT_DATA_MAX);
    if (handle->qp_type != IBV_QPT_UD)
        layer_id_limits(id, &event->cm.param.conn);
    layer_lock();
    layer_event_raise(event);
    layer_unlock();
}

/* Destroying the identifier cancels this thread, which allows that only while it is idle. */
static void *take_requests(void *argument)
{
    struct layer_id *id = argument;
    for (;;) {
        rp_request *request;
        poll(&(struct pollfd){rp_listener_fd(id->listener), POLLIN, 0}, 1, -1);
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
        const rp_status status = rp_listener_wait(id->listener, &request, 0);
        if (status == RP_OK) {
            announce_request(id, request);
        } else if (status == RP_ERR_DEVICE_LOST) {
            layer_lock();
            layer_event_raise(layer_event_new(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0));
            layer_unlock();
            return NULL;
        }
        pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    }
}

int rdma_listen(struct rdma_cm_id *id_handle, int backlog)
{
    struct layer_id *id = layer_id_find(id_handle);
    struct sockaddr_in anywhere = {.sin_family = AF_INET};
    (void)backlog; /* requests are taken at once, and wait as events */
    if (id == NULL || (id->state == LAYER_ID_IDLE &&
                       rdma_bind_addr(id_handle, (struct sockaddr *)&anywhere) != 0))
        return -1;
    if (id->state == LAYER_ID_LISTENING)
        return 0;
    if (!layer_id_advance(id, LAYER_ID_BOUND, LAYER_ID_LISTENING))
        return -1;
    const rp_status status = rp__thread_start(&id->listener_thread, "rp-listen", take_requests, id);
    if (status != RP_OK)
        layer_id_advance(id, LAYER_ID_LISTENING, LAYER_ID_BOUND);
    return layer_minus_one(layer_result(status));
}

static struct layer_cm_event *lookup_event(struct layer_id *id, const rp_conn_info *info)
{
    struct lookup_answer answer;
    memcpy(&answer, info->private_data, sizeof(answer));
    if (be32toh(answer.magic) != LOOKUP_MAGIC)
        return layer_event_new(id, RDMA_CM_EVENT_UNREACHABLE, LOOKUP_REJECTED);
    struct layer_cm_event *event = layer_event_new(id, RDMA_CM_EVENT_ESTABLISHED, 0);
    if (event == NULL)
        return NULL;
    struct rdma_ud_param *param = &event->cm.param.ud;
    layer_event_attach(event, answer.private_data, sizeof(answer.private_data));
    layer_ah_attr_from(&(rp_ah_attr){.gid = answer.gid, .lid = be32toh(answer.lid)},
                       &param->ah_attr);
    param->qp_num = be32toh(answer.qp_num);
    param->qkey = be32toh(answer.qkey);
    return event;
}

static struct layer_cm_event *failure_event(struct layer_id *id, const rp_conn_info *info)
{
    const bool rejected = info->status == RP_ERR_REJECTED;
    if (id->cm.qp_type == IBV_QPT_UD && (rejected || info->status == RP_ERR_REFUSED))
        return lookup_event(id, info);
    if (!rejected && info->status != RP_ERR_REFUSED && info->status != RP_ERR_DISCONNECTED)
        return layer_event_new(id, RDMA_CM_EVENT_UNREACHABLE, -rp_status_to_errno(info->status));
    struct layer_cm_event *event =
        layer_event_new(id, RDMA_CM_EVENT_REJECTED,
                        info->status == RP_ERR_REFUSED ? REJECT_NO_LISTENER : REJECT_BY_PROGRAM);
    layer_event_attach(event, info->private_data, RP_REJECT_DATA_MAX);
    return event;
}

static struct layer_cm_event *established_event(struct layer_id *id, const rp_conn_info *info)
{
    const bool responds = !id->accepts && id->stand_in_qp != NULL;
    struct layer_cm_event *event = layer_event_new(
        id, responds ? RDMA_CM_EVENT_CONNECT_RESPONSE : RDMA_CM_EVENT_ESTABLISHED, 0);
    if (!id->accepts)
        id->terms = info->terms;
    layer_address_parse(info->local_address, &id->cm.route.addr.src_storage);
    id->carrier->verbs.state = IBV_QPS_RTS;
    if (event != NULL && !id->accepts) {
        layer_event_attach(event, info->private_data, RP_ACCEPT_DATA_MAX);
        layer_id_limits(id, &event->cm.param.conn);
    }
    return event;
}

static rp_status start_attempt(rp_qp *qp, const struct layer_attempt *attempt)
{
    const rp_conn_attr attr = {.size = sizeof(attr),
                               .flags = RP_CONN_NONBLOCK,
                               .private_data = attempt->private_data,
                               .private_data_length = attempt->length};
    return rp_connect_from(qp, attempt->source[0] != '\0' ? attempt->source : NULL,
                           attempt->destination, &attr);
}

/* Setting up takes an adapter milliseconds, and programs such as perftest count on their server
 * listening by then. So a refusal is tried again for a moment, and for longer at an address that
 * has just answered, whose program is probably about to listen again. This runs in the QP's event
 * callback, which keeps the QP alive while the mutex is released. True if there is nothing to
 * report. */
static bool retry_refusal(const struct layer_qp *qp)
{
    const struct layer_attempt attempt = qp->id->attempt;
    if (rp__now_ns() >= attempt.retry_until_ns)
        return false;
    layer_unlock();
    rp__pause(LISTENER_POLL_NS);
    const rp_status status = start_attempt(qp->rp, &attempt);
    layer_lock();
    return status == RP_OK || qp->target.on_connection == NULL;
}

/* The end of a connection is told once, whether its event or the QP's destruction comes first. */
static void on_connection(struct layer_event_target *target, const rp_event *event,
                          const rp_conn_info *info)
{
    struct layer_qp *qp = (struct layer_qp *)target->object;
    if (event != NULL && info->status == RP_ERR_REFUSED && retry_refusal(qp))
        return;
    struct layer_id *id = qp->id;
    const bool ends = event == NULL || event->type == RP_EVENT_DISCONNECTED;
    if (ends && id->state == LAYER_ID_CONNECTED) {
        qp->verbs.state = IBV_QPS_ERR;
        layer_id_disconnected(id);
    } else if (!ends && id->state == LAYER_ID_CONNECTING) {
        const bool stands = event->type == RP_EVENT_CONNECTED;
        id->state = stands ? LAYER_ID_CONNECTED : LAYER_ID_ENDED;
        if (!id->accepts)
            snprintf(last_reached, sizeof(last_reached), "%s",
                     stands ? id->attempt.destination : "");
        layer_event_raise(stands ? established_event(id, info) : failure_event(id, info));
    }
    if (event == NULL)
        id->carrier = NULL;
}

static void set_carrier(struct layer_id *id, struct layer_qp *qp)
{
    layer_lock();
    if (id->carrier != NULL)
        id->carrier->target.on_connection = NULL;
    id->carrier = qp;
    if (qp != NULL) {
        qp->id = id;
        qp->target.on_connection = on_connection;
    }
    layer_unlock();
}

/* Picks the QP that the library connects, and gives it the program's parameters. On InfiniBand
 * each side chooses the other's RNR retries, which the library cannot, so neither side gives up. */
static int prepare_carrier(struct layer_id *id, const struct rdma_conn_param *param)
{
    const struct layer_device *device = id->context->device;
    const bool has_own = id->cm.qp != NULL && id->cm.qp_type != IBV_QPT_UD;
    const uint32_t most = device->info.max_reads_in_flight;
    const bool stands_in = id->cm.qp == NULL && id->cm.qp_type != IBV_QPT_UD;
    if (stands_in && param->qp_num == 0)
        return layer_refuse(EINVAL, "the identifier has no QP, and the parameters name none");
    struct ibv_qp *handle = has_own ? id->cm.qp : layer_stand_in_qp(id);
    struct layer_qp *qp = handle != NULL ? LAYER_FIND(layer_qp, handle, LAYER_QP) : NULL;
    if (qp == NULL)
        return errno;
    if (!id->accepts)
        id->retries = RP__MIN(param->retry_count, LAYER_RETRIES_MAX);
    rp_qp_change change = {.size = sizeof(change),
                           .tuning = {.ack_timeout_us = layer_ack_timeout_us(id->ack_timeout),
                                      .retries = layer_retries(id->retries),
                                      .rnr_retries = layer_rnr_retries(device, LAYER_RETRIES_MAX),
                                      .traffic_class = id->traffic_class}};
    if (layer_has(device, RP_CAP_EXACT)) {
        change.tuning.reads_in_flight = RP__MIN(param->responder_resources, most);
        change.tuning.reads_issued = (uint16_t)RP__MIN(param->initiator_depth, most);
    }
    /* The connecting side's responder resources are what its peer's answer asks for instead. */
    if (has_own && id->accepts && param->responder_resources == 0 &&
        layer_has(device, RP_CAP_DENY_ACCESS)) {
        qp->answers_no_reads = true;
        change.tuning.deny_access = layer_denied_access(qp->attr.qp_access_flags, true);
    }
    qp->attr.timeout = id->ack_timeout;
    qp->attr.retry_cnt = id->retries;
    qp->attr.rnr_retry = LAYER_RETRIES_MAX;
    set_carrier(id, qp);
    const rp_status status = rp_qp_modify(qp->rp, RP_QP_INIT, &change);
    return layer_result(status == RP_OK && stands_in ? rp_conn_stand_in(qp->rp, param->qp_num)
                                                     : status);
}

static const struct rdma_conn_param default_param = {.responder_resources = RDMA_MAX_RESP_RES,
                                                     .retry_count = LAYER_RETRIES_MAX};

static rp_conn_attr conn_attr(const struct rdma_conn_param *param)
{
    return (rp_conn_attr){.size = sizeof(rp_conn_attr),
                          .flags = RP_CONN_NONBLOCK,
                          .private_data = param->private_data,
                          .private_data_length = param->private_data ? param->private_data_len : 0};
}

static void prepare_attempt(struct layer_id *id, const rp_conn_attr *attr)
{
    struct layer_attempt *attempt = &id->attempt;
    *attempt = (struct layer_attempt){.length = attr->private_data_length};
    if (attempt->length != 0)
        memcpy(attempt->private_data, attr->private_data, attempt->length);
    if (id->source_is_given && layer_has(id->context->device, RP_CAP_SOURCE_ADDRESS))
        layer_address_format(source_of(id), attempt->source);
    layer_address_format(&id->cm.route.addr.dst_addr, attempt->destination);
    layer_lock();
    const bool known = strcmp(last_reached, attempt->destination) == 0;
    layer_unlock();
    attempt->retry_until_ns = rp__deadline(known ? KNOWN_LISTENER_GRACE_MS : LISTENER_GRACE_MS);
}

int rdma_connect(struct rdma_cm_id *id_handle, struct rdma_conn_param *conn_param)
{
    struct layer_id *id = layer_id_find(id_handle);
    const struct rdma_conn_param *param = conn_param != NULL ? conn_param : &default_param;
    if (id == NULL || !layer_id_advance(id, LAYER_ID_ROUTE_RESOLVED, LAYER_ID_CONNECTING))
        return -1;
    const rp_conn_attr attr = conn_attr(param);
    prepare_attempt(id, &attr);
    int error = prepare_carrier(id, param);
    const rp_status status = error == 0 ? start_attempt(id->carrier->rp, &id->attempt) : RP_OK;
    if (status == RP_ERR_REFUSED || status == RP_ERR_UNREACHABLE) {
        /* The library knows this at once, and rdma_cm tells it as an event. */
        layer_failed(status);
        layer_lock();
        id->state = LAYER_ID_ENDED;
        layer_event_raise(failure_event(id, &(rp_conn_info){.status = status}));
        layer_unlock();
    } else if (status != RP_OK) {
        error = layer_failed(status);
    }
    if (error == 0)
        return layer_id_complete(id);
    layer_id_advance(id, LAYER_ID_CONNECTING, LAYER_ID_ROUTE_RESOLVED);
    return layer_minus_one(error);
}

static rp_request *take_request(struct layer_id *id, enum layer_id_state next)
{
    rp_request *request = layer_id_advance(id, LAYER_ID_REQUESTED, next) ? id->request : NULL;
    id->request = NULL;
    return request;
}

static int answer_lookup(struct layer_id *id, const struct rdma_conn_param *param)
{
    struct lookup_answer answer = {.magic = htobe32(LOOKUP_MAGIC),
                                   .qp_num = htobe32(id->cm.qp ? id->cm.qp->qp_num : param->qp_num),
                                   .qkey = htobe32(RDMA_UDP_QKEY),
                                   .lid = htobe32(be16toh(id->path.slid))};
    const rp_conn_attr attr = conn_attr(param);
    if (attr.private_data_length > sizeof(answer.private_data))
        return layer_refuse(EINVAL, "an answer in the UDP port space carries at most %zu bytes",
                            sizeof(answer.private_data));
    if (attr.private_data_length != 0)
        memcpy(answer.private_data, attr.private_data, attr.private_data_length);
    layer_own_gid(id, &answer.gid);
    rp_request *request = take_request(id, LAYER_ID_ENDED);
    return request != NULL ? layer_result(rp_reject(request, &answer, sizeof(answer))) : EINVAL;
}

int rdma_accept(struct rdma_cm_id *id_handle, struct rdma_conn_param *conn_param)
{
    struct layer_id *id = layer_id_find(id_handle);
    const struct rdma_conn_param *param = conn_param != NULL ? conn_param : &default_param;
    if (id == NULL || !layer_id_advance(id, LAYER_ID_REQUESTED, LAYER_ID_REQUESTED))
        return -1;
    if (id_handle->qp_type == IBV_QPT_UD)
        return layer_minus_one(answer_lookup(id, param));
    const rp_conn_attr attr = conn_attr(param);
    int error = prepare_carrier(id, param);
    if (error == 0)
        error =
            layer_result(rp_accept(take_request(id, LAYER_ID_CONNECTING), id->carrier->rp, &attr));
    return error == 0 ? layer_id_complete(id) : layer_minus_one(error);
}

static bool had_response(const struct layer_id *id)
{
    layer_lock();
    const bool had = !id->accepts && id->stand_in_qp != NULL && id->terms.peer.qp_num != 0;
    layer_unlock();
    return had;
}

int rdma_reject(struct rdma_cm_id *id_handle, const void *data, uint8_t private_data_len)
{
    struct layer_id *id = layer_id_find(id_handle);
    if (id != NULL && had_response(id))
        return rdma_disconnect(id_handle);
    rp_request *request = id != NULL ? take_request(id, LAYER_ID_ENDED) : NULL;
    if (request == NULL)
        return -1;
    return layer_minus_one(
        layer_result(rp_reject(request, data, data != NULL ? private_data_len : 0)));
}

int rdma_reject_ece(struct rdma_cm_id *id, const void *data, uint8_t private_data_len)
{
    return rdma_reject(id, data, private_data_len);
}

/* A connection stands without the program's help. */
int rdma_notify(struct rdma_cm_id *id_handle, enum ibv_event_type event)
{
    return layer_minus_one(
        layer_id_find(id_handle) != NULL && event == IBV_EVENT_COMM_EST ? 0 : EINVAL);
}

int rdma_disconnect(struct rdma_cm_id *id_handle)
{
    struct layer_id *id = layer_id_find(id_handle);
    if (id == NULL)
        return -1;
    layer_lock();
    const enum layer_id_state state = id->state;
    rp_qp *qp = id->carrier != NULL ? id->carrier->rp : NULL;
    layer_unlock();
    if (state < LAYER_ID_CONNECTING || id_handle->qp_type == IBV_QPT_UD)
        return layer_minus_one(layer_refuse(EINVAL, "the identifier has no connection to end"));
    if (qp != NULL && state != LAYER_ID_ENDED && layer_result(rp_disconnect(qp)) != 0)
        return -1;
    return state == LAYER_ID_CONNECTED ? layer_id_complete(id) : 0;
}

int rdma_init_qp_attr(struct rdma_cm_id *id_handle, struct ibv_qp_attr *attr, int *mask)
{
    struct layer_id *id = layer_id_find(attr != NULL && mask != NULL ? id_handle : NULL);
    return id != NULL ? layer_minus_one(layer_id_qp_attr(id, attr, mask)) : -1;
}

int rdma_establish(struct rdma_cm_id *id_handle)
{
    const struct layer_id *id = layer_id_find(id_handle);
    if (id == NULL)
        return -1;
    if (!had_response(id))
        return layer_minus_one(layer_refuse(EINVAL, "the identifier has had no connect response"));
    return layer_minus_one(layer_result(rp_conn_confirm(id->carrier->rp)));
}

int rdma_destroy_id(struct rdma_cm_id *id_handle)
{
    struct layer_id *id = layer_id_find(id_handle);
    if (id == NULL)
        return -1;
    if (id->state == LAYER_ID_LISTENING) {
        pthread_cancel(id->listener_thread);
        pthread_join(id->listener_thread, NULL);
    }
    rp_listener_destroy(id->listener);
    if (id->request != NULL)
        rp_reject(id->request, NULL, 0);
    layer_lock();
    rp_qp *qp = id->carrier != NULL ? id->carrier->rp : NULL;
    layer_unlock();
    set_carrier(id, NULL);
    if (qp != NULL)
        rp_disconnect(qp);
    layer_id_release(id);
    layer_id_free(id, rdma_destroy_id);
    return 0;
}

void rdma_destroy_ep(struct rdma_cm_id *id_handle)
{
    if (layer_id_find(id_handle) == NULL)
        return;
    rdma_destroy_qp(id_handle);
    rdma_destroy_srq(id_handle);
    rdma_destroy_id(id_handle);
}

static int prepare_passive(struct layer_id *id, struct rdma_addrinfo *info, struct ibv_pd *pd,
                           const struct ibv_qp_init_attr *attr)
{
    if (rdma_bind_addr(&id->cm, info->ai_src_addr) != 0)
        return -1;
    if (pd != NULL)
        id->cm.pd = pd;
    if (attr == NULL)
        return 0;
    id->endpoint_attr = malloc(sizeof(*attr));
    if (id->endpoint_attr != NULL)
        *id->endpoint_attr = *attr;
    return id->endpoint_attr != NULL ? 0 : -1;
}

static int prepare_active(struct layer_id *id, struct rdma_addrinfo *info, struct ibv_pd *pd,
                          struct ibv_qp_init_attr *attr)
{
    if (rdma_resolve_addr(&id->cm, info->ai_src_addr, info->ai_dst_addr, 0) != 0 ||
        rdma_resolve_route(&id->cm, 0) != 0)
        return -1;
    return attr != NULL ? rdma_create_qp(&id->cm, pd, attr) : 0;
}

int rdma_create_ep(struct rdma_cm_id **id_out, struct rdma_addrinfo *res, struct ibv_pd *pd,
                   struct ibv_qp_init_attr *attr)
{
    struct rdma_cm_id *handle = NULL;
    if (id_out == NULL || res == NULL)
        return layer_minus_one(EINVAL);
    if (rdma_create_id(NULL, &handle, NULL, (enum rdma_port_space)res->ai_port_space) != 0)
        return -1;
    struct layer_id *id = RP__CONTAINER(handle, struct layer_id, cm);
    if (res->ai_qp_type != 0)
        handle->qp_type = (enum ibv_qp_type)res->ai_qp_type;
    if (attr != NULL)
        attr->qp_type = handle->qp_type;
    if (((res->ai_flags & RAI_PASSIVE) != 0 ? prepare_passive(id, res, pd, attr)
                                            : prepare_active(id, res, pd, attr)) != 0) {
        const int error = errno;
        rdma_destroy_ep(handle);
        return layer_minus_one(error);
    }
    *id_out = handle;
    return 0;
}

int rdma_get_request(struct rdma_cm_id *listen_handle, struct rdma_cm_id **id_out)
{
    struct layer_id *listener = layer_id_find(id_out != NULL ? listen_handle : NULL);
    if (listener == NULL || !listener->stock.synchronous)
        return layer_minus_one(EINVAL);
    if (layer_id_complete(listener) != 0)
        return -1;
    struct rdma_cm_event *event = listen_handle->event;
    if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
        return layer_minus_one(ENODEV);
    /* The event stays with the new identifier, where the program looks for the private data. */
    event->id->event = event;
    listen_handle->event = NULL;
    if (listener->endpoint_attr != NULL) {
        struct ibv_qp_init_attr attr = *listener->endpoint_attr;
        if (rdma_create_qp(event->id, listen_handle->pd, &attr) != 0) {
            const int error = errno;
            rdma_destroy_id(event->id);
            return layer_minus_one(error);
        }
    }
    *id_out = event->id;
    return 0;
}
