/* Making connections, and each way in which that fails. */
#include "conformance.h"

#define BLOCKING ((rp_conn_attr){0})
#define NONBLOCKING ((rp_conn_attr){.flags = RP_CONN_NONBLOCK})

/* An unconnected pair whose responder listens. */
struct meeting {
    struct pair pair;
    rp_listener *listener;
    char address[RP_ADDRESS_MAX];
};

static struct meeting meeting_create(const struct variant *variant, bool listen_here)
{
    struct meeting meeting = {
        .pair = PAIR(variant, .unconnected = true, .responder_here = listen_here)};
    meeting.listener = side_listen(meeting.pair.responder.side, meeting.address);
    return meeting;
}

static rp_request *ask(const struct meeting *meeting, rp_conn_attr attr, rp_conn_info *info)
{
    attr.flags |= RP_CONN_NONBLOCK;
    expect_ok(end_connect(&meeting->pair.requester, meeting->address, attr));
    return side_take_request(meeting->pair.responder.side, meeting->listener, info);
}

static void expect_connects(const struct meeting *meeting)
{
    const struct pair *pair = &meeting->pair;
    expect_ok(end_accept(&pair->responder, ask(meeting, BLOCKING, NULL), BLOCKING));
    expect_event(pair->requester.side, RP_EVENT_CONNECTED);
    expect_works(pair, 0, SMALL);
}

/* Where a quirk lets a failed attempt take its QP with it, the case goes on with a new one. */
static void expect_reusable(struct end *end)
{
    expect_state(end, RP_QP_INIT);
    if (end_query(end).state == RP_QP_ERROR)
        *end = end_create(end->side, end->pd, (rp_qp_attr){0});
}

static rp_conn_info expect_connect_fails(struct end *end, rp_status status)
{
    const rp_event event = expect_event(end->side, RP_EVENT_CONNECT_FAILED);
    expect(event.qp == end->qp && event.text[0] != '\0');
    compare_result(HERE, "connection", rp_status_name(event.status), rp_status_name(status));
    const rp_conn_info info = end_connection(end);
    expect(info.state == RP_CONN_FAILED && info.status == event.status);
    expect_reusable(end);
    return info;
}

struct accept_call {
    rp_listener *listener;
    rp_qp *qp; /* null: reject */
};

static int answer_one(void *args)
{
    const struct accept_call *call = args;
    rp_request *request = side_take_request(side_here(), call->listener, NULL);
    return call->qp != NULL ? rp_accept(request, call->qp, NULL) : rp_reject(request, "no", 2);
}

static rp_status connect_blocking(const struct meeting *meeting, bool accepted)
{
    struct accept_call call = {meeting->listener, accepted ? meeting->pair.responder.qp : NULL};
    side_start(side_peer(), answer_one, &call, sizeof call);
    const rp_status status = rp_connect(meeting->pair.requester.qp, meeting->address, NULL);
    expect_ok(side_finish(side_peer(), &call, sizeof call));
    return status;
}

static void blocking(const struct variant *variant)
{
    const struct meeting meeting = meeting_create(variant, false);
    const struct pair *pair = &meeting.pair;
    expect_equal(end_connection(&pair->requester).state, RP_CONN_IDLE);
    const struct work work = pair_prepare(pair, 1, 0, PAIR_SIZE);
    expect_ok(connect_blocking(&meeting, true));
    post_send(&pair->requester, work);
    expect_done(pair, 1, 0, PAIR_SIZE);
    expect_no_event(side_here());
    expect_no_event(side_peer());
}

