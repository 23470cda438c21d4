/* The calls that receive, and how each gives its buffer back. */
#include "msg/fast_path.h"
#include "msg/reserve.h"

/* Moves a message that has begun to arrive out of the caller's buffer. False if there is no memory
 * for that. */
static bool collect_in_copy(rp_channel *channel, struct rp__call *call)
{
    struct rp__incoming *in = &channel->in;
    const struct rp__incoming arrived = *in;
    const uint32_t length = in->complete ? in->offset : in->length;
    struct rp__copy *reserve = channel->request.reserve;
    channel->request.reserve = NULL;
    rp__call_leave(call);
    struct rp__copy *copy = rp__reserve_use(channel->hub, reserve, length);
    if (copy != NULL)
        rp__vector_gather(arrived.vector, 0, copy->bytes, arrived.offset);
    rp__call_relock(call);
    if (!in->active) {
        /* The sender has taken the message back meanwhile. */
        rp__copy_destroy(channel, copy, &channel->taking);
    } else if (copy != NULL) {
        in->copy = copy;
        in->vector = &copy->transfer.vector;
        in->length = length;
    } else if (in->offset == 0 && !in->complete) {
        rp__incoming_decline(channel);
    } else {
        return false;
    }
    return true;
}

/* Hands over a complete message, and returns its length. A stream's copy, which a cancelled thread
 * left, may be longer than the buffer. */
static int deliver(rp_channel *channel, struct rp__call *call)
{
    struct rp__incoming *in = &channel->in;
    const struct rp__vector *vector = channel->request.vector;
    const uint32_t length = RP__MIN(in->offset, vector->length);
    if (in->copy != NULL && length > 0) {
        const uint8_t *unread = in->vector->pieces[0].data;
        rp__call_leave(call);
        rp__vector_scatter(vector, 0, unread, length);
        rp__call_relock(call);
        rp__vector_of(&in->copy->transfer.vector, unread + length, in->offset - length);
    }
    in->offset -= length;
    if (in->offset == 0)
        rp__incoming_reset(channel);
    return (int)length;
}

static void pause_request(rp_channel *channel, struct rp__call *call)
{
    struct rp__pin *pin = &channel->taking.pin;
    channel->request.owner = RP__OWNER_CALL;
    channel->request.transfer = NULL;
    channel->request.paused = true;
    if (channel->in.copy == NULL) {
        rp__rendezvous_end(channel, call, &channel->taking, channel->request.due_ns);
    } else {
        /* A read into the channel's own copy can go on. */
        pin->has_helper = false;
        rp__pin_help(pin, call);
    }
}

static void end_request(rp_channel *channel)
{
    rp__reserve_put(&channel->request.reserve);
    rp__incoming_next(channel);
    rp__channel_advance(channel);
}

/* While memory is short the message goes on arriving in the caller's buffer, and so may need no
 * copy. If the shortage lasts, the channel fails, the message is lost, and this returns false. */
RP__COLD static bool await_memory(rp_channel *channel, struct rp__call *call,
                                  struct rp__countdown *limit)
{
    channel->request.paused = channel->request.frames_only = false;
    const bool in_time = rp__await_memory(channel, call, limit);
    pause_request(channel, call);
    if (!in_time) {
        rp__channel_fail(channel, RP_ERR_NO_MEMORY, "no memory to collect a message of %s",
                         rp__size_text(channel->in.length).text);
        rp__incoming_reset(channel);
        channel->rx.consumed = channel->rx.next;
    }
    return in_time;
}

/* Frees the caller's buffer of a message that is incomplete. Returns what the request has come to
 * meanwhile. */
static int set_aside(rp_channel *channel, struct rp__call *call)
{
    int result = RP_ERR_AGAIN;
    struct rp__countdown limit = {0};
    while (result == RP_ERR_AGAIN && channel->in.active && !collect_in_copy(channel, call))
        result =
            await_memory(channel, call, &limit) ? rp__incoming_result(channel) : RP_ERR_NO_MEMORY;
    return result;
}

