/* UD QPs, address handles and multicast. */
#include "conformance.h"

#define ROOM (RP_GRH_SIZE + 8 * KIB)
#define OTHER_QKEY 0x0badcafeU

/* The sender is the peer, and the receiver is in this process. */
struct flow {
    struct pair pair;
    rp_ah *ah;
};

static struct flow flow_with(const struct variant *variant, rp_qp_attr receiver)
{
    receiver.type = RP_QP_UD;
    struct flow flow = {PAIR(variant, .requester.type = RP_QP_UD, .responder = receiver,
                             .responder_here = true, .unconnected = true),
                        NULL};
    const struct end *sender = &flow.pair.requester;
    flow.ah = ah_create(sender, sender->pd, &flow.pair.responder.info.local);
    return flow;
}
#define PLAIN_FLOW(variant) flow_with(variant, (rp_qp_attr){0})

static struct work datagram(const struct flow *flow, size_t length)
{
    struct work work = pair_work(&flow->pair, 1, 0, length);
    work.wr.ah = flow->ah;
    work.wr.remote_qp = flow->pair.responder.info.local.qp_num;
    return work;
}

static void await_datagram(const struct pair *pair)
{
    post_receive(&pair->responder, 1, buffer_sge(&pair->remote, 0, ROOM));
}

static void send_datagram(const struct flow *flow, struct work work)
{
    post_send(&flow->pair.requester, work);
    expect_sent(&flow->pair.requester, 1, RP_WC_SUCCESS);
}

static rp_wc expect_datagram(const struct pair *pair, size_t length)
{
    const rp_wc wc = expect_received(&pair->responder, 1, RP_WC_SUCCESS);
    expect_equal(wc.opcode, RP_WC_RECV);
    expect_equal(wc.length, RP_GRH_SIZE + length);
    expect_equal(wc.source_qp, pair->requester.info.local.qp_num);
    expect_copied(&pair->remote, RP_GRH_SIZE, &pair->local, 0, length);
    expect_intact_around(&pair->remote, 0, RP_GRH_SIZE + length);
    return wc;
}

static rp_wc expect_delivery(const struct flow *flow, size_t length)
{
    await_datagram(&flow->pair);
    send_datagram(flow, datagram(flow, length));
    return expect_datagram(&flow->pair, length);
}

static uint32_t port_mtu(void)
{
    rp_port_info port = {.size = sizeof port};
    expect_ok(rp_port_query(side_here()->device, 0, &port));
    return port.mtu;
}

static void layout(const struct variant *variant)
{
    struct flow flow = PLAIN_FLOW(variant);
    const size_t lengths[] = {0, 1, SMALL, port_mtu()};
    expect_equal(flow.pair.responder.info.state, RP_QP_RTS);
    expect_equal(flow.pair.responder.info.local.qkey, RP_DEFAULT_QKEY);
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        pair_refill(&flow.pair);
        const rp_wc wc = expect_delivery(&flow, lengths[i]);
        expect_equal((wc.flags & RP_WC_HAS_IMM) != 0, variant->opcode == RP_OP_SEND_IMM);
        expect(variant->opcode != RP_OP_SEND_IMM || wc.imm == IMMEDIATE + 1);
    }
}

static void header_in_its_own_entry(const struct variant *variant)
{
    const struct flow flow = flow_with(variant, (rp_qp_attr){.max_recv_sge = 2});
    const struct pair *pair = &flow.pair;
    const rp_sge sges[] = {buffer_sge(&pair->remote, KIB, RP_GRH_SIZE),
                           buffer_sge(&pair->remote, 0, SMALL)};
    expect_ok(end_post_receive(&pair->responder, 1, sges, 2));
    send_datagram(&flow, datagram(&flow, SMALL));
    expect_received(&pair->responder, 1, RP_WC_SUCCESS);
    expect_copied(&pair->remote, 0, &pair->local, 0, SMALL);
}

static void inline_data(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    if (flow.pair.requester.info.max_inline < 8)
        skip_because("the device grants no inline data");
    struct work work = datagram(&flow, 8);
    work.wr.flags |= RP_SEND_INLINE;
    work.sges[0].lkey = 0;
    await_datagram(&flow.pair);
    send_datagram(&flow, work);
    expect_datagram(&flow.pair, 8);
}

