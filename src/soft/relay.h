/* A way out for a message that refers to registered memory, once this process has lost the right to
 * read its sender: after it drops privileges, say, or installs a seccomp filter. The sender's
 * service thread copies each entry to shared memory. Later messages are staged as usual. */
#ifndef RP_SOFT_RELAY_H
#define RP_SOFT_RELAY_H

#include "soft/reach.h"

/* With the domain's lock: copies an entry that has been relayed, or asks for it. */
enum soft_reach rp__soft_fetch_relayed(struct soft_qp *qp, const rp_sge *sge,
                                       struct soft_spans *local);

/* With the device's mutex. */
bool rp__soft_on_relay_note(struct soft_peer *peer, const struct rp__wire_message *message);
void rp__soft_relay_free(struct soft_qp *qp);

#endif
