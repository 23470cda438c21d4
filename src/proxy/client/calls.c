#include "proxy/client/calls.h"

#include <sys/eventfd.h>
#include <unistd.h>

void rp__proxy_wake_service(struct proxy_device *device)
{
    eventfd_write(device->wakeup.fd, 1);
}

rp_status rp__proxy_call_with(struct proxy_device *device, const struct rp__proxy_call *call,
                              int fd, struct rp__proxy_reply *reply)
{
    struct rp__control *control = &device->control;
    struct rp__proxy_reply unwanted;
    const rp_status status = rp__control_call(control, call, fd, reply != NULL ? reply : &unwanted);
    /* Core is in the middle of something, so whatever else came is left to the device's thread. */
    if (control->woken || !rp__list_empty(&control->notices) || control->ending.status != RP_OK ||
        control->wire.in_start != control->wire.in_end)
        rp__proxy_wake_service(device);
    return status;
}

rp_status rp__proxy_call(struct proxy_device *device, const struct rp__proxy_call *call,
                         struct rp__proxy_reply *reply)
{
    return rp__proxy_call_with(device, call, -1, reply);
}

rp_status rp__proxy_destroy(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle)
{
    if (device->control.ending.status != RP_OK)
        return RP_OK;
    struct rp__proxy_call call;
    rp__proxy_prepare(&call, RP__PROXY_DESTROY, handle)->number = kind;
    const rp_status status = rp__proxy_call(device, &call, NULL);
    return device->control.ending.status != RP_OK ? RP_OK : status;
}

rp_status rp__proxy_map(struct proxy_device *device, const struct rp__proxy_reply *reply,
                        size_t size, struct rp__link_mapping *mapping)
{
    struct rp__link_socket *socket = device->control.socket;
    const struct rp__link_ticket ticket = {
        .token = reply->token,
        .fd = reply->has_descriptor ? rp__wire_take_fd(&device->control.wire) : -1,
    };
    const size_t pages = rp__align_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
    const rp_status status = socket->link->memory->map(socket, &ticket, pages, mapping);
    if (ticket.fd >= 0)
        close(ticket.fd);
    return status;
}

rp_status rp__proxy_mirror(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle,
                           void *item)
{
    rp__lock_visit(&device->lock);
    const rp_status status = rp__handles_mirror(&device->mirrors[kind], item, handle);
    rp__unlock(&device->lock, NULL);
    if (status != RP_OK)
        rp__proxy_destroy(device, kind, handle);
    return status;
}