static void burst_to_a_sleeping_receiver(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    struct work works[WORK_BATCH_MAX];
    for (size_t i = 0; i < WORK_BATCH_MAX; i++) {
        post_receive(&flow.pair.responder, i, buffer_sge(&flow.pair.remote, i * 256, 256));
        works[i] = datagram(&flow, i);
    }
    expect_ok(end_post_sends(&flow.pair.requester, works, WORK_BATCH_MAX, NULL));
    for (size_t i = 0; i < WORK_BATCH_MAX; i++)
        expect_sent(&flow.pair.requester, 1, RP_WC_SUCCESS);
    for (size_t i = 0; i < WORK_BATCH_MAX; i++)
        expect_equal(expect_received(&flow.pair.responder, i, RP_WC_SUCCESS).length,
                     RP_GRH_SIZE + i);
}

static void reply(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    const struct pair *pair = &flow.pair;
    const rp_wc wc = expect_delivery(&flow, SMALL);
    struct flow back = {{pair->opcode, pair->responder, pair->requester, pair->remote, pair->local},
                        NULL};
    expect_ok(rp_ah_create_reply(pair->responder.pd, &wc, pair->remote.data, 0, &back.ah));
    keep(KEPT_AH, back.ah);
    buffer_refill(&back.pair.local);
    expect_delivery(&back, SMALL);
}

static void address_handle(const struct variant *variant)
{
    (void)variant;
    const rp_endpoint own =
        end_create(side_here(), NULL, (rp_qp_attr){.type = RP_QP_UD}).info.local;
    rp_pd *pd = pd_create(side_here());
    rp_ah_attr attr = {.size = sizeof attr, .gid = own.gid, .lid = own.lid, .traffic_class = 32};
    rp_ah_attr found = {.size = sizeof found};
    rp_ah *ah;
    expect_ok(rp_ah_create(pd, &attr, &ah));
    keep(KEPT_AH, ah);
    expect_ok(rp_ah_query(ah, &found));
    expect(memcmp(&found.gid, &own.gid, sizeof own.gid) == 0);
    expect(found.traffic_class == 32 && found.hop_limit == 64);
    expect_equal(found.port, side_here()->info.default_port);
    expect_status(rp_pd_destroy(pd), RP_ERR_BUSY);
}

/* The next datagram shows that this one was dropped and did no harm. */
static void expect_dropped(const struct flow *flow, struct work work, uint32_t good_qkey)
{
    await_datagram(&flow->pair);
    send_datagram(flow, work);
    expect_idle(&flow->pair.responder);
    work = datagram(flow, 2 * SMALL);
    work.wr.qkey = good_qkey;
    send_datagram(flow, work);
    expect_datagram(&flow->pair, 2 * SMALL);
}

static void wrong_qkey(const struct variant *variant)
{
    const struct flow flow = flow_with(variant, (rp_qp_attr){.qkey = OTHER_QKEY});
    expect_dropped(&flow, datagram(&flow, SMALL), OTHER_QKEY);
}

static void top_bit_selects_own_qkey(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    struct work work = datagram(&flow, SMALL);
    work.wr.qkey = OTHER_QKEY;
    expect_dropped(&flow, work, OTHER_QKEY | 0x80000000U);
}

static void unknown_qp(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    const struct end gone = end_create(side_here(), NULL, (rp_qp_attr){.type = RP_QP_UD});
    struct work work = datagram(&flow, SMALL);
    work.wr.remote_qp = gone.info.local.qp_num;
    expect_ok(side_release(side_here(), gone.qp));
    expect_dropped(&flow, work, 0);
}

static void no_receive(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    struct flow later = flow;
    later.pair.responder =
        end_create(side_here(), flow.pair.responder.pd, (rp_qp_attr){.type = RP_QP_UD});
    send_datagram(&flow, datagram(&flow, 2 * SMALL));
    expect_delivery(&later, 1);
    expect_idle(&flow.pair.responder);
    expect_delivery(&flow, SMALL);
}

static void receive_too_small(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    const size_t room = RP_GRH_SIZE + SMALL - 1;
    post_receive(&flow.pair.responder, 1, buffer_sge(&flow.pair.remote, 0, room));
    send_datagram(&flow, datagram(&flow, SMALL));
    expect_received(&flow.pair.responder, 1, RP_WC_LOC_LEN_ERR);
    expect_intact_around(&flow.pair.remote, 0, room);
}

