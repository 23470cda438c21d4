/* A connection to another software device, shared by all the QPs between the two. Two devices that
 * dial each other at once have two, which is harmless. A QP or an AH may use its peer under its
 * domain's lock: a peer is freed only after every domain has let go of it. */
#ifndef RP_SOFT_PEER_H
#define RP_SOFT_PEER_H

#include <string.h>

#include "link/wire.h"
#include "soft/device.h"

enum soft_peer_state {
    SOFT_PEER_DIALING,
    SOFT_PEER_GREETING, /* waiting for its hello */
    SOFT_PEER_GREETED,  /* waiting for its board */
    SOFT_PEER_READY,
};

#define SOFT_PEER_PORTS 8

struct soft_peer {
    struct soft_device *device;
    struct rp__link_socket *socket;
    struct soft_board *board;
    _Atomic(struct soft_window *) *windows; /* by segment index */
    _Atomic bool we_reach_process;
    _Atomic bool reaches_our_process;
    _Atomic bool broken;         /* a message that mattered was lost */
    _Atomic bool segment_wanted; /* set after a QP's `wanted_segment`, and cleared before */
    uint32_t key_mask;
    uint64_t lane_tag;

    struct rp__list node;
    enum soft_peer_state state;
    rp_gid gid;
    uint32_t serial; /* from when it was made, and then from when it became ready */
    bool dialled_by_port;
    uint32_t node_dialled;
    uint16_t ports[SOFT_PEER_PORTS]; /* where it has been found listening */
    uint32_t window_high_water;
    struct rp__list shares;
    struct rp__list retired_mailboxes;
    struct rp__watch stream;
    /* A pidfd, since a forked child can keep the stream open after the peer has died. */
    struct rp__watch process;
    struct rp__timer redial;
    struct rp__wire wire;
};

static inline bool soft_gid_equal(const rp_gid *a, const rp_gid *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* Copies out a message's body, if it has exactly that size. */
static inline bool soft_decode(const struct rp__wire_message *message, void *note, size_t size)
{
    if (message->length == size)
        memcpy(note, message->body, size);
    return message->length == size;
}

/* Safe on the data path. A failure shows later, as the peer's loss. */
void rp__soft_peer_send(struct soft_peer *peer, enum soft_message_type type, const void *body,
                        size_t length, int fd);
/* For what may be dropped while the peer is far behind. */
void rp__soft_peer_send_lossy(struct soft_peer *peer, enum soft_message_type type, const void *body,
                              size_t length);

/* The rest need the device's mutex. */

/* Finds a connection or starts one, and fails only if it cannot even start. */
rp_status rp__soft_peer_by_port(struct soft_device *device, uint32_t node, uint16_t port,
                                struct soft_peer **found);
/* The same, but gives RP_OK and null if no device has the GID. As on an adapter, naming one that is
 * not there affects only what is sent to it. */
rp_status rp__soft_peer_by_gid(struct soft_device *device, const rp_gid *gid,
                               struct soft_peer **peer);
void rp__soft_peer_forget_port(struct soft_peer *peer, uint16_t port);
/* Takes the socket, also on failure. */
rp_status rp__soft_peer_adopt(struct soft_device *device, struct rp__link_socket *socket);
bool rp__soft_peer_has_exited(const struct soft_peer *peer);
/* Fails whatever depends on the peer, and frees it. */
void rp__soft_peer_drop(struct soft_peer *peer, rp_status status, const char *cause);

/* greeting.c */
rp_status rp__soft_greet(struct soft_peer *peer);
rp_status rp__soft_on_hello(struct soft_peer *peer, const struct rp__wire_message *message);
bool rp__soft_user_welcome(const struct soft_device *device, const struct rp__link_socket *socket);

/* acceptor.c */
rp_status rp__soft_acceptor_open(struct soft_device *device, struct rp__link_address *address,
                                 struct soft_acceptor *acceptor);
void rp__soft_acceptor_close(struct soft_acceptor *acceptor);

#endif
