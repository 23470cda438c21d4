/* The proxy's server. It drives real devices through the public API alone, and opens one afresh
 * for each client, so that clients share no device state. */
#ifndef RP_PROXY_SERVER_SERVER_H
#define RP_PROXY_SERVER_SERVER_H

#include "proxy/protocol/protocol.h"

struct rp__server;

/* Serves as the settings say, on threads of its own. Devices of other daemons are hidden from this
 * process from then on: one would otherwise ask itself for its list. */
rp_status rp__server_start(struct rp__server **started);
/* Where it listens, in words. */
const char *rp__server_describe(const struct rp__server *server);
/* Tells every client that it is stopping, releases what they held and frees the server. It gives up
 * on clients that are stuck after 30 s, so the process should end next. */
void rp__server_stop(struct rp__server *server);

#endif
