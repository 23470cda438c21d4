#include "query.h"

#include <endian.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PHYSICAL_LINK_UP 5
#define PHYSICAL_POLLING 2
#define WIDTH_1X 1
#define WIDTH_4X 2
#define NO_VENDOR 0xffffff    /* as Soft-RoCE reports it */
#define MULTICAST_GROUPS 1024 /* the library states no limit; programs size tables by this */

/* Private to rdma-core, but ibv_devinfo and pyverbs call it. Its type is 1 for RoCE v2, else 0. */
int ibv_query_gid_type(struct ibv_context *handle, uint8_t port, unsigned index, unsigned *type);

enum ibv_mtu layer_mtu_code(uint32_t bytes)
{
    enum ibv_mtu code = IBV_MTU_4096;
    while (code > IBV_MTU_256 && layer_mtu_bytes(code) > bytes)
        code--;
    return code;
}

uint32_t layer_mtu_bytes(enum ibv_mtu code)
{
    return 128U << code;
}

static int as_int(uint32_t limit)
{
    return (int)RP__MIN(limit, INT_MAX);
}

static struct ibv_device_attr describe(const struct layer_device *device)
{
    const rp_device_info *info = &device->info;
    const bool multicast = (info->caps & RP_CAP_MULTICAST) != 0;
    const bool windows = (info->caps & RP_CAP_WINDOWS) != 0;
    const int reads = (int)RP__MIN(info->max_reads_in_flight, UINT8_MAX);
    rp_port_info port = {.size = sizeof(port)};
    rp_port_query(device->rp, 0, &port);
    struct ibv_device_attr attr = {
        .node_guid = htobe64(info->guid),
        .sys_image_guid = htobe64(info->guid),
        .max_mr_size = info->max_mr_size,
        .page_size_cap = ~((uint64_t)sysconf(_SC_PAGESIZE) - 1) & UINT32_MAX,
        .vendor_id = NO_VENDOR,
        .max_qp = as_int(info->max_qps),
        .max_qp_wr = as_int(info->max_qp_depth),
        .device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |
                            (windows ? IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B : 0) |
                            ((info->caps & RP_CAP_RNR_RETRY) != 0 ? IBV_DEVICE_RC_RNR_NAK_GEN : 0),
        .max_sge = as_int(info->max_sge),
        .max_sge_rd = as_int(info->max_read_sge),
        .max_cq = as_int(info->max_cqs),
        .max_cqe = as_int(info->max_cq_depth),
        .max_mr = as_int(info->max_mrs),
        .max_pd = as_int(info->max_pds),
        .max_qp_rd_atom = reads,
        .max_qp_init_rd_atom = reads,
        .max_res_rd_atom = (int)RP__MIN((uint64_t)reads * info->max_qps, INT_MAX),
        .atomic_cap = (info->caps & RP_CAP_ATOMIC) != 0 ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
        .max_mw = windows ? as_int(info->max_mrs) : 0,
        .max_mcast_grp = multicast ? MULTICAST_GROUPS : 0,
        .max_mcast_qp_attach = multicast ? MULTICAST_GROUPS : 0,
        .max_total_mcast_qp_attach = multicast ? MULTICAST_GROUPS : 0,
        .max_ah = as_int(info->max_ahs),
        .max_srq = as_int(info->max_srqs),
        .max_srq_wr = as_int(info->max_srq_depth),
        .max_srq_sge = info->max_srqs != 0 ? as_int(info->max_sge) : 0,
        .max_pkeys = (uint16_t)port.pkey_count,
        .phys_port_cnt = 1,
    };
    snprintf(attr.fw_ver, sizeof(attr.fw_ver), "%s", rp_version());
    return attr;
}

int ibv_query_device(struct ibv_context *context_handle, struct ibv_device_attr *attr)
{
    const struct layer_context *context = LAYER_FIND(layer_context, context_handle, LAYER_CONTEXT);
    if (context == NULL || attr == NULL)
        return errno = EINVAL;
    *attr = describe(context->device);
    return 0;
}

