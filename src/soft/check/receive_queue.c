#include "soft/check/receive_queue.h"

#include "base/api.h"
#include "core/device.h"
#include "soft/check/site.h"
#include "soft/responder.h"

/* An SRQ's receives complete in no set order, so the transport knows each by this and a handle. */
#define SRQ_TAG UINT64_C(0xc4ec5190)
#define SRQ_GENERATION_BITS 8

struct check_srq {
    struct rp__site *site;
    rp_status (*post_recv)(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted);
    struct check_ring receives;
    struct rp__list disclaimed; /* consumed, but their completions may have gone with a QP */
};

static struct check_srq *srq_of(const rp_srq *srq)
{
    return CHECK_STATE(struct check_srq, srq);
}

/* Null sets the error message. */
static struct check_request *prepare_receive(struct check_ring *ring,
                                             const struct rp__object *queue, uint32_t max_sge,
                                             struct rp__site *site, uint64_t id)
{
    struct check_request *request = rp__check_ring_prepare(ring, queue, max_sge, 0);
    if (request != NULL) {
        request->site = site;
        request->id = id;
        request->is_receive = request->has_targets = true;
    }
    return request;
}

/* `status` is what the transport said of the receive. */
static rp_status add_receive(struct check_ring *ring, struct check_request *request,
                             rp_status status)
{
    if (status != RP_OK)
        return status;
    rp__request_claim(request);
    check_move_to(&ring->posted, request);
    ring->tail++;
    return RP_OK;
}

static bool finish_receive(struct check_ring *ring, struct check_request *request, const rp_wc *wc)
{
    /* A write with immediate may well aim at the buffer of the receive that it consumes. */
    const bool intact = wc->status != RP_WC_SUCCESS || wc->opcode != RP_WC_RECV ||
                        rp__request_finish(request, wc->length, CHECK_VERIFY);
    check_retire(ring, request);
    return intact;
}

/* ---- SRQs ---- */

static rp_status post_one_srq_recv(rp_srq *base, struct rp__site *site, const rp_recv_wr *wr)
{
    struct check_srq *srq = srq_of(base);
    struct rp__handles *handles = &check_device_of(&base->object)->srq_receives;
    if (!rp__recv_shape_valid(wr, base->max_sge))
        return rp__refuse_srq_recv(base, wr);
    struct check_request *request =
        prepare_receive(&srq->receives, &base->object, base->max_sge, site, wr->id);
    if (request == NULL)
        return RP_ERR_NO_MEMORY;
    RP__TRY(rp__handles_add(handles, request, &request->handle));
    rp__request_locate(request, base->pd, wr->sges, wr->sge_count);
    const rp_recv_wr staged = {
        .id = SRQ_TAG << 32 | request->handle, .sges = request->sges, .sge_count = wr->sge_count};
    const rp_status status = srq->post_recv(base, &staged, 1, &(uint32_t){0});
    if (status != RP_OK)
        rp__handles_remove(handles, request->handle);
    return add_receive(&srq->receives, request, status);
}

static rp_status post_srq_recv(rp_srq *base, const rp_recv_wr *wrs, uint32_t count,
                               uint32_t *posted)
{
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    struct rp__site *site = rp__site_here(__builtin_return_address(0));
    rp_status status = RP_OK;
    for (*posted = 0;
         *posted < count && (status = post_one_srq_recv(base, site, &wrs[*posted])) == RP_OK;)
        ++*posted;
    rp__unlock(&rp__check_lock, hold);
    return status;
}

struct check_request *rp__check_srq_find(const struct check_device *device, uint64_t id)
{
    return id >> 32 == SRQ_TAG ? rp__handles_find(&device->srq_receives, (uint32_t)id) : NULL;
}

bool rp__check_srq_match(struct check_device *device, struct check_request *request, rp_wc *wc)
{
    wc->id = request->id;
    rp__handles_remove(&device->srq_receives, request->handle);
    return finish_receive(&srq_of(RP__HANDLE(request->queue, rp_srq))->receives, request, wc);
}

