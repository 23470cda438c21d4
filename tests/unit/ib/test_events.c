/* Async events, and the loss of a device. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/object.h"
#include "fixture.h"

enum subject { DEVICE, PORT, CQ, QP, SRQ };

#define ROW(name, subject, event_class, fatal)                                    \
    {                                                                             \
        IBV_EVENT_##name, RP_EVENT_##name, subject, RP_CLASS_##event_class, fatal \
    }

static const struct row {
    enum ibv_event_type theirs;
    rp_event_type ours;
    enum subject subject;
    rp_event_class event_class;
    bool fatal;
} rows[] = {
    ROW(CQ_ERR, CQ, OVERFLOW, true),        ROW(DEVICE_FATAL, DEVICE, DEVICE, true),
    ROW(PORT_ERR, PORT, DEVICE, false),     ROW(LID_CHANGE, PORT, DEVICE, false),
    ROW(PKEY_CHANGE, PORT, DEVICE, false),  ROW(SM_CHANGE, PORT, DEVICE, false),
    ROW(GID_CHANGE, PORT, DEVICE, false),   ROW(QP_FATAL, QP, ENDPOINT, true),
    ROW(QP_REQ_ERR, QP, ENDPOINT, true),    ROW(QP_ACCESS_ERR, QP, ENDPOINT, true),
    ROW(SQ_DRAINED, QP, ENDPOINT, false),   ROW(QP_LAST_WQE_REACHED, QP, ENDPOINT, false),
    ROW(SRQ_ERR, SRQ, ENDPOINT, true),      ROW(SRQ_LIMIT_REACHED, SRQ, ENDPOINT, false),
    ROW(WQ_FATAL, DEVICE, ENDPOINT, false), ROW(COMM_EST, QP, ESTABLISHED, false),
    ROW(PATH_MIG, QP, NOTICE, false),       ROW(PATH_MIG_ERR, QP, NOTICE, false),
    ROW(PORT_ACTIVE, PORT, NOTICE, false),  ROW(CLIENT_REREGISTER, PORT, NOTICE, false),
};

static void raise_about(enum subject subject, enum ibv_event_type type)
{
    struct ibv_async_event event = {.event_type = type};
    if (subject == PORT)
        event.element.port_num = 2;
    else if (subject == CQ)
        event.element.cq = &fake.cq->verbs;
    else if (subject == QP)
        event.element.qp = &fake.qp->verbs;
    else if (subject == SRQ)
        event.element.srq = &fake.srq->verbs;
    fake_raise(event);
}

static void delivers_each_event_once(void **state)
{
    (void)state;
    const rp_srq_attr attr = {.size = sizeof attr, .context = &rig.srq};
    const void *const contexts[] = {[CQ] = &rig.cq, [QP] = &rig.qp, [SRQ] = &rig.srq};
    assert_int_equal(COUNT_OF(rows), IBV_EVENT_WQ_FATAL + 1);
    for (const struct row *row = rows; row != rows + COUNT_OF(rows); row++) {
        make_qp((rp_qp_attr){.flags = RP_QP_START_RESET});
        assert_ok(rp_srq_create(rig.pd, &attr, &rig.srq));
        raise_about(row->subject, row->theirs);
        const rp_event event = next_event(row->ours);
        assert_int_equal(event.event_class, row->event_class);
        if (row->ours != RP_EVENT_WQ_FATAL) /* we make no work queue for it to be fatal to */
            assert_int_equal(event.fatal, row->fatal);
        assert_ptr_equal(event.device, rig.device);
        assert_ptr_equal(event.context, contexts[row->subject]);
        assert_ptr_equal(event.cq, row->subject == CQ ? rig.cq : NULL);
        assert_ptr_equal(event.qp, row->subject == QP ? rig.qp : NULL);
        assert_ptr_equal(event.srq, row->subject == SRQ ? rig.srq : NULL);
        assert_int_equal(event.port, row->subject == PORT ? 2 : 0);
        assert_non_null(strstr(event.text, "fake0"));
        assert_no_more_events();
        release_rig();
    }
}

