/* A client's thread: its socket, its timeouts and its end. */
#include "proxy/server/session.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"

/* A congested session takes on nothing new, so only its last few messages ever queue. */
#define QUEUE_LIMIT ((size_t)64 << 10)
#define SOURCES_PER_WAIT 32
/* A CQ armed for solicited completions tells nothing of the others, so they are looked for. */
#define SOLICITED_POLL_NS (50 * RP__NS_PER_MS)
#define REFUSAL_RETRY_NS (10 * RP__NS_PER_MS)
#define LAST_COMPLETIONS_NS RP__NS_PER_S
#define ADDRESS_DIGITS_MIN 9

void rp__copy_sentence(char text[RP_TEXT_MAX], const char *error message)
{
    snprintf(text, RP_TEXT_MAX, "%s", error message);
    for (char *at = text; (at = strstr(at, "0x")) != NULL;) {
        at += strlen("0x");
        const size_t digits = strspn(at, "0123456789abcdefABCDEF");
        if (digits >= ADDRESS_DIGITS_MIN)
            memset(at, '?', digits);
    }
}

struct rp__proxy_failure rp__failure_of(rp_status status)
{
    struct rp__proxy_failure failure = {.status = status};
    rp__copy_sentence(failure.text, rp_last_error());
    return failure;
}

void rp__session_wake(struct rp__session *session)
{
    eventfd_write(session->wake_fd, 1);
}

void rp__session_end(struct rp__session *session, rp_status status)
{
    if (session->ended)
        return;
    session->dismissal = rp__failure_of(status);
    session->ended = true;
    rp__session_wake(session);
}

void rp__session_drop(struct rp__session *session, const char *format, ...)
{
    if (session->ended)
        return;
    char reason[RP_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof(reason), format, arguments);
    va_end(arguments);
    RP_LOG(RP_LOG_WARN, "dropped client %u: %s", session->id, reason);
    session->at_fault = true;
    rp__session_end(session, rp_fail(RP_ERR_PROTOCOL, "%s", reason));
}

void rp__session_send(struct rp__session *session, enum rp__proxy_message type, const void *body,
                      size_t length, int fd)
{
    const rp_status status = rp__wire_send(&session->wire, type, body, length, fd);
    if (status == RP_ERR_AGAIN) {
        session->congested = true;
        rp__session_wake(session);
    } else if (status != RP_OK) {
        rp__session_end(session, status);
    }
}

rp_status rp__session_watch(struct rp__session *session, int fd, enum rp__source source,
                            uint32_t handle)
{
    /* A CQ's descriptor stays readable until it is armed again, which may be much later. */
    struct epoll_event event = {.events = EPOLLIN | (source == RP__SOURCE_CQ ? EPOLLET : 0),
                                .data.u64 = (uint64_t)source << 32 | handle};
    if (epoll_ctl(session->epoll_fd, EPOLL_CTL_ADD, fd, &event) != 0)
        return rp__fail_errno(errno, "the daemon cannot watch a descriptor");
    return RP_OK;
}

