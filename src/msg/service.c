#include "msg/service.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "msg/acceptor.h"
#include "msg/progress.h"

/* While the application polls, the CQs stay unarmed and this thread looks in so often. */
#define STANDBY_MS 4
#define EVENTS_PER_TURN_MIN 64
/* Closing goes in steps, each of which frees what the next needs: QPs, regions, the device. */
#define CLOSING_PASSES 3

struct rp__service {
    rp_hub *hub;
    pthread_t thread;
    bool running;
    bool stopping;
    struct rp__watch events;
};

/* A change to one port of a context, or to all of it if `port` is 0. */
struct outage {
    const struct rp__hub_context *context;
    uint32_t port;
    const char *reason;
};

static void leave_path(rp_channel *channel, void *argument)
{
    const struct outage *outage = argument;
    const struct rp__connection *conn = channel->conn;
    if (conn != NULL && conn->context == outage->context &&
        (outage->port == 0 || conn->port == outage->port))
        rp__channel_lose_path(channel, outage->reason);
}

static void retry_now(rp_channel *channel, void *unused)
{
    (void)unused;
    if (channel->conn == NULL && channel->state == RP_CHANNEL_RESUMING) {
        channel->route.act_at_ns = 0;
        rp__channel_set_timer(channel, 0);
    }
}

/* Takes a context out of use. It stays open until its QPs, frames and regions have gone. */
static void retire(struct rp__hub_context *context, const char *reason)
{
    rp_hub *hub = context->hub;
    struct rp__hub_device *device = context->owner;
    context->retired = true;
    context->users++;
    hub->contexts[context->index] = NULL;
    rp__loop_unwatch(hub->loop, &context->cq_watch);
    rp__list_append(&device->retired, &context->retired_node);
    rp__channels_visit(hub, leave_path, &(struct outage){context, 0, reason});
    rp__acceptors_follow_device(hub, context->index);
    rp__regions_leave(context);
    rp__worker_submit_all(&device->worker, &device->parked);
    rp__context_put(context);
}

static void lose_device(struct rp__hub_context *context, const char *reason)
{
    rp_hub *hub = context->hub;
    struct rp__hub_device *device = context->owner;
    rp__hub_raise(hub, RP_HUB_DEVICE_DOWN, 0, context->index, "%s is lost: %s",
                  hub->names.devices[context->index], reason);
    device->lost_at_ns = rp__now_ns();
    retire(context, reason);
    rp__hub_schedule(hub, &device->timer, rp__retry_time(device->lost_at_ns));
}

/* Waking the thread is enough, since each of its turns polls. */
static void on_cq(struct rp__watch *watch, uint32_t events)
{
    (void)watch;
    (void)events;
}

/* Releases the lock. */
static rp_status open_device(rp_hub *hub, uint32_t index, bool may_shrink)
{
    struct rp__hub_context *context = NULL;
    rp__hub_release(hub);
    rp_status status = rp__context_open(hub, index, may_shrink, &context);
    rp__hub_acquire(hub);
    RP__TRY(status);
    /* A CQ's descriptor stays readable until somebody arms it again, which may be never. */
    context->cq_watch.ready = on_cq;
    status = rp__loop_watch(hub->loop, &context->cq_watch, EPOLLIN | EPOLLET);
    hub->contexts[index] = context;
    if (hub->names.devices[index][0] == '\0')
        snprintf(hub->names.devices[index], RP_NAME_MAX, "%s", rp_device_name(context->device));
    if (status != RP_OK)
        retire(context, "");
    rp__loop_wake(hub->loop);
    return status;
}

/* Releases the lock. Only the device's worker takes contexts off the list. */
static void close_retired(rp_hub *hub, struct rp__hub_device *device)
{
    struct rp__list unchecked;
    rp__list_init(&unchecked);
    rp__list_move_all(&device->retired, &unchecked);
    while (!rp__list_empty(&unchecked)) {
        struct rp__hub_context *context =
            RP__CONTAINER(unchecked.next, struct rp__hub_context, retired_node);
        rp__list_remove(&context->retired_node);
        rp_status status = RP_ERR_BUSY;
        if (rp__context_is_unused(context)) {
            rp__hub_release(hub);
            status = rp__context_close(context);
            rp__hub_acquire(hub);
        }
        if (status != RP_OK)
            rp__list_append(&device->retired, &context->retired_node);
    }
}

