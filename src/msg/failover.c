/* A channel's life on its paths: dialling, keepalive, loss and resumption. */
#include <inttypes.h>
#include <stdio.h>

#include "msg/acceptor.h"
#include "msg/frames.h"

#define TICKS_PER_KEEPALIVE 8
#define ATTEMPT_MIN_MS 15
#define ATTEMPT_DOUBLINGS_MAX 16
/* How long to wait for the device to let go of a buffer. A QP in the error state serves no new
 * read, so for a lent one this is a courtesy; one that a read may land in must really be free. */
#define LENT_PATIENCE_MS 200
#define LANDING_PATIENCE_MS 10000

void rp__channel_set_timer(rp_channel *channel, uint64_t when_ns)
{
    channel->due_ns = RP__MIN(channel->due_ns, when_ns);
    rp__hub_schedule(channel->hub, when_ns);
}

static void act_at(rp_channel *channel, uint64_t when_ns)
{
    channel->act_at_ns = when_ns;
    rp__channel_set_timer(channel, when_ns);
}

void rp__channel_write_hello(const rp_channel *channel, enum rp__hello_kind kind, uint32_t epoch,
                             uint8_t bytes[RP_CONNECT_DATA_MAX])
{
    const struct rp__hello hello = {.kind = (uint8_t)kind,
                                    .is_stream = channel->is_stream,
                                    .is_opener = channel->is_opener,
                                    .id = channel->id,
                                    .window = channel->window,
                                    .keepalive_ms = channel->hub->attr.keepalive_ms,
                                    .epoch = epoch,
                                    .received = channel->rx.next,
                                    .taken = channel->taking.finished};
    rp__hello_encode(hello, channel->secret, bytes);
}

bool rp__channel_adopt_hello(rp_channel *channel, const struct rp__hello *hello)
{
    struct rp__send_queue *tx = &channel->tx;
    if (channel->state == RP_CHANNEL_CONNECTING)
        channel->window = RP__MIN(channel->window, hello->window);
    if (hello->received - tx->acked > RP__MIN(tx->next - tx->acked, channel->window))
        return rp__channel_violated(channel, "claims frames that were never sent");
    tx->sent = hello->received;
    channel->tick_ms =
        RP__MIN(hello->keepalive_ms, channel->hub->attr.keepalive_ms) / TICKS_PER_KEEPALIVE;
    return rp__outgoing_resume(channel, hello->taken);
}

void rp__channel_disconnect(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    if (conn == NULL)
        return;
    const bool landing = channel->taking.phase == RP__PHASE_MOVING;
    const bool lent = channel->lending.phase == RP__PHASE_MOVING;
    rp__frames_outlive_conn(channel);
    rp__connection_drop(conn, landing ? LANDING_PATIENCE_MS : lent ? LENT_PATIENCE_MS : 0);
    channel->conn = NULL;
    channel->can_post = false;
    rp__incoming_void_offer(channel);
    rp__outgoing_disconnect(channel);
    channel->pending = 0;
    channel->has_port = channel->asked_port = false;
    if (landing && !conn->drained) {
        conn->context->broken = true;
        rp__channel_fail(channel, RP_ERR_BUSY, "the device did not end a read within %d ms",
                         LANDING_PATIENCE_MS);
    }
}

void rp__channel_seek_path(rp_channel *channel)
{
    channel->down_since_ns = rp__now_ns();
    channel->attempts = 0;
    channel->timeouts = 0;
    act_at(channel, 0);
}

static void note_problem(rp_channel *channel, rp_status status, const char *text)
{
    /* A listener's own answer says more than the paths that led nowhere. */
    if (channel->state == RP_CHANNEL_CONNECTING && channel->problem == RP_ERR_REJECTED)
        return;
    channel->problem = status;
    snprintf(channel->problem_text, sizeof(channel->problem_text), "%s", text);
}

