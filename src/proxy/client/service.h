/* What the device's thread does, under the device's mutex: it acts on the daemon's messages, makes
 * progress while the program does not poll, makes the calls that the data path must not, and
 * handles the loss of the daemon. */
#ifndef RP_PROXY_CLIENT_SERVICE_H
#define RP_PROXY_CLIENT_SERVICE_H

#include "proxy/client/device.h"

rp_status rp__proxy_service_start(struct proxy_device *device);
void rp__proxy_service_stop(struct proxy_device *device);

#endif