int layer_query_device_ex(struct ibv_context *handle, const struct ibv_query_device_ex_input *input,
                          struct ibv_device_attr_ex *attr, size_t size)
{
    struct ibv_device_attr_ex whole = {.phys_port_cnt_ex = 1};
    if ((input != NULL && input->comp_mask != 0) || attr == NULL ||
        size < sizeof(whole.orig_attr) || ibv_query_device(handle, &whole.orig_attr) != 0)
        return errno = EINVAL;
    whole.device_cap_flags_ex = whole.orig_attr.device_cap_flags;
    memset(attr, 0, size);
    memcpy(attr, &whole, RP__MIN(size, sizeof(whole)));
    return 0;
}

static rp_device *device_with_port(struct ibv_context *handle, uint32_t port)
{
    const struct layer_context *context = LAYER_FIND(layer_context, handle, LAYER_CONTEXT);
    if (context != NULL && port != LAYER_PORT)
        layer_refuse(EINVAL, LAYER_DEVICE_NAME " has no port %u; its only port is 1", port);
    return context != NULL && port == LAYER_PORT ? context->device->rp : NULL;
}

/* Verbs gives a speed as a width and a lane's rate. A link with no nominal speed shows 100 Gb/s. */
static void describe_speed(uint32_t mbps, struct ibv_port_attr *attr)
{
    static const struct {
        uint32_t lane_mbps;
        uint8_t code;
    } rates[] = {{100000, 128}, {50000, 64}, {25000, 32}, {14000, 16},
                 {10000, 4},    {5000, 2},   {0, 1}};
    const uint32_t total = mbps != 0 ? mbps : 100000;
    const uint32_t lanes = total >= 10000 ? 4 : 1;
    size_t i = 0;
    while (rates[i].lane_mbps * lanes > total)
        i++;
    attr->active_width = lanes == 4 ? WIDTH_4X : WIDTH_1X;
    attr->active_speed = rates[i].code;
}

/* A port without a LID calls itself Ethernet, since programs then exchange GIDs. */
int layer_query_port(struct ibv_context *handle, uint8_t port, struct ibv_port_attr *attr,
                     size_t size)
{
    rp_device *device = device_with_port(handle, port);
    rp_port_info info = {.size = sizeof(info)};
    if (device == NULL || attr == NULL)
        return errno = EINVAL;
    const rp_status status = rp_port_query(device, 0, &info);
    if (status != RP_OK)
        return layer_failed(status);
    const bool infiniband = info.lid != 0 || info.link_layer == RP_LINK_INFINIBAND;
    struct ibv_port_attr whole = {
        .state = (enum ibv_port_state)info.state,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = layer_mtu_code(info.mtu),
        .gid_tbl_len = as_int(info.gid_count + 1),
        .port_cap_flags = IBV_PORT_CM_SUP,
        .max_msg_sz = layer_context_of(handle)->device->info.max_message_size,
        .pkey_tbl_len = (uint16_t)info.pkey_count,
        .lid = (uint16_t)info.lid,
        .max_vl_num = 1,
        .phys_state = info.state == RP_PORT_DOWN ? PHYSICAL_POLLING : PHYSICAL_LINK_UP,
        .link_layer = infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
        .flags = infiniband ? 0 : IBV_QPF_GRH_REQUIRED,
    };
    describe_speed(info.speed_mbps, &whole);
    memset(attr, 0, size);
    memcpy(attr, &whole, RP__MIN(size, sizeof(whole)));
    return 0;
}

/* Programs that call this directly have the structure as it was before it gained `flags`. */
int(ibv_query_port)(struct ibv_context *context_handle, uint8_t port,
                    struct _compat_ibv_port_attr *attr)
{
    return layer_query_port(context_handle, port, (struct ibv_port_attr *)attr,
                            offsetof(struct ibv_port_attr, flags));
}

