/* A channel's lifetime, and the calls that concern both of its directions. */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#include "msg/acceptor.h"
#include "msg/frames.h"

rp_status rp__channel_create(rp_hub *hub, bool is_stream, rp_channel **channel)
{
    if (hub->channel_count == hub->attr.max_channels) {
        rp_fail(RP_ERR_LIMIT, "the hub has its %u channels; close one, or raise max_channels",
                hub->attr.max_channels);
        return RP_ERR_LIMIT;
    }
    const uint32_t ring = (uint32_t)rp__next_power_of_two(hub->attr.window);
    rp_channel *created = calloc(1, sizeof(*created));
    struct rp__sent_frame *sent = calloc(2 * ring, sizeof(*sent));
    struct rp__received_frame *received = calloc(ring, sizeof(*received));
    if (created == NULL || sent == NULL || received == NULL) {
        free(created);
        free(sent);
        free(received);
        rp_fail(RP_ERR_NO_MEMORY, "no memory for a channel");
        return RP_ERR_NO_MEMORY;
    }
    *created = (rp_channel){.hub = hub,
                            .is_stream = is_stream,
                            .window = hub->attr.window,
                            .tx = {.frames = sent, .mask = 2 * ring - 1},
                            .rx = {.frames = received, .mask = ring - 1},
                            .waiters.needs_cqs = true,
                            .due_ns = RP__NEVER};
    rp__list_append(&hub->channels, &created->hub_node);
    hub->channel_count++;
    *channel = created;
    return RP_OK;
}

static void close_descriptor(rp_channel *channel)
{
    channel->hub->descriptors -= channel->readiness.open;
    rp__readiness_close(&channel->readiness);
}

void rp__channel_destroy(rp_channel *channel)
{
    channel->state = RP_CHANNEL_FAILED;
    rp__channel_disconnect(channel);
    channel->rx.consumed = channel->rx.next;
    rp__frames_release(channel);
    rp__frames_acknowledge(channel, channel->tx.next);
    rp__acceptor_forget(channel);
    close_descriptor(channel);
    rp__list_remove(&channel->hub_node);
    channel->hub->channel_count--;
    free(channel->in.copy);
    free(channel->out.copy);
    free(channel->tx.frames);
    free(channel->rx.frames);
    explicit_bzero(channel->secret, sizeof(channel->secret));
    free(channel);
}

bool rp__channel_closed_down(const rp_channel *channel)
{
    return channel->ends_acked == RP__END_BOTH || channel->state == RP_CHANNEL_FAILED ||
           channel->state == RP_CHANNEL_CONNECTING ||
           (rp__peer_closed(channel) && channel->conn == NULL);
}

static bool writable(const rp_channel *channel)
{
    if (channel->out.owner == RP__OWNER_STARTED)
        return !channel->out.active;
    return rp__outgoing_refusal(channel) != RP_OK ||
           (channel->out.owner == RP__OWNER_NONE && rp__frames_have_room(channel));
}

void rp__channel_notify(rp_channel *channel)
{
    rp__wake(channel->hub, &channel->waiters);
    if (channel->readiness.open)
        rp__readiness_set(&channel->readiness, rp__incoming_readable(channel), writable(channel));
    if (channel->holder != RP__HELD_BY_CALLER && rp__channel_is_spent(channel))
        rp__channel_set_timer(channel, 0);
}

bool rp__channel_is_spent(const rp_channel *channel)
{
    if (channel->holder == RP__HELD_BY_HUB)
        return rp__channel_closed_down(channel);
    return channel->holder == RP__HELD_BY_ACCEPTOR && channel->state == RP_CHANNEL_FAILED &&
           !rp__list_linked(&channel->backlog_node);
}

void rp__channel_advance(rp_channel *channel)
{
    rp__incoming_advance(channel);
    rp__frames_post_data(channel);
    rp__outgoing_advance(channel);
    rp__frames_post_controls(channel);
    rp__channel_notify(channel);
}

