/* What a post refuses, how long a request keeps its slot, and which requests complete. */
#include "conformance.h"

/* Refused with no trace: the QP carries on. */
static void expect_refused_at(struct where where, const struct pair *pair, struct work work,
                              rp_status status)
{
    uint32_t posted;
    expect_status_at(where, "rp_post_send", end_post_sends(&pair->requester, &work, 1, &posted),
                     status);
    expect_equal_at(where, "posted", posted, 0);
    expect_idle_at(where, &pair->requester);
    expect_intact_around_at(where, &pair->remote, 0, 0);
}
#define expect_refused(...) expect_refused_at(HERE, __VA_ARGS__)

static void unknown_opcode_or_flag(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = pair_work(&pair, 1, 0, SMALL);
    work.wr.flags |= 0x100;
    expect_refused(&pair, work, RP_ERR_INVALID);
    expect_refused(&pair, work_create(1, (rp_opcode)99, work.sges[0]), RP_ERR_INVALID);
    expect_works(&pair, 0, SMALL);
}

static void too_many_entries(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = pair_work(&pair, 1, 0, 1);
    for (size_t i = 1; i < COUNT_OF(work.sges); i++)
        work.sges[i] = work.sges[0];
    work.wr.sge_count = pair.requester.info.max_send_sge + 1;
    expect_refused(&pair, work, RP_ERR_LIMIT);
    expect_status(
        end_post_receive(&pair.requester, 1, work.sges, pair.requester.info.max_recv_sge + 1),
        RP_ERR_LIMIT);
    expect_works(&pair, 0, SMALL);
}

static void message_too_long(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.max_send_sge = 2);
    struct work work = pair_work(&pair, 1, 0, UINT32_MAX);
    work.wr.sge_count = 2;
    work.sges[1] = buffer_sge(&pair.local, 0, 2);
    expect_refused(&pair, work, RP_ERR_LIMIT);
}

static void inline_too_long(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = pair_work(&pair, 1, 0, pair.requester.info.max_inline + 1);
    work.wr.flags |= RP_SEND_INLINE;
    expect_refused(&pair, work, RP_ERR_LIMIT);
    expect_works(&pair, 0, SMALL);
}

static void inline_fetch(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = pair_work(&pair, 1, 0, 8);
    work.wr.flags |= RP_SEND_INLINE;
    expect_refused(&pair, work, RP_ERR_INVALID);
}

static void atomic_misaligned(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work work = pair_work(&pair, 1, 0, 8);
    work.wr.remote_addr += 4;
    expect_refused(&pair, work, RP_ERR_INVALID);
    work.wr.rkey = BAD_KEY(work.wr.rkey);
    expect_refused(&pair, work, RP_ERR_INVALID);
    expect_works(&pair, 0, 8);
}

static void atomic_not_one_word(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.max_send_sge = 2);
    struct work work = pair_work(&pair, 1, 0, 8);
    work.sges[0].length = 9;
    expect_refused(&pair, work, RP_ERR_INVALID);
    work.sges[0].length = 4;
    expect_refused(&pair, work, RP_ERR_INVALID);
    work.sges[1] = work.sges[0];
    work.wr.sge_count = 2;
    expect_refused(&pair, work, RP_ERR_INVALID);
}

static void batch_stops_at_refusal(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work works[4];
    uint32_t posted;
    for (size_t i = 0; i < COUNT_OF(works); i++)
        works[i] = pair_prepare(&pair, i, i * SMALL, SMALL);
    works[2].wr.flags |= 0x100;
    expect_status(end_post_sends(&pair.requester, works, 4, &posted), RP_ERR_INVALID);
    expect_equal(posted, 2);
    expect_done(&pair, 0, 0, SMALL);
    expect_done(&pair, 1, SMALL, SMALL);
    expect_idle(&pair.requester);
    expect_intact_around(&pair.remote, 0, 2 * SMALL);
}

static void empty_batch(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    uint32_t posted = 1;
    expect_ok(rp_post_send(pair.requester.qp, &(rp_send_wr){0}, 0, &posted));
    expect_equal(posted, 0);
    posted = 1;
    expect_ok(rp_post_recv(pair.requester.qp, &(rp_recv_wr){0}, 0, &posted));
    expect_equal(posted, 0);
    expect_idle(&pair.requester);
}