static void event_driven(const struct variant *variant)
{
    const struct meeting meeting = meeting_create(variant, true);
    const struct end *server = &meeting.pair.responder;
    const int fd = rp_listener_fd(meeting.listener);
    rp_request *request;
    expect_status(rp_listener_wait(meeting.listener, &request, 0), RP_ERR_AGAIN);
    expect_status(rp_listener_wait(meeting.listener, &request, 1), RP_ERR_TIMEOUT);
    expect(!is_readable(fd, 0));
    expect_ok(end_connect(&meeting.pair.requester, meeting.address, NONBLOCKING));
    expect(is_readable(fd, PATIENCE_MS));
    expect_equal(end_connection(&meeting.pair.requester).state, RP_CONN_CONNECTING);
    expect_ok(rp_listener_wait(meeting.listener, &request, 0));
    expect(!is_readable(fd, 0));
    expect_ok(end_accept(server, request, NONBLOCKING));
    expect(is_readable(rp_event_queue_fd(rp_device_events(side_here()->device)), PATIENCE_MS));
    const rp_event event = expect_event(side_here(), RP_EVENT_CONNECTED);
    expect(event.qp == server->qp && event.event_class == RP_CLASS_CONNECTION);
    expect_event(side_peer(), RP_EVENT_CONNECTED);
    expect_works(&meeting.pair, 0, SMALL);
}

static void expect_peer(const struct end *end, const struct end *peer)
{
    const uint32_t qp_num = end_query(end).peer.qp_num;
    if (compare_result(HERE, "peer", qp_num != 0 ? "known" : "unknown", "known"))
        expect_equal(qp_num, peer->info.local.qp_num);
}

static void both_ends_agree(const struct variant *variant)
{
    const struct meeting meeting = meeting_create(variant, true);
    const struct pair *pair = &meeting.pair;
    char address[RP_ADDRESS_MAX];
    test_address(address, rp_listener_port(meeting.listener));
    expect(rp_listener_port(meeting.listener) != 0 && strcmp(address, meeting.address) == 0);
    expect_connects(&meeting);
    const rp_conn_info client = end_connection(&pair->requester);
    const rp_conn_info server = end_connection(&pair->responder);
    expect(client.state == RP_CONN_CONNECTED && server.state == RP_CONN_CONNECTED);
    expect(strcmp(client.peer_address, address) == 0);
    expect(strcmp(server.local_address, address) == 0);
    expect(strcmp(client.local_address, server.peer_address) == 0);
    expect_equal(end_query(&pair->requester).state, RP_QP_RTS);
    expect_peer(&pair->requester, &pair->responder);
    expect_peer(&pair->responder, &pair->requester);
}

static void acceptor_sends_first(const struct variant *variant)
{
    const struct meeting meeting = meeting_create(variant, true);
    const struct pair *pair = &meeting.pair;
    post_receive(&pair->requester, 1, buffer_sge(&pair->local, 0, SMALL));
    expect_ok(end_accept(&pair->responder, ask(&meeting, BLOCKING, NULL), BLOCKING));
    post_send(&pair->responder, work_create(1, RP_OP_SEND, buffer_sge(&pair->remote, 0, SMALL)));
    expect_sent(&pair->responder, 1, RP_WC_SUCCESS);
    expect_received(&pair->requester, 1, RP_WC_SUCCESS);
}

static rp_conn_attr with_data(uint32_t length)
{
    static uint8_t data[RP_ACCEPT_DATA_MAX + 1];
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (uint8_t)(i + 1);
    return (rp_conn_attr){.private_data = data, .private_data_length = length};
}

static void expect_data(rp_conn_info info, uint32_t length)
{
    for (size_t i = 0; i < sizeof info.private_data; i++)
        expect_equal(info.private_data[i], i < length ? i + 1 : 0);
}

static void private_data(const struct variant *variant)
{
    const uint32_t lengths[][2] = {{RP_CONNECT_DATA_MAX, RP_ACCEPT_DATA_MAX}, {3, 5}, {0, 0}};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        const struct meeting meeting = meeting_create(variant, true);
        rp_conn_info info;
        rp_request *request = ask(&meeting, with_data(lengths[i][0]), &info);
        expect_ok(end_accept(&meeting.pair.responder, request, with_data(lengths[i][1])));
        expect_event(side_peer(), RP_EVENT_CONNECTED);
        expect_data(info, lengths[i][0]);
        expect_data(end_connection(&meeting.pair.requester), lengths[i][1]);
    }
}

