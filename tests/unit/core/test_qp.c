/* QP attributes and states, refused posts, SRQs, address handles and multicast. */
#include "fake.h"

#define MANY_QPS 10000

static const rp_endpoint peer = {.qp_num = 77};

static rp_status modify(rp_qp *qp, rp_qp_state state, rp_qp_change change)
{
    change.size = sizeof(change);
    return rp_qp_modify(qp, state, &change);
}

static rp_qp_info info_of(rp_qp *qp)
{
    rp_qp_info info = {.size = sizeof(info)};
    assert_ok(rp_qp_query(qp, &info));
    return info;
}

static void defaults_fit_the_device(void **state)
{
    const rp_qp_info info = info_of(((struct rig *)*state)->qp);
    expect(info.state == RP_QP_INIT && info.port == 2 && info.max_inline == 64);
    expect(info.send_depth == 128 && info.recv_depth == 128 && info.max_send_sge == 1);
    expect(info.tuning.retries == 7 && info.tuning.rnr_retries == 6);
    expect_equal(info.tuning.reads_in_flight, 8);
}

static void each_bad_attribute_is_named(void **state)
{
    const struct {
        rp_qp_attr attr;
        rp_status status;
        const char *words;
    } rows[] = {
        {{.type = (rp_qp_type)9}, RP_ERR_INVALID, "rp_qp_type"},
        {{.send_depth = FAKE_MAX_DEPTH + 1}, RP_ERR_LIMIT, "send_depth 8193"},
        {{.recv_depth = UINT32_MAX}, RP_ERR_LIMIT, "recv_depth"},
        {{.max_send_sge = FAKE_MAX_SGE + 1}, RP_ERR_LIMIT, "up to 4"},
        {{.port = 3}, RP_ERR_INVALID, "no port 3"},
        {{.tuning.retries = 8}, RP_ERR_LIMIT, "1 to 7"},
        {{.tuning.retries = RP_RETRY_FOREVER}, RP_ERR_INVALID, "retries"},
        {{.tuning.rnr_retries = 7}, RP_ERR_LIMIT, "RP_RETRY_FOREVER"},
        {{.tuning.rnr_delay_us = 655361}, RP_ERR_LIMIT, "655360"},
        {{.tuning.reads_in_flight = 9}, RP_ERR_LIMIT, "reads_in_flight"},
        {{.tuning.mtu = 1500}, RP_ERR_INVALID, "mtu"},
        {{.tuning.deny_access = RP_ACCESS_LOCAL_WRITE}, RP_ERR_INVALID, "deny_access"},
        {{.tuning.reserved[1] = 1}, RP_ERR_INVALID, "reserved"},
    };
    rp_qp *qp = NULL;
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        assert_fails(rig_qp(*state, rows[i].attr, &qp), rows[i].status, rows[i].words);

    rp_device *other = NULL;
    rp_cq *foreign = NULL;
    assert_ok(rp_device_open("fake1", NULL, &other));
    assert_ok(rp_cq_create(other, NULL, &foreign));
    assert_fails(rig_qp(*state, (rp_qp_attr){.recv_cq = foreign}, &qp), RP_ERR_INVALID, "recv_cq");
    assert_ok(rp_cq_destroy(foreign));
    assert_ok(rp_device_close(other));
}

static void only_legal_steps_change_the_state(void **state)
{
    rp_qp *qp = ((struct rig *)*state)->qp;
    const rp_qp_state states[] = {RP_QP_RESET, RP_QP_INIT, RP_QP_RTR,
                                  RP_QP_RTS,   RP_QP_SQE,  RP_QP_ERROR};
    const char *const legal[] = {"yy...y", "yyy..y", "y..y.y", "y..y.y", "y..y.y", "y....y"};
    for (size_t from = 0; from < COUNT_OF(states); from++) {
        for (size_t to = 0; to < COUNT_OF(states); to++) {
            const bool allowed = legal[from][to] == 'y';
            const rp_qp_change change = {.peer = states[to] == RP_QP_RTR ? &peer : NULL};
            rp__qp_set_state(qp, states[from]);
            expect_status(modify(qp, states[to], change), allowed ? RP_OK : RP_ERR_STATE);
            expect_equal(state_of(qp), states[allowed ? to : from]);
        }
    }
    expect_status(rp_qp_modify(qp, (rp_qp_state)4, NULL), RP_ERR_INVALID);
}

