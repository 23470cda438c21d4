/* A stand-in for libscif.so.0 that joins processes of one user, with no driver and no root.
 *
 * It has the calls that rdmaproxy binds, with the real ones' rules and errno values, and takes the
 * least convenient behaviour that they allow. What it does not model (blocking accept, send and
 * receive, fixed window offsets, memory that is not a memfd's) fails with ENOTSUP.
 *
 * - Queued DMA neither reads nor writes until a fence waits for it, and then the newest transfer
 *   runs first. Real loopback copies at once, so it could not show a missing fence.
 * - A connection finishes only when the listener accepts. Non-blocking connects share one queue for
 *   each node. A blocking one passes the queue, and a signal withdraws it.
 * - Window offsets start at 2^62, are adjacent and are reused. A mapping or a copy can span
 * windows. Registering makes every page resident.
 * - An unregistered window stays usable until the peer unmaps it. A mapping keeps a closed
 *   connection up, and cannot be registered or be the local side of a copy.
 * - An accepted endpoint is not close-on-exec. scif_close() on a duplicate ends a listener that has
 *   accepted.
 *
 * A program that links or preloads the stand-in also gets the driver's answers from poll(),
 * epoll_ctl() and madvise(). Any other sees Unix sockets and ordinary memory there. Unlike the
 * driver, epoll_wait() adds input and output to a hang-up, and reports a caller on a listener that
 * is not polled for input. A hole punched in registered memory does not part the owner's pages from
 * the window's; the library never punches one on this link.
 *
 * SCIF_STAND_IN_NODE is this process's node, from 0 (the default) to 3. Processes meet only if
 * their SCIF_STAND_IN_FABRIC is the same. SCIF_STAND_IN_DRIVER may be `missing`, `denied` or
 * `mismatched`, to fail as such a driver does. */
#ifndef TESTS_SCIF_STAND_IN_H
#define TESTS_SCIF_STAND_IN_H

#include <stdatomic.h>
#include <stdbool.h>

#include "scif/library.h"

#define DECLARE_CALL(result, name, parameters) RP_API result scif_##name parameters;
RP__SCIF_CALLS(DECLARE_CALL)

#define NODE_COUNT 4
#define STREAM_CAPACITY 4095
#define WINDOWS_MAX 4096
#define TRANSFERS_MAX 64
#define PAGE 4096

/* The peer reaches a window's pages through /proc/PID/fd, as the driver would without its help. */
struct window {
    _Atomic uint64_t serial; /* 0 while the slot is free; never used twice */
    _Atomic uint32_t mappings;
    _Atomic bool unregistered; /* it stays usable while the peer has it mapped */
    int64_t offset;
    uint64_t length;
    uint64_t file_offset;
    uint64_t inode;
    int32_t fd;
    int32_t prot;
};

struct side {
    struct scif_port_id port;
    pid_t pid;
    _Atomic int32_t unread; /* bytes that this side has sent */
    _Atomic uint32_t slots_used;
    _Atomic uint32_t removals;
    struct window windows[WINDOWS_MAX];
};

/* What the two kernels would know about a connection; both ends map it. */
struct connection {
    _Atomic bool accepted;
    struct side sides[2];
};

/* One of the peer's windows, mapped here for DMA. */
struct view {
    struct view *next;
    uint32_t slot;
    uint64_t serial;
    size_t length;
    uint8_t *base;
};

struct transfer {
    uint8_t *to;
    const uint8_t *from;
    size_t length;
    int mark;
};

enum endpoint_state { UNBOUND, BOUND, LISTENING, ENDED, CONNECTING, ANSWERED, CONNECTED };

struct endpoint {
    struct endpoint *next;
    int fd;      /* a Unix socket, so that poll and epoll work */
    ino_t inode; /* the socket's, by which a duplicate is recognised */
    enum endpoint_state state;
    char fabric[64];
    struct scif_port_id port;
    struct scif_port_id target;
    pid_t acceptor; /* the last process to call accept */
    bool epoll_sees_room;
    int connect_error;
    struct connection *connection;
    struct side *own;
    struct side *peer;
    bool closed;
    unsigned users; /* mappings and connects, which outlast a close */
    unsigned unregistered_windows;
    uint64_t windows_made;
    uint32_t removals_seen;
    struct view *views;
    int next_mark;
    unsigned transfer_count;
    struct transfer transfers[TRANSFERS_MAX];
};

/* One lock guards everything. */
void lock_library(void);
/* Unlocks. A negative result is an errno value, and comes back as -1. */
int64_t unlock_library(int64_t result);

/* These return 0 or a negative errno value. */
int find_endpoint(int fd, struct endpoint **endpoint);
int find_connected(int fd, struct endpoint **endpoint);
/* As find_connected(), but -ECONNRESET once the peer has closed. */
int find_live(int fd, struct endpoint **endpoint);

/* What poll() says of the socket behind an endpoint, or -1 with errno. */
int socket_events(int fd, short events, int timeout_ms);

/* Frees a closed endpoint once it has no users. */
void release_if_unused(struct endpoint *endpoint);
/* Frees the unregistered windows that the peer no longer maps. */
void reap_windows(struct endpoint *endpoint);
bool overlaps_mapping(const void *addr, size_t length);
/* For a forked child, which does not inherit them. */
void forget_mappings(void);
void drop_windows(struct endpoint *endpoint);
void finish_transfers(struct endpoint *endpoint, int up_to_mark);

/* Checks a range of the peer's windows. */
int check_remote(const struct endpoint *endpoint, off_t offset, size_t length, int prot);
/* Says where DMA finds an offset, and returns how much of that window is left from there. */
int64_t reach_remote(struct endpoint *endpoint, off_t offset, uint8_t **at);

#endif
