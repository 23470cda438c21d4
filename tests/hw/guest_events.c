/* Real port and device events, from a Soft-RoCE device that this test makes and removes. It changes
 * the machine's network, so it runs only in a guest. */
#include <setjmp.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "support/check.h"

#define DEVICE "rxe_events"
#define NETDEV "events0"
#define HOST "10.78.0.1"
#define SKIPPED 77

#define assert_ok(call) assert_string_equal((call) < 0 ? rp_last_error() : "", "")

static rp_device *device;
static rp_pd *pd;
static rp_cq *cq;
static rp_qp *qps[2];

static pid_t start(const char *command)
{
    char *const arguments[] = {(char *)"sh", (char *)"-c", (char *)command, NULL};
    pid_t child = 0;
    assert_int_equal(posix_spawnp(&child, "sh", NULL, NULL, arguments, environ), 0);
    return child;
}

static void finish(pid_t child)
{
    const int64_t deadline = now_ms() + PATIENCE_MS;
    int status = -1;
    while (waitpid(child, &status, WNOHANG) == 0 && now_ms() < deadline)
        sleep_us(10000);
    assert_int_equal(status, 0);
}

static void run(const char *command)
{
    finish(start(command));
}

/* Passes over other events: the kernel reports some changes twice, and others come with them. */
static rp_event await_event(rp_event_queue *queue, rp_event_type type)
{
    rp_event event = {0};
    do
        assert_ok(rp_event_wait(queue, &event, PATIENCE_MS));
    while (event.type != type);
    assert_string_equal(event.device_name, DEVICE);
    return event;
}

static rp_port_state port_state(void)
{
    rp_port_info info = {.size = sizeof info};
    assert_ok(rp_port_query(device, 1, &info));
    return info.state;
}

static bool has_gid_ending_in(uint8_t last)
{
    const rp_gid wanted = {{[10] = 0xff, 0xff, 10, 78, 0, last}};
    rp_gid gid;
    for (uint32_t index = 0; index < 8; index++)
        if (rp_port_gid(device, 1, index, &gid, NULL) == RP_OK &&
            !memcmp(&gid, &wanted, sizeof gid))
            return true;
    return false;
}

static void add_and_open(void)
{
    run("rdma link add " DEVICE " type rxe netdev " NETDEV);
    assert_ok(rp_device_open(DEVICE, NULL, &device));
    assert_ok(rp_pd_create(device, &pd));
    assert_ok(rp_cq_create(device, NULL, &cq));
    for (size_t i = 0; i < COUNT_OF(qps); i++) {
        assert_ok(rp_qp_create(pd, &(rp_qp_attr){sizeof(rp_qp_attr), .send_cq = cq}, &qps[i]));
        assert_ok(rp_post_recv(qps[i], &(rp_recv_wr){.id = i}, 1, NULL));
    }
}

static void release(void)
{
    for (size_t i = 0; i < COUNT_OF(qps); i++)
        assert_ok(rp_qp_destroy(qps[i]));
    assert_ok(rp_cq_destroy(cq));
    assert_ok(rp_pd_destroy(pd));
    assert_ok(rp_device_close(device));
}

static void connect_and_send(void)
{
    const rp_conn_attr later = {.size = sizeof later, .flags = RP_CONN_NONBLOCK};
    rp_listener *listener = NULL;
    rp_request *request = NULL;
    rp_wc wc = {0};
    assert_ok(rp_listen(device, HOST ":0", NULL, &listener));
    assert_ok(rp_connect(qps[0], rp_listener_address(listener), &later));
    assert_ok(rp_listener_wait(listener, &request, PATIENCE_MS));
    assert_ok(rp_accept(request, qps[1], NULL));
    assert_ok(rp_listener_destroy(listener));
    assert_ok(rp_post_send(qps[1], &(rp_send_wr){0}, 1, NULL));
    assert_int_equal(rp_cq_wait(cq, &wc, 1, PATIENCE_MS), 1);
    assert_int_equal(wc.status, RP_WC_SUCCESS);
}

/* The removal ends only when we have let go of the device. One receive is left to flush. */
static void remove_and_release(void)
{
    const pid_t removal = start("rdma link delete " DEVICE);
    rp_pd *another = NULL;
    rp_wc wc = {0};
    assert_true(await_event(rp_device_events(device), RP_EVENT_DEVICE_REMOVED).fatal);
    assert_int_equal(rp_pd_create(device, &another), RP_ERR_DEVICE_LOST);
    assert_int_equal(rp_post_recv(qps[1], &(rp_recv_wr){0}, 1, NULL), RP_ERR_DEVICE_LOST);
    assert_ok(rp_qp_drain(qps[1], PATIENCE_MS));
    assert_int_equal(rp_cq_wait(cq, &wc, 1, PATIENCE_MS), 1);
    assert_int_equal(wc.status, RP_WC_FLUSH_ERR);
    release();
    finish(removal);
    assert_int_equal(rp_device_open(DEVICE, NULL, &device), RP_ERR_NO_DEVICE);
}

static void reports_the_port_going_down_and_up(void **state)
{
    (void)state;
    add_and_open();
    run("ip link set " NETDEV " down");
    assert_int_equal(await_event(rp_device_events(device), RP_EVENT_PORT_ERR).port, 1);
    assert_int_equal(port_state(), RP_PORT_DOWN);
    run("ip link set " NETDEV " up");
    assert_int_equal(await_event(rp_device_events(device), RP_EVENT_PORT_ACTIVE).port, 1);
    assert_int_equal(port_state(), RP_PORT_ACTIVE);
    release();
    run("rdma link delete " DEVICE);
}

static void reports_a_new_address(void **state)
{
    (void)state;
    add_and_open();
    assert_false(has_gid_ending_in(2));
    run("ip address add 10.78.0.2/24 dev " NETDEV);
    do
        assert_int_equal(await_event(rp_device_events(device), RP_EVENT_GID_CHANGE).port, 1);
    while (!has_gid_ending_in(2));
    release();
    run("ip address del 10.78.0.2/24 dev " NETDEV " && rdma link delete " DEVICE);
}

static void reports_a_removal_with_no_connection_to_tell_of_it(void **state)
{
    (void)state;
    add_and_open();
    remove_and_release();
}

static void connects_again_when_the_device_returns(void **state)
{
    (void)state;
    rp_event_queue *presence = NULL;
    assert_ok(rp_event_queue_create(NULL, &presence));
    assert_ok(rp_event_queue_watch(presence, NULL));
    for (int life = 0; life < 2; life++) {
        add_and_open();
        await_event(presence, RP_EVENT_DEVICE_ADDED);
        connect_and_send();
        remove_and_release();
        await_event(presence, RP_EVENT_DEVICE_REMOVED);
    }
    assert_ok(rp_event_queue_destroy(presence));
}

static int add_interface(void **state)
{
    (void)state;
    run("ip link add " NETDEV " type dummy && ip address add " HOST "/24 dev " NETDEV
        " && ip link set " NETDEV " up");
    return 0;
}

static int remove_interface(void **state)
{
    (void)state;
    run("ip link delete " NETDEV);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reports_the_port_going_down_and_up),
        cmocka_unit_test(reports_a_new_address),
        cmocka_unit_test(reports_a_removal_with_no_connection_to_tell_of_it),
        cmocka_unit_test(connects_again_when_the_device_returns),
    };
    if (getenv("RP_NODES") == NULL) {
        puts("skipped: this changes the network, so it runs only under tests/hw/vm");
        return SKIPPED;
    }
    return cmocka_run_group_tests(tests, add_interface, remove_interface);
}
