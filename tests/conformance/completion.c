/* Polling, waiting, resizing and overrunning a CQ. */
#include <pthread.h>

#include "conformance.h"

static void send_some(const struct pair *pair, uint64_t first, uint64_t count)
{
    for (uint64_t id = first; id < first + count; id++) {
        post_send(&pair->requester, pair_prepare(pair, id, 0, SMALL));
        expect_sent(&pair->requester, id, RP_WC_SUCCESS);
    }
}

static void expect_ids(const rp_wc *wcs, uint64_t first, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++) {
        expect_equal(wcs[i].status, RP_WC_SUCCESS);
        expect_equal(wcs[i].id, first + i);
    }
}

static void attributes(const struct variant *variant)
{
    (void)variant;
    rp_cq_attr attr = {.size = sizeof attr, .depth = 100, .vector = 1000, .context = &attr};
    rp_cq *cq;
    expect_ok(rp_cq_create(side_here()->device, &attr, &cq));
    keep(KEPT_CQ, cq);
    expect(rp_cq_depth(cq) >= 100 && rp_cq_context(cq) == &attr);
    expect(rp_cq_depth(cq_create(side_here(), 0)) >= 4096);
    attr.depth = side_here()->info.max_cq_depth + 1;
    expect_status(rp_cq_create(side_here()->device, &attr, &cq), RP_ERR_LIMIT);
}

static void polling_alone_suffices(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    const int64_t deadline = now_ms() + PATIENCE_MS;
    rp_wc wc;
    post_send(&pair.requester, pair_prepare(&pair, 1, 0, PAIR_SIZE));
    while (expect_ok(rp_cq_poll(pair.requester.send_cq, &wc, 1)) == 0) {
        expect(now_ms() < deadline);
        sleep_us(100);
    }
    expect_ids(&wc, 1, 1);
    expect_arrival(&pair, 1, 0, PAIR_SIZE);
}

static void wait_times_out(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    const int64_t start = now_ms();
    rp_wc wc;
    expect_equal(rp_cq_wait(pair.requester.send_cq, &wc, 1, 0), 0);
    expect_equal(rp_cq_wait(pair.requester.send_cq, &wc, 1, 20), 0);
    expect(now_ms() - start >= 20);
}

struct late_sends {
    struct end end;
    struct work work;
    uint32_t count;
};

static int send_late(void *args)
{
    struct late_sends *call = args;
    call->work.wr.sges = call->work.sges;
    for (uint32_t i = 0; i < call->count; i++) {
        sleep_us(QUIET_MS * 1000);
        expect_ok(rp_post_send(call->end.qp, &call->work.wr, 1, NULL));
    }
    return 0;
}

static void wait_wakes(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .responder_here = true);
    struct late_sends call = {pair.requester, pair_prepare(&pair, 1, 0, PAIR_SIZE), 1};
    rp_wc wcs[4];
    side_start(side_peer(), send_late, &call, sizeof call);
    expect_equal(rp_cq_wait(pair.responder.recv_cq, wcs, 4, RP_FOREVER), 1);
    expect_ids(wcs, 1, 1);
    side_finish(side_peer(), &call, sizeof call);
}

static void wait_many(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .responder_here = true);
    struct late_sends call = {pair.requester, pair_work(&pair, 0, 0, SMALL), 3};
    rp_cq *cq = pair.responder.recv_cq;
    rp_wc wcs[8];
    call.work.wr.flags = 0;
    for (uint64_t id = 0; id < 3; id++)
        pair_prepare(&pair, id, 0, SMALL);
    side_start(side_peer(), send_late, &call, sizeof call);
    expect_equal(rp_cq_wait_many(cq, wcs, 3, 8, PATIENCE_MS), 3);
    expect_ids(wcs, 0, 3);
    side_finish(side_peer(), &call, sizeof call);

    send_some(&pair, 3, 5);
    expect_equal(rp_cq_wait_many(cq, wcs, 3, 3, PATIENCE_MS), 3);
    expect_equal(rp_cq_wait_many(cq, wcs + 3, 4, 5, 20 * QUIET_MS), 2);
    expect_ids(wcs, 3, 5);
}

