/* UD QPs, address handles and multicast. A datagram has no connection, so it travels as a control
 * message and the receiver's service thread delivers it. This module owns the AHs and the device's
 * multicast groups. All but posting needs the device's mutex. */
#ifndef RP_SOFT_DATAGRAM_H
#define RP_SOFT_DATAGRAM_H

#include "soft/peer.h"

struct soft_ah {
    rp_ah base;
    _Atomic(struct soft_peer *) peer; /* null if nobody is there */
    struct rp__list peer_node;        /* in its peer's list, or among those to dial again */
};

/* A UD QP's `post_send`. */
rp_status rp__soft_post_datagrams(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                                  uint32_t *posted);

/* Device operations. */
rp_status rp__soft_ah_create(rp_ah *base);
void rp__soft_ah_destroy(rp_ah *base);
rp_status rp__soft_ah_reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                                 rp_ah_attr *attr);
rp_status rp__soft_multicast_attach(rp_qp *base, const rp_gid *gid, uint16_t lid);
void rp__soft_multicast_detach(rp_qp *base, const rp_gid *gid, uint16_t lid);

/* False if it is malformed. */
bool rp__soft_on_datagram(struct soft_device *device, const uint8_t *bytes, size_t length);
void rp__soft_datagram_lose_peer(struct soft_peer *peer, rp_status status);

#endif
