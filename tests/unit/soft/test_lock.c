#include "base/lock.h"

#include <sched.h>

#include "unit.h"

#define THREADS (RP__LOCK_SLOTS + 2)
#define BURSTS 20
#define BURST 1000

struct guarded {
    struct rp__lock lock;
    volatile uint64_t count;
};

/* Bursts long enough to earn the bias, so that it keeps being granted and revoked. */
static void *count_in_bursts(void *argument)
{
    struct guarded *guarded = argument;
    for (int burst = 0; burst < BURSTS; burst++) {
        for (int i = 0; i < BURST; i++) {
            rp__lock_hold hold = rp__lock(&guarded->lock);
            const uint64_t seen = guarded->count;
            if (i == BURST - 1)
                sched_yield();
            guarded->count = seen + 1;
            rp__unlock(&guarded->lock, hold);
        }
    }
    return NULL;
}

static void excludes_more_threads_than_it_has_slots(void **state)
{
    (void)state;
    struct guarded guarded = {.count = 0};
    rp__lock_init(&guarded.lock, false);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, count_in_bursts, &guarded), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(guarded.count, THREADS * BURSTS * BURST);
    rp__lock_destroy(&guarded.lock);
}

static void *visit(void *lock)
{
    rp__lock_visit(lock);
    rp__unlock(lock, NULL);
    return NULL;
}

static bool is_biased(struct rp__lock *lock)
{
    rp__lock_hold hold = rp__lock_try_biased(lock);
    if (hold != NULL)
        rp__unlock(lock, hold);
    return hold != NULL;
}

static void init_or_skip(struct rp__lock *lock)
{
    rp__lock_init(lock, true);
    if (lock->streak_needed == UINT32_MAX) {
        print_message("skipped: membarrier is not available\n");
        skip();
    }
}

static void only_another_thread_revokes_the_bias(void **state)
{
    (void)state;
    struct rp__lock lock;
    init_or_skip(&lock);
    assert_false(is_biased(&lock));
    for (uint32_t i = 0; i < lock.streak_needed; i++)
        rp__unlock(&lock, rp__lock(&lock));
    assert_true(is_biased(&lock));
    visit(&lock);
    assert_true(is_biased(&lock));
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, visit, &lock), 0);
    pthread_join(thread, NULL);
    assert_false(is_biased(&lock));
    rp__lock_destroy(&lock);
}

static _Atomic uint32_t threads_biased;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t all_done;

/* Stays alive to the end, so that no later thread gets its identity. */
static void *earn_bias(void *argument)
{
    struct rp__lock *lock = argument;
    pthread_mutex_lock(&turn);
    for (uint32_t i = 0; i < BURST; i++)
        rp__unlock(lock, rp__lock(lock));
    threads_biased += is_biased(lock);
    pthread_mutex_unlock(&turn);
    pthread_barrier_wait(&all_done);
    return NULL;
}

static void every_thread_can_earn_the_bias(void **state)
{
    (void)state;
    struct rp__lock lock;
    pthread_t threads[3 * RP__LOCK_SLOTS];
    init_or_skip(&lock);
    pthread_barrier_init(&all_done, NULL, RP__COUNT(threads));
    for (size_t i = 0; i < RP__COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, earn_bias, &lock), 0);
    for (size_t i = 0; i < RP__COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(threads_biased, RP__COUNT(threads));
    rp__lock_destroy(&lock);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(excludes_more_threads_than_it_has_slots),
        cmocka_unit_test(only_another_thread_revokes_the_bias),
        cmocka_unit_test(every_thread_can_earn_the_bias),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
