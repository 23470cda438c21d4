/* Creating QPs, their state changes, and the choice of path. */
#include <stdlib.h>

#include "fixture.h"
#include "ib/ib.h"

static void assert_gid(rp_gid found, const char *wanted)
{
    const rp_gid gid = gid_of(wanted);
    assert_memory_equal(&found, &gid, sizeof gid);
}

static rp_status connect_to(const char *gid, uint32_t lid)
{
    const rp_endpoint peer = {.gid = gid_of(gid), .qp_num = 5, .lid = lid};
    return rp_connect_endpoint(rig.qp, &peer);
}

static void takes_a_refused_inline_size_as_a_hint(void **state)
{
    (void)state;
    fake.max_inline = 60;
    make_qp((rp_qp_attr){.max_inline = 400, .max_send_sge = RP_MAX_SGE});
    assert_int_equal(query_qp().max_inline, 50);
    assert_int_equal(query_qp().max_send_sge, RP_MAX_SGE);
    fake.max_inline = 0;
    make_qp((rp_qp_attr){.flags = RP_QP_SIGNAL_ALL});
    assert_int_equal(query_qp().max_inline, 0);
    assert_int_equal(query_qp().max_send_sge, 2);
    assert_int_equal(fake.qp->init.sq_sig_all, 1);
}

static void refuses_sizes_that_fit_only_one_at_a_time(void **state)
{
    (void)state;
    open_rig();
    const rp_qp_attr attr = {.size = sizeof attr,
                             .send_cq = rig.cq,
                             .send_depth = FAKE_QUEUE_MAX,
                             .max_send_sge = RP_MAX_SGE};
    assert_refused(rp_qp_create(rig.pd, &attr, &rig.qp), RP_ERR_LIMIT, "256 sends of 16 entries");
}

static void gives_the_adapter_its_own_units(void **state)
{
    (void)state;
    make_connected_qp((rp_qp_attr){.tuning = {.ack_timeout_us = 1000,
                                              .retries = RP_RETRY_NONE,
                                              .rnr_delay_us = 500,
                                              .rnr_retries = RP_RETRY_FOREVER,
                                              .reads_in_flight = 3,
                                              .mtu = 512,
                                              .deny_access = RP_ACCESS_REMOTE_WRITE}});
    const struct ibv_qp_attr *attr = &fake.qp->attr;
    const rp_qp_info info = query_qp();
    assert_int_equal(attr->qp_state, IBV_QPS_RTS);
    assert_int_equal(attr->timeout, 8);
    assert_int_equal(info.tuning.ack_timeout_us, 1049);
    assert_int_equal(attr->min_rnr_timer, 12);
    assert_int_equal(info.tuning.rnr_delay_us, 640);
    assert_int_equal(attr->retry_cnt, 0);
    assert_int_equal(attr->rnr_retry, 7);
    assert_int_equal(attr->max_rd_atomic, 3);
    assert_int_equal(attr->max_dest_rd_atomic, 3);
    assert_int_equal(attr->path_mtu, IBV_MTU_512);
    assert_int_equal(attr->qp_access_flags, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
    assert_int_equal(attr->dest_qp_num, FAKE_PEER_QP);
    assert_int_equal(attr->rq_psn, FAKE_PEER_PSN);
    assert_int_equal(attr->sq_psn, info.local.psn);

    const rp_qp_change change = {.size = sizeof change, .tuning.rnr_delay_us = 655360};
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RTS, &change));
    assert_int_equal(attr->min_rnr_timer, 0);
}

static void never_lets_soft_roce_retry_for_ever(void **state)
{
    (void)state;
    make_connected_qp((rp_qp_attr){0});
    assert_int_equal(fake.qp->attr.retry_cnt, 7);
    release_rig();
    fake.device.vendor_id = FAKE_SOFT_ROCE;
    make_qp((rp_qp_attr){0});
    assert_ok(rp_connect(rig.qp, "10.0.0.2:1", NULL));
    assert_int_equal(fake.param.retry_count, 6);
    assert_int_equal(fake.qp->attr.retry_cnt, 6);
    assert_int_equal(query_qp().tuning.retries, 6);
}

