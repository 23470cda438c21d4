/* The dispatcher: each event once, and no destroy that hangs or leaves a dangling handle. */
#include "fake.h"

#include "core/device.h"
#include "core/hotplug.h"

/* What a callback does and has seen. */
struct observer {
    void (*act)(struct observer *observer, const rp_event *event);
    rp_event_queue *queue;
    rp_device *device;
    _Atomic unsigned entered;
    _Atomic unsigned left;
    _Atomic bool released;
    _Atomic int result;
};

static void observe(const rp_event *event, void *context)
{
    struct observer *observer = context;
    observer->entered++;
    observer->act(observer, event);
    observer->left++;
}

static void open_observer(struct observer *observer)
{
    const rp_event_queue_attr attr = {
        .size = sizeof(attr), .callback = observe, .context = observer};
    assert_ok(rp_event_queue_create(&attr, &observer->queue));
}

static rp_qp *qp_on(const struct rig *rig, rp_event_queue *queue)
{
    rp_qp *qp = NULL;
    assert_ok(rig_qp(rig, (rp_qp_attr){.events = queue}, &qp));
    return qp;
}

static void events_carry_their_class_and_subject(void **state)
{
    const struct rig *rig = *state;
    rp_event_queue *queue = rp_device_events(rig->device);
    /* By type, from RP_EVENT_CQ_ERR to RP_EVENT_WQ_FATAL. */
    const char classes[] = "13334300202222333023";
    const char fatal[] = "yyyy....y.....y....y";
    for (rp_event_type type = 0; type <= RP_EVENT_WQ_FATAL; type++) {
        rp__raise_object_event(&rig->qp->object, type);
        expect(is_readable(rp_event_queue_fd(queue)));
        const rp_event event = take_event(queue, type);
        expect_equal(event.event_class, classes[type] - '0');
        expect_equal(event.fatal, fatal[type] == 'y');
        expect(event.qp == rig->qp && event.cq == NULL && event.context == &rig->qp);
        expect(!is_readable(rp_event_queue_fd(queue)));
    }
    rp__raise_device_event(rig->device, RP_EVENT_UNKNOWN, 2, 99);
    const rp_event event = take_event(queue, RP_EVENT_UNKNOWN);
    expect(event.code == 99 && event.port == 2 && event.context == rig && !event.fatal);
    expect(strstr(event.text, "fake1 port 2: ") != NULL && strstr(event.text, "99") != NULL);
}

static void only_a_destroy_that_succeeds_drops_events(void **state)
{
    const struct rig *rig = *state;
    rp_event_queue *queue = rp_device_events(rig->device);
    rp_qp *doomed = qp_on(rig, NULL);
    rp__raise_object_event(&doomed->object, RP_EVENT_QP_FATAL);
    rp__raise_object_event(&rig->cq->object, RP_EVENT_CQ_ERR);
    rp__raise_object_event(&doomed->object, RP_EVENT_COMM_EST);
    expect_status(rp_cq_destroy(rig->cq), RP_ERR_BUSY);
    assert_ok(rp_qp_destroy(doomed));
    expect(take_event(queue, RP_EVENT_CQ_ERR).cq == rig->cq);
    expect(!is_readable(rp_event_queue_fd(queue)));
}

static void an_overflow_is_counted_in_its_place(void **state)
{
    const struct rig *rig = *state;
    rp_event_queue *queue = rp_device_events(rig->device);
    const uint32_t capacity = 4096 + 4 * 3; /* the device, the CQ and the QP name the queue */
    for (uint32_t i = 0; i < capacity + 5; i++)
        rp__raise_device_event(rig->device, RP_EVENT_UNKNOWN, 0, i);
    take_event(queue, RP_EVENT_UNKNOWN);
    rp__raise_device_event(rig->device, RP_EVENT_PORT_ACTIVE, 1, 0);
    for (uint32_t i = 1; i < capacity; i++)
        expect_equal(take_event(queue, RP_EVENT_UNKNOWN).code, i);
    expect_equal(take_event(queue, RP_EVENT_QUEUE_OVERFLOW).code, 5);
    take_event(queue, RP_EVENT_PORT_ACTIVE);
    assert_no_event(queue);
}

