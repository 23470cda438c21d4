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

static void ends_when_finished_requests_leave_no_room_for_a_marker(void **state)
{
    (void)state;
    make_connected_qp((rp_qp_attr){.send_depth = 2});
    post_sends(1, 2);
    /* They have finished unsignalled: no flush completes them, and they keep their slots. */
    fake.qp->sends = (struct fake_queue){.capacity = 0};
    post_receives(3, 1);
    assert_refused(rp_qp_drain(rig.qp, 0), RP_ERR_TIMEOUT, "send queue");
    assert_ok(rp_qp_drain(rig.qp, PATIENCE_MS));
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed((uint64_t[]){3}, 1);
}

static void does_not_take_a_slow_flush_for_finished_requests(void **state)
{
    (void)state;
    fake.holds_work = true;
    make_connected_qp((rp_qp_attr){.send_depth = 2});
    post_sends(1, 2);
    assert_status(rp_qp_drain(rig.qp, 200), RP_ERR_TIMEOUT);
    fake.holds_work = false;
    fake_flush(fake.qp);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed((uint64_t[]){1, 2}, 2);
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

static void completes_what_a_provider_loses_once_and_in_order(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_IRDMA;
    fake.holds_work = true;
    make_connected_qp((rp_qp_attr){0});
    post_sends(1, 1);
    assert_ok(rp_post_send(rig.qp, &(rp_send_wr){.id = 2, .flags = RP_SEND_SIGNALED}, 1, NULL));
    post_sends(3, 2);
    post_receives(5, 3);
    const uint32_t qp_num = rp_qp_num(rig.qp);
    fake_complete(fake.cq, (struct ibv_wc){.wr_id = 2, .qp_num = qp_num});
    fake_complete(fake.cq, (struct ibv_wc){.wr_id = 5, .opcode = IBV_WC_RECV, .qp_num = qp_num});
    fake_complete(fake.cq,
                  (struct ibv_wc){.wr_id = 6, .status = IBV_WC_LOC_LEN_ERR, .qp_num = qp_num});
    rp_wc wcs[3];
    assert_int_equal(rp_cq_poll(rig.cq, wcs, 3), 3);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_int_equal(fake.qp->attr.qp_state, IBV_QPS_ERR);
    assert_flushed((uint64_t[]){3, 4, 7}, 3);
    fake_flush(fake.qp); /* late, and so a repeat */
    assert_flushed(NULL, 0);
    assert_int_equal(qp_counter(rig.qp, "errors.flush_err"), 3);
}

static void flushes_a_post_that_the_provider_refuses_and_wakes_the_waiter(void **state)
{
    (void)state;
    uint32_t posted = 0;
    fake.device.vendor_id = FAKE_CXGB4;
    fake.late_post_error = EINVAL;
    make_connected_qp((rp_qp_attr){0});
    const int fd = rp_cq_fd(rig.cq);
    fake_fail("ibv_post_send", EINVAL); /* a refusal on a sound QP stays one */
    assert_status(rp_post_send(rig.qp, &(rp_send_wr){.id = 9}, 1, &posted), RP_ERR_INVALID);
    assert_int_equal(posted, 0);

    assert_ok(rp_cq_arm(rig.cq, RP_ARM_ANY));
    fake.qp->attr.qp_state = IBV_QPS_ERR;
    assert_false(is_readable(fd));
    post_sends(1, 2);
    assert_true(is_readable(fd));
    post_receives(3, 1);
    assert_flushed((uint64_t[]){1, 2, 3}, 3);
    assert_ok(rp_cq_arm(rig.cq, RP_ARM_ANY));
    assert_false(is_readable(fd));
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed(NULL, 0);
}

static void completes_a_send_that_the_provider_skipped(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_SIW;
    fake.discards_work = true;
    make_connected_qp((rp_qp_attr){.flags = RP_QP_SIGNAL_ALL});
    post_sends(1, 4);
    for (uint64_t id = 3; id >= 2; id--)
        fake_complete(fake.cq, (struct ibv_wc){.wr_id = id,
                                               .status = IBV_WC_WR_FLUSH_ERR,
                                               .qp_num = rp_qp_num(rig.qp)});
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed((uint64_t[]){1, 2, 3, 4}, 4);
}

static void complete_send(uint64_t id, enum ibv_wc_opcode opcode, enum ibv_wc_status status)
{
    fake_complete(fake.cq, (struct ibv_wc){.wr_id = id,
                                           .status = status,
                                           .opcode = opcode,
                                           .byte_len = opcode == IBV_WC_RDMA_READ ? 7 : 0,
                                           .qp_num = rp_qp_num(rig.qp)});
}

static void keeps_back_completions_that_overtake_a_read(void **state)
{
    (void)state;
    const rp_send_wr wrs[] = {
        {.id = 1, .opcode = RP_OP_READ},
        {.id = 1, .opcode = RP_OP_WRITE, .flags = RP_SEND_SIGNALED},
        {.id = 2, .opcode = RP_OP_READ, .flags = RP_SEND_SIGNALED},
        {.id = 3, .opcode = RP_OP_SEND, .flags = RP_SEND_SIGNALED},
        {.id = 4, .opcode = RP_OP_READ},
        {.id = 5, .opcode = RP_OP_SEND, .flags = RP_SEND_SIGNALED},
    };
    rp_wc wcs[4];
    fake.device.vendor_id = FAKE_SIW;
    fake.discards_work = true;
    make_connected_qp((rp_qp_attr){0});
    assert_ok(rp_post_send(rig.qp, wrs, COUNT_OF(wrs), NULL));
    assert_int_equal(fake.sends[0].send_flags, IBV_SEND_SIGNALED);
    complete_send(1, IBV_WC_RDMA_WRITE, IBV_WC_SUCCESS);
    complete_send(3, IBV_WC_SEND, IBV_WC_SUCCESS);
    complete_send(5, IBV_WC_SEND, IBV_WC_SUCCESS);
    assert_int_equal(rp_cq_poll(rig.cq, wcs, 4), 0);

    complete_send(1, IBV_WC_RDMA_READ, IBV_WC_SUCCESS);
    assert_int_equal(rp_cq_poll(rig.cq, wcs, 4), 1);
    assert_true(wcs[0].id == 1 && wcs[0].opcode == RP_WC_WRITE);
    complete_send(2, IBV_WC_RDMA_READ, IBV_WC_SUCCESS);
    assert_int_equal(rp_cq_poll(rig.cq, wcs, 1), 1);
    assert_true(wcs[0].id == 2 && wcs[0].length == 7);
    assert_int_equal(rp_cq_poll(rig.cq, wcs, 4), 1);
    assert_true(wcs[0].id == 3 && wcs[0].status == RP_WC_SUCCESS);
    complete_send(4, IBV_WC_RDMA_READ, IBV_WC_WR_FLUSH_ERR);
    assert_flushed((uint64_t[]){4, 5}, 2);
}

static void moves_the_fence_of_a_read_to_the_next_write(void **state)
{
    (void)state;
    const rp_send_wr wrs[] = {{.opcode = RP_OP_READ, .flags = RP_SEND_FENCE},
                              {.opcode = RP_OP_READ},
                              {.opcode = RP_OP_WRITE},
                              {.opcode = RP_OP_WRITE}};
    fake.device.vendor_id = FAKE_SIW;
    make_connected_qp((rp_qp_attr){0});
    assert_ok(rp_post_send(rig.qp, wrs, COUNT_OF(wrs), NULL));
    for (size_t i = 0; i < COUNT_OF(wrs); i++)
        assert_int_equal(fake.sends[i].send_flags & IBV_SEND_FENCE, i == 2 ? IBV_SEND_FENCE : 0);
}

static void makes_siw_copy_a_large_unsignalled_send(void **state)
{
    (void)state;
    rp_mr *mr;
    fake.device.vendor_id = FAKE_SIW;
    fake.discards_work = true;
    make_connected_qp((rp_qp_attr){0});
    assert_ok(rp_mr_alloc(rig.pd, 4096, 0, &mr));
    for (uint32_t length = 4095; length <= 4096; length++) {
        const rp_sge sge = rp_mr_sge(mr, 0, length);
        const rp_send_wr wr = {.id = length, .sges = &sge, .sge_count = 1};
        assert_ok(rp_post_send(rig.qp, &wr, 1, NULL));
        assert_int_equal(fake.sends[0].send_flags, length == 4096 ? IBV_SEND_SIGNALED : 0);
    }
    complete_send(4096, IBV_WC_SEND, IBV_WC_SUCCESS);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed(NULL, 0);
    assert_ok(rp_mr_destroy(mr));
}

static void completes_what_was_skipped_when_the_peer_disconnects(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_IRDMA;
    fake.discards_work = true;
    make_qp((rp_qp_attr){0});
    assert_ok(rp_connect(rig.qp, "10.0.0.2:1", NULL));
    post_sends(1, 3);
    for (uint64_t id = 1; id <= 3; id += 2)
        fake_complete(fake.cq, (struct ibv_wc){.wr_id = id,
                                               .status = IBV_WC_WR_FLUSH_ERR,
                                               .qp_num = rp_qp_num(rig.qp)});
    assert_flushed((uint64_t[]){1}, 1);
    fake_cm_raise(fake.id, (struct fake_reply){.type = RDMA_CM_EVENT_DISCONNECTED});
    next_event(RP_EVENT_DISCONNECTED);
    assert_flushed((uint64_t[]){2, 3}, 2);
}

static void leaves_no_cqe_for_the_next_qp_with_its_number(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_SIW;
    make_connected_qp((rp_qp_attr){0});
    post_sends(1, 1);
    post_receives(2, 1);
    assert_ok(rp_qp_destroy(rig.qp));
    rig.qp = NULL;
    assert_flushed(NULL, 0);
}

static void keeps_a_slot_until_its_completion_is_polled(void **state)
{
    (void)state;
    fake.device.vendor_id = FAKE_HFI1;
    fake.discards_work = true; /* it frees slots by itself */
    make_connected_qp((rp_qp_attr){.recv_depth = 3});
    for (uint64_t id = 0; id < 20; id++) {
        rp_wc wc;
        post_receives(id == 0 ? 0 : id + 2, id == 0 ? 3 : 1);
        assert_status(rp_post_recv(rig.qp, &(rp_recv_wr){0}, 1, NULL), RP_ERR_QUEUE_FULL);
        fake_complete(
            fake.cq,
            (struct ibv_wc){.wr_id = id, .opcode = IBV_WC_RECV, .qp_num = rp_qp_num(rig.qp)});
        assert_int_equal(rp_cq_poll(rig.cq, &wc, 1), 1);
    }
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed((uint64_t[]){20, 21}, 2);
}

static void ends_on_an_unknown_provider_that_refuses_markers(void **state)
{
    (void)state;
    fake.late_post_error = EINVAL;
    make_connected_qp((rp_qp_attr){0});
    post_sends(1, 1);
    post_receives(2, 1);
    assert_ok(rp_qp_drain(rig.qp, 0));
    assert_flushed((uint64_t[]){1, 2}, 2);
}

static void ends_on_an_srq_where_no_event_comes(void **state)
{
    (void)state;
    static const uint32_t vendors[] = {FAKE_SIW, FAKE_CXGB4, FAKE_BNXT_RE};
    for (size_t i = 0; i < COUNT_OF(vendors); i++) {
        fake.device.vendor_id = vendors[i];
        make_qp_on_srq();
        assert_ok(rp_qp_drain(rig.qp, 0));
        next_event(RP_EVENT_QP_LAST_WQE_REACHED);
        release_rig();
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(leaves_every_completion_waiting_and_no_marker),
        TEST(waits_for_an_adapter_that_holds_the_work),
        TEST(ends_when_finished_requests_leave_no_room_for_a_marker),
        TEST(does_not_take_a_slow_flush_for_finished_requests),
        TEST(hides_a_marker_that_outlives_its_qp),
        TEST(forgets_a_marker_that_a_reset_dropped),
        TEST(never_overflows_a_cq_that_is_sized_exactly),
        TEST(drains_datagrams),
        TEST(waits_until_the_qp_has_left_its_srq),
        TEST(speaks_for_soft_roce_once),
        TEST(makes_soft_roce_flush_a_late_receive),
        TEST(takes_no_event_of_a_former_life_for_its_own),
        TEST(drains_datagrams_after_the_port_lost_its_addresses),
        TEST(completes_what_a_provider_loses_once_and_in_order),
        TEST(flushes_a_post_that_the_provider_refuses_and_wakes_the_waiter),
        TEST(completes_a_send_that_the_provider_skipped),
        TEST(keeps_back_completions_that_overtake_a_read),
        TEST(moves_the_fence_of_a_read_to_the_next_write),
        TEST(makes_siw_copy_a_large_unsignalled_send),
        TEST(completes_what_was_skipped_when_the_peer_disconnects),
        TEST(leaves_no_cqe_for_the_next_qp_with_its_number),
        TEST(keeps_a_slot_until_its_completion_is_polled),
        TEST(ends_on_an_unknown_provider_that_refuses_markers),
        TEST(ends_on_an_srq_where_no_event_comes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
