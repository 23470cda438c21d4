/* Writes and reads of heap memory go through the ring only while the target answers, and then
 * meet the same checks. */
#include "loopback.h"
#include "unit.h"

#define HEAP_BYTES 4096U
#define UNTOUCHED 0xee

static struct loopback loop;
static uint8_t heap[HEAP_BYTES];
static rp_mr *target;

static uint8_t *memory(void)
{
    return rp_mr_data(loop.mr);
}

static rp_send_wr request(rp_opcode opcode, const rp_sge *sge, uint32_t offset)
{
    return (rp_send_wr){.sges = sge,
                        .sge_count = 1,
                        .opcode = opcode,
                        .flags = RP_SEND_SIGNALED,
                        .remote_addr = rp_mr_addr(target) + offset,
                        .rkey = rp_mr_rkey(target)};
}

static rp_wc_status carry_out(rp_opcode opcode, uint32_t offset, uint32_t length, bool target_polls)
{
    const rp_sge sge = rp_mr_sge(loop.mr, 0, length);
    const rp_send_wr wr = request(opcode, &sge, offset);
    assert_ok(rp_post_send(loop.qps[0], &wr, 1, NULL));
    const uint64_t deadline_ns = rp__deadline(LOOPBACK_PATIENCE_MS);
    rp_wc wc;
    do {
        assert_true(rp__now_ns() < deadline_ns);
        if (target_polls)
            assert_int_equal(rp_cq_poll(loop.cqs[1], &wc, 1), 0);
    } while (rp_cq_poll(loop.cqs[0], &wc, 1) == 0);
    return wc.status;
}

/* Whether a probe succeeds depends on timing, so the tests decide in its place. */
static void set_delegating(bool on)
{
    struct mapped_qp *qp = loopback_qp(&loop, 0);
    const struct soft_hold held = soft_lock(&qp->soft.member);
    qp->delegation = (struct mapped_delegation){.on = on, .credit = 1000};
    soft_unlock(held);
}

static struct mapped_qp snapshot(void)
{
    const struct soft_hold held = soft_lock(&loopback_qp(&loop, 0)->soft.member);
    const struct mapped_qp copy = *loopback_qp(&loop, 0);
    soft_unlock(held);
    return copy;
}

static int set_up(void **state)
{
    (void)state;
    loopback_open(&loop);
    loopback_connect(&loop);
    memset(heap, UNTOUCHED, sizeof heap);
    must(rp_mr_register(loop.pd, heap, HEAP_BYTES / 2, LOOPBACK_RIGHTS, &target));
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    loopback_disconnect(&loop);
    must(rp_mr_destroy(target));
    loopback_close(&loop);
    return 0;
}

static void delegated_writes_of_every_length_land_exactly(void **state)
{
    (void)state;
    for (uint32_t length = 1; length <= MAPPED_MAX_INLINE; length++) {
        const uint32_t position = snapshot().soft.tx.position;
        memset(memory(), (int)(length % 200), length);
        set_delegating(true);
        assert_int_equal(carry_out(RP_OP_WRITE, 3, length, true), RP_WC_SUCCESS);
        assert_int_not_equal(snapshot().soft.tx.position, position);
        assert_memory_equal(heap + 3, memory(), length);
        assert_int_equal(heap[2], UNTOUCHED);
        assert_int_equal(heap[3 + length], UNTOUCHED);
    }
    memset(memory(), 0, HEAP_BYTES);
    set_delegating(true);
    assert_int_equal(carry_out(RP_OP_READ, 0, HEAP_BYTES / 2, true), RP_WC_SUCCESS);
    assert_memory_equal(memory(), heap, HEAP_BYTES / 2);
}

static void a_delegated_write_past_the_region_is_refused(void **state)
{
    (void)state;
    set_delegating(true);
    assert_int_equal(carry_out(RP_OP_WRITE, 0, 8, true), RP_WC_SUCCESS);
    set_delegating(true);
    assert_int_equal(carry_out(RP_OP_WRITE, HEAP_BYTES / 2 - 7, 8, true), RP_WC_REM_ACCESS_ERR);
    assert_int_equal(heap[HEAP_BYTES / 2 - 1], UNTOUCHED);
}

/* One write at a time never pays for a wake-up, so the credit runs out. */
static void a_target_that_stops_polling_ends_the_delegating(void **state)
{
    (void)state;
    set_delegating(true);
    for (int i = 0; snapshot().delegation.on; i++) {
        assert_true(i < 1000);
        assert_int_equal(carry_out(RP_OP_WRITE, 0, 8, false), RP_WC_SUCCESS);
        usleep(100);
    }
}

