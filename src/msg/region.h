/* Hub memory, and the registrations that zero-copy segments use. The hub's lock guards both. */
#ifndef RP_MSG_REGION_H
#define RP_MSG_REGION_H

#include "msg/context.h"

struct rp__region;

/* One segment's buffer, as one device addresses it. A buffer outside hub memory has to be
 * registered first and deregistered afterwards. Each is a job, which ends by calling
 * `changed(channel)`. */
struct rp__pin {
    rp_sge sge;
    uint32_t rkey;
    struct rp__registration *registration; /* null if there is no job, and none to come */
    rp_channel *channel;
    void (*changed)(rp_channel *channel);
    /* A call that waits for the segment will run the jobs, which spares a hand-off to the worker.
     */
    bool has_helper;
};

struct rp__region *rp__region_find(const rp_hub *hub, const void *data);
void rp__region_release(struct rp__region *region);

/* Finds the hub memory that a transfer's buffer starts in, if any, and keeps it from being freed
 * until rp__region_put(), which takes null too. */
RP__INLINE struct rp__region *rp__region_get(const rp_hub *hub, const void *data)
{
    return hub->memory.tree != NULL ? rp__region_find(hub, data) : NULL;
}

RP__INLINE void rp__region_put(struct rp__region *region)
{
    if (region != NULL)
        rp__region_release(region);
}

/* Bytes of a transfer's buffer, with what rp__region_get() gave for it. */
struct rp__bytes {
    struct rp__region *region;
    const uint8_t *data;
    uint32_t length;
};

/* Whether there are enough of these bytes, for their kind of memory, to be worth a segment. */
bool rp__bytes_are_large(const rp_hub *hub, struct rp__bytes bytes);
/* Whether these bytes are worth sending by RDMA, and the device can let a peer read them. */
bool rp__bytes_suit_rdma(const struct rp__hub_context *context, struct rp__bytes bytes);

/* Whether a read may land in these bytes of a caller's. Through the proxy, other memory than
 * rp_hub_alloc()'s is copied anyway, and frames leave it free while the daemon is stopped. */
bool rp__bytes_suit_landing(const struct rp__hub_context *context, struct rp__bytes bytes);

/* Makes the bytes ready for a peer to read if `lend`, else for a read to land in. After
 * RP_ERR_AGAIN, call it again with the same arguments when the pin has changed. */
rp_status rp__pin(struct rp__pin *pin, struct rp__hub_context *context, struct rp__bytes bytes,
                  bool lend);
/* Starts to undo rp__pin(), whatever that gave. Harmless on a pin that is not in use. */
void rp__unpin(struct rp__pin *pin);
/* Likewise, and the pin hears no more of it. With `later`, a list of jobs, the deregistration is
 * put there. */
void rp__pin_abandon(struct rp__pin *pin, struct rp__list *later);
/* Runs the pin's job in the calling thread if that is waiting for it, and says whether it did. */
bool rp__pin_help(struct rp__pin *pin, struct rp__call *call);

/* Drops the registrations on a context that is being retired. */
void rp__regions_leave(const struct rp__hub_context *context);

#endif
