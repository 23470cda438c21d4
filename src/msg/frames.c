#include "msg/frames.h"

#include "msg/acceptor.h"

#define GROWTH_RETRY_NS (10 * RP__NS_PER_MS)
/* The last control slot is only for returning the peer's, which is due at half of them. So the
 * frame that uses it always frees the peer to answer, and the two cannot both be stuck. */
#define ORDINARY_CONTROL_SLOTS (RP__CONTROL_SLOTS - 1)
#define CONTROL_RETURN_DUE (RP__CONTROL_SLOTS / 2)

static const rp_buffer *borrow_buffer(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    const rp_buffer *buffer = rp__pool_take(conn->context->pool);
    if (RP__UNLIKELY(buffer == NULL) && channel->buffer_need == RP__BUFFER_NOT_NEEDED) {
        channel->buffer_need = RP__BUFFER_NEEDED;
        rp__worker_submit_urgent(&conn->context->owner->worker, &conn->job);
    }
    return buffer;
}

rp_status rp__frames_grow_pool(struct rp__hub_context *context)
{
    context->users++;
    rp__hub_release(context->hub);
    const rp_status status = rp__context_grow_pool(context);
    if (status != RP_OK)
        RP_LOG(RP_LOG_WARN, "a channel waits for a buffer: %s", rp_last_error());
    rp__hub_acquire(context->hub);
    rp__context_tidy(context);
    rp__context_put(context);
    return status;
}

void rp__frames_on_growth(rp_channel *channel, rp_status status)
{
    channel->buffer_need = status == RP_OK ? RP__BUFFER_NOT_NEEDED : RP__BUFFER_REFUSED;
    if (status != RP_OK)
        rp__channel_set_timer(channel, rp__now_ns() + GROWTH_RETRY_NS);
}

/* A stream's small writes gather in the last frame while that waits for a credit. */
static uint32_t top_up(rp_channel *channel, const struct rp__vector *vector, uint32_t offset,
                       uint32_t remaining)
{
    if (!channel->is_stream || !channel->can_post || channel->tx.sent == channel->tx.next)
        return 0;
    struct rp__sent_frame *last = rp__sent_frame(channel, channel->tx.next - 1);
    if (last->buffer == NULL)
        return 0;
    const uint32_t length = RP__MIN(remaining, RP_HUB_FRAME_SIZE - last->length);
    rp__vector_gather(vector, offset, rp__payload_of(last->buffer) + last->length, length);
    last->length += length;
    last->remaining = last->length;
    return length;
}

int rp__frames_queue(rp_channel *channel, const struct rp__vector *vector, uint32_t offset,
                     uint32_t remaining)
{
    uint32_t length = top_up(channel, vector, offset, remaining);
    if (length > 0)
        return (int)length;
    if (!rp__frames_have_room(channel))
        return RP_ERR_AGAIN;
    length = RP__MIN(remaining, RP_HUB_FRAME_SIZE);
    struct rp__sent_frame *frame = rp__sent_frame(channel, channel->tx.next);
    frame->buffer = NULL;
    frame->batched = 0;
    if (length > RP__INLINE_PAYLOAD || (channel->is_stream && !rp__frames_may_post(channel))) {
        frame->buffer = borrow_buffer(channel);
        if (frame->buffer == NULL)
            return RP_ERR_AGAIN;
        frame->context = channel->conn->context;
        channel->tx.buffers++;
    }
    rp__vector_gather(vector, offset,
                      frame->buffer != NULL ? rp__payload_of(frame->buffer) : frame->payload,
                      length);
    frame->length = length;
    frame->remaining = channel->is_stream ? length : remaining;
    channel->tx.next++;
    rp__frames_post_data(channel);
    return (int)length;
}

static struct rp__sent_frame *begin_batch(rp_channel *channel)
{
    if (!rp__frames_have_room(channel) || (channel->conn->peer_flags & RP__HELLO_BATCHES) == 0)
        return NULL;
    const rp_buffer *buffer = borrow_buffer(channel);
    if (buffer == NULL)
        return NULL;
    struct rp__sent_frame *frame = rp__sent_frame(channel, channel->tx.next++);
    *frame = (struct rp__sent_frame){.buffer = buffer, .context = channel->conn->context};
    channel->tx.buffers++;
    return frame;
}

