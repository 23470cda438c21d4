/* Rings and the active set, seen from inside. */
#include <poll.h>
#include <sys/mman.h>

#include "fixture.h"

static int set_up(void **state)
{
    (void)state;
    return set_up_with("shm_cross_process_copy", "off");
}

static rp_wc next_completion(int side, rp_wc_status expected)
{
    rp_wc wc;
    assert_int_equal(rp_cq_wait(loop.cqs[side], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
    assert_int_equal(wc.status, expected);
    return wc;
}

static void send_and_check(rp_sge source, const uint8_t *data)
{
    assert_ok(loopback_post_recv(&loop, 1, LOOPBACK_BYTES / 2, LOOPBACK_BYTES / 2));
    assert_ok(loopback_post(&loop, 0, RP_OP_SEND, source));
    assert_int_equal(next_completion(1, RP_WC_SUCCESS).length, source.length);
    next_completion(0, RP_WC_SUCCESS);
    assert_memory_equal((uint8_t *)rp_mr_data(loop.mr) + LOOPBACK_BYTES / 2, data, source.length);
}

static void every_index_passes_its_wrap(void **state)
{
    (void)state;
    struct mapped_qp *sender = loopback_qp(&loop, 0);
    struct mapped_qp *receiver = loopback_qp(&loop, 1);
    const uint32_t *indices[] = {
        &sender->soft.tx.position,   &sender->soft.tx.acked,
        &sender->soft.sq.released,   &receiver->in.position,
        &receiver->soft.rq.released, &((struct rp__swcq *)loop.cqs[0])->head,
    };
    for (size_t i = 0; i < RP__COUNT(indices); i++)
        assert_true(*indices[i] > UINT32_MAX - 8 * MAPPED_RING_SLOTS);
    uint8_t *data = rp_mr_data(loop.mr);
    for (uint32_t i = 0; i < 2 * MAPPED_RING_LENGTH; i++) {
        for (uint32_t at = 0; at < SOFT_MAX_INLINE + 20; at++)
            data[at] = (uint8_t)(i + at);
        send_and_check(rp_mr_sge(loop.mr, 0, i % (SOFT_MAX_INLINE + 20)), data);
    }
    const struct soft_hold held[] = {soft_lock(&sender->soft.member),
                                     soft_lock(&receiver->soft.member)};
    uint32_t highest = 0;
    for (size_t i = 0; i < RP__COUNT(indices); i++)
        highest = RP__MAX(highest, *indices[i]);
    soft_unlock(held[1]);
    soft_unlock(held[0]);
    assert_in_range(highest, 1, UINT32_MAX / 2);
}

static void expect_refusal_of(struct mapped_header header)
{
    struct mapped_qp *qp = loopback_qp(&loop, 1);
    assert_ok(loopback_post_recv(&loop, 1, 0, 8));
    rp_wc wc;
    struct mapped_slot *slot = mapped_slot_at(qp->ring->slots, RP__FIRST_POSITION);
    slot->first.header = mapped_header_pack(header);
    slot->marker = mapped_marker(RP__FIRST_POSITION);
    struct mapped_control *control = ((struct mapped_device *)loop.device)->control;
    const uint32_t index = SOFT_QP_INDEX(rp_qp_num(loop.qps[1]));
    control->qp_doorbells[index] = 1;
    control->row_doorbells[index / MAPPED_DOORBELLS_PER_ROW] = 1;
    control->doorbell = 1;
    next_completion(1, RP_WC_FLUSH_ERR);
    assert_int_equal(rp_cq_poll(loop.cqs[1], &wc, 1), 0);
    rp_event event;
    assert_ok(rp_event_wait(rp_device_events(loop.device), &event, LOOPBACK_PATIENCE_MS));
    assert_int_equal(event.type, RP_EVENT_QP_REQ_ERR);
}

static void a_body_longer_than_any_fails_the_qp(void **state)
{
    (void)state;
    expect_refusal_of((struct mapped_header){.body_length = UINT16_MAX});
}

static void too_many_sges_fail_the_qp(void **state)
{
    (void)state;
    expect_refusal_of((struct mapped_header){.body_length = MAPPED_BODY_PREFIX +
                                                            (RP_MAX_SGE + 1) * sizeof(rp_sge),
                                             .form = MAPPED_RENDEZVOUS});
}

static void registered_memory_arrives_at_every_length_around_its_threshold(void **state)
{
    (void)state;
    static uint8_t heap[MAPPED_MAX_INLINE + 20];
    rp_mr *mr = NULL;
    assert_ok(rp_mr_register(loop.pd, heap, sizeof heap, 0, &mr));
    for (uint32_t length = 0; length <= sizeof heap; length++) {
        for (uint32_t at = 0; at < length; at++)
            heap[at] = (uint8_t)(length + at);
        send_and_check(rp_mr_sge(mr, 0, length), heap);
    }
    assert_ok(rp_mr_destroy(mr));
}

/* The sender publishes without seeing the request for a doorbell, as it can when it is not fencing.
 */
static void a_missed_doorbell_is_made_up_for(void **state)
{
    (void)state;
    const int fd = rp_cq_fd(loop.cqs[1]);
    assert_ok(loopback_post_recv(&loop, 1, 0, 8));
    assert_ok(rp_cq_arm(loop.cqs[1], RP_ARM_ANY));
    loopback_qp(&loop, 0)->ring->wake = MAPPED_WAKE_NEVER;
    assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(loop.mr, 64, 8)));
    struct pollfd readable = {.fd = fd, .events = POLLIN};
    assert_int_equal(poll(&readable, 1, LOOPBACK_PATIENCE_MS), 1);
    next_completion(1, RP_WC_SUCCESS);
}

