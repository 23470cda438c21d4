/* The latest events of a hub, for the application. The hub's lock guards them. */
#ifndef RP_MSG_EVENTS_H
#define RP_MSG_EVENTS_H

#include "base/wait.h"
#include "msg/call.h"

#define RP__HUB_EVENTS 64

struct rp__hub_events {
    struct rp__wait_queue waiters;
    struct rp__flag flag; /* opened by rp_hub_fd() */
    uint32_t taken;
    uint32_t raised;
    uint32_t dropped;
    uint64_t by_type[RP_HUB_DEVICE_UP + 1]; /* how many were ever raised */
    rp_hub_event ring[RP__HUB_EVENTS];
};

void rp__hub_raise(rp_hub *hub, rp_hub_event_type type, uint64_t channel_id, uint32_t device,
                   const char *format, ...) RP__PRINTF(5, 6);

#endif