int rp__receive_conclude(rp_channel *channel, struct rp__call *call, rp_status status)
{
    const struct rp__incoming *in = &channel->in;
    pause_request(channel, call);
    int result = rp__incoming_result(channel);
    if (result == RP_ERR_AGAIN && in->active && in->copy == NULL && !channel->is_stream)
        result = set_aside(channel, call);
    if (result >= 0)
        result = deliver(channel, call);
    else if (in->active && channel->is_stream)
        rp__incoming_decline(channel);
    else if (in->copy == NULL && result != RP_ERR_AGAIN)
        rp__incoming_reset(channel); /* the rest of it will never come */
    end_request(channel);
    return result == RP_ERR_AGAIN ? status : result;
}

/* A cancelled thread cannot return a message, so one that has just arrived is kept for the next. */
static void conclude_on_cancel(struct rp__call *call, struct rp__wait_queue *queue)
{
    rp_channel *channel = RP__CONTAINER(queue, rp_channel, waiters);
    const struct rp__vector *vector = channel->request.vector;
    const struct rp__incoming *in = &channel->in;
    pause_request(channel, call);
    struct rp__countdown limit = {0};
    while (
        in->active && in->copy == NULL &&
        (in->complete || (!channel->is_stream && rp__incoming_result(channel) == RP_ERR_AGAIN)) &&
        !collect_in_copy(channel, call))
        await_memory(channel, call, &limit);
    if (in->complete)
        end_request(channel);
    else
        rp__receive_conclude(channel, call, RP_ERR_CANCELED);
    rp__vector_release(vector);
}

/* One step of a request's wait. */
static rp_status help_or_wait(rp_channel *channel, struct rp__call *call, uint32_t cancels)
{
    const uint32_t needed = rp__incoming_reserve_needed(channel);
    if (needed > 0 && channel->cancels[RP_RECEIVING] == cancels) {
        RP__TRY(rp__reserve_get(channel, call, needed, &channel->request.reserve));
        rp__channel_advance(channel);
        return RP_OK;
    }
    call->lacks_memory = false;
    return rp__pin_help(&channel->taking.pin, call)
               ? RP_OK
               : rp__channel_wait(channel, call, RP_RECEIVING, cancels);
}

RP__NOINLINE static int receive_vector(rp_channel *channel, struct rp__call *call,
                                       struct rp__vector *vector, uint32_t cancels)
{
    while (channel->request.owner != RP__OWNER_NONE)
        RP__TRY(rp__channel_wait(channel, call, RP_RECEIVING, cancels));
    rp__vector_hold(vector, channel->hub);
    channel->request = (struct rp__request){.owner = RP__OWNER_CALL,
                                            .frames_only = call->timeout_ms == 0,
                                            .vector = vector,
                                            .due_ns = rp__call_due_ns(call)};
    channel->taking.pin.has_helper = true;
    rp__channel_advance(channel);
    rp_status status = RP_OK;
    call->undo = conclude_on_cancel;
    while (status == RP_OK && rp__incoming_result(channel) == RP_ERR_AGAIN)
        status = help_or_wait(channel, call, cancels);
    const int result = rp__receive_conclude(channel, call, status);
    rp__vector_release(vector);
    return result;
}

