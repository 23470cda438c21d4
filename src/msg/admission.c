/* Deciding on connection requests. */
#include "msg/acceptor.h"

/* So that a flood of requests cannot keep the lock from the channels. */
#define REQUESTS_PER_TURN 16

struct attempt {
    rp_acceptor *acceptor;
    struct rp__hub_context *context;
    rp_request *request; /* null once it has been answered */
    rp_conn_info info;
    struct rp__hello hello;
};

/* A hub can hold both ends of a channel. */
static rp_channel *find_other_end(const rp_hub *hub, const struct rp__hello *hello)
{
    RP__LIST_EACH (node, &hub->channels) {
        rp_channel *channel = RP__CONTAINER(node, rp_channel, hub_node);
        if (channel->id == hello->id && channel->is_opener != hello->is_opener)
            return channel;
    }
    return NULL;
}

static enum rp__refusal attach(struct attempt *attempt, rp_channel *channel)
{
    if (rp__connection_create(attempt->context, channel, &channel->conn) != RP_OK) {
        RP_LOG(RP_LOG_WARN, "cannot admit %s: %s", attempt->info.peer_address, rp_last_error());
        return RP__REFUSAL_FULL;
    }
    uint8_t reply[RP_CONNECT_DATA_MAX];
    rp__channel_write_hello(channel, RP__HELLO_ACCEPT, attempt->hello.epoch, reply);
    const rp_conn_attr attr = {.size = sizeof(attr),
                               .flags = RP_CONN_NONBLOCK,
                               .private_data = reply,
                               .private_data_length = sizeof(reply)};
    const rp_status status = rp_accept(attempt->request, channel->conn->qp, &attr);
    attempt->request = NULL;
    if (status != RP_OK)
        rp__channel_lose_path(channel, rp_last_error());
    return RP__REFUSAL_NONE;
}

static enum rp__refusal admit_new(struct attempt *attempt)
{
    rp_acceptor *acceptor = attempt->acceptor;
    const struct rp__hello *hello = &attempt->hello;
    if (acceptor->closed)
        return RP__REFUSAL_CLOSED;
    if (hello->is_stream != acceptor->is_stream)
        return RP__REFUSAL_WRONG_KIND;
    /* An earlier attempt that the opener gave up on is replaced; any other channel is not. */
    rp_channel *channel = find_other_end(acceptor->hub, hello);
    if (channel != NULL) {
        if (channel->state != RP_CHANNEL_CONNECTING || channel->holder != RP__HELD_BY_ACCEPTOR ||
            memcmp(channel->secret, hello->proof, RP__SECRET_SIZE) != 0)
            return RP__REFUSAL_STALE;
        rp__channel_destroy(channel);
    }
    if (acceptor->unaccepted >= acceptor->backlog ||
        rp__channel_create(acceptor->hub, acceptor->is_stream, &channel) != RP_OK)
        return RP__REFUSAL_FULL;
    channel->id = hello->id;
    memcpy(channel->secret, hello->proof, RP__SECRET_SIZE);
    memcpy(channel->local_address, attempt->info.local_address, RP_ADDRESS_MAX);
    memcpy(channel->peer_address, attempt->info.peer_address, RP_ADDRESS_MAX);
    channel->device = attempt->context->index;
    channel->accept_epoch = hello->epoch;
    channel->holder = RP__HELD_BY_ACCEPTOR;
    channel->acceptor = acceptor;
    acceptor->users++;
    acceptor->unaccepted++;
    rp__channel_seek_path(channel);
    const enum rp__refusal refusal =
        rp__channel_adopt_hello(channel, hello) ? attach(attempt, channel) : RP__REFUSAL_VERSION;
    if (refusal != RP__REFUSAL_NONE)
        rp__channel_destroy(channel);
    return refusal;
}

static enum rp__refusal admit_returning(struct attempt *attempt)
{
    const struct rp__hello *hello = &attempt->hello;
    rp_channel *channel = find_other_end(attempt->acceptor->hub, hello);
    if (channel == NULL || channel->acceptor == NULL || channel->state == RP_CHANNEL_FAILED ||
        !rp__hello_proves(attempt->info.private_data, channel->secret))
        return RP__REFUSAL_UNKNOWN;
    if ((int32_t)(hello->epoch - channel->accept_epoch) <= 0)
        return RP__REFUSAL_STALE;
    channel->accept_epoch = hello->epoch;
    /* After a hand-over the roles have changed for good. */
    channel->paths.count = 0;
    if (channel->conn != NULL)
        rp__channel_lose_path(channel, "the peer has moved to another");
    if (channel->state == RP_CHANNEL_FAILED || !rp__channel_adopt_hello(channel, hello))
        return RP__REFUSAL_UNKNOWN;
    return attach(attempt, channel);
}

static enum rp__refusal admit(struct attempt *attempt)
{
    const struct rp__hello *hello = &attempt->hello;
    if (rp_request_query(attempt->request, &attempt->info) != RP_OK ||
        !rp__hello_decode(attempt->info.private_data, &attempt->hello))
        return RP__REFUSAL_VERSION;
    if (hello->kind == RP__HELLO_OPEN && hello->is_opener)
        return admit_new(attempt);
    return hello->kind == RP__HELLO_RESUME ? admit_returning(attempt) : RP__REFUSAL_VERSION;
}

static void answer(rp_acceptor *acceptor, uint32_t index, rp_request *request)
{
    struct attempt attempt = {.acceptor = acceptor,
                              .context =
                                  acceptor->hub->contexts[acceptor->paths.list[index].device],
                              .request = request,
                              .info.size = sizeof(attempt.info)};
    const enum rp__refusal refusal = admit(&attempt);
    if (attempt.request == NULL)
        return;
    RP_LOG(RP_LOG_CM, "refused %s: %s", attempt.info.peer_address, rp__refusal_text(refusal));
    uint8_t reply[RP_CONNECT_DATA_MAX];
    rp__hello_encode((struct rp__hello){.kind = RP__HELLO_REFUSE, .refusal = (uint8_t)refusal},
                     NULL, reply);
    rp_reject(request, reply, sizeof(reply));
}

void rp__acceptors_serve(rp_hub *hub)
{
    RP__LIST_EACH (node, &hub->acceptors) {
        rp_acceptor *acceptor = RP__CONTAINER(node, rp_acceptor, hub_node);
        for (uint32_t i = 0; i < acceptor->paths.count; i++) {
            rp_request *request = NULL;
            for (int turn = 0; turn < REQUESTS_PER_TURN && acceptor->listeners[i] != NULL &&
                               rp_listener_wait(acceptor->listeners[i], &request, 0) == RP_OK;
                 turn++)
                answer(acceptor, i, request);
        }
    }
}
