/* The calls that concern both directions of a channel: connecting, querying and closing. */
#include <errno.h>
#include <sys/random.h>

#include "msg/acceptor.h"
#include "msg/progress.h"

static void destroy_on_cancel(struct rp__call *call, struct rp__wait_queue *queue)
{
    (void)call;
    rp__channel_destroy(RP__CONTAINER(queue, rp_channel, waiters));
}

static rp_status await_connection(rp_channel *channel, struct rp__call *call)
{
    const struct rp__route *route = &channel->route;
    rp_status status = RP_OK;
    call->undo = destroy_on_cancel;
    while (status == RP_OK && channel->state == RP_CHANNEL_CONNECTING)
        status = rp__call_sleep(call, &channel->waiters);
    if (status == RP_ERR_TIMEOUT)
        return rp_fail(RP_ERR_TIMEOUT, "cannot connect to %s: no answer within %d ms",
                       route->paths.list[route->next_path].address, call->timeout_ms);
    /* A peer that came up and then failed may have sent something first. */
    if (status == RP_OK && channel->state == RP_CHANNEL_FAILED && !rp__frames_waiting(channel))
        return rp_fail(channel->problem, "%s", channel->problem_text);
    return status;
}

rp_status rp__channel_connect(rp_hub *hub, const char *paths, bool is_stream, rp_channel **channel,
                              int timeout_ms)
{
    RP__REQUIRE(hub);
    RP__REQUIRE(paths);
    struct rp__paths parsed;
    RP__TRY(rp__paths_parse(paths, &hub->names, false, rp__resolve_once, &parsed));
    struct {
        uint64_t id;
        uint8_t secret[RP__SECRET_SIZE];
    } identity;
    if (getrandom(&identity, sizeof(identity), 0) != sizeof(identity))
        return rp__fail_errno(errno, "cannot draw a channel's secret");

    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, timeout_ms));
    rp_channel *created = NULL;
    rp_status status = rp__channel_create(hub, is_stream, &created);
    if (status == RP_OK) {
        created->is_opener = true;
        created->id = identity.id | 1;
        memcpy(created->secret, identity.secret, RP__SECRET_SIZE);
        created->route.paths = parsed;
        status = rp__channel_join(created);
    }
    if (status == RP_OK) {
        rp__channel_set_holder(created, RP__HELD_BY_CALLER);
        rp__channel_seek_path(created);
        status = timeout_ms != 0 ? await_connection(created, &call) : RP_OK;
    }
    if (status == RP_OK)
        *channel = created;
    else if (created != NULL)
        rp__channel_destroy(created);
    rp__call_end(&call);
    return status;
}

rp_status rp_channel_connect(rp_hub *hub, const char *paths, rp_channel **channel, int timeout_ms)
{
    RP__REQUIRE(channel);
    return RP__TRACED(rp__channel_connect(hub, paths, false, channel, timeout_ms));
}

int rp_channel_fd(rp_channel *channel)
{
    RP__REQUIRE(channel);
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, channel->hub, 0));
    rp_status status = RP_OK;
    if (!channel->readiness.open) {
        status = rp__readiness_open(&channel->readiness);
        channel->hub->descriptors += status == RP_OK;
        channel->is_observed |= status == RP_OK;
        rp__loop_wake(channel->hub->loop);
    }
    if (status == RP_OK)
        rp__channel_advance(channel);
    rp__call_end(&call);
    return status == RP_OK ? channel->readiness.fd : status;
}

