/* Draining, and flushing in the error state. */
#include "fixture.h"

static void leaves_every_completion_waiting_and_no_marker(void **state)
{
    (void)state;
    rp_wc wc;
    make_connected_qp((rp_qp_attr){.send_depth = 2, .recv_depth = 2});
    fake_complete(fake.cq, (struct ibv_wc){.wr_id = 9});
    post_sends(1, 2);
    post_receives(3, 2);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_int_equal(rp_cq_poll(rig.cq, &wc, 1), 1);
    assert_int_equal(wc.id, 9);
    post_sends(5, 1);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed((uint64_t[]){1, 2, 3, 4, 5}, 5);
    assert_int_equal(qp_counter(rig.qp, "errors.flush_err"), 5);
}

static void waits_for_an_adapter_that_holds_the_work(void **state)
{
    (void)state;
    fake.holds_work = true;
    make_connected_qp((rp_qp_attr){.send_depth = 2});
    post_sends(1, 2);
    assert_refused(rp_qp_drain(rig.qp, 2), RP_ERR_TIMEOUT, "send queue");
    fake_flush(fake.qp);
    assert_refused(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT, "send queue");
    assert_refused(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT, "send queue");
    assert_int_equal(fake.qp->sends.count, 1); /* one marker, however often we ask */
    fake_flush(fake.qp);
    assert_flushed((uint64_t[]){1, 2}, 2);
    assert_refused(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT, "receive queue");
    fake_flush(fake.qp);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed(NULL, 0);
}

static void hides_a_marker_that_outlives_its_qp(void **state)
{
    (void)state;
    rp_wc wc;
    fake.holds_work = true;
    make_qp((rp_qp_attr){0});
    assert_status(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT);
    fake_flush(fake.qp);
    fake_complete(fake.cq, (struct ibv_wc){.wr_id = 9});
    make_qp((rp_qp_attr){0});
    assert_int_equal(rp_cq_poll(rig.cq, &wc, 1), 1);
    assert_int_equal(wc.id, 9);
}

static void forgets_a_marker_that_a_reset_dropped(void **state)
{
    (void)state;
    fake.holds_work = true;
    make_qp((rp_qp_attr){0});
    assert_status(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT);
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RESET, NULL));
    fake.holds_work = false;
    assert_ok(rp_qp_drain(rig.qp, 0));
}

static void never_overflows_a_cq_that_is_sized_exactly(void **state)
{
    (void)state;
    open_rig();
    assert_ok(rp_cq_resize(rig.cq, 2));
    fake.holds_work = true;
    make_qp((rp_qp_attr){0});
    post_receives(1, 2);
    assert_status(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT);
    fake_flush(fake.qp);
    assert_flushed((uint64_t[]){1, 2}, 2);
}

static void drains_datagrams(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){.type = RP_QP_UD});
    make_ah();
    post_sends(1, 1);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed((uint64_t[]){1}, 1);
}

static void make_qp_on_srq(void)
{
    open_rig();
    assert_ok(rp_srq_create(rig.pd, NULL, &rig.srq));
    make_connected_qp((rp_qp_attr){.srq = rig.srq});
}

static void raise_last_wqe(void)
{
    fake_raise((struct ibv_async_event){.element.qp = &fake.qp->verbs,
                                        .event_type = IBV_EVENT_QP_LAST_WQE_REACHED});
}

static void waits_until_the_qp_has_left_its_srq(void **state)
{
    (void)state;
    make_qp_on_srq();
    assert_refused(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT, "receive queue");
    raise_last_wqe();
    assert_ok(rp_qp_drain(rig.qp, PATIENCE_MS));
    next_event(RP_EVENT_QP_LAST_WQE_REACHED);
}

static void speaks_for_soft_roce_once(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_SOFT_ROCE;
    make_qp_on_srq();
    assert_ok(rp_qp_drain(rig.qp, 0));
    next_event(RP_EVENT_QP_LAST_WQE_REACHED);
    raise_last_wqe();
    assert_no_more_events();
}

static void makes_soft_roce_flush_a_late_receive(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_SOFT_ROCE;
    make_connected_qp((rp_qp_attr){0});
    assert_ok(rp_qp_drain(rig.qp, 0));
    post_receives(1, 1);
    assert_flushed((uint64_t[]){1}, 1);
}

static void takes_no_event_of_a_former_life_for_its_own(void **state)
{
    (void)state;
    make_qp_on_srq();
    const struct ibv_async_event fatal = {.element.qp = &fake.qp->verbs,
                                          .event_type = IBV_EVENT_QP_FATAL};
    assert_ok(rp_qp_modify(rig.qp, RP_QP_ERROR, NULL));
    assert_ok(rp_qp_modify(rig.qp, RP_QP_RESET, NULL));
    assert_ok(rp_qp_modify(rig.qp, RP_QP_INIT, NULL));
    for (int life = 0; life < 2; life++) {
        fake_raise(fatal);
        raise_last_wqe();
        next_event(RP_EVENT_QP_FATAL);
        next_event(RP_EVENT_QP_LAST_WQE_REACHED);
        assert_status(rp_qp_drain(rig.qp, 0), life == 0 ? RP_ERR_TIMEOUT : RP_OK);
    }
}

static void drains_datagrams_after_the_port_lost_its_addresses(void **state)
{
    (void)state;
    make_qp((rp_qp_attr){.type = RP_QP_UD});
    make_ah();
    post_sends(1, 1);
    fake.gid_count = 0;
    fake.holds_work = true;
    assert_refused(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT, "send queue");
    fake.holds_work = false;
    fake_flush(fake.qp);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed((uint64_t[]){1}, 1);
    assert_ok(rp_ah_destroy(rig.ah));
    rig.ah = NULL;
    assert_ok(rp_qp_drain(rig.qp, 0));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(leaves_every_completion_waiting_and_no_marker),
        TEST(waits_for_an_adapter_that_holds_the_work),
        TEST(hides_a_marker_that_outlives_its_qp),
        TEST(forgets_a_marker_that_a_reset_dropped),
        TEST(never_overflows_a_cq_that_is_sized_exactly),
        TEST(drains_datagrams),
        TEST(waits_until_the_qp_has_left_its_srq),
        TEST(speaks_for_soft_roce_once),
        TEST(makes_soft_roce_flush_a_late_receive),
        TEST(takes_no_event_of_a_former_life_for_its_own),
        TEST(drains_datagrams_after_the_port_lost_its_addresses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
