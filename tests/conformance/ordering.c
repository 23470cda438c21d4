/* Requests of one QP take effect in order, and finish whether or not anybody polls. */
#include "conformance.h"

#define BULK (200 * KIB)

/* A pair whose remote buffer takes any operation. */
static struct pair open_pair(const struct variant *variant, struct pair_options options)
{
    struct pair pair = pair_create(variant, options);
    pair.remote = buffer_create(pair.remote.side, pair.responder.pd, variant->remote,
                                pair.remote.length, ACCESS_ALL);
    return pair;
}

static struct work work_between(const struct pair *pair, uint64_t id, rp_opcode opcode,
                                size_t local_offset, size_t remote_offset, size_t length)
{
    struct work work = work_create(id, opcode, buffer_sge(&pair->local, local_offset, length));
    if (opcode != RP_OP_SEND)
        work_aim(&work, &pair->remote, remote_offset);
    return work;
}

static void post_both(const struct pair *pair, struct work first, struct work second)
{
    const struct work works[] = {first, second};
    expect_ok(end_post_sends(&pair->requester, works, 2, NULL));
}

static void expect_both_sent(const struct pair *pair)
{
    expect_sent(&pair->requester, 1, RP_WC_SUCCESS);
    expect_sent(&pair->requester, 2, RP_WC_SUCCESS);
}

static void write_lands_before_later_send(const struct variant *variant)
{
    const struct pair pair = open_pair(variant, (struct pair_options){.size = BULK + SMALL});
    post_receive(&pair.responder, 2, buffer_sge(&pair.remote, BULK, SMALL));
    post_both(&pair, work_between(&pair, 1, RP_OP_WRITE, 0, 0, BULK),
              work_between(&pair, 2, RP_OP_SEND, 0, 0, SMALL));
    expect_received(&pair.responder, 2, RP_WC_SUCCESS);
    expect_copied(&pair.remote, 0, &pair.local, 0, BULK);
    expect_both_sent(&pair);
}

/* A send that lacks a receive holds back whatever follows it, even a direct copy. */
static void waits_behind_blocked_send(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.tuning.rnr_retries = RP_RETRY_FOREVER,
                                  .responder.tuning.rnr_delay_us = 1000);
    post_both(&pair, work_between(&pair, 1, RP_OP_SEND, KIB, 0, SMALL),
              pair_work(&pair, 2, 0, SMALL));
    expect_idle(&pair.requester);
    expect_intact(&pair.remote);
    expect_intact(&pair.local);
    post_receive(&pair.responder, 1, buffer_sge(&pair.remote, KIB, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_done(&pair, 2, 0, SMALL);
}

static void read_sees_earlier_request(const struct variant *variant)
{
    const struct pair pair = open_pair(variant, (struct pair_options){.size = 2 * BULK});
    const size_t lengths[] = {SMALL, BULK};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        post_both(&pair, pair_prepare(&pair, 1, 0, lengths[i]),
                  work_between(&pair, 2, RP_OP_READ, BULK, 0, lengths[i]));
        expect_both_sent(&pair);
        expect_copied(&pair.local, BULK, &pair.local, 0, lengths[i]);
    }
}

static void later_write_wins(const struct variant *variant)
{
    const struct pair pair = open_pair(variant, (struct pair_options){.size = BULK});
    post_both(&pair, pair_prepare(&pair, 1, 0, BULK),
              work_between(&pair, 2, RP_OP_WRITE, 0, BULK - SMALL, SMALL));
    expect_both_sent(&pair);
    expect_copied(&pair.remote, 0, &pair.local, 0, BULK - SMALL);
    expect_copied(&pair.remote, BULK - SMALL, &pair.local, 0, SMALL);
}

