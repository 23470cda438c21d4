/* Passes traffic through the example backend, by the public API and the usual test helpers. */
#include "loopback.h"
#include "support/pair.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define HALF (4 * KIB)
#define DEPTH 4

const struct rp__backend *const rp__backends[] = {&loopback_backend, NULL};

/* Two connected QPs with a CQ each. The first half of the region holds a pattern. */
static struct {
    rp_device *device;
    rp_pd *pd;
    rp_mr *mr;
    uint8_t *data;
    rp_cq *cqs[2];
    rp_qp *qps[2];
} rig;

static rp_qp_info query(rp_qp *qp)
{
    rp_qp_info info = {.size = sizeof(info)};
    expect_ok(rp_qp_query(qp, &info));
    return info;
}

static void connect_pair(void)
{
    for (int i = 0; i < 2; i++) {
        const rp_endpoint peer = query(rig.qps[1 - i]).local;
        expect_ok(rp_connect_endpoint(rig.qps[i], &peer));
    }
}

static int rig_up(void **state)
{
    (void)state;
    expect_ok(rp_device_open("loop", NULL, &rig.device));
    expect_ok(rp_pd_create(rig.device, &rig.pd));
    expect_ok(rp_mr_alloc(rig.pd, 2 * HALF, ACCESS_ALL, &rig.mr));
    rig.data = rp_mr_data(rig.mr);
    uint64_t seed = 1;
    for (size_t i = 0; i < HALF; i++)
        rig.data[i] = (uint8_t)random_next(&seed);
    for (int i = 0; i < 2; i++) {
        expect_ok(rp_cq_create(
            rig.device, &(rp_cq_attr){.size = sizeof(rp_cq_attr), .depth = DEPTH}, &rig.cqs[i]));
        const rp_qp_attr attr = {.size = sizeof(attr),
                                 .flags = RP_QP_SIGNAL_ALL,
                                 .send_cq = rig.cqs[i],
                                 .recv_depth = DEPTH,
                                 .max_send_sge = 2};
        expect_ok(rp_qp_create(rig.pd, &attr, &rig.qps[i]));
    }
    connect_pair();
    return 0;
}

static int rig_down(void **state)
{
    (void)state;
    for (int i = 0; i < 2; i++) {
        expect_ok(rp_qp_destroy(rig.qps[i]));
        expect_ok(rp_cq_destroy(rig.cqs[i]));
    }
    expect_ok(rp_mr_destroy(rig.mr));
    expect_ok(rp_pd_destroy(rig.pd));
    expect_ok(rp_device_close(rig.device));
    return 0;
}

static rp_status post_into_second_half(void)
{
    const rp_sge sge = rp_mr_sge(rig.mr, HALF, HALF);
    return rp_post_recv(rig.qps[1], &(rp_recv_wr){.sges = &sge, .sge_count = 1}, 1, NULL);
}

/* Copies the first half of the region to the second, in two SGEs of unequal length. */
static void post_copy(rp_opcode opcode, uint32_t rkey)
{
    const size_t local = opcode == RP_OP_READ ? HALF : 0;
    const rp_sge sges[] = {rp_mr_sge(rig.mr, local, 7), rp_mr_sge(rig.mr, local + 7, HALF - 7)};
    const rp_send_wr wr = {.sges = sges,
                           .sge_count = 2,
                           .opcode = opcode,
                           .remote_addr = rp_mr_addr(rig.mr) + HALF - local,
                           .rkey = rkey};
    expect_ok(rp_post_send(rig.qps[0], &wr, 1, NULL));
}

static rp_wc next(int side)
{
    rp_wc wc;
    expect_equal(rp_cq_wait(rig.cqs[side], &wc, 1, PATIENCE_MS), 1);
    return wc;
}

