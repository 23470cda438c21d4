/* Waiting on CQs and on groups of them. */
#include "fake.h"

#include <signal.h>

#define WAITERS 4
#define SHM_TEST(test)                                            \
    {                                                             \
#test "/backend_sleeps", test, rig_up_shm, rig_down, NULL \
    }

static void the_descriptor_is_made_only_when_needed(void **state)
{
    const struct rig *rig = *state;
    const unsigned before = count_descriptors();
    rp_wc wcs[4];
    expect_equal(rp_cq_wait(rig->cq, wcs, 4, 0), 0);
    expect_equal(count_descriptors(), before);

    const int fd = rp_cq_fd(rig->cq);
    expect_equal(rp_cq_fd(rig->cq), fd);
    for (int round = 0; round < 3; round++) {
        expect_equal(rp_cq_wait(rig->cq, wcs, 4, 0), 0);
        expect(!is_readable(fd));
        fake_complete(rig->cq, 5);
        expect(is_readable(fd));
        expect_equal(rp_cq_wait(rig->cq, wcs, 4, 0), 4);
        expect_equal(rp_cq_wait(rig->cq, wcs, 4, 0), 1);
    }
}

static void a_completion_just_before_arming_is_not_lost(void **state)
{
    const struct rig *rig = *state;
    rp_wc wc;
    assert_ok(rp_cq_fd(rig->cq));
    fake.complete_at_poll = fake.polls + 2;
    expect_equal(rp_cq_wait(rig->cq, &wc, 1, 0), 1);
}

static void bad_waits_are_refused(void **state)
{
    const struct rig *rig = *state;
    rp_wc wcs[2];
    assert_fails(rp_cq_wait(rig->cq, wcs, 0, 0), RP_ERR_INVALID, "positive");
    assert_fails(rp_cq_wait_many(rig->cq, wcs, 2, 1, 0), RP_ERR_INVALID, "at least 2");
    assert_fails(rp_cq_wait(rig->cq, wcs, 1, -2), RP_ERR_INVALID, "RP_FOREVER");
    assert_fails(rp_cq_poll(rig->cq, wcs, -1), RP_ERR_INVALID, "-1");
    assert_fails(rp_cq_arm(rig->cq, (rp_arm)7), RP_ERR_INVALID, "rp_arm");
    assert_fails(rp_cq_resize(rig->cq, FAKE_MAX_DEPTH + 1), RP_ERR_LIMIT, "8192");
    expect_equal(rp_cq_poll(rig->cq, NULL, 0), 0);
}

static _Atomic bool waiting;

static void ignore_signal(int number)
{
    (void)number;
}

static void *interrupt(void *thread)
{
    for (; waiting; sleep_us(1000))
        pthread_kill(*(pthread_t *)thread, SIGUSR1);
    return NULL;
}

static void a_wait_lasts_its_timeout_despite_signals(void **state)
{
    const struct rig *rig = *state;
    rp_wc wcs[8];
    pthread_t self = pthread_self();
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    waiting = true;
    const pthread_t thread = start_thread(interrupt, &self);
    fake_complete(rig->cq, 2);
    const int64_t start = now_ms();
    const int count = rp_cq_wait_many(rig->cq, wcs, 3, 8, 30);
    const int64_t elapsed = now_ms() - start;
    waiting = false;
    pthread_join(thread, NULL);
    expect(count == 2 && elapsed >= 30);
}

struct crowd {
    rp_cq *cq;
    _Atomic int taken;
    _Atomic int last_result;
};

static void *take_one(void *argument)
{
    struct crowd *crowd = argument;
    rp_wc wc;
    crowd->last_result = rp_cq_wait(crowd->cq, &wc, 1, RP_FOREVER);
    crowd->taken++;
    return NULL;
}

/* A burst raises the descriptor once, and each waiter that it wakes takes only its own share. */
static void one_burst_wakes_every_waiter(void **state)
{
    struct crowd crowd = {.cq = ((struct rig *)*state)->cq};
    for (int round = 1; round <= 50; round++) {
        pthread_t threads[WAITERS];
        for (size_t i = 0; i < WAITERS; i++)
            threads[i] = start_thread(take_one, &crowd);
        sleep_us(round % 5 * 300);
        fake_complete(crowd.cq, WAITERS);
        await(crowd.taken == round * WAITERS);
        for (size_t i = 0; i < WAITERS; i++)
            pthread_join(threads[i], NULL);
        expect_equal(crowd.last_result, 1);
    }
}

