/* Devices arriving and leaving, on a made-up backend that takes the place of the real ones. */
#include <stdio.h>

#include "core/backend.h"
#include "scratch.h"

#define PATIENCE_MS 60000

static _Atomic int present; /* one bit a device, or a status */
static _Atomic int listings;

static int list(rp_device_entry *entries, int max)
{
    const int bits = present;
    int count = 0;
    listings++;
    if (bits <= 0)
        return rp_fail(bits < 0 ? (rp_status)bits : RP_ERR_NO_DEVICE, "no devices");
    for (int i = 0; i < 2; i++) {
        if ((bits >> i & 1) != 0 && count++ < max)
            snprintf(entries[count - 1].name, RP_NAME_MAX, "made_up%d", i);
    }
    return count;
}

static bool claims(const char *name)
{
    (void)name;
    return false;
}

static const struct rp__backend backend = {.name = "made_up", .list = list, .claims = claims};
const struct rp__backend *const rp__backends[] = {&backend, NULL};

static void expect_event(rp_event_queue *queue, rp_event_type type, const char *name)
{
    rp_event event;
    assert_int_equal(rp_event_wait(queue, &event, PATIENCE_MS), RP_OK);
    assert_int_equal(event.type, type);
    assert_string_equal(event.device_name, name);
    assert_null(event.device);
}

static void each_watcher_hears_of_each_change_once(void **state)
{
    (void)state;
    rp_event_queue *queues[2];
    present = 1;
    for (int i = 0; i < 2; i++) {
        assert_int_equal(rp_event_queue_create(NULL, &queues[i]), RP_OK);
        assert_int_equal(rp_event_queue_watch(queues[i], NULL), RP_OK);
    }
    present = 2;
    for (int i = 0; i < 2; i++) {
        expect_event(queues[i], RP_EVENT_DEVICE_REMOVED, "made_up0");
        expect_event(queues[i], RP_EVENT_DEVICE_ADDED, "made_up1");
    }
    assert_int_equal(rp_event_queue_destroy(queues[0]), RP_OK);

    /* Running out of descriptors is no removal, so the next event is an arrival. */
    present = RP_ERR_NO_RESOURCES;
    for (const int before = listings; listings == before;)
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    present = 3;
    expect_event(queues[1], RP_EVENT_DEVICE_ADDED, "made_up0");
    present = 0;
    expect_event(queues[1], RP_EVENT_DEVICE_REMOVED, "made_up0");
    expect_event(queues[1], RP_EVENT_DEVICE_REMOVED, "made_up1");
    assert_int_equal(rp_event_queue_destroy(queues[1]), RP_OK);

    const int before = listings;
    nanosleep(&(struct timespec){.tv_nsec = 600000000}, NULL);
    assert_int_equal(listings, before);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_watcher_hears_of_each_change_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
