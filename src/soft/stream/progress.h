/* Who does the sockets' work, and when. A thread that polls reads and writes the sockets itself,
 * and once it has polled for a while the service thread stops watching them. The service thread
 * takes over again when a CQ is armed or the polling stops. It alone handles control messages and
 * lost connections, which need the device's mutex.
 *
 * This module owns the device's `progress`, and decides when output is written. */
#ifndef RP_SOFT_STREAM_PROGRESS_H
#define RP_SOFT_STREAM_PROGRESS_H

#include "soft/stream/connection.h"

/* With the device's mutex. Closing is needed after a failed opening too. */
rp_status rp__stream_progress_open(struct stream_device *device);
void rp__stream_progress_close(struct stream_device *device);

/* It takes the group's lock. */
int rp__stream_poll(rp_cq *base, rp_wc *wcs, int max);

/* The rest need the group's lock. */

/* With the device's mutex too. The first follows the handshake, and the second is harmless if the
 * first was never called. */
rp_status rp__stream_add_connection(struct stream_peer *peer);
void rp__stream_remove_connection(struct stream_peer *peer);

/* Writes what has been queued, unless a caller further up is going to. */
void rp__stream_flush(struct stream_device *device);
/* The same for a post, whose output may wait for later posts to join it. */
void rp__stream_flush_posted(struct stream_peer *peer, bool streaming);
/* Takes what has arrived on every connection, and then flushes. */
void rp__stream_work(struct stream_device *device);
/* Has the service thread watch the sockets, and does the work that is there. */
void rp__stream_arm(struct soft_group *group);

#endif
