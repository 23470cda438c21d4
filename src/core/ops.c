/* The defaults for what a backend leaves out of its table. Operations that only a capability bit
 * lets through need none: core has refused the call before it gets there. */
#include "core/device.h"

#define DEFAULT_TO(entry, fallback) (entry) = (entry) != NULL ? (entry) : (fallback)

static rp_status create_no_pd(rp_pd *pd)
{
    (void)pd;
    return RP_OK;
}

static void destroy_no_pd(rp_pd *pd)
{
    (void)pd;
}

static rp_status create_no_ah(rp_ah *ah)
{
    (void)ah;
    return RP_OK;
}

static void destroy_no_ah(rp_ah *ah)
{
    (void)ah;
}

static rp_status refresh_nothing(rp_qp *qp)
{
    (void)qp;
    return RP_OK;
}

static void backlog_unknown(rp_qp *qp, struct rp__qp_backlog *backlog)
{
    (void)qp;
    *backlog = (struct rp__qp_backlog){.known = false};
}

static rp_status resolve_ip(rp_device *device, struct rp__address *address)
{
    (void)device;
    return rp__address_resolve_ip(address);
}

void rp__ops_complete(struct rp__device_ops *ops)
{
    DEFAULT_TO(ops->pd_create, create_no_pd);
    DEFAULT_TO(ops->pd_destroy, destroy_no_pd);
    DEFAULT_TO(ops->ah_create, create_no_ah);
    DEFAULT_TO(ops->ah_destroy, destroy_no_ah);
    DEFAULT_TO(ops->qp_refresh, refresh_nothing);
    DEFAULT_TO(ops->qp_backlog, backlog_unknown);
    DEFAULT_TO(ops->resolve, resolve_ip);
}

uint64_t rp__ops_caps(const struct rp__device_ops *ops)
{
    const struct {
        rp_cap cap;
        bool served;
    } needs[] = {
        {RP_CAP_SRQ, ops->srq_create != NULL},
        {RP_CAP_UD, ops->ah_reply_attr != NULL},
        {RP_CAP_MULTICAST, ops->multicast_attach != NULL},
        {RP_CAP_CQ_RESIZE, ops->cq_resize != NULL},
        {RP_CAP_MR_IMPORT, ops->mr_import != NULL},
        {RP_CAP_DMABUF, ops->mr_register_dmabuf != NULL},
        {RP_CAP_SOURCE_ADDRESS, ops->connect_from != NULL},
        {RP_CAP_FAULTS, ops->impair != NULL},
    };
    uint64_t caps = UINT64_MAX;
    for (size_t i = 0; i < RP__COUNT(needs); i++) {
        if (!needs[i].served)
            caps &= ~(uint64_t)needs[i].cap;
    }
    return caps;
}
