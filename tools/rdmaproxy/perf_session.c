#include "perf_session.h"

#include <endian.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

/* The sides take turns, so a buffer is long free when its turn comes again. */
#define BUFFERS_EACH_WAY 4
#define SEND_DEPTH 32
#define LINGER_NS 2000000000U

/* The private data of every connection. */
struct greeting {
    char protocol[24];
    uint64_t token;
};

static struct greeting greeting_of(uint64_t token)
{
    return (struct greeting){"rdmaproxy perf 1", htole64(token)};
}

uint64_t perf_now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

static uint8_t *buffer_at(const struct perf_session *session, uint64_t index)
{
    return (uint8_t *)rp_mr_data(session->buffers) + index * PERF_MESSAGE_SIZE;
}

static rp_status post_buffer(struct perf_session *session, uint64_t index)
{
    const rp_sge sge = rp_mr_sge(session->buffers, index * PERF_MESSAGE_SIZE, PERF_MESSAGE_SIZE);
    const rp_recv_wr wr = {.id = index, .sges = &sge, .sge_count = 1};

    return rp_post_recv(session->qp, &wr, 1, NULL);
}

rp_status perf_session_open(struct perf_session *session, const char *device_name)
{
    const rp_cq_attr cq_attr = {.size = sizeof(cq_attr), .depth = SEND_DEPTH + BUFFERS_EACH_WAY};
    rp_qp_attr qp_attr = {.size = sizeof(qp_attr),
                          .flags = RP_QP_SIGNAL_ALL,
                          .send_depth = SEND_DEPTH,
                          .recv_depth = BUFFERS_EACH_WAY};

    PERF_TRY(rp_device_open(device_name, NULL, &session->device));
    PERF_TRY(rp_pd_create(session->device, &session->pd));
    PERF_TRY(rp_cq_create(session->device, &cq_attr, &session->cq));
    qp_attr.send_cq = session->cq;
    PERF_TRY(rp_qp_create(session->pd, &qp_attr, &session->qp));
    PERF_TRY(rp_mr_alloc(session->pd, 2 * BUFFERS_EACH_WAY * PERF_MESSAGE_SIZE,
                         RP_ACCESS_LOCAL_WRITE, &session->buffers));
    for (uint64_t i = 0; i < BUFFERS_EACH_WAY; i++)
        PERF_TRY(post_buffer(session, i));
    return RP_OK;
}

void perf_session_close(struct perf_session *session)
{
    rp_listener_destroy(session->listener);
    rp_qp_destroy(session->qp);
    rp_mr_destroy(session->buffers);
    rp_cq_destroy(session->cq);
    rp_pd_destroy(session->pd);
    rp_device_close(session->device);
}

/* Waits up to the timeout for the next message, unless one is held already. */
static rp_status collect(struct perf_session *session, int timeout_ms)
{
    while (!session->has_message) {
        rp_wc wc;
        const int count = timeout_ms == 0 ? rp_cq_poll(session->cq, &wc, 1)
                                          : rp_cq_wait(session->cq, &wc, 1, timeout_ms);

        if (count <= 0)
            return (rp_status)count;
        if (wc.status != RP_WC_SUCCESS)
            return rp_fail(RP_ERR_DISCONNECTED, "the connection to the peer has ended");
        if (wc.opcode != RP_WC_RECV)
            continue;
        PERF_TRY(perf_message_decode(buffer_at(session, wc.id), wc.length, &session->message));
        PERF_TRY(post_buffer(session, wc.id));
        session->peer_failed = session->message.kind == PERF_FAILED;
        if (session->peer_failed)
            return rp_fail(RP_ERR_CANCELED, "the peer failed: %s", session->message.text);
        session->has_message = true;
    }
    return RP_OK;
}

rp_status perf_session_check(struct perf_session *session, uint64_t since_ns)
{
    PERF_TRY(collect(session, 0));
    if (perf_now_ns() - since_ns > session->timeout_ns)
        return rp_fail(RP_ERR_TIMEOUT, "the peer has been silent for %g s; --timeout allows longer",
                       (double)session->timeout_ns / 1e9);
    return RP_OK;
}

