#include "msg/failover.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

#include "msg/acceptor.h"
#include "msg/frames.h"

#define TICKS_PER_KEEPALIVE 8
#define ATTEMPT_MIN_MS 15
#define ATTEMPT_DOUBLINGS_MAX 16
/* Each request that is ahead of an attempt may keep the listener busy for this long. */
#define REQUEST_COST_NS (500 * RP__NS_PER_US)
/* Destroying this many QPs is too little work to get in the way of a failover. */
#define FEW_CONNECTIONS 64
#define STALL_CHECK_NS (100 * RP__NS_PER_MS)
#define EVENT_DELAY_NS (10 * RP__NS_PER_MS)
#define PROBE_INTERVAL_NS (8 * RP__NS_PER_MS)

static void act_at(rp_channel *channel, uint64_t when_ns)
{
    channel->route.act_at_ns = when_ns;
    rp__channel_set_timer(channel, when_ns);
}

void rp__channel_write_hello(const rp_channel *channel, enum rp__hello_kind kind, uint32_t epoch,
                             uint8_t bytes[RP_CONNECT_DATA_MAX])
{
    const struct rp__hello hello = {
        .kind = (uint8_t)kind,
        .is_stream = channel->is_stream,
        .is_opener = channel->is_opener,
        .id = channel->id,
        .window = channel->window,
        .keepalive_ms = channel->hub->attr.keepalive_ms,
        .epoch = epoch,
        .received = channel->rx.next,
        .taken = channel->taking.finished,
        .flags = RP__HELLO_ANY_SEGMENT | RP__HELLO_BATCHES |
                 (channel->conn->context->is_proxied ? 0 : RP__HELLO_OWNS_QP)};
    rp__hello_encode(hello, channel->secret, bytes);
}

bool rp__channel_adopt_hello(rp_channel *channel, const struct rp__hello *hello)
{
    struct rp__sent_frames *tx = &channel->tx;
    if (channel->state == RP_CHANNEL_CONNECTING)
        channel->window = RP__MIN(channel->window, hello->window);
    if (hello->received - tx->acked > RP__MIN(tx->next - tx->acked, channel->window))
        return rp__channel_violated(channel, "claims frames that were never sent");
    tx->sent = hello->received;
    channel->conn->peer_flags = (uint8_t)hello->flags;
    channel->conn->peer_owns_qp = (hello->flags & RP__HELLO_OWNS_QP) != 0;
    channel->route.tick_ms =
        RP__MIN(hello->keepalive_ms, channel->hub->attr.keepalive_ms) / TICKS_PER_KEEPALIVE;
    return rp__outgoing_resume(channel, hello->taken);
}

static void count_answer(struct rp__connection *conn)
{
    conn->context->dials -= conn->awaits_answer;
    conn->awaits_answer = false;
}

/* Returns whether a read was under way. */
static bool leave_rendezvous(struct rp__rendezvous *rendezvous, struct rp__connection *conn)
{
    const bool moving = rendezvous->phase == RP__PHASE_MOVING;
    rp__pin_abandon(&rendezvous->pin, moving ? &conn->teardown.jobs : NULL);
    if (moving)
        rendezvous->exposed_by = conn;
    return moving;
}

static void drop_connection(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    rp__frames_outlive_connection(channel);
    const bool landing = leave_rendezvous(&channel->taking, conn);
    const bool lent = leave_rendezvous(&channel->lending, conn);
    rp__incoming_void_offer(channel);
    if (channel->lending.phase != RP__PHASE_IN_DOUBT)
        channel->lending.phase = lent ? RP__PHASE_IN_DOUBT : RP__PHASE_IDLE;
    channel->conn = NULL;
    channel->can_post = channel->is_quiet = false;
    channel->buffer_need = RP__BUFFER_NOT_NEEDED;
    channel->pending = 0;
    channel->handover.has_port = channel->handover.asked_port = false;
    rp__list_remove(&channel->route.active_node);

    count_answer(conn);
    conn->channel = NULL;
    conn->teardown.channel = channel;
    conn->teardown.since_ns = rp__now_ns();
    rp__list_append(&channel->route.dropped, &conn->teardown.channel_node);
    struct rp__worker *worker = &conn->context->owner->worker;
    if (landing || lent || channel->handover.leaving)
        rp__worker_submit_urgent(worker, &conn->job);
    else
        rp__worker_submit(worker, &conn->job);
}

