/* Managed connections, against a scripted peer. */
#include "fixture.h"

#define PEER "10.0.0.2:7471"
#define REPLY(name, ...) ((struct fake_reply){.type = RDMA_CM_EVENT_##name, __VA_ARGS__})
#define REJECTION(reason) REPLY(REJECTED, .status = (reason))

static const rp_conn_attr hello = {
    .size = sizeof hello, .private_data = "hello", .private_data_length = 5};

static rp_conn_info query_connection(void)
{
    rp_conn_info info = {.size = sizeof info};
    assert_ok(rp_conn_query(rig.qp, &info));
    return info;
}

static void connects_a_qp_that_already_has_receives(void **state)
{
    (void)state;
    fake.on_connect[0] = REPLY(CONNECT_RESPONSE, .data = "welcome", .reads = 2);
    make_qp((rp_qp_attr){.tuning = {.ack_timeout_us = 1000, .rnr_retries = 3}});
    post_receives(1, 1);
    assert_ok(rp_connect(rig.qp, PEER, &hello));
    assert_string_equal(fake.data, "hello");
    assert_int_equal(fake.param.qp_num, rp_qp_num(rig.qp));
    assert_int_equal(fake.param.rnr_retry_count, 3);
    assert_int_equal(fake.qp->attr.qp_state, IBV_QPS_RTS);
    assert_int_equal(fake.qp->attr.pkey_index, 1);
    assert_int_equal(fake.qp->attr.timeout, 8);
    assert_int_equal(fake.qp->receives.count, 1);

    const rp_conn_info conn = query_connection();
    const rp_qp_info info = query_qp();
    assert_string_equal((const char *)conn.private_data, "welcome");
    assert_string_equal(conn.local_address, "10.0.0.1:40000");
    assert_string_equal(conn.peer_address, PEER);
    assert_int_equal(info.peer.qp_num, FAKE_PEER_QP);
    assert_int_equal(info.local.psn, FAKE_OWN_PSN);
    assert_memory_equal(&info.peer.gid, &peer_endpoint.gid, sizeof(rp_gid));
    assert_int_equal(info.tuning.reads_in_flight, 2);
}

static void stays_in_init_after_each_failed_attempt(void **state)
{
    (void)state;
    const struct {
        struct fake_reply reply;
        rp_status status;
        const char *words;
    } rows[] = {
        {REJECTION(8), RP_ERR_REFUSED, "nothing listens"},
        {REJECTION(3), RP_ERR_REJECTED, "reason 3"},
        {REPLY(UNREACHABLE, .status = -ETIMEDOUT), RP_ERR_TIMEOUT, "no RDMA device answers"},
        {REPLY(CONNECT_ERROR, .status = -EINVAL), RP_ERR_DISCONNECTED, "broke off"},
        {REPLY(ROUTE_ERROR, .status = -ENETUNREACH), RP_ERR_UNREACHABLE, "no route"},
        {REPLY(ADDR_ERROR, .status = -ETIMEDOUT), RP_ERR_UNREACHABLE, "does not answer"},
        {REPLY(REJECTED, .status = 28, .data = "full"), RP_ERR_REJECTED, PEER},
    };
    make_qp((rp_qp_attr){0});
    post_receives(1, 1);
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        fake.on_connect[i] = rows[i].reply;
        assert_refused(rp_connect(rig.qp, PEER, NULL), rows[i].status, rows[i].words);
        assert_int_equal(fake.qp->attr.qp_state, IBV_QPS_INIT);
        assert_int_equal(fake.live_ids, 1); /* the idle one that watches the device */
    }
    assert_string_equal((const char *)query_connection().private_data, "full");

    fake.on_resolve.silent = true;
    assert_status(rp_connect(rig.qp, PEER, &(rp_conn_attr){sizeof hello, .timeout_ms = 1}),
                  RP_ERR_TIMEOUT);
    fake.on_resolve.silent = false;
    assert_ok(rp_connect(rig.qp, PEER, NULL));
    assert_int_equal(fake.qp->receives.count, 1);
}

static void names_the_missing_module(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){0});
    fake_fail("rdma_create_event_channel", ENODEV);
    assert_refused(rp_connect(rig.qp, PEER, NULL), RP_ERR_UNSUPPORTED, "modprobe rdma_ucm");
    assert_ok(rp_connect_endpoint(rig.qp, &peer_endpoint));
}