static void attempt_failed(rp_channel *channel, rp_status status, const char *text)
{
    const uint32_t paths = channel->paths.count;
    note_problem(channel, status, text);
    rp__channel_disconnect(channel);
    if (paths == 0) {
        act_at(channel, 0);
        return;
    }
    channel->timeouts += status == RP_ERR_TIMEOUT;
    channel->next_path = (channel->next_path + 1) % paths;
    if (++channel->attempts % paths != 0)
        act_at(channel, 0);
    else if (channel->state == RP_CHANNEL_CONNECTING)
        rp__channel_fail(channel, channel->problem, "%s", channel->problem_text);
    else
        act_at(channel, rp__retry_time(rp__now_ns(), channel->down_since_ns));
}

static void go_down(rp_channel *channel, const char *reason)
{
    note_problem(channel, RP_ERR_UNREACHABLE, reason);
    channel->state = RP_CHANNEL_RESUMING;
    rp__channel_disconnect(channel);
    rp__channel_seek_path(channel);
    if (!rp__peer_closed(channel))
        rp__hub_raise(channel->hub, RP_HUB_PATH_DOWN, channel->id, channel->device,
                      "channel %016" PRIx64 " lost its path to %s: %s", channel->id,
                      channel->peer_address, channel->problem_text);
    rp__channel_notify(channel);
}

void rp__channel_lose_path(rp_channel *channel, const char *reason)
{
    if (channel->state != RP_CHANNEL_UP) {
        attempt_failed(channel, RP_ERR_UNREACHABLE, reason);
        return;
    }
    if (channel->paths.count > 0)
        channel->next_path = (channel->next_path + 1) % channel->paths.count;
    go_down(channel, reason);
}

void rp__channel_revoke(rp_channel *channel)
{
    go_down(channel, "a call had to take its buffer back in mid-transfer");
}

static uint64_t next_tick(const rp_channel *channel, uint64_t now_ns)
{
    /* Aligned, so that one wake-up serves all of a hub's channels. */
    const uint64_t period = channel->tick_ms * RP__NS_PER_MS;
    return (now_ns / period + 1) * period;
}

void rp__channel_come_up(rp_channel *channel)
{
    const uint64_t now = rp__now_ns();
    if (channel->state == RP_CHANNEL_RESUMING) {
        channel->resumes++;
        rp__hub_raise(channel->hub, RP_HUB_PATH_UP, channel->id, channel->device,
                      "channel %016" PRIx64 " resumed with %s after %" PRIu64 " us", channel->id,
                      channel->peer_address, (now - channel->down_since_ns) / RP__NS_PER_US);
    } else if (channel->holder == RP__HELD_BY_ACCEPTOR) {
        rp__acceptor_enqueue(channel);
    }
    channel->state = RP_CHANNEL_UP;
    channel->can_post = true;
    channel->conn->heard = true;
    channel->conn->traffic_at_watch = UINT32_MAX;
    channel->hub->had_traffic = true;
    act_at(channel, next_tick(channel, now));
    /* The greeting goes first, even if there is data to send. */
    rp__queue_control(channel, RP__FRAME_NOOP);
    rp__frames_post_controls(channel);
}

/* Silence is counted in ticks, so a process that was itself stopped does not blame its peer. */
static void keep_alive(rp_channel *channel, uint64_t now_ns)
{
    struct rp__connection *conn = channel->conn;
    const uint32_t limit_ms = channel->hub->attr.keepalive_ms;
    conn->silent_ticks = conn->heard ? 0 : conn->silent_ticks + 1;
    conn->heard = false;
    if (conn->silent_ticks + 1 >= limit_ms / channel->tick_ms) {
        char reason[64];
        snprintf(reason, sizeof(reason), "the peer was silent for %u ms", limit_ms);
        rp__channel_lose_path(channel, reason);
        return;
    }
    if (conn->posted == conn->posted_at_tick)
        rp__queue_control(channel, RP__FRAME_NOOP);
    conn->posted_at_tick = conn->posted;
    channel->act_at_ns = next_tick(channel, now_ns);
}

/* A peer whose port fails cannot say so, and an end that waits for it has no request out that could
 * fail. A write of no bytes is one, and needs neither a credit nor the peer's attention. */
