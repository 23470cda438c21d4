/* Listening: new channels, and old ones that come back. All need the hub's lock. */
#ifndef RP_MSG_ACCEPTOR_H
#define RP_MSG_ACCEPTOR_H

#include "msg/channel.h"

struct rp_acceptor {
    rp_hub *hub;
    bool is_stream;
    bool closed; /* it stays, for resumptions only, while it has users */
    uint32_t users;
    uint32_t backlog;
    uint32_t unaccepted; /* queued, or still connecting */
    struct rp__list queue;
    struct rp__wait_queue waiters;
    struct rp__flag flag;
    struct rp__list hub_node;
    struct rp__paths paths;
    rp_listener *listeners[RP_HUB_PATHS_MAX]; /* null while the device is away */
    uint64_t deaf_since_ns;
    char address[RP_HUB_PATHS_MAX * RP_ADDRESS_MAX];
};

/* These two take the lock themselves. */
rp_status rp__acceptor_listen(rp_hub *hub, const char *paths, uint32_t backlog, bool is_stream,
                              rp_acceptor **acceptor);
rp_status rp__acceptor_take(rp_acceptor *acceptor, bool is_stream, rp_channel **channel,
                            int timeout_ms);

/* Makes a channel that has come up ready to be accepted. */
void rp__acceptor_enqueue(rp_channel *channel);
/* Ends a channel's ties with its acceptor, if it has one. */
void rp__acceptor_forget(rp_channel *channel);
/* Lets the peer dial this end from now on. Returns the port, or 0. */
uint16_t rp__acceptor_open_for(rp_channel *channel);

void rp__acceptors_leave_device(rp_hub *hub, uint32_t device);
/* Listens again wherever a device is back, and returns when to try the rest. */
uint64_t rp__acceptors_relisten(rp_hub *hub, uint64_t now_ns);
/* admission.c: answers the requests that wait. Not from within rp__context_poll(). */
void rp__acceptors_serve(rp_hub *hub);

#endif
