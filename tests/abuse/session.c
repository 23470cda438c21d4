#include "session.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

/* A region has four parts and a few words. Its source is the same on both ends. */
#define PART (96 * KIB)
#define SOURCE 0U
#define WRITTEN PART
#define FETCHED (2 * PART)
#define RECEIVED (3 * PART)
#define COUNTER (4 * PART)
#define OLD_COUNT (COUNTER + 8)
#define REGION_SIZE (OLD_COUNT + 8)

#define SLICE_MS 2

static const char forgotten[] = "an earlier failure";

void forget_message(void)
{
    rp_fail(RP_ERR_SYSTEM, "%s", forgotten);
}

int explained(struct where where, const char *text, int result)
{
    if (result < 0 && (strcmp(rp_last_error(), forgotten) == 0 || rp_last_error()[0] == '\0' ||
                       strcmp(rp_status_name(result), "unknown") == 0))
        fail_at(where, "%s gave %s without an error message", text, rp_status_name(result));
    return result;
}

static uint8_t *bytes_at(const struct session *session, uint32_t region, size_t offset)
{
    return (uint8_t *)rp_mr_data(session->regions[region]) + offset;
}

static rp_status create_regions(struct session *session)
{
    session->heap = calloc(1, REGION_SIZE);
    if (session->heap == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "the test's own memory ran out");
    TRY(rp_mr_alloc(session->pd, REGION_SIZE, ACCESS_ALL, &session->regions[0]));
    TRY(rp_mr_register(session->pd, session->heap, REGION_SIZE, ACCESS_ALL, &session->regions[1]));
    uint64_t state = 0;
    for (size_t i = 0; i < PART; i += sizeof state)
        memcpy(session->heap + SOURCE + i, &(uint64_t){random_next(&state)}, sizeof state);
    memcpy(bytes_at(session, 0, SOURCE), session->heap + SOURCE, PART);
    return RP_OK;
}

rp_status session_open(struct session *session)
{
    session->owns_device = session->device == NULL;
    if (session->owns_device)
        TRY(rp_device_open(NULL, NULL, &session->device));
    TRY(rp_event_queue_create(NULL, &session->events));
    TRY(rp_pd_create(session->device, &session->pd));
    TRY(rp_cq_create(session->device, &(rp_cq_attr){.size = sizeof(rp_cq_attr), .depth = 32},
                     &session->cq));
    TRY(create_regions(session));
    const rp_qp_attr attr = {.size = sizeof attr,
                             .flags = RP_QP_SIGNAL_ALL,
                             .send_cq = session->cq,
                             .events = session->events,
                             .send_depth = 8,
                             .recv_depth = 8,
                             .tuning = {.rnr_retries = RP_RETRY_FOREVER, .rnr_delay_us = 1000}};
    return ATTEMPT(rp_qp_create(session->pd, &attr, &session->qp));
}

struct session_keys session_keys(const struct session *session)
{
    struct session_keys keys;
    for (size_t i = 0; i < SESSION_REGIONS; i++) {
        keys.addr[i] = rp_mr_addr(session->regions[i]);
        keys.rkey[i] = rp_mr_rkey(session->regions[i]);
    }
    return keys;
}

static rp_conn_attr offer_keys(const struct session *session, struct session_keys *keys)
{
    *keys = session_keys(session);
    return (rp_conn_attr){sizeof(rp_conn_attr), RP_CONN_NONBLOCK, keys, sizeof *keys,
                          session->timeout_ms != 0 ? session->timeout_ms : PATIENCE_MS};
}

rp_status session_connect(struct session *session, const char *address)
{
    struct session_keys keys;
    const rp_conn_attr attr = offer_keys(session, &keys);
    return ATTEMPT(rp_connect(session->qp, address, &attr));
}

rp_status session_accept(struct session *session, rp_request *request)
{
    struct session_keys keys;
    const rp_conn_attr attr = offer_keys(session, &keys);
    return ATTEMPT(rp_accept(request, session->qp, &attr));
}

