/* The sending half: cuts a message into frames, or lends it a segment at a time. */
#include "msg/frames.h"

#define OFFER_INTERVAL_MAX 1024

rp_status rp__outgoing_refusal(const rp_channel *channel)
{
    if ((channel->peer_ends & RP__END_CLOSING) != 0)
        return RP_ERR_DISCONNECTED;
    return channel->state == RP_CHANNEL_FAILED ? channel->problem : RP_OK;
}

static void make_current(rp_channel *channel, struct rp__transfer *transfer)
{
    channel->out = (struct rp__outgoing){.owner = transfer->owner,
                                         .active = true,
                                         .length = transfer->vector.length,
                                         .vector = &transfer->vector,
                                         .transfer = transfer};
    channel->lending.pin.has_helper = false;
}

void rp__outgoing_submit(rp_channel *channel, struct rp__transfer *transfer)
{
    struct rp__transfers *sends = &channel->transfers[RP_SENDING];
    if (channel->out.owner == RP__OWNER_NONE) {
        make_current(channel, transfer);
    } else {
        rp__list_append(&sends->waiting, &transfer->waiting_node);
        sends->waiting_copies += transfer->owner == RP__OWNER_CHANNEL;
    }
}

void rp__outgoing_next(rp_channel *channel)
{
    if (RP__UNLIKELY(channel->out.owner == RP__OWNER_CHANNEL)) {
        rp__copy_destroy(channel, RP__CONTAINER(channel->out.transfer, struct rp__copy, transfer),
                         &channel->lending);
        channel->lending.exposed_by = NULL;
        rp__pin_abandon(&channel->lending.pin, NULL);
    }
    struct rp__transfer *next = rp__transfers_next(&channel->transfers[RP_SENDING]);
    if (next != NULL)
        make_current(channel, next);
    else
        channel->out = (struct rp__outgoing){.owner = RP__OWNER_NONE};
}

static void finish(rp_channel *channel, rp_status status)
{
    struct rp__outgoing *out = &channel->out;
    out->active = false;
    out->status = status;
    channel->lending.phase = RP__PHASE_IDLE;
}

static void count_sent(rp_channel *channel, uint32_t length)
{
    struct rp__outgoing *out = &channel->out;
    out->begun = true;
    out->offset += length;
    if (out->offset == out->length)
        finish(channel, RP_OK);
}

static void offer(rp_channel *channel, uint32_t length, uint32_t remaining)
{
    struct rp__rendezvous *segment = &channel->lending;
    segment->phase = RP__PHASE_OFFERED;
    segment->offer++;
    segment->remaining = remaining;
    segment->length = RP__MIN(length, RP__SEGMENT_MAX);
    rp__queue_control(channel, RP__FRAME_OFFER);
}

static void abandon(rp_channel *channel, rp_status status)
{
    rp__outgoing_withdraw(channel);
    if (channel->lending.phase == RP__PHASE_MOVING)
        rp__channel_revoke(channel);
    if (channel->out.active)
        finish(channel, status);
}

static void lend(rp_channel *channel)
{
    const struct rp__outgoing *out = &channel->out;
    struct rp__rendezvous *segment = &channel->lending;
    const struct rp__bytes bytes = rp__vector_at(out->vector, out->offset, segment->length);
    struct rp__hub_context *context = channel->conn->context;
    const rp_status status = rp__has_time_to_lend(context, out->due_ns)
                                 ? rp__pin(&segment->pin, context, bytes, true)
                                 : RP_ERR_TIMEOUT;
    if (status == RP_OK) {
        segment->phase = RP__PHASE_MOVING;
        segment->moving_since_ns = rp__coarse_now_ns();
        rp__queue_control(channel, RP__FRAME_KEY);
    } else if (status != RP_ERR_AGAIN) {
        rp__outgoing_fall_back(channel);
    }
}