/* The device may still be sending an ended channel's frames, so their buffers must not go to
 * another channel before the QP has drained. */
static void leave_sent_frames(rp_channel *channel)
{
    struct rp__connection *sender = NULL;
    RP__LIST_EACH (node, &channel->route.dropped) {
        struct rp__connection *conn =
            RP__CONTAINER(node, struct rp__connection, teardown.channel_node);
        sender = conn->established ? conn : sender;
    }
    for (struct rp__sent_frames *tx = &channel->tx; sender != NULL && tx->acked != tx->sent;) {
        struct rp__sent_frame *frame = rp__sent_frame(channel, tx->acked);
        if (frame->buffer != NULL && frame->context == sender->context) {
            sender->buffers[sender->buffer_count++] = frame->buffer;
            frame->buffer = NULL;
            tx->buffers--;
        }
        rp__frames_acknowledge(channel, tx->acked + 1);
    }
}

void rp__channel_disconnect(rp_channel *channel)
{
    if (channel->conn != NULL)
        drop_connection(channel);
    if (channel->state == RP_CHANNEL_FAILED)
        leave_sent_frames(channel);
}

/* Nobody waits for a QP that has stopped to be destroyed, unless its context has to close. */
static bool postpone_closing(struct rp__connection *conn)
{
    struct rp__teardown *teardown = &conn->teardown;
    const struct rp__hub_context *context = conn->context;
    if (teardown->postponed || !teardown->drained || !teardown->disconnected ||
        !rp__list_empty(&teardown->jobs) || context->retired ||
        context->connections <= FEW_CONNECTIONS)
        return false;
    teardown->postponed = rp__worker_postpone(&context->owner->worker, &conn->job);
    return teardown->postponed;
}

/* Releases the lock. */
static void tear_down(struct rp__connection *conn)
{
    struct rp__teardown *teardown = &conn->teardown;
    const bool peer_died = rp__connection_stop(conn) && conn->peer_owns_qp;
    rp_channel *channel = teardown->channel;
    if (channel != NULL && teardown->drained) {
        teardown->channel = NULL;
        rp__list_remove(&teardown->channel_node);
        if (channel->lending.exposed_by == conn)
            channel->lending.exposed_by = NULL;
        if (channel->taking.exposed_by == conn)
            channel->taking.exposed_by = NULL;
    }
    if (channel != NULL) {
        /* A process that hands its stream over disconnects first, so its exit is not seen here. */
        if (peer_died && channel->state != RP_CHANNEL_UP && !rp__peer_closed(channel))
            rp__channel_fail(channel, RP_ERR_UNREACHABLE,
                             "the peer's process at %s ended without closing the channel",
                             channel->route.peer_address);
        rp__channel_advance(channel);
    }
    if (!postpone_closing(conn))
        rp__connection_close(conn);
}

void rp__channel_seek_path(rp_channel *channel)
{
    channel->route.down_since_ns = rp__now_ns();
    rp__countdown_start(&channel->route.failover, channel->hub->attr.failover_ms * RP__NS_PER_MS,
                        channel->route.down_since_ns);
    channel->route.attempts = 0;
    channel->route.timeouts = 0;
    act_at(channel, 0);
}

static void note_problem(rp_channel *channel, rp_status status, const char *text)
{
    /* A listener's own answer says more than the paths that led nowhere. */
    if (text == channel->problem_text ||
        (channel->state == RP_CHANNEL_CONNECTING && channel->problem == RP_ERR_REJECTED &&
         status != RP_ERR_REJECTED))
        return;
    channel->problem = status;
    snprintf(channel->problem_text, sizeof(channel->problem_text), "%s", text);
}

