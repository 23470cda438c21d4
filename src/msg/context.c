#include "msg/context.h"

#include <stdio.h>
#include <stdlib.h>

#include "msg/acceptor.h"
#include "msg/frames.h"

#define POOL_CHUNK_BUFFERS 64
#define REDRAIN_MS 1
#define PORT_DOUBT_NS (500 * RP__NS_PER_MS)
#define LOSSLESS_ACK_TIMEOUT_US 1000
#define INLINE_NEEDED (sizeof(struct rp__header) + RP__INLINE_PAYLOAD)

static uint32_t receive_room(const rp_hub *hub)
{
    return hub->attr.window + RP__CONTROL_SLOTS;
}

/* More than the signalling interval, so a full queue always has a completion coming. */
static uint32_t data_slots(const rp_hub *hub)
{
    return hub->attr.window + RP__SIGNAL_INTERVAL;
}

static uint32_t send_depth(const rp_hub *hub)
{
    return data_slots(hub) + RP__CONTROL_SLOTS + 1;
}

/* A flush completes unsignalled sends too, so the CQ has room for whole send queues. */
static uint32_t completion_room(const rp_hub *hub)
{
    return receive_room(hub) + send_depth(hub);
}

static rp_status check_device(struct rp__hub_context *context)
{
    rp_hub *hub = context->hub;
    rp_device_info info = {.size = sizeof(info)};
    RP__TRY(rp_device_query(context->device, &info));
    if ((info.caps & RP_CAP_SRQ) == 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "channels need a shared receive queue, which %s lacks",
                       info.name);
    context->lends_registered = (info.caps & RP_CAP_REMOTE_REGISTERED) != 0;
    rp_port_info port = {.size = sizeof(port)};
    context->is_software = rp_port_query(context->device, 0, &port) == RP_OK &&
                           (port.link_layer == RP_LINK_SHM || port.link_layer == RP_LINK_SCIF);
    /* Where nothing is lost or held up on the way, no answer means that the far end is down. */
    if (context->is_software)
        context->ack_timeout_us = LOSSLESS_ACK_TIMEOUT_US;
    /* There the CPU writes the CQ, and in a long one each entry is a cache miss. */
    context->cq_grows = context->is_software && (info.caps & RP_CAP_CQ_RESIZE) != 0;
    const uint32_t fits =
        RP__MIN(info.max_srq_depth / receive_room(hub), info.max_cq_depth / completion_room(hub));
    if (hub->may_shrink && fits > 0)
        hub->attr.max_channels = RP__MIN(hub->attr.max_channels, fits);
    if (hub->attr.max_channels > fits)
        return rp_fail(RP_ERR_LIMIT,
                       "the queues of %s hold %u channels with a window of %u, not %u; lower one, "
                       "or use several hubs",
                       info.name, fits, hub->attr.window, hub->attr.max_channels);
    return RP_OK;
}

