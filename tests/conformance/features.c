/* Path attributes, source addresses, and options of registration. */
#include "conformance.h"

#define PATH                                                            \
    {                                                                   \
        .flow_label = 0xabcde, .traffic_class = 104, .service_level = 3 \
    }

static void check_path(const struct variant *variant, bool managed)
{
    const struct pair pair =
        PAIR(variant, .requester.tuning = PATH, .responder.tuning = PATH, .managed = managed);
    const struct end *ends[] = {&pair.requester, &pair.responder};
    expect_works(&pair, 0, SMALL);
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        const rp_qp_tuning tuning = end_query(ends[i]).tuning;
        expect_equal(tuning.flow_label, 0xabcde);
        expect_equal(tuning.traffic_class, 104);
        expect_equal(tuning.service_level, 3);
    }
    expect_status(end_modify(&pair.requester, RP_QP_RTS, NULL, &(rp_qp_tuning){.traffic_class = 8}),
                  RP_ERR_STATE);
}

static void path_from_endpoints(const struct variant *variant)
{
    check_path(variant, false);
}

static void path_through_a_listener(const struct variant *variant)
{
    check_path(variant, true);
}

static void pkey_index_is_within_the_table(const struct variant *variant)
{
    (void)variant;
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    rp_port_info port = {.size = sizeof port};
    expect_ok(rp_port_query(side_here()->device, 0, &port));
    const rp_qp_tuning beyond = {.pkey_index = (int16_t)(port.pkey_count + (port.pkey_count == 0))};
    expect_status(end_modify(&end, RP_QP_INIT, NULL, &beyond), RP_ERR_LIMIT);
    expect_mention("pkey_index");
}

static void source_address(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .unconnected = true);
    const rp_conn_attr attr = {.size = sizeof attr, .flags = RP_CONN_NONBLOCK};
    char address[RP_ADDRESS_MAX];
    char source[RP_ADDRESS_MAX];
    /* A port that was free a moment ago. */
    expect_ok(side_release(side_here(), side_listen(side_here(), source)));
    rp_listener *listener = side_listen(side_peer(), address);
    expect_ok(rp_connect_from(pair.requester.qp, source, address, &attr));
    rp_conn_info asked;
    expect_ok(end_accept(&pair.responder, side_take_request(side_peer(), listener, &asked), attr));
    expect_event(side_here(), RP_EVENT_CONNECTED);
    expect(strcmp(asked.peer_address, source) == 0);
    expect(strcmp(end_connection(&pair.requester).local_address, source) == 0);
}

static void works_with_access(const struct variant *variant, uint32_t option)
{
    struct pair pair = PLAIN_PAIR(variant);
    const uint32_t access = RP_ACCESS_LOCAL_WRITE | option;
    pair.local = buffer_create(pair.requester.side, pair.requester.pd, variant->local, PAIR_SIZE,
                               access | read_target_right(variant->opcode));
    pair.remote = buffer_create(pair.responder.side, pair.responder.pd, variant->remote, PAIR_SIZE,
                                access | opcode_right(variant->opcode));
    expect_works(&pair, 0, PAIR_SIZE);
}

static void relaxed_ordering(const struct variant *variant)
{
    works_with_access(variant, RP_ACCESS_RELAXED_ORDERING);
}

static void on_demand_paging(const struct variant *variant)
{
    works_with_access(variant, RP_ACCESS_ON_DEMAND);
}

static void a_read_takes_up_to_max_read_sge(const struct variant *variant)
{
    const rp_device_info *info = &side_here()->info;
    expect(info->max_read_sge >= 1 && info->max_read_sge <= info->max_sge);
    const struct pair pair = PAIR(variant, .requester.max_send_sge = info->max_sge);
    struct work work = pair_work(&pair, 1, 0, SMALL);
    for (uint32_t i = 0; i <= info->max_read_sge; i++)
        work.sges[i] = buffer_sge(&pair.local, (size_t)i * SMALL, SMALL);
    work.wr.sge_count = info->max_read_sge + 1;
    expect_status(end_post_sends(&pair.requester, &work, 1, NULL), RP_ERR_LIMIT);
    work.wr.sge_count--;
    post_send(&pair.requester, work);
    expect_done(&pair, 1, 0, (size_t)info->max_read_sge * SMALL);
}

