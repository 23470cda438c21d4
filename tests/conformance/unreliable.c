/* UC QPs. */
#include "conformance.h"

#define LONG_MESSAGE (48 * KIB)

static struct pair uc_pair(const struct variant *variant)
{
    return PAIR(variant, .size = LONG_MESSAGE, .requester.type = RP_QP_UC,
                .responder.type = RP_QP_UC);
}

/* Without acknowledgements, only a later message shows that earlier ones have been dealt with. */
static void settle(const struct pair *pair)
{
    struct work work = work_create(9, RP_OP_SEND, (rp_sge){0});
    work.wr.sge_count = 0;
    expect_ok(end_post_receive(&pair->responder, 9, NULL, 0));
    post_send(&pair->requester, work);
    expect_sent(&pair->requester, 9, RP_WC_SUCCESS);
    expect_equal(expect_received(&pair->responder, 9, RP_WC_SUCCESS).length, 0);
}

static void carries_sends_and_writes(const struct variant *variant)
{
    struct pair pair = uc_pair(variant);
    const size_t lengths[] = {1, SMALL, LONG_MESSAGE};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        pair_refill(&pair);
        post_send(&pair.requester, pair_prepare(&pair, 1, 0, lengths[i]));
        expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
        if (!opcode_takes_receive(pair.opcode))
            settle(&pair);
        expect_arrival(&pair, 1, 0, lengths[i]);
    }
}

static void takes_no_reads_or_atomics(const struct variant *variant)
{
    const struct pair pair = uc_pair(variant);
    const struct work work = pair_work(&pair, 1, 0, sizeof(uint64_t));
    expect_status(end_post_sends(&pair.requester, &work, 1, NULL), RP_ERR_INVALID);
    expect_mention("UC");
}

static void a_send_without_a_receive_is_dropped(const struct variant *variant)
{
    const struct pair pair = uc_pair(variant);
    post_send(&pair.requester, pair_work(&pair, 1, 0, LONG_MESSAGE));
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_idle(&pair.responder);
    settle(&pair);
    expect_intact(&pair.remote);
}

static void a_write_with_a_wrong_key_is_dropped(const struct variant *variant)
{
    const struct pair pair = uc_pair(variant);
    struct work work = pair_work(&pair, 1, 0, LONG_MESSAGE);
    work.wr.rkey = BAD_KEY(work.wr.rkey);
    post_send(&pair.requester, work);
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    settle(&pair);
    expect_intact(&pair.remote);
}

static void sends_succeed_without_a_peer(const struct variant *variant)
{
    const struct pair pair = uc_pair(variant);
    settle(&pair);
    expect_ok(end_modify(&pair.responder, RP_QP_ERROR, NULL, NULL));
    for (uint64_t id = 0; id < 4; id++) {
        if (id == 2)
            expect_ok(side_release(pair.responder.side, pair.responder.qp));
        post_send(&pair.requester, pair_work(&pair, id, 0, LONG_MESSAGE));
        expect_sent(&pair.requester, id, RP_WC_SUCCESS);
    }
    expect_state(&pair.requester, RP_QP_RTS);
    expect_intact(&pair.remote);
}

static void connects_only_by_endpoint(const struct variant *variant)
{
    (void)variant;
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){.type = RP_QP_UC});
    char address[RP_ADDRESS_MAX];
    expect_equal(end.info.state, RP_QP_INIT);
    side_listen(side_here(), address);
    expect_status(rp_connect(end.qp, address, NULL), RP_ERR_INVALID);
}

const struct conformance_case unreliable_cases[] = {
    CASE(carries_sends_and_writes, .opcodes = ON_SEND | ON_SEND_IMM | ON_WRITE | ON_WRITE_IMM,
         .memory = IN_BOTH, .needs = RP_CAP_UC),
    CASE(takes_no_reads_or_atomics, .opcodes = ON_READ | ON_ATOMICS, .needs = RP_CAP_UC),
    CASE(a_send_without_a_receive_is_dropped, .memory = IN_BOTH, .needs = RP_CAP_UC),
    CASE(a_write_with_a_wrong_key_is_dropped, .opcodes = ON_WRITE, .memory = IN_BOTH,
         .needs = RP_CAP_UC),
    CASE(sends_succeed_without_a_peer, .opcodes = ON_SEND | ON_WRITE, .memory = IN_BOTH,
         .needs = RP_CAP_UC),
    CASE(connects_only_by_endpoint, .needs = RP_CAP_UC),
    {0},
};