/* The fenced request passes on what the read before it fetched. */
static void fence(const struct variant *variant)
{
    const struct pair pair = open_pair(variant, (struct pair_options){.size = 2 * BULK});
    struct work fenced = work_between(&pair, 2, variant->opcode, BULK - SMALL, BULK, SMALL);
    fenced.wr.flags |= RP_SEND_FENCE;
    post_receive(&pair.responder, 2, buffer_sge(&pair.remote, BULK, SMALL));
    post_both(&pair, work_between(&pair, 1, RP_OP_READ, 0, 0, BULK), fenced);
    expect_both_sent(&pair);
    if (variant->opcode == RP_OP_SEND)
        expect_received(&pair.responder, 2, RP_WC_SUCCESS);
    expect_copied(&pair.remote, BULK, &pair.remote, BULK - SMALL, SMALL);
}

/* The fence concerns earlier reads only, also on a second try. */
static void fenced_send_is_retried(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .requester.tuning.rnr_retries = 2, .responder.tuning.rnr_delay_us = 1000);
    struct work fenced = work_between(&pair, 1, RP_OP_SEND, KIB, 0, SMALL);
    fenced.wr.flags |= RP_SEND_FENCE;
    post_both(&pair, fenced, pair_work(&pair, 2, 0, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_RNR_RETRY_EXC_ERR);
    expect_sent(&pair.requester, 2, RP_WC_FLUSH_ERR);
}

static void small_does_not_overtake_large(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .size = 4 * BULK);
    struct work works[8];
    for (size_t i = 0; i < COUNT_OF(works); i++)
        works[i] = pair_prepare(&pair, i, i * BULK / 2, i % 2 == 0 ? BULK / 2 : 1);
    expect_ok(end_post_sends(&pair.requester, works, COUNT_OF(works), NULL));
    for (size_t i = 0; i < COUNT_OF(works); i++)
        expect_done(&pair, i, i * BULK / 2, i % 2 == 0 ? BULK / 2 : 1);
}

/* More than any ring holds, to a peer that sleeps until it has all completed. */
static void target_makes_no_calls(const struct variant *variant)
{
    const size_t length = 20 * KIB;
    const struct pair pair = PAIR(variant, .size = WORK_BATCH_MAX * length);
    struct work works[WORK_BATCH_MAX];
    for (size_t i = 0; i < WORK_BATCH_MAX; i++)
        works[i] = pair_prepare(&pair, i, i * length, length);
    expect_ok(end_post_sends(&pair.requester, works, WORK_BATCH_MAX, NULL));
    for (size_t i = 0; i < WORK_BATCH_MAX; i++)
        expect_sent(&pair.requester, i, RP_WC_SUCCESS);
    for (size_t i = 0; i < WORK_BATCH_MAX; i++)
        expect_arrival(&pair, i, i * length, length);
}

/* A device may take a CQ that was just polled for one that will be polled again. */
static void target_stops_polling(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .responder_here = true);
    for (size_t i = 0; i < 3; i++) {
        const struct work work = pair_prepare(&pair, i, i * SMALL, SMALL);
        rp_wc wc;
        for (int polls = 0; polls < 100; polls++)
            expect_equal(rp_cq_poll(pair.responder.recv_cq, &wc, 1), 0);
        post_send(&pair.requester, work);
        expect_done(&pair, i, i * SMALL, SMALL);
    }
}

static void await_bytes(const struct buffer *to, const struct buffer *from, size_t length)
{
    const int64_t deadline = now_ms() + PATIENCE_MS;
    while (!buffer_holds(to, 0, from, 0, length) && now_ms() < deadline)
        sleep_us(1000);
    expect_copied(to, 0, from, 0, length);
}

static void nobody_makes_calls(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .size = 4 * BULK);
    const struct work first = pair_prepare(&pair, 1, 0, 3 * BULK);
    post_both(&pair, first, pair_prepare(&pair, 2, 3 * BULK, BULK));
    if (variant->opcode == RP_OP_READ)
        await_bytes(&pair.local, &pair.remote, 4 * BULK);
    else
        await_bytes(&pair.remote, &pair.local, 4 * BULK);
    expect_both_sent(&pair);
}

