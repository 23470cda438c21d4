/* The fast paths for small messages. What can be done before a message comes, or after it has gone,
 * is done then. They accept only what frames.c would, and leave anything else to it. All need the
 * hub's lock. */
#ifndef RP_MSG_FAST_PATH_H
#define RP_MSG_FAST_PATH_H

#include "msg/progress.h"

/* For a channel with nothing received or on offer, whose peer has not ended. It stays true until
 * the next completion, or until the lock is let go. A frame that makes credits due needs
 * rp__channel_advance(). */
RP__INLINE bool rp__fast_is_open(const rp_channel *channel)
{
    return channel->can_post && channel->conn->greeted && !rp__channel_has_waiters(channel) &&
           channel->rx.expected == 0 &&
           2 * (channel->rx.next + 1 - channel->rx.reported) < channel->window;
}

/* Whether a receive that has just begun follows a lone request, and may poll for the answer alone.
 * Credits lag a frame behind, so one earlier frame does not count. */
RP__INLINE bool rp__fast_awaits_answer(rp_channel *channel, const struct rp__call *call)
{
    const bool asked = channel->asked;
    channel->asked = false;
    return asked && channel->tx.sent - channel->tx.acked <= 2 && rp__call_may_spin(call) &&
           channel->hub->names.count == 1;
}

/* Returns the length of the message, which is then in `buffer`; or 0, having done nothing. */
RP__INLINE uint32_t rp__fast_take(rp_channel *channel, const rp_wc *wc, uint8_t *buffer,
                                  uint32_t capacity)
{
    struct rp__connection *conn = channel->conn;
    const struct rp__sent_frames *tx = &channel->tx;
    const uint32_t length = wc->length - (uint32_t)sizeof(struct rp__header);
    const uint32_t slot = rp__id_number(wc->id);
    if (RP__UNLIKELY(wc->status != RP_WC_SUCCESS || wc->opcode != RP_WC_RECV ||
                     (wc->id ^ conn->id) >> RP__ID_HANDLE_SHIFT != 0 || length - 1 >= capacity))
        return 0;
    const uint8_t *bytes = conn->buffers[slot]->data;
    const struct rp__header header = rp__header_read(bytes);
    if (RP__UNLIKELY(header.kind != RP__FRAME_DATA || header.remaining != length ||
                     header.sequence != channel->rx.next ||
                     header.controls_seen != conn->controls_returned ||
                     header.consumed - tx->acked > tx->sent - tx->acked))
        return 0;
    rp__received_frame(channel, channel->rx.next)->slot = slot;
    channel->rx.consumed = ++channel->rx.next;
    conn->heard = true;
    rp__copy_payload(buffer, bytes + sizeof(header), length);
    rp__frames_acknowledge(channel, header.consumed);
    return length;
}

/* Polls the channel's own CQ until something comes, or the call stops spinning. Returns as
 * rp__fast_take(), having handled any other completion. */
RP__INLINE uint32_t rp__fast_receive(rp_channel *channel, struct rp__call *call, uint8_t *buffer,
                                     size_t capacity, bool is_answer)
{
    struct rp__hub_context *context = channel->conn->context;
    const uint32_t most = (uint32_t)RP__MIN(capacity, RP_HUB_FRAME_SIZE);
    atomic_store_explicit(&call->hub->polled, true, memory_order_relaxed);
    rp_wc wc;
    int count = 0;
    if (is_answer && context->is_software) {
        rp__poll_backoff_pass(channel->backoff);
        count = rp_cq_poll(context->cq, &wc, 1);
        channel->backoff = rp__poll_backoff_adapt(channel->backoff, count != 0);
    }
    while (count == 0) {
        if (++call->polls >= RP__POLLS_PER_CLOCK_READ - 1)
            return 0;
        count = rp_cq_poll(context->cq, &wc, 1);
    }
    const uint32_t length = count > 0 ? rp__fast_take(channel, &wc, buffer, most) : 0;
    if (RP__LIKELY(length > 0)) {
        context->batch = RP__POLL_BATCH;

    } else {
        rp__context_handle(context, &wc, count);
        rp__call_note_completions(call);
    }
    return length;
}

