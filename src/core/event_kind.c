/* What each event means, and the sentences of those that backends raise. */
#include <stdio.h>

#include "core/device.h"
#include "core/event.h"
#include "core/hotplug.h"
#include "core/names.h"

static rp_event_class class_of(rp_event_type type)
{
    switch (type) {
    case RP_EVENT_CQ_ERR:
        return RP_CLASS_OVERFLOW;
    case RP_EVENT_DEVICE_FATAL:
    case RP_EVENT_PORT_ERR:
    case RP_EVENT_LID_CHANGE:
    case RP_EVENT_PKEY_CHANGE:
    case RP_EVENT_SM_CHANGE:
    case RP_EVENT_GID_CHANGE:
    case RP_EVENT_DEVICE_ADDED:
    case RP_EVENT_DEVICE_REMOVED:
        return RP_CLASS_DEVICE;
    case RP_EVENT_QP_FATAL:
    case RP_EVENT_QP_REQ_ERR:
    case RP_EVENT_QP_ACCESS_ERR:
    case RP_EVENT_SQ_DRAINED:
    case RP_EVENT_QP_LAST_WQE_REACHED:
    case RP_EVENT_SRQ_ERR:
    case RP_EVENT_SRQ_LIMIT_REACHED:
    case RP_EVENT_WQ_FATAL:
        return RP_CLASS_ENDPOINT;
    case RP_EVENT_COMM_EST:
        return RP_CLASS_ESTABLISHED;
    case RP_EVENT_CONNECTED:
    case RP_EVENT_CONNECT_FAILED:
    case RP_EVENT_DISCONNECTED:
        return RP_CLASS_CONNECTION;
    default:
        return RP_CLASS_NOTICE;
    }
}

static bool is_fatal(rp_event_type type)
{
    switch (type) {
    case RP_EVENT_CQ_ERR:
    case RP_EVENT_QP_FATAL:
    case RP_EVENT_QP_REQ_ERR:
    case RP_EVENT_QP_ACCESS_ERR:
    case RP_EVENT_DEVICE_FATAL:
    case RP_EVENT_SRQ_ERR:
    case RP_EVENT_WQ_FATAL:
    case RP_EVENT_DISCONNECTED:
    case RP_EVENT_DEVICE_REMOVED:
        return true;
    default:
        return false;
    }
}

void rp__event_classify(rp_event *event)
{
    event->event_class = class_of(event->type);
    /* A failed attempt leaves the QP in INIT, unless it had gone too far for that. */
    event->fatal = is_fatal(event->type) || (event->type == RP_EVENT_CONNECT_FAILED &&
                                             event->qp != NULL && event->qp->state != RP_QP_INIT);
}

void rp__raise_object_event(struct rp__object *object, rp_event_type type)
{
    char text[RP_TEXT_MAX];
    snprintf(text, sizeof(text), "%s on %s: %s", rp__object_name(object).text,
             object->device->info.name, rp__event_type_text(type));
    rp__events_post_object(object, &(struct rp__event_note){.type = type, .text = text});
}

void rp__raise_device_event(rp_device *device, rp_event_type type, uint32_t port, uint32_t code)
{
    char where[sizeof(" port 4294967295")] = "";
    char number[sizeof(" (code 4294967295)")] = "";
    char text[RP_TEXT_MAX];
    if (port != 0)
        snprintf(where, sizeof(where), " port %u", port);
    if (type == RP_EVENT_UNKNOWN)
        snprintf(number, sizeof(number), " (code %u)", code);
    snprintf(text, sizeof(text), "%s%s: %s%s", device->info.name, where, rp__event_type_text(type),
             number);
    const struct rp__event_note note = {.type = type, .code = code, .port = port, .text = text};
    rp__events_post_device(device, &note);
}

void rp__raise_presence_event(rp_event_type type, const char *device_name)
{
    char text[RP_TEXT_MAX];
    snprintf(text, sizeof(text), "%s: %s", device_name, rp__event_type_text(type));
    rp__events_post_presence(device_name, &(struct rp__event_note){.type = type, .text = text});
}
