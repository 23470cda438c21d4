/* Opening a verbs device and describing it. */
#include <endian.h>
#include <errno.h>
#include <stdio.h>

#include "ib/ib.h"

/* The kernel's answer to a query for all GIDs must fit in 64 KiB. */
#define GIDS_PER_QUERY_MAX (UINT16_MAX / sizeof(struct ibv_gid_entry))

static uint32_t limit_of(int value)
{
    return value > 0 ? (uint32_t)value : 0;
}

/* Verbs has no capability bit for this, so ask for it once. */
static bool can_resize_cq(struct ibv_context *context)
{
    struct ibv_cq *cq = rp__rdma.ibv_create_cq(context, 1, NULL, NULL, 0);
    if (cq == NULL)
        return false;
    const bool can = rp__rdma.ibv_resize_cq(cq, cq->cqe + 1) == 0;
    rp__rdma.ibv_destroy_cq(cq);
    return can;
}

/* Nor has it one for this. A driver that takes dma-bufs gets as far as the descriptor. */
static bool can_register_dmabuf(struct ibv_context *context)
{
    struct ibv_pd *pd = rp__rdma.ibv_alloc_pd(context);
    if (pd == NULL)
        return false;
    const bool can = rp__rdma.ibv_reg_dmabuf_mr(pd, 0, 1, 0, -1, 0) == NULL && errno == EBADF;
    rp__rdma.ibv_dealloc_pd(pd);
    return can;
}

static bool can_page_on_demand(const struct ibv_odp_caps *odp)
{
    const uint32_t needed =
        IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
    return (odp->general_caps & IBV_ODP_SUPPORT) != 0 &&
           (odp->per_transport_caps.rc_odp_caps & needed) == needed;
}

static uint64_t transport_capabilities(enum ibv_transport_type transport)
{
    const uint64_t either =
        RP_CAP_RC | RP_CAP_ARM_SOLICITED | RP_CAP_REMOTE_REGISTERED | RP_CAP_SOURCE_ADDRESS;
    if (transport == IBV_TRANSPORT_IB)
        return either | RP__CAPS_FULL_RC | RP_CAP_IMMEDIATE | RP_CAP_UD | RP_CAP_EXACT |
               RP_CAP_CONNECT_FOR;
    if (transport == IBV_TRANSPORT_IWARP)
        return either;
    return RP_CAP_IMMEDIATE | RP_CAP_UD | RP_CAP_ARM_SOLICITED;
}

static uint64_t capabilities(const struct ib_device *device, const struct ib_provider *provider,
                             const struct ibv_device_attr_ex *extended)
{
    const struct ibv_device_attr *attr = &extended->orig_attr;
    uint64_t caps = transport_capabilities(device->verbs->device->transport_type);
    if ((caps & RP_CAP_UD) != 0 && attr->max_mcast_grp > 0)
        caps |= RP_CAP_MULTICAST;
    if (attr->atomic_cap != IBV_ATOMIC_NONE)
        caps |= RP_CAP_ATOMIC;
    /* A bind is not among the requests that a queue keeps in order to flush them itself. */
    const uint32_t windows = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if ((attr->device_cap_flags & windows) == windows && (caps & RP_CAP_EXACT) != 0 &&
        (device->quirks & IB_LOSES_LATE_SENDS) == 0)
        caps |= RP_CAP_WINDOWS;
    if (attr->max_srq > 0)
        caps |= RP_CAP_SRQ;
    if (can_page_on_demand(&extended->odp_caps))
        caps |= RP_CAP_ON_DEMAND;
    if ((provider->lacks & RP_CAP_CQ_RESIZE) == 0 && can_resize_cq(device->verbs))
        caps |= RP_CAP_CQ_RESIZE;
    /* A provider that copies with the CPU would crash on a GPU's memory, or on an imported region
     * that the daemon unmaps while a client's receive still names it. */
    if ((device->quirks & IB_COPIES_IN_POLL) == 0)
        caps |= RP_CAP_MR_IMPORT | RP_CAP_IOVA |
                (can_register_dmabuf(device->verbs) ? RP_CAP_DMABUF : 0);
    return (caps | provider->adds) & ~provider->lacks;
}