static void *wait_for_one(void *argument)
{
    rp_wc wc;
    return rp_cq_wait(argument, &wc, 1, PATIENCE_MS) == 1 ? argument : NULL;
}

static void every_waiter_wakes(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .responder_here = true);
    const int64_t start = now_ms();
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        expect(pthread_create(&threads[i], NULL, wait_for_one, pair.responder.recv_cq) == 0);
    sleep_us(QUIET_MS * 1000);
    send_some(&pair, 0, COUNT_OF(threads));
    size_t woken = 0;
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result = NULL;
        pthread_join(threads[i], &result);
        woken += result != NULL;
    }
    expect_equal(woken, COUNT_OF(threads));
    expect(now_ms() - start < PATIENCE_MS);
}

/* Sends and receives of many QPs meet in one CQ, each queue in its own order. */
static void shared_by_many_qps(const struct variant *variant)
{
    enum { QPS = 6, ROUNDS = 3, TOTAL = 2 * QPS * ROUNDS };
    rp_cq *cq = cq_create(side_here(), TOTAL);
    const rp_qp_attr attr = {.send_cq = cq, .recv_cq = cq};
    struct pair pairs[QPS];
    for (size_t i = 0; i < QPS; i++)
        pairs[i] = PAIR(variant, .requester = attr);
    for (uint64_t id = 0; id < QPS * ROUNDS; id++) {
        const struct pair *pair = &pairs[id % QPS];
        post_receive(&pair->requester, id, buffer_sge(&pair->local, KIB, 1));
        post_send(&pair->responder, work_create(0, RP_OP_SEND, buffer_sge(&pair->remote, KIB, 1)));
        post_send(&pair->requester, pair_prepare(pair, id, 0, SMALL));
    }
    rp_wc wcs[TOTAL];
    uint64_t rounds_seen[QPS][2] = {0};
    expect_equal(rp_cq_wait_many(cq, wcs, TOTAL, TOTAL, PATIENCE_MS), TOTAL);
    for (const rp_wc *wc = wcs; wc < wcs + TOTAL; wc++) {
        expect_equal(wc->status, RP_WC_SUCCESS);
        expect_equal(wc->qp_num, rp_qp_num(pairs[wc->id % QPS].requester.qp));
        expect_equal(wc->id / QPS, rounds_seen[wc->id % QPS][wc->opcode == RP_WC_RECV]++);
    }
}

static void single_threaded(const struct variant *variant)
{
    const rp_cq_attr attr = {.size = sizeof attr, .flags = RP_CQ_SINGLE_THREAD};
    rp_cq *cq;
    expect_ok(rp_cq_create(side_here()->device, &attr, &cq));
    keep(KEPT_CQ, cq);
    const rp_qp_attr lone = {.flags = RP_QP_SINGLE_THREAD, .send_cq = cq, .recv_cq = cq};
    const struct pair out = PAIR(variant, .size = 300 * KIB, .requester = lone);
    const struct pair in =
        PAIR(variant, .size = 300 * KIB, .responder = lone, .responder_here = true);
    expect_works(&out, 0, 300 * KIB);
    expect_works(&in, 0, 300 * KIB);
}

static void resize_keeps_completions(const struct variant *variant)
{
    rp_cq *cq = cq_create(side_here(), 8);
    const struct pair pair = PAIR(variant, .responder.recv_cq = cq, .responder_here = true);
    rp_wc wcs[40];
    send_some(&pair, 0, 6);
    expect_equal(rp_cq_wait_many(cq, wcs, 5, 5, PATIENCE_MS), 5);
    send_some(&pair, 6, 6);
    expect_ok(rp_cq_resize(cq, 64));
    expect(rp_cq_depth(cq) >= 64);
    send_some(&pair, 12, 28);
    expect_equal(rp_cq_wait_many(cq, wcs + 5, 30, 30, PATIENCE_MS), 30);
    expect_ok(rp_cq_resize(cq, 8));
    expect_equal(rp_cq_wait_many(cq, wcs + 35, 5, 5, PATIENCE_MS), 5);
    expect_ids(wcs, 0, 40);
}

