/* Closing a client's socket. Descriptors that wait unread in it are closed with it, and the client
 * can choose ones whose closing blocks. So that never happens on a thread that others need. */
#ifndef RP_PROXY_SERVER_HANGUP_H
#define RP_PROXY_SERVER_HANGUP_H

#include "link/link.h"

/* Ends the stream and drops what is unread, after which closing cannot block. This may. */
void rp__socket_empty(struct rp__link_socket *socket);
/* Closes a socket without blocking, so long as rp__socket_can_discard(). */
void rp__socket_discard(struct rp__link_socket *socket);
bool rp__socket_can_discard(void);

#endif
