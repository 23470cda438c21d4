/* A connection's whole life on each adapter: connecting, traffic, failure, draining and closing. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters.h"

#define IN_CQE 4U /* short enough for mlx5 to deliver inside the CQE */
#define UNMAPPED_ADDRESS 0x1000U
#define MAX_CHANNELS 3
#define LARGE_CHANNEL_MESSAGE (300 * KIB)

/* The completion must be there already, as it is after a drain. */
static void expect_flushed(const struct end *end, rp_cq *cq, uint64_t id)
{
    rp_wc wc;
    suite_step("taking the flush of request %u", (unsigned)id);
    expect_equal(side_wait(end->side, cq, &wc, 0), 1);
    expect_equal(wc.id, id);
    expect_equal(wc.status, RP_WC_FLUSH_ERR);
}

static void post_both_kinds(const struct end *end, const struct buffer *buffer, uint64_t id)
{
    post_send(end, work_create(id, RP_OP_SEND, buffer_sge(buffer, 0, SMALL)));
    post_receive(end, id, buffer_sge(buffer, SMALL, SMALL));
}

/* For a QP that has failed with one receive pending, of id 1. Work that is posted later must be
 * flushed as well, both by a drain and without one. */
static void expect_everything_flushes(const struct end *end, const struct buffer *buffer)
{
    suite_step("posting to a failed QP, and draining it");
    post_both_kinds(end, buffer, 2);
    expect_ok(end_drain(end));
    expect_flushed(end, end->recv_cq, 1);
    expect_flushed(end, end->recv_cq, 2);
    expect_flushed(end, end->send_cq, 2);
    suite_step("posting to a drained QP");
    post_both_kinds(end, buffer, 3);
    expect_sent(end, 3, RP_WC_FLUSH_ERR);
    expect_received(end, 3, RP_WC_FLUSH_ERR);
    expect_ok(end_drain(end));
    expect_idle(end);
    expect_equal(end_query(end).state, RP_QP_ERROR);
}

static void post_last_receives(const struct pair *pair)
{
    post_receive(&pair->requester, 1, buffer_sge(&pair->local, 0, SMALL));
    post_receive(&pair->responder, 1, buffer_sge(&pair->remote, 0, SMALL));
}

static void fail_with_a_wrong_rkey(struct pair *pair)
{
    suite_step("a read with a wrong key");
    pair->opcode = RP_OP_READ;
    struct work read = pair_work(pair, 9, 0, SMALL);
    read.wr.rkey ^= 0x55;
    post_send(&pair->requester, read);
    expect_sent(&pair->requester, 9, RP_WC_REM_ACCESS_ERR);
}

/* With RP_QP_SIGNAL_ALL, mlx5 delivers short reads in the CQE too. */
static void live_and_fail(enum memory_kind kind)
{
    static const rp_opcode opcodes[] = {RP_OP_SEND, RP_OP_WRITE, RP_OP_READ};
    struct pair pair = pair_connected(kind, (rp_qp_attr){.flags = RP_QP_SIGNAL_ALL});
    expect_equal(end_query(&pair.requester).state, RP_QP_RTS);
    for (size_t i = 0; i < COUNT_OF(opcodes); i++) {
        expect_transfer(&pair, opcodes[i], IN_CQE);
        expect_transfer(&pair, opcodes[i], LONG_MESSAGE);
    }
    post_last_receives(&pair);
    fail_with_a_wrong_rkey(&pair);
    /* The responder has seen no completion, so its provider does not know of the failure yet. */
    expect_everything_flushes(&pair.responder, &pair.remote);
    expect_everything_flushes(&pair.requester, &pair.local);
}

static void in_allocated_memory(void)
{
    live_and_fail(MEMORY_ALLOCATED);
}

static void in_registered_memory(void)
{
    live_and_fail(MEMORY_HEAP);
}

static void in_imported_memory(void)
{
    live_and_fail(MEMORY_IMPORTED);
}

/* With nothing posted, only an async event tells of the failure, and mana cannot be queried. */
static void an_idle_responder_learns_of_its_failure(void)
{
    struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    fail_with_a_wrong_rkey(&pair);
    expect_state(&pair.responder, RP_QP_ERROR);
}

/* On iWARP, a send that overtook its receive on the way through the daemon would be fatal. */
static void a_posted_receive_is_never_overtaken(void)
{
    const struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    for (uint64_t id = 0; id < 50; id++) {
        post_receive(&pair.responder, id, buffer_sge(&pair.remote, 0, SMALL));
        post_send(&pair.requester, work_create(id, RP_OP_SEND, buffer_sge(&pair.local, 0, SMALL)));
        expect_received(&pair.responder, id, RP_WC_SUCCESS);
        expect_sent(&pair.requester, id, RP_WC_SUCCESS);
    }
}

