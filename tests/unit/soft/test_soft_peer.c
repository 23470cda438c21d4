/* Peers that are not what they should be, or that speak at awkward moments. */
#include <signal.h>
#include <sys/wait.h>

#include "soft/datagram.h"
#include "stranger.h"
#include "unit.h"

/* Has the QP dial a port where the stranger listens, and takes the call. */
static void stranger_answer(struct stranger *stranger, rp_qp *qp)
{
    struct rp__address any_port;
    assert_ok(rp__address_parse("127.0.0.1:0", true, &any_port));
    assert_ok(rp__shm_link.look_up("shm", &any_port));
    struct rp__link_address address = rp__link_address_of("shm", &any_port);
    struct rp__link_socket *listener = NULL;
    struct rp__link_socket *socket = NULL;
    assert_ok(rp__shm_link.listen(&address, &listener));
    char text[RP_ADDRESS_MAX];
    rp__link_format(&address, text);
    const rp_conn_attr attr = {.size = sizeof attr, .flags = RP_CONN_NONBLOCK};
    assert_ok(rp_connect(qp, text, &attr));
    assert_ok(rp__shm_link.accept(listener, &socket));
    rp__shm_link.close(listener);
    stranger_open(stranger, socket);
}

static void open_with_idle_qp(struct loopback *loop)
{
    loopback_open(loop);
    loopback_connect(loop);
    assert_ok(rp_qp_modify(loop->qps[0], RP_QP_RESET, NULL));
    assert_ok(rp_qp_modify(loop->qps[0], RP_QP_INIT, NULL));
}

static void connect_to_impostor(uint32_t type, uint32_t version, rp_status expected,
                                const char *words)
{
    struct loopback loop;
    struct stranger stranger;
    open_with_idle_qp(&loop);
    stranger_answer(&stranger, loop.qps[0]);
    const struct soft_hello hello = {.magic = SOFT_MAGIC, .version = version};
    assert_ok(rp__wire_send(&stranger.wire, type, &hello, sizeof hello, -1));
    stranger_await_hang_up(&stranger);
    rp_event event;
    assert_ok(rp_event_wait(rp_device_events(loop.device), &event, LOOPBACK_PATIENCE_MS));
    assert_int_equal(event.type, RP_EVENT_CONNECT_FAILED);
    assert_int_equal(event.status, expected);
    assert_non_null(strstr(event.text, words));
    loopback_disconnect(&loop);
    loopback_close(&loop);
}

static void a_bad_greeting_fails_the_connection_and_says_why(void **state)
{
    (void)state;
    connect_to_impostor(SOFT_HELLO, SOFT_VERSION + 1, RP_ERR_PROTOCOL, "same release");
    connect_to_impostor(MAPPED_WAKE_UP, SOFT_VERSION, RP_ERR_PROTOCOL, "not a software device");
    connect_to_impostor(SOFT_UNWELCOME, SOFT_VERSION, RP_ERR_PERMISSION, "shm_any_user");
}