static bool admit(struct perf_session *session, const rp_request *request)
{
    rp_conn_info info = {.size = sizeof(info)};
    struct greeting given;

    if (rp_request_query(request, &info) != RP_OK)
        return false;
    memcpy(&given, info.private_data, sizeof(given));

    const uint64_t token = session->token != 0 ? session->token : le64toh(given.token);
    const struct greeting expected = greeting_of(token);

    if (token == 0 || memcmp(&given, &expected, sizeof(given)) != 0)
        return false;
    session->token = token;
    return true;
}

static rp_status accept_client(struct perf_session *session, rp_qp *qp)
{
    const uint64_t start = perf_now_ns();

    for (;;) {
        rp_request *request;
        const int timeout_ms = session->token != 0 ? PERF_NAP_MS : RP_FOREVER;
        const rp_status status = rp_listener_wait(session->listener, &request, timeout_ms);

        if (status == RP_OK && admit(session, request))
            return rp_accept(request, qp, NULL);
        if (status == RP_OK)
            rp_reject(request, NULL, 0);
        else if (status != RP_ERR_TIMEOUT)
            return status;
        if (session->token != 0)
            PERF_TRY(perf_session_check(session, start));
    }
}

rp_status perf_session_join(struct perf_session *session, rp_qp *qp)
{
    if (session->listener != NULL)
        return accept_client(session, qp);

    const struct greeting greeting = greeting_of(session->token);
    const rp_conn_attr attr = {
        .size = sizeof(attr), .private_data = &greeting, .private_data_length = sizeof(greeting)};
    const rp_status status = rp_connect(qp, session->address, &attr);

    if (status == RP_ERR_REJECTED)
        return rp_fail(status, "%s; it is busy, or is not this version of rdmaproxy perf",
                       rp_last_error());
    return status;
}

rp_status perf_session_send(struct perf_session *session, const struct perf_message *message)
{
    const uint32_t index = BUFFERS_EACH_WAY + session->sent++ % BUFFERS_EACH_WAY;
    const rp_sge sge = rp_mr_sge(session->buffers, index * PERF_MESSAGE_SIZE, PERF_MESSAGE_SIZE);
    const rp_send_wr wr = {.sges = &sge, .sge_count = 1};

    perf_message_encode(message, buffer_at(session, index));
    return rp_post_send(session->qp, &wr, 1, NULL);
}

rp_status perf_session_receive(struct perf_session *session, struct perf_message *message)
{
    const uint64_t start = perf_now_ns();

    for (;;) {
        PERF_TRY(collect(session, PERF_NAP_MS));
        if (session->has_message)
            break;
        PERF_TRY(perf_session_check(session, start));
    }
    *message = session->message;
    session->has_message = false;
    return RP_OK;
}

rp_status perf_session_ask(struct perf_session *session, struct perf_message *message)
{
    PERF_TRY(perf_session_send(session, message));
    PERF_TRY(perf_session_receive(session, message));
    if (message->kind != PERF_OK)
        return rp_fail(RP_ERR_PROTOCOL, "the listener's answer is out of turn");
    return RP_OK;
}

void perf_session_finish(struct perf_session *session, rp_status status)
{
    struct perf_message farewell = {.kind = PERF_FAILED};
    char error[RP_TEXT_MAX];
    const uint64_t start = perf_now_ns();

    if (session->peer_failed || session->qp == NULL)
        return;
    snprintf(error, sizeof(error), "%s", rp_last_error());
    memcpy(farewell.text, error, strnlen(error, sizeof(farewell.text) - 1));
    if (status == RP_OK || perf_session_send(session, &farewell) == RP_OK) {
        do
            session->has_message = false;
        while (collect(session, PERF_NAP_MS) == RP_OK && perf_now_ns() - start < LINGER_NS);
    }
    rp_fail(status, "%s", error);
}