static void keeps_to_its_own_device(void **state)
{
    (void)state;
    fake.routed_adapter = fake.source_adapter = 1;
    make_qp((rp_qp_attr){0});
    assert_refused(rp_connect(rig.qp, PEER, NULL), RP_ERR_UNREACHABLE, "through fake1");
    assert_refused(rp_listen(rig.device, "10.0.1.1:1", NULL, &rig.listener), RP_ERR_UNREACHABLE,
                   "not an address of fake0");
    fake.source_adapter = 0;
    assert_ok(rp_connect(rig.qp, "[fe80::2]:1", NULL));
}

static void opens_the_device_that_has_the_route(void **state)
{
    (void)state;
    fake.on_resolve.type = RDMA_CM_EVENT_ADDR_ERROR;
    assert_status(rp_device_open_route("192.0.2.1:1", NULL, &rig.device), RP_ERR_UNREACHABLE);
    fake.on_resolve.type = RDMA_CM_EVENT_ADDR_RESOLVED;
    fake.routed_adapter = 1;
    assert_ok(rp_device_open_route(PEER, NULL, &rig.device));
    assert_string_equal(rp_device_name(rig.device), "fake1");
}

static void reaches_this_host_through_the_ports_address(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){0});
    assert_ok(rp_connect(rig.qp, "127.0.0.1:5", NULL));
    assert_string_equal(query_connection().peer_address, "10.0.0.1:5");
    make_qp((rp_qp_attr){0});
    assert_ok(rp_connect(rig.qp, "[::]:5", NULL));
    assert_string_equal(query_connection().peer_address, "[fd00::1]:5");
    release_rig();

    fake_use_infiniband();
    make_qp((rp_qp_attr){0});
    assert_ok(rp_connect(rig.qp, "127.0.0.1:5", NULL));
    assert_string_equal(query_connection().peer_address, "127.0.0.1:5");
}

static void lowers_the_mtu_for_the_qp_or_the_peer(void **state)
{
    (void)state;
    fake.route_mtu = IBV_MTU_4096;
    fake.on_connect[0] = REJECTION(26);
    fake.on_connect[1] = REPLY(REJECTED, .status = 28, .data = "rdmaproxy: MTU too large \2");
    make_qp((rp_qp_attr){.tuning.mtu = 2048});
    assert_ok(rp_connect(rig.qp, PEER, &hello));
    assert_int_equal(fake.requests, 3);
    assert_string_equal(fake.data, "hello");
    assert_int_equal(fake.qp->attr.path_mtu, IBV_MTU_512);

    /* A hint that would change nothing is a rejection like any other. */
    fake.on_connect[3] = REPLY(REJECTED, .status = 28, .data = "rdmaproxy: MTU too large \377");
    make_qp((rp_qp_attr){0});
    assert_status(rp_connect(rig.qp, PEER, NULL), RP_ERR_REJECTED);
}

static void gives_up_on_a_peer_that_always_finds_it_stale(void **state)
{
    (void)state;
    for (int i = 0; i < 7; i++)
        fake.on_connect[i] = REJECTION(10);
    make_qp((rp_qp_attr){0});
    assert_status(rp_connect(rig.qp, PEER, NULL), RP_ERR_PROTOCOL);
    fake.requests = 6;
    assert_ok(rp_connect(rig.qp, PEER, NULL));
}

static void leaves_the_qp_to_an_iwarp_driver(void **state)
{
    (void)state;
    fake.transport = IBV_TRANSPORT_IWARP;
    fake.on_connect[0] = REJECTION(-ECONNRESET);
    fake.on_connect[1] = REPLY(ESTABLISHED, .data = "welcome");
    make_qp((rp_qp_attr){0});
    assert_status(rp_connect(rig.qp, PEER, NULL), RP_ERR_REFUSED);
    assert_ok(rp_connect(rig.qp, PEER, NULL));
    post_sends(1, 1);
}

static void lingers_until_the_peer_has_heard_the_disconnect(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){0});
    post_receives(1, 1);
    assert_ok(rp_connect(rig.qp, PEER, NULL));
    assert_ok(rp_disconnect(rig.qp));
    next_event(RP_EVENT_DISCONNECTED);
    assert_flushed((uint64_t[]){1}, 1);
    make_qp((rp_qp_attr){0});
    assert_int_equal(fake.disconnects, 1);
    assert_int_equal(fake.live_ids, 2);
    fake_cm_raise(fake.id, REPLY(DISCONNECTED, .status = 0));
    await_count(&fake.live_ids, 1);
    assert_no_more_events();
}

static void answers_the_peers_disconnect(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){0});
    post_receives(1, 1);
    assert_ok(rp_connect(rig.qp, PEER, NULL));
    fake_cm_raise(fake.id, REPLY(ADDR_CHANGE, .status = 0));
    fake_cm_raise(fake.id, REPLY(DISCONNECTED, .status = 0));
    assert_ptr_equal(next_event(RP_EVENT_DISCONNECTED).qp, rig.qp);
    assert_int_equal(fake_read(&fake.disconnects), 1);
    assert_flushed((uint64_t[]){1}, 1);
}