static struct pair short_queue_pair(const struct variant *variant, struct work *works)
{
    const struct pair pair = PAIR(variant, .requester.send_depth = 7);
    const uint32_t depth = pair.requester.info.send_depth;
    expect(depth >= 7);
    if (depth >= WORK_BATCH_MAX)
        skip_because("the device's shortest send queue holds %u requests", depth);
    for (size_t i = 0; i <= depth; i++)
        works[i] = pair_prepare(&pair, i, i * SMALL, SMALL);
    return pair;
}

/* A request that has finished keeps its slot until its completion is polled. */
static void send_queue_full(const struct variant *variant)
{
    struct work works[WORK_BATCH_MAX];
    const struct pair pair = short_queue_pair(variant, works);
    const uint32_t depth = pair.requester.info.send_depth;
    uint32_t posted;
    if (!expect_status(end_post_sends(&pair.requester, works, depth + 1, &posted),
                       RP_ERR_QUEUE_FULL))
        return;
    expect_equal(posted, depth);
    sleep_us(QUIET_MS * 1000);
    if (!expect_status(end_post_sends(&pair.requester, &works[depth], 1, NULL), RP_ERR_QUEUE_FULL))
        return;
    expect_done(&pair, 0, 0, SMALL);
    post_send(&pair.requester, works[depth]);
    for (size_t i = 1; i <= depth; i++)
        expect_done(&pair, i, i * SMALL, SMALL);
}

static void unsignalled_keep_slots(const struct variant *variant)
{
    struct work works[WORK_BATCH_MAX];
    const struct pair pair = short_queue_pair(variant, works);
    const uint32_t depth = pair.requester.info.send_depth;
    for (size_t i = 0; i < depth; i++)
        works[i].wr.flags = 0;
    expect_ok(end_post_sends(&pair.requester, works, depth, NULL));
    expect_idle(&pair.requester);
    expect_status(end_post_sends(&pair.requester, &works[depth], 1, NULL), RP_ERR_QUEUE_FULL);
}

static void later_completion_frees_slots(const struct variant *variant)
{
    struct pair pair = PAIR(variant, .requester.send_depth = 7);
    for (int round = 0; round < 5; round++) {
        struct work works[7];
        pair_refill(&pair);
        for (size_t i = 0; i < 7; i++) {
            works[i] = pair_prepare(&pair, i, i * SMALL, SMALL);
            works[i].wr.flags = i == 6 ? RP_SEND_SIGNALED : 0;
        }
        expect_ok(end_post_sends(&pair.requester, works, 7, NULL));
        expect_sent(&pair.requester, 6, RP_WC_SUCCESS);
        for (size_t i = 0; i < 7; i++)
            expect_arrival(&pair, i, i * SMALL, SMALL);
    }
    expect_idle(&pair.requester);
}

static void signal_all(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.flags = RP_QP_SIGNAL_ALL);
    struct work work = pair_prepare(&pair, 1, 0, SMALL);
    work.wr.flags = 0;
    post_send(&pair.requester, work);
    expect_done(&pair, 1, 0, SMALL);
}

static void receive_queue_full(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .responder.recv_depth = 7, .responder_here = true);
    const uint32_t depth = pair.responder.info.recv_depth;
    const rp_sge sge = buffer_sge(&pair.remote, 0, SMALL);
    rp_recv_wr wrs[65];
    uint32_t posted;
    expect(depth >= 7 && depth < COUNT_OF(wrs));
    for (size_t i = 0; i <= depth; i++)
        wrs[i] = (rp_recv_wr){.id = i, .sges = &sge, .sge_count = 1};
    expect_status(rp_post_recv(pair.responder.qp, wrs, depth + 1, &posted), RP_ERR_QUEUE_FULL);
    expect_equal(posted, depth);
    for (size_t i = 0; i <= depth; i++) {
        post_send(&pair.requester, pair_work(&pair, i, 0, SMALL));
        expect_done(&pair, i, 0, SMALL);
        if (i == 0)
            expect_ok(rp_post_recv(pair.responder.qp, &wrs[depth], 1, NULL));
    }
}

