/* Datagrams between two devices, as they move from the socket to a ring and back. */
#include <poll.h>

#include "loopback.h"
#include "unit.h"

#define DEPTH 1024U
#define CELL (RP_GRH_SIZE + SOFT_MTU)

struct side {
    struct loopback loop;
    rp_mr *cells;
    rp_qp *qp;
    rp_cq *cq;
};

static struct side sender;
static struct side receiver;
static rp_ah *ah;
static uint32_t sent;
static uint32_t received;

static void open_side(struct side *side)
{
    loopback_open(&side->loop);
    must(rp_mr_alloc(side->loop.pd, (size_t)DEPTH * CELL, RP_ACCESS_LOCAL_WRITE, &side->cells));
    must(rp_cq_create(side->loop.device, NULL, &side->cq));
    const rp_qp_attr attr = {
        .size = sizeof attr, .send_cq = side->cq, .type = RP_QP_UD, .recv_depth = DEPTH};
    must(rp_qp_create(side->loop.pd, &attr, &side->qp));
}

static void close_side(struct side *side)
{
    must(rp_qp_destroy(side->qp));
    must(rp_cq_destroy(side->cq));
    must(rp_mr_destroy(side->cells));
    loopback_close(&side->loop);
    side->cq = NULL;
}

static struct mapped_datagrams state_of(const struct side *side)
{
    struct mapped_qp *qp = (struct mapped_qp *)side->qp;
    const struct soft_hold held = soft_lock(&qp->soft.member);
    const struct mapped_datagrams copy = qp->datagrams;
    soft_unlock(held);
    return copy;
}

static void post_receive(uint32_t number)
{
    const rp_sge sge = rp_mr_sge(receiver.cells, (size_t)(number % DEPTH) * CELL, CELL);
    assert_ok(rp_post_recv(receiver.qp, &(rp_recv_wr){.sges = &sge, .sge_count = 1}, 1, NULL));
}

static void send_one(uint32_t length)
{
    rp_wc wc;
    const rp_sge sge = rp_mr_sge(sender.cells, 0, length);
    const rp_send_wr wr = {.sges = &sge,
                           .sge_count = 1,
                           .opcode = RP_OP_SEND_IMM,
                           .flags = RP_SEND_SIGNALED,
                           .imm = sent,
                           .ah = ah,
                           .remote_qp = rp_qp_num(receiver.qp)};
    memset(rp_mr_data(sender.cells), (int)(sent++ % 251), length);
    assert_ok(rp_post_send(sender.qp, &wr, 1, NULL));
    assert_int_equal(rp_cq_poll(sender.cq, &wc, 1), 1);
}

static void receive_one(uint32_t length)
{
    rp_wc wc;
    uint8_t expected[SOFT_MTU];
    const uint8_t *cell = (uint8_t *)rp_mr_data(receiver.cells) + (size_t)(received % DEPTH) * CELL;
    assert_int_equal(rp_cq_wait(receiver.cq, &wc, 1, LOOPBACK_PATIENCE_MS), 1);
    assert_int_equal(wc.status, RP_WC_SUCCESS);
    assert_int_equal(wc.imm, received);
    assert_int_equal(wc.length, RP_GRH_SIZE + length);
    memset(expected, (int)(received % 251), length);
    assert_memory_equal(cell + RP_GRH_SIZE, expected, length);
    post_receive(received++);
}

static void exchange_until_by_ring(void)
{
    const uint64_t deadline_ns = rp__deadline(LOOPBACK_PATIENCE_MS);
    for (const uint32_t before = state_of(&receiver).received;
         state_of(&receiver).received == before;) {
        assert_true(rp__now_ns() < deadline_ns);
        send_one(8);
        receive_one(8);
    }
}

static int set_up(void **state)
{
    (void)state;
    rp_qp_info info = {.size = sizeof info};
    open_side(&sender);
    open_side(&receiver);
    must(rp_qp_query(receiver.qp, &info));
    must(rp_ah_create(sender.loop.pd,
                      &(rp_ah_attr){.size = sizeof(rp_ah_attr), .gid = info.local.gid}, &ah));
    sent = received = 0;
    for (uint32_t i = 0; i < DEPTH; i++)
        post_receive(i);
    exchange_until_by_ring();
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    must(rp_ah_destroy(ah));
    close_side(&receiver);
    if (sender.cq != NULL)
        close_side(&sender);
    return 0;
}

static void lengths_up_to_the_mtu_pass_through_the_ring(void **state)
{
    (void)state;
    for (uint32_t length = 0; length <= SOFT_MTU; length += length < 128 ? 1 : 4) {
        const uint32_t before = state_of(&receiver).received;
        send_one(length);
        receive_one(length);
        assert_int_equal(state_of(&receiver).received, before + 1);
    }
}

static void a_full_ring_loses_and_reorders_nothing(void **state)
{
    (void)state;
    static const struct {
        uint32_t length, count;
    } bursts[] = {{8, MAPPED_RING_SLOTS + 50}, {SOFT_MTU, MAPPED_UD_DATA_BYTES / SOFT_MTU + 8}};
    for (size_t i = 0; i < RP__COUNT(bursts); i++) {
        const struct soft_hold held = soft_lock(&((struct soft_qp *)receiver.qp)->member);
        for (uint32_t n = 0; n < bursts[i].count; n++)
            send_one(bursts[i].length);
        soft_unlock(held);
        while (received != sent)
            receive_one(bursts[i].length);
        exchange_until_by_ring();
    }
}

static void a_datagram_wakes_an_armed_cq(void **state)
{
    (void)state;
    struct pollfd ready = {.fd = rp_cq_fd(receiver.cq), .events = POLLIN};
    for (int i = 0; i < 20; i++) {
        assert_ok(rp_cq_arm(receiver.cq, RP_ARM_ANY));
        send_one(8);
        assert_int_equal(poll(&ready, 1, LOOPBACK_PATIENCE_MS), 1);
        receive_one(8);
    }
}

static void a_datagram_outlives_its_sender(void **state)
{
    (void)state;
    send_one(100);
    assert_ok(rp_ah_destroy(ah));
    ah = NULL;
    close_side(&sender);
    for (const uint64_t end_ns = rp__deadline(LOOPBACK_PATIENCE_MS);
         state_of(&receiver).inbound_count != 0; usleep(100))
        assert_true(rp__now_ns() < end_ns);
    receive_one(100);
}

static void a_sender_gives_up_the_ring_of_a_destroyed_qp(void **state)
{
    (void)state;
    assert_ok(rp_qp_destroy(receiver.qp));
    receiver.qp = NULL;
    for (const uint64_t end_ns = rp__deadline(LOOPBACK_PATIENCE_MS);
         state_of(&sender).outbound_count != 0; usleep(100))
        assert_true(rp__now_ns() < end_ns);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(lengths_up_to_the_mtu_pass_through_the_ring),
        TEST(a_full_ring_loses_and_reorders_nothing),
        TEST(a_datagram_wakes_an_armed_cq),
        TEST(a_datagram_outlives_its_sender),
        TEST(a_sender_gives_up_the_ring_of_a_destroyed_qp),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
