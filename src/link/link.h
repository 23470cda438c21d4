/* A link joins two processes with a byte stream and lets each map memory of the other. The software
 * device and the proxy are written once against this table.
 *
 * Nothing here waits for the peer's process. Failures set the sentence, except RP_ERR_AGAIN. One
 * thread may send while another receives, and any thread may copy. */
#ifndef RP_LINK_LINK_H
#define RP_LINK_LINK_H

#include <sys/types.h>
#include <sys/uio.h>

#include <rdmaproxy/device.h>

#include "base/address.h"
#include "link/segment.h"

/* Asks `listen` for a port that no application would pick, to be named in a GID. */
#define RP__LINK_PRIVATE_PORT UINT64_MAX

struct rp__link_address {
    const char *path;   /* shm: this socket file, instead of a fabric and a port */
    const char *fabric; /* shm: the device's name, so that each has its own ports */
    uint32_t node;
    uint64_t port;
};

/* A listening or a connected socket. A link's own type has this as its first member. */
struct rp__link_socket {
    const struct rp__link *link;
    int fd; /* for epoll, once listening or connected */
    /* The peer, once connected. */
    uint32_t node;
    bool has_credentials;
    uid_t uid;
    gid_t gid;
    pid_t pid; /* 0 if it is outside this PID namespace */
};

/* What a peer needs to attach a segment. `fd` travels beside the bytes, and is -1 on some links. */
struct rp__link_ticket {
    uint64_t token;
    int fd;
};

/* A peer's segment, mapped here. */
struct rp__link_window {
    struct rp__link_socket *socket;
    uint8_t *base;
    size_t size;
    uint64_t token;
};

struct rp__link {
    const char *name;
    rp_link_layer layer;
    /* Windows are ordinary cached memory: copies, atomics and futexes work across them. Otherwise
     * stores need `flush`, each word has one writer, and bulk data goes by `read` and `write`. */
    bool coherent;
    /* Segments that hold many small blocks are kept this small, where sharing pins them whole. */
    size_t arena_size;

    /* Whether the link can be used here, and this host's node. */
    rp_status (*probe)(uint32_t *node);
    /* Sets `address->node`. May block on a name. */
    rp_status (*resolve)(struct rp__address *address);
    void (*format)(uint32_t node, uint16_t port, char text[RP_ADDRESS_MAX]);

    /* Port 0 picks a 16-bit one. The port bound is written back. */
    rp_status (*listen)(struct rp__link_address *address, struct rp__link_socket **listener);
    rp_status (*accept)(struct rp__link_socket *listener, struct rp__link_socket **socket);
    /* Follow it with `finish_dial`, every millisecond or so while that gives RP_ERR_AGAIN. */
    rp_status (*dial)(const struct rp__link_address *address, struct rp__link_socket **socket);
    rp_status (*finish_dial)(struct rp__link_socket *socket);
    /* Detach its windows first. */
    void (*close)(struct rp__link_socket *socket);

    /* Each returns the bytes moved, at least 1, or RP_ERR_AGAIN, RP_ERR_DISCONNECTED or another
     * status. A descriptor (-1 for none) goes with the first byte; the receiver owns it, or gets
     * RP__FD_LOST. */
    int (*send)(struct rp__link_socket *socket, const uint8_t *bytes, size_t length, int fd);
    int (*recv)(struct rp__link_socket *socket, uint8_t *bytes, size_t length, int *fd);

    /* The ticket borrows the segment's descriptor. Closing the socket unshares everything. */
    rp_status (*share)(struct rp__link_socket *socket, const struct rp__segment *segment,
                       struct rp__link_ticket *ticket);
    void (*unshare)(struct rp__link_socket *socket, uint64_t token, size_t size);
    /* Checks that `size` bytes are really there and cannot shrink. The caller keeps the ticket. */
    rp_status (*attach)(struct rp__link_socket *socket, const struct rp__link_ticket *ticket,
                        size_t size, struct rp__link_window *window);
    void (*detach)(struct rp__link_window *window);

    /* Bulk copies of a range that the caller has checked; complete and visible on return. */
    rp_status (*write)(const struct rp__link_window *window, size_t offset, const uint8_t *source,
                       size_t length);
    rp_status (*read)(const struct rp__link_window *window, size_t offset, uint8_t *destination,
                      size_t length);
    /* Pushes out earlier stores to windows, ahead of later ones. */
    void (*flush)(void);

    /* Copies to or from any address of the peer's process, all or nothing useful. Gives
     * RP_ERR_UNSUPPORTED or RP_ERR_PERMISSION where that cannot be done. */
    rp_status (*write_process)(struct rp__link_socket *socket, uint64_t address,
                               const uint8_t *source, size_t length);
    rp_status (*read_process)(struct rp__link_socket *socket, uint64_t address,
                              uint8_t *destination, size_t length);

    /* Multicast; null on a link that has none. A member is a socket whose `recv` gives one whole
     * datagram and sets the sender's credentials. Sending drops what a member has no room for. */
    const struct rp__link_groups *groups;
};

struct rp__link_groups {
    rp_status (*join)(const char *fabric, const rp_gid *group, struct rp__link_socket **member);
    void (*send)(const char *fabric, const rp_gid *group, const uint8_t *bytes, size_t length);
};

extern const struct rp__link rp__shm_link;
extern const struct rp__link rp__scif_link;

#endif
