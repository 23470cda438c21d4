/* The hub's thread. It handles events, requests and timers, and completions too whenever the
 * application is not polling for them itself. */
#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/loop.h"
#include "msg/acceptor.h"

/* While the application polls, the CQs stay unarmed and this thread looks in so often. */
#define STANDBY_MS 4
#define BATCHES_PER_TURN 16
#define EVENTS_PER_TURN 64
#define RETRY_MIN_NS RP__NS_PER_MS
#define RETRY_MAX_NS (40 * RP__NS_PER_MS)
#define RETRY_SLOWLY_AFTER_NS (10 * RP__NS_PER_S)
#define RETRY_SLOW_NS (500 * RP__NS_PER_MS)
#define REAP_INTERVAL_NS (10 * RP__NS_PER_MS)
#define WATCH_INTERVAL_NS (8 * RP__NS_PER_MS)
#define TIDY_INTERVAL_NS RP__NS_PER_S

uint64_t rp__retry_time(uint64_t now_ns, uint64_t since_ns)
{
    const uint64_t elapsed = now_ns - RP__MIN(now_ns, since_ns);
    if (elapsed > RETRY_SLOWLY_AFTER_NS)
        return now_ns + RETRY_SLOW_NS;
    return now_ns + RP__MIN(RP__MAX(elapsed / 8, RETRY_MIN_NS), RETRY_MAX_NS);
}

void rp__hub_schedule(rp_hub *hub, uint64_t when_ns)
{
    if (when_ns >= hub->due_ns)
        return;
    hub->due_ns = when_ns;
    if (!hub->serving)
        rp__flag_set(&hub->kick, true);
}

rp_status rp__hub_watch(rp_hub *hub, int fd, enum rp__wake_source wake)
{
    /* A CQ's descriptor stays readable until somebody arms it again, which may be never. */
    struct epoll_event event = {.events = EPOLLIN | (wake == RP__WAKE_CQ ? EPOLLET : 0),
                                .data.u32 = wake};
    if (epoll_ctl(hub->epoll_fd, EPOLL_CTL_ADD, fd, &event) != 0)
        return rp__fail_errno(errno, "cannot watch a descriptor for the hub");
    return RP_OK;
}

