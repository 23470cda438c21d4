/* What all control calls share: the device's mutex, and the life of the objects on it. */
#ifndef RP_CORE_DEVICE_H
#define RP_CORE_DEVICE_H

#include "core/backend.h"

/* Takes the device's mutex, unless the device is lost or came through fork(). */
rp_status rp__device_enter(rp_device *device);
/* The same for calls that release or collect something, which a lost device still takes. */
rp_status rp__device_enter_any(rp_device *device);
/* Unlocks, and passes the result through. */
int rp__device_leave(rp_device *device, int result);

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

/* Visits each open device with its mutex held. Never call it with a device's mutex. */
void rp__devices_each(void (*visit)(rp_device *device, void *argument), void *argument);
/* Grows in a forked child, so that what it inherited can be told from what it made. */
uint32_t rp__fork_generation(void);

/* Gives each null entry its default. */
void rp__ops_complete(struct rp__device_ops *ops);
/* A mask of the capabilities that the table has the operations for. */
uint64_t rp__ops_caps(const struct rp__device_ops *ops);
/* Applies `$RDMAPROXY_DEVICE` and the order of preference. */
void rp__default_device_name(char *name, size_t size);
/* Fails for a name that no backend claims, naming the devices that there are. */
rp_status rp__fail_unknown_device(const char *name);

/* The rest need the device's mutex. */

/* Allocates a zeroed handle and counts it against the device's limit; null after a failure. */
struct rp__object *rp__object_new(rp_device *device, enum rp__kind kind, rp_status *status);
/* For the kinds that raise events, before the backend sees the object. Null means the device's. */
void rp__object_set_events(struct rp__object *object, rp_event_queue *events, void *context);
/* Drops its undelivered events and frees the handle. */
void rp__object_free(struct rp__object *object);
/* RP_ERR_BUSY, naming a user, if it has any. */
rp_status rp__object_check_unused(const struct rp__object *object);
/* RP_ERR_BUSY, naming what is left, if the device has objects. */
rp_status rp__device_check_empty(const rp_device *device);

/* Runs `destroy` under the device's mutex, once no other thread's callback has the object.
 * Unlike the calls above, it takes the mutex itself. */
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

/* Each part's share in rp__device_lose(). */
void rp__cq_tell_group(rp_cq *cq);
void rp__conn_device_lost(rp_qp *qp);
void rp__listener_device_lost(rp_listener *listener);

#endif
