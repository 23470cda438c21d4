#include "cm_id.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/mutex.h"
#include "base/thread.h"
#include "soft/check/check.h"

#define DEFAULT_ACK_TIMEOUT 17 /* about half a second, as the kernel gives a RoCE connection */
#define TIMER_CODE_MAX 31

_Static_assert(offsetof(struct layer_id, stock) ==
                   offsetof(struct layer_id, cm) + sizeof(struct rdma_cm_id),
               "rsockets look directly behind the identifier");

struct layer_cm_channel {
    struct layer_object object;
    struct layer_queue events;
    struct rdma_event_channel cm;
};

static pthread_mutex_t shared_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_pd *shared_pd;
static struct rp__loop *timers;

static void forget_shared(void)
{
    shared_pd = NULL;
    timers = NULL;
    rp__mutex_init(&shared_mutex);
}

struct ibv_pd *layer_cm_pd(void)
{
    static struct rp__fork_hook hook = {.set_up = forget_shared, .in_child = forget_shared};
    rp__on_fork(&hook);
    rp__mutex_take(&shared_mutex);
    if (timers == NULL)
        timers = layer_loop_start();
    if (shared_pd == NULL && timers != NULL) {
        struct ibv_device **devices = ibv_get_device_list(NULL);
        struct ibv_context *context = devices != NULL ? ibv_open_device(devices[0]) : NULL;
        if (context != NULL && (shared_pd = ibv_alloc_pd(context)) == NULL)
            ibv_close_device(context);
        if (shared_pd != NULL)
            rp__check_excuse_pd(RP__CONTAINER(shared_pd, struct layer_pd, verbs)->rp);
        ibv_free_device_list(devices);
    }
    struct ibv_pd *pd = shared_pd;
    pthread_mutex_unlock(&shared_mutex);
    return pd;
}

struct layer_context *layer_cm_context(void)
{
    const struct ibv_pd *pd = layer_cm_pd();
    return pd != NULL ? layer_context_of(pd->context) : NULL;
}

struct ibv_context **rdma_get_devices(int *num_devices)
{
    struct layer_context *context = layer_cm_context();
    struct ibv_context **list = context != NULL ? calloc(2, sizeof(struct ibv_context *)) : NULL;
    if (list != NULL)
        list[0] = &context->verbs.context;
    if (num_devices != NULL)
        *num_devices = list != NULL;
    return list;
}

void rdma_free_devices(struct ibv_context **list)
{
    free(list);
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    struct layer_cm_channel *channel =
        layer_cm_context() != NULL ? calloc(1, sizeof(*channel)) : NULL;
    if (channel == NULL)
        return NULL;
    if (layer_queue_open(&channel->events) &&
        layer_register(&channel->object, LAYER_CM_CHANNEL, &channel->cm, NULL)) {
        channel->cm.fd = channel->events.fd;
        return &channel->cm;
    }
    layer_queue_close(&channel->events);
    free(channel);
    return NULL;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel_handle)
{
    struct layer_cm_channel *channel =
        LAYER_FIND(layer_cm_channel, channel_handle, LAYER_CM_CHANNEL);
    if (channel == NULL)
        return;
    /* Events of identifiers that outlive the channel stay queued until those are destroyed. */
    layer_queue_close(&channel->events);
    layer_retire(&channel->object);
}

static struct layer_queue *queue_of(const struct layer_id *id)
{
    return &RP__CONTAINER(id->cm.channel, struct layer_cm_channel, cm)->events;
}

static struct layer_cm_event *event_at(struct rp__list *node)
{
    return RP__CONTAINER(node, struct layer_cm_event, queued.node);
}

struct layer_cm_event *layer_event_new(struct layer_id *id, enum rdma_cm_event_type type,
                                       int status)
{
    struct layer_cm_event *event = calloc(1, sizeof(*event));
    if (event == NULL) {
        RP_LOG(RP_LOG_ERROR, "%s was lost, because memory ran out", rdma_event_str(type));
        return NULL;
    }
    event->queued.subject = &id->object;
    event->cm = (struct rdma_cm_event){.id = &id->cm, .event = type, .status = status};
    return event;
}

/* Both kinds of parameters begin with the private data. */
void layer_event_attach(struct layer_cm_event *event, const uint8_t *data, uint8_t length)
{
    if (event == NULL)
        return;
    event->cm.param.conn.private_data = memcpy(event->private_data, data, length);
    event->cm.param.conn.private_data_len = length;
}

void layer_event_raise(struct layer_cm_event *event)
{
    if (event != NULL)
        layer_queue_push(queue_of((struct layer_id *)event->queued.subject), &event->queued);
}

static void end_timewait(struct rp__timer *timer)
{
    layer_event_raise(layer_event_new(RP__CONTAINER(timer, struct layer_id, timewait),
                                      RDMA_CM_EVENT_TIMEWAIT_EXIT, 0));
}