bool rp__frames_batch(rp_channel *channel, const struct rp__vector *vector)
{
    if (vector->length > RP__BATCH_MESSAGE_MAX || rp__frames_may_post(channel))
        return false;
    struct rp__sent_frame *frame = rp__frames_open_batch(channel, vector->length);
    if (frame == NULL && (frame = begin_batch(channel)) == NULL)
        return false;
    rp__vector_gather(vector, 0, rp__batch_extend(frame, vector->length), vector->length);
    return true;
}

RP__COLD static bool move_to_current_context(rp_channel *channel, struct rp__sent_frame *frame)
{
    const rp_buffer *buffer = borrow_buffer(channel);
    if (buffer == NULL)
        return false;
    memcpy(rp__payload_of(buffer), rp__payload_of(frame->buffer), frame->length);
    rp__pool_return(frame->context->pool, frame->buffer);
    frame->buffer = buffer;
    frame->context = channel->conn->context;
    return true;
}

void rp__frames_post_data(rp_channel *channel)
{
    while (channel->tx.sent != channel->tx.next && rp__frames_may_post(channel) &&
           (channel->peer_ends & RP__END_CLOSING) == 0) {
        struct rp__sent_frame *frame = rp__sent_frame(channel, channel->tx.sent);
        if (frame->buffer != NULL && frame->context != channel->conn->context &&
            !move_to_current_context(channel, frame))
            return;
        rp__frame_post(channel, frame);
    }
}

RP__INLINE void repost(rp_channel *channel, uint32_t slot)
{
    const rp_recv_wr wr = rp__receive_wr(channel->conn, slot);
    if (RP__UNLIKELY(rp_post_recv(channel->conn->qp, &wr, 1, NULL) != RP_OK))
        rp__channel_doubt_path(channel, rp_last_error());
}

void rp__frames_release(rp_channel *channel)
{
    for (; channel->rx.released != channel->rx.consumed; channel->rx.released++) {
        const struct rp__received_frame *frame = rp__received_frame(channel, channel->rx.released);
        if (RP__LIKELY(frame->slot != RP__NO_SLOT))
            repost(channel, frame->slot);
        else
            rp__pool_return(frame->context->pool, frame->buffer);
    }
}

void rp__frames_outlive_connection(rp_channel *channel)
{
    struct rp__connection *conn = channel->conn;
    for (uint32_t sequence = channel->rx.released; sequence != channel->rx.next; sequence++) {
        struct rp__received_frame *frame = rp__received_frame(channel, sequence);
        if (frame->slot == RP__NO_SLOT)
            continue;
        frame->buffer = conn->buffers[frame->slot];
        frame->context = conn->context;
        conn->buffers[frame->slot] = NULL;
        frame->slot = RP__NO_SLOT;
    }
    rp__frames_release(channel);
}

/* A FIN follows the last data frame, unless the peer has stopped reading. */
static uint8_t ends_to_tell(const rp_channel *channel)
{
    const bool all_sent = channel->tx.sent == channel->tx.next && !channel->out.active &&
                          rp__list_empty(&channel->transfers[RP_SENDING].waiting);
    if (all_sent || (channel->peer_ends & RP__END_CLOSING) != 0)
        return channel->ends;
    return channel->ends & RP__END_CLOSING;
}

static bool control_return_due(const struct rp__connection *conn)
{
    return (uint8_t)(conn->controls_seen - conn->controls_reported) >= CONTROL_RETURN_DUE;
}

