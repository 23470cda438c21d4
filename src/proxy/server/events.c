/* Passing the real device's async events on to its client. */
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

#include "proxy/server/handlers.h"

#define EVENTS_PER_TURN 64

static enum rp__proxy_topic topic_of(const rp_event *event)
{
    if (event->qp != NULL)
        return RP__PROXY_QP_EVENT;
    if (event->cq != NULL)
        return RP__PROXY_CQ_EVENT;
    return event->srq != NULL ? RP__PROXY_SRQ_EVENT : RP__PROXY_DEVICE_EVENT;
}

/* The event's text without the QP's name, which the client gives in its own terms. Its addresses
 * need no blanking: they are those of regions with remote rights, which the client knows. The QP is
 * not asked, since by now it may have been reset and have failed with a cause from another client.
 */
static const char *cause_of(const rp_event *event)
{
    const char *name_end = strstr(event->text, ": ");
    return name_end != NULL ? name_end + strlen(": ") : event->text;
}

static void forward(struct rp__session *session, const rp_event *event)
{
    const enum rp__proxy_topic topic = topic_of(event);
    struct served_object *object = event->context;
    if (topic != RP__PROXY_DEVICE_EVENT && object == NULL)
        return;
    struct rp__proxy_notice notice;
    rp__notice_init(&notice, topic, object);
    notice.event = event->type;
    notice.status = event->status;
    notice.port = event->port;
    notice.code = event->code;
    if (event->type == RP_EVENT_QP_REQ_ERR || event->type == RP_EVENT_QP_ACCESS_ERR)
        snprintf(notice.text, sizeof(notice.text), "%s", cause_of(event));
    else
        rp__copy_message(notice.text, event->text);
    rp__count(&session->counters[RP__PROXY_COUNT_EVENTS], 1);
    if (event->type == RP_EVENT_DEVICE_FATAL || event->type == RP_EVENT_DEVICE_REMOVED) {
        /* The kernel finishes a removal only once the device is closed, so don't wait for the
         * client to let go of it. */
        rp__session_end(
            session,
            rp_fail(event->type == RP_EVENT_DEVICE_REMOVED ? RP_ERR_NO_DEVICE : RP_ERR_DEVICE_LOST,
                    "%s", event->text));
        return;
    }
    if (topic == RP__PROXY_QP_EVENT && rp__qp_view(session, object, &notice.qp) != RP_OK)
        notice.qp.info.state = RP_QP_ERROR;
    rp_conn_info conn = {.size = sizeof(conn)};
    if (event->type == RP_EVENT_DISCONNECTED && rp_conn_query(event->qp, &conn) == RP_OK)
        notice.code = conn.flags;
    if (event->type == RP_EVENT_CONNECTED && session->revision != 0 &&
        rp_conn_query(event->qp, &conn) == RP_OK)
        notice.terms = conn.terms;
    rp__session_notify(session, &notice);
}

static bool forward_one(struct rp__session *session)
{
    rp_event event;
    if (session->ended || rp_event_wait(rp_device_events(session->device), &event, 0) != RP_OK)
        return false;
    forward(session, &event);
    rp__session_wait_until_read(session);
    return true;
}

static void on_events(struct rp__watch *watch, uint32_t events)
{
    (void)events;
    struct rp__session *session = RP__CONTAINER(watch, struct rp__session, event_watch);
    for (int turn = 0; turn < EVENTS_PER_TURN && forward_one(session); turn++)
        continue;
}

rp_status rp__watch_events(struct rp__session *session, rp_device *device)
{
    session->event_watch =
        (struct rp__watch){rp_event_queue_fd(rp_device_events(device)), on_events};
    return rp__loop_watch(session->loop, &session->event_watch, EPOLLIN);
}

void rp__forward_all_events(struct rp__session *session)
{
    while (forward_one(session))
        continue;
}
