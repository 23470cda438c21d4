/* What cm.c offers listen.c. Each call needs the device's mutex. */
#ifndef RP_IB_CM_H
#define RP_IB_CM_H

#include "ib/ib.h"

/* A copy of an event that has been acknowledged, so that its rdma_cm_id can be destroyed. */
struct ib_cm_event {
    enum rdma_cm_event_type type;
    int status;
    struct rdma_cm_id *id;
    struct ib_conn *conn; /* null unless the id belongs to a connection; `id` may then be gone */
    bool on_this_device;
    struct rdma_conn_param param; /* its private data is in `data` */
    uint8_t data[UINT8_MAX];
};

/* Opens the device's own channel, unless it is open. */
rp_status rp__ib_cm_start(struct ib_device *device);
rp_status rp__ib_cm_channel_open(struct ib_cm_channel *channel, const struct ib_device *device);
void rp__ib_cm_channel_close(struct ib_cm_channel *channel);
/* False if the channel has no event. `watch` is the device's watch on it. */
bool rp__ib_cm_next_event(struct ib_device *device, const struct ib_cm_channel *channel,
                          struct rp__watch *watch, struct ib_cm_event *event);

/* Whether the id is bound to this device. It needs no lock. */
bool rp__ib_cm_names_device(const struct ib_device *device, const struct rdma_cm_id *id);
/* rdma_bind_addr(). Returns 0 or an errno, which is EADDRINUSE whenever the port is taken. */
int rp__ib_cm_bind(struct rdma_cm_id *id, struct sockaddr_storage ip);
/* Has the connection manager report the removal of the device that `id` is bound to. */
void rp__ib_cm_monitor(struct ib_device *device, const struct rdma_cm_id *id);
/* RoCE cannot route a loopback address, so this puts the port's own in its place. */
void rp__ib_cm_replace_loopback(const struct ib_device *device, uint32_t port,
                                struct sockaddr_storage *ip);
/* Returns 0, or -1 with errno set. A class of 0 leaves the host's default. */
int rp__ib_cm_set_traffic_class(struct rdma_cm_id *id, uint32_t traffic_class);

/* Takes over a request's id: queues it on the listener, or rejects it. */
void rp__ib_request_arrived(struct ib_listener *listener, const struct ib_cm_event *event);
/* Rejects a request with no private data, and destroys its id. It needs no lock. */
void rp__ib_request_drop(struct rdma_cm_id *id);

#endif
