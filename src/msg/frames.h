/* Frames on a connection: credits, send slots, and the data and control queues. All need the hub's
 * lock. A post that the device refuses clears `can_post`, so look at that again after each.
 *
 * A data frame needs a credit, which stands for a buffer in the peer's receive queue, and a slot in
 * this side's send queue. The two are counted apart, because the peer's answer can arrive before
 * the local completion. Credits return in the header of any frame, or in a no-op once half the
 * window is owed. Control frames have four receive buffers and four send slots of their own. The
 * last of those four is kept for a frame that hands the peer's control buffers back, or two
 * saturated peers could each wait for the other. So a send never arrives ahead of its receive, and
 * the accepting end sends nothing before the first frame has come. iWARP requires both. */
#ifndef RP_MSG_FRAMES_H
#define RP_MSG_FRAMES_H

#include "msg/failover.h"

#define RP__BATCH_PREFIX 2U
#define RP__BATCH_MESSAGE_MAX (RP_HUB_FRAME_SIZE / 4)
/* A sender that is filling a batch looks for credits once in so many messages. */
#define RP__BATCHED_PER_POLL 128U

RP__INLINE struct rp__sent_frame *rp__sent_frame(const rp_channel *channel, uint32_t sequence)
{
    return &channel->tx.frames[sequence & channel->tx.mask];
}

RP__INLINE struct rp__received_frame *rp__received_frame(const rp_channel *channel,
                                                         uint32_t sequence)
{
    return &channel->rx.frames[sequence & channel->rx.mask];
}

RP__INLINE uint8_t *rp__payload_of(const rp_buffer *buffer)
{
    return (uint8_t *)buffer->data + sizeof(struct rp__header);
}

RP__INLINE bool rp__frames_waiting(const rp_channel *channel)
{
    return channel->rx.consumed != channel->rx.next;
}

RP__INLINE uint32_t rp__batch_length_at(const uint8_t *bytes)
{
    uint16_t length;
    memcpy(&length, bytes, sizeof(length));
    return le16toh(length);
}

/* Moves on to a batch's next message. */
RP__INLINE void rp__batch_step(struct rp__received_frame *frame)
{
    const uint8_t *next = frame->payload + frame->length;
    frame->length = frame->remaining = rp__batch_length_at(next);
    frame->payload = next + RP__BATCH_PREFIX;
    frame->batched -= RP__BATCH_PREFIX + frame->length;
}

/* Moves past the message, or the part of one, that the oldest unread frame shows. */
RP__INLINE void rp__frames_consume(rp_channel *channel, struct rp__received_frame *frame)
{
    if (frame->batched > 0)
        rp__batch_step(frame);
    else
        channel->rx.consumed++;
}

RP__INLINE bool rp__frames_have_room(const rp_channel *channel)
{
    return channel->can_post && channel->buffer_need == RP__BUFFER_NOT_NEEDED &&
           channel->tx.next - channel->tx.acked < 2 * channel->window;
}

/* Whether the peer has a buffer, and the QP a slot, for one more data frame. */
RP__INLINE bool rp__frames_may_post(const rp_channel *channel)
{
    return channel->can_post && channel->tx.sent - channel->tx.acked < channel->window &&
           channel->conn->posted - channel->conn->completed < channel->conn->data_slots;
}

RP__INLINE bool rp__credits_due(const rp_channel *channel)
{
    return 2 * (channel->rx.consumed - channel->rx.reported) >= channel->window;
}

RP__INLINE struct rp__header rp__header_for(rp_channel *channel, enum rp__frame_kind kind,
                                            uint32_t remaining)
{
    struct rp__connection *conn = channel->conn;
    conn->controls_reported = conn->controls_seen;
    channel->rx.reported = channel->rx.released;
    return (struct rp__header){.kind = (uint8_t)kind,
                               .controls_seen = conn->controls_seen,
                               .sequence = channel->tx.sent,
                               .consumed = channel->rx.released,
                               .remaining = remaining};
}

RP__INLINE uint32_t rp__signal_if_due(uint32_t posted)
{
    return posted % RP__SIGNAL_INTERVAL == 0 ? RP_SEND_SIGNALED : 0;
}

RP__INLINE void rp__frames_post(rp_channel *channel, rp_send_wr *wr)
{
    struct rp__connection *conn = channel->conn;
    conn->posted++;
    wr->id |= rp__send_id(conn, conn->posted);
    wr->flags |= rp__signal_if_due(conn->posted);
    const rp_status status =
        RP__UNLIKELY(channel->lacks_inline) && (wr->flags & RP_SEND_INLINE) != 0
            ? rp__connection_post_copy(conn, wr)
            : rp_post_send(conn->qp, wr, 1, NULL);
    if (RP__UNLIKELY(status != RP_OK))
        rp__channel_doubt_path(channel, rp_last_error());
}