static void ends_with_a_disconnect(void)
{
    struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    expect_transfer(&pair, RP_OP_SEND, IN_CQE);
    post_last_receives(&pair);
    expect_ok(end_disconnect(&pair.requester));
    expect_everything_flushes(&pair.requester, &pair.local);
    await_event(&pair.responder, RP_EVENT_DISCONNECTED);
    expect_equal(end_query(&pair.responder).state, RP_QP_ERROR);
    expect_everything_flushes(&pair.responder, &pair.remote);
}

static void gathers_and_scatters(void)
{
    const uint32_t count = side_here()->info.max_sge;
    const struct pair pair = pair_connected(
        MEMORY_ALLOCATED, (rp_qp_attr){.max_send_sge = count, .max_recv_sge = count});
    struct work send = work_create(1, RP_OP_SEND, (rp_sge){0});
    rp_sge targets[RP_MAX_SGE];
    send.wr.sge_count = count;
    for (size_t i = 0; i < count; i++) {
        send.sges[i] = buffer_sge(&pair.local, i * KIB, 2);
        targets[i] = buffer_sge(&pair.remote, i * SMALL, 2);
    }
    expect_ok(end_post_receive(&pair.responder, 2, targets, count));
    post_send(&pair.requester, send);
    expect_sent(&pair.requester, 1, RP_WC_SUCCESS);
    expect_equal(expect_received(&pair.responder, 2, RP_WC_SUCCESS).length, 2 * count);
    for (size_t i = 0; i < count; i++)
        expect_copied(&pair.remote, i * SMALL, &pair.local, i * KIB, 2);
}

/* The daemon asks for more completions than its client does, and most of these adapters cannot
 * enlarge a CQ to hold them. */
static void a_small_cq_serves_a_deep_queue(void)
{
    enum { DEPTH = 2048 };
    skip_without(RP_CAP_RC);
    const rp_qp_attr attr = {.send_cq = cq_create(side_here(), 4), .send_depth = DEPTH};
    struct pair pair = pair_unconnected(MEMORY_HEAP, (rp_qp_attr){0});
    pair.requester = end_create(side_here(), pair.requester.pd, attr);
    pair.opcode = RP_OP_WRITE;
    pair_connect(&pair);
    for (size_t i = 0; i < DEPTH; i++) {
        struct work write = pair_work(&pair, i, i * 8, 8);
        write.wr.flags = i == DEPTH - 1 ? RP_SEND_SIGNALED : 0;
        post_send(&pair.requester, write);
    }
    expect_sent(&pair.requester, DEPTH - 1, RP_WC_SUCCESS);
    expect_copied(&pair.remote, 0, &pair.local, 0, (size_t)DEPTH * 8);
}

/* Two providers follow the SGE list of such requests without looking at its length. */
static void carries_requests_without_sges(void)
{
    const struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    const rp_send_wr wrs[] = {
        {.id = 1, .opcode = RP_OP_WRITE, .remote_addr = pair.remote.addr, .rkey = pair.remote.rkey},
        {.id = 2, .opcode = RP_OP_SEND},
        {.id = 3,
         .opcode = RP_OP_READ,
         .flags = RP_SEND_SIGNALED,
         .remote_addr = pair.remote.addr,
         .rkey = pair.remote.rkey},
    };
    expect_ok(end_post_receive(&pair.responder, 4, NULL, 0));
    expect_ok(rp_post_send(pair.requester.qp, wrs, 2, NULL));
    expect_ok(rp_post_send(pair.requester.qp, &wrs[2], 1, NULL));
    expect_sent(&pair.requester, 3, RP_WC_SUCCESS);
    expect_equal(expect_received(&pair.responder, 4, RP_WC_SUCCESS).length, 0);
}

static void drain_on_an_srq(bool after_a_failure)
{
    skip_without(RP_CAP_SRQ);
    struct pair pair = {.responder = end_create(responder_side(), NULL, (rp_qp_attr){0})};
    pair.remote =
        buffer_create(responder_side(), pair.responder.pd, MEMORY_ALLOCATED, KIB, ACCESS_ALL);
    rp_pd *pd = pd_create(side_here());
    rp_srq *srq = NULL;
    expect_ok(rp_srq_create(pd, NULL, &srq));
    keep(KEPT_SRQ, srq);
    pair.requester = end_create(side_here(), pd, (rp_qp_attr){.srq = srq});
    pair.local = buffer_create(side_here(), pd, MEMORY_ALLOCATED, KIB, ACCESS_ALL);
    post_receive(&pair.requester, 1, buffer_sge(&pair.local, 0, SMALL));
    pair_connect(&pair);
    post_send(&pair.responder, work_create(2, RP_OP_SEND, buffer_sge(&pair.remote, 0, IN_CQE)));
    expect_received(&pair.requester, 1, RP_WC_SUCCESS);
    expect_copied(&pair.local, 0, &pair.remote, 0, IN_CQE);
    if (after_a_failure)
        fail_with_a_wrong_rkey(&pair);
    expect_ok(end_drain(&pair.requester));
}

