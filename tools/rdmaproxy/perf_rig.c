#include "perf_rig.h"

#include <stdlib.h>
#include <string.h>

#define CACHE_LINE 64
#define PAGE 4096
#define MAX_STEP 128
#define MAX_INLINE_WANTED 256

static rp_opcode opcode_of(const struct perf_plan *plan)
{
    /* Memory cannot wake a sleeper, so the write brings a completion with it. */
    if (plan->test == PERF_WRITE_LAT && plan->sleep)
        return RP_OP_WRITE_IMM;
    return perf_tests[plan->test].opcode;
}

static bool fetches(rp_opcode opcode)
{
    return opcode == RP_OP_READ || opcode == RP_OP_FETCH_ADD;
}

static rp_status check_device(struct perf_rig *rig)
{
    const rp_opcode opcode = opcode_of(&rig->plan);
    rp_device_info info = {.size = sizeof(info)};

    PERF_TRY(rp_device_query(rig->session->device, &info));
    rig->peers_reach_heap = info.caps & RP_CAP_REMOTE_REGISTERED;
    if (rig->plan.size > info.max_message_size)
        return rp_fail(RP_ERR_LIMIT, "a message of %u bytes is over the limit of %s, %u bytes",
                       rig->plan.size, info.name, info.max_message_size);
    if (opcode == RP_OP_FETCH_ADD && !(info.caps & RP_CAP_ATOMIC))
        return rp_fail(RP_ERR_UNSUPPORTED, "%s has no atomic operations", info.name);
    if (rig->plan.touch && rig->plan.test == PERF_SEND_BW && !(info.caps & RP_CAP_RNR_RETRY))
        return rp_fail(RP_ERR_UNSUPPORTED, "send-bw --touch relies on RNR retries, which %s lacks",
                       info.name);
    if (opcode == RP_OP_WRITE_IMM && !(info.caps & RP_CAP_IMMEDIATE))
        return rp_fail(RP_ERR_UNSUPPORTED, "%s has no immediate data to wake a sleeper", info.name);
    return RP_OK;
}

static rp_status open_buffer(const struct perf_rig *rig, struct perf_buffer *buffer,
                             uint32_t access)
{
    const size_t length = rig->flag_offset + CACHE_LINE;
    const bool remote = access & ~(uint32_t)RP_ACCESS_LOCAL_WRITE;

    if (!rig->plan.heap || (remote && !rig->peers_reach_heap && !rig->plan.moved))
        PERF_TRY(rp_mr_alloc(rig->session->pd, length, access, &buffer->mr));
    else if (posix_memalign(&buffer->heap, PAGE, length) != 0)
        return rp_fail(RP_ERR_NO_MEMORY, "cannot allocate a buffer of %zu bytes", length);
    else
        PERF_TRY(rp_mr_register(rig->session->pd, buffer->heap, length,
                                access | (rig->plan.moved ? RP_ACCESS_MOVE_PAGES : 0),
                                &buffer->mr));
    buffer->data = rp_mr_data(buffer->mr);
    /* Writing gives every page real memory, so that no test reads one shared page of zeros. */
    memset(buffer->data, 0, length);
    return RP_OK;
}

