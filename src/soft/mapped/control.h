/* The mapped transport's control messages, which cross a peer's socket as host-order structs and
 * are read by the service thread. It owns the peer's `wire`, `stream` and `retry`. Sending is safe
 * on the data path; the rest needs the device's mutex. */
#ifndef RP_SOFT_MAPPED_CONTROL_H
#define RP_SOFT_MAPPED_CONTROL_H

#include "soft/peer.h"

/* Entries of the transport's table. */
rp_status rp__mapped_open_address(struct soft_device *device);
bool rp__mapped_locate(const struct soft_device *device, rp_gid *gid, uint32_t lid,
                       struct rp__link_address *address);
void rp__mapped_send_control(struct soft_peer *peer, uint32_t type, const void *body, size_t length,
                             int fd);
void rp__mapped_close_control(struct soft_peer *peer, bool hung_up);

/* `wire` lasts as long as the peer, and need not be zeroed. */
void rp__mapped_open_control(struct soft_peer *peer, struct rp__wire *wire);
/* Starts to read the connected socket, checks the peer's user, and sends our hello. */
rp_status rp__mapped_greet(struct soft_peer *peer);
/* For what may be dropped while the peer is far behind. */
void rp__mapped_send_lossy(struct soft_peer *peer, uint32_t type, const void *body, size_t length);

#endif
