/* What cm.c offers listen.c. Each call needs the device's mutex. */
#ifndef RP_IB_CM_H
#define RP_IB_CM_H

#include "ib/cm_id.h"

/* Opens the device's own channel, unless it is open. */
rp_status rp__ib_cm_start(struct ib_device *device);
/* Takes over a request's id: queues it on the listener, or rejects it. */
void rp__ib_request_arrived(struct ib_listener *listener, const struct ib_cm_event *event);
/* Rejects a request with no private data, and destroys its id. It needs no lock. */
void rp__ib_request_drop(struct rdma_cm_id *id);

#endif