/* The target cannot run while the request waits. Returns whether the delegating outlasts that. */
static bool delegates_after_a_stalled(rp_opcode opcode)
{
    struct mapped_qp *qp = loopback_qp(&loop, 0);
    const rp_sge sge = rp_mr_sge(loop.mr, 0, 8);
    const rp_send_wr wr = request(opcode, &sge, 0);
    rp_wc wc;
    if (opcode == RP_OP_SEND)
        must(rp_post_recv(loop.qps[1], &(rp_recv_wr){.sges = &sge, .sge_count = 1}, 1, NULL));
    rp__mutex_lock(&loop.device->mutex);
    qp->peer->we_reach_process = false;
    must(rp_post_send(loop.qps[0], &wr, 1, NULL));
    set_delegating(true);
    const struct soft_hold held = soft_lock(&qp->soft.member);
    qp->soft.device->transport->wake_peer(&qp->soft);
    const bool on = qp->delegation.on;
    soft_unlock(held);
    rp__mutex_unlock(&loop.device->mutex);
    assert_int_equal(rp_cq_wait(loop.cqs[0], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
    assert_int_equal(wc.status, RP_WC_SUCCESS);
    return on;
}

static void only_a_stalled_read_or_write_ends_the_delegating(void **state)
{
    (void)state;
    assert_false(delegates_after_a_stalled(RP_OP_WRITE));
    assert_false(delegates_after_a_stalled(RP_OP_READ));
    assert_true(delegates_after_a_stalled(RP_OP_SEND));
}

static void modify_target(rp_qp_state state, const rp_endpoint *peer)
{
    assert_ok(rp_qp_modify(loop.qps[1], state,
                           &(rp_qp_change){.size = sizeof(rp_qp_change), .peer = peer}));
}

static void a_target_in_rtr_is_needed_for_the_first_write_alone(void **state)
{
    (void)state;
    rp_qp_info info[2] = {{.size = sizeof info[0]}, {.size = sizeof info[1]}};
    for (int side = 0; side < 2; side++)
        assert_ok(rp_qp_modify(loop.qps[side], RP_QP_RESET, NULL));
    for (int side = 0; side < 2; side++) {
        assert_ok(rp_qp_modify(loop.qps[side], RP_QP_INIT, NULL));
        assert_ok(rp_qp_query(loop.qps[side], &info[side]));
    }
    modify_target(RP_QP_RTR, &info[0].local);
    assert_ok(rp_connect_endpoint(loop.qps[0], &info[1].local));
    uint32_t positions[3] = {snapshot().soft.tx.position};
    for (int i = 1; i <= 2; i++) {
        rp_wc wc;
        assert_ok(loopback_post(&loop, 0, RP_OP_WRITE, rp_mr_sge(loop.mr, 0, 8)));
        assert_int_equal(rp_cq_wait(loop.cqs[0], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
        assert_int_equal(wc.status, RP_WC_SUCCESS);
        positions[i] = snapshot().soft.tx.position;
    }
    assert_int_not_equal(positions[1], positions[0]);
    assert_int_equal(positions[2], positions[1]);
}

/* Posts requests that only the target can carry out, while it cannot run. Returns how many start.
 */
static uint32_t count_in_flight(rp_opcode opcode, uint32_t count)
{
    struct mapped_qp *qp = loopback_qp(&loop, 0);
    const rp_sge sge = rp_mr_sge(loop.mr, 0, 8);
    const rp_send_wr wr = request(opcode, &sge, 0);
    rp__mutex_lock(&loop.device->mutex);
    qp->peer->we_reach_process = false;
    for (uint32_t i = 0; i < count; i++)
        must(rp_post_send(loop.qps[0], &wr, 1, NULL));
    const struct rp__sq sq = snapshot().soft.sq;
    rp__mutex_unlock(&loop.device->mutex);
    for (uint32_t i = 0; i < count; i++) {
        rp_wc wc;
        assert_int_equal(rp_cq_wait(loop.cqs[0], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
        assert_int_equal(wc.status, RP_WC_SUCCESS);
    }
    return sq.started - sq.completed;
}

static void writes_overlap_without_limit_and_reads_up_to_theirs(void **state)
{
    (void)state;
    const uint32_t limit = snapshot().soft.tuning.reads_in_flight;
    assert_int_equal(count_in_flight(RP_OP_WRITE, limit + 4), limit + 4);
    assert_int_equal(count_in_flight(RP_OP_READ, limit + 4), limit);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(delegated_writes_of_every_length_land_exactly, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_delegated_write_past_the_region_is_refused, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(only_a_stalled_read_or_write_ends_the_delegating, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_target_in_rtr_is_needed_for_the_first_write_alone, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(writes_overlap_without_limit_and_reads_up_to_theirs, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_target_that_stops_polling_ends_the_delegating, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
