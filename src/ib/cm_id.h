/* librdmacm's identifiers and event channels, as connections and listeners both use them. It owns a
 * device's `cm_monitor`. Each call needs the device's mutex. */
#ifndef RP_IB_CM_ID_H
#define RP_IB_CM_ID_H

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
void rp__ib_cm_stop_monitor(struct ib_device *device);
/* RoCE cannot route a loopback address, so this puts the port's own in its place. */
void rp__ib_cm_replace_loopback(const struct ib_device *device, uint32_t port,
                                struct sockaddr_storage *ip);
/* Returns 0, or -1 with errno set. A class of 0 leaves the host's default. */
int rp__ib_cm_set_traffic_class(struct rdma_cm_id *id, uint32_t traffic_class);
/* Short enough that an absent host is reported as that, and not as a timeout. It needs no lock. */
int rp__ib_cm_resolve_timeout_ms(void);

#endif
