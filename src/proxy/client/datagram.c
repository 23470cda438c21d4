/* Address handles and multicast, which are calls and nothing more. */
#include <string.h>

#include "base/api.h"
#include "proxy/client/calls.h"
#include "proxy/client/qp.h"

rp_status rp__proxy_ah_create(rp_ah *base)
{
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    rp__proxy_prepare(&call, RP__PROXY_AH_CREATE, ((struct proxy_pd *)base->pd)->handle)->ah =
        base->attr;
    RP__TRY(rp__proxy_call(device_of(&base->object), &call, &reply));
    ((struct proxy_ah *)base)->handle = reply.handle;
    return RP_OK;
}

void rp__proxy_ah_destroy(rp_ah *base)
{
    rp__proxy_destroy(device_of(&base->object), RP__PROXY_AH, ((struct proxy_ah *)base)->handle);
}

rp_status rp__proxy_ah_reply_attr(rp_device *device, const rp_wc *wc, const uint8_t *grh,
                                  rp_ah_attr *attr)
{
    struct rp__proxy_call call;
    struct rp__proxy_reply reply;
    rp__proxy_prepare(&call, RP__PROXY_AH_REPLY, 0)->sender.wc = *wc;
    call.sender.port = attr->port;
    if (grh != NULL)
        memcpy(call.sender.grh, grh, sizeof(call.sender.grh));
    RP__TRY(rp__proxy_call((struct proxy_device *)device, &call, &reply));
    *attr = reply.ah;
    return RP_OK;
}

static rp_status change_group(rp_qp *qp, enum rp__proxy_op op, const rp_gid *group, uint16_t lid)
{
    struct rp__proxy_call call;
    rp__proxy_prepare_qp(&call, op, (struct proxy_qp *)qp)->group.gid = *group;
    call.group.lid = lid;
    return rp__proxy_call(device_of(&qp->object), &call, NULL);
}

rp_status rp__proxy_multicast_attach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    return change_group(qp, RP__PROXY_MULTICAST_ATTACH, group, lid);
}

void rp__proxy_multicast_detach(rp_qp *qp, const rp_gid *group, uint16_t lid)
{
    change_group(qp, RP__PROXY_MULTICAST_DETACH, group, lid);
}
