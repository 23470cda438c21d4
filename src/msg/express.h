/* The short ways in and out for small messages. What can be done before a message comes, or after
 * it has gone, is done then. They accept only what frames.c would, and leave anything else to it.
 * All need the hub's lock. */
#ifndef RP_MSG_EXPRESS_H
#define RP_MSG_EXPRESS_H

#include "msg/frames.h"

/* What a receive works out while it waits. */
struct rp__expectation {
    struct rp__received_frame *frame;
    const uint8_t *bytes; /* those of `frame->slot`, which the SRQ will probably fill next */
    uint32_t capacity;
};

/* For a channel with nothing received or on offer, whose peer has not ended. It stays true until
 * the next completion, or until the lock is let go. A frame that makes credits due needs
 * rp__channel_advance(). */
RP__INLINE bool rp__express_is_open(const rp_channel *channel)
{
    return channel->can_post && channel->link->greeted && !rp__channel_has_waiters(channel) &&
           channel->rx.expected == 0 &&
           2 * (channel->rx.next + 1 - channel->rx.reported) < channel->window;
}

/* Whether a receive that has just begun follows a lone request, and may poll for the answer alone.
 * Credits lag a frame behind, so one earlier frame does not count. */
RP__INLINE bool rp__express_awaits_answer(rp_channel *channel, const struct rp__call *call)
{
    const bool asked = channel->asked;
    channel->asked = false;
    return asked && channel->tx.sent - channel->tx.acked <= 2 && rp__call_may_spin(call) &&
           channel->hub->devices.count == 1;
}

/* Returns the length of the message, which is then in `buffer`; or 0, having done nothing. */
RP__INLINE uint32_t rp__express_take(rp_channel *channel, const rp_wc *wc,
                                     struct rp__expectation expected, uint8_t *buffer)
{
    struct rp__link *link = channel->link;
    const struct rp__send_queue *tx = &channel->tx;
    const uint32_t length = wc->length - (uint32_t)sizeof(struct rp__header);
    if (RP__UNLIKELY(wc->status != RP_WC_SUCCESS || wc->qp_num != link->qp_num ||
                     wc->opcode != RP_WC_RECV || wc->id != rp__receive_id(expected.frame->slot) ||
                     length == 0 || length > expected.capacity))
        return 0;
    const struct rp__header header = rp__header_read(expected.bytes);
    if (RP__UNLIKELY(header.kind != RP__FRAME_DATA || header.remaining != length ||
                     header.sequence != channel->rx.next ||
                     header.controls_seen != link->controls_returned ||
                     header.consumed - tx->acked > tx->sent - tx->acked))
        return 0;
    channel->rx.consumed = ++channel->rx.next;
    link->heard = true;
    rp__copy_payload(buffer, expected.bytes + sizeof(header), length);
    rp__frames_acknowledge(channel, header.consumed);
    return length;
}

/* Polls the channel's own rail until something comes, or the call stops spinning. Returns as
 * rp__express_take(), having handled any other completion. */
RP__INLINE uint32_t rp__express_receive(rp_channel *channel, struct rp__call *call, uint8_t *buffer,
                                        size_t capacity, bool is_answer)
{
    struct rp__rail *rail = channel->link->rail;
    const uint32_t slot = rail->next_slot;
    const rp_buffer *next = rail->slots[slot].buffer;
    const struct rp__expectation expected = {
        .frame = rp__received_frame(channel, channel->rx.next),
        .bytes = next != NULL ? next->data : NULL,
        .capacity = next != NULL ? (uint32_t)RP__MIN(capacity, RP_HUB_FRAME_SIZE) : 0};
    *expected.frame = (struct rp__received_frame){.buffer = next, .rail = rail, .slot = slot};
    atomic_store_explicit(&call->hub->polled, true, memory_order_relaxed);
    rp_wc wc;
    int count = 0;
    if (is_answer && rail->is_software) {
        rp__lull_pass(channel->lull);
        count = rp_cq_poll(rail->cq, &wc, 1);
        channel->lull = rp__lull_adapt(channel->lull, count != 0);
    }
    while (count == 0) {
        if (++call->effort >= RP__EFFORT_PER_CLOCK_READ - 1)
            return 0;
        count = rp_cq_poll(rail->cq, &wc, 1);
    }
    const uint32_t length = count > 0 ? rp__express_take(channel, &wc, expected, buffer) : 0;
    if (RP__LIKELY(length > 0)) {
        rail->batch = RP__POLL_BATCH;
        rp__rail_note_filled(rail, slot);
    } else {
        rp__rail_handle(rail, &wc, count);
        rp__call_note_completions(call);
    }
    return length;
}

/* Posts a message that fits inline, if nothing is in its way. The copy that a failover would send
 * again is made afterwards, while the message travels. */
RP__INLINE bool rp__express_send(rp_channel *channel, const void *data, uint32_t length)
{
    struct rp__send_queue *tx = &channel->tx;
    const uint32_t obstacles = channel->out.owner | channel->ends | (tx->sent ^ tx->next) |
                               (channel->peer_ends & RP__END_CLOSING);
    if (RP__UNLIKELY(length > RP__INLINE_PAYLOAD || obstacles != 0 ||
                     !rp__frames_may_post(channel)))
        return false;
    struct rp__link *link = channel->link;
    struct rp__express_frame *express = &link->express;
    const uint32_t posted = link->posted + 1;
    express->header = rp__header_swap(rp__header_for(channel, RP__FRAME_DATA, length));
    express->sge.length = (uint32_t)sizeof(express->header) + length;
    express->wr.id = rp__send_id(posted);
    express->wr.flags = RP_SEND_INLINE | rp__signal_if_due(posted);
    rp__copy_payload(express->payload, data, length);
    const rp_status status = rp_post_send(link->qp, &express->wr, 1, NULL);

    link->posted++;
    channel->asked = true;
    struct rp__sent_frame *frame = rp__sent_frame(channel, tx->next);
    tx->sent = ++tx->next;
    frame->buffer = NULL;
    frame->length = frame->remaining = length;
    rp__copy_payload(frame->payload, express->payload, length);
    if (RP__UNLIKELY(status != RP_OK))
        rp__channel_lose_path(channel, rp_last_error());
    return true;
}

#endif
