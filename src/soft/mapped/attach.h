/* How two QPs find each other's rings. Each offers its own on entering RTR, and attaches to an
 * offer from the QP that it names. A ring is reused only once the peer has released it, so that a
 * sender that is behind can never write into another connection.
 *
 * This module owns the rings and the offers, under the device's mutex. The functions that match
 * entries of `struct soft_transport` have the locks that it gives them. */
#ifndef RP_SOFT_MAPPED_ATTACH_H
#define RP_SOFT_MAPPED_ATTACH_H

#include "soft/mapped/qp.h"

rp_status rp__mapped_prepare(struct soft_qp *soft, struct soft_peer *peer);
void rp__mapped_attach(struct soft_qp *soft);
void rp__mapped_detach(struct soft_qp *soft);
void rp__mapped_publish(struct soft_qp *soft);
enum soft_stall rp__mapped_stall_reason(struct soft_qp *soft, uint32_t *rnr_delay_us);
bool rp__mapped_describe(const struct soft_qp *soft, struct soft_qp_description *description);
void rp__mapped_on_description(struct soft_peer *peer,
                               const struct soft_qp_description *description);

/* A device operation. */
void rp__mapped_count_served(rp_qp *base);

/* For a QP that is being destroyed. */
void rp__mapped_drop_offers(struct mapped_qp *qp);
rp_status rp__mapped_on_ring_message(struct mapped_peer *peer,
                                     const struct rp__wire_message *message);
/* Offers the rings that waited for a connection to this device, which is now ready. */
void rp__mapped_meet_peer(struct mapped_peer *peer);
/* Unless it has `hung_up`, the peer may still use our rings, so they are never reused. */
void rp__mapped_rings_lose_peer(struct mapped_peer *peer, bool hung_up);
/* Resumes the QPs that waited for one of the peer's segments. */
void rp__mapped_resume_waiters(struct mapped_peer *peer);

/* The live peer that is in the middle of a write through the ring with this id, or with this key,
 * which has been invalidated. Null if there is none. */
const struct soft_peer *rp__mapped_ring_writer(const struct mapped_device *device,
                                               uint32_t ring_id);
const struct soft_peer *rp__mapped_key_writer(const struct mapped_device *device, uint32_t key);

#endif