static void advance_current(rp_channel *channel)
{
    struct rp__outgoing *out = &channel->out;
    if (!out->active)
        return;
    if (rp__outgoing_refusal(channel) != RP_OK)
        abandon(channel, rp__outgoing_refusal(channel));
    if (channel->lending.phase == RP__PHASE_PINNING)
        lend(channel);
    while (out->active && !out->paused && channel->can_post &&
           channel->lending.phase == RP__PHASE_IDLE) {
        const uint32_t remaining = out->length - out->offset;
        const struct rp__bytes piece = rp__vector_at(out->vector, out->offset, remaining);
        if (!out->frames_only && rp__bytes_suit_rdma(channel->conn->context, piece) &&
            (piece.length == remaining ||
             (channel->conn->peer_flags & RP__HELLO_ANY_SEGMENT) != 0)) {
            /* An offer must not overtake a frame. */
            if (channel->tx.sent == channel->tx.next)
                offer(channel, piece.length, remaining);
            return;
        }
        const int queued = rp__frames_queue(channel, out->vector, out->offset, remaining);
        if (queued < 0 || !out->active)
            return;
        count_sent(channel, (uint32_t)queued);
    }
}

/* Whether the current transfer has ended, and no call has to see to its buffer. */
static bool can_move_on(const rp_channel *channel)
{
    const struct rp__rendezvous *segment = &channel->lending;
    if (channel->out.active || channel->out.transfer == NULL)
        return false;
    return channel->out.owner == RP__OWNER_CHANNEL ||
           (segment->pin.registration == NULL && segment->exposed_by == NULL);
}

void rp__outgoing_advance(rp_channel *channel)
{
    for (advance_current(channel); can_move_on(channel); advance_current(channel)) {
        channel->out.transfer->result = channel->out.status;
        rp__outgoing_next(channel);
    }
}

void rp__outgoing_withdraw(rp_channel *channel)
{
    if (channel->lending.phase != RP__PHASE_OFFERED && channel->lending.phase != RP__PHASE_PINNING)
        return;
    rp__unpin(&channel->lending.pin);
    channel->lending.phase = RP__PHASE_IDLE;
    rp__unqueue_control(channel, RP__FRAME_OFFER);
    rp__queue_control(channel, RP__FRAME_WITHDRAW);
}

void rp__outgoing_fall_back(rp_channel *channel)
{
    rp__outgoing_withdraw(channel);
    channel->out.frames_only = true;
    channel->lending.writes_until_offer = channel->lending.offer_interval;
    channel->lending.offer_interval =
        RP__MIN(2 * channel->lending.offer_interval + 1, OFFER_INTERVAL_MAX);
}

bool rp__outgoing_on_want(rp_channel *channel, const struct rp__control *want)
{
    struct rp__rendezvous *segment = &channel->lending;
    if (segment->phase != RP__PHASE_OFFERED || want->offer != segment->offer)
        return true;
    if (want->length == 0 || want->length > segment->length)
        return rp__channel_violated(channel, "wants another length than was offered");
    segment->length = want->length;
    segment->phase = RP__PHASE_PINNING;
    return true;
}

static void count_segment(rp_channel *channel)
{
    struct rp__rendezvous *segment = &channel->lending;
    segment->finished++;
    segment->bytes += segment->length;
    channel->lending.offer_interval = 0;
    count_sent(channel, segment->length);
}

bool rp__outgoing_on_done(rp_channel *channel, const struct rp__control *done)
{
    struct rp__rendezvous *segment = &channel->lending;
    const bool moving = segment->phase == RP__PHASE_MOVING;
    if (segment->phase == RP__PHASE_IDLE || done->offer != segment->offer)
        return true;
    if (done->length != 0 && (!moving || done->length != segment->length))
        return rp__channel_violated(channel, "claims a segment that it was not lent");
    rp__unpin(&segment->pin);
    rp__unqueue_control(channel, RP__FRAME_OFFER);
    rp__unqueue_control(channel, RP__FRAME_KEY);
    segment->phase = RP__PHASE_IDLE;
    if (done->length == 0)
        rp__outgoing_fall_back(channel);
    else
        count_segment(channel);
    return true;
}

bool rp__outgoing_resume(rp_channel *channel, uint32_t taken)
{
    struct rp__rendezvous *segment = &channel->lending;
    const bool in_doubt = segment->phase == RP__PHASE_IN_DOUBT;
    segment->phase = RP__PHASE_IDLE;
    /* The peer has dropped the old connection, so it would ignore a read that ended now. */
    segment->exposed_by = NULL;
    if (in_doubt && taken == segment->finished + 1)
        count_segment(channel);
    return taken == segment->finished ||
           rp__channel_violated(channel, "claims a segment that it was not lent");
}