static void post_control(rp_channel *channel, enum rp__frame_kind kind)
{
    const bool answers = kind == RP__FRAME_WANT || kind == RP__FRAME_DONE;
    const struct rp__rendezvous *segment = answers ? &channel->taking : &channel->lending;
    rp__frames_release(channel);
    struct rp__control control = {.header = rp__header_for(channel, kind, segment->remaining),
                                  .offer = segment->offer,
                                  .length = segment->length};
    control.header.ends = ends_to_tell(channel);
    control.header.ends_seen = channel->peer_ends;
    if (kind == RP__FRAME_KEY) {
        control.address = segment->pin.sge.addr;
        control.rkey = segment->pin.rkey;
    } else if (kind == RP__FRAME_PORT) {
        control.length = channel->handover.own_port;
    }
    channel->conn->ends_told = control.header.ends;
    channel->conn->controls_sent++;
    /* Any control frame says all that a no-op would. */
    rp__unqueue_control(channel, kind);
    rp__unqueue_control(channel, RP__FRAME_NOOP);

    control = rp__control_swap(control);
    const rp_sge sge = {.addr = (uintptr_t)&control, .length = sizeof(control)};
    rp__frames_post(channel, &(rp_send_wr){.sges = &sge, .sge_count = 1, .flags = RP_SEND_INLINE});
}

void rp__frames_post_controls(rp_channel *channel)
{
    while (channel->can_post) {
        const struct rp__connection *conn = channel->conn;
        const bool return_due = control_return_due(conn);
        if (return_due || rp__credits_due(channel) || ends_to_tell(channel) != conn->ends_told)
            rp__queue_control(channel, RP__FRAME_NOOP);
        const uint8_t in_flight = (uint8_t)(conn->controls_sent - conn->controls_returned);
        /* One send slot is left for a read, which never waits. */
        if (channel->pending == 0 ||
            in_flight >= (return_due ? RP__CONTROL_SLOTS : ORDINARY_CONTROL_SLOTS) ||
            conn->posted - conn->completed >= conn->data_slots + RP__CONTROL_SLOTS)
            return;
        post_control(channel, (enum rp__frame_kind)__builtin_ctz(channel->pending));
    }
}

/* Applies the part of a header that every frame has. */
RP__INLINE bool take_credits(rp_channel *channel, const struct rp__header *header)
{
    struct rp__connection *conn = channel->conn;
    const struct rp__sent_frames *tx = &channel->tx;
    if (RP__UNLIKELY(header->sequence != channel->rx.next))
        return rp__channel_violated(channel, "sent a frame out of order");
    if (RP__UNLIKELY(header->consumed - tx->acked > tx->sent - tx->acked ||
                     (uint8_t)(header->controls_seen - conn->controls_returned) >
                         (uint8_t)(conn->controls_sent - conn->controls_returned)))
        return rp__channel_violated(channel, "acknowledged a frame that was never sent");
    conn->controls_returned = header->controls_seen;
    conn->heard = true;
    rp__frames_acknowledge(channel, header->consumed);
    return true;
}

RP__INLINE bool accept_data(rp_channel *channel, const struct rp__header *header, uint32_t length)
{
    const struct rp__received_frames *rx = &channel->rx;
    const uint32_t remaining = header->remaining;
    if (RP__UNLIKELY(rx->next - rx->reported >= channel->window))
        return rp__channel_violated(channel, "sent a frame without a credit");
    if (RP__UNLIKELY(remaining > RP_MESSAGE_MAX ||
                     length != RP__MIN(remaining, RP_HUB_FRAME_SIZE) ||
                     (rx->expected != 0 && remaining != rx->expected) ||
                     (channel->is_stream && (length == 0 || length != remaining))))
        return rp__channel_violated(channel, "sent a frame whose lengths do not add up");
    if (RP__UNLIKELY((channel->peer_ends & RP__END_FIN) != 0))
        return rp__channel_violated(channel, "sent data after its end");
    if (RP__UNLIKELY(channel->taking.phase != RP__PHASE_IDLE)) {
        if (channel->taking.phase == RP__PHASE_MOVING)
            return rp__channel_violated(channel, "sent data while its segment was being read");
        rp__incoming_void_offer(channel);
    }
    return true;
}

