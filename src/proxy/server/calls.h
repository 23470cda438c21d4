/* Dispatching a client's calls, and releasing its objects. The session's thread calls these. */
#ifndef RP_PROXY_SERVER_CALLS_H
#define RP_PROXY_SERVER_CALLS_H

#include "proxy/server/session.h"

void rp__serve_call(struct rp__session *session, const struct rp__proxy_call *call);
/* False if the daemon stops before a peer lets go of a region. */
bool rp__release_all(struct rp__session *session);

#endif
