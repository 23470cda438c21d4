#include "msg/connection.h"

#include <stdlib.h>

/* Where nothing is lost or held up on the way, no answer means that the far end is down. */
#define SOFTWARE_ACK_TIMEOUT_US 1000
#define INLINE_NEEDED (sizeof(struct rp__header) + RP__INLINE_PAYLOAD)
#define COPY_SIZE RP__CACHE_LINE
#define COPIES_PER_BUFFER (RP_HUB_FRAME_SIZE / COPY_SIZE)
#define RECEIVES_PER_POST 64
/* An adapter's QP that has not drained by then is destroyed as it is. */
#define DRAIN_TIMEOUT_NS (2 * RP__NS_PER_S)

/* A power of two, so that the count of sends can wrap. */
static uint32_t copy_buffers(const rp_hub *hub)
{
    return (uint32_t)rp__next_power_of_two(rp__send_depth(hub) / COPIES_PER_BUFFER + 1);
}

static uint32_t handle_of(const struct rp__connection *conn)
{
    return (uint32_t)(conn->id >> RP__ID_HANDLE_SHIFT);
}

rp_status rp__connection_create(struct rp__hub_context *context, struct rp__connection **conn)
{
    rp_hub *hub = context->hub;
    if (context->connections == context->connections_max)
        return rp_fail(RP_ERR_LIMIT, "the hub's queues are full until an old QP has drained");
    const size_t buffers = rp__receive_depth(hub) + copy_buffers(hub) + hub->attr.window;
    struct rp__connection *created = calloc(1, sizeof(*created) + buffers * sizeof(rp_buffer *));
    uint32_t handle = 0;
    if (created == NULL || rp__handles_add(&hub->connections, created, &handle) != RP_OK) {
        free(created);
        return rp_fail(RP_ERR_NO_MEMORY, "no memory for a channel's QP");
    }
    created->context = context;
    created->is_iwarp = (context->caps & RP_CAP_RNR_RETRY) == 0;
    created->id = (uint64_t)handle << RP__ID_HANDLE_SHIFT;
    created->data_slots = rp__data_slots(hub);
    created->data_wr = (rp_send_wr){.sges = &created->data_sge, .sge_count = 1};
    created->small.sge.addr = (uintptr_t)&created->small.header;
    created->small.wr = (rp_send_wr){.sges = &created->small.sge, .sge_count = 1};
    rp__list_init(&created->teardown.jobs);
    context->connections++;
    *conn = created;
    return RP_OK;
}

/* Without the lock. */
static rp_status create_qp(const struct rp__connection *conn, rp_qp **qp, rp_qp_info *info)
{
    const struct rp__hub_context *context = conn->context;
    const rp_hub *hub = context->hub;
    /* Credits rule out receiver-not-ready, so the QP needs no RNR retry. */
    const rp_qp_attr attr = {
        .size = sizeof(attr),
        .flags = RP_QP_SINGLE_THREAD | RP_QP_CREDITED_RECV,
        .send_cq = context->cq,
        .context = (void *)(uintptr_t)handle_of(conn),
        .send_depth = rp__send_depth(hub),
        .recv_depth = rp__receive_depth(hub),
        .max_inline = INLINE_NEEDED,
        .tuning = {.ack_timeout_us = context->is_software ? SOFTWARE_ACK_TIMEOUT_US : 0,
                   .traffic_class = hub->attr.traffic_class,
                   .service_level = hub->attr.service_level}};
    RP__TRY(rp_qp_create(context->pd, &attr, qp));
    /* `tcp` grants the inline size asked for, and a query would open its port for endpoints. */
    info->max_inline = INLINE_NEEDED;
    return context->is_tcp && !context->is_proxied ? RP_OK : rp_qp_query(*qp, info);
}

/* Without the lock. Nothing else looks at the buffers before the receives are posted. */
static rp_status get_buffers(struct rp__connection *conn, bool has_inline)
{
    const rp_hub *hub = conn->context->hub;
    const uint32_t wanted = rp__receive_depth(hub) + (has_inline ? 0 : copy_buffers(hub));
    for (; conn->buffer_count < wanted; conn->buffer_count++)
        RP__TRY(rp_pool_get(conn->context->pool, &conn->buffers[conn->buffer_count]));
    /* If this fails, the first send that lacks a buffer tries again. */
    rp__context_grow_pool(conn->context);
    return RP_OK;
}

static rp_status post_receives(const struct rp__connection *conn)
{
    const uint32_t depth = rp__receive_depth(conn->context->hub);
    for (uint32_t first = 0; first < depth; first += RECEIVES_PER_POST) {
        rp_recv_wr wrs[RECEIVES_PER_POST];
        const uint32_t count = RP__MIN(depth - first, RECEIVES_PER_POST);
        for (uint32_t i = 0; i < count; i++)
            wrs[i] = rp__receive_wr(conn, first + i);
        RP__TRY(rp_post_recv(conn->qp, wrs, count, NULL));
    }
    return RP_OK;
}

