/* The stand-in for librdmacm. The peer is a script. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fake_internal.h"

#define EVENTS_MAX 64
#define EPHEMERAL_PORT 40000

struct fake_id {
    struct rdma_cm_id id;
    struct ibv_sa_path_rec path;
    uint8_t reads;
    int unacknowledged;
};

struct fake_event {
    struct rdma_cm_event event;
    char data[UINT8_MAX + 1];
};

static struct ibv_context contexts[FAKE_ADAPTERS];
static struct fake_event *events[EVENTS_MAX];
static int event_count;

void fake_reset_cm(void)
{
    for (int i = 0; i < FAKE_ADAPTERS; i++) {
        if (contexts[i].device != NULL) {
            close(contexts[i].cmd_fd);
            close(contexts[i].async_fd);
        }
        contexts[i] = (struct ibv_context){
            .device = &fake_adapters[i], .cmd_fd = fake_semaphore(), .async_fd = fake_semaphore()};
    }
}

bool fake_cm_context_released(void)
{
    struct stat commands;
    struct stat async;
    return fstat(contexts[0].cmd_fd, &commands) == 0 && S_ISCHR(commands.st_mode) &&
           fstat(contexts[0].async_fd, &async) == 0 && S_ISCHR(async.st_mode);
}

static struct rdma_cm_event *queue_event(struct rdma_cm_id *id, struct fake_reply reply)
{
    struct fake_event *queued = events[event_count++] = fake_new(sizeof *queued);
    queued->event = (struct rdma_cm_event){.id = id, .event = reply.type, .status = reply.status};
    struct rdma_conn_param *param = &queued->event.param.conn;
    param->responder_resources = param->initiator_depth = reply.reads;
    if (reply.data != NULL) {
        snprintf(queued->data, sizeof queued->data, "%s", reply.data);
        param->private_data = queued->data;
        param->private_data_len = reply.type == RDMA_CM_EVENT_CONNECT_REQUEST ? 56
                                  : reply.type == RDMA_CM_EVENT_REJECTED      ? 148
                                                                              : 196;
    }
    if (reply.data != NULL && fake.transport == IBV_TRANSPORT_IWARP)
        param->private_data_len = (uint8_t)strlen(queued->data);
    fake_post(id->channel->fd);
    return &queued->event;
}

void fake_cm_raise(struct rdma_cm_id *id, struct fake_reply reply)
{
    FAKE_LOCKED;
    if (!reply.silent)
        queue_event(id, reply);
}

static struct fake_event *dequeue(int index)
{
    struct fake_event *taken = events[index];
    for (event_count--; index < event_count; index++)
        events[index] = events[index + 1];
    return taken;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
    FAKE_CALL(-1);
    if (!fake_take(channel->fd))
        return -1;
    int first = 0;
    while (events[first]->event.id->channel != channel)
        first++;
    *event = &dequeue(first)->event;
    ((struct fake_id *)(*event)->id)->unacknowledged++;
    return 0;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
    FAKE_CALL(-1);
    for (int i = 0; i < event_count; i++)
        if (events[i]->event.id == id && fake_take(id->channel->fd))
            fake_post(channel->fd);
    id->channel = channel;
    return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    FAKE_LOCKED;
    ((struct fake_id *)event->id)->unacknowledged--;
    fake_delete(event);
    return 0;
}

const char *rdma_event_str(enum rdma_cm_event_type event)
{
    (void)event;
    return "RDMA_CM_EVENT";
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    FAKE_CALL(NULL);
    struct rdma_event_channel *channel = fake_new(sizeof *channel);
    channel->fd = fake_semaphore();
    return channel;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    FAKE_LOCKED;
    close(channel->fd);
    fake_delete(channel);
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel, void *context)
{
    struct fake_id *ours = fake_new(sizeof *ours);
    ours->id = (struct rdma_cm_id){.channel = channel, .context = context};
    fake.live_ids++;
    return &ours->id;
}

static void delete_id(struct rdma_cm_id *id)
{
    fake.live_ids--;
    fake_delete(id);
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
                   enum rdma_port_space ps)
{
    FAKE_CALL(-1);
    *id = new_id(channel, context);
    (*id)->ps = ps;
    return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
    FAKE_LOCKED;
    fake_wait(__func__);
    if (((struct fake_id *)id)->unacknowledged != 0)
        fake_complain("a destroy would hang: a connection event is unacknowledged");
    for (int i = event_count - 1; i >= 0; i--) {
        const struct rdma_cm_event *event = &events[i]->event;
        if (event->id != id && event->listen_id != id)
            continue;
        if (event->id != id)
            delete_id(event->id);
        fake_take(id->channel->fd);
        fake_delete(dequeue(i));
    }
    delete_id(id);
    return 0;
}

static struct sockaddr_in ipv4(const char *host, uint16_t port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    inet_pton(AF_INET, host, &address.sin_addr);
    return address;
}

static void copy_address(struct sockaddr_storage *to, const struct sockaddr *from)
{
    memcpy(to, from,
           from->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
}

static void attach(struct rdma_cm_id *id, int adapter)
{
    id->verbs = &contexts[adapter];
    id->port_num = 1;
    inet_pton(AF_INET6, "::ffff:10.0.0.1", id->route.addr.addr.ibaddr.sgid.raw);
    inet_pton(AF_INET6, "::ffff:10.0.0.2", id->route.addr.addr.ibaddr.dgid.raw);
}

static void set_route(struct rdma_cm_id *id, uint8_t mtu)
{
    id->route.path_rec = &((struct fake_id *)id)->path;
    id->route.path_rec->mtu = mtu;
    id->route.path_rec->dgid = id->route.addr.addr.ibaddr.dgid;
    id->route.num_paths = fake.transport == IBV_TRANSPORT_IWARP ? 0 : 1;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
    FAKE_CALL(-1);
    struct rdma_addr *ends = &id->route.addr;
    copy_address(&ends->src_storage, addr);
    if (ends->src_sin.sin_port == 0)
        ends->src_sin.sin_port = htons(EPHEMERAL_PORT);
    if (addr->sa_family != AF_INET || ends->src_sin.sin_addr.s_addr != INADDR_ANY)
        attach(id, fake.source_adapter);
    return 0;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
    (void)backlog;
    FAKE_CALL(-1);
    fake.id = id;
    return 0;
}

void fake_request(struct rdma_cm_id *listener, const char *peer, int adapter,
                  struct fake_reply with)
{
    FAKE_LOCKED;
    struct rdma_cm_id *id = fake.id = new_id(listener->channel, listener->context);
    id->route.addr.src_sin = ipv4("10.0.0.1", ntohs(listener->route.addr.src_sin.sin_port));
    id->route.addr.dst_sin = ipv4(peer, EPHEMERAL_PORT + 1);
    ((struct fake_id *)id)->reads = with.reads;
    attach(id, adapter);
    set_route(id, (uint8_t)fake.route_mtu);
    with.type = RDMA_CM_EVENT_CONNECT_REQUEST;
    queue_event(id, with)->listen_id = listener;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
                      int timeout_ms)
{
    (void)timeout_ms;
    FAKE_CALL(-1);
    if (src_addr == NULL)
        id->route.addr.src_sin = ipv4("10.0.0.1", EPHEMERAL_PORT);
    copy_address(&id->route.addr.dst_storage, dst_addr);
    copy_address(&fake.destination, dst_addr);
    if (fake.on_resolve.type == RDMA_CM_EVENT_ADDR_RESOLVED)
        attach(id, src_addr != NULL ? fake.source_adapter : fake.routed_adapter);
    if (id->channel == NULL)
        return id->verbs != NULL ? 0 : -1;
    fake_cm_raise(id, fake.on_resolve);
    return 0;
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
    (void)timeout_ms;
    FAKE_CALL(-1);
    set_route(id, (uint8_t)fake.route_mtu);
    queue_event(id, (struct fake_reply){.type = RDMA_CM_EVENT_ROUTE_RESOLVED});
    return 0;
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
    FAKE_CALL(-1);
    if (level == RDMA_OPTION_ID && optname == RDMA_OPTION_ID_TOS && optlen == sizeof(uint8_t)) {
        fake.tos = *(const uint8_t *)optval;
        return 0;
    }
    const struct ibv_path_data *given = optval;
    if (level != RDMA_OPTION_IB || optname != RDMA_OPTION_IB_PATH || optlen != sizeof *given ||
        memcmp(given->path.dgid.raw, id->route.addr.addr.ibaddr.dgid.raw, 16) != 0)
        fake_complain("the option is not this identifier's route");
    set_route(id, given->path.mtu & 0x3f);
    queue_event(id, (struct fake_reply){.type = RDMA_CM_EVENT_ROUTE_RESOLVED});
    return 0;
}

static void record(const struct rdma_conn_param *param)
{
    fake.param = *param;
    memset(fake.data, 0, sizeof fake.data);
    if (param->private_data_len != 0)
        memcpy(fake.data, param->private_data, param->private_data_len);
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    FAKE_CALL(-1);
    const struct fake_reply reply = fake.on_connect[fake.requests++];
    record(conn_param);
    fake.id = id;
    ((struct fake_id *)id)->reads = reply.reads;
    fake_cm_raise(id, reply);
    return 0;
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
    FAKE_CALL(-1);
    record(conn_param);
    fake_cm_raise(id, fake.on_accept);
    return 0;
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
    (void)id;
    FAKE_CALL(-1);
    record(&(struct rdma_conn_param){.private_data = private_data,
                                     .private_data_len = private_data_len});
    fake.rejections++;
    return 0;
}

int rdma_establish(struct rdma_cm_id *id)
{
    (void)id;
    FAKE_CALL(-1);
    return 0;
}

int rdma_disconnect(struct rdma_cm_id *id)
{
    (void)id;
    FAKE_CALL(-1);
    fake.disconnects++;
    return 0;
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask)
{
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC,
    };
    FAKE_CALL(-1);
    const struct fake_id *ours = (struct fake_id *)id;
    *qp_attr_mask = IBV_QP_STATE | masks[qp_attr->qp_state];
    *qp_attr = (struct ibv_qp_attr){.qp_state = qp_attr->qp_state,
                                    .pkey_index = 1,
                                    .port_num = id->port_num,
                                    .path_mtu = (enum ibv_mtu)ours->path.mtu,
                                    .dest_qp_num = FAKE_PEER_QP,
                                    .rq_psn = FAKE_PEER_PSN,
                                    .sq_psn = FAKE_OWN_PSN,
                                    .max_rd_atomic = ours->reads,
                                    .max_dest_rd_atomic = ours->reads,
                                    .timeout = 19};
    return 0;
}
