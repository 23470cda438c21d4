/* Managed connections over librdmacm.
 *
 * An identifier never owns a QP. We ask it for the attributes and move the QP ourselves, so the QP
 * can exist first and outlive a failed attempt. Everything here runs under the device's mutex. */
#ifndef RP_IB_CM_H
#define RP_IB_CM_H

#include "ib/ib.h"
#include "ib/ip.h"

enum ib_stage {
    IB_LISTENING,
    IB_REQUESTED, /* the application has not answered yet */
    IB_WITHDRAWN, /* the requester gave up meanwhile */
    IB_ACCEPTING,
    IB_DIALLING,
    IB_CONNECTED,
    IB_CLOSING, /* it has no owner, and lives on so that the kernel repeats a lost farewell */
};

/* What a connecting side keeps, since it may have to start again with a new identifier. */
struct ib_dial {
    struct sockaddr_storage destination;
    struct sockaddr_storage source; /* AF_UNSPEC lets the routing table choose */
    struct ibv_path_data path;      /* the route with a lower MTU, once it has flags */
    uint32_t restarts;
    uint8_t data_length;
    uint8_t data[RP_CONNECT_DATA_MAX];
};

/* One identifier, and what it is being used for. */
struct ib_exchange {
    struct rp__list node;
    struct ib_device *device;
    struct rdma_cm_id *id;
    enum ib_stage stage;
    struct ib_qp *qp;
    rp_listener *listener;
    bool this_host_only;             /* listening */
    struct rdma_conn_param proposal; /* requested; without its private data */
    struct ib_dial dial;
};

struct ib_listener {
    rp_listener handle;
    struct ib_exchange *exchange;
};

struct ib_request {
    rp_request handle;
    struct ib_exchange *exchange;
};

/* A copy of an event that has been acknowledged, so that its identifier can be destroyed. */
struct ib_cm_event {
    enum rdma_cm_event_type type;
    int status;
    struct rdma_cm_id *id;
    struct rdma_conn_param param;
    struct rp__private_data data;
};

/* The kernel lets a request name an MTU that the listener's port cannot carry. We reject it with
 * this text, and the code of our MTU in place of its terminator. */
#define IB_MTU_REJECTION "rdmaproxy: MTU too large "

/* cm.c */

/* Gives the exchange a fresh identifier, in place of any that it has. */
rp_status rp__ib_cm_open_id(struct ib_exchange *exchange);
/* Null, with the sentence set, if memory ran out. */
struct ib_exchange *rp__ib_exchange_create(struct ib_device *device, enum ib_stage stage);
void rp__ib_exchange_destroy(struct ib_exchange *exchange);
/* Ends an attempt and reports it. A null `cause` stands for the latest sentence. */
void rp__ib_exchange_fail(struct ib_exchange *exchange, rp_status status,
                          struct rp__private_data data, const char *cause);
/* Whether the identifier is bound to this device. */
bool rp__ib_cm_is_ours(struct ib_device *device, struct rdma_cm_id *id);
/* RoCE cannot route a loopback address, so this puts the port's own in its place. */
void rp__ib_cm_unloop(const struct ib_device *device, uint32_t port, struct sockaddr_storage *ip);
void rp__ib_cm_addresses(struct rdma_cm_id *id, rp_conn_info *conn);
/* In bytes; 0 where there is no path, as on iWARP. */
uint32_t rp__ib_cm_route_mtu(const struct rdma_cm_id *id);
/* The limits and retry counts to send for `qp`. */
struct rdma_conn_param rp__ib_cm_offer(const struct ib_qp *qp, struct rp__private_data data);
/* Takes the exchange's QP from INIT to RTS, with no more reads in flight than `limits` allows. */
rp_status rp__ib_cm_ready_qp(struct ib_exchange *exchange, const struct rdma_conn_param *limits);
void rp__ib_cm_established(struct ib_exchange *exchange, struct rp__private_data data);
void rp__ib_cm_peer_closed(struct ib_exchange *exchange);
void rp__ib_disconnect(rp_qp *qp);
void rp__ib_cm_stop(struct ib_device *device);

/* cm_connect.c */

rp_status rp__ib_connect(rp_qp *qp, const struct rp__address *address,
                         struct rp__private_data data);
void rp__ib_dial_event(struct ib_exchange *exchange, const struct ib_cm_event *event);
rp_status rp__ib_route(const struct rp__address *address, char device_name[RP_NAME_MAX]);

/* cm_listen.c */

rp_status rp__ib_listen(rp_listener *listener, const struct rp__address *address);
void rp__ib_unlisten(rp_listener *listener);
void rp__ib_request_arrived(const struct ib_exchange *listening, const struct ib_cm_event *event);
rp_status rp__ib_accept(rp_request *request, rp_qp *qp, struct rp__private_data data);
void rp__ib_accept_event(struct ib_exchange *exchange, const struct ib_cm_event *event);
void rp__ib_reject(rp_request *request, struct rp__private_data data);

#endif