static void tuning_changes_only_while_an_adapter_allows_it(void **state)
{
    rp_qp *qp = ((struct rig *)*state)->qp;
    const rp_qp_change deny = {.tuning.deny_access = RP_ACCESS_REMOTE_READ};
    assert_fails(rp_qp_modify(qp, RP_QP_RTR, NULL), RP_ERR_INVALID, "needs `peer`");
    assert_fails(modify(qp, RP_QP_INIT, (rp_qp_change){.peer = &peer}), RP_ERR_INVALID, "only");
    fake.failing = "qp_modify";
    expect_status(modify(qp, RP_QP_RTR, (rp_qp_change){.peer = &peer, .tuning.mtu = 256}),
                  RP_ERR_SYSTEM);
    expect(info_of(qp).peer.qp_num == 0 && info_of(qp).tuning.mtu == 4096);
    fake.failing = NULL;

    assert_ok(modify(qp, RP_QP_RTR, (rp_qp_change){.peer = &peer, .tuning.mtu = 512}));
    assert_fails(modify(qp, RP_QP_RTS, (rp_qp_change){.tuning.mtu = 256}), RP_ERR_STATE, "mtu");
    assert_ok(modify(qp, RP_QP_RTS, (rp_qp_change){.tuning.retries = RP_RETRY_NONE}));
    assert_fails(modify(qp, RP_QP_RTS, (rp_qp_change){.tuning.retries = 2}), RP_ERR_STATE,
                 "retries");
    assert_ok(modify(qp, RP_QP_RTS, deny));
    const rp_qp_info info = info_of(qp);
    expect(info.peer.qp_num == 77 && info.tuning.mtu == 512 &&
           info.tuning.retries == RP_RETRY_NONE);
    expect_equal(info.tuning.deny_access, RP_ACCESS_REMOTE_READ);
    assert_ok(modify(qp, RP_QP_RESET, (rp_qp_change){.tuning.deny_access = RP_DENY_NOTHING}));
    expect(info_of(qp).peer.qp_num == 0 && info_of(qp).tuning.deny_access == 0);
}

static void each_refused_send_is_explained(void **state)
{
    rp_qp *qp = ((struct rig *)*state)->qp;
    const rp_sge word = {.length = 8};
    const rp_sge page = {.length = 4096};
    const rp_sge huge = {.length = FAKE_MAX_MESSAGE + 1};
    const struct {
        rp_send_wr wr;
        rp_status status;
        const char *words;
    } rows[] = {
        {{.opcode = (rp_opcode)32}, RP_ERR_INVALID, "rp_opcode"},
        {{.flags = 0x11}, RP_ERR_INVALID, "bits 0x10"},
        {{.sges = &word, .sge_count = 2}, RP_ERR_LIMIT, "raise max_send_sge"},
        {{.sge_count = 1}, RP_ERR_INVALID, "null"},
        {{.sges = &page, .sge_count = 1, .flags = RP_SEND_INLINE}, RP_ERR_LIMIT, "max_inline"},
        {{.opcode = RP_OP_READ, .flags = RP_SEND_INLINE}, RP_ERR_INVALID, "cannot be inline"},
        {{.sges = &page, .sge_count = 1, .opcode = RP_OP_FETCH_ADD}, RP_ERR_INVALID, "8 bytes"},
        {{.sges = &word, .sge_count = 1, .opcode = RP_OP_FETCH_ADD, .remote_addr = 4},
         RP_ERR_INVALID,
         "aligned"},
        {{.sges = &huge, .sge_count = 1}, RP_ERR_LIMIT, "limit is 1 MiB"},
    };
    uint32_t posted = 9;
    assert_fails(rp_post_send(qp, &(rp_send_wr){.id = 42}, 1, NULL), RP_ERR_STATE, "request 42");
    assert_ok(rp_post_send(qp, NULL, 0, &posted));
    expect_equal(posted, 0);
    assert_ok(rp_connect_endpoint(qp, &peer));
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        const rp_send_wr batch[] = {{.id = 1}, rows[i].wr};
        assert_fails(rp_post_send(qp, batch, 2, &posted), rows[i].status, rows[i].words);
        expect_equal(posted, 1);
    }
    assert_ok(rp_qp_drain(qp, 0));
    assert_ok(rp_post_send(qp, &(rp_send_wr){0}, 1, NULL));
    assert_ok(rp_qp_modify(qp, RP_QP_RESET, NULL));
    assert_fails(rp_post_recv(qp, &(rp_recv_wr){0}, 1, NULL), RP_ERR_STATE, "INIT");
}

static void an_srq_takes_its_qps_receives(void **state)
{
    const struct rig *rig = *state;
    rp_srq *srq = NULL;
    rp_qp *qp = NULL;
    rp_srq_info info = {.size = sizeof(info)};
    assert_ok(rp_srq_create(rig->pd, NULL, &srq));
    assert_ok(rig_qp(rig, (rp_qp_attr){.srq = srq}, &qp));
    assert_fails(rp_post_recv(qp, &(rp_recv_wr){0}, 1, NULL), RP_ERR_INVALID, "post it there");
    assert_ok(rp_post_srq_recv(srq, &(rp_recv_wr){0}, 1, NULL));
    assert_fails(rp_post_srq_recv(srq, &(rp_recv_wr){.sge_count = 2}, 1, NULL), RP_ERR_LIMIT,
                 "max_sge");
    expect_status(rp_srq_arm(srq, 1025), RP_ERR_LIMIT);
    assert_ok(rp_srq_arm(srq, 10));
    assert_ok(rp_srq_query(srq, &info));
    expect(info.depth == 1024 && info.max_sge == 1 && info.limit == 10);
    assert_fails(rp_srq_destroy(srq), RP_ERR_BUSY, "QP");
    assert_ok(rp_qp_destroy(qp));
    assert_ok(rp_srq_destroy(srq));
}

