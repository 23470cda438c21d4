/* Memory windows: their life, under the device's mutex, and the checks of a bind, under no lock. */
#include <inttypes.h>

#include "base/api.h"
#include "core/device.h"
#include "core/qp.h"

#define BIND_FLAGS (RP_SEND_FENCE | RP_SEND_SIGNALED)

static rp_status start_window(struct rp__object *object)
{
    return RP__OP(object->device, mw_create, RP__HANDLE(object, rp_mw));
}

static rp_status create_window(rp_pd *pd, rp_mw_type type, rp_mw **mw)
{
    RP__REQUIRE(pd);
    RP__REQUIRE(mw);
    RP__TRY(rp__device_check_cap(pd->object.device, RP_CAP_WINDOWS));
    if (type != RP_MW_TYPE_1 && type != RP_MW_TYPE_2)
        return rp_fail(RP_ERR_INVALID, "cannot create a window: %d is not an rp_mw_type", type);
    const rp_mw model = {
        .object = {.device = pd->object.device, .kind = RP__KIND_MW}, .pd = pd, .type = type};
    struct rp__object *made = NULL;
    RP__TRY(rp__object_create(&model.object, start_window, &made));
    *mw = RP__HANDLE(made, rp_mw);
    return RP_OK;
}

rp_status rp_mw_create(rp_pd *pd, rp_mw_type type, rp_mw **mw)
{
    return RP__CONTROL(create_window(pd, type, mw));
}

static rp_status destroy_window(struct rp__object *object)
{
    return RP__OP(object->device, mw_destroy, RP__HANDLE(object, rp_mw));
}

rp_status rp_mw_destroy(rp_mw *mw)
{
    return RP__CONTROL(mw == NULL ? RP_OK : rp__object_destroy(&mw->object, destroy_window));
}

uint32_t rp_mw_rkey(const rp_mw *mw)
{
    return mw != NULL ? mw->rkey : 0;
}

static const char *bind_problem(const rp_qp *qp, const rp_bind_wr *wr)
{
    if (qp->attr.type == RP_QP_UD)
        return "a UD QP cannot bind windows";
    if (wr->mw == NULL || (wr->mr == NULL && wr->length != 0))
        return "it needs a window in `mw`, and a region in `mr` unless its length is 0";
    if (wr->mw->pd != qp->pd || (wr->mr != NULL && wr->mr->pd != qp->pd))
        return "its window or its region belongs to another PD";
    if ((wr->access & ~RP__REMOTE_ACCESS) != 0)
        return "`access` takes only RP_ACCESS_REMOTE_ bits";
    if ((wr->flags & ~BIND_FLAGS) != 0)
        return "`flags` takes only RP_SEND_FENCE and RP_SEND_SIGNALED";
    if (wr->tag > RP_MW_KEY_TAG)
        return "`tag` has more than 8 bits";
    return rp__all_zero(wr->reserved, sizeof(wr->reserved)) ? NULL : "`reserved` must be zero";
}

static rp_status post_bind(rp_qp *qp, const rp_bind_wr *wr)
{
    RP__REQUIRE(qp);
    RP__REQUIRE(wr);
    RP__TRY(rp__device_check_alive(qp->object.device));
    const char *problem = bind_problem(qp, wr);
    if (problem != NULL || qp->send_opcodes == 0)
        return rp_fail(problem != NULL ? RP_ERR_INVALID : RP_ERR_STATE,
                       "cannot post request %" PRIu64 " to QP %u: %s", wr->id, qp->core.number,
                       problem != NULL ? problem : "a bind needs RTS; connect the QP first");
    const uint32_t last = wr->mw->rkey;
    const uint32_t tag = wr->mw->type == RP_MW_TYPE_2 ? wr->tag : (last + 1) & RP_MW_KEY_TAG;
    uint32_t key = (last & ~RP_MW_KEY_TAG) | tag;
    RP__TRY(RP__OP(qp->object.device, post_bind, qp, wr, &key));
    wr->mw->rkey = key;
    return RP_OK;
}

rp_status rp_post_bind(rp_qp *qp, const rp_bind_wr *wr)
{
    return RP__TRACED(post_bind(qp, wr));
}