static rp_status create_queues(struct rp__hub_context *context)
{
    rp_hub *hub = context->hub;
    const uint32_t channels = hub->attr.max_channels;
    context->slot_count = channels * receive_room(hub);
    const rp_cq_attr cq = {.size = sizeof(cq),
                           .flags = RP_CQ_SINGLE_THREAD,
                           .depth = (context->cq_grows ? 1 : channels) * completion_room(hub),
                           .context = context};
    const rp_srq_attr srq = {.size = sizeof(srq), .depth = context->slot_count, .context = context};
    /* Besides its slots, a channel may hold a window from an earlier conn, and two to send. */
    const rp_pool_attr pool = {.size = sizeof(pool),
                               .buffer_size = sizeof(struct rp__header) + RP_HUB_FRAME_SIZE,
                               .chunk_buffers = POOL_CHUNK_BUFFERS,
                               .max_buffers = 4 * context->slot_count};
    RP__TRY(rp_pd_create(context->device, &context->pd));
    RP__TRY(rp_cq_create(context->device, &cq, &context->cq));
    RP__TRY(rp_srq_create(context->pd, &srq, &context->srq));
    RP__TRY(rp_pool_create(context->pd, &pool, &context->pool));
    context->slots = calloc(context->slot_count, sizeof(*context->slots));
    if (context->slots == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory to track %u buffers", context->slot_count);
    context->cq_fd = rp_cq_fd(context->cq);
    return context->cq_fd < 0 ? (rp_status)context->cq_fd
                              : rp__hub_watch(hub, context->cq_fd, RP__WAKE_CQ);
}

rp_status rp__context_open(rp_hub *hub, uint32_t index)
{
    char *name = hub->devices.names[index];
    struct rp__hub_context *context = calloc(1, sizeof(*context));
    if (context == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory for a device of a hub");
    context->hub = hub;
    context->index = index;
    context->batch = 1;
    rp__list_init(&context->dropped_conns);
    const rp_device_attr attr = {
        .size = sizeof(attr), .events = hub->device_events, .context = context};
    rp_status status = rp_device_open(name[0] != '\0' ? name : NULL, &attr, &context->device);
    if (status == RP_OK)
        status = check_device(context);
    if (status == RP_OK)
        status = create_queues(context);
    if (status != RP_OK) {
        const struct rp__saved_error cause = rp__save_error();
        rp__context_close(context);
        return rp_fail(status, "%s", cause.text);
    }
    if (name[0] == '\0')
        snprintf(name, RP_NAME_MAX, "%s", rp_device_name(context->device));
    hub->contexts[index] = context;
    return RP_OK;
}

static rp_status conn_destroy(struct rp__connection *conn)
{
    struct rp__hub_context *context = conn->context;
    RP__TRY(rp_qp_destroy(conn->qp));
    struct rp__connection **place = &context->buckets[conn->qp_num % RP__QP_BUCKETS];
    while (*place != conn)
        place = &(*place)->next_in_bucket;
    *place = conn->next_in_bucket;
    context->reserved -= receive_room(context->hub);
    rp__list_remove(&conn->dropped_node);
    free(conn);
    return RP_OK;
}

rp_status rp__context_close(struct rp__hub_context *context)
{
    RP__LIST_EACH (node, &context->dropped_conns)
        RP__TRY(conn_destroy(RP__CONTAINER(node, struct rp__connection, dropped_node)));
    RP__TRY(rp_srq_destroy(context->srq));
    context->srq = NULL;
    RP__TRY(rp_cq_destroy(context->cq));
    context->cq = NULL;
    for (uint32_t slot = 0; context->filled > 0; slot++) {
        if (context->slots[slot].buffer != NULL) {
            rp_pool_put(context->pool, context->slots[slot].buffer);
            rp__context_vacate(context, slot);
        }
    }
    if (context->users > 0)
        return rp_fail(RP_ERR_BUSY, "memory of the device is still in use");
    RP__TRY(rp_pool_destroy(context->pool));
    context->pool = NULL;
    RP__TRY(rp_pd_destroy(context->pd));
    context->pd = NULL;
    RP__TRY(rp_device_close(context->device));
    rp__list_remove(&context->retired_node);
    free(context->slots);
    free(context);
    return RP_OK;
}

void rp__context_retire(struct rp__hub_context *context, const char *reason)
{
    rp_hub *hub = context->hub;
    context->retired = true;
    hub->contexts[context->index] = NULL;
    rp__hub_unwatch(hub, context->cq_fd);
    rp__list_append(&hub->retired_contexts, &context->retired_node);
    RP__LIST_EACH (node, &hub->channels) {
        rp_channel *channel = RP__CONTAINER(node, rp_channel, hub_node);
        if (channel->conn != NULL && channel->conn->context == context)
            rp__channel_lose_path(channel, reason);
    }
    rp__acceptors_leave_device(hub, context->index);
    rp__regions_leave_context(context);
}

bool rp__context_trim(struct rp__hub_context *context)
{
    rp_pool_info pool = {.size = sizeof(pool)};
    rp_pool_trim(context->pool);
    rp_pool_query(context->pool, &pool);
    return pool.buffers - pool.in_use >= POOL_CHUNK_BUFFERS;
}

bool rp__context_has_active_port(const struct rp__hub_context *context)
{
    rp_port_info port = {.size = sizeof(port)};
    for (uint32_t number = 1; rp_port_query(context->device, number, &port) == RP_OK; number++) {
        if (port.state == RP_PORT_ACTIVE)
            return true;
    }
    return false;
}

RP__COLD static void mark_broken(struct rp__hub_context *context)
{
    context->broken = true;
    rp__hub_schedule(context->hub, 0);
}

void rp__context_vacate(struct rp__hub_context *context, uint32_t slot)
{
    context->slots[slot].buffer = NULL;
    context->first_hole = RP__MIN(context->first_hole, slot);
    context->filled--;
}

RP__INLINE rp_status post_slot(struct rp__hub_context *context, uint32_t slot)
{
    const rp_recv_wr wr = {
        .id = rp__receive_id(slot), .sges = &context->slots[slot].buffer->sge, .sge_count = 1};
    context->slots[context->last_posted].successor = slot;
    context->last_posted = slot;
    const rp_status status = rp_post_srq_recv(context->srq, &wr, 1, NULL);
    if (RP__UNLIKELY(status != RP_OK))
        mark_broken(context);
    return status;
}

void rp__context_repost(struct rp__hub_context *context, uint32_t slot)
{
    if (RP__LIKELY(context->filled <= context->reserved)) {
        post_slot(context, slot);
    } else {
        rp_pool_put(context->pool, context->slots[slot].buffer);
        rp__context_vacate(context, slot);
    }
}

static rp_status fill_to(struct rp__hub_context *context, uint32_t wanted)
{
    for (; context->filled < wanted; context->first_hole++) {
        if (context->slots[context->first_hole].buffer != NULL)
            continue;
        RP__TRY(rp_pool_get(context->pool, &context->slots[context->first_hole].buffer));
        context->filled++;
        RP__TRY(post_slot(context, context->first_hole));
    }
    return RP_OK;
}

RP__INLINE void complete(struct rp__hub_context *context, const rp_wc *wc)
{
    struct rp__connection *conn = context->buckets[wc->qp_num % RP__QP_BUCKETS];
    while (conn != NULL && conn->qp_num != wc->qp_num)
        conn = conn->next_in_bucket;
    rp_channel *channel = conn != NULL ? conn->channel : NULL;
    const bool is_receive = (wc->id & RP__ID_SEND) == 0;
    const uint32_t slot = (uint32_t)(wc->id / 2);
    if (is_receive)
        rp__context_note_filled(context, slot);
    if (RP__UNLIKELY(channel == NULL || wc->status != RP_WC_SUCCESS)) {
        if (is_receive)
            rp__context_repost(context, slot);
        if (channel == NULL)
            return;
        /* Soft-RoCE says this of an interface that is going down, before its port's state does. */
        if (wc->status == RP_WC_LOC_QP_OP_ERR)
            conn->port_in_doubt_until_ns = rp__now_ns() + PORT_DOUBT_NS;
        rp__channel_lose_path(channel, rp_wc_status_text(wc->status));
        return;
    }
    if (is_receive) {
        /* A write with immediate leaves the buffer untouched: it is a frame of no bytes. */
        rp__frames_on_receive(channel, slot, wc->opcode == RP_WC_RECV ? wc->length : 0);
    } else {
        conn->completed = (uint32_t)(wc->id >> RP__ID_COUNT_SHIFT);
        if ((wc->id & RP__ID_READ) != 0)
            rp__incoming_on_read(channel);
    }
    if (RP__UNLIKELY(rp__channel_has_waiters(channel)))
        rp__channel_advance(channel);
}

bool rp__context_handle(struct rp__hub_context *context, const rp_wc *wcs, int count)
{
    context->batch = count > 0 ? RP__POLL_BATCH : 1;
    if (RP__UNLIKELY(count < 0))
        mark_broken(context);
    for (int i = 0; i < count; i++)
        complete(context, &wcs[i]);
    return count > 0;
}

bool rp__context_poll(struct rp__hub_context *context, bool arm)
{
    rp_wc wcs[RP__POLL_BATCH];
    const int count = arm ? rp_cq_wait(context->cq, wcs, RP__POLL_BATCH, 0)
                          : rp_cq_poll(context->cq, wcs, context->batch);
    return rp__context_handle(context, wcs, count);
}

static rp_status create_qp(struct rp__connection *conn)
{
    struct rp__hub_context *context = conn->context;
    /* Credits rule out receiver-not-ready. The default retries only cover a device, such as the
     * proxy, that takes in posted buffers a moment later. */
    const rp_qp_attr attr = {.size = sizeof(attr),
                             .flags = RP_QP_SINGLE_THREAD,
                             .send_cq = context->cq,
                             .srq = context->srq,
                             .context = conn,
                             .send_depth = send_depth(context->hub),
                             .max_inline = INLINE_NEEDED,
                             .tuning.ack_timeout_us = context->ack_timeout_us};
    RP__TRY(rp_qp_create(context->pd, &attr, &conn->qp));
    rp_qp_info info = {.size = sizeof(info)};
    RP__TRY(rp_qp_query(conn->qp, &info));
    if (info.max_inline < INLINE_NEEDED)
        return rp_fail(RP_ERR_UNSUPPORTED, "channels need %zu bytes of inline data; %s gives %u",
                       INLINE_NEEDED, rp_device_name(context->device), info.max_inline);
    return RP_OK;
}

static rp_status grow_cq_for(struct rp__hub_context *context, uint32_t conns)
{
    const rp_hub *hub = context->hub;
    if (rp_cq_depth(context->cq) >= conns * completion_room(hub))
        return RP_OK;
    return rp_cq_resize(context->cq,
                        RP__MIN(2 * conns, hub->attr.max_channels) * completion_room(hub));
}

rp_status rp__connection_create(struct rp__hub_context *context, rp_channel *channel,
                                struct rp__connection **conn)
{
    rp__context_reap(context);
    const uint32_t wanted = context->reserved + receive_room(context->hub);
    if (wanted > context->slot_count)
        return rp_fail(RP_ERR_LIMIT, "the hub's queues are full until an old QP has drained");
    RP__TRY(grow_cq_for(context, wanted / receive_room(context->hub)));
    RP__TRY(fill_to(context, wanted));
    struct rp__connection *created = calloc(1, sizeof(*created));
    if (created == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory for a channel's QP");
    created->context = context;
    const rp_status status = create_qp(created);
    if (status != RP_OK) {
        rp_qp_destroy(created->qp);
        free(created);
        return status;
    }
    created->channel = channel;
    created->data_wr = (rp_send_wr){.sges = &created->data_sge, .sge_count = 1};
    created->small.sge.addr = (uintptr_t)&created->small.header;
    created->small.wr = (rp_send_wr){.sges = &created->small.sge, .sge_count = 1};
    created->qp_num = rp_qp_num(created->qp);
    created->data_slots = data_slots(context->hub);
    created->next_in_bucket = context->buckets[created->qp_num % RP__QP_BUCKETS];
    context->buckets[created->qp_num % RP__QP_BUCKETS] = created;
    context->reserved = wanted;
    *conn = created;
    return RP_OK;
}

static void drain(struct rp__connection *conn, int timeout_ms)
{
    const rp_status status = rp_qp_drain(conn->qp, timeout_ms);
    conn->drained = status != RP_ERR_TIMEOUT && status != RP_ERR_AGAIN;
    if (conn->drained && status != RP_OK)
        mark_broken(conn->context);
}

static bool port_is_in_doubt(const struct rp__connection *conn)
{
    return rp__now_ns() < conn->port_in_doubt_until_ns;
}

/* While the port is down, the QP is only drained, and the connection ends when the port is back.
 * The peer could not be told sooner, and trying to can deafen Soft-RoCE's connection manager for
 * good (seen on Linux 6.1). */
void rp__connection_drop(struct rp__connection *conn, int patience_ms)
{
    conn->channel = NULL;
    if (!port_is_in_doubt(conn) && rp__context_has_active_port(conn->context))
        rp_disconnect(conn->qp);
    drain(conn, patience_ms);
    rp__list_append(&conn->context->dropped_conns, &conn->dropped_node);
    rp__hub_schedule(conn->context->hub, 0);
}

bool rp__context_reap(struct rp__hub_context *context)
{
    if (rp__list_empty(&context->dropped_conns) || !rp__context_has_active_port(context))
        return false;
    struct rp__list drained;
    rp__list_init(&drained);
    RP__LIST_EACH (node, &context->dropped_conns) {
        struct rp__connection *conn = RP__CONTAINER(node, struct rp__connection, dropped_node);
        if (!conn->drained)
            drain(conn, REDRAIN_MS);
        if (conn->drained && !port_is_in_doubt(conn)) {
            rp__list_remove(node);
            rp__list_append(&drained, node);
        }
    }
    if (rp__list_empty(&drained))
        return true;
    /* Destroying a QP may drop its completions, and with them buffers of the SRQ. */
    uint32_t batches = rp_cq_depth(context->cq);
    while (batches-- > 0 && rp__context_poll(context, false))
        continue;
    RP__LIST_EACH (node, &drained) {
        rp__list_remove(node);
        if (conn_destroy(RP__CONTAINER(node, struct rp__connection, dropped_node)) != RP_OK)
            rp__list_append(&context->dropped_conns, node);
    }
    return !rp__list_empty(&context->dropped_conns);
}