static void attempt_failed(rp_channel *channel, rp_status status, const char *text)
{
    struct rp__route *route = &channel->route;
    const uint32_t paths = route->paths.count;
    note_problem(channel, status, text);
    rp__channel_disconnect(channel);
    if (paths == 0) {
        act_at(channel, 0);
        return;
    }
    route->timeouts += status == RP_ERR_TIMEOUT;
    route->next_path = (route->next_path + 1) % paths;
    if (++route->attempts % paths != 0)
        act_at(channel, 0);
    else if (channel->state == RP_CHANNEL_CONNECTING)
        rp__channel_fail(channel, channel->problem, "%s", channel->problem_text);
    else
        act_at(channel, rp__retry_time(route->down_since_ns));
}

static void go_down(rp_channel *channel, const char *reason)
{
    note_problem(channel, RP_ERR_UNREACHABLE, reason);
    channel->state = RP_CHANNEL_RESUMING;
    rp__channel_disconnect(channel);
    rp__channel_seek_path(channel);
    if (!rp__peer_closed(channel))
        rp__hub_raise(channel->hub, RP_HUB_PATH_DOWN, channel->id, channel->route.device,
                      "channel %016" PRIx64 " lost its path to %s: %s", channel->id,
                      channel->route.peer_address, channel->problem_text);
    rp__channel_notify(channel);
}

void rp__channel_lose_path(rp_channel *channel, const char *reason)
{
    struct rp__route *route = &channel->route;
    if (channel->state != RP_CHANNEL_UP) {
        attempt_failed(channel, RP_ERR_UNREACHABLE, reason);
        return;
    }
    if (route->paths.count > 0)
        route->next_path = (route->next_path + 1) % route->paths.count;
    go_down(channel, reason);
}

void rp__channel_doubt_path(rp_channel *channel, const char *reason)
{
    /* An attempt to connect always ends with an event. */
    if (channel->conn->failed || !channel->conn->established)
        return;
    note_problem(channel, RP_ERR_UNREACHABLE, reason);
    channel->conn->failed = true;
    channel->can_post = false;
    act_at(channel, rp__now_ns() + EVENT_DELAY_NS);
}

void rp__channel_revoke(rp_channel *channel)
{
    go_down(channel, "a call had to take its buffer back in mid-transfer");
}

/* Software iWARP gives TCP the lender's pages and not a copy, so a read can succeed with bytes that
 * were written after the lender had drained its QP and taken the buffer back. A second read, of one
 * byte, succeeds only if that QP still worked after the first had landed. */
void rp__channel_on_read(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    conn->confirming = conn->is_iwarp && !conn->confirming;
    if (!conn->confirming) {
        rp__incoming_on_read(channel);
        return;
    }
    const struct rp__rendezvous *segment = &channel->taking;
    const rp_sge first_byte = {segment->pin.sge.addr, 1, segment->pin.sge.lkey};
    rp__frames_post(channel, &(rp_send_wr){.id = RP__ID_READ,
                                           .sges = &first_byte,
                                           .sge_count = 1,
                                           .opcode = RP_OP_READ,
                                           .flags = RP_SEND_SIGNALED,
                                           .remote_addr = segment->address,
                                           .rkey = segment->rkey});
}

static uint32_t traffic_of(const rp_channel *channel)
{
    return channel->tx.sent + channel->rx.next + channel->lending.offer + channel->taking.offer +
           channel->taking.finished;
}

static void make_active(rp_channel *channel)
{
    rp_hub *hub = channel->hub;
    channel->is_quiet = false;
    channel->route.traffic_at_probe = traffic_of(channel) - 1;
    rp__list_append(&hub->active_channels, &channel->route.active_node);
    rp__hub_schedule(hub, &hub->probe_timer, rp__now_ns() + PROBE_INTERVAL_NS);
}

void rp__channel_note_traffic(rp_channel *channel)
{
    if (traffic_of(channel) != channel->route.traffic_at_probe)
        make_active(channel);
}

/* A peer whose port fails cannot say so, and an end that waits for it has no request out that could
 * fail. So a path that has just fallen quiet gets a write of no bytes, which needs neither a credit
 * nor the peer's attention. */
