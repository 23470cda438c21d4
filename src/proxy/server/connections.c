/* Listeners and connections. The client keeps the timeouts, and cancels what it gives up on. */
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/address.h"
#include "proxy/server/handlers.h"

#define FIRST_OPEN_PORT 1024
#define REQUESTS_PER_TURN 32
#define BACKLOG_MIN 1024
#define BACKLOG_MAX 4096

static rp_status read_address(const char field[RP_ADDRESS_MAX], bool local,
                              char text[RP_ADDRESS_MAX], struct rp__address *address)
{
    snprintf(text, RP_ADDRESS_MAX, "%.*s", RP_ADDRESS_MAX - 1, field);
    RP__TRY(rp__address_parse(text, local, address));
    if (text[0] != '[' && address->host[strspn(address->host, "0123456789.")] != '\0')
        return rp_fail(RP_ERR_BAD_ADDRESS,
                       "cannot use address \"%s\": the daemon looks up no names; give a number",
                       text);
    return RP_OK;
}

static rp_status read_local_address(const struct rp__session *session,
                                    const char field[RP_ADDRESS_MAX], char text[RP_ADDRESS_MAX])
{
    struct rp__address address;
    RP__TRY(read_address(field, true, text, &address));
    const bool privileged = address.port != 0 && address.port < FIRST_OPEN_PORT;
    return privileged ? rp__require_root(session, "ports below 1024") : RP_OK;
}

static void on_requests(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    const struct served_object *listener = RP__CONTAINER(watch, struct served_object, watch);
    struct rp__session *session = listener->session;
    for (int turn = 0; turn < REQUESTS_PER_TURN && rp__session_alive(session); turn++) {
        rp_request *request = NULL;
        struct served_object *object = NULL;
        struct rp__proxy_notice notice;
        if (rp_listener_wait(listener->listener, &request, 0) != RP_OK)
            return;
        rp__notice_init(&notice, RP__PROXY_ARRIVAL, listener);
        if (rp__object_add(session, RP__PROXY_REQUEST, 0, &notice.code, &object) != RP_OK) {
            RP_LOG(RP_LOG_WARN, "rejected a peer of client %u: %s", session->id, rp_last_error());
            rp_reject(request, NULL, 0);
            continue;
        }
        object->request = request;
        rp_conn_info conn = {.size = sizeof(conn)};
        rp_request_query(request, &conn);
        if (session->revision != 0)
            notice.terms = conn.terms;
        memcpy(&notice.qp.conn, &conn, sizeof(notice.qp.conn));
        rp__session_notify(session, &notice);
        rp__session_wait_until_read(session);
    }
}

rp_status rp__serve_listen(struct rp__session *session, struct served_object *object,
                           const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    char text[RP_ADDRESS_MAX];
    RP__TRY(read_local_address(session, call->conn.address, text));
    RP__TRY(rp__object_add(session, RP__PROXY_LISTENER, 0, &reply->handle, &object));
    /* Requests are passed on as they come, so the client's own backlog is the one that fills. */
    const rp_listen_attr attr = {
        .size = sizeof(attr), .backlog = RP__MIN(RP__MAX(call->number, BACKLOG_MIN), BACKLOG_MAX)};
    RP__TRY(rp_listen(session->device, text, &attr, &object->listener));
    snprintf(reply->address, sizeof(reply->address), "%s", rp_listener_address(object->listener));
    reply->number = rp_listener_port(object->listener);
    object->watch = (struct rp__watch){rp_listener_fd(object->listener), on_requests};
    object->watched_events = EPOLLIN;
    return rp__loop_watch(session->loop, &object->watch, object->watched_events);
}

static uint32_t data_length(const struct rp__proxy_call *call)
{
    return RP__MIN(call->conn.length, sizeof(call->conn.data));
}

static rp_conn_attr conn_attr(const struct rp__proxy_call *call)
{
    return (rp_conn_attr){.size = sizeof(rp_conn_attr),
                          .flags = RP_CONN_NONBLOCK,
                          .private_data = call->conn.data,
                          .private_data_length = data_length(call),
                          .timeout_ms = RP_FOREVER};
}

/* Offering another client's QP could make the peer take that client's connection for a stale one.
 */
static rp_status set_stand_in(struct rp__session *session, const struct served_object *qp,
                              const struct rp__proxy_call *call)
{
    if (session->revision == 0 || (session->caps & RP_CAP_CONNECT_FOR) == 0)
        return RP_OK;
    const struct served_object *own =
        call->number != 0 ? rp__find(session, RP__PROXY_QP, call->number) : NULL;
    if (call->number != 0 && own == NULL)
        return RP_ERR_INVALID;
    return rp_conn_stand_in(qp->qp.real, own != NULL ? rp_qp_num(own->qp.real) : 0);
}

/* The view also gives back the charge for a connection that did not start. */
static rp_status report(struct rp__session *session, struct served_object *qp, rp_status status,
                        struct rp__proxy_reply *reply)
{
    const struct rp__proxy_failure failure = rp__failure_of(status);
    const rp_status viewed = rp__qp_view(session, qp, &reply->qp);
    return status == RP_OK ? viewed : rp_fail(status, "%s", failure.text);
}

rp_status rp__serve_connect(struct rp__session *session, struct served_object *qp,
                            const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    char text[RP_ADDRESS_MAX];
    struct rp__address address;
    const rp_conn_attr attr = conn_attr(call);
    char source[RP_ADDRESS_MAX];
    const bool has_source = session->revision != 0 && call->conn.source[0] != '\0';
    rp_status status = read_address(call->conn.address, false, text, &address);
    if (status == RP_OK && has_source)
        status = read_local_address(session, call->conn.source, source);
    if (status == RP_OK)
        status = set_stand_in(session, qp, call);
    if (status == RP_OK)
        status = rp__recharge(session, qp, RP__PROXY_CONNECTIONS, 1);
    if (status != RP_OK)
        return report(session, qp,
                      rp_fail(status, "cannot connect to %s: %s", text, rp_last_error()), reply);
    status = rp_connect_from(qp->qp.real, has_source ? source : NULL, text, &attr);
    return report(session, qp, status, reply);
}

rp_status rp__serve_accept(struct rp__session *session, struct served_object *qp,
                           const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    struct served_object *object = rp__find(session, RP__PROXY_REQUEST, call->conn.request);
    if (object == NULL)
        return RP_ERR_INVALID;
    /* The request's charge passes to the QP, so there is room for it. */
    rp_request *request = object->request;
    rp__object_remove(session, object);
    rp__recharge(session, qp, RP__PROXY_CONNECTIONS, 1);
    const rp_conn_attr attr = conn_attr(call);
    const rp_status status = set_stand_in(session, qp, call);
    if (status != RP_OK)
        rp_reject(request, NULL, 0);
    return report(session, qp, status == RP_OK ? rp_accept(request, qp->qp.real, &attr) : status,
                  reply);
}

rp_status rp__serve_reject(struct rp__session *session, struct served_object *object,
                           const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)reply;
    const rp_status status = rp_reject(object->request, call->conn.data, data_length(call));
    rp__object_remove(session, object);
    return status;
}

rp_status rp__serve_confirm(struct rp__session *session, struct served_object *qp,
                            const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)session;
    (void)call;
    (void)reply;
    return rp_conn_confirm(qp->qp.real);
}

rp_status rp__serve_disconnect(struct rp__session *session, struct served_object *qp,
                               const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)call;
    /* It fails only if the attempt has just failed, which the view shows as well. */
    rp_disconnect(qp->qp.real);
    return rp__qp_view(session, qp, &reply->qp);
}