static void the_last_vector_and_those_beyond_work(const struct variant *variant)
{
    const uint32_t count = side_here()->info.cq_vectors;
    expect(count >= 1);
    for (uint32_t vector = count - 1; vector <= count; vector++) {
        rp_cq *cq;
        expect_ok(rp_cq_create(side_here()->device,
                               &(rp_cq_attr){.size = sizeof(rp_cq_attr), .vector = vector}, &cq));
        keep(KEPT_CQ, cq);
        const struct pair pair = PAIR(variant, .requester.send_cq = cq);
        expect_works(&pair, 0, SMALL);
    }
}

static void unpolled_receives_keep_their_slots(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .responder.recv_depth = 4, .responder_here = true);
    const uint32_t depth = pair.responder.info.recv_depth;
    const rp_sge sge = buffer_sge(&pair.remote, 0, SMALL);
    for (uint32_t id = 0; id < depth; id++) {
        post_send(&pair.requester, pair_prepare(&pair, id, 0, SMALL));
        expect_sent(&pair.requester, id, RP_WC_SUCCESS);
    }
    if (!expect_status(end_post_receive(&pair.responder, depth, &sge, 1), RP_ERR_QUEUE_FULL))
        return;
    expect_received(&pair.responder, 0, RP_WC_SUCCESS);
    post_receive(&pair.responder, depth, sge);
}

static void credited_receives_precede_later_sends(const struct variant *variant)
{
    const rp_qp_attr attr = {.flags = RP_QP_CREDITED_RECV, .tuning.rnr_retries = RP_RETRY_NONE};
    const struct pair pair =
        PAIR(variant, .requester = attr, .responder = attr, .unconnected = true);
    const rp_sge none = {0};
    post_receive(&pair.responder, 0, buffer_sge(&pair.remote, 0, SMALL));
    ends_connect_managed(&pair.requester, &pair.responder);
    /* Each side posts a receive, and then sends to say that it has. */
    for (uint64_t id = 0; id < 100; id++) {
        const struct end *from = id % 2 == 0 ? &pair.requester : &pair.responder;
        const struct end *to = id % 2 == 0 ? &pair.responder : &pair.requester;
        struct work credit = work_create(id, RP_OP_SEND, none);
        credit.wr.sge_count = 0;
        post_receive(from, id + 1, buffer_sge(id % 2 == 0 ? &pair.local : &pair.remote, 0, SMALL));
        post_send(from, credit);
        expect_received(to, id, RP_WC_SUCCESS);
        expect_sent(from, id, RP_WC_SUCCESS);
    }
}

const struct conformance_case feature_cases[] = {
    CASE(path_from_endpoints, .needs = RP_CAP_CONNECT_ENDPOINT),
    PLAIN_CASE(path_through_a_listener),
    PLAIN_CASE(pkey_index_is_within_the_table),
    CASE(source_address, .needs = RP_CAP_SOURCE_ADDRESS),
    CASE(relaxed_ordering, .opcodes = ON_TRANSFERS, .memory = IN_BOTH),
    CASE(on_demand_paging, .opcodes = ON_TRANSFERS, .memory = IN_BOTH, .needs = RP_CAP_ON_DEMAND),
    CASE(a_read_takes_up_to_max_read_sge, .opcodes = ON_READ),
    PLAIN_CASE(the_last_vector_and_those_beyond_work),
    PLAIN_CASE(unpolled_receives_keep_their_slots),
    PLAIN_CASE(credited_receives_precede_later_sends),
    {0},
};
