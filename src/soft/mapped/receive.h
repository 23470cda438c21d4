/* The receiving half of a QP: reading its ring, placing data, and polling, which is how the
 * application does its group's work. It owns the QP's `in` and `relayed`, under the group's lock.
 */
#ifndef RP_SOFT_MAPPED_RECEIVE_H
#define RP_SOFT_MAPPED_RECEIVE_H

#include "soft/mapped/qp.h"

/* A CQ's `poll`. It takes the lock. */
int rp__mapped_poll(rp_cq *base, rp_wc *wcs, int max);
/* The transport's `receive`. */
void rp__mapped_receive(struct soft_qp *soft);
/* Needs the device's mutex instead. */
rp_status rp__mapped_on_relay_message(struct mapped_peer *peer,
                                      const struct rp__wire_message *message);

#endif
