/* QPs that are reset before the news of their peer's reset has been read. Holding the device's
 * mutex keeps that news in the socket, so these call the backend directly. */
#include "fixture.h"
#include "soft/cm.h"
#include "soft/mapped/attach.h"

#define MESSAGE_BYTES 8

static int set_up(void **state)
{
    (void)state;
    return set_up_with("ack_timeout", "10s");
}

static void move(int side, rp_qp_state state)
{
    struct rp__transition transition = {.from = loop.qps[side]->state,
                                        .to = state,
                                        .tuning = loop.qps[side]->attr.tuning,
                                        .peer = loop.qps[1 - side]->local};
    must(rp__soft_qp_modify(loop.qps[side], &transition));
}

static void reconnect(int side)
{
    move(side, RP_QP_RESET);
    move(side, RP_QP_INIT);
    move(side, RP_QP_RTS);
}

static void post_first_message(void)
{
    must(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(loop.mr, 0, MESSAGE_BYTES)));
}

static void expect_arrival(int receiver)
{
    assert_ok(loopback_post_recv(&loop, receiver, MESSAGE_BYTES, MESSAGE_BYTES));
    for (int i = 0; i < 2; i++) {
        rp_wc wc;
        assert_int_equal(rp_cq_wait(loop.cqs[receiver ^ i], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
        assert_int_equal(wc.status, RP_WC_SUCCESS);
    }
}

/* The answer shows that the first message has not cost the receiver its connection. */
static void expect_delivery(void)
{
    expect_arrival(1);
    must(loopback_post(&loop, 1, RP_OP_SEND, rp_mr_sge(loop.mr, 0, MESSAGE_BYTES)));
    expect_arrival(0);
}

static void a_first_message_waits_for_the_ring_after_a_reset(void **state)
{
    (void)state;
    rp__mutex_lock(&loop.device->mutex);
    reconnect(1);
    post_first_message();
    rp__mutex_unlock(&loop.device->mutex);
    expect_delivery();
}

static void a_qp_that_is_reset_second_passes_over_the_closed_ring(void **state)
{
    (void)state;
    rp__mutex_lock(&loop.device->mutex);
    reconnect(1);
    reconnect(0);
    const bool attached = loopback_qp(&loop, 0)->peer != NULL;
    post_first_message();
    rp__mutex_unlock(&loop.device->mutex);
    assert_false(attached);
    expect_delivery();
}

static void a_first_message_waits_until_the_peer_has_heard_of_our_reset(void **state)
{
    (void)state;
    rp__mutex_lock(&loop.device->mutex);
    struct mapped_peer *peer = loopback_qp(&loop, 0)->peer;
    reconnect(1);
    reconnect(0);
    /* Side 0 hears of side 1's reset, and side 1 has yet to hear of side 0's. */
    struct soft_qp_description offer;
    rp__mapped_describe(&loopback_qp(&loop, 1)->soft, &offer);
    rp__mapped_on_description(&peer->soft, &offer);
    const bool attached = loopback_qp(&loop, 0)->peer != NULL;
    post_first_message();
    rp__mutex_unlock(&loop.device->mutex);
    assert_true(attached);
    expect_delivery();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_first_message_waits_for_the_ring_after_a_reset, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_qp_that_is_reset_second_passes_over_the_closed_ring,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_first_message_waits_until_the_peer_has_heard_of_our_reset,
                                        set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