/* Returns the listener's identifier. */
static struct rdma_cm_id *listen_at(const char *address, uint32_t backlog)
{
    const rp_listen_attr attr = {.size = sizeof attr, .backlog = backlog};
    make_qp((rp_qp_attr){0});
    assert_ok(rp_listen(rig.device, address, &attr, &rig.listener));
    return fake.id;
}

static rp_request *take_request(struct rdma_cm_id *listener, const char *peer)
{
    rp_request *request = NULL;
    fake_request(listener, peer, 0, (struct fake_reply){.data = "hello", .reads = 1});
    assert_ok(rp_listener_wait(rig.listener, &request, PATIENCE_MS));
    return request;
}

static void accepts_and_rejects_with_data(void **state)
{
    (void)state;
    struct rdma_cm_id *listener = listen_at("*:0", 0);
    rp_conn_info info = {.size = sizeof info};
    assert_int_equal(rp_listener_port(rig.listener), 40000);
    assert_ok(rp_reject(take_request(listener, "10.0.0.2"), "no", 2));
    assert_string_equal(fake.data, "no");

    rp_request *request = take_request(listener, "10.0.0.2");
    assert_ok(rp_request_query(request, &info));
    assert_string_equal((const char *)info.private_data, "hello");
    assert_string_equal(info.peer_address, "10.0.0.2:40001");
    assert_ok(rp_accept(request, rig.qp, &hello));
    assert_string_equal(fake.data, "hello");
    assert_int_equal(fake.param.initiator_depth, 1);
    assert_int_equal(fake.qp->attr.max_rd_atomic, 1);
    assert_int_equal(fake.qp->attr.qp_state, IBV_QPS_RTS);
}

static void says_why_it_cannot_listen(void **state)
{
    (void)state;
    open_rig();
    fake_fail("rdma_bind_addr", EADDRINUSE);
    assert_refused(rp_listen(rig.device, "*:5", NULL, &rig.listener), RP_ERR_ADDRESS_IN_USE, ":5");
    /* What the kernel says of a taken port if either listener is a wildcard. */
    fake_fail("rdma_bind_addr", EADDRNOTAVAIL);
    assert_status(rp_listen(rig.device, "*:5", NULL, &rig.listener), RP_ERR_ADDRESS_IN_USE);
    fake_fail("rdma_bind_addr", ENODEV);
    assert_status(rp_listen(rig.device, "192.0.2.1:5", NULL, &rig.listener), RP_ERR_UNREACHABLE);
    fake_fail("rdma_bind_addr", EACCES);
    assert_status(rp_listen(rig.device, "*:5", NULL, &rig.listener), RP_ERR_PERMISSION);
}

static void rejects_what_the_application_must_not_see(void **state)
{
    (void)state;
    const struct fake_reply plain = {.reads = 1};
    struct rdma_cm_id *listener = listen_at("127.0.0.1:5", 1);
    assert_string_equal(rp_listener_address(rig.listener), "10.0.0.1:5");
    fake_request(listener, "10.0.0.2", 0, plain); /* from another host */
    fake_request(listener, "10.0.0.1", 1, plain); /* through another adapter */
    fake.route_mtu = IBV_MTU_2048;
    fake_request(listener, "10.0.0.1", 0, plain);
    await_count(&fake.rejections, 3);
    assert_string_equal(fake.data, "rdmaproxy: MTU too large \3");
    assert_false(is_readable(rp_listener_fd(rig.listener)));

    fake.route_mtu = IBV_MTU_1024;
    fake_request(listener, "10.0.0.1", 0, plain);
    fake_request(listener, "10.0.0.1", 0, plain); /* beyond the backlog */
    await_count(&fake.rejections, 4);
    assert_true(is_readable(rp_listener_fd(rig.listener)));
    release_rig();
    assert_int_equal(fake.rejections, 5);
}

static void refuses_an_mtu_above_the_qps_bound(void **state)
{
    (void)state;
    struct rdma_cm_id *listener = listen_at("*:5", 0);
    make_qp((rp_qp_attr){.tuning.mtu = 256});
    assert_refused(rp_accept(take_request(listener, "10.0.0.2"), rig.qp, NULL), RP_ERR_LIMIT,
                   "MTU");
    assert_int_equal(fake.rejections, 1);
}

