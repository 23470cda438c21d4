/* A program that polls and replies has each acknowledgement wait for its reply. These cases show
 * that the requester still hears in time when no reply comes. */
#include <signal.h>
#include <unistd.h>

#include "guards.h"
#include "mock.h"

/* Enough for the device to leave its sockets to the thread that polls. */
#define POLLS 256
#define ROUNDS 16U

static const rp_sge no_data;

static struct work unsignalled_send(void)
{
    struct work work = work_create(0, RP_OP_SEND, no_data);
    work.wr.flags = 0;
    return work;
}

/* `end` is in the calling process. */
static void poll_in_vain(const struct end *end)
{
    rp_wc wc;
    for (int i = 0; i < POLLS; i++)
        expect_equal(rp_cq_poll(end->send_cq, &wc, 1), 0);
}

/* It never arms the CQ, which would send the acknowledgement. */
static void poll_for_receive(const struct end *end)
{
    const int64_t deadline_ms = now_ms() + PATIENCE_MS;
    rp_wc wc;
    while (expect_ok(rp_cq_poll(end->recv_cq, &wc, 1)) == 0)
        expect(now_ms() < deadline_ms);
    expect_equal(wc.status, RP_WC_SUCCESS);
}

static struct mock accept_mock(void)
{
    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(side_here(), address);
    const struct hello hello = dialler_hello(&(rp_gid){{0}});
    const struct mock mock = {.fd = mock_dial(port_of_address(address), &hello, NULL),
                              .end = end_create(side_here(), NULL, (rp_qp_attr){0})};
    const struct frame request = {
        {[TYPE] = CONTROL, [CODE] = CM_REQUEST, [LENGTH] = 20, [FROM_QP] = MOCK_QP}};
    expect(send_frame(mock.fd, &request));
    expect_ok(end_accept(&mock.end, side_take_request(side_here(), listener, NULL),
                         (rp_conn_attr){.flags = RP_CONN_NONBLOCK}));
    return mock;
}

static bool lets_its_ack_wait(const struct mock *mock, struct work work)
{
    post_send(&mock->end, work);
    return (await_frame(mock->fd, REQUEST).at[FLAGS] & ACK_MAY_WAIT) != 0;
}

static void only_unsignalled_requests_of_a_connection_let_theirs_wait(const void *unused)
{
    (void)unused;
    const struct mock managed = accept_mock();
    const struct mock by_endpoint = mock_open((rp_qp_attr){0});
    expect(lets_its_ack_wait(&managed, unsignalled_send()));
    expect(!lets_its_ack_wait(&managed, work_create(1, RP_OP_SEND, no_data)));
    expect(!lets_its_ack_wait(&by_endpoint, unsignalled_send()));
    socket_reset(managed.fd);
    socket_reset(by_endpoint.fd);
}

static void one_that_may_wait_is_sent_when_the_polling_stops(const void *unused)
{
    (void)unused;
    const struct mock mock = mock_open((rp_qp_attr){0});
    struct frame send = mock_request(&mock, RP_OP_SEND, NULL, 0);
    send.at[FLAGS] |= ACK_MAY_WAIT;
    for (uint32_t i = 0; i < ROUNDS; i++) {
        post_receive(&mock.end, i, no_data);
        post_send(&mock.end, unsignalled_send());
        const struct frame ack =
            mock_frame(&mock, ACK, await_frame(mock.fd, REQUEST).at[SEQUENCE] + 1);
        poll_in_vain(&mock.end);
        expect(send_frame(mock.fd, &ack) && send_frame(mock.fd, &send));
        poll_for_receive(&mock.end);
        send.at[SEQUENCE] = (uint32_t)(send.at[SEQUENCE] + 1);
        expect_equal(await_frame(mock.fd, ACK).at[SEQUENCE], send.at[SEQUENCE]);
    }
    socket_reset(mock.fd);
}

static int reply_and_then_die(void *args)
{
    const struct end *end = args;
    for (uint32_t i = 0; i < ROUNDS; i++) {
        poll_for_receive(end);
        poll_in_vain(end);
        expect_ok(rp_post_send(end->qp, &(rp_send_wr){0}, 1, NULL));
    }
    poll_for_receive(end);
    return kill(getpid(), SIGKILL);
}

static void a_signalled_send_succeeds_though_its_receiver_dies_at_once(const void *unused)
{
    (void)unused;
    struct side *peer = side_spawn();
    expect_ok(side_open(peer));
    const struct end here = end_create(side_here(), NULL, (rp_qp_attr){0});
    const struct end there = end_create(peer, NULL, (rp_qp_attr){0});
    ends_connect_managed(&here, &there);
    for (uint32_t i = 0; i <= ROUNDS; i++) {
        post_receive(&here, i, no_data);
        post_receive(&there, i, no_data);
    }
    side_start(peer, reply_and_then_die, &there, sizeof there);
    for (uint32_t i = 0; i < ROUNDS; i++) {
        post_send(&here, unsignalled_send());
        expect_received(&here, i, RP_WC_SUCCESS);
    }
    post_send(&here, work_create(1, RP_OP_SEND, no_data));
    expect_sent(&here, 1, RP_WC_SUCCESS);
    expect_event(side_here(), RP_EVENT_DISCONNECTED);
    side_kill(peer);
}

void add_acknowledgement_cases(void)
{
    CASE("acks", only_unsignalled_requests_of_a_connection_let_theirs_wait);
    CASE("acks", one_that_may_wait_is_sent_when_the_polling_stops);
    CASE("acks", a_signalled_send_succeeds_though_its_receiver_dies_at_once);
}
