/* Opening and describing a software device, and what faults do to the whole of one. */
#include "soft/device.h"

#include <endian.h>
#include <stdio.h>
#include <sys/sysinfo.h>

#include "base/random.h"
#include "config/settings.h"
#include "soft/backend.h"
#include "soft/cm.h"
#include "soft/datagram.h"
#include "soft/mr.h"
#include "soft/progress.h"

#define QP_TABLE_SIZE (SOFT_MAX_QPS * sizeof(struct soft_qp *))
/* Short of 255, which with the last index would make the multicast QP's number. */
#define QP_GENERATIONS 254U
#define DEFAULT_PKEY 0xffff

/* In network byte order. */
struct gid_fields {
    uint16_t prefix;
    uint16_t node;
    uint32_t nonce; /* tells apart devices that had the same port at different times */
    uint64_t port;
};

struct rp__link_address rp__soft_gid_address(const struct soft_device *device, const rp_gid *gid)
{
    struct gid_fields fields;
    memcpy(&fields, gid, sizeof fields);
    return (struct rp__link_address){.fabric = device->base.info.name,
                                     .node = be16toh(fields.node),
                                     .port = be64toh(fields.port)};
}

static rp_status open_rendezvous(struct soft_device *device)
{
    struct rp__link_address address = {
        .fabric = device->base.info.name, .node = device->node, .port = RP__LINK_PRIVATE_PORT};
    const rp_status status = rp__soft_acceptor_open(device, &address, &device->rendezvous);
    const struct gid_fields fields = {htobe16(0xfe80), htobe16((uint16_t)device->node),
                                      (uint32_t)rp__random(), htobe64(address.port)};
    memcpy(&device->gid, &fields, sizeof fields);
    return status;
}

/* Pages appear only when touched, so without this an impossible size would fail much later. */
static uint64_t machine_memory(void)
{
    struct sysinfo machine;
    return sysinfo(&machine) == 0
               ? ((uint64_t)machine.totalram + machine.totalswap) * machine.mem_unit
               : UINT64_C(1) << 40;
}

static void describe(struct soft_device *device)
{
    rp_device_info *info = &device->base.info;
    snprintf(info->backend, sizeof info->backend, "%s", device->link->name);
    snprintf(info->firmware, sizeof info->firmware, "rdmaproxy %s", rp_version());
    memcpy(&info->guid, device->gid.bytes + sizeof info->guid, sizeof info->guid);
    info->guid = be64toh(info->guid);
    info->port_count = 1;
    info->default_port = 1;
    info->caps = RP_CAP_IMMEDIATE | RP_CAP_ATOMIC | RP_CAP_SRQ | RP_CAP_UD | RP_CAP_CQ_RESIZE |
                 RP_CAP_REMOTE_REGISTERED | RP_CAP_FAULTS | RP_CAP_MR_IMPORT |
                 (device->link->groups != NULL ? RP_CAP_MULTICAST : 0);
    info->max_mr_size = machine_memory();
    info->max_message_size = SOFT_MAX_MESSAGE;
    info->max_pds = 1U << 20;
    info->max_mrs = soft_key_capacity(device->link);
    info->max_cqs = SOFT_MAX_DOMAINS / 4 * 3;
    info->max_srqs = SOFT_MAX_DOMAINS / 4;
    info->max_cq_depth = 1U << 22;
    info->max_qps = SOFT_MAX_QPS;
    info->max_qp_depth = 1U << 15;
    info->max_srq_depth = 1U << 20;
    info->max_sge = RP_MAX_SGE;
    info->max_ahs = 1U << 20;
    info->max_reads_in_flight = 16;
}

static void drop_peers(struct soft_device *device, const char *cause)
{
    rp__soft_acceptor_close(&device->rendezvous);
    while (!rp__list_empty(&device->peers))
        rp__soft_peer_drop(RP__CONTAINER(device->peers.next, struct soft_peer, node),
                           RP_ERR_DEVICE_LOST, cause);
}

