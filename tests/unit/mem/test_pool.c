#include <pthread.h>
#include <string.h>

#include "cases.h"

#define THREADS 4
#define HELD_EACH 8

static rp_pool *new_pool(rp_pool_attr attr)
{
    rp_pool *pool = NULL;
    attr.size = sizeof attr;
    expect_ok(rp_pool_create(new_pd(), &attr, &pool));
    return pool;
}

static rp_pool_info info_of(rp_pool *pool)
{
    rp_pool_info info = {.size = sizeof info};
    expect_ok(rp_pool_query(pool, &info));
    return info;
}

static void get_many(rp_pool *pool, const rp_buffer **buffers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        expect_ok(rp_pool_get(pool, &buffers[i]));
}

static void put_many(rp_pool *pool, const rp_buffer **buffers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        expect_ok(rp_pool_put(pool, buffers[i]));
}

static void grows_to_its_cap(const void *unused)
{
    (void)unused;
    rp_pool *pool =
        new_pool((rp_pool_attr){.buffer_size = 100, .chunk_buffers = 4, .max_buffers = 10});
    const rp_buffer *buffers[11];
    expect_equal(info_of(pool).buffers, 0);
    for (uint32_t i = 0; i < 10; i++) {
        expect_ok(rp_pool_get(pool, &buffers[i]));
        expect_equal(info_of(pool).chunks, i / 4 + 1);
        expect((uintptr_t)buffers[i]->data % 64 == 0 && buffers[i]->sge.length == 100);
        memset(buffers[i]->data, (int)i, 100);
    }
    for (uint32_t i = 0; i < 10; i++)
        expect(((uint8_t *)buffers[i]->data)[0] == i && ((uint8_t *)buffers[i]->data)[99] == i);
    expect_status(rp_pool_get(pool, &buffers[10]), RP_ERR_AGAIN);
    expect(info_of(pool).buffers == 10 && info_of(pool).in_use == 10);
    expect_status(rp_pool_destroy(pool), RP_ERR_BUSY);
    expect_ok(rp_pool_put(pool, buffers[5]));
    expect_ok(rp_pool_get(pool, &buffers[10]));
    expect(buffers[10] == buffers[5]);
    put_many(pool, buffers, 10);
    expect_ok(rp_pool_destroy(pool));
}

static void releases_idle_chunks(const void *argument)
{
    const bool by_itself = argument != NULL;
    rp_pool *pool = new_pool((rp_pool_attr){.chunk_buffers = 2, .min_buffers = 3, .idle_ms = 1});
    const rp_buffer *buffers[10];
    expect_equal(info_of(pool).buffers, 4);
    get_many(pool, buffers, 10);
    put_many(pool, buffers + 1, 9);
    sleep_us(30000);
    for (int i = 0; by_itself && i < 5000; i++) {
        get_many(pool, buffers + 1, 1);
        put_many(pool, buffers + 1, 1);
    }
    expect_equal(rp_pool_trim(pool), by_itself ? 0 : 3);
    expect_equal(info_of(pool).buffers, 4);
    put_many(pool, buffers, 1);
    expect_ok(rp_pool_destroy(pool));
}

static void keeps_chunks_that_were_just_used(const void *unused)
{
    (void)unused;
    rp_pool *pool = new_pool((rp_pool_attr){.chunk_buffers = 1, .idle_ms = 3600000});
    const rp_buffer *buffers[3];
    get_many(pool, buffers, 3);
    put_many(pool, buffers, 3);
    expect_equal(rp_pool_trim(pool), 0);
    expect_equal(info_of(pool).chunks, 3);
    expect_ok(rp_pool_destroy(pool));
}