static void rounds_every_time_up_to_the_nearest_code(void **state)
{
    (void)state;
    assert_int_equal(rp__ib_ack_timeout_us(14), 67109);
    assert_int_equal(rp__ib_ack_timeout_code(1), 1);
    assert_int_equal(rp__ib_ack_timeout_us(rp__ib_ack_timeout_code(UINT32_MAX)), UINT32_MAX);
    for (uint8_t code = 1; code < 30; code++) {
        assert_int_equal(rp__ib_ack_timeout_code(rp__ib_ack_timeout_us(code)), code);
        assert_int_equal(rp__ib_ack_timeout_code(rp__ib_ack_timeout_us(code) + 1), code + 1);
    }
    assert_int_equal(rp__ib_rnr_delay_us(1), 10);
    assert_int_equal(rp__ib_rnr_delay_us(5), 60);
    assert_int_equal(rp__ib_rnr_delay_us(31), 491520);
    assert_int_equal(rp__ib_rnr_delay_us(0), 655360);
    for (uint8_t code = 1; code < 32; code++) {
        assert_int_equal(rp__ib_rnr_delay_code(rp__ib_rnr_delay_us(code)), code);
        assert_int_equal(rp__ib_rnr_delay_code(rp__ib_rnr_delay_us(code) + 1), (code + 1) % 32);
    }
}

static void takes_the_smaller_mtu_of_the_two_ports(void **state)
{
    (void)state;
    rp_endpoint peer = peer_endpoint;
    for (peer.mtu = 256; peer.mtu <= 4096; peer.mtu *= 2) {
        make_qp((rp_qp_attr){0});
        assert_ok(rp_connect_endpoint(rig.qp, &peer));
        assert_int_equal(128U << fake.qp->attr.path_mtu, peer.mtu < 1024 ? peer.mtu : 1024);
    }
}

static void prefers_roce_v2_and_the_peers_family(void **state)
{
    (void)state;
    static const struct {
        const char *peer;
        uint8_t index;
    } rows[] = {{"::ffff:10.0.0.2", 3}, {"fd00::2", 6}, {"fe80::2", 1}};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        make_qp((rp_qp_attr){0});
        assert_gid(query_qp().local.gid, "::ffff:10.0.0.1");
        assert_ok(connect_to(rows[i].peer, 0));
        assert_int_equal(fake.qp->attr.ah_attr.grh.sgid_index, rows[i].index);
        assert_int_equal(fake.qp->attr.ah_attr.grh.hop_limit, 64);
        assert_true(fake.qp->attr.ah_attr.is_global);
    }
}

static void sends_from_the_gid_that_it_announced_wherever_that_has_moved(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){0});
    fake.gids[3].gid_index = 9;
    fake_add_gid(12, "::ffff:10.9.9.1", IBV_GID_TYPE_ROCE_V2);
    assert_ok(connect_to("::ffff:10.9.9.2", 0));
    assert_int_equal(fake.qp->attr.ah_attr.grh.sgid_index, 9);

    const rp_ah_attr near = {.size = sizeof near, .gid = gid_of("::ffff:10.9.9.2")};
    assert_ok(rp_ah_create(rig.pd, &near, &rig.ah));
    assert_int_equal(fake.ah.grh.sgid_index, 12);
}

static void works_with_only_ipv6_or_no_gid_yet(void **state)
{
    (void)state;
    fake.gid_count = 0;
    make_qp((rp_qp_attr){0});
    assert_refused(connect_to("fd00::2", 0), RP_ERR_UNREACHABLE, "an IPv6 address");
    fake_add_gid(2, "fe80::1", IBV_GID_TYPE_ROCE_V2);
    fake_add_gid(5, "fd00::1", IBV_GID_TYPE_ROCE_V2);
    assert_gid(query_qp().local.gid, "fd00::1");
    assert_refused(connect_to("::ffff:10.0.0.2", 0), RP_ERR_UNREACHABLE, "an IPv4 address");
    fake_fail("ibv_modify_qp", ETIMEDOUT);
    assert_refused(connect_to("fd00::2", 0), RP_ERR_UNREACHABLE, "no route");
    assert_int_equal(query_qp().state, RP_QP_INIT);
    assert_ok(connect_to("fd00::2", 0));
    assert_int_equal(fake.qp->attr.ah_attr.grh.sgid_index, 5);
}

static void obeys_the_gid_index_setting(void **state)
{
    (void)state;
    setenv("RDMAPROXY_GID_INDEX", "2", 1);
    make_connected_qp((rp_qp_attr){0});
    assert_int_equal(fake.qp->attr.ah_attr.grh.sgid_index, 2);
    release_rig();
    setenv("RDMAPROXY_GID_INDEX", "4", 1);
    make_qp((rp_qp_attr){0});
    assert_refused(connect_to("::ffff:10.0.0.2", 0), RP_ERR_UNREACHABLE, "index 4");
}