/* A frame that is a whole message, or all that a stream holds, needs no request. */
RP__INLINE int receive(rp_channel *channel, struct rp__call *call, void *buffer, size_t capacity)
{
    const uint32_t cancels = channel->cancels[RP_RECEIVING];
    for (bool is_answer = rp__fast_awaits_answer(channel, call);
         channel->request.owner == RP__OWNER_NONE && !channel->in.active; is_answer = false) {
        if (rp__frames_waiting(channel)) {
            struct rp__received_frame *frame = rp__received_frame(channel, channel->rx.consumed);
            const uint32_t length = frame->length;
            if (length != frame->remaining || length > capacity ||
                (channel->is_stream && channel->rx.next - channel->rx.consumed > 1))
                break;
            rp__copy_payload(buffer, frame->payload, length);
            rp__frames_consume(channel, frame);
            /* A server's answer can then carry the credit, which spares a frame for it. */
            if (channel->is_observed)
                rp__frames_release(channel);
            if (RP__UNLIKELY(rp__credits_due(channel) || channel->is_observed))
                rp__channel_advance(channel);
            return (int)length;
        }
        if (RP__UNLIKELY(channel->taking.phase != RP__PHASE_IDLE || channel->peer_ends != 0 ||
                         channel->state == RP_CHANNEL_FAILED))
            break;
        /* Buffers go back now, while there is nothing else to do. */
        if (channel->rx.released != channel->rx.consumed)
            rp__frames_release(channel);
        /* A CQ that is busy is better polled in batches. */
        if (rp__fast_is_open(channel) &&
            (is_answer || (rp__call_is_spinning(call) && channel->conn->context->batch == 1))) {
            const uint32_t length = rp__fast_receive(channel, call, buffer, capacity, is_answer);
            if (RP__LIKELY(length > 0))
                return (int)length;
        } else {
            RP__TRY(rp__channel_wait(channel, call, RP_RECEIVING, cancels));
        }
    }
    struct rp__vector vector;
    rp__vector_of(&vector, buffer, capacity);
    return receive_vector(channel, call, &vector, cancels);
}

RP__INLINE int receive_locking(rp_channel *channel, void *buffer, size_t capacity, int timeout_ms)
{
    if (RP__UNLIKELY(timeout_ms < RP_FOREVER))
        return rp__check_timeout(timeout_ms);
    struct rp__call call = rp__call_enter(channel->hub, timeout_ms);
    int result = receive(channel, &call, buffer, capacity);
    if (RP__UNLIKELY(result < 0))
        result = channel->is_stream && (channel->peer_ends & RP__END_FIN) != 0 &&
                         result == RP_ERR_DISCONNECTED
                     ? 0
                     : rp__channel_explain_call(channel, &call, "receive", result);
    else
        rp__count_message(channel, RP_RECEIVING, (uint32_t)result);
    rp__call_leave(&call);
    return result;
}

int rp_channel_recv(rp_channel *channel, void *buffer, size_t capacity, int timeout_ms)
{
    RP__REQUIRE(channel);
    if (capacity > 0)
        RP__REQUIRE(buffer);
    return receive_locking(channel, buffer, capacity, timeout_ms);
}

int rp_channel_recvv(rp_channel *channel, const struct iovec *pieces, uint32_t count,
                     int timeout_ms)
{
    RP__REQUIRE(channel);
    RP__TRY(rp__check_timeout(timeout_ms));
    struct rp__vector vector;
    RP__TRY(rp__vector_parse(&vector, pieces, count, RP_RECEIVING));
    struct rp__call call = rp__call_enter(channel->hub, timeout_ms);
    const int result = receive_vector(channel, &call, &vector, channel->cancels[RP_RECEIVING]);
    if (result < 0)
        rp__channel_explain_call(channel, &call, "receive", result);
    else
        rp__count_message(channel, RP_RECEIVING, (uint32_t)result);
    rp__call_leave(&call);
    return result;
}

int rp_stream_read(rp_stream *stream, void *buffer, size_t capacity, int timeout_ms)
{
    RP__REQUIRE(stream);
    RP__REQUIRE(buffer);
    if (capacity == 0)
        return rp_fail(RP_ERR_INVALID, "cannot read 0 bytes: that result means the stream's end");
    return receive_locking(&stream->channel, buffer, capacity, timeout_ms);
}

int rp_channel_peek(rp_channel *channel, int timeout_ms)
{
    RP__REQUIRE(channel);
    RP__TRY(rp__check_timeout(timeout_ms));
    struct rp__call call = rp__call_enter(channel->hub, timeout_ms);
    const uint32_t cancels = channel->cancels[RP_RECEIVING];
    rp_status status = RP_OK;
    while (status == RP_OK && rp__incoming_peek(channel) == RP_ERR_AGAIN)
        status = rp__channel_wait(channel, &call, RP_RECEIVING, cancels);
    const int result = status == RP_OK ? rp__incoming_peek(channel) : status;
    if (result < 0)
        rp__channel_explain(channel, "receive", result);
    rp__call_leave(&call);
    return result;
}
