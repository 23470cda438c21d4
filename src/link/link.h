/* A link joins two processes with a byte stream. Some links can also map the peer's memory, copy
 * to and from its process, multicast, or cross a network; each of those is a table of its own. The
 * software device and the proxy are written once against these tables.
 *
 * No call waits for the peer's process, and none needs a lock from its caller: one thread may send
 * while another receives, and any thread may copy. Every failure but RP_ERR_AGAIN sets the error
 * message. A forked child does not inherit a link's sockets. */
#ifndef RP_LINK_LINK_H
#define RP_LINK_LINK_H

#include <sys/types.h>
#include <sys/uio.h>
#include <unistd.h>

#include <rdmaproxy/device.h>

#include "base/fd.h"
#include "link/address.h"
#include "link/segment.h"

/* A listening or a connected socket. A link's own type has this as its first member. */
struct rp__link_socket {
    const struct rp__link *link;
    int fd; /* for epoll, once listening or connected */
    /* A forked child that kept it would hold a port, or hide this process's exit or exec. */
    struct rp__parent_only parent_only;
    /* The peer, once connected. */
    uint32_t node;
    bool dialled; /* it listened, and its credentials date from when it began to */
    bool has_credentials;
    uid_t uid;
    gid_t gid;
    pid_t pid; /* 0 if it is outside this PID namespace */
};

/* What a peer needs to map a segment. `fd` travels beside the bytes, and is -1 on some links. */
struct rp__link_ticket {
    uint64_t token;
    int fd;
};

/* A peer's segment, mapped here. */
struct rp__link_mapping {
    struct rp__link_socket *socket;
    uint8_t *base;
    size_t size;
    uint64_t token;
};

struct rp__link {
    const char *name;
    rp_link_layer layer;
    /* Each is null on a link that cannot do it. */
    const struct rp__link_memory *memory;
    const struct rp__link_process *process;
    const struct rp__link_groups *groups;
    const struct rp__link_network *network;

    /* Checks that the link can be used here, and gives this host's node. */
    rp_status (*probe)(uint32_t *node);
    /* Sets `address->ip` or `address->node`. May block while a name is looked up. */
    rp_status (*look_up)(const char *fabric, struct rp__address *address);

    /* Port 0 picks a 16-bit one. The port bound is written back. */
    rp_status (*listen)(struct rp__link_address *address, struct rp__link_socket **listener);
    rp_status (*accept)(struct rp__link_socket *listener, struct rp__link_socket **socket);
    /* Follow it with `finish_dial`, every millisecond or so while that gives RP_ERR_AGAIN. */
    rp_status (*dial)(const struct rp__link_address *address, struct rp__link_socket **socket);
    rp_status (*finish_dial)(struct rp__link_socket *socket);
    /* Frees the socket. Unmap its mappings first. */
    void (*close)(struct rp__link_socket *socket);

    /* Each returns the bytes moved, at least 1, or RP_ERR_AGAIN, RP_ERR_DISCONNECTED or another
     * status. `send` gives RP_ERR_NO_RESOURCES for a shortage that will pass, though poll() will
     * not say when. A descriptor (-1 for none) goes with the first byte; the receiver owns it, or
     * gets RP__FD_LOST. */
    int (*send)(struct rp__link_socket *socket, const uint8_t *bytes, size_t length, int fd);
    int (*recv)(struct rp__link_socket *socket, uint8_t *bytes, size_t length, int *fd);
};

/* Segments that one side shares and the other maps. */
struct rp__link_memory {
    /* Mappings are ordinary cached memory, so copies, atomics and futexes work across them. If not,
     * stores need `flush`, each word has one writer, and bulk data goes by `read` and `write`. */
    bool coherent;
    /* The most that a segment of many small blocks should hold, as sharing may pin all of it. */
    size_t arena_size;

    /* The ticket borrows the segment's descriptor. Closing the socket unshares everything. */
    rp_status (*share)(struct rp__link_socket *socket, const struct rp__segment *segment,
                       struct rp__link_ticket *ticket);
    /* The peer keeps its access for as long as it keeps the segment mapped. */
    void (*unshare)(struct rp__link_socket *socket, uint64_t token, size_t size);
    /* Checks that `size` bytes are really there and cannot shrink. The caller keeps the ticket. */
    rp_status (*map)(struct rp__link_socket *socket, const struct rp__link_ticket *ticket,
                     size_t size, struct rp__link_mapping *mapping);
    void (*unmap)(struct rp__link_mapping *mapping);

