/* Peers that break the protocol or claim a channel that is not theirs. The test plays them from
 * inside one end of a real channel, or with a bare QP. */
#include <string.h>

#include "msg/progress.h"
#include "party.h"

struct lie {
    const char *complaint;
    struct rp__control frame;
    uint32_t length; /* default: a control frame's */
    uint32_t times;
};

static rp_channel *connect_to_self(struct setup *setup)
{
    rp_channel *other = NULL;
    party_listen(setup);
    expect_ok(rp_channel_connect(me.hub, setup->address, &other, PATIENCE_MS));
    expect_ok(party_accept(setup));
    return other;
}

static void tell(rp_channel *liar, const struct lie *lie)
{
    struct rp__call call = rp__call_enter(me.hub, 0);
    for (uint32_t i = 0; (i == 0 || i < lie->times) && liar->can_post; i++) {
        struct rp__control frame = lie->frame;
        frame.header.controls_seen =
            (uint8_t)(frame.header.controls_seen + liar->conn->controls_seen);
        frame.header.sequence += frame.header.kind == RP__FRAME_DATA ? i : 0;
        frame = rp__control_swap(frame);
        const rp_sge sge = {(uintptr_t)&frame, lie->length != 0 ? lie->length : sizeof frame, 0};
        rp__frames_post(liar, &(rp_send_wr){.sges = &sge, .sge_count = 1, .flags = RP_SEND_INLINE});
    }
    rp__call_leave(&call);
}

static void lies_fail_the_channel(const void *unused)
{
    static const struct lie lies[] = {
        {"wrong size", {.header.kind = RP__FRAME_DATA}, .length = 15},
        {"wrong size", {.header.kind = RP__FRAME_NOOP}, .length = 16},
        {"unknown kind", {.header.kind = 200}, .length = 0},
        {"out of order", {.header = {.kind = RP__FRAME_NOOP, .sequence = 1}}, .length = 0},
        {"never sent", {.header = {.kind = RP__FRAME_NOOP, .consumed = 1}}, .length = 0},
        {"never sent", {.header = {.kind = RP__FRAME_NOOP, .controls_seen = 9}}, .length = 0},
        {"do not add up", {.header = {.kind = RP__FRAME_DATA, .remaining = 3}}, .length = 20},
        {"do not add up", {.header = {.kind = RP__FRAME_DATA, .remaining = 5}}, .length = 20},
        {"a batch", {.header = {.kind = RP__FRAME_BATCH}}, .length = 16},
        {"a batch", {.header = {.kind = RP__FRAME_BATCH, .remaining = 3}}, .length = 19},
        {"a batch",
         {.header = {.kind = RP__FRAME_BATCH, .remaining = 4}, .offer = 3},
         .length = 20},
        {"without a credit", {.header.kind = RP__FRAME_DATA}, .length = 16, .times = 3},
        {"does not fit", {.header.kind = RP__FRAME_OFFER}, .length = 0},
        {"does not fit",
         {.header = {.kind = RP__FRAME_OFFER, .remaining = RP_MESSAGE_MAX + 1},
          .length = RP__SEGMENT_MAX},
         .length = 0},
    };
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(lies); i++) {
        suite_step("lie %zu", i);
        rp_channel *liar = connect_to_self(&(struct setup){.attr.window = 2});
        tell(liar, &lies[i]);
        expect(strstr(await_event(RP_HUB_CHANNEL_FAILED).text, lies[i].complaint) != NULL);
        expect_status(rp_channel_send(me.channel, "x", 1, 0), RP_ERR_PROTOCOL);
        /* The other end is told at its first attempt, long before its deadline. */
        expect_status(rp_channel_peek(liar, PATIENCE_MS), RP_ERR_UNREACHABLE);
        expect_mention("no longer knows");
        rp_channel_close(liar, 0);
        leave_alone();
    }
}

/* Returns the refusal, or RP__REFUSAL_NONE if the request was accepted. */
static enum rp__refusal request_connection(const char *address,
                                           const uint8_t hello[RP_CONNECT_DATA_MAX])
{
    rp_device *device = side_here()->device;
    rp_pd *pd = NULL;
    rp_cq *cq = NULL;
    rp_qp *qp = NULL;
    expect_ok(rp_pd_create(device, &pd));
    expect_ok(rp_cq_create(device, NULL, &cq));
    expect_ok(rp_qp_create(pd, &(rp_qp_attr){.size = sizeof(rp_qp_attr), .send_cq = cq}, &qp));
    keep(KEPT_PD, pd);
    keep(KEPT_CQ, cq);
    keep(KEPT_QP, qp);
    const rp_conn_attr attr = {sizeof attr, 0, hello, RP_CONNECT_DATA_MAX, PATIENCE_MS};
    const rp_status status = rp_connect(qp, address, &attr);
    if (status == RP_OK)
        return RP__REFUSAL_NONE;
    rp_conn_info info = {.size = sizeof info};
    struct rp__hello answer;
    expect_status(status, RP_ERR_REJECTED);
    expect_ok(rp_conn_query(qp, &info));
    expect(rp__hello_decode(info.private_data, &answer) && answer.kind == RP__HELLO_REFUSE);
    return (enum rp__refusal)answer.refusal;
}

