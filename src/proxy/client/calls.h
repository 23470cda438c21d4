/* Calls to the daemon on behalf of an open device. All but the last need the device's mutex. */
#ifndef RP_PROXY_CLIENT_CALLS_H
#define RP_PROXY_CLIENT_CALLS_H

#include "proxy/client/device.h"

/* `reply` may be null. */
rp_status rp__proxy_call(struct proxy_device *device, const struct rp__proxy_call *call,
                         struct rp__proxy_reply *reply);
rp_status rp__proxy_call_with(struct proxy_device *device, const struct rp__proxy_call *call,
                              int fd, struct rp__proxy_reply *reply);
/* Succeeds, too, if the daemon is gone. */
rp_status rp__proxy_destroy(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle);
/* Maps the memory whose ticket is in a reply. */
rp_status rp__proxy_map(struct proxy_device *device, const struct rp__proxy_reply *reply,
                        size_t size, struct rp__link_mapping *mapping);
/* Makes the daemon's handle find `item`; if it cannot, it destroys the daemon's object. */
rp_status rp__proxy_mirror(struct proxy_device *device, enum rp__proxy_kind kind, uint32_t handle,
                           void *item);
/* Wakes the device's thread. */
void rp__proxy_wake_service(struct proxy_device *device);

#endif