static void describe(struct ib_device *device, const struct ibv_device_attr *attr)
{
    rp_device_info *info = &device->handle.info;
    snprintf(info->backend, sizeof info->backend, "ib");
    snprintf(info->firmware, sizeof info->firmware, "%.63s", attr->fw_ver);
    info->port_count = attr->phys_port_cnt;
    info->guid = be64toh(attr->node_guid);
    info->vendor_id = attr->vendor_id;
    info->max_mr_size = attr->max_mr_size;
    info->max_pds = limit_of(attr->max_pd);
    info->max_mrs = RP__MIN(limit_of(attr->max_mr), RP__HANDLES_MAX);
    info->max_cqs = limit_of(attr->max_cq);
    info->max_cq_depth = limit_of(attr->max_cqe);
    info->max_qps = limit_of(attr->max_qp);
    info->max_qp_depth = limit_of(attr->max_qp_wr);
    info->max_sge = limit_of(RP__MIN(attr->max_sge, RP_MAX_SGE));
    info->max_read_sge = attr->max_sge_rd > 0 ? limit_of(attr->max_sge_rd) : info->max_sge;
    info->cq_vectors = limit_of(device->verbs->num_comp_vectors);
    info->max_srqs = limit_of(attr->max_srq);
    info->max_srq_depth = limit_of(attr->max_srq_wr);
    info->max_ahs = limit_of(attr->max_ah);
    /* One setting serves both directions, and the connection manager reserves 255. */
    const int reads = RP__MIN(attr->max_qp_rd_atom, attr->max_qp_init_rd_atom);
    info->max_reads_in_flight = limit_of(RP__MIN(reads, UINT8_MAX - 1));
}

/* Leaves the first port's attributes in `attr`. */
static rp_status survey_ports(struct ib_device *device, struct ibv_port_attr *attr)
{
    rp_device_info *info = &device->handle.info;
    info->default_port = 1;
    info->max_message_size = UINT32_MAX;
    for (uint32_t port = info->port_count; port >= 1; port--) {
        RP__TRY(rp__ib_port_attr(device, port, attr));
        if (attr->state >= IBV_PORT_ACTIVE)
            info->default_port = port;
        info->max_message_size = RP__MIN(info->max_message_size, attr->max_msg_sz);
        device->gid_capacity += limit_of(attr->gid_tbl_len);
    }
    /* Only the GIDs in use are returned, so a larger table needs no more room. */
    device->gid_capacity = RP__MIN(device->gid_capacity, (uint32_t)GIDS_PER_QUERY_MAX);
    return RP_OK;
}

/* Before Linux 5.12, fork() makes registered pages copy-on-write: the parent's next store moves it
 * to a page that the adapter does not know. libibverbs then has to hide them from children. */
static void protect_from_fork(void)
{
    if (rp__rdma.ibv_is_fork_initialized() == IBV_FORK_DISABLED && rp__rdma.ibv_fork_init() != 0)
        RP_LOG(RP_LOG_WARN, "fork() can corrupt registered memory on this kernel, and it is too "
                            "late to prevent it; start the program with RDMAV_FORK_SAFE=1");
}

static rp_status start(struct ib_device *device)
{
    rp_device_info *info = &device->handle.info;
    struct ibv_device_attr_ex attr;
    struct ibv_port_attr port = {0};
    const int result = rp__ib_query_device(device->verbs, &attr);
    if (result != 0)
        return rp__fail_errno(rp__ib_errno(result), "cannot query %s", info->name);
    describe(device, &attr.orig_attr);
    RP__TRY(survey_ports(device, &port));

    struct ibv_device *verbs = device->verbs->device;
    const struct ib_provider *provider = rp__ib_provider(verbs, &attr.orig_attr, &port);
    RP_LOG(RP_LOG_INFO, "the provider of %s is %s", info->name, provider->name);
    device->iwarp = verbs->transport_type == IBV_TRANSPORT_IWARP;
    device->quirks = provider->quirks;
    device->mlx5_create_qp = rp__ib_mlx5_create_qp(verbs);
    if (device->mlx5_create_qp != NULL)
        device->quirks &= ~(uint32_t)IB_COPIES_IN_POLL;
    device->handle.driver_judges_memory = (device->quirks & IB_COPIES_IN_POLL) == 0;
    info->caps = capabilities(device, provider, &attr);
    if (info->max_message_size == 0)
        info->max_message_size = provider->max_message_size;

    RP__TRY(rp__ib_keys_init(&device->keys));
    return rp__ib_events_start(device);
}

rp_status rp__ib_open(rp_device *handle)
{
    struct ib_device *device = ib_device(handle);
    RP__TRY(rp__ib_load_verbs());
    protect_from_fork();

    rp_status status = rp__ib_open_context(handle->info.name, &device->verbs);
    if (status != RP_OK)
        return status;
    status = start(device);
    if (status != RP_OK) {
        rp__ib_keys_destroy(&device->keys);
        rp__rdma.ibv_close_device(device->verbs);
    }
    return status;
}

void rp__ib_close(rp_device *handle)
{
    struct ib_device *device = ib_device(handle);
    rp__ib_cm_stop(device);
    rp__ib_events_stop(device);
    rp__ib_keys_destroy(&device->keys);
    rp__ib_released(handle, rp__rdma.ibv_close_device(device->verbs), "its context");
}