static void notices_a_requester_that_gave_up(void **state)
{
    (void)state;
    struct rdma_cm_id *listener = listen_at("*:5", 0);
    rp_request *request = take_request(listener, "10.0.0.2");
    fake_cm_raise(fake.id, REJECTION(4));
    rp_request *later = take_request(listener, "10.0.0.2"); /* events keep their order */
    assert_status(rp_accept(request, rig.qp, NULL), RP_ERR_DISCONNECTED);
    assert_int_equal(query_qp().state, RP_QP_INIT);

    fake.on_accept = REJECTION(4);
    assert_status(rp_accept(later, rig.qp, NULL), RP_ERR_DISCONNECTED);
    assert_int_equal(query_qp().state, RP_QP_ERROR);
    fake.on_accept = REPLY(UNREACHABLE, .status = -ETIMEDOUT);
    make_qp((rp_qp_attr){0});
    assert_status(rp_accept(take_request(listener, "10.0.0.2"), rig.qp, NULL), RP_ERR_TIMEOUT);
}

static void counts_a_disconnect_as_a_lost_confirmation(void **state)
{
    (void)state;
    struct rdma_cm_id *listener = listen_at("*:5", 0);
    fake.on_accept = REPLY(DISCONNECTED, .status = 0);
    assert_ok(rp_accept(take_request(listener, "10.0.0.2"), rig.qp, NULL));
    next_event(RP_EVENT_DISCONNECTED);
}

static void owes_nothing_to_the_peer_from_before_a_reset(void **state)
{
    (void)state;
    fake.ports[1].active_mtu = IBV_MTU_4096;
    fake.route_mtu = IBV_MTU_512;
    struct rdma_cm_id *listener = listen_at("*:5", 0);
    make_qp((rp_qp_attr){.tuning = {.mtu = 2048, .reads_in_flight = 4}});
    assert_ok(rp_accept(take_request(listener, "10.0.0.2"), rig.qp, NULL));
    assert_int_equal(query_qp().tuning.mtu, 512);
    assert_int_equal(query_qp().tuning.reads_in_flight, 1);
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RESET, NULL));
    assert_int_equal(query_qp().tuning.mtu, 2048);
    assert_int_equal(query_qp().tuning.reads_in_flight, 4);

    assert_ok(rp_qp_modify(rig.qp, RP_QP_INIT, NULL));
    fake.route_mtu = IBV_MTU_2048;
    assert_ok(rp_accept(take_request(listener, "10.0.0.2"), rig.qp, NULL));
    const rp_qp_change lower = {.size = sizeof lower, .tuning.mtu = 256};
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RESET, &lower));
    assert_int_equal(query_qp().tuning.mtu, 256);
}

static void shares_a_wildcard_port_between_adapters(void **state)
{
    (void)state;
    const struct fake_reply plain = {.reads = 1};
    rp_device *second = NULL;
    rp_listener *its_listener = NULL;
    rp_request *request = NULL;
    assert_ok(rp_device_open("fake1", NULL, &second));
    assert_ok(rp_listen(second, "*:0", NULL, &its_listener));
    struct rdma_cm_id *shared = listen_at("*:40000", 0);
    assert_int_equal(fake.live_ids, 1);
    for (int i = 0; i < 10; i++) {
        fake_request(shared, "10.0.0.2", i % 2, plain);
        assert_ok(
            rp_listener_wait(i % 2 == 0 ? rig.listener : its_listener, &request, PATIENCE_MS));
        assert_ok(rp_reject(request, NULL, 0));
    }
    /* It outlives the listener and the device that made it. */
    assert_ok(rp_listener_destroy(its_listener));
    assert_ok(rp_device_close(second));
    assert_ok(rp_accept(take_request(shared, "10.0.0.2"), rig.qp, NULL));
}

static void connects_from_a_source_address(void **state)
{
    (void)state;
    fake.routed_adapter = 1;
    fake_use_infiniband();
    make_qp((rp_qp_attr){0});
    assert_refused(rp_connect(rig.qp, PEER, NULL), RP_ERR_UNREACHABLE, "rp_connect_from()");
    assert_refused(rp_connect(rig.qp, "127.0.0.1:1", NULL), RP_ERR_UNREACHABLE,
                   "instead of loopback");
    fake_fail("rdma_bind_addr", ENODEV);
    assert_refused(rp_connect_from(rig.qp, "10.0.0.9:0", PEER, NULL), RP_ERR_UNREACHABLE,
                   "not an address of fake0");
    assert_ok(rp_connect_from(rig.qp, "10.0.0.7:99", PEER, NULL));
    assert_string_equal(query_connection().local_address, "10.0.0.7:99");
}