void layer_id_disconnected(struct layer_id *id)
{
    id->state = LAYER_ID_ENDED;
    layer_event_raise(layer_event_new(id, RDMA_CM_EVENT_DISCONNECTED, 0));
    id->timewait.fire = end_timewait;
    if (timers != NULL)
        rp__timer_start(timers, &id->timewait, layer_ack_timeout_us(id->ack_timeout) * 1000ULL);
}

int rdma_get_cm_event(struct rdma_event_channel *channel_handle, struct rdma_cm_event **event_out)
{
    struct layer_cm_channel *channel =
        LAYER_FIND(layer_cm_channel, channel_handle, LAYER_CM_CHANNEL);
    if (channel == NULL || event_out == NULL)
        return layer_minus_one(EINVAL);
    struct layer_event *queued = layer_queue_take(&channel->events);
    /* Programs destroy a channel under a thread that waits on it, and rely on that thread staying
     * in read(2) until it is cancelled or the process ends. */
    while (queued == NULL && errno == EBADF) {
        pause();
        errno = EBADF;
    }
    if (queued == NULL)
        return -1;
    struct layer_cm_event *event = event_at(&queued->node);
    const struct layer_id *subject = (struct layer_id *)queued->subject;
    /* A request's identifier is like its listener: on that channel, or synchronous. */
    if (event->cm.listen_id != NULL) {
        layer_lock();
        event->cm.id->channel = channel_handle;
        layer_unlock();
    }
    if (!layer_register(&event->object, LAYER_CM_EVENT, &event->cm, NULL) ||
        (event->cm.listen_id != NULL && subject->stock.synchronous &&
         rdma_migrate_id(event->cm.id, NULL) != 0)) {
        layer_acknowledge(queued->subject, 1);
        layer_retire(&event->object);
        return -1;
    }
    *event_out = &event->cm;
    return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event_handle)
{
    struct layer_cm_event *event = LAYER_FIND(layer_cm_event, event_handle, LAYER_CM_EVENT);
    if (event == NULL)
        return -1;
    layer_acknowledge(event->queued.subject, 1);
    layer_retire(&event->object);
    return 0;
}

const char *rdma_event_str(enum rdma_cm_event_type event_type)
{
#define NAME(suffix) [RDMA_CM_EVENT_##suffix] = "RDMA_CM_EVENT_" #suffix
    static const char *const names[] = {
        NAME(ADDR_RESOLVED),   NAME(ADDR_ERROR),       NAME(ROUTE_RESOLVED), NAME(ROUTE_ERROR),
        NAME(CONNECT_REQUEST), NAME(CONNECT_RESPONSE), NAME(CONNECT_ERROR),  NAME(UNREACHABLE),
        NAME(REJECTED),        NAME(ESTABLISHED),      NAME(DISCONNECTED),   NAME(DEVICE_REMOVAL),
        NAME(MULTICAST_JOIN),  NAME(MULTICAST_ERROR),  NAME(ADDR_CHANGE),    NAME(TIMEWAIT_EXIT)};
    return (size_t)event_type < RP__COUNT(names) ? names[event_type] : "unknown";
}

static void acknowledge_latest(struct layer_id *id)
{
    if (id->cm.event != NULL)
        rdma_ack_cm_event(id->cm.event);
    id->cm.event = NULL;
}

int layer_id_complete(struct layer_id *id)
{
    if (!id->stock.synchronous)
        return 0;
    acknowledge_latest(id);
    if (rdma_get_cm_event(id->cm.channel, &id->cm.event) != 0)
        return -1;
    const struct rdma_cm_event *event = id->cm.event;
    return layer_minus_one(event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED
                                                                  : abs(event->status));
}

bool layer_id_advance(struct layer_id *id, enum layer_id_state from, enum layer_id_state to)
{
    layer_lock();
    const bool advances = id->state == from;
    if (advances)
        id->state = to;
    layer_unlock();
    if (!advances)
        layer_refuse(EINVAL, "the call is out of order for identifier %p", (void *)&id->cm);
    return advances;
}

void layer_id_attach(struct layer_id *id)
{
    struct rdma_ib_addr *ib = &id->cm.route.addr.addr.ibaddr;
    id->cm.verbs = &id->context->verbs.context;
    id->cm.port_num = LAYER_PORT;
    if (id->cm.pd == NULL)
        id->cm.pd = layer_cm_pd();
    ibv_query_gid(id->cm.verbs, LAYER_PORT, 0, &ib->sgid);
    ibv_query_pkey(id->cm.verbs, LAYER_PORT, 0, &ib->pkey);
}

static struct layer_id *create_id(struct rdma_cm_id fields)
{
    struct layer_id *id = malloc(sizeof(*id));
    if (id == NULL)
        return NULL;
    *id = (struct layer_id){
        .context = layer_cm_context(), .ack_timeout = DEFAULT_ACK_TIMEOUT, .cm = fields};
    rp__list_init(&id->groups);
    if (id->context != NULL && layer_register(&id->object, LAYER_CM_ID, &id->cm, NULL))
        return id;
    free(id);
    return NULL;
}

