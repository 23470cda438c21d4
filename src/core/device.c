/* What every control call starts with: the device's mutex and the checks against its description.
 * Owns the list of this process's open devices, under `registry_mutex`, which is taken before any
 * device's mutex. */
#include "core/device.h"

#include <inttypes.h>

#include "base/api.h"
#include "base/mutex.h"
#include "core/event.h"
#include "core/names.h"

static pthread_once_t process_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t registry_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__list registry = {&registry, &registry};
static uint32_t fork_generation;

/* A forked child has none of the threads that may have held these mutexes, and must not use its
 * parent's devices. */
static void start_afresh_in_child(void)
{
    fork_generation++;
    rp__mutex_init(&registry_mutex);
    rp__list_init(&registry);
    rp__events_reset();
}

static void prepare_process(void)
{
    rp__mutex_init(&registry_mutex);
    rp__events_reset();
    static struct rp__fork_hook hook = {.in_child = start_afresh_in_child};
    rp__on_fork(&hook);
}

uint32_t rp__fork_generation(void)
{
    pthread_once(&process_once, prepare_process);
    return fork_generation;
}

rp_status rp__fail_no_op(const rp_device *device, const char *op)
{
    return rp_fail(RP_ERR_UNSUPPORTED, "%s cannot do this: backend %s has no `%s` operation",
                   device->info.name, device->backend->name, op);
}

void rp__device_set_registered(rp_device *device, bool registered)
{
    rp__mutex_take(&registry_mutex);
    if (registered)
        rp__list_append(&registry, &device->core.node);
    else
        rp__list_remove(&device->core.node);
    pthread_mutex_unlock(&registry_mutex);
}

void rp__devices_each(void (*visit)(rp_device *device, void *argument), void *argument)
{
    pthread_once(&process_once, prepare_process);
    rp__mutex_take(&registry_mutex);
    RP__LIST_EACH (node, &registry) {
        rp_device *device = RP__CONTAINER(node, rp_device, core.node);
        rp__mutex_lock(&device->mutex);
        visit(device, argument);
        rp__mutex_unlock(&device->mutex);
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
                       device->core.loss_message);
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
    rp__mutex_lock(&device->mutex);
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
    rp__mutex_unlock(&device->mutex);
    return result;
}

rp_status rp__device_sync(rp_device *device, rp_status result)
{
    if (result == RP_OK)
        RP__VOID_OP_IF_ANY(device, sync, device);
    return result;
}

rp_status rp__device_resolve(rp_device *device, const char *text, bool passive,
                             struct rp__address *address)
{
    RP__TRY(rp__address_parse(text, passive, address));
    RP__TRY(rp__device_check_process(device));
    RP__TRY(rp__device_check_alive(device));
    return device->ops->resolve != NULL ? device->ops->resolve(device, address)
                                        : rp__address_resolve_ip(address);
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
    return RP__CONTROL(query_device(device, info));
}
