/* A hub as text, and the names of its enumerators. */
#include <inttypes.h>
#include <limits.h>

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
