/* Short sends have paths of their own, which only a busy QP takes. They must refuse what the
 * general paths refuse. */
#include "core/post.h"
#include "loopback.h"
#include "unit.h"

#define WARM_UP_MESSAGES 600 /* enough to earn the locks' bias, and to be polled all the time */
#define BURST_MAX 48         /* enough to count as a stream */
#define CELL 64U
#define INBOX (LOOPBACK_BYTES / 2)
#define UNTOUCHED 0xee

static struct loopback loop;
static uint64_t seed = 1;

static uint32_t draw(uint32_t bound)
{
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(seed >> 33) % bound;
}

static uint8_t *memory(void)
{
    return rp_mr_data(loop.mr);
}

static void take(int side, rp_wc *wcs, int count, int at_once)
{
    const uint64_t deadline_ns = rp__deadline(LOOPBACK_PATIENCE_MS);
    for (int taken = 0; taken < count;) {
        const int more = rp_cq_poll(loop.cqs[side], wcs + taken, RP__MIN(at_once, count - taken));
        assert_true(more >= 0 && rp__now_ns() < deadline_ns);
        taken += more;
    }
}

static void connect_and_warm_up(void)
{
    loopback_connect(&loop);
    for (int i = 0; i < WARM_UP_MESSAGES; i++) {
        rp_wc wc;
        assert_ok(loopback_post_recv(&loop, 1, INBOX, CELL));
        assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(loop.mr, 0, 8)));
        take(1, &wc, 1, 1);
        take(0, &wc, 1, 1);
    }
    memset(memory() + INBOX, UNTOUCHED, (size_t)BURST_MAX * CELL);
}

static int set_up(void **state)
{
    (void)state;
    loopback_open(&loop);
    for (uint32_t i = 0; i < INBOX; i++)
        memory()[i] = (uint8_t)(i % 199);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    loopback_close(&loop);
    return 0;
}

/* Mostly valid, and mostly short. Every one that is valid is a send. */
static rp_send_wr draw_send(rp_sge sges[2])
{
    static const uint32_t lengths[] = {9, 9, 17, 50, CELL / 2};
    sges[0] = rp_mr_sge(loop.mr, draw(1000), draw(lengths[draw(RP__COUNT(lengths))]));
    sges[1] = rp_mr_sge(loop.mr, 0, 0);
    return (rp_send_wr){.sges = draw(30) != 0 ? sges : NULL,
                        .sge_count = draw(8) != 0 ? 1 : draw(4),
                        .opcode = draw(30) != 0 ? draw(2) : RP__OPCODE_COUNT + draw(40),
                        .flags = draw(30) != 0 ? draw(16) | RP_SEND_SIGNALED : 16U << draw(28),
                        .imm = draw(1000)};
}

static void expect_received(const rp_wc *wc, uint32_t cell, const rp_send_wr *wr)
{
    const uint32_t length = wr->sge_count != 0 ? wr->sges->length : 0;
    const bool has_imm = wr->opcode == RP_OP_SEND_IMM;
    uint8_t *inbox = memory() + INBOX + (size_t)cell * CELL;
    assert_int_equal(wc->status, RP_WC_SUCCESS);
    assert_int_equal(wc->id, INBOX + cell * CELL);
    assert_int_equal(wc->length, length);
    assert_int_equal(wc->flags, has_imm ? RP_WC_HAS_IMM : 0);
    assert_int_equal(wc->imm, has_imm ? wr->imm : 0);
    if (length != 0)
        assert_memory_equal(inbox, (const void *)(uintptr_t)wr->sges->addr, length);
    assert_int_equal(inbox[length], UNTOUCHED);
    memset(inbox, UNTOUCHED, CELL);
}

