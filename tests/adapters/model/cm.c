/* The model's librdmacm, for IPv4 and for QPs that the caller owns. It follows core/cma.c and
 * core/iwcm.c in Linux 6.12. */
#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

#define FIRST_FREE_PORT 40000
#define MPA_TIMEOUT_SECONDS 60 /* hw/cxgb4/cm.c, ep_timeout_secs */
#define PSN_MASK 0xffffffU

/* What InfiniBand's connection manager carries, and its reasons for a rejection. */
enum { REQUEST_DATA = 56, REPLY_DATA = 196, REJECT_DATA = 148 };
enum { REJECT_NO_LISTENER = 8, REJECT_BY_APPLICATION = 28 };

enum stage { IDLE, LISTENING, REQUEST_SENT, REQUESTED, REPLY_SENT, REPLIED, CONNECTED, ENDED };

struct event_channel {
    struct rdma_event_channel cm;
    struct mailbox events;
};

struct identifier {
    struct rdma_cm_id cm;
    LIST_ENTRY(identifier) link;
    enum stage stage;
    bool owns_port;
    struct identifier *peer;
    struct identifier *listener; /* of a request, until its event is delivered */
    struct ibv_sa_path_rec path;
    struct rdma_conn_param own; /* what each side offered, without the private data */
    struct rdma_conn_param theirs;
};

static LIST_HEAD(, identifier) identifiers;

static struct identifier *identifier_of(struct rdma_cm_id *id)
{
    return (struct identifier *)id;
}

static struct mailbox *events_of(struct rdma_event_channel *channel)
{
    return &((struct event_channel *)channel)->events;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    struct event_channel *channel = model_alloc(sizeof *channel);
    channel->cm.fd = mailbox_open(&channel->events);
    return &channel->cm;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    close(channel->fd);
    free(channel);
}

const char *rdma_event_str(enum rdma_cm_event_type event)
{
    (void)event;
    return "a connection event";
}

/* `padded` is the size to which InfiniBand fills the private data. */
static struct rdma_cm_event *raise_with(struct identifier *id, enum rdma_cm_event_type type,
                                        int status, const struct rdma_conn_param *param,
                                        uint8_t padded)
{
    struct notice *notice = mailbox_post(events_of(id->cm.channel), id);
    struct rdma_conn_param *seen = &notice->cm.param.conn;
    notice->cm = (struct rdma_cm_event){.id = &id->cm, .event = type, .status = status};
    if (param == NULL)
        return &notice->cm;
    *seen = *param;
    seen->responder_resources = param->initiator_depth;
    seen->initiator_depth = param->responder_resources;
    seen->private_data_len = is_iwarp(id->cm.verbs) ? param->private_data_len : padded;
    seen->private_data = seen->private_data_len != 0 ? notice->private_data : NULL;
    if (param->private_data_len != 0)
        memcpy(notice->private_data, param->private_data, param->private_data_len);
    return &notice->cm;
}

/* An identifier without a channel is synchronous, and has the call's result instead. */
static int raise_event(struct identifier *id, enum rdma_cm_event_type type, int status)
{
    if (id->cm.channel == NULL)
        return status == 0 ? 0 : minus_one_with(-status);
    raise_with(id, type, status, NULL, 0);
    return 0;
}

static void finish_closing(const struct identifier *id)
{
    struct model_qp *qp = qp_find(id->own.qp_num);
    if (qp != NULL && qp->closed_as == IBV_QPS_SQD)
        qp->closed_as = IBV_QPS_INIT;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
    MODEL_LOCKED;
    struct notice *notice = mailbox_take(events_of(channel));
    if (notice == NULL)
        return -1;
    struct identifier *id = notice->subject;
    if (notice->cm.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
        notice->subject = id->listener;
        id->listener = NULL;
    } else if (notice->cm.event == RDMA_CM_EVENT_DISCONNECTED) {
        finish_closing(id);
    }
    *event = &notice->cm;
    return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    MODEL_LOCKED;
    notice_acknowledge((struct notice *)event);
    return 0;
}

static struct identifier *identifier_create(struct rdma_event_channel *channel, void *context,
                                            enum rdma_port_space space)
{
    struct identifier *id = model_alloc(sizeof *id);
    id->cm = (struct rdma_cm_id){.channel = channel, .context = context, .ps = space};
    LIST_INSERT_HEAD(&identifiers, id, link);
    return id;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
                   enum rdma_port_space ps)
{
    MODEL_LOCKED;
    *id = &identifier_create(channel, context, ps)->cm;
    return 0;
}