void rp__hub_unwatch(rp_hub *hub, int fd)
{
    epoll_ctl(hub->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
}

static void poll_a_while(rp_hub *hub)
{
    for (int i = 0; i < BATCHES_PER_TURN && rp__hub_poll(hub, false); i++)
        hub->had_traffic = true;
}

static void lose_device(struct rp__hub_context *context, const char *reason)
{
    rp_hub *hub = context->hub;
    const uint32_t index = context->index;
    rp__hub_raise(hub, RP_HUB_DEVICE_DOWN, 0, index, "%s is lost: %s", hub->devices.names[index],
                  reason);
    rp__context_retire(context, reason);
    hub->lost_at_ns[index] = rp__now_ns();
    hub->reopen_at_ns[index] = rp__retry_time(hub->lost_at_ns[index], hub->lost_at_ns[index]);
    hub->tidy_at_ns = 0;
    rp__hub_schedule(hub, 0);
}

/* An adapter keeps retrying on a dead port for a long time, so don't wait for it to give up. */
static void on_port_change(struct rp__hub_context *context, const rp_event *event)
{
    rp_port_info port = {.size = sizeof(port)};
    const bool is_back =
        rp_port_query(context->device, event->port, &port) == RP_OK && port.state == RP_PORT_ACTIVE;
    if (is_back)
        rp__hub_schedule(context->hub, 0);
    RP__LIST_EACH (node, &context->hub->channels) {
        rp_channel *channel = RP__CONTAINER(node, rp_channel, hub_node);
        const struct rp__connection *conn = channel->conn;
        if (is_back && conn == NULL && channel->state == RP_CHANNEL_RESUMING) {
            channel->act_at_ns = 0;
            rp__channel_set_timer(channel, 0);
        } else if (!is_back && conn != NULL && conn->context == context &&
                   conn->port == event->port) {
            rp__channel_lose_path(channel, event->text);
        }
    }
}

static void on_event(const rp_event *event)
{
    if (event->qp != NULL) {
        const struct rp__connection *conn = event->context;
        if (conn->channel != NULL)
            rp__channel_on_event(conn->channel, event);
        return;
    }
    struct rp__hub_context *context = event->context;
    if (context == NULL || context->retired)
        return;
    if (event->type == RP_EVENT_PORT_ERR || event->type == RP_EVENT_PORT_ACTIVE)
        on_port_change(context, event);
    else if (event->type == RP_EVENT_DEVICE_FATAL || event->type == RP_EVENT_DEVICE_REMOVED ||
             event->type == RP_EVENT_CQ_ERR || event->type == RP_EVENT_SRQ_ERR)
        lose_device(context, event->text);
}

static void take_events(rp_hub *hub)
{
    rp_event event;
    for (int i = 0; i < EVENTS_PER_TURN && rp_event_wait(hub->device_events, &event, 0) == RP_OK;
         i++) {
        /* A peer's last frames come before the news that it has gone. */
        if (event.type == RP_EVENT_DISCONNECTED || event.type == RP_EVENT_QP_LAST_WQE_REACHED)
            poll_a_while(hub);
        on_event(&event);
    }
}

static void tend_device(rp_hub *hub, uint32_t index, uint64_t now_ns)
{
    if (hub->contexts[index] != NULL && hub->contexts[index]->broken)
        lose_device(hub->contexts[index], "its queues have stopped working");
    struct rp__hub_context *context = hub->contexts[index];
    if (context != NULL) {
        if (rp__context_reap(context))
            rp__hub_schedule(hub, now_ns + REAP_INTERVAL_NS);
        return;
    }
    if (now_ns >= hub->reopen_at_ns[index]) {
        if (rp__context_open(hub, index) == RP_OK) {
            rp__hub_raise(hub, RP_HUB_DEVICE_UP, 0, index, "%s is back", hub->devices.names[index]);
            return;
        }
        hub->reopen_at_ns[index] = rp__retry_time(now_ns, hub->lost_at_ns[index]);
    }
    rp__hub_schedule(hub, hub->reopen_at_ns[index]);
}

/* Frees what has fallen idle. An idle hub sets no timer for it. */
static void tidy(rp_hub *hub, uint64_t now_ns)
{
    const bool due = now_ns >= hub->tidy_at_ns;
    bool more = !rp__list_empty(&hub->stuck_pins) || !rp__list_empty(&hub->retired_contexts);
    if (due) {
        hub->tidy_at_ns = now_ns + TIDY_INTERVAL_NS;
        rp__release_stuck_pins(hub);
        RP__LIST_EACH (node, &hub->retired_contexts)
            rp__context_close(RP__CONTAINER(node, struct rp__hub_context, retired_node));
    }
    for (uint32_t i = 0; due && i < hub->devices.count; i++)
        more |= hub->contexts[i] != NULL && rp__context_trim(hub->contexts[i]);
    if (more || !due)
        rp__hub_schedule(hub, hub->tidy_at_ns);
}

static void run_timers(rp_hub *hub, uint64_t now_ns)
{
    hub->due_ns = RP__NEVER;
    for (uint32_t i = 0; i < hub->devices.count; i++)
        tend_device(hub, i, now_ns);
    rp__hub_schedule(hub, rp__acceptors_relisten(hub, now_ns));
    RP__LIST_EACH (node, &hub->channels) {
        rp_channel *channel = RP__CONTAINER(node, rp_channel, hub_node);
        if (rp__channel_is_spent(channel) ||
            (channel->holder == RP__HELD_BY_HUB && now_ns >= channel->abandon_at_ns)) {
            rp__channel_destroy(channel);
            continue;
        }
        if (now_ns >= channel->due_ns)
            rp__channel_tick(channel, now_ns);
        rp__hub_schedule(hub, channel->due_ns);
    }
    tidy(hub, now_ns);
}

/* Returns when to watch again. */
static uint64_t watch_channels(rp_hub *hub, uint64_t now_ns)
{
    if (hub->watch_at_ns != 0 && now_ns >= hub->watch_at_ns) {
        hub->watch_at_ns = 0;
        RP__LIST_EACH (node, &hub->channels)
            hub->had_traffic |= rp__channel_watch(RP__CONTAINER(node, rp_channel, hub_node));
    }
    if (hub->watch_at_ns == 0 && hub->had_traffic) {
        hub->watch_at_ns = now_ns + WATCH_INTERVAL_NS;
        hub->had_traffic = false;
    }
    return hub->watch_at_ns != 0 ? hub->watch_at_ns : RP__NEVER;
}

struct loop_state {
    bool woke[RP__WAKE_COUNT];
    bool standing_by;
    uint64_t due_ns;
};

static void serve(rp_hub *hub, struct loop_state *state)
{
    hub->serving = true;
    rp__flag_set(&hub->kick, false);
    poll_a_while(hub);
    if (state->woke[RP__WAKE_EVENT])
        take_events(hub);
    if (state->woke[RP__WAKE_LISTENER])
        rp__acceptors_serve(hub);
    const uint64_t now = rp__now_ns();
    if (now >= hub->due_ns)
        run_timers(hub, now);
    const bool polled = atomic_exchange(&hub->polled, false);
    hub->had_traffic |= polled || state->standing_by;
    const uint64_t watch_at_ns = watch_channels(hub, now);
    state->standing_by = polled && hub->sleepers == 0 && hub->descriptors == 0;
    const bool more = !state->standing_by && rp__hub_poll(hub, true);
    hub->had_traffic |= more;
    state->due_ns = more ? 0 : RP__MIN(hub->due_ns, watch_at_ns);
    hub->serving = false;
}

/* Returns when there is something to do. Standing by takes no lock. */
static void rest(rp_hub *hub, struct loop_state *state)
{
    struct epoll_event events[16];
    int count = 0;
    int timeout_ms = 0;
    do {
        timeout_ms = rp__timeout_until(state->due_ns);
        if (state->standing_by && (timeout_ms < 0 || timeout_ms > STANDBY_MS))
            timeout_ms = STANDBY_MS;
        count = epoll_wait(hub->epoll_fd, events, RP__COUNT(events), timeout_ms);
    } while (count == 0 && timeout_ms > 0 && state->standing_by &&
             atomic_exchange(&hub->polled, false));
    memset(state->woke, 0, sizeof(state->woke));
    for (int i = 0; i < count; i++)
        state->woke[events[i].data.u32] = true;
}

static void *run(void *argument)
{
    rp_hub *hub = argument;
    struct loop_state state = {.due_ns = 0};
    for (;;) {
        atomic_fetch_add(&hub->contenders, 1);
        rp__lock_visit(&hub->lock);
        atomic_fetch_sub(&hub->contenders, 1);
        const bool stopping = hub->stopping;
        if (!stopping)
            serve(hub, &state);
        rp__unlock(&hub->lock, NULL);
        if (stopping)
            return NULL;
        if (state.due_ns == 0)
            rp__hub_let_others_in(hub);
        rest(hub, &state);
    }
}

rp_status rp__service_start(rp_hub *hub)
{
    RP__TRY(rp__thread_start(&hub->thread, "rp-hub", run, hub));
    hub->has_thread = true;
    return RP_OK;
}

void rp__service_stop(rp_hub *hub)
{
    if (!hub->has_thread)
        return;
    struct rp__call call = rp__call_enter(hub, 0);
    hub->stopping = true;
    rp__flag_set(&hub->kick, true);
    rp__call_leave(&call);
    pthread_join(hub->thread, NULL);
    hub->has_thread = false;
}
