/* A hub as text, as counters and for `rdmaproxy stat`, and the names of its enumerators. It has no
 * state of its own. */
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "base/text.h"
#include "msg/acceptor.h"
#include "msg/frames.h"

#define NAME_CASE(name, value, text) \
    case name:                       \
        return #name;
#define FRAME_NAME(name) #name,
#define PHASE_TEXT(name, text) text,

static const char *const frame_names[] = {RP__FRAME_KIND_LIST(FRAME_NAME)};
static const char *const phase_texts[] = {RP__PHASE_LIST(PHASE_TEXT)};

const char *rp_hub_event_name(rp_hub_event_type type)
{
    switch (type) {
        RP_HUB_EVENT_LIST(NAME_CASE)
    }
    return "unknown";
}

const char *rp_channel_state_name(rp_channel_state state)
{
    switch (state) {
        RP_CHANNEL_STATE_LIST(NAME_CASE)
    }
    return "unknown";
}

static void print_device(struct rp__writer *page, const rp_hub *hub, uint32_t index)
{
    const struct rp__hub_context *context = hub->contexts[index];
    rp_pool_info pool = {.size = sizeof(pool)};
    if (context == NULL || rp_pool_query(context->pool, &pool) != RP_OK) {
        rp__write(page, "device %s: lost\n", hub->names.devices[index]);
        return;
    }
    rp__write(page, "device %s: QPs %u of %u; pool buffers %u, in use %u\n",
              hub->names.devices[index], context->connections, context->connections_max,
              pool.buffers, pool.in_use);
}

static void print_queues(struct rp__writer *page, const rp_channel *channel)
{
    const struct rp__sent_frames *tx = &channel->tx;
    rp__write(page, "  sent, not consumed:");
    for (uint32_t sequence = tx->acked; sequence != tx->sent; sequence++)
        rp__write(page, " #%u(%u)", sequence, rp__sent_frame(channel, sequence)->length);
    rp__write(page, "\n  waiting to be sent:");
    for (uint32_t sequence = tx->sent; sequence != tx->next; sequence++)
        rp__write(page, " #%u(%u)", sequence, rp__sent_frame(channel, sequence)->length);
    rp__write(page, "\n  control queue:");
    for (uint32_t kind = 0; kind < RP__COUNT(frame_names); kind++) {
        if ((channel->pending >> kind & 1) != 0)
            rp__write(page, " %s", frame_names[kind]);
    }
    rp__write(page, "\n  received, not read:");
    for (uint32_t sequence = channel->rx.consumed; sequence != channel->rx.next; sequence++)
        rp__write(page, " #%u(%u)", sequence, rp__received_frame(channel, sequence)->length);
    rp__write(page, "\n");
}

static void print_channel(rp_channel *channel, void *writer)
{
    struct rp__writer *page = writer;
    const struct rp__connection *conn = channel->conn;
    rp__write(page, "%s %016" PRIx64 ": %s, %s to %s on %s, resumed %" PRIu64 " times\n",
              channel->is_stream ? "stream" : "channel", channel->id,
              rp_channel_state_name(rp__channel_state(channel)), channel->route.local_address,
              channel->route.peer_address, channel->hub->names.devices[channel->route.device],
              channel->route.resumes);
    if (channel->state != RP_CHANNEL_UP && channel->problem != RP_OK)
        rp__write(page, "  latest problem: %s\n", channel->problem_text);
    rp__write(page, "  credits: %u of %u, owed to the peer %u\n",
              channel->window - (channel->tx.sent - channel->tx.acked), channel->window,
              channel->rx.consumed - channel->rx.reported);
    if (conn != NULL && conn->established)
        rp__write(page, "  QP %u: send slots in use %u, control slots in use %u of %d\n",
                  rp_qp_num(conn->qp), conn->posted - conn->completed,
                  (uint8_t)(conn->controls_sent - conn->controls_returned), RP__CONTROL_SLOTS);
    print_queues(page, channel);
    if (channel->out.active)
        rp__write(page, "  sending: %u of %u bytes, %s\n", channel->out.offset, channel->out.length,
                  phase_texts[channel->lending.phase]);
    if (channel->in.active || channel->taking.phase != RP__PHASE_IDLE)
        rp__write(page, "  receiving: %u of %u bytes, %s\n", channel->in.offset,
                  channel->in.active ? channel->in.length : channel->taking.remaining,
                  phase_texts[channel->taking.phase]);
}

int rp_hub_dump(rp_hub *hub, char *text, size_t size)
{
    RP__REQUIRE(hub);
    if (size > 0)
        RP__REQUIRE(text);
    struct rp__writer page = rp__writer_on(text, size);
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    rp__write(&page, "hub: channels %u of %u\n", hub->channels.count, hub->attr.max_channels);
    for (uint32_t i = 0; i < hub->names.count; i++)
        print_device(&page, hub, i);
    RP__LIST_EACH (node, &hub->acceptors) {
        const rp_acceptor *acceptor = RP__CONTAINER(node, rp_acceptor, hub_node);
        rp__write(&page, "acceptor at %s: %s, backlog %u of %u\n", acceptor->paths.list[0].address,
                  acceptor->closed ? "for resuming only" : "open", acceptor->unaccepted,
                  acceptor->backlog);
    }
    rp__channels_visit(hub, print_channel, &page);
    rp__call_end(&call);
    return (int)RP__MIN(page.length, INT_MAX);
}