static bool bounce_is_resident(void)
{
    unsigned char resident = 0;
    uint8_t *last = (uint8_t *)loopback_qp(&loop, 1)->ring + MAPPED_RING_BYTES / 2;
    assert_int_equal(mincore(last, 1, &resident), 0);
    return (resident & 1) != 0;
}

static bool pages_can_be_removed(void)
{
    uint8_t *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    *page = 1;
    madvise(page, 1, MADV_REMOVE);
    const bool removed = *page == 0;
    munmap(page, 1);
    return removed;
}

static void an_idle_qp_gives_back_its_bounce_pages(void **state)
{
    (void)state;
    if (!pages_can_be_removed()) {
        print_message("skipped: MADV_REMOVE has no effect here, as under qemu-user\n");
        skip();
    }
    static uint8_t heap[LOOPBACK_BYTES / 2];
    rp_mr *mr = NULL;
    memset(heap, 0x5a, sizeof heap);
    assert_ok(rp_mr_register(loop.pd, heap, sizeof heap, 0, &mr));
    assert_false(bounce_is_resident());
    assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(mr, 0, sizeof heap)));
    assert_true(bounce_is_resident());
    assert_ok(loopback_post_recv(&loop, 1, 0, sizeof heap));
    next_completion(1, RP_WC_SUCCESS);
    next_completion(0, RP_WC_SUCCESS);
    for (int waited = 0; bounce_is_resident(); waited += 10) {
        assert_true(waited < LOOPBACK_PATIENCE_MS);
        usleep(10000);
    }
    send_and_check(rp_mr_sge(mr, 0, sizeof heap), heap);
    assert_ok(rp_mr_destroy(mr));
}

static void an_idle_device_stops_its_progress_timer(void **state)
{
    (void)state;
    struct soft_device *device = (struct soft_device *)loop.device;
    send_and_check(rp_mr_sge(loop.mr, 0, 8), rp_mr_data(loop.mr));
    for (int waited = 0;; waited++) {
        rp__mutex_lock(&device->base.mutex);
        const bool running = device->timer_period_ns != 0;
        rp__mutex_unlock(&device->base.mutex);
        if (!running)
            return;
        assert_true(waited < LOOPBACK_PATIENCE_MS);
        usleep(1000);
    }
}

