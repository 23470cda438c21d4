/* Opening and describing a software device, its keys, and what faults do to the whole of one. */
#include <endian.h>
#include <stdio.h>
#include <sys/sysinfo.h>

#include "base/mutex.h"
#include "config/settings.h"
#include "soft/ops.h"

#define DEFAULT_PKEY 0xffff
#define HANDSHAKE_WAIT_NS (500 * RP__NS_PER_MS)
#define FIRST_PAUSE_NS (50 * RP__NS_PER_US)

/* Pages appear only when touched, so without this limit an impossible size would fail much later.
 */
static uint64_t machine_memory(void)
{
    struct sysinfo machine;
    return sysinfo(&machine) == 0
               ? ((uint64_t)machine.totalram + machine.totalswap) * machine.mem_unit
               : UINT64_C(1) << 40;
}

static void describe(struct soft_device *device, uint32_t max_mrs)
{
    rp_device_info *info = &device->base.info;
    snprintf(info->backend, sizeof info->backend, "%s", device->link->name);
    snprintf(info->firmware, sizeof info->firmware, "rdmaproxy %s", rp_version());
    memcpy(&info->guid, device->gid.bytes + sizeof info->guid, sizeof info->guid);
    info->guid = be64toh(info->guid);
    info->port_count = 1;
    info->default_port = 1;
    info->caps = RP__CAPS_FULL_RC | RP_CAP_IOVA | RP_CAP_IMMEDIATE | RP_CAP_ATOMIC | RP_CAP_SRQ |
                 RP_CAP_UD | RP_CAP_CQ_RESIZE | RP_CAP_REMOTE_REGISTERED | RP_CAP_FAULTS |
                 RP_CAP_MR_IMPORT | RP_CAP_CONNECT_FOR | RP_CAP_WINDOWS |
                 (device->link->groups != NULL ? RP_CAP_MULTICAST : 0);
    info->max_mr_size = machine_memory();
    info->max_message_size = 1U << 31;
    info->max_pds = 1U << 20;
    info->max_mrs = max_mrs;
    info->max_cqs = SOFT_MAX_GROUPS / 4 * 3;
    info->max_srqs = SOFT_MAX_GROUPS / 4;
    info->max_cq_depth = 1U << 22;
    info->max_qps = SOFT_MAX_QPS;
    info->max_qp_depth = 1U << 15;
    info->max_srq_depth = 1U << 20;
    info->max_sge = RP_MAX_SGE;
    info->max_read_sge = RP_MAX_SGE;
    info->max_ahs = 1U << 20;
    info->max_reads_in_flight = 16;
}

rp_status rp__soft_open(struct soft_device *device, uint32_t max_mrs)
{
    device->any_user = rp__setting(RP__SETTING_SHM_ANY_USER) != 0;
    device->stall_timeout_ns = rp__setting(RP__SETTING_STALL_TIMEOUT);
    rp__handles_init(&device->qps, SOFT_MAX_QPS, SOFT_QP_GENERATION_BITS);
    rp__mutex_init(&device->window_mutex);
    rp__list_init(&device->peers);
    rp__list_init(&device->multicast_groups);
    rp__list_init(&device->ahs_to_redial);

    rp_status status = rp__soft_groups_open(device);
    if (status == RP_OK)
        status = rp__soft_keys_open(device, max_mrs);
    if (status == RP_OK)
        status = device->link->probe(&device->node);
    if (status == RP_OK)
        status = rp__regions_init(&device->regions);
    if (status == RP_OK)
        status = rp__soft_peers_open(device);
    if (status == RP_OK)
        describe(device, max_mrs);
    return status;
}

void rp__soft_close(struct soft_device *device)
{
    rp__soft_peers_close(device, "the device was closed");
    rp__timer_stop(&device->redial_timer);
    rp__soft_groups_close(device);
    rp__soft_windows_close(device);
    rp__regions_destroy(&device->regions);
    rp__soft_keys_close(device);
    rp__handles_destroy(&device->qps);
}

rp_status rp__soft_port_query(rp_device *base, uint32_t port, rp_port_info *info)
{
    (void)port;
    const struct soft_device *device = (struct soft_device *)base;
    info->state = device->impairment.port_down ? RP_PORT_DOWN : RP_PORT_ACTIVE;
    info->link_layer = device->link->layer;
    info->mtu = SOFT_MTU;
    info->gid_count = 1;
    info->pkey_count = 1;
    info->lid = device->lid;
    return RP_OK;
}

static rp_status only_first(const rp_device *base, const char *table, uint32_t index)
{
    return index == 0 ? RP_OK
                      : rp_fail(RP_ERR_NOT_FOUND, "%s has no %s at index %u: it has only one",
                                base->info.name, table, index);
}