/* The copy that a failover would send again is made afterwards, while the message travels. */
RP__INLINE void rp__fast_post_inline(rp_channel *channel, const void *data, uint32_t length)
{
    struct rp__sent_frames *tx = &channel->tx;
    struct rp__connection *conn = channel->conn;
    struct rp__inline_frame *small = &conn->small;
    const uint32_t posted = conn->posted + 1;
    small->header = rp__header_swap(rp__header_for(channel, RP__FRAME_DATA, length));
    small->sge.length = (uint32_t)sizeof(small->header) + length;
    small->wr.id = rp__send_id(conn, posted);
    small->wr.flags = RP_SEND_INLINE | rp__signal_if_due(posted);
    rp__copy_payload(small->payload, data, length);
    const rp_status status = rp_post_send(conn->qp, &small->wr, 1, NULL);

    conn->posted++;
    channel->asked = true;
    struct rp__sent_frame *frame = rp__sent_frame(channel, tx->next);
    tx->sent = ++tx->next;
    frame->buffer = NULL;
    frame->batched = 0;
    frame->length = frame->remaining = length;
    rp__copy_payload(frame->payload, small->payload, length);
    if (RP__UNLIKELY(status != RP_OK))
        rp__channel_doubt_path(channel, rp_last_error());
}

/* False if the pool has no free buffer. */
RP__INLINE bool rp__fast_post_buffered(rp_channel *channel, const void *data, uint32_t length)
{
    struct rp__hub_context *context = channel->conn->context;
    const rp_buffer *buffer = rp__pool_take(context->pool);
    if (RP__UNLIKELY(buffer == NULL))
        return false;
    struct rp__sent_frame *frame = rp__sent_frame(channel, channel->tx.next++);
    frame->buffer = buffer;
    frame->context = context;
    frame->batched = 0;
    frame->length = frame->remaining = length;
    channel->tx.buffers++;
    channel->asked = true;
    rp__copy_payload(rp__payload_of(buffer), data, length);
    rp__frame_post(channel, frame);
    /* On a software device the peer's core has read the pool's buffers. Taking the next one back
     * now overlaps with whatever the application does until it sends again. */
    if (context->is_software && length <= RP__STREAM_PREFETCH_MAX)
        rp__pool_prefetch_next(context->pool, (uint32_t)sizeof(struct rp__header) + length);
    return true;
}

/* Posts a message of one frame, or adds it to a batch that waits for a credit, if nothing is in its
 * way. */
RP__INLINE bool rp__fast_send(rp_channel *channel, const void *data, uint32_t length)
{
    const uint32_t obstacles = channel->out.owner | channel->ends |
                               (channel->peer_ends & RP__END_CLOSING) | channel->is_quiet |
                               channel->lacks_inline;
    if (RP__UNLIKELY(obstacles != 0))
        return false;
    const bool may_post = channel->tx.sent == channel->tx.next && rp__frames_may_post(channel);
    if (RP__LIKELY(may_post && length <= RP__INLINE_PAYLOAD)) {
        rp__fast_post_inline(channel, data, length);
        return true;
    }
    if (length > RP_HUB_FRAME_SIZE || length >= channel->hub->memory.threshold)
        return false;
    if (may_post)
        return rp__fast_post_buffered(channel, data, length);
    struct rp__sent_frame *batch = rp__frames_open_batch(channel, length);
    if (batch == NULL || length > RP__BATCH_MESSAGE_MAX ||
        batch->batched % RP__BATCHED_PER_POLL == 0)
        return false;
    rp__copy_payload(rp__batch_extend(batch, length), data, length);
    return true;
}

#endif
