/* A context is one opening of one of a hub's devices, with the CQ, SRQ and pool that its channels
 * share. A conn is one QP on it. Everything here needs the hub's lock. */
#ifndef RP_MSG_CONTEXT_H
#define RP_MSG_CONTEXT_H

#include <rdmaproxy/cq.h>
#include <rdmaproxy/device.h>
#include <rdmaproxy/event.h>
#include <rdmaproxy/pool.h>
#include <rdmaproxy/srq.h>

#include "base/list.h"
#include "msg/wire.h"

#define RP__QP_BUCKETS 256
#define RP__POLL_BATCH 16
#define RP__SIGNAL_INTERVAL 16
#define RP__INLINE_PAYLOAD 32

/* A receive's id is its slot, doubled. A send's is odd, and holds the count posted so far. */
#define RP__ID_SEND 0x1U
#define RP__ID_READ 0x2U
#define RP__ID_COUNT_SHIFT 2

/* An inline frame with the request that sends it. */
struct rp__inline_frame {
    rp_sge sge;
    struct rp__header header;
    uint8_t payload[RP__INLINE_PAYLOAD];
    rp_send_wr wr;
};

struct rp__connection {
    rp_qp *qp;
    rp_channel *channel; /* null once dropped */
    struct rp__hub_context *context;
    struct rp__connection *next_in_bucket;
    uint32_t qp_num;

    /* Local send slots. They are apart from credits: an answer can beat the local completion. */
    uint32_t posted;
    uint32_t completed;
    uint32_t data_slots; /* the rest of the send queue is kept for control frames and reads */

    /* Ready-made, since clearing a request costs as much as the rest of a small send. */
    rp_send_wr data_wr;
    rp_sge data_sge;
    struct rp__inline_frame small;

    /* Control slots, at the peer and here. */
    uint8_t controls_sent;
    uint8_t controls_returned;
    uint8_t controls_seen;
    uint8_t controls_reported;

    bool heard; /* since the last keepalive tick */
    bool dialled;
    bool established;
    bool greeted; /* an accepting end waits for the first frame before it sends */
    bool drained;
    uint64_t port_in_doubt_until_ns;
    uint8_t ends_told;
    uint32_t port;
    uint32_t posted_at_tick;
    uint32_t silent_ticks;
    uint32_t traffic_at_watch;
    bool probe_owed;
    uint64_t dialled_at_ns;
    struct rp__list dropped_node;
};

/* A receive buffer, in the SRQ or holding a frame. */
struct rp__slot {
    const rp_buffer *buffer; /* null for a hole */
    uint32_t successor;      /* the slot that was posted after this one */
};

struct rp__hub_context {
    rp_cq *cq;
    rp_srq *srq;
    rp_pool *pool;
    rp_hub *hub;
    int batch; /* after an empty poll, the next message is handed up without looking for more */

    struct rp__slot *slots;
    uint32_t slot_count;
    uint32_t last_posted;
    uint32_t next_slot; /* a guess at the one that the SRQ will fill next */
    uint32_t first_hole;
    uint32_t filled;
    uint32_t reserved; /* what the conns have been promised */

    uint32_t index;
    uint32_t users; /* regions that keep a retired context open */
    bool broken;    /* the service thread is to retire it */
    bool retired;
    bool cq_grows; /* as conns join; else it starts at its full size */
    bool is_software;
    bool lends_registered;
    uint32_t ack_timeout_us; /* 0 for the device's own */
    int cq_fd;
    rp_device *device;
    rp_pd *pd;
    struct rp__list dropped_conns;
    struct rp__list retired_node;
    struct rp__connection *buckets[RP__QP_BUCKETS];
};

RP__INLINE uint64_t rp__receive_id(uint32_t slot)
{
    return 2 * (uint64_t)slot;
}

RP__INLINE void rp__context_note_filled(struct rp__hub_context *context, uint32_t slot)
{
    context->next_slot = context->slots[slot].successor;
}

/* Opens the hub's device `index`, and puts the context in the hub. */
rp_status rp__context_open(rp_hub *hub, uint32_t index);
/* Takes a context out of use. Its memory stays until frames and regions let go of it. */
void rp__context_retire(struct rp__hub_context *context, const char *reason);
/* Frees a retired context if nothing needs it any more. */
rp_status rp__context_close(struct rp__hub_context *context);
/* Releases idle chunks of the pool, and says whether more may follow. */
bool rp__context_trim(struct rp__hub_context *context);
bool rp__context_has_active_port(const struct rp__hub_context *context);

/* Handles one batch of completions, and says whether there were any. If it was asked to arm and
 * there were none, the CQ's descriptor will wake the service thread. */
bool rp__context_poll(struct rp__hub_context *context, bool arm);
/* Its second half, for the result of a poll of the context's CQ. */
bool rp__context_handle(struct rp__hub_context *context, const rp_wc *wcs, int count);
/* Gives a slot's buffer back to the SRQ, or to the pool if the SRQ has enough. */
void rp__context_repost(struct rp__hub_context *context, uint32_t slot);
/* Takes a slot's buffer out of the context's count; the caller returns it to the pool. */
void rp__context_vacate(struct rp__hub_context *context, uint32_t slot);

/* Reserves a channel's room and makes its QP. Not from within rp__context_poll(). */
rp_status rp__connection_create(struct rp__hub_context *context, rp_channel *channel,
                                struct rp__connection **conn);
/* Ends the connection. `patience_ms` is how long to wait for the device to let go. */
void rp__connection_drop(struct rp__connection *conn, int patience_ms);
/* Destroys the dropped conns that have drained, and says whether to call again soon. Not from
 * within rp__context_poll(). */
bool rp__context_reap(struct rp__hub_context *context);

#endif
