/* Passing the real device's async events on to its client. */
#include <string.h>

#include "proxy/server/session.h"

#define EVENTS_PER_TURN 64

void rp__notice_init(struct rp__proxy_notice *notice, enum rp__proxy_topic topic,
                     const struct rp__held *object)
{
    memset(notice, 0, sizeof(*notice));
    notice->topic = topic;
    if (object != NULL) {
        notice->handle = object->handle;
        notice->serial = object->serial;
    }
}

static enum rp__proxy_topic topic_of(const rp_event *event)
{
    if (event->qp != NULL)
        return RP__PROXY_QP_EVENT;
    if (event->cq != NULL)
        return RP__PROXY_CQ_EVENT;
    return event->srq != NULL ? RP__PROXY_SRQ_EVENT : RP__PROXY_DEVICE_EVENT;
}

static void forward(struct rp__session *session, const rp_event *event)
{
    const enum rp__proxy_topic topic = topic_of(event);
    struct rp__held *object = event->context;
    if (topic != RP__PROXY_DEVICE_EVENT && object == NULL)
        return;
    struct rp__proxy_notice notice;
    rp__notice_init(&notice, topic, object);
    notice.event = event->type;
    notice.status = event->status;
    notice.port = event->port;
    notice.code = event->code;
    rp__copy_sentence(notice.text, event->text);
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
    rp__session_send(session, RP__PROXY_NOTICE, &notice, sizeof(notice), -1);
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

void rp__forward_events(struct rp__session *session)
{
    for (int turn = 0; turn < EVENTS_PER_TURN && forward_one(session); turn++)
        continue;
}

void rp__forward_all_events(struct rp__session *session)
{
    while (forward_one(session))
        continue;
}
