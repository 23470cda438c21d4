/* Opening, losing and closing devices. */
#include "core/device.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "config/settings.h"
#include "core/event.h"
#include "core/names.h"
#include "core/qp.h"
#include "soft/fault/fault.h"

static pthread_once_t process_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t registry_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__list registry = {&registry, &registry};
static uint32_t fork_generation;

/* The child has none of the threads that may have held these, and none of the parent's devices. */
static void start_afresh_in_child(void)
{
    fork_generation++;
    pthread_mutex_init(&registry_mutex, NULL);
    rp__list_init(&registry);
    rp__events_reset();
}

static void prepare_process(void)
{
    rp__events_reset();
    pthread_atfork(NULL, NULL, start_afresh_in_child);
}

uint32_t rp__fork_generation(void)
{
    pthread_once(&process_once, prepare_process);
    return fork_generation;
}

void rp__devices_each(void (*visit)(rp_device *device, void *argument), void *argument)
{
    pthread_once(&process_once, prepare_process);
    pthread_mutex_lock(&registry_mutex);
    RP__LIST_EACH (node, &registry) {
        rp_device *device = RP__CONTAINER(node, rp_device, core.node);
        pthread_mutex_lock(&device->mutex);
        visit(device, argument);
        pthread_mutex_unlock(&device->mutex);
    }
    pthread_mutex_unlock(&registry_mutex);
}

rp_status rp__device_check_process(const rp_device *device)
{
    if (device->core.fork_generation != fork_generation)
        return rp_fail(RP_ERR_STATE,
                       "this handle of %s belongs to the parent process; open the device again "
                       "after fork()",
                       device->info.name);
    return RP_OK;
}

rp_status rp__device_check_alive(const rp_device *device)
{
    if (atomic_load_explicit(&device->lost, memory_order_acquire))
        return rp_fail(RP_ERR_DEVICE_LOST, "%s; release its objects and open it again",
                       device->core.loss_sentence);
    return RP_OK;
}

rp_status rp__device_check_cap(const rp_device *device, rp_cap cap)
{
    if ((device->info.caps & (uint64_t)cap) == 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "%s does not offer %s; test for %s in its caps",
                       device->info.name, rp__cap_text(cap), rp_cap_name(cap));
    return RP_OK;
}

rp_status rp__device_check_limit(const rp_device *device, const char *what, uint64_t value,
                                 uint64_t limit)
{
    if (value > limit)
        return rp_fail(RP_ERR_LIMIT, "%s %" PRIu64 " is too much: %s allows up to %" PRIu64, what,
                       value, device->info.name, limit);
    return RP_OK;
}

rp_status rp__device_enter_any(rp_device *device)
{
    RP__TRY(rp__device_check_process(device));
    pthread_mutex_lock(&device->mutex);
    return RP_OK;
}

rp_status rp__device_enter(rp_device *device)
{
    RP__TRY(rp__device_enter_any(device));
    const rp_status status = rp__device_check_alive(device);
    return status == RP_OK ? RP_OK : rp__device_leave(device, status);
}

int rp__device_leave(rp_device *device, int result)
{
    pthread_mutex_unlock(&device->mutex);
    return result;
}

void rp__device_lose(rp_device *device, rp_event_type type, const char *reason)
{
    if (device->lost)
        return;
    snprintf(device->core.loss_sentence, sizeof(device->core.loss_sentence), "%s: %s: %s",
             device->info.name, rp__event_type_text(type), reason);
    device->lost = true;
    RP_LOG(RP_LOG_WARN, "%s", device->core.loss_sentence);
    const struct rp__event_note note = {
        .type = type, .status = RP_ERR_DEVICE_LOST, .text = device->core.loss_sentence};
    rp__events_post_device(device, &note);

    RP__LIST_EACH (node, &device->objects[RP__KIND_QP]) {
        rp_qp *qp = RP__OBJECT_AT(node, rp_qp);
        rp__qp_refuse_posts(qp);
        rp__conn_device_lost(qp);
        rp__qp_fail(qp);
    }
    RP__LIST_EACH (node, &device->objects[RP__KIND_LISTENER])
        rp__listener_device_lost(RP__OBJECT_AT(node, rp_listener));
    RP__LIST_EACH (node, &device->objects[RP__KIND_CQ])
        rp__cq_tell_group(RP__OBJECT_AT(node, rp_cq));
    rp__flag_set(&device->core.alarm, true);
}

