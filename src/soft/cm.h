/* Connecting QPs. A managed connection is a request, an acceptance and a confirmation over the
 * peer's stream; one by endpoint only needs the peer to be found. This module owns each QP's `cm`,
 * the listeners and the connection requests, under the device's mutex. */
#ifndef RP_SOFT_CM_H
#define RP_SOFT_CM_H

#include "soft/peer.h"

struct soft_listener {
    rp_listener base;
    struct soft_acceptor acceptor;
    struct rp__link_ip ip;
};

struct soft_conn_request {
    rp_request base;
    struct soft_peer *peer; /* null once it is lost */
    struct rp__list peer_node;
    uint32_t token;
    uint32_t from_qp;
};

/* Device operations. */
rp_status rp__soft_qp_modify(rp_qp *base, struct rp__transition *transition);
rp_status rp__soft_resolve(rp_device *base, struct rp__address *address);
rp_status rp__soft_listen(rp_listener *base, const struct rp__address *address);
void rp__soft_unlisten(rp_listener *base);
rp_status rp__soft_connect(rp_qp *base, const struct rp__address *address,
                           struct rp__private_data data);
rp_status rp__soft_accept(rp_request *base, rp_qp *qp_base, struct rp__private_data data);
void rp__soft_reject(rp_request *base, struct rp__private_data data);
rp_status rp__soft_confirm(rp_qp *base);
void rp__soft_disconnect(rp_qp *base);

/* False if it is not a well-formed CM message. */
bool rp__soft_on_cm_message(struct soft_peer *peer, const struct rp__wire_message *message);
/* Sends the requests that waited for `dialled` over `ready`, which may be the same. */
void rp__soft_cm_meet_peer(struct soft_peer *dialled, struct soft_peer *ready);
void rp__soft_cm_lose_peer(struct soft_peer *peer, rp_status status, const char *cause);

#endif
