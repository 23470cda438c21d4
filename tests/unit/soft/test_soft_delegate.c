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

static rp_wc_status carry_out(rp_opcode opcode, uint32_t offset, uint32_t length, bool target_polls)
{
    const rp_sge sge = rp_mr_sge(loop.mr, 0, length);
    const rp_send_wr wr = {.sges = &sge,
                           .sge_count = 1,
                           .opcode = opcode,
                           .flags = RP_SEND_SIGNALED,
                           .remote_addr = rp_mr_addr(target) + offset,
                           .rkey = rp_mr_rkey(target)};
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(delegated_writes_of_every_length_land_exactly, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_delegated_write_past_the_region_is_refused, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_target_that_stops_polling_ends_the_delegating, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
