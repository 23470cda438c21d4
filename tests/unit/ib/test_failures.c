/* Runs a scenario again and again, each time failing the next of its provider calls or allocations.
 * Every run must end with the status for that failure, or succeed, and leave nothing behind. */
#include "fixture.h"

#define STEP(call)                     \
    do {                               \
        const int result_ = (call);    \
        if (result_ < 0)               \
            return (rp_status)result_; \
    } while (0)

/* No code of ours gives this errno a meaning of its own. */
#define INJECTED EDQUOT
#define INJECTED_STATUS RP_ERR_NO_RESOURCES

static rp_status open_with_qp(rp_qp_type type)
{
    STEP(rp_device_open("fake0", NULL, &rig.device));
    STEP(rp_pd_create(rig.device, &rig.pd));
    STEP(rp_cq_create(rig.device, NULL, &rig.cq));
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = rig.cq, .type = type};
    return rp_qp_create(rig.pd, &attr, &rig.qp);
}

static rp_status ask_about_everything(void)
{
    rp_port_info port = {.size = sizeof port};
    rp_srq_info srq = {.size = sizeof srq};
    rp_gid gid;
    uint16_t pkey;
    STEP(open_with_qp(RP_QP_RC));
    STEP(rp_port_query(rig.device, 1, &port));
    STEP(rp_port_gid(rig.device, 1, 1, &gid, NULL));
    STEP(rp_port_pkey(rig.device, 1, 0, &pkey));
    STEP(rp_mr_alloc(rig.pd, 100, 0, &rig.mr));
    STEP(rp_srq_create(rig.pd, NULL, &rig.srq));
    STEP(rp_srq_arm(rig.srq, 5));
    STEP(rp_srq_query(rig.srq, &srq));
    assert_int_equal(srq.limit, 5);
    return rp_post_srq_recv(rig.srq, &(rp_recv_wr){0}, 1, NULL);
}

static rp_status live_a_raw_qps_life(void)
{
    rp_qp_info info = {.size = sizeof info};
    rp_wc wc;
    STEP(open_with_qp(RP_QP_RC));
    STEP(rp_post_recv(rig.qp, &(rp_recv_wr){0}, 1, NULL));
    STEP(rp_connect_endpoint(rig.qp, &peer_endpoint));
    STEP(rp_qp_query(rig.qp, &info));
    STEP(rp_post_send(rig.qp, &(rp_send_wr){0}, 1, NULL));
    STEP(rp_cq_arm(rig.cq, RP_ARM_ANY));
    STEP(rp_cq_poll(rig.cq, &wc, 1));
    STEP(rp_cq_resize(rig.cq, 100));
    STEP(rp_qp_drain(rig.qp, PATIENCE_MS));
    STEP(rp_qp_modify(rig.qp, RP_QP_RESET, NULL));
    return rp_qp_modify(rig.qp, RP_QP_ERROR, NULL);
}

static rp_status send_a_datagram(void)
{
    const uint8_t grh[RP_GRH_SIZE] = {[20] = 0x45};
    const rp_wc wc = {.opcode = RP_WC_RECV, .flags = RP_WC_HAS_GRH, .length = RP_GRH_SIZE};
    const rp_gid group = gid_of("ff0e::1");
    STEP(open_with_qp(RP_QP_UD));
    STEP(rp_multicast_attach(rig.qp, &group, 0));
    STEP(rp_multicast_detach(rig.qp, &group, 0));
    STEP(rp_ah_create_reply(rig.pd, &wc, grh, 0, &rig.ah));
    STEP(rp_post_send(rig.qp, &(rp_send_wr){.ah = rig.ah}, 1, NULL));
    return rp_qp_drain(rig.qp, PATIENCE_MS);
}

static rp_status connect_and_leave(void)
{
    fake.on_connect[0] = (struct fake_reply){.type = RDMA_CM_EVENT_REJECTED, .status = 26};
    STEP(open_with_qp(RP_QP_RC));
    STEP(rp_connect(rig.qp, "10.0.0.2:1", NULL));
    STEP(rp_qp_destroy(rig.qp));
    rig.qp = NULL;
    return RP_OK;
}