static void drains_a_working_qp_on_an_srq(void)
{
    drain_on_an_srq(false);
}

static void drains_a_failed_qp_on_an_srq(void)
{
    drain_on_an_srq(true);
}

/* Some drivers fail the QP along with the attempt. The state must say so, or else the QP must still
 * be able to connect and to receive. */
static void expect_usable_or_failed(struct pair *pair)
{
    if (end_query(&pair->requester).state == RP_QP_ERROR) {
        expect_received(&pair->requester, 1, RP_WC_FLUSH_ERR);
        return;
    }
    pair_connect(pair);
    post_send(&pair->responder, work_create(2, RP_OP_SEND, buffer_sge(&pair->remote, 0, SMALL)));
    expect_received(&pair->requester, 1, RP_WC_SUCCESS);
}

static void is_refused_where_nothing_listens(void)
{
    char address[RP_ADDRESS_MAX];
    struct pair pair = pair_unconnected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    post_last_receives(&pair);
    test_address(address, 9);
    expect_status(end_connect(&pair.requester, address, (rp_conn_attr){0}), RP_ERR_REFUSED);
    expect_usable_or_failed(&pair);
}

static void is_rejected_with_a_reason(void)
{
    static const char reason[] = "not today";
    char address[RP_ADDRESS_MAX];
    struct pair pair = pair_unconnected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    struct side *server = pair.responder.side;
    rp_listener *listener = side_listen(server, address);
    post_last_receives(&pair);
    expect_ok(end_connect(&pair.requester, address, (rp_conn_attr){.flags = RP_CONN_NONBLOCK}));
    expect_ok(
        side_reject(server, side_take_request(server, listener, NULL), reason, sizeof reason));
    await_event(&pair.requester, RP_EVENT_CONNECT_FAILED);
    const rp_conn_info info = end_connection(&pair.requester);
    expect_equal(info.status, RP_ERR_REJECTED);
    expect(memcmp(info.private_data, reason, sizeof reason) == 0);
    expect_usable_or_failed(&pair);
}

/* On iWARP, destroying the identifier waits for the answer, which comes only after the timeout has
 * been reported and other calls on the device have worked. */
static void keeps_the_connect_timeout(void)
{
    char address[RP_ADDRESS_MAX];
    const struct pair pair = pair_unconnected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    const int64_t start = now_ms();
    rp_listener *listener = side_listen(pair.responder.side, address);
    expect_status(end_connect(&pair.requester, address, (rp_conn_attr){.timeout_ms = 30}),
                  RP_ERR_TIMEOUT);
    pd_create(side_here());
    expect(now_ms() - start < PATIENCE_MS);
    expect_ok(side_release(pair.responder.side, listener));
}

static void a_busy_port_is_in_use(void)
{
    char address[RP_ADDRESS_MAX];
    rp_listener *first = NULL;
    rp_listener *second = NULL;
    skip_without(RP_CAP_RC);
    expect_ok(rp_listen(side_here()->device, "*:0", NULL, &first));
    keep(KEPT_LISTENER, first);
    snprintf(address, sizeof address, "*:%u", rp_listener_port(first));
    expect_status(rp_listen(side_here()->device, address, NULL, &second), RP_ERR_ADDRESS_IN_USE);
    test_address(address, rp_listener_port(first));
    expect_status(rp_listen(side_here()->device, address, NULL, &second), RP_ERR_ADDRESS_IN_USE);
}

/* EFA's completions do not say where a datagram came from. */
static void expect_sender_is_known(const struct end *receiver, const rp_wc *wc,
                                   const struct buffer *target, const rp_endpoint *sender)
{
    rp_ah *ah = NULL;
    rp_ah_attr attr = {.size = sizeof attr};
    const rp_status status = rp_ah_create_reply(receiver->pd, wc, target->data, 0, &ah);
    if (strstr(side_here()->info.name, "efa_0") != NULL) {
        expect_status(status, RP_ERR_UNSUPPORTED);
        return;
    }
    expect_ok(status);
    keep(KEPT_AH, ah);
    expect_ok(rp_ah_query(ah, &attr));
    if (sender->lid != 0)
        expect_equal(attr.lid, sender->lid);
    else
        expect(memcmp(&attr.gid, &sender->gid, sizeof attr.gid) == 0);
}

