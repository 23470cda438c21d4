/* Posting to send queues, receive queues and SRQs. Requests are checked and converted into a chain
 * that the queue owns, and the whole chain goes to the provider in one call. The queue's lock
 * guards the chain and the queue's counters.
 *
 * Each operation has a general path, and a fast path for valid requests with one SGE each from the
 * thread that holds the lock's bias. */
#include <endian.h>
#include <errno.h>
#include <stdlib.h>

#include "ib/ib.h"

#define SAME_FLAG(name) (RP_SEND_##name == IBV_SEND_##name)
_Static_assert(SAME_FLAG(FENCE) && SAME_FLAG(SIGNALED) && SAME_FLAG(SOLICITED) && SAME_FLAG(INLINE),
               "send flags are numbered as in verbs");

RP__INLINE void report_posted(uint32_t *posted, uint32_t count)
{
    if (posted != NULL)
        *posted = count;
}

/* `index` counts from the start of the caller's batch. */
static RP__COLD rp_status fail_post(const struct rp__object *queue, int error, uint32_t index)
{
    const char *name = queue->device->info.name;
    if (atomic_load(&queue->device->lost))
        return rp_fail(RP_ERR_DEVICE_LOST, "cannot post: %s has failed or been removed", name);
    return rp__fail_errno(error, "%s refused request %u of the batch", name, index);
}

/* Sends. */

RP__INLINE bool send_is_valid(const rp_qp *qp, const rp_send_wr *wr)
{
    uint32_t length = 0;
    return rp__send_wr_valid(qp, wr, &length) &&
           (qp->attr.type != RP_QP_UD || rp__datagram_wr_valid(qp, wr));
}

