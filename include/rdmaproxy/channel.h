/** @file
 * Channels: reliable, ordered messages that survive the loss of a path.
 *
 * - **Paths** are written `[device@]host:port`, with commas between. One without a device stands
 *   for that address on each of the hub's devices.
 * - **Buffers** are any memory. When a call returns, for whatever reason, neither side touches its
 *   buffer again. Only the `start` calls keep one.
 * - **A failed channel** gives the same error from then on, once the messages that had arrived are
 *   taken: RP_ERR_UNREACHABLE if it found no path in time, or the peer has died or no longer knows
 *   it; RP_ERR_PROTOCOL; RP_ERR_NO_MEMORY; or RP_ERR_BUSY if a device would not end a read.
 *   RP_ERR_DISCONNECTED means that the peer closed it.
 * - **Waits** that run out give RP_ERR_TIMEOUT, or RP_ERR_AGAIN with timeout 0. One that is ended
 *   by rp_interrupt_on() gives RP_ERR_CANCELED. That, or pthread_cancel(), leaves the channel as a
 *   timeout would. A call with a timeout copies its message, instead of lending its buffer, in its
 *   last 50 ms and through the proxy.
 */
#ifndef RDMAPROXY_CHANNEL_H
#define RDMAPROXY_CHANNEL_H

#include <sys/uio.h>

#include <rdmaproxy/hub.h>

RP_BEGIN_DECLS

#define RP_MESSAGE_MAX 0x40000000 /**< The longest message: 1 GiB. */
#define RP_CHANNEL_PIECES_MAX \
    16 /**< The most pieces that a message is gathered from or scattered to. */
#define RP_CHANNEL_STARTED_MAX 64 /**< The most started transfers in one direction. */

typedef struct rp_channel rp_channel;   /**< One end of a channel. */
typedef struct rp_acceptor rp_acceptor; /**< Listens for channels or for streams. */

#define RP_CHANNEL_STATE_LIST(X)                      \
    X(RP_CHANNEL_CONNECTING, 0, "connecting")         \
    X(RP_CHANNEL_UP, 1, "up")                         \
    X(RP_CHANNEL_RESUMING, 2, "looking for a path")   \
    X(RP_CHANNEL_CLOSED, 3, "the peer has closed it") \
    X(RP_CHANNEL_FAILED, 4, "failed")

/** Where a channel stands. */
typedef enum rp_channel_state { RP_CHANNEL_STATE_LIST(RP_ENUMERATOR) } rp_channel_state;

/** One half of a channel. */
typedef enum rp_direction { RP_SENDING = 0, RP_RECEIVING = 1 } rp_direction;

/** A channel's or a stream's state, latest path and figures. */
typedef struct rp_channel_info {
    uint32_t size;
    rp_channel_state state;
    uint64_t id; /**< The same at both ends, and for life. */
    char device_name[RP_NAME_MAX];
    char local_address[RP_ADDRESS_MAX];
    char peer_address[RP_ADDRESS_MAX];
    uint32_t window;
    uint32_t credits;            /**< Frames that the peer has room for now. */
    uint64_t resumes;            /**< Times that it has moved to a new QP. */
    uint64_t zero_copy_sent;     /**< Bytes that the peer read by RDMA. */
    uint64_t zero_copy_received; /**< Bytes read from the peer by RDMA. */
    uint64_t messages_sent;      /**< Sends that have succeeded; on a stream, writes. */
    uint64_t bytes_sent;         /**< Their bytes. */
    uint64_t messages_received;  /**< Receives that have succeeded; on a stream, reads. */
    uint64_t bytes_received;     /**< Their bytes. */
} rp_channel_info;

/**
 * Listens for channels on every one of `paths`, and again on a device that returns. Up to `backlog`
 * of them (default 128) are connected before they are accepted; more are rejected.
 *
 * The caller closes the acceptor. Thread-safe; blocks while names are looked up.
 * Errors: those of rp_listen(); RP_ERR_NO_DEVICE for a device outside the hub; RP_ERR_LIMIT.
 */
RP_API rp_status rp_channel_listen(rp_hub *hub, const char *paths, uint32_t backlog,
                                   rp_acceptor **acceptor);

/**
 * Takes the oldest new channel, which the caller closes. Thread-safe; blocks up to the timeout.
 * Errors: RP_ERR_INVALID if the acceptor listens for streams.
 */
RP_API rp_status rp_channel_accept(rp_acceptor *acceptor, rp_channel **channel, int timeout_ms);

/** The addresses bound, as paths, valid while it lives. Thread-safe, never blocks or fails. */
RP_API const char *rp_acceptor_address(const rp_acceptor *acceptor);

/** A descriptor that is readable while there is something to accept. Control call. */
RP_API int rp_acceptor_fd(rp_acceptor *acceptor);

/** As rp_channel_watch(), with RP_READY_IN for something to accept. */
RP_API rp_status rp_acceptor_watch(rp_acceptor *acceptor, uint32_t events, void *context);

/**
 * Frees an acceptor and drops what was not accepted. Its addresses stay bound until the channels
 * that it gave are closed, since they resume there. Control call. Errors: the common ones.
 */
RP_API rp_status rp_acceptor_close(rp_acceptor *acceptor);

/**
 * Connects by the first of `paths` that works, and keeps the others for failover. With timeout 0 it
 * returns once started: the descriptor turns writable, and a send then shows the outcome.
 *
 * The caller closes the channel. Thread-safe; blocks while names are looked up, and up to the
 * timeout. Errors: those of rp_connect(); RP_ERR_NO_DEVICE; RP_ERR_LIMIT if the hub is full.
 */
