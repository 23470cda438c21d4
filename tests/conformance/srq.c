/* Shared receive queues. */
#include "conformance.h"

#define DEPTH 15U

/* Two connections whose responders, in this process, share an SRQ and a buffer in its PD. */
struct shared {
    rp_pd *pd;
    rp_srq *srq;
    struct pair pairs[2];
};

static struct shared shared_create(const struct variant *variant, rp_qp_tuning tuning,
                                   bool separate_pds, size_t size)
{
    const rp_srq_attr attr = {.size = sizeof attr, .depth = DEPTH, .max_sge = 2};
    struct shared shared = {.pd = pd_create(side_here())};
    expect_ok(rp_srq_create(shared.pd, &attr, &shared.srq));
    keep(KEPT_SRQ, shared.srq);
    const struct buffer remote =
        buffer_create(side_here(), shared.pd, variant->remote, size,
                      RP_ACCESS_LOCAL_WRITE | opcode_right(variant->opcode));
    const rp_qp_attr responder = {.srq = shared.srq,
                                  .tuning.rnr_delay_us = side_has(RP_CAP_RNR_RETRY) ? 1000 : 0};
    for (struct pair *pair = shared.pairs; pair < shared.pairs + 2; pair++) {
        *pair = (struct pair){.opcode = variant->opcode, .remote = remote};
        pair->responder = end_create(side_here(), separate_pds ? NULL : shared.pd, responder);
        pair->requester = end_create(side_peer(), NULL, (rp_qp_attr){.tuning = tuning});
        pair->local = buffer_create(side_peer(), pair->requester.pd, variant->local, size, 0);
        ends_connect(&pair->requester, &pair->responder);
    }
    return shared;
}
#define PLAIN_SHARED(variant) shared_create(variant, (rp_qp_tuning){0}, false, PAIR_SIZE)

static rp_srq_info query(rp_srq *srq)
{
    rp_srq_info info = {.size = sizeof info};
    expect_ok(rp_srq_query(srq, &info));
    return info;
}

static void stock(const struct shared *shared, uint64_t first, uint64_t count)
{
    for (uint64_t id = first; id < first + count; id++)
        pair_prepare(&shared->pairs[0], id, id * SMALL, SMALL);
}

static void consume(const struct pair *pair, uint64_t id)
{
    post_send(&pair->requester, pair_work(pair, id, id * SMALL, SMALL));
    expect_done(pair, id, id * SMALL, SMALL);
}

static void feeds_qps_in_order(const struct variant *variant)
{
    const struct shared shared = PLAIN_SHARED(variant);
    for (uint64_t id = 0; id < 2 * DEPTH; id++) {
        if (id % DEPTH == 0)
            stock(&shared, id, DEPTH);
        consume(&shared.pairs[id % 3 % 2], id);
    }
}

/* Whichever comes first, the two messages must not mix. */
static void large_messages_at_once(const struct variant *variant)
{
    const size_t length = 128 * KIB;
    const struct shared shared = shared_create(variant, (rp_qp_tuning){0}, false, 2 * length);
    for (size_t i = 0; i < 2; i++)
        pair_prepare(&shared.pairs[0], i, i * length, length);
    for (size_t i = 0; i < 2; i++)
        post_send(&shared.pairs[i].requester, pair_work(&shared.pairs[i], 9, 0, length));
    for (const struct pair *pair = shared.pairs; pair < shared.pairs + 2; pair++) {
        const rp_wc wc = next_completion(&pair->responder, QUEUE_RECEIVE);
        expect(wc.status == RP_WC_SUCCESS && wc.id < 2 && wc.length == length);
        expect_copied(&pair->remote, wc.id * length, &pair->local, 0, length);
    }
}

static void scatter(const struct variant *variant)
{
    const struct pair pair = PLAIN_SHARED(variant).pairs[0];
    const rp_sge sges[] = {buffer_sge(&pair.remote, KIB, 10), buffer_sge(&pair.remote, 0, SMALL)};
    expect_ok(end_post_receive(&pair.responder, 1, sges, 2));
    post_send(&pair.requester, pair_work(&pair, 1, 0, SMALL));
    expect_equal(expect_received(&pair.responder, 1, RP_WC_SUCCESS).length, SMALL);
    expect_copied(&pair.remote, KIB, &pair.local, 0, 10);
    expect_copied(&pair.remote, 0, &pair.local, 10, SMALL - 10);
}

static void limits(const struct variant *variant)
{
    const struct shared shared = PLAIN_SHARED(variant);
    const struct end *end = &shared.pairs[0].responder;
    const rp_srq_info info = query(shared.srq);
    const rp_sge sges[RP_MAX_SGE + 1] = {0};
    expect(info.depth >= DEPTH && info.max_sge >= 2 && info.limit == 0);
    expect_status(end_post_receive(end, 0, sges, info.max_sge + 1), RP_ERR_LIMIT);
    expect_status(rp_srq_arm(shared.srq, info.depth + 1), RP_ERR_LIMIT);
    stock(&shared, 0, info.depth);
    expect_status(end_post_receive(end, 0, NULL, 0), RP_ERR_QUEUE_FULL);

    const rp_srq_attr attr = {.size = sizeof attr, .depth = side_here()->info.max_srq_depth + 1};
    rp_srq *srq;
    expect_status(rp_srq_create(shared.pd, &attr, &srq), RP_ERR_LIMIT);
}

static void own_receives_are_refused(const struct variant *variant)
{
    const struct shared shared = PLAIN_SHARED(variant);
    expect_status(rp_post_recv(shared.pairs[0].responder.qp, &(rp_recv_wr){0}, 1, NULL),
                  RP_ERR_INVALID);
    expect_works(&shared.pairs[0], 0, SMALL);
}

