/* The calls that send, and how each gives its buffer back. */
#include "msg/fast_path.h"
#include "msg/reserve.h"

/* A write must not depend on the peer reading, so it soon gives up on zero copy. */
#define STREAM_OFFER_TIMEOUT_NS RP__NS_PER_MS

/* Makes the channel the owner of the rest; false if there is no memory for that. The paused
 * transfer can still learn, while the lock is let go, that its last segment arrived or that the
 * channel failed. */
static bool try_to_copy(rp_channel *channel, struct rp__call *call)
{
    struct rp__outgoing *out = &channel->out;
    const uint32_t start = out->offset;
    const uint32_t length = out->length - start;
    const struct rp__vector *vector = out->vector;
    struct rp__copy *reserve = out->reserve;
    out->reserve = NULL;
    rp__call_leave(call);
    struct rp__copy *copy = rp__reserve_use(channel->hub, reserve, length);
    if (copy != NULL)
        rp__vector_gather(vector, start, copy->bytes, length);
    rp__call_relock(call);
    if (!out->active) {
        rp__copy_destroy(channel, copy, &channel->lending);
        return true;
    }
    if (copy == NULL)
        return false;
    *out = (struct rp__outgoing){.owner = RP__OWNER_CHANNEL,
                                 .active = true,
                                 .frames_only = channel->is_stream,
                                 .vector = &copy->transfer.vector,
                                 .transfer = &copy->transfer,
                                 .length = length,
                                 .offset = out->offset - start};
    return true;
}

/* While memory is short the message goes on from the caller's buffer, and so may need no copy. Of
 * the calls with a timeout, only a close can lack a reserve. */
static rp_status copy_the_rest(rp_channel *channel, struct rp__call *call)
{
    struct rp__outgoing *out = &channel->out;
    for (struct rp__countdown limit = {0}; out->active && !try_to_copy(channel, call);) {
        out->frames_only = true;
        out->paused = false;
        if ((out->due_ns != 0 && rp__now_ns() >= out->due_ns) ||
            !rp__await_memory(channel, call, &limit))
            rp__channel_fail(channel, RP_ERR_NO_MEMORY, "no memory to keep %s of a message",
                             rp__size_text(out->length - out->offset).text);
        out->paused = true;
    }
    return out->status;
}

int rp__send_conclude(rp_channel *channel, struct rp__call *call, rp_status status)
{
    struct rp__outgoing *out = &channel->out;
    out->owner = RP__OWNER_CALL;
    out->transfer = NULL;
    out->paused = true;
    rp__outgoing_withdraw(channel);
    rp__rendezvous_end(channel, call, &channel->lending, out->due_ns);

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
    rp__reserve_put(&out->reserve);
    if (out->owner != RP__OWNER_CHANNEL)
        rp__outgoing_next(channel);
    rp__channel_advance(channel);
    return channel->is_stream && written > 0 ? (int)written : status;
}

static rp_status refusal(const rp_channel *channel)
{
    return channel->ends != 0 ? RP_ERR_STATE : rp__outgoing_refusal(channel);
}

/* The most that a timeout could make the current call copy. A write returns what it has queued,
 * and keeps only a segment that is in doubt. */
static uint32_t reserve_needed(const rp_channel *channel)
{
    const struct rp__outgoing *out = &channel->out;
    const bool may_lend = !out->frames_only && out->length >= channel->hub->memory.threshold;
    if (out->due_ns == 0)
        return 0;
    if (channel->is_stream)
        return may_lend ? RP__MIN(out->length, RP__SEGMENT_MAX) : 0;
    return may_lend || out->length > RP_HUB_FRAME_SIZE ? out->length : 0;
}

/* The transfer stays paused until it has the reserve that it needs. */
static void begin(rp_channel *channel, const struct rp__call *call, struct rp__vector *vector)
{
    bool frames_only = call->timeout_ms == 0;
    if (channel->is_stream && channel->lending.writes_until_offer > 0 &&
        vector->length >= channel->hub->memory.threshold) {
        channel->lending.writes_until_offer--;
        frames_only = true;
    }
    rp__vector_hold(vector, channel->hub);
    channel->out = (struct rp__outgoing){.owner = RP__OWNER_CALL,
                                         .active = true,
                                         .frames_only = frames_only,
                                         .length = vector->length,
                                         .vector = vector,
                                         .due_ns = rp__call_due_ns(call)};
    channel->out.paused = reserve_needed(channel) > 0;
    channel->lending.pin.has_helper = true;
}

/* Ends the transfer that begin() began. */
static int end(rp_channel *channel, struct rp__call *call, rp_status status)
{
    const struct rp__vector *vector = channel->out.vector;
    const int result = rp__send_conclude(channel, call, status);
    rp__vector_release(vector);
    return result;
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
    end(RP__CONTAINER(queue, rp_channel, waiters), call, RP_ERR_CANCELED);
}

