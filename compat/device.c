/* Listing the device, opening it once, and its async events. */
#include "device.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/mutex.h"
#include "base/thread.h"
#include "soft/check/check.h"

#define COUNTERS_MAX 128

struct async_event {
    struct layer_event queued;
    struct ibv_async_event verbs;
};

static pthread_mutex_t opening_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct layer_device *opened;
static _Thread_local bool opening;

static struct ibv_device listed = {.node_type = IBV_NODE_CA,
                                   .transport_type = IBV_TRANSPORT_IB,
                                   .name = LAYER_DEVICE_NAME,
                                   .dev_name = LAYER_DEVICE_NAME,
                                   .dev_path = "/sys/class/infiniband_verbs/" LAYER_DEVICE_NAME,
                                   .ibdev_path = "/sys/class/infiniband/" LAYER_DEVICE_NAME};

static void queue_async_event(struct layer_context *context, struct layer_object *subject,
                              struct ibv_async_event verbs)
{
    struct async_event *event = malloc(sizeof(*event));
    if (event == NULL) {
        RP_LOG(RP_LOG_ERROR, "an async event was lost, because memory ran out");
        return;
    }
    *event = (struct async_event){.queued.subject = subject, .verbs = verbs};
    layer_queue_push(&context->async_events, &event->queued);
}

/* The library numbers the events that verbs has as verbs does. */
static void on_event(const rp_event *event, void *argument)
{
    const struct layer_device *device = argument;
    const rp_event_type type =
        event->type == RP_EVENT_DEVICE_REMOVED ? RP_EVENT_DEVICE_FATAL : event->type;
    struct ibv_async_event verbs = {.event_type = (enum ibv_event_type)type};
    struct layer_event_target *target = event->context;
    rp_conn_info connection = {.size = sizeof(connection)};
    if (event->event_class == RP_CLASS_CONNECTION) {
        rp_conn_query(event->qp, &connection);
        connection.status = event->status;
    }
    layer_lock();
    if (event->event_class == RP_CLASS_CONNECTION) {
        if (target != NULL && target->on_connection != NULL)
            target->on_connection(target, event, &connection);
    } else if (type > RP_EVENT_WQ_FATAL) {
        RP_LOG(RP_LOG_WARN, "verbs has no event for this: %s", event->text);
    } else if (target != NULL) {
        verbs.element.qp = (struct ibv_qp *)target->object->handle; /* or its CQ or SRQ twin */
        queue_async_event(target->context, target->object, verbs);
    } else if (event->port == 0 || event->port == device->info.default_port) {
        verbs.element.port_num = event->port != 0 ? LAYER_PORT : 0;
        RP__LIST_EACH (node, &device->contexts)
            queue_async_event(RP__CONTAINER(node, struct layer_context, object.node), NULL, verbs);
    }
    layer_unlock();
}

static rp_status open_device(struct layer_device *device)
{
    const rp_event_queue_attr queue_attr = {
        .size = sizeof(queue_attr), .callback = on_event, .context = device};
    rp_device_attr attr = {.size = sizeof(attr)};
    const char *name = getenv("RDMAPROXY_DEVICE");
    const char *move = getenv("RDMAPROXY_MOVE_PAGES");
    device->moves_pages = move != NULL && strcmp(move, "on") == 0;
    device->info.size = sizeof(device->info);
    rp__list_init(&device->contexts);
    rp_status status = rp_event_queue_create(&queue_attr, &attr.events);
    if (status == RP_OK)
        status = rp_device_open(name != NULL && name[0] != '\0' ? name : "shm", &attr, &device->rp);
    if (status == RP_OK)
        status = rp_device_query(device->rp, &device->info);
    if (status == RP_OK)
        status = rp_pd_create(device->rp, &device->pd);
    if (status == RP_OK)
        rp__check_excuse_pd(device->pd);
    if (status != RP_OK) {
        RP_LOG(RP_LOG_ERROR, "there is no device " LAYER_DEVICE_NAME ": %s", rp_last_error());
        rp_device_close(device->rp);
        rp_event_queue_destroy(attr.events);
    }
    return status;
}