static void resuming_needs_proof(const void *unused)
{
    (void)unused;
    struct setup setup = {0};
    rp_channel *owner = connect_to_self(&setup);
    uint8_t hello[RP_CONNECT_DATA_MAX] = {0};
    expect_equal(request_connection(setup.address, hello), RP__REFUSAL_VERSION);

    uint8_t genuine[RP_CONNECT_DATA_MAX];
    uint8_t reflected[RP_CONNECT_DATA_MAX];
    uint8_t opening[RP_CONNECT_DATA_MAX];
    struct rp__call call = rp__call_enter(me.hub, 0);
    rp__channel_write_hello(owner, RP__HELLO_RESUME, owner->route.dial_epoch + 1, genuine);
    rp__channel_write_hello(me.channel, RP__HELLO_RESUME, 100, reflected);
    rp__channel_write_hello(owner, RP__HELLO_OPEN, 100, opening);
    rp__call_leave(&call);
    expect_equal(request_connection(setup.address, reflected), RP__REFUSAL_UNKNOWN);
    expect_equal(request_connection(setup.address, opening), RP__REFUSAL_STALE);
    const size_t forged[] = {
        offsetof(struct rp__hello, proof), offsetof(struct rp__hello, epoch) + 1,
        offsetof(struct rp__hello, received), offsetof(struct rp__hello, id) + 1};
    for (size_t i = 0; i < COUNT_OF(forged); i++) {
        memcpy(hello, genuine, sizeof hello);
        hello[forged[i]] ^= 1;
        expect_equal(request_connection(setup.address, hello), RP__REFUSAL_UNKNOWN);
    }
    expect(my_info().state == RP_CHANNEL_UP && my_info().resumes == 0);

    /* What the owner says when it resumes is of no use a second time. */
    cut_path(NULL);
    send_parcel(&(struct parcel){.length = 1});
    await_event(RP_HUB_PATH_UP);
    await_event(RP_HUB_PATH_UP);
    expect_equal(request_connection(setup.address, genuine), RP__REFUSAL_STALE);
    expect_equal(my_info().resumes, 1);
    expect_equal(rp_channel_peek(owner, PATIENCE_MS), 1);
    expect_ok(rp_channel_close(owner, PATIENCE_MS));
    party_leave(NULL);
}

static void listener_must_prove_itself(const void *unused)
{
    (void)unused;
    rp_device *device = side_here()->device;
    rp_listener *listener = NULL;
    rp_request *request = NULL;
    rp_pd *pd = NULL;
    rp_cq *cq = NULL;
    rp_qp *qp = NULL;
    struct setup setup = {0};
    test_address(setup.address, 0);
    expect_ok(rp_listen(device, setup.address, NULL, &listener));
    expect_ok(rp_pd_create(device, &pd));
    expect_ok(rp_cq_create(device, NULL, &cq));
    expect_ok(rp_qp_create(pd, &(rp_qp_attr){.size = sizeof(rp_qp_attr), .send_cq = cq}, &qp));
    keep(KEPT_LISTENER, listener);
    keep(KEPT_PD, pd);
    keep(KEPT_CQ, cq);
    keep(KEPT_QP, qp);

    expect_ok(party_open(&setup));
    expect_ok(rp_channel_connect(me.hub, rp_listener_address(listener), &me.channel, 0));
    expect_ok(rp_listener_wait(listener, &request, PATIENCE_MS));
    expect_ok(
        rp_accept(request, qp, &(rp_conn_attr){sizeof(rp_conn_attr), .flags = RP_CONN_NONBLOCK}));
    expect_status(rp_channel_send(me.channel, "x", 1, PATIENCE_MS), RP_ERR_PROTOCOL);
    rp_channel *unanswered = NULL;
    expect_status(rp_channel_connect(me.hub, rp_listener_address(listener), &unanswered, 20),
                  RP_ERR_TIMEOUT);
    leave_alone();
}

static int visit_briefly(void *args)
{
    expect_ok(party_connect(args));
    send_parcel(&(struct parcel){.length = 9});
    rp_channel_close(me.channel, 0);
    me.channel = NULL;
    return party_leave(NULL);
}

/* The visitor's frames and its departure can all be waiting before the news of its arrival. */
static void brief_visitors_leave_nothing_behind(const void *unused)
{
    (void)unused;
    struct side *peer = side_spawn();
    struct setup setup = {0};
    party_listen(&setup);
    for (uint32_t i = 0; i < rounds(30); i++) {
        expect_ok(SIDE_CALL(peer, party_open, &setup));
        SIDE_CALL(peer, visit_briefly, &setup);
    }
    shorten_failover(scaled_ms(300));
    for (const int64_t deadline = now_ms() + PATIENCE_MS; !dump_says("channels 0 of");) {
        expect(now_ms() < deadline);
        if (rp_channel_accept(me.acceptor, &me.channel, 5) == RP_OK)
            rp_channel_close(me.channel, 0);
    }
    me.channel = NULL;
    party_leave(NULL);
}

/* The reference vectors of SipHash-2-4, for the key and the message 00 01 02 ... */
static void siphash_is_standard(const void *unused)
{
    (void)unused;
    uint8_t bytes[16];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)i;
    expect_equal(rp__siphash(bytes, bytes, 0), UINT64_C(0x726fdb47dd0e0e31));
    expect_equal(rp__siphash(bytes, bytes, 1), UINT64_C(0x93f5f5799a932462));
}

void add_protocol_cases(void)
{
    CASE("protocol", lies_fail_the_channel);
    CASE("protocol", resuming_needs_proof);
    CASE("protocol", listener_must_prove_itself);
    CASE("protocol", brief_visitors_leave_nothing_behind);
    CASE("protocol", siphash_is_standard);
}
