/* The receiving half: puts a message together from frames and from segments that it reads. */
#include "msg/frames.h"

#define TCP_SEGMENT_FIRST (UINT32_C(256) << 10)

/* What a receive gives once all that arrived has been taken. */
static rp_status ending(const rp_channel *channel)
{
    if ((channel->peer_ends & RP__END_FIN) != 0)
        return RP_ERR_DISCONNECTED;
    return channel->state == RP_CHANNEL_FAILED ? channel->problem : RP_ERR_AGAIN;
}

int rp__incoming_peek(const rp_channel *channel)
{
    if (channel->in.active && !channel->in.complete && !rp__frames_waiting(channel) &&
        ending(channel) != RP_ERR_AGAIN)
        return ending(channel);
    if (channel->in.active)
        return channel->in.copy != NULL ? (int)channel->in.length : RP_ERR_AGAIN;
    if (rp__frames_waiting(channel))
        return (int)rp__received_frame(channel, channel->rx.consumed)->remaining;
    if (channel->taking.phase == RP__PHASE_OFFERED)
        return (int)channel->taking.remaining;
    return ending(channel);
}

int rp__incoming_result(const rp_channel *channel)
{
    const struct rp__incoming *in = &channel->in;
    const int length = rp__incoming_peek(channel);
    if (!channel->is_stream && length >= 0 && (uint32_t)length > channel->request.vector->length)
        return RP_ERR_LIMIT;
    if (in->complete)
        return (int)in->offset;
    return rp__frames_waiting(channel) ? RP_ERR_AGAIN : ending(channel);
}

bool rp__incoming_readable(const rp_channel *channel)
{
    if (channel->taking.exposed_by != NULL)
        return false;
    if (channel->in.active || channel->is_stream)
        return channel->in.complete || rp__frames_waiting(channel) ||
               ending(channel) != RP_ERR_AGAIN;
    return rp__incoming_peek(channel) != RP_ERR_AGAIN;
}

void rp__incoming_reset(rp_channel *channel)
{
    if (RP__UNLIKELY(channel->in.copy != NULL)) {
        rp__copy_destroy(channel, channel->in.copy, &channel->taking);
        channel->taking.exposed_by = NULL;
        rp__pin_abandon(&channel->taking.pin, NULL);
    }
    channel->in = (struct rp__incoming){.active = false};
}

void rp__incoming_void_offer(rp_channel *channel)
{
    rp__unpin(&channel->taking.pin);
    channel->taking.phase = RP__PHASE_IDLE;
    rp__unqueue_control(channel, RP__FRAME_WANT);
    rp__unqueue_control(channel, RP__FRAME_DONE);
    /* Until its first byte has come, the sender may send another message instead. */
    if (channel->in.offset == 0 && !channel->in.complete)
        rp__incoming_reset(channel);
}

void rp__incoming_decline(rp_channel *channel)
{
    rp__incoming_void_offer(channel);
    channel->taking.length = 0;
    channel->taking.overran = false;
    rp__queue_control(channel, RP__FRAME_DONE);
}

static void make_current(rp_channel *channel, struct rp__transfer *transfer)
{
    channel->request = (struct rp__request){
        .owner = RP__OWNER_STARTED, .vector = &transfer->vector, .transfer = transfer};
    channel->taking.pin.has_helper = false;
}

void rp__incoming_submit(rp_channel *channel, struct rp__transfer *transfer)
{
    if (channel->request.owner == RP__OWNER_NONE)
        make_current(channel, transfer);
    else
        rp__list_append(&channel->transfers[RP_RECEIVING].waiting, &transfer->waiting_node);
}

void rp__incoming_next(rp_channel *channel)
{
    struct rp__transfer *next = rp__transfers_next(&channel->transfers[RP_RECEIVING]);
    if (next != NULL)
        make_current(channel, next);
    else
        channel->request = (struct rp__request){.owner = RP__OWNER_NONE};
}

uint32_t rp__incoming_reserve_needed(const rp_channel *channel)
{
    const struct rp__request *request = &channel->request;
    /* A stream returns what it has, and a message that is all here is never left half taken. */
    if (request->due_ns == 0 || channel->is_stream || channel->in.active ||
        (rp__frames_waiting(channel) && channel->rx.expected == 0))
        return 0;
    const int length = rp__incoming_peek(channel);
    const uint32_t reserved = request->reserve != NULL ? request->reserve->capacity : 0;
    const bool is_partial = !rp__frames_waiting(channel) ||
                            (int)rp__received_frame(channel, channel->rx.consumed)->length < length;
    return is_partial && length > (int)reserved ? (uint32_t)length : 0;
}