static void resize_refuses_to_lose_any(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .responder_here = true);
    rp_cq *cq = pair.responder.recv_cq;
    rp_wc wcs[20];
    send_some(&pair, 0, 20);
    sleep_us(QUIET_MS * 1000);
    expect_status(rp_cq_resize(cq, 2), RP_ERR_BUSY);
    expect_status(rp_cq_resize(cq, side_here()->info.max_cq_depth + 1), RP_ERR_LIMIT);
    expect_equal(rp_cq_wait_many(cq, wcs, 20, 20, PATIENCE_MS), 20);
    expect_ids(wcs, 0, 20);
}

static struct pair pair_with_short_cq(const struct variant *variant, uint32_t *depth)
{
    rp_cq *cq = cq_create(side_here(), 3);
    *depth = rp_cq_depth(cq);
    if (*depth >= 128)
        skip_because("the device's shortest CQ holds %u completions", *depth);
    if (variant->opcode == RP_OP_SEND)
        return PAIR(variant, .responder.recv_cq = cq, .responder_here = true);
    return PAIR(variant, .requester.send_cq = cq);
}

static void holds_its_whole_depth(const struct variant *variant)
{
    uint32_t depth;
    const struct pair pair = pair_with_short_cq(variant, &depth);
    for (uint64_t id = 0; id < depth; id++)
        post_send(&pair.requester, pair_prepare(&pair, id, 0, SMALL));
    expect_no_event(side_here());
    for (uint64_t id = 0; id < depth; id++)
        expect_done(&pair, id, 0, SMALL);
}

static void overrun(const struct variant *variant)
{
    const struct pair bystander = PLAIN_PAIR(variant);
    uint32_t depth;
    const struct pair pair = pair_with_short_cq(variant, &depth);
    const bool receiving = variant->opcode == RP_OP_SEND;
    const struct end *victim = receiving ? &pair.responder : &pair.requester;
    rp_cq *cq = receiving ? victim->recv_cq : victim->send_cq;
    for (uint64_t id = 0; id <= depth; id++)
        post_send(&pair.requester, pair_prepare(&pair, id, 0, SMALL));

    const rp_event event = expect_event(side_here(), RP_EVENT_CQ_ERR);
    expect(event.cq == cq && event.fatal && event.event_class == RP_CLASS_OVERFLOW);
    rp_wc wc;
    expect_status(rp_cq_poll(cq, &wc, 1), RP_ERR_OVERRUN);
    expect_status(rp_cq_wait(cq, &wc, 1, QUIET_MS), RP_ERR_OVERRUN);
    expect_event(side_here(), RP_EVENT_QP_FATAL);
    expect_state(victim, RP_QP_ERROR);
    expect_works(&bystander, 0, SMALL);
}

const struct conformance_case completion_cases[] = {
    PLAIN_CASE(attributes),
    CASE(polling_alone_suffices, ON_EACH_PATH, IN_BOTH),
    PLAIN_CASE(wait_times_out),
    CASE(wait_wakes, ON_SEND | ON_WRITE_IMM, IN_BOTH),
    PLAIN_CASE(wait_many),
    PLAIN_CASE(every_waiter_wakes),
    PLAIN_CASE(shared_by_many_qps),
    CASE(single_threaded, ON_TRANSFERS, IN_BOTH),
    CASE(resize_keeps_completions, .needs = RP_CAP_CQ_RESIZE),
    CASE(resize_refuses_to_lose_any, .needs = RP_CAP_CQ_RESIZE),
    CASE(holds_its_whole_depth, ON_SEND | ON_WRITE),
    CASE(overrun, ON_SEND | ON_WRITE),
    {0},
};
