/* One side of a test, whether it runs on QPs or on a hub. */
#ifndef RP_TOOLS_PERF_SIDE_H
#define RP_TOOLS_PERF_SIDE_H

#include "perf_hub.h"
#include "perf_rig.h"

struct perf_side {
    enum { PERF_CLOSED, PERF_ON_QPS, PERF_ON_HUB } kind;
    union {
        struct perf_rig rig;
        struct perf_hub hub;
    };
};

/* Close the side even if this fails. `target` is what the other side needs in order to connect. */
rp_status perf_side_open(struct perf_side *side, struct perf_session *session,
                         const struct perf_plan *plan, struct perf_target *target);
rp_status perf_side_connect(struct perf_side *side, struct perf_target peer);
void perf_side_close(struct perf_side *side);

/* A pass is `count` operations, up to the limit. Both sides begin it and run it, which is the part
 * that is timed, and then the listener ends it. A latency test's client may run it in pieces. */
uint64_t perf_side_pass_limit(const struct perf_side *side);
void perf_side_begin(struct perf_side *side, uint64_t count);
rp_status perf_side_run(struct perf_side *side, uint64_t count);
rp_status perf_side_end(struct perf_side *side);

/* The CPU time that all the threads of this process have used. */
uint64_t perf_cpu_ns(void);

#endif
