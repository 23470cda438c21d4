/* The devices `shm` and `scif`: the verbs model on the mapped transport. This file has the tables
 * that join the two, and owns the regions' entries in the control block, under the device's mutex.
 */
#include "soft/backend.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/sparse.h"
#include "config/settings.h"
#include "soft/mapped/attach.h"
#include "soft/mapped/control.h"
#include "soft/mapped/delegate.h"
#include "soft/mapped/doorbell.h"
#include "soft/mapped/receive.h"
#include "soft/mapped/send.h"
#include "soft/mapped/ud.h"
#include "soft/ops.h"

#define QP_TABLE_SIZE (SOFT_MAX_QPS * sizeof(struct mapped_qp *))
#define SHM_SUFFIX_DIGITS_MAX 3
/* Enough for the largest write on a busy machine. A peer that takes longer is not running. */
#define WRITE_WAIT_NS (3 * RP__NS_PER_S)
#define WRITE_PAUSE_NS (20 * RP__NS_PER_US)
#define PAUSES_PER_STOP_CHECK 16U
#define RELEASE_PERIOD_NS (50 * RP__NS_PER_MS)

/* The memory and key of a destroyed region, kept from reuse while a peer is still writing there. */
struct held_region {
    struct rp__list node;
    struct mapped_block block;
    uint32_t key;
};

struct mapped_mr {
    rp_mr base;
    struct mapped_block block; /* with no segment for registered memory */
};

static struct mapped_device *device_of(const struct rp__object *object)
{
    return (struct mapped_device *)object->device;
}

/* Waits, with the device's mutex released, until `writer(device, subject)` is null. False if that
 * peer is stopped, or takes too long. */
static bool await_write(struct mapped_device *device,
                        const struct soft_peer *(*writer)(const struct mapped_device *, uint32_t),
                        uint32_t subject)
{
    const struct soft_peer *peer = writer(device, subject);
    if (peer == NULL)
        return true;
    struct rp__countdown limit;
    rp__countdown_start(&limit, RP__MIN(WRITE_WAIT_NS, device->soft.stall_timeout_ns),
                        rp__now_ns());
    for (uint32_t pauses = 1; peer != NULL; pauses++, peer = writer(device, subject)) {
        if (rp__countdown_expired(&limit, rp__now_ns()) ||
            (pauses % PAUSES_PER_STOP_CHECK == 0 && rp__soft_peer_is_stopped(peer)))
            return false;
        rp__device_unlock(&device->soft.base);
        rp__pause(WRITE_PAUSE_NS);
        rp__device_relock(&device->soft.base);
    }
    return true;
}

/* ---- Regions ---- */

/* Frees the region's block if it fails. */
static rp_status mr_register(rp_mr *base)
{
    const struct mapped_block block = ((struct mapped_mr *)base)->block;
    struct mapped_device *device = device_of(&base->object);
    const uint32_t segment = block.segment != NULL ? block.segment->id : MAPPED_NO_SEGMENT;
    const rp_status status = rp__soft_key_add(base, segment);
    if (status != RP_OK) {
        rp__mapped_free(device, block);
        return status;
    }
    struct mapped_key *entry = &device->control->keys[rp__key_index(base->rkey)];
    const bool writable = (base->access & (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_ATOMIC)) != 0;
    /* Release, so that a reader of the entry's last key that sees a new field finds that key gone.
     */
    atomic_store_explicit(&entry->has_more_writers, writable && !device->memory->coherent,
                          memory_order_release);
    for (size_t i = 0; i < MAPPED_KEY_WRITERS; i++)
        atomic_store_explicit(&entry->writers[i], 0, memory_order_release);
    atomic_store_explicit(&entry->pd, base->pd->object.id, memory_order_release);
    atomic_store_explicit(&entry->access, base->access, memory_order_release);
    atomic_store_explicit(&entry->segment, segment, memory_order_release);
    atomic_store_explicit(&entry->addr, base->addr, memory_order_release);
    atomic_store_explicit(&entry->length, base->length, memory_order_release);
    atomic_store_explicit(&entry->offset,
                          block.segment != NULL ? block.offset : (uintptr_t)base->data,
                          memory_order_release);
    atomic_store_explicit(&entry->key, base->rkey, memory_order_release);
    return RP_OK;
}