/* Converts all but the SGEs, and links the request to the next in the chain. */
RP__INLINE void convert_send(const rp_qp *qp, const rp_send_wr *restrict wr,
                             struct ibv_send_wr *restrict out)
{
    static const enum ibv_wr_opcode opcodes[RP__OPCODE_COUNT] = {
        [RP_OP_SEND] = IBV_WR_SEND,
        [RP_OP_SEND_IMM] = IBV_WR_SEND_WITH_IMM,
        [RP_OP_WRITE] = IBV_WR_RDMA_WRITE,
        [RP_OP_WRITE_IMM] = IBV_WR_RDMA_WRITE_WITH_IMM,
        [RP_OP_READ] = IBV_WR_RDMA_READ,
        [RP_OP_COMPARE_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP,
        [RP_OP_FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
    };
    out->wr_id = wr->id;
    out->next = out + 1;
    out->opcode = opcodes[wr->opcode];
    out->send_flags = wr->flags;
    out->imm_data = htobe32(wr->imm);
    if (qp->attr.type == RP_QP_UD) {
        out->wr.ud.ah = ib_ah(wr->ah)->verbs;
        out->wr.ud.remote_qpn = wr->remote_qp;
        out->wr.ud.remote_qkey = rp__datagram_qkey(qp, wr);
    } else if (RP__UNLIKELY(rp__opcode_is_atomic(wr->opcode))) {
        out->wr.atomic.remote_addr = wr->remote_addr;
        out->wr.atomic.compare_add = wr->opcode == RP_OP_FETCH_ADD ? wr->operand : wr->compare;
        out->wr.atomic.swap = wr->operand;
        out->wr.atomic.rkey = wr->rkey;
    } else {
        out->wr.rdma.remote_addr = wr->remote_addr;
        out->wr.rdma.rkey = wr->rkey;
    }
}

/* Gives the provider the first `*count` requests of the chain. Returns 0 or an errno, with `*count`
 * lowered to the number taken. */
RP__INLINE int submit_sends(struct ib_qp *qp, uint32_t *count)
{
    struct ibv_send_wr *chain = qp->queues[IB_SEND].sends;
    struct ibv_send_wr *refused = chain;
    chain[*count - 1].next = NULL;
    const int result = ibv_post_send(qp->verbs, chain, &refused);
    if (RP__LIKELY(result == 0))
        return 0;
    *count = refused != NULL ? (uint32_t)(refused - chain) : 0;
    return rp__ib_errno(result);
}

RP__INLINE void count_sends(rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    for (const rp_send_wr *wr = wrs; wr != wrs + count; wr++)
        rp__count_traffic(&qp->counters.posted[wr->opcode], rp__sge_bytes(wr->sges, wr->sge_count));
}

static rp_status fail_send(rp_qp *qp, int error, uint32_t index)
{
    return error == ENOMEM ? rp__send_queue_full(qp) : fail_post(&qp->object, error, index);
}

/* Posts up to one chain's worth, and adds the number taken to `*done`. */
static rp_status post_send_chain(struct ib_qp *qp, const rp_send_wr *wrs, uint32_t count,
                                 uint32_t *done)
{
    struct ib_queue *queue = &qp->queues[IB_SEND];
    uint32_t taken = 0;
    for (; taken < count && send_is_valid(&qp->handle, &wrs[taken]); taken++) {
        convert_send(&qp->handle, &wrs[taken], &queue->sends[taken]);
        queue->sends[taken].sg_list = (struct ibv_sge *)wrs[taken].sges;
        queue->sends[taken].num_sge = (int)wrs[taken].sge_count;
    }
    const int error = taken != 0 ? submit_sends(qp, &taken) : 0;
    count_sends(&qp->handle, wrs, taken);
    *done += taken;
    if (error != 0)
        return fail_send(&qp->handle, error, *done);
    return taken == count ? RP_OK : rp__refuse_send(&qp->handle, &wrs[taken]);
}

static RP__NOINLINE rp_status post_send_general(rp_qp *handle, const rp_send_wr *wrs,
                                                uint32_t count, uint32_t *posted)
{
    struct ib_queue *queue = &ib_qp(handle)->queues[IB_SEND];
    uint32_t done = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&queue->lock);
    while (status == RP_OK && done < count)
        status =
            post_send_chain(ib_qp(handle), wrs + done, RP__MIN(count - done, queue->depth), &done);
    rp__unlock(&queue->lock, hold);
    report_posted(posted, done);
    return status;
}

static rp_status post_send_fast(rp_qp *handle, const rp_send_wr *wrs, uint32_t count,
                                uint32_t *posted)
{
    struct ib_queue *queue = &ib_qp(handle)->queues[IB_SEND];
    rp__lock_hold hold = count - 1 < queue->depth ? rp__lock_try_biased(&queue->lock) : NULL;
    if (RP__UNLIKELY(hold == NULL))
        return post_send_general(handle, wrs, count, posted);
    struct ibv_send_wr *out = queue->sends;
    for (const rp_send_wr *wr = wrs; wr != wrs + count; wr++, out++) {
        if (RP__UNLIKELY(wr->sge_count != 1 || !send_is_valid(handle, wr))) {
            rp__unlock_biased(hold);
            return post_send_general(handle, wrs, count, posted);
        }
        convert_send(handle, wr, out);
        out->sg_list = (struct ibv_sge *)wr->sges;
        out->num_sge = 1;
    }
    const int error = submit_sends(ib_qp(handle), &count);
    count_sends(handle, wrs, count);
    const rp_status status = RP__LIKELY(error == 0) ? RP_OK : fail_send(handle, error, count);
    rp__unlock_biased(hold);
    report_posted(posted, count);
    return status;
}

/* Receives. Either `qp` or `srq` is null. */

RP__INLINE bool receive_is_valid(const struct ib_qp *qp, const struct ib_srq *srq,
                                 const rp_recv_wr *wr)
{
    return qp != NULL ? rp__recv_wr_valid(&qp->handle, wr)
                      : rp__recv_shape_valid(wr, srq->handle.max_sge);
}

/* As submit_sends(). */
RP__INLINE int submit_receives(struct ib_qp *qp, struct ib_srq *srq, uint32_t *count)
{
    struct ibv_recv_wr *chain = qp != NULL ? qp->queues[IB_RECV].receives : srq->queue.receives;
    struct ibv_recv_wr *refused = chain;
    chain[*count - 1].next = NULL;
    const int result = qp != NULL ? ibv_post_recv(qp->verbs, chain, &refused)
                                  : ibv_post_srq_recv(srq->verbs, chain, &refused);
    if (RP__LIKELY(result == 0))
        return 0;
    *count = refused != NULL ? (uint32_t)(refused - chain) : 0;
    return rp__ib_errno(result);
}

static rp_status fail_receive(struct ib_qp *qp, const struct ib_srq *srq, int error, uint32_t index)
{
    if (error != ENOMEM)
        return fail_post(qp != NULL ? &qp->handle.object : &srq->handle.object, error, index);
    return qp != NULL ? rp__recv_queue_full(&qp->handle)
                      : rp__fail_static(RP_ERR_QUEUE_FULL, "the SRQ is full");
}

/* Posts up to one chain's worth, and adds the number taken to `*done`. */
static rp_status post_recv_chain(struct ib_qp *qp, struct ib_srq *srq, const rp_recv_wr *wrs,
                                 uint32_t count, uint32_t *done)
{
    struct ib_queue *queue = qp != NULL ? &qp->queues[IB_RECV] : &srq->queue;
    uint32_t taken = 0;
    for (; taken < count && receive_is_valid(qp, srq, &wrs[taken]); taken++)
        queue->receives[taken] =
            (struct ibv_recv_wr){wrs[taken].id, &queue->receives[taken + 1],
                                 (struct ibv_sge *)wrs[taken].sges, (int)wrs[taken].sge_count};
    const int error = taken != 0 ? submit_receives(qp, srq, &taken) : 0;
    *done += taken;
    if (qp != NULL)
        rp__count(&qp->handle.counters.receives_posted, taken);
    /* Soft-RoCE never hears of a posted receive, so it has to be told to flush again. */
    if (qp != NULL && ib_device_of(&qp->handle.object)->soft_roce &&
        atomic_load(&qp->handle.state) == RP_QP_ERROR)
        rp__ib_qp_flush(qp);
    if (error != 0)
        return fail_receive(qp, srq, error, *done);
    if (taken == count)
        return RP_OK;
    return qp != NULL ? rp__refuse_recv(&qp->handle, &wrs[taken])
                      : rp__refuse_srq_recv(&srq->handle, &wrs[taken]);
}

static RP__NOINLINE rp_status post_recv_general(struct ib_qp *qp, struct ib_srq *srq,
                                                const rp_recv_wr *wrs, uint32_t count,
                                                uint32_t *posted)
{
    struct ib_queue *queue = qp != NULL ? &qp->queues[IB_RECV] : &srq->queue;
    uint32_t done = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&queue->lock);
    while (status == RP_OK && done < count)
        status = post_recv_chain(qp, srq, wrs + done, RP__MIN(count - done, queue->depth), &done);
    rp__unlock(&queue->lock, hold);
    report_posted(posted, done);
    return status;
}

