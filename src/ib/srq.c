/* Shared receive queues. */
#include <errno.h>

#include "ib/ib.h"

rp_status rp__ib_srq_create(rp_srq *handle)
{
    struct ib_srq *srq = ib_srq(handle);
    const rp_device *device = handle->object.device;
    struct ibv_srq_init_attr init = {
        .srq_context = handle,
        .attr = {.max_wr = handle->depth, .max_sge = handle->max_sge},
    };
    srq->verbs = rp__rdma.ibv_create_srq(ib_pd(handle->pd)->verbs, &init);
    if (srq->verbs == NULL)
        return rp__ib_fail_locking((uint64_t)handle->depth * sizeof(struct ibv_recv_wr),
                                   "cannot create an SRQ of depth %u on %s", handle->depth,
                                   device->info.name);
    if (!rp__ib_queue_init(&srq->queue, IB_RECV, handle->pd, init.attr.max_wr,
                           RP__MIN(init.attr.max_sge, device->info.max_sge))) {
        rp__ib_srq_destroy(handle);
        return rp__fail_errno(ENOMEM, "cannot create an SRQ");
    }
    handle->depth = init.attr.max_wr;
    handle->max_sge = RP__MIN(init.attr.max_sge, device->info.max_sge);
    handle->post_recv = rp__ib_post_srq_recv;
    return RP_OK;
}

void rp__ib_srq_destroy(rp_srq *handle)
{
    struct ib_srq *srq = ib_srq(handle);
    rp__ib_await_abandoned(&handle->object);
    rp__ib_released(handle->object.device, rp__rdma.ibv_destroy_srq(srq->verbs), "an SRQ");
    rp__ib_queue_destroy(&srq->queue);
}

rp_status rp__ib_srq_arm(rp_srq *handle, uint32_t limit)
{
    struct ibv_srq_attr attr = {.srq_limit = limit};
    const int result = rp__rdma.ibv_modify_srq(ib_srq(handle)->verbs, &attr, IBV_SRQ_LIMIT);
    if (result != 0)
        return rp__fail_errno(rp__ib_errno(result), "cannot set an SRQ's limit to %u on %s", limit,
                              handle->object.device->info.name);
    ib_srq(handle)->limit = limit;
    return RP_OK;
}

rp_status rp__ib_srq_limit(rp_srq *handle, uint32_t *limit)
{
    struct ibv_srq_attr attr = {.srq_limit = ib_srq(handle)->limit};
    const int result = rp__rdma.ibv_query_srq(ib_srq(handle)->verbs, &attr);
    if (result != 0 && rp__ib_errno(result) != EOPNOTSUPP)
        return rp__fail_errno(rp__ib_errno(result), "cannot query an SRQ on %s",
                              handle->object.device->info.name);
    *limit = attr.srq_limit;
    return RP_OK;
}