static void passes_on_an_unknown_event_with_its_number(void **state)
{
    (void)state;
    open_rig();
    /* Its number is that of one of our own events. */
    raise_about(DEVICE, (enum ibv_event_type)RP_EVENT_DEVICE_REMOVED);
    const rp_event event = next_event(RP_EVENT_UNKNOWN);
    assert_int_equal(event.code, RP_EVENT_DEVICE_REMOVED);
    assert_false(event.fatal);
}

static void destroys_an_object_whose_event_is_on_its_way(void **state)
{
    (void)state;
    for (int i = 0; i < 200; i++) {
        make_qp((rp_qp_attr){0});
        raise_about(QP, IBV_EVENT_COMM_EST);
    }
    make_qp((rp_qp_attr){0});
    assert_no_more_events();
}

static void fails_the_qps_of_an_overrun_cq_and_says_so_once(void **state)
{
    (void)state;
    rp_wc wc;
    make_connected_qp((rp_qp_attr){0});
    raise_about(CQ, IBV_EVENT_CQ_ERR);
    raise_about(CQ, IBV_EVENT_CQ_ERR);
    raise_about(QP, IBV_EVENT_QP_FATAL);
    next_event(RP_EVENT_CQ_ERR);
    next_event(RP_EVENT_QP_FATAL);
    assert_no_more_events();
    assert_int_equal(fake.qp->attr.qp_state, IBV_QPS_ERR);
    assert_status(rp_cq_poll(rig.cq, &wc, 1), RP_ERR_OVERRUN);
    assert_status(rp_cq_resize(rig.cq, 10), RP_ERR_OVERRUN);
    assert_ok(rp_qp_drain(rig.qp, 0));
}

static void set_adapter_count(int count)
{
    fake_lock();
    fake.adapter_count = count;
    fake_unlock();
}

static void assert_unusable(void)
{
    rp_pd *pd = NULL;
    rp_wc wc;
    assert_status(rp_pd_create(rig.device, &pd), RP_ERR_DEVICE_LOST);
    assert_status(rp_post_send(rig.qp, &(rp_send_wr){0}, 1, NULL), RP_ERR_DEVICE_LOST);
    assert_status(rp_post_recv(rig.qp, &(rp_recv_wr){0}, 1, NULL), RP_ERR_DEVICE_LOST);
    assert_ok(rp_qp_drain(rig.qp, PATIENCE_MS));
    assert_status(rp_cq_wait(rig.cq, &wc, 1, RP_FOREVER), RP_ERR_DEVICE_LOST);
}

static void survives_a_driver_that_takes_the_device_back(void **state)
{
    (void)state;
    make_connected_qp((rp_qp_attr){0});
    assert_ok(rp_mr_alloc(rig.pd, 100, 0, &rig.mr));
    fake_lock();
    fake.gone = true;
    fake.adapter_count = 1;
    fake_fail("ibv_get_async_event", EIO);
    raise_about(DEVICE, IBV_EVENT_DEVICE_FATAL);
    fake_unlock();
    assert_true(next_event(RP_EVENT_DEVICE_REMOVED).fatal);
    assert_unusable();
    release_rig();

    assert_status(rp_device_open("fake0", NULL, &rig.device), RP_ERR_NO_DEVICE);
    fake_reset();
    make_connected_qp((rp_qp_attr){0});
}

static void notices_a_removal_that_raises_no_event(void **state)
{
    (void)state;
    rp_wc wc;
    make_connected_qp((rp_qp_attr){0});
    post_receives(1, 1);
    fake_uevent("remove@/devices/virtual/infiniband_verbs/uverbs7");
    assert_no_more_events();
    set_adapter_count(0);
    fake_uevent("remove@/devices/virtual/infiniband_verbs/uverbs0");
    next_event(RP_EVENT_DEVICE_REMOVED);
    assert_int_equal(rp_cq_wait(rig.cq, &wc, 1, PATIENCE_MS), 1);
    assert_int_equal(wc.status, RP_WC_FLUSH_ERR);
    assert_unusable();
}