/* Returns the other side. */
static struct identifier *part(struct identifier *id)
{
    struct identifier *peer = id->peer;
    id->stage = peer->stage = ENDED;
    id->peer = peer->peer = NULL;
    model_wake();
    return peer;
}

/* On iWARP the driver fails both QPs. Elsewhere each side does that for itself. */
static void disconnect(struct identifier *id, bool graceful)
{
    struct identifier *const sides[] = {id, part(id)};
    for (size_t i = 0; i < 2; i++) {
        struct model_qp *qp = qp_find(sides[i]->own.qp_num);
        if (qp != NULL && qp->stream != NULL) {
            qp->stream = NULL;
            if (graceful && profile_of(qp->verbs.context)->closes_to_idle)
                qp->closed_as = IBV_QPS_SQD;
            qp_fail(qp);
        }
        raise_event(sides[i], RDMA_CM_EVENT_DISCONNECTED, 0);
    }
}

void stream_abort(struct rdma_cm_id *id)
{
    disconnect(identifier_of(id), false);
}

static void raise_rejection(struct identifier *id, int status, const struct rdma_conn_param *param)
{
    struct model_qp *qp = qp_find(id->own.qp_num);
    if (qp != NULL && profile_of(id->cm.verbs)->rejection_fails_qp)
        qp_fail(qp);
    raise_with(id, RDMA_CM_EVENT_REJECTED, status, param, REJECT_DATA);
}

static void reject(struct identifier *id, const void *data, uint8_t length)
{
    const struct rdma_conn_param param = {.private_data = data, .private_data_len = length};
    const int status =
        is_iwarp(id->cm.verbs) ? -profile_of(id->cm.verbs)->reject_error : REJECT_BY_APPLICATION;
    raise_rejection(part(id), status, &param);
}

static void identifier_destroy(struct identifier *id)
{
    if (id->stage == CONNECTED)
        disconnect(id, false);
    else if (id->peer != NULL)
        reject(id, NULL, 0);
    finish_closing(id);
    LIST_REMOVE(id, link);
    if (id->cm.channel != NULL)
        mailbox_forget(events_of(id->cm.channel), id);
    free(id);
}

static struct identifier *undelivered_request(const struct identifier *listener)
{
    struct identifier *id = LIST_FIRST(&identifiers);
    while (id != NULL && id->listener != listener)
        id = LIST_NEXT(id, link);
    return id;
}

/* iWARP cannot take a request back, so this waits for the answer. */
int rdma_destroy_id(struct rdma_cm_id *id)
{
    MODEL_LOCKED;
    struct identifier *ours = identifier_of(id);
    while (ours->stage == REQUEST_SENT && is_iwarp(id->verbs) && model_wait(MPA_TIMEOUT_SECONDS))
        continue;
    for (struct identifier *request; (request = undelivered_request(ours)) != NULL;)
        identifier_destroy(request);
    identifier_destroy(ours);
    return 0;
}

static void change_channel(struct identifier *id, struct rdma_event_channel *channel)
{
    mailbox_move(events_of(id->cm.channel), events_of(channel), id);
    id->cm.channel = channel;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
    MODEL_LOCKED;
    if (id->channel == NULL || channel == NULL)
        return minus_one_with(EINVAL);
    if (id->channel == channel)
        return 0;
    for (struct identifier *other = LIST_FIRST(&identifiers); other != NULL;
         other = LIST_NEXT(other, link))
        if (other->listener == identifier_of(id))
            change_channel(other, channel);
    change_channel(identifier_of(id), channel);
    notices_await(id);
    return 0;
}

/* The adapter that has an address. Loopback belongs to the first that has a connection manager. */
static struct adapter *adapter_with(struct in_addr ip)
{
    struct adapter *adapter;
    for (int i = 0; (adapter = adapter_at(i)) != NULL; i++)
        if (!adapter->profile->no_rc &&
            (ip.s_addr == adapter->ip.s_addr || ip.s_addr == htonl(INADDR_LOOPBACK)))
            break;
    return adapter;
}

