/* Purging and resizing a software CQ, against a plain list of what it should hold. */
#include "loopback.h"
#include "unit.h"

#define DEPTH 65536U
#define QPS 7U

static struct loopback loop;
static struct rp__swcq *cq;
static uint64_t seed;
static uint32_t released;

/* The ids that the CQ should hold, oldest first. An id's QP number is its remainder by QPS. */
static uint64_t ids[2 * DEPTH];
static uint32_t count;
static uint64_t serial;

static uint32_t below(uint32_t limit)
{
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(seed >> 33) % limit;
}

static int set_up(void **state)
{
    (void)state;
    const rp_cq_attr attr = {.size = sizeof attr, .depth = DEPTH};
    loopback_open(&loop);
    must(rp_cq_create(loop.device, &attr, &loop.cqs[0]));
    cq = (struct rp__swcq *)loop.cqs[0];
    seed = 11;
    count = 0;
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    must(rp_cq_destroy(loop.cqs[0]));
    loopback_close(&loop);
    return 0;
}

/* Runs of one QP's completions, as a flush leaves them. */
static void push(uint32_t more)
{
    for (uint32_t qp_num = below(QPS); more-- > 0; qp_num = below(8) == 0 ? below(QPS) : qp_num) {
        ids[count] = ++serial * QPS + qp_num;
        rp__swcq_push(cq, &(rp_wc){.id = ids[count++], .qp_num = qp_num}, false, &released, 0);
    }
}

static void take(uint32_t some)
{
    for (uint32_t i = 0; i < some; i++) {
        rp_wc wc = {0};
        assert_int_equal(rp__swcq_take(cq, &wc, 1), 1);
        assert_int_equal(wc.id, ids[i]);
    }
    count -= some;
    memmove(ids, ids + some, count * sizeof *ids);
    assert_int_equal(cq->tail - cq->head, count);
}

/* `slack` is how far the caller overestimates the QP's completions. */
static void purge(uint32_t qp_num, uint32_t slack)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (ids[i] % QPS != qp_num)
            ids[kept++] = ids[i];
    }
    rp__swcq_purge_some(cq, qp_num, count - kept + slack);
    count = kept;
}

static void a_purge_keeps_the_others_in_order(void **state)
{
    (void)state;
    for (int round = 0; round < 3000; round++) {
        push(below(40));
        uint32_t visible = count;
        if (below(2) == 0) {
            visible = below(count + 1);
            cq->visible = cq->head + visible; /* the rest are delayed */
        }
        const uint32_t qp_num = below(QPS);
        for (uint32_t i = visible; i-- > 0;)
            visible -= ids[i] % QPS == qp_num;
        purge(qp_num, below(2));
        assert_int_equal(cq->visible - cq->head, visible);
        cq->visible = cq->tail;
        take(below(count + 1));
    }
}

/* A CQE in the middle that only seems to be the QP's would go if the purge looked there. */
static void a_purge_stops_when_it_has_found_all(void **state)
{
    (void)state;
    const uint32_t qp_nums[] = {1, 2, 2, 2, 1, 2, 2, 2, 2, 1};
    for (size_t i = 0; i < RP__COUNT(qp_nums); i++)
        rp__swcq_push(cq, &(rp_wc){.qp_num = qp_nums[i]}, false, &released, 0);
    rp__swcq_purge_some(cq, 1, 2);
    assert_int_equal(cq->tail - cq->head, RP__COUNT(qp_nums) - 2);
}

static uint32_t steps;

/* A resize calls this before each step, which is when other threads could have used the CQ. */
static struct rp__lock *use_and_give_lock(struct rp__swcq *resized)
{
    steps++;
    const uint32_t action = below(8);
    if (action == 0)
        purge(below(QPS), 0);
    else if (action == 1)
        take(below(4) == 0 ? count : below(count + 1));
    if (count < DEPTH / 2)
        push(below(DEPTH / 8));
    return &((struct soft_cq *)resized)->member.group->lock;
}

static void a_resize_goes_in_steps_while_the_cq_is_used(void **state)
{
    (void)state;
    const uint32_t resizes = 24;
    for (uint32_t round = 0; round < resizes; round++) {
        push(DEPTH / 2);
        rp__mutex_lock(&loop.device->mutex);
        const rp_status status = rp__swcq_resize(cq, DEPTH << round % 2, use_and_give_lock);
        rp__mutex_unlock(&loop.device->mutex);
        assert_ok(status);
        take(count);
    }
    assert_true(steps > 2 * resizes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_purge_keeps_the_others_in_order, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_purge_stops_when_it_has_found_all, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_resize_goes_in_steps_while_the_cq_is_used, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
