/* Posting to the send queue. Requests are checked and converted in one pass into a chain that the
 * QP owns, and the whole chain goes to the provider in one call. */
#include <endian.h>
#include <errno.h>

#include "core/post.h"
#include "ib/ib.h"

_Static_assert(sizeof(rp_sge) == sizeof(struct ibv_sge) &&
                   offsetof(rp_sge, addr) == offsetof(struct ibv_sge, addr) &&
                   offsetof(rp_sge, length) == offsetof(struct ibv_sge, length) &&
                   offsetof(rp_sge, lkey) == offsetof(struct ibv_sge, lkey),
               "the provider reads the caller's entries in place");

#define SAME_FLAG(name) (RP_SEND_##name == IBV_SEND_##name)
_Static_assert(SAME_FLAG(FENCE) && SAME_FLAG(SIGNALED) && SAME_FLAG(SOLICITED) && SAME_FLAG(INLINE),
               "send flags are numbered as in verbs");

static const enum ibv_wr_opcode verbs_opcodes[RP__OPCODE_COUNT] = {
    [RP_OP_SEND] = IBV_WR_SEND,
    [RP_OP_SEND_IMM] = IBV_WR_SEND_WITH_IMM,
    [RP_OP_WRITE] = IBV_WR_RDMA_WRITE,
    [RP_OP_WRITE_IMM] = IBV_WR_RDMA_WRITE_WITH_IMM,
    [RP_OP_READ] = IBV_WR_RDMA_READ,
    [RP_OP_COMPARE_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP,
    [RP_OP_FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
};

/* Checks a request and converts all of it but the link. `datagram` is a constant in each caller. */
RP__INLINE bool convert(const rp_qp *qp, bool datagram, const rp_send_wr *restrict wr,
                        struct ibv_send_wr *restrict out, uint32_t *length)
{
    if (RP__UNLIKELY(!rp__send_wr_valid(qp, wr, length)) ||
        (datagram && RP__UNLIKELY(!rp__datagram_wr_valid(qp, wr))))
        return false;
    const rp_opcode opcode = wr->opcode;
    out->wr_id = wr->id;
    out->sg_list = (struct ibv_sge *)wr->sges;
    out->num_sge = (int)wr->sge_count;
    out->opcode = verbs_opcodes[opcode];
    out->send_flags = wr->flags;
    out->imm_data = htobe32(wr->imm);
    if (datagram) {
        out->wr.ud.ah = ib_ah(wr->ah)->verbs;
        out->wr.ud.remote_qpn = wr->remote_qp;
        out->wr.ud.remote_qkey = rp__datagram_qkey(qp, wr);
    } else if (RP__UNLIKELY(rp__opcode_is_atomic(opcode))) {
        out->wr.atomic.remote_addr = wr->remote_addr;
        out->wr.atomic.rkey = wr->rkey;
        out->wr.atomic.compare_add = opcode == RP_OP_FETCH_ADD ? wr->operand : wr->compare;
        out->wr.atomic.swap = wr->operand;
    } else {
        out->wr.rdma.remote_addr = wr->remote_addr;
        out->wr.rdma.rkey = wr->rkey;
    }
    return true;
}

static void count_each(rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    for (const rp_send_wr *wr = wrs; wr != wrs + count; wr++)
        rp__count_traffic(&qp->counters.posted[wr->opcode], rp__sge_bytes(wr->sges, wr->sge_count));
}

static RP__COLD rp_status fail_send(rp_qp *qp, int result, uint32_t index)
{
    const int error = rp__ib_errno(result);
    return error == ENOMEM ? rp__send_queue_full(qp) : rp__ib_fail_post(&qp->object, error, index);
}

/* Posts up to one chain's worth, and adds what the provider took to `*done`. */
RP__INLINE rp_status post_chain(struct ib_qp *qp, bool datagram, const rp_send_wr *wrs,
                                uint32_t count, uint32_t *done)
{
    struct ibv_send_wr *const chain = qp->send_chain;
    struct ibv_send_wr *end = chain;
    uint32_t length = 0;
    for (const rp_send_wr *wr = wrs; wr != wrs + count; wr++, end++) {
        if (!convert(&qp->handle, datagram, wr, end, &length))
            break;
        end->next = end + 1;
    }
    int result = 0;
    if (end != chain) {
        struct ibv_send_wr *refused = chain;
        end[-1].next = NULL;
        result = ibv_post_send(qp->verbs, chain, &refused);
        if (result != 0)
            end = refused != NULL ? refused : chain;
    }
    const uint32_t taken = (uint32_t)(end - chain);
    count_each(&qp->handle, wrs, taken);
    *done += taken;
    if (result != 0)
        return fail_send(&qp->handle, result, *done);
    return taken == count ? RP_OK : rp__refuse_send(&qp->handle, &wrs[taken]);
}

static RP__NOINLINE rp_status post_batch(rp_qp *handle, const rp_send_wr *wrs, uint32_t count,
                                         uint32_t *posted)
{
    struct ib_qp *qp = ib_qp(handle);
    uint32_t done = 0;
    rp_status status = RP_OK;
    rp__lock_hold hold = rp__lock(&qp->send_lock);
    while (status == RP_OK && done < count) {
        const uint32_t part = RP__MIN(count - done, handle->attr.send_depth);
        status = handle->attr.type == RP_QP_UD ? post_chain(qp, true, wrs + done, part, &done)
                                               : post_chain(qp, false, wrs + done, part, &done);
    }
    rp__unlock(&qp->send_lock, hold);
    if (posted != NULL)
        *posted = done;
    return status;
}

void rp__ib_post_send_install(struct ib_qp *qp)
{
    qp->handle.post_send = post_batch;
}
