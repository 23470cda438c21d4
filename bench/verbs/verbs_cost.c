/* Runs one data-path operation many times over a provider that does nothing, through libibverbs
 * directly and through rdmaproxy. bench/verbs-cost runs this under callgrind and subtracts.
 *
 * Both loops start from requests that are already filled in, and check every result. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdmaproxy/rdmaproxy.h>
#include <valgrind/callgrind.h>

#include "unit/ib/fake.h"

enum { CALLS = 1000, BATCH_MAX = 16, LENGTH = 8 };

enum call { POST_SEND, POST_DATAGRAM, POST_RECV, POST_SRQ_RECV, POLL };

struct operation {
    const char *name;
    enum call call;
    rp_opcode opcodes[2]; /* a batch alternates between these */
    uint32_t flags;
    enum ibv_wc_opcode completed;
    bool mixes_qps; /* each completion is for another QP than the last */
};

static const struct operation operations[] = {
    {"post_send", POST_SEND, .opcodes = {RP_OP_SEND, RP_OP_SEND}},
    {"post_inline", POST_SEND, .opcodes = {RP_OP_SEND, RP_OP_SEND}, .flags = RP_SEND_INLINE},
    {"post_send_imm", POST_SEND, .opcodes = {RP_OP_SEND_IMM, RP_OP_SEND_IMM}},
    {"post_write", POST_SEND, .opcodes = {RP_OP_WRITE, RP_OP_WRITE}},
    {"post_write_imm", POST_SEND, .opcodes = {RP_OP_WRITE_IMM, RP_OP_WRITE_IMM}},
    {"post_read", POST_SEND, .opcodes = {RP_OP_READ, RP_OP_READ}},
    {"post_atomic", POST_SEND, .opcodes = {RP_OP_FETCH_ADD, RP_OP_FETCH_ADD}},
    {"post_swap", POST_SEND, .opcodes = {RP_OP_COMPARE_SWAP, RP_OP_COMPARE_SWAP}},
    {"post_mixed", POST_SEND, .opcodes = {RP_OP_WRITE, RP_OP_SEND}},
    {"post_datagram", POST_DATAGRAM, .opcodes = {RP_OP_SEND, RP_OP_SEND}},
    {"post_recv", .call = POST_RECV},
    {"post_srq_recv", .call = POST_SRQ_RECV},
    {"poll_send", POLL, .completed = IBV_WC_SEND},
    {"poll_recv", POLL, .completed = IBV_WC_RECV},
    {"poll_mixed", POLL, .completed = IBV_WC_RECV, .mixes_qps = true},
    {"poll_write_imm", POLL, .completed = IBV_WC_RECV_RDMA_WITH_IMM, .flags = IBV_WC_WITH_IMM},
};

struct bench {
    rp_cq *cq;
    rp_qp *qp;
    rp_qp *datagram_qp;
    rp_ah *ah;
    rp_srq *srq;
    rp_mr *mr;
    struct ibv_cq *verbs_cq;
    struct ibv_qp *verbs_qp;
    struct ibv_srq *verbs_srq;
    const struct operation *operation;
    int batch;
};

static unsigned long provider_calls;
static struct ibv_wc completion;
static uint32_t qp_num_flip; /* turns one QP's number into the other's */

static int ignore_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    (void)qp;
    (void)wr;
    (void)bad;
    provider_calls++;
    return 0;
}

static int ignore_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    (void)qp;
    (void)wr;
    (void)bad;
    provider_calls++;
    return 0;
}

static int ignore_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    (void)srq;
    return ignore_recv(NULL, wr, bad);
}

static int always_complete(struct ibv_cq *cq, int count, struct ibv_wc *wcs)
{
    (void)cq;
    provider_calls++;
    for (int i = 0; i < count; i++) {
        completion.qp_num ^= qp_num_flip;
        wcs[i] = completion;
    }
    return count;
}