bool rp__channel_watch(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    if (!channel->can_post || !conn->dialled)
        return false;
    const uint32_t traffic = channel->tx.sent + channel->rx.next + channel->lending.offer +
                             channel->taking.offer + channel->taking.finished;
    if (traffic != conn->traffic_at_watch) {
        conn->traffic_at_watch = traffic;
        conn->probe_owed = true;
        return true;
    }
    if (conn->probe_owed && conn->posted - conn->completed < conn->data_slots)
        rp__connection_post(channel,
                            &(rp_send_wr){.opcode = RP_OP_WRITE, .flags = RP_SEND_SIGNALED});
    conn->probe_owed = false;
    return false;
}

/* A path that swallows requests must leave time for the others. So an attempt to resume gets a few
 * times what the last handshake took, and twice as long after each that was too short. */
static int32_t attempt_timeout_ms(const rp_channel *channel)
{
    const rp_hub_attr *attr = &channel->hub->attr;
    const uint32_t share = attr->failover_ms / RP__MAX(channel->paths.count, 2);
    const uint32_t most = RP__MIN(RP__MAX(RP__MIN(attr->keepalive_ms, share), 1), INT32_MAX);
    if (channel->state == RP_CHANNEL_CONNECTING)
        return channel->attempts + 1 == channel->paths.count ? 0 : (int32_t)most;
    const uint64_t least = ATTEMPT_MIN_MS + 4 * channel->handshake_ns / RP__NS_PER_MS;
    return (int32_t)RP__MIN(least << RP__MIN(channel->timeouts, ATTEMPT_DOUBLINGS_MAX), most);
}

static rp_status dial(rp_channel *channel)
{
    rp_hub *hub = channel->hub;
    const struct rp__path *path = &channel->paths.list[channel->next_path];
    struct rp__hub_context *context = hub->contexts[path->device];
    if (context == NULL || !rp__context_has_active_port(context))
        return rp_fail(RP_ERR_UNREACHABLE, "cannot reach %s: %s is lost, or its port is down",
                       path->address, hub->devices.names[path->device]);
    RP__TRY(rp__connection_create(context, channel, &channel->conn));
    channel->conn->dialled = true;
    channel->conn->dialled_at_ns = rp__now_ns();
    uint8_t hello[RP_CONNECT_DATA_MAX];
    rp__channel_write_hello(
        channel, channel->state == RP_CHANNEL_CONNECTING ? RP__HELLO_OPEN : RP__HELLO_RESUME,
        ++channel->dial_epoch, hello);
    const rp_conn_attr attr = {.size = sizeof(attr),
                               .flags = RP_CONN_NONBLOCK,
                               .private_data = hello,
                               .private_data_length = sizeof(hello),
                               .timeout_ms = attempt_timeout_ms(channel)};
    return rp_connect(channel->conn->qp, path->address, &attr);
}

static void look_for_path(rp_channel *channel, uint64_t now_ns)
{
    const uint32_t limit_ms = channel->hub->attr.failover_ms;
    const uint64_t deadline = channel->down_since_ns + limit_ms * RP__NS_PER_MS;
    /* A first connection has the caller's timeout instead. */
    const bool has_deadline = channel->state == RP_CHANNEL_RESUMING || channel->paths.count == 0;
    if (has_deadline && now_ns >= deadline) {
        rp__channel_fail(channel, RP_ERR_UNREACHABLE, "no path to %s came up within %u ms: %s",
                         channel->peer_address, limit_ms, channel->problem_text);
        return;
    }
    if (has_deadline)
        rp__channel_set_timer(channel, deadline);
    if (now_ns < channel->act_at_ns)
        return;
    channel->act_at_ns = RP__NEVER;
    if (channel->conn != NULL || channel->paths.count == 0)
        return;
    const rp_status status = dial(channel);
    if (status != RP_OK)
        attempt_failed(channel, status, rp_last_error());
}

