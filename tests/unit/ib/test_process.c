/* Living in a host process: slow drivers, cancellation, fork() and closed standard streams. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fixture.h"

static rp_status register_region(void)
{
    return rp_mr_alloc(rig.pd, 100, 0, &rig.mr);
}

static rp_status destroy_region(void)
{
    const rp_status status = rp_mr_destroy(rig.mr);
    rig.mr = NULL;
    return status;
}

static rp_status create_ah(void)
{
    const rp_ah_attr attr = {.size = sizeof attr, .gid = peer_endpoint.gid};
    return rp_ah_create(rig.pd, &attr, &rig.ah);
}

static rp_status connect_qp(void)
{
    return rp_connect_endpoint(rig.qp, &peer_endpoint);
}

static rp_status destroy_qp(void)
{
    const rp_status status = rp_qp_destroy(rig.qp);
    rig.qp = NULL;
    return status;
}

static rp_status destroy_cq(void)
{
    const rp_status status = rp_cq_destroy(rig.cq);
    rig.cq = NULL;
    return status;
}

struct call {
    const char *held;
    rp_status (*run)(void);
    rp_status status;
    pthread_t thread;
};

static void *run_call(void *argument)
{
    struct call *call = argument;
    call->status = call->run();
    return NULL;
}

/* Both need the device's mutex, and the second its loop. */
static void assert_device_responds(void)
{
    rp_pd *pd = NULL;
    assert_ok(rp_pd_create(rig.device, &pd));
    assert_ok(rp_pd_destroy(pd));
    assert_no_more_events();
}

static void serves_other_threads_while_a_driver_sleeps(void **state)
{
    (void)state;
    struct call calls[] = {{"ibv_reg_mr_iova2", .run = register_region},
                           {"ibv_dereg_mr", .run = destroy_region},
                           {"ibv_create_ah", .run = create_ah},
                           {"ibv_modify_qp", .run = connect_qp},
                           {"ibv_destroy_qp", .run = destroy_qp}};
    make_qp((rp_qp_attr){0});
    for (struct call *call = calls; call != calls + COUNT_OF(calls); call++) {
        fake_hold(call->held);
        assert_int_equal(pthread_create(&call->thread, NULL, run_call, call), 0);
        await_count(&fake.waiting, 1);
        assert_device_responds();
        fake_hold(NULL);
        pthread_join(call->thread, NULL);
        assert_ok(call->status);
    }
}

static void keeps_a_connects_timeout_on_iwarp(void **state)
{
    (void)state;
    static const char *const slow_calls[] = {"rdma_destroy_id", "rdma_connect"};
    const rp_conn_attr brief = {.size = sizeof brief, .timeout_ms = 200};
    fake.transport = IBV_TRANSPORT_IWARP;
    fake.device.vendor_id = FAKE_SIW;
    for (size_t i = 0; i < COUNT_OF(slow_calls); i++) {
        struct call cleanup = {.run = destroy_cq};
        fake.on_connect[i].silent = true;
        make_qp((rp_qp_attr){0});
        post_receives(1, 1);
        fake_hold(slow_calls[i]);
        assert_status(rp_connect(rig.qp, "10.0.0.2:1", &brief), RP_ERR_TIMEOUT);
        await_count(&fake.waiting, 1);
        assert_int_equal(query_qp().state, RP_QP_ERROR);
        assert_flushed((uint64_t[]){1}, 1);
        assert_ok(destroy_qp());
        /* The driver still has the QP, so only destroying what that uses must wait. */
        assert_int_equal(pthread_create(&cleanup.thread, NULL, run_call, &cleanup), 0);
        assert_device_responds();
        assert_int_equal(pthread_tryjoin_np(cleanup.thread, NULL), EBUSY);
        fake_hold(NULL);
        pthread_join(cleanup.thread, NULL);
        assert_ok(cleanup.status);
        release_rig();
    }
}

static void *post_once(void *unused)
{
    rp_post_send(rig.qp, &(rp_send_wr){0}, 1, NULL);
    pthread_testcancel();
    return unused;
}

static void is_not_cancelled_inside_a_providers_system_call(void **state)
{
    (void)state;
    pthread_t thread;
    void *result = NULL;
    fake.device.vendor_id = FAKE_SOFT_ROCE;
    make_connected_qp((rp_qp_attr){0});
    fake_hold("ibv_post_send");
    assert_int_equal(pthread_create(&thread, NULL, post_once, NULL), 0);
    await_count(&fake.waiting, 1);
    pthread_cancel(thread);
    fake_hold(NULL);
    pthread_join(thread, &result);
    assert_ptr_equal(result, PTHREAD_CANCELED);
    post_sends(1, 1);
    assert_int_equal(fake.qp->sends.count, 2);
}

static void leaves_a_forked_child_no_port(void **state)
{
    (void)state;
    int status = -1;
    make_qp((rp_qp_attr){0});
    assert_ok(rp_connect(rig.qp, "10.0.0.2:1", NULL));
    const int connections = fake.id->channel->fd;
    assert_ok(rp_listen(rig.device, "*:5", NULL, &rig.listener));
    const int listener = fake.id->channel->fd;
    const pid_t child = fork();
    if (child ==
        0) { /* it ends by exec, since sanitizers object to an exit with threads unjoined */
        const bool closed = fcntl(connections, F_GETFD) < 0 && fcntl(listener, F_GETFD) < 0;
        _exit(execl(closed ? "/bin/true" : "/bin/false", "child", NULL));
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_true(fcntl(listener, F_GETFD) >= 0);
}

static void leaves_a_closed_standard_stream_closed(void **state)
{
    (void)state;
    const int saved = dup(STDIN_FILENO);
    close(STDIN_FILENO);
    fake.device.vendor_id = FAKE_IRDMA;
    fake_fail("socket", EPERM); /* the fake's own end of it would take the number */
    make_qp((rp_qp_attr){0});
    assert_true(rp_cq_fd(rig.cq) > STDERR_FILENO);
    assert_ok(rp_listen(rig.device, "*:5", NULL, &rig.listener));
    assert_ok(rp_connect(rig.qp, "10.0.0.2:1", NULL));
    assert_true(fcntl(STDIN_FILENO, F_GETFD) < 0);
    dup2(saved, STDIN_FILENO);
    close(saved);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(serves_other_threads_while_a_driver_sleeps),
        TEST(keeps_a_connects_timeout_on_iwarp),
        TEST(is_not_cancelled_inside_a_providers_system_call),
        TEST(leaves_a_forked_child_no_port),
        TEST(leaves_a_closed_standard_stream_closed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