/* Frees what has fallen idle, and opens a lost device again. An idle hub sets no timer for it. */
static void maintain(struct rp__job *job)
{
    struct rp__hub_device *device = RP__CONTAINER(job, struct rp__hub_device, maintenance);
    rp_hub *hub = device->worker.hub;
    const uint32_t index = (uint32_t)(device - hub->devices);
    close_retired(hub, device);
    struct rp__hub_context *context = hub->contexts[index];
    bool more = !rp__list_empty(&device->retired) || !rp__list_empty(&device->parked);
    bool unparks = !rp__list_empty(&device->retired);
    if (context != NULL) {
        more |= rp__context_trim(context);
        if (!rp__list_empty(&device->parked)) {
            rp__hub_release(hub);
            unparks |= rp__context_has_active_port(context);
            rp__hub_acquire(hub);
        }
    } else if (!hub->closing && open_device(hub, index, false) == RP_OK) {
        rp__hub_raise(hub, RP_HUB_DEVICE_UP, 0, index, "%s is back", hub->names.devices[index]);
        rp__acceptors_follow_device(hub, index);
    } else {
        rp__hub_schedule(hub, &device->timer, rp__retry_time(device->lost_at_ns));
    }
    if (unparks)
        rp__worker_submit_all(&device->worker, &device->parked);
    if (more)
        rp__hub_schedule(hub, &device->timer, rp__now_ns() + RP__TIDY_INTERVAL_NS);
}

static void on_device_timer(struct rp__timer *timer)
{
    struct rp__hub_device *device = RP__CONTAINER(timer, struct rp__hub_device, timer);
    const rp_hub *hub = device->worker.hub;
    struct rp__hub_context *context = hub->contexts[device - hub->devices];
    if (context != NULL && context->broken)
        lose_device(context, "its queues have stopped working");
    else
        rp__worker_submit(&device->worker, &device->maintenance);
}

/* Handles what has arrived by now: the poll ends at the first short batch, or when it has taken as
 * much as the CQ can have held. */
static void poll_to_the_end(rp_hub *hub, uint32_t index)
{
    rp_wc wcs[RP__POLL_BATCH];
    int count = RP__POLL_BATCH;
    for (uint32_t taken = 0; count == RP__POLL_BATCH && hub->contexts[index] != NULL &&
                             taken <= rp_cq_depth(hub->contexts[index]->cq);
         taken += RP__POLL_BATCH) {
        count = rp_cq_poll(hub->contexts[index]->cq, wcs, RP__POLL_BATCH);
        rp__context_handle(hub->contexts[index], wcs, count);
        rp__hub_yield(hub);
    }
}

static void on_qp_event(rp_hub *hub, const rp_event *event)
{
    const uint32_t handle = (uint32_t)(uintptr_t)event->context;
    const struct rp__connection *conn = rp__handles_find(&hub->connections, handle);
    if (conn != NULL && conn->channel != NULL && event->type == RP_EVENT_DISCONNECTED) {
        /* A peer's last frames come before the news that it has gone. */
        poll_to_the_end(hub, conn->context->index);
        conn = rp__handles_find(&hub->connections, handle);
    }
    if (conn != NULL && conn->channel != NULL)
        rp__channel_on_event(conn->channel, event);
}

static void on_device_event(rp_hub *hub, const rp_event *event)
{
    struct rp__hub_device *device = event->context;
    struct rp__hub_context *context = device != NULL ? hub->contexts[device - hub->devices] : NULL;
    if (context == NULL || context->device != event->device)
        return;
    if (event->type == RP_EVENT_PORT_ERR) {
        /* An adapter keeps retrying on a dead port for a long time, so don't wait for that. */
        rp__channels_visit(hub, leave_path, &(struct outage){context, event->port, event->text});
    } else if (event->type == RP_EVENT_PORT_ACTIVE) {
        rp__worker_submit_all(&device->worker, &device->parked);
        rp__channels_visit(hub, retry_now, NULL);
    } else if (event->type == RP_EVENT_DEVICE_FATAL || event->type == RP_EVENT_DEVICE_REMOVED ||
               event->type == RP_EVENT_CQ_ERR) {
        lose_device(context, event->text);
    }
}

static void on_events(struct rp__watch *watch, uint32_t epoll_events)
{
    rp_hub *hub = RP__CONTAINER(watch, struct rp__service, events)->hub;
    rp_event event;
    (void)epoll_events;
    for (uint32_t left = EVENTS_PER_TURN_MIN + hub->channels.count;
         left > 0 && rp_event_wait(hub->device_events, &event, 0) == RP_OK; left--) {
        if (event.qp != NULL)
            on_qp_event(hub, &event);
        else
            on_device_event(hub, &event);
        rp__hub_yield(hub);
    }
}

/* Returns when there is something to do. Standing by takes no lock, so the polling thread keeps the
 * lock's bias. */
