#include "post.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#define POST_BATCH 32U
#define SEND_FLAGS (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE)

_Static_assert(sizeof(rp_sge) == sizeof(struct ibv_sge) &&
                   offsetof(rp_sge, lkey) == offsetof(struct ibv_sge, lkey) &&
                   RP_SEND_FENCE == IBV_SEND_FENCE && RP_SEND_INLINE == IBV_SEND_INLINE,
               "the library's SGEs and send flags are those of verbs");

static struct layer_qp *qp_of(struct ibv_qp *handle)
{
    return RP__CONTAINER(handle, struct layer_qp, verbs);
}

/* A request that cannot be converted gets a value that the library refuses, in its turn. */
RP__INLINE void convert_send(const struct ibv_qp *qp, const struct ibv_send_wr *from,
                             rp_send_wr *to)
{
    static const rp_opcode opcodes[] = {[IBV_WR_RDMA_WRITE] = RP_OP_WRITE,
                                        [IBV_WR_RDMA_WRITE_WITH_IMM] = RP_OP_WRITE_IMM,
                                        [IBV_WR_SEND] = RP_OP_SEND,
                                        [IBV_WR_SEND_WITH_IMM] = RP_OP_SEND_IMM,
                                        [IBV_WR_RDMA_READ] = RP_OP_READ,
                                        [IBV_WR_ATOMIC_CMP_AND_SWP] = RP_OP_COMPARE_SWAP,
                                        [IBV_WR_ATOMIC_FETCH_AND_ADD] = RP_OP_FETCH_ADD,
                                        [IBV_WR_LOCAL_INV] = RP_OP_INVALIDATE,
                                        [IBV_WR_BIND_MW] = RP_OP_BIND,
                                        [IBV_WR_SEND_WITH_INV] = RP_OP_SEND_INVALIDATE};
    const rp_opcode opcode =
        (unsigned)from->opcode < RP__COUNT(opcodes) ? opcodes[from->opcode] : (rp_opcode)INT32_MAX;
    *to = (rp_send_wr){.id = from->wr_id,
                       .sges = (const rp_sge *)from->sg_list,
                       .sge_count = (uint32_t)from->num_sge,
                       .opcode = opcode,
                       .flags = from->send_flags & SEND_FLAGS};
    if (opcode == RP_OP_SEND_IMM || opcode == RP_OP_WRITE_IMM)
        to->imm = be32toh(from->imm_data);
    if (qp->qp_type == IBV_QPT_UD) {
        const struct layer_ah *ah =
            from->wr.ud.ah != NULL ? RP__CONTAINER(from->wr.ud.ah, struct layer_ah, verbs) : NULL;
        const bool sends = opcode == RP_OP_SEND || opcode == RP_OP_SEND_IMM;
        to->ah = sends && ah != NULL && ah->object.kind == LAYER_AH ? ah->rp : NULL;
        to->remote_qp = from->wr.ud.remote_qpn;
        to->qkey = from->wr.ud.remote_qkey;
    } else if (opcode == RP_OP_COMPARE_SWAP || opcode == RP_OP_FETCH_ADD) {
        const bool adds = opcode == RP_OP_FETCH_ADD;
        to->remote_addr = from->wr.atomic.remote_addr;
        to->rkey = from->wr.atomic.rkey;
        to->compare = adds ? 0 : from->wr.atomic.compare_add;
        to->operand = adds ? from->wr.atomic.compare_add : from->wr.atomic.swap;
        to->flags &= ~RP_SEND_INLINE;
    } else if (opcode == RP_OP_SEND_INVALIDATE) {
        to->rkey = from->invalidate_rkey;
    } else if (opcode == RP_OP_INVALIDATE) {
        to->rkey = from->invalidate_rkey;
        to->sge_count = 0;
        to->flags &= RP_SEND_FENCE | RP_SEND_SIGNALED;
    } else if (opcode != RP_OP_SEND && opcode != RP_OP_SEND_IMM) {
        to->remote_addr = from->wr.rdma.remote_addr;
        to->rkey = from->wr.rdma.rkey;
        if (opcode == RP_OP_READ)
            to->flags &= ~RP_SEND_INLINE;
    }
}