void rp__channel_fail(rp_channel *channel, rp_status status, const char *format, ...)
{
    if (channel->state == RP_CHANNEL_FAILED)
        return;
    char text[RP_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    memcpy(channel->problem_text, text, sizeof(text));
    channel->problem = status;
    if (channel->state != RP_CHANNEL_CONNECTING)
        rp__hub_raise(channel->hub, RP_HUB_CHANNEL_FAILED, channel->id, channel->device,
                      "channel %016" PRIx64 " has failed: %s", channel->id, text);
    channel->state = RP_CHANNEL_FAILED;
    rp__channel_disconnect(channel);
    rp__outgoing_advance(channel);
    rp__channel_notify(channel);
}

bool rp__channel_violated(rp_channel *channel, const char *what)
{
    rp__channel_fail(channel, RP_ERR_PROTOCOL, "the peer at %s %s", channel->peer_address, what);
    return false;
}

int rp__channel_explain(const rp_channel *channel, const char *verb, int status)
{
    const char *cause = "the peer has closed the channel";
    if (channel->state == RP_CHANNEL_FAILED && status == channel->problem)
        cause = channel->problem_text;
    else if (status == RP_ERR_AGAIN)
        return rp__fail_static(RP_ERR_AGAIN, "the channel is not ready yet");
    else if (status == RP_ERR_LIMIT)
        return rp_fail(RP_ERR_LIMIT, "cannot receive: the message needs a buffer of %d bytes",
                       rp__incoming_peek(channel));
    else if (status == RP_ERR_TIMEOUT)
        cause = channel->state == RP_CHANNEL_UP ? "the time ran out while waiting for the peer"
                                                : "the time ran out while waiting for a path";
    else if (status == RP_ERR_CANCELED)
        cause = "it was cancelled";
    else if (status == RP_ERR_STATE)
        cause = "the stream has been shut down for writing";
    return rp_fail((rp_status)status, "cannot %s: %s", verb, cause);
}

rp_channel_state rp__channel_state(const rp_channel *channel)
{
    return rp__peer_closed(channel) ? RP_CHANNEL_CLOSED : channel->state;
}

static rp_status await_connection(rp_channel *channel, struct rp__call *call)
{
    if (call->timeout_ms == 0)
        return RP_OK;
    while (channel->state == RP_CHANNEL_CONNECTING && rp__call_sleep(call, &channel->waiters))
        continue;
    if (channel->state == RP_CHANNEL_CONNECTING)
        return rp_fail(RP_ERR_TIMEOUT, "cannot connect to %s: no answer within %d ms",
                       channel->paths.list[channel->next_path].address, call->timeout_ms);
    if (channel->state == RP_CHANNEL_FAILED)
        return rp_fail(channel->problem, "%s", channel->problem_text);
    return RP_OK;
}

rp_status rp__channel_connect(rp_hub *hub, const char *paths, bool is_stream, rp_channel **channel,
                              int timeout_ms)
{
    RP__REQUIRE(hub);
    RP__REQUIRE(paths);
    RP__TRY(rp__check_timeout(timeout_ms));
    struct rp__paths parsed;
    RP__TRY(rp__paths_parse(paths, &hub->devices, false, rp__resolve_once, &parsed));
    struct {
        uint64_t id;
        uint8_t secret[RP__SECRET_SIZE];
    } identity;
    if (getrandom(&identity, sizeof(identity), 0) != sizeof(identity))
        return rp__fail_errno(errno, "cannot draw a channel's secret");

    RP__TRY(rp__hub_check_process(hub));
    struct rp__call call = rp__call_enter(hub, timeout_ms);
    rp_channel *created = NULL;
    rp_status status = rp__channel_create(hub, is_stream, &created);
    if (status == RP_OK) {
        created->is_opener = true;
        created->id = identity.id | 1;
        memcpy(created->secret, identity.secret, RP__SECRET_SIZE);
        created->paths = parsed;
        rp__channel_seek_path(created);
        status = await_connection(created, &call);
    }
    if (status == RP_OK) {
        *channel = created;
    } else if (created != NULL) {
        const struct rp__saved_error cause = rp__save_error();
        rp__channel_destroy(created);
        rp_fail(status, "%s", cause.text);
    }
    rp__call_leave(&call);
    return status;
}

rp_status rp_channel_connect(rp_hub *hub, const char *paths, rp_channel **channel, int timeout_ms)
{
    RP__REQUIRE(channel);
    return RP__TRACED(rp__channel_connect(hub, paths, false, channel, timeout_ms));
}

static rp_status check_direction(const rp_channel *channel, rp_direction direction)
{
    RP__REQUIRE(channel);
    if (direction != RP_SENDING && direction != RP_RECEIVING)
        return rp_fail(RP_ERR_INVALID, "%d is not a direction", (int)direction);
    return RP_OK;
}

static bool is_started(const rp_channel *channel, rp_direction direction)
{
    return (direction == RP_SENDING ? channel->out.owner : channel->request.owner) ==
           RP__OWNER_STARTED;
}

static bool is_running(const rp_channel *channel, rp_direction direction)
{
    if (direction == RP_SENDING)
        return channel->out.active;
    return rp__incoming_result(channel) == RP_ERR_AGAIN;
}

static int conclude(rp_channel *channel, struct rp__call *call, rp_direction direction)
{
    const bool sending = direction == RP_SENDING;
    const int result = sending ? rp__send_conclude(channel, call, RP_ERR_CANCELED)
                               : rp__receive_conclude(channel, call, RP_ERR_CANCELED);
    return result >= 0 ? result
                       : rp__channel_explain(channel, sending ? "send" : "receive", result);
}

int rp_channel_finish(rp_channel *channel, rp_direction direction)
{
    RP__TRY(check_direction(channel, direction));
    struct rp__call call = rp__call_enter(channel->hub, 0);
    while (is_started(channel, direction) && is_running(channel, direction) &&
           rp__call_wait(&call, &channel->waiters))
        continue;
    int result = RP_OK;
    if (!is_started(channel, direction))
        result = rp_fail(RP_ERR_STATE, "cannot finish a transfer: none was started");
    else if (is_running(channel, direction))
        result = rp__fail_static(RP_ERR_AGAIN, "the transfer is still under way");
    else
        result = conclude(channel, &call, direction);
    rp__call_leave(&call);
    return result;
}

int rp_channel_cancel(rp_channel *channel, rp_direction direction)
{
    RP__TRY(check_direction(channel, direction));
    RP__TRY(rp__hub_check_process(channel->hub));
    struct rp__call call = rp__call_enter(channel->hub, 0);
    channel->cancels[direction]++;
    rp__wake(channel->hub, &channel->waiters);
    const int result = is_started(channel, direction) ? conclude(channel, &call, direction) : RP_OK;
    rp__call_leave(&call);
    return result;
}

int rp_channel_fd(rp_channel *channel)
{
    RP__REQUIRE(channel);
    rp_hub *hub = channel->hub;
    RP__TRY(rp__hub_check_process(hub));
    struct rp__call call = rp__call_enter(hub, 0);
    rp_status status = RP_OK;
    if (!channel->readiness.open) {
        status = rp__readiness_open(&channel->readiness);
        hub->descriptors += status == RP_OK;
        rp__hub_schedule(hub, 0);
    }
    if (status == RP_OK)
        rp__channel_advance(channel);
    rp__call_leave(&call);
    return status == RP_OK ? channel->readiness.fd : status;
}

rp_status rp_channel_query(rp_channel *channel, rp_channel_info *info)
{
    RP__REQUIRE(channel);
    RP__REQUIRE(info);
    RP__TRY(rp__hub_check_process(channel->hub));
    struct rp__call call = rp__call_enter(channel->hub, 0);
    rp_channel_info now = {.state = rp__channel_state(channel),
                           .id = channel->id,
                           .window = channel->window,
                           .credits = channel->window - (channel->tx.sent - channel->tx.acked),
                           .resumes = channel->resumes,
                           .zero_copy_sent = channel->lending.bytes,
                           .zero_copy_received = channel->taking.bytes};
    memcpy(now.device_name, channel->hub->devices.names[channel->device], RP_NAME_MAX);
    memcpy(now.local_address, channel->local_address, RP_ADDRESS_MAX);
    memcpy(now.peer_address, channel->peer_address, RP_ADDRESS_MAX);
    rp__call_leave(&call);
    return RP__WRITE_INFO(rp_channel_info, info, &now);
}

void rp__channel_abandon(rp_channel *channel)
{
    channel->holder = RP__HELD_BY_HUB;
    channel->ends = RP__END_BOTH;
    channel->abandon_at_ns = rp__now_ns() + channel->hub->attr.failover_ms * RP__NS_PER_MS;
    rp__channel_set_timer(channel, channel->abandon_at_ns);
    rp__channel_advance(channel);
}

/* The peer may take its buffer back as soon as it hears that this end is closing. */
static void stop_receiving(rp_channel *channel, struct rp__call *call)
{
    channel->request = (struct rp__request){.paused = true};
    rp__rendezvous_end(channel, call, &channel->taking);
    if (channel->taking.phase != RP__PHASE_IDLE)
        rp__incoming_decline(channel);
    rp__incoming_reset(channel);
}

static rp_status close_channel(rp_channel *channel, int timeout_ms)
{
    if (channel == NULL)
        return RP_OK;
    const rp_status timeout_check = rp__check_timeout(timeout_ms);
    RP__TRY(rp__hub_check_process(channel->hub));
    struct rp__call call = rp__call_enter(channel->hub, 0);
    close_descriptor(channel);
    stop_receiving(channel, &call);
    if (is_started(channel, RP_SENDING))
        rp__send_conclude(channel, &call, RP_ERR_CANCELED);
    channel->ends = RP__END_BOTH;
    rp__channel_advance(channel);
    rp__call_restart(&call, timeout_check == RP_OK ? timeout_ms : 0);
    while (!rp__channel_closed_down(channel) && rp__call_wait(&call, &channel->waiters))
        continue;

    rp_status status = RP_OK;
    if (!rp__channel_closed_down(channel)) {
        rp__channel_abandon(channel);
        status = rp__fail_waiting(timeout_ms, "the peer has not confirmed the close");
    } else {
        struct rp__saved_error cause;
        memcpy(cause.text, channel->problem_text, sizeof(cause.text));
        if (rp__channel_state(channel) == RP_CHANNEL_FAILED &&
            (channel->ends_acked & RP__END_FIN) == 0)
            status = channel->problem;
        rp__channel_destroy(channel);
        if (status != RP_OK)
            rp_fail(status, "the channel had failed: %s", cause.text);
    }
    rp__call_leave(&call);
    return timeout_check == RP_OK ? status : rp__check_timeout(timeout_ms);
}

rp_status rp_channel_close(rp_channel *channel, int timeout_ms)
{
    return RP__TRACED(close_channel(channel, timeout_ms));
}
