/* Listening. All adapters of a host share one set of ports, so listeners on several devices at the
 * same wildcard address share one rdma_cm_id. Each of their loops watches its channel, and
 * whichever reads a request queues it for the listener whose device it came through.
 *
 * `mutex` guards the bindings and the listeners' arrivals. It is taken after a device's mutex. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/mutex.h"
#include "base/thread.h"
#include "config/settings.h"
#include "ib/cm.h"
#include "ib/ip.h"

/* One listening rdma_cm_id. */
struct ib_binding {
    struct rp__list node; /* in `wildcards`, if it is one */
    struct rp__list listeners;
    struct ib_cm_channel channel;
    struct rdma_cm_id *id;
};

/* A request on its way to its listener's loop. */
struct ib_arrival {
    struct rp__list node;
    struct ib_cm_event event;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__list wildcards = {&wildcards, &wildcards};

/* A forked child has lost their channels. */
static void forget_wildcards(void)
{
    rp__list_init(&wildcards);
}

static struct ib_device *device_of(const struct ib_listener *listener)
{
    return ib_device_of(&listener->handle.object);
}

/* Requests. */

static struct ib_listener *listener_on(const struct ib_binding *binding, const char *device_name)
{
    RP__LIST_EACH (node, &binding->listeners) {
        struct ib_listener *listener = RP__CONTAINER(node, struct ib_listener, node);
        if (strcmp(device_of(listener)->handle.info.name, device_name) == 0)
            return listener;
    }
    return NULL;
}

static void route_request(const struct ib_listener *reader, const struct ib_cm_event *event)
{
    struct ib_listener *listener =
        listener_on(reader->binding, rp__rdma.ibv_get_device_name(event->id->verbs->device));
    struct ib_arrival *arrival = listener != NULL ? malloc(sizeof *arrival) : NULL;
    if (arrival == NULL) {
        rp__ib_request_drop(event->id);
        return;
    }
    arrival->event = *event;
    rp__list_append(&listener->arrivals, &arrival->node);
    if (listener != reader)
        rp__flag_set(&listener->has_arrivals, true);
}

static bool take_arrival(struct ib_listener *listener, struct ib_cm_event *event)
{
    rp__mutex_take(&mutex);
    const bool any = !rp__list_empty(&listener->arrivals);
    if (any) {
        struct ib_arrival *arrival =
            RP__CONTAINER(listener->arrivals.next, struct ib_arrival, node);
        rp__list_remove(&arrival->node);
        *event = arrival->event;
        free(arrival);
    } else {
        rp__flag_set(&listener->has_arrivals, false);
    }
    pthread_mutex_unlock(&mutex);
    return any;
}

static void deliver_arrivals(struct ib_listener *listener)
{
    struct ib_cm_event event;
    while (take_arrival(listener, &event))
        rp__ib_request_arrived(listener, &event);
}

static void arrivals_ready(struct rp__watch *watch, uint32_t epoll_events)
{
    (void)epoll_events;
    deliver_arrivals(RP__CONTAINER(watch, struct ib_listener, arrivals_watch));
}

static void channel_ready(struct rp__watch *watch, uint32_t epoll_events)
{
    struct ib_listener *listener = RP__CONTAINER(watch, struct ib_listener, channel_watch);
    struct ib_cm_event event;
    (void)epoll_events;
    rp__mutex_take(&mutex);
    if (rp__ib_cm_next_event(device_of(listener), &listener->binding->channel, watch, &event) &&
        event.type == RDMA_CM_EVENT_CONNECT_REQUEST)
        route_request(listener, &event);
    pthread_mutex_unlock(&mutex);
    deliver_arrivals(listener);
}

/* Bindings. */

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

static rp_status bind_and_listen(struct ib_binding *binding, struct ib_device *device,
                                 struct sockaddr_storage ip)
{
    RP__TRY(rp__ib_cm_channel_open(&binding->channel, device));
    if (rp__rdma.rdma_create_id(binding->channel.verbs, &binding->id, NULL, RDMA_PS_TCP) != 0)
        return rp__fail_errno(errno, "cannot create a connection identifier");
    const int error = rp__ib_cm_bind(binding->id, ip);
    if (error != 0)
        return fail_listen(device, &ip, error);
    if (binding->id->verbs != NULL && !rp__ib_cm_names_device(device, binding->id))
        return fail_listen(device, &ip, ENODEV);
    if (binding->id->verbs != NULL)
        rp__ib_cm_monitor(device, binding->id);
    /* On iWARP, an accepted connection has its listener's traffic class. Core keeps the caller's
     * backlog, so the kernel's only has to cover our thread's delay. */
    const uint32_t traffic_class = (uint32_t)rp__setting(RP__SETTING_TRAFFIC_CLASS);
    if (rp__ib_cm_set_traffic_class(binding->id, traffic_class) != 0 ||
        rp__rdma.rdma_listen(binding->id, 0) != 0)
        return fail_listen(device, &ip, errno);
    if (rp__ib_ip_is_any(&ip))
        rp__list_append(&wildcards, &binding->node);
    return RP_OK;
}

static struct ib_binding *wildcard_to_share(const struct ib_device *device,
                                            struct sockaddr_storage ip)
{
    if (!rp__ib_ip_is_any(&ip))
        return NULL;
    RP__LIST_EACH (node, &wildcards) {
        struct ib_binding *binding = RP__CONTAINER(node, struct ib_binding, node);
        struct sockaddr_storage *bound = &binding->id->route.addr.src_storage;
        if (bound->ss_family == ip.ss_family && *rp__ib_ip_port(bound) == *rp__ib_ip_port(&ip) &&
            listener_on(binding, device->handle.info.name) == NULL)
            return binding;
    }
    return NULL;
}

static void destroy_binding(struct ib_binding *binding)
{
    rp__list_remove(&binding->node);
    if (binding->id != NULL)
        rp__rdma.rdma_destroy_id(binding->id);
    rp__ib_cm_channel_close(&binding->channel);
    free(binding);
}

static rp_status join_binding(struct ib_listener *listener, const struct sockaddr_storage *ip)
{
    struct ib_binding *binding = wildcard_to_share(device_of(listener), *ip);
    if (binding == NULL) {
        binding = calloc(1, sizeof *binding);
        if (binding == NULL)
            return rp__fail_errno(ENOMEM, "cannot create a listener");
        rp__list_init(&binding->node);
        rp__list_init(&binding->listeners);
        const rp_status status = bind_and_listen(binding, device_of(listener), *ip);
        if (status != RP_OK) {
            destroy_binding(binding);
            return status;
        }
    }
    listener->binding = binding;
    rp__list_append(&binding->listeners, &listener->node);
    return RP_OK;
}

static void leave_binding(struct ib_listener *listener)
{
    RP__LIST_EACH (node, &listener->arrivals) {
        struct ib_arrival *arrival = RP__CONTAINER(node, struct ib_arrival, node);
        rp__ib_request_drop(arrival->event.id);
        free(arrival);
    }
    rp__list_remove(&listener->node);
    if (rp__list_empty(&listener->binding->listeners))
        destroy_binding(listener->binding);
}

static rp_status start_listening(struct ib_listener *listener, struct sockaddr_storage ip)
{
    static struct rp__fork_hook hook = {.mutex = &mutex, .in_child = forget_wildcards};
    struct ib_device *device = device_of(listener);
    rp__on_fork(&hook);
    listener->this_host_only = rp__ib_ip_is_loopback(&ip);
    if (listener->this_host_only)
        rp__ib_cm_replace_loopback(device, device->handle.info.default_port, &ip);
    rp__mutex_take(&mutex);
    const rp_status status = join_binding(listener, &ip);
    pthread_mutex_unlock(&mutex);
    if (status != RP_OK)
        return status;

    struct sockaddr_storage *bound = &listener->binding->id->route.addr.src_storage;
    listener->handle.port = ntohs(*rp__ib_ip_port(bound));
    rp__address_format_ip((const struct sockaddr *)bound, listener->handle.address);
    RP__TRY(
        rp__ib_watch(device, &listener->arrivals_watch, listener->has_arrivals.fd, arrivals_ready));
    return rp__ib_watch(device, &listener->channel_watch, listener->binding->channel.verbs->fd,
                        channel_ready);
}

rp_status rp__ib_listen(rp_listener *handle, const struct rp__address *address)
{
    struct ib_listener *listener = (struct ib_listener *)handle;
    rp__list_init(&listener->arrivals);
    RP__TRY(rp__ib_cm_start(device_of(listener)));
    RP__TRY(rp__flag_open(&listener->has_arrivals));
    const rp_status status = start_listening(listener, address->ip);
    if (status != RP_OK)
        rp__ib_unlisten(handle);
    return status;
}

void rp__ib_unlisten(rp_listener *handle)
{
    struct ib_listener *listener = (struct ib_listener *)handle;
    rp__ib_unwatch(device_of(listener), &listener->channel_watch);
    rp__ib_unwatch(device_of(listener), &listener->arrivals_watch);
    rp__mutex_take(&mutex);
    if (listener->binding != NULL)
        leave_binding(listener);
    pthread_mutex_unlock(&mutex);
    rp__flag_close(&listener->has_arrivals);
}
