/* Length-prefixed messages over a link's byte stream, without ever blocking. A wire owns the
 * messages that wait to be sent, under `send_mutex`, so any thread may send or flush. It also owns
 * the bytes and descriptors received, which one thread at a time may take. Sending and flushing are
 * no cancellation points. */
#ifndef RP_LINK_WIRE_H
#define RP_LINK_WIRE_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/list.h"
#include "link/link.h"

#define RP__WIRE_BODY_MAX 8192

struct rp__wire_header {
    uint32_t type;
    uint32_t length;
};

struct rp__wire_message {
    uint32_t type;
    uint32_t length;
    const uint8_t *body; /* unaligned; valid until the next receive */
};

struct rp__wire {
    struct rp__link_socket *socket; /* null until connected: messages queue meanwhile */
    pthread_mutex_t send_mutex;
    uint8_t *queue; /* for each message its descriptor, its header and its body */
    size_t queue_capacity;
    size_t queue_start;
    size_t queue_limit;
    size_t first_sent; /* how much of the first queued message has gone */
    /* These two change under the mutex, and may be read without it. */
    _Atomic size_t queued_bytes;
    _Atomic uint64_t retry_ns;
    size_t in_start;
    size_t in_end;
    uint32_t fd_count;
    int fds[4];
    uint8_t in[sizeof(struct rp__wire_header) + RP__WIRE_BODY_MAX];
};

/* The wire borrows the socket, which may be null until rp__wire_set_socket(). */
void rp__wire_init(struct rp__wire *wire, struct rp__link_socket *socket, size_t queue_limit);
void rp__wire_set_socket(struct rp__wire *wire, struct rp__link_socket *socket);
void rp__wire_destroy(struct rp__wire *wire);

/* Sends a message, with a copy of `fd` unless that is -1. RP_ERR_AGAIN means that it is queued:
 * flush when the socket is writable. RP_ERR_QUEUE_FULL means that it was dropped whole. Only a
 * queue that has to grow allocates. */
rp_status rp__wire_send(struct rp__wire *wire, uint32_t type, const void *body, size_t length,
                        int fd);
/* RP_OK once the queue is empty, else RP_ERR_AGAIN or a failure. */
rp_status rp__wire_flush(struct rp__wire *wire);

/* After RP_ERR_AGAIN: 0 if the stream is full. Otherwise the kernel is short of memory, or of room
 * for descriptors in flight, and the socket stays writable: flush again after this long. */
static inline uint64_t rp__wire_retry_ns(const struct rp__wire *wire)
{
    return atomic_load_explicit(&wire->retry_ns, memory_order_relaxed);
}

static inline size_t rp__wire_queued_bytes(const struct rp__wire *wire)
{
    return atomic_load_explicit(&wire->queued_bytes, memory_order_relaxed);
}

/* Call it until RP_ERR_AGAIN: messages already read do not make the socket readable.
 * RP_ERR_PROTOCOL for an oversized message or unclaimed descriptors. */
rp_status rp__wire_receive(struct rp__wire *wire, struct rp__wire_message *message);
/* The oldest descriptor received, now the caller's; RP__FD_LOST; or -1. Call it for a message that
 * has one. */
int rp__wire_take_fd(struct rp__wire *wire);

#endif
