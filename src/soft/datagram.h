/* UD QPs, address handles and multicast. A datagram has no connection, so it travels as a control
 * message and the receiver's service thread delivers it, unless the transport has a faster way.
 * This module owns the AHs and the device's multicast groups. Functions need the device's mutex
 * unless they say otherwise. */
#ifndef RP_SOFT_DATAGRAM_H
#define RP_SOFT_DATAGRAM_H

#include "soft/peer.h"

struct soft_ah {
    rp_ah base;
    _Atomic(struct soft_peer *) peer; /* null if nobody is there */
    struct rp__list peer_node;        /* in its peer's list, or among those to dial again */
    struct rp__link_members members;  /* of a multicast group */
};

/* A transport's own way to send a checked datagram. False leaves it, and `source`, to the socket.
 */
typedef bool soft_datagram_carrier(struct soft_qp *qp, struct soft_peer *peer, const rp_send_wr *wr,
                                   struct rp__iov *source);

/* The work of a UD QP's `post_send`. It takes the group's lock. `carrier` may be null. */
rp_status rp__soft_post_datagrams(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                                  uint32_t *posted, soft_datagram_carrier *carrier);
/* With the group's lock. The datagram is well formed, and its payload is at `data`. */
void rp__soft_deliver_datagram(struct soft_qp *qp, const struct soft_datagram *datagram,
                               uint16_t from_lid, const uint8_t *data);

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
