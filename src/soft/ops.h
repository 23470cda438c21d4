/* The device operations that the verbs model provides, for a transport's table. Each has the
 * contract and the locking that core/backend.h gives it. */
#ifndef RP_SOFT_OPS_H
#define RP_SOFT_OPS_H

#include "soft/cm.h"
#include "soft/datagram.h"
#include "soft/keys.h"
#include "soft/requester.h"
#include "soft/responder.h"
#include "soft/window.h"

/* The transport adds `device_size`, the sizes of a QP and a region, `open`, `close`, the `mr_`
 * operations, `cq_create`, `qp_create`, `qp_destroy`, `qp_modify` and `qp_drain`. */
#define SOFT_DEVICE_OPS                                                                           \
    .object_size[RP__KIND_CQ] = sizeof(struct soft_cq),                                           \
    .object_size[RP__KIND_SRQ] = sizeof(struct soft_srq),                                         \
    .object_size[RP__KIND_MW] = sizeof(struct soft_mw),                                           \
    .object_size[RP__KIND_AH] = sizeof(struct soft_ah),                                           \
    .object_size[RP__KIND_LISTENER] = sizeof(struct soft_listener),                               \
    .object_size[RP__KIND_REQUEST] = sizeof(struct soft_conn_request),                            \
    .port_query = rp__soft_port_query, .port_gid = rp__soft_port_gid,                             \
    .port_pkey = rp__soft_port_pkey, .cq_destroy = rp__soft_cq_destroy,                           \
    .cq_resize = rp__soft_cq_resize, .cq_open_fd = rp__swcq_open_fd, .cq_arm = rp__soft_cq_arm,   \
    .cq_sleep = rp__soft_cq_sleep, .qp_refresh = rp__soft_qp_refresh,                             \
    .qp_backlog = rp__soft_qp_backlog, .srq_create = rp__soft_srq_create,                         \
    .srq_destroy = rp__soft_srq_destroy, .srq_arm = rp__soft_srq_arm,                             \
    .srq_limit = rp__soft_srq_limit, .ah_create = rp__soft_ah_open,                               \
    .ah_destroy = rp__soft_ah_destroy, .ah_reply_attr = rp__soft_ah_reply_attr,                   \
    .multicast_attach = rp__soft_multicast_attach, .multicast_detach = rp__soft_multicast_detach, \
    .resolve = rp__soft_resolve, .listen = rp__soft_listen, .unlisten = rp__soft_unlisten,        \
    .connect = rp__soft_connect, .accept = rp__soft_accept, .reject = rp__soft_reject,            \
    .disconnect = rp__soft_disconnect, .impair = rp__soft_impair, .cq_break = rp__soft_cq_break,  \
    .srq_break = rp__soft_srq_break, .unplug = rp__soft_unplug, .confirm = rp__soft_confirm,      \
    .mw_create = rp__soft_mw_create, .mw_destroy = rp__soft_mw_destroy,                           \
    .post_bind = rp__soft_post_bind, .qp_sends_held = rp__soft_sends_held

/* The transport has set `transport`, `link` and `signals`. Fills in `info`, to which a transport
 * that handles `tx.mismatched` and `rx.dropping` adds RP_CAP_EXACT and RP_CAP_UC. A failure leaves
 * the device to be closed. */
rp_status rp__soft_open(struct soft_device *device, uint32_t max_mrs);
void rp__soft_close(struct soft_device *device);
rp_status rp__soft_port_query(rp_device *base, uint32_t port, rp_port_info *info);
rp_status rp__soft_port_gid(rp_device *base, uint32_t port, uint32_t index, rp_gid *gid,
                            rp_gid_type *type);
rp_status rp__soft_port_pkey(rp_device *base, uint32_t port, uint32_t index, uint16_t *pkey);
rp_status rp__soft_ah_open(rp_ah *base);
void rp__soft_impair(rp_device *base, const struct rp__impairment *impairment);
void rp__soft_unplug(rp_device *base);

/* Gives a region its keys and makes them valid. */
rp_status rp__soft_key_add(rp_mr *mr, uint32_t shared_as);
/* Invalidates a key, and returns once no thread of this process is using it. */
void rp__soft_key_revoke(struct soft_device *device, uint32_t key);

#endif
