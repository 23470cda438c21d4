/* Opening and closing a hub, and its events. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "mem/defaults.h"
#include "msg/acceptor.h"

#define DEFAULT_CHANNELS 256
#define DEFAULT_WINDOW 32
#define DEFAULT_HUB_MEMORY_THRESHOLD (UINT32_C(32) << 10)
#define DEFAULT_OTHER_MEMORY_THRESHOLD (UINT32_C(256) << 10)
#define DEFAULT_KEEPALIVE_MS 5000
#define DEFAULT_FAILOVER_MS 10000
#define DEFAULT_SPIN_US 50

static rp_status complete_attr(rp_hub *hub, const rp_hub_attr *given)
{
    rp_hub_attr *attr = &hub->attr;
    RP__TRY(RP__READ_ATTR(rp_hub_attr, attr, given, 0));
    hub->may_shrink = attr->max_channels == 0;
    attr->max_channels = RP__OR_DEFAULT(attr->max_channels, DEFAULT_CHANNELS);
    attr->window = RP__OR_DEFAULT(attr->window, DEFAULT_WINDOW);
    attr->keepalive_ms = RP__OR_DEFAULT(attr->keepalive_ms, DEFAULT_KEEPALIVE_MS);
    attr->failover_ms = RP__OR_DEFAULT(attr->failover_ms, DEFAULT_FAILOVER_MS);
    attr->spin_us = RP__OR_DEFAULT(attr->spin_us, DEFAULT_SPIN_US);
    if (attr->window > RP_HUB_WINDOW_MAX)
        return rp_fail(RP_ERR_LIMIT, "a window of %u is over the limit of %d", attr->window,
                       RP_HUB_WINDOW_MAX);
    if (attr->keepalive_ms < RP__KEEPALIVE_MIN_MS)
        return rp_fail(RP_ERR_INVALID, "keepalive_ms is %u; the least is %d", attr->keepalive_ms,
                       RP__KEEPALIVE_MIN_MS);
    if (attr->spin_us < RP_HUB_SPIN_NONE)
        return rp_fail(RP_ERR_INVALID, "spin_us is %d; use RP_HUB_SPIN_NONE, 0 or more",
                       attr->spin_us);
    hub->spin_ns = attr->spin_us > 0 ? (uint64_t)attr->spin_us * RP__NS_PER_US : 0;
    if (attr->zero_copy_threshold != 0)
        attr->zero_copy_threshold = RP__MAX(attr->zero_copy_threshold, RP__INLINE_PAYLOAD + 1);
    hub->hub_memory_threshold =
        RP__OR_DEFAULT(attr->zero_copy_threshold, DEFAULT_HUB_MEMORY_THRESHOLD);
    hub->other_memory_threshold =
        RP__OR_DEFAULT(attr->zero_copy_threshold, DEFAULT_OTHER_MEMORY_THRESHOLD);
    return RP_OK;
}

static rp_status start(rp_hub *hub, const char *devices, const rp_hub_attr *attr)
{
    RP__TRY(complete_attr(hub, attr));
    RP__TRY(rp__device_names_parse(devices, &hub->devices));
    hub->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (hub->epoll_fd < 0)
        return rp__fail_errno(errno, "cannot create the hub's epoll set");
    RP__TRY(rp__flag_open(&hub->kick));
    RP__TRY(rp__hub_watch(hub, hub->kick.fd, RP__WAKE_KICK));
    RP__TRY(rp_event_queue_create(NULL, &hub->device_events));
    RP__TRY(rp__hub_watch(hub, rp_event_queue_fd(hub->device_events), RP__WAKE_EVENT));
    for (uint32_t i = 0; i < hub->devices.count; i++)
        RP__TRY(rp__context_open(hub, i));
    hub->may_shrink = false;
    return rp__service_start(hub);
}

/* It can be repeated after RP_ERR_BUSY. */
static rp_status dismantle(rp_hub *hub)
{
    rp__service_stop(hub);
    RP__LIST_EACH (node, &hub->channels)
        rp__channel_destroy(RP__CONTAINER(node, rp_channel, hub_node));
    for (uint32_t i = 0; i < RP_HUB_DEVICES_MAX; i++) {
        if (hub->contexts[i] != NULL)
            rp__context_retire(hub->contexts[i], "the hub is closing");
    }
    rp__release_stuck_pins(hub);
    RP__LIST_EACH (node, &hub->retired_contexts)
        RP__TRY(rp__context_close(RP__CONTAINER(node, struct rp__hub_context, retired_node)));
    RP__TRY(rp_event_queue_destroy(hub->device_events));
    rp__flag_close(&hub->kick);
    rp__flag_close(&hub->event_flag);
    if (hub->epoll_fd >= 0)
        close(hub->epoll_fd);
    rp__lock_destroy(&hub->lock);
    free(hub);
    return RP_OK;
}

