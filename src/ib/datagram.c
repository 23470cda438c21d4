/* Address handles and multicast. */
#include <endian.h>
#include <errno.h>
#include <netinet/ip.h>
#include <string.h>

#include "ib/ib.h"
#include "ib/ip.h"

#define IPV4_HEADER_AT (RP_GRH_SIZE - sizeof(struct iphdr))
#define IPV4_WITHOUT_OPTIONS 0x45
#define FLOW_LABEL_MASK 0xfffffU

rp_status rp__ib_make_ah(const rp_pd *pd, const rp_ah_attr *to, struct ibv_ah **ah)
{
    const struct ib_device *device = ib_device_of(&pd->object);
    struct ibv_ah_attr path;
    rp_gid source;
    RP__TRY(rp__ib_find_path(device, to, NULL, &path, &source));
    *ah = rp__rdma.ibv_create_ah(ib_pd(pd)->verbs, &path);
    if (*ah != NULL)
        return RP_OK;
    const int error = rp__ib_errno(-1);
    if (rp__ib_means_no_route(error))
        return rp__ib_fail_no_route(&device->handle, "cannot create an address handle");
    return rp__fail_errno(error, "cannot create an address handle on %s", device->handle.info.name);
}

/* On RoCE the kernel waits for the peer's Ethernet address. */
rp_status rp__ib_ah_create(rp_ah *ah)
{
    struct ibv_ah *verbs = NULL;
    rp__device_unlock(ah->object.device);
    const rp_status status = rp__ib_make_ah(ah->pd, &ah->attr, &verbs);
    rp__device_relock(ah->object.device);
    ib_ah(ah)->verbs = verbs;
    return status;
}

void rp__ib_ah_destroy(rp_ah *ah)
{
    rp__ib_released(ah->object.device, rp__rdma.ibv_destroy_ah(ib_ah(ah)->verbs),
                    "an address handle");
}

static bool checksum_holds(const uint8_t *header)
{
    uint32_t sum = 0;
    for (size_t i = 0; i < sizeof(struct iphdr); i += 2)
        sum += (uint32_t)header[i] << 8 | header[i + 1];
    return sum % UINT16_MAX == 0;
}

/* RoCE over IPv4 fills only the last 20 bytes. The rest may be left over from an IPv6 header. */
static bool holds_ipv4(const uint8_t *grh)
{
    return grh[IPV4_HEADER_AT] == IPV4_WITHOUT_OPTIONS &&
           (grh[0] >> 4 != 6 || checksum_holds(grh + IPV4_HEADER_AT));
}

rp_status rp__ib_ah_reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                               rp_ah_attr *attr)
{
    struct ibv_port_attr port;
    RP__TRY(rp__ib_port_attr(ib_device(device), attr->port, &port));
    const bool ethernet = !rp__ib_uses_lids(ib_device(device), &port);
    if (!ethernet) {
        attr->lid = wc->source_lid;
        attr->service_level = wc->service_level;
    }
    if ((wc->flags & RP_WC_HAS_GRH) == 0 && (device->info.caps & RP_CAP_RC) == 0)
        return rp_fail(RP_ERR_UNSUPPORTED,
                       "cannot reply: %s does not give a datagram's source; have the sender put "
                       "its endpoint in the message",
                       device->info.name);
    if ((wc->flags & RP_WC_HAS_GRH) == 0)
        return ethernet ? rp_fail(RP_ERR_INVALID, "cannot reply: the completion has no routing "
                                                  "header, so it is not that of a datagram")
                        : RP_OK;
    if (ethernet && holds_ipv4(grh)) {
        attr->gid = rp__ib_gid_of_ipv4(grh + IPV4_HEADER_AT + offsetof(struct iphdr, saddr));
        attr->traffic_class = grh[IPV4_HEADER_AT + offsetof(struct iphdr, tos)];
        return RP_OK;
    }
    struct ibv_grh header;
    memcpy(&header, grh, sizeof header);
    const uint32_t first_word = be32toh(header.version_tclass_flow);
    memcpy(attr->gid.bytes, header.sgid.raw, sizeof attr->gid.bytes);
    attr->traffic_class = first_word >> 20 & UINT8_MAX;
    attr->flow_label = first_word & FLOW_LABEL_MASK;
    return RP_OK;
}

static union ibv_gid verbs_gid(const rp_gid *gid)
{
    union ibv_gid converted;
    memcpy(converted.raw, gid->bytes, sizeof converted.raw);
    return converted;
}

rp_status rp__ib_multicast_attach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    const union ibv_gid gid = verbs_gid(group);
    const int error = rp__ib_errno(rp__rdma.ibv_attach_mcast(ib_qp(qp)->verbs, &gid, lid));
    const char *name = qp->object.device->info.name;
    if (error == ENOMEM)
        return rp_fail(RP_ERR_LIMIT,
                       "cannot attach QP %u to a group: %s has no room for more "
                       "groups, or for more QPs in this one",
                       qp->local.qp_num, name);
    if (error != 0)
        return rp__fail_errno(error, "cannot attach QP %u to the group with LID %#x on %s",
                              qp->local.qp_num, lid, name);
    return RP_OK;
}

void rp__ib_multicast_detach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    const union ibv_gid gid = verbs_gid(group);
    rp__ib_released(qp->object.device, rp__rdma.ibv_detach_mcast(ib_qp(qp)->verbs, &gid, lid),
                    "a multicast group");
}
