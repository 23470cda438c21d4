/* Long copies are made in steps, so that no call holds a lock for long, and they finish whether or
 * not the program goes on calling. */
#include <poll.h>

#include "loopback.h"
#include "unit.h"

/* A call may look for work a few times, and do a step each time. */
#define STEPS_IN_A_CALL 4U
#define LENGTH ((STEPS_IN_A_CALL + 1) * MAPPED_STEP_BYTES + 3)
#define FIRST_SGE_LENGTH (MAPPED_STEP_BYTES + 4097)
#define SAMPLE_DISTANCE 4093U
#define REQUESTS 20U

struct variant {
    rp_opcode opcode;
    bool heap;
    rp_qp_type type;
};

static struct loopback loop;
static const struct variant *variant;
static uint8_t *heap;
static rp_mr *source;
static rp_mr *sink;

static rp_mr *make_region(size_t heap_offset)
{
    rp_mr *mr;
    must(variant->heap ? rp_mr_register(loop.pd, heap + heap_offset, LENGTH, LOOPBACK_RIGHTS, &mr)
                       : rp_mr_alloc(loop.pd, LENGTH, LOOPBACK_RIGHTS, &mr));
    return mr;
}

static uint8_t sample_at(uint32_t offset)
{
    return (uint8_t)(offset / SAMPLE_DISTANCE % 251 + 1);
}

/* Samples are counted back from the last byte. The device's thread may be writing them. */
__attribute__((no_sanitize("thread"))) static bool has_arrived(uint32_t distance_from_end)
{
    const volatile uint8_t *data = rp_mr_data(sink);
    return data[LENGTH - 1 - distance_from_end] == sample_at(distance_from_end);
}

static void expect_all_arrived(void)
{
    for (uint32_t at = 0; at < LENGTH; at += SAMPLE_DISTANCE)
        assert_true(has_arrived(at));
}

/* Moves part of the source to the same part of the sink, from two SGEs if it is long. */
static void post(uint32_t offset, uint32_t length, uint32_t flags)
{
    const bool reads = variant->opcode == RP_OP_READ;
    const rp_mr *local = reads ? sink : source;
    const rp_mr *remote = reads ? source : sink;
    const uint32_t first = RP__MIN(length, FIRST_SGE_LENGTH);
    const rp_sge sges[] = {rp_mr_sge(local, offset, first),
                           rp_mr_sge(local, offset + first, length - first)};
    const rp_sge whole = rp_mr_sge(sink, offset, length);
    const rp_send_wr wr = {.sges = sges,
                           .sge_count = first == length ? 1 : 2,
                           .opcode = variant->opcode,
                           .flags = flags,
                           .remote_addr = rp_mr_addr(remote) + offset,
                           .rkey = rp_mr_rkey(remote)};
    if (variant->opcode == RP_OP_SEND)
        assert_ok(
            rp_post_recv(loop.qps[1], &(rp_recv_wr){.sges = &whole, .sge_count = 1}, 1, NULL));
    assert_ok(rp_post_send(loop.qps[0], &wr, 1, NULL));
}

