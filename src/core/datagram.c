/* Address handles and multicast. Owns each QP's list of groups, under the device's mutex. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/api.h"
#include "core/device.h"
#include "core/qp.h"

#define DEFAULT_HOP_LIMIT 64
#define MULTICAST_PREFIX 0xff

struct membership {
    struct rp__list node;
    rp_gid group;
    uint16_t lid;
};

static rp_status pick_port(const rp_device *device, uint32_t *port)
{
    RP__TRY(rp__device_check_cap(device, RP_CAP_UD));
    if (rp__device_pick_port(device, port) != RP_OK)
        return rp_fail(RP_ERR_INVALID, "cannot create an address handle: %s", rp_last_error());
    return RP_OK;
}

static rp_status check_route(const rp_ah_attr *attr)
{
    const struct {
        const char *name;
        uint32_t value;
        uint32_t most;
    } fields[] = {
        {"lid", attr->lid, UINT16_MAX},
        {"service_level", attr->service_level, RP__SERVICE_LEVEL_MAX},
        {"traffic_class", attr->traffic_class, UINT8_MAX},
        {"hop_limit", attr->hop_limit, UINT8_MAX},
        {"flow_label", attr->flow_label, RP__FLOW_LABEL_MAX},
    };
    for (size_t i = 0; i < RP__COUNT(fields); i++) {
        if (fields[i].value > fields[i].most)
            return rp_fail(RP_ERR_INVALID, "cannot create an address handle: %s is %u; use 0 to %u",
                           fields[i].name, fields[i].value, fields[i].most);
    }
    return RP_OK;
}

static rp_status start_handle(struct rp__object *object)
{
    return RP__OP_IF_ANY(object->device, ah_create, RP__HANDLE(object, rp_ah));
}

static rp_status add_handle(rp_pd *pd, const rp_ah_attr *attr, rp_ah **ah)
{
    rp_ah model = {
        .object = {.device = pd->object.device, .kind = RP__KIND_AH}, .pd = pd, .attr = *attr};
    if (attr->hop_limit == 0)
        model.attr.hop_limit = DEFAULT_HOP_LIMIT;
    struct rp__object *made = NULL;
    RP__TRY(rp__object_create(&model.object, start_handle, &made));
    *ah = RP__HANDLE(made, rp_ah);
    return RP_OK;
}

static rp_status create_handle(rp_pd *pd, const rp_ah_attr *attr, rp_ah **ah)
{
    RP__REQUIRE(pd);
    RP__REQUIRE(attr);
    RP__REQUIRE(ah);
    rp_device *device = pd->object.device;
    rp_ah_attr wanted;
    RP__TRY(RP__READ_ATTR(rp_ah_attr, &wanted, attr, 0));
    RP__TRY(pick_port(device, &wanted.port));
    RP__TRY(check_route(&wanted));
    return add_handle(pd, &wanted, ah);
}

rp_status rp_ah_create(rp_pd *pd, const rp_ah_attr *attr, rp_ah **ah)
{
    return RP__CONTROL(create_handle(pd, attr, ah));
}

static rp_status create_reply(rp_pd *pd, const rp_wc *wc, const uint8_t *grh, uint32_t port,
                              rp_ah **ah)
{
    RP__REQUIRE(pd);
    RP__REQUIRE(wc);
    RP__REQUIRE(grh);
    RP__REQUIRE(ah);
    rp_device *device = pd->object.device;
    rp_ah_attr attr = {.size = sizeof(attr), .port = port};
    RP__TRY(pick_port(device, &attr.port));
    if (wc->status != RP_WC_SUCCESS || wc->opcode != RP_WC_RECV)
        return rp_fail(RP_ERR_INVALID, "cannot create an address handle: the completion is not "
                                       "that of a successful receive");
    RP__TRY(rp__device_enter(device));
    RP__TRY(rp__device_leave(device, device->ops->ah_reply_attr(device, wc, grh, &attr)));
    return add_handle(pd, &attr, ah);
}

rp_status rp_ah_create_reply(rp_pd *pd, const rp_wc *wc, const uint8_t grh[RP_GRH_SIZE],
                             uint32_t port, rp_ah **ah)
{
    return RP__CONTROL(create_reply(pd, wc, grh, port, ah));
}

static rp_status query_handle(const rp_ah *ah, rp_ah_attr *attr)
{
    RP__REQUIRE(ah);
    RP__REQUIRE(attr);
    return RP__WRITE_INFO(rp_ah_attr, attr, &ah->attr);
}

rp_status rp_ah_query(const rp_ah *ah, rp_ah_attr *attr)
{
    return RP__CONTROL(query_handle(ah, attr));
}

static rp_status destroy_handle(struct rp__object *object)
{
    RP__VOID_OP_IF_ANY(object->device, ah_destroy, RP__HANDLE(object, rp_ah));
    return RP_OK;
}

rp_status rp_ah_destroy(rp_ah *ah)
{
    return RP__CONTROL(ah == NULL ? RP_OK : rp__object_destroy(&ah->object, destroy_handle));
}

static struct membership *find_membership(rp_qp *qp, const rp_gid *group)
{
    RP__LIST_EACH (node, &qp->core.groups) {
        struct membership *membership = RP__CONTAINER(node, struct membership, node);
        if (memcmp(&membership->group, group, sizeof(*group)) == 0)
            return membership;
    }
    return NULL;
}

static rp_status join(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    struct membership *membership = find_membership(qp, group);
    if (membership != NULL && membership->lid != lid)
        return rp_fail(RP_ERR_INVALID,
                       "cannot attach QP %u with LID %u: it is in that group with LID %u",
                       qp->core.number, lid, membership->lid);
    if (membership != NULL)
        return RP_OK;
    membership = malloc(sizeof(*membership));
    if (membership == NULL)
        return rp__fail_errno(ENOMEM, "cannot attach QP %u to a group", qp->core.number);
    *membership = (struct membership){.group = *group, .lid = lid};
    const rp_status status = qp->object.device->ops->multicast_attach(qp, group, lid);
    if (status == RP_OK)
        rp__list_append(&qp->core.groups, &membership->node);
    else
        free(membership);
    return status;
}

static rp_status attach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(group);
    RP__TRY(rp__device_check_cap(qp->object.device, RP_CAP_MULTICAST));
    if (qp->attr.type != RP_QP_UD || group->bytes[0] != MULTICAST_PREFIX)
        return rp_fail(RP_ERR_INVALID, "cannot attach QP %u: %s", qp->core.number,
                       qp->attr.type != RP_QP_UD ? "only a UD QP can join a group"
                                                 : "a group's GID must start with 0xff");
    RP__TRY(rp__qp_enter(qp));
    return rp__qp_leave(qp, join(qp, group, lid));
}

rp_status rp_multicast_attach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    return RP__CONTROL(attach(qp, group, lid));
}

static rp_status leave(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    struct membership *membership = find_membership(qp, group);
    if (membership == NULL || membership->lid != lid)
        return rp_fail(RP_ERR_NOT_FOUND, "cannot detach QP %u: it is not in that group with LID %u",
                       qp->core.number, lid);
    RP__VOID_OP_IF_ANY(qp->object.device, multicast_detach, qp, group, lid);
    rp__list_remove(&membership->node);
    free(membership);
    return RP_OK;
}

static rp_status detach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(group);
    RP__TRY(rp__qp_enter_any(qp));
    return rp__qp_leave(qp, leave(qp, group, lid));
}

rp_status rp_multicast_detach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    return RP__CONTROL(detach(qp, group, lid));
}
