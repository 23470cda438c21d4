#include "soft/window.h"

#include "base/error.h"
#include "base/mutex.h"
#include "base/sparse.h"
#include "soft/keys.h"

#define TABLE_SIZE (RP__REGIONS_MAX * sizeof(struct soft_mw *))
#define WRITE_RIGHTS (RP_ACCESS_REMOTE_WRITE | RP_ACCESS_REMOTE_ATOMIC)

rp_status rp__soft_mw_create(rp_mw *base)
{
    struct soft_mw *mw = (struct soft_mw *)base;
    struct soft_device *device = soft_device_of(&base->object);
    rp__mutex_take(&device->window_mutex);
    if (device->windows == NULL)
        device->windows = rp__sparse_alloc(TABLE_SIZE);
    const rp_status status = device->windows != NULL
                                 ? rp__soft_key_take(device, &base->object, &mw->handle)
                                 : RP_ERR_NO_MEMORY;
    if (status == RP_OK) {
        rp__soft_key_skip_tags(device, &base->object, &mw->handle);
        base->rkey = mw->key = mw->handle;
        device->windows[rp__key_index(mw->handle)] = mw;
    }
    pthread_mutex_unlock(&device->window_mutex);
    if (status == RP_ERR_LIMIT)
        return rp_fail(status,
                       "cannot create a window: the device has %u regions and windows, the limit",
                       device->base.info.max_mrs);
    return status;
}

rp_status rp__soft_mw_destroy(rp_mw *base)
{
    struct soft_mw *mw = (struct soft_mw *)base;
    struct soft_device *device = soft_device_of(&base->object);
    rp__mutex_take(&device->window_mutex);
    device->windows[rp__key_index(mw->handle)] = NULL;
    pthread_mutex_unlock(&device->window_mutex);
    rp__soft_quiesce(device);
    rp__soft_key_skip_tags(device, &base->object, &mw->handle);
    rp__soft_key_free(device, mw->handle);
    return RP_OK;
}

void rp__soft_windows_close(struct soft_device *device)
{
    rp__sparse_free(device->windows, TABLE_SIZE);
    pthread_mutex_destroy(&device->window_mutex);
}

/* Takes the mutex, and finds the window of the QP's PD that has this key with some tag. */
static struct soft_mw *lock_window(const struct soft_qp *qp, uint32_t key)
{
    struct soft_device *device = qp->device;
    rp__mutex_take(&device->window_mutex);
    struct soft_mw *mw = device->windows != NULL ? device->windows[rp__key_index(key)] : NULL;
    return mw != NULL && ((mw->key ^ key) & ~RP_MW_KEY_TAG) == 0 && mw->base.pd == qp->base.pd
               ? mw
               : NULL;
}

static bool unlock(const struct soft_qp *qp, bool result)
{
    pthread_mutex_unlock(&qp->device->window_mutex);
    return result;
}

rp_send_wr rp__soft_bind_request(const rp_bind_wr *wr, uint32_t key)
{
    return (rp_send_wr){.id = wr->id,
                        .opcode = RP_OP_BIND,
                        .flags = wr->flags,
                        .rkey = key,
                        .remote_addr = wr->addr,
                        .operand = wr->length,
                        .compare = wr->access,
                        .imm = wr->length != 0 ? wr->mr->lkey : 0};
}

static uint32_t rights_to_bind(uint32_t access)
{
    return RP_ACCESS_BIND | ((access & WRITE_RIGHTS) != 0 ? RP_ACCESS_LOCAL_WRITE : 0);
}

static bool bind_window(const struct soft_qp *qp, struct soft_mw *mw, const rp_send_wr *wr)
{
    const uint32_t lkey = wr->imm;
    const uint32_t access = (uint32_t)wr->compare;
    const uint64_t length = wr->operand;
    const struct rp__region *region =
        rp__region_find(&qp->device->regions, qp->pd, lkey, rights_to_bind(access));
    if (mw->base.type == RP_MW_TYPE_2 && (mw->lkey != 0 || length == 0))
        return false;
    if (length != 0 && (region == NULL ||
                        !rp__range_within(wr->remote_addr - region->addr, length, region->length)))
        return false;
    mw->key = wr->rkey;
    mw->qp_num = qp->base.local.qp_num;
    mw->lkey = lkey;
    mw->access = access;
    mw->addr = wr->remote_addr;
    mw->length = length;
    return true;
}

