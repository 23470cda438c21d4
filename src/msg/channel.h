/* A channel's state. A stream is a channel without message boundaries. All need the hub's lock. */
#ifndef RP_MSG_CHANNEL_H
#define RP_MSG_CHANNEL_H

#include <rdmaproxy/stream.h>

#include "msg/backoff.h"
#include "msg/readiness.h"
#include "msg/region.h"

#define RP__NO_SLOT UINT32_MAX

/* Kept until the peer has consumed it, so that it can go again on another path. */
struct rp__sent_frame {
    const rp_buffer *buffer; /* null if the payload is below */
    struct rp__hub_context *context;
    uint32_t length;
    uint32_t remaining;
    struct rp__header header;
    uint8_t payload[RP__INLINE_PAYLOAD];
};

struct rp__received_frame {
    const rp_buffer *buffer;
    struct rp__hub_context *context;
    const uint8_t *payload; /* a stream's reader moves it along */
    uint32_t length;
    uint32_t remaining;
    uint32_t slot; /* RP__NO_SLOT once it has outlived its conn */
};

/* Frame numbers wrap: acked <= sent <= next. Up to a window is sent, and as much again waits. */
struct rp__send_queue {
    struct rp__sent_frame *frames;
    uint32_t mask;
    uint32_t acked;
    uint32_t sent;
    uint32_t next;
    uint32_t buffers; /* how many of these frames hold one */
};

/* reported <= released <= consumed <= next. A credit is reported only once its buffer is back. */
struct rp__receive_queue {
    struct rp__received_frame *frames;
    uint32_t mask;
    uint32_t reported;
    uint32_t released;
    uint32_t consumed;
    uint32_t next;
    uint32_t expected; /* bytes of the current message that have yet to arrive */
};

/* Who collects a transfer's result. */
enum rp__owner { RP__OWNER_NONE, RP__OWNER_CALL, RP__OWNER_STARTED, RP__OWNER_CHANNEL };

#define RP__PHASE_LIST(X)                    \
    X(IDLE, "no segment")                    \
    X(OFFERED, "a segment is on offer")      \
    X(WANTED, "waiting for a segment's key") \
    X(MOVING, "a segment is being read")     \
    X(IN_DOUBT, "the path failed during a segment; the next hello tells its fate")

#define RP__PHASE_ENUMERATOR(name, text) RP__PHASE_##name,
enum rp__phase { RP__PHASE_LIST(RP__PHASE_ENUMERATOR) };

/* One direction's zero-copy segment. */
struct rp__rendezvous {
    enum rp__phase phase;
    uint32_t offer;
    uint32_t length;
    uint32_t remaining;
    uint32_t finished; /* a count, which the two ends compare when they resume */
    uint64_t bytes;
    struct rp__pin pin;
};

/* The message, or the write, that is being sent. */
struct rp__outgoing {
    enum rp__owner owner;
    bool active;
    bool begun; /* too late to take it back */
    bool paused;
    bool frames_only;
    rp_status status; /* once it is not active */
    const uint8_t *data;
    uint8_t *copy; /* what `data` points at, if the channel is the owner */
    uint32_t length;
    uint32_t offset;
};

/* Where the application wants the next message. */
struct rp__request {
    enum rp__owner owner;
    bool frames_only;
    bool paused;
    uint8_t *buffer;
    uint32_t capacity;
};

/* The message that is being put together: in the request's buffer, or in `copy`. */
struct rp__incoming {
    bool active;
    bool complete;
    uint8_t *data;
    uint8_t *copy;
    uint32_t length;
    uint32_t offset;
};

enum rp__holder { RP__HELD_BY_CALLER, RP__HELD_BY_ACCEPTOR, RP__HELD_BY_HUB };