rp_status rp_channel_query(rp_channel *channel, rp_channel_info *info)
{
    RP__REQUIRE(channel);
    RP__REQUIRE(info);
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, channel->hub, 0));
    const struct rp__route *route = &channel->route;
    rp_channel_info now = {.state = rp__channel_state(channel),
                           .id = channel->id,
                           .window = channel->window,
                           .credits = channel->window - (channel->tx.sent - channel->tx.acked),
                           .resumes = route->resumes,
                           .zero_copy_sent = channel->lending.bytes,
                           .zero_copy_received = channel->taking.bytes,
                           .messages_sent = channel->messages[RP_SENDING].count,
                           .bytes_sent = channel->messages[RP_SENDING].bytes,
                           .messages_received = channel->messages[RP_RECEIVING].count,
                           .bytes_received = channel->messages[RP_RECEIVING].bytes};
    memcpy(now.device_name, channel->hub->names.devices[route->device], RP_NAME_MAX);
    memcpy(now.local_address, route->local_address, RP_ADDRESS_MAX);
    memcpy(now.peer_address, route->peer_address, RP_ADDRESS_MAX);
    rp__call_end(&call);
    return RP__WRITE_INFO(rp_channel_info, info, &now);
}

/* The peer may take its buffer back as soon as it hears that this end is closing. */
static void stop_receiving(rp_channel *channel, struct rp__call *call, uint64_t due_ns)
{
    rp__started_cancel_waiting(channel, RP_RECEIVING);
    channel->request.paused = true;
    if (channel->in.copy != NULL)
        rp__rendezvous_stop(channel, call, &channel->taking, due_ns);
    else
        rp__rendezvous_end(channel, call, &channel->taking, due_ns);
    channel->request = (struct rp__request){.paused = true};
    if (channel->taking.phase != RP__PHASE_IDLE)
        rp__incoming_decline(channel);
    rp__incoming_reset(channel);
}

static void abandon_on_cancel(struct rp__call *call, struct rp__wait_queue *queue)
{
    (void)call;
    rp__channel_abandon(RP__CONTAINER(queue, rp_channel, waiters));
}

static rp_status destroy_closed(rp_channel *channel, struct rp__call *call)
{
    const rp_acceptor *acceptor = channel->acceptor;
    const bool frees_addresses = acceptor != NULL && acceptor->closed && acceptor->users == 1;
    rp_status status = RP_OK;
    if (rp__channel_state(channel) == RP_CHANNEL_FAILED && (channel->ends_acked & RP__END_FIN) == 0)
        status = rp_fail(channel->problem, "the channel had failed: %s", channel->problem_text);
    rp__channel_destroy(channel);
    if (frees_addresses)
        rp__workers_await_urgent(call);
    return status;
}

static rp_status close_channel(rp_channel *channel, int timeout_ms)
{
    const bool is_timeout = rp__check_timeout(timeout_ms) == RP_OK;
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, channel->hub, 0));
    rp__channel_stop_observing(channel);
    const uint64_t due_ns =
        timeout_ms == RP_FOREVER ? 0 : rp__deadline(is_timeout ? timeout_ms : 0);
    stop_receiving(channel, &call, due_ns);
    if (channel->out.owner == RP__OWNER_STARTED)
        channel->out.due_ns = due_ns;
    rp__started_cancel(channel, &call, RP_SENDING);
    for (rp_direction direction = RP_SENDING; direction <= RP_RECEIVING; direction++) {
        while (channel->transfers[direction].started_count > 0)
            rp__transfers_collect(channel, direction);
    }
    channel->ends = RP__END_BOTH;
    rp__channel_advance(channel);
    call = (struct rp__call){.hub = call.hub,
                             .hold = call.hold,
                             .undo = abandon_on_cancel,
                             .timeout_ms = is_timeout ? timeout_ms : 0,
                             .deadline_ns = due_ns};
    rp_status status = RP_OK;
    while (status == RP_OK && !rp__channel_closed_down(channel))
        status = rp__call_wait(&call, &channel->waiters);
    if (rp__channel_closed_down(channel)) {
        status = destroy_closed(channel, &call);
    } else {
        rp__channel_abandon(channel);
        status = rp__call_explain(&call, status, "the peer has not confirmed the close");
    }
    rp__call_end(&call);
    return is_timeout ? status : rp__check_timeout(timeout_ms);
}

rp_status rp_channel_close(rp_channel *channel, int timeout_ms)
{
    return channel != NULL ? RP__TRACED(close_channel(channel, timeout_ms)) : RP_OK;
}