static void random_sends_are_refused_or_arrive_whole(void **state)
{
    (void)state;
    connect_and_warm_up();
    /* So that some of the short sends are too long to be inline. */
    loop.qps[0]->attr.max_inline = 12;
    for (int burst = 0; burst < 400; burst++) {
        rp_sge sges[BURST_MAX][2];
        rp_send_wr wrs[BURST_MAX];
        rp_wc wcs[BURST_MAX];
        const uint32_t count = 1 + draw(draw(2) == 0 ? 2 : BURST_MAX);
        for (uint32_t i = 0; i < count; i++)
            assert_ok(loopback_post_recv(&loop, 1, INBOX + i * CELL, CELL));
        for (uint32_t i = 0; i < count;) {
            uint32_t length;
            wrs[i] = draw_send(sges[i]);
            const bool valid = rp__send_wr_valid(loop.qps[0], &wrs[i], &length);
            assert_int_equal(rp_post_send(loop.qps[0], &wrs[i], 1, NULL) == RP_OK, valid);
            i += valid;
        }
        take(1, wcs, (int)count, draw(2) == 0 ? 1 : BURST_MAX);
        for (uint32_t i = 0; i < count; i++)
            expect_received(&wcs[i], i, &wrs[i]);
        take(0, wcs, (int)count, BURST_MAX);
    }
    loopback_disconnect(&loop);
}

static void a_bad_source_fails_the_send(void **state)
{
    (void)state;
    const rp_sge good = rp_mr_sge(loop.mr, 0, 8);
    const rp_sge sources[] = {{good.addr, 8, good.lkey + 1},
                              {good.addr, 8, 0},
                              {good.addr - 1, 8, good.lkey},
                              {good.addr + LOOPBACK_BYTES - 7, 8, good.lkey}};
    for (size_t i = 0; i < RP__COUNT(sources); i++) {
        rp_wc wc;
        connect_and_warm_up();
        assert_ok(loopback_post(&loop, 0, RP_OP_SEND, sources[i]));
        take(0, &wc, 1, 1);
        assert_int_equal(wc.status, RP_WC_LOC_PROT_ERR);
        loopback_disconnect(&loop);
    }
}

/* `ahead` good messages arrive with it, so that it is met alone, or first or later in a run. */
static void expect_failed_receive(rp_sge buffer, int ahead, rp_wc_status status)
{
    rp_wc wcs[BURST_MAX];
    connect_and_warm_up();
    for (int i = 0; i < ahead; i++)
        assert_ok(loopback_post_recv(&loop, 1, INBOX + CELL, CELL));
    assert_ok(rp_post_recv(loop.qps[1], &(rp_recv_wr){.sges = &buffer, .sge_count = 1}, 1, NULL));
    for (int i = 0; i <= ahead; i++)
        assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(loop.mr, 0, 8)));
    take(1, wcs, ahead + 1, BURST_MAX);
    for (int i = 0; i <= ahead; i++)
        assert_int_equal(wcs[i].status, i < ahead ? RP_WC_SUCCESS : status);
    assert_int_equal(memory()[INBOX], UNTOUCHED);
    loopback_disconnect(&loop);
}

static void a_bad_buffer_fails_the_receive(void **state)
{
    (void)state;
    rp_pd *other_pd = NULL;
    rp_mr *read_only = NULL;
    rp_mr *foreign = NULL;
    must(rp_pd_create(loop.device, &other_pd));
    must(rp_mr_register(loop.pd, memory() + INBOX, CELL, 0, &read_only));
    must(rp_mr_register(other_pd, memory() + INBOX, CELL, RP_ACCESS_LOCAL_WRITE, &foreign));
    const rp_sge good = rp_mr_sge(loop.mr, INBOX, CELL);
    const rp_sge forbidden[] = {{good.addr, CELL, good.lkey + 1},
                                {good.addr, LOOPBACK_BYTES - INBOX + 1, good.lkey},
                                rp_mr_sge(read_only, 0, CELL),
                                rp_mr_sge(foreign, 0, CELL)};
    for (int ahead = 0; ahead < 3; ahead++) {
        expect_failed_receive((rp_sge){good.addr, 7, good.lkey}, ahead, RP_WC_LOC_LEN_ERR);
        for (size_t i = 0; i < RP__COUNT(forbidden); i++)
            expect_failed_receive(forbidden[i], ahead, RP_WC_LOC_PROT_ERR);
    }
    must(rp_mr_destroy(foreign));
    must(rp_mr_destroy(read_only));
    must(rp_pd_destroy(other_pd));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_sends_are_refused_or_arrive_whole),
        cmocka_unit_test(a_bad_source_fails_the_send),
        cmocka_unit_test(a_bad_buffer_fails_the_receive),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