static void addresses_infiniband_by_lid(void **state)
{
    (void)state;
    fake_use_infiniband();
    make_qp((rp_qp_attr){0});
    assert_int_equal(query_qp().local.lid, 7);
    assert_gid(query_qp().local.gid, "fe80::2:c903:1");
    assert_refused(connect_to("fe80::2:c903:9", 0), RP_ERR_UNREACHABLE, "subnet manager");
    assert_ok(connect_to("fe80::2:c903:9", 9));
    assert_int_equal(fake.qp->attr.ah_attr.dlid, 9);
    assert_false(fake.qp->attr.ah_attr.is_global);

    make_qp((rp_qp_attr){0});
    assert_ok(connect_to("fec0::2:c903:9", 9));
    assert_true(fake.qp->attr.ah_attr.is_global);

    fake.ports[1].flags = IBV_QPF_GRH_REQUIRED;
    make_qp((rp_qp_attr){0});
    assert_ok(connect_to("fe80::2:c903:9", 9));
    assert_true(fake.qp->attr.ah_attr.is_global);
}

static void fails_from_any_state_and_starts_again(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){.flags = RP_QP_START_RESET});
    assert_ok(rp_qp_modify(rig.qp, RP_QP_ERROR, NULL));
    assert_int_equal(fake.qp->attr.qp_state, IBV_QPS_ERR);
    post_receives(1, 1);
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RESET, NULL));
    assert_ok(rp_qp_modify(rig.qp, RP_QP_INIT, NULL));
    assert_ok(rp_connect_endpoint(rig.qp, &peer_endpoint));
    /* A failure of its former life does not fail it again. */
    assert_flushed((uint64_t[]){1}, 1);
    assert_int_equal(query_qp().state, RP_QP_RTS);
}

static void learns_of_states_that_the_adapter_chose(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){.type = RP_QP_UD, .qkey = 77});
    assert_int_equal(fake.qp->attr.qkey, 77);
    fake.qp->attr.qp_state = IBV_QPS_SQE;
    assert_int_equal(query_qp().state, RP_QP_SQE);
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RTS, &(rp_qp_change){sizeof(rp_qp_change), .qkey = 78}));
    assert_int_equal(fake.qp->attr.qkey, 78);
    assert_int_equal(query_qp().local.qkey, 78);
    fake.qp->attr.qp_state = IBV_QPS_ERR;
    assert_status(rp_qp_modify(rig.qp, RP_QP_RTS, NULL), RP_ERR_STATE);
}

static rp_ah_attr reply_to(uint32_t flags, const uint8_t *grh)
{
    const rp_wc wc = {
        .opcode = RP_WC_RECV, .flags = flags, .length = 40, .source_lid = 9, .service_level = 3};
    rp_ah_attr attr = {.size = sizeof attr};
    open_rig();
    assert_ok(rp_ah_destroy(rig.ah));
    assert_ok(rp_ah_create_reply(rig.pd, &wc, grh, 0, &rig.ah));
    assert_ok(rp_ah_query(rig.ah, &attr));
    return attr;
}

static void finds_the_way_back_to_a_datagrams_sender(void **state)
{
    (void)state;
    uint8_t grh[RP_GRH_SIZE] = {0x61, 0x23, 0x45, 0x67, [8] = 0xfd, [20] = 0x45, [23] = 2};
    rp_ah_attr attr = reply_to(RP_WC_HAS_GRH, grh);
    assert_gid(attr.gid, "fd00::4500:2");
    assert_int_equal(attr.traffic_class, 0x12);
    assert_int_equal(fake.ah.grh.flow_label, 0x34567);

    /* An IPv4 header, behind what is left of that IPv6 one. */
    static const uint8_t ipv4[] = {0x45, 8,    0,  60, 0, 0, 0x40, 0, 64, 17,
                                   0x26, 0xa7, 10, 0,  0, 2, 10,   0, 0,  1};
    memcpy(&grh[20], ipv4, sizeof ipv4);
    attr = reply_to(RP_WC_HAS_GRH, grh);
    assert_gid(attr.gid, "::ffff:10.0.0.2");
    assert_int_equal(attr.traffic_class, 8);

    release_rig();
    fake_use_infiniband();
    reply_to(0, grh);
    assert_int_equal(fake.ah.dlid, 9);
    assert_int_equal(fake.ah.sl, 3);
    assert_false(fake.ah.is_global);
}