static void private_data_too_long(const struct variant *variant)
{
    struct meeting meeting = meeting_create(variant, true);
    struct pair *pair = &meeting.pair;
    expect_status(
        end_connect(&pair->requester, meeting.address, with_data(RP_CONNECT_DATA_MAX + 1)),
        RP_ERR_LIMIT);
    expect_mention("56");
    expect_status(end_accept(&pair->responder, ask(&meeting, BLOCKING, NULL),
                             with_data(RP_ACCEPT_DATA_MAX + 1)),
                  RP_ERR_LIMIT);
    expect_connect_fails(&pair->requester, RP_ERR_REJECTED);
    expect_status(
        rp_reject(ask(&meeting, BLOCKING, NULL), with_data(0).private_data, RP_REJECT_DATA_MAX + 1),
        RP_ERR_LIMIT);
    expect_connect_fails(&pair->requester, RP_ERR_REJECTED);
    expect_connects(&meeting);
}

static void rejected_with_data(const struct variant *variant)
{
    struct meeting meeting = meeting_create(variant, false);
    expect_ok(side_reject(side_peer(), ask(&meeting, BLOCKING, NULL), with_data(0).private_data,
                          RP_REJECT_DATA_MAX));
    expect_data(expect_connect_fails(&meeting.pair.requester, RP_ERR_REJECTED), RP_REJECT_DATA_MAX);
    expect_status(connect_blocking(&meeting, false), RP_ERR_REJECTED);
    expect_reusable(&meeting.pair.requester);
    expect_connects(&meeting);
}

static void refused_keeps_receives(const struct variant *variant)
{
    struct meeting meeting = meeting_create(variant, false);
    struct pair *pair = &meeting.pair;
    char vacant[RP_ADDRESS_MAX];
    expect_ok(side_release(side_peer(), side_listen(side_peer(), vacant)));
    post_receive(&pair->requester, 7, buffer_sge(&pair->local, KIB, SMALL));
    expect_status(end_connect(&pair->requester, vacant, BLOCKING), RP_ERR_REFUSED);
    expect_mention(vacant);
    if (end_connect(&pair->requester, vacant, NONBLOCKING) != RP_ERR_REFUSED)
        expect_connect_fails(&pair->requester, RP_ERR_REFUSED);
    expect_connects(&meeting);
    post_send(&pair->responder, work_create(1, RP_OP_SEND, buffer_sge(&pair->remote, 0, SMALL)));
    expect_received(&pair->requester, 7, RP_WC_SUCCESS);
}

static void times_out(const struct variant *variant)
{
    struct meeting meeting = meeting_create(variant, false);
    struct end *client = &meeting.pair.requester;
    const int64_t start = now_ms();
    expect_status(end_connect(client, meeting.address, (rp_conn_attr){.timeout_ms = 30}),
                  RP_ERR_TIMEOUT);
    expect_mention(meeting.address);
    expect(now_ms() - start >= 30);
    expect_reusable(client);
    expect_ok(end_connect(client, meeting.address,
                          (rp_conn_attr){.flags = RP_CONN_NONBLOCK, .timeout_ms = 30}));
    expect_connect_fails(client, RP_ERR_TIMEOUT);
    meeting.listener = side_listen(side_peer(), meeting.address);
    expect_connects(&meeting);
}

static void cancelled_before_the_answer(const struct variant *variant)
{
    struct meeting meeting = meeting_create(variant, true);
    rp_request *request = ask(&meeting, BLOCKING, NULL);
    expect_ok(end_disconnect(&meeting.pair.requester));
    expect_connect_fails(&meeting.pair.requester, RP_ERR_CANCELED);
    if (!expect_status(end_accept(&meeting.pair.responder, request, BLOCKING), RP_ERR_DISCONNECTED))
        expect_state(&meeting.pair.responder, RP_QP_ERROR);
}