static void gives_both_ends_their_path(void **state)
{
    (void)state;
    const rp_qp_attr attr = {.tuning = {.traffic_class = 104, .service_level = 3, .flow_label = 7}};
    struct rdma_cm_id *listener = listen_at("*:5", 0);
    for (int accepting = 0; accepting <= 1; accepting++) {
        make_qp(attr);
        assert_ok(accepting ? rp_accept(take_request(listener, "10.0.0.2"), rig.qp, NULL)
                            : rp_connect(rig.qp, PEER, NULL));
        assert_int_equal(fake.tos, 104);
        assert_int_equal(fake.qp->attr.ah_attr.grh.traffic_class, 104);
        assert_int_equal(fake.qp->attr.ah_attr.grh.flow_label, 7);
        assert_int_equal(fake.qp->attr.ah_attr.sl, 3);
    }
}

static void reports_that_the_peer_serves_no_reads(void **state)
{
    (void)state;
    fake.on_connect[0].reads = 0;
    make_qp((rp_qp_attr){0});
    assert_ok(rp_connect(rig.qp, PEER, NULL));
    assert_int_equal(query_qp().tuning.reads_in_flight, 0);
}

static void understands_siws_rejections(void **state)
{
    (void)state;
    fake.transport = IBV_TRANSPORT_IWARP;
    fake.device.vendor_id = FAKE_SIW;
    fake.on_connect[0] = REPLY(REJECTED, .status = -ECONNRESET, .data = "full");
    fake.on_connect[1] = REPLY(ESTABLISHED, .reads = 2);
    make_qp((rp_qp_attr){0});
    fake_fail("rdma_connect", ECONNREFUSED);
    assert_refused(rp_connect(rig.qp, PEER, NULL), RP_ERR_REFUSED, "nothing listens");
    assert_status(rp_connect(rig.qp, PEER, NULL), RP_ERR_REJECTED);
    assert_string_equal((const char *)query_connection().private_data, "full");
    assert_int_equal(query_qp().state, RP_QP_ERROR);
    assert_status(rp_qp_modify(rig.qp, RP_QP_RESET, NULL), RP_ERR_UNSUPPORTED);

    make_qp((rp_qp_attr){0});
    assert_ok(rp_connect(rig.qp, PEER, NULL));
    fake.qp->attr.qp_state = IBV_QPS_RTS;
    assert_int_equal(query_qp().tuning.reads_in_flight, 2);
    fake.qp->attr.qp_state = IBV_QPS_SQD; /* closing */
    assert_int_equal(query_qp().state, RP_QP_ERROR);
}

static void never_cuts_private_data_short(void **state)
{
    (void)state;
    char data[RP_ACCEPT_DATA_MAX + 2] = "";
    memset(data, 'x', sizeof data - 1);
    fake.transport = IBV_TRANSPORT_IWARP;
    fake.on_connect[0] = REPLY(ESTABLISHED, .data = data);
    struct rdma_cm_id *listener = listen_at("*:5", 0);
    assert_refused(rp_connect(rig.qp, PEER, NULL), RP_ERR_LIMIT, "197 bytes");
    data[RP_CONNECT_DATA_MAX + 1] = '\0';
    fake_request(listener, "10.0.0.2", 0, (struct fake_reply){.data = data});
    await_count(&fake.rejections, 1);
    assert_false(is_readable(rp_listener_fd(rig.listener)));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(connects_a_qp_that_already_has_receives),
        TEST(stays_in_init_after_each_failed_attempt),
        TEST(names_the_missing_module),
        TEST(keeps_to_its_own_device),
        TEST(opens_the_device_that_has_the_route),
        TEST(reaches_this_host_through_the_ports_address),
        TEST(lowers_the_mtu_for_the_qp_or_the_peer),
        TEST(gives_up_on_a_peer_that_always_finds_it_stale),
        TEST(leaves_the_qp_to_an_iwarp_driver),
        TEST(lingers_until_the_peer_has_heard_the_disconnect),
        TEST(answers_the_peers_disconnect),
        TEST(accepts_and_rejects_with_data),
        TEST(says_why_it_cannot_listen),
        TEST(rejects_what_the_application_must_not_see),
        TEST(refuses_an_mtu_above_the_qps_bound),
        TEST(notices_a_requester_that_gave_up),
        TEST(counts_a_disconnect_as_a_lost_confirmation),
        TEST(owes_nothing_to_the_peer_from_before_a_reset),
        TEST(shares_a_wildcard_port_between_adapters),
        TEST(connects_from_a_source_address),
        TEST(gives_both_ends_their_path),
        TEST(reports_that_the_peer_serves_no_reads),
        TEST(understands_siws_rejections),
        TEST(never_cuts_private_data_short),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
