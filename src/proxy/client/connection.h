/* Listeners and connections, which the daemon makes for the client. The device's mutex guards them.
 */
#ifndef RP_PROXY_CLIENT_CONNECTION_H
#define RP_PROXY_CLIENT_CONNECTION_H

#include "proxy/client/qp.h"

struct proxy_listener {
    rp_listener base;
    uint32_t handle;
};

struct proxy_request {
    rp_request base;
    uint32_t handle;
};

rp_status rp__proxy_resolve(rp_device *device, struct rp__address *address);
rp_status rp__proxy_listen(rp_listener *base, const struct rp__address *address);
void rp__proxy_unlisten(rp_listener *base);
rp_status rp__proxy_connect(rp_qp *base, const struct rp__address *address,
                            struct rp__private_data data);
rp_status rp__proxy_connect_from(rp_qp *base, const struct rp__address *source,
                                 const struct rp__address *address, struct rp__private_data data);
rp_status rp__proxy_accept(rp_request *request, rp_qp *base, struct rp__private_data data);
void rp__proxy_reject(rp_request *base, struct rp__private_data data);
rp_status rp__proxy_confirm(rp_qp *base);
void rp__proxy_disconnect(rp_qp *base);

void rp__proxy_on_arrival(struct proxy_device *device, const struct rp__proxy_notice *notice);
void rp__proxy_on_connection_event(struct proxy_qp *qp, const struct rp__proxy_notice *notice);

#endif
