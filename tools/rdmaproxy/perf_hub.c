#include "perf_hub.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/touch.h"
#include "perf_pattern.h"
#include "perf_rpc.h"

#define PAGE 4096
#define SPIN_US 1000000
#define FAILOVER_MS 1000 /* there is one path, so a peer that has lost it is dead */
#define CLOSE_MS 1000
#define PATH_MAX_LENGTH 320

static bool is_stream(const struct perf_hub *side)
{
    return side->plan.test == PERF_STREAM_BW;
}

static rp_status open_buffer(struct perf_hub *side, uint8_t **buffer)
{
    const size_t length = (size_t)side->plan.size * (side->plan.touch ? side->plan.depth : 1);
    void *memory;

    if (!side->plan.heap)
        PERF_TRY(rp_hub_alloc(side->hub, length, &memory));
    else if (posix_memalign(&memory, PAGE, length) != 0)
        return rp_fail(RP_ERR_NO_MEMORY, "cannot allocate a buffer of %zu bytes", length);
    *buffer = memset(memory, 0, length);
    return RP_OK;
}

static void with_port(const char *address, uint64_t port, char path[PATH_MAX_LENGTH])
{
    const int host_length = (int)(strrchr(address, ':') - address);

    snprintf(path, PATH_MAX_LENGTH, "%.*s:%" PRIu64, host_length, address, port);
}

static rp_status listen_beside_session(struct perf_hub *side, struct perf_target *target)
{
    char path[PATH_MAX_LENGTH];

    with_port(rp_listener_address(side->session->listener), 0, path);
    PERF_TRY(is_stream(side) ? rp_stream_listen(side->hub, path, 1, &side->acceptor)
                             : rp_channel_listen(side->hub, path, side->plan.qps, &side->acceptor));
    target->addr = strtoul(strrchr(rp_acceptor_address(side->acceptor), ':') + 1, NULL, 10);
    return RP_OK;
}

rp_status perf_hub_open(struct perf_hub *side, struct perf_session *session,
                        const struct perf_plan *plan, struct perf_target *target)
{
    const rp_hub_attr attr = {.size = sizeof(attr),
                              .max_channels = plan->test == PERF_RPC ? plan->qps : 0,
                              .failover_ms = FAILOVER_MS,
                              .spin_us = plan->sleep ? 0 : SPIN_US};

    *side = (struct perf_hub){
        .plan = *plan, .session = session, .timeout_ms = (int)(session->timeout_ns / 1000000)};
    *target = (struct perf_target){0};
    PERF_TRY(rp_hub_open(rp_device_name(session->device), &attr, &side->hub));
    PERF_TRY(open_buffer(side, &side->source));
    PERF_TRY(open_buffer(side, &side->sink));
    return session->listener != NULL ? listen_beside_session(side, target) : RP_OK;
}

rp_status perf_hub_connect(struct perf_hub *side, struct perf_target peer)
{
    char path[PATH_MAX_LENGTH] = "";

    if (side->acceptor == NULL)
        with_port(side->session->address, peer.addr, path);
    if (side->plan.test == PERF_RPC)
        return perf_rpc_connect(side, path);
    if (side->acceptor != NULL)
        return is_stream(side)
                   ? rp_stream_accept(side->acceptor, &side->stream, side->timeout_ms)
                   : rp_channel_accept(side->acceptor, &side->channel, side->timeout_ms);
    return is_stream(side) ? rp_stream_connect(side->hub, path, &side->stream, side->timeout_ms)
                           : rp_channel_connect(side->hub, path, &side->channel, side->timeout_ms);
}

static inline rp_status put(struct perf_hub *side, const uint8_t *data, uint32_t length)
{
    if (side->channel != NULL)
        return rp_channel_send(side->channel, data, length, side->timeout_ms);
    for (uint32_t done = 0; done < length;) {
        const int count =
            rp_stream_write(side->stream, data + done, length - done, side->timeout_ms);

        if (count < 0)
            return (rp_status)count;
        done += (uint32_t)count;
    }
    return RP_OK;
}