rp_status rp__connection_open(struct rp__connection *conn)
{
    struct rp__hub_context *context = conn->context;
    const uint32_t connections = context->connections;
    rp_qp *qp = NULL;
    rp_qp_info info = {.size = sizeof(info)};
    rp__hub_release(context->hub);
    rp_status status = rp__context_grow_cq(context, connections);
    if (status == RP_OK)
        status = create_qp(conn, &qp, &info);
    if (status == RP_OK)
        status = get_buffers(conn, info.max_inline >= INLINE_NEEDED);
    rp__hub_acquire(context->hub);
    conn->qp = qp;
    conn->has_inline = info.max_inline >= INLINE_NEEDED;
    return status == RP_OK ? post_receives(conn) : status;
}

rp_status rp__connection_post_copy(struct rp__connection *conn, const rp_send_wr *wr)
{
    const uint32_t first = rp__receive_depth(conn->context->hub);
    const uint32_t place = conn->posted % ((conn->buffer_count - first) * COPIES_PER_BUFFER);
    const rp_buffer *buffer = conn->buffers[first + place / COPIES_PER_BUFFER];
    const size_t offset = (size_t)(place % COPIES_PER_BUFFER) * COPY_SIZE;
    const rp_sge sge = {buffer->sge.addr + offset, wr->sges->length, buffer->sge.lkey};
    memcpy((uint8_t *)buffer->data + offset, (const void *)(uintptr_t)wr->sges->addr, sge.length);
    const rp_send_wr copy = {
        .id = wr->id, .sges = &sge, .sge_count = 1, .flags = wr->flags & ~(uint32_t)RP_SEND_INLINE};
    return rp_post_send(conn->qp, &copy, 1, NULL);
}

/* While the port is down the QP is only drained, and the connection ends when the port is back.
 * The peer could not be told sooner, and trying to can make Soft-RoCE's connection manager ignore
 * all later requests (seen on Linux 6.1). */
bool rp__connection_stop(struct rp__connection *conn)
{
    struct rp__teardown *teardown = &conn->teardown;
    const struct rp__hub_context *context = conn->context;
    const bool retired = context->retired;
    rp_conn_info info = {.size = sizeof(info)};
    bool disconnected = teardown->disconnected || conn->qp == NULL;
    bool drained = teardown->drained || conn->qp == NULL;
    const bool in_doubt = rp__now_ns() < teardown->port_in_doubt_until_ns;
    rp__hub_release(context->hub);
    if (!teardown->begun && conn->qp != NULL)
        rp_conn_query(conn->qp, &info);
    if (!disconnected && (retired || (!in_doubt && rp__context_has_active_port(context)))) {
        rp_disconnect(conn->qp);
        disconnected = true;
    }
    const rp_status status = drained ? RP_OK : rp_qp_drain(conn->qp, 0);
    /* A peer of a software device may be stopped in the middle of a copy, and go on at any time. */
    const bool gives_up =
        (status != RP_ERR_TIMEOUT && status != RP_ERR_AGAIN) || retired ||
        (!context->is_software && rp__now_ns() - teardown->since_ns > DRAIN_TIMEOUT_NS);
    const bool destroyed = status != RP_OK && gives_up && rp_qp_destroy(conn->qp) == RP_OK;
    rp__hub_acquire(context->hub);
    if (destroyed)
        conn->qp = NULL;
    teardown->begun = true;
    teardown->disconnected = disconnected || destroyed;
    teardown->drained = status == RP_OK || destroyed;
    if (teardown->stopped_at_ns == 0 && !context->is_proxied)
        teardown->stopped_at_ns = rp__now_ns();
    return (info.flags & RP_CONN_PEER_DIED) != 0;
}

static bool destroy(struct rp__connection *conn)
{
    struct rp__hub_context *context = conn->context;
    rp__hub_release(context->hub);
    const bool destroyed = rp_qp_destroy(conn->qp) == RP_OK;
    for (uint32_t i = 0; destroyed && i < conn->buffer_count; i++) {
        if (conn->buffers[i] != NULL)
            rp__pool_return(context->pool, conn->buffers[i]);
    }
    rp__hub_acquire(context->hub);
    if (!destroyed)
        return false;
    rp__list_remove(&conn->job.node);
    rp__handles_remove(&context->hub->connections, handle_of(conn));
    context->connections--;
    rp__context_tidy(context);
    free(conn);
    return true;
}

void rp__connection_close(struct rp__connection *conn)
{
    struct rp__teardown *teardown = &conn->teardown;
    struct rp__hub_context *context = conn->context;
    struct rp__hub_device *device = context->owner;
    if (teardown->drained)
        rp__worker_submit_all(&device->worker, &teardown->jobs);
    if (teardown->drained && teardown->disconnected && destroy(conn))
        return;
    if (!teardown->drained || teardown->disconnected || context->retired) {
        rp__worker_submit_later(&device->worker, &conn->job, rp__retry_time(teardown->since_ns));
        return;
    }
    rp__list_remove(&conn->job.node);
    rp__list_append(&device->parked, &conn->job.node);
    rp__context_tidy(context);
}