/* Posts the frame at `tx.sent`, whose buffer, if it has one, is on the connection's device. */
RP__INLINE void rp__frame_post(rp_channel *channel, struct rp__sent_frame *frame)
{
    frame->header = rp__header_swap(rp__header_for(
        channel, frame->batched > 0 ? RP__FRAME_BATCH : RP__FRAME_DATA, frame->remaining));
    rp_send_wr *wr = &channel->conn->data_wr;
    rp_sge *sge = &channel->conn->data_sge;
    wr->id = 0;
    if (frame->buffer == NULL) {
        sge->addr = (uintptr_t)&frame->header;
        wr->flags = RP_SEND_INLINE;
    } else {
        memcpy(frame->buffer->data, &frame->header, sizeof(frame->header));
        *sge = frame->buffer->sge;
        wr->flags = 0;
    }
    sge->length = (uint32_t)sizeof(frame->header) + frame->length;
    channel->tx.sent++;
    rp__frames_post(channel, wr);
}

/* Frees the frames that were sent before `sequence`. */
RP__INLINE void rp__frames_acknowledge(rp_channel *channel, uint32_t sequence)
{
    /* The peer has these bytes, so the device has read them, even if its completion is to come. */
    for (uint32_t acked = channel->tx.acked;
         RP__UNLIKELY(channel->tx.buffers > 0) && acked != sequence; acked++) {
        const struct rp__sent_frame *frame = rp__sent_frame(channel, acked);
        if (frame->buffer != NULL) {
            rp__pool_return(frame->context->pool, frame->buffer);
            channel->tx.buffers--;
        }
    }
    channel->tx.acked = sequence;
}

/* False if it is plain that rp__channel_advance() has nothing to do after a completion. */
RP__INLINE bool rp__channel_has_waiters(const rp_channel *channel)
{
    return (channel->pending | (channel->tx.next ^ channel->tx.sent) | channel->waiters.sleepers |
            channel->request.owner | channel->out.owner | channel->in.active |
            channel->is_observed | channel->ends | channel->is_quiet) != 0;
}

/* Queues up to a frame's worth of the `remaining` bytes at `offset` and returns how many, or
 * RP_ERR_AGAIN if there is no room. */
int rp__frames_queue(rp_channel *channel, const struct rp__vector *vector, uint32_t offset,
                     uint32_t remaining);
/* The last frame, if it is a batch that has yet to be sent and has room for such a message. */
RP__INLINE struct rp__sent_frame *rp__frames_open_batch(const rp_channel *channel, uint32_t length)
{
    struct rp__sent_frame *last = rp__sent_frame(channel, channel->tx.next - 1);
    const bool is_open = channel->can_post && channel->tx.sent != channel->tx.next &&
                         last->batched > 0 &&
                         last->length + RP__BATCH_PREFIX + length <= RP_HUB_FRAME_SIZE;
    return is_open ? last : NULL;
}

/* Adds a message to an open batch, and returns the place for its bytes. */
RP__INLINE uint8_t *rp__batch_extend(struct rp__sent_frame *frame, uint32_t length)
{
    uint8_t *end = rp__payload_of(frame->buffer) + frame->length;
    const uint16_t prefix = htole16((uint16_t)length);
    frame->remaining = frame->length += RP__BATCH_PREFIX + length;
    frame->batched++;
    memcpy(end, &prefix, sizeof(prefix));
    return end + RP__BATCH_PREFIX;
}

/* Packs a whole small message, which would have to wait for a credit anyway, with others of its
 * kind. False if it cannot. */
bool rp__frames_batch(rp_channel *channel, const struct rp__vector *vector);
/* Posts the queued data frames that credits and send slots allow. */
void rp__frames_post_data(rp_channel *channel);
/* Posts the control frames that are due. */
void rp__frames_post_controls(rp_channel *channel);
/* Gives the buffers of consumed frames back. */
void rp__frames_release(rp_channel *channel);
/* Gives the unread frames the buffers that they are in, as the connection is being dropped. */
void rp__frames_outlive_connection(rp_channel *channel);

/* For a channel with RP__BUFFER_NEEDED: the first releases the lock, the second takes its result.
 */
rp_status rp__frames_grow_pool(struct rp__hub_context *context);
void rp__frames_on_growth(rp_channel *channel, rp_status status);

/* Handles the frame in a receive slot. */
void rp__frames_on_receive(rp_channel *channel, uint32_t slot, uint32_t length);

#endif