/* It gets its channel when the program takes the request, since the listener may migrate first. */
struct layer_id *layer_id_for_request(const struct layer_id *listener)
{
    return create_id((struct rdma_cm_id){
        .context = listener->cm.context, .ps = listener->cm.ps, .qp_type = listener->cm.qp_type});
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id_out, void *context,
                   enum rdma_port_space ps)
{
    const bool datagrams = ps == RDMA_PS_UDP || ps == RDMA_PS_IPOIB;
    if (id_out == NULL || (!datagrams && ps != RDMA_PS_TCP && ps != RDMA_PS_IB) ||
        (channel != NULL && layer_find(channel, LAYER_CM_CHANNEL) == NULL))
        return layer_minus_one(EINVAL);
    const struct rdma_cm_id fields = {.channel = channel ? channel : rdma_create_event_channel(),
                                      .context = context,
                                      .ps = ps,
                                      .qp_type = datagrams ? IBV_QPT_UD : IBV_QPT_RC};
    struct layer_id *id = fields.channel != NULL ? create_id(fields) : NULL;
    if (id == NULL) {
        if (fields.channel != channel)
            rdma_destroy_event_channel(fields.channel);
        return -1;
    }
    id->stock.synchronous = channel == NULL;
    *id_out = &id->cm;
    return 0;
}

/* Moves the identifier's queued events to a list. Needs the mutex. */
static void withdraw_events(const struct layer_id *id, struct rp__list *withdrawn)
{
    rp__list_init(withdrawn);
    RP__LIST_EACH (node, &queue_of(id)->events) {
        if (event_at(node)->queued.subject == &id->object) {
            layer_queue_remove(queue_of(id), &event_at(node)->queued);
            rp__list_append(withdrawn, node);
        }
    }
}

int rdma_migrate_id(struct rdma_cm_id *id_handle, struct rdma_event_channel *channel)
{
    struct layer_id *id = layer_id_find(id_handle);
    struct rp__list moving;
    if (id == NULL || (channel == NULL && id->stock.synchronous) ||
        (channel != NULL && layer_find(channel, LAYER_CM_CHANNEL) == NULL))
        return layer_minus_one(EINVAL);
    struct rdma_event_channel *from = id_handle->channel;
    struct rdma_event_channel *to = channel != NULL ? channel : rdma_create_event_channel();
    if (to == NULL)
        return -1;
    layer_lock();
    withdraw_events(id, &moving);
    id_handle->channel = to;
    RP__LIST_EACH (node, &moving) {
        rp__list_remove(node);
        layer_event_raise(event_at(node));
    }
    layer_unlock();
    if (id->stock.synchronous) {
        acknowledge_latest(id);
        rdma_destroy_event_channel(from);
    }
    id->stock.synchronous = channel == NULL;
    return 0;
}

void layer_id_free(struct layer_id *id, int (*reject)(struct rdma_cm_id *request))
{
    struct rp__list dropped;
    acknowledge_latest(id);
    layer_lock();
    rp__timer_stop(&id->timewait);
    withdraw_events(id, &dropped);
    layer_unlock();
    RP__LIST_EACH (node, &dropped) {
        struct layer_cm_event *event = event_at(node);
        if (event->cm.listen_id != NULL) {
            event->cm.id->channel = id->cm.channel;
            reject(event->cm.id);
        }
        free(event);
    }
    layer_await_acknowledgements(&id->object, "rdma_destroy_id");
    if (id->stock.synchronous)
        rdma_destroy_event_channel(id->cm.channel);
    free(id->endpoint_attr);
    layer_retire(&id->object);
}

int rdma_set_option(struct rdma_cm_id *id_handle, int level, int name, void *optval, size_t optlen)
{
    struct layer_id *id = layer_id_find(id_handle);
    const uint8_t *byte = optval != NULL && optlen == sizeof(*byte) ? optval : NULL;
    if (id == NULL)
        return -1;
    if (level != RDMA_OPTION_ID)
        return layer_minus_one(layer_refuse(ENOSYS, "an identifier cannot be given a path record"));
    switch (name) {
    case RDMA_OPTION_ID_TOS:
        if (byte != NULL)
            id->traffic_class = *byte;
        return layer_minus_one(byte != NULL ? 0 : EINVAL);
    case RDMA_OPTION_ID_ACK_TIMEOUT:
        if (byte == NULL || *byte > TIMER_CODE_MAX)
            return layer_minus_one(EINVAL);
        id->ack_timeout = *byte;
        return 0;
    case RDMA_OPTION_ID_REUSEADDR: /* a port is free again as soon as its listener is destroyed */
    case RDMA_OPTION_ID_AFONLY:
        return layer_minus_one(optval != NULL && optlen == sizeof(int) ? 0 : EINVAL);
    default:
        return layer_minus_one(ENOSYS);
    }
}

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
    return layer_id_find(id) != NULL ? layer_address_port(&id->route.addr.src_addr) : 0;
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
    return layer_id_find(id) != NULL ? layer_address_port(&id->route.addr.dst_addr) : 0;
}
