/* A connection: one QP of a channel, with its receive buffers and send slots. A channel gets a new
 * one for each attempt to connect or resume. The hub's lock guards it, and only its device's worker
 * frees it, so the worker can use it while the lock is released.
 *
 * Each QP has a receive queue of its own. Credits promise every peer its buffers anyway, so an SRQ
 * would save no memory, and several adapters have none. */
#ifndef RP_MSG_CONNECTION_H
#define RP_MSG_CONNECTION_H

#include "msg/context.h"

#define RP__INLINE_PAYLOAD 32

/* A work request's id is its connection's handle in the upper half, and these bits in the lower.
 * Above the bits stands a receive's slot, or the count of sends posted so far. */
#define RP__ID_SEND 0x1U
#define RP__ID_READ 0x2U
#define RP__ID_NUMBER_SHIFT 2
#define RP__ID_HANDLE_SHIFT 32

/* An inline frame with the request that sends it. */
struct rp__inline_frame {
    rp_sge sge;
    struct rp__header header;
    uint8_t payload[RP__INLINE_PAYLOAD];
    rp_send_wr wr;
};

/* What is left to do once a channel has dropped its connection. */
struct rp__teardown {
    rp_channel *channel; /* that dropped it; null once that has been told, or is gone */
    struct rp__list channel_node;
    struct rp__list jobs; /* to run once the QP is drained: they free what it could touch */
    uint64_t since_ns;
    uint64_t port_in_doubt_until_ns;
    uint64_t stopped_at_ns; /* when the QP was certainly in the error state, or 0 */
    bool begun;
    bool disconnected;
    bool drained;
    bool postponed; /* which happens once at most */
};

struct rp__connection {
    rp_qp *qp;           /* null until the worker has made it */
    rp_channel *channel; /* null once dropped */
    struct rp__hub_context *context;
    uint64_t id; /* the part that all its work requests' ids share */

    /* Local send slots. They are apart from credits: an answer can beat the local completion. */
    uint32_t posted;
    uint32_t completed;
    uint32_t data_slots; /* the rest of the send queue is kept for control frames and reads */

    /* Control slots, at the peer and here. */
    uint8_t controls_sent;
    uint8_t controls_returned;
    uint8_t controls_seen;
    uint8_t controls_reported;
    uint8_t ends_told;

    bool heard; /* since the last keepalive tick */
    bool dialled;
    bool awaits_answer; /* counted in the context's `dials` */
    bool established;
    bool greeted; /* an accepting end sends nothing before the first frame, as iWARP requires */
    bool failed;  /* and its event, which says why, is expected in a moment */
    bool has_inline;
    bool peer_owns_qp;
    uint8_t peer_flags; /* RP__HELLO_ bits */
    bool is_iwarp;
    bool confirming; /* a segment has been read, and the read that is out confirms it */

    /* Ready-made, since clearing a request costs as much as the rest of a small send. */
    rp_send_wr data_wr;
    rp_sge data_sge;
    struct rp__inline_frame small;

    uint32_t port;
    uint32_t posted_at_tick;
    uint32_t silent_ticks;
    uint32_t segment_shift; /* on TCP, how often incoming.c has doubled the length that it reads */
    uint64_t dialled_at_ns;
    struct rp__job job;
    struct rp__teardown teardown;

    /* A buffer for each receive slot; null where a frame has taken it along. Without inline data,
     * further buffers follow, from which small frames are sent. Last come the frames that were in
     * flight when its channel ended. */
    uint32_t buffer_count;
    const rp_buffer *buffers[];
};

RP__INLINE uint32_t rp__id_number(uint64_t id)
{
    return (uint32_t)id >> RP__ID_NUMBER_SHIFT;
}

RP__INLINE uint64_t rp__send_id(const struct rp__connection *conn, uint32_t posted)
{
    return conn->id | posted << RP__ID_NUMBER_SHIFT | RP__ID_SEND;
}

RP__INLINE rp_recv_wr rp__receive_wr(const struct rp__connection *conn, uint32_t slot)
{
    return (rp_recv_wr){.id = conn->id | slot << RP__ID_NUMBER_SHIFT,
                        .sges = &conn->buffers[slot]->sge,
                        .sge_count = 1};
}

/* The connection that a completion is for; null if that has been destroyed. */
RP__INLINE struct rp__connection *rp__connection_of(const rp_hub *hub, const rp_wc *wc)
{
    return rp__handles_find(&hub->connections, (uint32_t)(wc->id >> RP__ID_HANDLE_SHIFT));
}

/* Reserves room in the context for a connection that has no QP yet. */
rp_status rp__connection_create(struct rp__hub_context *context, struct rp__connection **conn);
/* On the worker; releases the lock. Makes the QP and posts its receives. */
rp_status rp__connection_open(struct rp__connection *conn);
/* Posts an inline request from a registered copy, on a device without inline data. */
rp_status rp__connection_post_copy(struct rp__connection *conn, const rp_send_wr *wr);

/* The two steps that end a dropped connection. Both run on the worker and release the lock. */

/* Disconnects and tries to drain. Returns true if it learns that the peer's process has died. */
bool rp__connection_stop(struct rp__connection *conn);
/* Frees the connection, or arranges for its job to run again. */
void rp__connection_close(struct rp__connection *conn);

#endif