RP_API rp_status rp_channel_connect(rp_hub *hub, const char *paths, rp_channel **channel,
                                    int timeout_ms);

/**
 * Sends one message. After success it is delivered once, unless the channel ends first. After a
 * timeout or a cancellation it is never delivered.
 *
 * A message that goes by RDMA waits for the peer to receive it. If the time runs out when part has
 * gone, the channel copies the rest and the call succeeds; so does timeout 0, at once, if there is
 * room for a frame. The channel holds at most one such copy.
 *
 * A message that fits a frame does not wait for transfers that are under way. The channel keeps up
 * to a window of such messages, and sends them in their turn.
 *
 * Thread-safe; blocks up to the timeout. Errors: RP_ERR_LIMIT, RP_ERR_CANCELED.
 */
RP_API rp_status rp_channel_send(rp_channel *channel, const void *data, size_t length,
                                 int timeout_ms);

/**
 * Receives one message and returns its length, which may be 0. If the time runs out when part has
 * come, the channel collects the message for the next call.
 *
 * Thread-safe; blocks up to the timeout.
 * Errors: RP_ERR_LIMIT if it is longer than `capacity`, and it stays queued; RP_ERR_CANCELED.
 */
RP_API int rp_channel_recv(rp_channel *channel, void *buffer, size_t capacity, int timeout_ms);

/**
 * @name Gathering and scattering
 * Like rp_channel_send() and rp_channel_recv(), for one message in `count` pieces, any of which may
 * be empty. The two ends need not cut it alike. Errors: RP_ERR_LIMIT for too many pieces.
 */
/** @{ */
RP_API rp_status rp_channel_sendv(rp_channel *channel, const struct iovec *pieces, uint32_t count,
                                  int timeout_ms);
RP_API int rp_channel_recvv(rp_channel *channel, const struct iovec *pieces, uint32_t count,
                            int timeout_ms);
/** @} */

/**
 * Returns the length of the next message without taking it. A sender that times out may still take
 * it back. Thread-safe; blocks up to the timeout.
 */
RP_API int rp_channel_peek(rp_channel *channel, int timeout_ms);

/**
 * @name Transfers that neither block nor copy
 * The channel keeps the buffer until rp_channel_finish() gives anything but RP_ERR_AGAIN, or until
 * rp_channel_cancel() or rp_channel_close(). Thread-safe, never wait for the peer.
 * Errors: RP_ERR_AGAIN while another transfer is under way in that direction; RP_ERR_LIMIT.
 */
/** @{ */
RP_API rp_status rp_channel_start_send(rp_channel *channel, const void *data, size_t length);
RP_API rp_status rp_channel_start_recv(rp_channel *channel, void *buffer, size_t capacity);
/** @} */

/**
 * @name Several started transfers
 * Like the two above, but they take pieces, and queue behind transfers that are under way. These
 * run in order, each without waiting for rp_channel_finish() on the one before. The array is
 * copied. Errors: RP_ERR_AGAIN while RP_CHANNEL_STARTED_MAX are unfinished; RP_ERR_LIMIT.
 */
/** @{ */
RP_API rp_status rp_channel_start_sendv(rp_channel *channel, const struct iovec *pieces,
                                        uint32_t count);
RP_API rp_status rp_channel_start_recvv(rp_channel *channel, const struct iovec *pieces,
                                        uint32_t count);
/** @} */

/**
 * Returns what rp_channel_send() or rp_channel_recv() would have for the oldest started transfer,
 * or RP_ERR_AGAIN. Thread-safe, never waits for the peer. Errors: RP_ERR_STATE if none was started.
 */
RP_API int rp_channel_finish(rp_channel *channel, rp_direction direction);

/**
 * Ends every started transfer of a direction as a timeout would, and returns the oldest one's
 * result: RP_ERR_CANCELED unless it was too late, and 0 if none was started. The others' results
 * wait for rp_channel_finish(). Calls that other threads have blocked in that direction end
 * in the same way. Thread-safe; waits a bounded time for a transfer in progress.
 */
RP_API int rp_channel_cancel(rp_channel *channel, rp_direction direction);

/**
 * Returns a descriptor that polls like a socket: readable when a receive would get somewhere, and
 * writable when a send would. While a started transfer runs, its direction is ready only once the
 * oldest can be finished. Edge triggering works. Control call. Errors: the common ones.
 */
RP_API int rp_channel_fd(rp_channel *channel);

/**
 * Has rp_hub_wait_ready() list the channel, with `context`, while it is ready for any of `events`
 * in the sense of rp_channel_fd(). It replaces an earlier watch; 0 ends it, as closing does. It
 * needs no descriptor. Thread-safe, never waits for the peer. Errors: the common ones.
 */
RP_API rp_status rp_channel_watch(rp_channel *channel, uint32_t events, void *context);

/** Copies out the channel's state. Thread-safe, never waits for the peer. */
RP_API rp_status rp_channel_query(rp_channel *channel, rp_channel_info *info);

/**
 * Cancels started transfers, waits until the peer holds all that was sent or has closed too, and
 * frees the channel, whatever the result. If the time runs out, the hub goes on delivering for
 * `failover_ms`. Thread-safe; blocks up to the timeout. Errors: those of a failed channel.
 */
RP_API rp_status rp_channel_close(rp_channel *channel, int timeout_ms);

/** The enumerator's name, or "unknown". Static text; thread-safe, never blocks or fails. */
RP_API const char *rp_channel_state_name(rp_channel_state state);

RP_END_DECLS

#endif
