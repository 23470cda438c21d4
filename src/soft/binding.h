/* How two RC QPs find each other's mailboxes. Each offers its own on entering RTR, and binds to an
 * offer from the QP that it names. A mailbox is reused only once the peer has released it, so that
 * a sender that is behind can never write into another connection. On a managed connection, the
 * offer goes with the connection manager's next message.
 * Everything here needs the device's mutex. */
#ifndef RP_SOFT_BINDING_H
#define RP_SOFT_BINDING_H

#include "soft/qp.h"
#include "soft/window.h"

/* The part that can fail. Without the domain's lock. */
rp_status rp__soft_prepare_offer(struct soft_qp *qp, const rp_endpoint *endpoint);
/* These two with the domain's lock. */
void rp__soft_offer(struct soft_qp *qp);
void rp__soft_withdraw(struct soft_qp *qp);
void rp__soft_drop_offers(struct soft_qp *qp);
struct soft_mailbox_note rp__soft_describe_mailbox(const struct soft_qp *qp);

/* Acts on a note, without answering it. */
void rp__soft_apply_mailbox_note(struct soft_peer *peer, uint32_t type,
                                 const struct soft_mailbox_note *note);
bool rp__soft_on_mailbox_note(struct soft_peer *peer, const struct rp__wire_message *message);
void rp__soft_binding_meet_peer(struct soft_peer *peer);
/* Unless it has `let_go`, the peer may still read or write our mailboxes. They are then never
 * reused. */
void rp__soft_binding_lose_peer(struct soft_peer *peer, bool let_go);
void rp__soft_binding_resume_waiters(struct soft_peer *peer);
bool rp__soft_binding_uses_window(const struct soft_peer *peer, const struct soft_window *window);

#endif
