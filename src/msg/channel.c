/* A channel's lifetime, its place in the hub's table, and its state as a whole. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/sparse.h"
#include "msg/acceptor.h"
#include "msg/frames.h"

/* Unmapping more than this takes too long to do under the lock. */
#define FREE_AT_ONCE_MAX (UINT32_C(1) << 20)

void rp__copy_free(struct rp__copy *copy)
{
    if (copy != NULL && copy->bytes != copy->tail)
        rp__sparse_free(copy->bytes, copy->capacity);
    free(copy);
}

static void free_copy(struct rp__job *job)
{
    struct rp__copy *copy = RP__CONTAINER(job, struct rp__copy, job);
    rp_hub *hub = copy->hub;
    rp__hub_release(hub);
    rp__copy_free(copy);
    rp__hub_acquire(hub);
}

struct rp__copy *rp__copy_create(rp_hub *hub, uint32_t length, bool sparse)
{
    struct rp__copy *copy = malloc(sizeof(*copy) + (sparse ? 0 : length));
    if (copy == NULL)
        return NULL;
    uint8_t *bytes = sparse ? rp__sparse_alloc(length) : copy->tail;
    if (bytes == NULL) {
        free(copy);
        return NULL;
    }
    *copy = (struct rp__copy){
        .job.run = free_copy,
        .hub = hub,
        .capacity = length,
        .bytes = bytes,
        .transfer = {.owner = RP__OWNER_CHANNEL, .vector = {length, 1, {{NULL, bytes, length}}}}};
    return copy;
}

void rp__copy_destroy(rp_channel *channel, struct rp__copy *copy,
                      const struct rp__rendezvous *rendezvous)
{
    if (copy == NULL)
        return;
    if (rendezvous->exposed_by != NULL)
        rp__list_append(&rendezvous->exposed_by->teardown.jobs, &copy->job.node);
    else if (copy->capacity > FREE_AT_ONCE_MAX)
        rp__worker_submit(&channel->hub->devices[channel->route.device].worker, &copy->job);
    else
        rp__copy_free(copy);
}

bool rp__transfers_can_finish(const rp_channel *channel, rp_direction direction)
{
    const struct rp__transfer *oldest = rp__transfers_oldest(&channel->transfers[direction]);
    if (oldest == NULL || oldest->result != RP_ERR_AGAIN)
        return oldest != NULL;
    if (direction == RP_SENDING)
        return channel->out.transfer == oldest && !channel->out.active &&
               channel->lending.exposed_by == NULL;
    return channel->request.transfer == oldest && rp__incoming_result(channel) != RP_ERR_AGAIN &&
           (channel->taking.exposed_by == NULL || channel->in.copy != NULL);
}

int rp__transfers_collect(rp_channel *channel, rp_direction direction)
{
    struct rp__transfers *transfers = &channel->transfers[direction];
    struct rp__transfer *oldest = rp__transfers_oldest(transfers);
    rp__vector_release(&oldest->vector);
    rp__list_remove(&oldest->started_node);
    rp__list_append(&channel->hub->spare_transfers, &oldest->started_node);
    transfers->started_count--;
    return oldest->result;
}

rp_status rp__channel_create(rp_hub *hub, bool is_stream, rp_channel **channel)
{
    const size_t ring = rp__next_power_of_two(hub->attr.window);
    rp_channel *created = calloc(1, sizeof(*created) + ring * (2 * sizeof(struct rp__sent_frame) +
                                                               sizeof(struct rp__received_frame)));
    if (created == NULL) {
        rp_fail(RP_ERR_NO_MEMORY, "no memory for a channel");
        return RP_ERR_NO_MEMORY;
    }
    struct rp__sent_frame *sent = (struct rp__sent_frame *)(created + 1);
    const struct rp__pin pin = {.channel = created, .changed = rp__channel_advance};
    *created = (rp_channel){.hub = hub,
                            .is_stream = is_stream,
                            .window = hub->attr.window,
                            .tx = {.frames = sent, .mask = 2 * (uint32_t)ring - 1},
                            .rx = {.frames = (struct rp__received_frame *)(sent + 2 * ring),
                                   .mask = (uint32_t)ring - 1},
                            .waiters.needs_cqs = true,
                            .lending.pin = pin,
                            .taking.pin = pin,
                            .holder = RP__HELD_BY_HUB,
                            .route.timer.fire = rp__channel_tick};
    rp__list_init(&created->route.dropped);
    for (size_t i = 0; i < RP__COUNT(created->transfers); i++) {
        rp__list_init(&created->transfers[i].started);
        rp__list_init(&created->transfers[i].waiting);
    }
    *channel = created;
    return RP_OK;
}