static rp_status open_hub(const char *devices, const rp_hub_attr *attr, rp_hub **opened)
{
    RP__REQUIRE(opened);
    rp_hub *hub = calloc(1, sizeof(*hub));
    if (hub == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "cannot open a hub: memory ran out");
    hub->process = getpid();
    rp__lock_init(&hub->lock, false);
    rp__list_init(&hub->channels);
    rp__list_init(&hub->acceptors);
    rp__list_init(&hub->regions);
    rp__list_init(&hub->retired_contexts);
    rp__list_init(&hub->stuck_pins);
    hub->epoll_fd = hub->kick.fd = hub->event_flag.fd = -1;
    const rp_status status = start(hub, devices, attr);
    if (status != RP_OK) {
        const struct rp__saved_error cause = rp__save_error();
        dismantle(hub);
        return rp_fail(status, "cannot open a hub: %s", cause.text);
    }
    *opened = hub;
    return RP_OK;
}

rp_status rp_hub_open(const char *devices, const rp_hub_attr *attr, rp_hub **hub)
{
    return RP__TRACED(open_hub(devices, attr, hub));
}

static rp_status close_hub(rp_hub *hub)
{
    uint32_t channels = 0;
    uint32_t acceptors = 0;
    uint32_t regions = 0;
    RP__TRY(rp__hub_check_process(hub));
    struct rp__call call = rp__call_enter(hub, 0);
    RP__LIST_EACH (node, &hub->channels)
        channels += RP__CONTAINER(node, rp_channel, hub_node)->holder == RP__HELD_BY_CALLER;
    RP__LIST_EACH (node, &hub->acceptors)
        acceptors += !RP__CONTAINER(node, rp_acceptor, hub_node)->closed;
    RP__LIST_EACH (node, &hub->regions)
        regions++;
    rp__call_leave(&call);
    if (channels + acceptors + regions > 0)
        return rp_fail(RP_ERR_BUSY,
                       "cannot close the hub: it still has channels or streams (%u), acceptors "
                       "(%u) and pieces of hub memory (%u)",
                       channels, acceptors, regions);
    return dismantle(hub);
}

rp_status rp_hub_close(rp_hub *hub)
{
    return hub != NULL ? RP__TRACED(close_hub(hub)) : RP_OK;
}

rp_status rp__hub_check_process(const rp_hub *hub)
{
    if (hub->process == getpid())
        return RP_OK;
    return rp_fail(RP_ERR_STATE,
                   "the hub belongs to process %d; a forked child opens its own, and can import an "
                   "exported stream",
                   (int)hub->process);
}

struct rp__hub_context *rp__hub_any_context(const rp_hub *hub)
{
    for (uint32_t i = 0; i < hub->devices.count; i++) {
        if (hub->contexts[i] != NULL)
            return hub->contexts[i];
    }
    rp_fail(RP_ERR_DEVICE_LOST, "every device of the hub is lost; try again when one is back");
    return NULL;
}

static void show_events(rp_hub *hub)
{
    if (hub->event_flag.fd >= 0)
        rp__flag_set(&hub->event_flag, hub->events_taken != hub->events_raised);
}

void rp__hub_raise(rp_hub *hub, rp_hub_event_type type, uint64_t channel_id, uint32_t device,
                   const char *format, ...)
{
    if (hub->events_raised - hub->events_taken == RP__HUB_EVENTS) {
        hub->events_taken++;
        hub->events_dropped++;
    }
    rp_hub_event *event = &hub->events[hub->events_raised++ % RP__HUB_EVENTS];
    *event = (rp_hub_event){.type = type, .channel_id = channel_id};
    memcpy(event->device_name, hub->devices.names[device], RP_NAME_MAX);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(event->text, sizeof(event->text), format, arguments);
    va_end(arguments);
    RP_LOG(RP_LOG_EVENT, "%s", event->text);
    rp__wake(hub, &hub->event_waiters);
    show_events(hub);
}

rp_status rp_hub_wait_event(rp_hub *hub, rp_hub_event *event, int timeout_ms)
{
    RP__REQUIRE(hub);
    RP__REQUIRE(event);
    RP__TRY(rp__check_timeout(timeout_ms));
    RP__TRY(rp__hub_check_process(hub));
    struct rp__call call = rp__call_enter(hub, timeout_ms);
    while (hub->events_taken == hub->events_raised && rp__call_sleep(&call, &hub->event_waiters))
        continue;
    const bool taken = hub->events_taken != hub->events_raised;
    if (taken) {
        *event = hub->events[hub->events_taken++ % RP__HUB_EVENTS];
        event->dropped = hub->events_dropped;
        hub->events_dropped = 0;
        show_events(hub);
    }
    rp__call_leave(&call);
    return taken ? RP_OK : rp__fail_waiting(timeout_ms, "the hub has no event");
}

int rp_hub_fd(rp_hub *hub)
{
    RP__REQUIRE(hub);
    RP__TRY(rp__hub_check_process(hub));
    struct rp__call call = rp__call_enter(hub, 0);
    const rp_status status = hub->event_flag.fd < 0 ? rp__flag_open(&hub->event_flag) : RP_OK;
    show_events(hub);
    const int fd = hub->event_flag.fd;
    rp__call_leave(&call);
    return status == RP_OK ? fd : status;
}
