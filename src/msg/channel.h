/* A channel's state, which the hub's lock guards. A stream is a channel without message boundaries.
 *
 * frames.c keeps the two frame queues, outgoing.c and incoming.c the transfers, failover.c the
 * route and acceptor.c the rest. Whatever changes one of them calls rp__channel_advance(). */
#ifndef RP_MSG_CHANNEL_H
#define RP_MSG_CHANNEL_H

#include <rdmaproxy/stream.h>

#include "msg/backoff.h"
#include "msg/connection.h"
#include "msg/readiness.h"
#include "msg/transfer.h"

#define RP__NO_SLOT UINT32_MAX

/* Kept until the peer has consumed it, so that it can go again on another path. */
struct rp__sent_frame {
    const rp_buffer *buffer; /* null if the payload is below */
    struct rp__hub_context *context;
    uint32_t length;
    uint32_t remaining;
    uint32_t batched; /* messages in a BATCH; 0 in a DATA frame */
    struct rp__header header;
    uint8_t payload[RP__INLINE_PAYLOAD];
};

struct rp__received_frame {
    const uint8_t *payload; /* a stream's reader moves it along */
    uint32_t length;
    uint32_t remaining;
    /* The connection's receive slot. A frame that outlives its connection has RP__NO_SLOT, and owns
     * the buffer below. */
    uint32_t slot;
    const rp_buffer *buffer;
    struct rp__hub_context *context;
    uint32_t batched; /* in a BATCH, the bytes after the message that the fields above describe */
};

/* Frame numbers wrap: acked <= sent <= next. Up to a window is sent, and as much again waits. */
struct rp__sent_frames {
    struct rp__sent_frame *frames;
    uint32_t mask;
    uint32_t acked;
    uint32_t sent;
    uint32_t next;
    uint32_t buffers; /* how many of these frames hold one */
};

/* reported <= released <= consumed <= next. A credit is reported only once its buffer has been
 * posted again, which is why a send never arrives ahead of its receive. */
struct rp__received_frames {
    struct rp__received_frame *frames;
    uint32_t mask;
    uint32_t reported;
    uint32_t released;
    uint32_t consumed;
    uint32_t next;
    uint32_t expected; /* bytes of the current message that have yet to arrive */
};

/* How a channel reaches its peer. An end dials if it has paths, and is dialled if it has an
 * acceptor. */
struct rp__route {
    struct rp__timer timer;
    uint64_t act_at_ns; /* the next keepalive tick, or the next attempt to dial */
    uint64_t down_since_ns;
    struct rp__countdown failover; /* runs while there is no path */
    uint64_t handshake_ns;         /* how long the last successful attempt took */
    uint64_t resumes;
    uint32_t tick_ms;
    uint32_t dial_epoch;
    uint32_t accept_epoch;
    uint32_t next_path;
    uint32_t attempts;
    uint32_t timeouts; /* attempts since the last success that got no answer */
    uint32_t traffic_at_probe;
    uint32_t device;
    struct rp__list active_node;
    struct rp__list dropped; /* connections that have yet to report how they ended */
    char local_address[RP_ADDRESS_MAX];
    char peer_address[RP_ADDRESS_MAX];
    struct rp__paths paths;
};

/* An accepted stream that is exported needs its peer to listen, since the new owner dials. */
struct rp__handover {
    bool leaving; /* an export is under way */
    bool asked_port;
    bool has_port; /* kept, so that an export can be polled */
    uint16_t peer_port;
    uint16_t own_port;
};

enum rp__holder { RP__HELD_BY_CALLER, RP__HELD_BY_ACCEPTOR, RP__HELD_BY_HUB };

enum rp__buffer_need { RP__BUFFER_NOT_NEEDED, RP__BUFFER_NEEDED, RP__BUFFER_REFUSED };

struct rp_channel {
    rp_hub *hub;
    struct rp__connection *conn;
    bool can_post; /* the connection is established and greeted */
    bool is_stream;
    bool asked; /* a small message has gone since the last receive */
    /* These two keep a send off the fast path. The first traffic of a quiet channel has to put it
     * among the hub's active ones. */
    bool is_quiet;
    bool lacks_inline;
    bool is_observed; /* by its descriptor or by the ready list */
    uint8_t ends;     /* RP__END_ bits that the application has asked for */
    uint8_t ends_acked;
    uint8_t peer_ends;
    enum rp__buffer_need buffer_need;
    uint32_t window;
    uint32_t pending; /* the control queue: a bit for each kind, filled in as it is sent */
    uint32_t cancels[2];
    struct rp__poll_backoff backoff;
    struct rp__messages messages[2]; /* by direction */
    struct rp__sent_frames tx;
    struct rp__received_frames rx;
    struct rp__wait_queue waiters;
    struct rp__readiness readiness;
    struct rp__ready_entry ready;
    struct rp__transfers transfers[2]; /* by direction */
    struct rp__request request;
    struct rp__incoming in;
    struct rp__outgoing out;
    struct rp__rendezvous lending;
    struct rp__rendezvous taking;

