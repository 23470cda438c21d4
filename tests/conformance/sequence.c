/* Naming a peer exactly: LIDs, PSNs, read limits, and the values that RP_QP_EXACT takes literally.
 */
#include "conformance.h"

static rp_endpoint by_lid_alone(const struct end *end)
{
    rp_endpoint endpoint = end->info.local;
    if (endpoint.lid == 0)
        skip_because("the port has no LID");
    rp_port_info port = {.size = sizeof port};
    expect_ok(rp_port_query(side_here()->device, 0, &port));
    if (port.link_layer == RP_LINK_TCP)
        skip_because("the LID is a TCP port, which names no host");
    endpoint.gid = (rp_gid){{0}};
    return endpoint;
}

static void a_lid_is_enough_to_connect(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .unconnected = true);
    const rp_endpoint peer = by_lid_alone(&pair.responder);
    rp_port_info port = {.size = sizeof port};
    expect_ok(rp_port_query(side_here()->device, 0, &port));
    expect_equal(pair.requester.info.local.lid, port.lid);
    expect(memcmp(&pair.requester.info.local.gid, &pair.responder.info.local.gid, 8) == 0);
    expect_ok(rp_connect_endpoint(pair.requester.qp, &peer));
    end_aim(&pair.responder, &pair.requester);
    expect_works(&pair, 0, PAIR_SIZE);
}

/* The sender is the peer, and the receiver is in this process. */
static rp_wc send_datagram(const struct pair *pair, const rp_endpoint *to, uint32_t qkey)
{
    struct work work = pair_work(pair, 1, 0, SMALL);
    work.wr.ah = ah_create(&pair->requester, pair->requester.pd, to);
    work.wr.remote_qp = to->qp_num;
    work.wr.qkey = qkey;
    post_receive(&pair->responder, 1, buffer_sge(&pair->remote, 0, RP_GRH_SIZE + SMALL));
    post_send(&pair->requester, work);
    expect_sent(&pair->requester, 1, RP_WC_SUCCESS);
    return expect_received(&pair->responder, 1, RP_WC_SUCCESS);
}

static void a_lid_is_enough_for_a_datagram(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.type = RP_QP_UD, .responder.type = RP_QP_UD,
                                  .responder_here = true, .unconnected = true);
    const rp_endpoint to = by_lid_alone(&pair.responder);
    const rp_wc wc = send_datagram(&pair, &to, 0);
    expect_equal(wc.source_lid, pair.requester.info.local.lid);
    expect_copied(&pair.remote, RP_GRH_SIZE, &pair.local, 0, SMALL);
    if ((wc.flags & RP_WC_HAS_GRH) == 0)
        return;
    const rp_gid gids[] = {pair.requester.info.local.gid, pair.responder.info.local.gid};
    expect(memcmp(pair.remote.data + RP_GRH_SIZE - sizeof gids, gids, sizeof gids) == 0);
}

static void a_qkey_of_zero_can_be_said(const struct variant *variant)
{
    const rp_qp_attr exact = {.type = RP_QP_UD, .flags = RP_QP_EXACT};
    rp_qp_attr sender = exact;
    sender.qkey = RP_DEFAULT_QKEY;
    const struct pair pair = PAIR(variant, .requester = sender, .responder = exact,
                                  .responder_here = true, .unconnected = true);
    expect_equal(pair.responder.info.local.qkey, 0);
    send_datagram(&pair, &pair.responder.info.local, 0);
    rp_qp_change change = {.size = sizeof change, .qkey = 7};
    expect_ok(rp_qp_modify(pair.responder.qp, RP_QP_RTS, &change));
    expect_ok(rp_qp_modify(pair.responder.qp, RP_QP_RTS, NULL));
    expect_equal(end_query(&pair.responder).local.qkey, 7);
    change.qkey = 0;
    expect_ok(rp_qp_modify(pair.responder.qp, RP_QP_RTS, &change));
    send_datagram(&pair, &pair.responder.info.local, 0);
}