/* EFA refuses a send that is unsignaled or solicited. */
static void carries_datagrams(void)
{
    static const uint32_t flags[] = {0, RP_SEND_SOLICITED, RP_SEND_SIGNALED};
    static const uint32_t lengths[] = {IN_CQE, SMALL, 4 * KIB};
    struct buffer source;
    struct buffer target;
    const struct end sender = datagram_end(&source);
    const struct end receiver = datagram_end(&target);
    const rp_endpoint destination = end_query(&receiver).local;
    struct work send = work_create(0, RP_OP_SEND, (rp_sge){0});
    send.wr.ah = ah_create(&sender, sender.pd, &destination);
    send.wr.remote_qp = destination.qp_num;
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        buffer_refill(&source);
        post_receive(&receiver, i, buffer_sge(&target, 0, PAIR_SIZE));
        send.wr.id = i;
        send.wr.flags = flags[i];
        send.sges[0] = buffer_sge(&source, 0, lengths[i]);
        post_send(&sender, send);
        const rp_wc wc = expect_received(&receiver, i, RP_WC_SUCCESS);
        expect_equal(wc.length, RP_GRH_SIZE + lengths[i]);
        expect_equal(wc.source_qp, sender.info.local.qp_num);
        expect_copied(&target, RP_GRH_SIZE, &source, 0, lengths[i]);
        expect_sender_is_known(&receiver, &wc, &target, &sender.info.local);
    }
    expect_sent(&sender, COUNT_OF(flags) - 1, RP_WC_SUCCESS);
    post_receive(&sender, 7, buffer_sge(&source, 0, PAIR_SIZE));
    expect_ok(end_drain(&sender));
    expect_flushed(&sender, sender.recv_cq, 7);
    post_send(&sender, send);
    expect_sent(&sender, send.wr.id, RP_WC_FLUSH_ERR);
    expect_idle(&sender);
}

enum mistake { STRAY_SEND, STRAY_READ, STRAY_RECEIVE, RECEIVE_IN_DESTROYED_REGION };

/* hfi1 checks keys as it takes a request, so there the post is refused and the QP lives on. */
static void expect_stray_request_fails(struct pair *pair, rp_opcode opcode, rp_sge sge)
{
    struct work work = work_create(1, opcode, sge);
    if (opcode == RP_OP_READ)
        work_aim(&work, &pair->remote, 0);
    if (strcmp(side_here()->info.name, "hfi1_0") == 0) {
        expect_status(end_post_sends(&pair->requester, &work, 1, NULL), RP_ERR_INVALID);
        expect_mention("is not within a region");
        expect_idle(&pair->requester);
        expect_transfer(pair, opcode, IN_CQE);
        return;
    }
    post_receive(&pair->responder, 2, buffer_sge(&pair->remote, 0, SMALL));
    post_send(&pair->requester, work);
    expect_sent(&pair->requester, 1, RP_WC_LOC_PROT_ERR);
    expect_intact_around(&pair->remote, 0, 0);
}

/* The mistake costs this process one request, and at most its QP. Its other connections go on, and
 * so does the daemon with its other client. */
static void survive(enum mistake mistake)
{
    struct pair bystander = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){0});
    struct pair pair = pair_connected(MEMORY_ALLOCATED, (rp_qp_attr){.flags = RP_QP_SIGNAL_ALL});
    rp_sge sge = buffer_sge(&pair.local, 0, IN_CQE);
    if (mistake != RECEIVE_IN_DESTROYED_REGION)
        sge.addr = UNMAPPED_ADDRESS;
    if (mistake == STRAY_SEND || mistake == STRAY_READ) {
        expect_stray_request_fails(&pair, mistake == STRAY_SEND ? RP_OP_SEND : RP_OP_READ, sge);
    } else {
        post_receive(&pair.requester, 1, sge);
        if (mistake == RECEIVE_IN_DESTROYED_REGION)
            buffer_deregister(&pair.local);
        post_send(&pair.responder, work_create(2, RP_OP_SEND, buffer_sge(&pair.remote, 0, IN_CQE)));
        expect_received(&pair.requester, 1, RP_WC_LOC_PROT_ERR);
    }
    expect_ok(end_drain(&pair.requester));
    expect_intact_around(&bystander.local, 0, 0);
    expect_intact_around(&bystander.remote, 0, 0);
    expect_transfer(&bystander, RP_OP_SEND, IN_CQE);
}