    rp_channel_state state; /* never RP_CHANNEL_CLOSED: see rp__peer_closed() */
    enum rp__holder holder;
    struct rp__countdown linger; /* runs while the hub holds it */
    bool is_opener;
    bool in_backlog; /* ready to be accepted */
    uint64_t id;
    uint8_t secret[RP__SECRET_SIZE];
    struct rp__list table_node;
    rp_acceptor *acceptor;
    struct rp__list acceptor_node; /* while the acceptor holds it */
    struct rp__handover handover;
    struct rp__route route;
    rp_status problem; /* the latest, and why */
    char problem_text[RP_TEXT_MAX];
};

struct rp_stream {
    rp_channel channel;
};

RP__INLINE bool rp__peer_closed(const rp_channel *channel)
{
    return channel->peer_ends == RP__END_BOTH;
}

RP__INLINE void rp__count_message(rp_channel *channel, rp_direction direction, uint32_t length)
{
    channel->messages[direction].count++;
    channel->messages[direction].bytes += length;
    channel->hub->messages[direction].count++;
    channel->hub->messages[direction].bytes += length;
}

RP__INLINE void rp__queue_control(rp_channel *channel, enum rp__frame_kind kind)
{
    channel->pending |= 1U << kind;
}

RP__INLINE void rp__unqueue_control(rp_channel *channel, enum rp__frame_kind kind)
{
    channel->pending &= ~(1U << kind);
}

/* Has the channel's timer fire no later than `when_ns`; 0 is now. */
static inline void rp__channel_set_timer(rp_channel *channel, uint64_t when_ns)
{
    rp__hub_schedule(channel->hub, &channel->route.timer, when_ns);
}

/* Needs no lock. The channel belongs to no hub's table until it joins. */
rp_status rp__channel_create(rp_hub *hub, bool is_stream, rp_channel **channel);
/* Enters the channel under its id, unless the hub is full. */
rp_status rp__channel_join(rp_channel *channel);
/* Not from within a poll. */
void rp__channel_destroy(rp_channel *channel);
void rp__channel_set_holder(rp_channel *channel, enum rp__holder holder);
/* Closes the descriptor and ends the watch. */
void rp__channel_stop_observing(rp_channel *channel);
/* A hub can hold both ends of a channel. */
rp_channel *rp__channel_find(const rp_hub *hub, uint64_t id, bool is_opener);
/* Releases the lock now and then. `visit` may destroy the channel that it is given. */
void rp__channels_visit(rp_hub *hub, void (*visit)(rp_channel *channel, void *argument),
                        void *argument);

/* Does whatever has become possible, and tells sleepers and the descriptor. */
void rp__channel_advance(rp_channel *channel);
/* Only tells them, so it is safe in the middle of anything. */
void rp__channel_notify(rp_channel *channel);
void rp__channel_fail(rp_channel *channel, rp_status status, const char *format, ...)
    RP__PRINTF(3, 4);
/* Fails the channel because its peer did `what`. Returns false, for handlers to pass on. */
bool rp__channel_violated(rp_channel *channel, const char *what) RP__COLD;
/* Sets the error message for a status that came from the channel's state or from a wait. */
int rp__channel_explain(const rp_channel *channel, const char *verb, int status) RP__COLD;
/* Likewise, for a call that may have waited for a reserve. */
int rp__channel_explain_call(const rp_channel *channel, const struct rp__call *call,
                             const char *verb, int status) RP__COLD;
/* Whether nobody will ever use the channel again, so that the hub can free it. */
bool rp__channel_is_spent(const rp_channel *channel);
/* Closes the channel in the background, after which the hub frees it. */
void rp__channel_abandon(rp_channel *channel);
bool rp__channel_closed_down(const rp_channel *channel);
rp_channel_state rp__channel_state(const rp_channel *channel);

#endif