static rp_status came_short(uint32_t arrived, uint32_t length)
{
    return rp_fail(RP_ERR_PROTOCOL, "%u bytes arrived, not %u", arrived, length);
}

static inline rp_status get(struct perf_hub *side, uint8_t *data, uint32_t length)
{
    if (side->channel != NULL) {
        const int count = rp_channel_recv(side->channel, data, length, side->timeout_ms);

        if (count == (int)length)
            return RP_OK;
        return count < 0 ? (rp_status)count : came_short((uint32_t)count, length);
    }
    for (uint32_t done = 0; done < length;) {
        const int count =
            rp_stream_read(side->stream, data + done, length - done, side->timeout_ms);

        if (count <= 0)
            return count < 0 ? (rp_status)count : came_short(done, length);
        done += (uint32_t)count;
    }
    return RP_OK;
}

static inline size_t slot_of(const struct perf_hub *side, uint64_t message)
{
    return side->plan.touch ? (message & (side->plan.depth - 1)) * side->plan.size : 0;
}

static inline rp_status send_message(struct perf_hub *side)
{
    const uint64_t message = side->sent++;
    uint8_t *data = side->source + slot_of(side, message);

    if (side->plan.touch)
        touch_write(data, side->plan.size, message);
    if (side->plan.verify)
        perf_pattern_fill((struct perf_pattern){message, 0, side->acceptor != NULL}, data,
                          side->plan.size);
    return put(side, data, side->plan.size);
}

static inline rp_status receive_message(struct perf_hub *side)
{
    const uint64_t message = side->received++;
    uint8_t *data = side->sink + slot_of(side, message);

    PERF_TRY(get(side, data, side->plan.size));
    if (side->plan.touch && !touch_read(data, side->plan.size, message))
        return perf_pattern_wrong_sum(message);
    if (!side->plan.verify)
        return RP_OK;
    return perf_pattern_check((struct perf_pattern){message, 0, side->acceptor == NULL}, data,
                              side->plan.size);
}

static rp_status ping_pong(struct perf_hub *side, uint64_t count)
{
    for (; count > 0; count--) {
        if (side->acceptor != NULL)
            PERF_TRY(receive_message(side));
        PERF_TRY(send_message(side));
        if (side->acceptor == NULL)
            PERF_TRY(receive_message(side));
    }
    return RP_OK;
}

/* A byte comes back when the receiver has it all. */
static rp_status flood(struct perf_hub *side, uint64_t count)
{
    for (; count > 0; count--)
        PERF_TRY(side->acceptor != NULL ? receive_message(side) : send_message(side));
    return side->acceptor != NULL ? put(side, side->source, 1) : get(side, side->sink, 1);
}

rp_status perf_hub_run(struct perf_hub *side, uint64_t count)
{
    const rp_status status = side->plan.test == PERF_RPC ? perf_rpc_run(side, count)
                             : perf_plan_shape(&side->plan) == PERF_FLOOD ? flood(side, count)
                                                                          : ping_pong(side, count);

    /* The peer's own account of a failure says more than its effect here. */
    if (status != RP_OK)
        PERF_TRY(perf_session_check(side->session, perf_now_ns()));
    return status;
}

static void close_buffer(const struct perf_hub *side, uint8_t *buffer)
{
    if (side->plan.heap)
        free(buffer);
    else if (buffer != NULL)
        rp_hub_free(side->hub, buffer);
}

void perf_hub_close(struct perf_hub *side)
{
    perf_rpc_close(side);
    rp_channel_close(side->channel, CLOSE_MS);
    rp_stream_close(side->stream, CLOSE_MS);
    rp_acceptor_close(side->acceptor);
    close_buffer(side, side->source);
    close_buffer(side, side->sink);
    rp_hub_close(side->hub);
}
