#include "ib/cm_id.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "config/settings.h"
#include "ib/ip.h"

#define RESOLVE_TIMEOUT_MS 5000

/* Addresses. */

bool rp__ib_cm_names_device(const struct ib_device *device, const struct rdma_cm_id *id)
{
    return id->verbs != NULL &&
           strcmp(rp__rdma.ibv_get_device_name(id->verbs->device), device->handle.info.name) == 0;
}

/* librdmacm opens a context of its own whenever an id first meets a device. */
static int bind_addr(struct rdma_cm_id *id, struct sockaddr_storage *ip)
{
    struct ib_stdio_placeholders stdio = rp__ib_hold_stdio();
    const int result = rp__rdma.rdma_bind_addr(id, (struct sockaddr *)ip);
    rp__ib_release_stdio(&stdio);
    return rp__ib_errno(result);
}

int rp__ib_cm_bind(struct rdma_cm_id *id, struct sockaddr_storage ip)
{
    const int error = bind_addr(id, &ip);
    if (error != EADDRNOTAVAIL || *rp__ib_ip_port(&ip) == 0)
        return error;
    /* The kernel says this of a foreign address, and also of a port that is taken if either address
     * is a wildcard. Another port tells the two apart. */
    *rp__ib_ip_port(&ip) = 0;
    return bind_addr(id, &ip) == 0 ? EADDRINUSE : error;
}

int rp__ib_cm_set_traffic_class(struct rdma_cm_id *id, uint32_t traffic_class)
{
    uint8_t tos = (uint8_t)traffic_class;
    return tos == 0
               ? 0
               : rp__rdma.rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof tos);
}

void rp__ib_cm_replace_loopback(const struct ib_device *device, uint32_t port,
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

/* The monitor. */

/* The monitor is an idle id on the device. It also keeps librdmacm from setting the device up and
 * down for each connection. We can do without it. */
void rp__ib_cm_monitor(struct ib_device *device, const struct rdma_cm_id *id)
{
    struct sockaddr_storage ip = id->route.addr.src_storage;
    struct rdma_cm_id *monitor = NULL;
    if (device->cm_monitor != NULL ||
        rp__rdma.rdma_create_id(device->cm_channel.verbs, &monitor, NULL, RDMA_PS_UDP) != 0)
        return;
    *rp__ib_ip_port(&ip) = 0;
    if (bind_addr(monitor, &ip) == 0 && rp__ib_cm_names_device(device, monitor))
        device->cm_monitor = monitor;
    else
        rp__rdma.rdma_destroy_id(monitor);
}

/* librdmacm has a context of its own, and never closes that of the last device to leave. A software
 * driver cannot take it back as an adapter's does, so the removal would hang until this process
 * exits. We point the dead context's descriptors at nothing, unless the program may share them. */
static void release_dead_context(const struct ibv_context *context)
{
    int nothing =
        rp__ib_cm_is_private() ? rp__fd_adopt(open("/dev/null", O_RDONLY | O_CLOEXEC)) : -1;
    if (nothing < 0)
        return;
    dup3(nothing, context->cmd_fd, O_CLOEXEC);
    dup3(nothing, context->async_fd, O_CLOEXEC);
    rp__fd_close(&nothing);
}

void rp__ib_cm_stop_monitor(struct ib_device *device)
{
    if (device->cm_monitor == NULL)
        return;
    if (device->removed && (device->quirks & IB_REMOVAL_WAITS) != 0)
        release_dead_context(device->cm_monitor->verbs);
    rp__rdma.rdma_destroy_id(device->cm_monitor);
}

/* Routes. */

int rp__ib_cm_resolve_timeout_ms(void)
{
    const uint64_t whole_ms = rp__setting(RP__SETTING_CONNECT_TIMEOUT) / RP__NS_PER_MS;
    return (int)RP__MIN(whole_ms / 2 + 1, RESOLVE_TIMEOUT_MS);
}

static rp_status find_route(struct sockaddr_storage *ip, char device_name[RP_NAME_MAX])
{
    struct rdma_cm_id *id = NULL;
    if (rp__rdma.rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) != 0)
        return rp_fail(RP_ERR_UNREACHABLE, "there is no verbs device, or no rdma_ucm module");
    rp_status status = RP_OK;
    /* Without a channel the call waits. */
    rp__rdma.rdma_resolve_addr(id, NULL, (struct sockaddr *)ip, rp__ib_cm_resolve_timeout_ms());
    if (id->verbs != NULL)
        snprintf(device_name, RP_NAME_MAX, "%s", rp__rdma.ibv_get_device_name(id->verbs->device));
    else
        status = rp_fail(RP_ERR_UNREACHABLE, "no verbs device has a route to a host that answers");
    rp__rdma.rdma_destroy_id(id);
    return status;
}

