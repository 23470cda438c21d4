/* Disconnecting, draining, destroying and dying: what the other side sees, and that nothing hangs.
 */
#include "conformance.h"

/* Only RNR retries can keep a send pending. Without them, these cases leave just receives. */
#define PATIENT_SENDER                                                          \
    {                                                                           \
        .tuning.rnr_retries = side_has(RP_CAP_RNR_RETRY) ? RP_RETRY_FOREVER : 0 \
    }

/* Two sends that wait for a receive, and two receives. */
static void leave_work_pending(const struct pair *pair)
{
    for (uint64_t id = 1; id <= 2; id++) {
        post_receive(&pair->requester, id, buffer_sge(&pair->local, KIB, SMALL));
        if (side_has(RP_CAP_RNR_RETRY))
            post_send(&pair->requester,
                      work_create(id, RP_OP_SEND, buffer_sge(&pair->local, 0, SMALL)));
    }
}

/* The oldest send may find the peer gone before the connection manager does. */
static void expect_sends_fail(const struct end *end)
{
    const rp_wc oldest = next_completion(end, QUEUE_SEND);
    expect_equal(oldest.id, 1);
    if (oldest.status != RP_WC_RETRY_EXC_ERR)
        expect_equal(oldest.status, RP_WC_FLUSH_ERR);
    expect_sent(end, 2, RP_WC_FLUSH_ERR);
}

static void expect_work_fails(const struct end *end)
{
    if (side_has(RP_CAP_RNR_RETRY))
        expect_sends_fail(end);
    expect_received(end, 1, RP_WC_FLUSH_ERR);
    expect_received(end, 2, RP_WC_FLUSH_ERR);
}

static void expect_disconnected(const struct end *end)
{
    expect(expect_event(end->side, RP_EVENT_DISCONNECTED).qp == end->qp);
    expect_equal(end_connection(end).state, RP_CONN_CLOSED);
    expect_equal(end_query(end).state, RP_QP_ERROR);
    expect_no_event(end->side);
}

static void disconnect_by(const struct variant *variant, bool client, bool server)
{
    const struct pair pair = PAIR(variant, .requester = PATIENT_SENDER, .managed = true);
    leave_work_pending(&pair);
    if (client)
        expect_ok(end_disconnect(&pair.requester));
    if (server)
        expect_ok(end_disconnect(&pair.responder));
    expect_disconnected(&pair.requester);
    expect_disconnected(&pair.responder);
    expect_work_fails(&pair.requester);
    expect_ok(end_disconnect(&pair.requester));
    expect_ok(end_disconnect(&pair.responder));
    expect_no_event(side_here());
}

static void client_disconnects(const struct variant *variant)
{
    disconnect_by(variant, true, false);
}

static void server_disconnects(const struct variant *variant)
{
    disconnect_by(variant, false, true);
}

static void both_disconnect(const struct variant *variant)
{
    disconnect_by(variant, true, true);
}

static void completed_send_outlives_its_sender(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .managed = true);
    post_send(&pair.requester, pair_prepare(&pair, 1, 0, PAIR_SIZE));
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_ok(side_release(side_here(), pair.requester.qp));
    buffer_deregister(&pair.local);
    expect_disconnected(&pair.responder);
    expect_arrival(&pair, 1, 0, PAIR_SIZE);
}

static void reset_ends_the_connection(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .managed = true);
    for (size_t round = 0; round < 2; round++) {
        expect_ok(end_modify(&pair.requester, RP_QP_RESET, NULL, NULL));
        expect_disconnected(&pair.responder);
        expect_ok(end_modify(&pair.responder, RP_QP_RESET, NULL, NULL));
        expect_ok(end_modify(&pair.requester, RP_QP_INIT, NULL, NULL));
        expect_ok(end_modify(&pair.responder, RP_QP_INIT, NULL, NULL));
        for (rp_event stale; side_event(side_here(), &stale, 0);)
            expect_equal(stale.type, RP_EVENT_DISCONNECTED);
        ends_connect_managed(&pair.requester, &pair.responder);
        expect_works(&pair, round * SMALL, SMALL);
    }
}

