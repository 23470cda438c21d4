/* Ports and their tables, which the backend reads. It keeps no state. */
#include "base/api.h"
#include "core/device.h"

rp_status rp__device_pick_port(const rp_device *device, uint32_t *port)
{
    if (*port > device->info.port_count)
        return rp_fail(RP_ERR_NOT_FOUND, "%s has no port %u; its ports are 1 to %u",
                       device->info.name, *port, device->info.port_count);
    if (*port == 0)
        *port = device->info.default_port;
    return RP_OK;
}

static rp_status enter_port(rp_device *device, uint32_t *port)
{
    RP__REQUIRE(device);
    RP__TRY(rp__device_pick_port(device, port));
    return rp__device_enter(device);
}

static rp_status query_port(rp_device *device, uint32_t port, rp_port_info *info)
{
    RP__REQUIRE(info);
    RP__TRY(enter_port(device, &port));
    rp_port_info found = {.size = sizeof(found)};
    RP__TRY(rp__device_leave(device, RP__OP(device, port_query, device, port, &found)));
    return RP__WRITE_INFO(rp_port_info, info, &found);
}

rp_status rp_port_query(rp_device *device, uint32_t port, rp_port_info *info)
{
    return RP__CONTROL(query_port(device, port, info));
}

static rp_status query_gid(rp_device *device, uint32_t port, uint32_t index, rp_gid *gid,
                           rp_gid_type *type)
{
    RP__REQUIRE(gid);
    RP__TRY(enter_port(device, &port));
    rp_gid found = {0};
    rp_gid_type found_type = RP_GID_SOFTWARE;
    const rp_status status = RP__OP(device, port_gid, device, port, index, &found, &found_type);
    RP__TRY(rp__device_leave(device, status));
    *gid = found;
    if (type != NULL)
        *type = found_type;
    return RP_OK;
}

rp_status rp_port_gid(rp_device *device, uint32_t port, uint32_t index, rp_gid *gid,
                      rp_gid_type *type)
{
    return RP__CONTROL(query_gid(device, port, index, gid, type));
}

static rp_status query_pkey(rp_device *device, uint32_t port, uint32_t index, uint16_t *pkey)
{
    RP__REQUIRE(pkey);
    RP__TRY(enter_port(device, &port));
    uint16_t found = 0;
    RP__TRY(rp__device_leave(device, RP__OP(device, port_pkey, device, port, index, &found)));
    *pkey = found;
    return RP_OK;
}

rp_status rp_port_pkey(rp_device *device, uint32_t port, uint32_t index, uint16_t *pkey)
{
    return RP__CONTROL(query_pkey(device, port, index, pkey));
}