static void a_malformed_message_costs_only_its_sender(void **state)
{
    (void)state;
    struct loopback loop;
    loopback_open(&loop);
    loopback_connect(&loop);
    for (uint32_t type = 0; type <= MAPPED_CAN_READ + 1; type++) {
        struct stranger stranger;
        stranger_dial(&stranger, loop.device);
        stranger_greet(&stranger, SOFT_VERSION);
        assert_ok(rp__wire_send(&stranger.wire, type, "abc", 3, -1));
        stranger_await_hang_up(&stranger);
    }
    rp_wc wc;
    assert_ok(loopback_post(&loop, 0, RP_OP_WRITE, rp_mr_sge(loop.mr, 0, 8)));
    assert_int_equal(rp_cq_wait(loop.cqs[0], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
    assert_int_equal(wc.status, RP_WC_SUCCESS);
    loopback_disconnect(&loop);
    loopback_close(&loop);
}

static void a_peer_cannot_take_back_its_control_block(void **state)
{
    (void)state;
    struct loopback loop;
    struct stranger stranger;
    loopback_open(&loop);
    stranger_dial(&stranger, loop.device);
    stranger_greet(&stranger, SOFT_VERSION);
    const struct mapped_segment_message control = {.id = 1};
    assert_ok(rp__wire_send(&stranger.wire, MAPPED_DROP_SEGMENT, &control, sizeof control, -1));
    stranger_await_hang_up(&stranger);
    loopback_close(&loop);
}

static void a_datagram_may_come_before_the_greeting(void **state)
{
    (void)state;
    struct loopback loop;
    struct stranger stranger;
    loopback_open(&loop);
    assert_ok(rp_cq_create(loop.device, NULL, &loop.cqs[0]));
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = loop.cqs[0], .type = RP_QP_UD};
    assert_ok(rp_qp_create(loop.pd, &attr, &loop.qps[0]));
    assert_ok(loopback_post_recv(&loop, 0, 0, 64));
    const struct soft_datagram datagram = {
        .to = loop.qps[0]->local.gid, .to_qp = rp_qp_num(loop.qps[0]), .qkey = RP_DEFAULT_QKEY};
    stranger_dial(&stranger, loop.device);
    assert_ok(rp__wire_send(&stranger.wire, SOFT_DATAGRAM, &datagram,
                            offsetof(struct soft_datagram, data), -1));
    rp_wc wc;
    assert_int_equal(rp_cq_wait(loop.cqs[0], &wc, 1, LOOPBACK_PATIENCE_MS), 1);
    assert_int_equal(wc.length, RP_GRH_SIZE);
    assert_ok(rp_qp_destroy(loop.qps[0]));
    assert_ok(rp_cq_destroy(loop.cqs[0]));
    loopback_close(&loop);
    stranger_await_hang_up(&stranger);
}

static struct rp__wire_message expect_message(struct stranger *stranger, uint32_t type)
{
    struct pollfd readable = {.fd = stranger->wire.socket->fd, .events = POLLIN};
    struct rp__wire_message message = {0};
    while (message.type != type) {
        const rp_status status = rp__wire_receive(&stranger->wire, &message);
        if (status == RP_ERR_AGAIN)
            assert_int_equal(poll(&readable, 1, LOOPBACK_PATIENCE_MS), 1);
        else
            assert_ok(status);
    }
    return message;
}

/* Only a peer that the device counts as ready has its withdrawals answered. */
static void dial_until_ready(struct stranger *stranger, const rp_device *device)
{
    stranger_dial(stranger, device);
    stranger_greet(stranger, SOFT_VERSION);
    const struct mapped_ring_message note = {0};
    assert_ok(rp__wire_send(&stranger->wire, MAPPED_RING_WITHDRAW, &note, sizeof note, -1));
    expect_message(stranger, MAPPED_RING_RELEASED);
}

/* Each side may see the other's call succeed first. If both then gave up their own, none would be
 * left. */
static void calls_that_cross_both_stay(void **state)
{
    (void)state;
    struct loopback loop;
    struct stranger called;
    struct stranger calling;
    open_with_idle_qp(&loop);
    stranger_answer(&called, loop.qps[0]);
    dial_until_ready(&calling, loop.device);
    stranger_greet(&called, SOFT_VERSION);
    expect_message(&called, SOFT_CM_REQUEST);
    loopback_disconnect(&loop);
    loopback_close(&loop);
    stranger_await_hang_up(&called);
    stranger_await_hang_up(&calling);
}

static void a_call_to_a_known_peer_gives_way_to_the_older_one(void **state)
{
    (void)state;
    struct loopback loop;
    struct stranger called;
    struct stranger calling;
    open_with_idle_qp(&loop);
    dial_until_ready(&calling, loop.device);
    stranger_answer(&called, loop.qps[0]);
    stranger_greet(&called, SOFT_VERSION);
    expect_message(&calling, SOFT_CM_REQUEST);
    stranger_await_hang_up(&called);
    loopback_disconnect(&loop);
    loopback_close(&loop);
    stranger_await_hang_up(&calling);
}

/* Until it answers, its own offer may only be held up on the way. */
static void a_qp_with_no_ring_times_out_only_once_the_peer_has_answered(void **state)
{
    (void)state;
    struct loopback loop;
    struct stranger stranger;
    rp_wc wc;
    assert_ok(rp_setting_set("ack_timeout", "1ms"));
    open_with_idle_qp(&loop);
    dial_until_ready(&stranger, loop.device);
    assert_ok(rp_connect_endpoint(loop.qps[0], &(rp_endpoint){.gid = stranger_gid, .qp_num = 2}));
    assert_ok(loopback_post(&loop, 0, RP_OP_SEND, rp_mr_sge(loop.mr, 0, 8)));
    const struct rp__wire_message query = expect_message(&stranger, MAPPED_RING_QUERY);
    assert_int_equal(rp_cq_wait(loop.cqs[0], &wc, 1, 50), 0);
    assert_ok(rp__wire_send(&stranger.wire, MAPPED_RING_ABSENT, query.body, query.length, -1));
    assert_int_equal(rp_cq_wait(loop.cqs[0], &wc, 1, LOOPBACK_PATIENCE_MS / 4), 1);
    assert_int_equal(wc.status, RP_WC_RETRY_EXC_ERR);
    loopback_disconnect(&loop);
    loopback_close(&loop);
    stranger_await_hang_up(&stranger);
}

static void an_address_handle_outlives_its_connection(void **state)
{
    (void)state;
    struct loopback loop;
    rp_ah *ah = NULL;
    rp_qp_info self = {.size = sizeof self};
    loopback_open(&loop);
    assert_ok(rp_cq_create(loop.device, NULL, &loop.cqs[0]));
    const rp_qp_attr attr = {.size = sizeof attr, .send_cq = loop.cqs[0], .type = RP_QP_UD};
    assert_ok(rp_qp_create(loop.pd, &attr, &loop.qps[0]));
    assert_ok(rp_qp_query(loop.qps[0], &self));
    assert_ok(rp_ah_create(loop.pd,
                           &(rp_ah_attr){.size = sizeof(rp_ah_attr), .gid = self.local.gid}, &ah));
    const rp_send_wr wr = {.flags = RP_SEND_SIGNALED, .ah = ah, .remote_qp = self.local.qp_num};
    for (int life = 0; life < 2; life++) {
        assert_ok(loopback_post_recv(&loop, 0, 0, 64));
        /* Datagrams that are sent before the new connection stands are lost. */
        const uint64_t deadline_ns = rp__deadline(LOOPBACK_PATIENCE_MS);
        bool arrived = false;
        while (!arrived) {
            rp_wc wc;
            assert_true(rp__now_ns() < deadline_ns);
            assert_ok(rp_post_send(loop.qps[0], &wr, 1, NULL));
            while (rp_cq_wait(loop.cqs[0], &wc, 1, 10) == 1)
                arrived |= wc.opcode == RP_WC_RECV;
        }
        rp__mutex_lock(&loop.device->mutex);
        assert_int_equal(shutdown(((struct soft_ah *)ah)->peer->socket->fd, SHUT_RDWR), 0);
        rp__mutex_unlock(&loop.device->mutex);
    }
    assert_ok(rp_ah_destroy(ah));
    assert_ok(rp_qp_destroy(loop.qps[0]));
    assert_ok(rp_cq_destroy(loop.cqs[0]));
    loopback_close(&loop);
}

static void a_stopped_process_is_told_from_one_that_sleeps(void **state)
{
    (void)state;
    struct rp__link_socket socket = {.pid = fork()};
    const struct soft_peer peer = {.socket = &socket};
    assert_true(socket.pid >= 0);
    while (socket.pid == 0)
        pause();
    setpgid(socket.pid, 0); /* the kernel continues the members of a group that is orphaned */
    const bool before = rp__soft_peer_is_stopped(&peer);
    kill(socket.pid, SIGSTOP);
    waitpid(socket.pid, NULL, WUNTRACED);
    const bool after = rp__soft_peer_is_stopped(&peer);
    kill(socket.pid, SIGKILL);
    waitpid(socket.pid, NULL, 0);
    assert_false(before);
    assert_true(after);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_greeting_fails_the_connection_and_says_why),
        cmocka_unit_test(a_malformed_message_costs_only_its_sender),
        cmocka_unit_test(a_datagram_may_come_before_the_greeting),
        cmocka_unit_test(a_peer_cannot_take_back_its_control_block),
        cmocka_unit_test(calls_that_cross_both_stay),
        cmocka_unit_test(a_call_to_a_known_peer_gives_way_to_the_older_one),
        cmocka_unit_test(a_qp_with_no_ring_times_out_only_once_the_peer_has_answered),
        cmocka_unit_test(an_address_handle_outlives_its_connection),
        cmocka_unit_test(a_stopped_process_is_told_from_one_that_sleeps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