static void close_device(rp_device *base)
{
    struct soft_device *device = (struct soft_device *)base;
    /* Datagrams and goodbyes that are still queued get one more chance. */
    RP__LIST_EACH (node, &device->peers)
        rp__wire_flush(&RP__CONTAINER(node, struct soft_peer, node)->wire);
    drop_peers(device, "the device was closed");
    rp__soft_tick_close(device);
    rp__soft_domains_close(device);
    rp__soft_keys_close(device);
    rp__soft_heap_close(device);
    rp__soft_ids_destroy(&device->qp_ids);
    rp__soft_table_free(device->qps, QP_TABLE_SIZE);
    pthread_mutex_destroy(&device->bell_mutex);
}

static rp_status open_qp_table(struct soft_device *device)
{
    device->qps = rp__soft_table_new(QP_TABLE_SIZE);
    return device->qps == NULL ? RP_ERR_NO_MEMORY
                               : rp__soft_ids_init(&device->qp_ids, SOFT_MAX_QPS, QP_GENERATIONS);
}

static rp_status open_device(rp_device *base)
{
    static rp_status (*const steps[])(struct soft_device *) = {
        rp__soft_heap_open, rp__soft_keys_open, rp__soft_domains_open,
        open_qp_table,      rp__soft_tick_open, open_rendezvous,
    };
    struct soft_device *device = (struct soft_device *)base;
    device->link = base->backend == &rp__shm_backend ? &rp__shm_link : &rp__scif_link;
    device->any_user = rp__setting(RP__SETTING_SHM_ANY_USER) != 0;
    device->cross_process_copy = rp__setting(RP__SETTING_SHM_CROSS_PROCESS_COPY) != 0;
    device->stall_timeout_ns = rp__setting(RP__SETTING_STALL_TIMEOUT);
    device->probe_word = rp__random();
    rp__list_init(&device->peers);
    rp__list_init(&device->groups);
    rp__list_init(&device->ticking);
    pthread_mutex_init(&device->bell_mutex, NULL);

    rp_status status = device->link->probe(&device->node);
    for (size_t i = 0; i < RP__COUNT(steps) && status == RP_OK; i++)
        status = steps[i](device);
    if (status == RP_OK)
        describe(device);
    else
        close_device(base);
    return status;
}

static rp_status port_query(rp_device *base, uint32_t port, rp_port_info *info)
{
    (void)port;
    const struct soft_device *device = (struct soft_device *)base;
    info->state = device->impairment.port_down ? RP_PORT_DOWN : RP_PORT_ACTIVE;
    info->link_layer = device->link->layer;
    info->mtu = SOFT_MTU;
    info->gid_count = 1;
    info->pkey_count = 1;
    return RP_OK;
}

static rp_status only_first(const rp_device *base, const char *table, uint32_t index)
{
    return index == 0 ? RP_OK
                      : rp_fail(RP_ERR_NOT_FOUND, "%s has no %s at index %u: it has only one",
                                base->info.name, table, index);
}

static rp_status port_gid(rp_device *base, uint32_t port, uint32_t index, rp_gid *gid,
                          rp_gid_type *type)
{
    (void)port;
    if (index == 0) {
        *gid = ((struct soft_device *)base)->gid;
        *type = RP_GID_SOFTWARE;
    }
    return only_first(base, "GID", index);
}

static rp_status port_pkey(rp_device *base, uint32_t port, uint32_t index, uint16_t *pkey)
{
    (void)port;
    if (index == 0)
        *pkey = DEFAULT_PKEY;
    return only_first(base, "P_Key", index);
}

static void impair(rp_device *base, const struct rp__impairment *impairment)
{
    struct soft_device *device = (struct soft_device *)base;
    device->impairment = *impairment;
    RP__LIST_EACH (node, &base->objects[RP__KIND_CQ]) {
        struct soft_cq *cq = RP__CONTAINER(node, struct soft_cq, base.object.node);
        const struct soft_hold held = soft_visit(cq->member.domain);
        rp__soft_cq_set_delay(cq, impairment->completion_delay_ns);
        soft_unlock(held);
    }
    RP__LIST_EACH (node, &base->objects[RP__KIND_QP]) {
        struct soft_qp *qp = soft_qp_of_object(node);
        const struct soft_hold held = soft_visit(qp->member.domain);
        rp__soft_catch_up(qp);
        rp__soft_qp_impair(qp);
        rp__soft_serve_qp(qp);
        soft_unlock(held);
    }
}

