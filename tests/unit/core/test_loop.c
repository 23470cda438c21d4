/* An event loop with a thread of its own. */
#include "fake.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>

#define TIMER_COUNT 2000
#define WATCH_COUNT 8

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rp__loop *loop;
static _Atomic unsigned calls;
static _Atomic unsigned wrongs;

static int start_loop(void **state)
{
    (void)state;
    calls = wrongs = 0;
    return rp__loop_start(&mutex, "a name that is too long for the kernel", &loop);
}

static int stop_loop(void **state)
{
    (void)state;
    rp__loop_stop(loop);
    expect_equal(wrongs, 0);
    return 0;
}

static void check_order(struct rp__timer *timer)
{
    static uint64_t previous;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    wrongs += timer->deadline_ns < previous || rp__now_ns() < timer->deadline_ns ||
              !sigismember(&blocked, SIGTERM);
    previous = timer->deadline_ns;
    calls++;
}

static void timers_fire_in_order_and_never_early(void **state)
{
    (void)state;
    static struct rp__timer timers[TIMER_COUNT];
    uint64_t seed = 1;
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < TIMER_COUNT; i++) {
        timers[i].fire = check_order;
        rp__timer_start(loop, &timers[i], RP__NEVER);
    }
    for (size_t i = 0; i < TIMER_COUNT; i++) {
        rp__timer_start(loop, &timers[i], random_below(&seed, 30000) * RP__NS_PER_US);
        if (i % 2 == 0)
            rp__timer_stop(&timers[i]);
    }
    pthread_mutex_unlock(&mutex);
    await(calls >= TIMER_COUNT / 2);
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < TIMER_COUNT; i++)
        wrongs += rp__timer_pending(&timers[i]);
    pthread_mutex_unlock(&mutex);
    expect_equal(calls, TIMER_COUNT / 2);
}

static struct rp__watch *watches[WATCH_COUNT];
static struct rp__flag flags[WATCH_COUNT];

static void drop_watches(void)
{
    for (size_t i = 0; i < WATCH_COUNT && watches[i] != NULL; i++) {
        rp__loop_unwatch(loop, watches[i]);
        rp__flag_close(&flags[i]);
        free(watches[i]);
        watches[i] = NULL;
    }
}

static void drop_on_input(struct rp__watch *watch, uint32_t events)
{
    wrongs += watches[0] == NULL || watch->ready != drop_on_input || events != EPOLLIN;
    drop_watches();
    calls++;
}

static void add_ready_watches(void)
{
    for (size_t i = 0; i < WATCH_COUNT; i++) {
        assert_ok(rp__flag_open(&flags[i]));
        rp__flag_set(&flags[i], true);
        watches[i] = malloc(sizeof(*watches[i]));
        expect(watches[i] != NULL);
        *watches[i] = (struct rp__watch){flags[i].fd, drop_on_input};
        assert_ok(rp__loop_watch(loop, watches[i], 0));
        rp__loop_rewatch(loop, watches[i], EPOLLIN);
    }
}

static void a_removed_watch_is_never_called(void **state)
{
    (void)state;
    for (unsigned round = 1; round <= 20; round++) {
        pthread_mutex_lock(&mutex);
        add_ready_watches();
        sleep_us(500); /* the thread now holds them in its batch, and waits for the mutex */
        drop_watches();
        pthread_mutex_unlock(&mutex);
        sleep_us(500);

        pthread_mutex_lock(&mutex);
        add_ready_watches();
        pthread_mutex_unlock(&mutex);
        await(calls >= round);
    }
    expect_equal(calls, 20);
}

static void restart_at_once(struct rp__timer *timer)
{
    rp__timer_start(loop, timer, 0);
}

static void a_busy_timer_starves_nothing(void **state)
{
    (void)state;
    static struct rp__timer timer = {.fire = restart_at_once};
    pthread_mutex_lock(&mutex);
    restart_at_once(&timer);
    pthread_mutex_unlock(&mutex);
    sleep_us(3000);
    pthread_mutex_lock(&mutex);
    add_ready_watches();
    pthread_mutex_unlock(&mutex);
    await(calls == 1);
}

static pthread_t called_on;

static void note_thread(struct rp__watch *watch, uint32_t events)
{
    (void)watch;
    (void)events;
    rp__flag_set(&flags[0], false);
    called_on = pthread_self();
    calls++;
}

static struct rp__watch noting_watch = {.ready = note_thread};

static int start_noting_loop(void **state)
{
    assert_ok(start_loop(state));
    assert_ok(rp__flag_open(&flags[0]));
    noting_watch.fd = flags[0].fd;
    pthread_mutex_lock(&mutex);
    const rp_status status = rp__loop_watch(loop, &noting_watch, EPOLLIN);
    pthread_mutex_unlock(&mutex);
    return status;
}

static int stop_noting_loop(void **state)
{
    stop_loop(state);
    rp__flag_close(&flags[0]);
    return 0;
}

static bool was_called(const void *subject)
{
    (void)subject;
    return calls != 0;
}

static void a_spinner_runs_the_callback_once(void **state)
{
    (void)state;
    pthread_mutex_lock(&mutex);
    rp__flag_set(&flags[0], true);
    sleep_us(2000); /* the thread has seen it too, and waits for the mutex */
    rp__loop_spin_until(loop, was_called, NULL);
    pthread_mutex_unlock(&mutex);
    expect(pthread_equal(called_on, pthread_self()));
    sleep_us(2000);
    expect_equal(calls, 1);
}

/* The first look comes before the spin begins, and the second after its first turn. */
static bool raise_and_leave(const void *subject)
{
    (void)subject;
    static unsigned looks;
    if (++looks % 2 != 0)
        return false;
    rp__flag_set(&flags[0], true);
    return true;
}

static void what_a_spinner_leaves_wakes_the_thread(void **state)
{
    (void)state;
    for (unsigned round = 1; round <= 20; round++) {
        pthread_mutex_lock(&mutex);
        rp__loop_spin_until(loop, raise_and_leave, NULL);
        pthread_mutex_unlock(&mutex);
        await(calls == round);
    }
}

static bool count_look(const void *subject)
{
    (void)subject;
    calls++;
    return false;
}

static void spinning_stops_while_it_does_not_pay(void **state)
{
    (void)state;
    unsigned attempts = 0;
    pthread_mutex_lock(&mutex);
    for (unsigned wait = 0; wait < 1000; wait++) {
        calls = 0;
        rp__loop_spin_until(loop, count_look, NULL);
        attempts += calls > 1;
    }
    pthread_mutex_unlock(&mutex);
    expect(attempts > 0 && attempts < 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(timers_fire_in_order_and_never_early, start_loop,
                                        stop_loop),
        cmocka_unit_test_setup_teardown(a_removed_watch_is_never_called, start_loop, stop_loop),
        cmocka_unit_test_setup_teardown(a_busy_timer_starves_nothing, start_loop, stop_loop),
        cmocka_unit_test_setup_teardown(a_spinner_runs_the_callback_once, start_noting_loop,
                                        stop_noting_loop),
        cmocka_unit_test_setup_teardown(what_a_spinner_leaves_wakes_the_thread, start_noting_loop,
                                        stop_noting_loop),
        cmocka_unit_test_setup_teardown(spinning_stops_while_it_does_not_pay, start_loop,
                                        stop_loop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
