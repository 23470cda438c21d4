/* Purging and resizing a software CQ, against a plain list of what it should hold. */
#include "loopback.h"
#include "unit.h"

#define DEPTH 65536U
#define QPS 47U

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

static uint32_t unpurged_before(uint32_t end)
{
    uint32_t found = 0;
    for (uint32_t at = cq->head; at != end; at++)
        found += !rp__swcq_is_purged(cq, at);
    return found;
}

static void take(uint32_t some)
{
    for (uint32_t taken = 0; taken < some;) {
        rp_wc wcs[4] = {0};
        const uint32_t wanted = 1 + below(RP__MIN(some - taken, (uint32_t)RP__COUNT(wcs)));
        assert_int_equal(rp__swcq_take(cq, wcs, wanted), wanted);
        for (uint32_t i = 0; i < wanted; i++)
            assert_int_equal(wcs[i].id, ids[taken++]);
    }
    count -= some;
    memmove(ids, ids + some, count * sizeof *ids);
    assert_int_equal(unpurged_before(cq->tail), count);
    assert_int_equal(rp__swcq_has_completions(cq), count != 0);
}

static void purge(uint32_t qp_num)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (ids[i] % QPS != qp_num)
            ids[kept++] = ids[i];
    }
    rp__swcq_purge(cq, qp_num);
    count = kept;
}

static void a_purge_keeps_the_others_in_order(void **state)
{
    (void)state;
    for (int round = 0; round < 3000; round++) {
        const uint32_t more = below(below(8) == 0 ? 2000 : 40);
        push(more);
        const uint32_t delayed = below(8) == 0 ? below(more + 1) : 0;
        uint32_t visible = count - delayed;
        cq->visible -= delayed;
        const uint32_t qp_num = below(QPS);
        for (uint32_t i = visible; i-- > 0;)
            visible -= ids[i] % QPS == qp_num;
        purge(qp_num);
        assert_int_equal(unpurged_before(cq->visible), visible);
        cq->visible = cq->tail;
        take(below(below(16) == 0 ? count + 1 : RP__MIN(count + 1, 40)));
    }
}

static void a_purge_does_not_walk_a_long_cq(void **state)
{
    (void)state;
    const uint32_t renumberings = cq->renumberings;
    push(DEPTH / 2);
    for (uint32_t qp_num = 0; qp_num < QPS; qp_num += 2) {
        purge(qp_num);
        take(10);
    }
    assert_int_equal(cq->renumberings, renumberings);
    take(count);
    assert_int_equal(cq->purges.count, 0);
}

static void purged_completions_take_no_room(void **state)
{
    (void)state;
    push(DEPTH);
    purge(1);
    push(DEPTH - count);
    assert_false(rp__swcq_is_broken(cq));
    purge(2);
    assert_int_equal(rp_cq_resize(&cq->base, count - 1), RP_ERR_BUSY);
    purge(3);
    assert_ok(rp_cq_resize(&cq->base, count));
    take(count);
}

static void a_cq_that_is_full_without_them_overruns(void **state)
{
    (void)state;
    push(DEPTH);
    purge(1);
    push(DEPTH - count + 1);
    assert_true(rp__swcq_is_broken(cq));
    assert_false(rp__swcq_has_completions(cq));
}

static uint32_t steps;

/* A resize calls this before each step, which is when other threads could have used the CQ. */
static struct rp__lock *use_and_give_lock(struct rp__swcq *resized)
{
    steps++;
    const uint32_t action = below(8);
    if (action == 0)
        purge(below(QPS));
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
        cmocka_unit_test_setup_teardown(a_purge_does_not_walk_a_long_cq, set_up, tear_down),
        cmocka_unit_test_setup_teardown(purged_completions_take_no_room, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_cq_that_is_full_without_them_overruns, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_resize_goes_in_steps_while_the_cq_is_used, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
