/* The calls that fill and read a hub's ready list. */
#include "msg/acceptor.h"
#include "msg/progress.h"

static rp_status check_events(uint32_t events, uint32_t known)
{
    if ((events & ~known) == 0)
        return RP_OK;
    return rp_fail(RP_ERR_INVALID, "cannot watch for the events 0x%x: only 0x%x apply", events,
                   known);
}

rp_status rp_channel_watch(rp_channel *channel, uint32_t events, void *context)
{
    RP__REQUIRE(channel);
    RP__TRY(check_events(events, RP_READY_IN | RP_READY_OUT));
    struct rp__call call = rp__call_enter(channel->hub, 0);
    channel->ready.watched = events;
    channel->ready.context = context;
    channel->is_observed = events != 0 || channel->readiness.open;
    rp__ready_report(call.hub, &call.hub->ready, &channel->ready, channel->ready.events);
    rp__channel_advance(channel);
    rp__call_leave(&call);
    return RP_OK;
}

rp_status rp_acceptor_watch(rp_acceptor *acceptor, uint32_t events, void *context)
{
    RP__REQUIRE(acceptor);
    RP__TRY(check_events(events, RP_READY_IN));
    struct rp__call call = rp__call_enter(acceptor->hub, 0);
    acceptor->ready.watched = events;
    acceptor->ready.context = context;
    rp__acceptor_announce(acceptor);
    rp__call_leave(&call);
    return RP_OK;
}

/* Reported entries go to the back, so that a short array starves nobody. */
static int take(struct rp__ready_list *list, rp_ready *ready, uint32_t max)
{
    const uint32_t count = RP__MIN(list->count, max);
    struct rp__list *node = &list->entries;
    for (uint32_t i = 0; i < count; i++) {
        node = node->next;
        const struct rp__ready_entry *entry = RP__CONTAINER(node, struct rp__ready_entry, node);
        ready[i] = (rp_ready){.context = entry->context, .events = entry->events};
    }
    if (count < list->count)
        rp__list_rotate_past(&list->entries, node);
    return (int)count;
}

int rp_hub_wait_ready(rp_hub *hub, rp_ready *ready, int max, int timeout_ms)
{
    RP__REQUIRE(hub);
    RP__REQUIRE(ready);
    RP__TRY(rp__check_timeout(timeout_ms));
    if (max < 1)
        return rp_fail(RP_ERR_INVALID, "cannot list %d ready channels: the least is 1", max);
    struct rp__ready_list *list = &hub->ready;
    struct rp__call call = rp__call_enter(hub, timeout_ms);
    /* Poll even if the list is long, or channels that stay ready would shut the others out. */
    atomic_store_explicit(&hub->polled, true, memory_order_relaxed);
    for (int left = max; rp__hub_poll(hub, false) && left > RP__POLL_BATCH;)
        left -= RP__POLL_BATCH;
    rp_status status = RP_OK;
    while (status == RP_OK && list->count == 0)
        status = rp__call_wait(&call, &list->waiters);
    if (list->count == 0 && list->flag.fd >= 0)
        rp__flag_set(&list->flag, rp__hub_poll(hub, true));
    const int count = take(list, ready, (uint32_t)max);
    rp__call_leave(&call);
    return status == RP_OK || status == RP_ERR_TIMEOUT || status == RP_ERR_AGAIN ? count : status;
}

int rp_hub_ready_fd(rp_hub *hub)
{
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    struct rp__flag *flag = &hub->ready.flag;
    const rp_status status = flag->fd < 0 ? rp__flag_open(flag) : RP_OK;
    if (status == RP_OK && hub->ready.count > 0)
        rp__flag_set(flag, true);
    rp__loop_wake(hub->loop);
    const int fd = flag->fd;
    rp__call_end(&call);
    return status == RP_OK ? fd : status;
}