static void each_operation_moves_its_data(void **state)
{
    (void)state;
    const rp_opcode opcodes[] = {RP_OP_SEND, RP_OP_WRITE, RP_OP_READ};
    const int fd = expect_ok(rp_cq_fd(rig.cqs[1]));
    expect_ok(rp_cq_arm(rig.cqs[1], RP_ARM_ANY));
    expect_ok(post_into_second_half());
    expect(!is_readable(fd, 0));
    for (size_t i = 0; i < COUNT_OF(opcodes); i++) {
        memset(rig.data + HALF, 0, HALF);
        post_copy(opcodes[i], rp_mr_rkey(rig.mr));
        expect_equal(next(0).status, RP_WC_SUCCESS);
        expect(rig.data[HALF] != 0 && memcmp(rig.data, rig.data + HALF, HALF) == 0);
    }
    expect(is_readable(fd, 0));
    expect_equal(next(1).length, HALF);
}

static void a_wrong_key_fails_both_qps_until_they_are_reset(void **state)
{
    (void)state;
    expect_ok(post_into_second_half());
    post_copy(RP_OP_WRITE, rp_mr_rkey(rig.mr) + 1);
    post_copy(RP_OP_WRITE, rp_mr_rkey(rig.mr));
    expect_equal(next(0).status, RP_WC_REM_ACCESS_ERR);
    expect_equal(next(0).status, RP_WC_FLUSH_ERR);
    expect_equal(next(1).status, RP_WC_FLUSH_ERR);
    expect_equal(rig.data[HALF], 0);
    for (int i = 0; i < 2; i++) {
        expect_ok(rp_qp_drain(rig.qps[i], 0));
        expect_ok(rp_qp_modify(rig.qps[i], RP_QP_RESET, NULL));
        expect_ok(rp_qp_modify(rig.qps[i], RP_QP_INIT, NULL));
    }
    connect_pair();
    post_copy(RP_OP_WRITE, rp_mr_rkey(rig.mr));
    expect_equal(next(0).status, RP_WC_SUCCESS);
}

static void an_overrun_fails_the_qps_of_that_cq(void **state)
{
    (void)state;
    rp_event event;
    for (int i = 0; i <= DEPTH; i++)
        post_copy(RP_OP_WRITE, rp_mr_rkey(rig.mr));
    expect_ok(rp_event_wait(rp_device_events(rig.device), &event, PATIENCE_MS));
    expect(event.type == RP_EVENT_CQ_ERR && event.cq == rig.cqs[0]);
    expect_ok(rp_event_wait(rp_device_events(rig.device), &event, PATIENCE_MS));
    expect(event.type == RP_EVENT_QP_FATAL && event.qp == rig.qps[0]);
    expect_status(rp_cq_poll(rig.cqs[0], &(rp_wc){0}, 1), RP_ERR_OVERRUN);
    expect_equal(query(rig.qps[0]).state, RP_QP_ERROR);
    expect_equal(query(rig.qps[1]).state, RP_QP_RTS);
}

static void what_it_leaves_out_is_unsupported(void **state)
{
    (void)state;
    rp_listener *listener = NULL;
    rp_srq *srq = NULL;
    expect_status(rp_listen(rig.device, "127.0.0.1:0", NULL, &listener), RP_ERR_UNSUPPORTED);
    expect_mention("listen");
    expect_status(rp_port_gid(rig.device, 0, 0, &(rp_gid){0}, NULL), RP_ERR_UNSUPPORTED);
    expect_status(rp_srq_create(rig.pd, NULL, &srq), RP_ERR_UNSUPPORTED);
    expect_status(rp_cq_resize(rig.cqs[0], 8), RP_ERR_UNSUPPORTED);
    expect_status(rp_post_send(rig.qps[0], &(rp_send_wr){.opcode = RP_OP_SEND_IMM}, 1, NULL),
                  RP_ERR_UNSUPPORTED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(each_operation_moves_its_data, rig_up, rig_down),
        cmocka_unit_test_setup_teardown(a_wrong_key_fails_both_qps_until_they_are_reset, rig_up,
                                        rig_down),
        cmocka_unit_test_setup_teardown(an_overrun_fails_the_qps_of_that_cq, rig_up, rig_down),
        cmocka_unit_test_setup_teardown(what_it_leaves_out_is_unsupported, rig_up, rig_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
