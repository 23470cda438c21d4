#include "proxy/server/thread.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/fd.h"
#include "proxy/server/calls.h"
#include "proxy/server/forward.h"
#include "proxy/server/hangup.h"
#include "proxy/server/worker.h"

/* A congested session takes on nothing new, so only its last few messages ever queue. */
#define QUEUE_LIMIT ((size_t)64 << 10)
/* A CQ armed for solicited completions tells nothing of the others, so they are looked for. */
#define SOLICITED_POLL_NS (50 * RP__NS_PER_MS)
#define REFUSAL_RETRY_NS (10 * RP__NS_PER_MS)
#define LAST_COMPLETIONS_NS RP__NS_PER_S

static void greet(struct rp__session *session, const struct rp__wire_message *message)
{
    const struct rp__proxy_greeting ours = {RP__PROXY_MAGIC, RP__PROXY_VERSION};
    struct rp__proxy_greeting theirs = {0};
    if (message->type == RP__PROXY_GREETING && message->length >= sizeof(theirs))
        memcpy(&theirs, message->body, sizeof(theirs));
    if (theirs.magic != ours.magic) {
        rp__session_drop(session, "the client does not speak the proxy protocol");
    } else if (theirs.version != ours.version) {
        rp__session_drop(session,
                         "the client speaks protocol version %u and the daemon (release %s) "
                         "version %u; use the same release for both",
                         theirs.version, rp_version(), ours.version);
    } else {
        session->greeted = true;
        rp__session_send(session, RP__PROXY_GREETING, &ours, sizeof(ours), -1);
    }
}

static void serve_message(struct rp__session *session, const struct rp__wire_message *message)
{
    struct rp__proxy_call call;
    if (!session->greeted) {
        greet(session, message);
    } else if (message->type == RP__PROXY_CALL && message->length == sizeof(call)) {
        memcpy(&call, message->body, sizeof(call));
        rp__serve_call(session, &call);
    } else if (message->type == RP__PROXY_DOORBELL && message->length == 0) {
        rp__count(&session->counters[RP__PROXY_COUNT_DOORBELLS], 1);
    } else if (message->type == RP__PROXY_LEAVE) {
        session->ended = true;
    } else {
        rp__session_drop(session, "the client sent a message of type %u and %u bytes",
                         message->type, message->length);
    }
}

static void on_socket(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct rp__session *session = RP__CONTAINER(watch, struct rp__session, socket_watch);
    struct rp__wire *wire = &session->wire;
    rp_status status = RP_OK;
    while (status == RP_OK && rp__session_alive(session)) {
        struct rp__wire_message message;
        status = rp__wire_receive(wire, &message);
        if (status == RP_OK) {
            serve_message(session, &message);
            if (session->device != NULL)
                rp__timer_stop(&session->timeout);
            rp__session_wait_until_read(session);
        }
    }
    if (status == RP_ERR_PROTOCOL)
        rp__session_drop(session, "%s", rp_last_error());
    else if (status != RP_OK && status != RP_ERR_AGAIN)
        rp__session_end(session, status);
    if (!rp__timer_pending(&session->timeout) &&
        (wire->in_start != wire->in_end || wire->fd_count != 0))
        rp__timer_start_countdown(session->loop, &session->timeout,
                                  session->config->client_timeout_ns);
}

static void on_wake(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    eventfd_t wakes;
    eventfd_read(watch->fd, &wakes);
}

static void on_death(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    RP__CONTAINER(watch, struct rp__session, death_watch)->ended = true;
}

static void on_timeout(struct rp__timer *timer)
{
    struct rp__session *session = RP__CONTAINER(timer, struct rp__session, timeout);
    rp__session_drop(session, session->device == NULL ? "the client opened no device"
                                                      : "the client sent half a message");
}

static void on_repoll(struct rp__timer *timer)
{
    (void)timer; /* every turn of the loop polls */
}

static void serve(struct rp__session *session)
{
    rp__timer_start_countdown(session->loop, &session->timeout, session->config->client_timeout_ns);
    for (int timeout_ms = 0;;) {
        rp__loop_sleep(session->loop, timeout_ms);
        const bool was_lent = rp__server_worker_recall(session);
        if (session->device != NULL)
            rp__mark_awake(session);
        rp__loop_dispatch(session->loop);
        rp__session_wait_until_read(session);
        if (!rp__session_alive(session))
            return;
        if (session->device != NULL)
            rp__forward(session);
        rp__complete_refusals(session);
        const bool refusing = !rp__list_empty(&session->refusing_qps);
        if (refusing || session->solicited_cqs != 0)
            rp__timer_start(session->loop, &session->repoll,
                            refusing ? REFUSAL_RETRY_NS : SOLICITED_POLL_NS);
        timeout_ms = rp__loop_timeout(session->loop);
        if (session->device != NULL && (was_lent || session->active || !rp__prepare_sleep(session)))
            rp__server_worker_lend(session);
    }
}

