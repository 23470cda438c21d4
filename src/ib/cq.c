/* Completion queues: their life, their notifications and which QPs complete to them. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "ib/ib.h"

#define FIRST_BUCKET_COUNT 8
#define NO_QP UINT32_MAX

/* One more than asked for, so that a drain's marker cannot overflow a CQ that is sized exactly. */
static int entries_for(const rp_device *device, uint32_t depth)
{
    return (int)RP__MIN(depth + 1, device->info.max_cq_depth);
}

static void forget_recent(struct ib_cq *cq)
{
    cq->recent_qp_num = NO_QP;
    cq->recent_received = &cq->unowned;
}

static rp_status create_verbs_cq(struct ib_cq *cq)
{
    const rp_device *device = cq->handle.object.device;
    struct ibv_context *context = ib_device(device)->verbs;
    const uint32_t depth = cq->handle.depth;
    cq->channel = ibv_create_comp_channel(context);
    if (cq->channel == NULL)
        return rp__fail_errno(rp__ib_errno(-1), "cannot create a CQ's descriptor on %s",
                              device->info.name);
    fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK);
    const uint32_t vector = cq->handle.vector % (uint32_t)RP__MAX(context->num_comp_vectors, 1);
    cq->verbs = ibv_create_cq(context, entries_for(device, depth), cq, cq->channel, (int)vector);
    if (cq->verbs != NULL)
        return RP_OK;
    const rp_status status =
        rp__ib_fail_locking((uint64_t)depth * sizeof(rp_wc), "cannot create a CQ of depth %u on %s",
                            depth, device->info.name);
    ibv_destroy_comp_channel(cq->channel);
    return status;
}

rp_status rp__ib_cq_create(rp_cq *handle)
{
    struct ib_cq *cq = ib_cq(handle);
    cq->bucket_count = FIRST_BUCKET_COUNT;
    cq->buckets = calloc(cq->bucket_count, sizeof(struct ib_member *));
    if (cq->buckets == NULL)
        return rp__fail_errno(ENOMEM, "cannot create a CQ");
    const rp_status status = create_verbs_cq(cq);
    if (status != RP_OK) {
        free(cq->buckets);
        return status;
    }
    handle->depth = (uint32_t)cq->verbs->cqe;
    forget_recent(cq);
    rp__lock_init(&cq->lock, (handle->flags & RP_CQ_SINGLE_THREAD) != 0);
    handle->poll = rp__ib_poll;
    return RP_OK;
}

void rp__ib_cq_destroy(rp_cq *handle)
{
    struct ib_cq *cq = ib_cq(handle);
    rp__ib_released(handle->object.device, ibv_destroy_cq(cq->verbs), "a CQ");
    rp__ib_released(handle->object.device, ibv_destroy_comp_channel(cq->channel),
                    "a CQ's descriptor");
    rp__lock_destroy(&cq->lock);
    free(cq->held.wcs);
    free(cq->buckets);
}

/* Emptying the CQ first gives an exact count, whatever the provider does with a full one. */
static rp_status resize_locked(struct ib_cq *cq, uint32_t depth)
{
    const rp_device *device = cq->handle.object.device;
    const rp_status status = rp__ib_cq_collect(cq);
    if (status != RP_OK)
        return status;
    if (cq->held.count > depth)
        return rp_fail(RP_ERR_BUSY, "cannot resize a CQ to %u: it holds %u completions; poll first",
                       depth, cq->held.count);
    const int result = ibv_resize_cq(cq->verbs, entries_for(device, depth));
    if (result != 0) {
        errno = rp__ib_errno(result);
        return rp__ib_fail_locking((uint64_t)depth * sizeof(rp_wc),
                                   "cannot resize a CQ to %u on %s", depth, device->info.name);
    }
    cq->handle.depth = (uint32_t)cq->verbs->cqe;
    return RP_OK;
}

rp_status rp__ib_cq_resize(rp_cq *handle, uint32_t depth)
{
    struct ib_cq *cq = ib_cq(handle);
    rp__lock_visit(&cq->lock);
    const rp_status status = resize_locked(cq, depth);
    rp__unlock(&cq->lock, NULL);
    return status;
}

int rp__ib_cq_open_fd(rp_cq *handle)
{
    return ib_cq(handle)->channel->fd;
}

rp_status rp__ib_cq_arm(rp_cq *handle, rp_arm arm)
{
    struct ib_cq *cq = ib_cq(handle);
    struct ibv_cq *fired = NULL;
    void *context = NULL;
    while (ibv_get_cq_event(cq->channel, &fired, &context) == 0)
        ibv_ack_cq_events(fired, 1);
    const int result = ibv_req_notify_cq(cq->verbs, arm == RP_ARM_SOLICITED);
    if (result != 0)
        return rp__fail_errno(rp__ib_errno(result), "cannot arm a CQ on %s",
                              handle->object.device->info.name);
    return RP_OK;
}

static void insert(struct ib_cq *cq, struct ib_member *member)
{
    struct ib_member **bucket = ib_bucket(cq, member->key);
    member->next = *bucket;
    *bucket = member;
}

/* Without memory the table stays as it is, and only gets slower. */
static void grow(struct ib_cq *cq)
{
    struct ib_member **old = cq->buckets;
    const uint32_t old_count = cq->bucket_count;
    struct ib_member **fresh = calloc((size_t)old_count * 2, sizeof(struct ib_member *));
    if (fresh == NULL)
        return;
    cq->buckets = fresh;
    cq->bucket_count = old_count * 2;
    for (uint32_t i = 0; i < old_count; i++) {
        while (old[i] != NULL) {
            struct ib_member *member = old[i];
            old[i] = member->next;
            insert(cq, member);
        }
    }
    free(old);
}

void rp__ib_cq_join(struct ib_qp *qp, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(qp, side);
    qp->members[side] = (struct ib_member){.qp = qp, .key = ib_member_key(qp->verbs->qp_num, side)};
    rp__lock_visit(&cq->lock);
    if (++cq->member_count > cq->bucket_count)
        grow(cq);
    insert(cq, &qp->members[side]);
    forget_recent(cq);
    rp__unlock(&cq->lock, NULL);
}

void rp__ib_cq_leave(struct ib_qp *qp, enum ib_side side)
{
    struct ib_cq *cq = ib_cq_of(qp, side);
    const struct ib_member *member = &qp->members[side];
    rp__lock_visit(&cq->lock);
    struct ib_member **link = ib_bucket(cq, member->key);
    while (*link != member)
        link = &(*link)->next;
    *link = member->next;
    cq->member_count--;
    forget_recent(cq);
    rp__unlock(&cq->lock, NULL);
}
