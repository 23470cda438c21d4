/* What all control calls share: the device's mutex, and the life of the objects on it. */
#ifndef RP_CORE_DEVICE_H
#define RP_CORE_DEVICE_H

#include "base/api.h"
#include "core/backend.h"

/* The body of a control call: traced, and cancellable only while it sleeps. */
#define RP__CONTROL(call) (rp__cancel_defer(), rp__allow_cancel_after(RP__TRACED(call)))

static inline int rp__allow_cancel_after(int result)
{
    rp__cancel_allow();
    return result;
}

/* Takes the device's mutex, unless the device is lost or came through fork(). */
rp_status rp__device_enter(rp_device *device);
/* The same for calls that release or collect something, which a lost device still takes. */
rp_status rp__device_enter_any(rp_device *device);
/* Unlocks, and passes the result through. */
int rp__device_leave(rp_device *device, int result);
/* Called unlocked after a success: waits for work that the backend has only started. */
rp_status rp__device_sync(rp_device *device, rp_status result);

/* Calls an operation, or fails with RP_ERR_UNSUPPORTED if the backend has left it out. */
#define RP__OP(device, op, ...) \
    ((device)->ops->op != NULL ? (device)->ops->op(__VA_ARGS__) : rp__fail_no_op(device, #op))
rp_status rp__fail_no_op(const rp_device *device, const char *op);
/* Calls an operation that a backend may leave out because there is nothing to do. */
#define RP__OP_IF_ANY(device, op, ...) \
    ((device)->ops->op != NULL ? (device)->ops->op(__VA_ARGS__) : RP_OK)
#define RP__VOID_OP_IF_ANY(device, op, ...) \
    ((device)->ops->op != NULL ? (device)->ops->op(__VA_ARGS__) : (void)0)

/* Checks that need no lock. */
rp_status rp__device_check_alive(const rp_device *device);
rp_status rp__device_check_process(const rp_device *device);
rp_status rp__device_check_cap(const rp_device *device, rp_cap cap);
/* `what` and `value` read as "send_depth 9". */
rp_status rp__device_check_limit(const rp_device *device, const char *what, uint64_t value,
                                 uint64_t limit);
/* Replaces 0 with the default port. */
rp_status rp__device_pick_port(const rp_device *device, uint32_t *port);

/* Parses `host:port` and resolves it as the device does. May block on a name. */
rp_status rp__device_resolve(rp_device *device, const char *text, bool passive,
                             struct rp__address *address);

void rp__device_set_registered(rp_device *device, bool registered);
/* Visits each open device with its mutex held. Never call it with a device's mutex. */
void rp__devices_each(void (*visit)(rp_device *device, void *argument), void *argument);
/* Grows in a forked child, so that what it inherited can be told from what it made. */
uint32_t rp__fork_generation(void);

/* Applies `$RDMAPROXY_DEVICE` and the order of preference. */
void rp__default_device_name(char *name, size_t size);
/* Fails for a name that no backend claims, naming the devices that there are. */
rp_status rp__fail_unknown_device(const char *name);

/* Makes an object from `model`, a handle of the right type with `device`, `kind` and the caller's
 * attributes filled in; a CQ, QP or SRQ also gives `events` and `context`. Takes the device's
 * mutex, and runs `start` under it. */
rp_status rp__object_create(const struct rp__object *model,
                            rp_status (*start)(struct rp__object *object),
                            struct rp__object **made);

/* The next three need the device's mutex. */

/* Allocates an object and counts it, but leaves it out of `device->objects`. Null on failure. */
struct rp__object *rp__object_new(const struct rp__object *model, rp_status *status);
/* Drops its undelivered events and frees the handle. */
void rp__object_free(struct rp__object *object);
/* RP_ERR_BUSY, naming what is left, if the device has objects. */
rp_status rp__device_check_empty(const rp_device *device);

/* Runs `destroy` under the device's mutex, once no other thread's callback has the object.
 * Takes the mutex itself. */
rp_status rp__object_destroy(struct rp__object *object,
                             rp_status (*destroy)(struct rp__object *object));

const char *rp__kind_name(enum rp__kind kind);
/* "QP 17", for use as `rp__object_name(object).text`. Needs no lock. */
struct rp__object_name {
    char text[RP_ADDRESS_MAX + 32];
};
struct rp__object_name rp__object_name(const struct rp__object *object);

#define RP__OBJECT_AT(list_node, type) RP__CONTAINER(list_node, type, object.node)
#define RP__HANDLE(pointer, type) RP__CONTAINER(pointer, type, object)

/* What rp__device_lose() does to each CQ and listener. */
void rp__cq_tell_group(rp_cq *cq);
void rp__listener_device_lost(rp_listener *listener);

#endif
