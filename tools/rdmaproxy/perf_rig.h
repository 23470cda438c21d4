/* One side's QPs, buffers and prebuilt requests for one plan. */
#ifndef RP_TOOLS_PERF_RIG_H
#define RP_TOOLS_PERF_RIG_H

#include "perf_session.h"

/* A QP. The numbers count messages since it was connected. */
struct perf_lane {
    rp_qp *qp;
    uint32_t index;
    uint64_t start; /* the present pass goes from here */
    uint64_t goal;  /* to here */
    uint64_t posted;
    uint64_t signalled;
    uint64_t completed;
    uint64_t credited; /* sends that the receiver has taken */
    uint64_t received;
    uint64_t reposted; /* under --touch, also how many have been read */
};

/* Every message uses the same bytes, except under --verify and --touch: then each in flight has
 * a slot. */
struct perf_buffer {
    rp_mr *mr;
    uint8_t *data;
    void *heap;
};

struct perf_rig {
    struct perf_plan plan;
    struct perf_session *session;
    bool listening;
    bool receives; /* this side keeps receives posted */
    uint32_t step; /* how many requests share a signal, a repost or a credit */
    uint32_t busy_qps;
    uint32_t max_inline;
    bool peers_reach_heap;
    rp_cq *cq;
    struct perf_lane *lanes;
    struct perf_buffer source;
    struct perf_buffer sink;
    size_t flag_offset; /* of a spare cache line after the slots of each buffer */
    struct perf_target peer;
    /* `batch` unsignalled requests and then a signalled one, so any batch is a slice of this. */
    rp_send_wr *sends;
    rp_sge *send_sges;
    rp_recv_wr *recvs; /* `step` of them */
    rp_sge *recv_sges;
    uint64_t idle_polls;
    uint64_t idle_since_ns;
};

/* Close the rig even if this fails. */
rp_status perf_rig_open(struct perf_rig *rig, struct perf_session *session,
                        const struct perf_plan *plan);
struct perf_target perf_rig_target(const struct perf_rig *rig);
rp_status perf_rig_connect(struct perf_rig *rig, struct perf_target peer);
void perf_rig_close(struct perf_rig *rig);

/* Posts `count` receives, at most `step`, for the messages numbered from `first`. */
rp_status perf_rig_post_receives(struct perf_rig *rig, const struct perf_lane *lane, uint64_t first,
                                 uint32_t count);

static inline size_t perf_rig_slot(const struct perf_rig *rig, const struct perf_lane *lane,
                                   uint64_t message)
{
    if (!rig->plan.verify && !rig->plan.touch)
        return 0;
    return ((size_t)lane->index * rig->plan.depth + message % rig->plan.depth) * rig->plan.size;
}

/* The steps of a pass, as perf_side.h describes them. */
uint64_t perf_pass_limit(const struct perf_rig *rig);
void perf_pass_begin(struct perf_rig *rig, uint64_t count);
rp_status perf_pass_run(struct perf_rig *rig, uint64_t count);
rp_status perf_pass_end(struct perf_rig *rig);

#endif