static void datagrams_need_a_handle_of_their_pd(void **state)
{
    const struct rig *rig = *state;
    const uint8_t grh[RP_GRH_SIZE] = {0};
    rp_ah_attr attr = {.size = sizeof(attr), .service_level = 16};
    rp_pd *other = NULL;
    rp_qp *qp = NULL;
    rp_ah *ah = NULL;
    assert_ok(rig_qp(rig, (rp_qp_attr){.type = RP_QP_UD}, &qp));
    expect(state_of(qp) == RP_QP_RTS && info_of(qp).local.qkey == RP_DEFAULT_QKEY);
    assert_fails(rp_ah_create(rig->pd, &attr, &ah), RP_ERR_INVALID, "0 to 15");
    assert_fails(rp_ah_create_reply(rig->pd, &(rp_wc){0}, grh, 0, &ah), RP_ERR_INVALID, "receive");

    assert_ok(rp_pd_create(rig->device, &other));
    assert_ok(
        rp_ah_create_reply(other, &(rp_wc){.opcode = RP_WC_RECV, .source_lid = 5}, grh, 0, &ah));
    assert_ok(rp_ah_query(ah, &attr));
    expect(attr.lid == 5 && attr.port == 2 && attr.hop_limit == 64);
    assert_fails(rp_post_send(qp, &(rp_send_wr){0}, 1, NULL), RP_ERR_INVALID, "needs an address");
    assert_fails(rp_post_send(qp, &(rp_send_wr){.ah = ah}, 1, NULL), RP_ERR_INVALID, "another PD");
    assert_fails(rp_post_send(qp, &(rp_send_wr){.opcode = RP_OP_READ}, 1, NULL), RP_ERR_INVALID,
                 "UD");
    assert_fails(rp_connect(qp, "127.0.0.1:1", NULL), RP_ERR_INVALID, "UD");
    assert_fails(rp_pd_destroy(other), RP_ERR_BUSY, "AH");
    assert_ok(rp_ah_destroy(ah));
    assert_ok(rp_pd_destroy(other));
    assert_ok(rp_qp_destroy(qp));
}

static void the_backend_sees_each_membership_once(void **state)
{
    const struct rig *rig = *state;
    const rp_gid group = {{0xff, 1}};
    rp_qp *qp = NULL;
    assert_ok(rig_qp(rig, (rp_qp_attr){.type = RP_QP_UD}, &qp));
    assert_fails(rp_multicast_attach(rig->qp, &group, 0), RP_ERR_INVALID, "UD");
    assert_fails(rp_multicast_attach(qp, &peer.gid, 0), RP_ERR_INVALID, "0xff");
    fake.failing = "attach";
    expect_status(rp_multicast_attach(qp, &group, 0), RP_ERR_SYSTEM);
    fake.failing = NULL;
    assert_ok(rp_multicast_attach(qp, &group, 0));
    assert_ok(rp_multicast_attach(qp, &group, 0));
    expect_equal(fake.attachments, 1);
    assert_fails(rp_qp_destroy(qp), RP_ERR_BUSY, "multicast");
    assert_ok(rp_multicast_detach(qp, &group, 0));
    expect_status(rp_multicast_detach(qp, &group, 0), RP_ERR_NOT_FOUND);
    assert_ok(rp_qp_destroy(qp));
}

static void many_connections_cost_no_descriptors_and_lose_no_events(void **state)
{
    const struct rig *rig = *state;
    static rp_qp *qps[MANY_QPS];
    const rp_conn_attr attr = {.size = sizeof(attr), .flags = RP_CONN_NONBLOCK};
    const unsigned before = count_descriptors();
    fake.answers_at_once = true;
    for (size_t i = 0; i < MANY_QPS; i++) {
        assert_ok(rig_qp(rig, (rp_qp_attr){0}, &qps[i]));
        assert_ok(rp_connect(qps[i], "127.0.0.1:1", &attr));
        assert_ok(rp_post_send(qps[i], &(rp_send_wr){0}, 1, NULL));
        assert_ok(rp_disconnect(qps[i]));
    }
    expect_equal(count_descriptors(), before);
    for (size_t i = 0; i < MANY_QPS; i++) {
        expect(take_event(rp_device_events(rig->device), RP_EVENT_CONNECTED).qp == qps[i]);
        expect(take_event(rp_device_events(rig->device), RP_EVENT_DISCONNECTED).qp == qps[i]);
        assert_ok(rp_qp_destroy(qps[i]));
    }
    expect_equal(rig->device->counters.retired.posted[RP_OP_SEND].requests, MANY_QPS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(defaults_fit_the_device),
        RIG_TEST(each_bad_attribute_is_named),
        RIG_TEST(only_legal_steps_change_the_state),
        RIG_TEST(tuning_changes_only_while_an_adapter_allows_it),
        RIG_TEST(each_refused_send_is_explained),
        RIG_TEST(an_srq_takes_its_qps_receives),
        RIG_TEST(datagrams_need_a_handle_of_their_pd),
        RIG_TEST(the_backend_sees_each_membership_once),
        RIG_TEST(many_connections_cost_no_descriptors_and_lose_no_events),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
