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

enum operation {
    POST_SEND,
    POST_WRITE,
    POST_ATOMIC,
    POST_RECV,
    POLL_SEND,
    POLL_RECV,
    POLL_MIXED, /* receives, each for another QP than the last */
    OPERATION_COUNT,
};

static const char *const operation_names[OPERATION_COUNT] = {
    "post_send", "post_write", "post_atomic", "post_recv", "poll_send", "poll_recv", "poll_mixed"};
static const rp_opcode our_opcodes[OPERATION_COUNT] = {RP_OP_SEND, RP_OP_WRITE, RP_OP_FETCH_ADD};
static const enum ibv_wr_opcode raw_opcodes[OPERATION_COUNT] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE,
                                                                IBV_WR_ATOMIC_FETCH_AND_ADD};

struct bench {
    rp_cq *cq;
    rp_qp *qp;
    rp_qp *other;
    struct ibv_cq *verbs_cq;
    struct ibv_qp *verbs_qp;
    enum operation operation;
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
    struct ibv_cq *const cq = bench->verbs_cq;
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
                                        .opcode = raw_opcodes[bench->operation],
                                        .send_flags = IBV_SEND_SIGNALED};
        receives[i] = (struct ibv_recv_wr){
            .next = last ? NULL : &receives[i + 1], .sg_list = &sge, .num_sge = 1};
    }
    if (bench->operation < POST_RECV)
        MEASURE(ibv_post_send(qp, sends, &bad_send) == 0);
    else if (bench->operation == POST_RECV)
        MEASURE(ibv_post_recv(qp, receives, &bad_receive) == 0);
    else
        MEASURE(ibv_poll_cq(cq, batch, wcs) == batch);
}

static void run_ours(const struct bench *bench)
{
    rp_qp *const qp = bench->qp;
    rp_cq *const cq = bench->cq;
    const int batch = bench->batch;
    const rp_sge sge = {.length = LENGTH};
    rp_send_wr sends[BATCH_MAX];
    rp_recv_wr receives[BATCH_MAX];
    rp_wc wcs[BATCH_MAX];

    for (int i = 0; i < batch; i++) {
        sends[i] = (rp_send_wr){.sges = &sge,
                                .sge_count = 1,
                                .opcode = our_opcodes[bench->operation],
                                .flags = RP_SEND_SIGNALED};
        receives[i] = (rp_recv_wr){.sges = &sge, .sge_count = 1};
    }
    if (bench->operation < POST_RECV)
        MEASURE(rp_post_send(qp, sends, (uint32_t)batch, NULL) == RP_OK);
    else if (bench->operation == POST_RECV)
        MEASURE(rp_post_recv(qp, receives, (uint32_t)batch, NULL) == RP_OK);
    else
        MEASURE(rp_cq_poll(cq, wcs, batch) == batch);
}

/* The first run warms up, as a thread has to earn a lock's bias. */
static void measure(const struct bench *bench, const char *mode, bool ours)
{
    void (*const run)(const struct bench *) = ours ? run_ours : run_raw;
    char label[128];

    completion =
        (struct ibv_wc){.opcode = bench->operation >= POLL_RECV ? IBV_WC_RECV : IBV_WC_SEND,
                        .byte_len = LENGTH,
                        .qp_num = bench->verbs_qp->qp_num};
    qp_num_flip = bench->operation == POLL_MIXED ? completion.qp_num ^ rp_qp_num(bench->other) : 0;
    run(bench);
    provider_calls = 0;
    const int allocations = fake_read(&fake.allocations);
    CALLGRIND_ZERO_STATS;
    run(bench);
    snprintf(label, sizeof label, "%s %s %s %d %d %lu %d", ours ? "ours" : "raw", mode,
             operation_names[bench->operation], bench->batch, CALLS, provider_calls,
             fake_read(&fake.allocations) - allocations);
    CALLGRIND_DUMP_STATS_AT(label);
}

static void measure_mode(rp_pd *pd, bool single_thread)
{
    const char *mode = single_thread ? "single-thread" : "thread-safe";
    const rp_cq_attr cq_attr = {.size = sizeof cq_attr,
                                .flags = single_thread ? RP_CQ_SINGLE_THREAD : 0};
    rp_qp_attr qp_attr = {.size = sizeof qp_attr, .flags = single_thread ? RP_QP_SINGLE_THREAD : 0};
    struct bench bench;

    require(rp_cq_create(rp_pd_device(pd), &cq_attr, &bench.cq) == RP_OK);
    qp_attr.send_cq = bench.cq;
    require(rp_qp_create(pd, &qp_attr, &bench.other) == RP_OK);
    require(rp_qp_create(pd, &qp_attr, &bench.qp) == RP_OK);
    require(rp_connect(bench.qp, "10.0.0.2:1", NULL) == RP_OK);
    bench.verbs_cq = &fake.cq->verbs;
    bench.verbs_qp = &fake.qp->verbs;
    for (bench.operation = 0; bench.operation < OPERATION_COUNT; bench.operation++) {
        for (bench.batch = 1; bench.batch <= BATCH_MAX; bench.batch *= 4) {
            measure(&bench, mode, false);
            measure(&bench, mode, true);
        }
    }
    require(rp_qp_destroy(bench.qp) == RP_OK && rp_qp_destroy(bench.other) == RP_OK);
    require(rp_cq_destroy(bench.cq) == RP_OK);
}

int main(void)
{
    rp_device *device = NULL;
    rp_pd *pd = NULL;

    fake_reset();
    require(rp_device_open("fake0", NULL, &device) == RP_OK && rp_pd_create(device, &pd) == RP_OK);
    fake.context->ops.post_send = ignore_send;
    fake.context->ops.post_recv = ignore_recv;
    fake.context->ops.poll_cq = always_complete;
    measure_mode(pd, false);
    measure_mode(pd, true);
    require(rp_pd_destroy(pd) == RP_OK && rp_device_close(device) == RP_OK);
    return 0;
}
