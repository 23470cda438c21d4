/* The message that a channel is sending, the one that it is receiving, and the transfers that wait
 * behind them. Each goes in frames, or by rendezvous, in segments that the receiver reads. The
 * hub's lock guards all of it. */
#ifndef RP_MSG_TRANSFER_H
#define RP_MSG_TRANSFER_H

#include "msg/vector.h"

/* How long after its start an RDMA read may be revoked. A healthy read takes far less, so ending a
 * transfer seldom has to replace the QP. */
#define RP__READ_GRACE_MS 50
#define RP__MEMORY_RETRY_MS 5

/* Who collects a transfer's result. */
enum rp__owner { RP__OWNER_NONE, RP__OWNER_CALL, RP__OWNER_STARTED, RP__OWNER_CHANNEL };

#define RP__PHASE_LIST(X)                                \
    X(IDLE, "no segment")                                \
    X(OFFERED, "a segment is on offer")                  \
    X(WANTED, "waiting for a segment's key")             \
    X(PINNING, "a segment's buffer is being registered") \
    X(MOVING, "a segment is being read")                 \
    X(IN_DOUBT, "the path failed during a segment; the next hello tells whether it arrived")

#define RP__PHASE_ENUMERATOR(name, text) RP__PHASE_##name,
enum rp__phase { RP__PHASE_LIST(RP__PHASE_ENUMERATOR) };

/* One direction's zero-copy segment. */
struct rp__rendezvous {
    enum rp__phase phase;
    uint32_t offer;
    uint32_t length;
    uint32_t remaining;
    uint32_t finished; /* a count, which the two ends compare when they resume */
    uint32_t rkey;     /* with `address`, what the receiver was told to read */
    uint64_t address;
    uint64_t bytes;
    uint64_t moving_since_ns;
    bool overran; /* a read was revoked, and no offer has been read or declined since */
    /* A connection that was dropped during the read, and can touch the buffer until it drains. */
    struct rp__connection *exposed_by;
    struct rp__pin pin;
    /* A stream whose reader does not take offers makes them ever more rarely. */
    uint32_t writes_until_offer;
    uint32_t offer_interval;
};

/* A transfer that outlives its call: a started one, or a copy that the channel sends. */
struct rp__transfer {
    struct rp__list started_node;
    struct rp__list waiting_node;
    enum rp__owner owner;
    int result; /* RP_ERR_AGAIN until it has ended and its buffer is free */
    struct rp__vector vector;
};

/* One direction's transfers. Some wait only while another is current, in `out` or `request`. */
struct rp__transfers {
    struct rp__list started; /* and not finished, oldest first */
    struct rp__list waiting;
    uint32_t started_count;
    uint32_t waiting_copies;
};

/* A message, or the rest of one, that the channel keeps because its call has returned. */
struct rp__copy {
    struct rp__job job; /* frees it */
    rp_hub *hub;
    uint32_t capacity;
    uint8_t *bytes;               /* `tail`, or a sparse mapping */
    struct rp__transfer transfer; /* its vector lies in `bytes` */
    _Alignas(max_align_t) uint8_t tail[];
};

/* The message, or the write, that is being sent. */
struct rp__outgoing {
    enum rp__owner owner;
    bool active;
    bool begun; /* too late to take it back */
    bool paused;
    bool frames_only;
    rp_status status; /* once it is not active */
    uint32_t length;
    uint32_t offset;
    const struct rp__vector *vector;
    struct rp__transfer *transfer; /* that holds the vector, unless a call does */
    uint64_t due_ns;               /* when a call needs the buffer back; 0 without a timeout */
    struct rp__copy *reserve;
};

/* Where the application wants the next message. */
struct rp__request {
    enum rp__owner owner;
    bool frames_only;
    bool paused;
    const struct rp__vector *vector;
    struct rp__transfer *transfer; /* that holds the vector, unless a call does */
    uint64_t due_ns;               /* when a call needs the buffer back; 0 without a timeout */
    struct rp__copy *reserve;
};

/* The message that is being put together: in the request's buffer, or in `copy`. */
struct rp__incoming {
    bool active;
    bool complete;
    uint32_t length;
    uint32_t offset;
    const struct rp__vector *vector;
    struct rp__copy *copy;
};