static rp_status destroyed(void)
{
    return rp_fail(RP_ERR_INVALID, "cannot post to a queue that has been destroyed");
}

/* A type 1 window is bound by ibv_bind_mw(), and a type 2 window by a request. */
static rp_status convert_bind(const struct layer_qp *qp, const struct ibv_send_wr *wr,
                              enum ibv_mw_type type, rp_bind_wr *bind)
{
    const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;
    const struct layer_mw *mw = LAYER_FIND(layer_mw, wr->bind_mw.mw, LAYER_MW);
    const struct layer_mr *mr = info->length != 0 ? LAYER_FIND(layer_mr, info->mr, LAYER_MR) : NULL;
    if (mw == NULL || mw->verbs.type != type || mw->verbs.pd != qp->verbs.pd ||
        (info->length != 0 && (mr == NULL || mr->verbs.pd != qp->verbs.pd)))
        return rp_fail(RP_ERR_INVALID,
                       "this bind needs a live window of type %d and a live region, in the QP's PD",
                       type);
    if ((info->mw_access_flags & IBV_ACCESS_ZERO_BASED) != 0)
        return rp_fail(RP_ERR_UNSUPPORTED, "zero-based windows are not supported");
    *bind = (rp_bind_wr){.id = wr->wr_id,
                         .mw = mw->rp,
                         .mr = mr != NULL ? mr->rp : NULL,
                         .addr = info->addr,
                         .length = info->length,
                         .access = info->mw_access_flags & LAYER_REMOTE_RIGHTS,
                         .flags = wr->send_flags & (RP_SEND_FENCE | RP_SEND_SIGNALED),
                         .tag = wr->bind_mw.rkey & RP_MW_KEY_TAG};
    return RP_OK;
}

static rp_status post_bind(const struct layer_qp *qp, const struct ibv_send_wr *wr,
                           enum ibv_mw_type type)
{
    rp_bind_wr bind;
    const rp_status status = convert_bind(qp, wr, type, &bind);
    return status == RP_OK ? rp_post_bind(qp->rp, &bind) : status;
}

int layer_bind_mw(struct ibv_qp *handle, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    const struct layer_qp *qp = LAYER_FIND(layer_qp, bind != NULL ? handle : NULL, LAYER_QP);
    if (qp == NULL)
        return EINVAL;
    const struct ibv_send_wr wr = {.wr_id = bind->wr_id,
                                   .send_flags = bind->send_flags,
                                   .bind_mw = {.mw = mw, .bind_info = bind->bind_info}};
    const int error = layer_result(post_bind(qp, &wr, IBV_MW_TYPE_1));
    if (error == 0)
        mw->rkey = rp_mw_rkey(RP__CONTAINER(mw, struct layer_mw, verbs)->rp);
    return error;
}

static RP__NOINLINE int post_send_list(struct ibv_qp *handle, struct ibv_send_wr *wr,
                                       struct ibv_send_wr **bad_wr)
{
    const struct layer_qp *qp = qp_of(handle);
    while (wr != NULL) {
        rp_send_wr converted[POST_BATCH];
        struct ibv_send_wr *originals[POST_BATCH + 1];
        uint32_t count = 0;
        uint32_t posted = 0;
        rp_status status;
        for (; wr != NULL && count < POST_BATCH && wr->opcode != IBV_WR_BIND_MW; wr = wr->next) {
            originals[count] = wr;
            convert_send(handle, wr, &converted[count++]);
        }
        originals[count] = wr;
        if (RP__UNLIKELY(qp->object.kind != LAYER_QP)) {
            status = destroyed();
        } else if (RP__LIKELY(count != 0)) {
            status = rp_post_send(qp->rp, converted, count, &posted);
        } else {
            status = post_bind(qp, wr, IBV_MW_TYPE_2);
            wr = wr->next;
        }
        if (RP__LIKELY(status == RP_OK))
            continue;
        if (bad_wr != NULL)
            *bad_wr = originals[posted];
        return layer_failed(status);
    }
    return 0;
}

