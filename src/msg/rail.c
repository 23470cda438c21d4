#include "msg/rail.h"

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

static rp_status check_device(struct rp__rail *rail)
{
    rp_hub *hub = rail->hub;
    rp_device_info info = {.size = sizeof(info)};
    RP__TRY(rp_device_query(rail->device, &info));
    if ((info.caps & RP_CAP_SRQ) == 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "channels need a shared receive queue, which %s lacks",
                       info.name);
    rail->lends_registered = (info.caps & RP_CAP_REMOTE_REGISTERED) != 0;
    rp_port_info port = {.size = sizeof(port)};
    rail->is_software = rp_port_query(rail->device, 0, &port) == RP_OK &&
                        (port.link_layer == RP_LINK_SHM || port.link_layer == RP_LINK_SCIF);
    /* Where nothing is lost or held up on the way, no answer means that the far end is down. */
    if (rail->is_software)
        rail->ack_timeout_us = LOSSLESS_ACK_TIMEOUT_US;
    /* There the CPU writes the CQ, and in a long one each entry is a cache miss. */
    rail->cq_grows = rail->is_software && (info.caps & RP_CAP_CQ_RESIZE) != 0;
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

static rp_status create_queues(struct rp__rail *rail)
{
    rp_hub *hub = rail->hub;
    const uint32_t channels = hub->attr.max_channels;
    rail->slot_count = channels * receive_room(hub);
    const rp_cq_attr cq = {.size = sizeof(cq),
                           .flags = RP_CQ_SINGLE_THREAD,
                           .depth = (rail->cq_grows ? 1 : channels) * completion_room(hub),
                           .context = rail};
    const rp_srq_attr srq = {.size = sizeof(srq), .depth = rail->slot_count, .context = rail};
    /* Besides its slots, a channel may hold a window from an earlier link, and two to send. */
    const rp_pool_attr pool = {.size = sizeof(pool),
                               .buffer_size = sizeof(struct rp__header) + RP_HUB_FRAME_SIZE,
                               .chunk_buffers = POOL_CHUNK_BUFFERS,
                               .max_buffers = 4 * rail->slot_count};
    RP__TRY(rp_pd_create(rail->device, &rail->pd));
    RP__TRY(rp_cq_create(rail->device, &cq, &rail->cq));
    RP__TRY(rp_srq_create(rail->pd, &srq, &rail->srq));
    RP__TRY(rp_pool_create(rail->pd, &pool, &rail->pool));
    rail->slots = calloc(rail->slot_count, sizeof(*rail->slots));
    if (rail->slots == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory to track %u buffers", rail->slot_count);
    rail->cq_fd = rp_cq_fd(rail->cq);
    return rail->cq_fd < 0 ? (rp_status)rail->cq_fd : rp__hub_watch(hub, rail->cq_fd, RP__WAKE_CQ);
}

rp_status rp__rail_open(rp_hub *hub, uint32_t index)
{
    char *name = hub->devices.names[index];
    struct rp__rail *rail = calloc(1, sizeof(*rail));
    if (rail == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory for a device of a hub");
    rail->hub = hub;
    rail->index = index;
    rail->batch = 1;
    rp__list_init(&rail->dropped_links);
    const rp_device_attr attr = {
        .size = sizeof(attr), .events = hub->device_events, .context = rail};
    rp_status status = rp_device_open(name[0] != '\0' ? name : NULL, &attr, &rail->device);
    if (status == RP_OK)
        status = check_device(rail);
    if (status == RP_OK)
        status = create_queues(rail);
    if (status != RP_OK) {
        const struct rp__saved_error cause = rp__save_error();
        rp__rail_close(rail);
        return rp_fail(status, "%s", cause.text);
    }
    if (name[0] == '\0')
        snprintf(name, RP_NAME_MAX, "%s", rp_device_name(rail->device));
    hub->rails[index] = rail;
    return RP_OK;
}

static rp_status link_destroy(struct rp__link *link)
{
    struct rp__rail *rail = link->rail;
    RP__TRY(rp_qp_destroy(link->qp));
    struct rp__link **place = &rail->buckets[link->qp_num % RP__LINK_BUCKETS];
    while (*place != link)
        place = &(*place)->next_in_bucket;
    *place = link->next_in_bucket;
    rail->reserved -= receive_room(rail->hub);
    rp__list_remove(&link->dropped_node);
    free(link);
    return RP_OK;
}

rp_status rp__rail_close(struct rp__rail *rail)
{
    RP__LIST_EACH (node, &rail->dropped_links)
        RP__TRY(link_destroy(RP__CONTAINER(node, struct rp__link, dropped_node)));
    RP__TRY(rp_srq_destroy(rail->srq));
    rail->srq = NULL;
    RP__TRY(rp_cq_destroy(rail->cq));
    rail->cq = NULL;
    for (uint32_t slot = 0; rail->filled > 0; slot++) {
        if (rail->slots[slot].buffer != NULL) {
            rp_pool_put(rail->pool, rail->slots[slot].buffer);
            rp__rail_vacate(rail, slot);
        }
    }
    if (rail->users > 0)
        return rp_fail(RP_ERR_BUSY, "memory of the device is still in use");
    RP__TRY(rp_pool_destroy(rail->pool));
    rail->pool = NULL;
    RP__TRY(rp_pd_destroy(rail->pd));
    rail->pd = NULL;
    RP__TRY(rp_device_close(rail->device));
    rp__list_remove(&rail->retired_node);
    free(rail->slots);
    free(rail);
    return RP_OK;
}

void rp__rail_retire(struct rp__rail *rail, const char *reason)
{
    rp_hub *hub = rail->hub;
    rail->retired = true;
    hub->rails[rail->index] = NULL;
    rp__hub_unwatch(hub, rail->cq_fd);
    rp__list_append(&hub->retired_rails, &rail->retired_node);
    RP__LIST_EACH (node, &hub->channels) {
        rp_channel *channel = RP__CONTAINER(node, rp_channel, hub_node);
        if (channel->link != NULL && channel->link->rail == rail)
            rp__channel_lose_path(channel, reason);
    }
    rp__acceptors_leave_device(hub, rail->index);
    rp__regions_leave_rail(rail);
}

bool rp__rail_trim(struct rp__rail *rail)
{
    rp_pool_info pool = {.size = sizeof(pool)};
    rp_pool_trim(rail->pool);
    rp_pool_query(rail->pool, &pool);
    return pool.buffers - pool.in_use >= POOL_CHUNK_BUFFERS;
}

bool rp__rail_has_active_port(const struct rp__rail *rail)
{
    rp_port_info port = {.size = sizeof(port)};
    for (uint32_t number = 1; rp_port_query(rail->device, number, &port) == RP_OK; number++) {
        if (port.state == RP_PORT_ACTIVE)
            return true;
    }
    return false;
}

RP__COLD static void mark_broken(struct rp__rail *rail)
{
    rail->broken = true;
    rp__hub_schedule(rail->hub, 0);
}

void rp__rail_vacate(struct rp__rail *rail, uint32_t slot)
{
    rail->slots[slot].buffer = NULL;
    rail->first_hole = RP__MIN(rail->first_hole, slot);
    rail->filled--;
}

RP__INLINE rp_status post_slot(struct rp__rail *rail, uint32_t slot)
{
    const rp_recv_wr wr = {
        .id = rp__receive_id(slot), .sges = &rail->slots[slot].buffer->sge, .sge_count = 1};
    rail->slots[rail->last_posted].successor = slot;
    rail->last_posted = slot;
    const rp_status status = rp_post_srq_recv(rail->srq, &wr, 1, NULL);
    if (RP__UNLIKELY(status != RP_OK))
        mark_broken(rail);
    return status;
}

void rp__rail_repost(struct rp__rail *rail, uint32_t slot)
{
    if (RP__LIKELY(rail->filled <= rail->reserved)) {
        post_slot(rail, slot);
    } else {
        rp_pool_put(rail->pool, rail->slots[slot].buffer);
        rp__rail_vacate(rail, slot);
    }
}

static rp_status fill_to(struct rp__rail *rail, uint32_t wanted)
{
    for (; rail->filled < wanted; rail->first_hole++) {
        if (rail->slots[rail->first_hole].buffer != NULL)
            continue;
        RP__TRY(rp_pool_get(rail->pool, &rail->slots[rail->first_hole].buffer));
        rail->filled++;
        RP__TRY(post_slot(rail, rail->first_hole));
    }
    return RP_OK;
}

RP__INLINE void complete(struct rp__rail *rail, const rp_wc *wc)
{
    struct rp__link *link = rail->buckets[wc->qp_num % RP__LINK_BUCKETS];
    while (link != NULL && link->qp_num != wc->qp_num)
        link = link->next_in_bucket;
    rp_channel *channel = link != NULL ? link->channel : NULL;
    const bool is_receive = (wc->id & RP__ID_SEND) == 0;
    const uint32_t slot = (uint32_t)(wc->id / 2);
    if (is_receive)
        rp__rail_note_filled(rail, slot);
    if (RP__UNLIKELY(channel == NULL || wc->status != RP_WC_SUCCESS)) {
        if (is_receive)
            rp__rail_repost(rail, slot);
        if (channel == NULL)
            return;
        /* Soft-RoCE says this of an interface that is going down, before its port's state does. */
        if (wc->status == RP_WC_LOC_QP_OP_ERR)
            link->port_in_doubt_until_ns = rp__now_ns() + PORT_DOUBT_NS;
        rp__channel_lose_path(channel, rp_wc_status_text(wc->status));
        return;
    }
    if (is_receive) {
        /* A write with immediate leaves the buffer untouched: it is a frame of no bytes. */
        rp__frames_on_receive(channel, slot, wc->opcode == RP_WC_RECV ? wc->length : 0);
    } else {
        link->completed = (uint32_t)(wc->id >> RP__ID_COUNT_SHIFT);
        if ((wc->id & RP__ID_READ) != 0)
            rp__incoming_on_read(channel);
    }
    if (RP__UNLIKELY(rp__channel_has_waiters(channel)))
        rp__channel_advance(channel);
}

bool rp__rail_handle(struct rp__rail *rail, const rp_wc *wcs, int count)
{
    rail->batch = count > 0 ? RP__POLL_BATCH : 1;
    if (RP__UNLIKELY(count < 0))
        mark_broken(rail);
    for (int i = 0; i < count; i++)
        complete(rail, &wcs[i]);
    return count > 0;
}

bool rp__rail_poll(struct rp__rail *rail, bool arm)
{
    rp_wc wcs[RP__POLL_BATCH];
    const int count =
        arm ? rp_cq_wait(rail->cq, wcs, RP__POLL_BATCH, 0) : rp_cq_poll(rail->cq, wcs, rail->batch);
    return rp__rail_handle(rail, wcs, count);
}

static rp_status create_qp(struct rp__link *link)
{
    struct rp__rail *rail = link->rail;
    /* Credits rule out receiver-not-ready. The default retries only cover a device, such as the
     * proxy, that takes in posted buffers a moment later. */
    const rp_qp_attr attr = {.size = sizeof(attr),
                             .flags = RP_QP_SINGLE_THREAD,
                             .send_cq = rail->cq,
                             .srq = rail->srq,
                             .context = link,
                             .send_depth = send_depth(rail->hub),
                             .max_inline = INLINE_NEEDED,
                             .tuning.ack_timeout_us = rail->ack_timeout_us};
    RP__TRY(rp_qp_create(rail->pd, &attr, &link->qp));
    rp_qp_info info = {.size = sizeof(info)};
    RP__TRY(rp_qp_query(link->qp, &info));
    if (info.max_inline < INLINE_NEEDED)
        return rp_fail(RP_ERR_UNSUPPORTED, "channels need %zu bytes of inline data; %s gives %u",
                       INLINE_NEEDED, rp_device_name(rail->device), info.max_inline);
    return RP_OK;
}

static rp_status grow_cq_for(struct rp__rail *rail, uint32_t links)
{
    const rp_hub *hub = rail->hub;
    if (rp_cq_depth(rail->cq) >= links * completion_room(hub))
        return RP_OK;
    return rp_cq_resize(rail->cq,
                        RP__MIN(2 * links, hub->attr.max_channels) * completion_room(hub));
}

rp_status rp__link_create(struct rp__rail *rail, rp_channel *channel, struct rp__link **link)
{
    rp__rail_reap(rail);
    const uint32_t wanted = rail->reserved + receive_room(rail->hub);
    if (wanted > rail->slot_count)
        return rp_fail(RP_ERR_LIMIT, "the hub's queues are full until an old QP has drained");
    RP__TRY(grow_cq_for(rail, wanted / receive_room(rail->hub)));
    RP__TRY(fill_to(rail, wanted));
    struct rp__link *created = calloc(1, sizeof(*created));
    if (created == NULL)
        return rp_fail(RP_ERR_NO_MEMORY, "no memory for a channel's QP");
    created->rail = rail;
    const rp_status status = create_qp(created);
    if (status != RP_OK) {
        rp_qp_destroy(created->qp);
        free(created);
        return status;
    }
    created->channel = channel;
    created->data_wr = (rp_send_wr){.sges = &created->data_sge, .sge_count = 1};
    created->express.sge.addr = (uintptr_t)&created->express.header;
    created->express.wr = (rp_send_wr){.sges = &created->express.sge, .sge_count = 1};
    created->qp_num = rp_qp_num(created->qp);
    created->data_slots = data_slots(rail->hub);
    created->next_in_bucket = rail->buckets[created->qp_num % RP__LINK_BUCKETS];
    rail->buckets[created->qp_num % RP__LINK_BUCKETS] = created;
    rail->reserved = wanted;
    *link = created;
    return RP_OK;
}

static void drain(struct rp__link *link, int timeout_ms)
{
    const rp_status status = rp_qp_drain(link->qp, timeout_ms);
    link->drained = status != RP_ERR_TIMEOUT && status != RP_ERR_AGAIN;
    if (link->drained && status != RP_OK)
        mark_broken(link->rail);
}

static bool port_is_in_doubt(const struct rp__link *link)
{
    return rp__now_ns() < link->port_in_doubt_until_ns;
}

/* While the port is down, the QP is only drained, and the connection ends when the port is back.
 * The peer could not be told sooner, and trying to can deafen Soft-RoCE's connection manager for
 * good (seen on Linux 6.1). */
void rp__link_drop(struct rp__link *link, int patience_ms)
{
    link->channel = NULL;
    if (!port_is_in_doubt(link) && rp__rail_has_active_port(link->rail))
        rp_disconnect(link->qp);
    drain(link, patience_ms);
    rp__list_append(&link->rail->dropped_links, &link->dropped_node);
    rp__hub_schedule(link->rail->hub, 0);
}

bool rp__rail_reap(struct rp__rail *rail)
{
    if (rp__list_empty(&rail->dropped_links) || !rp__rail_has_active_port(rail))
        return false;
    struct rp__list drained;
    rp__list_init(&drained);
    RP__LIST_EACH (node, &rail->dropped_links) {
        struct rp__link *link = RP__CONTAINER(node, struct rp__link, dropped_node);
        if (!link->drained)
            drain(link, REDRAIN_MS);
        if (link->drained && !port_is_in_doubt(link)) {
            rp__list_remove(node);
            rp__list_append(&drained, node);
        }
    }
    if (rp__list_empty(&drained))
        return true;
    /* Destroying a QP may drop its completions, and with them buffers of the SRQ. */
    uint32_t batches = rp_cq_depth(rail->cq);
    while (batches-- > 0 && rp__rail_poll(rail, false))
        continue;
    RP__LIST_EACH (node, &drained) {
        rp__list_remove(node);
        if (link_destroy(RP__CONTAINER(node, struct rp__link, dropped_node)) != RP_OK)
            rp__list_append(&rail->dropped_links, node);
    }
    return !rp__list_empty(&rail->dropped_links);
}
