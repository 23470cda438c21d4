/* Deregistering under a peer's write. A hazard that is set by hand stands for a write that has
 * begun and does not end. */
#include "fixture.h"

#define PAGE 4096U

static uint8_t heap[PAGE];

static int set_up(void **state)
{
    (void)state;
    return set_up_with("stall_timeout", "10s");
}

static struct mapped_device *device(void)
{
    return (struct mapped_device *)loop.device;
}

static void access_once(int side, rp_opcode opcode, const rp_mr *target)
{
    const rp_sge sge = rp_mr_sge(loop.mr, 0, 8);
    const rp_send_wr wr = {.sges = &sge,
                           .sge_count = 1,
                           .opcode = opcode,
                           .flags = RP_SEND_SIGNALED,
                           .remote_addr = rp_mr_addr(target),
                           .rkey = rp_mr_rkey(target)};
    rp_wc wc;
    assert_ok(rp_post_send(loop.qps[side], &wr, 1, NULL));
    assert_int_equal(rp_cq_wait(loop.cqs[side], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
    assert_int_equal(wc.status, RP_WC_SUCCESS);
}

static _Atomic uint32_t *begin_write(int side, const rp_mr *target)
{
    access_once(side, RP_OP_WRITE, target);
    _Atomic uint32_t *hazard = &loopback_qp(&loop, 1 - side)->ring->hazard;
    *hazard = rp_mr_rkey(target);
    return hazard;
}

static struct mapped_key *entry_of(const rp_mr *mr)
{
    return &device()->control->keys[rp__key_index(rp_mr_rkey(mr))];
}

static _Atomic uint32_t *writers_of(const rp_mr *mr)
{
    return entry_of(mr)->writers;
}

static uint32_t keys_in_use(void)
{
    rp__mutex_lock(&loop.device->mutex);
    const uint32_t count = device()->soft.keys.count;
    rp__mutex_unlock(&loop.device->mutex);
    return count;
}

static void wait_briefly_for_writes(void)
{
    rp__mutex_lock(&loop.device->mutex);
    device()->soft.stall_timeout_ns = RP__NS_PER_MS;
    rp__mutex_unlock(&loop.device->mutex);
}

static void a_key_names_its_writers(void **state)
{
    (void)state;
    access_once(0, RP_OP_READ, loop.mr);
    assert_int_equal(writers_of(loop.mr)[0], 0);
    access_once(0, RP_OP_WRITE, loop.mr);
    assert_int_equal(writers_of(loop.mr)[0], loopback_qp(&loop, 1)->ring_id);
    access_once(1, RP_OP_FETCH_ADD, loop.mr);
    access_once(1, RP_OP_WRITE, loop.mr);
    assert_int_equal(writers_of(loop.mr)[0], loopback_qp(&loop, 1)->ring_id);
    assert_int_equal(writers_of(loop.mr)[1], loopback_qp(&loop, 0)->ring_id);
    assert_int_equal(writers_of(loop.mr)[2], 0);
}

static void a_write_in_progress_holds_up_deregistration(void **state)
{
    (void)state;
    wait_briefly_for_writes();
    for (int writers = 1; writers <= MAPPED_KEY_WRITERS + 1; writers++) {
        rp_mr *mr = NULL;
        assert_ok(rp_mr_register(loop.pd, heap, sizeof heap, LOOPBACK_RIGHTS, &mr));
        for (int i = 1; i < writers; i++) {
            access_once(1, RP_OP_WRITE, mr);
            loopback_disconnect(&loop);
            loopback_connect(&loop);
        }
        _Atomic uint32_t *hazard = begin_write(0, mr);
        assert_int_equal(entry_of(mr)->has_more_writers, writers > MAPPED_KEY_WRITERS);
        assert_int_equal(rp_mr_destroy(mr), RP_ERR_BUSY);
        assert_mentions("stopped in the middle of a copy");
        if (writers > MAPPED_KEY_WRITERS)
            assert_int_equal(rp_qp_drain(loop.qps[1], 1), RP_ERR_TIMEOUT);
        *hazard = 0;
        assert_ok(rp_mr_destroy(mr));
    }
    assert_ok(rp_qp_drain(loop.qps[1], 0));
}

/* Fills the regions' lists of writers with connections that have since ended. */
static void register_with_full_lists(rp_mr **mrs, size_t count)
{
    for (size_t i = 0; i < count; i++)
        assert_ok(rp_mr_register(loop.pd, heap, sizeof heap, LOOPBACK_RIGHTS, &mrs[i]));
    for (int writer = 0; writer <= MAPPED_KEY_WRITERS; writer++) {
        for (size_t i = 0; i < count; i++)
            access_once(1, RP_OP_WRITE, mrs[i]);
        loopback_disconnect(&loop);
        loopback_connect(&loop);
    }
}

/* The hazard of a ring that has never written would hold the region up if anybody looked there. */
static void a_ring_that_has_not_written_is_not_looked_at(void **state)
{
    (void)state;
    rp_mr *mr = NULL;
    wait_briefly_for_writes();
    register_with_full_lists(&mr, 1);
    _Atomic uint32_t *hazard = &loopback_qp(&loop, 1)->ring->hazard;
    const uint32_t index = MAPPED_RING_INDEX(loopback_qp(&loop, 1)->ring_id);
    device()->control->marks.rings[index] = 0; /* an earlier ring may have had the index */
    *hazard = rp_mr_rkey(mr);
    assert_ok(rp_mr_destroy(mr));
    *hazard = 0;
}

static void a_writer_is_found_after_other_regions_have_gone(void **state)
{
    (void)state;
    rp_mr *mrs[3];
    wait_briefly_for_writes();
    register_with_full_lists(mrs, RP__COUNT(mrs));
    access_once(0, RP_OP_WRITE, mrs[2]);
    assert_ok(rp_mr_destroy(mrs[0]));
    assert_int_equal(loopback_qp(&loop, 1)->ring->marked, 0);
    _Atomic uint32_t *hazard = begin_write(0, mrs[2]);
    assert_ok(rp_mr_destroy(mrs[1]));
    for (int i = 0; i < 2; i++)
        assert_int_equal(rp_mr_destroy(mrs[2]), RP_ERR_BUSY);
    *hazard = 0;
    assert_ok(rp_mr_destroy(mrs[2]));
}

/* The write ends only after a control call that must get in while the deregistration waits. */
static void *end_write_after_a_call(void *argument)
{
    _Atomic uint32_t *hazard = argument;
    const struct mapped_key *entry = &device()->control->keys[rp__key_index(*hazard)];
    rp_pd *pd = NULL;
    while (entry->key != 0)
        usleep(100);
    must(rp_pd_create(loop.device, &pd));
    must(rp_pd_destroy(pd));
    *hazard = 0;
    return NULL;
}

static void the_device_works_while_deregistration_waits(void **state)
{
    (void)state;
    rp_mr *mr = NULL;
    pthread_t thread;
    assert_ok(rp_mr_register(loop.pd, heap, sizeof heap, LOOPBACK_RIGHTS, &mr));
    _Atomic uint32_t *hazard = begin_write(0, mr);
    assert_int_equal(pthread_create(&thread, NULL, end_write_after_a_call, (void *)hazard), 0);
    assert_ok(rp_mr_destroy(mr));
    pthread_join(thread, NULL);
}

static void allocated_memory_is_reused_only_after_the_write(void **state)
{
    (void)state;
    rp_mr *mr = NULL;
    const uint32_t keys = keys_in_use();
    assert_ok(rp_mr_alloc(loop.pd, PAGE, LOOPBACK_RIGHTS, &mr));
    uint8_t *data = rp_mr_data(mr);
    _Atomic uint32_t *hazard = begin_write(0, mr);
    assert_ok(rp_mr_destroy(mr));
    assert_ok(rp_mr_alloc(loop.pd, PAGE, 0, &mr));
    assert_ptr_not_equal(rp_mr_data(mr), data);
    assert_ok(rp_mr_destroy(mr));

    *data = 1;
    *hazard = 0;
    for (int waited = 0; keys_in_use() != keys; waited++) {
        assert_true(waited < LOOPBACK_PATIENCE_MS);
        usleep(1000);
    }
    assert_ok(rp_mr_alloc(loop.pd, PAGE, 0, &mr));
    assert_ptr_equal(rp_mr_data(mr), data);
    assert_int_equal(*data, 0);
    assert_ok(rp_mr_destroy(mr));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_key_names_its_writers, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_write_in_progress_holds_up_deregistration, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_ring_that_has_not_written_is_not_looked_at, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(a_writer_is_found_after_other_regions_have_gone, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(the_device_works_while_deregistration_waits, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(allocated_memory_is_reused_only_after_the_write, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