void rp__channels_probe(struct rp__timer *timer)
{
    rp_hub *hub = RP__CONTAINER(timer, rp_hub, probe_timer);
    struct rp__list unchecked;
    rp__list_init(&unchecked);
    rp__list_move_all(&hub->active_channels, &unchecked);
    for (; !rp__list_empty(&unchecked); rp__hub_yield(hub)) {
        rp_channel *channel = RP__CONTAINER(unchecked.next, rp_channel, route.active_node);
        const struct rp__connection *conn = channel->conn;
        rp__list_remove(&channel->route.active_node);
        /* An iWARP peer may leave a greeting that overtook its accept call unread until more bytes
         * follow, so there the probe is repeated until the peer has answered. */
        const bool unanswered = !conn->greeted && conn->is_iwarp;
        const bool fell_quiet = traffic_of(channel) == channel->route.traffic_at_probe;
        channel->is_quiet = fell_quiet && !unanswered;
        channel->route.traffic_at_probe = traffic_of(channel);
        if (!channel->is_quiet)
            rp__list_append(&hub->active_channels, &channel->route.active_node);
        if (fell_quiet && channel->can_post && conn->posted - conn->completed < conn->data_slots)
            rp__frames_post(channel,
                            &(rp_send_wr){.opcode = RP_OP_WRITE, .flags = RP_SEND_SIGNALED});
    }
    if (!rp__list_empty(&hub->active_channels))
        rp__hub_schedule(hub, timer, rp__now_ns() + PROBE_INTERVAL_NS);
}

static uint64_t next_tick(const rp_channel *channel, uint64_t now_ns)
{
    /* Aligned, so that one wake-up serves all of a hub's channels. */
    const uint64_t period = channel->route.tick_ms * RP__NS_PER_MS;
    return (now_ns / period + 1) * period;
}

void rp__channel_come_up(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    struct rp__route *route = &channel->route;
    const uint64_t now = rp__now_ns();
    if (channel->state == RP_CHANNEL_RESUMING) {
        route->resumes++;
        conn->context->owner->worker.resuming_at_ns = now;
        rp__hub_raise(channel->hub, RP_HUB_PATH_UP, channel->id, route->device,
                      "channel %016" PRIx64 " resumed with %s after %" PRIu64 " us", channel->id,
                      route->peer_address, (now - route->down_since_ns) / RP__NS_PER_US);
    } else if (channel->holder == RP__HELD_BY_ACCEPTOR) {
        rp__acceptor_enqueue(channel);
    }
    channel->state = RP_CHANNEL_UP;
    channel->can_post = !conn->failed;
    channel->lacks_inline = !conn->has_inline;
    conn->heard = true;
    if (conn->dialled)
        make_active(channel);
    if (!conn->failed)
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
    assert(conn != NULL); /* the channel is up */
    conn->silent_ticks = conn->heard ? 0 : conn->silent_ticks + 1;
    conn->heard = false;
    if (conn->silent_ticks + 1 >= limit_ms / channel->route.tick_ms) {
        char reason[64];
        snprintf(reason, sizeof(reason), "the peer was silent for %u ms", limit_ms);
        rp__channel_lose_path(channel, reason);
        return;
    }
    if (conn->posted == conn->posted_at_tick)
        rp__queue_control(channel, RP__FRAME_NOOP);
    conn->posted_at_tick = conn->posted;
    channel->route.act_at_ns = next_tick(channel, now_ns);
}

/* A first connection that is on its last path has only the caller's timeout to keep. */
static bool is_last_attempt(const rp_channel *channel)
{
    return channel->state == RP_CHANNEL_CONNECTING &&
           channel->route.attempts + 1 == channel->route.paths.count;
}

/* A path that swallows requests must leave time for the others. So an attempt to resume gets a few
 * times what the last handshake took, more if many are ahead of it, and twice as long after each
 * that was too short. */
