/* Listening: for new channels, and for old ones that come back. The hub's lock guards an acceptor.
 * Each of its listeners is served by a job on its device's worker. */
#ifndef RP_MSG_ACCEPTOR_H
#define RP_MSG_ACCEPTOR_H

#include "msg/failover.h"

struct rp_acceptor {
    rp_hub *hub;
    bool is_stream;
    bool closed; /* it stays, for resumptions only, while it has users */
    uint32_t users;
    uint32_t backlog;
    uint32_t unaccepted; /* in the two lists below */
    struct rp__list connecting;
    struct rp__list queue;
    rp_channel *handover; /* whose peer waits to hear this acceptor's port */
    struct rp__wait_queue waiters;
    struct rp__flag flag;
    struct rp__ready_entry ready;
    struct rp__list hub_node;
    struct rp__paths paths;
    struct rp__hub_listener *listeners[RP_HUB_PATHS_MAX];
    char address[RP_HUB_PATHS_MAX * RP_ADDRESS_MAX];
};

/* These two take the lock themselves. */
rp_status rp__acceptor_listen(rp_hub *hub, const char *paths, uint32_t backlog, bool is_stream,
                              rp_acceptor **acceptor);
rp_status rp__acceptor_take(rp_acceptor *acceptor, bool is_stream, rp_channel **channel,
                            int timeout_ms);

/* Tells sleepers, the descriptor and the ready list whether there is something to accept. */
void rp__acceptor_announce(rp_acceptor *acceptor);
/* Makes a channel that has come up ready to be accepted. */
void rp__acceptor_enqueue(rp_channel *channel);
/* Ends a channel's ties with its acceptor, if it has one. */
void rp__acceptor_forget(rp_channel *channel);
/* Lets the peer dial this end from now on, and tells it the port, or 0, in a PORT frame. */
void rp__acceptor_open_for(rp_channel *channel);
/* Has the listeners of a device that was lost or has returned follow it. */
void rp__acceptors_follow_device(rp_hub *hub, uint32_t device);

#endif