    /* Bulk copies of a range that the caller has checked; complete and visible on return. The
     * local side may be any memory, another mapping included. A write stores its last word last. */
    rp_status (*write)(const struct rp__link_mapping *mapping, size_t offset, const uint8_t *source,
                       size_t length);
    rp_status (*read)(const struct rp__link_mapping *mapping, size_t offset, uint8_t *destination,
                      size_t length);
    /* Pushes out earlier stores to mappings, ahead of later ones. */
    void (*flush)(void);
};

/* Copies to and from any address of the peer's process. */
struct rp__link_process {
    /* What a peer must be told before it can `probe` this process; 0 if memory is short. */
    uint64_t (*token)(void);
    /* Tries both directions, since Yama, seccomp and namespaces can each refuse. `write` and
     * `read` may be used once it has returned true. */
    bool (*probe)(struct rp__link_socket *socket, uint64_t token);
    /* RP_ERR_DISCONNECTED: the peer has exited or called exec, and nothing was copied.
     * RP_ERR_BAD_MEMORY: part of either range is not mapped. RP_ERR_PERMISSION: the kernel no
     * longer allows it. A write stores its last word last. */
    rp_status (*write)(struct rp__link_socket *socket, uint64_t address, const uint8_t *source,
                       size_t length);
    rp_status (*read)(struct rp__link_socket *socket, uint64_t address, uint8_t *destination,
                      size_t length);
};

/* What a sender has learnt of a group's members. It starts as zeros, and threads may share it. */
struct rp__link_members {
    _Atomic uint64_t present;
    _Atomic uint64_t expires_ns;
};

/* Multicast. A member is a socket whose `recv` gives one whole datagram and sets the sender's
 * credentials. Sending drops the datagram for a member that has no room. */
struct rp__link_groups {
    rp_status (*join)(const char *fabric, const rp_gid *group, struct rp__link_socket **member);
    void (*send)(const char *fabric, const rp_gid *group, struct rp__link_members *members,
                 const uint8_t *bytes, size_t length);
};

/* A stream between hosts, which carries all the data and whose peers are not trusted. None of these
 * is a cancellation point. */
struct rp__link_network {
    /* As `listen`, but connections are refused until `start_listening`. It binds the address and a
     * port that the settings give, and writes them to `address`. */
    rp_status (*reserve)(struct rp__link_address *address, struct rp__link_socket **socket);
    rp_status (*start_listening)(struct rp__link_socket *socket);
    /* The two ends of a connection. A dialled one has no local address. */
    const struct rp__link_address *(*local_address)(const struct rp__link_socket *socket);
    const struct rp__link_address *(*remote_address)(const struct rp__link_socket *socket);

    /* These replace `send` and `recv`, and give RP_ERR_BAD_MEMORY if a buffer is not mapped.
     * Receiving gives 0 at an orderly end of the stream, and RP_ERR_DISCONNECTED after a reset.
     * With `more`, the kernel keeps the bytes until the next send or `push`, or until the process
     * ends. */
    int (*send_vector)(struct rp__link_socket *socket, struct iovec *buffers, size_t count,
                       bool more);
    int (*recv_vector)(struct rp__link_socket *socket, struct iovec *buffers, size_t count);
    void (*push)(struct rp__link_socket *socket);
    /* The kernel takes few unsent bytes for an accepted connection until this is called. */
    void (*widen)(struct rp__link_socket *socket);
    /* Has `close` drop unsent bytes, and end the connection as a failure would. */
    void (*reset_on_close)(struct rp__link_socket *socket);
    /* Whether the peer's host has left data unacknowledged, and said nothing, for this long. */
    bool (*is_cut_off)(const struct rp__link_socket *socket, uint64_t duration_ns);
};

/* Programs poll the last bytes of a write to learn that all of it has arrived. */
static inline size_t rp__link_before_last_word(size_t length)
{
    return length > sizeof(uint64_t) ? length - sizeof(uint64_t) : 0;
}

/* Whether the peer runs as this process's user, as far as the link can tell. A server that began
 * to listen as root may have become that user since, so it is left to judge its caller. */
static inline bool rp__link_same_user(const struct rp__link_socket *socket)
{
    return !socket->has_credentials || socket->uid == geteuid() ||
           (socket->dialled && socket->uid == 0);
}

/* Defined in src/shm, src/scif and src/tcp. Nothing in src/link uses them. */
extern const struct rp__link rp__shm_link;
extern const struct rp__link rp__scif_link;
extern const struct rp__link rp__tcp_link;

#endif