static rp_status mr_alloc(rp_mr *base)
{
    struct mapped_mr *mr = (struct mapped_mr *)base;
    struct mapped_device *device = device_of(&base->object);
    rp_status status = rp__mapped_alloc(device, base->length, &mr->block);
    if (status != RP_OK)
        return status;
    base->data = mapped_block_data(mr->block);
    base->addr = (uintptr_t)base->data;
    /* Both of these may fault in the whole region. */
    rp__device_unlock(&device->soft.base);
    status = rp__segment_mark_used(base->data, mapped_block_size(mr->block));
    if (status == RP_OK && base->length >= RP__HUGE_PAGE &&
        rp__setting(RP__SETTING_SHM_HUGE_PAGES) != 0)
        rp__segment_make_huge(base->data, base->length);
    rp__device_relock(&device->soft.base);
    if (status == RP_OK)
        return mr_register(base);
    rp__mapped_free(device, mr->block);
    return status;
}

static rp_status mr_import(rp_mr *base, int fd)
{
    struct mapped_mr *mr = (struct mapped_mr *)base;
    struct mapped_device *device = device_of(&base->object);
    /* Without descriptor passing, peers reach it as they do registered memory. */
    if (!device->memory->coherent)
        return mr_register(base);
    const rp_status status =
        rp__mapped_import(device, fd, base->file_offset, base->length, &mr->block);
    return status == RP_OK ? mr_register(base) : status;
}

static void release_regions(struct rp__timer *timer)
{
    struct mapped_device *device = RP__CONTAINER(timer, struct mapped_device, release_timer);
    RP__LIST_EACH (node, &device->held_regions) {
        struct held_region *held = RP__CONTAINER(node, struct held_region, node);
        if (rp__mapped_key_writer(device, held->key) != NULL)
            continue;
        rp__mapped_free(device, held->block);
        rp__soft_key_free(&device->soft, held->key);
        rp__list_remove(node);
        free(held);
    }
    if (!rp__list_empty(&device->held_regions))
        rp__timer_start(device->soft.base.loop, timer, RELEASE_PERIOD_NS);
}

/* Memory of our own need not be waited for, since nobody else will see what lands there. False if
 * the region is another kind, or there is no memory to remember it with. */
static bool hold_region(struct mapped_device *device, const struct mapped_mr *mr)
{
    struct held_region *held = mr->base.origin == RP__MR_ALLOCATED ? malloc(sizeof *held) : NULL;
    if (held == NULL)
        return false;
    *held = (struct held_region){.block = mr->block, .key = mr->base.rkey};
    rp__list_append(&device->held_regions, &held->node);
    if (!rp__timer_pending(&device->release_timer))
        rp__timer_start(device->soft.base.loop, &device->release_timer, 0);
    return true;
}

static rp_status mr_destroy(rp_mr *base)
{
    const struct mapped_mr *mr = (struct mapped_mr *)base;
    struct mapped_device *device = device_of(&base->object);
    atomic_store(&device->control->keys[rp__key_index(base->rkey)].key, 0);
    rp__soft_key_revoke(&device->soft, base->lkey);
    if (rp__mapped_key_writer(device, base->rkey) != NULL) {
        if (hold_region(device, mr))
            return RP_OK;
        if (!await_write(device, rp__mapped_key_writer, base->rkey))
            return rp_fail(RP_ERR_BUSY,
                           "cannot deregister %s at %p: a peer is stopped in the middle of a copy; "
                           "keep the memory, and try again once that process has resumed or ended",
                           rp__size_text(base->length).text, (void *)base->data);
    }
    if (base->origin == RP__MR_ALLOCATED) {
        rp__device_unlock(&device->soft.base);
        rp__mapped_clear(device, mr->block);
        rp__device_relock(&device->soft.base);
    }
    rp__mapped_free_cleared(device, mr->block);
    rp__soft_key_free(&device->soft, base->lkey);
    return RP_OK;
}