static void begin(rp_channel *channel)
{
    const struct rp__vector *vector = channel->request.vector;
    const int length = rp__incoming_peek(channel);
    if (length < 0 || (!channel->is_stream && (uint32_t)length > vector->length) ||
        rp__incoming_reserve_needed(channel) > 0)
        return;
    channel->in =
        (struct rp__incoming){.active = true,
                              .vector = vector,
                              .length = channel->is_stream ? vector->length : (uint32_t)length};
}

static void gather_frames(rp_channel *channel)
{
    struct rp__incoming *in = &channel->in;
    while (!in->complete && rp__frames_waiting(channel)) {
        struct rp__received_frame *frame = rp__received_frame(channel, channel->rx.consumed);
        const uint32_t length = RP__MIN(frame->length, in->length - in->offset);
        rp__vector_scatter(in->vector, in->offset, frame->payload, length);
        frame->payload += length;
        frame->length -= length;
        in->offset += length;
        if (frame->length == 0)
            rp__frames_consume(channel, frame);
        in->complete =
            in->offset == in->length || (channel->is_stream && !rp__frames_waiting(channel));
    }
}

static struct rp__bytes landing_place(const rp_channel *channel)
{
    return rp__vector_at(channel->in.vector, channel->in.offset, channel->taking.length);
}

/* Where reads take longer than the caller's timeouts, each would be revoked in turn, and the
 * message would never arrive. So the offer that follows such a read is declined. */
static bool has_time_to_read(const rp_channel *channel)
{
    const uint64_t due_ns = channel->request.due_ns;
    return channel->in.copy != NULL || due_ns == 0 ||
           (!channel->taking.overran && rp__has_time_to_lend(channel->conn->context, due_ns));
}

static void read_segment(rp_channel *channel)
{
    struct rp__rendezvous *segment = &channel->taking;
    const rp_status status =
        has_time_to_read(channel)
            ? rp__pin(&segment->pin, channel->conn->context, landing_place(channel), false)
            : RP_ERR_TIMEOUT;
    if (status == RP_OK) {
        segment->phase = RP__PHASE_MOVING;
        segment->moving_since_ns = rp__coarse_now_ns();
        rp__frames_post(channel, &(rp_send_wr){.id = RP__ID_READ,
                                               .sges = &segment->pin.sge,
                                               .sge_count = 1,
                                               .opcode = RP_OP_READ,
                                               .flags = RP_SEND_SIGNALED,
                                               .remote_addr = segment->address,
                                               .rkey = segment->rkey});
    } else if (status != RP_ERR_AGAIN) {
        rp__incoming_decline(channel);
    }
}

/* Keepalives queue behind a segment's read, so on a slow link a long read would look like silence,
 * on every attempt. A TCP connection therefore starts with short reads, and adapts their length so
 * that one takes less than a keepalive tick. */
static uint32_t tcp_segment_length(const struct rp__connection *conn)
{
    return TCP_SEGMENT_FIRST << conn->segment_shift;
}

static void adapt_segment_length(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    const uint32_t length = tcp_segment_length(conn);
    const uint64_t read_ms =
        (rp__coarse_now_ns() - channel->taking.moving_since_ns) / RP__NS_PER_MS;
    if (read_ms > channel->route.tick_ms && conn->segment_shift > 0)
        conn->segment_shift--;
    else if (2 * read_ms < channel->route.tick_ms && channel->taking.length >= length &&
             length < RP__SEGMENT_MAX)
        conn->segment_shift++;
}