static void an_event_loop_leaves_a_sleepers_descriptor_alone(void **state)
{
    struct crowd crowd = {.cq = ((struct rig *)*state)->cq};
    rp_wc wc;
    assert_ok(rp_cq_fd(crowd.cq));
    const pthread_t thread = start_thread(take_one, &crowd);
    await(fake.sleeps == 1);
    expect_equal(rp_cq_wait(crowd.cq, &wc, 1, 0), 0);
    expect_equal(rp_cq_wait(crowd.cq, &wc, 1, 2), 0);
    expect_equal(fake.sleeps, 1);
    fake_complete(crowd.cq, 1);
    pthread_join(thread, NULL);
}

static void losing_the_device_wakes_every_waiter(void **state)
{
    const struct rig *rig = *state;
    struct crowd crowd = {.cq = rig->cq};
    const pthread_t threads[] = {start_thread(take_one, &crowd), start_thread(take_one, &crowd)};
    await(fake.sleeps != 0);
    fake_lose(rig->device);
    await(crowd.taken == 2);
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
    expect_equal(crowd.last_result, RP_ERR_DEVICE_LOST);
}

/* How many of `count` waits spin, when the answer comes a few polls in or only during sleep. */
static unsigned count_spins(rp_cq *cq, unsigned count, bool spinning_pays)
{
    unsigned spins = 0;
    fake.complete_in_sleep = true;
    for (unsigned i = 0; i < count; i++) {
        rp_wc wc;
        const uint64_t before = fake.polls;
        fake.complete_at_poll = spinning_pays ? before + 10 : 0;
        expect_equal(rp_cq_wait(cq, &wc, 1, RP_FOREVER), 1);
        spins += fake.polls - before >= 10;
    }
    return spins;
}

static void spinning_backs_off_and_comes_back(void **state)
{
    rp_cq *cq = ((struct rig *)*state)->cq;
    expect_equal(count_spins(cq, 100, true), 100);
    expect_equal(count_spins(cq, 1, false), 1);
    expect_equal(count_spins(cq, 100, true), 100);
    count_spins(cq, 1000, false);
    assert_in_range(count_spins(cq, 1000, false), 1, 5);
    count_spins(cq, 300, true);
    expect_equal(count_spins(cq, 100, true), 100);
}

static void a_group_reports_each_member_that_needs_it(void **state)
{
    const struct rig *rig = *state;
    rp_cq_group *group = NULL;
    rp_cq *other = NULL;
    rp_cq *ready[4];
    rp_wc wc;
    assert_ok(rp_cq_group_create(&group));
    assert_ok(rp_cq_create(rig->device, NULL, &other));
    assert_ok(rp_cq_arm(other, RP_ARM_ANY));
    fake_complete(other, 1);
    assert_ok(rp_cq_group_add(group, rig->cq));
    assert_ok(rp_cq_group_add(group, other));
    assert_fails(rp_cq_group_add(group, other), RP_ERR_BUSY, "this group");
    expect_equal(rp_cq_group_wait(group, ready, 4, 0), 2);
    expect(ready[0] != ready[1]);
    expect_equal(rp_cq_wait(other, &wc, 1, 0), 1);
    expect_equal(rp_cq_wait(other, &wc, 1, 0) + rp_cq_wait(rig->cq, &wc, 1, 0), 0);
    expect(!is_readable(rp_cq_group_fd(group)));
    expect_equal(rp_cq_group_wait(group, ready, 4, 2), 0);

    fake_complete(other, 1);
    expect(rp_cq_group_wait(group, ready, 4, RP_FOREVER) == 1 && ready[0] == other);
    assert_ok(rp_cq_destroy(other));
    expect(!is_readable(rp_cq_group_fd(group)));
    fake_lose(rig->device);
    expect(rp_cq_group_wait(group, ready, 4, 0) == 1 && ready[0] == rig->cq);

    assert_fails(rp_cq_group_destroy(group), RP_ERR_BUSY, "1 CQ;");
    assert_ok(rp_cq_group_remove(group, rig->cq));
    expect_status(rp_cq_group_remove(group, rig->cq), RP_ERR_NOT_FOUND);
    assert_ok(rp_cq_group_destroy(group));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(the_descriptor_is_made_only_when_needed),
        SHM_TEST(the_descriptor_is_made_only_when_needed),
        RIG_TEST(a_completion_just_before_arming_is_not_lost),
        RIG_TEST(bad_waits_are_refused),
        RIG_TEST(a_wait_lasts_its_timeout_despite_signals),
        SHM_TEST(a_wait_lasts_its_timeout_despite_signals),
        RIG_TEST(one_burst_wakes_every_waiter),
        SHM_TEST(one_burst_wakes_every_waiter),
        RIG_TEST(an_event_loop_leaves_a_sleepers_descriptor_alone),
        RIG_TEST(losing_the_device_wakes_every_waiter),
        SHM_TEST(spinning_backs_off_and_comes_back),
        RIG_TEST(a_group_reports_each_member_that_needs_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