static void survives_while_in_use(const struct variant *variant)
{
    const struct shared shared = PLAIN_SHARED(variant);
    expect_status(rp_srq_destroy(shared.srq), RP_ERR_BUSY);
    expect_mention("QP");
    expect_works(&shared.pairs[0], 0, SMALL);
}

static void checks_buffers_against_its_own_pd(const struct variant *variant)
{
    struct shared shared = shared_create(variant, (rp_qp_tuning){0}, true, PAIR_SIZE);
    struct pair *pair = &shared.pairs[0];
    post_send(&pair->requester, pair_prepare(pair, 1, 0, SMALL));
    if (expect_sent(&pair->requester, 1, RP_WC_SUCCESS).status == RP_WC_SUCCESS)
        expect_arrival(pair, 1, 0, SMALL);

    pair = &shared.pairs[1];
    pair->remote = buffer_create(side_here(), pair->responder.pd, variant->remote, SMALL,
                                 RP_ACCESS_LOCAL_WRITE);
    post_send(&pair->requester, pair_prepare(pair, 2, 0, SMALL));
    expect_sent(&pair->requester, 2, RP_WC_REM_OP_ERR);
    expect_received(&pair->responder, 2, RP_WC_LOC_PROT_ERR);
}

static void empty(const struct variant *variant)
{
    const struct shared shared =
        shared_create(variant, (rp_qp_tuning){.rnr_retries = 2}, false, PAIR_SIZE);
    const struct pair *pair = &shared.pairs[0];
    post_send(&pair->requester, pair_work(pair, 1, 0, SMALL));
    expect_sent(&pair->requester, 1, RP_WC_RNR_RETRY_EXC_ERR);
    expect_state(&pair->responder, RP_QP_RTS);
    expect_works(&shared.pairs[1], 0, SMALL);
}

static void refill_serves_every_waiting_qp(const struct variant *variant)
{
    const struct shared shared =
        shared_create(variant, (rp_qp_tuning){.rnr_retries = RP_RETRY_FOREVER}, false, PAIR_SIZE);
    for (size_t i = 0; i < 2; i++)
        post_send(&shared.pairs[i].requester, pair_work(&shared.pairs[i], 9, 0, SMALL));
    expect_idle(&shared.pairs[0].requester);
    stock(&shared, 0, 2);
    for (size_t i = 0; i < 2; i++)
        expect_sent(&shared.pairs[i].requester, 9, RP_WC_SUCCESS);
}

static void limit_fires_once_below(const struct variant *variant)
{
    const struct shared shared = PLAIN_SHARED(variant);
    const struct pair *pair = &shared.pairs[0];
    stock(&shared, 0, 6);
    expect_ok(rp_srq_arm(shared.srq, 5));
    expect_equal(query(shared.srq).limit, 5);
    consume(pair, 0);
    expect_no_event(side_here());
    consume(pair, 1);
    const rp_event event = expect_event(side_here(), RP_EVENT_SRQ_LIMIT_REACHED);
    expect(event.srq == shared.srq && !event.fatal);
    expect_equal(query(shared.srq).limit, 0);
    consume(pair, 2);
    expect_no_event(side_here());

    expect_ok(rp_srq_arm(shared.srq, 3));
    consume(pair, 3);
    expect_event(side_here(), RP_EVENT_SRQ_LIMIT_REACHED);
    expect_ok(rp_srq_arm(shared.srq, 2));
    expect_ok(rp_srq_arm(shared.srq, 0));
    consume(pair, 4);
    expect_no_event(side_here());
}

static void failed_qp_leaves_the_buffers(const struct variant *variant)
{
    const struct shared shared = PLAIN_SHARED(variant);
    const struct end *failed = &shared.pairs[0].responder;
    stock(&shared, 0, 2);
    expect_ok(end_modify(failed, RP_QP_ERROR, NULL, NULL));
    const rp_event event = expect_event(side_here(), RP_EVENT_QP_LAST_WQE_REACHED);
    expect(event.type != RP_EVENT_QP_LAST_WQE_REACHED || event.qp == failed->qp);
    expect_idle(failed);
    consume(&shared.pairs[1], 0);
}

static void drained_qp_leaves_the_buffers(const struct variant *variant)
{
    const struct shared shared = PLAIN_SHARED(variant);
    stock(&shared, 0, 2);
    expect_ok(end_drain(&shared.pairs[0].responder));
    expect_idle(&shared.pairs[0].responder);
    expect_ok(side_release(side_here(), shared.pairs[0].responder.qp));
    consume(&shared.pairs[1], 0);
}

const struct conformance_case srq_cases[] = {
    CASE(feeds_qps_in_order, ON_SEND | ON_WRITE_IMM, IN_BOTH, RP_CAP_SRQ),
    CASE(large_messages_at_once, 0, IN_BOTH, RP_CAP_SRQ),
    CASE(scatter, 0, IN_BOTH, RP_CAP_SRQ),
    CASE(limits, .needs = RP_CAP_SRQ),
    CASE(own_receives_are_refused, .needs = RP_CAP_SRQ),
    CASE(survives_while_in_use, .needs = RP_CAP_SRQ),
    CASE(checks_buffers_against_its_own_pd, 0, IN_BOTH, RP_CAP_SRQ),
    CASE(empty, .needs = RP_CAP_SRQ),
    CASE(refill_serves_every_waiting_qp, .needs = RP_CAP_SRQ),
    CASE(limit_fires_once_below, .needs = RP_CAP_SRQ),
    CASE(failed_qp_leaves_the_buffers, .needs = RP_CAP_SRQ),
    CASE(drained_qp_leaves_the_buffers, .needs = RP_CAP_SRQ),
    {0},
};
