/* Fetch-add and compare-swap. */
#include "conformance.h"

static uint64_t apply(const struct pair *pair, uint64_t compare, uint64_t operand)
{
    struct work work = pair_work(pair, 1, 0, 8);
    work.wr.compare = compare;
    work.wr.operand = operand;
    post_send(&pair->requester, work);
    expect_sent(&pair->requester, 1, RP_WC_SUCCESS);
    return buffer_load(&pair->local, 0);
}

static void add_wraps_in_host_order(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    buffer_store(&pair.remote, 0, 0xffffffffU);
    expect_equal(apply(&pair, 0, 1), 0xffffffffU);
    expect_equal(apply(&pair, 0, 0), 0x100000000U);
    expect_equal(apply(&pair, 0, UINT64_MAX), 0x100000000U);
    expect_equal(buffer_load(&pair.remote, 0), 0xffffffffU);
}

static void swaps_only_on_match(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    const uint64_t old = 0x0102030405060708U;
    buffer_store(&pair.remote, 0, old);
    expect_equal(apply(&pair, old ^ 1ULL << 63, 5), old);
    expect_equal(apply(&pair, old, ~old), old);
    expect_equal(apply(&pair, old, 5), ~old);
    expect_equal(buffer_load(&pair.remote, 0), ~old);
}

static void last_word_of_region(const struct variant *variant)
{
    const struct pair pair = PLAIN_PAIR(variant);
    expect_works(&pair, PAIR_SIZE - 8, 8);
}

static void one_in_flight(const struct variant *variant)
{
    const struct pair pair =
        PAIR(variant, .requester.tuning.reads_in_flight = 1, .responder.tuning.reads_in_flight = 1);
    struct work works[8];
    for (size_t i = 0; i < COUNT_OF(works); i++)
        works[i] = pair_work(&pair, i, i * SMALL, SMALL);
    expect_ok(end_post_sends(&pair.requester, works, COUNT_OF(works), NULL));
    for (size_t i = 0; i < COUNT_OF(works); i++)
        expect_done(&pair, i, i * SMALL, SMALL);
}

/* Two processes add to one word, and no two additions fetch the same value. */
static void contended(const struct variant *variant)
{
    enum { ROUNDS = 4, TOTAL = 2 * ROUNDS * WORK_BATCH_MAX };
    struct pair pairs[2] = {PLAIN_PAIR(variant)};
    pairs[1] = pairs[0];
    pairs[1].responder = end_create(side_peer(), pairs[0].responder.pd, (rp_qp_attr){0});
    pairs[1].requester = end_create(side_peer(), NULL, (rp_qp_attr){0});
    pairs[1].local = buffer_create(side_peer(), pairs[1].requester.pd, variant->local, PAIR_SIZE,
                                   RP_ACCESS_LOCAL_WRITE);
    ends_connect(&pairs[1].requester, &pairs[1].responder);
    buffer_store(&pairs[0].remote, 0, 0);

    for (size_t batch = 0; batch < 2 * ROUNDS; batch++) {
        const struct pair *pair = &pairs[batch % 2];
        struct work works[WORK_BATCH_MAX];
        for (size_t i = 0; i < WORK_BATCH_MAX; i++) {
            works[i] = pair_work(pair, batch / 2, 0, 8);
            works[i].sges[0].addr += 8 * (batch / 2 * WORK_BATCH_MAX + i);
            works[i].wr.flags = i + 1 == WORK_BATCH_MAX ? RP_SEND_SIGNALED : 0;
        }
        expect_ok(end_post_sends(&pair->requester, works, WORK_BATCH_MAX, NULL));
    }
    bool seen[TOTAL] = {false};
    for (size_t side = 0; side < 2; side++) {
        uint64_t fetched[TOTAL / 2];
        for (size_t round = 0; round < ROUNDS; round++)
            expect_sent(&pairs[side].requester, round, RP_WC_SUCCESS);
        buffer_read(&pairs[side].local, 0, fetched, sizeof fetched);
        for (size_t i = 0; i < TOTAL / 2; i++) {
            expect(fetched[i] < TOTAL && !seen[fetched[i]]);
            seen[fetched[i]] = true;
        }
    }
    expect_equal(buffer_load(&pairs[0].remote, 0), TOTAL);
}

const struct conformance_case atomic_cases[] = {
    CASE(add_wraps_in_host_order, ON_FETCH_ADD, IN_BOTH),
    CASE(swaps_only_on_match, ON_COMPARE_SWAP, IN_BOTH),
    CASE(last_word_of_region, ON_ATOMICS, IN_BOTH),
    CASE(one_in_flight, ON_READ | ON_FETCH_ADD, IN_BOTH),
    CASE(contended, ON_FETCH_ADD, IN_BOTH),
    {0},
};