/* ---- Queues ---- */

static rp_status cq_create(rp_cq *base)
{
    base->poll = rp__mapped_poll;
    return rp__soft_cq_create(base);
}

static rp_status qp_create(rp_qp *base)
{
    struct mapped_qp *qp = (struct mapped_qp *)base;
    base->post_send =
        base->attr.type == RP_QP_UD ? rp__mapped_post_datagrams : rp__mapped_post_send;
    rp__list_init(&qp->offers);
    rp__list_init(&qp->datagrams.inbound);
    rp__list_init(&qp->datagrams.outbound);
    const rp_status status = rp__soft_qp_create(base);
    if (status == RP_OK)
        rp__mapped_set_doorbell(device_of(&base->object), base->local.qp_num, qp);
    return status;
}

/* Follows a reset, after which no write of the peer's should land any more. */
static void await_ring(struct mapped_qp *qp)
{
    if (!await_write(mapped_device_of(qp->soft.device), rp__mapped_ring_writer, qp->ring_id))
        RP_LOG(RP_LOG_WARN, "QP %#x: a stopped peer is in the middle of a copy",
               qp->soft.base.local.qp_num);
}

static rp_status qp_modify(rp_qp *base, struct rp__transition *transition)
{
    /* Datagrams that have arrived meet the state that they arrived in. */
    struct mapped_qp *qp = (struct mapped_qp *)base;
    if (qp->datagrams.inbound_count != 0) {
        const struct soft_hold held = soft_visit(qp->soft.member.group);
        rp__soft_progress_qp(&qp->soft);
        soft_unlock(held);
    }
    const rp_status status = rp__soft_qp_modify(base, transition);
    if (transition->to == RP_QP_RESET)
        await_ring(qp);
    return status;
}

static void qp_destroy(rp_qp *base)
{
    struct mapped_qp *qp = (struct mapped_qp *)base;
    rp__mapped_set_doorbell(device_of(&base->object), base->local.qp_num, NULL);
    if (base->attr.type == RP_QP_UD)
        rp__mapped_ud_close(qp);
    rp__soft_qp_reset(&qp->soft);
    await_ring(qp);
    rp__mapped_drop_offers(qp);
    rp__soft_qp_destroy(&qp->soft);
}

static rp_status qp_drain(rp_qp *base, uint64_t deadline_ns)
{
    struct mapped_device *device = device_of(&base->object);
    for (;; rp__pause(WRITE_PAUSE_NS)) {
        rp__device_relock(&device->soft.base);
        const bool busy =
            rp__mapped_ring_writer(device, ((struct mapped_qp *)base)->ring_id) != NULL;
        rp__device_unlock(&device->soft.base);
        if (!busy)
            return RP_OK;
        if (rp__now_ns() >= deadline_ns)
            return rp_fail(RP_ERR_TIMEOUT,
                           "cannot drain QP %#x: its peer is still in the middle of a copy, and "
                           "may be stopped",
                           base->local.qp_num);
    }
}

/* ---- Peers ---- */

static void add_peer(struct soft_peer *soft)
{
    struct mapped_peer *peer = (struct mapped_peer *)soft;
    rp__mapped_open_control(soft, (struct rp__wire *)(void *)(peer + 1));
    rp__list_init(&peer->shares);
    rp__list_init(&peer->own_rings);
    rp__list_init(&peer->offers);
    rp__list_init(&peer->ud_rings);
    rp__list_init(&peer->withdrawn_ud_rings);
}

static rp_status greet(struct soft_peer *peer)
{
    const rp_status status = rp__mapped_greet(peer);
    return status != RP_OK ? status
                           : rp__mapped_share((struct mapped_peer *)peer,
                                              mapped_device_of(peer->device)->control_segment);
}