/* Most posts are of one request, which needs neither the arrays nor the loops. */
int layer_post_send(struct ibv_qp *handle, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    const struct layer_qp *qp = qp_of(handle);
    if (RP__UNLIKELY(wr == NULL || wr->next != NULL || wr->opcode == IBV_WR_BIND_MW ||
                     qp->object.kind != LAYER_QP))
        return post_send_list(handle, wr, bad_wr);
    rp_send_wr converted;
    convert_send(handle, wr, &converted);
    const rp_status status = rp_post_send(qp->rp, &converted, 1, NULL);
    if (RP__UNLIKELY(status != RP_OK) && bad_wr != NULL)
        *bad_wr = wr;
    return layer_result(status);
}

/* To `qp` or to `srq`. With neither, the queue has been destroyed. */
RP__INLINE int post_receives(rp_qp *qp, rp_srq *srq, struct ibv_recv_wr *wr,
                             struct ibv_recv_wr **bad_wr)
{
    while (wr != NULL) {
        rp_recv_wr converted[POST_BATCH];
        struct ibv_recv_wr *originals[POST_BATCH + 1];
        uint32_t count = 0;
        uint32_t posted = 0;
        for (; wr != NULL && count < POST_BATCH; wr = wr->next) {
            originals[count] = wr;
            converted[count++] = (rp_recv_wr){.id = wr->wr_id,
                                              .sges = (const rp_sge *)wr->sg_list,
                                              .sge_count = (uint32_t)wr->num_sge};
        }
        originals[count] = wr;
        const rp_status status = qp != NULL    ? rp_post_recv(qp, converted, count, &posted)
                                 : srq != NULL ? rp_post_srq_recv(srq, converted, count, &posted)
                                               : destroyed();
        if (RP__LIKELY(status == RP_OK))
            continue;
        if (bad_wr != NULL)
            *bad_wr = originals[posted];
        return layer_failed(status);
    }
    return 0;
}

int layer_post_recv(struct ibv_qp *handle, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    const struct layer_qp *qp = qp_of(handle);
    return post_receives(qp->object.kind == LAYER_QP ? qp->rp : NULL, NULL, wr, bad_wr);
}

int layer_post_srq_recv(struct ibv_srq *handle, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    const struct layer_srq *srq = RP__CONTAINER(handle, struct layer_srq, verbs);
    return post_receives(NULL, srq->object.kind == LAYER_SRQ ? srq->rp : NULL, wr, bad_wr);
}

/* ibv_wr_* builds an ordinary list. A mistake is kept for ibv_wr_complete(), and what follows it is
 * built in a spare request. */

static struct ibv_send_wr *fail_batch(struct layer_qp *qp, int error)
{
    if (qp->batch.error == 0)
        qp->batch.error = qp->object.kind == LAYER_QP ? error : EINVAL;
    return &qp->batch.spare;
}

static struct ibv_send_wr *add(struct ibv_qp_ex *handle, enum ibv_wr_opcode opcode)
{
    struct layer_qp *qp = qp_of(&handle->qp_base);
    struct layer_batch *batch = &qp->batch;
    if (batch->error != 0 || batch->count == qp->attr.cap.max_send_wr)
        return fail_batch(qp, ENOMEM);
    struct ibv_send_wr *wr = &batch->wrs[batch->count];
    *wr = (struct ibv_send_wr){.wr_id = handle->wr_id,
                               .sg_list =
                                   &batch->sges[(size_t)batch->count * qp->attr.cap.max_send_sge],
                               .opcode = opcode,
                               .send_flags = handle->wr_flags & ~(unsigned)IBV_SEND_INLINE};
    if (batch->count++ != 0)
        wr[-1].next = wr;
    return wr;
}

static struct ibv_send_wr *latest(struct layer_qp *qp)
{
    return qp->batch.error == 0 && qp->batch.count != 0 ? &qp->batch.wrs[qp->batch.count - 1]
                                                        : fail_batch(qp, EINVAL);
}