struct rp_channel {
    rp_hub *hub;
    struct rp__connection *conn;
    bool can_post; /* the conn is established and greeted */
    bool is_stream;
    bool needs_buffer; /* the pool had no buffer; a timer tries again */
    bool asked;        /* a small message has gone since the last receive */
    uint8_t ends;      /* RP__END_ bits that the application has asked for */
    uint8_t ends_acked;
    uint8_t peer_ends;
    uint32_t window;
    uint32_t pending; /* the control queue: a bit for each kind, filled in as it is sent */
    uint32_t cancels[2];
    struct rp__poll_backoff backoff;
    struct rp__send_queue tx;
    struct rp__receive_queue rx;
    struct rp__wait_queue waiters;
    struct rp__readiness readiness;
    struct rp__request request;
    struct rp__incoming in;
    struct rp__outgoing out;
    struct rp__rendezvous lending;
    struct rp__rendezvous taking;
    /* A stream whose reader does not take offers makes them ever more rarely. */
    uint32_t writes_until_offer;
    uint32_t offer_interval;

    rp_channel_state state; /* never RP_CHANNEL_CLOSED: see rp__peer_closed() */
    enum rp__holder holder;
    bool is_opener;
    uint64_t id;
    uint8_t secret[RP__SECRET_SIZE];
    uint32_t dial_epoch;
    uint32_t accept_epoch;
    uint32_t tick_ms;
    uint64_t resumes;
    uint64_t due_ns;
    uint64_t act_at_ns; /* the next keepalive tick, or the next attempt to dial */
    uint64_t down_since_ns;
    uint64_t abandon_at_ns; /* while the hub holds it */

    /* An end dials if it has paths, and is dialled if it has an acceptor. */
    struct rp__paths paths;
    uint32_t next_path;
    uint32_t attempts;
    uint32_t timeouts;     /* attempts since the last success that got no answer */
    uint64_t handshake_ns; /* how long that success took */
    rp_acceptor *acceptor;
    bool wants_port; /* an export waits for the peer to listen */
    bool asked_port;
    bool has_port; /* kept, so that an export can be polled */
    uint16_t peer_port;
    uint16_t own_port;

    uint32_t device;
    char local_address[RP_ADDRESS_MAX];
    char peer_address[RP_ADDRESS_MAX];
    rp_status problem; /* the latest, and why */
    char problem_text[RP_TEXT_MAX];
    struct rp__list hub_node;
    struct rp__list backlog_node;
};

struct rp_stream {
    rp_channel channel;
};

RP__INLINE bool rp__peer_closed(const rp_channel *channel)
{
    return channel->peer_ends == RP__END_BOTH;
}

RP__INLINE void rp__queue_control(rp_channel *channel, enum rp__frame_kind kind)
{
    channel->pending |= 1U << kind;
}

RP__INLINE void rp__unqueue_control(rp_channel *channel, enum rp__frame_kind kind)
{
    channel->pending &= ~(1U << kind);
}

/* One step of a send's or a receive's wait: RP_OK, or why to stop. `cancels` is the direction's
 * count from when the call began. */
RP__INLINE rp_status rp__channel_wait(rp_channel *channel, struct rp__call *call,
                                      rp_direction direction, uint32_t cancels)
{
    if (RP__UNLIKELY(channel->cancels[direction] != cancels))
        return RP_ERR_CANCELED;
    if (RP__LIKELY(rp__call_wait(call, &channel->waiters)))
        return RP_OK;
    return call->timeout_ms == 0 ? RP_ERR_AGAIN : RP_ERR_TIMEOUT;
}

/* channel.c: lifetime and state. */

rp_status rp__channel_create(rp_hub *hub, bool is_stream, rp_channel **channel);
/* Not from within rp__context_poll(). */
void rp__channel_destroy(rp_channel *channel);
/* Does whatever has become possible, and tells sleepers and the descriptor. */
void rp__channel_advance(rp_channel *channel);
/* Only tells them, so it is safe in the middle of anything. */
void rp__channel_notify(rp_channel *channel);
void rp__channel_fail(rp_channel *channel, rp_status status, const char *format, ...)
    RP__PRINTF(3, 4);
