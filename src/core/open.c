/* Opening, losing and closing devices. Owns each rp_device, whose mutex guards it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "base/mutex.h"
#include "core/device.h"
#include "core/event.h"
#include "core/names.h"
#include "core/qp.h"
#include "core/settings.h"
#include "core/snapshot.h"
#include "log/log.h"

void rp__device_lose(rp_device *device, rp_event_type type, const char *reason)
{
    if (device->lost)
        return;
    snprintf(device->core.loss_message, sizeof(device->core.loss_message), "%s: %s: %s",
             device->info.name, rp__event_type_text(type), reason);
    device->lost = true;
    RP_LOG(RP_LOG_WARN, "%s", device->core.loss_message);
    const struct rp__event_note note = {
        .type = type, .status = RP_ERR_DEVICE_LOST, .text = device->core.loss_message};
    rp__events_post_device(device, &note);

    RP__LIST_EACH (node, &device->objects[RP__KIND_QP])
        rp__qp_device_lost(RP__OBJECT_AT(node, rp_qp));
    RP__LIST_EACH (node, &device->objects[RP__KIND_LISTENER])
        rp__listener_device_lost(RP__OBJECT_AT(node, rp_listener));
    RP__LIST_EACH (node, &device->objects[RP__KIND_CQ])
        rp__cq_tell_group(RP__OBJECT_AT(node, rp_cq));
    rp__flag_set(&device->core.alarm, true);
}

static rp_device *allocate_device(const struct rp__backend *backend, const char *name)
{
    const size_t size =
        rp__align_up(RP__MAX(backend->ops->device_size, sizeof(rp_device)), RP__CACHE_LINE);
    rp_device *device = aligned_alloc(RP__CACHE_LINE, size);
    if (device == NULL)
        return NULL;
    memset(device, 0, size);
    device->backend = backend;
    device->ops = backend->ops;
    device->info.size = sizeof(device->info);
    snprintf(device->info.name, sizeof(device->info.name), "%s", name);
    snprintf(device->info.backend, sizeof(device->info.backend), "%s", backend->name);
    rp__mutex_init(&device->mutex);
    rp__mutex_init(&device->core.failure_mutex);
    rp__cond_init(&device->core.qp_idle);
    for (size_t kind = 0; kind < RP__KIND_COUNT; kind++)
        rp__list_init(&device->objects[kind]);
    device->core.fork_generation = rp__fork_generation();
    device->core.alarm.fd = -1;
    rp__list_init(&device->core.source.pending);
    rp__list_init(&device->core.watchers);
    return device;
}

/* Undoes whatever part of opening was done, other than the backend's. */
static void free_device(rp_device *device)
{
    if (device->loop != NULL)
        rp__loop_stop(device->loop);
    if (device->events != NULL) {
        rp__events_drop_watchers(device);
        rp__events_unbind(device->events, &device->core.source);
    }
    if (device->core.owns_events)
        rp_event_queue_destroy(device->events);
    rp__flag_close(&device->core.alarm);
    pthread_cond_destroy(&device->core.qp_idle);
    pthread_mutex_destroy(&device->mutex);
    pthread_mutex_destroy(&device->core.failure_mutex);
    free(device->core.latest_failures);
    free(device);
}

/* The capabilities that a table has the operations for. */
static uint64_t caps_served(const struct rp__device_ops *ops)
{
    const struct {
        rp_cap cap;
        bool served;
    } needs[] = {
        {RP_CAP_SRQ, ops->srq_create != NULL && ops->srq_arm != NULL && ops->srq_limit != NULL},
        {RP_CAP_UD, ops->ah_reply_attr != NULL},
        {RP_CAP_MULTICAST, ops->multicast_attach != NULL && ops->multicast_detach != NULL},
        {RP_CAP_CQ_RESIZE, ops->cq_resize != NULL},
        {RP_CAP_MR_IMPORT, ops->mr_import != NULL},
        {RP_CAP_DMABUF, ops->mr_register_dmabuf != NULL},
        {RP_CAP_SOURCE_ADDRESS, ops->connect_from != NULL},
        {RP_CAP_CONNECT_FOR, ops->confirm != NULL},
        {RP_CAP_WINDOWS,
         ops->mw_create != NULL && ops->mw_destroy != NULL && ops->post_bind != NULL},
        {RP_CAP_FAULTS, ops->impair != NULL && ops->cq_break != NULL && ops->srq_break != NULL &&
                            ops->unplug != NULL},
    };
    uint64_t caps = UINT64_MAX;
    for (size_t i = 0; i < RP__COUNT(needs); i++) {
        if (!needs[i].served)
            caps &= ~(uint64_t)needs[i].cap;
    }
    return caps;
}

static uint32_t first_active_port(rp_device *device)
{
    for (uint32_t port = 1; port <= device->info.port_count; port++) {
        rp_port_info info = {.size = sizeof(info)};
        if (RP__OP(device, port_query, device, port, &info) == RP_OK &&
            info.state == RP_PORT_ACTIVE)
            return port;
    }
    return 1;
}

