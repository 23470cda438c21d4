/* Started transfers: the calls that lend a buffer to a channel, and those that take it back. */
#include <stdlib.h>

#include "msg/progress.h"

static const char *const verbs[] = {[RP_SENDING] = "send", [RP_RECEIVING] = "receive"};

static struct rp__transfer *current(const rp_channel *channel, rp_direction direction)
{
    return direction == RP_SENDING ? channel->out.transfer : channel->request.transfer;
}

static bool is_busy(const rp_channel *channel, rp_direction direction)
{
    return channel->transfers[direction].started_count > 0 ||
           (direction == RP_SENDING ? channel->out.owner : channel->request.owner) !=
               RP__OWNER_NONE;
}

static rp_status check_room(const rp_channel *channel, rp_direction direction, bool may_queue)
{
    if (!may_queue && is_busy(channel, direction))
        return rp__fail_static(RP_ERR_AGAIN, "another transfer is under way in that direction");
    if (channel->transfers[direction].started_count == RP_CHANNEL_STARTED_MAX)
        return rp__fail_static(RP_ERR_AGAIN, "too many transfers are started; finish one");
    if (direction == RP_SENDING && rp__outgoing_refusal(channel) != RP_OK)
        return (rp_status)rp__channel_explain(channel, "send", rp__outgoing_refusal(channel));
    return RP_OK;
}

/* The hub keeps its records, so only a new peak of started transfers allocates. */
static struct rp__transfer *take_record(rp_hub *hub)
{
    if (rp__list_empty(&hub->spare_transfers))
        return calloc(1, sizeof(struct rp__transfer));
    struct rp__list *node = hub->spare_transfers.prev;
    rp__list_remove(node);
    return RP__CONTAINER(node, struct rp__transfer, started_node);
}

static rp_status submit(rp_channel *channel, rp_direction direction,
                        const struct rp__vector *vector)
{
    struct rp__transfers *transfers = &channel->transfers[direction];
    struct rp__transfer *transfer = take_record(channel->hub);
    if (transfer == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory to start a transfer");
    transfer->owner = RP__OWNER_STARTED;
    transfer->result = RP_ERR_AGAIN;
    memcpy(&transfer->vector, vector,
           offsetof(struct rp__vector, pieces) + vector->count * sizeof(*vector->pieces));
    rp__vector_hold(&transfer->vector, channel->hub);
    rp__list_append(&transfers->started, &transfer->started_node);
    transfers->started_count++;
    if (direction == RP_SENDING)
        rp__outgoing_submit(channel, transfer);
    else
        rp__incoming_submit(channel, transfer);
    rp__channel_advance(channel);
    return RP_OK;
}

static rp_status start(rp_channel *channel, rp_direction direction, const struct iovec *pieces,
                       uint32_t count, bool may_queue)
{
    RP__REQUIRE(channel);
    struct rp__vector vector;
    RP__TRY(rp__vector_parse(&vector, pieces, count, direction));
    struct rp__call call = rp__call_enter(channel->hub, 0);
    rp_status status = check_room(channel, direction, may_queue);
    if (status == RP_OK)
        status = submit(channel, direction, &vector);
    rp__call_leave(&call);
    return status;
}

rp_status rp_channel_start_send(rp_channel *channel, const void *data, size_t length)
{
    return start(channel, RP_SENDING, &(struct iovec){(void *)data, length}, 1, false);
}

rp_status rp_channel_start_recv(rp_channel *channel, void *buffer, size_t capacity)
{
    return start(channel, RP_RECEIVING, &(struct iovec){buffer, capacity}, 1, false);
}

rp_status rp_channel_start_sendv(rp_channel *channel, const struct iovec *pieces, uint32_t count)
{
    return start(channel, RP_SENDING, pieces, count, true);
}

rp_status rp_channel_start_recvv(rp_channel *channel, const struct iovec *pieces, uint32_t count)
{
    return start(channel, RP_RECEIVING, pieces, count, true);
}

static rp_status check_direction(const rp_channel *channel, rp_direction direction)
{
    RP__REQUIRE(channel);
    if (direction != RP_SENDING && direction != RP_RECEIVING)
        return rp_fail(RP_ERR_INVALID, "%d is not a direction", (int)direction);
    return RP_OK;
}

/* Ends the current transfer, which is a started one, as a timeout would. May release the lock. */
static void conclude(rp_channel *channel, struct rp__call *call, rp_direction direction)
{
    struct rp__transfer *transfer = current(channel, direction);
    transfer->result = direction == RP_SENDING
                           ? rp__send_conclude(channel, call, RP_ERR_CANCELED)
                           : rp__receive_conclude(channel, call, RP_ERR_CANCELED);
}

static bool oldest_has_ended(const rp_channel *channel, rp_direction direction)
{
    const struct rp__transfer *oldest = rp__transfers_oldest(&channel->transfers[direction]);
    return oldest != NULL && oldest->result != RP_ERR_AGAIN;
}

static int collect(rp_channel *channel, rp_direction direction)
{
    const uint32_t offered = rp__transfers_oldest(&channel->transfers[direction])->vector.length;
    const int result = rp__transfers_collect(channel, direction);
    if (result >= 0)
        rp__count_message(channel, direction, direction == RP_SENDING ? offered : (uint32_t)result);
    rp__channel_notify(channel);
    return result >= 0 ? result : rp__channel_explain(channel, verbs[direction], result);
}

int rp_channel_finish(rp_channel *channel, rp_direction direction)
{
    RP__TRY(check_direction(channel, direction));
    const struct rp__transfers *transfers = &channel->transfers[direction];
    struct rp__call call = rp__call_enter(channel->hub, 0);
    while (transfers->started_count > 0 && !rp__transfers_can_finish(channel, direction) &&
           rp__call_wait(&call, &channel->waiters) == RP_OK)
        continue;
    if (rp__transfers_can_finish(channel, direction) && !oldest_has_ended(channel, direction))
        conclude(channel, &call, direction);
    int result = RP_OK;
    if (oldest_has_ended(channel, direction))
        result = collect(channel, direction);
    else if (transfers->started_count > 0)
        result = rp__fail_static(RP_ERR_AGAIN, "the transfer is still under way");
    else
        result = rp_fail(RP_ERR_STATE, "cannot finish a transfer: none was started");
    rp__call_leave(&call);
    return result;
}

void rp__started_cancel_waiting(rp_channel *channel, rp_direction direction)
{
    RP__LIST_EACH (node, &channel->transfers[direction].waiting) {
        struct rp__transfer *transfer = RP__CONTAINER(node, struct rp__transfer, waiting_node);
        if (transfer->owner == RP__OWNER_STARTED) {
            transfer->result = RP_ERR_CANCELED;
            rp__list_remove(node);
        }
    }
}

void rp__started_cancel(rp_channel *channel, struct rp__call *call, rp_direction direction)
{
    rp__started_cancel_waiting(channel, direction);
    const struct rp__transfer *transfer = current(channel, direction);
    if (transfer != NULL && transfer->owner == RP__OWNER_STARTED)
        conclude(channel, call, direction);
}

int rp_channel_cancel(rp_channel *channel, rp_direction direction)
{
    RP__TRY(check_direction(channel, direction));
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, channel->hub, 0));
    channel->cancels[direction]++;
    rp__wake(channel->hub, &channel->waiters);
    rp__started_cancel(channel, &call, direction);
    const int result = oldest_has_ended(channel, direction) ? collect(channel, direction) : RP_OK;
    rp__call_end(&call);
    return result;
}
