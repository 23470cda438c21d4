/* The sending half: cuts a message into frames, or lends it a segment at a time. */
#include <stdlib.h>

#include "msg/frames.h"

#define OFFER_INTERVAL_MAX 1024

rp_status rp__outgoing_refusal(const rp_channel *channel)
{
    if ((channel->peer_ends & RP__END_CLOSING) != 0)
        return RP_ERR_DISCONNECTED;
    return channel->state == RP_CHANNEL_FAILED ? channel->problem : RP_OK;
}

static void finish(rp_channel *channel, rp_status status)
{
    struct rp__outgoing *out = &channel->out;
    out->active = false;
    out->status = status;
    channel->lending.phase = RP__PHASE_IDLE;
    if (out->owner == RP__OWNER_CHANNEL) {
        free(out->copy);
        *out = (struct rp__outgoing){.owner = RP__OWNER_NONE};
    }
}

static void count_sent(rp_channel *channel, uint32_t length)
{
    struct rp__outgoing *out = &channel->out;
    out->begun = true;
    out->offset += length;
    if (out->offset == out->length)
        finish(channel, RP_OK);
}

static void offer(rp_channel *channel, uint32_t remaining)
{
    struct rp__rendezvous *segment = &channel->lending;
    segment->phase = RP__PHASE_OFFERED;
    segment->offer++;
    segment->remaining = remaining;
    segment->length = RP__MIN(remaining, RP__SEGMENT_MAX);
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

void rp__outgoing_advance(rp_channel *channel)
{
    struct rp__outgoing *out = &channel->out;
    if (out->active && rp__outgoing_refusal(channel) != RP_OK)
        abandon(channel, rp__outgoing_refusal(channel));
    while (out->active && !out->paused && channel->can_post &&
           channel->lending.phase == RP__PHASE_IDLE) {
        const uint8_t *data = out->data + out->offset;
        const uint32_t remaining = out->length - out->offset;
        if (!out->frames_only && rp__memory_suits_rdma(channel->conn->context, data, remaining)) {
            /* An offer must not overtake a frame. */
            if (channel->tx.sent == channel->tx.next)
                offer(channel, remaining);
            return;
        }
        const int queued = rp__frames_queue(channel, data, remaining);
        if (queued < 0 || !out->active)
            return;
        count_sent(channel, (uint32_t)queued);
    }
}

void rp__outgoing_withdraw(rp_channel *channel)
{
    if (channel->lending.phase != RP__PHASE_OFFERED)
        return;
    channel->lending.phase = RP__PHASE_IDLE;
    rp__unqueue_control(channel, RP__FRAME_OFFER);
    rp__queue_control(channel, RP__FRAME_WITHDRAW);
}

void rp__outgoing_fall_back(rp_channel *channel)
{
    rp__outgoing_withdraw(channel);
    channel->out.frames_only = true;
    channel->writes_until_offer = channel->offer_interval;
    channel->offer_interval = RP__MIN(2 * channel->offer_interval + 1, OFFER_INTERVAL_MAX);
}

bool rp__outgoing_on_want(rp_channel *channel, const struct rp__control *want)
{
    struct rp__rendezvous *segment = &channel->lending;
    if (segment->phase != RP__PHASE_OFFERED || want->offer != segment->offer)
        return true;
    if (want->length == 0 || want->length > segment->length ||
        (!channel->is_stream && want->length != segment->length))
        return rp__channel_violated(channel, "wants another length than was offered");
    if (rp__pin(channel->conn->context, channel->out.data + channel->out.offset, want->length, true,
                &segment->pin) != RP_OK) {
        RP_LOG(RP_LOG_MEM, "sending in frames instead: %s", rp_last_error());
        rp__outgoing_fall_back(channel);
        return true;
    }
    segment->length = want->length;
    segment->phase = RP__PHASE_MOVING;
    rp__queue_control(channel, RP__FRAME_KEY);
    return true;
}

static void count_segment(rp_channel *channel)
{
    struct rp__rendezvous *segment = &channel->lending;
    segment->finished++;
    segment->bytes += segment->length;
    channel->offer_interval = 0;
    count_sent(channel, segment->length);
}

bool rp__outgoing_on_done(rp_channel *channel, const struct rp__control *done)
{
    struct rp__rendezvous *segment = &channel->lending;
    const bool moving = segment->phase == RP__PHASE_MOVING;
    if ((!moving && segment->phase != RP__PHASE_OFFERED) || done->offer != segment->offer)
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

void rp__outgoing_disconnect(rp_channel *channel)
{
    struct rp__rendezvous *segment = &channel->lending;
    rp__unpin(&segment->pin);
    if (segment->phase == RP__PHASE_MOVING)
        segment->phase = RP__PHASE_IN_DOUBT;
    else if (segment->phase == RP__PHASE_OFFERED)
        segment->phase = RP__PHASE_IDLE;
}

bool rp__outgoing_resume(rp_channel *channel, uint32_t taken)
{
    struct rp__rendezvous *segment = &channel->lending;
    const bool in_doubt = segment->phase == RP__PHASE_IN_DOUBT;
    segment->phase = RP__PHASE_IDLE;
    if (in_doubt && taken == segment->finished + 1)
        count_segment(channel);
    return taken == segment->finished ||
           rp__channel_violated(channel, "claims a segment that it was not lent");
}