static void log_departure(const struct rp__session *session)
{
#define COUNTER_NAME(id, name) name,
    static const char *const names[] = {RP__PROXY_COUNTER_LIST(COUNTER_NAME)};
    char line[RP_TEXT_MAX] = "";
    for (size_t i = 0, used = 0; i < RP__PROXY_COUNTER_COUNT; i++)
        used += (size_t)snprintf(line + used, sizeof(line) - used, " %s=%" PRIu64, names[i],
                                 atomic_load(&session->counters[i]));
    /* Errors are the one category that prints whatever the mask. */
    if (session->config->log_counters)
        RP_LOG(RP_LOG_ERROR, "client %u left:%s", session->id, line);
    else
        RP_LOG(RP_LOG_INFO, "client %u left:%s", session->id, line);
}

/* A client that is about to lose its device would otherwise take finished work for flushed. */
static void forward_last_completions(struct rp__session *session)
{
    const rp_status reason = (rp_status)session->hangup.status;
    const uint64_t deadline = rp__now_ns() + LAST_COMPLETIONS_NS;
    while ((reason == RP_ERR_DEVICE_LOST || reason == RP_ERR_NO_DEVICE) &&
           !rp__collect(session, 0) && rp__now_ns() < deadline) {
        rp__prepare_sleep(session); /* for the wake-up that it sends */
        rp__pause(RP__NS_PER_MS);
    }
}

static void *run(void *argument)
{
    struct rp__session *session = argument;
    serve(session);
    forward_last_completions(session);
    const bool released = rp__release_all(session);
    if (session->device != NULL && released) {
        rp_pd_destroy(session->own_pd);
        if (rp_device_close(session->device) != RP_OK)
            RP_LOG(RP_LOG_ERROR, "client %u: %s", session->id, rp_last_error());
        log_departure(session);
    }
    /* Only now, because a client that is told reuses its buffers at once. */
    rp__wire_flush(&session->wire);
    if (session->hangup.status != RP_OK)
        rp__wire_send(&session->wire, RP__PROXY_HANGUP, &session->hangup, sizeof(session->hangup),
                      -1);
    rp__memory_free(session, &session->rings);
    /* Closing what a client sent may block, so it is not left to the thread that reaps. */
    rp__wire_destroy(&session->wire);
    rp__socket_empty(session->socket);
    rp__server_retire(session);
    return NULL;
}

static rp_status open_descriptors(struct rp__session *session)
{
    const struct rp__link_socket *socket = session->socket;
    /* A child of the client could keep the socket open past the client's death. */
    const bool has_pid = socket->has_credentials && socket->pid > 0;
    session->death_watch = (struct rp__watch){has_pid ? rp__pidfd_open(socket->pid) : -1, on_death};
    session->socket_watch = (struct rp__watch){socket->fd, on_socket};
    session->wake_watch =
        (struct rp__watch){rp__fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)), on_wake};
    if (session->wake_watch.fd < 0)
        return rp__fail_errno(errno, "the daemon cannot take another client");
    RP__TRY(rp__loop_open(&session->loop));
    RP__TRY(rp__loop_watch(session->loop, &session->socket_watch, EPOLLIN));
    RP__TRY(rp__loop_watch(session->loop, &session->wake_watch, EPOLLIN));
    return session->death_watch.fd < 0
               ? RP_OK
               : rp__loop_watch(session->loop, &session->death_watch, EPOLLIN);
}

static void discard(struct rp__session *session)
{
    if (session->loop != NULL)
        rp__loop_close(session->loop);
    rp__fd_close(&session->wake_watch.fd);
    rp__fd_close(&session->death_watch.fd);
    pthread_cond_destroy(&session->returned);
    rp__refund_session();
    free(session);
}

rp_status rp__session_start(struct rp__server *server, const struct rp__server_config *config,
                            struct rp__link_socket *socket, struct rp__session **started)
{
    static uint32_t last_id;
    RP__TRY(rp__charge_session(config));
    struct rp__session *session = calloc(1, sizeof(*session));
    if (session == NULL) {
        rp__refund_session();
        return rp__fail_errno(ENOMEM, "the daemon cannot take another client");
    }
    session->server = server;
    session->socket = socket;
    session->id = ++last_id;
    session->config = config;
    session->started_ns = rp__now_ns();
    session->timeout.fire = on_timeout;
    session->repoll.fire = on_repoll;
    session->rings.segment.fd = -1;
    rp__list_init(&session->polled_cqs);
    rp__list_init(&session->refusing_qps);
    rp__cond_init(&session->returned);
    rp__wire_init(&session->wire, socket, QUEUE_LIMIT);
    rp_status status = open_descriptors(session);
    if (status == RP_OK)
        status = rp__thread_start(&session->thread, "rp-client", run, session);
    if (status != RP_OK) {
        rp__wire_destroy(&session->wire);
        discard(session);
        return status;
    }
    *started = session;
    return RP_OK;
}

void rp__session_free(struct rp__session *session)
{
    pthread_join(session->thread, NULL);
    session->socket->link->close(session->socket);
    discard(session);
}
