/* Admitting a connection: the hellos, the allow-list, the shared key, and the limits on strangers.
 * The service thread does all of it, so a stranger never takes the data path's lock. This module
 * owns the device's `admission` and each connection's `identity`, under the device's mutex.
 *
 * Two QPs that were connected by endpoint each send over a connection that their own device
 * dialled, which is how it knows where that leads. To be believed at the far end, a dialler shows a
 * token whose hash that end has learnt over the connection that it dialled. */
#ifndef RP_SOFT_STREAM_HANDSHAKE_H
#define RP_SOFT_STREAM_HANDSHAKE_H

#include "soft/stream/device.h"

/* Reads the settings. */
rp_status rp__stream_admission_open(struct stream_admission *admission);
/* The transport's `greet`. */
rp_status rp__stream_greet(struct soft_peer *soft);
/* Also for a connection that is being dropped, whether its handshake has ended or never began. */
void rp__stream_end_handshake(struct stream_peer *peer);

#endif
