/* Choosing the GID to send from, and the path to a peer. The table is read afresh each time,
 * because its indexes move as addresses come and go. */
#include <errno.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "config/settings.h"
#include "ib/ib.h"
#include "ib/ip.h"

#define SUBNET_PREFIX_BYTES 8
#define DEFAULT_HOP_LIMIT 64
#define OWN_NAMESPACE_MERIT 0x800U /* outweighs all of rank() */

/* From least to most useful when nothing is known about the peer. */
enum gid_kind { GID_LINK_LOCAL, GID_GLOBAL, GID_IPV4 };

static bool is_multicast(const uint8_t *gid)
{
    return gid[0] == 0xff;
}

static enum gid_kind kind_of(const uint8_t *gid)
{
    static const uint8_t mapped[IB_GID_IPV4_AT] = {[10] = 0xff, [11] = 0xff};
    /* The GID of an IPv4 group has a multicast prefix in its first two bytes. */
    const size_t from = is_multicast(gid) ? 2 : 0;
    if (memcmp(gid + from, mapped + from, IB_GID_IPV4_AT - from) == 0)
        return GID_IPV4;
    return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80 ? GID_LINK_LOCAL : GID_GLOBAL;
}

static uint32_t shared_bits(const uint8_t *a, const uint8_t *b)
{
    uint32_t bits = 0;
    while (bits < 128 && ((a[bits / 8] ^ b[bits / 8]) & 0x80U >> bits % 8) == 0)
        bits++;
    return bits;
}

/* The IP address that a RoCE GID stands for, with port 0. */
static struct sockaddr_storage address_of(const struct ibv_gid_entry *entry)
{
    const enum gid_kind kind = kind_of(entry->gid.raw);
    struct sockaddr_storage ip = {.ss_family = kind == GID_IPV4 ? AF_INET : AF_INET6};
    struct sockaddr_in6 *ipv6 = (struct sockaddr_in6 *)&ip;
    if (kind == GID_IPV4)
        memcpy(&((struct sockaddr_in *)&ip)->sin_addr, &entry->gid.raw[IB_GID_IPV4_AT],
               sizeof(in_addr_t));
    else
        memcpy(&ipv6->sin6_addr, entry->gid.raw, sizeof entry->gid.raw);
    if (kind == GID_LINK_LOCAL)
        ipv6->sin6_scope_id = entry->ndev_ifindex;
    return ip;
}

/* The table has the addresses of every network namespace, such as the host's beside a container's.
 * Interface numbers repeat between namespaces, but only an address of ours can be bound. */
