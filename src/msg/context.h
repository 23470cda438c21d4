/* A device context: one opening of one of a hub's devices, with the CQ and the buffer pool that its
 * channels share. The hub's lock guards the counts and flags; the rest is fixed once it is open. */
#ifndef RP_MSG_CONTEXT_H
#define RP_MSG_CONTEXT_H

#include <rdmaproxy/cq.h>
#include <rdmaproxy/device.h>

#include "mem/pool.h"
#include "msg/hub.h"
#include "msg/wire.h"

#define RP__POLL_BATCH 16
#define RP__SIGNAL_INTERVAL 16
#define RP__TIDY_INTERVAL_NS RP__NS_PER_S

struct rp__hub_context {
    rp_cq *cq;
    rp_pool *pool;
    rp_hub *hub;
    int batch; /* 1 after an empty poll, so that the next message is handed up at once */
    bool is_software;
    bool is_tcp;
    bool is_proxied; /* control calls wait for a daemon, so no call with a timeout makes them */
    bool cq_grows;   /* as connections join; else it starts at its full size */
    bool broken;     /* the hub's thread is to retire it */
    bool retired;
    uint64_t caps;
    uint32_t index;
    uint32_t connections; /* including those that are closing */
    uint32_t connections_max;
    uint32_t dials; /* connection requests that have no answer yet */
    uint32_t users; /* whatever else keeps a retired context open */
    rp_device *device;
    rp_pd *pd;
    struct rp__hub_device *owner;
    struct rp__watch cq_watch;
    struct rp__list retired_node;
};

static inline uint32_t rp__receive_depth(const rp_hub *hub)
{
    return hub->attr.window + RP__CONTROL_SLOTS;
}

/* More than the signalling interval, so that a full queue always has a completion coming. */
static inline uint32_t rp__data_slots(const rp_hub *hub)
{
    return hub->attr.window + RP__SIGNAL_INTERVAL;
}

/* Data frames, control frames and one read. */
static inline uint32_t rp__send_depth(const rp_hub *hub)
{
    return rp__data_slots(hub) + RP__CONTROL_SLOTS + 1;
}

/* Without the lock. With `may_shrink` it lowers the hub's max_channels to what the device holds. */
rp_status rp__context_open(rp_hub *hub, uint32_t index, bool may_shrink,
                           struct rp__hub_context **context);
/* Without the lock. After a failure it can be repeated. */
rp_status rp__context_close(struct rp__hub_context *context);
/* Without the lock. */
bool rp__context_has_active_port(const struct rp__hub_context *context);
/* Without the lock, on the device's worker: makes the CQ large enough for so many connections. */
rp_status rp__context_grow_cq(struct rp__hub_context *context, uint32_t connections);
/* Without the lock: grows the pool until one channel could fill its send queue from it. */
rp_status rp__context_grow_pool(struct rp__hub_context *context);

/* Releases the lock to free idle chunks of the pool, and says whether more may follow. */
bool rp__context_trim(struct rp__hub_context *context);
/* Whether nothing uses the context or any buffer of its pool. */
bool rp__context_is_unused(const struct rp__hub_context *context);
/* Counts a user out. */
void rp__context_put(struct rp__hub_context *context);
/* Asks for the device's maintenance, because something may have fallen idle. */
void rp__context_tidy(struct rp__hub_context *context);
void rp__context_mark_broken(struct rp__hub_context *context) RP__COLD;
/* The first device that is not lost, with a user counted in; else null, with the message set. */
struct rp__hub_context *rp__context_get_any(const rp_hub *hub);

#endif