static void answer_offer(rp_channel *channel)
{
    struct rp__rendezvous *segment = &channel->taking;
    const struct rp__incoming *in = &channel->in;
    const struct rp__connection *conn = channel->conn;
    if (!channel->is_stream && channel->request.frames_only && in->copy == NULL)
        return;
    struct rp__bytes place = landing_place(channel);
    const bool suits =
        channel->is_stream
            ? !channel->request.frames_only && rp__bytes_are_large(channel->hub, place)
            : place.length == segment->length ||
                  (channel->conn->peer_flags & RP__HELLO_ANY_SEGMENT) != 0;
    if (!suits || !has_time_to_read(channel) ||
        (in->copy == NULL && !rp__bytes_suit_landing(channel->conn->context, place))) {
        rp__incoming_decline(channel);
        return;
    }
    /* A segment is cut only if the rest is worth a read too. */
    if (conn->context->is_tcp && (conn->peer_flags & RP__HELLO_ANY_SEGMENT) != 0 &&
        place.length >= 2 * tcp_segment_length(conn))
        place.length = tcp_segment_length(conn);
    segment->length = place.length;
    segment->phase = RP__PHASE_WANTED;
    rp__queue_control(channel, RP__FRAME_WANT);
    /* Registering starts now, so that it overlaps with the sender's. read_segment() takes the
     * result. */
    rp__pin(&segment->pin, channel->conn->context, place, false);
}

/* Ends a started receive whose message is in its buffer, unless a call has to see to that. */
static bool move_on(rp_channel *channel)
{
    if (channel->request.transfer == NULL || !channel->in.complete || channel->in.copy != NULL ||
        channel->taking.pin.registration != NULL)
        return false;
    channel->request.transfer->result = (int)channel->in.offset;
    rp__incoming_reset(channel);
    rp__incoming_next(channel);
    return true;
}

void rp__incoming_advance(rp_channel *channel)
{
    const struct rp__incoming *in = &channel->in;
    /* The read of a dropped connection could still land on top of newer bytes. */
    if (channel->request.paused || channel->taking.exposed_by != NULL)
        return;
    do {
        if (!in->active && channel->request.owner != RP__OWNER_NONE)
            begin(channel);
        if (in->active)
            gather_frames(channel);
    } while (move_on(channel));
    if (RP__LIKELY(channel->taking.phase == RP__PHASE_IDLE))
        return;
    if (channel->taking.phase == RP__PHASE_PINNING && channel->can_post)
        read_segment(channel);
    if (channel->taking.phase != RP__PHASE_OFFERED)
        return;
    if (in->active && !in->complete)
        answer_offer(channel);
    else if (channel->is_stream && channel->is_observed && !in->active)
        rp__incoming_decline(channel); /* its reader waits for bytes, not for offers */
}

bool rp__incoming_on_offer(rp_channel *channel, const struct rp__control *offer)
{
    const uint32_t remaining = offer->header.remaining;
    if (remaining == 0 || remaining > RP_MESSAGE_MAX || offer->length == 0 ||
        offer->length > RP__MIN(remaining, RP__SEGMENT_MAX) ||
        (channel->rx.expected != 0 && remaining != channel->rx.expected) ||
        (channel->peer_ends & RP__END_FIN) != 0)
        return rp__channel_violated(channel, "offered a segment that does not fit");
    struct rp__rendezvous *segment = &channel->taking;
    segment->phase = RP__PHASE_OFFERED;
    segment->offer = offer->offer;
    segment->length = offer->length;
    segment->remaining = remaining;
    return true;
}

bool rp__incoming_on_key(rp_channel *channel, const struct rp__control *key)
{
    struct rp__rendezvous *segment = &channel->taking;
    if (segment->phase != RP__PHASE_WANTED || key->offer != segment->offer || !channel->in.active)
        return true;
    if (key->length != segment->length)
        return rp__channel_violated(channel, "lent another segment than was wanted");
    segment->phase = RP__PHASE_PINNING;
    segment->address = key->address;
    segment->rkey = key->rkey;
    return true;
}

void rp__incoming_on_read(rp_channel *channel)
{
    struct rp__rendezvous *segment = &channel->taking;
    struct rp__incoming *in = &channel->in;
    if (channel->conn->context->is_tcp)
        adapt_segment_length(channel);
    rp__unpin(&segment->pin);
    segment->phase = RP__PHASE_IDLE;
    segment->overran = false;
    segment->finished++;
    segment->bytes += segment->length;
    in->offset += segment->length;
    in->complete = channel->is_stream || in->offset == in->length;
    channel->rx.expected = channel->is_stream ? 0 : segment->remaining - segment->length;
    rp__queue_control(channel, RP__FRAME_DONE);
}