static void survives_a_send_from_outside_its_region(void)
{
    survive(STRAY_SEND);
}

static void survives_a_read_to_outside_its_region(void)
{
    survive(STRAY_READ);
}

static void survives_a_receive_outside_its_region(void)
{
    survive(STRAY_RECEIVE);
}

static void survives_a_receive_in_a_destroyed_region(void)
{
    survive(RECEIVE_IN_DESTROYED_REGION);
}

static void expect_message(rp_channel *from, rp_channel *to, size_t length)
{
    static uint8_t sent[LARGE_CHANNEL_MESSAGE];
    static uint8_t received[LARGE_CHANNEL_MESSAGE];
    static uint64_t seed = 1;
    for (size_t i = 0; i < length; i++)
        sent[i] = (uint8_t)random_next(&seed);
    expect_ok(rp_channel_start_send(from, sent, length));
    expect_equal(expect_ok(rp_channel_recv(to, received, sizeof received, PATIENCE_MS)), length);
    expect(memcmp(sent, received, length) == 0);
    const int64_t start = now_ms();
    int result;
    while ((result = rp_channel_finish(from, RP_SENDING)) == RP_ERR_AGAIN &&
           now_ms() - start < PATIENCE_MS)
        sleep_us(100);
    expect_ok(result);
}

/* Each closed channel must give its place back, which takes a drain. */
static void carries_more_channels_in_turn_than_at_once(void)
{
    const rp_hub_attr attr = {.size = sizeof attr, .max_channels = MAX_CHANNELS};
    char address[RP_ADDRESS_MAX];
    rp_hub *server = NULL;
    rp_hub *client = NULL;
    rp_acceptor *acceptor = NULL;
    if (!side_has(RP_CAP_RC)) {
        expect_status(rp_hub_open(NULL, &attr, &server), RP_ERR_UNSUPPORTED);
        expect_mention(side_here()->info.name);
        return;
    }
    test_address(address, 0);
    expect_ok(rp_hub_open(NULL, &attr, &server));
    expect_ok(rp_hub_open(NULL, &attr, &client));
    expect_ok(rp_channel_listen(server, address, 0, &acceptor));
    for (int i = 0; i < 3 * MAX_CHANNELS; i++) {
        rp_channel *ends[2] = {NULL, NULL};
        rp_channel_info info = {.size = sizeof info};
        suite_step("channel %d", i);
        expect_ok(rp_channel_connect(client, rp_acceptor_address(acceptor), &ends[0], PATIENCE_MS));
        expect_ok(rp_channel_accept(acceptor, &ends[1], PATIENCE_MS));
        rp_channel *first = ends[i % 2];
        rp_channel *second = ends[1 - i % 2];
        expect_message(first, second, IN_CQE);
        expect_message(second, first, 3 * RP_HUB_FRAME_SIZE);
        expect_message(first, second, LARGE_CHANNEL_MESSAGE);
        /* A channel would hide a broken connection by making another. */
        expect_ok(rp_channel_query(first, &info));
        expect_equal(info.resumes, 0);
        expect_ok(rp_channel_close(first, PATIENCE_MS));
        expect_ok(rp_channel_close(second, PATIENCE_MS));
    }
    expect_ok(rp_acceptor_close(acceptor));
    expect_ok(rp_hub_close(client));
    expect_ok(rp_hub_close(server));
}

const struct adapter_case life_cycle_cases[] = {
    CASE(in_allocated_memory),
    CASE(in_registered_memory),
    CASE(in_imported_memory),
    CASE(an_idle_responder_learns_of_its_failure),
    CASE(a_posted_receive_is_never_overtaken),
    CASE(ends_with_a_disconnect),
    CASE(gathers_and_scatters),
    CASE(a_small_cq_serves_a_deep_queue),
    CASE(carries_requests_without_sges),
    CASE(drains_a_working_qp_on_an_srq),
    CASE(drains_a_failed_qp_on_an_srq),
    CASE(is_refused_where_nothing_listens),
    CASE(is_rejected_with_a_reason),
    CASE(keeps_the_connect_timeout),
    CASE(a_busy_port_is_in_use),
    CASE(carries_datagrams),
    CASE(survives_a_send_from_outside_its_region),
    CASE(survives_a_read_to_outside_its_region),
    CASE(survives_a_receive_outside_its_region),
    CASE(survives_a_receive_in_a_destroyed_region),
    CASE(carries_more_channels_in_turn_than_at_once),
    {0},
};
