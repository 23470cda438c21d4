/* How an endpoint names a device on a network. With IPv4 the GID holds the address, the port and a
 * random number. An IPv6 address fills the GID, so the port is the LID. Nothing here has state. */
#ifndef RP_SOFT_STREAM_ENDPOINT_H
#define RP_SOFT_STREAM_ENDPOINT_H

#include "soft/device.h"

/* Sets the device's `gid` and `lid`. */
void rp__stream_name_device(struct soft_device *device, const struct rp__link_address *address);
/* The transport's `locate`. Afterwards the GID alone tells devices apart. */
bool rp__stream_locate(const struct soft_device *device, rp_gid *gid, uint32_t lid,
                       struct rp__link_address *address);
/* A name for one connection, which no endpoint has. A peer's own claim to a GID is not believed, or
 * it could be sent what is meant for another. */
rp_gid rp__stream_connection_name(struct soft_device *device);

#endif