static bool dispatch_control(rp_channel *channel, const struct rp__control *control)
{
    struct rp__handover *handover = &channel->handover;
    switch (control->header.kind) {
    case RP__FRAME_NOOP:
        return true;
    case RP__FRAME_OFFER:
    case RP__FRAME_WITHDRAW:
        if (channel->taking.phase == RP__PHASE_MOVING)
            return rp__channel_violated(channel, "took back a segment that was being read");
        rp__incoming_void_offer(channel);
        return control->header.kind == RP__FRAME_WITHDRAW ||
               rp__incoming_on_offer(channel, control);
    case RP__FRAME_WANT:
        return rp__outgoing_on_want(channel, control);
    case RP__FRAME_KEY:
        return rp__incoming_on_key(channel, control);
    case RP__FRAME_DONE:
        return rp__outgoing_on_done(channel, control);
    case RP__FRAME_ASK_PORT:
        /* If both ends want to leave, the opener goes first and the other asks again later. */
        if (handover->leaving && channel->is_opener)
            return true;
        handover->has_port = handover->asked_port = false;
        if (!channel->is_stream)
            return rp__channel_violated(channel, "asked to hand over a channel of messages");
        rp__acceptor_open_for(channel);
        return true;
    case RP__FRAME_PORT:
        handover->has_port |= handover->asked_port;
        handover->asked_port = false;
        handover->peer_port = (uint16_t)control->length;
        return true;
    default:
        return rp__channel_violated(channel, "sent a frame of an unknown kind");
    }
}

RP__NOINLINE static void on_control(rp_channel *channel, const struct rp__control *control)
{
    struct rp__connection *conn = channel->conn;
    if ((uint8_t)(++conn->controls_seen - conn->controls_reported) > RP__CONTROL_SLOTS) {
        rp__channel_violated(channel, "sent a control frame without a slot");
        return;
    }
    if (!take_credits(channel, &control->header) || !dispatch_control(channel, control))
        return;
    const uint8_t ends = channel->peer_ends | (control->header.ends & RP__END_BOTH);
    if (ends != channel->peer_ends || control_return_due(conn))
        rp__queue_control(channel, RP__FRAME_NOOP);
    channel->peer_ends = ends;
    channel->ends_acked |= control->header.ends_seen & channel->ends;
    conn->greeted = true;
    if (conn->established && channel->state != RP_CHANNEL_UP)
        rp__channel_come_up(channel);
}

RP__NOINLINE static void on_other_frame(rp_channel *channel, uint32_t slot, uint32_t length)
{
    struct rp__connection *conn = channel->conn;
    struct rp__control control;
    memcpy(&control, conn->buffers[slot]->data, sizeof(control));
    control = rp__control_swap(control);
    repost(channel, slot);
    if (length != sizeof(control) || control.header.kind == RP__FRAME_DATA)
        rp__channel_violated(channel, "sent a frame of the wrong size, or data before a greeting");
    else if (conn->dialled && !conn->established)
        rp__channel_violated(channel, "spoke before it was greeted");
    else
        on_control(channel, &control);
}

static bool accept_batch(rp_channel *channel, const uint8_t *payload, uint32_t length,
                         uint32_t remaining)
{
    uint32_t offset = 0;
    while (offset + RP__BATCH_PREFIX <= length)
        offset += RP__BATCH_PREFIX + rp__batch_length_at(payload + offset);
    if (offset != length || length == 0 || length != remaining || channel->rx.expected != 0 ||
        channel->is_stream)
        return rp__channel_violated(channel, "sent a batch whose lengths do not add up");
    return true;
}

void rp__frames_on_receive(rp_channel *channel, uint32_t slot, uint32_t length)
{
    const rp_buffer *buffer = channel->conn->buffers[slot];
    const struct rp__header header = rp__header_read(buffer->data);
    const bool is_batch = header.kind == RP__FRAME_BATCH;
    if ((header.kind != RP__FRAME_DATA && !is_batch) || length < sizeof(header) ||
        !channel->conn->greeted) {
        on_other_frame(channel, slot, length);
        return;
    }
    length -= (uint32_t)sizeof(header);
    if (RP__UNLIKELY(!take_credits(channel, &header) || !accept_data(channel, &header, length)))
        return;
    if (is_batch && !accept_batch(channel, rp__payload_of(buffer), length, header.remaining))
        return;
    channel->rx.expected = header.remaining - length;
    struct rp__received_frame *frame = rp__received_frame(channel, channel->rx.next++);
    frame->payload = rp__payload_of(buffer);
    frame->length = is_batch ? 0 : length;
    frame->remaining = header.remaining;
    frame->batched = is_batch ? length : 0;
    frame->slot = slot;
    if (is_batch)
        rp__batch_step(frame);
}