rp_status session_await(struct session *session)
{
    rp_event event;
    rp_conn_info info = {.size = sizeof info};
    expect_ok(rp_event_wait(session->events, &event, 2 * PATIENCE_MS));
    if (event.type == RP_EVENT_QUEUE_OVERFLOW)
        return rp_fail(RP_ERR_NO_MEMORY, "%s", event.text);
    if (event.type != RP_EVENT_CONNECTED) {
        expect(event.type == RP_EVENT_CONNECT_FAILED && event.status < 0 && event.text[0] != '\0');
        return rp_fail(event.status, "%s", event.text);
    }
    expect_ok(rp_conn_query(session->qp, &info));
    memcpy(&session->peer, info.private_data, sizeof session->peer);
    return RP_OK;
}

/* Writes a piece of the source, reads it back, counts, and sends the same piece. */
rp_status session_post(struct session *session)
{
    const uint32_t region = session->region = random_below(&session->random, SESSION_REGIONS);
    const uint32_t ceiling = PART >> random_below(&session->random, 4) * 4;
    const uint32_t length = session->length = 1 + random_below(&session->random, ceiling);
    const uint32_t offset = session->offset = random_below(&session->random, PART - length + 1);
    const rp_mr *mr = session->regions[region];
    const uint64_t addr = session->peer.addr[region];
    const uint32_t rkey = session->peer.rkey[region];
    const rp_sge source = rp_mr_sge(mr, SOURCE + offset, length);
    const rp_sge fetched = rp_mr_sge(mr, FETCHED, length);
    const rp_sge old_count = rp_mr_sge(mr, OLD_COUNT, 8);
    const rp_sge received = rp_mr_sge(mr, RECEIVED, PART);
    const rp_send_wr wrs[] = {
        {0, &source, 1, RP_OP_WRITE, .remote_addr = addr + WRITTEN, .rkey = rkey},
        {0, &fetched, 1, RP_OP_READ, .remote_addr = addr + WRITTEN, .rkey = rkey},
        {0, &old_count, 1, RP_OP_FETCH_ADD, .remote_addr = addr + COUNTER, .rkey = rkey,
         .operand = 1},
        {0, &source, 1, RP_OP_SEND_IMM, .imm = offset},
    };
    TRY(rp_post_recv(session->qp, &(rp_recv_wr){.sges = &received, .sge_count = 1}, 1, NULL));
    return ATTEMPT(rp_post_send(session->qp, wrs, COUNT_OF(wrs), NULL));
}

static bool is_hopeless(const struct session *session)
{
    rp_qp_info partner = {.size = sizeof partner};
    if (session->partner != NULL)
        expect_ok(rp_qp_query(session->partner, &partner));
    return partner.state == RP_QP_ERROR ||
           (session->give_up != NULL && atomic_load(session->give_up));
}

/* If the connection has ended, its event knows why. */
static rp_status explain_failure(const struct session *session, const rp_wc *wc)
{
    rp_event event = {0};
    rp_event_wait(session->events, &event, wc->status == RP_WC_FLUSH_ERR ? SLICE_MS : 0);
    return rp_fail(RP_ERR_DISCONNECTED, "work failed with %s. %s", rp_wc_status_name(wc->status),
                   event.text);
}

static rp_status report_stall(const struct session *session)
{
    rp_qp *qps[] = {session->qp, session->partner};
    for (size_t i = 0; i < COUNT_OF(qps) && qps[i] != NULL; i++) {
        char text[4096];
        expect_ok(rp_qp_dump(qps[i], text, sizeof text));
        fputs(text, stderr);
    }
    return rp_fail(RP_ERR_TIMEOUT, "work never completed, in a round of %u bytes in region %u",
                   session->length, session->region);
}

static rp_status next_success(struct session *session, rp_wc *wc)
{
    const int64_t deadline = now_ms() + PATIENCE_MS;
    const int slice_ms =
        session->give_up != NULL || session->partner != NULL ? SLICE_MS : PATIENCE_MS;
    int count;
    while ((count = ATTEMPT(rp_cq_wait(session->cq, wc, 1, slice_ms))) == 0) {
        if (is_hopeless(session))
            return rp_fail(RP_ERR_CANCELED, "the session gave up");
        if (now_ms() >= deadline)
            return report_stall(session);
    }
    if (count > 0 && wc->status != RP_WC_SUCCESS)
        return explain_failure(session, wc);
    return count < 0 ? count : RP_OK;
}

