/* Ports and their GID and P_Key tables. */
#include <endian.h>
#include <errno.h>
#include <string.h>

#include "ib/ib.h"

_Static_assert((int)RP_PORT_DOWN == IBV_PORT_DOWN && (int)RP_PORT_INIT == IBV_PORT_INIT &&
                   (int)RP_PORT_ARMED == IBV_PORT_ARMED && (int)RP_PORT_ACTIVE == IBV_PORT_ACTIVE,
               "port states are numbered as in verbs");

static rp_status query_port(const struct ib_device *device, uint32_t port,
                            struct ibv_port_attr *attr, uint32_t *speed)
{
    const int result = rp__ib_query_port(device->verbs, port, attr, speed);
    if (result != 0)
        return rp__fail_errno(rp__ib_errno(result), "cannot query port %u of %s", port,
                              device->handle.info.name);
    return RP_OK;
}

rp_status rp__ib_port_attr(const struct ib_device *device, uint32_t port,
                           struct ibv_port_attr *attr)
{
    return query_port(device, port, attr, NULL);
}

/* The oldest InfiniBand drivers leave the link layer unspecified, and so does EFA's. */
bool rp__ib_uses_lids(const struct ib_device *device, const struct ibv_port_attr *port)
{
    return device->verbs->device->transport_type == IBV_TRANSPORT_IB &&
           port->link_layer != IBV_LINK_LAYER_ETHERNET;
}

static rp_port_state port_state(enum ibv_port_state state)
{
    if (state == IBV_PORT_NOP)
        return RP_PORT_DOWN;
    return (rp_port_state)RP__MIN(state, IBV_PORT_ACTIVE);
}

rp_status rp__ib_port_query(rp_device *device, uint32_t port, rp_port_info *info)
{
    struct ibv_port_attr attr;
    uint32_t speed = 0;
    RP__TRY(query_port(ib_device(device), port, &attr, &speed));
    info->state = port_state(attr.state);
    info->link_layer =
        rp__ib_uses_lids(ib_device(device), &attr) ? RP_LINK_INFINIBAND : RP_LINK_ETHERNET;
    info->mtu = rp__ib_mtu_bytes(attr.active_mtu);
    info->speed_mbps = rp__ib_speed_mbps(attr.active_width, speed);
    info->gid_count = (uint32_t)attr.gid_tbl_len;
    info->pkey_count = attr.pkey_tbl_len;
    info->lid = attr.lid;
    return RP_OK;
}

static rp_gid_type gid_type(uint32_t type)
{
    if (type == IBV_GID_TYPE_ROCE_V2)
        return RP_GID_ROCE_V2;
    return type == IBV_GID_TYPE_ROCE_V1 ? RP_GID_ROCE_V1 : RP_GID_INFINIBAND;
}

rp_status rp__ib_port_gid(rp_device *device, uint32_t port, uint32_t index, rp_gid *gid,
                          rp_gid_type *type)
{
    struct ibv_gid_entry entry;
    const int result =
        rp__rdma._ibv_query_gid_ex(ib_device(device)->verbs, port, index, &entry, 0, sizeof entry);
    const int error = rp__ib_errno(result);
    if (error == ENODATA || error == EINVAL)
        return rp_fail(RP_ERR_NOT_FOUND, "port %u of %s has no GID at index %u", port,
                       device->info.name, index);
    if (error != 0)
        return rp__fail_errno(error, "cannot read GID %u of port %u of %s", index, port,
                              device->info.name);
    memcpy(gid->bytes, entry.gid.raw, sizeof gid->bytes);
    if (type != NULL)
        *type = ib_device(device)->iwarp ? RP_GID_IWARP : gid_type(entry.gid_type);
    return RP_OK;
}

rp_status rp__ib_port_pkey(rp_device *device, uint32_t port, uint32_t index, uint16_t *pkey)
{
    struct ibv_port_attr attr;
    const rp_status status = rp__ib_port_attr(ib_device(device), port, &attr);
    if (status != RP_OK)
        return status;
    if (index >= attr.pkey_tbl_len)
        return rp_fail(RP_ERR_NOT_FOUND,
                       "port %u of %s has no P_Key at index %u: its table holds %u", port,
                       device->info.name, index, attr.pkey_tbl_len);
    __be16 value = 0;
    const int result =
        rp__rdma.ibv_query_pkey(ib_device(device)->verbs, (uint8_t)port, (int)index, &value);
    if (result != 0)
        return rp__fail_errno(rp__ib_errno(result), "cannot read P_Key %u of port %u of %s", index,
                              port, device->info.name);
    *pkey = be16toh(value);
    return RP_OK;
}