rp_status rp__ib_route(const struct rp__address *address, char device_name[RP_NAME_MAX])
{
    struct sockaddr_storage ip = address->ip;
    if (rp__ib_ip_is_loopback(&ip) || rp__ib_ip_is_any(&ip))
        return rp_fail(RP_ERR_UNREACHABLE, "no verbs device carries loopback traffic");
    if (rp__ib_load_cm() != RP_OK)
        return rp_fail(RP_ERR_UNREACHABLE, "%s", rp_last_error());
    struct ib_stdio_placeholders stdio = rp__ib_hold_stdio();
    const rp_status status = find_route(&ip, device_name);
    rp__ib_release_stdio(&stdio);
    return status;
}

/* Channels. */

rp_status rp__ib_cm_channel_open(struct ib_cm_channel *channel, const struct ib_device *device)
{
    struct ib_stdio_placeholders stdio = rp__ib_hold_stdio();
    channel->verbs = rp__rdma.rdma_create_event_channel();
    rp__ib_release_stdio(&stdio);
    if (channel->verbs == NULL && (errno == ENOENT || errno == ENODEV))
        return rp_fail(RP_ERR_UNSUPPORTED,
                       "cannot use addresses on %s: /dev/infiniband/rdma_cm is missing; run "
                       "`modprobe rdma_ucm`, or pass it to the container",
                       device->handle.info.name);
    if (channel->verbs == NULL)
        return rp__fail_errno(errno, "cannot open /dev/infiniband/rdma_cm");
    rp__parent_only_add(&channel->mark, &channel->verbs->fd);
    return RP_OK;
}

void rp__ib_cm_channel_close(struct ib_cm_channel *channel)
{
    if (channel->verbs == NULL)
        return;
    rp__parent_only_remove(&channel->mark);
    rp__rdma.rdma_destroy_event_channel(channel->verbs);
    channel->verbs = NULL;
}

static bool carries_data(enum rdma_cm_event_type type)
{
    return type == RDMA_CM_EVENT_CONNECT_REQUEST || type == RDMA_CM_EVENT_CONNECT_RESPONSE ||
           type == RDMA_CM_EVENT_REJECTED || type == RDMA_CM_EVENT_ESTABLISHED;
}

bool rp__ib_cm_next_event(struct ib_device *device, const struct ib_cm_channel *channel,
                          struct rp__watch *watch, struct ib_cm_event *event)
{
    struct rdma_cm_event *raw = NULL;
    struct ib_stdio_placeholders stdio = rp__ib_hold_stdio();
    const int result = rp__rdma.rdma_get_cm_event(channel->verbs, &raw);
    rp__ib_release_stdio(&stdio);
    if (result != 0) {
        /* The kernel refuses a process that has changed its credentials, and would keep us busy. */
        if (errno == EACCES || errno == EBADF) {
            RP_LOG(RP_LOG_ERROR,
                   "%s: cannot read connection events any more; open the device "
                   "after changing user, not before",
                   device->handle.info.name);
            rp__ib_unwatch(device, watch);
        }
        return false;
    }
    *event = (struct ib_cm_event){.type = raw->event,
                                  .status = raw->status,
                                  .id = raw->id,
                                  .conn = raw->id->context,
                                  .on_this_device = rp__ib_cm_names_device(device, raw->id),
                                  .param = raw->param.conn};
    if (carries_data(raw->event) && raw->param.conn.private_data != NULL)
        memcpy(event->data, raw->param.conn.private_data, raw->param.conn.private_data_len);
    else
        event->param.private_data_len = 0;
    event->param.private_data = NULL;
    rp__rdma.rdma_ack_cm_event(raw);
    return true;
}
