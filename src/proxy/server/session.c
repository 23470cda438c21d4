#include "proxy/server/session.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#define ADDRESS_DIGITS_MIN 9

void rp__copy_message(char text[RP_TEXT_MAX], const char *message)
{
    snprintf(text, RP_TEXT_MAX, "%s", message);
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
    rp__copy_message(failure.text, rp_last_error());
    return failure;
}

void rp__session_wake(struct rp__session *session)
{
    eventfd_write(session->wake_watch.fd, 1);
}

void rp__session_end(struct rp__session *session, rp_status status)
{
    if (session->ended)
        return;
    session->hangup = rp__failure_of(status);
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

void rp__session_notify(struct rp__session *session, const struct rp__proxy_notice *notice)
{
    rp__session_send(session, RP__PROXY_NOTICE, notice, sizeof(*notice), -1);
}

bool rp__session_alive(struct rp__session *session)
{
    if (atomic_load(&session->stopping))
        rp__session_end(session, rp_fail(RP_ERR_DEVICE_LOST, "the daemon is shutting down"));
    return !session->ended;
}

void rp__session_wait_until_read(struct rp__session *session)
{
    struct rp__countdown limit;
    if (session->congested)
        rp__countdown_start(&limit, session->config->client_timeout_ns, rp__now_ns());
    while (session->congested && rp__session_alive(session)) {
        const rp_status status = rp__wire_flush(&session->wire);
        session->congested = status == RP_ERR_AGAIN;
        if (status != RP_ERR_AGAIN) {
            session->ended = status != RP_OK;
            return;
        }
        /* A shortage in the kernel leaves the socket writable, and is not the client's fault. */
        const uint64_t retry_ns = rp__wire_retry_ns(&session->wire);
        struct pollfd fds[] = {{session->socket->fd, retry_ns != 0 ? 0 : POLLOUT, 0},
                               {session->death_watch.fd, POLLIN, 0},
                               {session->wake_watch.fd, POLLIN, 0}};
        eventfd_t wakes;
        rp__poll(fds, RP__COUNT(fds),
                 retry_ns != 0 ? rp__now_ns() + retry_ns : rp__countdown_due(&limit));
        if (retry_ns == 0 && rp__countdown_expired(&limit, rp__now_ns()))
            rp__session_drop(session, "the client does not read its messages");
        session->ended |= fds[1].revents != 0;
        eventfd_read(session->wake_watch.fd, &wakes);
    }
}

rp_status rp__own_pd(struct rp__session *session, rp_pd **pd)
{
    const rp_status status =
        session->own_pd != NULL ? RP_OK : rp_pd_create(session->device, &session->own_pd);
    *pd = session->own_pd;
    return status;
}

rp_status rp__require_root(const struct rp__session *session, const char *what)
{
    if (session->socket->has_credentials && session->socket->uid == 0)
        return RP_OK;
    return rp_fail(RP_ERR_PERMISSION, "the proxy daemon keeps %s for clients that are root", what);
}
