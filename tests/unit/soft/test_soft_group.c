/* Progress groups, seen from inside: which of them a call has to visit, and how they are polled. */
#include <poll.h>

#include "fixture.h"

static int set_up(void **state)
{
    (void)state;
    return set_up_with("shm_cross_process_copy", "off");
}

static struct soft_group *group_of(rp_cq *cq)
{
    return ((struct soft_cq *)cq)->member.group;
}

static void poll_empty(rp_cq *cq, int times)
{
    rp_wc wc;
    while (times-- > 0)
        assert_int_equal(rp_cq_poll(cq, &wc, 1), 0);
}

static size_t groups_to_visit(void)
{
    struct soft_device *device = (struct soft_device *)loop.device;
    size_t count = 0;
    rp__mutex_lock(&loop.device->mutex);
    RP__LIST_EACH (node, &device->used_groups)
        count++;
    rp__mutex_unlock(&loop.device->mutex);
    return count;
}

static void register_and_destroy(void)
{
    static uint8_t heap[64];
    rp_mr *mr = NULL;
    assert_ok(rp_mr_register(loop.pd, heap, sizeof heap, 0, &mr));
    assert_ok(rp_mr_destroy(mr));
}

static void deregistration_visits_only_groups_in_use(void **state)
{
    (void)state;
    rp_cq *cqs[50];
    for (size_t i = 0; i < RP__COUNT(cqs); i++) {
        assert_ok(rp_cq_create(loop.device, NULL, &cqs[i]));
        poll_empty(cqs[i], 1000); /* enough to earn the bias, which a visit must then take away */
    }
    assert_int_equal(groups_to_visit(), RP__COUNT(cqs));
    register_and_destroy();
    register_and_destroy();
    assert_int_equal(groups_to_visit(), 0);
    poll_empty(cqs[7], 1);
    assert_int_equal(groups_to_visit(), 1);
    for (size_t i = 0; i < RP__COUNT(cqs); i++)
        assert_ok(rp_cq_destroy(cqs[i]));
}

static void the_single_thread_flags_reach_a_reused_group(void **state)
{
    (void)state;
    rp_cq *cq = NULL;
    rp_qp *qp = NULL;
    assert_ok(rp_cq_create(loop.device, NULL, &cq));
    const struct soft_group *group = group_of(cq);
    const uint32_t usual = group->lock.streak_needed;
    assert_ok(rp_cq_destroy(cq));
    if (usual == UINT32_MAX) {
        print_message("skipped: without membarrier(2) no lock is biased\n");
        skip();
    }
    const rp_cq_attr single = {.size = sizeof single, .flags = RP_CQ_SINGLE_THREAD};
    assert_ok(rp_cq_create(loop.device, &single, &cq));
    assert_ptr_equal(group_of(cq), group);
    assert_true(group->lock.streak_needed < usual);
    assert_ok(rp_cq_destroy(cq));

    assert_ok(rp_cq_create(loop.device, NULL, &cq));
    assert_int_equal(group->lock.streak_needed, usual);
    const rp_qp_attr attr = {.size = sizeof attr, .flags = RP_QP_SINGLE_THREAD, .send_cq = cq};
    assert_ok(rp_qp_create(loop.pd, &attr, &qp));
    assert_true(group->lock.streak_needed < usual);
    assert_ok(rp_qp_destroy(qp));
    assert_ok(rp_cq_destroy(cq));
}

static bool is_polled(rp_cq *cq)
{
    const struct soft_hold held = soft_lock(&((struct soft_cq *)cq)->member);
    const bool polled = held.group->poll_state == SOFT_POLLING;
    soft_unlock(held);
    return polled;
}

static void an_armed_cq_can_be_polled_at_full_speed_and_still_fires(void **state)
{
    (void)state;
    struct pollfd readable = {.fd = rp_cq_fd(loop.cqs[1]), .events = POLLIN};
    assert_ok(loopback_post_recv(&loop, 1, 0, 8));
    assert_ok(rp_cq_arm(loop.cqs[1], RP_ARM_ANY));
    poll_empty(loop.cqs[1], 2);
    assert_false(is_polled(loop.cqs[1]));
    for (int polls = 0; !is_polled(loop.cqs[1]); polls++) {
        assert_true(polls < 1000000);
        poll_empty(loop.cqs[1], 1);
    }
    assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(loop.mr, 64, 8)));
    assert_int_equal(poll(&readable, 1, LOOPBACK_PATIENCE_MS), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(deregistration_visits_only_groups_in_use, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(the_single_thread_flags_reach_a_reused_group, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(an_armed_cq_can_be_polled_at_full_speed_and_still_fires,
                                        set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