static rp_status open_buffers(struct perf_rig *rig)
{
    const struct perf_plan *plan = &rig->plan;
    const rp_opcode opcode = perf_tests[plan->test].opcode;
    const size_t slots = plan->verify || plan->touch ? (size_t)rig->busy_qps * plan->depth : 1;
    const bool both_ways = perf_plan_shape(plan) == PERF_PING_PONG;
    const bool gives = fetches(opcode) == rig->listening;
    uint32_t source_access = 0;
    uint32_t sink_access = RP_ACCESS_LOCAL_WRITE;

    if (opcode == RP_OP_READ)
        source_access = RP_ACCESS_REMOTE_READ;
    if (opcode == RP_OP_FETCH_ADD)
        source_access = RP_ACCESS_LOCAL_WRITE | RP_ACCESS_REMOTE_ATOMIC;
    if (opcode == RP_OP_WRITE)
        sink_access |= RP_ACCESS_REMOTE_WRITE;
    rig->flag_offset = (slots * plan->size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    if (both_ways || gives)
        PERF_TRY(open_buffer(rig, &rig->source, source_access));
    if (both_ways || !gives)
        PERF_TRY(open_buffer(rig, &rig->sink, sink_access));
    return RP_OK;
}

static rp_status open_queues(struct perf_rig *rig)
{
    const struct perf_plan *plan = &rig->plan;
    /* write-lat may follow each message with a flag. */
    const uint32_t send_depth = plan->test == PERF_WRITE_LAT ? 2 * plan->depth + 1 : plan->depth;
    const uint32_t recv_depth = rig->receives ? plan->depth : 1;
    /* A failure flushes every request, signalled or not. */
    const rp_cq_attr cq_attr = {.size = sizeof(cq_attr),
                                .flags = plan->single_thread ? RP_CQ_SINGLE_THREAD : 0,
                                .depth = rig->busy_qps * (send_depth + recv_depth) + plan->qps};
    rp_qp_attr qp_attr = {.size = sizeof(qp_attr),
                          .flags = plan->single_thread ? RP_QP_SINGLE_THREAD : 0,
                          .send_depth = send_depth,
                          .recv_depth = recv_depth,
                          .max_inline = plan->size <= MAX_INLINE_WANTED ? plan->size : 0};
    rp_qp_info info = {.size = sizeof(info)};

    if (plan->touch && plan->test == PERF_SEND_BW)
        qp_attr.tuning = (rp_qp_tuning){.rnr_retries = RP_RETRY_FOREVER, .rnr_delay_us = 10};
    PERF_TRY(rp_cq_create(rig->session->device, &cq_attr, &rig->cq));
    qp_attr.send_cq = rig->cq;
    for (uint32_t i = 0; i < plan->qps; i++) {
        rig->lanes[i].index = i;
        PERF_TRY(rp_qp_create(rig->session->pd, &qp_attr, &rig->lanes[i].qp));
    }
    PERF_TRY(rp_qp_query(rig->lanes[0].qp, &info));
    rig->max_inline = info.max_inline;
    return RP_OK;
}

rp_status perf_rig_post_receives(struct perf_rig *rig, const struct perf_lane *lane, uint64_t first,
                                 uint32_t count)
{
    if (rig->recvs[0].id != lane->index) {
        for (uint32_t i = 0; i < rig->step; i++)
            rig->recvs[i].id = lane->index;
    }
    if ((rig->plan.verify || rig->plan.touch) && rig->recvs[0].sge_count != 0) {
        for (uint32_t i = 0; i < count; i++)
            rig->recv_sges[i] =
                rp_mr_sge(rig->sink.mr, perf_rig_slot(rig, lane, first + i), rig->plan.size);
    }
    return rp_post_recv(lane->qp, rig->recvs, count, NULL);
}

static rp_status post_first_receives(struct perf_rig *rig)
{
    /* Credits and immediates need no buffer. */
    const bool has_data = opcode_of(&rig->plan) == RP_OP_SEND && rig->sink.mr != NULL;

    for (uint32_t i = 0; i < rig->step && has_data; i++) {
        rig->recv_sges[i] = rp_mr_sge(rig->sink.mr, 0, rig->plan.size);
        rig->recvs[i] = (rp_recv_wr){.sges = &rig->recv_sges[i], .sge_count = 1};
    }
    for (uint32_t i = 0; i < rig->plan.qps; i++) {
        const uint32_t count = i < rig->busy_qps ? rig->plan.depth : 1;

        for (uint32_t first = 0; first < count; first++)
            PERF_TRY(perf_rig_post_receives(rig, &rig->lanes[i], first, 1));
    }
    return RP_OK;
}

rp_status perf_rig_open(struct perf_rig *rig, struct perf_session *session,
                        const struct perf_plan *plan)
{
    const uint32_t step = plan->depth < 4 ? 1 : plan->depth / 4;

    *rig = (struct perf_rig){
        .plan = *plan,
        .session = session,
        .listening = session->listener != NULL,
        .receives = opcode_of(plan) == RP_OP_SEND || opcode_of(plan) == RP_OP_WRITE_IMM,
        .step = step < MAX_STEP ? step : MAX_STEP,
        .busy_qps = perf_plan_busy_qps(plan),
    };
    rig->lanes = calloc(plan->qps, sizeof(*rig->lanes));
    rig->sends = calloc(plan->batch + 1, sizeof(*rig->sends));
    rig->send_sges = calloc(plan->batch + 1, sizeof(*rig->send_sges));
    rig->recvs = calloc(rig->step, sizeof(*rig->recvs));
    rig->recv_sges = calloc(rig->step, sizeof(*rig->recv_sges));
    if (!rig->lanes || !rig->sends || !rig->send_sges || !rig->recvs || !rig->recv_sges)
        return rp_fail(RP_ERR_NO_MEMORY, "cannot allocate the requests for %u QPs", plan->qps);

    PERF_TRY(check_device(rig));
    PERF_TRY(open_buffers(rig));
    PERF_TRY(open_queues(rig));
    return rig->receives ? post_first_receives(rig) : RP_OK;
}

struct perf_target perf_rig_target(const struct perf_rig *rig)
{
    const rp_opcode opcode = opcode_of(&rig->plan);
    const struct perf_buffer *buffer = fetches(opcode) ? &rig->source : &rig->sink;

    if (opcode == RP_OP_SEND || buffer->mr == NULL)
        return (struct perf_target){0};
    return (struct perf_target){rp_mr_addr(buffer->mr), rp_mr_rkey(buffer->mr),
                                rig->plan.heap && buffer->heap == NULL};
}

static void build_sends(struct perf_rig *rig)
{
    rp_send_wr wr = {.opcode = opcode_of(&rig->plan)};
    const rp_mr *local = fetches(wr.opcode) ? rig->sink.mr : rig->source.mr;

    if (wr.opcode != RP_OP_SEND) {
        wr.remote_addr = rig->peer.addr;
        wr.rkey = rig->peer.rkey;
    }
    if (wr.opcode == RP_OP_FETCH_ADD)
        wr.operand = 1;
    if (!fetches(wr.opcode) && rig->plan.size <= rig->max_inline)
        wr.flags = RP_SEND_INLINE;
    for (uint32_t i = 0; i <= rig->plan.batch; i++) {
        rig->sends[i] = wr;
        /* The receiver of send-bw has no buffer to send from: its credits are empty. */
        if (local != NULL) {
            rig->send_sges[i] = rp_mr_sge(local, 0, rig->plan.size);
            rig->sends[i].sges = &rig->send_sges[i];
            rig->sends[i].sge_count = 1;
        }
    }
    rig->sends[rig->plan.batch].flags |= RP_SEND_SIGNALED;
}

rp_status perf_rig_connect(struct perf_rig *rig, struct perf_target peer)
{
    rig->peer = peer;
    build_sends(rig);
    for (uint32_t i = 0; i < rig->plan.qps; i++)
        PERF_TRY(perf_session_join(rig->session, rig->lanes[i].qp));
    return RP_OK;
}

static void close_buffer(struct perf_buffer *buffer)
{
    /* Memory that a stopped peer may still write to must not be reused. */
    if (rp_mr_destroy(buffer->mr) == RP_OK)
        free(buffer->heap);
}

void perf_rig_close(struct perf_rig *rig)
{
    for (uint32_t i = 0; rig->lanes != NULL && i < rig->plan.qps; i++)
        rp_qp_destroy(rig->lanes[i].qp);
    rp_cq_destroy(rig->cq);
    close_buffer(&rig->source);
    close_buffer(&rig->sink);
    free(rig->lanes);
    free(rig->sends);
    free(rig->send_sges);
    free(rig->recvs);
    free(rig->recv_sges);
    *rig = (struct perf_rig){0};
}