static rp_status wait_for_reserve(rp_channel *channel, struct rp__call *call, uint32_t cancels)
{
    struct rp__outgoing *out = &channel->out;
    while (out->active && out->paused) {
        if (channel->cancels[RP_SENDING] != cancels)
            return RP_ERR_CANCELED;
        RP__TRY(rp__reserve_get(channel, call, reserve_needed(channel), &out->reserve));
        out->paused = out->reserve == NULL;
    }
    return RP_OK;
}

static rp_status wait_until_sent(rp_channel *channel, struct rp__call *call, uint32_t cancels)
{
    const struct rp__outgoing *out = &channel->out;
    const struct rp__rendezvous *segment = &channel->lending;
    uint32_t offset = UINT32_MAX;
    uint64_t give_up_ns = 0;
    call->undo = conclude_on_cancel;
    RP__TRY(wait_for_reserve(channel, call, cancels));
    rp__channel_advance(channel);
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

/* Has a small message wait, as a copy, behind the transfers that are under way. */
static bool queue_copy(rp_channel *channel, const struct rp__vector *vector)
{
    if (channel->is_stream || vector->length > RP_HUB_FRAME_SIZE || refusal(channel) != RP_OK ||
        channel->transfers[RP_SENDING].waiting_copies >= channel->window)
        return false;
    struct rp__copy *copy = rp__copy_create(channel->hub, vector->length, false);
    if (copy == NULL)
        return false;
    rp__vector_gather(vector, 0, copy->bytes, vector->length);
    rp__outgoing_submit(channel, &copy->transfer);
    return true;
}

/* A message that needs one frame, and finds room for it, is never the current transfer. */
static bool queue_frame(rp_channel *channel, const struct rp__vector *vector)
{
    if (channel->is_stream || vector->length > RP_HUB_FRAME_SIZE ||
        vector->length >= channel->hub->memory.threshold ||
        (!rp__frames_batch(channel, vector) &&
         rp__frames_queue(channel, vector, 0, vector->length) < 0))
        return false;
    if (RP__UNLIKELY(channel->is_quiet) || (channel->is_observed && !rp__frames_have_room(channel)))
        rp__channel_advance(channel);
    return true;
}

/* A sender that is out of credits looks for new ones before each frame, and now and then within a
 * batch. Otherwise its messages would wait until its queue is full, with the receiver idle. */
static void poll_for_credits(rp_channel *channel, uint32_t length)
{
    const struct rp__sent_frame *batch = rp__frames_open_batch(channel, length);
    if (batch != NULL ? batch->batched % RP__BATCHED_PER_POLL == 0
                      : !rp__frames_may_post(channel)) {
        atomic_store_explicit(&channel->hub->polled, true, memory_order_relaxed);
        rp__hub_poll(channel->hub, false);
    }
}

static int send_vector(rp_channel *channel, struct rp__call *call, struct rp__vector *vector)
{
    const uint32_t cancels = channel->cancels[RP_SENDING];
    if (!channel->is_stream)
        poll_for_credits(channel, vector->length);
    while (channel->out.owner != RP__OWNER_NONE) {
        if (queue_copy(channel, vector))
            return RP_OK;
        RP__TRY(rp__channel_wait(channel, call, RP_SENDING, cancels));
    }
    RP__TRY(refusal(channel));
    if (queue_frame(channel, vector))
        return RP_OK;
    begin(channel, call, vector);
    return end(channel, call, wait_until_sent(channel, call, cancels));
}

RP__NOINLINE static int send_and_unlock(rp_channel *channel, struct rp__vector *vector,
                                        int timeout_ms, rp__lock_hold hold)
{
    struct rp__call call = {.hub = channel->hub, .hold = hold, .timeout_ms = timeout_ms};
    int result = send_vector(channel, &call, vector);
    if (result < 0)
        result = rp__channel_explain_call(channel, &call, "send", result);
    else
        rp__count_message(channel, RP_SENDING,
                          channel->is_stream ? (uint32_t)result : vector->length);
    rp__call_leave(&call);
    return result;
}

RP__INLINE int send_locking(rp_channel *channel, const void *data, uint32_t length, int timeout_ms)
{
    if (RP__UNLIKELY(timeout_ms < RP_FOREVER))
        return rp__check_timeout(timeout_ms);
    rp__lock_hold hold = rp__hub_lock(channel->hub);
    if (RP__LIKELY(rp__fast_send(channel, data, length))) {
        rp__count_message(channel, RP_SENDING, length);
        rp__hub_unlock(channel->hub, hold);
        return channel->is_stream ? (int)length : RP_OK;
    }
    struct rp__vector vector;
    rp__vector_of(&vector, data, length);
    return send_and_unlock(channel, &vector, timeout_ms, hold);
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

rp_status rp_channel_sendv(rp_channel *channel, const struct iovec *pieces, uint32_t count,
                           int timeout_ms)
{
    RP__REQUIRE(channel);
    RP__TRY(rp__check_timeout(timeout_ms));
    struct rp__vector vector;
    RP__TRY(rp__vector_parse(&vector, pieces, count, RP_SENDING));
    return (rp_status)send_and_unlock(channel, &vector, timeout_ms, rp__hub_lock(channel->hub));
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
