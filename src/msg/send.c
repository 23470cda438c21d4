/* The calls that send, and how each gives its buffer back. */
#include "msg/fast_path.h"

/* A write must not depend on the peer reading, so it soon gives up on zero copy. */
#define STREAM_OFFER_TIMEOUT_NS RP__NS_PER_MS

/* Makes the channel the owner of the rest. The paused transfer can still learn, while the lock is
 * let go, that its last segment arrived or that the channel failed. */
static rp_status copy_the_rest(rp_channel *channel, struct rp__call *call)
{
    struct rp__outgoing *out = &channel->out;
    const uint32_t start = out->offset;
    const uint32_t length = out->length - start;
    const uint8_t *rest = out->data + start;
    rp__call_leave(call);
    struct rp__copy *copy = rp__copy_create(channel->hub, length);
    if (copy != NULL)
        memcpy(copy->bytes, rest, length);
    rp__call_relock(call);
    if (!out->active) {
        rp__copy_destroy(channel, copy, &channel->lending);
        return out->status;
    }
    if (copy == NULL) {
        rp__channel_fail(channel, RP_ERR_NO_MEMORY, "no memory to keep %s of a message",
                         rp__size_text(length).text);
        return RP_ERR_NO_MEMORY;
    }
    rp__region_put(out->region);
    *out = (struct rp__outgoing){.owner = RP__OWNER_CHANNEL,
                                 .active = true,
                                 .frames_only = channel->is_stream,
                                 .data = copy->bytes,
                                 .copy = copy,
                                 .length = length,
                                 .offset = out->offset - start};
    return RP_OK;
}

int rp__send_conclude(rp_channel *channel, struct rp__call *call, rp_status status)
{
    struct rp__outgoing *out = &channel->out;
    out->owner = RP__OWNER_CALL;
    out->paused = true;
    rp__outgoing_withdraw(channel);
    rp__rendezvous_end(channel, call, &channel->lending);

    const bool in_doubt = channel->lending.phase == RP__PHASE_IN_DOUBT;
    uint32_t written = out->offset;
    if (!out->active) {
        status = out->status;
    } else if (in_doubt || (out->begun && !channel->is_stream)) {
        if (channel->is_stream)
            out->length = out->offset + channel->lending.length;
        const uint32_t length = out->length;
        status = copy_the_rest(channel, call);
        written = status == RP_OK ? length : written;
    }
    if (out->owner != RP__OWNER_CHANNEL)
        rp__outgoing_reset(channel);
    rp__channel_advance(channel);
    return channel->is_stream && written > 0 ? (int)written : status;
}

static rp_status begin(rp_channel *channel, enum rp__owner owner, const void *data, uint32_t length,
                       bool frames_only)
{
    if (channel->ends != 0)
        return RP_ERR_STATE;
    RP__TRY(rp__outgoing_refusal(channel));
    if (channel->is_stream && channel->lending.writes_until_offer > 0 &&
        length >= channel->hub->memory.threshold) {
        channel->lending.writes_until_offer--;
        frames_only = true;
    }
    channel->out = (struct rp__outgoing){.owner = owner,
                                         .active = true,
                                         .frames_only = frames_only,
                                         .data = data != NULL ? data : "",
                                         .region = rp__region_get(channel->hub, data),
                                         .length = length};
    channel->lending.pin.has_helper = owner == RP__OWNER_CALL;
    rp__channel_advance(channel);
    return RP_OK;
}

/* Does the slow work that the send waits for, which spares a hand-off to the worker. */
static bool help(rp_channel *channel, struct rp__call *call)
{
    if (channel->buffer_need != RP__BUFFER_NEEDED || channel->conn->context->is_proxied)
        return rp__pin_help(&channel->lending.pin, call);
    rp__call_drop_bias(call);
    if (channel->buffer_need == RP__BUFFER_NEEDED)
        rp__frames_on_growth(channel, rp__frames_grow_pool(channel->conn->context));
    rp__channel_advance(channel);
    return true;
}

static void conclude_on_cancel(struct rp__call *call, struct rp__wait_queue *queue)
{
    rp__send_conclude(RP__CONTAINER(queue, rp_channel, waiters), call, RP_ERR_CANCELED);
}