static struct ibv_send_wr *add_remote(struct ibv_qp_ex *handle, enum ibv_wr_opcode opcode,
                                      uint32_t rkey, uint64_t addr)
{
    struct ibv_send_wr *wr = add(handle, opcode);
    wr->wr.rdma.rkey = rkey;
    wr->wr.rdma.remote_addr = addr;
    return wr;
}

static void add_atomic(struct ibv_qp_ex *handle, enum ibv_wr_opcode opcode, uint32_t rkey,
                       uint64_t addr, uint64_t compare_add, uint64_t swap)
{
    struct ibv_send_wr *wr = add(handle, opcode);
    wr->wr.atomic.rkey = rkey;
    wr->wr.atomic.remote_addr = addr;
    wr->wr.atomic.compare_add = compare_add;
    wr->wr.atomic.swap = swap;
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t compare,
                              uint64_t swap)
{
    add_atomic(qp, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, addr, compare, swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t value)
{
    add_atomic(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, addr, value, 0);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
    add_remote(qp, IBV_WR_RDMA_READ, rkey, addr);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
    add_remote(qp, IBV_WR_RDMA_WRITE, rkey, addr);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, __be32 imm)
{
    add_remote(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, addr)->imm_data = imm;
}

static void wr_send(struct ibv_qp_ex *qp)
{
    add(qp, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 imm)
{
    add(qp, IBV_WR_SEND_WITH_IMM)->imm_data = imm;
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
    add(qp, IBV_WR_SEND_WITH_INV)->invalidate_rkey = rkey;
}

static void wr_local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
    add(qp, IBV_WR_LOCAL_INV)->invalidate_rkey = rkey;
}

static void wr_bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey,
                       const struct ibv_mw_bind_info *info)
{
    struct ibv_send_wr *wr = add(qp, IBV_WR_BIND_MW);
    wr->bind_mw.mw = mw;
    wr->bind_mw.rkey = rkey;
    wr->bind_mw.bind_info = *info;
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qp_num, uint32_t qkey)
{
    struct ibv_send_wr *wr = latest(qp_of(&qp->qp_base));
    wr->wr.ud.ah = ah;
    wr->wr.ud.remote_qpn = qp_num;
    wr->wr.ud.remote_qkey = qkey;
}

static void wr_set_sge_list(struct ibv_qp_ex *handle, size_t count, const struct ibv_sge *sges)
{
    struct layer_qp *qp = qp_of(&handle->qp_base);
    struct ibv_send_wr *wr =
        count <= qp->attr.cap.max_send_sge ? latest(qp) : fail_batch(qp, EINVAL);
    for (size_t i = 0; i < count && qp->batch.error == 0; i++)
        wr->sg_list[i] = sges[i];
    wr->num_sge = (int)count;
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length)
{
    wr_set_sge_list(qp, 1, &(struct ibv_sge){addr, length, lkey});
}

/* The caller may reuse its buffers as soon as this returns, so they are copied now. */
static void wr_set_inline_data_list(struct ibv_qp_ex *handle, size_t count,
                                    const struct ibv_data_buf *buffers)
{
    struct layer_qp *qp = qp_of(&handle->qp_base);
    const size_t room = qp->attr.cap.max_inline_data;
    struct ibv_send_wr *wr = latest(qp);
    if (qp->batch.error != 0)
        return;
    uint8_t *copy = qp->batch.inline_data + (qp->batch.count - 1) * room;
    size_t length = 0;
    for (size_t i = 0; i < count; length += buffers[i++].length) {
        if (buffers[i].length > room - length) {
            fail_batch(qp, EINVAL);
            return;
        }
        if (buffers[i].length != 0)
            memcpy(copy + length, buffers[i].addr, buffers[i].length);
    }
    wr->send_flags |= IBV_SEND_INLINE;
    wr_set_sge(handle, 0, (uintptr_t)copy, (uint32_t)length);
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *addr, size_t length)
{
    wr_set_inline_data_list(qp, 1, &(struct ibv_data_buf){addr, length});
}

static void wr_start(struct ibv_qp_ex *handle)
{
    struct layer_qp *qp = qp_of(&handle->qp_base);
    pthread_mutex_lock(&qp->verbs.mutex);
    qp->batch.count = 0;
    qp->batch.error = qp->object.kind == LAYER_QP ? 0 : EINVAL;
}

