/* Control calls beside one that has released the device's mutex, and the habits of host processes.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fake.h"

#define LARGE (8 * MIB)

struct call {
    const struct rig *rig;
    rp_pd *pd;
    rp_mr *mr;
    rp_qp *qp;
    rp_status status;
};

static void *allocate(void *argument)
{
    struct call *call = argument;
    call->status = rp_mr_alloc(call->pd, KIB, 0, &call->mr);
    return NULL;
}

static void a_slow_registration_delays_nothing_else(void **state)
{
    const struct rig *rig = *state;
    struct call call = {0};
    rp_cq *cq = NULL;
    assert_ok(rp_pd_create(rig->device, &call.pd));
    fake.slow = "mr_create";
    const pthread_t thread = start_thread(allocate, &call);
    await(fake.slow_calls == 1);
    assert_ok(rp_cq_create(rig->device, NULL, &cq));
    assert_ok(rp_cq_destroy(cq));
    assert_fails(rp_pd_destroy(call.pd), RP_ERR_BUSY, "another thread");
    /* The call is no cancellation point, so it finishes and its region is not lost. */
    pthread_cancel(thread);
    fake.slow = NULL;
    pthread_join(thread, NULL);
    assert_non_null(call.mr);
    assert_ok(rp_mr_destroy(call.mr));
    assert_ok(rp_pd_destroy(call.pd));
}

static void *connect_to_peer(void *argument)
{
    struct call *call = argument;
    call->status = rp_connect_endpoint(call->rig->qp, &(rp_endpoint){.qp_num = 7});
    return NULL;
}

static void calls_on_one_qp_take_turns(void **state)
{
    struct call first = {.rig = *state};
    struct call second = {.rig = *state};
    fake.slow = "qp_modify";
    const pthread_t one = start_thread(connect_to_peer, &first);
    await(fake.slow_calls == 1);
    const pthread_t other = start_thread(connect_to_peer, &second);
    assert_fails(rp_qp_drain(first.rig->qp, 20), RP_ERR_TIMEOUT, "another thread");
    expect_equal(fake.slow_calls, 1);
    fake.slow = NULL;
    pthread_join(one, NULL);
    pthread_join(other, NULL);
    expect_equal(first.status, RP_OK);
    expect_equal(second.status, RP_ERR_STATE);
}

static void *create_qp(void *argument)
{
    struct call *call = argument;
    call->status = rig_qp(call->rig, (rp_qp_attr){0}, &call->qp);
    return NULL;
}

static void a_qp_made_while_the_device_is_lost_has_failed(void **state)
{
    struct call call = {.rig = *state};
    fake.slow = "qp_create";
    const pthread_t thread = start_thread(create_qp, &call);
    await(fake.slow_calls == 1);
    fake_lose(call.rig->device);
    fake.slow = NULL;
    pthread_join(thread, NULL);
    expect_equal(call.status, RP_OK);
    expect_equal(call.qp->state, RP_QP_ERROR);
    expect_status(rp_post_recv(call.qp, &(rp_recv_wr){0}, 1, NULL), RP_ERR_DEVICE_LOST);
    assert_ok(rp_qp_destroy(call.qp));
}

static void *drain(void *qp)
{
    rp_qp_drain(qp, RP_FOREVER);
    return NULL;
}

static void a_drain_can_be_cancelled_or_interrupted(void **state)
{
    const struct rig *rig = *state;
    void *value = NULL;
    fake.never_drains = true;
    const pthread_t thread = start_thread(drain, rig->qp);
    pthread_cancel(thread);
    pthread_join(thread, &value);
    expect(value == PTHREAD_CANCELED);

    const int fd = eventfd(1, EFD_CLOEXEC);
    assert_ok(rp_interrupt_on(fd));
    assert_fails(rp_qp_drain(rig->qp, RP_FOREVER), RP_ERR_CANCELED, "rp_interrupt_on");
    assert_no_event(rp_device_events(rig->device));
    assert_ok(rp_interrupt_on(-1));
    expect_status(rp_qp_drain(rig->qp, 150), RP_ERR_TIMEOUT);
    close(fd);
    assert_fails(rp_interrupt_on(fd), RP_ERR_INVALID, "not open");
}

static void *raise_an_event_soon(void *qp)
{
    sleep_us(20000);
    rp__raise_object_event(&((rp_qp *)qp)->object, RP_EVENT_COMM_EST);
    return NULL;
}

static void an_interruptible_wait_wakes_and_times_out(void **state)
{
    const struct rig *rig = *state;
    const int fd = eventfd(0, EFD_CLOEXEC);
    assert_ok(rp_interrupt_on(fd));
    expect_status(rp_event_wait(rp_device_events(rig->device), &(rp_event){0}, 5), RP_ERR_TIMEOUT);
    expect_equal(rp_cq_wait(rig->cq, &(rp_wc){0}, 1, 5), 0);
    const pthread_t thread = start_thread(raise_an_event_soon, rig->qp);
    take_event(rp_device_events(rig->device), RP_EVENT_COMM_EST);
    pthread_join(thread, NULL);
    assert_ok(rp_interrupt_on(-1));
    close(fd);
}

static void expect_child_succeeds(void (*run)(void))
{
    int status = -1;
    const pid_t child = fork();
    if (child == 0)
        run();
    expect_equal(waitpid(child, &status, 0), child);
    expect_equal(status, 0);
}

static void *register_later(void *main_thread)
{
    static uint8_t memory[LARGE];
    rp_device *device = NULL;
    rp_pd *pd = NULL;
    rp_mr *mr = NULL;
    pthread_join(*(const pthread_t *)main_thread, NULL);
    sleep_us(20000);
    _exit(rp_device_open("fake1", NULL, &device) != RP_OK || rp_pd_create(device, &pd) != RP_OK ||
          rp_mr_register(pd, memory, LARGE, RP_ACCESS_LOCAL_WRITE, &mr) != RP_OK);
}

static void leave_it_to_a_thread(void)
{
    static pthread_t main_thread;
    main_thread = pthread_self();
    start_thread(register_later, &main_thread);
    pthread_exit(NULL);
}

static void registration_outlives_the_main_thread(void **state)
{
    (void)state;
#ifdef __SANITIZE_THREAD__
    skip_for("ThreadSanitizer cannot join the main thread");
#endif
    expect_child_succeeds(leave_it_to_a_thread);
}

static void open_all_without_standard_streams(void)
{
    rp_device *device = NULL;
    rp_cq_group *group = NULL;
    rp_listener *listener = NULL;
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
    bool good = rp_device_open("fake1", NULL, &device) == RP_OK &&
                rp_cq_group_create(&group) == RP_OK &&
                rp_listen(device, "127.0.0.1:1", NULL, &listener) == RP_OK;
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        good &= fcntl(fd, F_GETFD) < 0;
    _exit(!good);
}

static void closed_standard_descriptors_stay_closed(void **state)
{
    (void)state;
    expect_child_succeeds(open_all_without_standard_streams);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(registration_outlives_the_main_thread),
        cmocka_unit_test(closed_standard_descriptors_stay_closed),
        RIG_TEST(a_slow_registration_delays_nothing_else),
        RIG_TEST(calls_on_one_qp_take_turns),
        RIG_TEST(a_qp_made_while_the_device_is_lost_has_failed),
        RIG_TEST(a_drain_can_be_cancelled_or_interrupted),
        RIG_TEST(an_interruptible_wait_wakes_and_times_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