static rp_wc_status wait_for(int side)
{
    rp_wc wc;
    assert_int_equal(rp_cq_wait(loop.cqs[side], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
    return wc.status;
}

static int set_up(void **state)
{
    variant = *state;
    loopback_open(&loop);
    loop.type = variant->type;
    loopback_connect(&loop);
    heap = calloc(2, LENGTH);
    source = make_region(0);
    sink = make_region(LENGTH);
    uint8_t *data = rp_mr_data(source);
    for (uint32_t at = 0; at < LENGTH; at += SAMPLE_DISTANCE)
        data[LENGTH - 1 - at] = sample_at(at);
    /* A first request has the regions mapped, which needs the service thread. */
    post(0, MAPPED_MAX_INLINE + 1, RP_SEND_SIGNALED);
    assert_int_equal(wait_for(0), RP_WC_SUCCESS);
    if (variant->opcode == RP_OP_SEND)
        assert_int_equal(wait_for(1), RP_WC_SUCCESS);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    loopback_disconnect(&loop);
    if (source != NULL)
        must(rp_mr_destroy(source));
    must(rp_mr_destroy(sink));
    free(heap);
    loopback_close(&loop);
    return 0;
}

/* The device's mutex keeps the service thread out, so that only this thread's calls copy. */
static void start_without_service_thread(void)
{
    rp_wc wc;
    rp__mutex_lock(&loop.device->mutex);
    post(0, LENGTH, RP_SEND_SIGNALED);
    const int received = rp_cq_poll(loop.cqs[1], &wc, 1);
    const bool finished = has_arrived(0);
    rp__mutex_unlock(&loop.device->mutex);
    assert_int_equal(received, 0);
    assert_false(finished);
}

static void one_call_copies_only_part_and_a_wait_copies_the_rest(void **state)
{
    (void)state;
    start_without_service_thread();
    if (variant->opcode == RP_OP_SEND)
        assert_int_equal(wait_for(1), RP_WC_SUCCESS);
    assert_int_equal(wait_for(0), RP_WC_SUCCESS);
    expect_all_arrived();
}

static void the_copy_ends_though_the_program_makes_no_more_calls(void **state)
{
    (void)state;
    start_without_service_thread();
    for (const uint64_t deadline_ns = rp__deadline(LOOPBACK_PATIENCE_MS); !has_arrived(0);) {
        assert_true(rp__now_ns() < deadline_ns);
        usleep(1000);
    }
    assert_int_equal(wait_for(0), RP_WC_SUCCESS);
    expect_all_arrived();
}

static void an_armed_cq_hears_of_the_last_of_many_requests(void **state)
{
    (void)state;
    struct pollfd readable = {.fd = rp_cq_fd(loop.cqs[0]), .events = POLLIN};
    assert_ok(rp_cq_arm(loop.cqs[0], RP_ARM_ANY));
    const uint32_t part = LENGTH / REQUESTS;
    for (uint32_t i = 0; i < REQUESTS - 1; i++)
        post(i * part, part, 0);
    post((REQUESTS - 1) * part, LENGTH - (REQUESTS - 1) * part, RP_SEND_SIGNALED);
    assert_int_equal(poll(&readable, 1, LOOPBACK_PATIENCE_MS), 1);
    assert_int_equal(wait_for(0), RP_WC_SUCCESS);
    expect_all_arrived();
}

/* A paused QP copies nothing, so the region is sure to go between two steps. */
static void set_paused(bool paused)
{
    for (int side = 0; side < 2; side++) {
        struct soft_qp *qp = &loopback_qp(&loop, side)->soft;
        const struct soft_hold held = soft_visit(soft_group_of(&qp->member));
        qp->paused = paused;
        qp->device->transport->publish(qp);
        if (!paused)
            rp__soft_progress_qp(qp);
        soft_unlock(held);
    }
}

static void a_source_destroyed_between_steps_fails_the_request(void **state)
{
    (void)state;
    rp_wc wc;
    rp__mutex_lock(&loop.device->mutex);
    post(0, LENGTH, RP_SEND_SIGNALED);
    rp_cq_poll(loop.cqs[1], &wc, 1);
    set_paused(true);
    rp__mutex_unlock(&loop.device->mutex);
    assert_ok(rp_mr_destroy(source));
    source = NULL;
    rp__mutex_lock(&loop.device->mutex);
    set_paused(false);
    rp__mutex_unlock(&loop.device->mutex);
    assert_int_equal(wait_for(0),
                     variant->opcode == RP_OP_READ ? RP_WC_REM_ACCESS_ERR : RP_WC_LOC_PROT_ERR);
    assert_false(has_arrived(0));
}

static void a_write_dropped_between_steps_costs_the_next_send_nothing(void **state)
{
    (void)state;
    rp_wc wc;
    rp_mr *target = make_region(0);
    const rp_sge from = rp_mr_sge(source, 0, LENGTH);
    const rp_sge to = rp_mr_sge(sink, 0, LENGTH);
    rp_send_wr wr = {.sges = &from,
                     .sge_count = 1,
                     .opcode = RP_OP_WRITE_IMM,
                     .remote_addr = rp_mr_addr(target),
                     .rkey = rp_mr_rkey(target)};
    assert_ok(rp_post_recv(loop.qps[1], &(rp_recv_wr){.sges = &to, .sge_count = 1}, 1, NULL));
    rp__mutex_lock(&loop.device->mutex);
    must(rp_post_send(loop.qps[0], &wr, 1, NULL));
    rp_cq_poll(loop.cqs[1], &wc, 1);
    set_paused(true);
    const uint32_t fetched = loopback_qp(&loop, 1)->in.bytes_fetched;
    rp__mutex_unlock(&loop.device->mutex);
    assert_int_not_equal(fetched, 0);
    assert_ok(rp_mr_destroy(target));
    rp__mutex_lock(&loop.device->mutex);
    set_paused(false);
    rp__mutex_unlock(&loop.device->mutex);

    wr.opcode = RP_OP_SEND;
    assert_ok(rp_post_send(loop.qps[0], &wr, 1, NULL));
    assert_int_equal(wait_for(1), RP_WC_SUCCESS);
    expect_all_arrived();
}

#define CASE(test, opcode, heap)                                                \
    {                                                                           \
#test " " #opcode " " #heap, test, set_up, tear_down, &(struct variant) \
        {                                                                       \
            opcode, heap, RP_QP_RC                                              \
        }                                                                       \
    }
#define ALLOCATED false
#define HEAP true
#define CASES(test)                                                        \
    CASE(test, RP_OP_WRITE, ALLOCATED), CASE(test, RP_OP_READ, ALLOCATED), \
        CASE(test, RP_OP_SEND, ALLOCATED), CASE(test, RP_OP_WRITE, HEAP),  \
        CASE(test, RP_OP_READ, HEAP), CASE(test, RP_OP_SEND, HEAP)

int main(void)
{
    static struct variant unreliable = {RP_OP_SEND, ALLOCATED, RP_QP_UC};
    const struct CMUnitTest tests[] = {
        CASES(one_call_copies_only_part_and_a_wait_copies_the_rest),
        CASES(the_copy_ends_though_the_program_makes_no_more_calls),
        CASES(an_armed_cq_hears_of_the_last_of_many_requests),
        CASES(a_source_destroyed_between_steps_fails_the_request),
        cmocka_unit_test_prestate_setup_teardown(
            a_write_dropped_between_steps_costs_the_next_send_nothing, set_up, tear_down,
            &unreliable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