static void port_in_use(const struct variant *variant)
{
    need_local_peers();
    const struct meeting meeting = meeting_create(variant, false);
    rp_listener *listener;
    expect_status(rp_listen(side_here()->device, meeting.address, NULL, &listener),
                  RP_ERR_ADDRESS_IN_USE);
    expect_mention(meeting.address);
    expect_ok(side_release(side_peer(), meeting.listener));
    expect_ok(rp_listen(side_here()->device, meeting.address, NULL, &listener));
    keep(KEPT_LISTENER, listener);
}

static void malformed_addresses(const struct variant *variant)
{
    (void)variant;
    static const char *const addresses[] = {"",      "0",      "0:",     "0:65536", "0:-1",
                                            "0:12x", "[::1:7", "[::1]7", "::1:7"};
    const struct end end = end_create(side_here(), NULL, (rp_qp_attr){0});
    for (size_t i = 0; i < COUNT_OF(addresses); i++) {
        rp_listener *listener;
        suite_step("\"%s\"", addresses[i]);
        expect_status(rp_listen(side_here()->device, addresses[i], NULL, &listener),
                      RP_ERR_BAD_ADDRESS);
        expect_status(rp_connect(end.qp, addresses[i], NULL), RP_ERR_BAD_ADDRESS);
        expect_mention(addresses[i]);
    }
}

static struct meeting listen_with(const struct variant *variant, const char *address,
                                  uint32_t backlog)
{
    const rp_listen_attr attr = {.size = sizeof attr, .backlog = backlog};
    struct meeting meeting = {.pair = PAIR(variant, .unconnected = true, .responder_here = true)};
    expect_ok(rp_listen(side_here()->device, address, &attr, &meeting.listener));
    keep(KEPT_LISTENER, meeting.listener);
    test_address(meeting.address, rp_listener_port(meeting.listener));
    return meeting;
}

static void listens_everywhere(const struct variant *variant)
{
    const struct meeting empty = listen_with(variant, ":0", 0);
    const struct meeting star = listen_with(variant, "*:0", 0);
    expect_connects(&empty);
    expect_connects(&star);
}

static void backlog_is_a_limit(const struct variant *variant)
{
    char address[RP_ADDRESS_MAX];
    test_address(address, 0);
    const struct meeting meeting = listen_with(variant, address, 1);
    const struct end late = end_create(side_peer(), NULL, (rp_qp_attr){0});
    expect_ok(end_connect(&meeting.pair.requester, meeting.address, NONBLOCKING));
    expect(is_readable(rp_listener_fd(meeting.listener), PATIENCE_MS));
    expect_status(end_connect(&late, meeting.address, BLOCKING), RP_ERR_REJECTED);
    expect_ok(end_accept(&meeting.pair.responder,
                         side_take_request(side_here(), meeting.listener, NULL), BLOCKING));
}

static void closing_listener_rejects_the_waiting(const struct variant *variant)
{
    const struct meeting meeting = meeting_create(variant, true);
    struct end waiting = end_create(side_peer(), NULL, (rp_qp_attr){0});
    rp_request *taken = ask(&meeting, BLOCKING, NULL);
    expect_ok(end_connect(&waiting, meeting.address, NONBLOCKING));
    expect(is_readable(rp_listener_fd(meeting.listener), PATIENCE_MS));
    expect_ok(side_release(side_here(), meeting.listener));
    expect_connect_fails(&waiting, RP_ERR_REJECTED);
    expect_ok(end_accept(&meeting.pair.responder, taken, BLOCKING));
    expect_event(side_peer(), RP_EVENT_CONNECTED);
    expect_works(&meeting.pair, 0, SMALL);
}

