/* A rail is one opening of one of a hub's devices, with the CQ, SRQ and pool that its channels
 * share. A link is one QP on it. Everything here needs the hub's lock. */
#ifndef RP_MSG_RAIL_H
#define RP_MSG_RAIL_H

#include <rdmaproxy/cq.h>
#include <rdmaproxy/device.h>
#include <rdmaproxy/event.h>
#include <rdmaproxy/pool.h>
#include <rdmaproxy/srq.h>

#include "base/list.h"
#include "msg/wire.h"

#define RP__LINK_BUCKETS 256
#define RP__POLL_BATCH 16
#define RP__SIGNAL_INTERVAL 16
#define RP__INLINE_PAYLOAD 32

/* A receive's id is its slot, doubled. A send's is odd, and holds the count posted so far. */
#define RP__ID_SEND 0x1U
#define RP__ID_READ 0x2U
#define RP__ID_COUNT_SHIFT 2

/* An inline frame with the request that sends it. */
struct rp__express_frame {
    rp_sge sge;
    struct rp__header header;
    uint8_t payload[RP__INLINE_PAYLOAD];
    rp_send_wr wr;
};

struct rp__link {
    rp_qp *qp;
    rp_channel *channel; /* null once dropped */
    struct rp__rail *rail;
    struct rp__link *next_in_bucket;
    uint32_t qp_num;

    /* Local send slots. They are apart from credits: an answer can beat the local completion. */
    uint32_t posted;
    uint32_t completed;
    uint32_t data_slots; /* the rest of the send queue is kept for control frames and reads */

    /* Ready-made, since clearing a request costs as much as the rest of a small send. */
    rp_send_wr data_wr;
    rp_sge data_sge;
    struct rp__express_frame express;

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

struct rp__rail {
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
    uint32_t reserved; /* what the links have been promised */

    uint32_t index;
    uint32_t users; /* regions that keep a retired rail open */
    bool broken;    /* the service thread is to retire it */
    bool retired;
    bool cq_grows; /* as links join; else it starts at its full size */
    bool is_software;
    bool lends_registered;
    uint32_t ack_timeout_us; /* 0 for the device's own */
    int cq_fd;
    rp_device *device;
    rp_pd *pd;
    struct rp__list dropped_links;
    struct rp__list retired_node;
    struct rp__link *buckets[RP__LINK_BUCKETS];
};

RP__INLINE uint64_t rp__receive_id(uint32_t slot)
{
    return 2 * (uint64_t)slot;
}

RP__INLINE void rp__rail_note_filled(struct rp__rail *rail, uint32_t slot)
{
    rail->next_slot = rail->slots[slot].successor;
}

/* Opens the hub's device `index`, and puts the rail in the hub. */
rp_status rp__rail_open(rp_hub *hub, uint32_t index);
/* Takes a rail out of use. Its memory stays until frames and regions let go of it. */
void rp__rail_retire(struct rp__rail *rail, const char *reason);
/* Frees a retired rail if nothing needs it any more. */
rp_status rp__rail_close(struct rp__rail *rail);
/* Releases idle chunks of the pool, and says whether more may follow. */
bool rp__rail_trim(struct rp__rail *rail);
bool rp__rail_has_active_port(const struct rp__rail *rail);

/* Handles one batch of completions, and says whether there were any. If it was asked to arm and
 * there were none, the CQ's descriptor will wake the service thread. */
bool rp__rail_poll(struct rp__rail *rail, bool arm);
/* Its second half, for the result of a poll of the rail's CQ. */
bool rp__rail_handle(struct rp__rail *rail, const rp_wc *wcs, int count);
/* Gives a slot's buffer back to the SRQ, or to the pool if the SRQ has enough. */
void rp__rail_repost(struct rp__rail *rail, uint32_t slot);
/* Takes a slot's buffer out of the rail's count; the caller returns it to the pool. */
void rp__rail_vacate(struct rp__rail *rail, uint32_t slot);

/* Reserves a channel's room and makes its QP. Not from within rp__rail_poll(). */
rp_status rp__link_create(struct rp__rail *rail, rp_channel *channel, struct rp__link **link);
/* Ends the connection. `patience_ms` is how long to wait for the device to let go. */
void rp__link_drop(struct rp__link *link, int patience_ms);
/* Destroys the dropped links that have drained, and says whether to call again soon. Not from
 * within rp__rail_poll(). */
bool rp__rail_reap(struct rp__rail *rail);

#endif