static struct rp__list *bucket_of(const rp_hub *hub, uint64_t id)
{
    return &hub->channels.buckets[id * hub->channels.multiplier >> 32 & hub->channels.mask];
}

rp_status rp__channel_join(rp_channel *channel)
{
    rp_hub *hub = channel->hub;
    if (hub->channels.count == hub->attr.max_channels)
        return rp_fail(RP_ERR_LIMIT,
                       "the hub has its %u channels; close one, or raise max_channels",
                       hub->attr.max_channels);
    rp__list_append(bucket_of(hub, channel->id), &channel->table_node);
    hub->channels.count++;
    return RP_OK;
}

rp_channel *rp__channel_find(const rp_hub *hub, uint64_t id, bool is_opener)
{
    RP__LIST_EACH (node, bucket_of(hub, id)) {
        rp_channel *channel = RP__CONTAINER(node, rp_channel, table_node);
        if (channel->id == id && channel->is_opener == is_opener)
            return channel;
    }
    return NULL;
}

void rp__channels_visit(rp_hub *hub, void (*visit)(rp_channel *channel, void *argument),
                        void *argument)
{
    for (uint32_t bucket = 0; bucket <= hub->channels.mask; bucket++) {
        RP__LIST_EACH (node, &hub->channels.buckets[bucket])
            visit(RP__CONTAINER(node, rp_channel, table_node), argument);
        rp__hub_yield(hub);
    }
}

void rp__channel_set_holder(rp_channel *channel, enum rp__holder holder)
{
    channel->hub->channels.held -= channel->holder == RP__HELD_BY_CALLER;
    channel->hub->channels.held += holder == RP__HELD_BY_CALLER;
    channel->holder = holder;
}

void rp__channel_stop_observing(rp_channel *channel)
{
    channel->is_observed = false;
    channel->ready.watched = 0;
    rp__ready_report(channel->hub, &channel->hub->ready, &channel->ready, 0);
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
    rp__incoming_reset(channel);
    while (channel->out.owner != RP__OWNER_NONE)
        rp__outgoing_next(channel);
    RP__LIST_EACH (node, &channel->route.dropped) {
        RP__CONTAINER(node, struct rp__teardown, channel_node)->channel = NULL;
        rp__list_remove(node);
    }
    rp__acceptor_forget(channel);
    rp__channel_set_holder(channel, RP__HELD_BY_HUB);
    rp__channel_stop_observing(channel);
    rp__timer_stop(&channel->route.timer);
    channel->hub->channels.count -= rp__list_linked(&channel->table_node);
    rp__list_remove(&channel->table_node);
    explicit_bzero(channel->secret, sizeof(channel->secret));
    free(channel);
}

bool rp__channel_closed_down(const rp_channel *channel)
{
    return channel->ends_acked == RP__END_BOTH || channel->state == RP_CHANNEL_FAILED ||
           channel->state == RP_CHANNEL_CONNECTING ||
           (rp__peer_closed(channel) && channel->conn == NULL);
}

bool rp__channel_is_spent(const rp_channel *channel)
{
    if (channel->holder == RP__HELD_BY_HUB)
        return rp__channel_closed_down(channel);
    return channel->holder == RP__HELD_BY_ACCEPTOR && channel->state == RP_CHANNEL_FAILED &&
           !channel->in_backlog;
}

static bool readable(const rp_channel *channel)
{
    if (channel->transfers[RP_RECEIVING].started_count > 0)
        return rp__transfers_can_finish(channel, RP_RECEIVING);
    return rp__incoming_readable(channel);
}

static bool writable(const rp_channel *channel)
{
    if (channel->transfers[RP_SENDING].started_count > 0)
        return rp__transfers_can_finish(channel, RP_SENDING);
    return rp__outgoing_refusal(channel) != RP_OK ||
           (channel->out.owner == RP__OWNER_NONE && rp__frames_have_room(channel));
}

