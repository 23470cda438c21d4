/* Rings for datagrams. A datagram travels as a control message, until its sender has sent enough to
 * the same QP for the two to share a ring. Each ring has one sender, so none can block another.
 * This module owns a UD QP's `datagrams`, which change under both the device's mutex and the
 * group's lock. ordering.md shows why datagrams stay in order when they change between ring and
 * socket. */
#ifndef RP_SOFT_MAPPED_UD_H
#define RP_SOFT_MAPPED_UD_H

#include "soft/mapped/qp.h"

/* A UD QP's `post_send`. It takes the lock. */
rp_status rp__mapped_post_datagrams(rp_qp *base, const rp_send_wr *wrs, uint32_t count,
                                    uint32_t *posted);
/* With the group's lock. Delivers at most `most` datagrams from each of the QP's rings. */
void rp__mapped_receive_datagrams(struct mapped_qp *qp, uint32_t most);

/* These need the device's mutex instead. */
rp_status rp__mapped_on_ud_message(struct mapped_peer *peer,
                                   const struct rp__wire_message *message);
void rp__mapped_ud_close(struct mapped_qp *qp);
void rp__mapped_ud_lose_peer(struct mapped_peer *peer, bool hung_up);

#endif