static void wrong_states(const struct variant *variant)
{
    struct meeting meeting = meeting_create(variant, true);
    const struct pair connected = PAIR(variant, .responder_here = true);
    expect_status(end_disconnect(&meeting.pair.requester), RP_ERR_STATE);
    expect_status(end_connect(&connected.requester, meeting.address, BLOCKING), RP_ERR_STATE);
    rp_request *request = ask(&meeting, BLOCKING, NULL);
    expect_status(end_connect(&meeting.pair.requester, meeting.address, BLOCKING), RP_ERR_STATE);
    expect_status(end_accept(&connected.responder, request, BLOCKING), RP_ERR_STATE);
    expect_connect_fails(&meeting.pair.requester, RP_ERR_REJECTED);
    expect_works(&connected, 0, SMALL);
}

/* Private data tells the requests apart, and they are answered out of order. */
static void many_at_once(const struct variant *variant)
{
    struct pair pairs[6];
    rp_request *requests[COUNT_OF(pairs)];
    char address[RP_ADDRESS_MAX];
    rp_listener *listener = side_listen(side_here(), address);
    for (uint8_t i = 0; i < (uint8_t)COUNT_OF(pairs); i++) {
        const rp_conn_attr attr = {
            .flags = RP_CONN_NONBLOCK, .private_data = &i, .private_data_length = 1};
        pairs[i] = PAIR(variant, .unconnected = true, .responder_here = true);
        expect_ok(end_connect(&pairs[i].requester, address, attr));
    }
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        rp_conn_info info;
        rp_request *request = side_take_request(side_here(), listener, &info);
        expect(info.private_data[0] < COUNT_OF(pairs));
        requests[info.private_data[0]] = request;
    }
    for (size_t i = COUNT_OF(pairs); i-- > 0;) {
        expect_ok(end_accept(&pairs[i].responder, requests[i], BLOCKING));
        expect(expect_event(side_peer(), RP_EVENT_CONNECTED).qp == pairs[i].requester.qp);
        expect_works(&pairs[i], 0, SMALL);
    }
}

static void within_one_process(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .peer = side_here(), .managed = true);
    expect_works(&pair, 0, PAIR_SIZE);
}

static void endpoints_as_text(const struct variant *variant)
{
    const struct pair pair = PAIR(variant, .unconnected = true);
    char text[RP_ENDPOINT_TEXT_MAX];
    rp_endpoint parsed;
    expect_ok(rp_endpoint_format(&pair.responder.info.local, text));
    expect(strcspn(text, " \t\n") == strlen(text));
    expect_ok(rp_endpoint_parse(text, &parsed));
    expect_ok(rp_connect_endpoint(pair.requester.qp, &parsed));
    expect_status(rp_connect_endpoint(pair.requester.qp, &parsed), RP_ERR_STATE);
    end_aim(&pair.responder, &pair.requester);
    expect_works(&pair, 0, SMALL);
    expect_status(rp_endpoint_parse("nonsense", &parsed), RP_ERR_BAD_ADDRESS);
}

const struct conformance_case connection_cases[] = {
    CASE(blocking, ON_EACH_PATH, IN_BOTH),
    PLAIN_CASE(event_driven),
    PLAIN_CASE(both_ends_agree),
    PLAIN_CASE(acceptor_sends_first),
    PLAIN_CASE(private_data),
    PLAIN_CASE(private_data_too_long),
    PLAIN_CASE(rejected_with_data),
    PLAIN_CASE(refused_keeps_receives),
    PLAIN_CASE(times_out),
    PLAIN_CASE(cancelled_before_the_answer),
    PLAIN_CASE(port_in_use),
    PLAIN_CASE(malformed_addresses),
    PLAIN_CASE(listens_everywhere),
    PLAIN_CASE(backlog_is_a_limit),
    PLAIN_CASE(closing_listener_rejects_the_waiting),
    PLAIN_CASE(wrong_states),
    PLAIN_CASE(many_at_once),
    PLAIN_CASE(within_one_process),
    CASE(endpoints_as_text, .needs = RP_CAP_CONNECT_ENDPOINT),
    {0},
};
