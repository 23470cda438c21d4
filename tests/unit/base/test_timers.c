/* A loop that its owner drives, its timers, and countdowns. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/epoll.h>

#include <cmocka.h>

#include "base/loop.h"
#include "support/check.h"

#define TIMERS 20000

static struct rp__loop *loop;
static unsigned calls;

static int open_loop(void **state)
{
    (void)state;
    calls = 0;
    return rp__loop_open(&loop);
}

static int close_loop(void **state)
{
    (void)state;
    rp__loop_close(loop);
    return 0;
}

static void run_until(unsigned wanted_calls)
{
    for (rp__loop_dispatch(loop); calls < wanted_calls; rp__loop_dispatch(loop)) {
        expect(rp__loop_timeout(loop) >= 0);
        rp__loop_sleep(loop, rp__loop_timeout(loop));
    }
}

static struct rp__timer timers[TIMERS];
static bool expected[TIMERS];
static uint64_t seed = 1;

static void start_or_stop_any(void)
{
    const uint32_t i = random_below(&seed, TIMERS);
    calls += expected[i];
    expected[i] = random_below(&seed, 3) != 0;
    calls -= expected[i];
    if (expected[i])
        rp__timer_start(loop, &timers[i], random_below(&seed, 20000) * RP__NS_PER_US);
    else
        rp__timer_stop(&timers[i]);
}

static void check_and_disturb(struct rp__timer *timer)
{
    static uint64_t previous_ns;
    expect(expected[timer - timers] && !rp__timer_pending(timer));
    expect(previous_ns <= timer->deadline_ns && timer->deadline_ns <= rp__now_ns());
    previous_ns = timer->deadline_ns;
    expected[timer - timers] = false;
    calls++;
    start_or_stop_any();
}

/* Here `calls` counts the timers that are not expected to fire. */
static void timers_keep_their_order_while_others_come_and_go(void **state)
{
    (void)state;
    calls = TIMERS;
    for (size_t i = 0; i < TIMERS; i++)
        timers[i].fire = check_and_disturb;
    for (size_t i = 0; i < 3 * (size_t)TIMERS; i++)
        start_or_stop_any();
    run_until(TIMERS);
    for (size_t i = 0; i < TIMERS; i++)
        expect(!rp__timer_pending(&timers[i]));
}

static void count_timer(struct rp__timer *timer)
{
    (void)timer;
    calls++;
}

static void only_an_earlier_timer_ends_a_sleep(void **state)
{
    (void)state;
    struct rp__timer timer = {.fire = count_timer};
    rp__timer_start(loop, &timer, 3600 * RP__NS_PER_S);
    expect(rp__loop_sleep(loop, 0));
    rp__loop_dispatch(loop);
    rp__timer_start(loop, &timer, 7200 * RP__NS_PER_S);
    expect(!rp__loop_sleep(loop, 0));
    rp__timer_start(loop, &timer, 0);
    expect(rp__loop_sleep(loop, 0));
    run_until(1);
}

static void count_input(struct rp__watch *watch, uint32_t events)
{
    (void)watch;
    calls += events == EPOLLIN;
}

static void sleeping_keeps_an_edge_for_the_dispatch(void **state)
{
    (void)state;
    struct rp__flag flag;
    expect_ok(rp__flag_open(&flag));
    struct rp__watch watch = {flag.fd, count_input};
    expect_ok(rp__loop_watch(loop, &watch, EPOLLIN | EPOLLET));
    expect(!rp__loop_sleep(loop, 0));
    rp__flag_set(&flag, true);
    expect(rp__loop_sleep(loop, 0));
    rp__loop_dispatch(loop);
    rp__loop_dispatch(loop);
    expect_equal(calls, 1);
    rp__flag_close(&flag);
}

static void a_countdown_runs_out_on_time_when_it_is_checked(void **state)
{
    (void)state;
    struct rp__countdown countdown;
    uint64_t now = 5;
    rp__countdown_start(&countdown, RP__NS_PER_S, now);
    while (!rp__countdown_expired(&countdown, now))
        now = rp__countdown_due(&countdown);
    expect_equal(now, 5 + RP__NS_PER_S);
}

/* Not dispatching is, to the loop, the same as being stopped. */
static void a_countdown_outlasts_a_suspension(void **state)
{
    (void)state;
    struct rp__timer plain = {.fire = count_timer};
    struct rp__timer countdown = {.fire = count_timer};
    rp__timer_start(loop, &plain, 100 * RP__NS_PER_MS);
    rp__timer_start_countdown(loop, &countdown, 100 * RP__NS_PER_MS);
    sleep_us(150000);
    const uint64_t resumed_ns = rp__now_ns();
    rp__loop_dispatch(loop);
    expect(!rp__timer_pending(&plain) && rp__timer_pending(&countdown));
    run_until(2);
    expect(rp__now_ns() - resumed_ns >= 80 * RP__NS_PER_MS);
}

int main(void)
{
#define LOOP_TEST(name) cmocka_unit_test_setup_teardown(name, open_loop, close_loop)
    const struct CMUnitTest tests[] = {
        LOOP_TEST(timers_keep_their_order_while_others_come_and_go),
        LOOP_TEST(only_an_earlier_timer_ends_a_sleep),
        LOOP_TEST(sleeping_keeps_an_edge_for_the_dispatch),
        cmocka_unit_test(a_countdown_runs_out_on_time_when_it_is_checked),
        LOOP_TEST(a_countdown_outlasts_a_suspension),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