int rp_hub_counters(rp_hub *hub, rp_counter *counters, int max)
{
    if (max < 0)
        return rp_fail(RP_ERR_INVALID, "there is no room for %d counters", max);
    if (max > 0)
        RP__REQUIRE(counters);
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, hub, 0));
    const uint64_t *events = hub->events.by_type;
    const rp_counter all[] = {
        {"sent.messages", hub->messages[RP_SENDING].count},
        {"sent.bytes", hub->messages[RP_SENDING].bytes},
        {"received.messages", hub->messages[RP_RECEIVING].count},
        {"received.bytes", hub->messages[RP_RECEIVING].bytes},
        {"events.path_down", events[RP_HUB_PATH_DOWN]},
        {"events.path_up", events[RP_HUB_PATH_UP]},
        {"events.channel_failed", events[RP_HUB_CHANNEL_FAILED]},
        {"events.device_down", events[RP_HUB_DEVICE_DOWN]},
        {"events.device_up", events[RP_HUB_DEVICE_UP]},
        {"objects.channel", hub->channels.count},
    };
    rp__call_end(&call);
    for (size_t i = 0; i < RP__MIN((size_t)max, RP__COUNT(all)); i++)
        counters[i] = all[i];
    return (int)RP__COUNT(all);
}

static void describe_channel(rp_channel *channel, void *argument)
{
    struct rp__snapshot *snapshot = argument;
    const struct rp__route *route = &channel->route;
    rp__snapshot_record(snapshot, "channel");
    rp__snapshot_number(snapshot, "hub", channel->hub->stat_source.serial);
    rp__snapshot_hex(snapshot, "channel", channel->id);
    rp__snapshot_text(snapshot, "end", channel->is_opener ? "connected" : "accepted");
    rp__snapshot_text(snapshot, "type", channel->is_stream ? "stream" : "channel");
    rp__snapshot_text(snapshot, "state",
                      rp_channel_state_name(rp__channel_state(channel)) + strlen("RP_CHANNEL_"));
    rp__snapshot_text(snapshot, "device", channel->hub->names.devices[route->device]);
    rp__snapshot_text(snapshot, "peer", route->peer_address);
    rp__snapshot_number(snapshot, "window", channel->window);
    rp__snapshot_number(snapshot, "credits",
                        channel->window - (channel->tx.sent - channel->tx.acked));
    if (channel->conn != NULL && channel->conn->established)
        rp__snapshot_number(snapshot, "qp", rp_qp_num(channel->conn->qp));
    if (channel->state != RP_CHANNEL_UP && channel->problem != RP_OK)
        rp__snapshot_text(snapshot, "cause", channel->problem_text);
    rp__snapshot_counter(snapshot, "sent.messages", channel->messages[RP_SENDING].count);
    rp__snapshot_counter(snapshot, "sent.bytes", channel->messages[RP_SENDING].bytes);
    rp__snapshot_counter(snapshot, "sent.zero_copy_bytes", channel->lending.bytes);
    rp__snapshot_counter(snapshot, "received.messages", channel->messages[RP_RECEIVING].count);
    rp__snapshot_counter(snapshot, "received.bytes", channel->messages[RP_RECEIVING].bytes);
    rp__snapshot_counter(snapshot, "received.zero_copy_bytes", channel->taking.bytes);
    rp__snapshot_counter(snapshot, "resumes", route->resumes);
}

static void describe_hub(struct rp__stat_source *source, struct rp__snapshot *snapshot)
{
    rp_hub *hub = RP__CONTAINER(source, rp_hub, stat_source);
    rp_counter counters[32] = {0};
    const int count = rp_hub_counters(hub, counters, (int)RP__COUNT(counters));
    rp__snapshot_record(snapshot, "hub");
    rp__snapshot_number(snapshot, "hub", source->serial);
    rp__snapshot_number(snapshot, "max_channels", hub->attr.max_channels);
    for (int i = 0; i < RP__MIN(count, (int)RP__COUNT(counters)); i++)
        rp__snapshot_counter(snapshot, counters[i].name, counters[i].value);
    rp__hub_acquire(hub);
    rp__channels_visit(hub, describe_channel, snapshot);
    rp__hub_release(hub);
}

/* The hub's devices have started the thread that answers, unless a setting forbids it. */
void rp__hub_show(rp_hub *hub)
{
    hub->stat_source.describe = describe_hub;
    rp__stat_add(&hub->stat_source);
}
