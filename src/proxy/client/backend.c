/* Listing, opening and querying proxied devices, and the table of their operations. */
#include "proxy/client/backend.h"

#include <stdio.h>
#include <string.h>

#include "base/api.h"
#include "proxy/client/calls.h"
#include "proxy/client/connection.h"
#include "proxy/client/memory.h"
#include "proxy/client/service.h"

#define PREFIX_LENGTH (sizeof(RP__PROXY_PREFIX) - 1)

static void describe(struct proxy_device *device, const struct rp__proxy_reply *reply)
{
    rp_device_info *info = &device->base.info;
    const rp_device_info own = *info;
    memcpy(info, reply->device.info, sizeof(reply->device.info));
    device->nodes_for_hosts = strncmp(info->backend, "scif", sizeof(info->backend)) == 0;
    device->revision = reply->number;
    info->size = own.size;
    info->max_read_sge = device->revision != 0 ? reply->device.max_read_sge : info->max_sge;
    info->cq_vectors = reply->device.cq_vectors;
    if (device->revision == 0)
        info->caps |= RP__CAPS_FULL_RC | RP_CAP_IOVA;
    memcpy(info->name, own.name, sizeof(info->name));
    memcpy(info->backend, own.backend, sizeof(info->backend));
    info->firmware[sizeof(info->firmware) - 1] = '\0';
    info->caps &= ~(uint64_t)(RP_CAP_REMOTE_REGISTERED | RP_CAP_FAULTS | RP_CAP_ON_DEMAND);
    if (!device->link->coherent)
        info->caps &= ~(uint64_t)RP_CAP_MR_IMPORT;
    info->max_mrs = RP__MIN(info->max_mrs, RP__REGIONS_MAX);
    info->max_qp_depth = RP__MIN(info->max_qp_depth, QUEUE_DEPTH_MAX);
    info->max_srq_depth = RP__MIN(info->max_srq_depth, QUEUE_DEPTH_MAX);
}

static rp_status open_in_daemon(struct proxy_device *device)
{
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    snprintf(rp__proxy_prepare(&call, RP__PROXY_OPEN, 0)->device, sizeof(call.device), "%s",
             device->base.info.name + PREFIX_LENGTH);
    call.number = RP__PROXY_REVISION;
    rp__device_unlock(&device->base);
    const rp_status status = rp__control_call(&device->control, &call, -1, &reply);
    rp__device_relock(&device->base);
    if (status != RP_OK)
        return rp__control_explain(
            &device->control,
            rp_fail(status, "cannot open %s: %s", device->base.info.name, rp_last_error()));
    RP__TRY(rp__proxy_map(device, &reply, sizeof(*device->shared), &device->mapping));
    describe(device, &reply);
    device->staging = reply.device.staging;
    device->shared = (struct rp__proxy_shared *)(void *)device->mapping.base;
    device->posts = rp__ring_writer(&device->shared->posts,
                                    device->link->coherent ? NULL : device->link->flush);
    device->completions = rp__ring_reader(&device->shared->completions);
    device->stalled_at = RP__RING_START - 1;
    return RP_OK;
}

static void free_state(struct proxy_device *device)
{
    if (device->shared != NULL)
        device->link->unmap(&device->mapping);
    rp__control_close(&device->control);
    rp__regions_destroy(&device->regions);
    rp__handles_destroy(&device->mrs);
    for (size_t kind = 0; kind < RP__PROXY_KIND_COUNT; kind++)
        rp__handles_destroy(&device->mirrors[kind]);
    pthread_cond_destroy(&device->answered);
    rp__lock_destroy(&device->lock);
}

static rp_status open_device(rp_device *base)
{
    struct proxy_device *device = (struct proxy_device *)base;
    rp__device_unlock(base);
    rp_status status = rp__control_open(&device->control);
    rp__device_relock(base);
    RP__TRY(status);
    rp__lock_init(&device->lock, false);
    rp__handles_init(&device->mrs, RP__REGIONS_MAX, RP__KEY_GENERATION_BITS);
    rp__cond_init(&device->answered);
    rp__list_init(&device->pending_calls);
    rp__list_init(&device->pools_wanting_room);
    rp__list_init(&device->failed_qps);
    rp__list_init(&device->stalled_sends);
    rp__list_init(&device->stalled_receives);
    device->link = device->control.socket->link->memory;
    status = rp__regions_init(&device->regions);
    if (status == RP_OK)
        status = open_in_daemon(device);
    if (status == RP_OK)
        status = rp__proxy_service_start(device);
    if (status != RP_OK)
        free_state(device);
    return status;
}

static void close_device(rp_device *base)
{
    rp__proxy_service_stop((struct proxy_device *)base);
    free_state((struct proxy_device *)base);
}

static void sync_device(rp_device *base)
{
    rp__device_relock(base);
    rp__proxy_await((struct proxy_device *)base);
    rp__device_unlock(base);
}

static rp_status ask_port(rp_device *device, enum rp__proxy_op op, uint32_t port, uint32_t index,
                          struct rp__proxy_reply *reply)
{
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, op, 0)->port = port;
    call.number = index;
    return rp__proxy_call((struct proxy_device *)device, &call, reply);
}

static rp_status port_query(rp_device *device, uint32_t port, rp_port_info *info)
{
    struct rp__proxy_reply reply;
    RP__TRY(ask_port(device, RP__PROXY_PORT_QUERY, port, 0, &reply));
    *info = reply.port;
    return RP_OK;
}

