/* A connection to another software device, shared by all the QPs between the two: finding,
 * dialling and accepting it, dispatching its control messages, and its loss. The transport greets
 * the peer and carries the messages. Two devices that dial each other at once have two connections,
 * which is harmless.
 *
 * The device's mutex guards a peer. A QP or an AH may also send to its peer under its group's lock,
 * because a peer is freed only after each of them has let go of it under that lock. */
#ifndef RP_SOFT_PEER_H
#define RP_SOFT_PEER_H

#include "soft/device.h"

enum soft_peer_state {
    SOFT_PEER_DIALING,
    SOFT_PEER_GREETING, /* waiting for its hello */
    SOFT_PEER_GREETED,  /* waiting for the transport's handshake */
    SOFT_PEER_READY,
};

#define SOFT_PEER_ROUTES 8

/* An address where a peer has been found listening, so that the next connection need not dial. */
struct soft_route {
    struct rp__list node; /* linked while it is in use */
    struct soft_peer *peer;
    struct rp__link_address address;
};

struct soft_peer {
    struct soft_device *device;
    struct rp__link_socket *socket;
    _Atomic bool broken; /* a message that mattered was lost */
    enum soft_peer_state state;
    rp_gid gid; /* the name that it is found by: see the transport's `locate` */
    uint16_t lid;
    uint32_t serial; /* from when it was made, and then from when it became ready */
    bool dialled_by_address;
    bool said_goodbye; /* so a hang-up is no proof that its process has died */
    const char *loss;  /* the cause, while it is being dropped */
    uint32_t routes_added;
    struct soft_route routes[SOFT_PEER_ROUTES];
    struct rp__list node;
    struct rp__list gid_node; /* linked once its GID is known */

    /* What depends on it. */
    struct rp__list cm_qps;
    struct rp__list conn_requests;
    struct rp__list ahs;

    struct rp__timer dial_timer;

    /* The transport's, for its control messages. */
    struct rp__watch stream;
    _Atomic bool watched;
    struct rp__timer retry;
    struct rp__wire *wire;
};

/* Copies out a message's body, if it has exactly that size. */
static inline bool soft_decode(const struct rp__wire_message *message, void *body, size_t size)
{
    if (message->length == size)
        memcpy(body, message->body, size);
    return message->length == size;
}

/* The peers that may have this GID, linked by `gid_node`. */
static inline struct rp__list *soft_peer_bucket(struct soft_device *device, const rp_gid *gid)
{
    return &device->peers_by_gid[gid->bytes[15] % SOFT_PEER_BUCKETS]; /* a byte of the port */
}

/* A failure shows later, as the peer's loss. `fd` is -1 for none. */
static inline void rp__soft_peer_send(struct soft_peer *peer, uint32_t type, const void *body,
                                      size_t length, int fd)
{
    peer->device->transport->send(peer, type, body, length, fd);
}

/* The rest need the device's mutex, and no group's lock. */

/* Gives the device its GID. */
rp_status rp__soft_peers_open(struct soft_device *device);
/* Stops accepting, and drops every peer. Harmless if it is repeated, or nothing was opened. */
void rp__soft_peers_close(struct soft_device *device, const char *cause);
/* For an acceptor whose listener will adopt a socket. */
void rp__soft_acceptor_init(struct soft_device *device, struct soft_acceptor *acceptor);
/* Writes the port bound into `address`. */
rp_status rp__soft_acceptor_open(struct soft_device *device, struct rp__link_address *address,
                                 struct soft_acceptor *acceptor);
/* If `gid` is zero, replaces it with one that matches whichever device has the LID. */
void rp__soft_gid_from_lid(const struct soft_device *device, uint32_t lid, rp_gid *gid);

/* Finds a connection or starts one, and fails only if it cannot even start. */
rp_status rp__soft_peer_by_address(struct soft_device *device,
                                   const struct rp__link_address *address, struct soft_peer **peer);
/* The same, but gives RP_OK and null if no device has the GID. As on an adapter, naming one that is
 * not there affects only what is sent to it. */
rp_status rp__soft_peer_by_gid(struct soft_device *device, rp_gid gid, uint32_t lid,
                               struct soft_peer **peer);
void rp__soft_forget_route(struct soft_peer *peer, const struct rp__link_address *address);

void rp__soft_peer_set_gid(struct soft_peer *peer, const rp_gid *gid);
/* Takes a control message that follows the peer's hello. Drop the peer if it fails. */
rp_status rp__soft_peer_dispatch(struct soft_peer *peer, const struct rp__wire_message *message);
/* Fails whatever depends on the peer, and frees it. RP_ERR_DISCONNECTED says that it hung up. */
void rp__soft_peer_drop(struct soft_peer *peer, rp_status status, const char *cause);
/* Ends the transport's handshake. A failure means that the connection only led to a device that was
 * a peer already; the transport returns it, and so has this connection dropped. */
rp_status rp__soft_peer_ready(struct soft_peer *peer);
/* The failure for a message that no peer of this version would send. */
rp_status rp__soft_malformed(const struct rp__wire_message *message);
/* Looks at the socket, so it knows before the service thread does. */
bool rp__soft_peer_has_hung_up(const struct soft_peer *peer);
/* Whether a signal or a debugger has stopped its process. False if that cannot be told. */
bool rp__soft_peer_is_stopped(const struct soft_peer *peer);

#endif