static void above_the_mtu(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    await_datagram(&flow.pair);
    post_send(&flow.pair.requester, datagram(&flow, port_mtu() + 1));
    expect_sent(&flow.pair.requester, 1, RP_WC_LOC_LEN_ERR);
    expect_state(&flow.pair.requester, RP_QP_SQE);
    expect_idle(&flow.pair.responder);
}

static void failed_send_stops_only_sends(const struct variant *variant)
{
    struct flow flow = PLAIN_FLOW(variant);
    const struct pair *pair = &flow.pair;
    struct work work = datagram(&flow, SMALL);
    work.sges[0].lkey = BAD_KEY(pair->local.lkey);
    post_send(&pair->requester, work);
    expect_sent(&pair->requester, 1, RP_WC_LOC_PROT_ERR);
    post_send(&pair->requester, datagram(&flow, SMALL));
    expect_sent(&pair->requester, 1, RP_WC_FLUSH_ERR);
    expect_state(&pair->requester, RP_QP_SQE);
    if (end_query(&pair->requester).state != RP_QP_SQE)
        return;

    const struct flow back = {
        {pair->opcode, pair->responder, pair->requester, pair->remote, pair->local},
        ah_create(&pair->responder, pair->responder.pd, &pair->requester.info.local)};
    expect_delivery(&back, SMALL);
    expect_ok(end_modify(&pair->requester, RP_QP_RTS, NULL, NULL));
    pair_refill(&flow.pair);
    expect_delivery(&flow, SMALL);
}

static void refused_at_posting(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    const struct end *sender = &flow.pair.requester;
    struct work work = datagram(&flow, 8);
    for (work.wr.opcode = RP_OP_WRITE; work.wr.opcode <= RP_OP_FETCH_ADD; work.wr.opcode++)
        expect_status(end_post_sends(sender, &work, 1, NULL), RP_ERR_INVALID);
    work.wr.opcode = RP_OP_SEND;
    work.wr.ah = NULL;
    expect_status(end_post_sends(sender, &work, 1, NULL), RP_ERR_INVALID);
    work.wr.ah = ah_create(sender, pd_create(sender->side), &flow.pair.responder.info.local);
    expect_status(end_post_sends(sender, &work, 1, NULL), RP_ERR_INVALID);
    expect_delivery(&flow, SMALL);
}

static void from_an_srq(const struct variant *variant)
{
    struct flow flow = PLAIN_FLOW(variant);
    rp_pd *pd = flow.pair.responder.pd;
    rp_srq *srq;
    expect_ok(rp_srq_create(pd, NULL, &srq));
    keep(KEPT_SRQ, srq);
    flow.pair.responder = end_create(side_here(), pd, (rp_qp_attr){.type = RP_QP_UD, .srq = srq});
    expect_delivery(&flow, SMALL);
}

static void reuse_through_reset(const struct variant *variant)
{
    const struct flow flow = PLAIN_FLOW(variant);
    const rp_qp_state path[] = {RP_QP_ERROR, RP_QP_RESET, RP_QP_INIT, RP_QP_RTR, RP_QP_RTS};
    expect_delivery(&flow, 1);
    for (size_t i = 0; i < COUNT_OF(path); i++) {
        expect_ok(end_modify(&flow.pair.requester, path[i], NULL, NULL));
        expect_ok(end_modify(&flow.pair.responder, path[i], NULL, NULL));
    }
    expect_delivery(&flow, SMALL);
}

struct membership {
    rp_qp *qp;
    rp_endpoint group;
    bool attach;
};

static int run_membership(void *args)
{
    const struct membership *call = args;
    const uint16_t lid = (uint16_t)call->group.lid;
    return call->attach ? rp_multicast_attach(call->qp, &call->group.gid, lid)
                        : rp_multicast_detach(call->qp, &call->group.gid, lid);
}

static rp_status set_member(const struct end *end, const rp_endpoint *group, bool attach)
{
    struct membership call = {end->qp, *group, attach};
    return SIDE_CALL(end->side, run_membership, &call);
}