static rp_status port_gid(rp_device *device, uint32_t port, uint32_t index, rp_gid *gid,
                          rp_gid_type *type)
{
    struct rp__proxy_reply reply;
    RP__TRY(ask_port(device, RP__PROXY_PORT_GID, port, index, &reply));
    *gid = reply.gid;
    *type = (rp_gid_type)reply.number;
    return RP_OK;
}

static rp_status port_pkey(rp_device *device, uint32_t port, uint32_t index, uint16_t *pkey)
{
    struct rp__proxy_reply reply;
    RP__TRY(ask_port(device, RP__PROXY_PORT_PKEY, port, index, &reply));
    *pkey = (uint16_t)reply.number;
    return RP_OK;
}

static int list_served(struct rp__control *control, rp_device_entry *entries, int max)
{
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    uint32_t index = 0;
    do {
        rp__proxy_prepare(&call, RP__PROXY_LIST, 0)->number = index;
        RP__TRY(rp__control_explain(control, rp__control_call(control, &call, -1, &reply)));
        if (index < reply.number && index < (uint32_t)max) {
            entries[index] = (rp_device_entry){.active_ports = reply.entry.active_ports,
                                               .flags = reply.entry.flags};
            snprintf(entries[index].name, RP_NAME_MAX, RP__PROXY_PREFIX "%.*s",
                     (int)(RP_NAME_MAX - PREFIX_LENGTH - 1), reply.entry.name);
        }
    } while (++index < RP__MIN(reply.number, (uint32_t)max));
    if (reply.number == 0)
        return rp_fail(RP_ERR_NO_DEVICE,
                       "the daemon at \"%.100s\" has none of the devices that it is to serve; run "
                       "`rdmaproxy info` beside it",
                       control->address);
    return (int)RP__MIN(reply.number, UINT16_MAX);
}

static int list_devices(rp_device_entry *entries, int max)
{
    struct rp__control control;
    RP__TRY(rp__control_open(&control));
    const int count = list_served(&control, entries, max);
    rp__control_close(&control);
    return count;
}

static bool claims(const char *device_name)
{
    return strncmp(device_name, RP__PROXY_PREFIX, PREFIX_LENGTH) == 0;
}

static const struct rp__device_ops ops = {
    .device_size = sizeof(struct proxy_device),
    .object_size =
        {
            [RP__KIND_PD] = sizeof(struct proxy_pd),
            [RP__KIND_MR] = sizeof(struct proxy_mr),
            [RP__KIND_CQ] = sizeof(struct proxy_cq),
            [RP__KIND_QP] = sizeof(struct proxy_qp),
            [RP__KIND_SRQ] = sizeof(struct proxy_srq),
            [RP__KIND_AH] = sizeof(struct proxy_ah),
            [RP__KIND_LISTENER] = sizeof(struct proxy_listener),
            [RP__KIND_REQUEST] = sizeof(struct proxy_request),
        },
    .open = open_device,
    .close = close_device,
    .sync = sync_device,
    .port_query = port_query,
    .port_gid = port_gid,
    .port_pkey = port_pkey,
    .pd_create = rp__proxy_pd_create,
    .pd_destroy = rp__proxy_pd_destroy,
    .mr_alloc = rp__proxy_mr_alloc,
    .mr_register = rp__proxy_mr_register,
    .mr_import = rp__proxy_mr_import,
    .mr_destroy = rp__proxy_mr_destroy,
    .cq_create = rp__proxy_cq_create,
    .cq_destroy = rp__proxy_cq_destroy,
    .cq_resize = rp__proxy_cq_resize,
    .cq_open_fd = rp__swcq_open_fd,
    .cq_arm = rp__proxy_cq_arm,
    .cq_sleep = rp__proxy_cq_sleep,
    .qp_create = rp__proxy_qp_create,
    .qp_destroy = rp__proxy_qp_destroy,
    .qp_modify = rp__proxy_qp_modify,
    .qp_refresh = rp__proxy_qp_refresh,
    .qp_drain = rp__proxy_qp_drain,
    .qp_sends_held = rp__proxy_sends_held,
    .qp_backlog = rp__proxy_qp_backlog,
    .srq_create = rp__proxy_srq_create,
    .srq_destroy = rp__proxy_srq_destroy,
    .srq_arm = rp__proxy_srq_arm,
    .srq_limit = rp__proxy_srq_limit,
    .ah_create = rp__proxy_ah_create,
    .ah_destroy = rp__proxy_ah_destroy,
    .ah_reply_attr = rp__proxy_ah_reply_attr,
    .multicast_attach = rp__proxy_multicast_attach,
    .multicast_detach = rp__proxy_multicast_detach,
    .resolve = rp__proxy_resolve,
    .listen = rp__proxy_listen,
    .unlisten = rp__proxy_unlisten,
    .connect = rp__proxy_connect,
    .connect_from = rp__proxy_connect_from,
    .accept = rp__proxy_accept,
    .reject = rp__proxy_reject,
    .confirm = rp__proxy_confirm,
    .disconnect = rp__proxy_disconnect,
};

const struct rp__backend rp__proxy_backend = {
    .name = "proxy",
    .ops = &ops,
    .list = list_devices,
    .claims = claims,
};