static void attach(struct identifier *id, struct adapter *adapter)
{
    if (adapter->cm_context == NULL)
        adapter->cm_context = ibv_open_device(&adapter->verbs);
    id->cm.verbs = adapter->cm_context;
    id->cm.port_num = 1;
    id->cm.route.addr.addr.ibaddr.sgid = adapter->gid;
    id->cm.route.addr.addr.ibaddr.pkey = 0xffff;
}

static bool is_wildcard(const struct identifier *id)
{
    const struct rdma_addr *ends = &id->cm.route.addr;
    return ends->src_addr.sa_family == AF_INET6 || ends->src_sin.sin_addr.s_addr == INADDR_ANY;
}

/* cma_check_port(). The port lies at the same place in the addresses of both families. */
static int check_port(const struct identifier *id)
{
    const struct sockaddr_in *wanted = &id->cm.route.addr.src_sin;
    for (const struct identifier *other = LIST_FIRST(&identifiers); other != NULL;
         other = LIST_NEXT(other, link)) {
        const struct sockaddr_in *held = &other->cm.route.addr.src_sin;
        if (!other->owns_port || other->cm.ps != id->cm.ps || held->sin_port != wanted->sin_port)
            continue;
        if (is_wildcard(id) || is_wildcard(other))
            return EADDRNOTAVAIL;
        if (held->sin_addr.s_addr == wanted->sin_addr.s_addr)
            return EADDRINUSE;
    }
    return 0;
}

static int bind_address(struct identifier *id, const struct sockaddr *address)
{
    static uint16_t next_port = FIRST_FREE_PORT;
    struct rdma_addr *ends = &id->cm.route.addr;
    if (address->sa_family == AF_INET)
        memcpy(&ends->src_sin, address, sizeof ends->src_sin);
    else
        memcpy(&ends->src_sin6, address, sizeof ends->src_sin6);
    if (address->sa_family != AF_INET && !IN6_IS_ADDR_UNSPECIFIED(&ends->src_sin6.sin6_addr))
        return minus_one_with(EADDRNOTAVAIL);
    if (!is_wildcard(id)) {
        struct adapter *adapter = adapter_with(ends->src_sin.sin_addr);
        if (adapter == NULL)
            return minus_one_with(EADDRNOTAVAIL);
        attach(id, adapter);
    }
    if (ends->src_sin.sin_port == 0)
        ends->src_sin.sin_port = htons(next_port++);
    const int error = check_port(id);
    id->owns_port = error == 0;
    return error == 0 ? 0 : minus_one_with(error);
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
    MODEL_LOCKED;
    return bind_address(identifier_of(id), addr);
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
    MODEL_LOCKED;
    (void)backlog;
    identifier_of(id)->stage = LISTENING;
    return 0;
}