static void check_data(struct session *session, const rp_wc *wc)
{
    const uint32_t region = session->region;
    const uint8_t *source = bytes_at(session, region, SOURCE);
    if (wc->opcode == RP_WC_RECV) {
        expect(wc->imm <= PART && wc->length != 0 && wc->length <= PART - wc->imm);
        expect(memcmp(bytes_at(session, region, RECEIVED), source + wc->imm, wc->length) == 0);
    } else if (wc->opcode == RP_WC_READ) {
        expect(memcmp(bytes_at(session, region, FETCHED), source + session->offset,
                      session->length) == 0);
    } else if (wc->opcode == RP_WC_FETCH_ADD) {
        expect(memcmp(bytes_at(session, region, OLD_COUNT), &session->additions[region], 8) == 0);
        session->additions[region]++;
    }
}

rp_status session_finish(struct session *session)
{
    for (int due = 5; due > 0; due--) {
        rp_wc wc;
        TRY(next_success(session, &wc));
        check_data(session, &wc);
    }
    return RP_OK;
}

/* The end that leaves first may take the answer to the other's farewell with it. */
static rp_status part(struct session *session)
{
    TRY(rp_post_recv(session->qp, &(rp_recv_wr){0}, 1, NULL));
    TRY(rp_post_send(session->qp, &(rp_send_wr){.opcode = RP_OP_SEND}, 1, NULL));
    rp_status status = RP_OK;
    for (int due = 2; due > 0 && status == RP_OK; due--)
        status = next_success(session, &(rp_wc){0});
    return status == RP_ERR_DISCONNECTED ? RP_OK : status;
}

rp_status session_run(struct session *session, uint32_t rounds)
{
    for (uint32_t round = 0; round < rounds; round++) {
        TRY(session_post(session));
        TRY(session_finish(session));
    }
    return part(session);
}

rp_status session_close(struct session *session)
{
    expect_ok(rp_qp_destroy(session->qp));
    session->qp = NULL;
    for (size_t i = 0; i < SESSION_REGIONS; i++) {
        const rp_status status = rp_mr_destroy(session->regions[i]);
        if (status == RP_ERR_BUSY)
            return status;
        expect_ok(status);
        session->regions[i] = NULL;
    }
    free(session->heap);
    expect_ok(rp_cq_destroy(session->cq));
    expect_ok(rp_pd_destroy(session->pd));
    expect_ok(rp_event_queue_destroy(session->events));
    if (session->owns_device)
        expect_ok(rp_device_close(session->device));
    *session = (struct session){0};
    return RP_OK;
}

rp_status session_call(struct session *session, const char *address, uint32_t rounds)
{
    TRY(session_open(session));
    TRY(session_connect(session, address));
    TRY(session_await(session));
    return session_run(session, rounds);
}

rp_status session_answer(struct session *session, rp_request *request, uint32_t rounds)
{
    const rp_status status = session_open(session);
    if (status != RP_OK) {
        expect_ok(rp_reject(request, NULL, 0));
        return status;
    }
    TRY(session_accept(session, request));
    TRY(session_await(session));
    return session_run(session, rounds);
}

struct conversation {
    rp_listener *listener; /* null for the client */
    char address[RP_ADDRESS_MAX];
    uint32_t rounds;
};

static int run_conversation(void *args)
{
    const struct conversation *call = args;
    struct session session = {.device = side_here()->device, .random = call->listener != NULL};
    rp_request *request;
    rp_status status;
    if (call->listener == NULL)
        status = session_call(&session, call->address, call->rounds);
    else if ((status = rp_listener_wait(call->listener, &request, 0)) == RP_OK)
        status = session_answer(&session, request, call->rounds);
    expect_ok(session_close(&session));
    return status;
}

static int await_request(void *args)
{
    const struct conversation *call = args;
    return is_readable(rp_listener_fd(call->listener), SLICE_MS);
}

rp_status converse(struct side *client, struct side *server, uint32_t rounds)
{
    struct conversation calling = {.rounds = rounds};
    struct conversation answering = {side_listen(server, calling.address), "", rounds};
    rp_status answered = RP_OK;
    side_start(client, run_conversation, &calling, sizeof calling);
    while (poll(&(struct pollfd){.fd = client->channel, .events = POLLIN}, 1, 0) == 0) {
        if (SIDE_CALL(server, await_request, &answering) == 1) {
            answered = SIDE_CALL(server, run_conversation, &answering);
            break;
        }
    }
    const rp_status called = side_finish(client, &calling, sizeof calling);
    expect_ok(side_release(server, answering.listener));
    return called != RP_OK ? called : answered;
}