static void require(bool holds)
{
    if (holds)
        return;
    fprintf(stderr, "verbs_cost: %s\n", rp_last_error());
    exit(1);
}

/* Counts the instructions of CALLS evaluations of `call`. */
#define MEASURE(call)                         \
    do {                                      \
        CALLGRIND_TOGGLE_COLLECT;             \
        for (int n = 0; n < CALLS; n++)       \
            if (__builtin_expect(!(call), 0)) \
                require(false);               \
        CALLGRIND_TOGGLE_COLLECT;             \
    } while (0)

static void run_raw(const struct bench *bench)
{
    struct ibv_qp *const qp = bench->verbs_qp;
    struct ibv_srq *const srq = bench->verbs_srq;
    struct ibv_cq *const cq = bench->verbs_cq;
    const enum call call = bench->operation->call;
    const int batch = bench->batch;
    struct ibv_sge sge = {.length = LENGTH};
    struct ibv_send_wr sends[BATCH_MAX];
    struct ibv_recv_wr receives[BATCH_MAX];
    struct ibv_wc wcs[BATCH_MAX];
    struct ibv_send_wr *bad_send;
    struct ibv_recv_wr *bad_receive;

    for (int i = 0; i < batch; i++) {
        const bool last = i == batch - 1;
        sends[i] = (struct ibv_send_wr){.next = last ? NULL : &sends[i + 1],
                                        .sg_list = &sge,
                                        .num_sge = 1,
                                        .send_flags = IBV_SEND_SIGNALED};
        receives[i] = (struct ibv_recv_wr){
            .next = last ? NULL : &receives[i + 1], .sg_list = &sge, .num_sge = 1};
    }
    if (call < POST_RECV)
        MEASURE(ibv_post_send(qp, sends, &bad_send) == 0);
    else if (call == POST_RECV)
        MEASURE(ibv_post_recv(qp, receives, &bad_receive) == 0);
    else if (call == POST_SRQ_RECV)
        MEASURE(ibv_post_srq_recv(srq, receives, &bad_receive) == 0);
    else
        MEASURE(ibv_poll_cq(cq, batch, wcs) == batch);
}

static void run_ours(const struct bench *bench)
{
    const enum call call = bench->operation->call;
    rp_qp *const qp = call == POST_DATAGRAM ? bench->datagram_qp : bench->qp;
    rp_srq *const srq = bench->srq;
    rp_cq *const cq = bench->cq;
    const int batch = bench->batch;
    const rp_sge sge = rp_mr_sge(bench->mr, 0, LENGTH);
    rp_send_wr sends[BATCH_MAX];
    rp_recv_wr receives[BATCH_MAX];
    rp_wc wcs[BATCH_MAX];

    for (int i = 0; i < batch; i++) {
        sends[i] = (rp_send_wr){.sges = &sge,
                                .sge_count = 1,
                                .opcode = bench->operation->opcodes[i % 2],
                                .flags = RP_SEND_SIGNALED | bench->operation->flags,
                                .ah = call == POST_DATAGRAM ? bench->ah : NULL};
        receives[i] = (rp_recv_wr){.sges = &sge, .sge_count = 1};
    }
    if (call < POST_RECV)
        MEASURE(rp_post_send(qp, sends, (uint32_t)batch, NULL) == RP_OK);
    else if (call == POST_RECV)
        MEASURE(rp_post_recv(qp, receives, (uint32_t)batch, NULL) == RP_OK);
    else if (call == POST_SRQ_RECV)
        MEASURE(rp_post_srq_recv(srq, receives, (uint32_t)batch, NULL) == RP_OK);
    else
        MEASURE(rp_cq_poll(cq, wcs, batch) == batch);
}