void rp__channel_notify(rp_channel *channel)
{
    rp__wake(channel->hub, &channel->waiters);
    if (channel->is_observed) {
        const bool in = readable(channel);
        const bool out = writable(channel);
        rp__ready_report(channel->hub, &channel->hub->ready, &channel->ready,
                         (in ? RP_READY_IN : 0) | (out ? RP_READY_OUT : 0));
        if (channel->readiness.open)
            rp__readiness_set(&channel->readiness, in, out);
    }
    if (channel->holder != RP__HELD_BY_CALLER && rp__channel_is_spent(channel))
        rp__channel_set_timer(channel, 0);
}

void rp__channel_advance(rp_channel *channel)
{
    rp__incoming_advance(channel);
    rp__frames_post_data(channel);
    rp__outgoing_advance(channel);
    rp__frames_post_controls(channel);
    if (RP__UNLIKELY(channel->is_quiet))
        rp__channel_note_traffic(channel);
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
        rp__hub_raise(channel->hub, RP_HUB_CHANNEL_FAILED, channel->id, channel->route.device,
                      "channel %016" PRIx64 " has failed: %s", channel->id, text);
    channel->state = RP_CHANNEL_FAILED;
    rp__channel_disconnect(channel);
    rp__outgoing_advance(channel);
    rp__channel_notify(channel);
}

bool rp__channel_violated(rp_channel *channel, const char *what)
{
    rp__channel_fail(channel, RP_ERR_PROTOCOL, "the peer at %s %s", channel->route.peer_address,
                     what);
    return false;
}

static const char *timeout_cause(const rp_channel *channel)
{
    if (channel->state != RP_CHANNEL_UP)
        return "the time ran out while waiting for a path";
    if (channel->buffer_need != RP__BUFFER_NOT_NEEDED)
        return "the time ran out while waiting for this process to get memory for frames";
    return "the time ran out while waiting for the peer";
}

int rp__channel_explain(const rp_channel *channel, const char *verb, int status)
{
    const char *cause = rp_last_error();
    if (channel->state == RP_CHANNEL_FAILED && status == channel->problem)
        cause = channel->problem_text;
    else if (status == RP_ERR_AGAIN)
        return rp__fail_static(RP_ERR_AGAIN, "the channel is not ready yet");
    else if (status == RP_ERR_LIMIT)
        return rp_fail(RP_ERR_LIMIT, "cannot receive: the message needs a buffer of %d bytes",
                       rp__incoming_peek(channel));
    else if (status == RP_ERR_DISCONNECTED)
        cause = "the peer has closed the channel";
    else if (status == RP_ERR_TIMEOUT)
        cause = timeout_cause(channel);
    else if (status == RP_ERR_CANCELED)
        cause = "it was cancelled or interrupted";
    else if (status == RP_ERR_STATE)
        cause = "the stream has been shut down for writing";
    return rp_fail((rp_status)status, "cannot %s: %s", verb, cause);
}

int rp__channel_explain_call(const rp_channel *channel, const struct rp__call *call,
                             const char *verb, int status)
{
    if (status != RP_ERR_TIMEOUT || !call->lacks_memory)
        return rp__channel_explain(channel, verb, status);
    return rp_fail(RP_ERR_TIMEOUT,
                   "cannot %s: the time ran out while waiting for memory, since a call with a "
                   "timeout reserves room for a copy of its message; free some, or use RP_FOREVER",
                   verb);
}

rp_channel_state rp__channel_state(const rp_channel *channel)
{
    return rp__peer_closed(channel) ? RP_CHANNEL_CLOSED : channel->state;
}

void rp__channel_abandon(rp_channel *channel)
{
    rp__channel_set_holder(channel, RP__HELD_BY_HUB);
    channel->ends = RP__END_BOTH;
    rp__countdown_start(&channel->linger, channel->hub->attr.failover_ms * RP__NS_PER_MS,
                        rp__now_ns());
    rp__channel_set_timer(channel, rp__countdown_due(&channel->linger));
    rp__channel_advance(channel);
}