static void sender_sleeps_through_retries(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .size = BULK, .requester.tuning.rnr_retries = RP_RETRY_FOREVER,
             .responder.tuning.rnr_delay_us = 1000);
    post_send(&pair.requester, pair_work(&pair, 1, 0, BULK));
    expect_idle(&pair.responder);
    pair_prepare(&pair, 1, 0, BULK);
    expect_arrival(&pair, 1, 0, BULK);
}

static void both_directions_at_once(const struct variant *variant)
{
    const struct pair out = PAIR(variant, .size = 4 * BULK);
    struct pair back = {
        .opcode = out.opcode, .requester = out.responder, .responder = out.requester};
    back.local = buffer_create(back.requester.side, back.requester.pd, variant->local, 4 * BULK,
                               RP_ACCESS_LOCAL_WRITE);
    back.remote = buffer_create(back.responder.side, back.responder.pd, variant->remote, 4 * BULK,
                                RP_ACCESS_LOCAL_WRITE | opcode_right(variant->opcode));
    const struct work works[] = {pair_prepare(&out, 1, 0, 4 * BULK),
                                 pair_prepare(&back, 2, 0, 4 * BULK)};
    post_send(&back.requester, works[1]);
    post_send(&out.requester, works[0]);
    expect_done(&out, 1, 0, 4 * BULK);
    expect_done(&back, 2, 0, 4 * BULK);
}

/* Short queues and odd sizes, so that every index and ring wraps several times. */
static void long_stream(const struct variant *variant)
{
    enum { DEPTH = 5, SLOT = 3000 };
    struct pair pair = PAIR(variant, .requester.send_depth = DEPTH, .responder.recv_depth = DEPTH);
    uint64_t random = suite_options.seed;
    for (uint32_t round = 0; round < 40; round++) {
        struct work works[DEPTH];
        suite_step("round %u", round);
        pair_refill(&pair);
        for (size_t i = 0; i < DEPTH; i++)
            works[i] = pair_prepare(&pair, i, i * SLOT, random_below(&random, SLOT));
        expect_ok(end_post_sends(&pair.requester, works, DEPTH, NULL));
        for (size_t i = 0; i < DEPTH; i++)
            expect_done(&pair, i, i * SLOT, works[i].sges[0].length);
    }
}

static void blocked_qp_holds_up_no_other(const struct variant *variant)
{
    const struct pair blocked =
        PAIR(variant, .size = 4 * BULK, .requester.tuning.rnr_retries = RP_RETRY_FOREVER);
    const struct pair other = PAIR(variant, .size = BULK);
    post_send(&blocked.requester, pair_work(&blocked, 1, 0, 4 * BULK));
    expect_works(&other, 0, BULK);
    pair_prepare(&blocked, 1, 0, 4 * BULK);
    expect_done(&blocked, 1, 0, 4 * BULK);
}

const struct conformance_case ordering_cases[] = {
    CASE(write_lands_before_later_send, 0, IN_MIXED),
    CASE(waits_behind_blocked_send, ON_ONE_SIDED, IN_BOTH),
    CASE(read_sees_earlier_request, ON_SEND | ON_WRITE, IN_MIXED),
    CASE(later_write_wins, ON_SEND | ON_WRITE, IN_MIXED),
    CASE(fence, ON_SEND | ON_WRITE, IN_MIXED),
    CASE(fenced_send_is_retried, ON_READ),
    CASE(small_does_not_overtake_large, ON_TRANSFERS, IN_BOTH),
    CASE(target_makes_no_calls, ON_EACH_PATH | ON_WRITE_IMM, IN_BOTH),
    CASE(target_stops_polling, ON_EACH_PATH, IN_BOTH),
    CASE(nobody_makes_calls, ON_TRANSFERS, IN_MIXED),
    CASE(sender_sleeps_through_retries, ON_SEND | ON_WRITE_IMM, IN_BOTH),
    CASE(both_directions_at_once, ON_TRANSFERS, IN_BOTH),
    CASE(long_stream, ON_TRANSFERS, IN_BOTH),
    CASE(blocked_qp_holds_up_no_other, 0, IN_BOTH),
    {0},
};