int _ibv_query_gid_ex(struct ibv_context *context_handle, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    rp_device *device = device_with_port(context_handle, port);
    rp_port_info info = {.size = sizeof(info)};
    rp_gid gid;
    rp_gid_type type;
    if (device == NULL || entry == NULL || flags != 0 || size < sizeof(*entry) ||
        rp_port_query(device, 0, &info) != RP_OK || index > info.gid_count)
        return errno = EINVAL;
    /* An adapter's table has unused entries, so this one ends in one for programs to meet. */
    if (index == info.gid_count)
        return ENODATA;
    const rp_status status = rp_port_gid(device, 0, index, &gid, &type);
    if (status != RP_OK)
        return status == RP_ERR_NOT_FOUND ? ENODATA : layer_failed(status);
    *entry = (struct ibv_gid_entry){.gid_index = index, .port_num = port};
    memcpy(&entry->gid, &gid, sizeof(gid));
    if (type == RP_GID_ROCE_V1)
        entry->gid_type = IBV_GID_TYPE_ROCE_V1;
    else if (type == RP_GID_ROCE_V2 || (type == RP_GID_SOFTWARE && info.lid == 0))
        entry->gid_type = IBV_GID_TYPE_ROCE_V2;
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context_handle, struct ibv_gid_entry *entries,
                             size_t max, uint32_t flags, size_t size)
{
    struct ibv_port_attr port = {0};
    size_t count = 0;
    if (entries == NULL || layer_query_port(context_handle, LAYER_PORT, &port, sizeof(port)) != 0)
        return -EINVAL;
    for (uint32_t index = 0; index < (uint32_t)port.gid_tbl_len; index++) {
        struct ibv_gid_entry entry;
        const int error = _ibv_query_gid_ex(context_handle, LAYER_PORT, index, &entry, flags, size);
        if (error == ENODATA)
            continue;
        if (error != 0 || count == max)
            return error != 0 ? -error : -EINVAL;
        memcpy((char *)entries + count++ * size, &entry, sizeof(entry));
    }
    return (ssize_t)count;
}

/* To the older calls, a hole in the table is a GID of zeros. */
static int query_entry(struct ibv_context *handle, uint8_t port, uint32_t index,
                       struct ibv_gid_entry *entry)
{
    *entry = (struct ibv_gid_entry){0};
    const int error = _ibv_query_gid_ex(handle, port, index, entry, 0, sizeof(*entry));
    return layer_minus_one(error == ENODATA ? 0 : error);
}

int ibv_query_gid(struct ibv_context *context_handle, uint8_t port, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry;
    if (gid == NULL || query_entry(context_handle, port, (uint32_t)index, &entry) != 0)
        return layer_minus_one(EINVAL);
    *gid = entry.gid;
    return 0;
}

int ibv_query_gid_type(struct ibv_context *handle, uint8_t port, unsigned index, unsigned *type)
{
    struct ibv_gid_entry entry;
    if (type == NULL || query_entry(handle, port, index, &entry) != 0)
        return layer_minus_one(EINVAL);
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return 0;
}

int ibv_query_pkey(struct ibv_context *context_handle, uint8_t port, int index, __be16 *pkey)
{
    rp_device *device = device_with_port(context_handle, port);
    uint16_t value = 0;
    if (device == NULL || pkey == NULL)
        return layer_minus_one(EINVAL);
    const int error = layer_result(rp_port_pkey(device, 0, (uint32_t)index, &value));
    *pkey = htobe16(value);
    return layer_minus_one(error);
}

int ibv_get_pkey_index(struct ibv_context *context_handle, uint8_t port, __be16 pkey)
{
    __be16 found;
    for (int index = 0; ibv_query_pkey(context_handle, port, index, &found) == 0; index++) {
        if (found == pkey)
            return index;
    }
    return -1;
}