static rp_status on_handshake(struct mapped_peer *peer, const struct rp__wire_message *message)
{
    rp_status status = rp__mapped_on_control_block(peer, message);
    if (status == RP_OK)
        status = rp__soft_peer_ready(&peer->soft);
    if (status != RP_OK)
        return status;
    peer->takes_ud_rings = mapped_device_of(peer->soft.device)->memory->coherent;
    rp__mapped_meet_peer(peer);
    return RP_OK;
}

static rp_status on_message(struct soft_peer *soft, const struct rp__wire_message *message)
{
    struct mapped_peer *peer = (struct mapped_peer *)soft;
    if (soft->state != SOFT_PEER_READY)
        return on_handshake(peer, message);
    switch (message->type) {
    case MAPPED_SEGMENT:
    case MAPPED_WANT_SEGMENT:
    case MAPPED_DROP_SEGMENT: {
        const rp_status status = rp__mapped_on_segment_message(peer, message);
        if (status == RP_OK && message->type == MAPPED_SEGMENT)
            rp__mapped_resume_waiters(peer);
        return status;
    }
    case MAPPED_RING_OFFER:
    case MAPPED_RING_QUERY:
    case MAPPED_RING_ABSENT:
    case MAPPED_RING_WITHDRAW:
    case MAPPED_RING_RELEASED:
        return rp__mapped_on_ring_message(peer, message);
    case MAPPED_WAKE_UP:
        return rp__mapped_on_wake_up(peer, message);
    case MAPPED_RELAY_REQUEST:
    case MAPPED_RELAY:
        return rp__mapped_on_relay_message(peer, message);
    case MAPPED_UD_REQUEST:
    case MAPPED_UD_OFFER:
    case MAPPED_UD_START:
    case MAPPED_UD_FULL:
    case MAPPED_UD_WITHDRAW:
    case MAPPED_UD_CLOSE:
        return rp__mapped_on_ud_message(peer, message);
    case MAPPED_CAN_READ:
        peer->reaches_our_process = true;
        return message->length == 0 ? RP_OK : rp__soft_malformed(message);
    default:
        return rp__soft_malformed(message);
    }
}

static void lose_peer(struct soft_peer *peer, bool hung_up)
{
    rp__mapped_rings_lose_peer((struct mapped_peer *)peer, hung_up);
    rp__mapped_ud_lose_peer((struct mapped_peer *)peer, hung_up);
    rp__mapped_segments_lose_peer((struct mapped_peer *)peer);
}

static void prefetch(struct soft_peer *peer)
{
    rp__mapped_prefault(mapped_device_of(peer->device), MAPPED_RING_BYTES);
}

static const struct soft_transport transport = {
    .peer_size = sizeof(struct mapped_peer),
    .peer_buffer_size = sizeof(struct rp__wire),
    .open_address = rp__mapped_open_address,
    .locate = rp__mapped_locate,
    .add_peer = add_peer,
    .greet = greet,
    .send = rp__mapped_send_control,
    .on_message = on_message,
    .lose_peer = lose_peer,
    .hang_up = rp__mapped_close_control,
    .prepare = rp__mapped_prepare,
    .describe = rp__mapped_describe,
    .on_description = rp__mapped_on_description,
    .prefetch = prefetch,
    .attach = rp__mapped_attach,
    .detach = rp__mapped_detach,
    .trim = rp__mapped_trim,
    .publish = rp__mapped_publish,
    .transmit = rp__mapped_transmit,
    .doorbell = rp__mapped_doorbell,
    .receive = rp__mapped_receive,
    .fetch_acks = rp__mapped_fetch_acks,
    .stall_reason = rp__mapped_stall_reason,
    .wake_peer = rp__mapped_on_stall,
    .arm_group = rp__mapped_arm_group,
    .arm_qp = rp__mapped_arm_qp,
};

/* ---- The device ---- */

static void close_device(rp_device *base)
{
    struct mapped_device *device = (struct mapped_device *)base;
    if (device->soft.transport != NULL)
        rp__soft_close(&device->soft);
    rp__timer_stop(&device->release_timer);
    RP__LIST_EACH (node, &device->held_regions)
        free(RP__CONTAINER(node, struct held_region, node));
    rp__mapped_segments_close(device);
    rp__handles_destroy(&device->rings);
    rp__sparse_free(device->qps, QP_TABLE_SIZE);
}

