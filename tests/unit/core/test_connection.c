/* Connection states, timeouts and events, with the test playing the peer. */
#include "fake.h"

#define ADDRESS "127.0.0.1:7471"

static const rp_conn_attr nonblocking = {.size = sizeof(nonblocking), .flags = RP_CONN_NONBLOCK};

static rp_conn_info conn_of(rp_qp *qp)
{
    rp_conn_info info = {.size = sizeof(info)};
    assert_ok(rp_conn_query(qp, &info));
    return info;
}

struct attempt {
    rp_qp *qp;
    rp_status status;
};

static void *connect_blocking(void *argument)
{
    struct attempt *attempt = argument;
    const rp_conn_attr attr = {.size = sizeof(attr), .timeout_ms = RP_FOREVER};
    attempt->status = rp_connect(attempt->qp, ADDRESS, &attr);
    return NULL;
}

static void a_connection_that_ends_at_once_still_stood(void **state)
{
    const struct rig *rig = *state;
    struct attempt attempt = {rig->qp, RP_ERR_AGAIN};
    const pthread_t thread = start_thread(connect_blocking, &attempt);
    await(conn_of(rig->qp).state == RP_CONN_CONNECTING);
    pthread_mutex_lock(&rig->device->mutex);
    fake_establish(rig->qp, "welcome");
    rp__conn_closed(rig->qp, "the peer left");
    rp__conn_closed(rig->qp, "and again");
    pthread_mutex_unlock(&rig->device->mutex);
    pthread_join(thread, NULL);

    expect_equal(attempt.status, RP_OK);
    const rp_event event = take_event(rp_device_events(rig->device), RP_EVENT_DISCONNECTED);
    assert_string_equal(event.text, "disconnected from " ADDRESS ": the peer left");
    assert_no_event(rp_device_events(rig->device));
    const rp_conn_info info = conn_of(rig->qp);
    assert_string_equal((const char *)info.private_data, "welcome");
    expect(info.state == RP_CONN_CLOSED && state_of(rig->qp) == RP_QP_ERROR);
    assert_ok(rp_disconnect(rig->qp));
    expect_equal(fake.disconnects, 0);
    expect_equal(rig->device->counters.cm_received[RP__CM_DISCONNECT], 1);
}

static void a_timeout_leaves_the_qp_ready_for_another_try(void **state)
{
    const struct rig *rig = *state;
    rp_event_queue *events = rp_device_events(rig->device);
    rp_conn_attr attr = {.size = sizeof(attr), .timeout_ms = 5};
    assert_fails(rp_connect(rig->qp, ADDRESS, &attr), RP_ERR_TIMEOUT,
                 "cannot connect to " ADDRESS ": the peer did not answer in 5 ms");
    assert_no_event(events);

    attr.flags = RP_CONN_NONBLOCK;
    assert_ok(rp_connect(rig->qp, ADDRESS, &attr));
    const rp_event event = take_event(events, RP_EVENT_CONNECT_FAILED);
    expect(event.status == RP_ERR_TIMEOUT && !event.fatal && event.context == &rig->qp);
    expect_equal(fake.disconnects, 2);

    fake.answers_at_once = true;
    assert_ok(rp_connect(rig->qp, ADDRESS, &attr));
    take_event(events, RP_EVENT_CONNECTED);
    expect_status(rp_event_wait(events, &(rp_event){0}, 20), RP_ERR_TIMEOUT);
    assert_fails(rp_connect(rig->qp, ADDRESS, NULL), RP_ERR_STATE, "already connected");
}

static void a_failure_is_returned_or_raised_but_not_both(void **state)
{
    const struct rig *rig = *state;
    rp_event_queue *events = rp_device_events(rig->device);
    const rp_conn_attr wordy = {
        .size = sizeof(wordy), .private_data = "", .private_data_length = RP_CONNECT_DATA_MAX + 1};
    assert_fails(rp_connect(rig->qp, ADDRESS, &wordy), RP_ERR_LIMIT, "limit is 56");
    assert_fails(rp_disconnect(rig->qp), RP_ERR_STATE, "rp_connect");
    fake.failing = "connect";
    assert_fails(rp_connect(rig->qp, ADDRESS, &nonblocking), RP_ERR_SYSTEM,
                 ADDRESS ": connect was");
    assert_no_event(events);

    fake.failing = NULL;
    assert_ok(rp_connect(rig->qp, ADDRESS, &nonblocking));
    pthread_mutex_lock(&rig->device->mutex);
    rp__conn_failed(rig->qp, RP_ERR_REJECTED, (struct rp__private_data){(const uint8_t *)"no", 2},
                    "it was rejected");
    pthread_mutex_unlock(&rig->device->mutex);
    expect_equal(take_event(events, RP_EVENT_CONNECT_FAILED).status, RP_ERR_REJECTED);
    assert_memory_equal(conn_of(rig->qp).private_data, "no\0", 3);
    expect_equal(state_of(rig->qp), RP_QP_INIT);
}