static void destroy_drops_pending_work(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester = PATIENT_SENDER);
    leave_work_pending(&pair);
    expect_ok(side_release(side_here(), pair.requester.qp));
    expect_idle(&pair.requester);
    expect_no_event(side_here());
}

static void destroy_drops_undelivered_events(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .managed = true);
    expect_ok(end_disconnect(&pair.responder));
    expect(is_readable(rp_event_queue_fd(rp_device_events(side_here()->device)), PATIENCE_MS));
    expect_ok(side_release(side_here(), pair.requester.qp));
    expect_no_event(side_here());
}

static void expect_peer_found_gone(const struct pair *pair)
{
    const struct work works[] = {pair_work(pair, 1, 0, SMALL), pair_work(pair, 2, 0, SMALL)};
    post_receive(&pair->requester, 3, buffer_sge(&pair->local, KIB, SMALL));
    expect_idle(&pair->requester);
    expect_state(&pair->requester, RP_QP_RTS);
    expect_ok(end_post_sends(&pair->requester, works, 2, NULL));
    expect_sent(&pair->requester, 1, RP_WC_RETRY_EXC_ERR);
    expect_sent(&pair->requester, 2, RP_WC_FLUSH_ERR);
    expect_received(&pair->requester, 3, RP_WC_FLUSH_ERR);
    expect_no_event(side_here());
}

/* Tuning under which a loaded peer still answers in time, and a missing one is noticed soon. */
static rp_qp_attr watchful(void)
{
    return (rp_qp_attr){.tuning = {.ack_timeout_us = 16000, .retries = 6}};
}

static void bare_peer_destroyed(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester = watchful());
    expect_works(&pair, KIB, SMALL);
    expect_ok(side_release(side_peer(), pair.responder.qp));
    expect_peer_found_gone(&pair);
    expect_intact_around(&pair.remote, KIB, SMALL);
}

static void default_retries_run_out(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester.tuning.ack_timeout_us = 500);
    expect_ok(side_release(side_peer(), pair.responder.qp));
    post_send(&pair.requester, pair_work(&pair, 1, 0, SMALL));
    expect_sent(&pair.requester, 1, RP_WC_RETRY_EXC_ERR);
}

static struct side *mortal_peer(void)
{
    struct side *peer = side_spawn();
    expect_ok(side_open(peer));
    return peer;
}

/* A daemon between the process and its device needs a moment to clear up. */
static void kill_and_settle(struct side *peer)
{
    side_kill(peer);
    sleep_us(scaled_ms(100) * 1000);
}

static void bare_peer_killed(const struct variant *variant)
{
    struct side *peer = mortal_peer();
    const struct pair pair = PAIR(variant, .requester = watchful(), .peer = peer);
    expect_works(&pair, KIB, SMALL);
    kill_and_settle(peer);
    expect_peer_found_gone(&pair);
}

static void connected_peer_killed(const struct variant *variant)
{
    struct side *peer = mortal_peer();
    const struct pair bystander = PAIR(variant, .managed = true);
    const struct pair pair =
        PAIR(variant, .requester = PATIENT_SENDER, .peer = peer, .managed = true);
    leave_work_pending(&pair);
    side_kill(peer);
    expect_work_fails(&pair.requester);
    expect_disconnected(&pair.requester);
    expect_works(&bystander, 0, SMALL);
}

static void killed_peer_wakes_an_idle_server(const struct variant *variant)
{
    struct side *peer = mortal_peer();
    const struct pair pair = PAIR(variant, .peer = peer, .managed = true, .responder_here = true);
    const int fd = expect_ok(rp_cq_fd(pair.responder.recv_cq));
    pair_prepare(&pair, 1, 0, SMALL);
    expect_idle(&pair.responder);
    side_kill(peer);
    expect(is_readable(fd, PATIENCE_MS));
    expect_received(&pair.responder, 1, RP_WC_FLUSH_ERR);
    expect_disconnected(&pair.responder);
}