rp_status rp__soft_port_gid(rp_device *base, uint32_t port, uint32_t index, rp_gid *gid,
                            rp_gid_type *type)
{
    (void)port;
    if (index == 0) {
        *gid = ((struct soft_device *)base)->gid;
        *type = RP_GID_SOFTWARE;
    }
    return only_first(base, "GID", index);
}

rp_status rp__soft_port_pkey(rp_device *base, uint32_t port, uint32_t index, uint16_t *pkey)
{
    (void)port;
    if (index == 0)
        *pkey = DEFAULT_PKEY;
    return only_first(base, "P_Key", index);
}

/* A datagram completes as soon as it is queued, so one that waited for a handshake would be lost if
 * the program then ended. An adapter's driver waits here too, for the neighbour's address. */
static void await_handshake(struct soft_device *device, const struct soft_ah *ah)
{
    const uint64_t deadline_ns = rp__now_ns() + HANDSHAKE_WAIT_NS;
    for (uint64_t pause_ns = FIRST_PAUSE_NS; rp__now_ns() < deadline_ns; pause_ns += pause_ns / 4) {
        const struct soft_peer *peer = ah->peer;
        if (peer == NULL || peer->state == SOFT_PEER_READY)
            return;
        rp__device_unlock(&device->base);
        rp__pause(pause_ns);
        rp__device_relock(&device->base);
    }
}

rp_status rp__soft_ah_open(rp_ah *base)
{
    struct soft_device *device = soft_device_of(&base->object);
    rp__soft_gid_from_lid(device, base->attr.lid, &base->attr.gid);
    const rp_status status = rp__soft_ah_create(base);
    if (status == RP_OK && device->link->network != NULL)
        await_handshake(device, (struct soft_ah *)base);
    return status;
}

rp_status rp__soft_key_add(rp_mr *mr, uint32_t shared_as)
{
    struct soft_device *device = soft_device_of(&mr->object);
    const rp_status status = rp__soft_key_take(device, &mr->object, &mr->lkey);
    if (status == RP_ERR_LIMIT)
        return rp_fail(status, "cannot register memory: the device has %u regions, the limit",
                       device->base.info.max_mrs);
    mr->rkey = mr->lkey;
    if (status == RP_OK)
        rp__regions_add(&device->regions, mr, shared_as);
    return status;
}

void rp__soft_key_revoke(struct soft_device *device, uint32_t key)
{
    rp__regions_remove(&device->regions, key);
    rp__soft_quiesce(device);
}

static void delay_completions(rp_device *base, uint64_t delay_ns)
{
    RP__LIST_EACH (node, &base->objects[RP__KIND_CQ]) {
        struct soft_cq *cq = RP__CONTAINER(node, struct soft_cq, queue.base.object.node);
        const struct soft_hold held = soft_visit(cq->member.group);
        rp__swcq_set_delay(&cq->queue, delay_ns);
        soft_unlock(held);
    }
}

void rp__soft_impair(rp_device *base, const struct rp__impairment *impairment)
{
    ((struct soft_device *)base)->impairment = *impairment;
    delay_completions(base, impairment->completion_delay_ns);
    RP__LIST_EACH (node, &base->objects[RP__KIND_QP]) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, base.object.node);
        const struct soft_hold held = soft_visit(qp->member.group);
        rp__soft_qp_catch_up(qp);
        rp__soft_qp_impair(qp);
        rp__soft_progress_qp(qp);
        soft_unlock(held);
    }
}

void rp__soft_unplug(rp_device *base)
{
    RP__LIST_EACH (node, &base->objects[RP__KIND_QP]) {
        struct soft_qp *qp = RP__CONTAINER(node, struct soft_qp, base.object.node);
        const struct soft_hold held = soft_visit(qp->member.group);
        rp__soft_qp_catch_up(qp);
        if (soft_qp_state(qp) != RP_QP_RESET)
            rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR);
        soft_unlock(held);
    }
    RP__LIST_EACH (node, &base->objects[RP__KIND_LISTENER])
        rp__soft_unlisten(RP__CONTAINER(node, rp_listener, object.node));
    rp__soft_peers_close((struct soft_device *)base, "the device was removed");
    delay_completions(base, 0);
    RP__LIST_EACH (node, &base->objects[RP__KIND_CQ]) {
        struct soft_cq *cq = RP__CONTAINER(node, struct soft_cq, queue.base.object.node);
        const struct soft_hold held = soft_visit(cq->member.group);
        rp__swcq_signal(&cq->queue, true);
        soft_unlock(held);
    }
}