/* The responder, in this process, expects `expected`; the requester sends from `sent`. */
static struct pair pair_with_psns(const struct variant *variant, uint32_t sent, uint32_t expected)
{
    const struct pair pair =
        PAIR(variant, .responder.flags = RP_QP_EXACT, .responder_here = true, .unconnected = true);
    rp_endpoint peer = pair.requester.info.local;
    peer.psn = expected;
    expect_ok(rp_connect_endpoint(pair.responder.qp, &peer));
    expect_ok(end_modify(&pair.requester, RP_QP_RTR, &pair.responder, NULL));
    rp_qp_tuning tuning = sent == expected ? (rp_qp_tuning){0} : (rp_qp_tuning)IMPATIENT;
    tuning.first_psn = RP_PSN(sent);
    expect_ok(end_modify(&pair.requester, RP_QP_RTS, NULL, &tuning));
    expect_equal(end_query(&pair.requester).local.psn, sent);
    return pair;
}

static void the_first_psn_can_be_chosen(const struct variant *variant)
{
    const uint32_t psns[] = {0, 0x123456, 0xffffff};
    for (size_t i = 0; i < COUNT_OF(psns); i++) {
        const struct pair pair = pair_with_psns(variant, psns[i], psns[i]);
        expect_works(&pair, 0, PAIR_SIZE);
        expect_status(
            end_modify(&pair.requester, RP_QP_RTS, NULL, &(rp_qp_tuning){.first_psn = RP_PSN(5)}),
            RP_ERR_STATE);
    }
}

static void a_wrong_psn_gets_no_answer(const struct variant *variant)
{
    const struct pair pair = pair_with_psns(variant, 1000, 0);
    post_send(&pair.requester, pair_prepare(&pair, 1, 0, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_RETRY_EXC_ERR);
    expect_intact(&pair.remote);
    expect_state(&pair.responder, RP_QP_RTS);
}

static void the_two_read_limits_are_apart(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .unconnected = true);
    const uint32_t most = side_here()->info.max_reads_in_flight;
    end_aim(&pair.responder, &pair.requester);
    expect_ok(end_modify(&pair.requester, RP_QP_RTR, &pair.responder,
                         &(rp_qp_tuning){.reads_in_flight = 1}));
    expect_status(end_modify(&pair.requester, RP_QP_RTS, NULL,
                             &(rp_qp_tuning){.reads_issued = (uint16_t)(most + 1)}),
                  RP_ERR_LIMIT);
    expect_ok(end_modify(&pair.requester, RP_QP_RTS, NULL, &(rp_qp_tuning){.reads_issued = 2}));
    const rp_qp_tuning granted = end_query(&pair.requester).tuning;
    expect_equal(granted.reads_in_flight, 1);
    expect_equal(granted.reads_issued, 2);
    expect_works(&pair, 0, SMALL);
}

static void a_misaligned_atomic_fails_in_its_completion(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.flags = RP_QP_EXACT);
    struct work work = pair_work(&pair, 1, 0, sizeof(uint64_t));
    work.wr.remote_addr++;
    if (expect_status(end_post_sends(&pair.requester, &work, 1, NULL), RP_OK))
        expect_sent(&pair.requester, 1, RP_WC_REM_INV_REQ_ERR);
    expect_intact(&pair.remote);
}

#define EXACT_ENDPOINTS (RP_CAP_EXACT | RP_CAP_CONNECT_ENDPOINT)

const struct conformance_case sequence_cases[] = {
    CASE(a_lid_is_enough_to_connect, .opcodes = ON_TRANSFERS, .needs = RP_CAP_CONNECT_ENDPOINT),
    CASE(a_lid_is_enough_for_a_datagram, .needs = RP_CAP_UD),
    CASE(a_qkey_of_zero_can_be_said, .needs = RP_CAP_EXACT | RP_CAP_UD),
    CASE(the_first_psn_can_be_chosen, .opcodes = ON_TRANSFERS, .needs = EXACT_ENDPOINTS),
    CASE(a_wrong_psn_gets_no_answer, .opcodes = ON_TRANSFERS, .needs = EXACT_ENDPOINTS),
    CASE(the_two_read_limits_are_apart, .opcodes = ON_READ, .needs = EXACT_ENDPOINTS),
    CASE(a_misaligned_atomic_fails_in_its_completion, .opcodes = ON_ATOMICS, .needs = RP_CAP_EXACT),
    {0},
};