static int32_t attempt_timeout_ms(const rp_channel *channel)
{
    const rp_hub_attr *attr = &channel->hub->attr;
    const struct rp__route *route = &channel->route;
    const uint32_t share = attr->failover_ms / RP__MAX(route->paths.count, 2);
    const uint32_t most = RP__MIN(RP__MAX(RP__MIN(attr->keepalive_ms, share), 1), INT32_MAX);
    if (channel->state == RP_CHANNEL_CONNECTING)
        return is_last_attempt(channel) ? 0 : (int32_t)most;
    const uint64_t expected_ns =
        4 * route->handshake_ns + channel->conn->context->dials * REQUEST_COST_NS;
    const uint64_t least = ATTEMPT_MIN_MS + expected_ns / RP__NS_PER_MS;
    return (int32_t)RP__MIN(least << RP__MIN(route->timeouts, ATTEMPT_DOUBLINGS_MAX), most);
}

/* Releases the lock, and the channel may drop the connection meanwhile. */
static rp_status request_connection(struct rp__connection *conn)
{
    struct rp__hub_context *context = conn->context;
    rp_hub *hub = context->hub;
    const struct rp__route *route = &conn->channel->route;
    const struct rp__path path = route->paths.list[route->next_path];
    rp__hub_release(hub);
    const bool is_up = rp__context_has_active_port(context);
    rp__hub_acquire(hub);
    if (!is_up)
        return rp_fail(RP_ERR_UNREACHABLE, "cannot reach %s: %s has no active port", path.address,
                       hub->names.devices[path.device]);
    RP__TRY(rp__connection_open(conn));
    rp_channel *channel = conn->channel;
    if (channel == NULL)
        return RP_OK;
    uint8_t hello[RP_CONNECT_DATA_MAX];
    rp__channel_write_hello(
        channel, channel->state == RP_CHANNEL_CONNECTING ? RP__HELLO_OPEN : RP__HELLO_RESUME,
        ++channel->route.dial_epoch, hello);
    const rp_conn_attr attr = {.size = sizeof(attr),
                               .flags = RP_CONN_NONBLOCK,
                               .private_data = hello,
                               .private_data_length = sizeof(hello),
                               .timeout_ms = attempt_timeout_ms(channel)};
    const char *source = hub->names.sources[path.device];
    conn->dialled_at_ns = rp__now_ns();
    conn->awaits_answer = true;
    context->dials++;
    rp__hub_release(hub);
    const rp_status status =
        rp_connect_from(conn->qp, source[0] != '\0' ? source : NULL, path.address, &attr);
    rp__hub_acquire(hub);
    return status;
}

static void establish(rp_channel *channel)
{
    channel->conn->established = true;
    if (channel->conn->dialled || channel->conn->greeted)
        rp__channel_come_up(channel);
}

static void on_accepted(rp_channel *channel, const rp_conn_info *info)
{
    struct rp__route *route = &channel->route;
    struct rp__hello hello;
    if (!rp__hello_decode(info->private_data, &hello) || hello.kind != RP__HELLO_ACCEPT ||
        hello.is_opener == channel->is_opener || hello.epoch != route->dial_epoch ||
        !rp__hello_proves(info->private_data, channel->secret)) {
        attempt_failed(channel, RP_ERR_PROTOCOL, "what listens there is not this channel's peer");
        return;
    }
    route->paths.list[route->next_path].proven = true;
    /* Time spent behind other requests says nothing about the path. */
    if (channel->conn->context->dials == 0)
        route->handshake_ns = rp__now_ns() - channel->conn->dialled_at_ns;
    if (!rp__channel_adopt_hello(channel, &hello))
        return;
    route->device = channel->conn->context->index;
    memcpy(route->local_address, info->local_address, RP_ADDRESS_MAX);
    memcpy(route->peer_address, info->peer_address, RP_ADDRESS_MAX);
    establish(channel);
}