/* Middleware falls back to other transports in silence, so the log tells what came this way. */
__attribute__((destructor)) static void log_counters(void)
{
    rp_counter counters[COUNTERS_MAX];
    if (opened == NULL || !RP_LOG_ENABLED(RP_LOG_INFO))
        return;
    const int count = rp_device_counters(opened->rp, counters, COUNTERS_MAX);
    for (int i = 0; i < RP__MIN(count, COUNTERS_MAX); i++) {
        if (counters[i].value != 0)
            RP_LOG(RP_LOG_INFO, LAYER_DEVICE_NAME " counted %s %" PRIu64, counters[i].name,
                   counters[i].value);
    }
}

__attribute__((destructor)) static void report_events(void)
{
    if (opened != NULL)
        layer_report_unacknowledged();
}

/* A forked child cannot use its parent's device, so it opens one of its own. */
static void forget_device(void)
{
    opened = NULL;
    rp__mutex_init(&opening_mutex);
}

struct layer_device *layer_device(void)
{
    static struct rp__fork_hook hook = {.set_up = forget_device, .in_child = forget_device};
    int error = ENOMEM;
    rp__on_fork(&hook);
    rp__mutex_take(&opening_mutex);
    if (opened == NULL && (opened = calloc(1, sizeof(*opened))) != NULL) {
        opening = true;
        error = rp_status_to_errno(open_device(opened));
        opening = false;
        if (error != 0) {
            free(opened);
            opened = NULL;
        }
    }
    struct layer_device *device = opened;
    pthread_mutex_unlock(&opening_mutex);
    if (device == NULL)
        errno = error;
    return device;
}

bool layer_is_opening(void)
{
    return opening;
}

struct ibv_device **(ibv_get_device_list)(int *num_devices)
{
    struct ibv_device **list = calloc(2, sizeof(struct ibv_device *));
    if (list != NULL)
        list[0] = &listed;
    if (num_devices != NULL)
        *num_devices = list != NULL;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    if (device == &listed)
        return listed.name;
    layer_refuse(EINVAL, "%p did not come from ibv_get_device_list()", (void *)device);
    return NULL;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    const struct layer_device *ours = device == &listed ? layer_device() : NULL;
    return ours != NULL ? htobe64(ours->info.guid) : 0;
}

/* The kernel does not know the device, and -1 keeps programs from asking it by netlink. */
int ibv_get_device_index(struct ibv_device *device)
{
    (void)device;
    return -1;
}

/* No page is pinned, so a fork needs no preparation. */
int ibv_fork_init(void)
{
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

int ibv_get_async_event(struct ibv_context *context_handle, struct ibv_async_event *event)
{
    struct layer_context *context = LAYER_FIND(layer_context, context_handle, LAYER_CONTEXT);
    if (context == NULL || event == NULL)
        return layer_minus_one(EINVAL);
    struct async_event *taken = (struct async_event *)layer_queue_take(&context->async_events);
    if (taken == NULL)
        return -1;
    *event = taken->verbs;
    free(taken);
    return 0;
}

static enum layer_kind subject_kind(enum ibv_event_type type)
{
    switch (type) {
    case IBV_EVENT_CQ_ERR:
        return LAYER_CQ;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        return LAYER_SRQ;
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return LAYER_QP;
    default:
        return type <= IBV_EVENT_PATH_MIG_ERR ? LAYER_QP : LAYER_CONTEXT;
    }
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (event != NULL && subject_kind(event->event_type) != LAYER_CONTEXT)
        layer_acknowledge(layer_find(event->element.qp, subject_kind(event->event_type)), 1);
}

void layer_forget_events(const struct layer_event_target *target, const char *call)
{
    layer_queue_drop(&target->context->async_events, target->object);
    layer_await_acknowledgements(target->object, call);
}

void layer_ah_attr_from(const rp_ah_attr *from, struct ibv_ah_attr *to)
{
    *to = (struct ibv_ah_attr){.grh = {.flow_label = from->flow_label,
                                       .hop_limit = (uint8_t)from->hop_limit,
                                       .traffic_class = (uint8_t)from->traffic_class},
                               .dlid = (uint16_t)from->lid,
                               .sl = (uint8_t)from->service_level,
                               .is_global = 1,
                               .port_num = LAYER_PORT};
    memcpy(&to->grh.dgid, &from->gid, sizeof(to->grh.dgid));
}

const char *ibv_event_type_str(enum ibv_event_type event)
{
#define TEXT_OF(name, value, text) [value] = (text),
    static const char *const texts[] = {RP_EVENT_TYPE_LIST(TEXT_OF)};
    return (unsigned)event <= RP_EVENT_WQ_FATAL ? texts[event] : "unknown";
}
