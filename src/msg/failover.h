/* A channel's life on its paths: dialling, keepalive, loss and resumption. */
#ifndef RP_MSG_FAILOVER_H
#define RP_MSG_FAILOVER_H

#include "msg/channel.h"

/* Gives the channel a new connection, which has no QP yet. */
rp_status rp__channel_attach(rp_channel *channel, struct rp__hub_context *context);
/* Hands the connection, if any, to the worker to close, and forgets what belonged to it. */
void rp__channel_disconnect(rp_channel *channel);
/* Disconnects, and looks for another path. */
void rp__channel_lose_path(rp_channel *channel, const char *reason) RP__COLD;
/* After a flush or a refused post. The path is lost in a moment, unless an event that says why
 * comes first. Since nothing is dropped yet, this is safe in the middle of anything. */
void rp__channel_doubt_path(rp_channel *channel, const char *reason) RP__COLD;
/* Disconnects in order to take a buffer back, and resumes on the same path. */
void rp__channel_revoke(rp_channel *channel);
/* Starts the failover deadline, and dials if this end does. */
void rp__channel_seek_path(rp_channel *channel);
void rp__channel_come_up(rp_channel *channel);
void rp__channel_on_event(rp_channel *channel, const rp_event *event);
/* The callback of a channel's timer. */
void rp__channel_tick(struct rp__timer *timer);

/* Handles the completion of a segment's read. */
void rp__channel_on_read(rp_channel *channel);

/* For a quiet channel: makes it active if it has had traffic. */
void rp__channel_note_traffic(rp_channel *channel);
/* The callback of the hub's probe timer. */
void rp__channels_probe(struct rp__timer *timer);

/* Takes on what the peer's hello says. False if that failed the channel. */
bool rp__channel_adopt_hello(rp_channel *channel, const struct rp__hello *hello);
void rp__channel_write_hello(const rp_channel *channel, enum rp__hello_kind kind, uint32_t epoch,
                             uint8_t bytes[RP_CONNECT_DATA_MAX]);

#endif