/* An interface-local group, so that it stays on the host, and one that no other run shares. */
static rp_endpoint new_group(void)
{
    rp_endpoint group = {.gid = {{0xff, 0x11}}, .lid = 0xc001};
    const pid_t pid = side_peer()->pid;
    memcpy(&group.gid.bytes[12], &pid, sizeof pid);
    return group;
}

static void multicast_membership(const struct variant *variant)
{
    (void)variant;
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){.type = RP_QP_UD});
    const struct end connected = end_create(side_here(), NULL, (rp_qp_attr){0});
    const rp_endpoint group = new_group();
    const rp_endpoint unicast = {.gid = {{0xfe, 0x80}}, .lid = group.lid};
    expect_status(set_member(&connected, &group, true), RP_ERR_INVALID);
    expect_status(set_member(&end, &unicast, true), RP_ERR_INVALID);
    expect_ok(set_member(&end, &group, true));
    expect_ok(set_member(&end, &group, true));
    expect_status(rp_qp_destroy(end.qp), RP_ERR_BUSY);
    expect_ok(set_member(&end, &group, false));
    expect_status(set_member(&end, &group, false), RP_ERR_NOT_FOUND);
}

static void multicast_reaches_each_member_once(const struct variant *variant)
{
    struct flow flow = PLAIN_FLOW(variant);
    const rp_endpoint group = new_group();
    struct pair members[3];
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        struct side *side = i == 1 ? side_peer() : side_here();
        members[i] = flow.pair;
        members[i].responder = end_create(side, NULL, (rp_qp_attr){.type = RP_QP_UD});
        members[i].remote = buffer_create(side, members[i].responder.pd, variant->remote, ROOM,
                                          RP_ACCESS_LOCAL_WRITE);
        expect_ok(set_member(&members[i].responder, &group, true));
        await_datagram(&members[i]);
        await_datagram(&members[i]);
    }
    await_datagram(&flow.pair);
    flow.ah = ah_create(&flow.pair.requester, flow.pair.requester.pd, &group);
    struct work work = datagram(&flow, SMALL);
    work.wr.remote_qp = RP_MULTICAST_QP;
    expect_ok(set_member(&members[2].responder, &group, false));
    send_datagram(&flow, work);

    for (size_t i = 0; i < 2; i++) {
        if (expect_received(&members[i].responder, 1, RP_WC_SUCCESS).length != 0)
            expect_copied(&members[i].remote, RP_GRH_SIZE, &flow.pair.local, 0, SMALL);
        expect_ok(set_member(&members[i].responder, &group, false));
    }
    for (size_t i = 0; i < COUNT_OF(members); i++)
        expect_idle(&members[i].responder);
    expect_idle(&flow.pair.responder);
}

const struct conformance_case datagram_cases[] = {
    CASE(layout, ON_SEND | ON_SEND_IMM, IN_BOTH, RP_CAP_UD),
    CASE(header_in_its_own_entry, 0, IN_BOTH, RP_CAP_UD),
    CASE(inline_data, .needs = RP_CAP_UD),
    CASE(burst_to_a_sleeping_receiver, .needs = RP_CAP_UD),
    CASE(reply, 0, IN_BOTH, RP_CAP_UD),
    CASE(address_handle, .needs = RP_CAP_UD),
    CASE(wrong_qkey, .needs = RP_CAP_UD),
    CASE(top_bit_selects_own_qkey, .needs = RP_CAP_UD),
    CASE(unknown_qp, .needs = RP_CAP_UD),
    CASE(no_receive, .needs = RP_CAP_UD),
    CASE(receive_too_small, 0, IN_BOTH, RP_CAP_UD),
    CASE(above_the_mtu, .needs = RP_CAP_UD),
    CASE(failed_send_stops_only_sends, .needs = RP_CAP_UD),
    CASE(refused_at_posting, .needs = RP_CAP_UD),
    CASE(from_an_srq, .needs = RP_CAP_UD | RP_CAP_SRQ),
    CASE(reuse_through_reset, .needs = RP_CAP_UD),
    CASE(multicast_membership, .needs = RP_CAP_MULTICAST),
    CASE(multicast_reaches_each_member_once, 0, IN_BOTH, RP_CAP_MULTICAST),
    {0},
};