/* The first run warms up, as a thread has to earn a lock's bias. */
static void measure(const struct bench *bench, const char *mode, bool ours)
{
    void (*const run)(const struct bench *) = ours ? run_ours : run_raw;
    char label[128];

    completion = (struct ibv_wc){.opcode = bench->operation->completed,
                                 .byte_len = LENGTH,
                                 .wc_flags = bench->operation->flags,
                                 .qp_num = bench->verbs_qp->qp_num};
    qp_num_flip =
        bench->operation->mixes_qps ? completion.qp_num ^ rp_qp_num(bench->datagram_qp) : 0;
    run(bench);
    provider_calls = 0;
    const int allocations = fake_read(&fake.allocations);
    CALLGRIND_ZERO_STATS;
    run(bench);
    snprintf(label, sizeof label, "%s %s %s %d %d %lu %d", ours ? "ours" : "raw", mode,
             bench->operation->name, bench->batch, CALLS, provider_calls,
             fake_read(&fake.allocations) - allocations);
    CALLGRIND_DUMP_STATS_AT(label);
}

static void measure_mode(rp_pd *pd, bool single_thread)
{
    const char *mode = single_thread ? "single-thread" : "thread-safe";
    const rp_cq_attr cq_attr = {.size = sizeof cq_attr,
                                .flags = single_thread ? RP_CQ_SINGLE_THREAD : 0};
    rp_qp_attr qp_attr = {.size = sizeof qp_attr, .flags = single_thread ? RP_QP_SINGLE_THREAD : 0};
    const rp_ah_attr peer = {.size = sizeof peer, .gid.bytes = {[10] = 0xff, 0xff, 10, 0, 0, 2}};
    struct bench bench;

    require(rp_cq_create(rp_pd_device(pd), &cq_attr, &bench.cq) == RP_OK);
    qp_attr.send_cq = bench.cq;
    qp_attr.type = RP_QP_UD;
    require(rp_qp_create(pd, &qp_attr, &bench.datagram_qp) == RP_OK);
    qp_attr.type = RP_QP_RC;
    require(rp_qp_create(pd, &qp_attr, &bench.qp) == RP_OK);
    require(rp_connect(bench.qp, "10.0.0.2:1", NULL) == RP_OK);
    require(rp_ah_create(pd, &peer, &bench.ah) == RP_OK);
    require(rp_srq_create(pd, NULL, &bench.srq) == RP_OK);
    require(rp_mr_alloc(pd, LENGTH, RP_ACCESS_LOCAL_WRITE, &bench.mr) == RP_OK);
    bench.verbs_srq = &fake.srq->verbs;
    bench.verbs_cq = &fake.cq->verbs;
    bench.verbs_qp = &fake.qp->verbs;
    for (size_t i = 0; i < sizeof operations / sizeof operations[0]; i++) {
        bench.operation = &operations[i];
        for (bench.batch = 1; bench.batch <= BATCH_MAX; bench.batch *= 4) {
            measure(&bench, mode, false);
            measure(&bench, mode, true);
        }
    }
    require(rp_qp_destroy(bench.qp) == RP_OK && rp_qp_destroy(bench.datagram_qp) == RP_OK);
    require(rp_ah_destroy(bench.ah) == RP_OK && rp_srq_destroy(bench.srq) == RP_OK);
    require(rp_cq_destroy(bench.cq) == RP_OK && rp_mr_destroy(bench.mr) == RP_OK);
}

int main(void)
{
    rp_device *device = NULL;
    rp_pd *pd = NULL;

    fake_reset();
    require(rp_device_open("fake0", NULL, &device) == RP_OK && rp_pd_create(device, &pd) == RP_OK);
    fake.context->ops.post_send = ignore_send;
    fake.context->ops.post_recv = ignore_recv;
    fake.context->ops.post_srq_recv = ignore_srq_recv;
    fake.context->ops.poll_cq = always_complete;
    measure_mode(pd, false);
    measure_mode(pd, true);
    require(rp_pd_destroy(pd) == RP_OK && rp_device_close(device) == RP_OK);
    return 0;
}