static void joins_and_reaches_a_group(void **state)
{
    (void)state;
    const rp_ah_attr group = {.size = sizeof group, .gid = gid_of("ff0e::ffff:239.1.1.1")};
    make_qp((rp_qp_attr){.type = RP_QP_UD});
    fake_fail("ibv_attach_mcast", ENOMEM);
    assert_status(rp_multicast_attach(rig.qp, &group.gid, 0xc001), RP_ERR_LIMIT);
    assert_ok(rp_multicast_attach(rig.qp, &group.gid, 0xc001));
    assert_int_equal(fake.ah.dlid, 0xc001);
    assert_ok(rp_multicast_detach(rig.qp, &group.gid, 0xc001));
    fake_fail("ibv_create_ah", ENETUNREACH);
    assert_refused(rp_ah_create(rig.pd, &group, &rig.ah), RP_ERR_UNREACHABLE, "no route");
    assert_ok(rp_ah_create(rig.pd, &group, &rig.ah));
    assert_int_equal(fake.ah.grh.sgid_index, 3);
}

static void halves_an_inline_size_refused_without_an_errno(void **state)
{
    (void)state;
    fake.max_inline = 96;
    fake.keeps_errno = true;
    open_rig();
    errno = EAGAIN;
    make_qp((rp_qp_attr){.max_inline = 256});
    assert_int_equal(query_qp().max_inline, 64);
}

static void takes_the_path_from_the_tuning(void **state)
{
    (void)state;
    make_connected_qp((rp_qp_attr){
        .tuning = {
            .traffic_class = 104, .service_level = 3, .flow_label = 0x12345, .pkey_index = 1}});
    assert_int_equal(fake.qp->attr.ah_attr.grh.traffic_class, 104);
    assert_int_equal(fake.qp->attr.ah_attr.grh.flow_label, 0x12345);
    assert_int_equal(fake.qp->attr.ah_attr.sl, 3);
    assert_int_equal(fake.qp->attr.pkey_index, 1);

    const rp_qp_change late = {.size = sizeof late, .peer = &peer_endpoint, .tuning.pkey_index = 1};
    make_qp((rp_qp_attr){0});
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RTR, &late));
    assert_int_equal(fake.qp->attr.pkey_index, 1);
    make_qp((rp_qp_attr){.type = RP_QP_UD, .tuning.pkey_index = 1});
    assert_int_equal(fake.qp->attr.pkey_index, 1);
}

static void prefers_a_gid_of_this_network_namespace(void **state)
{
    (void)state;
    fake.gid_count = 0;
    fake_add_gid(0, "::ffff:203.0.113.77", IBV_GID_TYPE_ROCE_V2);
    fake_add_gid(1, "::ffff:127.0.0.1", IBV_GID_TYPE_ROCE_V2);
    make_qp((rp_qp_attr){0});
    assert_gid(query_qp().local.gid, "::ffff:127.0.0.1");
}

static void asks_for_no_more_gids_than_the_kernel_can_return(void **state)
{
    (void)state;
    fake.ports[1].gid_tbl_len = 4096;
    make_qp((rp_qp_attr){0});
    assert_gid(query_qp().local.gid, "::ffff:10.0.0.1");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(takes_a_refused_inline_size_as_a_hint),
        TEST(refuses_sizes_that_fit_only_one_at_a_time),
        TEST(gives_the_adapter_its_own_units),
        TEST(never_lets_soft_roce_retry_for_ever),
        TEST(rounds_every_time_up_to_the_nearest_code),
        TEST(takes_the_smaller_mtu_of_the_two_ports),
        TEST(prefers_roce_v2_and_the_peers_family),
        TEST(sends_from_the_gid_that_it_announced_wherever_that_has_moved),
        TEST(works_with_only_ipv6_or_no_gid_yet),
        TEST(obeys_the_gid_index_setting),
        TEST(addresses_infiniband_by_lid),
        TEST(fails_from_any_state_and_starts_again),
        TEST(learns_of_states_that_the_adapter_chose),
        TEST(finds_the_way_back_to_a_datagrams_sender),
        TEST(joins_and_reaches_a_group),
        TEST(halves_an_inline_size_refused_without_an_errno),
        TEST(takes_the_path_from_the_tuning),
        TEST(prefers_a_gid_of_this_network_namespace),
        TEST(asks_for_no_more_gids_than_the_kernel_can_return),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