static rp_status listen_and_accept(void)
{
    rp_request *request = NULL;
    STEP(open_with_qp(RP_QP_RC));
    STEP(rp_listen(rig.device, "10.0.0.1:1", NULL, &rig.listener));
    fake_request(fake.id, "10.0.0.2", 0, (struct fake_reply){.reads = 1});
    /* If the request cannot be queued, the requester hears of it and the listener does not. */
    while (rp_listener_wait(rig.listener, &request, 1) == RP_ERR_TIMEOUT)
        if (fake_read(&fake.rejections) != 0)
            return rp_fail(RP_ERR_NO_MEMORY, "the request was rejected");
    return rp_accept(request, rig.qp, NULL);
}

static bool is_among(const char *call, const char *const *calls)
{
    for (; *calls != NULL; calls++)
        if (strcmp(call, *calls) == 0)
            return true;
    return false;
}

static bool status_fits(const char *call, rp_status status)
{
    static const char *const allocations[] = {"malloc", "calloc", "realloc", "aligned_alloc", NULL};
    /* Somewhere in the scenarios, each of these is a probe, an extra, a retry or a release. */
    static const char *const dispensable[] = {"socket",          "bind",
                                              "ibv_create_cq",   "ibv_resize_cq",
                                              "ibv_poll_cq",     "ibv_query_port",
                                              "ibv_alloc_pd",    "ibv_query_device",
                                              "ibv_modify_qp",   "ibv_post_send",
                                              "ibv_post_recv",   "rdma_create_id",
                                              "rdma_bind_addr",  "rdma_get_cm_event",
                                              "rdma_disconnect", "rdma_init_qp_attr",
                                              "malloc",          "calloc",
                                              "realloc",         NULL};
    static const char *const resize_probe[] = {"ibv_create_cq", "ibv_resize_cq", NULL};
    switch (status) {
    case RP_OK:
        return is_among(call, dispensable);
    case RP_ERR_UNSUPPORTED:
        return is_among(call, resize_probe);
    case RP_ERR_NO_DEVICE:
        return strcmp(call, "ibv_get_device_list") == 0;
    case RP_ERR_SYSTEM:
        return strcmp(call, "ibv_poll_cq") == 0;
    default:
        return status == (strcmp(call, "rdma_migrate_id") == 0 || is_among(call, allocations)
                              ? RP_ERR_NO_MEMORY
                              : INJECTED_STATUS);
    }
}

static void sweep_with_sign(rp_status (*scenario)(void), enum fake_sign sign)
{
    for (int n = 1;; n++) {
        fake_reset();
        fake.sign = sign;
        fake_fail_nth(n, INJECTED);
        rp_fail(RP_OK, "%s", "");
        const rp_status status = scenario();
        const char *call = fake_failed_call();
        if (call == NULL) {
            assert_ok(status);
            assert_true(n > 20);
            release_rig();
            return;
        }
        if (!status_fits(call, status) || (status != RP_OK && rp_last_error()[0] == '\0'))
            fail_msg("call %d, %s, failed and gave %s \"%s\"", n, call, rp_status_name(status),
                     rp_last_error());
        release_rig();
    }
}

static void sweep(rp_status (*scenario)(void))
{
    for (enum fake_sign sign = FAKE_POSITIVE; sign <= FAKE_MINUS_ONE; sign++)
        sweep_with_sign(scenario, sign);
}

static void while_creating_and_querying(void **state)
{
    (void)state;
    sweep(ask_about_everything);
}

static void while_using_a_raw_qp(void **state)
{
    (void)state;
    sweep(live_a_raw_qps_life);
}

static void while_using_datagrams(void **state)
{
    (void)state;
    sweep(send_a_datagram);
}

static void while_connecting(void **state)
{
    (void)state;
    sweep(connect_and_leave);
}

static void while_accepting(void **state)
{
    (void)state;
    sweep(listen_and_accept);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(while_creating_and_querying),
        TEST(while_using_a_raw_qp),
        TEST(while_using_datagrams),
        TEST(while_connecting),
        TEST(while_accepting),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