/* Earlier requests stand, the culprit gets its own status, and nothing after it runs. Failures and
 * flushes complete even without RP_SEND_SIGNALED. */
static void flush_order(const struct variant *variant, bool remote)
{
    const struct pair pair = PLAIN_PAIR(variant);
    struct work works[5];
    for (size_t i = 0; i < COUNT_OF(works); i++) {
        works[i] = pair_prepare(&pair, i, i * SMALL, SMALL);
        works[i].wr.flags = i == 1 || i == 4 ? RP_SEND_SIGNALED : 0;
    }
    if (remote)
        works[2].wr.rkey = BAD_KEY(pair.remote.rkey);
    else
        works[2].sges[0].lkey = BAD_KEY(pair.local.lkey);
    post_receive(&pair.requester, 9, buffer_sge(&pair.local, KIB, SMALL));
    expect_ok(end_post_sends(&pair.requester, works, COUNT_OF(works), NULL));
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    if (remote && suite_accepts("sends unacknowledged")) {
        while (next_completion(&pair.requester, QUEUE_SEND).id != 4)
            continue;
    } else {
        expect_sent(&pair.requester, 2, remote ? RP_WC_REM_ACCESS_ERR : RP_WC_LOC_PROT_ERR);
        expect_sent(&pair.requester, 3, RP_WC_FLUSH_ERR);
        expect_sent(&pair.requester, 4, RP_WC_FLUSH_ERR);
    }
    expect_received(&pair.requester, 9, RP_WC_FLUSH_ERR);
    expect_idle(&pair.requester);
    expect_arrival(&pair, 0, 0, SMALL);
    expect_arrival(&pair, 1, SMALL, SMALL);
    expect_intact_around(&pair.local, 0, 2 * SMALL);
    expect_intact_around(&pair.remote, 0, 2 * SMALL);
}

static void flush_after_local_error(const struct variant *variant)
{
    flush_order(variant, false);
}

static void flush_after_remote_error(const struct variant *variant)
{
    flush_order(variant, true);
}

/* The bad key is there to see at once, but the send before it has retries to use up. */
static void earlier_failure_wins(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .requester.tuning.rnr_retries = 2, .responder.tuning.rnr_delay_us = 1000);
    struct work works[] = {pair_work(&pair, 1, 0, SMALL), pair_work(&pair, 2, 0, SMALL)};
    works[1].sges[0].lkey = BAD_KEY(pair.local.lkey);
    expect_ok(end_post_sends(&pair.requester, works, 2, NULL));
    expect_sent(&pair.requester, 1, RP_WC_RNR_RETRY_EXC_ERR);
    expect_sent(&pair.requester, 2, RP_WC_FLUSH_ERR);
}

const struct conformance_case posting_cases[] = {
    PLAIN_CASE(unknown_opcode_or_flag),
    CASE(too_many_entries, ON_TRANSFERS),
    PLAIN_CASE(message_too_long),
    CASE(inline_too_long, ON_SEND | ON_WRITE),
    CASE(inline_fetch, ON_READ | ON_FETCH_ADD),
    CASE(atomic_misaligned, ON_ATOMICS),
    CASE(atomic_not_one_word, ON_ATOMICS),
    CASE(batch_stops_at_refusal, ON_SEND | ON_WRITE),
    PLAIN_CASE(empty_batch),
    CASE(send_queue_full, ON_SEND | ON_WRITE),
    CASE(unsignalled_keep_slots, ON_SEND | ON_WRITE),
    CASE(later_completion_frees_slots, ON_EACH_PATH, IN_BOTH),
    CASE(signal_all, ON_SEND | ON_WRITE),
    PLAIN_CASE(receive_queue_full),
    CASE(flush_after_local_error, ON_TRANSFERS, IN_BOTH),
    CASE(flush_after_remote_error, ON_ONE_SIDED, IN_BOTH),
    PLAIN_CASE(earlier_failure_wins),
    {0},
};
