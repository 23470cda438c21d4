#include "msg/events.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "msg/hub.h"

static void update_flag(struct rp__hub_events *events)
{
    if (events->flag.fd >= 0)
        rp__flag_set(&events->flag, events->taken != events->raised);
}

void rp__hub_raise(rp_hub *hub, rp_hub_event_type type, uint64_t channel_id, uint32_t device,
                   const char *format, ...)
{
    struct rp__hub_events *events = &hub->events;
    if (events->raised - events->taken == RP__HUB_EVENTS) {
        events->taken++;
        events->dropped++;
    }
    rp_hub_event *event = &events->ring[events->raised++ % RP__HUB_EVENTS];
    *event = (rp_hub_event){.type = type, .channel_id = channel_id};
    events->by_type[type]++;
    memcpy(event->device_name, hub->names.devices[device], RP_NAME_MAX);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(event->text, sizeof(event->text), format, arguments);
    va_end(arguments);
    RP_LOG(RP_LOG_EVENT, "%s", event->text);
    rp__wake(hub, &events->waiters);
    update_flag(events);
}

rp_status rp_hub_wait_event(rp_hub *hub, rp_hub_event *event, int timeout_ms)
{
    RP__REQUIRE(event);
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, timeout_ms));
    struct rp__hub_events *events = &hub->events;
    rp_status status = RP_OK;
    while (status == RP_OK && events->taken == events->raised)
        status = rp__call_sleep(&call, &events->waiters);
    if (status == RP_OK) {
        *event = events->ring[events->taken++ % RP__HUB_EVENTS];
        event->dropped = events->dropped;
        events->dropped = 0;
        update_flag(events);
    }
    rp__call_end(&call);
    return rp__call_explain(&call, status, "the hub has no event");
}

int rp_hub_fd(rp_hub *hub)
{
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    struct rp__flag *flag = &hub->events.flag;
    const rp_status status = flag->fd < 0 ? rp__flag_open(flag) : RP_OK;
    update_flag(&hub->events);
    const int fd = flag->fd;
    rp__call_end(&call);
    return status == RP_OK ? fd : status;
}
