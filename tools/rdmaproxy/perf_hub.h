/* One side of a test on a channel or a stream. Each is used by plain blocking calls, except in
 * the rpc test. */
#ifndef RP_TOOLS_PERF_HUB_H
#define RP_TOOLS_PERF_HUB_H

#include "perf_session.h"

struct perf_hub {
    struct perf_plan plan;
    struct perf_session *session;
    int timeout_ms;
    rp_hub *hub;
    rp_acceptor *acceptor; /* null on the client */
    rp_channel *channel;
    rp_stream *stream;
    struct perf_rpc *rpc;
    uint8_t *source;
    uint8_t *sink;
    uint64_t sent;
    uint64_t received;
};

/* Close it even if this fails. The listener's target holds a port, in place of an address. */
rp_status perf_hub_open(struct perf_hub *side, struct perf_session *session,
                        const struct perf_plan *plan, struct perf_target *target);
rp_status perf_hub_connect(struct perf_hub *side, struct perf_target peer);
rp_status perf_hub_run(struct perf_hub *side, uint64_t count);
void perf_hub_close(struct perf_hub *side);

#endif