/* Whether a buffer that is due back then may be given to a read that starts now. Only the daemon
 * can end a read through the proxy, and it may be stopped for any time. */
static inline bool rp__has_time_to_lend(const struct rp__hub_context *context, uint64_t due_ns)
{
    return due_ns == 0 ||
           (!context->is_proxied && rp__now_ns() + RP__READ_GRACE_MS * RP__NS_PER_MS <= due_ns);
}

/* Takes the next transfer out of the queue; null if none waits. */
static inline struct rp__transfer *rp__transfers_next(struct rp__transfers *transfers)
{
    if (rp__list_empty(&transfers->waiting))
        return NULL;
    struct rp__transfer *next =
        RP__CONTAINER(transfers->waiting.next, struct rp__transfer, waiting_node);
    rp__list_remove(&next->waiting_node);
    transfers->waiting_copies -= next->owner == RP__OWNER_CHANNEL;
    return next;
}

/* Null if none was started. */
static inline struct rp__transfer *rp__transfers_oldest(const struct rp__transfers *transfers)
{
    if (transfers->started_count == 0)
        return NULL;
    return RP__CONTAINER(transfers->started.next, struct rp__transfer, started_node);
}

/* channel.c */

/* Needs no lock. Null if memory ran out. A sparse copy takes pages only as it is written. */
struct rp__copy *rp__copy_create(rp_hub *hub, uint32_t length, bool sparse);
/* Needs no lock. Frees a copy, which may be null, that no device can touch. */
void rp__copy_free(struct rp__copy *copy);
/* Frees a copy, which may be null, once no dropped connection of that rendezvous can touch it. */
void rp__copy_destroy(rp_channel *channel, struct rp__copy *copy,
                      const struct rp__rendezvous *rendezvous);

/* Whether the oldest started transfer, if there is one, can be finished. */
bool rp__transfers_can_finish(const rp_channel *channel, rp_direction direction);
/* Forgets the oldest started transfer, which has ended, and returns its result. */
int rp__transfers_collect(rp_channel *channel, rp_direction direction);

/* outgoing.c: messages into frames and segments. */

/* Makes a transfer the current one, or has it wait for its turn. */
void rp__outgoing_submit(rp_channel *channel, struct rp__transfer *transfer);
void rp__outgoing_advance(rp_channel *channel);
/* The error that a send would give now, or RP_OK. */
rp_status rp__outgoing_refusal(const rp_channel *channel);
bool rp__outgoing_on_want(rp_channel *channel, const struct rp__control *want);
bool rp__outgoing_on_done(rp_channel *channel, const struct rp__control *done);
/* Takes back an offer whose key has not been given, if there is one. */
void rp__outgoing_withdraw(rp_channel *channel);
/* Likewise, and sends the rest in frames. */
void rp__outgoing_fall_back(rp_channel *channel);
/* Settles the segment that was in doubt by the count in the peer's hello. */
bool rp__outgoing_resume(rp_channel *channel, uint32_t taken);
/* Lets go of the current transfer, and makes the next one current. */
void rp__outgoing_next(rp_channel *channel);

/* incoming.c: frames and segments into messages. */

/* These two are to the request what their outgoing namesakes are to the message being sent. */
void rp__incoming_submit(rp_channel *channel, struct rp__transfer *transfer);
void rp__incoming_next(rp_channel *channel);
void rp__incoming_advance(rp_channel *channel);
/* The next message's length, RP_ERR_AGAIN, or the error with which the channel ended. */
int rp__incoming_peek(const rp_channel *channel);
/* The length of the next message if the request needs a larger reserve to begin it, else 0. */
uint32_t rp__incoming_reserve_needed(const rp_channel *channel);
/* What the request has come to, or RP_ERR_AGAIN. */
int rp__incoming_result(const rp_channel *channel);
bool rp__incoming_readable(const rp_channel *channel);
bool rp__incoming_on_offer(rp_channel *channel, const struct rp__control *offer);
bool rp__incoming_on_key(rp_channel *channel, const struct rp__control *key);
void rp__incoming_on_read(rp_channel *channel);
/* Forgets the offer, because the peer has moved on or the connection has gone. */
void rp__incoming_void_offer(rp_channel *channel);
void rp__incoming_decline(rp_channel *channel);
void rp__incoming_reset(rp_channel *channel);

#endif