static void on_rejected(rp_channel *channel, const rp_conn_info *info)
{
    const struct rp__route *route = &channel->route;
    const struct rp__path *path = &route->paths.list[route->next_path];
    struct rp__hello hello;
    const bool by_hub =
        rp__hello_decode(info->private_data, &hello) && hello.kind == RP__HELLO_REFUSE;
    char text[RP_TEXT_MAX];
    snprintf(text, sizeof(text), "%s refused: %s", path->address,
             by_hub ? rp__refusal_text((enum rp__refusal)hello.refusal)
                    : "what listens there is no hub, or has too many requests waiting");
    /* An untried path may lead to a stranger, and a peer that asked for a port may have moved. */
    if (by_hub && hello.refusal == RP__REFUSAL_UNKNOWN && channel->acceptor == NULL &&
        (path->proven || route->paths.count == 1))
        rp__channel_fail(channel, RP_ERR_UNREACHABLE, "%s", text);
    else
        attempt_failed(channel, RP_ERR_REJECTED, text);
}

/* Releases the lock to fetch what the listener said. */
static void read_answer(struct rp__connection *conn)
{
    rp_conn_info info = {.size = sizeof(info)};
    rp_qp_info qp = {.size = sizeof(qp)};
    rp__hub_release(conn->context->hub);
    if (rp_conn_query(conn->qp, &info) == RP_OK && info.state == RP_CONN_CONNECTED)
        rp_qp_query(conn->qp, &qp);
    rp__hub_acquire(conn->context->hub);
    conn->port = qp.port;
    if (conn->channel == NULL)
        return;
    if (info.state == RP_CONN_CONNECTED)
        on_accepted(conn->channel, &info);
    else if (info.status == RP_ERR_REJECTED)
        on_rejected(conn->channel, &info);
    else
        attempt_failed(conn->channel, RP_ERR_DISCONNECTED,
                       "the connection ended as soon as it stood");
}

/* A connection's job does whatever its state calls for. */
static void run_connection(struct rp__job *job)
{
    struct rp__connection *conn = RP__CONTAINER(job, struct rp__connection, job);
    if (conn->channel == NULL) {
        tear_down(conn);
        return;
    }
    if (conn->qp == NULL) {
        const rp_status status = request_connection(conn);
        if (status != RP_OK && conn->channel != NULL)
            attempt_failed(conn->channel, status, rp_last_error());
    } else if (!conn->established) {
        read_answer(conn);
    } else {
        const rp_status status = rp__frames_grow_pool(conn->context);
        if (conn->channel != NULL)
            rp__frames_on_growth(conn->channel, status);
    }
    if (conn->channel != NULL)
        rp__channel_advance(conn->channel);
}

rp_status rp__channel_attach(rp_channel *channel, struct rp__hub_context *context)
{
    struct rp__worker *worker = &context->owner->worker;
    if (channel->state == RP_CHANNEL_RESUMING)
        worker->resuming_at_ns = rp__now_ns();
    /* Old QPs take up room that new ones may need. */
    rp__worker_submit_postponed(worker);
    RP__TRY(rp__connection_create(context, &channel->conn));
    channel->conn->channel = channel;
    channel->conn->job.run = run_connection;
    return RP_OK;
}

static rp_status dial(rp_channel *channel)
{
    rp_hub *hub = channel->hub;
    const struct rp__path *path = &channel->route.paths.list[channel->route.next_path];
    struct rp__hub_context *context = hub->contexts[path->device];
    if (context == NULL)
        return rp_fail(RP_ERR_UNREACHABLE, "cannot reach %s: %s is lost", path->address,
                       hub->names.devices[path->device]);
    RP__TRY(rp__channel_attach(channel, context));
    channel->conn->dialled = true;
    rp__worker_submit(&context->owner->worker, &channel->conn->job);
    return RP_OK;
}

/* An attempt's own timeout starts only when its worker gets to it. */
static rp_status check_for_stall(rp_channel *channel, uint64_t now_ns)
{
    const struct rp__hub_context *context = channel->conn->context;
    if (channel->route.paths.count == 1 || is_last_attempt(channel) || !context->is_proxied)
        return RP_OK;
    if (rp__worker_is_stalled(&context->owner->worker))
        return rp_fail(RP_ERR_TIMEOUT, "the daemon behind %s does not answer",
                       channel->hub->names.devices[context->index]);
    channel->route.act_at_ns = now_ns + STALL_CHECK_NS;
    return RP_OK;
}