static rp_status open_device(rp_device *base)
{
    struct mapped_device *device = (struct mapped_device *)base;
    const struct rp__link *link =
        base->backend == &rp__shm_backend ? &rp__shm_link : &rp__scif_link;
    device->memory = link->memory;
    base->peers_map_imports = link->memory->coherent;
    device->release_timer.fire = release_regions;
    rp__list_init(&device->held_regions);
    device->process = rp__setting(RP__SETTING_SHM_CROSS_PROCESS_COPY) != 0 ? link->process : NULL;
    rp__handles_init(&device->rings, 1U << (32 - MAPPED_RING_GENERATION_BITS),
                     MAPPED_RING_GENERATION_BITS);
    rp_status status = rp__mapped_segments_open(device);
    if (status == RP_OK) {
        device->qps = rp__sparse_alloc(QP_TABLE_SIZE);
        status = device->qps != NULL ? RP_OK : RP_ERR_NO_MEMORY;
    }
    if (status == RP_OK) {
        device->soft.transport = &transport;
        device->soft.link = link;
        device->soft.signals = device->control->groups;
        status = rp__soft_open(&device->soft, mapped_key_capacity(device->memory));
        base->info.caps |= RP_CAP_EXACT | RP_CAP_UC;
    }
    if (status != RP_OK)
        close_device(base);
    return status;
}

static const struct rp__device_ops ops = {
    SOFT_DEVICE_OPS,
    .device_size = sizeof(struct mapped_device),
    .object_size[RP__KIND_MR] = sizeof(struct mapped_mr),
    .object_size[RP__KIND_QP] = sizeof(struct mapped_qp),
    .open = open_device,
    .close = close_device,
    .mr_alloc = mr_alloc,
    .mr_register = mr_register,
    .mr_import = mr_import,
    .mr_destroy = mr_destroy,
    .cq_create = cq_create,
    .qp_create = qp_create,
    .qp_destroy = qp_destroy,
    .qp_modify = qp_modify,
    .qp_drain = qp_drain,
    .qp_count_served = rp__mapped_count_served,
};

/* ---- Its names ---- */

static int list_link(const struct rp__link *link, rp_device_entry *entries, int max)
{
    uint32_t node;
    const rp_status status = link->probe(&node);
    if (status != RP_OK)
        return status;
    if (max > 0) {
        entries[0] = (rp_device_entry){.active_ports = 1};
        snprintf(entries[0].name, sizeof entries[0].name, "%s", link->name);
        snprintf(entries[0].backend, sizeof entries[0].backend, "%s", link->name);
    }
    return 1;
}

static int list_shm(rp_device_entry *entries, int max)
{
    return list_link(&rp__shm_link, entries, max);
}

static int list_scif(rp_device_entry *entries, int max)
{
    return list_link(&rp__scif_link, entries, max);
}

/* shm1 to shm999 exist as soon as they are named. */
static bool claims_shm(const char *name)
{
    if (strncmp(name, "shm", strlen("shm")) != 0)
        return false;
    const char *suffix = name + strlen("shm");
    const size_t digits = strspn(suffix, "0123456789");
    return suffix[digits] == '\0' && digits <= SHM_SUFFIX_DIGITS_MAX && suffix[0] != '0';
}

static bool claims_scif(const char *name)
{
    return strcmp(name, "scif") == 0;
}

static rp_status route_shm(const struct rp__address *address, char device_name[RP_NAME_MAX])
{
    struct rp__address copy = *address;
    const rp_status status = rp__shm_link.look_up("shm", &copy);
    if (status == RP_OK)
        snprintf(device_name, RP_NAME_MAX, "shm");
    return status;
}

const struct rp__backend rp__shm_backend = {
    .name = "shm", .ops = &ops, .list = list_shm, .claims = claims_shm, .route = route_shm};

const struct rp__backend rp__scif_backend = {
    .name = "scif", .ops = &ops, .list = list_scif, .claims = claims_scif};