static void another_thread_can_cancel_an_attempt(void **state)
{
    const struct rig *rig = *state;
    for (int way = 0; way < 4; way++) {
        struct attempt attempt = {rig->qp, RP_OK};
        assert_ok(rp_qp_modify(rig->qp, RP_QP_RESET, NULL));
        assert_ok(rp_qp_modify(rig->qp, RP_QP_INIT, NULL));
        const pthread_t thread = start_thread(connect_blocking, &attempt);
        await(conn_of(rig->qp).state == RP_CONN_CONNECTING);
        assert_fails(rp_qp_modify(rig->qp, RP_QP_INIT, NULL), RP_ERR_STATE, "connecting");
        if (way == 0)
            assert_ok(rp_disconnect(rig->qp));
        else if (way == 1)
            assert_ok(rp_qp_drain(rig->qp, 0));
        else if (way == 2)
            assert_ok(rp_qp_modify(rig->qp, RP_QP_RESET, NULL));
        else
            fake_lose(rig->device);
        pthread_join(thread, NULL);
        expect_equal(attempt.status, way < 3 ? RP_ERR_CANCELED : RP_ERR_DEVICE_LOST);
        expect_equal(fake.disconnects, way + 1);
    }
}

static void destroying_a_qp_stops_its_timer(void **state)
{
    const struct rig *rig = *state;
    const rp_conn_attr attr = {.size = sizeof(attr), .flags = RP_CONN_NONBLOCK, .timeout_ms = 5};
    rp_qp *qp = NULL;
    assert_ok(rig_qp(rig, (rp_qp_attr){0}, &qp));
    assert_ok(rp_connect(qp, ADDRESS, &attr));
    assert_ok(rp_qp_destroy(qp));
    expect_status(rp_event_wait(rp_device_events(rig->device), &(rp_event){0}, 20), RP_ERR_TIMEOUT);
    expect_equal(fake.disconnects, 1);
}

static void requests_queue_up_to_the_backlog(void **state)
{
    const struct rig *rig = *state;
    const rp_listen_attr attr = {.size = sizeof(attr), .backlog = 2};
    rp_conn_info info = {.size = sizeof(info)};
    rp_listener *listener = NULL;
    rp_request *request = NULL;
    assert_ok(rp_listen(rig->device, ADDRESS, &attr, &listener));
    assert_string_equal(rp_listener_address(listener), ADDRESS);
    expect_status(rp_listener_wait(listener, &request, 0), RP_ERR_AGAIN);
    assert_fails(rp_listener_wait(listener, &request, 2), RP_ERR_TIMEOUT, "after 2 ms");
    expect(!is_readable(rp_listener_fd(listener)));
    expect(fake_request(listener, "first") != NULL && fake_request(listener, "second") != NULL);
    expect(fake_request(listener, "third") == NULL);

    assert_ok(rp_listener_wait(listener, &request, 0));
    expect(is_readable(rp_listener_fd(listener)));
    assert_ok(rp_listener_destroy(listener));
    expect_equal(fake.rejects, 1);
    assert_ok(rp_request_query(request, &info));
    assert_string_equal((const char *)info.private_data, "first");
    assert_fails(rp_device_close(rig->device), RP_ERR_BUSY, "request from 127.0.0.1:5");

    fake.answers_at_once = true;
    assert_ok(rp_accept(request, rig->qp, NULL));
    assert_string_equal((const char *)conn_of(rig->qp).private_data, "first");
    assert_no_event(rp_device_events(rig->device));
}

static rp_request *next_request(rp_listener *listener)
{
    rp_request *request = fake_request(listener, "");
    assert_ok(rp_listener_wait(listener, &request, RP_FOREVER));
    return request;
}

static void a_request_is_consumed_whatever_happens(void **state)
{
    const struct rig *rig = *state;
    const rp_conn_attr hasty = {.size = sizeof(hasty), .timeout_ms = 1};
    rp_listener *listener = NULL;
    assert_ok(rp_listen(rig->device, ":1", NULL, &listener));
    assert_fails(rp_accept(next_request(listener), NULL, NULL), RP_ERR_INVALID, "`qp` is null");
    assert_fails(rp_reject(next_request(listener), "", 149), RP_ERR_LIMIT, "148");
    assert_fails(rp_reject(next_request(listener), NULL, 1), RP_ERR_INVALID, "null");
    fake.failing = "accept";
    assert_fails(rp_accept(next_request(listener), rig->qp, NULL), RP_ERR_SYSTEM,
                 "accept was told");
    expect_equal(fake.rejects, 4);
    fake.failing = NULL;
    assert_fails(rp_accept(next_request(listener), rig->qp, &hasty), RP_ERR_TIMEOUT,
                 "cannot accept 127.0.0.1:5");
    expect_equal(fake.rejects, 4);
    assert_ok(rp_listener_destroy(listener));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_connection_that_ends_at_once_still_stood),
        RIG_TEST(a_timeout_leaves_the_qp_ready_for_another_try),
        RIG_TEST(a_failure_is_returned_or_raised_but_not_both),
        RIG_TEST(another_thread_can_cancel_an_attempt),
        RIG_TEST(destroying_a_qp_stops_its_timer),
        RIG_TEST(requests_queue_up_to_the_backlog),
        RIG_TEST(a_request_is_consumed_whatever_happens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