static void unplug(rp_device *base)
{
    RP__LIST_EACH (node, &base->objects[RP__KIND_QP]) {
        struct soft_qp *qp = soft_qp_of_object(node);
        const struct soft_hold held = soft_visit(qp->member.domain);
        rp__soft_catch_up(qp);
        if (soft_qp_state(qp) != RP_QP_RESET)
            rp__soft_qp_fail(qp, RP_WC_FLUSH_ERR, RP_WC_SUCCESS);
        soft_unlock(held);
    }
    RP__LIST_EACH (node, &base->objects[RP__KIND_LISTENER])
        rp__soft_unlisten(RP__CONTAINER(node, rp_listener, object.node));
    drop_peers((struct soft_device *)base, "the device was removed");
    RP__LIST_EACH (node, &base->objects[RP__KIND_CQ]) {
        struct soft_cq *cq = RP__CONTAINER(node, struct soft_cq, base.object.node);
        const struct soft_hold held = soft_visit(cq->member.domain);
        rp__soft_cq_set_delay(cq, 0);
        rp__soft_cq_signal(cq, true);
        soft_unlock(held);
    }
}

const struct rp__device_ops rp__soft_ops = {
    .device_size = sizeof(struct soft_device),
    .object_size =
        {
            [RP__KIND_MR] = sizeof(struct soft_mr),
            [RP__KIND_CQ] = sizeof(struct soft_cq),
            [RP__KIND_QP] = sizeof(struct soft_qp),
            [RP__KIND_SRQ] = sizeof(struct soft_srq),
            [RP__KIND_AH] = sizeof(struct soft_ah),
            [RP__KIND_LISTENER] = sizeof(struct soft_listener),
            [RP__KIND_REQUEST] = sizeof(struct soft_request),
        },
    .open = open_device,
    .close = close_device,
    .port_query = port_query,
    .port_gid = port_gid,
    .port_pkey = port_pkey,
    .mr_alloc = rp__soft_mr_alloc,
    .mr_register = rp__soft_mr_register,
    .mr_import = rp__soft_mr_import,
    .mr_destroy = rp__soft_mr_destroy,
    .cq_create = rp__soft_cq_create,
    .cq_destroy = rp__soft_cq_destroy,
    .cq_resize = rp__soft_cq_resize,
    .cq_open_fd = rp__soft_cq_open_fd,
    .cq_arm = rp__soft_cq_arm,
    .cq_sleep = rp__soft_cq_sleep,
    .qp_create = rp__soft_qp_create,
    .qp_destroy = rp__soft_qp_destroy,
    .qp_modify = rp__soft_qp_modify,
    .qp_refresh = rp__soft_qp_refresh,
    .qp_drain = rp__soft_qp_drain,
    .qp_backlog = rp__soft_qp_backlog,
    .srq_create = rp__soft_srq_create,
    .srq_destroy = rp__soft_srq_destroy,
    .srq_arm = rp__soft_srq_arm,
    .srq_limit = rp__soft_srq_limit,
    .ah_create = rp__soft_ah_create,
    .ah_reply_attr = rp__soft_ah_reply_attr,
    .multicast_attach = rp__soft_multicast_attach,
    .multicast_detach = rp__soft_multicast_detach,
    .resolve = rp__soft_resolve,
    .listen = rp__soft_listen,
    .unlisten = rp__soft_unlisten,
    .connect = rp__soft_connect,
    .accept = rp__soft_accept,
    .reject = rp__soft_reject,
    .disconnect = rp__soft_disconnect,
    .impair = impair,
    .cq_break = rp__soft_cq_break,
    .srq_break = rp__soft_srq_break,
    .unplug = unplug,
};
