/* Posting. Requests are checked and converted in one pass into a chain that the queue owns, and the
 * whole chain goes to the provider in one call. */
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

RP__INLINE void convert_common(const rp_send_wr *wr, struct ibv_send_wr *out)
{
    out->wr_id = wr->id;
    out->sg_list = (struct ibv_sge *)wr->sges;
    out->opcode = verbs_opcodes[(uint32_t)wr->opcode];
    out->send_flags = wr->flags;
    out->imm_data = htobe32(wr->imm);
}

static bool convert_send(const rp_qp *qp, const rp_send_wr *wr, struct ibv_send_wr *out,
                         uint32_t *length)
{
    const bool datagram = qp->attr.type == RP_QP_UD;
    if (!rp__send_wr_valid(qp, wr, length) || (datagram && !rp__datagram_wr_valid(qp, wr)))
        return false;
    convert_common(wr, out);
    out->num_sge = (int)wr->sge_count;
    if (datagram) {
        out->wr.ud.ah = ib_ah(wr->ah)->verbs;
        out->wr.ud.remote_qpn = wr->remote_qp;
        out->wr.ud.remote_qkey = rp__datagram_qkey(qp, wr);
    } else if (rp__opcode_is_atomic(wr->opcode)) {
        out->wr.atomic.remote_addr = wr->remote_addr;
        out->wr.atomic.rkey = wr->rkey;
        out->wr.atomic.compare_add = wr->opcode == RP_OP_FETCH_ADD ? wr->operand : wr->compare;
        out->wr.atomic.swap = wr->operand;
    } else {
        out->wr.rdma.remote_addr = wr->remote_addr;
        out->wr.rdma.rkey = wr->rkey;
    }
    return true;
}

static void count_sends(rp_qp *qp, const rp_send_wr *wrs, uint32_t count)
{
    for (const rp_send_wr *wr = wrs; wr != wrs + count; wr++)
        rp__count_traffic(&qp->counters.posted[wr->opcode], rp__sge_bytes(wr->sges, wr->sge_count));
}

/* Posts up to one chain's worth, and adds what the provider took to `*done`. */
static rp_status post_send_chain(struct ib_qp *qp, const rp_send_wr *wrs, uint32_t count,
                                 uint32_t *done)
{
    struct ibv_send_wr *chain = qp->send_chain;
    uint32_t valid = 0;
    uint32_t length = 0;
    for (; valid < count && convert_send(&qp->handle, &wrs[valid], &chain[valid], &length); valid++)
        chain[valid].next = &chain[valid + 1];
    int error = 0;
    uint32_t taken = valid;
    if (valid != 0) {
        struct ibv_send_wr *refused = NULL;
        chain[valid - 1].next = NULL;
        error = rp__ib_errno(ibv_post_send(qp->verbs, chain, &refused));
        if (error != 0)
            taken = refused != NULL ? (uint32_t)(refused - chain) : 0;
    }
    count_sends(&qp->handle, wrs, taken);
    *done += taken;
    if (error != 0)
        return error == ENOMEM ? rp__send_queue_full(&qp->handle)
                               : rp__ib_fail_post(&qp->handle.object, error, *done);
    return valid == count ? RP_OK : rp__refuse_send(&qp->handle, &wrs[valid]);
}

static rp_status post_send(rp_qp *handle, const rp_send_wr *wrs, uint32_t count, uint32_t *posted)
{
    struct ib_qp *qp = ib_qp(handle);
    rp__lock_hold hold = rp__lock(&qp->send_lock);
    uint32_t done = 0;
    rp_status status = RP_OK;
    while (status == RP_OK && done < count)
        status =
            post_send_chain(qp, wrs + done, RP__MIN(count - done, handle->attr.send_depth), &done);
    rp__unlock(&qp->send_lock, hold);
    if (posted != NULL)
        *posted = done;
    return status;
}

void rp__ib_post_send_install(struct ib_qp *qp)
{
    qp->handle.post_send = post_send;
}