static rp_status start_device(rp_device *device, const rp_device_attr *attr)
{
    device->context = attr->context;
    device->events = attr->events;
    if (device->events == NULL) {
        RP__TRY(rp_event_queue_create(NULL, &device->events));
        device->core.owns_events = true;
    }
    rp__events_bind(device->events);
    /* No callback may see the handle before the open is sure to succeed. */
    rp__events_hold(&device->core.source);
    RP__TRY(rp__flag_open(&device->core.alarm));

    char thread_name[RP_NAME_MAX + sizeof("rp-")];
    snprintf(thread_name, sizeof(thread_name), "rp-%s", device->info.name);
    RP__TRY(rp__loop_start(&device->mutex, thread_name, &device->loop));
    RP_LOG(RP_LOG_THREAD, "started thread %s", thread_name);

    rp__mutex_lock(&device->mutex);
    const rp_status status = RP__OP(device, open, device);
    device->info.caps &= caps_served(device->ops);
    device->info.max_sge = RP__MIN(device->info.max_sge, RP_MAX_SGE);
    device->info.max_read_sge = RP__MIN(device->info.max_read_sge, device->info.max_sge);
    device->info.cq_vectors = RP__MAX(device->info.cq_vectors, 1);
    if (status == RP_OK && device->info.default_port == 0)
        device->info.default_port = first_active_port(device);
    return rp__device_leave(device, status);
}

static void stop_backend(rp_device *device)
{
    rp__stat_remove(&device->core.stat_source);
    rp__device_set_registered(device, false);
    rp__mutex_lock(&device->mutex);
    RP__VOID_OP_IF_ANY(device, close, device);
    rp__mutex_unlock(&device->mutex);
}

static rp_status open_named(const char *name, const rp_device_attr *attr, rp_device **device)
{
    const struct rp__backend *backend = strlen(name) < RP_NAME_MAX ? rp__backend_for(name) : NULL;
    if (backend == NULL)
        return rp__fail_unknown_device(name);
    rp_device *made = allocate_device(backend, name);
    if (made == NULL)
        return rp__fail_errno(ENOMEM, "cannot allocate device %s", name);

    rp_status status = start_device(made, attr);
    if (status == RP_OK) {
        status = rp__attach_checker(made);
        rp__device_set_registered(made, true);
        if (status == RP_OK)
            status = rp__faults.attach(made);
        if (status != RP_OK)
            stop_backend(made);
    }
    if (status != RP_OK) {
        free_device(made);
        return status;
    }
    RP_LOG(RP_LOG_INFO, "opened %s on backend %s", name, backend->name);
    rp__device_show(made);
    *device = made;
    rp__events_resume(&made->core.source);
    return RP_OK;
}

static rp_status prepare_open(const rp_device_attr *attr, rp_device_attr *wanted)
{
    RP__TRY(RP__READ_ATTR(rp_device_attr, wanted, attr, RP_DEVICE_FALL_BACK_TO_TCP));
    RP__TRY(rp__events_check_queue(wanted->events));
    return rp__settings_load();
}

static rp_status open_device(const char *name, const rp_device_attr *attr, rp_device **device)
{
    RP__REQUIRE(device);
    rp_device_attr wanted;
    RP__TRY(prepare_open(attr, &wanted));
    char chosen[RP_NAME_MAX + 1]; /* so that too long a name is not cut to a valid one */
    if (name == NULL)
        rp__default_device_name(chosen, sizeof(chosen));
    return open_named(name != NULL ? name : chosen, &wanted, device);
}

rp_status rp_device_open(const char *name, const rp_device_attr *attr, rp_device **device)
{
    rp__log_start(); /* so that a process's first call is traced too */
    return RP__CONTROL(open_device(name, attr, device));
}

static rp_status open_route(const char *address, const rp_device_attr *attr, rp_device **device)
{
    RP__REQUIRE(address);
    RP__REQUIRE(device);
    rp_device_attr wanted;
    RP__TRY(prepare_open(attr, &wanted));
    struct rp__address target;
    RP__TRY(rp__address_parse(address, false, &target));
    RP__TRY(rp__address_resolve_ip(&target));
    for (const struct rp__backend *const *backend = rp__backends; *backend != NULL; backend++) {
        char name[RP_NAME_MAX];
        if ((*backend)->route != NULL && (*backend)->route(&target, name) == RP_OK)
            return open_named(name, &wanted, device);
    }
    if ((wanted.flags & RP_DEVICE_FALL_BACK_TO_TCP) != 0)
        return open_named("tcp", &wanted, device);
    return rp_fail(RP_ERR_UNREACHABLE,
                   "cannot find a device for %s: no adapter has a route to it, and it is not this "
                   "host; check `rdmaproxy info` and `ip route`, or use the device tcp",
                   address);
}

rp_status rp_device_open_route(const char *address, const rp_device_attr *attr, rp_device **device)
{
    rp__log_start();
    return RP__CONTROL(open_route(address, attr, device));
}

/* An object's event callback can start at any time until the object is destroyed, and may itself
 * destroy it. So the device can close only once it is found empty and in no callback under one hold
 * of its mutex. */
static rp_status hold_if_empty(rp_device *device)
{
    rp_status status = RP_OK;
    for (bool in_callback = true; in_callback;) {
        if (!rp__events_hold(&device->core.source))
            return rp__fail_callback_stuck(device->info.name);
        rp__mutex_lock(&device->mutex);
        status = rp__device_check_empty(device);
        in_callback = status == RP_OK && rp__events_in_callback(&device->core.source);
        rp__mutex_unlock(&device->mutex);
    }
    if (status == RP_OK && device->core.owns_events)
        status = rp__events_check_sole_user(device);
    if (status != RP_OK)
        rp__events_resume(&device->core.source);
    return status;
}

static rp_status close_device(rp_device *device)
{
    if (device == NULL)
        return RP_OK;
    RP__TRY(rp__device_check_process(device));
    RP__TRY(hold_if_empty(device));
    rp__faults.detach(device);
    stop_backend(device);
    RP_LOG(RP_LOG_INFO, "closed %s", device->info.name);
    free_device(device);
    return RP_OK;
}

rp_status rp_device_close(rp_device *device)
{
    return RP__CONTROL(close_device(device));
}
