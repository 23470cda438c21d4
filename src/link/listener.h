/* A listening socket on an event loop. While accepting fails, as when descriptors run out, it logs
 * that once and pauses between attempts, and callers wait in the backlog. The loop's mutex guards
 * it, and is held for every call and callback. */
#ifndef RP_LINK_LISTENER_H
#define RP_LINK_LISTENER_H

#include "base/loop.h"
#include "link/link.h"

struct rp__link_listener {
    /* Set by the owner before opening. A failure from either pauses the listener. */
    rp_status (*check_room)(struct rp__link_listener *listener); /* before accepting; optional */
    rp_status (*accepted)(struct rp__link_listener *listener,
                          struct rp__link_socket *socket); /* takes the socket, even on failure */

    struct rp__link_socket *socket; /* null while closed */
    struct rp__loop *loop;
    struct rp__watch watch;
    struct rp__timer pause;
    bool failing;
};

/* Writes the port bound into `address`. Its errors are those of the link's `listen`. */
rp_status rp__link_listener_open(struct rp__link_listener *listener, struct rp__loop *loop,
                                 const struct rp__link *link, struct rp__link_address *address);
/* The same for a socket that is listening already, which it takes only if it succeeds. */
rp_status rp__link_listener_adopt(struct rp__link_listener *listener, struct rp__loop *loop,
                                  struct rp__link_socket *socket);
/* Harmless on a closed or zeroed listener. */
void rp__link_listener_close(struct rp__link_listener *listener);

#endif
