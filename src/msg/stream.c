/* The stream calls that are a channel's under another name. */
#include "msg/acceptor.h"
#include "msg/progress.h"

static rp_channel *channel_of(rp_stream *stream)
{
    return stream != NULL ? &stream->channel : NULL;
}

static rp_status wrap(rp_status status, rp_channel *const *channel, rp_stream **stream)
{
    if (status == RP_OK)
        *stream = RP__CONTAINER(*channel, rp_stream, channel);
    return status;
}

rp_status rp_stream_listen(rp_hub *hub, const char *paths, uint32_t backlog, rp_acceptor **acceptor)
{
    return RP__TRACED(rp__acceptor_listen(hub, paths, backlog, true, acceptor));
}

rp_status rp_stream_accept(rp_acceptor *acceptor, rp_stream **stream, int timeout_ms)
{
    RP__REQUIRE(stream);
    rp_channel *channel = NULL;
    return RP__TRACED(
        wrap(rp__acceptor_take(acceptor, true, &channel, timeout_ms), &channel, stream));
}

rp_status rp_stream_connect(rp_hub *hub, const char *paths, rp_stream **stream, int timeout_ms)
{
    RP__REQUIRE(stream);
    rp_channel *channel = NULL;
    return RP__TRACED(
        wrap(rp__channel_connect(hub, paths, true, &channel, timeout_ms), &channel, stream));
}

int rp_stream_fd(rp_stream *stream)
{
    RP__REQUIRE(stream);
    return rp_channel_fd(&stream->channel);
}

rp_status rp_stream_watch(rp_stream *stream, uint32_t events, void *context)
{
    RP__REQUIRE(stream);
    return rp_channel_watch(&stream->channel, events, context);
}

rp_status rp_stream_query(rp_stream *stream, rp_channel_info *info)
{
    RP__REQUIRE(stream);
    return rp_channel_query(&stream->channel, info);
}

rp_status rp_stream_close(rp_stream *stream, int timeout_ms)
{
    return rp_channel_close(channel_of(stream), timeout_ms);
}

rp_status rp_stream_shutdown(rp_stream *stream)
{
    RP__REQUIRE(stream);
    rp_channel *channel = &stream->channel;
    struct rp__call call;
    RP__TRY(rp__call_begin(&call, channel->hub, 0));
    channel->ends |= RP__END_FIN;
    rp__channel_advance(channel);
    rp_status status = RP_OK;
    if (rp__channel_state(channel) == RP_CHANNEL_FAILED)
        status = (rp_status)rp__channel_explain(channel, "shut down", channel->problem);
    rp__call_end(&call);
    return status;
}