void rp__session_unwatch(struct rp__session *session, int fd)
{
    epoll_ctl(session->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
}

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

static bool goes_on(struct rp__session *session)
{
    if (atomic_load(&session->server->stopping))
        rp__session_end(session, rp_fail(RP_ERR_DEVICE_LOST, "the daemon is shutting down"));
    return !session->ended;
}

void rp__session_wait_until_read(struct rp__session *session)
{
    const uint64_t deadline = rp__now_ns() + session->server->config.client_timeout_ns;
    while (session->congested && goes_on(session)) {
        const rp_status status = rp__wire_flush(&session->wire);
        session->congested = status == RP_ERR_AGAIN;
        if (status != RP_ERR_AGAIN) {
            session->ended = status != RP_OK;
            return;
        }
        struct pollfd fds[] = {{session->socket->fd, POLLOUT, 0},
                               {session->death_fd, POLLIN, 0},
                               {session->wake_fd, POLLIN, 0}};
        eventfd_t wakes;
        if (poll(fds, RP__COUNT(fds), rp__timeout_until(deadline)) == 0)
            rp__session_drop(session, "the client does not read its messages");
        session->ended |= fds[1].revents != 0;
        eventfd_read(session->wake_fd, &wakes);
    }
}

static void read_socket(struct rp__session *session)
{
    struct rp__wire *wire = &session->wire;
    rp_status status = RP_OK;
    while (status == RP_OK && goes_on(session)) {
        struct rp__wire_message message;
        status = rp__wire_receive(wire, &message);
        if (status == RP_OK) {
            serve_message(session, &message);
            session->unfinished_since_ns = 0;
            rp__session_wait_until_read(session);
        }
    }
    if (status == RP_ERR_PROTOCOL)
        rp__session_drop(session, "%s", rp_last_error());
    else if (status != RP_OK && status != RP_ERR_AGAIN)
        rp__session_end(session, status);
    if (session->unfinished_since_ns == 0 &&
        (wire->in_start != wire->in_end || wire->fd_count != 0))
        session->unfinished_since_ns = rp__now_ns();
}

static void attend(struct rp__session *session, enum rp__source source, uint32_t handle)
{
    eventfd_t wakes;
    struct rp__held *object = NULL;
    switch (source) {
    case RP__SOURCE_SOCKET:
        read_socket(session);
        break;
    case RP__SOURCE_WAKE:
        eventfd_read(session->wake_fd, &wakes);
        break;
    case RP__SOURCE_DEATH:
        session->ended = true;
        break;
    case RP__SOURCE_EVENTS:
        rp__forward_events(session);
        break;
    case RP__SOURCE_CQ:
        object = rp__handles_find(&session->tables[RP__PROXY_CQ], handle);
        if (object != NULL)
            rp__cq_fired(session, object);
        break;
    case RP__SOURCE_LISTENER:
        object = rp__handles_find(&session->tables[RP__PROXY_LISTENER], handle);
        if (object != NULL)
            rp__forward_requests(session, object);
        break;
    }
}

static uint64_t patience_ends(const struct rp__session *session)
{
    const uint64_t since =
        session->device == NULL ? session->started_ns : session->unfinished_since_ns;
    return since == 0 ? RP__NEVER : since + session->server->config.client_timeout_ns;
}

static void serve(struct rp__session *session)
{
    uint64_t deadline = patience_ends(session);
    for (;;) {
        struct epoll_event sources[SOURCES_PER_WAIT];
        const int count =
            epoll_wait(session->epoll_fd, sources, SOURCES_PER_WAIT, rp__timeout_until(deadline));
        const bool was_lent = rp__worker_recall(session);
        if (session->device != NULL)
            rp__pump_rouse(session);
        for (int i = 0; i < count && goes_on(session); i++) {
            attend(session, (enum rp__source)(sources[i].data.u64 >> 32),
                   (uint32_t)sources[i].data.u64);
            rp__session_wait_until_read(session);
        }
        deadline = patience_ends(session);
        if (rp__now_ns() >= deadline)
            rp__session_drop(session, session->device == NULL ? "the client opened no device"
                                                              : "the client sent half a message");
        if (!goes_on(session))
            return;
        if (session->solicited_cqs != 0)
            deadline = RP__MIN(deadline, rp__now_ns() + SOLICITED_POLL_NS);
        if (session->device == NULL)
            continue;
        rp__pump(session);
        rp__complete_refusals(session);
        if (!rp__list_empty(&session->refusing_qps))
            deadline = RP__MIN(deadline, rp__now_ns() + REFUSAL_RETRY_NS);
        if (was_lent || session->stirred || !rp__pump_rest(session))
            rp__worker_lend(session);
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
    if (session->server->config.log_counters)
        RP_LOG(RP_LOG_ERROR, "client %u left:%s", session->id, line);
    else
        RP_LOG(RP_LOG_INFO, "client %u left:%s", session->id, line);
}

/* A client that is about to lose its device would otherwise take finished work for flushed. */
static void forward_last_completions(struct rp__session *session)
{
    const rp_status reason = (rp_status)session->dismissal.status;
    const uint64_t deadline = rp__now_ns() + LAST_COMPLETIONS_NS;
    while ((reason == RP_ERR_DEVICE_LOST || reason == RP_ERR_NO_DEVICE) &&
           !rp__collect(session, 0) && rp__now_ns() < deadline) {
        rp__pump_rest(session); /* for its nudge */
        poll(NULL, 0, 1);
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
    if (session->dismissal.status != RP_OK)
        rp__wire_send(&session->wire, RP__PROXY_DISMISSAL, &session->dismissal,
                      sizeof(session->dismissal), -1);
    rp__memory_free(session, &session->rings);
    /* Closing what a client sent may block, so it is not left to the thread that reaps. */
    rp__wire_destroy(&session->wire);
    rp__socket_empty(session->socket);
    rp__server_retire(session);
    return NULL;
}

static rp_status open_descriptors(struct rp__session *session)
{
    session->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    session->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (session->epoll_fd < 0 || session->wake_fd < 0)
        return rp__fail_errno(errno, "the daemon cannot take another client");
    /* A child that the client forked would keep the socket open past the client's death. */
    if (session->socket->has_credentials && session->socket->pid > 0)
        session->death_fd = (int)syscall(SYS_pidfd_open, session->socket->pid, 0);
    rp_status status = rp__session_watch(session, session->socket->fd, RP__SOURCE_SOCKET, 0);
    if (status == RP_OK)
        status = rp__session_watch(session, session->wake_fd, RP__SOURCE_WAKE, 0);
    if (status == RP_OK && session->death_fd >= 0)
        status = rp__session_watch(session, session->death_fd, RP__SOURCE_DEATH, 0);
    return status;
}

static void discard(struct rp__session *session)
{
    const int fds[] = {session->epoll_fd, session->wake_fd, session->death_fd};
    for (size_t i = 0; i < RP__COUNT(fds); i++) {
        if (fds[i] >= 0)
            close(fds[i]);
    }
    pthread_cond_destroy(&session->returned);
    rp__refund_session(session->server);
    free(session);
}

rp_status rp__session_start(struct rp__server *server, struct rp__link_socket *socket,
                            struct rp__session **started)
{
    rp_status status = rp__charge_session(server);
    if (status != RP_OK)
        return status;
    struct rp__session *session = calloc(1, sizeof(*session));
    if (session == NULL) {
        rp__refund_session(server);
        return rp__fail_errno(ENOMEM, "the daemon cannot take another client");
    }
    session->server = server;
    session->socket = socket;
    session->id = ++server->last_id;
    session->started_ns = rp__now_ns();
    session->death_fd = -1;
    session->rings.segment.fd = -1;
    rp__list_init(&session->hot_cqs);
    rp__list_init(&session->refusing_qps);
    rp__cond_init(&session->returned);
    rp__wire_init(&session->wire, socket, QUEUE_LIMIT);
    status = open_descriptors(session);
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