void rp__channel_tick(rp_channel *channel, uint64_t now_ns)
{
    channel->due_ns = channel->holder == RP__HELD_BY_HUB ? channel->abandon_at_ns : RP__NEVER;
    channel->needs_buffer = false;
    /* A peer can come, send and close before this end hears that the connection stood. */
    if (channel->holder == RP__HELD_BY_ACCEPTOR && channel->state == RP_CHANNEL_CONNECTING &&
        channel->conn == NULL && rp__peer_closed(channel)) {
        channel->state = RP_CHANNEL_RESUMING;
        rp__acceptor_enqueue(channel);
    }
    if (channel->state == RP_CHANNEL_UP) {
        if (now_ns >= channel->act_at_ns)
            keep_alive(channel, now_ns);
    } else if (channel->state == RP_CHANNEL_FAILED || rp__peer_closed(channel)) {
        channel->act_at_ns = RP__NEVER;
    } else {
        look_for_path(channel, now_ns);
    }
    rp__channel_set_timer(channel, channel->act_at_ns);
    rp__channel_advance(channel);
}

static bool check_acceptance(rp_channel *channel, const rp_conn_info *info)
{
    struct rp__hello hello;
    if (!rp__hello_decode(info->private_data, &hello) || hello.kind != RP__HELLO_ACCEPT ||
        hello.is_opener == channel->is_opener || hello.epoch != channel->dial_epoch ||
        !rp__hello_proves(info->private_data, channel->secret)) {
        attempt_failed(channel, RP_ERR_PROTOCOL, "what listens there is not this channel's peer");
        return false;
    }
    channel->paths.list[channel->next_path].proven = true;
    channel->handshake_ns = rp__now_ns() - channel->conn->dialled_at_ns;
    return rp__channel_adopt_hello(channel, &hello);
}

static void on_connected(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    rp_conn_info info = {.size = sizeof(info)};
    rp_qp_info qp = {.size = sizeof(qp)};
    if (rp_conn_query(conn->qp, &info) != RP_OK || rp_qp_query(conn->qp, &qp) != RP_OK ||
        info.state != RP_CONN_CONNECTED) {
        attempt_failed(channel, RP_ERR_DISCONNECTED, "the connection ended as soon as it stood");
        return;
    }
    if (conn->dialled && !check_acceptance(channel, &info))
        return;
    conn->established = true;
    conn->port = qp.port;
    channel->device = conn->context->index;
    memcpy(channel->local_address, info.local_address, RP_ADDRESS_MAX);
    memcpy(channel->peer_address, info.peer_address, RP_ADDRESS_MAX);
    if (conn->dialled || conn->greeted)
        rp__channel_come_up(channel);
}

static void on_connect_failed(rp_channel *channel, const rp_event *event)
{
    rp_conn_info info = {.size = sizeof(info)};
    struct rp__hello hello;
    if (event->status != RP_ERR_REJECTED || !channel->conn->dialled ||
        rp_conn_query(channel->conn->qp, &info) != RP_OK ||
        !rp__hello_decode(info.private_data, &hello) || hello.kind != RP__HELLO_REFUSE) {
        attempt_failed(channel, event->status, event->text);
        return;
    }
    const struct rp__path *path = &channel->paths.list[channel->next_path];
    char text[RP_TEXT_MAX];
    snprintf(text, sizeof(text), "%s refused: %s", path->address,
             rp__refusal_text((enum rp__refusal)hello.refusal));
    /* An untried path may lead to a stranger, and a peer that asked for a port may have moved. */
    if (hello.refusal == RP__REFUSAL_UNKNOWN && channel->acceptor == NULL &&
        (path->proven || channel->paths.count == 1))
        rp__channel_fail(channel, RP_ERR_UNREACHABLE, "%s", text);
    else
        attempt_failed(channel, RP_ERR_REJECTED, text);
}

void rp__channel_on_event(rp_channel *channel, const rp_event *event)
{
    if (event->type == RP_EVENT_CONNECTED)
        on_connected(channel);
    else if (event->type == RP_EVENT_CONNECT_FAILED)
        on_connect_failed(channel, event);
    else if (event->fatal || event->type == RP_EVENT_DISCONNECTED ||
             event->type == RP_EVENT_QP_LAST_WQE_REACHED)
        rp__channel_lose_path(channel, event->text);
    rp__channel_advance(channel);
}