static void killed_listener_frees_its_port(const struct variant *variant)
{
    (void)variant;
    need_local_peers();
    struct side *peer = mortal_peer();
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(peer, address);
    expect_ok(end_connect(&end, address, (rp_conn_attr){.flags = RP_CONN_NONBLOCK}));
    side_take_request(peer, listener, NULL);
    kill_and_settle(peer);
    expect(expect_event(side_here(), RP_EVENT_CONNECT_FAILED).status != RP_ERR_TIMEOUT);
    expect_ok(rp_listen(side_here()->device, address, NULL, &listener));
    keep(KEPT_LISTENER, listener);
}

static void drain_leaves_every_completion(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .requester = PATIENT_SENDER);
    rp_cq *cqs[] = {pair.requester.send_cq, pair.requester.recv_cq};
    leave_work_pending(&pair);
    expect_ok(end_drain(&pair.requester));
    for (size_t i = side_has(RP_CAP_RNR_RETRY) ? 0 : 1; i < COUNT_OF(cqs); i++) {
        rp_wc wcs[4];
        expect_equal(rp_cq_poll(cqs[i], wcs, 4), 2);
        expect(wcs[0].id == 1 && wcs[0].status == RP_WC_FLUSH_ERR);
        expect(wcs[1].id == 2 && wcs[1].status == RP_WC_FLUSH_ERR);
    }
    expect_equal(end_query(&pair.requester).state, RP_QP_ERROR);
    expect_ok(end_drain(&pair.requester));
    expect_idle(&pair.requester);
}

static void drain_before_connecting(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .unconnected = true);
    rp_wc wc;
    post_receive(&pair.requester, 1, buffer_sge(&pair.local, 0, SMALL));
    expect_ok(end_drain(&pair.requester));
    expect_equal(rp_cq_poll(pair.requester.recv_cq, &wc, 1), 1);
    expect(wc.id == 1 && wc.status == RP_WC_FLUSH_ERR);
}

/* The end that the data flows to is drained in mid-stream, and its memory is then its own. */
static void drain_stops_the_data(const struct variant *variant)
{
    enum { COUNT = 16, LENGTH = 64 * KIB };
    const bool reading = variant->opcode == RP_OP_READ;
    struct pair pair =
        PAIR(variant, .size = COUNT * LENGTH, .requester = watchful(), .responder_here = !reading);
    struct buffer *target = reading ? &pair.local : &pair.remote;
    struct work works[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        works[i] = pair_prepare(&pair, i, i * LENGTH, LENGTH);
    expect_ok(end_post_sends(&pair.requester, works, COUNT, NULL));
    expect_ok(end_drain(reading ? &pair.requester : &pair.responder));
    buffer_refill(target);
    for (size_t i = 0; i < COUNT; i++)
        expect_equal(next_completion(&pair.requester, QUEUE_SEND).id, i);
    expect_idle(&pair.requester);
    expect_intact(target);
}

const struct conformance_case teardown_cases[] = {
    PLAIN_CASE(client_disconnects),
    PLAIN_CASE(server_disconnects),
    PLAIN_CASE(both_disconnect),
    CASE(completed_send_outlives_its_sender, ON_SEND | ON_WRITE_IMM, IN_BOTH),
    PLAIN_CASE(reset_ends_the_connection),
    CASE(destroy_drops_pending_work, 0, IN_BOTH),
    PLAIN_CASE(destroy_drops_undelivered_events),
    CASE(bare_peer_destroyed, ON_TRANSFERS, .needs = RP_CAP_CONNECT_ENDPOINT),
    CASE(default_retries_run_out, .needs = RP_CAP_CONNECT_ENDPOINT),
    CASE(bare_peer_killed, ON_TRANSFERS, .needs = RP_CAP_CONNECT_ENDPOINT),
    CASE(connected_peer_killed, 0, IN_BOTH),
    PLAIN_CASE(killed_peer_wakes_an_idle_server),
    PLAIN_CASE(killed_listener_frees_its_port),
    CASE(drain_leaves_every_completion, 0, IN_BOTH),
    PLAIN_CASE(drain_before_connecting),
    CASE(drain_stops_the_data, ON_TRANSFERS, IN_BOTH),
    {0},
};