static void stand_by(rp_hub *hub, int timeout_ms)
{
    const uint64_t deadline_ns = rp__deadline(timeout_ms);
    do
        timeout_ms = rp__timeout_until(RP__MIN(deadline_ns, rp__deadline(STANDBY_MS)));
    while (timeout_ms > 0 && !rp__loop_sleep(hub->loop, timeout_ms) &&
           atomic_exchange(&hub->polled, false));
}

static void *serve(void *argument)
{
    rp_hub *hub = argument;
    for (rp__hub_acquire(hub); !hub->service->stopping; rp__hub_acquire(hub)) {
        /* Timers judge peers by their silence, so a busy hub first hears all that they have said.
         */
        for (uint32_t i = 0; i < hub->names.count; i++)
            poll_to_the_end(hub, i);
        rp__loop_dispatch(hub->loop);
        const bool standing_by = atomic_exchange(&hub->polled, false) && hub->sleepers == 0 &&
                                 hub->descriptors == 0 && !rp__ready_is_awaited(&hub->ready);
        const bool more = hub->service->stopping || (!standing_by && rp__hub_poll(hub, true));
        const int timeout_ms = more ? 0 : rp__loop_timeout(hub->loop);
        rp__hub_release(hub);
        if (timeout_ms == 0)
            rp__hub_let_others_in(hub);
        else if (standing_by)
            stand_by(hub, timeout_ms);
        else
            rp__loop_sleep(hub->loop, timeout_ms);
    }
    rp__hub_release(hub);
    return NULL;
}

rp_status rp__service_start(rp_hub *hub, bool may_shrink)
{
    struct rp__service *service = hub->service = malloc(sizeof(*service));
    if (service == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "memory ran out");
    *service = (struct rp__service){
        .hub = hub, .events = {.fd = rp_event_queue_fd(hub->device_events), .ready = on_events}};
    for (uint32_t i = 0; i < hub->names.count; i++) {
        struct rp__hub_device *device = &hub->devices[i];
        rp__list_init(&device->retired);
        rp__list_init(&device->parked);
        device->maintenance.run = maintain;
        device->timer.fire = on_device_timer;
        RP__TRY(rp__worker_start(&device->worker, hub));
    }
    rp__hub_acquire(hub);
    rp_status status = rp__loop_watch(hub->loop, &service->events, EPOLLIN);
    for (uint32_t i = 0; status == RP_OK && i < hub->names.count; i++)
        status = open_device(hub, i, may_shrink);
    rp__hub_release(hub);
    RP__TRY(status);
    RP__TRY(rp__thread_start(&service->thread, "rp-hub", serve, hub));
    service->running = true;
    return RP_OK;
}

void rp__service_stop(rp_hub *hub)
{
    if (hub->service == NULL || !hub->service->running)
        return;
    rp__hub_acquire(hub);
    hub->service->stopping = true;
    rp__loop_wake(hub->loop);
    rp__hub_release(hub);
    pthread_join(hub->service->thread, NULL);
    hub->service->running = false;
}

static void destroy_channel(rp_channel *channel, void *unused)
{
    (void)unused;
    rp__channel_destroy(channel);
}

static bool close_device(struct rp__call *call, uint32_t index)
{
    struct rp__hub_device *device = &call->hub->devices[index];
    for (int pass = 0; pass < CLOSING_PASSES; pass++) {
        /* A job that was opening the device may have finished during the last pass. */
        if (call->hub->contexts[index] != NULL)
            retire(call->hub->contexts[index], "the hub is closing");
        rp__worker_submit_all(&device->worker, &device->parked);
        rp__worker_flush(&device->worker, call);
        rp__worker_submit(&device->worker, &device->maintenance);
        rp__worker_flush(&device->worker, call);
        if (call->hub->contexts[index] == NULL && rp__list_empty(&device->retired))
            return true;
    }
    return false;
}

rp_status rp__service_close(rp_hub *hub)
{
    if (hub->service == NULL)
        return RP_OK;
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    rp_status status = RP_OK;
    hub->closing = true;
    if (hub->channels.count > 0)
        rp__channels_visit(hub, destroy_channel, NULL);
    for (uint32_t i = 0; i < hub->names.count && hub->devices[i].worker.started; i++) {
        if (!close_device(&call, i))
            status = rp_fail(RP_ERR_BUSY,
                             "cannot close the hub: a stopped peer or daemon still holds memory of "
                             "%s; try again later",
                             hub->names.devices[i]);
    }
    rp__call_end(&call);
    RP__TRY(status);
    for (uint32_t i = 0; i < hub->names.count; i++)
        rp__worker_stop(&hub->devices[i].worker);
    free(hub->service);
    hub->service = NULL;
    return RP_OK;
}