static void a_watcher_gets_one_copy_until_the_device_closes(void **state)
{
    const struct rig *rig = *state;
    rp_event_queue *watcher = NULL;
    rp_device *device = NULL;
    assert_ok(rp_event_queue_create(NULL, &watcher));
    assert_ok(rp_device_open("fake0", NULL, &device));
    rp_event_queue *own = rp_device_events(device);
    for (int twice = 0; twice < 2; twice++) {
        assert_ok(rp_event_queue_watch(watcher, device));
        assert_ok(rp_event_queue_watch(watcher, rig->device));
        assert_ok(rp_event_queue_watch(watcher, NULL));
        assert_ok(rp_event_queue_watch(own, device));
    }
    rp__raise_device_event(device, RP_EVENT_PORT_ERR, 1, 0);
    rp__raise_object_event(&rig->qp->object, RP_EVENT_QP_FATAL);
    rp__raise_presence_event(RP_EVENT_DEVICE_ADDED, "fake7");
    expect(take_event(watcher, RP_EVENT_PORT_ERR).device == device);
    const rp_event arrival = take_event(watcher, RP_EVENT_DEVICE_ADDED);
    expect(arrival.device == NULL && strcmp(arrival.device_name, "fake7") == 0);
    take_event(own, RP_EVENT_PORT_ERR);
    assert_no_event(own);

    rp__raise_device_event(device, RP_EVENT_PORT_ACTIVE, 1, 0);
    assert_ok(rp_device_close(device));
    assert_no_event(watcher);
    rp__raise_device_event(rig->device, RP_EVENT_PORT_ERR, 1, 0);
    assert_ok(rp_event_queue_destroy(watcher));
    rp__raise_device_event(rig->device, RP_EVENT_PORT_ACTIVE, 1, 0);
}

static void a_queue_in_use_stays(void **state)
{
    const struct rig *rig = *state;
    rp_device *device = NULL;
    assert_fails(rp_event_queue_destroy(rp_device_events(rig->device)), RP_ERR_BUSY,
                 "device fake1");
    assert_ok(rp_device_open("fake0", NULL, &device));
    rp_qp *qp = qp_on(rig, rp_device_events(device));
    assert_fails(rp_device_close(device), RP_ERR_BUSY, "use its event queue");
    assert_ok(rp_qp_destroy(qp));
    assert_ok(rp_device_close(device));
}

static void release_everything(struct observer *observer, const rp_event *event)
{
    observer->result = rp_cq_destroy(event->cq);
    observer->result += rp_device_close(event->device);
    observer->result += rp_event_queue_destroy(observer->queue);
}

static void a_callback_may_destroy_its_object_device_and_queue(void **state)
{
    (void)state;
    static struct observer observer = {.act = release_everything, .result = 1};
    open_observer(&observer);
    assert_fails(rp_event_wait(observer.queue, &(rp_event){0}, 0), RP_ERR_STATE, "callback");
    const rp_device_attr attr = {.size = sizeof(attr), .events = observer.queue};
    rp_cq *cq = NULL;
    assert_ok(rp_device_open("fake0", &attr, &observer.device));
    assert_ok(rp_cq_create(observer.device, NULL, &cq));
    pthread_mutex_lock(&observer.device->mutex);
    rp__raise_object_event(&cq->object, RP_EVENT_CQ_ERR);
    rp__raise_object_event(&cq->object, RP_EVENT_CQ_ERR);
    rp__raise_device_event(observer.device, RP_EVENT_PORT_ERR, 1, 0);
    pthread_mutex_unlock(&observer.device->mutex);
    await(observer.left == 1);
    expect(observer.result == RP_OK && observer.entered == 1);
}

static void use_the_qp(struct observer *observer, const rp_event *event)
{
    rp_qp_info info = {.size = sizeof(info)};
    sleep_us(100);
    observer->result += rp_qp_query(event->qp, &info);
}

static void destroy_waits_for_a_callback_that_uses_the_object(void **state)
{
    struct observer observer = {.act = use_the_qp};
    open_observer(&observer);
    for (unsigned round = 0; round < 100; round++) {
        rp_qp *qp = qp_on(*state, observer.queue);
        const unsigned before = observer.entered;
        for (int i = 0; i < 3; i++)
            rp__raise_object_event(&qp->object, RP_EVENT_COMM_EST);
        await(observer.entered > before || round % 4 == 0);
        assert_ok(rp_qp_destroy(qp));
        expect_equal(observer.left, observer.entered);
    }
    assert_ok(rp_event_queue_destroy(observer.queue));
    expect_equal(observer.result, RP_OK);
}

static void block(struct observer *observer, const rp_event *event)
{
    (void)event;
    while (!observer->released)
        sleep_us(1000);
}