static void backs_off_after_a_failure(const void *unused)
{
    (void)unused;
    need(RP_CAP_FAULTS);
    rp_pool *patient = new_pool((rp_pool_attr){.backoff_ms = 3600000});
    rp_pool *eager = new_pool((rp_pool_attr){.backoff_ms = 1});
    const rp_buffer *buffer = NULL;
    fail_registrations(2);
    expect_status(rp_pool_get(eager, &buffer), RP_ERR_NO_MEMORY);
    for (int i = 0; i < 3; i++)
        expect_status(rp_pool_get(patient, &buffer), RP_ERR_NO_MEMORY);
    expect_mention("backing off");
    expect_equal(info_of(patient).failed_growths, 1);
    sleep_us(2000);
    expect_ok(rp_pool_get(eager, &buffer));
    expect_status(rp_pool_put(patient, buffer), RP_ERR_INVALID);
    expect_ok(rp_pool_put(eager, buffer));
    expect_status(rp_pool_put(eager, buffer), RP_ERR_INVALID);
    expect_ok(rp_pool_destroy(patient));
    expect_ok(rp_pool_destroy(eager));

    fail_registrations(1);
    const rp_pool_attr prefilled = {.size = sizeof prefilled, .min_buffers = 1};
    expect_status(rp_pool_create(new_pd(), &prefilled, &eager), RP_ERR_NO_MEMORY);
}

static void *churn(void *pool)
{
    const rp_buffer *buffers[HELD_EACH];
    for (int round = 0; round < 2000; round++) {
        get_many(pool, buffers, HELD_EACH);
        for (size_t i = 0; i < HELD_EACH; i++)
            *(const void **)buffers[i]->data = &buffers[i];
        for (size_t i = 0; i < HELD_EACH; i++)
            expect(*(const void **)buffers[i]->data == &buffers[i]);
        put_many(pool, buffers, HELD_EACH);
    }
    return NULL;
}

/* One chunk is enough for all, so a second growth means that two threads grew at once. */
static void one_thread_grows(const void *unused)
{
    (void)unused;
    rp_pool *pool = new_pool((rp_pool_attr){
        .buffer_size = 256 * KIB, .chunk_buffers = THREADS * HELD_EACH, .idle_ms = 3600000});
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        expect(pthread_create(&threads[i], NULL, churn, pool) == 0);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    expect(info_of(pool).growths == 1 && info_of(pool).in_use == 0);
    expect_ok(rp_pool_destroy(pool));
}

static void refuses_bad_attributes(const void *unused)
{
    (void)unused;
    rp_pd *pd = new_pd();
    rp_pool *pool = NULL;
    const uint32_t size = sizeof(rp_pool_attr);
    expect_status(rp_pool_create(NULL, NULL, &pool), RP_ERR_INVALID);
    expect_status(rp_pool_create(pd, &(rp_pool_attr){size, .flags = 1}, &pool), RP_ERR_INVALID);
    expect_status(rp_pool_create(pd, &(rp_pool_attr){size, .reserved = 1}, &pool), RP_ERR_INVALID);
    expect_status(rp_pool_create(pd, &(rp_pool_attr){size, .buffer_size = UINT32_MAX}, &pool),
                  RP_ERR_LIMIT);
    expect_status(
        rp_pool_create(pd, &(rp_pool_attr){size, .min_buffers = 2, .max_buffers = 1}, &pool),
        RP_ERR_INVALID);
    expect(pool == NULL && rp_pool_destroy(NULL) == RP_OK);
}

void add_pool_cases(void)
{
    suite_add("pool.grows_to_its_cap", grows_to_its_cap, NULL);
    suite_add("pool.releases_idle_chunks/when_asked", releases_idle_chunks, NULL);
    suite_add("pool.releases_idle_chunks/by_itself", releases_idle_chunks, "by itself");
    suite_add("pool.keeps_chunks_that_were_just_used", keeps_chunks_that_were_just_used, NULL);
    suite_add("pool.backs_off_after_a_failure", backs_off_after_a_failure, NULL);
    suite_add("pool.one_thread_grows", one_thread_grows, NULL);
    suite_add("pool.refuses_bad_attributes", refuses_bad_attributes, NULL);
}