static rp_status srq_create(rp_srq *base)
{
    struct check_srq *srq = srq_of(base);
    RP__TRY(check_device_of(&base->object)->inner->srq_create(base));
    srq->site = rp__site_of_creation(__builtin_return_address(0));
    srq->post_recv = base->post_recv;
    base->post_recv = post_srq_recv;
    rp__check_ring_init(&srq->receives);
    rp__list_init(&srq->disclaimed);
    return RP_OK;
}

static void srq_destroy(rp_srq *base)
{
    struct check_device *device = check_device_of(&base->object);
    struct check_srq *srq = srq_of(base);
    rp__lock_hold hold = rp__lock(&rp__check_lock);
    rp__list_move_all(&srq->disclaimed, &srq->receives.posted);
    RP__LIST_EACH (node, &srq->receives.posted)
        rp__handles_remove(&device->srq_receives, check_request_at(node)->handle);
    rp__check_ring_clear(&srq->receives);
    rp__unlock(&rp__check_lock, hold);
    device->inner->srq_destroy(base);
}

/* A QP that is reset takes its completions with it, and the receives that they had consumed. */
static void disclaim_consumed(rp_srq *base)
{
    struct check_srq *srq = srq_of(base);
    const struct soft_srq *soft = (struct soft_srq *)base;
    const struct soft_hold held = soft_visit(soft->member.group);
    const uint32_t head = soft->queue.head;
    soft_unlock(held);
    RP__LIST_EACH (node, &srq->receives.posted) {
        if (!check_is_before(check_request_at(node)->position, head))
            break;
        rp__request_disclaim(check_request_at(node));
        check_move_to(&srq->disclaimed, check_request_at(node));
    }
}

struct rp__site *rp__check_srq_site(const rp_srq *srq)
{
    return srq_of(srq)->site;
}

void rp__check_srqs_open(struct check_device *device)
{
    device->ops.object_size[RP__KIND_SRQ] =
        check_state_offset(device, RP__KIND_SRQ) + sizeof(struct check_srq);
    device->ops.srq_create = srq_create;
    device->ops.srq_destroy = srq_destroy;
    rp__handles_init(&device->srq_receives, 1U << (32 - SRQ_GENERATION_BITS), SRQ_GENERATION_BITS);
}

void rp__check_srqs_close(struct check_device *device)
{
    rp__handles_destroy(&device->srq_receives);
}

/* ---- A QP's own queue ---- */

void rp__check_rq_init(struct check_rq *rq, rp_qp *qp)
{
    *rq = (struct check_rq){.qp = qp, .post_recv = qp->post_recv};
    rp__check_ring_init(&rq->ring);
}

void rp__check_rq_clear(struct check_rq *rq)
{
    rp__check_ring_clear(&rq->ring);
    if (rq->qp->attr.srq != NULL)
        disclaim_consumed(rq->qp->attr.srq);
}

rp_status rp__check_rq_post(struct check_rq *rq, struct rp__site *site, const rp_recv_wr *wr)
{
    rp_qp *base = rq->qp;
    if (!rp__recv_wr_valid(base, wr))
        return rp__refuse_recv(base, wr);
    struct check_request *request =
        prepare_receive(&rq->ring, &base->object, base->attr.max_recv_sge, site, wr->id);
    if (request == NULL)
        return RP_ERR_NO_MEMORY;
    rp__request_locate(request, base->pd, wr->sges, wr->sge_count);
    const rp_recv_wr staged = {.id = wr->id, .sges = request->sges, .sge_count = wr->sge_count};
    return add_receive(&rq->ring, request, rq->post_recv(base, &staged, 1, NULL));
}

bool rp__check_rq_match(struct check_rq *rq, const rp_wc *wc, uint32_t limit)
{
    RP__LIST_EACH (node, &rq->ring.posted) {
        struct check_request *request = check_request_at(node);
        if (!check_is_before(request->position, limit))
            break;
        if (wc != NULL && request->id == wc->id)
            return finish_receive(&rq->ring, request, wc);
        if (wc != NULL && wc->status != RP_WC_SUCCESS)
            break;
        check_retire(&rq->ring, request);
    }
    return true;
}
