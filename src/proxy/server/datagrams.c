/* Address handles and multicast. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "proxy/server/handlers.h"

/* Kept because a dead client's QP must leave its groups before it can be destroyed. */
struct membership {
    struct rp__list node;
    rp_gid gid;
    uint16_t lid;
};

rp_status rp__serve_ah_create(struct rp__session *session, struct served_object *pd,
                              const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    struct served_object *object = NULL;
    RP__TRY(rp__object_add(session, RP__PROXY_AH, 0, &reply->handle, &object));
    rp_ah_attr attr = call->ah;
    attr.size = sizeof(attr);
    return rp_ah_create(pd->pd, &attr, &object->ah);
}

rp_status rp__serve_ah_reply(struct rp__session *session, struct served_object *object,
                             const struct rp__proxy_call *call, struct rp__proxy_reply *reply)
{
    (void)object;
    rp_pd *pd = NULL;
    rp_ah *ah = NULL;
    reply->ah.size = sizeof(reply->ah);
    RP__TRY(rp__own_pd(session, &pd));
    RP__TRY(rp_ah_create_reply(pd, &call->sender.wc, call->sender.grh, call->sender.port, &ah));
    const rp_status status = rp_ah_query(ah, &reply->ah);
    rp_ah_destroy(ah);
    return status;
}

static struct membership *find_membership(const struct served_object *qp,
                                          const struct rp__proxy_call *call)
{
    RP__LIST_EACH (node, &qp->qp.groups) {
        struct membership *group = RP__CONTAINER(node, struct membership, node);
        if (group->lid == call->group.lid &&
            memcmp(&group->gid, &call->group.gid, sizeof(group->gid)) == 0)
            return group;
    }
    return NULL;
}

static void leave(struct served_object *qp, struct membership *group)
{
    rp_multicast_detach(qp->qp.real, &group->gid, group->lid);
    rp__list_remove(&group->node);
    free(group);
}

static rp_status join(struct served_object *qp, const struct rp__proxy_call *call)
{
    struct membership *group = malloc(sizeof(*group));
    if (group == NULL)
        return rp__fail_errno(ENOMEM, "the daemon cannot join a group");
    *group = (struct membership){.gid = call->group.gid, .lid = call->group.lid};
    const rp_status status = rp_multicast_attach(qp->qp.real, &group->gid, group->lid);
    if (status == RP_OK)
        rp__list_append(&qp->qp.groups, &group->node);
    else
        free(group);
    return status;
}

/* A software device keeps a socket for each group. */
rp_status rp__serve_multicast_attach(struct rp__session *session, struct served_object *qp,
                                     const struct rp__proxy_call *call,
                                     struct rp__proxy_reply *reply)
{
    (void)reply;
    if (find_membership(qp, call) != NULL)
        return RP_OK;
    const uint64_t groups = qp->cost[RP__PROXY_DESCRIPTORS];
    rp_status status = rp__recharge(session, qp, RP__PROXY_DESCRIPTORS, groups + 1);
    if (status == RP_OK)
        status = join(qp, call);
    if (status != RP_OK)
        rp__recharge(session, qp, RP__PROXY_DESCRIPTORS, groups);
    return status;
}

rp_status rp__serve_multicast_detach(struct rp__session *session, struct served_object *qp,
                                     const struct rp__proxy_call *call,
                                     struct rp__proxy_reply *reply)
{
    (void)reply;
    struct membership *group = find_membership(qp, call);
    if (group == NULL)
        return rp_fail(RP_ERR_NOT_FOUND, "the QP is not in that group");
    leave(qp, group);
    return rp__recharge(session, qp, RP__PROXY_DESCRIPTORS, qp->cost[RP__PROXY_DESCRIPTORS] - 1);
}

void rp__leave_groups(struct served_object *qp)
{
    RP__LIST_EACH (node, &qp->qp.groups)
        leave(qp, RP__CONTAINER(node, struct membership, node));
}
