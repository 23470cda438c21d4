/* The message that a channel is sending, and the one that it is receiving. Each goes in frames, or
 * by rendezvous, in segments that the receiver reads. The hub's lock guards all of it. */
#ifndef RP_MSG_TRANSFER_H
#define RP_MSG_TRANSFER_H

#include "msg/region.h"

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
    /* A connection that was dropped during the read, and can touch the buffer until it drains. */
    struct rp__connection *exposed_by;
    struct rp__pin pin;
    /* A stream whose reader does not take offers makes them ever more rarely. */
    uint32_t writes_until_offer;
    uint32_t offer_interval;
};

/* A message, or the rest of one, that the channel keeps because its call has returned. */
struct rp__copy {
    struct rp__job job; /* frees it */
    rp_hub *hub;
    uint32_t length;
    _Alignas(max_align_t) uint8_t bytes[];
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
    const uint8_t *data;
    struct rp__region *region;
    struct rp__copy *copy; /* what `data` points into, if the channel is the owner */
};

/* Where the application wants the next message. */
struct rp__request {
    enum rp__owner owner;
    bool frames_only;
    bool paused;
    uint32_t capacity;
    uint8_t *buffer;
    struct rp__region *region;
};

/* The message that is being put together: in the request's buffer, or in `copy`. */
struct rp__incoming {
    bool active;
    bool complete;
    uint32_t length;
    uint32_t offset;
    uint8_t *data;
    struct rp__copy *copy;
};

/* channel.c */

/* Needs no lock. Null if memory ran out. */
struct rp__copy *rp__copy_create(rp_hub *hub, uint32_t length);
/* Frees a copy, which may be null, once no dropped connection of that rendezvous can touch it. */
void rp__copy_destroy(rp_channel *channel, struct rp__copy *copy,
                      const struct rp__rendezvous *rendezvous);

/* outgoing.c: messages into frames and segments. */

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
void rp__outgoing_reset(rp_channel *channel);

/* incoming.c: frames and segments into messages. */

void rp__incoming_advance(rp_channel *channel);
/* The next message's length, RP_ERR_AGAIN, or the error with which the channel ended. */
int rp__incoming_peek(const rp_channel *channel);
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