static rp_status wait_until_sent(rp_channel *channel, struct rp__call *call, uint32_t cancels)
{
    const struct rp__outgoing *out = &channel->out;
    const struct rp__rendezvous *segment = &channel->lending;
    uint32_t offset = UINT32_MAX;
    uint64_t give_up_ns = 0;
    call->undo = conclude_on_cancel;
    while (out->active) {
        if (help(channel, call))
            continue;
        const bool moving =
            segment->phase == RP__PHASE_MOVING || segment->phase == RP__PHASE_PINNING;
        const bool offer_expires = channel->is_stream && !out->frames_only && !moving;
        if (offer_expires && offset != out->offset) {
            offset = out->offset;
            give_up_ns = rp__now_ns() + STREAM_OFFER_TIMEOUT_NS;
        } else if (offer_expires && call->now_ns >= give_up_ns) {
            rp__outgoing_fall_back(channel);
            rp__channel_advance(channel);
            continue;
        }
        call->wake_ns = offer_expires ? give_up_ns : 0;
        /* Sleeping through a read would add a wake-up to each segment. Allow 4 bytes a ns. */
        call->expect_ns = moving ? segment->length / 4 : 0;
        RP__TRY(rp__channel_wait(channel, call, RP_SENDING, cancels));
    }
    return RP_OK;
}

static int send_any(rp_channel *channel, struct rp__call *call, const void *data, uint32_t length)
{
    const uint32_t cancels = channel->cancels[RP_SENDING];
    rp_status status = RP_OK;
    while (status == RP_OK && channel->out.owner != RP__OWNER_NONE)
        status = rp__channel_wait(channel, call, RP_SENDING, cancels);
    if (status == RP_OK)
        status = begin(channel, RP__OWNER_CALL, data, length, call->timeout_ms == 0);
    int result = status;
    if (status == RP_OK)
        result = rp__send_conclude(channel, call, wait_until_sent(channel, call, cancels));
    return result >= 0 ? result : rp__channel_explain(channel, "send", result);
}

RP__NOINLINE static int send_and_unlock(rp_channel *channel, const void *data, uint32_t length,
                                        int timeout_ms, rp__lock_hold hold)
{
    struct rp__call call = {.hub = channel->hub, .hold = hold, .timeout_ms = timeout_ms};
    const int result = send_any(channel, &call, data, length);
    rp__call_leave(&call);
    return result;
}

RP__INLINE int send_locking(rp_channel *channel, const void *data, uint32_t length, int timeout_ms)
{
    if (RP__UNLIKELY(timeout_ms < RP_FOREVER))
        return rp__check_timeout(timeout_ms);
    rp__lock_hold hold = rp__hub_lock(channel->hub);
    if (RP__LIKELY(rp__fast_send(channel, data, length))) {
        rp__hub_unlock(channel->hub, hold);
        return channel->is_stream ? (int)length : RP_OK;
    }
    return send_and_unlock(channel, data, length, timeout_ms, hold);
}

RP__INLINE rp_status check_message(const rp_channel *channel, const void *data, size_t length)
{
    RP__REQUIRE(channel);
    if (length > 0)
        RP__REQUIRE(data);
    if (RP__UNLIKELY(length > RP_MESSAGE_MAX))
        return rp_fail(RP_ERR_LIMIT, "cannot send a message of %s: the limit is 1 GiB",
                       rp__size_text(length).text);
    return RP_OK;
}

rp_status rp_channel_send(rp_channel *channel, const void *data, size_t length, int timeout_ms)
{
    RP__TRY(check_message(channel, data, length));
    return (rp_status)send_locking(channel, data, (uint32_t)length, timeout_ms);
}

int rp_stream_write(rp_stream *stream, const void *data, size_t length, int timeout_ms)
{
    RP__REQUIRE(stream);
    if (length == 0)
        return 0;
    RP__REQUIRE(data);
    return send_locking(&stream->channel, data, (uint32_t)RP__MIN(length, RP_MESSAGE_MAX),
                        timeout_ms);
}

rp_status rp_channel_start_send(rp_channel *channel, const void *data, size_t length)
{
    RP__TRY(check_message(channel, data, length));
    struct rp__call call = rp__call_enter(channel->hub, 0);
    rp_status status = RP_ERR_AGAIN;
    if (channel->out.owner == RP__OWNER_NONE)
        status = begin(channel, RP__OWNER_STARTED, data, (uint32_t)length, false);
    if (status != RP_OK)
        rp__channel_explain(channel, "send", status);
    rp__call_leave(&call);
    return status;
}
