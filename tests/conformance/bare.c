/* Connections for a QP that the caller moves, made by another QP that stands in for it. */
#include "conformance.h"

#define OFFERED                                                                 \
    {                                                                           \
        .reads_in_flight = 2, .reads_issued = 1, .retries = 5, .rnr_retries = 4 \
    }

static const rp_conn_attr nonblocking = {.flags = RP_CONN_NONBLOCK};

struct stand_in_call {
    rp_qp *qp;
    uint32_t qp_num;
    rp_conn_terms terms;
};

static int run_stand_in(void *args)
{
    const struct stand_in_call *call = args;
    return rp_conn_stand_in(call->qp, call->qp_num);
}

static int run_move(void *args)
{
    const struct stand_in_call *call = args;
    const rp_qp_change change = {.size = sizeof change,
                                 .tuning.first_psn = RP_PSN(call->terms.first_psn)};
    const rp_status status = rp_qp_modify(call->qp, RP_QP_INIT, &change);
    return status == RP_OK ? rp_connect_endpoint(call->qp, &call->terms.peer) : status;
}

static struct end stand_in_for(const struct end *end)
{
    const struct end stand_in = end_create(
        end->side, end->pd, (rp_qp_attr){.send_depth = 1, .recv_depth = 1, .tuning = OFFERED});
    struct stand_in_call call = {.qp = stand_in.qp, .qp_num = end->info.local.qp_num};
    expect_ok(SIDE_CALL(end->side, run_stand_in, &call));
    return stand_in;
}

static void move(const struct end *end, const rp_conn_terms *terms, const struct end *peer)
{
    struct stand_in_call call = {.qp = end->qp, .terms = *terms};
    expect_equal(terms->peer.qp_num, peer->info.local.qp_num);
    expect_state(end, RP_QP_INIT);
    expect_ok(SIDE_CALL(end->side, run_move, &call));
}

static void expect_both_ways(const struct pair *pair)
{
    expect_works(pair, 0, PAIR_SIZE);
    post_receive(&pair->requester, 2, buffer_sge(&pair->local, 0, SMALL));
    post_send(&pair->responder, work_create(2, RP_OP_SEND, buffer_sge(&pair->remote, 0, SMALL)));
    expect_sent(&pair->responder, 2, RP_WC_SUCCESS);
    expect_received(&pair->requester, 2, RP_WC_SUCCESS);
}

static void check(const struct variant *variant, bool client_moves, bool server_moves)
{
    const struct pair pair = PAIR(variant, .requester.tuning = OFFERED, .unconnected = true);
    const struct end client = client_moves ? stand_in_for(&pair.requester) : pair.requester;
    const struct end server = server_moves ? stand_in_for(&pair.responder) : pair.responder;
    char address[RP_ADDRESS_MAX];
    rp_conn_info asked;
    rp_listener *listener = side_listen(server.side, address);
    expect_ok(end_connect(&client, address, nonblocking));
    expect_status(rp_conn_confirm(client.qp), RP_ERR_STATE);
    rp_request *request = side_take_request(server.side, listener, &asked);
    expect_equal(asked.terms.reads_in_flight, 2);
    expect_equal(asked.terms.reads_issued, 1);
    expect_equal(asked.terms.retries, 5);
    expect_equal(asked.terms.rnr_retries, 4);
    if (server_moves)
        move(&pair.responder, &asked.terms, &pair.requester);
    expect_ok(end_accept(&server, request, nonblocking));
    expect_event(client.side, RP_EVENT_CONNECTED);
    if (client_moves) {
        const rp_conn_terms terms = end_connection(&client).terms;
        expect_no_event(server.side);
        move(&pair.requester, &terms, &pair.responder);
        expect_ok(rp_conn_confirm(client.qp));
        expect_ok(rp_conn_confirm(client.qp));
        expect_status(end_modify(&client, RP_QP_INIT, NULL, NULL), RP_ERR_STATE);
    }
    expect_event(server.side, RP_EVENT_CONNECTED);
    expect_both_ways(&pair);

    expect_ok(end_disconnect(&client));
    expect_event(client.side, RP_EVENT_DISCONNECTED);
    expect_event(server.side, RP_EVENT_DISCONNECTED);
    expect_state(&pair.requester, client_moves ? RP_QP_RTS : RP_QP_ERROR);
    expect_state(&pair.responder, server_moves ? RP_QP_RTS : RP_QP_ERROR);
    expect_state(client_moves ? &client : &server, RP_QP_INIT);
}

static void both_sides_move_their_qps(const struct variant *variant)
{
    check(variant, true, true);
}

static void only_the_client_does(const struct variant *variant)
{
    check(variant, true, false);
}

static void only_the_server_does(const struct variant *variant)
{
    check(variant, false, true);
}

static void giving_up_before_confirming_fails_the_accept(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .unconnected = true);
    const struct end client = stand_in_for(&pair.requester);
    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(pair.responder.side, address);
    expect_ok(end_connect(&client, address, nonblocking));
    expect_ok(end_accept(&pair.responder, side_take_request(pair.responder.side, listener, NULL),
                         nonblocking));
    expect_event(client.side, RP_EVENT_CONNECTED);
    expect_ok(end_disconnect(&client));
    expect_event(client.side, RP_EVENT_DISCONNECTED);
    expect_event(pair.responder.side, RP_EVENT_CONNECT_FAILED);
}

#define NEEDS (RP_CAP_CONNECT_FOR | RP_CAP_EXACT)

const struct conformance_case stand_in_cases[] = {
    CASE(both_sides_move_their_qps, .opcodes = ON_SEND | ON_READ, .needs = NEEDS),
    CASE(only_the_client_does, .needs = NEEDS),
    CASE(only_the_server_does, .needs = NEEDS),
    CASE(giving_up_before_confirming_fails_the_accept, .needs = NEEDS),
    {0},
};