/* Fails the channel because its peer did `what`. Returns false, for handlers to pass on. */
bool rp__channel_violated(rp_channel *channel, const char *what) RP__COLD;
/* Sets the sentence for an error that came from the channel's state. */
int rp__channel_explain(const rp_channel *channel, const char *verb, int status) RP__COLD;
/* Whether nobody will ever use the channel again, so that the hub can free it. */
bool rp__channel_is_spent(const rp_channel *channel);
/* Says goodbye in the background; the hub frees the channel. */
void rp__channel_abandon(rp_channel *channel);
bool rp__channel_closed_down(const rp_channel *channel);
rp_channel_state rp__channel_state(const rp_channel *channel);
/* Takes the lock itself. */
rp_status rp__channel_connect(rp_hub *hub, const char *paths, bool is_stream, rp_channel **channel,
                              int timeout_ms);

/* failover.c: paths and keepalive. */

/* Drops the conn, if any, and forgets what belonged to it. No buffer is exposed afterwards. */
void rp__channel_disconnect(rp_channel *channel);
/* Unlinks, and looks for another path. */
void rp__channel_lose_path(rp_channel *channel, const char *reason) RP__COLD;
/* Unlinks in order to take a buffer back, and resumes on the same path. */
void rp__channel_revoke(rp_channel *channel);
/* Starts the failover deadline, and dials if this end does. */
void rp__channel_seek_path(rp_channel *channel);
void rp__channel_come_up(rp_channel *channel);
void rp__channel_on_event(rp_channel *channel, const rp_event *event);
/* Runs the channel's timer, and sets `due_ns`. */
void rp__channel_tick(rp_channel *channel, uint64_t now_ns);
/* Probes a path that has just fallen quiet. True while the channel is worth watching. */
bool rp__channel_watch(rp_channel *channel);
void rp__channel_set_timer(rp_channel *channel, uint64_t when_ns);
/* Takes on what the peer's hello says. False if that failed the channel. */
bool rp__channel_adopt_hello(rp_channel *channel, const struct rp__hello *hello);
void rp__channel_write_hello(const rp_channel *channel, enum rp__hello_kind kind, uint32_t epoch,
                             uint8_t bytes[RP_CONNECT_DATA_MAX]);

/* outgoing.c: messages into frames and segments. */

void rp__outgoing_advance(rp_channel *channel);
/* The error that a send would give now, or RP_OK. */
rp_status rp__outgoing_refusal(const rp_channel *channel);
bool rp__outgoing_on_want(rp_channel *channel, const struct rp__control *want);
bool rp__outgoing_on_done(rp_channel *channel, const struct rp__control *done);
/* Takes back an offer that has no answer yet, if there is one. */
void rp__outgoing_withdraw(rp_channel *channel);
/* Likewise, and sends the rest in frames. */
void rp__outgoing_fall_back(rp_channel *channel);
void rp__outgoing_disconnect(rp_channel *channel);
bool rp__outgoing_resume(rp_channel *channel, uint32_t taken);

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
/* Forgets the offer, because the peer has moved on or the conn has gone. */
void rp__incoming_void_offer(rp_channel *channel);
void rp__incoming_decline(rp_channel *channel);
void rp__incoming_reset(rp_channel *channel);

/* send.c and receive.c: the calls. These two end a transfer as a timeout does, and give `status`
 * if it came to nothing. They may let go of the lock. */

int rp__send_conclude(rp_channel *channel, struct rp__call *call, rp_status status);
int rp__receive_conclude(rp_channel *channel, struct rp__call *call, rp_status status);
/* Lets a segment that is being read finish, or else revokes it. */
void rp__rendezvous_end(rp_channel *channel, struct rp__call *call, struct rp__rendezvous *segment);

#endif