static void wr_abort(struct ibv_qp_ex *handle)
{
    pthread_mutex_unlock(&handle->qp_base.mutex);
}

/* A batch goes whole or not at all. An empty write stands in for a bind, since each takes one slot
 * and suits the same QPs. */
static rp_status check_batch(const struct layer_qp *qp)
{
    const struct layer_batch *batch = &qp->batch;
    rp_status status = qp->object.kind == LAYER_QP ? RP_OK : destroyed();
    for (uint32_t i = 0; i < batch->count && status == RP_OK; i++) {
        if (batch->wrs[i].opcode == IBV_WR_BIND_MW) {
            status = convert_bind(qp, &batch->wrs[i], IBV_MW_TYPE_2, &(rp_bind_wr){0});
            batch->converted[i] = (rp_send_wr){.opcode = RP_OP_WRITE};
        } else {
            convert_send(&qp->verbs, &batch->wrs[i], &batch->converted[i]);
        }
    }
    return status == RP_OK ? rp_can_post_send(qp->rp, batch->converted, batch->count) : status;
}

static int wr_complete(struct ibv_qp_ex *handle)
{
    const struct layer_qp *qp = qp_of(&handle->qp_base);
    int error = qp->batch.error;
    if (error == 0 && qp->batch.count > 1)
        error = layer_result(check_batch(qp));
    if (error == 0 && qp->batch.count != 0)
        error = layer_post_send(&handle->qp_base, qp->batch.wrs, NULL);
    wr_abort(handle);
    return error;
}

static bool extend(struct layer_qp *qp)
{
    const struct ibv_qp_cap *cap = &qp->attr.cap;
    struct layer_batch *batch = &qp->batch;
    struct ibv_qp_ex *calls = &qp->extended;
    batch->wrs = calloc(cap->max_send_wr, sizeof(*batch->wrs) + sizeof(*batch->converted) +
                                              cap->max_send_sge * sizeof(*batch->sges) +
                                              cap->max_inline_data);
    if (batch->wrs == NULL)
        return false;
    batch->converted = (rp_send_wr *)(batch->wrs + cap->max_send_wr);
    batch->sges = (struct ibv_sge *)(batch->converted + cap->max_send_wr);
    batch->inline_data = (uint8_t *)(batch->sges + (size_t)cap->max_send_wr * cap->max_send_sge);
    calls->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
    calls->wr_atomic_fetch_add = wr_atomic_fetch_add;
    calls->wr_rdma_read = wr_rdma_read;
    calls->wr_rdma_write = wr_rdma_write;
    calls->wr_rdma_write_imm = wr_rdma_write_imm;
    calls->wr_send = wr_send;
    calls->wr_send_imm = wr_send_imm;
    calls->wr_send_inv = wr_send_inv;
    calls->wr_local_inv = wr_local_inv;
    calls->wr_bind_mw = wr_bind_mw;
    calls->wr_set_ud_addr = wr_set_ud_addr;
    calls->wr_set_inline_data = wr_set_inline_data;
    calls->wr_set_inline_data_list = wr_set_inline_data_list;
    calls->wr_set_sge = wr_set_sge;
    calls->wr_set_sge_list = wr_set_sge_list;
    calls->wr_start = wr_start;
    calls->wr_complete = wr_complete;
    calls->wr_abort = wr_abort;
    return true;
}

struct ibv_qp *layer_create_qp_ex(struct ibv_context *handle, struct ibv_qp_init_attr_ex *attr)
{
    struct layer_qp *qp = layer_qp_create(handle, attr);
    if (qp != NULL && (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 && !extend(qp)) {
        ibv_destroy_qp(&qp->verbs);
        errno = ENOMEM;
        return NULL;
    }
    return qp != NULL ? &qp->verbs : NULL;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp_handle)
{
    struct layer_qp *qp = LAYER_FIND(layer_qp, qp_handle, LAYER_QP);
    return qp != NULL && qp->batch.wrs != NULL ? &qp->extended : NULL;
}
