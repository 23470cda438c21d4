/* The rpc test: an echo over many channels of one hub, each with one request in flight. */
#ifndef RP_TOOLS_PERF_RPC_H
#define RP_TOOLS_PERF_RPC_H

#include "perf_hub.h"

/* The listener accepts, and the client connects to `path`. Close even if this fails. */
rp_status perf_rpc_connect(struct perf_hub *side, const char *path);
rp_status perf_rpc_run(struct perf_hub *side, uint64_t count);
void perf_rpc_close(struct perf_hub *side);

#endif
