/* Many threads on the same objects. The thread sanitizer is the judge that matters here. */
#include <pthread.h>

#include "session.h"

#define THREADS 4U
#define MESSAGES 1500U
#define WINDOW 64U

struct worker {
    void *shared;
    uint32_t index;
};

static void run_threads(void *(*run)(void *), void *shared, uint32_t count)
{
    pthread_t threads[2 * THREADS];
    struct worker workers[2 * THREADS];
    for (uint32_t i = 0; i < count; i++) {
        workers[i] = (struct worker){shared, i};
        expect(pthread_create(&threads[i], NULL, run, &workers[i]) == 0);
    }
    for (uint32_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

struct traffic {
    struct end senders[2];
    struct end receivers[2];
    atomic_uint sent;
    atomic_uint received;
    atomic_uchar seen[THREADS * MESSAGES];
};

static void reap_sends(struct traffic *traffic, int timeout_ms)
{
    rp_wc wcs[8];
    const int count = expect_ok(rp_cq_wait(traffic->senders[0].send_cq, wcs, 8, timeout_ms));
    for (int i = 0; i < count; i++)
        expect_equal(wcs[i].status, RP_WC_SUCCESS);
    atomic_fetch_add_explicit(&traffic->sent, (unsigned)count, memory_order_relaxed);
}

static void send_share(struct traffic *traffic, uint32_t index)
{
    for (uint32_t i = 0; i < MESSAGES; i++) {
        const rp_send_wr wr = {
            .opcode = RP_OP_SEND_IMM, .flags = RP_SEND_SIGNALED, .imm = index * MESSAGES + i};
        rp_status status;
        while ((status = rp_post_send(traffic->senders[i % 2].qp, &wr, 1, NULL)) ==
               RP_ERR_QUEUE_FULL)
            reap_sends(traffic, 1);
        expect_ok(status);
    }
    while (atomic_load_explicit(&traffic->sent, memory_order_relaxed) < THREADS * MESSAGES)
        reap_sends(traffic, 1);
}

static void receive_share(struct traffic *traffic)
{
    while (atomic_load_explicit(&traffic->received, memory_order_relaxed) < THREADS * MESSAGES) {
        rp_wc wc;
        if (expect_ok(rp_cq_wait(traffic->receivers[0].recv_cq, &wc, 1, 1)) == 0)
            continue;
        expect(wc.status == RP_WC_SUCCESS && wc.imm < THREADS * MESSAGES);
        expect_equal(atomic_exchange_explicit(&traffic->seen[wc.imm], 1, memory_order_relaxed), 0);
        const struct end *end = &traffic->receivers[wc.id];
        const rp_recv_wr wr = {.id = wc.id};
        expect_ok(end->srq != NULL ? rp_post_srq_recv(end->srq, &wr, 1, NULL)
                                   : rp_post_recv(end->qp, &wr, 1, NULL));
        atomic_fetch_add_explicit(&traffic->received, 1, memory_order_relaxed);
    }
}

static void *carry_traffic(void *argument)
{
    const struct worker *worker = argument;
    if (worker->index < THREADS)
        send_share(worker->shared, worker->index);
    else
        receive_share(worker->shared);
    return NULL;
}

/* Every message must arrive exactly once. */
static void share_queues(bool with_srq)
{
    static struct traffic traffic;
    memset(&traffic, 0, sizeof traffic);
    rp_pd *pd = pd_create(side_here());
    const rp_qp_attr sender = {.send_cq = cq_create(side_here(), 0),
                               .send_depth = WINDOW,
                               .tuning.rnr_retries = RP_RETRY_FOREVER};
    rp_qp_attr receiver = {.recv_cq = cq_create(side_here(), 0), .tuning.rnr_delay_us = 100};
    if (with_srq) {
        expect_ok(rp_srq_create(pd, NULL, &receiver.srq));
        keep(KEPT_SRQ, receiver.srq);
    }
    for (size_t i = 0; i < 2; i++) {
        traffic.senders[i] = end_create(side_here(), pd, sender);
        traffic.receivers[i] = end_create(side_here(), pd, receiver);
        ends_connect(&traffic.senders[i], &traffic.receivers[i]);
        for (uint32_t posted = 0; posted < WINDOW; posted++)
            expect_ok(end_post_receive(&traffic.receivers[i], i, NULL, 0));
    }
    run_threads(carry_traffic, &traffic, 2 * THREADS);
    expect_equal(traffic.sent, THREADS * MESSAGES);
    expect_equal(traffic.received, THREADS * MESSAGES);
    expect_idle(&traffic.receivers[0]);
}

static void shared_qps_and_cqs(void)
{
    share_queues(false);
}

static void shared_srq(void)
{
    share_queues(true);
}

static void *churn_sessions(void *argument)
{
    const struct worker *worker = argument;
    rp_listener *listener = worker->shared;
    for (uint32_t i = 0; i < 8; i++) {
        struct session session = {.device = side_here()->device, .random = worker->index * 100 + i};
        rp_request *request;
        if (worker->index < THREADS) {
            if (i % 4 == 3)
                session.device = NULL;
            expect_ok(session_call(&session, rp_listener_address(listener), 4));
        } else {
            expect_ok(rp_listener_wait(listener, &request, PATIENCE_MS));
            expect_ok(session_answer(&session, request, 4));
        }
        expect_ok(session_close(&session));
    }
    return NULL;
}

static void shared_device_and_listener(void)
{
    char address[RP_ADDRESS_MAX];
    run_threads(churn_sessions, side_listen(side_here(), address), 2 * THREADS);
}

static void stream_until_flushed(const struct pair *pair)
{
    struct work work = pair_work(pair, 1, 0, PAIR_SIZE);
    work.wr.sges = work.sges;
    for (rp_wc wc = {0}; wc.status != RP_WC_FLUSH_ERR;) {
        expect_equal(wc.status, RP_WC_SUCCESS);
        expect_ok(rp_post_send(pair->requester.qp, &work.wr, 1, NULL));
        expect_equal(rp_cq_wait(pair->requester.send_cq, &wc, 1, PATIENCE_MS), 1);
    }
}

static void meddle(const struct end *end)
{
    for (uint32_t i = 0; i < 100; i++) {
        char text[2048];
        rp_mr *mr;
        expect_ok(rp_mr_alloc(end->pd, KIB, ACCESS_ALL, &mr));
        expect_ok(rp_cq_resize(end->send_cq, 300 + i % 2 * 1000));
        expect_ok(rp_cq_fd(end->send_cq));
        expect_ok(rp_cq_arm(end->send_cq, RP_ARM_ANY));
        expect_ok(rp_qp_dump(end->qp, text, sizeof text));
        expect_ok(rp_device_counters(side_here()->device, NULL, 0));
        expect_equal(end_query(end).state, RP_QP_RTS);
        expect_ok(rp_mr_destroy(mr));
    }
    expect_ok(end_drain(end));
}

static void *stream_or_meddle(void *argument)
{
    const struct worker *worker = argument;
    const struct pair *pair = worker->shared;
    if (worker->index == 0)
        meddle(&pair->requester);
    else
        stream_until_flushed(pair);
    return NULL;
}

static void control_calls_during_traffic(void)
{
    const struct variant variants[] = {{RP_OP_WRITE, MEMORY_ALLOCATED, MEMORY_ALLOCATED},
                                       {RP_OP_WRITE, MEMORY_HEAP, MEMORY_HEAP}};
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        struct pair pair = PLAIN_PAIR(&variants[i]);
        run_threads(stream_or_meddle, &pair, (uint32_t)(2 + i));
        expect_idle(&pair.requester);
    }
}

const struct abuse_case thread_cases[] = {
    CASE(shared_qps_and_cqs),
    CASE(shared_srq),
    CASE(shared_device_and_listener),
    CASE(control_calls_during_traffic),
    {0},
};