/* The backend's type and then the completed table of operations, in one block. */
static rp_device *allocate_device(const struct rp__backend *backend, const char *name)
{
    const size_t ops_offset =
        rp__align_up(RP__MAX(backend->ops->device_size, sizeof(rp_device)), RP__CACHE_LINE);
    const size_t size = rp__align_up(ops_offset + sizeof(*backend->ops), RP__CACHE_LINE);
    rp_device *device = aligned_alloc(RP__CACHE_LINE, size);
    if (device == NULL)
        return NULL;
    memset(device, 0, size);
    struct rp__device_ops *ops = (struct rp__device_ops *)(void *)((char *)device + ops_offset);
    *ops = *backend->ops;
    rp__ops_complete(ops);

    device->backend = backend;
    device->ops = ops;
    device->info.size = sizeof(device->info);
    snprintf(device->info.name, sizeof(device->info.name), "%s", name);
    snprintf(device->info.backend, sizeof(device->info.backend), "%s", backend->name);
    pthread_mutex_init(&device->mutex, NULL);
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
    pthread_mutex_destroy(&device->mutex);
    free(device);
}

static uint32_t first_active_port(rp_device *device)
{
    for (uint32_t port = 1; port <= device->info.port_count; port++) {
        rp_port_info info = {.size = sizeof(info)};
        if (device->ops->port_query(device, port, &info) == RP_OK && info.state == RP_PORT_ACTIVE)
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

    pthread_mutex_lock(&device->mutex);
    const rp_status status = device->ops->open(device);
    if (device->info.max_read_sge == 0) {
        /* The backend states no rules of its own, so it follows InfiniBand's. */
        device->info.caps |= RP__CAPS_FULL_RC | RP_CAP_IOVA;
        device->info.max_read_sge = RP_MAX_SGE;
    }
    device->info.caps &= rp__ops_caps(device->ops);
    device->info.max_sge = RP__MIN(device->info.max_sge, RP_MAX_SGE);
    device->info.max_read_sge = RP__MIN(device->info.max_read_sge, device->info.max_sge);
    device->info.cq_vectors = RP__MAX(device->info.cq_vectors, 1);
    if (status == RP_OK && device->info.default_port == 0)
        device->info.default_port = first_active_port(device);
    return rp__device_leave(device, status);
}

static void set_registered(rp_device *device, bool registered)
{
    pthread_mutex_lock(&registry_mutex);
    if (registered)
        rp__list_append(&registry, &device->core.node);
    else
        rp__list_remove(&device->core.node);
    pthread_mutex_unlock(&registry_mutex);
}

static void stop_backend(rp_device *device)
{
    set_registered(device, false);
    pthread_mutex_lock(&device->mutex);
    device->ops->close(device);
    pthread_mutex_unlock(&device->mutex);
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
        set_registered(made, true);
        status = rp__fault_attach(made);
        if (status != RP_OK)
            stop_backend(made);
    }
    if (status != RP_OK) {
        free_device(made);
        return status;
    }
    RP_LOG(RP_LOG_INFO, "opened %s on backend %s", name, backend->name);
    *device = made;
    rp__events_resume(&made->core.source);
    return RP_OK;
}

static rp_status prepare_open(const rp_device_attr *attr, rp_device_attr *wanted)
{
    RP__TRY(RP__READ_ATTR(rp_device_attr, wanted, attr, 0));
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
    rp__settings_ensure(); /* so that a process's first call is traced too */
    return RP__TRACED(open_device(name, attr, device));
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
    return rp_fail(RP_ERR_UNREACHABLE,
                   "cannot find a device for %s: no adapter has a route to it, and it is not this "
                   "host; check `rdmaproxy info` and `ip route`",
                   address);
}

rp_status rp_device_open_route(const char *address, const rp_device_attr *attr, rp_device **device)
{
    rp__settings_ensure();
    return RP__TRACED(open_route(address, attr, device));
}

/* Until the last object has gone, its callback can start, and may be what destroys it. So the
 * device is free to close only if it is seen empty and out of every callback at once. */
static rp_status hold_if_empty(rp_device *device)
{
    rp_status status = RP_OK;
    for (bool in_callback = true; in_callback;) {
        if (!rp__events_hold(&device->core.source))
            return rp__fail_callback_stuck(device->info.name);
        pthread_mutex_lock(&device->mutex);
        status = rp__device_check_empty(device);
        in_callback = status == RP_OK && rp__events_in_callback(&device->core.source);
        pthread_mutex_unlock(&device->mutex);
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
    rp__fault_detach(device);
    stop_backend(device);
    RP_LOG(RP_LOG_INFO, "closed %s", device->info.name);
    free_device(device);
    return RP_OK;
}

rp_status rp_device_close(rp_device *device)
{
    return RP__TRACED(close_device(device));
}

const char *rp_device_name(const rp_device *device)
{
    return device != NULL ? device->info.name : "";
}

rp_event_queue *rp_device_events(const rp_device *device)
{
    return device != NULL ? device->events : NULL;
}

static rp_status query_device(const rp_device *device, rp_device_info *info)
{
    RP__REQUIRE(device);
    RP__REQUIRE(info);
    return RP__WRITE_INFO(rp_device_info, info, &device->info);
}

rp_status rp_device_query(const rp_device *device, rp_device_info *info)
{
    return RP__TRACED(query_device(device, info));
}