static void *destroy_queue(void *argument)
{
    struct observer *observer = argument;
    observer->result = rp_event_queue_destroy(observer->queue);
    return NULL;
}

static void a_stuck_callback_gives_busy_and_loses_nothing(void **state)
{
    struct observer observer = {.act = block};
    open_observer(&observer);
    rp_qp *qp = qp_on(*state, observer.queue);
    rp_qp *bystander = qp_on(*state, observer.queue);
    rp__raise_object_event(&qp->object, RP_EVENT_COMM_EST);
    rp__raise_object_event(&qp->object, RP_EVENT_QP_FATAL);
    await(observer.entered == 1);
    assert_ok(rp_qp_destroy(bystander));
    const pthread_t thread = start_thread(destroy_queue, &observer);
    assert_fails(rp_qp_destroy(qp), RP_ERR_BUSY, "callback has not returned");
    pthread_join(thread, NULL);
    expect_equal(observer.result, RP_ERR_BUSY);

    observer.released = true;
    await(observer.left == 2);
    assert_fails(rp_event_queue_destroy(observer.queue), RP_ERR_BUSY, "on fake1 uses it");
    assert_ok(rp_qp_destroy(qp));
    assert_ok(rp_event_queue_destroy(observer.queue));
}

static void *close_device(void *argument)
{
    struct observer *observer = argument;
    observer->result = rp_device_close(observer->device);
    expect_equal(observer->left, observer->entered);
    return NULL;
}

static bool holds_back_events(rp_device *device)
{
    rp__raise_device_event(device, RP_EVENT_PORT_ACTIVE, 1, 0);
    return rp_event_wait(rp_device_events(device), &(rp_event){0}, 0) == RP_ERR_AGAIN;
}

/* The device's mutex stops the close halfway, so this thread frees the object for the callback. */
static void close_waits_for_a_callback_that_starts_meanwhile(void **state)
{
    (void)state;
    struct observer observer = {.act = block};
    open_observer(&observer);
    assert_ok(rp_device_open("fake0", NULL, &observer.device));
    pthread_mutex_lock(&observer.device->mutex);
    rp_status status = RP_OK;
    const rp_cq model = {
        .object = {.device = observer.device, .kind = RP__KIND_CQ, .events = observer.queue}};
    struct rp__object *last = rp__object_new(&model.object, &status);
    assert_ok(status);

    const pthread_t thread = start_thread(close_device, &observer);
    await(holds_back_events(observer.device));
    rp__raise_object_event(last, RP_EVENT_CQ_ERR);
    await(observer.entered == 1);
    rp__object_free(last);
    pthread_mutex_unlock(&observer.device->mutex);
    sleep_us(20000);
    observer.released = true;
    pthread_join(thread, NULL);
    expect_equal(observer.result, RP_OK);
    assert_ok(rp_event_queue_destroy(observer.queue));
}

#define SHARED_EVENTS 3000
static _Atomic unsigned seen[SHARED_EVENTS];

static void *consume(void *queue)
{
    rp_event event;
    while (rp_event_wait(queue, &event, RP_FOREVER) == RP_OK && event.type == RP_EVENT_UNKNOWN)
        seen[event.code]++;
    return NULL;
}

static void threads_share_a_queue_without_repeats(void **state)
{
    const struct rig *rig = *state;
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        threads[i] = start_thread(consume, rp_device_events(rig->device));
    for (uint32_t code = 0; code < SHARED_EVENTS; code++)
        rp__raise_device_event(rig->device, RP_EVENT_UNKNOWN, 0, code);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        rp__raise_device_event(rig->device, RP_EVENT_PORT_ERR, 1, 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    for (uint32_t code = 0; code < SHARED_EVENTS; code++)
        expect_equal(seen[code], 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(events_carry_their_class_and_subject),
        RIG_TEST(only_a_destroy_that_succeeds_drops_events),
        RIG_TEST(an_overflow_is_counted_in_its_place),
        RIG_TEST(a_watcher_gets_one_copy_until_the_device_closes),
        RIG_TEST(a_queue_in_use_stays),
        RIG_TEST(a_callback_may_destroy_its_object_device_and_queue),
        RIG_TEST(destroy_waits_for_a_callback_that_uses_the_object),
        RIG_TEST(a_stuck_callback_gives_busy_and_loses_nothing),
        RIG_TEST(close_waits_for_a_callback_that_starts_meanwhile),
        RIG_TEST(threads_share_a_queue_without_repeats),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