static void hears_of_a_removal_from_the_connection_manager(void **state)
{
    (void)state;
    for (int soft = 0; soft <= 1; soft++) {
        fake.device.vendor_id = soft ? FAKE_SOFT_ROCE : 1;
        make_qp((rp_qp_attr){0});
        assert_ok(rp_connect(rig.qp, "10.0.0.2:1", NULL));
        fake_cm_raise(fake.id, (struct fake_reply){.type = RDMA_CM_EVENT_DEVICE_REMOVAL});
        next_event(RP_EVENT_DEVICE_REMOVED);
        assert_int_equal(next_event(RP_EVENT_DISCONNECTED).status, RP_ERR_DEVICE_LOST);
        assert_unusable();
        release_rig();
        assert_int_equal(fake_cm_context_released(), soft);
    }
}

static void *wait_on_cq(void *result)
{
    rp_wc wc;
    *(int *)result = rp_cq_wait(rig.cq, &wc, 1, 2 * PATIENCE_MS);
    return NULL;
}

static bool cq_is_armed(void)
{
    fake_lock();
    const bool armed = fake.cq->armed;
    fake_unlock();
    return armed;
}

/* The caller may have emptied the CQ before the event is read, and nothing completes after it. */
static void tells_those_who_wait_on_an_overrun_cq(void **state)
{
    (void)state;
    rp_cq_group *group = NULL;
    rp_cq *ready = NULL;
    pthread_t thread;
    int result = 0;
    open_rig();
    assert_ok(rp_cq_group_create(&group));
    assert_ok(rp_cq_group_add(group, rig.cq));
    assert_int_equal(rp_cq_group_wait(group, &ready, 1, 0), 1);
    const int64_t start = now_ms();
    assert_int_equal(pthread_create(&thread, NULL, wait_on_cq, &result), 0);
    while (!cq_is_armed() && now_ms() - start < PATIENCE_MS)
        sleep_us(1000);
    sleep_us(20000);
    raise_about(CQ, IBV_EVENT_CQ_ERR);
    pthread_join(thread, NULL);
    const int64_t elapsed = now_ms() - start;
    const int reported = rp_cq_group_wait(group, &ready, 1, PATIENCE_MS);
    assert_ok(rp_cq_group_remove(group, rig.cq));
    assert_ok(rp_cq_group_destroy(group));
    assert_int_equal(result, RP_ERR_OVERRUN);
    assert_true(elapsed < 2 * PATIENCE_MS);
    assert_int_equal(reported, 1);
    assert_false(is_readable(rig.device->core.alarm.fd)); /* other CQs' sleepers would spin */
}

static void watches_for_devices_without_opening_them(void **state)
{
    (void)state;
    rp_event_queue *queue = NULL;
    rp_event event;
    fake_fail("ibv_open_device", EIO);
    assert_ok(rp_event_queue_create(NULL, &queue));
    assert_ok(rp_event_queue_watch(queue, NULL));
    set_adapter_count(1);
    assert_ok(rp_event_wait(queue, &event, PATIENCE_MS));
    assert_ok(rp_event_queue_destroy(queue));
    assert_int_equal(event.type, RP_EVENT_DEVICE_REMOVED);
    assert_null(fake_failed_call());
}

static void *list_devices(void *unused)
{
    rp_device_list(NULL, 0);
    return unused;
}

static void never_forks_in_the_middle_of_a_listing(void **state)
{
    (void)state;
    pthread_t thread;
    int status = -1;
    fake.listing_ms = 100;
    assert_int_equal(pthread_create(&thread, NULL, list_devices, NULL), 0);
    await_count(&fake.listings_begun, 1);
    const pid_t child = fork();
    if (child == 0) /* by exec, since sanitizers object to an exit with threads unjoined */
        _exit(execl(fake.listings_ended == 1 ? "/bin/true" : "/bin/false", "child", NULL));
    pthread_join(thread, NULL);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(delivers_each_event_once),
        TEST(passes_on_an_unknown_event_with_its_number),
        TEST(destroys_an_object_whose_event_is_on_its_way),
        TEST(fails_the_qps_of_an_overrun_cq_and_says_so_once),
        TEST(survives_a_driver_that_takes_the_device_back),
        TEST(notices_a_removal_that_raises_no_event),
        TEST(hears_of_a_removal_from_the_connection_manager),
        TEST(tells_those_who_wait_on_an_overrun_cq),
        TEST(watches_for_devices_without_opening_them),
        TEST(never_forks_in_the_middle_of_a_listing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