static void a_bad_reply_does_not_flush_the_send_that_it_answers(void **state)
{
    (void)state;
    assert_ok(loopback_post_recv(&loop, 0, 0, 8));
    assert_ok(loopback_post_recv(&loop, 1, 0, 8));
    assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(loop.mr, 64, 8)));
    next_completion(1, RP_WC_SUCCESS);
    assert_ok(loopback_post(&loop, 1, RP_OP_SEND, rp_mr_sge(loop.mr, 64, 32)));
    assert_int_equal(next_completion(0, RP_WC_SUCCESS).opcode, RP_WC_SEND);
    next_completion(0, RP_WC_LOC_LEN_ERR);
}

static void reconnect(int side)
{
    rp_qp_info peer = {.size = sizeof peer};
    assert_ok(rp_qp_query(loop.qps[1 - side], &peer));
    assert_ok(rp_qp_modify(loop.qps[side], RP_QP_RESET, NULL));
    assert_ok(rp_qp_modify(loop.qps[side], RP_QP_INIT, NULL));
    assert_ok(rp_connect_endpoint(loop.qps[side], &peer.local));
    usleep(20000); /* for the other side to act on the new offer, which is the harder order */
}

static void qps_reconnect_one_after_the_other(void **state)
{
    (void)state;
    for (int round = 0; round < 2; round++) {
        reconnect(0);
        reconnect(1);
        send_and_check(rp_mr_sge(loop.mr, 0, 8), rp_mr_data(loop.mr));
    }
}

static void a_message_that_was_given_up_is_never_delivered(void **state)
{
    (void)state;
    rp_wc wc;
    assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(loop.mr, 64, 8)));
    reconnect(0);
    assert_ok(loopback_post_recv(&loop, 1, 0, 8));
    assert_int_equal(rp_cq_wait(loop.cqs[1], &wc, 1, 20), 0);
}

static uint32_t doorbells_asked_for(void)
{
    struct mapped_qp *qp = loopback_qp(&loop, 0);
    const struct soft_hold held = soft_lock(&qp->soft.member);
    const uint32_t count = qp->waking.epoch / MAPPED_WAKE_EPOCH;
    soft_unlock(held);
    return count;
}

/* Only the progress timer may look at them, and it comes at most once a millisecond. */
static void qps_that_wait_for_each_other_do_not_keep_ringing(void **state)
{
    (void)state;
    const uint64_t start_ns = rp__now_ns();
    for (int side = 0; side < 2; side++)
        assert_ok(loopback_post(&loop, side, RP_OP_SEND, rp_mr_sge(loop.mr, 0, 8)));
    usleep(100000);
    const uint32_t count = doorbells_asked_for();
    assert_in_range(count, 1, 20 + 2 * (rp__now_ns() - start_ns) / RP__NS_PER_MS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(every_index_passes_its_wrap, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_body_longer_than_any_fails_the_qp, set_up, tear_down),
        cmocka_unit_test_setup_teardown(too_many_sges_fail_the_qp, set_up, tear_down),
        cmocka_unit_test_setup_teardown(
            registered_memory_arrives_at_every_length_around_its_threshold, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_bad_reply_does_not_flush_the_send_that_it_answers, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(qps_reconnect_one_after_the_other, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_message_that_was_given_up_is_never_delivered, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(qps_that_wait_for_each_other_do_not_keep_ringing, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_missed_doorbell_is_made_up_for, set_up, tear_down),
        cmocka_unit_test_setup_teardown(an_idle_qp_gives_back_its_bounce_pages, set_up, tear_down),
        cmocka_unit_test_setup_teardown(an_idle_device_stops_its_progress_timer, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
