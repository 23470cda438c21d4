/* Opening a verbs device and describing it. */
#include <endian.h>
#include <errno.h>
#include <stdio.h>

#include "ib/ib.h"

#define SOFT_ROCE_VENDOR 0xffffffU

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

static uint64_t capabilities(const struct ib_device *device, const struct ibv_device_attr *attr)
{
    uint64_t caps = RP_CAP_REMOTE_REGISTERED | RP_CAP_MR_IMPORT;
    if (!device->iwarp)
        caps |= RP_CAP_IMMEDIATE | RP_CAP_UD;
    if (!device->iwarp && attr->max_mcast_grp > 0)
        caps |= RP_CAP_MULTICAST;
    if (attr->atomic_cap != IBV_ATOMIC_NONE)
        caps |= RP_CAP_ATOMIC;
    if (attr->max_srq > 0)
        caps |= RP_CAP_SRQ;
    if (can_resize_cq(device->verbs))
        caps |= RP_CAP_CQ_RESIZE;
    return caps;
}

static void describe(struct ib_device *device, const struct ibv_device_attr *attr)
{
    rp_device_info *info = &device->handle.info;
    device->iwarp = device->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
    device->soft_roce = attr->vendor_id == SOFT_ROCE_VENDOR;
    snprintf(info->backend, sizeof info->backend, "ib");
    snprintf(info->firmware, sizeof info->firmware, "%.63s", attr->fw_ver);
    info->port_count = attr->phys_port_cnt;
    info->guid = be64toh(attr->node_guid);
    info->vendor_id = attr->vendor_id;
    info->caps = capabilities(device, attr);
    info->max_mr_size = attr->max_mr_size;
    info->max_pds = limit_of(attr->max_pd);
    info->max_mrs = limit_of(attr->max_mr);
    info->max_cqs = limit_of(attr->max_cq);
    info->max_cq_depth = limit_of(attr->max_cqe);
    info->max_qps = limit_of(attr->max_qp);
    info->max_qp_depth = limit_of(attr->max_qp_wr);
    info->max_sge = limit_of(RP__MIN(attr->max_sge, RP_MAX_SGE));
    info->max_srqs = limit_of(attr->max_srq);
    info->max_srq_depth = limit_of(attr->max_srq_wr);
    info->max_ahs = limit_of(attr->max_ah);
    /* One setting serves both directions, and the connection manager reserves 255. */
    const int reads = RP__MIN(attr->max_qp_rd_atom, attr->max_qp_init_rd_atom);
    info->max_reads_in_flight = limit_of(RP__MIN(reads, UINT8_MAX - 1));
}

static rp_status survey_ports(struct ib_device *device)
{
    rp_device_info *info = &device->handle.info;
    info->default_port = 1;
    info->max_message_size = UINT32_MAX;
    for (uint32_t port = info->port_count; port >= 1; port--) {
        struct ibv_port_attr attr;
        const rp_status status = rp__ib_port_attr(device, port, &attr);
        if (status != RP_OK)
            return status;
        if (attr.state >= IBV_PORT_ACTIVE)
            info->default_port = port;
        info->max_message_size = RP__MIN(info->max_message_size, attr.max_msg_sz);
        device->gid_capacity += limit_of(attr.gid_tbl_len);
    }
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
    struct ibv_device_attr attr;
    const int result = rp__rdma.ibv_query_device(device->verbs, &attr);
    if (result != 0)
        return rp__fail_errno(rp__ib_errno(result), "cannot query %s", device->handle.info.name);
    describe(device, &attr);
    const rp_status status = survey_ports(device);
    return status != RP_OK ? status : rp__ib_events_start(device);
}

rp_status rp__ib_open(rp_device *handle)
{
    struct ib_device *device = ib_device(handle);
    RP__TRY(rp__ib_load_verbs());
    protect_from_fork();
    rp__list_init(&device->conns);
    rp_status status = rp__ib_open_context(handle->info.name, &device->verbs);
    if (status != RP_OK)
        return status;
    status = start(device);
    if (status != RP_OK)
        rp__rdma.ibv_close_device(device->verbs);
    return status;
}

void rp__ib_close(rp_device *handle)
{
    struct ib_device *device = ib_device(handle);
    rp__ib_cm_stop(device);
    rp__ib_events_stop(device);
    rp__ib_released(handle, rp__rdma.ibv_close_device(device->verbs), "its context");
}