RP__INLINE rp_status post_recv_fast(struct ib_qp *qp, struct ib_srq *srq, const rp_recv_wr *wrs,
                                    uint32_t count, uint32_t *posted)
{
    struct ib_queue *queue = qp != NULL ? &qp->queues[IB_RECV] : &srq->queue;
    rp__lock_hold hold = count - 1 < queue->depth ? rp__lock_try_biased(&queue->lock) : NULL;
    if (RP__UNLIKELY(hold == NULL))
        return post_recv_general(qp, srq, wrs, count, posted);
    struct ibv_recv_wr *out = queue->receives;
    for (const rp_recv_wr *wr = wrs; wr != wrs + count; wr++, out++) {
        if (RP__UNLIKELY(wr->sge_count != 1 || !receive_is_valid(qp, srq, wr))) {
            rp__unlock_biased(hold);
            return post_recv_general(qp, srq, wrs, count, posted);
        }
        *out = (struct ibv_recv_wr){wr->id, out + 1, (struct ibv_sge *)wr->sges, 1};
    }
    const int error = submit_receives(qp, srq, &count);
    if (qp != NULL)
        rp__count(&qp->handle.counters.receives_posted, count);
    const rp_status status = RP__LIKELY(error == 0) ? RP_OK : fail_receive(qp, srq, error, count);
    rp__unlock_biased(hold);
    report_posted(posted, count);
    return status;
}

static __attribute__((nonnull(1))) rp_status post_qp_recv(rp_qp *qp, const rp_recv_wr *wrs,
                                                          uint32_t count, uint32_t *posted)
{
    return post_recv_fast(ib_qp(qp), NULL, wrs, count, posted);
}

static rp_status post_qp_recv_general(rp_qp *qp, const rp_recv_wr *wrs, uint32_t count,
                                      uint32_t *posted)
{
    return post_recv_general(ib_qp(qp), NULL, wrs, count, posted);
}

rp_status rp__ib_post_srq_recv(rp_srq *srq, const rp_recv_wr *wrs, uint32_t count, uint32_t *posted)
{
    return post_recv_fast(NULL, ib_srq(srq), wrs, count, posted);
}

void rp__ib_post_install(struct ib_qp *qp)
{
    const bool soft_roce = ib_device_of(&qp->handle.object)->soft_roce;
    qp->handle.post_send = post_send_fast;
    qp->handle.post_recv = soft_roce ? post_qp_recv_general : post_qp_recv;
}

/* The chain is left uninitialised, so that only the part that batches reach takes up memory. */
bool rp__ib_queue_init(struct ib_queue *queue, enum ib_side side, uint32_t depth)
{
    rp__lock_init(&queue->lock, false);
    queue->depth = RP__MAX(depth, 1);
    if (side == IB_SEND)
        queue->sends = malloc(queue->depth * sizeof *queue->sends);
    else
        queue->receives = malloc(queue->depth * sizeof *queue->receives);
    return queue->sends != NULL || queue->receives != NULL;
}

void rp__ib_queue_destroy(struct ib_queue *queue)
{
    rp__lock_destroy(&queue->lock);
    free(queue->sends);
    free(queue->receives);
}