static void look_for_path(rp_channel *channel, uint64_t now_ns)
{
    struct rp__route *route = &channel->route;
    const uint32_t limit_ms = channel->hub->attr.failover_ms;

    /* A first connection has the caller's timeout instead. */
    const bool has_deadline = channel->state == RP_CHANNEL_RESUMING || route->paths.count == 0;
    if (has_deadline && rp__countdown_expired(&route->failover, now_ns)) {
        rp__channel_fail(channel, RP_ERR_UNREACHABLE, "no path to %s came up within %u ms: %s",
                         route->peer_address, limit_ms, channel->problem_text);
        return;
    }
    if (has_deadline)
        rp__channel_set_timer(channel, rp__countdown_due(&route->failover));
    if (now_ns < route->act_at_ns)
        return;
    route->act_at_ns = RP__NEVER;
    if (route->paths.count == 0)
        return;
    rp_status status = channel->conn == NULL ? dial(channel) : RP_OK;
    if (status == RP_OK)
        status = check_for_stall(channel, now_ns);
    if (status != RP_OK)
        attempt_failed(channel, status, rp_last_error());
}

static void tick(rp_channel *channel, uint64_t now_ns)
{
    struct rp__route *route = &channel->route;
    if (channel->buffer_need == RP__BUFFER_REFUSED)
        channel->buffer_need = RP__BUFFER_NOT_NEEDED;
    if (channel->conn != NULL && channel->conn->failed && now_ns >= route->act_at_ns)
        rp__channel_lose_path(channel, channel->problem_text);
    /* A peer can come, send and close before this end hears that the connection stood. */
    if (channel->holder == RP__HELD_BY_ACCEPTOR && channel->state == RP_CHANNEL_CONNECTING &&
        channel->conn == NULL && rp__peer_closed(channel)) {
        channel->state = RP_CHANNEL_RESUMING;
        rp__acceptor_enqueue(channel);
    }
    if (channel->state == RP_CHANNEL_UP) {
        if (now_ns >= route->act_at_ns)
            keep_alive(channel, now_ns);
    } else if (channel->state == RP_CHANNEL_FAILED || rp__peer_closed(channel)) {
        route->act_at_ns = RP__NEVER;
    } else {
        look_for_path(channel, now_ns);
    }
    rp__channel_set_timer(channel, route->act_at_ns);
    if (channel->holder == RP__HELD_BY_HUB)
        rp__channel_set_timer(channel, rp__countdown_due(&channel->linger));
    rp__channel_advance(channel);
}

void rp__channel_tick(struct rp__timer *timer)
{
    rp_channel *channel = RP__CONTAINER(timer, rp_channel, route.timer);
    rp_hub *hub = channel->hub;
    const uint64_t now = rp__now_ns();
    if (rp__channel_is_spent(channel) ||
        (channel->holder == RP__HELD_BY_HUB && rp__countdown_expired(&channel->linger, now)))
        rp__channel_destroy(channel);
    else
        tick(channel, now);
    rp__hub_yield(hub);
}

void rp__channel_on_event(rp_channel *channel, const rp_event *event)
{
    struct rp__connection *conn = channel->conn;
    const bool rejected =
        event->type == RP_EVENT_CONNECT_FAILED && event->status == RP_ERR_REJECTED;
    if (conn->dialled && (event->type == RP_EVENT_CONNECTED || rejected)) {
        count_answer(conn);
        rp__worker_submit_urgent(&conn->context->owner->worker, &conn->job);
    } else if (event->type == RP_EVENT_CONNECTED) {
        establish(channel);
    } else if (event->type == RP_EVENT_CONNECT_FAILED) {
        attempt_failed(channel, event->status, event->text);
    } else if (event->fatal || event->type == RP_EVENT_DISCONNECTED) {
        rp__channel_lose_path(channel, event->text);
    }
    rp__channel_advance(channel);
}