/* Without a source, the route to one of the host's addresses leaves by the adapter that has it. */
int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
                      int timeout_ms)
{
    MODEL_LOCKED;
    struct identifier *ours = identifier_of(id);
    struct rdma_addr *ends = &id->route.addr;
    (void)timeout_ms;
    memcpy(&ends->dst_sin, dst_addr, sizeof ends->dst_sin);
    const struct adapter *target =
        dst_addr->sa_family == AF_INET ? adapter_with(ends->dst_sin.sin_addr) : NULL;
    if (target == NULL)
        return raise_event(ours, RDMA_CM_EVENT_ADDR_ERROR, -ENETUNREACH);
    const struct sockaddr_in nearest = {.sin_family = AF_INET, .sin_addr = ends->dst_sin.sin_addr};
    if (!ours->owns_port &&
        bind_address(ours, src_addr != NULL ? src_addr : (const struct sockaddr *)&nearest) != 0)
        return -1;
    if (id->verbs == NULL) {
        attach(ours, adapter_with(nearest.sin_addr));
        ends->src_sin.sin_addr = nearest.sin_addr;
    }
    ends->addr.ibaddr.dgid = target->gid;
    return raise_event(ours, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

static void set_route(struct identifier *id, uint8_t mtu)
{
    const struct adapter *from = adapter_of(id->cm.verbs);
    const struct adapter *to = adapter_with(id->cm.route.addr.dst_sin.sin_addr);
    if (is_iwarp(id->cm.verbs))
        return;
    id->path.sgid = from->gid;
    id->path.dgid = id->cm.route.addr.addr.ibaddr.dgid = to->gid;
    id->path.slid = htons(from->lid);
    id->path.dlid = htons(to->lid);
    id->path.pkey = 0xffff;
    id->path.mtu = mtu;
    id->cm.route.path_rec = &id->path;
    id->cm.route.num_paths = 1;
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    MODEL_LOCKED;
    (void)timeout_ms;
    set_route(identifier_of(id), MODEL_MTU);
    return raise_event(identifier_of(id), RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
    MODEL_LOCKED;
    struct identifier *ours = identifier_of(id);
    if (level == RDMA_OPTION_ID && optname == RDMA_OPTION_ID_TOS && optlen == 1)
        ours->path.traffic_class = *(const uint8_t *)optval;
    if (level == RDMA_OPTION_ID)
        return 0;
    const struct ibv_path_data *given = optval;
    if (optlen != sizeof *given || id->verbs == NULL || is_iwarp(id->verbs))
        return minus_one_with(EINVAL);
    set_route(ours, given->path.mtu & 0x3f);
    ours->path.traffic_class = given->path.tclass;
    ours->path.sl = be16toh(given->path.qosclass_sl) & 0xf;
    return raise_event(ours, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

static struct identifier *listener_for(const struct sockaddr_in *address)
{
    struct identifier *id = LIST_FIRST(&identifiers);
    for (; id != NULL; id = LIST_NEXT(id, link)) {
        const struct sockaddr_in *bound = &id->cm.route.addr.src_sin;
        if (id->stage == LISTENING && bound->sin_port == address->sin_port &&
            (is_wildcard(id) || bound->sin_addr.s_addr == address->sin_addr.s_addr))
            break;
    }
    return id;
}

static bool offer_is_valid(const struct rdma_cm_id *id, const struct rdma_conn_param *offer,
                           uint8_t most_data)
{
    const struct ibv_device_attr *limits = &profile_of(id->verbs)->device;
    if (offer->responder_resources > limits->max_qp_rd_atom ||
        offer->initiator_depth > limits->max_qp_init_rd_atom)
        return false;
    if (!is_iwarp(id->verbs))
        return offer->private_data_len <= most_data;
    const struct model_qp *qp = qp_find(offer->qp_num);
    return qp != NULL && qp->attr.qp_state <= IBV_QPS_INIT;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    MODEL_LOCKED;
    struct identifier *ours = identifier_of(id);
    const struct rdma_addr *ends = &id->route.addr;
    struct adapter *target = adapter_with(ends->dst_sin.sin_addr);
    struct identifier *listener = listener_for(&ends->dst_sin);
    if (ours->stage != IDLE || !offer_is_valid(id, conn_param, REQUEST_DATA))
        return minus_one_with(EINVAL);
    ours->stage = ENDED;
    ours->own = *conn_param;
    if (target->profile->transport != profile_of(id->verbs)->transport ||
        target->profile->link_layer != profile_of(id->verbs)->link_layer)
        return raise_event(ours, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
    if (listener == NULL) {
        raise_rejection(ours, is_iwarp(id->verbs) ? -ECONNRESET : REJECT_NO_LISTENER, NULL);
        return 0;
    }
    struct identifier *request =
        identifier_create(listener->cm.channel, listener->cm.context, id->ps);
    request->cm.route.addr.src_sin = ends->dst_sin;
    request->cm.route.addr.dst_sin = ends->src_sin;
    request->listener = listener;
    request->path = ours->path;
    attach(request, target);
    set_route(request, ours->path.mtu);
    request->theirs = *conn_param;
    request->peer = ours;
    ours->peer = request;
    request->stage = REQUESTED;
    ours->stage = REQUEST_SENT;
    raise_with(request, RDMA_CM_EVENT_CONNECT_REQUEST, 0, conn_param, REQUEST_DATA)->listen_id =
        &listener->cm;
    return 0;
}

/* The iWARP drivers move the QPs themselves. */
static int start_stream(struct identifier *passive, const struct rdma_conn_param *reply)
{
    struct identifier *const sides[] = {passive, passive->peer};
    const struct model_qp *active = qp_find(passive->theirs.qp_num);
    if (active == NULL || active->attr.qp_state > IBV_QPS_INIT) {
        raise_event(part(passive), RDMA_CM_EVENT_CONNECT_ERROR, -EINVAL);
        return minus_one_with(ECONNRESET);
    }
    for (size_t i = 0; i < 2; i++) {
        struct model_qp *qp = qp_find(sides[i]->own.qp_num);
        qp->attr.qp_state = IBV_QPS_RTS;
        qp->attr.dest_qp_num = sides[i]->theirs.qp_num;
        qp->stream = &sides[i]->cm;
        sides[i]->stage = CONNECTED;
    }
    raise_event(passive, RDMA_CM_EVENT_ESTABLISHED, 0);
    raise_with(passive->peer, RDMA_CM_EVENT_ESTABLISHED, 0, reply, 0)->param.conn.qp_num = 0;
    model_wake();
    return 0;
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    MODEL_LOCKED;
    struct identifier *ours = identifier_of(id);
    if (ours->stage != REQUESTED || !offer_is_valid(id, conn_param, REPLY_DATA))
        return minus_one_with(EINVAL);
    ours->peer->theirs = ours->own = *conn_param;
    if (is_iwarp(id->verbs))
        return start_stream(ours, conn_param);
    ours->stage = REPLY_SENT;
    ours->peer->stage = REPLIED;
    raise_with(ours->peer, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, conn_param, REPLY_DATA);
    return 0;
}

int rdma_establish(struct rdma_cm_id *id)
{
    MODEL_LOCKED;
    struct identifier *ours = identifier_of(id);
    if (ours->stage != REPLIED)
        return minus_one_with(EINVAL);
    ours->stage = ours->peer->stage = CONNECTED;
    return raise_event(ours->peer, RDMA_CM_EVENT_ESTABLISHED, 0);
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
    MODEL_LOCKED;
    struct identifier *ours = identifier_of(id);
    if (ours->stage != REQUESTED && ours->stage != REPLIED)
        return minus_one_with(EINVAL);
    reject(ours, private_data, private_data_len);
    return 0;
}

int rdma_disconnect(struct rdma_cm_id *id)
{
    MODEL_LOCKED;
    struct identifier *ours = identifier_of(id);
    if (ours->stage == CONNECTED)
        disconnect(ours, true);
    return ours->stage == ENDED ? 0 : minus_one_with(EINVAL);
}

static uint32_t first_psn(const struct identifier *id)
{
    return ntohs(id->cm.route.addr.src_sin.sin_port) * 2654435761U & PSN_MASK;
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask)
{
    MODEL_LOCKED;
    const struct identifier *ours = identifier_of(id);
    const enum ibv_qp_state state = qp_attr->qp_state;
    if (id->verbs == NULL || is_iwarp(id->verbs) || (ours->peer == NULL && state != IBV_QPS_INIT))
        return minus_one_with(EINVAL);
    const struct adapter *adapter = adapter_of(id->verbs);
    *qp_attr = (struct ibv_qp_attr){.qp_state = state, .port_num = 1};
    if (state == IBV_QPS_INIT) {
        *qp_attr_mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        qp_attr->qp_access_flags =
            IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    } else if (state == IBV_QPS_RTR) {
        *qp_attr_mask = IBV_QP_STATE | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER |
                        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        qp_attr->ah_attr = (struct ibv_ah_attr){.grh = {.dgid = ours->path.dgid,
                                                        .sgid_index = adapter->gid_index,
                                                        .traffic_class = ours->path.traffic_class},
                                                .dlid = ntohs(ours->path.dlid),
                                                .sl = ours->path.sl,
                                                .is_global = adapter->lid == 0,
                                                .port_num = 1};
        qp_attr->path_mtu = (enum ibv_mtu)ours->path.mtu;
        qp_attr->dest_qp_num = ours->theirs.qp_num;
        qp_attr->rq_psn = first_psn(ours->peer);
        qp_attr->max_dest_rd_atomic = ours->theirs.initiator_depth;
    } else {
        *qp_attr_mask = IBV_QP_STATE | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT |
                        IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        qp_attr->sq_psn = first_psn(ours);
        qp_attr->timeout = 19;
        qp_attr->retry_cnt = (ours->stage == REQUESTED ? ours->theirs : ours->own).retry_count;
        qp_attr->rnr_retry = ours->theirs.rnr_retry_count;
        qp_attr->max_rd_atomic = ours->theirs.responder_resources;
    }
    return 0;
}