static bool is_in_this_namespace(const struct ibv_gid_entry *entry)
{
    const struct sockaddr_storage ip = address_of(entry);
    int fd = rp__fd_adopt(socket(ip.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    const bool bound = fd >= 0 && bind(fd, (const struct sockaddr *)&ip, sizeof ip) == 0;
    rp__fd_close(&fd);
    return bound;
}

/* Higher is better, and 0 is useless. */
static uint32_t rank(const struct ibv_gid_entry *entry, const rp_gid *peer, const rp_gid *announced)
{
    const uint8_t *gid = entry->gid.raw;
    const bool roce = entry->gid_type != IBV_GID_TYPE_IB;
    if (roce && peer != NULL && (kind_of(gid) == GID_IPV4) != (kind_of(peer->bytes) == GID_IPV4))
        return 0;
    const bool expected = announced != NULL && memcmp(gid, announced, sizeof *announced) == 0;
    const bool routable = entry->gid_type == IBV_GID_TYPE_ROCE_V2;
    uint32_t closeness = roce ? (uint32_t)kind_of(gid) : 0;
    if (roce && peer != NULL)
        closeness =
            shared_bits(gid, peer->bytes) + (kind_of(gid) == kind_of(peer->bytes) ? 0x100 : 0);
    return 1 + closeness + (routable ? 0x200U : 0) + (expected ? 0x400U : 0);
}

static rp_status fail_no_gid(const struct ib_device *device, uint32_t port, const rp_gid *peer)
{
    const char *name = device->handle.info.name;
    const uint64_t forced = rp__setting(RP__SETTING_GID_INDEX);
    const char *family = kind_of(peer->bytes) == GID_IPV4 ? "IPv4" : "IPv6";
    if (forced != RP_SETTING_AUTO)
        return rp_fail(
            RP_ERR_UNREACHABLE,
            "port %u of %s has no %s GID at index %u, which the gid_index setting names; "
            "`rdmaproxy info` lists the GIDs",
            port, name, family, (uint32_t)forced);
    return rp_fail(RP_ERR_UNREACHABLE,
                   "port %u of %s has no usable GID; give its network interface an %s address",
                   port, name, family);
}

rp_status rp__ib_choose_gid(const struct ib_device *device, uint32_t port, const rp_gid *peer,
                            const rp_gid *announced, struct ibv_gid_entry *chosen)
{
    struct ibv_gid_entry *table = malloc(RP__MAX(device->gid_capacity, 1) * sizeof *table);
    const ssize_t count =
        table == NULL ? -ENOMEM
                      : rp__rdma._ibv_query_gid_table(device->verbs, table, device->gid_capacity, 0,
                                                      sizeof *table);
    const int error = count < 0 ? rp__ib_errno((int)count) : 0;
    const uint64_t forced = rp__setting(RP__SETTING_GID_INDEX);
    uint32_t best = 0;
    for (ssize_t i = 0; i < count; i++) {
        if (table[i].port_num != port ||
            (forced != RP_SETTING_AUTO && table[i].gid_index != forced))
            continue;
        uint32_t merit = rank(&table[i], peer, announced);
        if (merit != 0 && merit + OWN_NAMESPACE_MERIT > best &&
            table[i].gid_type != IBV_GID_TYPE_IB && is_in_this_namespace(&table[i]))
            merit += OWN_NAMESPACE_MERIT;
        if (merit > best) {
            best = merit;
            *chosen = table[i];
        }
    }
    free(table);
    if (error != 0)
        return rp__fail_errno(error, "cannot read the GID table of %s", device->handle.info.name);
    return best != 0 ? RP_OK : RP_ERR_NOT_FOUND;
}

/* Within an InfiniBand subnet the LID is enough, and the routing header would cost 40 bytes. */
static bool needs_routing_header(const struct ib_device *device, const struct ibv_port_attr *port,
                                 const rp_ah_attr *to, const rp_gid *source)
{
    static const rp_gid unknown;
    if (!rp__ib_uses_lids(device, port) || (port->flags & IBV_QPF_GRH_REQUIRED) != 0)
        return true;
    return memcmp(&to->gid, &unknown, sizeof unknown) != 0 &&
           memcmp(&to->gid, source, SUBNET_PREFIX_BYTES) != 0;
}

rp_status rp__ib_find_path(const struct ib_device *device, const rp_ah_attr *to,
                           const rp_gid *announced, struct ibv_ah_attr *path, rp_gid *source)
{
    struct ibv_port_attr port;
    struct ibv_gid_entry from = {0};
    rp_status status = rp__ib_port_attr(device, to->port, &port);
    if (status == RP_OK)
        status = rp__ib_choose_gid(device, to->port, &to->gid, announced, &from);
    if (status != RP_OK)
        return status == RP_ERR_NOT_FOUND ? fail_no_gid(device, to->port, &to->gid) : status;
    if (rp__ib_uses_lids(device, &port) && (to->lid == 0 || to->lid > UINT16_MAX))
        return rp_fail(RP_ERR_UNREACHABLE,
                       "port %u of %s is InfiniBand, and the peer's LID is %u; copy it from the "
                       "peer's endpoint, and check that a subnet manager is running",
                       to->port, device->handle.info.name, to->lid);
    memcpy(source->bytes, from.gid.raw, sizeof source->bytes);
    *path = (struct ibv_ah_attr){
        .grh = {.flow_label = to->flow_label,
                .sgid_index = (uint8_t)from.gid_index,
                .hop_limit = to->hop_limit != 0 ? (uint8_t)to->hop_limit : DEFAULT_HOP_LIMIT,
                .traffic_class = (uint8_t)to->traffic_class},
        .dlid = (uint16_t)to->lid,
        .sl = (uint8_t)to->service_level,
        .is_global = needs_routing_header(device, &port, to, source),
        .port_num = (uint8_t)to->port,
    };
    memcpy(path->grh.dgid.raw, to->gid.bytes, sizeof to->gid.bytes);
    return RP_OK;
}

bool rp__ib_own_address(const struct ib_device *device, uint32_t port,
                        const struct sockaddr_storage *peer, struct sockaddr_storage *own)
{
    const rp_gid target = rp__ib_gid_of_ip(peer);
    struct ibv_gid_entry entry = {0};
    if (rp__ib_choose_gid(device, port, &target, NULL, &entry) != RP_OK ||
        entry.gid_type == IBV_GID_TYPE_IB)
        return false;
    *own = address_of(&entry);
    return true;
}
