/* Hub memory, and the registrations that zero-copy segments use. All need the hub's lock. */
#ifndef RP_MSG_REGION_H
#define RP_MSG_REGION_H

#include "msg/hub.h"

/* A buffer as one context addresses it. */
struct rp__pin {
    rp_sge sge;
    uint32_t rkey;
    rp_mr *temporary; /* null for hub memory */
    struct rp__hub_context *context;
};

/* Whether there are enough of these bytes, for their kind of memory, to be worth a segment. */
bool rp__memory_is_large(const rp_hub *hub, const uint8_t *data, uint32_t length);
/* Whether these bytes are worth sending by RDMA, and the context can let a peer read them. */
bool rp__memory_suits_rdma(const struct rp__hub_context *context, const uint8_t *data,
                           uint32_t length);

/* For a peer to read if `lend`, else for a read to land in. */
rp_status rp__pin(struct rp__hub_context *context, const uint8_t *data, uint32_t length, bool lend,
                  struct rp__pin *pin);
/* Harmless on a zeroed pin, which is what it leaves. */
void rp__unpin(struct rp__pin *pin);

/* Drops the registrations on a context that is being retired. */
void rp__regions_leave_context(struct rp__hub_context *context);
/* Tries again to deregister what a stopped peer was reading. True if none is left. */
bool rp__release_stuck_pins(rp_hub *hub);

#endif