bool rp__soft_window_execute(const struct soft_qp *qp, const rp_send_wr *wr)
{
    struct soft_mw *mw = lock_window(qp, wr->rkey);
    if (mw == NULL || wr->opcode == RP_OP_BIND)
        return unlock(qp, mw != NULL && bind_window(qp, mw, wr));
    const bool allowed = mw->base.type == RP_MW_TYPE_2 && mw->key == wr->rkey;
    if (allowed)
        mw->lkey = 0;
    return unlock(qp, allowed);
}

static bool serves(const struct soft_mw *mw, const struct soft_qp *qp, uint32_t key)
{
    return mw != NULL && mw->key == key &&
           (mw->base.type == RP_MW_TYPE_1 || mw->qp_num == qp->base.local.qp_num);
}

bool rp__soft_window_translate(const struct soft_qp *qp, rp_sge *range, uint32_t right)
{
    const struct soft_mw *mw = lock_window(qp, range->lkey);
    const bool granted = serves(mw, qp, range->lkey) && mw->lkey != 0 &&
                         (mw->access & right) != 0 &&
                         rp__range_within(range->addr - mw->addr, range->length, mw->length);
    if (granted)
        range->lkey = mw->lkey;
    return unlock(qp, granted);
}

bool rp__soft_window_is_revocable(const struct soft_qp *qp, uint32_t key)
{
    const struct soft_mw *mw = lock_window(qp, key);
    return unlock(qp, serves(mw, qp, key) && mw->base.type == RP_MW_TYPE_2);
}

/* ---- Explaining refusals ---- */

static struct rp__cause explain_request(const struct soft_qp *qp, const struct soft_mw *mw,
                                        const rp_send_wr *wr)
{
    if (mw == NULL)
        return rp__cause("key %#x names no window of PD %u", wr->rkey, qp->pd);
    if (wr->opcode == RP_OP_INVALIDATE)
        return mw->base.type == RP_MW_TYPE_1
                   ? rp__cause("key %#x is a type 1 window's, which only a bind changes", wr->rkey)
                   : rp__cause("key %#x is stale: the window's key is now %#x", wr->rkey, mw->key);
    if (mw->base.type == RP_MW_TYPE_2 && mw->lkey != 0)
        return rp__cause("the type 2 window is still bound, as key %#x; invalidate it first",
                         mw->key);
    if (wr->operand == 0)
        return rp__cause("a type 2 window cannot be bound to 0 bytes");
    return rp__region_explain(&qp->device->regions, qp->pd, wr->imm, wr->remote_addr, wr->operand,
                              rights_to_bind((uint32_t)wr->compare));
}

struct rp__cause rp__soft_window_explain_request(const struct soft_qp *qp, const rp_send_wr *wr)
{
    const struct rp__cause cause = explain_request(qp, lock_window(qp, wr->rkey), wr);
    pthread_mutex_unlock(&qp->device->window_mutex);
    return cause;
}

static struct rp__cause explain_access(const struct soft_qp *qp, const struct soft_mw *mw,
                                       rp_sge range, uint32_t right)
{
    const uint32_t key = range.lkey;
    if (mw == NULL)
        return rp__region_explain(&qp->device->regions, qp->pd, key, range.addr, range.length,
                                  right);
    if (mw->key != key)
        return rp__cause("key %#x is stale: the window's key is now %#x", key, mw->key);
    if (mw->lkey == 0)
        return rp__cause("the window of key %#x is not bound", key);
    if (!serves(mw, qp, key))
        return rp__cause("the window of key %#x was bound through QP %u, and serves only that", key,
                         mw->qp_num);
    if ((mw->access & right) == 0)
        return rp__cause("the window of key %#x lacks %s; its rights are %#x", key,
                         rp_access_name((rp_access)right), mw->access);
    if (!rp__range_within(range.addr - mw->addr, range.length, mw->length))
        return rp__range_explain(key, range.addr, range.length, mw->addr, mw->length);
    return rp__cause("the region under the window of key %#x has been destroyed", key);
}

struct rp__cause rp__soft_window_explain_access(const struct soft_qp *qp, rp_sge range,
                                                uint32_t right)
{
    const struct rp__cause cause = explain_access(qp, lock_window(qp, range.lkey), range, right);
    pthread_mutex_unlock(&qp->device->window_mutex);
    return cause;
}
